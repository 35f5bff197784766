"""Drawn datasets that a detector learns in seconds: red blocks and blue discs."""

import cv2
import numpy as np
from PIL import Image

from synth.dataset.yolo_format import format_box_labels, format_data_yaml
from synth.utils.progress import Progress

NAMES = ["red block", "blue disc"]
COLOURS = [(220, 30, 30), (30, 30, 220)]


def make_toy_frame(seed, size_wh=(96, 64), sides=(18, 30)):
    """Return pixels and pairs of class id and box, with one object in each half."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(90, 130, (*size_wh[::-1], 1), np.uint8).repeat(3, axis=2)
    labels, half_width = [], size_wh[0] // 2
    for half_index, class_id in enumerate(rng.permutation(2).tolist()):
        side = int(rng.integers(*sides)) | 1
        left = half_index * half_width + int(rng.integers(half_width - side))
        top = int(rng.integers(size_wh[1] - side))
        if class_id:
            cv2.circle(pixels, (left + side // 2, top + side // 2), side // 2, COLOURS[1], -1)
        else:
            pixels[top : top + side, left : left + side] = COLOURS[0]
        labels.append((class_id, (left, top, left + side, top + side)))
    return pixels, labels


def write_toy_dataset(directory, train=8, val=2, names=NAMES, ids=(0, 1), **frame_options):
    """Write a YOLO dataset. `ids` are the indices of the block and the disc in `names`."""
    for index in range(train + val):
        pixels, labels = make_toy_frame(index, **frame_options)
        split = "train" if index < train else "val"
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"images/{split}/{index}.png")
        text = format_box_labels(
            [(ids[class_id], box) for class_id, box in labels], pixels.shape[1::-1]
        )
        (directory / f"labels/{split}/{index}.txt").write_text(text)
    (directory / "data.yaml").write_text(format_data_yaml(names))
    return directory


class RecordingProgress(Progress):
    def __init__(self):
        self.text = ""

    def log_message(self, message):
        self.text += message + "\n"
