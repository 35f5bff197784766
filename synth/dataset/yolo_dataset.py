"""Reader for any YOLO dataset, written by synth or by another tool, as images with records."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from synth.dataset.discovery import (
    DatasetLayout,
    find_layout,
    find_root_and_config,
    resolve_class_names,
)
from synth.dataset.extra_columns import LabelSample
from synth.dataset.listing import find_label_directory, get_stem, replace_images_component
from synth.dataset.records import InstanceRecord, Record, parse_verified_record
from synth.dataset.yolo_format import KeypointSchema, LabelLine, parse_labels
from synth.imaging.bit_depth import register_image_set
from synth.imaging.formats import IMAGE_SUFFIXES, warn_skipped_files
from synth.imaging.image_io import read_header
from synth.utils.errors import SynthError


@dataclass(frozen=True, slots=True)
class DatasetItem:
    image_path: Path
    split: str  # "train", "val" or "test"
    name: str  # unique within the split, with no directory and no suffix
    label_directory: Path | None = None  # by default, `images` replaced by `labels`

    def get_sibling_path(self, kind: str, suffix: str) -> Path:
        """Return the path of the image's file of another `kind`, such as "labels" or "records".

        It is under `kind` instead of `images`, or next to the image if there is no such directory.
        """
        head, separator, tail = str(self.image_path).rpartition(f"{os.sep}images{os.sep}")
        sibling_path = f"{head}{os.sep}{kind}{os.sep}{tail}" if separator else tail
        return Path(sibling_path).with_suffix(suffix)

    @property
    def label_path(self) -> Path:
        """The label file's path. An image without a label file is a background."""
        if self.label_directory:
            return self.label_directory / f"{get_stem(self.image_path.name)}.txt"
        return self.get_sibling_path("labels", ".txt")

    def read_label(self) -> bytes:
        """Return the label file's content, which is empty if the image is a background."""
        try:
            return self.label_path.read_bytes()
        except FileNotFoundError:
            if error := self.describe_unsupported_label():
                raise SynthError(f"{self.image_path}: {error}.") from None
            return b""

    def describe_unsupported_label(self) -> str | None:
        """Return an error if the image is labelled in Pascal VOC, LabelImg's default, or None."""
        for voc_path in (self.image_path.with_suffix(".xml"), self.label_path.with_suffix(".xml")):
            if voc_path.is_file() and b"<bndbox>" in voc_path.read_bytes():
                return (
                    f"its boxes are in {voc_path.name}, as Pascal VOC, and it has no YOLO label "
                    "file. Save them as YOLO, or remove that file if the image shows no object"
                )
        return None


def _read_valid_record(
    item: DatasetItem, label_content: bytes, image_content: bytes | None
) -> Record | None:
    """Return the item's stored record, or None if it has none or its label or image changed."""
    path = item.get_sibling_path("records", ".json")
    if not path.exists():
        return None
    # An image is written before its record. Hashing older ones too would read the whole dataset.
    if image_content is None and item.image_path.stat().st_mtime_ns > path.stat().st_mtime_ns:
        image_content = item.image_path.read_bytes()
    if image_content is not None:
        return parse_verified_record(
            path.read_bytes(), {"labels": label_content, "images": image_content}
        )
    record = parse_verified_record(path.read_bytes(), {"labels": label_content})
    if record and tuple(record["camera"]["resolution"]) == read_header(item.image_path).size_wh:
        return record
    return None


def _build_instance(line: LabelLine, size_wh: tuple[int, int]) -> InstanceRecord:
    box = np.clip(line.box_xyxy, 0, 1) * np.tile(size_wh, 2)
    instance: InstanceRecord = {"class_id": line.class_id, "label_box": box.tolist()}
    if line.polygon:
        instance["polygon"] = (np.reshape(line.polygon, (-1, 2)) * size_wh).ravel().tolist()
    if line.keypoints:
        instance["keypoints"] = [
            [round(x * size_wh[0], 3), round(y * size_wh[1], 3), flag]
            for x, y, flag in line.keypoints
        ]
    return instance


