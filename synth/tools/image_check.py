"""Checks one dataset image with its label file and its record."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from synth.core.geometry import Floats, Pixels
from synth.dataset.label_rule import count_unlabelled, is_black_frame
from synth.dataset.records import Record, parse_record, parse_verified_record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.imaging.image_io import (
    ImageReadError,
    is_blank,
    read_image,
    read_pixels,
    resize_to_array,
)
from synth.imaging.similarity import THUMBNAIL_WH

TINY_BOX_PX = 5  # the default of the scene key `labels.min_size`
_LABEL_ROUNDING_PX = 0.02
_MAX_BOX_OVERFLOW = 0.02  # fraction of the image's side
_MIN_SIDE_PX = 10  # Ultralytics drops smaller images
_MAX_BLANK_BYTES_PER_PIXEL = 0.1  # a uniform image compresses to far less


@dataclass(frozen=True)
class Finding:
    kind: str  # such as "broken image"
    message: str  # names the files and the fix
    files: tuple[Path, ...] = ()
    is_problem: bool = True  # False for a warning


@dataclass(slots=True)
class ImageCheck:
    item: DatasetItem
    # (n, 5): class id and normalised xyxy
    boxes: Floats = field(default_factory=lambda: np.zeros((0, 5)))
    has_label_file: bool = True
    findings: list[Finding] = field(default_factory=list)
    thumbnail: Pixels | None = None  # None unless the image was decoded
    is_blank: bool = False
    # `run_id` and `pose_hash` are set only for a rendered frame whose checksum is valid.
    run_id: str | None = None
    pose_hash: int | None = None
    size_wh: tuple[int, int] | None = None  # None if the image is unreadable
    is_black: bool = False
    has_extra_columns: bool = False
    unlabelled_counts: Counter[str] | None = None  # from a record whose checksums are all valid

    def count_tiny_boxes(self) -> int:
        """Return the number of boxes whose longest side is under `TINY_BOX_PX`."""
        if self.size_wh is None:
            return 0
        longest_sides_px = ((self.boxes[:, 3:] - self.boxes[:, 1:3]) * self.size_wh).max(axis=1)
        return int(np.count_nonzero(longest_sides_px < TINY_BOX_PX - _LABEL_ROUNDING_PX))


def format_path(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, or unchanged if it is outside `root`."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _read_labels(dataset: YoloDataset, check: ImageCheck) -> bytes:
    """Add the label file's boxes and findings to `check`, and return its content."""
    path = check.item.label_path

    def add_finding(kind: str, detail: str, is_problem: bool = True) -> None:
        message = format_path(path, dataset.root) + detail
        check.findings.append(Finding(kind, message, (path,), is_problem))

    try:
        content = path.read_bytes()
    except FileNotFoundError:
        if reason := check.item.describe_unsupported_label():
            image_path = check.item.image_path
            message = f"{format_path(image_path, dataset.root)}: {reason}."
            check.findings.append(Finding("bad label", message, (image_path,)))
        else:
            check.has_label_file = False
        return b""
    except OSError as error:
        add_finding("bad label", f": {error.strerror}.")
        return b""
    lines, errors = dataset.parse_label_file(content)
    for line_number, reason in sorted(errors.items()):
        add_finding("bad label", f", line {line_number}: {reason}.")
    line_number_by_box: dict[tuple[float, ...], int] = {}
    for line in lines:
        location = f", line {line.line_number}"
        box = line.box_xyxy
        first_number = line_number_by_box.setdefault((line.class_id, *box), line.line_number)
        if first_number != line.line_number:
            detail = f"{location} repeats line {first_number}. Remove it."
            add_finding("repeated label", detail, is_problem=False)
        elif (overflow := max(-box[0], -box[1], box[2] - 1, box[3] - 1)) > _MAX_BOX_OVERFLOW:
            add_finding(
                "bad label",
                f"{location}: the box extends {overflow:.0%} beyond the image. Expected its "
                "centre, width and height, clipped to the image.",
            )
    check.boxes = np.array(list(line_number_by_box), np.float32).reshape(-1, 5)
    check.has_extra_columns = any(line.extra_column_count for line in lines)
    return content


