import pytest
import torch

import synth
from synth.detection.detector import Detector
from synth.models.anchor_free import ImagePyramid, downsample_level
from tests.training.toys import write_toy_dataset


def test_pyramid_for_any_box_size_has_level_with_high_weight():
    pyramid = ImagePyramid.from_object_side(1000, 160)
    assert (pyramid.levels, ImagePyramid.from_object_side(130, 160).levels) == (4, 1)
    for side in (4, 50, 120, 139, 141, 160, 290, 600, 3000):
        level = pyramid.select_level(side)
        assert (
            pyramid.compute_score_weights(torch.tensor([0, 0, side, 3]) / 2**level, level) >= 0.49
        )
    assert pyramid.compute_score_weights(torch.tensor([0.0, 0, 20, 20]), 1) == 0
    assert pyramid.compute_score_weights(torch.tensor([0.0, 0, 170, 20]), 0) == 0


def test_downsample_level_pads_to_stride():
    halved = downsample_level(torch.full((1, 3, 96, 128), 7.0))
    assert halved.shape[2:] == (64, 64) and (halved[..., :48, :] == 7).all()
    assert (halved[..., 48:, :] == 114).all()


def test_train_with_objects_larger_than_crop_detects_them(tmp_path):
    dataset = write_toy_dataset(tmp_path / "toys", 16, 8, size_wh=(384, 192), sides=(24, 180))
    options = {"backbone": "test_resnet", "weights": "none", "workers": 0, "device": "cpu"}
    run = synth.train(dataset, tmp_path / "run", steps=220, input_wh=(384, 192), crop=64, **options)
    assert run.history.settings.levels == 3
    assert synth.evaluate(Detector(run.folder), dataset, report=False).map50 == pytest.approx(
        1, abs=0.12
    )
