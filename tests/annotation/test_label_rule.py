"""Which instances get a label, and how the others are reported."""

import numpy as np
import pytest
from click.testing import CliRunner

import synth
from synth.cli.render_commands import render
from synth.dataset.label_rule import count_unlabelled, find_unlabelled_reason, is_black_frame
from synth.imaging.camera_effects import add_noise
from synth.scene.schema import LabelSettings
from tests.support import FRONT_CAMERA, read_images, read_records, render_scene, write_scene

# At 1 m, a pixel spans 5 mm. The wall shows in 20 of 160 columns, and 6% of it is in the frame.
OBJECTS = [
    {"class": "wall", "box": (0.9, 0.001, 1.2), "position": [-0.75, 1, 0]},
    {"class": "speck", "box": (0.02, 0.001, 0.02), "position": [0, 1, 0]},
    {"class": "wire", "box": (0.4, 0.002, 0.002), "position": [0.1, 1, 0.2], "rotation": [0, 5, 0]},
    {"class": "sliver", "box": (0.2, 0.001, 0.2), "position": [0.49, 1, 0]},
    {"class": "hidden", "box": (0.02, 0.02, 0.02), "position": [-0.7, 2, 0]},
    {"class": "aside", "box": (0.02, 0.02, 0.02), "position": [3, 1, 0]},
]


def list_reasons(dataset):
    instances = read_records(dataset)[0]["instances"]
    for instance in instances:
        assert (instance["label_box"] is None) == bool(instance["unlabelled_reason"])
    return [instance["unlabelled_reason"] for instance in instances]


def test_render_with_default_settings_labels_what_is_visible_and_counts_the_rest(tmp_path):
    scene = write_scene(tmp_path, OBJECTS, camera=FRONT_CAMERA, frames=2)
    shards = [tmp_path / "first", tmp_path / "second"]
    summary = synth.render(scene, shards[0], shard="1/2")
    assert read_records(shards[0])[0]["instances"][0]["visible_fraction"] < 0.1
    expected_reasons = [None, "too_small", None, "low_visibility", "occluded", "out_of_view"]
    assert list_reasons(shards[0]) == expected_reasons
    assert summary.unlabelled == {"too_small": 1, "low_visibility": 1}

    resumed = CliRunner().invoke(render, [str(scene), "--out", str(shards[0]), "--shard", "1/2"])
    assert "1 frames, 0 of them new" in resumed.output
    assert "In view without a label: 1 mostly hidden or off screen" in resumed.output
    assert "1 too small (labels.min_size)" in resumed.output
    synth.render(scene, shards[1], shard="2/2")
    merged = synth.merge(shards, tmp_path / "merged")
    assert (merged.unlabelled, merged.black_frames) == ({"too_small": 2, "low_visibility": 2}, 0)


def test_render_with_stated_min_visible_applies_it_to_large_objects(tmp_path):
    dataset = render_scene(tmp_path, OBJECTS[:2], labels={"min_visible": 0.1, "min_size": 0})
    assert list_reasons(dataset) == ["low_visibility", None]


def test_render_with_a_wire_between_pixel_centres_draws_and_labels_it(tmp_path):
    wire = {"class": "wire", "box": (0.4, 0.002, 0.002), "position": [0, 1, 0]}
    dataset = render_scene(tmp_path, [wire])
    assert list_reasons(dataset) == [None]
    assert read_images(dataset)[0][59:61, 40:120].mean() < 245


def test_render_inside_a_closed_box_reports_a_black_frame(tmp_path):
    objects = [
        {"class": "cube", "box": (0.2, 0.2, 0.2), "position": [0, 1, 0]},
        {"box": (4, 4, 4), "position": [0, 0, 0]},
    ]
    summary = synth.render(write_scene(tmp_path, objects, camera=FRONT_CAMERA), tmp_path / "out")
    assert list_reasons(summary.folder) == ["underexposed"]
    assert summary.describe_omissions() == [
        "In view without a label: 1 lost in black (labels.min_contrast)",
        "Black frames: 1",
    ]


def test_label_settings_dump_and_validate_keeps_keep_area():
    for stated in ({}, {"min_visible": 0.1}, {"min_visible": 0.5, "keep_area": 0.2}):
        settings = LabelSettings(**stated)
        assert LabelSettings(**settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("object_level", "floor_level", "expected_reason"),
    [
        (0, 180, None),
        (255, 120, None),
        (25, 0, None),
        (0, 25, None),
        (235, 255, None),
        (2, 0, "underexposed"),
        (255, 254, "overexposed"),
    ],
)
def test_find_unlabelled_reason_under_noise_depends_on_contrast(
    object_level, floor_level, expected_reason
):
    rng = np.random.default_rng(0)
    for seed in range(30):
        width, height = int(rng.integers(20, 60)), int(rng.choice([1, 8, 40]))
        left, top = int(rng.integers(161 - width)), int(rng.integers(121 - height))
        box = left, top, left + width, top + height
        image = np.full((120, 160, 3), floor_level, np.uint8)
        image[top : box[3], left : box[2]] = object_level
        add_noise(image, rng.uniform(0, 4), seed)
        mask = np.ones((height, width), bool)
        reason = find_unlabelled_reason(LabelSettings(), image, box, 1, mask, (left, top))
        assert reason == expected_reason


def test_is_black_frame_ignores_noise_but_not_a_small_lit_part():
    image = np.zeros((480, 640, 3), np.uint8)
    add_noise(image, 4, 0)
    assert is_black_frame(image)
    image[100:108, 100:108] = 90
    assert not is_black_frame(image)


def test_count_unlabelled_without_a_stored_reason_counts_low_visibility():
    box = [0, 0, 9, 9]
    instances = [
        {"label_box": None, "visible_box": box},
        {"label_box": box, "visible_box": box},
        {"label_box": None, "visible_box": None},
        {"label_box": box},
    ]
    assert count_unlabelled(instances) == {"low_visibility": 1}
