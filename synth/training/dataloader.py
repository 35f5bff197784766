"""Crop sampling, batch assembly and the data loader."""

import math
import multiprocessing
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import psutil
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import augment.builtin  # noqa: F401 (registers the built-in transforms in a spawned worker)
from augment import Label, Recipe, RecipeError, Warp
from augment.labels import Array
from augment.recipe import MIN_VISIBLE_FRACTION
from augment.warp import make_translation_matrix, warp_image
from synth.core.geometry import Floats, Pixels
from synth.detection.boxes import PAD_VALUE
from synth.models.anchor_free import ImagePyramid
from synth.models.base import BACKGROUND_CLASS, CLASS_MAP_STRIDE, UNKNOWN_CLASS, Targets
from synth.models.registry import MODEL_SPECS
from synth.training.config import Settings
from synth.training.copy_paste import apply_copy_paste
from synth.training.samples import (
    BACKGROUND_KEY,
    TrainingDataset,
    TrainingImage,
    load_training_image,
    round_up_to_stride,
)
from synth.utils.disk_space import require_space
from synth.utils.errors import SynthError

_OBJECT_CROP_PROBABILITY = 0.85  # the other crops are placed uniformly, and supply negatives
_MAX_JITTER_FRACTION = 0.35  # of the crop side: the offset between object and crop centres
_ADJACENT_LEVEL_PROBABILITY = 0.2  # each level also trains on objects outside its size range
_MAX_ZOOM = 1.25
_WINDOW_SCALE = 1.2  # the recipe's input exceeds the crop, so that warps seldom expose a border
_MIN_RETAINED_FRACTION = 0.25  # of an object that the crop truncates
_MIN_BOX_SIDE_PX = 2
# Without a pyramid, some batches have fewer, larger crops, which contain large objects entirely.
_LARGE_CROP_INTERVAL_STEPS = 4
_LARGE_CROP_SCALE = 1.6

_CROPS_PER_DECODE = 6
_MIN_BUFFER_SIZE, _MAX_BUFFER_SIZE = 16, 256  # images in the shuffle buffer
_MAX_CACHE_BYTES = 4e9
_CACHED_BYTES_PER_PIXEL = 7
_PREFETCH_COUNT = 3  # batches per worker
_SHARED_MEMORY_PATH = Path("/dev/shm")


@dataclass(frozen=True, eq=False)
class Crop:
    pixels: Pixels
    level: int  # of the image pyramid
    class_ids: list[int]
    boxes_xyxy: Floats
    class_map: Array  # see `Targets`
    ignore_mask: Array


def _make_scale_matrix(scale: float) -> Array:
    return np.diag([scale, scale, 1.0])


def _extract_window(
    pixels: Array, labels: list[Label], centre_xy: Array, zoom: float, size_wh: tuple[int, int]
) -> tuple[Array, list[Label], Array]:
    """Return the pixels and labels around `centre_xy`, and the image-to-window matrix."""
    width, height = size_wh
    left, top = np.rint(centre_xy * zoom - np.divide(size_wh, 2)).astype(int).tolist()
    matrix = make_translation_matrix(-left, -top) @ _make_scale_matrix(zoom)
    if zoom == 1:  # slicing is many times faster than warping
        window = pixels[max(top, 0) : top + height, max(left, 0) : left + width]
        pad_top, pad_left = max(-top, 0), max(-left, 0)
        pad_bottom, pad_right = height - pad_top - len(window), width - pad_left - window.shape[1]
        padding = pad_top, pad_bottom, pad_left, pad_right
        window = cv2.copyMakeBorder(window, *padding, cv2.BORDER_CONSTANT, None, (PAD_VALUE,) * 3)
    else:
        window = warp_image(pixels, matrix, size_wh, cv2.INTER_LINEAR, PAD_VALUE)
    warp = Warp.identity((pixels.shape[1], pixels.shape[0])).compose(matrix, size_wh)
    min_x, min_y, max_x, max_y = np.divide([left, top, left + width, top + height], zoom)
    intersecting = (
        label
        for label in labels
        if label.box[0] < max_x and label.box[2] > min_x
        if label.box[1] < max_y and label.box[3] > min_y
    )
    return window, list(filter(None, map(warp.transform_label, intersecting))), matrix


