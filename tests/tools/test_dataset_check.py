import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import synth
from synth.cli import main
from tests.imaging.sample_images import place, with_part
from tests.support import read_contents
from tests.tools.image_edits import EDITS

TWO_LABELS = "0 .3 .3 .2 .2\n1 .7 .7 .2 .2\n"


def add_image(root, name, image, label=TWO_LABELS):
    for kind in ("images", "labels"):
        (root / kind / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / "images" / name, quality=92)
    (root / "labels" / name).with_suffix(".txt").write_bytes(label.encode())


@pytest.fixture
def root(tmp_path):
    directory = tmp_path / "pièces"
    for seed, name in enumerate(["train/a.jpg", "train/b.png", "train/c.jpg", "val/d.jpg"]):
        add_image(directory, name, place(seed))
    (directory / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [nut, bolt]")
    return directory


def summarise_findings(findings):
    return [(finding.kind, *(file.name for file in finding.files)) for finding in findings]


def test_check_with_irregular_valid_files_passes_without_modifying_them(root):
    (root / "labels/train/a.txt").write_bytes(b"\xef\xbb\xbf0\t.3 .3  .2 .2 \r\n\r\n")
    (root / "labels/train/classes.txt").write_text("nut\nbolt")
    (root / "images/train/._a.jpg").write_bytes(b"litter")
    before = read_contents(root)
    result = synth.check(root)
    assert (result.findings, result.images, result.labels) == ([], {"train": 3, "val": 1}, 7)
    assert read_contents(root) == before


@pytest.mark.parametrize("name", ["a.jpg", "b.png"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.95])
def test_check_with_truncated_image_reports_broken_image(root, name, fraction):
    content = (file := root / "images/train" / name).read_bytes()
    file.write_bytes(content[: int(len(content) * fraction)])
    assert summarise_findings(synth.check(root).problems) == [("broken image", name)]


def test_check_with_flipped_bit_or_tiny_image_reports_broken_image(root):
    content = bytearray((root / "images/train/b.png").read_bytes())
    content[len(content) // 2] ^= 1
    (root / "images/train/b.png").write_bytes(content)
    place(9, (40, 9)).save(root / "images/train/c.jpg")
    assert summarise_findings(synth.check(root).problems) == [
        ("broken image", name) for name in ("b.png", "c.jpg")
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 .5 .5 .1 .1", "class 2 has no name"),
        ("0 160 120 30 30", "outside 0 to 1"),
        ("0 .5 .5 0 .1", "no area"),
        ("0 .5 .5 .1", "has 4 values"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("0 nan .5 .1 .1", "outside 0 to 1"),
        ("0 .9 .5 .6 .1", "20% beyond the image"),
    ],
)
def test_check_with_invalid_label_line_reports_line_and_cause(root, line, cause):
    (root / "labels/train/a.txt").write_text(TWO_LABELS + line)
    [problem] = synth.check(root).problems
    assert problem.kind == "bad label"
    assert "a.txt, line 3" in problem.message
    assert cause in problem.message


def test_check_with_wrong_keypoint_count_reports_kpt_shape(root):
    with (root / "data.yaml").open("a") as file:
        file.write("\nkpt_shape: [2, 2]")
    for label in root.glob("labels/*/*"):
        label.write_text(TWO_LABELS.replace("\n", " .3 .3 .4 .4\n"))
    (root / "labels/train/a.txt").write_text("0 .3 .3 .2 .2 .3 .3")
    [problem] = synth.check(root).problems
    assert "2 values after its box, and 'kpt_shape' asks for 4" in problem.message


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("labels/train/gone.txt", "has no image"),
        ("labels/val/a.txt", "has no image"),
        ("labels/test/e.txt", "has no image"),
        ("images/train/a.txt", "is not read"),
    ],
)
def test_check_with_unused_label_file_reports_orphan(root, file, cause):
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(TWO_LABELS)
    [problem] = synth.check(root).problems
    assert (problem.kind, problem.files) == ("orphaned label", (root / file,))
    assert cause in problem.message


def test_check_with_class_missing_from_split_reports_absent_class(root):
    (root / "labels/val/d.txt").write_text("0 .3 .3 .2 .2")
    [problem] = synth.check(root).problems
    assert "'bolt' (class 1) has no label in val" in problem.message


def test_check_with_minor_defects_reports_only_warnings(root):
    (root / "labels/train/a.txt").unlink()
    (root / "labels/train/b.txt").write_text(TWO_LABELS + TWO_LABELS[:14])
    add_image(root, "train/c.png", Image.new("RGB", (64, 64), "grey"))
    result = synth.check(root)
    assert result.ok
    assert sorted(summarise_findings(result.warnings)) == [
        ("blank image", "c.png"),
        ("missing label file", "a.jpg"),
        ("repeated label", "b.txt"),
        ("shared label file", "c.jpg", "c.png"),
    ]