def _hash_poses(record: Record) -> int:
    """Return a hash of the camera pose and all object poses."""
    object_poses = [
        (instance.get("entry"), instance.get("world_from_model"))
        for instance in record["instances"]
    ]
    return hash(str((record["camera"]["cam_from_world"], object_poses)))


def _read_verified_record(
    dataset: YoloDataset, check: ImageCheck, image_content: bytes, label_content: bytes
) -> Record | None:
    """Return the image's record, or None if it is missing or the image's checksum differs."""
    image_path = check.item.image_path
    record_path = check.item.get_sibling_path("records", ".json")
    try:
        content = record_path.read_bytes()
    except OSError:
        return None
    record, changed_kinds = parse_record(
        content, {"images": image_content, "labels": label_content}
    )
    if not record or "images" in changed_kinds:
        message = (
            f"{format_path(image_path, dataset.root)} or its record was modified after it was "
            "written, so its masks, keypoints and poses are not used."
        )
        paths = image_path, record_path
        check.findings.append(Finding("changed frame", message, paths, is_problem=False))
        return None
    if not changed_kinds:
        check.unlabelled_counts = count_unlabelled(record["instances"])
    if "depth_step_m" in record:
        depth_path = check.item.get_sibling_path("depth", ".png")
        is_valid = depth_path.is_file() and parse_verified_record(
            content, {"depth": depth_path.read_bytes()}
        )
        if not is_valid and depth_path.parent.exists():  # deleting all depth maps is allowed
            message = (
                f"{format_path(depth_path, dataset.root)}: missing or corrupt. Render it again."
            )
            check.findings.append(Finding("broken image", message, (depth_path,)))
    return record


def check_pixels(dataset: YoloDataset, check: ImageCheck, content: bytes | None = None) -> None:
    """Decode the image, from `content` if given, and add its thumbnail and findings to `check`."""
    path = check.item.image_path
    try:
        decoded = read_image(path, THUMBNAIL_WH[0], content=content)
        width, height = decoded.header.size_wh
        if min(width, height) < _MIN_SIDE_PX:
            raise ImageReadError(
                path, f"only {width}x{height} pixels; expected at least {_MIN_SIDE_PX} per side"
            )
    except ImageReadError as error:
        location = format_path(path, dataset.root)
        message = f"{location}: {error.reason}. Replace it, or remove it and its label."
        check.findings = [finding for finding in check.findings if finding.kind != "changed frame"]
        check.findings.append(Finding("broken image", message, (path,)))
        return
    check.size_wh = width, height
    check.thumbnail = resize_to_array(decoded.image, THUMBNAIL_WH)
    if len(check.boxes) and is_black_frame(check.thumbnail):
        # Downscaling can remove a small bright object, so confirm at full resolution.
        check.is_black = is_black_frame(read_pixels(path, content=content))
    if np.ptp(check.thumbnail[..., 1]) <= 1 and is_blank(decoded.image):
        check.is_blank = True
        message = f"{format_path(path, dataset.root)} has a single uniform colour."
        check.findings.append(Finding("blank image", message, (path,), is_problem=False))


def check_image(dataset: YoloDataset, item: DatasetItem) -> ImageCheck:
    """Check `item`. A rendered frame with a valid checksum is usually not decoded."""
    check = ImageCheck(item)
    label_content = _read_labels(dataset, check)
    try:
        content = item.image_path.read_bytes()
    except OSError:
        check_pixels(dataset, check)  # reports the error
        return check
    record = _read_verified_record(dataset, check, content, label_content)
    if record and record.get("run_id") and record["camera"].get("cam_from_world"):
        check.run_id = record["run_id"]
        check.pose_hash = _hash_poses(record)
        width, height = record["camera"]["resolution"]
        check.size_wh = width, height
        if len(check.boxes) and "is_black" in record:
            check.is_black = record["is_black"]
            return check
        if not len(check.boxes) and len(content) > _MAX_BLANK_BYTES_PER_PIXEL * width * height:
            return check
    check_pixels(dataset, check, content)
    return check
