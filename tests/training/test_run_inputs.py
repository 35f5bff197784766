"""What a run records about its inputs, and what it leaves after a failure."""

import errno
import json
import os
import shutil
from pathlib import Path

import albumentations
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import synth
from synth import SynthError
from synth.detection.fingerprints import ImageFingerprint, compute_image_digest, list_digests
from synth.training import checkpoint, dataloader
from synth.utils import disk_space, filesystem
from tests.detection.colour_finder import command
from tests.support import read_contents
from tests.training.toys import RecordingProgress, write_toy_dataset

OPTIONS = {"backbone": "test_resnet", "input_wh": (96, 64), "crop": 64, "batch": 2, "workers": 0}


def write_weights(directory, seed):
    directory.mkdir()
    torch.manual_seed(seed)
    save_file(timm.create_model("test_resnet").state_dict(), directory / "model.safetensors")
    return directory


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    """Return a directory with `toys`, `real`, `weights`, and the `run` that was trained on them."""
    root = tmp_path_factory.mktemp("private")
    write_toy_dataset(root / "toys")
    write_toy_dataset(root / "real", train=2, val=0, sides=(10, 16))
    write_weights(root / "weights", seed=0)
    albumentations.save(albumentations.Compose([albumentations.Blur()]), root / "recipe.json")
    train_in(root)
    return root


@pytest.fixture
def moved_root(trained_root, tmp_path):
    return shutil.copytree(trained_root, tmp_path / "moved")


def train_in(root, **changes):
    paths = {"real": root / "real", "weights": root / "weights", "recipe": root / "recipe.json"}
    return synth.train(root / "toys", root / "run", **OPTIONS | paths | {"steps": 1} | changes)


def test_train_with_moved_inputs_keeps_run(moved_root):
    train_in(moved_root, progress=(progress := RecordingProgress()))
    assert "has completed its 1 steps" in progress.text


@pytest.mark.parametrize(("name", "message"), [("toys", "images"), ("real", "real photos")])
def test_train_with_changed_pixels_refuses_run(moved_root, name, message):
    path, before = moved_root / name / "images/train/1.png", read_contents(moved_root / "run")
    Image.fromarray(np.asarray(Image.open(path)) // 2).save(path)
    with pytest.raises(SynthError, match=f"contains a run with other {message}"):
        train_in(moved_root)
    assert read_contents(moved_root / "run") == before


def test_train_with_changed_weights_refuses_run(moved_root):
    with pytest.raises(SynthError, match="other initial weights"):
        train_in(moved_root, weights=write_weights(moved_root / "other", seed=1))


@pytest.mark.parametrize(("weights", "message"), [(None, "started from"), ("gone", "is not read")])
def test_train_without_initial_weights_says_it_keeps_its_own(moved_root, weights, message):
    train_in(moved_root, weights=weights, progress=(progress := RecordingProgress()))
    assert message in progress.text


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
@pytest.mark.parametrize("seed", range(4))
def test_image_digest_with_one_changed_value_differs(tmp_path, suffix, seed):
    rng, path = np.random.default_rng(seed), tmp_path / f"image{suffix}"
    pixels = rng.integers(256, size=(300, 300, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, compress_level=0)  # so that the size stays the same
    digest = compute_image_digest(path)
    pixels[tuple(rng.integers(100, 200, 2))][0] ^= 1
    Image.fromarray(pixels).save(path, compress_level=0)
    assert compute_image_digest(path) != digest


def test_list_digests_with_repeated_boxes_omits_their_labels():
    fingerprints = [ImageFingerprint(name, name, boxes) for name, boxes in ("a1", "b1", "c2")]
    assert set(list_digests(fingerprints)) == {"a", "b", "c", fingerprints[2].label_digest}


def test_evaluate_on_moved_training_images_warns(moved_root):
    assert synth.evaluate(moved_root / "run", moved_root / "toys", report=False).warnings == []
    text = command("eval", moved_root / "run", moved_root / "toys", "--split", "all").stdout
    metrics = json.loads((moved_root / "run/eval/toys-all/metrics.json").read_bytes())
    assert "trained on 8 of these 10" in metrics["warnings"][0]
    assert metrics["warnings"][0] in text
    assert metrics["trained_on"] == 8


def test_evaluate_on_renamed_or_resized_training_images_counts_them(moved_root):
    for kind, suffix in (("images", ".png"), ("labels", ".txt")):
        (moved_root / f"toys/{kind}/train/0{suffix}").rename(
            moved_root / f"toys/{kind}/val/new{suffix}"
        )
    Image.open(moved_root / "toys/images/train/1.png").resize((48, 32)).save(
        moved_root / "toys/images/val/1.jpg"
    )
    (moved_root / "toys/images/train/1.png").unlink()
    (moved_root / "toys/labels/train/1.txt").rename(moved_root / "toys/labels/val/1.txt")
    result = synth.evaluate(moved_root / "run", moved_root / "toys", report=False)
    assert (result.trained_on, result.images) == (2, 4)


def test_evaluate_on_augmented_training_images_counts_copies(trained_root, tmp_path):
    synth.augment(trained_root / "toys", tmp_path / "augmented", copies=1, workers=1)
    result = synth.evaluate(trained_root / "run", tmp_path / "augmented", split="all", report=False)
    assert (result.trained_on, result.images) == (16, 18)


def test_run_files_with_absolute_arguments_hold_no_path(trained_root):
    directories = trained_root.name, str(Path(synth.__file__).parent), "site-packages"
    files = read_contents(trained_root / "run")
    assert files.keys() >= {"model.onnx", "training.json", "checkpoint.safetensors"}
    for name, content in files.items():
        assert not any(directory.encode() in content for directory in directories), name


@pytest.mark.parametrize("file_name", ["checkpoint", "training.json", "training.png", "model.onnx"])
def test_train_after_full_disk_resumes(moved_root, monkeypatch, file_name):
    shutil.rmtree(moved_root / "run")
    open_file = Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if path.name.startswith(f".{file_name}") and "w" in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        patch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.write_text(""))
        with pytest.raises(SynthError, match=r"disk is full.*run the same command again") as raised:
            train_in(moved_root)
        assert str(moved_root / "run" / file_name) in str(raised.value)
    assert synth.Detector(train_in(moved_root).model).class_names


def test_train_with_plot_held_open_finishes(moved_root, monkeypatch):
    replace = Path.replace

    def replace_unless_plot(source, target):
        if target.name == "training.png":
            raise PermissionError(errno.EACCES, "The file is in use")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_plot)
    monkeypatch.setattr(filesystem, "REPLACE_TIMEOUT_S", 0)
    assert train_in(moved_root, steps=2).history.finished_budget == "2 steps"


def test_train_with_locked_directory_refuses(moved_root, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LOCK_TIMEOUT_S", 0)
    with (
        filesystem.lock_directory(moved_root / "run"),
        pytest.raises(SynthError, match="Another synth"),
    ):
        train_in(moved_root, steps=2)


def test_train_with_full_shared_memory_names_it(moved_root, monkeypatch):
    monkeypatch.setattr(dataloader, "_SHARED_MEMORY_PATH", moved_root)
    monkeypatch.setattr(disk_space, "get_free_bytes", lambda _: 1000)
    with pytest.raises(SynthError, match="--shm-size"):
        train_in(moved_root, steps=2, workers=1)
