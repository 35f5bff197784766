"""Hang detection for a subprocess, from its heartbeats and its CPU time."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

POLL_INTERVAL_S = 0.5
IDLE_TIMEOUT_S = 30.0
_CPU_POLL_DELAY_S = 1.0  # the process table is read only after this long without a heartbeat
_MIN_ACTIVE_CPU_S = 0.015
# Heartbeat timeouts: two multiples of the idle timeout, and one of the longest earlier gap.
_INITIAL_TIMEOUT_FACTOR = 40
_MIN_TIMEOUT_FACTOR = 4
_HEARTBEAT_GAP_FACTOR = 20
_LONG_COMPILE_S = 3.0


def list_process_tree(pid: int) -> list["psutil.Process"]:
    import psutil

    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def _measure_cpu_time_s(pid: int) -> float:
    import psutil

    total_s = 0.0
    for process in list_process_tree(pid):
        with suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:2])
    return total_s


class Watchdog:
    """Reports a hang if heartbeats stop and the process is idle, or they stop for unusually long.

    Kernel compilation has no timeout: it may run in the driver's own process. Time is counted in
    polls, so that system sleep and Ctrl-Z do not count.
    """

    def __init__(self) -> None:
        self.timeout_scale = 1.0
        self.on_long_compile: Callable[[], None] = lambda: None
        self._idle_timeout_s = IDLE_TIMEOUT_S
        with suppress(KeyError, ValueError):
            self._idle_timeout_s = max(float(os.environ["SYNTH_HANG_SECONDS"]), _CPU_POLL_DELAY_S)
        self._is_compiling = False
        self._compiling_s = 0.0
        self._gap_s = 0.0  # since the last heartbeat
        self._idle_s = 0.0  # since the last heartbeat or CPU use
        self._cpu_s = 0.0
        self._max_gap_s = 0.0  # in the current request
        self._max_gap_s_by_method: dict[str, float] = {}

    def record_heartbeat(self, compiling: bool) -> None:
        self._max_gap_s = max(self._max_gap_s, self._gap_s)
        self._is_compiling = compiling
        self._gap_s = self._idle_s = 0
        if not compiling:
            self._compiling_s = 0

    def record_response(self, method: str) -> None:
        self.record_heartbeat(compiling=False)
        previous_gap_s = self._max_gap_s_by_method.get(method, 0)
        self._max_gap_s_by_method[method] = max(previous_gap_s, self._max_gap_s)
        self._max_gap_s = 0

    def _get_heartbeat_timeout_s(self, method: str) -> float:
        # Conversion time varies too much between models to extrapolate. Frame times do not.
        if method.startswith("convert") or method not in self._max_gap_s_by_method:
            return _INITIAL_TIMEOUT_FACTOR * self._idle_timeout_s
        adaptive_timeout_s = _HEARTBEAT_GAP_FACTOR * self._max_gap_s_by_method[method]
        return max(adaptive_timeout_s, _MIN_TIMEOUT_FACTOR * self._idle_timeout_s)

    def detect_hang(self, pid: int, method: str) -> str | None:
        """Return a description of the hang, or None.

        Call it every `POLL_INTERVAL_S` while a request for `method` is pending.
        """
        if self._is_compiling:
            self._compiling_s += POLL_INTERVAL_S
            if self._compiling_s == _LONG_COMPILE_S:
                self.on_long_compile()
            return None
        self._gap_s += POLL_INTERVAL_S
        self._idle_s += POLL_INTERVAL_S
        if (
            self._gap_s >= _CPU_POLL_DELAY_S
            and abs((cpu_s := _measure_cpu_time_s(pid)) - self._cpu_s) > _MIN_ACTIVE_CPU_S
        ):
            self._cpu_s, self._idle_s = cpu_s, 0
        if self._idle_s >= self._idle_timeout_s * self.timeout_scale:
            return f"no heartbeat and no CPU use for {self._idle_s:.0f} s"
        if self._gap_s >= self._get_heartbeat_timeout_s(method) * self.timeout_scale:
            return f"no heartbeat for {self._gap_s:.0f} s"
        return None
