"""The colour and silhouette of a sample of each class's training objects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np

from augment import Label
from synth.core.geometry import Bools, Floats, Pixels
from synth.dataset.label_conversion import record_to_labels
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.imaging.image_io import read_image
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError

_OBJECTS_PER_CLASS = 60
_MAX_LABEL_FILE_COUNT = 4000
_MAX_IMAGE_COUNT = 400
_MAX_THREAD_COUNT = 8
_MIN_DECODED_SIDE_PX = 480
_MIN_OBJECT_SIDE_PX = 4
_CROP_SIDE_PX = 32
_GRID_SIZE = 5
_MIN_CONTRAST = 6.0  # CIELAB distance from every background colour


@dataclass(frozen=True)
class ObjectAppearance:
    class_id: int
    rgb: Floats  # the median, from 0 to 255
    silhouette: Floats | None  # see `_describe_silhouette`; None if it matches its background
    proportions: Floats | None  # of a rendered model: its two shorter extents / its longest


def _segment_box(pixels: Pixels, box: Floats) -> tuple[Pixels, Bools, bool]:
    """Return a small crop of `box`, the object's mask in it, and whether that mask is reliable.

    The mask is the pixels that differ from all around the box, or the whole box if too few do.
    """
    scale = _CROP_SIDE_PX / (box[2:] - box[:2]).max()
    margin_px = max(2, round(2 / scale))
    left, top, right, bottom = np.rint(box).astype(int).tolist()
    outer_left, outer_top = max(left - margin_px, 0), max(top - margin_px, 0)
    crop = pixels[outer_top : bottom + margin_px, outer_left : right + margin_px]
    in_box: Pixels = np.zeros(crop.shape[:2], np.uint8)
    in_box[top - outer_top : bottom - outer_top, left - outer_left : right - outer_left] = 1
    if scale < 1:
        size_wh = [math.ceil(side_px * scale) for side_px in crop.shape[1::-1]]
        crop, in_box = (
            np.asarray(cv2.resize(array, size_wh, interpolation=cv2.INTER_NEAREST_EXACT), np.uint8)
            for array in (crop, in_box)
        )
    lab = cv2.cvtColor(crop.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    mask = in_box.astype(bool)
    border = lab[~cv2.dilate(in_box, np.ones((3, 3), np.uint8)).astype(bool)]
    if len(border) and mask.any():
        contrast = np.linalg.norm(lab[mask][:, None] - border[::2], axis=2).min(axis=1)
        is_foreground = contrast >= max(_MIN_CONTRAST, np.quantile(contrast, 0.75) / 4)
        if is_foreground.mean() > 0.1:
            mask[mask.copy()] = is_foreground
            return crop, mask, True
    return crop, mask, False


def _describe_silhouette(mask: Bools) -> Floats:
    """Return shape features that do not depend on size or colour.

    The first three are rotation-invariant: log elongation, convex hull area / rectangle area, and
    solidity. The rest are the box's log aspect ratio, and the coverage of a grid over the box.
    """
    centres = np.argwhere(mask).astype(np.float32)
    corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)], np.float32)
    hull = cv2.convexHull((cv2.convexHull(centres) + corners).reshape(-1, 2))
    short_side, long_side = sorted(cv2.minAreaRect(hull)[1])
    hull_area = cv2.contourArea(hull)
    rectangle_fill = hull_area / (short_side * long_side)
    invariants = [np.log(long_side / short_side), rectangle_fill, len(centres) / hull_area]
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    tight_mask = mask[top : top + height, left : left + width].astype(np.float32)
    coverage = cv2.resize(tight_mask, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
    return np.array([*invariants, np.log(width / height), *coverage.ravel()])


def _crop_object(
    pixels: Pixels, label: Label, size_wh: tuple[int, int]
) -> tuple[Pixels, Bools, bool]:
    """Return the same as `_segment_box` for any label. `size_wh` is the image's full size."""
    scale_xy = np.divide(pixels.shape[1::-1], size_wh)
    if not label.has_shape:
        return _segment_box(pixels, np.multiply(label.box, np.tile(scale_xy, 2)))
    cropped_mask = label.to_cropped_mask(size_wh)
    left, top, right, bottom = (
        np.multiply(cropped_mask.box, np.tile(scale_xy, 2)).astype(int).tolist()
    )
    crop = pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
    mask = cv2.resize(
        cropped_mask.pixels.view(np.uint8), crop.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )
    return crop, mask.astype(bool), True


def _measure_proportions(instance: Record) -> Floats | None:
    if "bounds_m" not in instance:
        return None
    extents = np.sort(np.ptp(instance["bounds_m"], axis=0))
    return np.asarray(extents[:2] / (extents[2] or 1))


def _measure_image(dataset: YoloDataset, item: DatasetItem) -> list[ObjectAppearance]:
    try:
        record = dataset.read_record(item)
        pixels = np.asarray(read_image(item.image_path, _MIN_DECODED_SIDE_PX).image)
    except SynthError, OSError:  # the caller reports the file when it reads it
        return []
    width, height = record["camera"]["resolution"]
    appearances = []
    for label in record_to_labels(record, use_amodal_boxes=False):
        left, top, right, bottom = label.box
        short_side_px = min(right - left, bottom - top) * pixels.shape[1] / width
        if not label.visible_fraction or short_side_px < _MIN_OBJECT_SIDE_PX:
            continue
        crop, mask, is_reliable = _crop_object(pixels, label, (width, height))
        if mask.any():
            rgb = np.median(crop[mask], axis=0)
            proportions = _measure_proportions(record["instances"][label.key])
            silhouette = _describe_silhouette(mask) if is_reliable else None
            appearances.append(ObjectAppearance(label.class_id, rgb, silhouette, proportions))
    return appearances


def _select_items(dataset: YoloDataset) -> Iterator[DatasetItem]:
    """Yield training images in a fixed random order, until every class has enough objects."""
    items = [item for item in dataset.items if item.split == "train"]
    object_counts = Counter[int]()
    image_count = 0
    for index in np.random.default_rng(0).permutation(len(items))[:_MAX_LABEL_FILE_COUNT]:
        class_ids = []
        with suppress(SynthError, OSError):
            class_ids = [
                line.class_id for line in dataset.parse_label_file(items[index].read_label())[0]
            ]
        if any(object_counts[class_id] < _OBJECTS_PER_CLASS for class_id in class_ids):
            yield items[index]
            image_count += 1
            object_counts.update(class_ids)
            min_count = min(object_counts[class_id] for class_id in range(len(dataset.class_names)))
            if image_count == _MAX_IMAGE_COUNT or min_count >= _OBJECTS_PER_CLASS:
                return


def sample_appearances(dataset: YoloDataset) -> dict[int, list[ObjectAppearance]]:
    """Return a deterministic sample of the training objects by class id."""
    samples = defaultdict(list)
    thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
    for appearances in map_threads(
        lambda item: _measure_image(dataset, item), _select_items(dataset), thread_count
    ):
        for appearance in appearances:
            samples[appearance.class_id].append(appearance)
    return {class_id: samples[class_id][: 2 * _OBJECTS_PER_CLASS] for class_id in sorted(samples)}