@dataclass(frozen=True)
class YoloDataset:
    root: Path
    class_names: list[str]
    items: list[DatasetItem]
    keypoint_schema: KeypointSchema | None = None  # if the label files hold keypoints
    # Images that an earlier split also lists. They are not in `items`.
    duplicate_items: list[DatasetItem] = field(default_factory=list)
    # The configured path of each split for which that path does not exist.
    missing_splits: dict[str, str] = field(default_factory=dict)
    skipped_images: list[Path] = field(default_factory=list)  # image-like files not in `items`
    label_sample: LabelSample | None = field(default=None, compare=False)

    def read_record(self, item: DatasetItem, image_content: bytes | None = None) -> Record:
        """Return the item's stored record, if neither its label file nor its image has changed.

        Otherwise the label file gives one with only `camera.resolution` and, for each instance,
        `class_id`, `label_box` and perhaps `polygon` or `keypoints`, in pixels. So read other keys
        with `get`.
        """
        content = item.read_label()
        if record := _read_valid_record(item, content, image_content):
            return record
        lines, errors = self.parse_label_file(content)
        if errors:
            line_number, error = next(iter(errors.items()))
            raise SynthError(f"{item.label_path}, line {line_number}: {error}.")
        size_wh = read_header(item.image_path, content=image_content).size_wh
        instances = [_build_instance(line, size_wh) for line in lines]
        return {"camera": {"resolution": list(size_wh)}, "instances": instances}

    def require_labels(self) -> None:
        """Raise if no image has a label file, so that COCO or VOC is not read as backgrounds."""
        if not any(item.label_path.exists() for item in self.items):
            raise SynthError(
                f"No image in {self.root} has a YOLO label file, such as "
                f"{self.items[0].label_path}. COCO and VOC labels are not read: save them as YOLO. "
                "If the images show no object, make that file, empty."
            )

    def is_in_image_directory(self, path: Path) -> bool:
        """Return whether `path` is within a directory that contains any of the images."""
        resolved_path = path.resolve()
        directories = {item.image_path.parent for item in self.items}
        return any(resolved_path.is_relative_to(directory.resolve()) for directory in directories)

    def contains_path(self, path: Path) -> bool:
        """Return whether writing to `path` would change the dataset."""
        return path.resolve().is_relative_to(self.root.resolve()) or self.is_in_image_directory(
            path
        )

    def parse_label_file(self, content: bytes) -> tuple[list[LabelLine], dict[int, str]]:
        """Return a label file's valid lines, and an error by number for each invalid line."""
        lines, errors = parse_labels(content, self.keypoint_schema, self.label_sample)
        class_count = len(self.class_names)
        for line in lines:
            if line.class_id >= class_count:
                errors[line.line_number] = (
                    f"class {line.class_id} has no name; expected 0 to {class_count - 1}"
                )
        return [line for line in lines if line.line_number not in errors], errors


def _make_names_unique(items: list[DatasetItem]) -> list[DatasetItem]:
    """Add the directory name, then a number, to stems that collide in a split, ignoring case."""
    stem_counts = Counter((item.split, item.name.casefold()) for item in items)
    name_counts = Counter(stem_counts)
    unique_items = []
    for item in items:
        if stem_counts[item.split, item.name.casefold()] > 1:
            directory = item.image_path.parent
            directory = directory.parent if directory.name == "images" else directory
            base_name = f"{directory.name}_{item.name}"
            name = base_name
            while (item.split, name.casefold()) in name_counts:
                name_counts[item.split, base_name.casefold()] += 1
                name = f"{base_name}_{name_counts[item.split, base_name.casefold()]}"
            name_counts[item.split, name.casefold()] = 1
            item = replace(item, name=name)
        unique_items.append(item)
    return unique_items


def _list_items(layout: DatasetLayout) -> tuple[list[DatasetItem], list[DatasetItem]]:
    """Return the dataset's items, and the images that an earlier split also lists."""
    items = []
    duplicate_items = []
    splits_by_directory: dict[Path, dict[str, str]] = {}
    for group in layout.groups:
        label_directory = find_label_directory(group.directory, group.file_names, layout.root)
        label_directory = label_directory or replace_images_component(group.directory, "labels")
        split_by_name = splits_by_directory.setdefault(group.directory.resolve(), {})
        for name in group.file_names:
            item = DatasetItem(group.directory / name, group.split, get_stem(name), label_directory)
            if name not in split_by_name:
                split_by_name[name] = group.split
                items.append(item)
            elif split_by_name[name] != group.split:
                duplicate_items.append(item)
    return _make_names_unique(items), duplicate_items


def open_yolo_dataset(path: str | Path) -> YoloDataset:
    """Open a dataset by its directory or its data.yaml. This lists the images and reads none."""
    absolute_path = Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow a symlink)
    if not absolute_path.exists():
        raise SynthError(
            f"{path} does not exist. Pass the output directory of `synth render`, or any YOLO "
            "dataset's directory or data.yaml."
        )
    config_root, config = find_root_and_config(absolute_path)
    layout = find_layout(config_root, config)
    register_image_set(layout.root)
    warn_skipped_files(layout.skipped_images)
    items, duplicate_items = _list_items(layout)
    if not items:
        raise SynthError(
            f"{path} has no images ({', '.join(IMAGE_SUFFIXES)}). Pass a YOLO dataset directory."
        )
    label_directories = dict.fromkeys(item.label_directory or layout.root for item in items)
    label_sample = LabelSample(items, attrgetter("label_path"))
    label_paths = (item.label_path for item in items)
    names = resolve_class_names(config, layout, label_directories, label_paths, label_sample)
    return YoloDataset(
        layout.root,
        names,
        items,
        config.keypoint_schema,
        duplicate_items,
        layout.missing_splits,
        layout.skipped_images,
        label_sample,
    )
