import itertools

import pytest

from synth.ipc.watchdog import IDLE_TIMEOUT_S, POLL_INTERVAL_S, Watchdog


@pytest.fixture
def busy_process(monkeypatch):
    monkeypatch.setattr(
        "synth.ipc.watchdog._measure_cpu_time_s",
        lambda _, cpu_times=itertools.count(): next(cpu_times),  # noqa: B008
    )


@pytest.fixture
def idle_process(monkeypatch):
    monkeypatch.setattr("synth.ipc.watchdog._measure_cpu_time_s", lambda _: 0)


def measure_timeout_s(watchdog, max_duration_s=86_400):
    poll_counts = range(1, int(max_duration_s / POLL_INTERVAL_S) + 1)
    return next(
        (count * POLL_INTERVAL_S for count in poll_counts if watchdog.detect_hang(0, "trace")), None
    )


def test_watchdog_without_heartbeat_or_cpu_use_times_out(idle_process):
    assert measure_timeout_s(Watchdog()) == IDLE_TIMEOUT_S


def test_watchdog_during_kernel_compile_notifies_once_and_never_times_out(idle_process):
    watchdog = Watchdog()
    notifications = []
    watchdog.on_long_compile = lambda: notifications.append(1)
    watchdog.record_heartbeat(compiling=True)
    assert measure_timeout_s(watchdog, 1) is None and not notifications
    assert measure_timeout_s(watchdog) is None and notifications == [1]
    watchdog.record_heartbeat(compiling=False)
    assert measure_timeout_s(watchdog) == IDLE_TIMEOUT_S


@pytest.mark.parametrize(("earlier_gap_s", "timeout_s"), [(1, 120), (600, 12_000)])
def test_watchdog_with_busy_process_scales_timeout_by_earlier_gap(
    busy_process, earlier_gap_s, timeout_s
):
    watchdog = Watchdog()
    assert measure_timeout_s(watchdog, earlier_gap_s) is None
    watchdog.record_response("trace")
    assert measure_timeout_s(watchdog) == timeout_s


def test_watchdog_with_regular_heartbeats_never_times_out(busy_process):
    watchdog = Watchdog()
    watchdog.record_response("trace")
    for _ in range(100):
        assert measure_timeout_s(watchdog, 100) is None
        watchdog.record_heartbeat(compiling=False)
