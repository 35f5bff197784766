"""Output of `synth detect`: results on standard output, and messages on standard error."""

import math
import sys
import time

import click
from rich.markup import escape

from synth.cli.progress import TerminalProgress
from synth.detection.api import DetectionSummary
from synth.detection.stream import Observation
from synth.detection.writers import FrameEvent, format_json_line, format_text_line

_STATUS_INTERVAL_S = 1.0


class DetectionPrinter(TerminalProgress):
    def __init__(self, as_json: bool, has_events: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._has_events = has_events
        self._stdout = sys.stdout  # while a bar is shown, rich redirects `sys.stdout`
        self._has_bar = not self._stdout.isatty()  # on a terminal, the results show the progress
        self._last_status_s = -math.inf

    def log_message(self, message: str) -> None:
        click.echo(click.format_filename(message), err=True)

    def start(self, task: str, total: int, unit: str = "frames") -> None:
        if self._has_bar:
            super().start(escape(click.format_filename(task)), total, unit)

    def advance(self, steps: int = 1) -> None:
        if self._has_bar:
            super().advance(steps)

    def _should_print(self, result: Observation | FrameEvent) -> bool:
        if isinstance(result, FrameEvent) or result.frame.time_s is None:
            return True
        if self._has_events or time.monotonic() < self._last_status_s + _STATUS_INTERVAL_S:
            return False
        self._last_status_s = time.monotonic()
        return True

    def print_result(self, result: Observation | FrameEvent) -> None:
        if self._as_json:
            click.echo(format_json_line(result), self._stdout)
        elif self._should_print(result):
            click.echo(click.format_filename(format_text_line(result)), self._stdout)

    def print_summary(self, summary: DetectionSummary) -> None:
        for reason in summary.skipped:
            self.log_message(f"Skipped {reason}.")
        for name, total in summary.totals.items():
            click.echo(
                f"{name}: visits {total.visits}, objects {total.objects}, most at once "
                f"{total.most}, there for {total.duration_s:.1f} s",
                err=self._as_json,
            )
        rate = summary.frames / summary.elapsed_s
        saved_text = f"; saved in {summary.folder}" if summary.folder else ""
        self.log_message(
            f"Frames: {summary.frames}, {rate:.1f} a second; boxes: "
            f"{sum(summary.boxes.values())}{saved_text}"
        )
        if summary.frames and not any(summary.boxes.values()):
            self.log_message(
                f"No box scored {summary.confidence:g} or more. Lower --confidence to show "
                "lower-scoring boxes."
            )
