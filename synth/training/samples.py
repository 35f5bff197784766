"""Training datasets, input-size selection and decoded training images."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator

from augment import CroppedMask, Label
from augment.labels import Array, compute_bounding_box, compute_convex_hull, get_box_corners
from augment.recipe import MIN_VISIBLE_FRACTION
from synth.core.geometry import Floats, Ints, Pixels
from synth.dataset.discovery import match_classes
from synth.dataset.label_conversion import record_to_labels
from synth.dataset.manifest import find_provenance
from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset, open_yolo_dataset
from synth.detection.boxes import resize_image
from synth.detection.fingerprints import ImageFingerprint
from synth.detection.metadata import STRIDE
from synth.imaging.image_io import ImageReadError, read_header, read_image, read_pixels
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

MIN_SIDE_PX, MAX_SIDE_PX = 64, 4096  # of an input or a crop that the user specifies
_AUTO_LONG_SIDE_RANGE_PX = 320, 1920
_AUTO_CROP_RANGE_PX = 160, 384
_SMALL_BOX_RANGE_PX = 14, 28  # the input is scaled to bring the smallest class into this range
_MAX_SAMPLED_BOXES = 3000
_MAX_SAMPLED_IMAGES = 500
_BIT_DEPTH_SAMPLE_COUNT = 32

BACKGROUND_KEY = 0
_MAX_OVERLAP_FRACTION = 0.2  # of a polygon; less is attributed to imprecise labelling
_KEEP_AREA_FRACTION = 0.01  # of the image: an object with this visible area is always labelled
_MAX_RAISED_VISIBILITY = 0.4  # a crop that keeps a quarter of the object then keeps its label
_INVISIBLE_REASONS = ("underexposed", "overexposed")


@dataclass(frozen=True, eq=False)
class TrainingDataset:
    yolo: YoloDataset  # its items are only the training images
    class_ids: list[int | None]  # the detector's class id for each class of `yolo`
    label_counts: Ints  # per detector class
    label_digest: str  # of the class names, image names and labels
    has_amodal_boxes: bool
    is_scattered: bool  # False if the scene fixes positions, which may then define the classes
    fingerprints: list[ImageFingerprint]  # per item

    @property
    def image_digest(self) -> str:
        digests = "/".join(fingerprint.image_digest for fingerprint in self.fingerprints)
        return hashlib.sha256(digests.encode()).hexdigest()[:16]


def _require_training_items(yolo: YoloDataset, path: str | Path) -> list[DatasetItem]:
    if items := [item for item in yolo.items if item.split == "train"]:
        return items
    raise SynthError(
        f"{path} has only images that are held out for scoring. To train on them, list their "
        "directory under 'train:' in its data.yaml."
    )


def _log_bit_depth(items: list[DatasetItem]) -> None:
    """Decode one 16-bit image here, since the reader logs nothing in data loader workers."""
    for item in items[:: max(1, len(items) // _BIT_DEPTH_SAMPLE_COUNT)]:
        with suppress(ImageReadError):
            if read_header(item.image_path).is_16_bit:
                read_image(item.image_path)
                return


def _index_dataset(
    yolo: YoloDataset, items: list[DatasetItem], class_ids: list[int | None], class_count: int
) -> TrainingDataset:
    """Read every label file, so that an invalid one raises `SynthError` before training starts."""
    label_counts = np.zeros(class_count, int)
    digest = hashlib.sha256(json.dumps(yolo.class_names).encode())
    for item in items:
        lines, errors = yolo.parse_label_file(item.read_label())
        if errors:
            line_number, error = next(iter(errors.items()))
            raise SynthError(
                f"{item.label_path}, line {line_number}: {error}. `synth check` lists all errors."
            )
        labels = [(line.class_id, line.box_xyxy) for line in lines]
        digest.update(ascii((item.name, labels)).encode())
        for line in lines:
            if (class_id := class_ids[line.class_id]) is not None:
                label_counts[class_id] += 1
    fingerprints = map_threads(
        partial(ImageFingerprint.from_item, yolo), items, count_usable_cores()
    )
    _log_bit_depth(items)
    provenance = find_provenance(yolo.root)
    return TrainingDataset(
        replace(yolo, items=items),
        class_ids,
        label_counts,
        digest.hexdigest()[:16],
        has_amodal_boxes=bool(provenance and provenance.has_amodal_boxes),
        is_scattered=not provenance or provenance.is_scattered,
        fingerprints=list(fingerprints),
    )


def _format_names(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:5])) + (", ..." if len(names) > 5 else "")


def open_dataset(path: str | Path, progress: Progress) -> tuple[TrainingDataset, list[DatasetItem]]:
    """Return the training split of the YOLO dataset at `path`, and its validation items."""
    yolo = open_yolo_dataset(path)
    items = _require_training_items(yolo, path)
    class_count = len(yolo.class_names)
    dataset = _index_dataset(yolo, items, list(range(class_count)), class_count)
    if not dataset.label_counts.any():
        raise SynthError(f"The training images of {path} have no labels. See `synth check`.")
    if unlabelled := [item.image_path.name for item in items if not item.label_path.is_file()]:
        progress.log_message(
            f"{len(unlabelled)} images have no label file, so they count as background: "
            f"{_format_names(unlabelled)}"
        )
    counts = zip(yolo.class_names, dataset.label_counts, strict=True)
    if unused := [name for name, count in counts if not count]:
        progress.log_message(
            f"These classes have no training label, so cannot be learnt: {_format_names(unused)}"
        )
    return dataset, [item for item in yolo.items if item.split == "val"]


def open_photos(
    path: str | Path, class_names: Sequence[str], progress: Progress
) -> TrainingDataset:
    """Return the real photos at `path` that have a label file, mapped to `class_names` by name."""
    yolo = open_yolo_dataset(path)
    items = _require_training_items(yolo, path)
    labelled = [item for item in items if item.label_path.is_file()]
    class_ids = match_classes(yolo.class_names, class_names)
    dataset = _index_dataset(yolo, labelled, class_ids, len(class_names))
    if not (label_count := dataset.label_counts.sum()):
        raise SynthError(
            f"The photos of {path} have no label of the dataset's classes "
            f"({_format_names(class_names)}); their classes are: "
            f"{_format_names(yolo.class_names)}. Correct `names` in their data.yaml."
        )
    progress.log_message(f"Mixing in {len(labelled)} real photos with {label_count} labels.")
    if len(labelled) < len(items):
        progress.log_message(
            f"{len(items) - len(labelled)} photos have no label file, and are skipped."
        )
    pairs = zip(yolo.class_names, class_ids, strict=True)
    if extra := [name for name, class_id in pairs if class_id is None]:
        progress.log_message(
            f"Classes that only the photos have are ignored: {_format_names(extra)}"
        )
    if absent := [name for class_id, name in enumerate(class_names) if class_id not in class_ids]:
        progress.log_message(
            f"The photos are assumed to contain none of these: {_format_names(absent)}"
        )
    return dataset


def round_up_to_stride(side_px: float) -> int:
    return math.ceil(side_px / STRIDE - 1e-6) * STRIDE


def _compute_letterbox_scale(
    image_wh: Floats | tuple[int, int], input_wh: tuple[int, int]
) -> Floats:
    """Return the factor by which `letterbox_image` scales images with these `(..., 2)` sizes."""
    return np.asarray((np.sort(input_wh) / np.sort(image_wh)).min(axis=-1))


@dataclass(frozen=True, eq=False)
class BoxStatistics:
    """A sample of a dataset's boxes, with one row per box."""

    class_ids: Ints
    sizes_wh: Floats
    image_sizes_wh: Floats
    has_shapes: bool = False  # most boxes have a mask or a polygon

    @classmethod
    def from_dataset(cls, dataset: TrainingDataset) -> Self:
        rows: list[tuple[float, ...]] = []
        items = dataset.yolo.items
        shape_count = 0
        for image_count, index in enumerate(np.random.default_rng(0).permutation(len(items))):
            try:
                record = dataset.yolo.read_record(items[index])
            except ImageReadError:  # the training loop reports the file
                continue
            rows += [
                (class_id, right - left, bottom - top, *record["camera"]["resolution"])
                for class_id, (left, top, right, bottom) in get_labelled_boxes(record)
            ]
            shape_count += sum(
                bool(instance.get("mask") or instance.get("polygon"))
                for instance in record["instances"]
            )
            if len(rows) >= _MAX_SAMPLED_BOXES or (rows and image_count >= _MAX_SAMPLED_IMAGES):
                break
        if not rows:
            raise SynthError(
                f"No labelled image of {dataset.yolo.root} can be read. See `synth check`."
            )
        table = np.array(rows, float)
        has_shapes = 2 * shape_count > len(rows)
        return cls(table[:, 0].astype(int), table[:, 1:3], table[:, 3:], has_shapes)

    def scale_sizes(self, input_wh: tuple[int, int]) -> Floats:
        """Return the box sizes in pixels after letterboxing to `input_wh`."""
        return self.sizes_wh * _compute_letterbox_scale(self.image_sizes_wh, input_wh)[:, None]

    def select_input_wh(self) -> tuple[int, int]:
        """Return the smallest input, in the images' aspect ratio, that resolves every class."""
        long_sides = self.image_sizes_wh.max(axis=1)
        median_wh = self.image_sizes_wh[np.argsort(long_sides)[len(long_sides) // 2]]
        sizes = np.sqrt(self.sizes_wh.prod(axis=1)) * median_wh.max() / long_sides
        small_box_px = min(
            np.percentile(sizes[self.class_ids == class_id], 20) for class_id in set(self.class_ids)
        )
        scale = np.clip(1, *np.divide(_SMALL_BOX_RANGE_PX, small_box_px)).clip(max=2)
        long_side = round_up_to_stride(np.clip(median_wh.max() * scale, *_AUTO_LONG_SIDE_RANGE_PX))
        width, height = map(round_up_to_stride, median_wh * long_side / median_wh.max())
        return max(width, MIN_SIDE_PX), max(height, MIN_SIDE_PX)

    def estimate_max_side(self, input_wh: tuple[int, int]) -> float:
        """Return the 99.5th percentile of the boxes' longer sides, in input pixels."""
        return float(np.percentile(self.scale_sizes(input_wh).max(axis=1), 99.5))

    def select_crop_side(self, input_wh: tuple[int, int]) -> int:
        """Return a crop side that contains most boxes with some context."""
        large_box_px = np.percentile(self.scale_sizes(input_wh).max(axis=1), 90)
        return round_up_to_stride(float(np.clip(1.25 * large_box_px, *_AUTO_CROP_RANGE_PX)))


@dataclass(frozen=True, eq=False)
class TrainingImage:
    pixels: Pixels
    labels: list[Label]  # with polygons instead of masks, which transform ten times slower
    key_map: Array  # int16 instance map: each pixel's `Label.key`, or BACKGROUND_KEY
    has_overlaps: bool = False  # some pixels belong to two labels, such as a chip and its board

    @cached_property
    def is_separable(self) -> bool:
        """Whether `key_map` segments each object exactly. A plain box includes background."""
        return not self.has_overlaps and all(label.has_shape for label in self.labels)

    @cached_property
    def _next_level(self) -> TrainingImage:
        height, width = (max(side // 2, 1) for side in self.key_map.shape)
        scale_xy = np.divide((width, height), self.key_map.shape[::-1])
        return TrainingImage(
            resize_image(self.pixels, (width, height)),
            [_scale_label(label, label.class_id, label.key, scale_xy) for label in self.labels],
            cv2.resize(self.key_map, (width, height), interpolation=cv2.INTER_NEAREST_EXACT),
            self.has_overlaps,
        )

    def get_level(self, level: int) -> TrainingImage:
        """Return this image halved `level` times."""
        return self._next_level.get_level(level - 1) if level else self

    def sample_square(self, side_px: int, rng: Generator) -> tuple[slice, slice]:
        max_corner = np.subtract(self.key_map.shape, side_px).clip(0)
        top, left = rng.integers(0, max_corner, endpoint=True)
        return slice(top, top + side_px), slice(left, left + side_px)


def read_rgb(item: DatasetItem) -> Pixels | None:
    """Return the upright image, or None if the file is corrupt."""
    try:
        return read_pixels(item.image_path)
    except ImageReadError:
        return None


def compute_outline(label: Label) -> Array | None:
    """Return a simplified convex hull of the mask, which keeps the box tight under rotation."""
    if not label.mask:
        return label.polygon
    hull = compute_convex_hull(label.mask.boundary_points).astype(np.float32)
    hull = cv2.approxPolyDP(hull, 0.5, closed=True)[:, 0].astype(float)
    if len(hull) < 3:
        return get_box_corners(label.box)
    hull_min, hull_max = np.reshape(compute_bounding_box(hull), (2, 2))
    box_min, box_max = np.reshape(label.box, (2, 2))
    return np.asarray(box_min + (hull - hull_min) * (box_max - box_min) / (hull_max - hull_min))


def _scale_label(label: Label, class_id: int, key: int, scale_xy: Array) -> Label:
    outline = compute_outline(label)
    amodal_polygon = label.amodal_polygon if label.use_amodal_box else None
    visible_fraction = label.visible_fraction
    return Label(
        class_id,
        compute_bounding_box(get_box_corners(label.box) * scale_xy),
        polygon=None if outline is None else outline * scale_xy,
        amodal_polygon=None if amodal_polygon is None else amodal_polygon * scale_xy,
        use_amodal_box=label.use_amodal_box,
        # A label of the dataset is kept until augmentation occludes it further.
        visible_fraction=visible_fraction and max(visible_fraction, MIN_VISIBLE_FRACTION),
        key=key,
    )


def _rasterise_key_map(masks: list[CroppedMask], size_wh: tuple[int, int]) -> tuple[Array, bool]:
    """Return a map of keys from 1, with smaller masks on top, and whether any masks overlap."""
    key_map = np.full(size_wh[::-1], BACKGROUND_KEY, np.int16)
    has_overlaps = False
    for key, mask in sorted(enumerate(masks, 1), key=lambda pair: -pair[1].area):
        region = key_map[mask.region]
        if not has_overlaps:
            overlap_area = int(np.count_nonzero(region[mask.pixels]))
            has_overlaps = overlap_area > _MAX_OVERLAP_FRACTION * mask.area
        region[mask.pixels] = key
    return key_map, has_overlaps


def _raise_visibility(label: Label, area_fraction: float) -> Label:
    """Keep `label` while it covers `_KEEP_AREA_FRACTION` of the image, as the renderer does."""
    floor = min(MIN_VISIBLE_FRACTION * area_fraction / _KEEP_AREA_FRACTION, _MAX_RAISED_VISIBILITY)
    return replace(label, visible_fraction=floor) if 0 < label.visible_fraction < floor else label


def load_training_image(
    dataset: TrainingDataset, item: DatasetItem, input_wh: tuple[int, int]
) -> TrainingImage | None:
    """Return the image and its labels resized to fit `input_wh`, or None if it is corrupt."""
    if (rgb := read_rgb(item)) is None:
        return None
    image_wh = rgb.shape[1], rgb.shape[0]
    size_wh = np.rint(_compute_letterbox_scale(image_wh, input_wh) * image_wh).clip(1).astype(int)
    record = dataset.yolo.read_record(item)
    record_wh = record["camera"]["resolution"]
    masks: list[CroppedMask] = []
    labels: list[Label] = []
    for label in record_to_labels(record, dataset.has_amodal_boxes):
        is_invisible = record["instances"][label.key].get("unlabelled_reason") in _INVISIBLE_REASONS
        if (class_id := dataset.class_ids[label.class_id]) is not None and not is_invisible:
            masks.append(label.to_cropped_mask(record_wh))
            label = _raise_visibility(label, masks[-1].area / math.prod(record_wh))
            labels.append(_scale_label(label, class_id, len(masks), size_wh / record_wh))
    key_map, has_overlaps = _rasterise_key_map(masks, record_wh)
    width, height = size_wh.tolist()
    key_map = cv2.resize(key_map, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return TrainingImage(resize_image(rgb, (width, height)), labels, key_map, has_overlaps)
