import io
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from PIL import ExifTags, Image
from pycocotools import mask as coco

from augment import Warp
from synth import SynthError, augment
from synth.augmentation.api import transform_camera
from synth.cli import main
from synth.core.geometry import compute_box_corners, transform_points
from synth.core.masks import decode_mask
from synth.dataset.manifest import Manifest
from synth.dataset.records import get_labelled_boxes, serialise_record
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.imaging.image_io import encode_png
from tests.support import read_contents as read_files

# isort: split
import albumentations as A

FLIP = A.Compose([A.HorizontalFlip(p=1)])
ROTATE = A.Compose([A.Affine(rotate=(-180, 180), scale=(0.8, 1.2), keep_ratio=True, p=1)])


def read_copies(output_directory):
    """Return each copy's item and record, and its original's record."""
    dataset = open_yolo_dataset(output_directory)
    records = {item.name: (item, dataset.read_record(item)) for item in dataset.items}
    copies = [
        (item, record, records[record["augmented"]["source"]][1])
        for item, record in records.values()
        if "augmented" in record
    ]
    assert copies
    return copies


def draw_image():
    pixels = np.zeros((40, 80), np.uint8)
    pixels[10:20, 8:24] = 200
    return pixels


def write_dataset(root, label="0 0.2 0.375 0.2 0.25\n", settings=""):
    for split, name in (("train", "a"), ("train", "b.v1"), ("val", "c"), ("test", "d")):
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_image()).convert("RGB").save(root / split / "images" / f"{name}.png")
        (root / split / "labels" / f"{name}.txt").write_bytes(label.encode())
    splits = "".join(f"{split}: {split}/images\n" for split in ("train", "val", "test"))
    (root / "data.yaml").write_text(f"{splits}names: ['010', 'no']\n{settings}")
    return root


@pytest.fixture
def source_directory(tmp_path):
    return write_dataset(tmp_path / "Würfel")


def test_augment_render_keeps_files_and_adds_copies(scara_dataset, tmp_path):
    before = read_files(scara_dataset)
    result = augment(scara_dataset, tmp_path, copies=2)
    after = read_files(tmp_path)
    assert read_files(scara_dataset) == before
    assert (result.originals, result.copies) == (10, 16)
    assert all(after[name] == content for name, content in before.items() if "/" in name)
    assert after["source.json"] == before["synth.json"]
    assert "synth.json" not in after
    assert {item.split for item, _, _ in read_copies(tmp_path)} == {"train"}
    assert len(list(tmp_path.glob("images/train/*"))) == 24


def test_augment_rotation_keeps_masks_boxes_poses_and_depth_consistent(scara_dataset, tmp_path):
    augment(scara_dataset, tmp_path, recipe=ROTATE)
    checked_count = 0
    for item, record, original in read_copies(tmp_path):
        camera = record["camera"]
        lines = np.array(item.label_path.read_text().split(), float).reshape(-1, 5)
        assert lines[:, 0].tolist() == [class_id for class_id, _ in get_labelled_boxes(record)]
        depth = (
            np.asarray(Image.open(item.get_sibling_path("depth", ".png"))) * record["depth_step_m"]
        )
        fx, fy, cx, cy = camera["intrinsics"].values()
        assert camera["cam_from_world"] != original["camera"]["cam_from_world"]
        for instance in record["instances"]:
            assert decode_mask(instance["mask"]).any()
            x, y, width, height = coco.toBbox(instance["mask"])
            assert instance["visible_box"] == [x, y, x + width, y + height]
            pose = np.array(camera["cam_from_world"]) @ instance["world_from_model"]
            points = transform_points(pose, compute_box_corners(np.array(instance["bounds_m"])))
            projected = points[:, :2] / points[:, 2:] * (fx, fy) + (cx + 0.5, cy + 0.5)
            keypoints = np.array(instance["keypoints"])
            is_in_frame = keypoints[:, 2] > 0
            assert keypoints[is_in_frame, :2] == pytest.approx(projected[is_in_frame], abs=0.03)
            if instance["label_box"] and decode_mask(instance["mask"]).sum() > 30:
                median_depth = np.median(depth[decode_mask(instance["mask"])])
                assert points[:, 2].min() - 0.002 < median_depth < points[:, 2].max() + 0.002
                assert (projected.min(axis=0) - 2 < (x, y)).all()
                assert (projected.max(axis=0) + 2 > (x + width, y + height)).all()
                checked_count += 1
    assert checked_count > 20