def _sample_window_centre(
    image: TrainingImage, box_xyxy: Array | None, window_wh: Array, rng: Generator
) -> Array:
    """Sample a centre near `box_xyxy`, or uniformly, that keeps the window inside the image."""
    image_wh = np.array(image.pixels.shape[1::-1])
    if box_xyxy is None:
        centre_xy = rng.uniform(0, image_wh)
    else:
        top_left, bottom_right = box_xyxy.reshape(2, 2)
        margin_xy = (window_wh - (bottom_right - top_left)) / 2
        jitter_xy = np.clip(margin_xy, 0.1 * window_wh, _MAX_JITTER_FRACTION * window_wh)
        centre_xy = (top_left + bottom_right) / 2 + rng.uniform(-jitter_xy, jitter_xy)
    return np.asarray(centre_xy.clip(*np.sort([window_wh / 2, image_wh - window_wh / 2], axis=0)))


def _is_training_target(label: Label, crop_wh: tuple[int, int], min_side_px: float) -> bool:
    """Return whether enough of `label` is in the crop. Otherwise its cells are ignored."""
    left, top, right, bottom = label.label_box
    width, height = right - left, bottom - top
    if max(width, height) < min_side_px:
        return False
    visible, retained = label.visible_fraction, label.retained_fraction
    is_large = width * height * visible > _MIN_RETAINED_FRACTION * math.prod(crop_wh)
    is_retained = (
        retained >= _MIN_RETAINED_FRACTION and visible * retained >= 0.99 * MIN_VISIBLE_FRACTION
    )
    is_resolved = min(width, height) >= _MIN_BOX_SIDE_PX or retained > 0.99
    return bool(visible and is_resolved and (is_retained or is_large))


def _compute_class_map(
    window: TrainingImage, crop_from_window: Array, grid_wh: tuple[int, int]
) -> Array:
    grid_from_window = _make_scale_matrix(1 / CLASS_MAP_STRIDE) @ crop_from_window
    keys = warp_image(window.key_map, grid_from_window, grid_wh, cv2.INTER_NEAREST, BACKGROUND_KEY)
    class_map = np.where(keys == BACKGROUND_KEY, BACKGROUND_CLASS, UNKNOWN_CLASS).astype(np.int16)
    for label in window.labels:
        if label.has_shape:
            class_map[keys == label.key] = label.class_id + 1
    return class_map


