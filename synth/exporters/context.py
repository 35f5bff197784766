"""The interface between `synth.export` and a format: `Exporter` and `ExportContext`."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from synth.dataset.image_files import get_portable_suffix
from synth.dataset.manifest import (
    MANIFEST_FILE_NAME,
    Manifest,
    compute_flip_indices,
    find_provenance,
)
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.dataset.yolo_format import KeypointSchema, Points
from synth.imaging.image_io import SUFFIX_BY_FORMAT, encode_image, read_header, read_pixels
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.disk_space import round_up_to_blocks
from synth.utils.errors import SynthError
from synth.utils.filesystem import link_or_copy
from synth.utils.process_pool import map_processes
from synth.utils.progress import NULL_PROGRESS, Progress

_MAX_THREAD_COUNT = 16


def _convert_image(source: Path, suffix: str) -> bytes | None:
    """Return `source` as an upright 8-bit file with `suffix`, or None if it already is one."""
    header = read_header(source)
    if header.is_portable and SUFFIX_BY_FORMAT[header.format] == suffix:
        return None
    pixels = read_pixels(source)
    if header.is_grey and suffix == ".png":  # VOC's annotations declare three channels
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
    return encode_image(pixels, "png" if suffix == ".png" else "jpeg")


class ImageQueue:
    """Assigns each image's output name immediately, and transfers it after the labels.

    Only images are ever hard-linked, so no edit of an exported annotation reaches the source.
    """

    def __init__(self, directory: Path, mode: str) -> None:
        self._directory = directory
        self._mode = mode
        self._transfers: list[tuple[Path, str]] = []

    def _get_suffix(self, source: Path) -> str:
        return ".jpg" if self._mode == "jpeg" else get_portable_suffix(source)

    def add(self, source: Path, stem: str) -> str:
        """Queue `source` for `stem`, a relative path with no suffix. Return the suffix it gets."""
        suffix = self._get_suffix(source)
        self._transfers.append((source, stem + suffix))
        return suffix

    def estimate_size_bytes(self, source: Path) -> int:
        """Return the disk space that adding this image would take."""
        if content := _convert_image(source, self._get_suffix(source)):
            return round_up_to_blocks(len(content))
        is_linked = self._mode == "link" and source.stat().st_dev == self._directory.stat().st_dev
        return 0 if is_linked else round_up_to_blocks(source.stat().st_size)

    def transfer_images(self, progress: Progress) -> None:
        progress.start("Images", len(self._transfers), "images")
        thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
        for _ in map_threads(self._transfer_image, self._transfers, thread_count):
            progress.advance()

    def _transfer_image(self, transfer: tuple[Path, str]) -> None:
        source, relative_path = transfer
        target = self._directory / relative_path
        if content := _convert_image(source, target.suffix):
            target.write_bytes(content)
        elif self._mode == "link":
            link_or_copy(source.resolve(), target)
        else:
            shutil.copyfile(source, target)


@dataclass(frozen=True, slots=True)
class ExportSample:
    """One image of the dataset, with its parsed record."""

    item: DatasetItem
    record: Record
    labelled_instances: list[Record]
    size_wh: tuple[int, int]


@dataclass
class ExportContext:
    """The input and output of one export. Paths in its methods are relative to `directory`."""

    dataset: YoloDataset
    format: str
    directory: Path
    images: ImageQueue
    scene: str | Path | None
    progress: Progress
    label_count: int = 0

    @cached_property
    def manifest(self) -> Manifest | None:
        """The dataset's manifest, or None if it was not rendered."""
        root = self.dataset.root
        return Manifest.read(root) if (root / MANIFEST_FILE_NAME).exists() else None

    @cached_property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(item.split for item in self.dataset.items))

    def load_sample(self, item: DatasetItem) -> ExportSample:
        record = self.dataset.read_record(item)
        labelled = [instance for instance in record["instances"] if instance["label_box"]]
        return ExportSample(item, record, labelled, tuple(record["camera"]["resolution"]))

    def iter_samples(
        self, sort_key: Callable[[DatasetItem], Any] | None = None
    ) -> Iterator[ExportSample]:
        """Yield each sample, and update `progress` and `label_count`."""
        self.progress.start("Labels", len(self.dataset.items))
        for item in sorted(self.dataset.items, key=sort_key) if sort_key else self.dataset.items:
            sample = self.load_sample(item)
            self.label_count += len(sample.labelled_instances)
            yield sample
            self.progress.advance()

    def map_samples[T](
        self, function: Callable[[ExportContext, ExportSample], T]
    ) -> Iterator[tuple[DatasetItem, T]]:
        """Yield each item and its result. `function` must not write: it may be in a subprocess."""
        items = self.dataset.items
        self.progress.start("Labels", len(items))
        # The context is pickled for each chunk, so the item lists are removed.
        dataset = replace(self.dataset, items=[], duplicate_items=[])
        worker_context = replace(
            self, dataset=dataset, images=ImageQueue(self.directory, ""), progress=NULL_PROGRESS
        )
        results = map_processes(partial(worker_context._process_item, function), items)
        for item, (label_count, result) in zip(items, results, strict=True):
            self.label_count += label_count
            yield item, result
            self.progress.advance()

    def _process_item[T](
        self, function: Callable[[ExportContext, ExportSample], T], item: DatasetItem
    ) -> tuple[int, T]:
        sample = self.load_sample(item)
        return len(sample.labelled_instances), function(self, sample)

    def make_directories(self, *paths: str) -> None:
        for path in paths:
            (self.directory / path).mkdir(parents=True, exist_ok=True)

    def write_file(self, path: str, content: str | bytes) -> None:
        (self.directory / path).write_bytes(
            content.encode() if isinstance(content, str) else content
        )

    def write_lines(self, path: str, lines: list[str]) -> None:
        self.write_file(path, "".join(f"{line}\n" for line in lines))

    def write_json(self, path: str, content: Any) -> None:
        self.write_file(path, json.dumps(content))

    def make_missing_data_error(self, item: DatasetItem, data_name: str) -> SynthError:
        """Return the error for an `item` that lacks `data_name`, such as masks or keypoints."""
        has_record = item.get_sibling_path("records", ".json").exists()
        if has_record and find_provenance(self.dataset.root):
            cause = (
                "the image, its label file or its record was changed after rendering. To restore "
                "the frame, delete the changed file and run the command that made the dataset again"
            )
        else:
            cause = "its label file does not hold them. Export a dataset from `synth render`"
        return SynthError(
            f"{self.format} needs {data_name}, and {item.image_path} has none: {cause}, "
            "or choose coco, voc, darknet or yolo. Nothing was exported."
        )


