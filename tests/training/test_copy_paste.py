"""Copy-paste augmentation. Each object has a unique colour, which gives its expected box."""

from dataclasses import replace
from itertools import cycle

import albumentations
import cv2
import numpy as np
import pytest

import synth
from augment import CroppedMask, Label, load_recipe
from augment.colour_strength import ColourStrength
from synth.models.anchor_free import ImagePyramid
from synth.training import api as training_api
from synth.training import copy_paste, dataloader
from synth.training.copy_paste import CopyPasteCanvas
from synth.training.samples import TrainingImage, compute_outline, load_training_image, open_dataset
from synth.utils.progress import NULL_PROGRESS
from tests.support import render_scene
from tests.training import toys
from tests.training.toys import write_toy_dataset

SIDE = 128


def make_disc_image(class_ids, rng):
    """Return discs on black, each with the colour (10 * class id, 0, 255)."""
    key_map = np.zeros((SIDE, SIDE), np.int16)
    for key, centre_xy in enumerate([(34, 34), (94, 94)][: len(class_ids)], 1):
        cv2.circle(key_map, centre_xy, int(rng.integers(8, 28)), (key,), cv2.FILLED)
    pixels, labels = np.zeros((SIDE, SIDE, 3), np.uint8), []
    for key, class_id in enumerate(class_ids, 1):
        pixels[key_map == key] = 10 * class_id, 0, 255
        patch = CroppedMask.from_mask(key_map == key)
        label = Label(class_id, patch.box, patch, key=key)
        labels.append(replace(label, mask=None, polygon=compute_outline(label)))
    return TrainingImage(pixels, labels, key_map)


@pytest.mark.parametrize("seed", range(20))
def test_copy_paste_labels_bound_visible_pixels(seed, monkeypatch):
    monkeypatch.setattr(copy_paste, "_apply_lighting_effects", lambda *_: None)
    for name in ("recolour_pixels", "boost_contrast"):
        monkeypatch.setattr(copy_paste, name, lambda pixels, *_: pixels)
    rng, class_ids = np.random.default_rng(seed), cycle(range(2, 25))
    window = make_disc_image([0, 1], rng)
    before = window.pixels.copy()
    result = copy_paste.apply_copy_paste(
        window, lambda: make_disc_image([next(class_ids)], rng), rng
    )
    assert np.array_equal(window.pixels, before)
    assert {0, 1} <= {label.class_id for label in result.labels}
    assert set(np.unique(result.key_map)) - {0} == {label.key for label in result.labels}
    assert (
        not result.pixels[result.key_map == 0, 2].max() > 190
    )  # only a feathered boundary has no label
    for label in result.labels:
        mask = result.key_map == label.key
        assert label.box == pytest.approx(CroppedMask.from_mask(mask).box)
        assert [*label.polygon.min(0), *label.polygon.max(0)] == pytest.approx(label.box)
        inside = cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        assert (result.pixels[inside] == (10 * label.class_id, 0, 255)).all()
        assert 0 < label.visible_fraction <= 1


@pytest.mark.parametrize("is_amodal", [False, True])
def test_paste_patch_over_half_an_object_keeps_box_convention(is_amodal):
    window = make_disc_image([0], np.random.default_rng(0))
    [original] = window.labels
    canvas = CopyPasteCanvas(replace(window, labels=[replace(original, use_amodal_box=is_amodal)]))
    occluder = np.zeros((SIDE, SIDE, 3), np.uint8)
    canvas.paste_patch(occluder, np.ones((SIDE, SIDE), bool), np.array([35, 0]), is_behind=False)
    [label] = canvas.to_image().labels
    assert label.visible_fraction == pytest.approx(0.5, abs=0.03)
    assert label.label_box == pytest.approx(
        original.box if is_amodal else (*original.box[:2], 35, original.box[3])
    )


def test_copy_paste_without_polygons_changes_nothing():
    rng = np.random.default_rng(0)
    with_polygons = make_disc_image([0, 1], rng)
    without_polygons = replace(
        with_polygons, labels=[replace(label, polygon=None) for label in with_polygons.labels]
    )
    for window, donor in [(without_polygons, with_polygons), (with_polygons, without_polygons)] * 5:
        result = copy_paste.apply_copy_paste(window, lambda donor=donor: donor, rng)
        assert np.array_equal(result.pixels, window.pixels)


@pytest.mark.parametrize("seed", range(10))
def test_glare_and_background_shading_keep_objects_visible(seed):
    rng = np.random.default_rng(seed)
    window = make_disc_image([0, 1], rng)
    window.pixels[window.key_map == 0] = 100
    canvas, objects = CopyPasteCanvas(window), window.key_map > 0
    copy_paste.shade_background(canvas, rng)
    assert np.array_equal(canvas.pixels[objects], window.pixels[objects])
    assert canvas.pixels[~objects].std() > 3
    copy_paste.add_glare(canvas, rng)
    assert canvas.pixels[objects, 1].max() <= 60 and canvas.pixels[~objects].max() > 140


def test_recolour_pixels_applies_object_colour_and_keeps_detail():
    rng = np.random.default_rng(0)
    patch = np.full((9, 9, 3), 152, np.uint8)
    patch[0, 0] = 72
    recoloured = copy_paste.recolour_pixels(
        patch, copy_paste.sample_object_colour(make_disc_image([10], rng), rng)
    )
    assert (recoloured[1:] == (100, 0, 255)).all() and recoloured[0, 0].tolist() == [50, 0, 127]


