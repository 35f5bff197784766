"""Fingerprints that identify a training image after it is moved, renamed or re-encoded."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.utils.concurrency import count_usable_cores, map_threads

_DIGEST_LENGTH = 12
_PNG_SIGNATURE = b"\x89PNG"
_PNG_SAMPLE_BYTES = 16_384
_BOX_DECIMALS = 3
_AUGMENTED_SUFFIX = re.compile(r"(_augx*\d+)+$")


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def compute_image_digest(path: Path) -> str:
    """Return a digest of the file's content, or "" if it cannot be read.

    Only the size and both ends of a PNG are read: its data ends with a checksum of every pixel.
    """
    try:
        with path.open("rb") as file:
            head = file.read(_PNG_SAMPLE_BYTES)
            size_bytes = os.fstat(file.fileno()).st_size
            if head.startswith(_PNG_SIGNATURE) and size_bytes > 2 * _PNG_SAMPLE_BYTES:
                file.seek(-_PNG_SAMPLE_BYTES, os.SEEK_END)
                head += str(size_bytes).encode()
            return _compute_digest(head + file.read())
    except OSError:
        return ""


@dataclass(frozen=True)
class ImageFingerprint:
    image_digest: str
    stem: str
    boxes: str  # normalised, so they survive resizing and re-encoding; "" if there are none

    @classmethod
    def from_item(cls, dataset: YoloDataset, item: DatasetItem) -> ImageFingerprint:
        lines, _ = dataset.parse_label_file(item.read_label())
        boxes = sorted(
            " ".join(f"{value:z.{_BOX_DECIMALS}f}" for value in line.box_xyxy) for line in lines
        )
        return cls(compute_image_digest(item.image_path), item.image_path.stem, ",".join(boxes))

    @property
    def label_digest(self) -> str:
        return _compute_digest(ascii((self.stem, self.boxes)).encode())


def list_digests(fingerprints: Sequence[ImageFingerprint]) -> list[str]:
    """Return the digests by which `count_training_images` recognises these images."""
    digests = {fingerprint.image_digest for fingerprint in fingerprints} - {""}
    # Boxes that repeat, as a fixed camera's do, identify no image.
    box_counts = Counter(fingerprint.boxes for fingerprint in fingerprints)
    digests |= {
        fingerprint.label_digest
        for fingerprint in fingerprints
        if fingerprint.boxes and box_counts[fingerprint.boxes] == 1
    }
    return sorted(digests)


def count_training_images(
    dataset: YoloDataset, items: Sequence[DatasetItem], training_digests: Collection[str]
) -> int:
    """Count the `items` that were trained on, or that `synth augment` made from such an image."""
    item_by_name = {(item.split, item.name): item for item in dataset.items}

    @cache
    def is_known(item: DatasetItem) -> bool:
        fingerprint = ImageFingerprint.from_item(dataset, item)
        digests = fingerprint.image_digest, fingerprint.label_digest
        return any(digest in training_digests for digest in digests)

    def is_trained_on(item: DatasetItem) -> bool:
        original = item_by_name.get((item.split, _AUGMENTED_SUFFIX.sub("", item.name)), item)
        return is_known(item) or is_known(original)

    return sum(map_threads(is_trained_on, items, count_usable_cores())) if training_digests else 0