@pytest.mark.parametrize(
    "transform",
    [A.HorizontalFlip(p=1), A.Affine(shear=9, p=1), A.Perspective(p=1), A.GridDistortion(p=1)],
)
def test_augment_non_rigid_transform_drops_poses(scara_dataset, tmp_path, transform):
    augment(scara_dataset, tmp_path, copies=1, recipe=A.Compose([transform]))
    for item, record, _ in read_copies(tmp_path):
        assert record["camera"] == {"resolution": [320, 180]}
        assert not any("world_from_model" in instance for instance in record["instances"])
        assert not item.get_sibling_path("depth", ".png").exists()
        assert "depth_step_m" not in record


def test_augment_amodal_box_keeps_occluded_part(tmp_path):
    mask = coco.encode(np.asfortranarray(draw_image() // 200))
    instance = {
        "class_id": 0,
        "label_box": [8, 10, 40, 20],
        "full_box": [8, 10, 40, 20],
        "visible_box": [8, 10, 24, 20],
        "visible_fraction": 0.5,
        "mask": mask | {"counts": mask["counts"].decode()},
    }
    record = {"camera": {"resolution": [80, 40]}, "instances": [instance]}
    label = b"0 0.3 0.375 0.4 0.25\n"
    root = tmp_path / "full"
    for kind, name, content in (
        ("images", "a.png", encode_png(draw_image())),
        ("labels", "a.txt", label),
        (
            "records",
            "a.json",
            serialise_record(record, {"labels": label, "images": encode_png(draw_image())}),
        ),
    ):
        (root / kind / "train").mkdir(parents=True)
        (root / kind / "train" / name).write_bytes(content)
    scene_keys = {"objects": [], "labels": {"box": "full", "min_visible": 0.1}}
    manifest = Manifest(1, scene_keys, {}, ["0"], 1, None, "scene.yaml")
    (root / "source.json").write_bytes(manifest.serialise())
    augment(root, tmp_path / "out", copies=1, recipe=FLIP)
    ((_, copy, _),) = read_copies(tmp_path / "out")
    assert copy["instances"][0]["label_box"] == [40, 10, 72, 20]
    assert copy["instances"][0]["visible_box"] == [56, 10, 72, 20]


def test_augment_worker_count_resume_and_extension_give_same_files(scara_dataset, tmp_path):
    reference, resumed = tmp_path / "whole", tmp_path / "broken"
    augment(scara_dataset, reference, seed=3, workers=1)
    augment(scara_dataset, resumed, seed=3, workers=4, copies=1)
    (resumed / "images/train/000000_aug1.png").write_bytes(b"cut")
    (resumed / "images/val/000004.png").write_bytes(b"cut")
    (resumed / "depth/train/000001_aug1.png").unlink()
    assert augment(scara_dataset, resumed, seed=3, workers=3).new_copies == 8 + 2
    assert read_files(resumed) == read_files(reference)
    assert augment(scara_dataset, resumed, seed=3).new_copies == 0
    augment(scara_dataset, tmp_path / "other", seed=4, copies=1)
    name = "images/train/000000_aug1.png"
    assert read_files(tmp_path / "other")[name] != read_files(reference)[name]


def test_augment_corrected_source_label_updates_copies(source_directory, tmp_path):
    augment(source_directory, tmp_path / "out", recipe=FLIP)
    (source_directory / "train/labels/a.txt").write_text("1 0.2 0.375 0.2 0.25")
    assert augment(source_directory, tmp_path / "out", recipe=FLIP).new_copies == 2
    assert (tmp_path / "out/labels/train/a_aug1.txt").read_text().startswith("1 0.8")


def test_augment_irregular_whitespace_gives_same_dataset(source_directory, tmp_path):
    irregular = write_dataset(tmp_path / "untidy", "\ufeff0  0.2\t0.375 0.2 0.25 \r\n\r\n")
    for source in (source_directory, irregular):
        (source / "train/labels/a.txt").unlink()
        augment(source, tmp_path / f"{source.name}-out")
    output_files = read_files(tmp_path / "untidy-out")
    assert output_files == read_files(tmp_path / "Würfel-out")
    assert output_files["labels/train/a_aug1.txt"] == b""
    data_config = yaml.safe_load(output_files["data.yaml"])
    assert (data_config["names"], data_config["test"]) == (["010", "no"], "images/test")


@pytest.mark.parametrize("kind", ["grey", "rgba", "16-bit", "exif.jpg", "exif.png", "exif.tif"])
def test_augment_any_image_mode_keeps_box_on_object(source_directory, tmp_path, kind):
    (source_directory / "train/images/a.png").unlink()
    image, options = Image.fromarray(draw_image()), {}
    if kind == "rgba":
        image = image.convert("RGBA")
    elif kind == "16-bit":
        image = Image.fromarray(draw_image().astype(np.uint16) * 257)
    elif kind != "grey":
        image, options = image.rotate(90, expand=True), {"exif": Image.Exif()}
        options["exif"][0x112] = 6
    image.save(source_directory / f"train/images/a.{kind[5:] if options else 'png'}", **options)
    augment(source_directory, tmp_path / "out", copies=1, recipe=FLIP)
    item, record, _ = read_copies(tmp_path / "out")[0]
    with Image.open(item.image_path) as copy:
        assert (copy.mode, dict(copy.getexif())) == ("RGB" if kind == "rgba" else "L", {})
        assert abs(np.asarray(copy.convert("L"), int) - draw_image()[:, ::-1]).mean() < 2
    assert record["instances"][0]["label_box"] == [56, 10, 72, 20]


@pytest.mark.parametrize(
    ("settings", "label", "flipped"),
    [
        ("", "1 .1 .1 .4 .1 .1 .9", [1, 0.9, 0.1, 0.6, 0.1, 0.9, 0.9]),
        (
            "kpt_shape: [2, 3]\nflip_idx: [1, 0]",
            "0 .3 .5 .4 .2 .2 .5 2 0 0 0",
            [0, 0.7, 0.5, 0.4, 0.2, 0, 0, 0, 0.8, 0.5, 2],
        ),
        ("kpt_shape: [1, 2]", "0 .3 .5 .4 .2 .2 .5", [0, 0.7, 0.5, 0.4, 0.2, 0.8, 0.5]),
    ],
)
def test_augment_polygons_and_keypoints_keep_their_format(tmp_path, settings, label, flipped):
    augment(write_dataset(tmp_path / "in", label, settings), tmp_path / "out", recipe=FLIP)
    output_files = read_files(tmp_path / "out")
    assert [*map(float, output_files["labels/train/a_aug1.txt"].split())] == pytest.approx(flipped)
    assert (yaml.safe_load(settings) or {}).items() <= yaml.safe_load(
        output_files["data.yaml"]
    ).items()


def test_augment_augmented_dataset_gives_unique_names(source_directory, tmp_path):
    augment(source_directory, tmp_path / "once", copies=1)
    augment(tmp_path / "once", tmp_path / "twice", copies=1)
    assert len(list(tmp_path.glob("twice/images/train/*"))) == 8


def test_augment_conflicting_output_or_invalid_argument_raises(source_directory, tmp_path):
    output_directory = tmp_path / "out"
    augment(source_directory, output_directory)
    other, moved = write_dataset(tmp_path / "other"), write_dataset(tmp_path / "moved")
    Image.fromarray(255 - draw_image()).save(other / "train/images/a.png")
    shutil.move(moved / "train/images/a.png", moved / "val/images")
    before = read_files(tmp_path)
    for source, target, changes, message in (
        (source_directory, output_directory, {"seed": 1}, "another seed"),
        (source_directory, output_directory, {"recipe": "paper"}, "another recipe"),
        (
            source_directory,
            output_directory,
            {"copies": 1},
            "a_aug2.png, which this run would not write",
        ),
        (other, output_directory, {}, "made from other images"),
        (moved, output_directory, {}, "a.png, which this run would not write"),
        (source_directory, source_directory / "more", {}, "which is an input"),
        (source_directory, tmp_path, {}, "contains the dataset"),
        (source_directory, other, {}, "is not empty"),
        (source_directory, other / "data.yaml", {}, "is a file"),
        (source_directory, output_directory, {"copies": 0}, "from 1 to 1000"),
        (
            source_directory,
            output_directory,
            {"recipe": "papre"},
            "Expected camera, transfer, paper",
        ),
    ):
        with pytest.raises(SynthError, match=message):
            augment(source, target, **changes)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("length", [0, 20, 1500])
def test_augment_truncated_image_names_it(source_directory, tmp_path, suffix, length):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    (source_directory / f"train/images/z{suffix}").write_bytes(
        cv2.imencode(suffix, noise)[1][:length]
    )
    with pytest.raises(SynthError, match=f"z{suffix} is not a readable image"):
        augment(source_directory, tmp_path / "out")


def test_augment_command_prints_counts_and_errors(source_directory, tmp_path):
    arguments = ["augment", str(source_directory), "--out"]
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "out"), "--copies", "3"])
    assert "4 originals and 6 copies, 6 of them new" in result.output
    A.save(A.Compose([A.RandomCrop(500, 500)]), tmp_path / "crop.yaml", data_format="yaml")
    recipe = ["--recipe", str(tmp_path / "crop.yaml")]
    result = CliRunner().invoke(main, [*arguments, str(tmp_path / "cropped"), *recipe])
    assert result.exit_code == 1
    assert "a.png: the recipe crop.yaml failed: Crop size" in result.output


