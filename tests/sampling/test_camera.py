from collections import defaultdict

import numpy as np
import pytest

from synth.core.splits import assign_split
from synth.sampling.camera import sample_orbit
from synth.scene.camera_schema import Orbit


def test_orbit_with_paper_settings_has_100_full_rings_and_20_for_validation():
    steps, splits = defaultdict(list), defaultdict(set)
    for index in range(36_000):
        sample = sample_orbit(Orbit(), 0.2, 0, index)
        ring = sample.ring, sample.elevation, sample.distance, sample.roll
        steps[ring].append(sample.step)
        splits[assign_split(index, 0.2)].add(sample.ring)
    assert len(steps) == 100
    assert all(sorted(ring_steps) == list(range(360)) for ring_steps in steps.values())
    assert (len(splits["train"]), len(splits["val"])) == (80, 20)
    assert [index for index in range(15) if assign_split(index, 0.2) == "val"] == [4, 9, 14]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("frame_count", [20, 100, 1000])
def test_orbit_with_any_frame_count_covers_all_ranges(seed, frame_count):
    samples = [sample_orbit(Orbit(), 0.2, seed, index) for index in range(frame_count)]
    fractions = np.array([(s.step / 360, s.elevation, s.distance, s.roll) for s in samples])
    for column in fractions.T:
        assert np.histogram(column, 4, (0, 1))[0].min() >= frame_count / 4 * 0.85 - 2.5
    assert (
        np.histogram2d(*fractions.T[:2], 2, [(0, 1), (0, 1)])[0].min()
        >= frame_count / 4 * 0.85 - 3.5
    )


def test_orbit_with_any_settings_repeats_no_view_and_separates_splits():
    rng = np.random.default_rng(0)
    for _ in range(40):
        orbit = Orbit(rings=rng.integers(2, 12), steps=rng.integers(1, 20))
        fraction = float(rng.choice([0, 0.05, 0.2, 0.33, 0.5]))
        samples = [sample_orbit(orbit, fraction, 3, index) for index in range(300)]
        assert len({(sample.elevation, sample.step) for sample in samples}) == 300
        heights = {"train": [], "val": [np.inf]}
        for index, sample in enumerate(samples):
            heights[assign_split(index, fraction)].append(sample.elevation)
        assert abs(np.subtract.outer(*heights.values())).min() >= 0.5 / orbit.rings