def test_check_with_edited_copies_reports_only_cross_split_duplicates(root):
    for index, edit in enumerate(EDITS.values()):
        add_image(root, f"train/{index}.jpg", place(100 + index))
        add_image(root, f"val/{index}_copy.jpg", edit(place(100 + index)))
    add_image(root, "train/twin.jpg", place(2))
    expected = [
        ("near-duplicate", f"{index}_copy.jpg", f"{index}.jpg") for index in range(len(EDITS))
    ]
    assert sorted(summarise_findings(synth.check(root).problems)) == sorted(expected)


def test_check_with_fixed_camera_reports_only_true_duplicates(root):
    for index in range(10):
        left, name = 20 + 28 * index, f"{'val' if index % 2 else 'train'}/{index}.jpg"
        label = f"0 {(left + 7) / 320} {107 / 240} {14 / 320} {14 / 240}"
        add_image(root, name, with_part(place(50), left, 100), label)
    assert synth.check(root).findings == []
    add_image(root, "train/grey.jpg", with_part(place(50), left, 100).convert("L"), label)
    assert summarise_findings(synth.check(root).findings) == [
        ("near-duplicate", "9.jpg", "grey.jpg")
    ]


def test_check_with_image_listed_in_two_splits_reports_duplicate(root):
    (root / "data.yaml").write_text("train: images\nval: images/val\nnames: [nut, bolt]")
    assert summarise_findings(synth.check(root).problems) == [("near-duplicate", "d.jpg")]


def test_check_on_render_reports_only_corruption_and_leakage(scara_dataset, tmp_path):
    def get_findings():
        return summarise_findings(
            finding for finding in synth.check(root).findings if finding.kind != "absent class"
        )

    root = shutil.copytree(scara_dataset, tmp_path / "render")
    assert get_findings() == []
    (root / "images/train/000001.png").write_bytes(b"")
    (root / "depth/train/000002.png").write_bytes(b"")
    Image.open(root / "images/train/000000.png").save(root / "images/val/x.jpg", quality=85)
    shutil.copy(root / "labels/train/000000.txt", root / "labels/val/x.txt")
    assert get_findings() == [
        ("broken image", "000001.png"),
        ("broken image", "000002.png"),
        ("near-duplicate", "x.jpg", "000000.png"),
    ]


def test_check_command_with_problems_lists_them_and_exits_1(root):
    assert CliRunner().invoke(main, ["check", str(root)]).exit_code == 0
    (root / "images/train/a.jpg").write_text("<html>")
    shutil.copy(root / "images/train/c.jpg", root / "images/val/d.jpg")
    plain, as_json = (
        CliRunner().invoke(main, ["check", str(root), *options]) for options in ([], ["--json"])
    )
    assert plain.exit_code == as_json.exit_code == 1
    assert "a.jpg: not an image" in plain.stdout
    assert "Problems: broken image 1, near-duplicate 1" in plain.stdout
    kinds = [finding["kind"] for finding in json.loads(as_json.stdout)["findings"]]
    assert kinds == ["broken image", "near-duplicate"]


@pytest.mark.parametrize("name", ["lmo", "shapes"])
def test_check_on_real_photos_reports_no_problem(shared, name):
    assert synth.check(shared / "photos" / name).problems == []


def test_check_tiny_boxes_and_labels_on_black_are_counted(root):
    noise = np.random.default_rng(0).integers(0, 6, (200, 400, 3), np.uint8)
    add_image(root, "train/black.png", Image.fromarray(noise))
    noise[100:108, 200:208] = 255
    add_image(root, "train/led.png", Image.fromarray(noise), "0 .51 .52 .02 .04")
    tiny_lines = "0 .2 .2 .01 .02\n0 .4 .4 .0025 .005\n"  # 4 and 1 px
    add_image(root, "train/e.png", place(7, (400, 200)), f"{tiny_lines}0 .6 .6 .0125 .005")
    result = synth.check(root)
    assert (result.tiny_boxes, result.labels_on_black, result.ok) == (2, 2, True)
    expected = [("label on black image", "black.png", "black.txt"), ("tiny box", "e.txt")]
    assert summarise_findings(result.findings) == expected
    output = CliRunner().invoke(main, ["check", str(root)]).output
    assert "Tiny boxes: 2; labels on black images: 2" in output


def test_check_unsupported_image_is_named_and_its_label_is_no_orphan(root):
    add_image(root, "train/e.gif", place(7))
    assert summarise_findings(synth.check(root).findings) == [("skipped image", "e.gif")]
