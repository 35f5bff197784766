"""Resuming or extending an augmented dataset keeps a user's edits, and repairs corruption."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import synth
from synth.utils.progress import Progress
from tests.support import read_contents

# isort: off
import augment  # noqa: F401 (turns off Albumentations' update check)
import albumentations as A

# isort: on
FLIP = A.Compose([A.HorizontalFlip(p=1)])
SHARD = Path(__file__).parents[1] / "dataset/format_1/shard-1"
CORRECTED = b"1 0.2 0.5 0.2 0.4\n"


class MessageLog(Progress):
    def __init__(self):
        self.text = ""

    def log_message(self, message):
        self.text += message


@pytest.fixture
def source(tmp_path):
    root = tmp_path / "source"
    rng = np.random.default_rng(0)
    for split, name in (("train", "a"), ("train", "b"), ("val", "c")):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(50, 200, (30, 40, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"images/{split}/{name}.png")
        (root / f"labels/{split}/{name}.txt").write_bytes(b"0 0.3 0.5 0.25 0.4\n")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [nut, bolt]")
    return root


def write_later(path, content):
    """Write `content` as a user does: measurably later than synth wrote the record."""
    path.write_bytes(content)
    later_ns = path.stat().st_mtime_ns + 10**8
    os.utime(path, ns=(later_ns, later_ns))


def invert_image(path):
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path)


def read_values(path):
    return [float(word) for word in path.read_text().split()]


@pytest.mark.parametrize("name", ["train/a", "train/a_aug1", "val/c"])
@pytest.mark.parametrize("label", [CORRECTED, b""])
def test_augment_extended_after_label_edit_keeps_label(source, tmp_path, name, label):
    out = synth.augment(source, tmp_path / "out", copies=1).folder
    write_later(out / f"labels/{name}.txt", label)
    log = MessageLog()
    synth.augment(source, out, copies=2, progress=log)
    assert synth.augment(source, out, copies=2).new_copies == 0
    assert (out / f"labels/{name}.txt").read_bytes() == label
    assert f"Keeping edited files: {Path(f'labels/{name}.txt')}." in log.text


def test_augment_after_original_label_edit_updates_old_and_new_copies(source, tmp_path):
    out = synth.augment(source, tmp_path / "out", copies=1, recipe=FLIP).folder
    before = read_contents(source)
    (out / "labels/train/a.txt").write_bytes(CORRECTED)
    synth.augment(source, out, copies=2, recipe=FLIP)
    for name in ("a_aug1", "a_aug2"):
        assert read_values(out / f"labels/train/{name}.txt") == [1, 0.8, 0.5, 0.2, 0.4]
    assert read_contents(source) == before


def test_augment_after_original_image_edit_keeps_it_and_updates_copies(source, tmp_path):
    out = synth.augment(source, tmp_path / "out", copies=1, recipe=FLIP).folder
    invert_image(out / "images/train/a.png")
    edited = np.asarray(Image.open(out / "images/train/a.png"))
    synth.augment(source, out, copies=1, recipe=FLIP)
    assert np.array_equal(Image.open(out / "images/train/a.png"), edited)
    assert np.array_equal(Image.open(out / "images/train/a_aug1.png"), edited[:, ::-1])


def test_augment_after_source_label_edit_keeps_edited_copy_image_and_updates_its_label(
    source, tmp_path
):
    out = synth.augment(source, tmp_path / "out", copies=1, recipe=FLIP).folder
    invert_image(out / "images/train/a_aug1.png")
    edited = (out / "images/train/a_aug1.png").read_bytes()
    (source / "labels/train/a.txt").write_bytes(CORRECTED)
    synth.augment(source, out, copies=1, recipe=FLIP)
    assert (out / "images/train/a_aug1.png").read_bytes() == edited
    assert read_values(out / "labels/train/a_aug1.txt") == [1, 0.8, 0.5, 0.2, 0.4]


def test_augment_with_emptied_label_and_corrupt_image_keeps_label_in_later_runs(source, tmp_path):
    out = synth.augment(source, tmp_path / "out", copies=1).folder
    expected = read_contents(out) | {"labels/train/a_aug1.txt": b""}
    (out / "labels/train/a_aug1.txt").write_bytes(b"")
    (out / "images/train/a_aug1.png").write_bytes(b"")
    for _ in range(2):
        synth.augment(source, out, copies=1)
        assert read_contents(out) == expected


def test_augment_when_new_geometry_would_break_an_edited_label_keeps_copy_and_reports_it(tmp_path):
    out = synth.augment(SHARD, tmp_path / "out", copies=1).folder
    (out / "labels/train/000000_aug1.txt").write_text("0 .4 .4 .3 .3\n")
    (out / "labels/train/000000.txt").write_text("0 .3 .3 .2 .2\n")  # no mask, so no rotation
    before, log = read_contents(out), MessageLog()
    synth.augment(SHARD, out, copies=1, progress=log)
    assert read_contents(out) == before
    assert "not updated or repaired" in log.text
    (out / "labels/train/000000_aug1.txt").unlink()
    assert synth.augment(SHARD, out, copies=1).new_copies == 1
    assert not (out / "depth/train/000000_aug1.png").exists()


@pytest.mark.parametrize("seed", range(8))
def test_augment_after_random_edits_and_corruption_keeps_edits_and_repairs_the_rest(
    source, tmp_path, seed
):
    rng = random.Random(seed)
    reference = synth.augment(source, tmp_path / "reference").folder
    out = shutil.copytree(reference, tmp_path / "out")
    expected = read_contents(reference)
    for name in ("train/a_aug1", "train/a_aug2", "train/b_aug1", "val/c"):
        label_name, image_name = f"labels/{name}.txt", f"images/{name}.png"
        paths = [out / label_name, out / image_name, out / f"records/{name}.json"]
        action = rng.choice(["edit label", "edit image", "none"])
        if action == "edit label":
            paths.pop(0).write_bytes(CORRECTED)
            expected[label_name] = CORRECTED
        elif action == "edit image":
            invert_image(paths.pop(1))
            expected[image_name] = (out / image_name).read_bytes()
        path = rng.choice(paths)
        content = path.read_bytes()
        if rng.random() < 0.3:
            path.unlink()
        else:
            path.write_bytes(rng.choice([content[:7], bytes(len(content))]))
    synth.augment(source, out)
    assert read_contents(out) == expected
