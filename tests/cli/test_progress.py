import re

import pytest

from synth.cli.progress import RateEstimator, TerminalProgress


def estimate_rate_after(step_times_s):
    estimator = RateEstimator(iter([0.0, *step_times_s]).__next__)
    for _ in step_times_s:
        estimator.record_steps()
    return estimator.estimate_rate()


def test_estimate_rate_with_two_simultaneous_steps_includes_start_up_time():
    assert estimate_rate_after([]) == 0
    assert estimate_rate_after([1.92, 2.0]) == pytest.approx(1)


def test_estimate_rate_after_slow_start_excludes_start_up_time():
    assert estimate_rate_after([600 + step / 2 for step in range(40)]) == pytest.approx(2)


def test_estimate_rate_after_speed_change_returns_the_new_rate():
    step_times_s = [*range(1, 1000), *(1000 + step / 4 for step in range(1300))]
    assert estimate_rate_after(step_times_s) == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("interactive", ["0", "1"])
def test_terminal_progress_with_several_hosts_prints_each_rate(interactive, capsys, monkeypatch):
    monkeypatch.setenv("TTY_INTERACTIVE", interactive)
    with TerminalProgress() as progress:
        progress.start("Rendering", 5)
        for host_name in ["pc1", "[/b]", "pc1", "[/b]", "pc1"]:
            progress.record_worker_frame(host_name)
            progress.advance()
    output = capsys.readouterr().err
    for pattern in (r"Rendering .*5/5 .* left", r"pc1 +3 .* frames/s", r"\[/b\] +2 .* frames/s"):
        assert re.search(pattern, output)