def get_size_bytes(path: Path) -> int:
    """Return the size of a file, or 0 if it does not exist."""
    return path.stat().st_size if path.is_file() else 0


def estimate_image_and_label_bytes(context: ExportContext, item: DatasetItem) -> int:
    """Return the disk usage of `item` in a format that writes only its image and its labels."""
    # No format's labels are much longer than the record or label file that they come from.
    record_bytes = get_size_bytes(item.get_sibling_path("records", ".json"))
    label_bytes = max(record_bytes, 4 * get_size_bytes(item.label_path), 1)
    return round_up_to_blocks(label_bytes) + context.images.estimate_size_bytes(item.image_path)


@dataclass(frozen=True)
class Exporter:
    """A label format.

    Attributes:
        write: Writes the annotation files, and adds each image to `context.images`.
        default_image_mode: One of `IMAGE_MODES`, used unless the caller passes `images`.
        estimate_item_bytes: Returns the disk usage of one item, for the free-space check.
        accepts_scene: Whether the format reads `context.scene`.
    """

    write: Callable[[ExportContext], None]
    default_image_mode: str = "copy"
    estimate_item_bytes: Callable[[ExportContext, DatasetItem], int] = (
        estimate_image_and_label_bytes
    )
    accepts_scene: bool = False


@dataclass(frozen=True)
class KeypointMapping:
    """Maps each scene entry's keypoints to a dataset-wide schema with one slot per name."""

    schema: KeypointSchema
    slots_by_entry: dict[str, list[int]] = field(default_factory=dict)

    def get_points(self, instance: Record) -> Points | None:
        """Return a point per slot, zero where unused, or None if `instance` has no keypoints."""
        points: Points | None = instance.get("keypoints")
        if not points or len(slots := self._get_slots(instance)) != len(points):
            return None
        slot_points = list(self.empty_points)
        for slot, point in zip(slots, points, strict=True):
            slot_points[slot] = point
        return slot_points

    def _get_slots(self, instance: Record) -> list[int]:
        return self.slots_by_entry.get(instance.get("entry", "")) or [
            *range(len(self.schema.names))
        ]

    @property
    def empty_points(self) -> Points:
        return [(0, 0, 0)] * len(self.schema.names)


def find_keypoint_mapping(dataset: YoloDataset) -> KeypointMapping | None:
    """Return the mapping from `data.yaml` or the manifest, or None if neither has keypoints."""
    if dataset.keypoint_schema:
        return KeypointMapping(replace(dataset.keypoint_schema, values_per_point=3))
    if not (provenance := find_provenance(dataset.root)):
        return None
    names_by_entry = provenance.keypoint_names
    names = list(
        dict.fromkeys(name for entry_names in names_by_entry.values() for name in entry_names)
    )
    slots = {
        entry: [names.index(name) for name in entry_names]
        for entry, entry_names in names_by_entry.items()
    }
    return KeypointMapping(KeypointSchema(names, compute_flip_indices(names)), slots)