@dataclass(frozen=True, eq=False)
class CropSampler:
    recipe: Recipe
    class_weights: Floats  # the relative probability of centring a crop on each class
    pyramid: ImagePyramid
    use_whole_frames: bool

    def _sample_box_and_level(
        self, image: TrainingImage, rng: Generator
    ) -> tuple[Array | None, int]:
        """Sample a pyramid level and a box in its pixels. The box is None for a uniform crop."""
        labels = [label for label in image.labels if label.visible_fraction]
        if not labels or rng.random() > _OBJECT_CROP_PROBABILITY:
            return None, int(rng.integers(min(self.pyramid.levels, 2)))
        weights = self.class_weights[[label.class_id for label in labels]]
        box_xyxy = np.array(labels[rng.choice(len(labels), p=weights / weights.sum())].box)
        side_px = (box_xyxy[2:] - box_xyxy[:2]).max()
        if rng.random() < _ADJACENT_LEVEL_PROBABILITY:
            side_px *= rng.choice([0.5, 2])
        level = self.pyramid.select_level(side_px)
        return box_xyxy / 2**level, level

    def sample_crop(
        self,
        image: TrainingImage,
        crop_wh: tuple[int, int],
        rng: Generator,
        sample_donor: Callable[[], TrainingImage] | None,
    ) -> Crop:
        """Sample an augmented crop. `sample_donor` supplies images for copy-paste, if enabled."""
        zoom = 1.0
        window_wh = crop_wh
        if not self.use_whole_frames:
            # Half of the crops are not resampled, and so stay as sharp as images at inference.
            zoom = _MAX_ZOOM ** rng.uniform(-1, 1) if rng.random() < 0.5 else 1.0
            width, height = (2 * round(side * _WINDOW_SCALE / 2) for side in crop_wh)
            window_wh = width, height
        box_xyxy, level = self._sample_box_and_level(image, rng)
        image = image.get_level(level)
        centre_xy = _sample_window_centre(image, box_xyxy, np.divide(crop_wh, zoom), rng)
        pixels, labels, matrix = _extract_window(
            image.pixels, image.labels, centre_xy, zoom, window_wh
        )
        key_map = warp_image(image.key_map, matrix, window_wh, cv2.INTER_NEAREST, BACKGROUND_KEY)
        window = TrainingImage(pixels, labels, key_map)
        if sample_donor and image.is_separable:
            window = apply_copy_paste(
                window, lambda: sample_donor().get_level(level), rng, self.recipe.colour_strength
            )
        return self._augment_window(window, level, crop_wh, rng)

    def _augment_window(
        self, window: TrainingImage, level: int, crop_wh: tuple[int, int], rng: Generator
    ) -> Crop:
        result = self.recipe(window.pixels, window.labels, rng, min_visible=0)
        result_wh = np.array(result.image.shape[1::-1])
        # Undo any resizing by the recipe, which must not change the scale of the objects.
        zoom = math.sqrt(window.key_map.size / result_wh.prod())
        dropped = [replace(label, visible_fraction=0.0) for label in result.unlabelled]
        pixels, labels, matrix = _extract_window(
            result.image, result.labels + dropped, result_wh / 2, zoom, crop_wh
        )
        grid_wh = crop_wh[0] // CLASS_MAP_STRIDE, crop_wh[1] // CLASS_MAP_STRIDE
        if result.warp:
            class_map = _compute_class_map(window, matrix @ result.warp.matrix, grid_wh)
        else:
            class_map = np.full(grid_wh[::-1], UNKNOWN_CLASS, np.int16)
        ignore_mask = np.zeros(grid_wh[::-1], bool)
        targets = []
        for label in labels:
            if _is_training_target(label, crop_wh, self.pyramid.compute_min_side(level)):
                targets.append(label)
            else:
                left, top, right, bottom = (int(edge / CLASS_MAP_STRIDE) for edge in label.box)
                ignore_mask[top : bottom + 1, left : right + 1] = True
        class_ids = [label.class_id for label in targets]
        boxes = np.reshape([label.label_box for label in targets], (-1, 4)).clip(0, crop_wh * 2)
        return Crop(pixels, level, class_ids, boxes, class_map, ignore_mask)


@dataclass
class Batch:
    images: Tensor  # uint8 (batch, height, width, 3)
    levels: Tensor  # (batch,): of the image pyramid
    objects: Tensor  # (n, 6): image index, class id and box
    class_map: Tensor  # see `Targets`
    ignore_mask: Tensor
    corrupt_paths: list[str]  # images that failed to decode while this batch was sampled

    def slice_minibatch(
        self, start: int, stop: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Targets]:
        """Return the images from `start` to `stop`, their levels and their targets, on `device`."""
        rows = self.objects[(self.objects[:, 0] >= start) & (self.objects[:, 0] < stop)].to(device)
        images, levels, class_map, ignore_mask = (
            tensor[start:stop].to(device)
            for tensor in (self.images, self.levels, self.class_map, self.ignore_mask)
        )
        indices = rows[:, :2].long()
        targets = Targets(
            indices[:, 0] - start, indices[:, 1], rows[:, 2:], class_map.long(), ignore_mask
        )
        return images, levels, targets


