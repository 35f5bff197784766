import base64
from io import BytesIO

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import synth
from synth.cli import main
from synth.core.geometry import make_euler_rotation, make_translation
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.reporting import api as reporting_api
from synth.reporting.statistics import compute_camera_directions

SQUARE = 0, 0.5, 0.5, 0.25, "red"


def _decode_thumbnail(frame):
    return Image.open(BytesIO(base64.b64decode(frame["image"].partition(",")[2])))


def test_report_counts_and_histograms_match_labels(make_dataset, run_report):
    corner = 1, 0.9, 0.1, 0.125, "blue"
    content = run_report(
        make_dataset("d", ["a", "b", "c"], [[SQUARE, corner]] * 3 + [[], [SQUARE]])
    )
    a, b, _ = content["classes"]
    assert (content["frames"], content["emptyFrames"]) == (5, 1)
    assert [summary["labels"] for summary in content["classes"]] == [[3, 1], [3, 0], [0, 0]]
    assert (a["sidePx"], b["sidePx"]) == pytest.approx((16, 8))
    assert content["perFrame"]["counts"] == [1, 1, 3]
    assert np.reshape(b["charts"]["position"], (16, 24))[1, 21] == 3
    assert a["charts"]["size"][24] == 4  # a quarter is 6 of the axis's 8 stops up
    assert content["warnings"] == ["No labels at all: c.", "No labels in val: b."]
    assert (
        content["charts"]["visible"] is content["charts"]["viewpoints"] is content["orbit"] is None
    )


def test_report_on_render_has_visibility_and_viewpoints(scara_dataset, run_report):
    content = run_report(scara_dataset)
    labels = sum(
        len(path.read_text().splitlines()) for path in scara_dataset.glob("labels/*/*.txt")
    )
    assert sum(content["charts"]["visible"]) == sum(content["charts"]["viewpoints"]) == labels > 0
    assert sum(content["orbit"]) == 10
    assert not np.reshape(content["charts"]["viewpoints"], (12, 24))[:6].any()  # none from below


def test_compute_camera_directions_uses_model_frame():
    world_from_cam = make_translation([1, 3, 0.5]) @ make_euler_rotation([0.3, 0.2, 0.1])
    instance = {
        "world_from_model": (
            make_translation([1, 1, 0]) @ make_euler_rotation([0, 0, np.pi / 2])
        ).tolist(),
        "bounds_m": [[-1, -1, 0], [1, 1, 1]],
    }
    camera = {"cam_from_world": np.linalg.inv(world_from_cam).tolist()}
    directions = compute_camera_directions({"camera": camera, "instances": [instance]})
    assert directions == pytest.approx(np.array([[2, 0, 0]]))


@pytest.mark.parametrize("classes", [2, 12])
def test_gallery_with_small_sample_covers_every_class_and_empty_frames(
    make_dataset, run_report, monkeypatch, classes
):
    monkeypatch.setattr(reporting_api, "GALLERY_FRAME_COUNT", 8)
    rare = [[(class_id, *SQUARE[1:])] for class_id in range(1, classes)]
    frames = [[SQUARE]] * 40 + rare + [[]]
    content = run_report(make_dataset("d", [f"c{index}" for index in range(classes)], frames))
    gallery_classes = [
        [label["class"] for label in frame["labels"]] for frame in content["gallery"]
    ]
    assert (content["frames"], len(gallery_classes)) == (len(frames), max(8, classes + 1))
    assert all(
        expected in gallery_classes for expected in [[], *([index] for index in range(classes))]
    )


def test_gallery_with_exif_rotation_and_16_bit_images_decodes_both(tmp_path, run_report):
    (root := tmp_path / "photos").mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 40)).save(root / "a.jpg", exif=exif)
    Image.fromarray(np.full((20, 20), 0x8000, np.uint16)).save(root / "b.png")
    rotated, high_bit_depth = run_report(root)["gallery"]
    assert list(_decode_thumbnail(rotated).size) == rotated["resolution"] == [40, 80]
    assert np.mean(_decode_thumbnail(high_bit_depth)) == pytest.approx(128, abs=2)


def test_report_with_unreadable_frames_lists_and_skips_them(make_dataset, run_report, tmp_path):
    root = make_dataset("d", ["a"], [[SQUARE]] * 4)
    (root / "labels/train/0000.txt").write_text("0 0,5 0,5 0,1 0,1")
    (root / "images/train/0001.png").write_bytes(b"")
    truncated_path = root / "images/train/0002.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:60])
    content = run_report(root)
    assert [frame["name"] for frame in content["gallery"]] == ["0003.png"]
    assert content["errors"]["count"] == 3
    assert all(f"000{index}." in "".join(content["errors"]["first"]) for index in range(3))
    assert str(tmp_path) not in (tmp_path / "report.html").read_text("utf-8")


def test_report_without_readable_frames_raises(make_dataset, run_report):
    root = make_dataset("d", ["a"], [[(3, *SQUARE[1:])]])
    with pytest.raises(synth.SynthError, match="class 3 has no name"):
        run_report(root)


@pytest.mark.parametrize("start", [".", "dätä", "dätä/images"])
def test_report_command_writes_outside_dataset(make_dataset, tmp_path, monkeypatch, start):
    root = make_dataset("dätä", ["a"], [[SQUARE]])
    before = sorted(root.rglob("*"))
    monkeypatch.chdir(tmp_path / start)
    for _ in range(2):  # an earlier report is replaced
        result = CliRunner().invoke(main, ["report", str(root)])
        assert result.exit_code == 0, result.output
    assert (tmp_path / "dätä-report.html").is_file()
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("d/page.html", "is inside"),
        ("photos/page.html", "is inside"),
        ("pages", "ends in .html"),
        ("mine.html", "not an unmodified output"),
    ],
)
def test_report_with_invalid_output_path_raises(make_dataset, tmp_path, out, message):
    dataset, photos = (make_dataset(name, ["a"], [[SQUARE]]) for name in ("d", "photos"))
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(synth.SynthError, match=message):
        synth.report(dataset, tmp_path / out, real=photos)
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "mine.html"]
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.slow
def test_comparison_of_photos_with_themselves_finds_no_gap(shared, run_report):
    photos = shared / "photos/lmo"
    content = run_report(photos, real=photos)
    assert content["frames"] == len(open_yolo_dataset(photos).items)
    assert [finding["suggestion"] for finding in content["real"]["findings"]] == [None] * 11