@pytest.mark.parametrize("is_shaded", [False, True])
def test_recolour_background_applies_only_to_shaded_objects(is_shaded):
    rng = np.random.default_rng(0)
    window = make_disc_image([10], rng)
    window.pixels[:34, :, 2] //= 1 + is_shaded
    canvas = CopyPasteCanvas(window)
    copy_paste.recolour_background(canvas, window, rng)
    assert canvas.pixels[0, 0, 0] == 100 * is_shaded
    assert np.array_equal(canvas.pixels[window.key_map > 0], window.pixels[window.key_map > 0])


def test_relight_objects_keeps_hue_and_background():
    rng, window = np.random.default_rng(0), make_disc_image([0], np.random.default_rng(0))
    window.pixels[window.key_map > 0] = 255, 128, 0
    values = set()
    for _ in range(40):
        canvas = CopyPasteCanvas(window)
        copy_paste.relight_objects(canvas, rng)
        copy_paste.overlay_texture(canvas, window, rng)
        hsv = cv2.cvtColor(canvas.pixels, cv2.COLOR_RGB2HSV)[window.key_map > 0]
        assert abs(2.0 * hsv[:, 0] - 30).max() <= 6 and not canvas.pixels[window.key_map == 0].any()
        values.add(hsv[:, 2].min())
    assert len(values) > 10


def test_open_dataset_with_fixed_positions_is_not_scattered(scara_dataset, tmp_path):
    assert not open_dataset(scara_dataset, NULL_PROGRESS)[0].is_scattered
    scattered = render_scene(tmp_path, [{"class": "block", "box": (0.1, 0.1, 0.1)}], camera={})
    assert open_dataset(scattered, NULL_PROGRESS)[0].is_scattered


@pytest.mark.parametrize(("left", "is_separable"), [(0.3, False), (0.59, True)])
def test_load_training_image_with_overlapping_polygons_is_not_separable(
    left, is_separable, tmp_path
):
    chip = f"1 {left} 0.4 {left + 0.2} 0.4 {left + 0.2} 0.6 {left} 0.6\n"
    board = "0 0.1 0.1 0.6 0.1 0.6 0.9 0.1 0.9\n"
    (write_toy_dataset(tmp_path, train=1) / "labels/train/0.txt").write_text(chip + board)
    dataset, _ = open_dataset(tmp_path, NULL_PROGRESS)
    frame = load_training_image(dataset, dataset.yolo.items[0], (96, 64))
    assert CroppedMask.from_mask(frame.key_map == 1).box == pytest.approx(
        frame.labels[0].box, abs=1
    )
    assert frame.is_separable == frame.get_level(1).is_separable == is_separable


def test_copy_paste_under_narrowed_colours_keeps_grey_darker_than_white():
    def measure_max_level(strength):
        rng, window = np.random.default_rng(0), make_disc_image([0], np.random.default_rng(0))
        window.pixels[:] = np.where(window.key_map > 0, 190, 100)[..., None]
        results = (
            copy_paste.apply_copy_paste(window, lambda: window, rng, strength) for _ in range(60)
        )
        return max(np.median(result.pixels[result.key_map == 1]) for result in results)

    midpoint = (190 + 240) / 2
    assert measure_max_level(ColourStrength(exposure=0.24)) < midpoint < measure_max_level(None)


def test_train_with_grey_and_white_classes_narrows_its_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(toys, "COLOURS", [(190,) * 3, (240,) * 3])
    monkeypatch.setattr(toys.cv2, "circle", draw_square)
    strengths = []

    def record_strength(_, __, recipe, *___, **____):
        strengths.append(recipe.colour_strength)
        raise KeyboardInterrupt

    monkeypatch.setattr(training_api, "BatchDataset", record_strength)
    with pytest.raises(KeyboardInterrupt):
        synth.train(
            write_toy_dataset(tmp_path / "data", train=30),
            tmp_path / "run",
            model="robonet-rt",
            recipe="transfer",
        )
    assert strengths[0].exposure < 1


def draw_square(pixels, centre_xy, radius, colour, thickness):
    cv2.rectangle(
        pixels, np.subtract(centre_xy, radius), np.add(centre_xy, radius), colour, thickness
    )


@pytest.mark.parametrize(
    ("changes", "is_learnt", "is_ignored"),
    [
        ({"visible_fraction": 0.03}, True, False),
        ({"label_box": None, "unlabelled_reason": "low_visibility"}, False, True),
        ({"label_box": None, "unlabelled_reason": "underexposed"}, False, False),
    ],
)
def test_crop_that_cuts_instance_follows_label_rule(
    tmp_path, monkeypatch, changes, is_learnt, is_ignored
):
    box = [0, 0, 60, 40]
    instance = {"class_id": 0, "label_box": box, "visible_box": box} | changes
    record = {"camera": {"resolution": [96, 64]}, "instances": [instance]}
    dataset, _ = open_dataset(write_toy_dataset(tmp_path, train=1), NULL_PROGRESS)
    monkeypatch.setattr(type(dataset.yolo), "read_record", lambda *_: record)
    monkeypatch.setattr(dataloader, "_sample_window_centre", lambda *_: np.array([64, 32]))
    sampler = dataloader.CropSampler(
        load_recipe(albumentations.Compose([])), np.ones(2), ImagePyramid(), True
    )
    frame = load_training_image(dataset, dataset.yolo.items[0], (96, 64))
    crop = sampler.sample_crop(frame, (64, 64), np.random.default_rng(0), None)
    assert (crop.class_ids == [0], crop.ignore_mask.any()) == (is_learnt, is_ignored)
