"""The frame record: its schema, and the checksums with which it verifies a frame's files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from synth.core.masks import Rle

# Any JSON object of a record. A record derived from a label file alone lacks most keys.
Record = dict[str, Any]

_CHECKSUM_PREFIX = b'{"checksum":"'
_CHECKSUM_SUFFIX = b'",'


class CameraRecord(TypedDict):
    """A frame's camera, in OpenCV's conventions. Only rendered frames have the optional keys."""

    resolution: list[int]  # width and height
    intrinsics: NotRequired[dict[str, float]]  # fx, fy, cx and cy
    distortion: NotRequired[list[float] | None]
    cam_from_world: NotRequired[list[list[float]]]  # 4x4, in metres
    view: NotRequired[dict[str, float] | None]  # orbit coordinates; None for a fixed camera


class InstanceRecord(TypedDict):
    """One object that has a class. Boxes are left, top, right and bottom, in pixels."""

    class_id: int
    entry: NotRequired[str]  # its key in the scene, such as "objects[2].children[0]"
    label_box: Sequence[float] | None  # None if it has no line in the label file
    unlabelled_reason: NotRequired[str | None]
    visible_box: NotRequired[Sequence[float] | None]
    full_box: NotRequired[Sequence[float] | None]  # the amodal box, clipped to the frame
    visible_fraction: NotRequired[float]
    mask: NotRequired[Rle | None]
    polygon: NotRequired[list[float]]  # x, y, x, y, ... from a segment or oriented-box label
    keypoints: NotRequired[Sequence[Sequence[float]]]  # x, y and COCO's visibility flag
    world_from_model: NotRequired[list[list[float]]]  # 4x4, in metres
    bounds_m: NotRequired[list[list[float]]]  # minimum and maximum corners, in the model's frame
    joints: NotRequired[Mapping[str, float]]  # URDF joint values, in degrees or metres


class FrameRecord(TypedDict):
    """The record of a rendered frame, without its checksums. See docs/datasets.md."""

    index: int
    camera: CameraRecord
    is_black: NotRequired[bool]
    instances: list[InstanceRecord]
    unplaced: NotRequired[Mapping[str, int]]  # copies that could not be placed, by scene entry
    renderer: NotRequired[dict[str, str | None]]
    depth_step_m: NotRequired[float]
    run_id: NotRequired[str]


def get_labelled_boxes(record: FrameRecord | Record) -> list[tuple[int, Sequence[float]]]:
    """Return the class id and pixel box of each line of the frame's label file, in order."""
    return [
        (instance["class_id"], box)
        for instance in record["instances"]
        if (box := instance["label_box"])
    ]


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _compute_digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {
        kind: _compute_sha256(content.replace(b"\r\n", b"\n") if kind == "labels" else content)
        for kind, content in contents.items()
    }


def _serialise_with_checksum(record: Record) -> bytes:
    body = json.dumps(record, separators=(",", ":")).encode()[1:]
    return _CHECKSUM_PREFIX + _compute_sha256(body).encode() + _CHECKSUM_SUFFIX + body


def serialise_record(record: Record, contents: Mapping[str, bytes]) -> bytes:
    """Return a record file, with a digest of each file in `contents`, which is keyed by kind.

    It is JSON whose first key holds the SHA-256 of the bytes that follow that key's comma.
    """
    return _serialise_with_checksum(record | {"sha256": _compute_digests(contents)})


def parse_record(
    record_content: bytes, contents: Mapping[str, bytes]
) -> tuple[Record | None, list[str]]:
    """Return the record, or None if it is corrupt, and the kinds in `contents` that changed."""
    checksum, _, body = record_content.removeprefix(_CHECKSUM_PREFIX).partition(_CHECKSUM_SUFFIX)
    if _compute_sha256(body).encode() != checksum:
        return None, []
    record: Record = json.loads(b"{" + body)
    expected_digests = record.pop("sha256")
    return record, [
        kind
        for kind, digest in _compute_digests(contents).items()
        if digest != expected_digests.get(kind)
    ]


def parse_verified_record(record_content: bytes, contents: Mapping[str, bytes]) -> Record | None:
    """Return the record, or None if it or any file in `contents` fails its checksum."""
    record, changed_kinds = parse_record(record_content, contents)
    return None if changed_kinds else record


def replace_run_id(record_content: bytes, run_id: str) -> bytes:
    """Return a valid record file with another `run_id`, and the same digests of other files."""
    record = json.loads(record_content)
    del record["checksum"]
    return _serialise_with_checksum(record | {"run_id": run_id})


def is_label_edit(content: bytes, original: bytes, has_valid_record: bool) -> bool:
    """Return whether a label file that fails its checksum was edited by a user, not corrupted.

    A crash or an interrupted copy leaves zero bytes, or the `original` content cut within a line.
    A crash that empties a label file also takes the record, which is written later.
    """
    if not content:
        return has_valid_record
    if content.endswith(b"\0\0"):
        return False
    if not original.startswith(content):
        return True
    return b"\n" in original[len(content) - 1 : len(content) + 1]
