import numpy as np
import pytest

from synth.detection.boxes import Detections
from synth.detection.events import CountDebouncer


def run_debouncer(scores_by_frame, times_s=None, hold_s=0.5):
    debouncer, events = CountDebouncer(["tray"], confidence=0.5, hold_s=hold_s), []
    for frame_index, scores in enumerate(scores_by_frame):
        boxes = Detections(np.zeros((len(scores), 4)), np.zeros(len(scores), int), np.array(scores))
        events += debouncer.update_counts(
            times_s[frame_index] if times_s else frame_index / 25, boxes
        )
    return [*events, *debouncer.finish_video()], debouncer.totals.get("tray")


@pytest.mark.parametrize("seed", range(10))
def test_debouncer_with_missed_and_false_boxes_recovers_counts(seed):
    rng, counts = np.random.default_rng(seed), np.repeat([0, 1, 0, 1, 2, 1, 0], 100)
    noisy = rng.binomial(counts, 0.88) + (rng.random(len(counts)) < 0.08)
    events, totals = run_debouncer([[0.9] * count for count in noisy])
    assert [event.count for event in events] == [1, 0, 1, 2, 1, 0]
    assert [event.time_s for event in events] == pytest.approx([4, 8, 12, 16, 20, 24], abs=0.4)
    assert (totals.visits, totals.objects, totals.most) == (2, 3, 2)
    assert totals.duration_s == pytest.approx(16, abs=0.6)


def test_debouncer_with_low_score_keeps_count_but_does_not_raise_it():
    events, _ = run_debouncer([[0.4]] * 50 + [[0.6]] * 50 + [[0.4, 0.4]] * 50)
    assert [(event.kind, event.time_s, event.count) for event in events] == [
        ("came", 2, 1),
        ("stayed", 5.96, 1),
    ]


def test_debouncer_with_single_frame_after_gap_emits_nothing():
    assert run_debouncer([[], [0.9], [], []], [0, 60, 120, 180]) == ([], None)


def test_debouncer_with_zero_hold_reports_every_change():
    events, _ = run_debouncer([[0.9], [], [0.9, 0.9], []], hold_s=0)
    assert [(event.kind, event.count) for event in events] == [
        ("came", 1),
        ("went", 0),
        ("came", 2),
        ("went", 0),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_debouncer_with_random_counts_emits_consistent_events(seed):
    rng = np.random.default_rng(seed)
    counts = np.repeat(rng.integers(0, 4, 80), rng.integers(1, 15, 80))
    events, totals = run_debouncer([np.sort(rng.uniform(0.4, 1, count))[::-1] for count in counts])
    previous_count, times_s = 0, [event.time_s for event in events]
    for event in events:
        assert (event.kind == "came") == (previous_count == 0)
        assert (event.count == previous_count) == (event.kind == "stayed")
        previous_count = event.count
    assert times_s == sorted(times_s)
    assert totals.duration_s == pytest.approx(sum(event.duration_s or 0 for event in events))
