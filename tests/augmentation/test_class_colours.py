"""The default recipes keep close colour classes apart, and stay wide for all other datasets."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import synth
from augment import load_recipe
from synth.augmentation.class_colours import fit_recipe
from synth.dataset.label_conversion import record_to_labels
from synth.dataset.yolo_dataset import open_yolo_dataset
from tests.augmentation.colour_confusion import measure_colours, measure_confusion
from tests.support import render_scene

GREY, WHITE = (160, 160, 160), (230, 230, 230)
NAVY, BLUE = (10, 20, 130), (20, 40, 220)
RED, GREEN = (200, 30, 30), (30, 170, 40)
IMAGE_SIZE_PX = 64


def write_dataset(root, classes, image_count=12):
    """Write one object per image. `classes` are pairs of a polygon's corner count and a colour."""
    rng = np.random.default_rng(0)
    for kind in ("images", "labels"):
        (root / kind / "train").mkdir(parents=True)
    for class_id, (corner_count, colour) in enumerate(classes):
        for index in range(image_count):
            angles = np.arange(corner_count) * 2 * np.pi / corner_count + rng.uniform(0, 7)
            offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(13, 18)
            corners = np.rint(offsets + rng.uniform(26, 38, 2)).astype(np.int32)
            image = rng.normal((90, 70, 50), 4, (IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3)).astype(np.uint8)
            rgb = np.multiply(colour or rng.uniform(60, 240, 3), rng.uniform(0.96, 1.04))
            cv2.fillPoly(image, [corners], rgb.tolist())
            left, top, width, height = np.divide(cv2.boundingRect(corners), IMAGE_SIZE_PX)
            name = f"train/{class_id}_{index}"
            Image.fromarray(image).save(root / f"images/{name}.png")
            box = left + width / 2, top + height / 2, width, height
            (root / f"labels/{name}.txt").write_text(" ".join(map(str, [class_id, *box])))
    return root


def read_colours(root):
    dataset = open_yolo_dataset(root)
    return measure_colours(
        (
            np.asarray(Image.open(item.image_path)),
            record_to_labels(dataset.read_record(item), use_amodal_boxes=False),
        )
        for item in dataset.items
    )


def measure_max_confusion(source, output_directory):
    medians = {id_: np.median(colours, axis=0) for id_, colours in read_colours(source).items()}
    return max(measure_confusion(read_colours(output_directory), medians).values())


@pytest.mark.parametrize("recipe", ["camera", "transfer"])
@pytest.mark.parametrize("colours", [(GREY, WHITE), (NAVY, BLUE)])
def test_augment_close_colours_of_one_shape_stay_apart(tmp_path, monkeypatch, recipe, colours):
    source = write_dataset(tmp_path / "source", [(4, colour) for colour in colours])
    fitted = synth.augment(source, tmp_path / "fitted", copies=10, recipe=recipe).folder
    monkeypatch.setattr("synth.augmentation.api.fit_recipe", lambda recipe, *_: recipe)
    wide = synth.augment(source, tmp_path / "wide", copies=10, recipe=recipe).folder
    assert measure_max_confusion(source, fitted) < 0.04 < measure_max_confusion(source, wide)


@pytest.mark.parametrize(
    "classes",
    [
        [(4, RED), (4, GREEN), (4, BLUE)],
        [(4, (25, 25, 25)), (4, WHITE)],
        [(4, RED), (4, (230, 130, 20))],
        [(4, GREY), (4, NAVY)],
        [(3, GREY), (4, WHITE)],
        [(4, NAVY), (32, BLUE)],
        [(4, GREY), (4, GREY)],
        [(4, None), (4, None), (32, None)],
    ],
)
def test_fit_recipe_distant_colours_or_other_shapes_returns_same_recipe(tmp_path, classes):
    recipe = load_recipe("transfer")
    assert fit_recipe(recipe, open_yolo_dataset(write_dataset(tmp_path, classes))) is recipe


def test_fit_recipe_grey_and_white_narrows_only_exposure_of_default_recipes(tmp_path):
    dataset = open_yolo_dataset(write_dataset(tmp_path, [(4, GREY), (4, WHITE)]))
    strength = fit_recipe(load_recipe("transfer"), dataset).colour_strength
    assert strength.exposure < 1 == strength.saturation == strength.white_balance
    paper = load_recipe("paper")
    assert fit_recipe(paper, dataset) is paper


def test_fit_recipe_rendered_grey_and_white_copies_of_one_model_narrows_exposure(tmp_path):
    objects = [
        {
            "class": name,
            "box": [0.2, 0.2, 0.2],
            "units": "m",
            "position": [x, 1, 0],
            "material": {"hsv": [0, 0, value]},
        }
        for name, x, value in (("grey", 0, 0.6), ("white", 0.25, 0.9))  # seen from other angles
    ]
    dataset = open_yolo_dataset(render_scene(tmp_path, objects, frames=5))
    assert fit_recipe(load_recipe("transfer"), dataset).colour_strength.exposure < 1


def test_augment_resumed_after_source_changes_keeps_its_stored_ranges(tmp_path):
    source = write_dataset(tmp_path / "source", [(4, GREY), (4, WHITE)])
    (source / "classes.txt").write_text("grey\nwhite")
    out = synth.augment(source, tmp_path / "out", copies=1).folder
    settings = json.loads((out / "augment.json").read_bytes())
    for path in source.glob("labels/train/1_*"):
        path.write_text("0" + path.read_text()[1:])
    assert synth.augment(source, out, copies=1).new_copies == 12
    assert json.loads((out / "augment.json").read_bytes()) == settings


@pytest.mark.parametrize("name", ["atwork", "lmo", "shapes", "phoxi"])
def test_fit_recipe_real_photos_of_distinct_shapes_returns_same_recipe(shared, tmp_path, name):
    (tmp_path / "data.yaml").write_text(f"train: {shared / 'photos' / name / 'images'}")
    dataset = open_yolo_dataset(tmp_path)
    recipe = load_recipe("transfer")
    assert len(dataset.class_names) > 1
    assert fit_recipe(recipe, dataset) is recipe
