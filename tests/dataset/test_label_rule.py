"""The contrast threshold of the label rule."""

import numpy as np

from synth.dataset.label_rule import find_unlabelled_reason
from synth.scene.schema import LabelSettings


def test_find_unlabelled_reason_white_object_with_dark_specks_is_overexposed():
    image = np.full((80, 80, 3), 255, np.uint8)
    image[22:58:6, 22:58:6] = 100  # 2% of the mask
    mask = np.ones((40, 40), bool)
    reason = find_unlabelled_reason(LabelSettings(), image, (20, 20, 60, 60), 1, mask, (20, 20))
    assert reason == "overexposed"
