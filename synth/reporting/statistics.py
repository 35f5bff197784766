"""Label statistics of a dataset, and the histograms that the report plots."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from synth.core.geometry import Floats, Ints
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.imaging.drawing import get_class_colour
from synth.imaging.image_io import ImageReadError, read_image
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

Table = NDArray[Any]  # a structured array
Json = dict[str, Any]

# Each histogram's minimum, maximum and bin count. Values outside the range go to the outer bins.
AXES = {
    "size": (-8, 0, 32),  # log2 of a fraction of the image's longer side
    "aspect": (-3.125, 3.125, 25),  # log2 of width over height
    "visible": (0, 1, 10),
    "brightness": (-8, 0, 24),  # log2 of the mean luminance
    "x": (0, 1, 24),
    "y": (0, 1, 16),
    "azimuth": (0, 360, 24),
    "elevation": (-90, 90, 12),
}
_MAX_LABEL_BIN_COUNT = 30
_RARE_CLASS_RATIO = 10
_TINY_SIZE = 8 / 640  # one cell of YOLO's finest grid, at its default input size
_MAX_TINY_FRACTION = 0.1
_MAX_LISTED_NAMES = 8

# Unknown values are NaN. Boxes are in pixels. `to_camera` is in metres, in the model's frame.
_OBJECT_DTYPE = np.dtype(
    [(name, "f4") for name in ("frame_index", "class_id", "is_labelled", "visible_fraction")]
    + [("box", "f4", 4), ("resolution", "f4", 2), ("to_camera", "f4", 3)]
)
_FRAME_FIELDS = "item_index", "width", "height", "azimuth", "elevation"
_FRAME_DTYPE = np.dtype([(name, "f8") for name in _FRAME_FIELDS])
_UNKNOWN_DIRECTION = [np.nan] * 3


@dataclass(frozen=True)
class DatasetStatistics:
    dataset: YoloDataset
    frames: Table  # readable frames; `item_index` refers to `dataset.items`
    objects: Table  # objects in view, with or without a label; `frame_index` refers to `frames`
    errors: dict[Path, str]  # by path of the skipped image

    @cached_property
    def labels(self) -> Table:
        return self.objects.compress(self.objects["is_labelled"] == 1)

    @cached_property
    def labels_per_frame(self) -> Ints:
        return np.bincount(self.labels["frame_index"].astype(int), minlength=len(self.frames))

    def get_item(self, frame_index: int) -> DatasetItem:
        return self.dataset.items[int(self.frames["item_index"][frame_index])]

    def split_by_class(self, table: Table) -> list[Table]:
        """Return the rows of `table` for each class id."""
        ordered = table[np.argsort(table["class_id"], kind="stable")]
        starts = np.searchsorted(ordered["class_id"], np.arange(len(self.dataset.class_names) + 1))
        return np.split(ordered, starts)[1:-1]


def compute_sides_px(objects: Table) -> Floats:
    """Return the `(n, 2)` widths and heights of the boxes."""
    boxes: Floats = objects["box"].astype(float)
    sides: Floats = boxes[:, 2:] - boxes[:, :2]
    return sides.clip(min=1e-3)


def compute_relative_sizes(objects: Table) -> Floats:
    """Return the square root of each box's area, as a fraction of the image's longer side.

    Detectors resize by that side, so the result is comparable between resolutions.
    """
    sizes_px = np.sqrt(compute_sides_px(objects).prod(axis=1))
    return np.asarray(sizes_px / objects["resolution"].max(axis=1))


def compute_camera_directions(record: Record) -> Floats | None:
    """Return `(n, 3)` vectors from each instance's centre to the camera, in the model's frame.

    Returns None if a pose is missing from `record`.
    """
    cam_from_world = record["camera"].get("cam_from_world")
    world_from_model = [instance.get("world_from_model") for instance in record["instances"]]
    if not (cam_from_world and world_from_model and all(world_from_model)):
        return None
    cam_from_model = np.array(cam_from_world) @ np.array(world_from_model)
    camera_positions = -(cam_from_model[:, :3, :3] * cam_from_model[:, :3, 3:]).sum(axis=1)
    centres = np.array([instance["bounds_m"] for instance in record["instances"]]).sum(axis=1) / 2
    return np.asarray(camera_positions - centres)


def _iter_object_rows(record: Record, frame_index: int) -> Iterator[list[float]]:
    """Yield the flattened `_OBJECT_DTYPE` row of each instance that has a box."""
    directions = compute_camera_directions(record)
    for index, instance in enumerate(record["instances"]):
        if box := instance["label_box"] or instance.get("full_box"):
            visible_fraction = instance.get("visible_fraction")
            yield [
                frame_index,
                instance["class_id"],
                bool(instance["label_box"]),
                np.nan if visible_fraction is None else visible_fraction,
                *box,
                *record["camera"]["resolution"],
                *(_UNKNOWN_DIRECTION if directions is None else directions[index].tolist()),
            ]


def collect_statistics(dataset: YoloDataset, progress: Progress) -> DatasetStatistics:
    """Read the labels and records of all frames, without decoding images."""
    frames = array("d")
    objects = array("f")
    errors = {}
    progress.start(f"Reading {dataset.root.name}", len(dataset.items))
    for item_index, item in enumerate(dataset.items):
        progress.advance()
        try:
            record = dataset.read_record(item)
        except (SynthError, OSError) as error:
            errors[item.image_path] = str(error)
            continue
        for row in _iter_object_rows(record, frame_index=len(frames) // len(_FRAME_FIELDS)):
            objects.fromlist(row)
        view = record["camera"].get("view") or {}
        angles = view.get("azimuth_deg", np.nan), view.get("elevation_deg", np.nan)
        frames.extend((item_index, *record["camera"]["resolution"], *angles))
    if not frames:
        reason = next(iter(errors.values()), "It contains no images.")
        raise SynthError(f"{dataset.root} has no readable frame. {reason}")
    return DatasetStatistics(
        dataset, np.frombuffer(frames, _FRAME_DTYPE), np.frombuffer(objects, _OBJECT_DTYPE), errors
    )


def sample_frames(statistics: DatasetStatistics, count: int, max_per_class: int) -> list[int]:
    """Return a stratified sample of `count` frame indices, or more if needed to cover each class.

    Each class, and the frames without labels, first get a quota of up to `max_per_class` frames.
    """
    order = np.random.default_rng(0).permutation(len(statistics.frames))
    ranks = np.argsort(order)
    is_selected = np.zeros(len(order), bool)
    strata: list[Ints] = [
        np.unique(labels["frame_index"]).astype(int)
        for labels in statistics.split_by_class(statistics.labels)
    ]
    strata.append(np.flatnonzero(statistics.labels_per_frame == 0))
    quota = min(max_per_class, max(count // len(strata), 1))
    for stratum in sorted(strata, key=len):
        unselected = stratum[~is_selected[stratum]]
        missing_count = max(quota - (len(stratum) - len(unselected)), 0)
        is_selected[unselected[np.argsort(ranks[unselected])[:missing_count]]] = True
    is_selected[order[~is_selected[order]][: max(count - is_selected.sum(), 0)]] = True
    return list(np.flatnonzero(is_selected).tolist())


def map_frames[T](
    function: Callable[[DatasetItem, Record, Image.Image], T],
    statistics: DatasetStatistics,
    frame_indices: Sequence[int],
    max_side_px: int,
    progress: Progress,
) -> list[T]:
    """Apply `function` to each downscaled frame. Unreadable ones go to `statistics.errors`."""

    def process_frame(frame_index: int) -> T | None:
        item = statistics.get_item(frame_index)
        try:
            image = read_image(item.image_path, max_side_px).image
            record = statistics.dataset.read_record(item)
        except ImageReadError as error:
            statistics.errors[item.image_path] = f"{item.image_path}: {error.reason}"
            return None
        image.thumbnail((max_side_px, max_side_px), reducing_gap=1.5)
        return function(item, record, image)

    results = []
    for result in map_threads(process_frame, frame_indices, count_usable_cores()):
        progress.advance()
        if result is not None:
            results.append(result)
    return results


def compute_histogram(**values_by_axis: Floats) -> list[int] | None:
    """Return row-major bin counts over the named `AXES`, or None if no sample is finite."""
    is_finite = np.isfinite(np.stack([*values_by_axis.values()])).all(axis=0)
    if not is_finite.any():
        return None
    cell_indices = np.zeros(is_finite.sum(), int)
    cell_count = 1
    for axis, values in values_by_axis.items():
        low, high, bin_count = AXES[axis]
        bins = ((values[is_finite] - low) / (high - low) * bin_count).clip(0, bin_count - 1)
        cell_indices = cell_indices * bin_count + bins.astype(int)
        cell_count *= bin_count
    return list(np.bincount(cell_indices, minlength=cell_count).tolist())


def _build_charts(objects: Table) -> Json:
    labels = objects[objects["is_labelled"] == 1]
    unlabelled = objects[objects["is_labelled"] == 0]
    width, height = compute_sides_px(labels).T
    x, y = ((labels["box"][:, :2] + labels["box"][:, 2:]) / 2 / labels["resolution"]).T
    camera_x, camera_y, camera_z = labels["to_camera"].T
    return {
        "size": compute_histogram(size=np.log2(compute_relative_sizes(labels))),
        "aspect": compute_histogram(aspect=np.log2(width / height)),
        "position": compute_histogram(y=y, x=x),
        "visible": compute_histogram(visible=labels["visible_fraction"]),
        "unlabelled": compute_histogram(visible=unlabelled["visible_fraction"]),
        "viewpoints": compute_histogram(
            elevation=np.degrees(np.arctan2(camera_z, np.hypot(camera_x, camera_y))),
            azimuth=np.degrees(np.arctan2(camera_y, camera_x)) % 360,
        ),
    }


def _summarise_classes(
    statistics: DatasetStatistics, split_ids: Ints, split_count: int
) -> list[Json]:
    """Return the counts and charts of each class. `split_ids` has one value per frame."""
    summaries = []
    for class_id, objects in enumerate(statistics.split_by_class(statistics.objects)):
        labels = objects[objects["is_labelled"] == 1]
        frame_indices = labels["frame_index"].astype(int)
        sizes_px = np.sqrt(compute_sides_px(labels).prod(axis=1))
        summaries.append(
            {
                "name": str(statistics.dataset.class_names[class_id]),
                "colour": "#" + bytes(get_class_colour(class_id)).hex(),
                "labels": np.bincount(split_ids[frame_indices], minlength=split_count).tolist(),
                "frames": len(np.unique(frame_indices)),
                "sidePx": float(np.median(sizes_px)) if len(labels) else None,
                "charts": _build_charts(objects),
            }
        )
    return summaries


def format_names(names: list[str]) -> str:
    """Join the first few `names`, and count the remainder."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _find_warnings(
    statistics: DatasetStatistics, classes: list[Json], splits: list[str]
) -> list[str]:
    if not len(statistics.labels):
        return ["No frame has a label."]
    class_counts = [(summary["name"], summary["labels"]) for summary in classes]
    max_total = max(sum(counts) for _, counts in class_counts)
    names_by_warning = {
        "No labels at all": [name for name, counts in class_counts if not any(counts)],
        **{
            f"No labels in {split}": [
                name for name, counts in class_counts if any(counts) and not counts[split_id]
            ]
            for split_id, split in enumerate(splits)
        },
        "Under a tenth of the most frequent class's labels": [
            name for name, counts in class_counts if 0 < sum(counts) * _RARE_CLASS_RATIO < max_total
        ],
    }
    warnings = [
        f"{text}: {format_names(names)}." for text, names in names_by_warning.items() if names
    ]
    tiny_fraction = np.mean(compute_relative_sizes(statistics.labels) < _TINY_SIZE)
    if tiny_fraction > _MAX_TINY_FRACTION:
        warnings.append(
            f"{tiny_fraction:.0%} of the boxes would be under 8 px across in a detector's 640 px "
            "input. Move the camera closer, or train at a higher resolution."
        )
    return warnings


