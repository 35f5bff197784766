"""Images that were edited after rendering, or that trainers cannot read as they are."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps
from pycocotools.coco import COCO

import synth
from synth.exporters import FORMATS
from tests.support import read_contents

SHARD = Path(__file__).parents[1] / "dataset/format_1/shard-1"


@pytest.fixture(params=["new timestamps", "old timestamps"])
def resized(request, tmp_path):
    """A 48x36 render whose images are now 96x72."""
    root = shutil.copytree(SHARD, tmp_path / "resized")
    for path in root.glob("images/*/*"):
        Image.open(path).resize((96, 72)).save(path)
        if request.param == "old timestamps":
            os.utime(path, (1e9, 1e9))
    return root


def test_export_resized_render_states_new_size_and_no_stale_shape(resized, tmp_path):
    record = json.loads((SHARD / "records/train/000000.json").read_bytes())
    left, top, right, bottom = np.multiply(record["instances"][0]["label_box"], 2)
    synth.export(resized, tmp_path / "coco", format="coco")
    reader = COCO(tmp_path / "coco/annotations/instances_train.json")
    assert (reader.imgs[1]["width"], reader.imgs[1]["height"]) == (96, 72)
    assert reader.anns[1]["bbox"] == pytest.approx(
        [left, top, right - left, bottom - top], abs=0.01
    )
    assert (reader.anns[1]["segmentation"], reader.anns[1]["num_keypoints"]) == ([], 0)
    synth.export(resized, tmp_path / "voc", format="voc")
    annotation = ElementTree.parse(tmp_path / "voc/Annotations/000000.xml")
    assert [annotation.findtext(f".//{tag}") for tag in ("width", "xmax")] == ["96", "34"]


@pytest.mark.parametrize("format", ["yolo-seg", "yolo-obb", "yolo-pose"])
def test_export_resized_render_in_format_with_shapes_names_the_change(resized, tmp_path, format):
    with pytest.raises(synth.SynthError, match=r"000000\.png has none: the image.* was changed"):
        synth.export(resized, tmp_path / "out", format=format)


def test_export_bop_with_mirrored_image_names_the_change(scara_dataset, tmp_path):
    root = shutil.copytree(scara_dataset, tmp_path / "edited")
    path = root / "images/train/000001.png"
    ImageOps.mirror(Image.open(path)).save(path)
    with pytest.raises(synth.SynthError, match=r"000001\.png has none: the image.* was changed"):
        synth.export(root, tmp_path / "out", format="bop")


def test_augment_resized_render_writes_no_stale_camera_mask_or_depth(resized, tmp_path):
    out = synth.augment(resized, tmp_path / "out", copies=1).folder
    records = [json.loads(path.read_bytes()) for path in out.glob("records/*/*")]
    assert [record["camera"] for record in records] == [{"resolution": [96, 72]}] * 5
    assert not any("mask" in entry for record in records for entry in record["instances"])
    assert not (out / "depth").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_export_with_links_shares_only_images_and_holds_no_absolute_path(
    scara_dataset, tmp_path, format
):
    out = synth.export(scara_dataset, tmp_path / "out", format=format, images="link").folder
    image_inodes = {path.stat().st_ino for path in scara_dataset.glob("images/*/*")}
    stats = [path.stat() for path in out.rglob("*") if path.is_file()]
    assert {stat.st_ino for stat in stats if stat.st_nlink > 1} == image_inodes
    parent_name = os.fsencode(tmp_path.parent.name)
    assert not [name for name, content in read_contents(out).items() if parent_name in content]


def write_unusual_images(root):
    """Save one image, with a bright box at x 8 to 24 and y 4 to 12, in unusual formats."""
    root.mkdir()
    pixels = np.full((32, 48), 40, np.uint8)
    pixels[4:12, 8:24] = 240
    image = Image.fromarray(pixels)
    for suffix in ("png", "tif"):
        Image.fromarray(pixels.astype(np.uint16) * 16 + 1).save(root / f"mono12_{suffix}.{suffix}")
    for suffix in ("avif", "jfif", "pgm"):
        image.save(root / f"{suffix}.{suffix}")
    pillow_heif.from_pillow(image.convert("RGB")).save(root / "heic.HEIC", quality=95)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for suffix in ("jpg", "png", "webp", "tif"):
        image.rotate(90, expand=True).save(root / f"exif_{suffix}.{suffix}", exif=exif)
    for path in list(root.iterdir()):
        path.with_suffix(".txt").write_text(f"0 {1 / 3} 0.25 {1 / 3} 0.25")
    return root


def assert_plain_images(paths):
    assert len(paths) == 10
    for path in paths:
        with Image.open(path) as image:
            assert image.format == Image.registered_extensions()[path.suffix], path.name
            assert image.format in ("JPEG", "PNG", "TIFF", "WEBP"), path.name
            assert image.getexif().get(ExifTags.Base.Orientation, 1) == 1, path.name
            assert image.mode in ("L", "RGB"), path.name
            grey = image.convert("L")
            assert grey.point(lambda value: value > 140).getbbox() == (8, 4, 24, 12), path.name
            assert abs(grey.getpixel((40, 24)) - 40) < 4, path.name


@pytest.mark.parametrize("images", ["link", "jpeg"])
def test_export_unusual_images_writes_upright_8_bit_files(tmp_path, images):
    source = write_unusual_images(tmp_path / "source")
    out = synth.export(source, tmp_path / "out", format="coco", images=images).folder
    assert_plain_images(list(out.glob("images/train/*")))


def test_augment_unusual_images_writes_upright_8_bit_originals_and_resumes(tmp_path):
    source = write_unusual_images(tmp_path / "source")
    out = synth.augment(source, tmp_path / "out", copies=1).folder
    assert_plain_images([path for path in out.glob("images/train/*") if "_aug" not in path.name])
    assert np.asarray(Image.open(out / "images/train/mono12_png_aug1.png")).max() > 150
    before = read_contents(out)
    assert synth.augment(source, out, copies=1).new_copies == 0
    assert read_contents(out) == before
    Image.new("L", (48, 32)).save(source / "exif_jpg.jpg")
    with pytest.raises(synth.SynthError, match="made from other images"):
        synth.augment(source, out, copies=1)


def test_export_when_a_rename_fails_restores_the_earlier_export(photos, tmp_path, monkeypatch):
    out = synth.export(photos, tmp_path / "out", format="coco").folder
    before = read_contents(out)

    def replace_path(source, target):
        if source.match("new/images"):
            raise PermissionError(13, "in use")
        source.replace(target)

    monkeypatch.setattr("synth.exporters.api.replace_path", replace_path)
    with pytest.raises(PermissionError):
        synth.export(photos, out, format="coco")
    assert read_contents(out) == before
