import shutil

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from augment import load_recipe
from synth import SynthError
from synth.dataset.yolo_dataset import DatasetItem
from synth.training.config import TrainingOptions
from synth.training.dataloader import BatchDataset
from synth.training.samples import BoxStatistics, open_dataset, open_photos, read_rgb
from synth.utils.progress import NULL_PROGRESS
from tests.training.toys import NAMES, RecordingProgress, write_toy_dataset

WIDE = {"size_wh": (320, 192), "sides": (30, 60)}


def make_batches(
    directory,
    recipe="camera",
    real=None,
    crop=96,
    input_wh=(320, 192),
    real_fraction=None,
    worker_count=1,
):
    dataset, _ = open_dataset(directory, NULL_PROGRESS)
    photos = real and open_photos(real, dataset.yolo.class_names, NULL_PROGRESS)
    options = TrainingOptions(
        "default", None, None, None, input_wh, crop, 8, bool(real), real_fraction, 0
    )
    settings = options.resolve_settings(
        dataset, photos, BoxStatistics.from_dataset(dataset), "", torch.device("cpu"), None
    )
    return BatchDataset(dataset, photos, load_recipe(recipe), settings, worker_count)


def segment_colour(pixels, class_id):
    """Return the mask of the pixels that have the colour of `class_id`."""
    return pixels[..., 2 * class_id].astype(int) > pixels[..., 1] * 1.5 + 30


def compute_mask_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("recipe", "crop", "input_wh"),
    [
        ("camera", 96, (320, 192)),
        ("camera", "whole", (160, 128)),
        (A.Compose([A.HorizontalFlip(), A.Resize(200, 180)]), 96, (320, 192)),
    ],
)
def test_batches_after_augmentation_keep_boxes_aligned(recipe, crop, input_wh, tmp_path):
    batches = make_batches(
        write_toy_dataset(tmp_path, **WIDE), recipe, crop=crop, input_wh=input_wh
    )
    checked_count = 0
    for batch in (batches[step] for step in range(8)):
        for image, pixels in enumerate(batch.images.numpy()):
            rows = batch.objects[batch.objects[:, 0] == image].numpy()
            covered = batch.ignore_mask[image].numpy().repeat(8, 0).repeat(8, 1)
            for class_id, *box in rows[:, 1:]:
                left, top, right, bottom = np.rint(box).astype(int)
                covered[max(top - 3, 0) : bottom + 3, max(left - 3, 0) : right + 3] = True
                is_cut = min(left, top, pixels.shape[1] - right, pixels.shape[0] - bottom) < 8
                if class_id == 0 or not is_cut:  # a plain box cannot bound a truncated disc
                    assert compute_mask_box(segment_colour(pixels, int(class_id))) == pytest.approx(
                        box, abs=3
                    )
                    checked_count += 1
            assert ((segment_colour(pixels, 0) | segment_colour(pixels, 1)) & ~covered).sum() < 40
    assert checked_count > 25


def test_batches_of_renders_have_class_map_inside_boxes(scara_dataset):
    batches, cell_count = make_batches(scara_dataset, input_wh=(640, 384), crop=160), 0
    for batch in (batches[step] for step in range(4)):
        for image, row, column in (batch.class_map > 0).nonzero().tolist():
            is_same_object = batch.objects[:, :2] == torch.tensor(
                [image, batch.class_map[image, row, column] - 1]
            )
            boxes, cell_xy = (
                batch.objects[is_same_object.all(1), 2:],
                (torch.tensor([column, row]) + 0.5) * 8,
            )
            inside = ((boxes[:, :2] - 5 < cell_xy) & (cell_xy < boxes[:, 2:] + 5)).all(1).any()
            cell_count += 1
            assert inside or batch.ignore_mask[image, max(row - 1, 0) : row + 2].any()
    assert cell_count > 200


def test_batch_depends_only_on_its_step(tmp_path):
    directory = write_toy_dataset(tmp_path, **WIDE)
    in_order = make_batches(directory)
    images = [in_order[step].images for step in range(3)]
    assert torch.equal(make_batches(directory)[2].images, images[2])
    assert not torch.equal(images[1], images[2])


def test_batches_across_workers_cover_every_image(tmp_path, monkeypatch):
    from synth.training import dataloader as module

    loaded_names, load = [], module.load_training_image
    monkeypatch.setattr(
        module, "load_training_image", lambda *a: loaded_names.append(a[1].name) or load(*a)
    )
    batches = make_batches(
        write_toy_dataset(tmp_path, 40), A.NoOp(), crop=64, input_wh=(96, 64), worker_count=2
    )
    for step in range(50):
        batches[step]
    assert sorted(map(int, loaded_names)) == list(range(40))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_read_rgb_with_exif_rotation_returns_upright_image(suffix, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 60)).save(file := tmp_path / f"photo{suffix}", exif=exif)
    assert read_rgb(DatasetItem(file, "train", "photo")).shape == (100, 60, 3)


def test_batches_with_real_photos_match_classes_by_name(tmp_path):
    dataset = write_toy_dataset(tmp_path / "renders", **WIDE)
    real = write_toy_dataset(tmp_path / "real", names=["hand", "Red_Block"], ids=(1, 0), **WIDE)
    (real / "labels/train/0.txt").unlink()
    open_photos(real, NAMES, progress := RecordingProgress())
    assert "7 real photos" in progress.text and "ignored: hand" in progress.text
    batches = make_batches(dataset, real=real, real_fraction=0.5, crop="whole")
    class_ids = torch.cat([batches[step].objects[:, 1] for step in range(12)])
    assert (class_ids == 0).sum() == pytest.approx(96, abs=6)
    assert (class_ids == 1).sum() == pytest.approx(48, abs=14)


def test_open_photos_with_unusable_dataset_raises(tmp_path):
    with pytest.raises(SynthError, match="their classes are: cat, dog"):
        open_photos(
            write_toy_dataset(tmp_path / "pets", names=["cat", "dog"]), NAMES, NULL_PROGRESS
        )
    held_out = write_toy_dataset(tmp_path / "held out")
    shutil.rmtree(held_out / "images/train")
    with pytest.raises(SynthError, match="held out for scoring"):
        open_photos(held_out, NAMES, NULL_PROGRESS)


@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ([400, 300], (320, 192)),
        ([400, 56], (960, 544)),  # the smallest class decides, though it is rare
        ([400, 20], (1920, 1088)),
    ],
)
def test_select_input_wh_returns_smallest_input_for_smallest_class(sides, expected):
    class_ids = np.array([0] * 97 + [1] * 3)
    sizes = np.take(sides, class_ids)[:, None].repeat(2, 1).astype(float)
    assert (
        BoxStatistics(class_ids, sizes, np.tile([1920.0, 1080], (100, 1))).select_input_wh()
        == expected
    )


def test_select_input_wh_with_tiny_boxes_upscales():
    statistics = BoxStatistics(np.zeros(1, int), np.array([[7.0, 7]]), np.array([[480.0, 640]]))
    assert statistics.select_input_wh() == (960, 1280)