def summarise_distributions(statistics: DatasetStatistics) -> Json:
    """Return the totals, histograms and warnings that the viewer displays."""
    frames = statistics.frames
    label_counts = statistics.labels_per_frame
    frame_splits = [statistics.get_item(index).split for index in range(len(frames))]
    split_counts = Counter(frame_splits)
    splits = list(split_counts)
    split_ids = np.array([splits.index(split) for split in frame_splits])
    classes = _summarise_classes(statistics, split_ids, len(splits))
    resolutions = Counter(zip(frames["width"].tolist(), frames["height"].tolist(), strict=True))
    bin_width = int(label_counts.max()) // _MAX_LABEL_BIN_COUNT + 1
    return {
        "axes": AXES,
        "frames": len(frames),
        "emptyFrames": int((label_counts == 0).sum()),
        "splits": list(split_counts.items()),
        "resolution": resolutions.most_common(1)[0][0],
        "resolutions": len(resolutions),
        "classes": classes,
        "charts": _build_charts(statistics.objects),
        "perFrame": {"step": bin_width, "counts": np.bincount(label_counts // bin_width).tolist()},
        "orbit": compute_histogram(elevation=frames["elevation"], azimuth=frames["azimuth"] % 360),
        "warnings": _find_warnings(statistics, classes, splits),
    }
