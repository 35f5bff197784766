"""The input dataset of an augmentation, and its images with their other files."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from augment import Label
from synth.core.geometry import Array, Pixels
from synth.dataset.discovery import parse_split_name
from synth.dataset.image_files import get_portable_suffix, read_frame_depth
from synth.dataset.label_conversion import normalise_label_file, record_to_labels
from synth.dataset.manifest import Provenance, compute_flip_indices, find_provenance
from synth.dataset.oriented_boxes import is_rectangle
from synth.dataset.records import Record, serialise_record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset, open_yolo_dataset
from synth.imaging.image_io import encode_image, read_header, read_pixels
from synth.scene.schema import LabelSettings
from synth.utils.errors import SynthError

_SAMPLED_IMAGE_COUNT = 100
SOURCE_DIGEST_KEY = "converted_from_sha256"  # in the record of a re-encoded original

# The formats that trainers read.
_FORMAT_BY_SUFFIX = {
    ".bmp": "bmp",
    ".jpeg": "jpeg",
    ".jpg": "jpeg",
    ".png": "png",
    ".tif": "tiff",
    ".tiff": "tiff",
    ".webp": "webp",
}


def _has_flat_layout(dataset: YoloDataset) -> bool:
    """Return whether `dataset` is one image directory, which is not named for a split."""
    locations = {(item.split, item.image_path.parent) for item in dataset.items}
    names = [name for _, directory in locations for name in directory.parts[-2:]]
    return len(locations) == 1 and not any(map(parse_split_name, names))


@dataclass(frozen=True)
class SourceDataset:
    dataset: YoloDataset
    provenance: Provenance | None
    renamed_split: str | None = None  # the original name of a flat dataset's only split

    @staticmethod
    def open(path: Path) -> SourceDataset:
        dataset = open_yolo_dataset(path)
        renamed_split = None
        dataset.require_labels()
        if all(item.split != "train" for item in dataset.items):
            if not _has_flat_layout(dataset):
                raise SynthError(
                    f"{path} has no training images, and only those are augmented. To train on "
                    "these images, list their directory under 'train:' in data.yaml."
                )
            renamed_split = dataset.items[0].split
            dataset = replace(
                dataset, items=[replace(item, split="train") for item in dataset.items]
            )
        return SourceDataset(dataset, find_provenance(dataset.root), renamed_split)

    @cached_property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(item.split for item in self.items))

    @cached_property
    def label_settings(self) -> LabelSettings:
        return self.provenance.label_settings if self.provenance else LabelSettings()

    @cached_property
    def has_oriented_boxes(self) -> bool:
        """Whether all labels in a sample are four-corner polygons, and most are rectangles."""
        polygons = []
        for item in self.items[:: len(self.items) // _SAMPLED_IMAGE_COUNT + 1]:
            with suppress(SynthError):  # reported when the image is augmented
                polygons += [
                    instance.get("polygon", ())
                    for instance in self.dataset.read_record(item)["instances"]
                ]
        if any(len(polygon) != 8 for polygon in polygons):
            return False
        return 2 * sum(map(is_rectangle, np.reshape(polygons, (-1, 4, 2)))) > len(polygons)

    def get_flip_indices(self, instance: Record) -> list[int]:
        """Return each keypoint's index after a reflection, or an empty list if it is unknown."""
        if schema := self.dataset.keypoint_schema:
            return schema.flip_indices
        names = self.provenance.keypoint_names if self.provenance else {}
        return compute_flip_indices(names.get(instance.get("entry", ""), []))

    @cached_property
    def items(self) -> list[DatasetItem]:
        """The items, with unique names. An image that is in two splits stays in both."""
        used_names = {(item.split, item.name.casefold()) for item in self.dataset.items}
        items = list(self.dataset.items)
        for item in self.dataset.duplicate_items:
            while (item.split, item.name.casefold()) in used_names:
                item = replace(item, name=f"{item.name}_")
            used_names.add((item.split, item.name.casefold()))
            items.append(item)
        return items


def get_original_suffix(source_path: Path) -> str:
    """Return the suffix of an original in the output: its own, if trainers read that format."""
    if source_path.suffix.lower() in _FORMAT_BY_SUFFIX:
        return source_path.suffix
    return get_portable_suffix(source_path)


class SourceImage:
    """One input image with its labels, record and depth. It is decoded only on demand."""

    def __init__(self, source: SourceDataset, item: DatasetItem) -> None:
        self._source = source
        self.item = item
        self._pixels: Pixels | None = None
        image_content = item.image_path.read_bytes()
        self.header = read_header(item.image_path, content=image_content)
        self.record: Record = dict(source.dataset.read_record(item, image_content))
        label_content = item.read_label()
        self._contents = {
            "labels": normalise_label_file(
                label_content, source.dataset.parse_label_file(label_content)[0]
            ),
            "images": image_content,
        }
        self._depth_path = item.get_sibling_path("depth", ".png")
        if "depth_step_m" in self.record and self._depth_path.is_file():
            self._contents["depth"] = self._depth_path.read_bytes()
        else:
            self.record.pop("depth_step_m", None)

    def decode(self) -> Pixels:
        """Return the upright 8-bit RGB pixels, which are decoded once."""
        if self._pixels is None:
            self._pixels = read_pixels(self.item.image_path, content=self._contents["images"])
        return self._pixels

    def encode(self, rgb: Pixels, suffix: str) -> bytes:
        """Encode this image or a copy in the format of `suffix`. A grey image stays grey."""
        pixels = rgb
        if self.header.is_grey:
            pixels = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
        image_format = _FORMAT_BY_SUFFIX[suffix.lower()]
        if image_format in ("jpeg", "png"):
            return encode_image(pixels, image_format, subsample_chroma=True)
        file = BytesIO()
        Image.fromarray(pixels).save(file, image_format, lossless=True)
        return file.getvalue()

    @cached_property
    def _needs_conversion(self) -> bool:
        """Whether a trainer would read other pixels from the source file than synth does."""
        header = self.header
        if header.format in ("bmp", "png", "tiff", "webp"):
            return header.orientation != 1 or header.is_16_bit
        return not header.is_portable

    @cached_property
    def output_record(self) -> Record:
        if not self._needs_conversion:
            return self.record
        digest = hashlib.sha256(self._contents["images"]).hexdigest()
        return self.record | {SOURCE_DIGEST_KEY: digest}

    def build_output_files(self, suffix: str) -> dict[str, bytes]:
        """Return the original's files in the output by kind, with an image that has `suffix`."""
        contents = dict(self._contents)
        if self._needs_conversion:
            contents["images"] = self.encode(self.decode(), suffix)
        return contents | {"records": serialise_record(self.output_record, contents)}

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of all that the copies depend on, by which outdated ones are detected."""
        contents = self._contents
        if self.header.is_16_bit:
            contents = contents | {"images": self.decode().tobytes()}
        return hashlib.sha256(serialise_record(self.record, contents)).hexdigest()

    @cached_property
    def depth(self) -> Array:
        return read_frame_depth(self._depth_path, self.header.size_wh)

    @cached_property
    def labels(self) -> list[Label]:
        provenance = self._source.provenance
        return record_to_labels(self.record, bool(provenance and provenance.has_amodal_boxes))
