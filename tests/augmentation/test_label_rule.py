"""Which objects keep, lose or gain a label in an augmented copy."""

import json

import numpy as np
import pytest
from PIL import Image

import synth
from tests.support import render_scene

# isort: off
import augment  # noqa: F401 (turns off Albumentations' update check)
import albumentations as A


def augment_once(source, output_directory, transform):
    """Return the number of label lines and the instances of the only copy."""
    synth.augment(source, output_directory, copies=1, recipe=A.Compose([transform]))
    (label_path,) = output_directory.glob("labels/train/*_aug1.txt")
    (record_path,) = output_directory.glob("records/train/*_aug1.json")
    return len(label_path.read_text().splitlines()), json.loads(record_path.read_text())[
        "instances"
    ]


@pytest.mark.parametrize(
    ("label", "transform", "expected_reason"),
    [
        ("0 .5 .5 .08 .08", A.Resize(50, 50), "too_small"),
        ("0 .5 .5 .03 .03", A.HorizontalFlip(p=1), None),  # the user's own tiny box
        ("0 .5 .5 .3 .3", A.RandomBrightnessContrast((-1, -1), (0, 0), p=1), "underexposed"),
        ("0 .5 .5 .9 .9", A.Crop(40, 40, 60, 60), None),
        ("0 0 0 1 0 1 1 0 1", A.Crop(40, 40, 60, 60), None),
        ("0 .2 .2 .4 .4", A.Crop(32, 32, 100, 100), "low_visibility"),
    ],
)
def test_augment_photo_applies_label_rule_to_copy(tmp_path, label, transform, expected_reason):
    (source := tmp_path / "source").mkdir()
    pixels = np.random.default_rng(0).integers(50, 200, (100, 100, 3), np.uint8)
    Image.fromarray(pixels).save(source / "a.png")
    (source / "a.txt").write_text(label)
    line_count, (instance,) = augment_once(source, tmp_path / "out", transform)
    assert instance["unlabelled_reason"] == expected_reason
    assert line_count == (expected_reason is None)


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    """A frame with a plate that is over 90% off screen, and a cube that is 3 px wide."""
    objects = [
        {"class": "plate", "box": [2, 0.01, 0.4], "units": "m", "position": [1.33, 1, 0]},
        {"class": "speck", "box": [0.015, 0.015, 0.015], "units": "m", "position": [0, 1, 0]},
    ]
    return render_scene(tmp_path_factory.mktemp("render"), objects)


@pytest.mark.parametrize(
    ("transform", "expected_reasons"),
    [(A.HorizontalFlip(p=1), [None, "too_small"]), (A.Resize(360, 480), [None, None])],
)
def test_augment_render_labels_what_is_plainly_visible(
    render, tmp_path, transform, expected_reasons
):
    line_count, instances = augment_once(render, tmp_path, transform)
    assert instances[0]["visible_fraction"] < 0.1
    assert [instance["unlabelled_reason"] for instance in instances] == expected_reasons
    assert line_count == expected_reasons.count(None)


def test_check_render_counts_unlabelled_objects_by_reason(render):
    assert synth.check(render).unlabelled == {"too_small": 1}