def test_augment_command_imports_no_torch_and_opens_no_connection(source_directory, tmp_path):
    script = (
        "import os, sys\n"
        "os.environ.pop('NO_ALBUMENTATIONS_UPDATE', None)\n"
        "calls = 'socket.connect', 'socket.getaddrinfo', 'urllib.Request'\n"
        "sys.addaudithook(lambda event, _: event in calls and os._exit(3))\n"
        "from synth.cli import main\n"
        "main(sys.argv[1:], standalone_mode=False)\n"
        "assert 'albumentations' in sys.modules and 'torch' not in sys.modules"
    )
    arguments = ["augment", source_directory, "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


def test_augment_on_full_disk_stops_and_resumes(scara_dataset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SynthError, match="needs about"):
        patch.setattr("synth.utils.disk_space.get_free_bytes", lambda _: 1000)
        augment(scara_dataset, tmp_path, workers=1)
    assert augment(scara_dataset, tmp_path).new_copies < 16
    assert len(read_copies(tmp_path)) == 16


def test_augment_flip_swaps_left_and_right_keypoints(scara_dataset, tmp_path):
    augment(scara_dataset, tmp_path, copies=1, recipe=FLIP)
    _, copy, original = read_copies(tmp_path)[0]
    after, before = (
        np.array(
            next(instance for instance in record["instances"] if instance["label_box"])["keypoints"]
        )
        for record in (copy, original)
    )
    expected = np.roll(before, 4, axis=0) * (-1, 1, 1) + (320, 0, 0)
    assert after == pytest.approx(expected * (expected[:, 2:] > 0), abs=0.01)


def test_transform_camera_with_distortion_projects_onto_rotated_image():
    def project(camera):
        fx, fy, cx, cy = camera["intrinsics"].values()
        camera_points = transform_points(np.array(camera["cam_from_world"]), points)
        matrix = np.array([[fx, 0, cx + 0.5], [0, fy, cy + 0.5], [0, 0, 1]])
        zero_vector, distortion = np.zeros(3), np.array(camera["distortion"])
        return cv2.projectPoints(camera_points, zero_vector, zero_vector, matrix, distortion)[0][
            :, 0
        ]

    points = np.random.default_rng(0).uniform((-0.5, -0.4, 1), (0.5, 0.4, 2), (50, 3))
    camera = {
        "intrinsics": {"fx": 500, "fy": 500, "cx": 300, "cy": 250},
        "distortion": [-0.2, 0.05, 0.01, -0.02, 0.003],
        "cam_from_world": np.eye(4).tolist(),
    }
    rotation = np.vstack([cv2.getRotationMatrix2D((100, 80), 35, 1.2), (0, 0, 1)])
    warp = Warp.identity((640, 480)).compose(rotation, (640, 480))
    moved = transform_camera(camera, warp, (640, 480))
    assert project(moved) == pytest.approx(warp.transform_points(project(camera)), abs=1e-3)


def test_augment_flat_dataset_treats_its_split_as_train(source_directory, tmp_path):
    flat = shutil.copytree(source_directory / "train", tmp_path / "flat")
    (flat / "data.yaml").write_text("val: images\nnames: [part]")
    result = CliRunner().invoke(main, ["augment", str(flat), "--out", str(tmp_path / "out")])
    assert "only split is val" in result.output
    assert len(list(tmp_path.glob("out/images/train/*"))) == 6


def test_augment_without_training_images_raises(source_directory, tmp_path):
    shutil.rmtree(source_directory / "train")
    with pytest.raises(SynthError, match="no training images"):
        augment(source_directory, tmp_path / "out")


def test_augment_real_photos_keeps_most_labels(shared, tmp_path):
    result = augment(shared / "photos/shapes", tmp_path / "out", copies=1)
    pairs = [(copy, original) for _, copy, original in read_copies(tmp_path / "out")]
    assert len(pairs) == result.originals
    copy_label_count, original_label_count = (
        sum(len(get_labelled_boxes(record)) for record in records)
        for records in zip(*pairs, strict=True)
    )
    assert 0.9 * original_label_count < copy_label_count <= original_label_count


@pytest.mark.parametrize(("shape", "dtype"), [((7, 5, 3), "u1"), ((1, 9), "u1"), ((6, 3), "u2")])
def test_encode_png_round_trips_through_pillow(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(encode_png(pixels)))), pixels)


