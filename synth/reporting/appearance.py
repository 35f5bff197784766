"""Brightness and colour statistics, measured identically on renders and photos."""

import colorsys
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from synth.core import masks
from synth.core.colour import (
    average_hsv,
    estimate_hsv_jitter,
    linear_to_lab,
    linear_to_srgb,
    srgb_to_hsv,
    srgb_to_linear,
    subtract_hsv,
)
from synth.core.geometry import Floats, Vector
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem
from synth.reporting.statistics import DatasetStatistics, map_frames, sample_frames
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

_FRAME_COUNT = 150
_FRAMES_PER_CLASS = 20
_MAX_PATCHES_PER_CLASS = 3  # in one frame
_SIDE_PX = 640
_LUMINANCE_WEIGHTS = np.array([0.2126, 0.7152, 0.0722])
_LINEAR_FROM_SRGB8 = srgb_to_linear(np.arange(256) / 255)
_MIN_LUMINANCE = 2.0**-10


def srgb_to_lab(srgb: Vector) -> Floats:
    """Convert sRGB values from 0 to 1 to `(n, 3)` CIELAB."""
    return linear_to_lab(srgb_to_linear(srgb).reshape(-1, 3))


def apply_exposure(srgb: Vector, stops: float) -> Floats:
    return linear_to_srgb((srgb_to_linear(srgb) * 2**stops).clip(0, 1))


@dataclass(frozen=True)
class ColourSamples:
    """The colour samples of one class, or of the background."""

    srgb: Floats  # (n, 3), from 0 to 1

    @cached_property
    def _sample_hsv(self) -> Floats:
        return np.array([srgb_to_hsv(rgb) for rgb in self.srgb])

    @cached_property
    def typical_hsv(self) -> Floats:
        return average_hsv(self._sample_hsv)

    @property
    def typical_srgb(self) -> Floats:
        return np.array(colorsys.hsv_to_rgb(*(self.typical_hsv / (360, 1, 1))))

    @property
    def jitter(self) -> Floats:
        return estimate_hsv_jitter(subtract_hsv(self._sample_hsv, self.typical_hsv))

    @property
    def chroma_spread(self) -> float:
        """The median distance from the typical colour in the CIELAB a*b* plane."""
        differences = srgb_to_lab(self.srgb) - srgb_to_lab(self.typical_srgb)
        return float(np.median(np.hypot(*differences[:, 1:].T)))


@dataclass(frozen=True)
class Appearance:
    statistics: DatasetStatistics
    stops: Floats  # log2 of each sampled frame's mean luminance
    background: ColourSamples  # each sampled frame's median colour
    classes: dict[int, ColourSamples]  # the median colour of each box's centre patch
    mask_coverage: dict[int, float]  # median fraction of that patch inside the mask; 1 if unknown


@dataclass(frozen=True)
class _FrameAppearance:
    stops: float
    colour: Floats
    patches: list[tuple[int, Floats, float]]  # class id, colour and mask coverage


def _get_centre_slices(box: Vector, scale: float) -> tuple[slice, slice]:
    """Return the rows and columns of the central half of `box`, as photos have no masks."""
    left, top, right, bottom = np.array(box) * scale
    rows, columns = (
        slice(int((3 * low + high) / 4), int((low + 3 * high) / 4) + 1)
        for low, high in ((top, bottom), (left, right))
    )
    return rows, columns


def _measure_frame(_: DatasetItem, record: Record, image: Image.Image) -> _FrameAppearance:
    pixels = np.asarray(image)
    scale = image.width / record["camera"]["resolution"][0]
    patches = []
    patch_counts = defaultdict[int, int](int)
    for instance in record["instances"]:
        box = instance["label_box"]
        if not box or patch_counts[instance["class_id"]] == _MAX_PATCHES_PER_CLASS:
            continue
        patch = pixels[_get_centre_slices(box, scale)].reshape(-1, 3)
        if len(patch):
            mask = instance.get("mask")
            coverage = masks.decode_mask(mask)[_get_centre_slices(box, 1)].mean() if mask else 1.0
            patches.append((instance["class_id"], np.median(patch, axis=0) / 255, float(coverage)))
            patch_counts[instance["class_id"]] += 1
    subsample = pixels[::4, ::4].reshape(-1, 3)
    luminance = _LINEAR_FROM_SRGB8[subsample].mean(axis=0) @ _LUMINANCE_WEIGHTS
    stops = np.log2(max(luminance, _MIN_LUMINANCE))
    return _FrameAppearance(stops, np.median(subsample, axis=0) / 255, patches)


def measure_appearance(statistics: DatasetStatistics, progress: Progress) -> Appearance:
    """Measure brightness and colours in a sample of the dataset's frames."""
    root = statistics.dataset.root
    frame_indices = sample_frames(statistics, _FRAME_COUNT, _FRAMES_PER_CLASS)
    progress.start(f"Measuring colour in {root.name}", len(frame_indices))
    frames = map_frames(_measure_frame, statistics, frame_indices, _SIDE_PX, progress)
    if not frames:
        raise SynthError(f"{root} has no readable image. {next(iter(statistics.errors.values()))}")
    colours = defaultdict(list)
    coverages = defaultdict(list)
    for frame in frames:
        for class_id, colour, coverage in frame.patches:
            colours[class_id].append(colour)
            coverages[class_id].append(coverage)
    return Appearance(
        statistics,
        stops=np.array([frame.stops for frame in frames]),
        background=ColourSamples(np.array([frame.colour for frame in frames])),
        classes={class_id: ColourSamples(np.array(colours[class_id])) for class_id in colours},
        mask_coverage={class_id: float(np.median(coverages[class_id])) for class_id in coverages},
    )
