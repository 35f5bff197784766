"""Progress bars for a terminal, or periodic log lines if standard error is redirected."""

import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import click
from rich import progress as bars
from rich.console import Console

from synth.utils.progress import Progress

_LOG_INTERVAL_S = 10
_WINDOW_S = 300
_SAMPLE_INTERVAL_S = 1
_MIN_WINDOW_S = 10
_MIN_WINDOW_STEPS = 10


class RateEstimator:
    """Sliding-window throughput. It includes start-up time until enough later steps exist."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.completed_count = 0
        self._last_step_s = clock()
        self._samples = deque([(self._last_step_s, 0)])  # times and step counts

    def record_steps(self, steps: int = 1) -> None:
        self.completed_count += steps
        now = self._clock()
        self._last_step_s = now
        if len(self._samples) == 1 or now >= self._samples[-1][0] + _SAMPLE_INTERVAL_S:
            self._samples.append((now, self.completed_count))
        while True:
            next_start_s, next_start_count = self._samples[1]
            window_s = _WINDOW_S if self._samples[0][1] else _MIN_WINDOW_S
            if (
                now - next_start_s < window_s
                or self.completed_count - next_start_count < _MIN_WINDOW_STEPS
            ):
                break
            self._samples.popleft()

    def estimate_rate(self) -> float:
        """Return steps per second, or 0 before the first step."""
        start_s, start_count = self._samples[0]
        return (self.completed_count - start_count) / max(self._last_step_s - start_s, 1e-3)


def _format_status(task: bars.Task) -> str:
    text = f"{task.completed:.0f}" + (f"/{task.total:.0f}" if task.total is not None else "")
    if rate := task.fields["rate_estimator"].estimate_rate():
        text += f"  {rate:,.2f} {task.fields['unit']}/s"
        if task.remaining is not None:
            text += f"  {timedelta(seconds=round(task.remaining / rate))} left"
    return text


class _StatusColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> str:
        return _format_status(task)


class _BarColumn(bars.BarColumn):
    def render(self, task: bars.Task) -> Any:
        return "" if task.total is None else super().render(task)


class TerminalProgress(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._is_interactive = console.is_interactive
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            _BarColumn(bar_width=20),  # the rate must also fit in 80 columns
            _StatusColumn(),
            console=console,
            refresh_per_second=2,
        )
        self._last_log_s = 0.0
        self._task: bars.Task | None = None
        self._host_tasks: dict[str, bars.Task] = {}

    def log_message(self, message: str) -> None:
        if self._bars.live.is_started:
            self._bars.console.print(message, markup=False, highlight=False, soft_wrap=True)
        else:
            click.echo(message)

    def start(self, task: str, total: int, unit: str = "frames") -> None:
        if self._is_interactive:
            self._bars.start()
        self._task = self._add_task(task, total, unit)
        self._host_tasks = {}
        self._last_log_s = time.monotonic()

    def _add_task(self, name: str, total: int | None, unit: str) -> bars.Task:
        self._bars.add_task(name, total=total, unit=unit, rate_estimator=RateEstimator())
        return self._bars.tasks[-1]

    def _record_steps(self, task: bars.Task, steps: int) -> None:
        task.fields["rate_estimator"].record_steps(steps)
        task.completed += steps  # rich's `advance` stores samples, which slows a merge

    def record_worker_frame(self, host_name: str) -> None:
        if host_name in self._host_tasks:
            self._record_steps(self._host_tasks[host_name], 1)
        else:  # its rate counts from its first frame, as it may have joined late
            self._host_tasks[host_name] = self._add_task(f"  {host_name}", None, "frames")
            self._host_tasks[host_name].completed = 1

    def advance(self, steps: int = 1) -> None:
        assert self._task, "call start before advance"
        self._record_steps(self._task, steps)
        is_due = self._task.remaining == 0 or time.monotonic() > self._last_log_s + _LOG_INTERVAL_S
        if is_due and not self._is_interactive:
            for task in (self._task, *self._host_tasks.values()):
                click.echo(f"{task.description} {_format_status(task)}", err=True)
            self._last_log_s = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
