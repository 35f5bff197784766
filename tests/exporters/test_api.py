"""`synth.export`: errors, the output directory and the images."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import synth
from synth.cli import main
from synth.dataset.records import parse_verified_record, serialise_record
from synth.utils import disk_space, process_pool
from synth.utils.progress import Progress
from tests.support import read_contents


@pytest.mark.parametrize(
    ("format", "data_name"),
    [("yolo-seg", "masks"), ("yolo-obb", "masks"), ("yolo-pose", "keypoints"), ("bop", "poses")],
)
def test_export_without_required_data_raises_and_writes_nothing(
    photos, tmp_path, format, data_name
):
    with pytest.raises(synth.SynthError, match=f"{format} needs {data_name}"):
        synth.export(photos, tmp_path / "new/out", format=format)
    assert list(tmp_path.iterdir()) == [photos]


def test_export_edited_label_file_uses_edit_and_no_stale_mask(scara_dataset, tmp_path):
    source = shutil.copytree(scara_dataset, tmp_path / "edited")
    (source / "labels/val/000009.txt").write_text("3 .5 .5 .25 .25\n")
    for format in ("yolo-seg", "yolo-pose", "bop"):
        with pytest.raises(synth.SynthError, match=r"000009\.png.*changed after rendering"):
            synth.export(source, tmp_path / "out", format=format)
    output_directory = synth.export(source, tmp_path / "out", format="yolo").folder
    assert np.loadtxt(output_directory / "labels/val/000009.txt").tolist() == [
        3,
        0.5,
        0.5,
        0.25,
        0.25,
    ]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("test/labels/a & b.txt", b"0 10 10 5 5", r"a & b\.txt, line 1"),
        ("train/images/bare.bmp", b"", r"bare\.bmp"),
    ],
)
def test_export_invalid_input_names_it_and_keeps_earlier_export(
    photos, tmp_path, file, content, message
):
    output_directory = synth.export(photos, tmp_path / "out", format="coco").folder
    before = read_contents(output_directory)
    (photos / file).write_bytes(content)
    with pytest.raises(synth.SynthError, match=message):
        synth.export(photos, output_directory, format="coco")
    assert read_contents(output_directory) == before


def test_export_replaces_only_unmodified_export_of_same_format(photos, tmp_path):
    output_directory = synth.export(photos, tmp_path / "out", format="yolo").folder
    (output_directory / "labels/train.cache").touch()
    (photos / "train/images/bare.bmp").unlink()
    synth.export(photos, output_directory, format="yolo")
    assert not list(output_directory.rglob("bare.*"))
    with pytest.raises(synth.SynthError, match="another export"):
        synth.export(photos, output_directory, format="coco")
    (output_directory / "labels/val/a & b.txt").write_text("corrected")
    with pytest.raises(synth.SynthError, match="changed since"):
        synth.export(photos, output_directory, format="yolo")


@pytest.mark.parametrize(
    ("output_directory", "reason"),
    [("phötos/new", "inside"), ("phötos", "is an input"), (".", "not empty")],
)
def test_export_output_overlapping_input_raises(photos, tmp_path, output_directory, reason):
    before = read_contents(tmp_path)
    with pytest.raises(synth.SynthError, match=reason):
        synth.export(photos, tmp_path / output_directory, format="coco")
    assert read_contents(tmp_path) == before


def test_export_without_disk_space_raises_before_writing(scara_dataset, tmp_path, monkeypatch):
    output_directory = synth.export(scara_dataset, tmp_path / "fits", format="coco").folder
    size = sum(map(len, read_contents(output_directory).values()))
    monkeypatch.setattr(disk_space, "get_free_bytes", lambda _: 0.9 * size)
    with pytest.raises(synth.SynthError, match="needs about"):
        synth.export(scara_dataset, tmp_path / "copied", format="coco")
    assert not (tmp_path / "copied").exists()
    assert synth.export(scara_dataset, tmp_path / "linked", format="coco", images="link").images


def test_export_bop_with_lens_distortion_raises(scara_dataset, tmp_path):
    source = shutil.copytree(scara_dataset, tmp_path / "bent")
    file = source / "records/train/000000.json"
    record = parse_verified_record(file.read_bytes(), {})
    record["camera"]["distortion"] = [-0.2, 0, 0, 0, 0]
    label = (source / "labels/train/000000.txt").read_bytes()
    image = (source / "images/train/000000.png").read_bytes()
    file.write_bytes(serialise_record(record, {"labels": label, "images": image}))
    with pytest.raises(synth.SynthError, match="lens distortion"):
        synth.export(source, tmp_path / "out", format="bop")


def test_export_to_locked_directory_raises(photos, tmp_path):
    class ConcurrentExportProgress(Progress):
        def start(self, *_):
            with pytest.raises(synth.SynthError, match="Another synth command"):
                synth.export(photos, tmp_path / "out", format="voc")

    output_directory = synth.export(
        photos, tmp_path / "out", format="coco", progress=ConcurrentExportProgress()
    ).folder
    assert sorted(path.name for path in output_directory.iterdir()) == [
        ".synth-export",
        "annotations",
        "images",
    ]


@pytest.mark.parametrize(("images", "is_shared"), [(None, False), ("link", True)])
def test_export_hard_links_images_only_in_link_mode(photos, tmp_path, images, is_shared):
    source = photos / "train/images/a & b.JPEG"
    output_directory = synth.export(photos, tmp_path / "out", format="yolo", images=images).folder
    assert (output_directory / "images/train/a & b.jpg").read_bytes() == source.read_bytes()
    assert (output_directory / "images/train/a & b.jpg").samefile(source) == is_shared


def test_export_exif_rotated_photo_writes_it_upright(photos, tmp_path):
    upright = Image.new("RGB", (64, 48))
    upright.paste("white", (16, 12, 32, 36))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(photos / "train/images/a & b.JPEG", exif=exif)
    output_directory = synth.export(photos, tmp_path / "out", format="coco", images="link").folder
    with Image.open(output_directory / "images/train/a & b.jpg") as image:
        assert not image.getexif()
        assert image.point(lambda value: value > 128).getbbox() == (16, 12, 32, 36)


def test_export_command_prints_counts_and_errors(photos, tmp_path):
    def run_export(format):
        arguments = ["export", str(photos), "--format", format, "--out", str(tmp_path / format)]
        return CliRunner().invoke(main, arguments)

    success, failure = run_export("COCO"), run_export("yolo-seg")
    assert (success.exit_code, failure.exit_code) == (0, 1)
    assert "4 images, 3 labels" in success.output
    assert "3 of 3 labels have a box and no mask" in success.output
    assert "needs masks" in failure.output
    with pytest.raises(synth.SynthError, match="Did you mean 'yolo-seg'"):
        synth.export(photos, tmp_path / "out", format="yolo_seg")


@pytest.mark.slow
def test_export_in_several_processes_gives_same_files(scara_dataset, tmp_path, monkeypatch):
    serial = synth.export(scara_dataset, tmp_path / "alone", format="yolo-seg", images="link")
    monkeypatch.setattr(process_pool, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(process_pool, "_MIN_VALUES_PER_PROCESS", 1)
    monkeypatch.setattr(process_pool, "_CHUNK_SIZE", 1)
    parallel = synth.export(scara_dataset, tmp_path / "shared", format="yolo-seg", images="link")
    assert (parallel.labels, read_contents(parallel.folder)) == (
        serial.labels,
        read_contents(serial.folder),
    )


@pytest.mark.slow
def test_export_error_in_subprocess_keeps_its_message(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(process_pool, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(process_pool, "_MIN_VALUES_PER_PROCESS", 1)
    with pytest.raises(synth.SynthError, match=r"^yolo-obb needs masks"):
        synth.export(photos, tmp_path / "out", format="yolo-obb")
    assert list(tmp_path.iterdir()) == [photos]


def test_export_yolo_without_validation_split_validates_on_train(photos, tmp_path):
    (photos / "data.yaml").write_text("train: train/images\nval: train/images\nnames: [a, b]")
    output_directory = synth.export(photos, tmp_path / "out", format="yolo").folder
    assert "val: images/train\n" in (output_directory / "data.yaml").read_text()


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_export_and_augment_coco_or_voc_input_raises(photos, tmp_path, format):
    other = synth.export(photos, tmp_path / "other", format=format).folder
    with pytest.raises(synth.SynthError, match="COCO and VOC labels are not read"):
        synth.export(other, tmp_path / "out", format="yolo")
    with pytest.raises(synth.SynthError, match="COCO and VOC labels are not read"):
        synth.augment(other, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "absent class" not in {finding.kind for finding in synth.check(other).problems}