def test_augment_exif_rotation_in_any_format_keeps_label_on_object(tmp_path):
    (source := tmp_path / "in").mkdir()
    stored = {3: np.rot90(draw_image(), 2), 5: draw_image().T, 6: np.rot90(draw_image())}
    for suffix in ("jpg", "png", "webp", "tif"):
        for orientation, pixels in stored.items():
            (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
            Image.fromarray(pixels).save(source / f"{suffix}{orientation}.{suffix}", exif=exif)
            (source / f"{suffix}{orientation}.txt").write_text("0 0.2 0.375 0.2 0.25")
    for item, record, _ in read_copies(
        augment(source, tmp_path / "o", copies=1, recipe=FLIP).folder
    ):
        bright = Image.open(item.image_path).convert("L").point(lambda value: value > 100).getbbox()
        assert bright == (56, 10, 72, 20) == tuple(get_labelled_boxes(record)[0][1]), item.name


def test_augment_resumed_with_new_split_raises(source_directory, tmp_path):
    data_yaml = (source_directory / "data.yaml").read_text()
    (source_directory / "data.yaml").write_text(data_yaml.replace("val: val/images", ""))
    augment(source_directory, tmp_path / "out", copies=1)
    (source_directory / "data.yaml").write_text(data_yaml)
    with pytest.raises(SynthError, match="another set of splits"):
        augment(source_directory, tmp_path / "out", copies=1)


@pytest.mark.parametrize(
    ("label", "expected_corner_count"),
    [("0 .25 .1 .45 .5 .25 .9 .05 .5", 4), ("0 .25 .1 .6 .5 .25 .9 .05 .5", 5)],
    ids=["oriented box", "kite"],
)
def test_augment_polygon_cut_by_the_frame_keeps_four_corners_only_if_an_oriented_box(
    tmp_path, label, expected_corner_count
):
    recipe = A.Compose([A.Crop(8, 0, 80, 40)])
    output_directory = augment(
        write_dataset(tmp_path / "in", label), tmp_path / "out", recipe=recipe
    ).folder
    values = np.loadtxt(output_directory / "labels/train/a_aug1.txt")[1:]
    assert len(values) == 2 * expected_corner_count
    assert ((values >= 0) & (values <= 1)).all()
