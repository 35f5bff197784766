"""`format_1` holds augmented datasets as version 0.1.0 wrote them. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import synth
from augment import builtin
from synth.dataset.manifest import Manifest
from tests.support import read_contents

FIXTURES = Path(__file__).with_name("format_1")
SHARD = Path(__file__).parents[1] / "dataset/format_1/shard-1"


@pytest.fixture
def output_directory(tmp_path):
    return shutil.copytree(FIXTURES / "shard-1-augmented", tmp_path / "augmented")


def read_frame_files(directory):
    return {name: content for name, content in read_contents(directory).items() if "/" in name}


def test_augment_released_dataset_resumes_without_changing_a_frame(output_directory):
    before = read_frame_files(output_directory)
    assert len(before) == 5 * 4
    assert synth.augment(SHARD, output_directory, copies=1).new_copies == 0
    assert read_frame_files(output_directory) == before


def test_augment_released_dataset_after_recipe_change_extends_with_stored_recipe(
    output_directory, monkeypatch
):
    def build_camera_pipeline(roll_deg=0):
        return builtin.build_paper_pipeline()

    monkeypatch.setattr(builtin, "build_camera_pipeline", build_camera_pipeline)
    before = read_contents(output_directory)
    assert synth.augment(SHARD, output_directory, copies=3).new_copies == 4
    after = read_contents(output_directory)
    assert read_frame_files(FIXTURES / "shard-1-augmented").items() <= after.items()
    assert json.loads(before["augment.json"]).items() <= json.loads(after["augment.json"]).items()
    with pytest.raises(synth.SynthError, match="another recipe"):
        synth.augment(SHARD, output_directory, copies=3, recipe="transfer")


def test_augment_released_copy_with_edited_label_repairs_its_image(output_directory):
    image_path = output_directory / "images/train/000000_aug1.png"
    label_path = output_directory / "labels/train/000000_aug1.txt"
    expected = np.asarray(Image.open(image_path), int)
    image_path.write_bytes(image_path.read_bytes()[:100])
    label_path.write_text("0 .5 .5 .4 .4\n")
    assert synth.augment(SHARD, output_directory, copies=1).new_copies == 1
    assert abs(np.asarray(Image.open(image_path)) - expected).mean() < 1
    assert label_path.read_text() == "0 .5 .5 .4 .4\n"


def test_check_and_export_released_dataset_keep_every_mask(output_directory, tmp_path):
    result = synth.check(output_directory)
    assert (result.findings, result.images, result.labels) == ([], {"train": 4, "val": 1}, 5)
    synth.export(output_directory, tmp_path / "coco", format="coco")
    readers = [COCO(path) for path in (tmp_path / "coco/annotations").glob("*.json")]
    masks = [reader.annToMask(entry) for reader in readers for entry in reader.anns.values()]
    assert [mask.any() for mask in masks] == [True] * 5
    assert synth.export(output_directory, tmp_path / "pose", format="yolo-pose").labels == 5


def test_augment_released_photos_keeps_copies_and_rotates_original_upright(tmp_path):
    output_directory = shutil.copytree(FIXTURES / "photos-augmented", tmp_path / "augmented")
    before = read_frame_files(output_directory)
    result = synth.augment(FIXTURES / "photos", output_directory, copies=2, recipe="transfer")
    after = read_frame_files(output_directory)
    assert result.new_copies == 2
    changed_names = {name for name in before if after[name] != before[name]}
    assert changed_names == {"images/train/rotated.jpg", "records/train/rotated.json"}
    with Image.open(output_directory / "images/train/rotated.jpg") as image:
        assert (image.size, dict(image.getexif())) == ((32, 24), {})


def add_absolute_paths(manifest_path):
    manifest = json.loads(manifest_path.read_bytes())
    model_path = "/home/private/gripper.glb"
    manifest["scene"]["objects"][0]["model"] = model_path
    manifest["models"] = dict.fromkeys([model_path], *manifest["models"].values())
    manifest_path.write_text(json.dumps(manifest | {"scene_argument": "C:\\private\\scene.yaml"}))
    assert Manifest.read(manifest_path.parent, manifest_path.name).run_id == manifest["run_id"]


@pytest.mark.parametrize(
    ("fixture", "manifest_name"),
    [(SHARD, "synth.json"), (FIXTURES / "shard-1-augmented", "source.json")],
)
def test_augment_and_export_released_dataset_write_no_absolute_path(
    tmp_path, fixture, manifest_name
):
    source = shutil.copytree(fixture, tmp_path / "private")
    add_absolute_paths(source / manifest_name)
    synth.augment(source, tmp_path / "out/augmented", copies=1)
    for name in ("coco", "voc", "darknet", "yolo", "yolo-seg", "yolo-obb", "yolo-pose"):
        synth.export(source, tmp_path / "out" / name, format=name)
    files = read_contents(tmp_path / "out")
    assert b"scene.yaml" in files["augmented/source.json"]
    assert not [name for name, content in files.items() if b"private" in content]