def _collate_crops(crops: list[Crop], corrupt_paths: list[str]) -> Batch:
    rows = [
        (image_index, class_id, *box)
        for image_index, crop in enumerate(crops)
        for class_id, box in zip(crop.class_ids, crop.boxes_xyxy.tolist(), strict=True)
    ]
    images, levels, class_map, ignore_mask = (
        torch.from_numpy(np.stack([getattr(crop, name) for crop in crops]))
        for name in ("pixels", "level", "class_map", "ignore_mask")
    )
    objects = torch.tensor(rows).float().view(-1, 6)
    return Batch(images, levels, objects, class_map, ignore_mask, corrupt_paths)


class ShuffleBuffer:
    """A window that slides over a shuffled dataset, with an LRU cache of decoded images.

    Decoding an image costs more than cropping it, and a large dataset does not fit in memory.
    """

    def __init__(self, dataset: TrainingDataset, settings: Settings, worker_count: int) -> None:
        self._dataset = dataset
        self._input_wh = settings.input_wh
        self._worker_count = worker_count
        self._order = np.random.default_rng(settings.seed).permutation(len(dataset.yolo.items))
        cache_bytes = min(psutil.virtual_memory().total / 8, _MAX_CACHE_BYTES) / worker_count
        capacity = int(cache_bytes / (_CACHED_BYTES_PER_PIXEL * np.prod(settings.input_wh)))
        self._buffer_size = int(np.clip(capacity // 2, _MIN_BUFFER_SIZE, _MAX_BUFFER_SIZE))
        self._cache_capacity = max(capacity, 2 * self._buffer_size)
        self._cache: OrderedDict[int, TrainingImage | None] = OrderedDict()

    def _load_image(self, index: int, corrupt_paths: list[str]) -> TrainingImage | None:
        if index not in self._cache:
            item = self._dataset.yolo.items[index]
            self._cache[index] = load_training_image(self._dataset, item, self._input_wh)
            if self._cache[index] is None:
                corrupt_paths.append(str(item.image_path))
            if len(self._cache) > self._cache_capacity:
                self._cache.popitem(last=False)
        self._cache.move_to_end(index)
        return self._cache[index]

    def sample_image(
        self, worker_index: int, sample_count: float, rng: Generator, corrupt_paths: list[str]
    ) -> TrainingImage:
        """Sample an image for a worker that has consumed `sample_count` so far.

        Images that fail to decode are skipped and appended to `corrupt_paths`.
        """
        is_sharded = len(self._order) >= self._worker_count * _MIN_BUFFER_SIZE
        order = self._order[worker_index :: self._worker_count] if is_sharded else self._order
        buffer_end = int(sample_count / _CROPS_PER_DECODE) + _MIN_BUFFER_SIZE
        start = buffer_end - 1 - int(rng.integers(min(self._buffer_size, buffer_end)))
        for position in range(start, start + len(order)):
            if image := self._load_image(int(order[position % len(order)]), corrupt_paths):
                return image
        raise SynthError(f"No image of {self._dataset.yolo.root} can be read. See `synth check`.")


class BatchDataset(Dataset[Batch | SynthError]):
    """Batches indexed by step. Each depends only on the step, the settings and the worker count."""

    def __init__(
        self,
        dataset: TrainingDataset,
        real_dataset: TrainingDataset | None,
        recipe: Recipe,
        settings: Settings,
        worker_count: int,
    ) -> None:
        self._settings = settings
        self._worker_count = worker_count
        self._buffer = ShuffleBuffer(dataset, settings, worker_count)
        self._real_buffer = real_dataset and ShuffleBuffer(real_dataset, settings, worker_count)
        self._has_large_crops = not MODEL_SPECS[settings.model].defaults.use_pyramid
        class_weights = 1 / np.sqrt(dataset.label_counts + 1)  # oversamples rare classes
        self._sampler = CropSampler(recipe, class_weights, settings.pyramid, settings.crop is None)

    def _compute_batch_shape(self, step: int) -> tuple[int, tuple[int, int]]:
        """Return the image count and the crop size of `step`. Their product is nearly constant."""
        width, height = self._settings.input_wh
        if (side := self._settings.crop) is None:
            return self._settings.batch, (width, height)
        pixel_count = self._settings.batch * min(side, width) * min(side, height)
        if self._has_large_crops and (step + 1) % _LARGE_CROP_INTERVAL_STEPS == 0:
            side = round_up_to_stride(side * _LARGE_CROP_SCALE)
        width, height = min(side, width), min(side, height)
        return max(round(pixel_count / (width * height)), 1), (width, height)

    @property
    def batch_bytes(self) -> int:
        image_count, (width, height) = self._compute_batch_shape(0)
        return 3 * image_count * width * height

    def _sample_batch(self, step: int) -> Batch:
        settings = self._settings
        rng = np.random.default_rng([settings.seed, step])
        worker_step, worker_index = divmod(step, self._worker_count)
        sample_count = worker_step * settings.batch
        image_count, crop_wh = self._compute_batch_shape(step)
        crops: list[Crop] = []
        corrupt_paths: list[str] = []
        sample_image = partial(
            self._buffer.sample_image, worker_index, sample_count, rng, corrupt_paths
        )
        sample_donor = sample_image if settings.paste else None
        for _ in range(image_count):
            if self._real_buffer and rng.random() < settings.real_share:
                real_count = sample_count * settings.real_share
                image = self._real_buffer.sample_image(worker_index, real_count, rng, corrupt_paths)
            else:
                image = sample_image()
            crops.append(self._sampler.sample_crop(image, crop_wh, rng, sample_donor))
        return _collate_crops(crops, corrupt_paths)

    def __getitem__(self, step: int) -> Batch | SynthError:
        try:
            return self._sample_batch(step)
        except (SynthError, RecipeError) as error:
            # If it were raised, torch would add the worker's traceback to the message.
            return SynthError(str(error))


def _initialise_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves a checkpoint, then stops it
    cv2.setNumThreads(0)


def _unwrap_batch(result: Batch | SynthError) -> Batch:
    if isinstance(result, SynthError):
        raise result
    return result


def _require_shared_memory(batches: BatchDataset, worker_count: int) -> None:
    """Raise if queued batches exceed Linux's shared memory, where torch would crash or hang."""
    if worker_count and _SHARED_MEMORY_PATH.is_dir():
        required_bytes = batches.batch_bytes * (worker_count * _PREFETCH_COUNT + 1)
        hint = "Reduce --workers, or in Docker pass --shm-size 2g."
        require_space(_SHARED_MEMORY_PATH, required_bytes, hint=hint)


def _select_start_method() -> str | None:
    """Return "fork" on Linux, unless the caller chose "spawn". None is the platform's default.

    Linux's default, "forkserver", imports torch and the caller's script again for the workers.
    """
    is_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not is_spawn else None


@contextmanager
def open_batch_stream(
    batches: BatchDataset, first_step: int, worker_count: int
) -> Iterator[Iterator[Batch]]:
    """Yield an infinite iterator over the batches from `first_step` on."""
    _require_shared_memory(batches, worker_count)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=count(first_step),
        num_workers=worker_count,
        worker_init_fn=_initialise_worker,
        multiprocessing_context=_select_start_method() if worker_count else None,
        prefetch_factor=_PREFETCH_COUNT if worker_count else None,
    )
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)  # a forked worker would deadlock on OpenCV's thread pool
    stream = (_unwrap_batch(result) for result in loader)
    try:
        yield stream
    finally:
        stream.close()
        cv2.setNumThreads(thread_count)
