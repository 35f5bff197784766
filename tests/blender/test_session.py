import numpy as np
import pytest

from tests.support import read_images, render_scene

BLOCK = {"class": "block", "box": (0.2, 0.2, 0.2), "position": [0, 1, 0], "rotation": [20, 30, 40]}
WIRE = BLOCK | {"box": (0.5, 0.003, 0.003)}


@pytest.mark.parametrize(
    ("part", "expected_count"),
    [
        (BLOCK | {"material": {"hsv": [30, 0.6, 0.7]}}, 1),
        (BLOCK | {"material": {"preset": "metal"}}, 2),
        (WIRE, 4),
        (BLOCK | {"material": {"preset": "glass"}}, 8),
        (BLOCK | {"material": {"opacity": 0.5}}, 8),
    ],
)
def test_trace_without_samples_selects_the_count_for_the_part(part, expected_count, tmp_path):
    [automatic_image], [explicit_image], [control_image] = (
        read_images(render_scene(tmp_path / str(sample_count), [part], samples=sample_count))
        for sample_count in (None, expected_count, 3)
    )
    assert np.array_equal(automatic_image, explicit_image) and not np.array_equal(
        automatic_image, control_image
    )
