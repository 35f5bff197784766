"""Conversion between frame records and `augment.Label`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from augment import CroppedMask, Label
from augment.labels import (
    Box,
    clip_polygon,
    compute_convex_hull,
    get_box_corners,
    get_box_half_planes,
)
from synth.core.geometry import Floats, compute_box_corners, transform_points
from synth.core.masks import decode_cropped_masks, encode_cropped_mask
from synth.dataset.extra_columns import split_rows
from synth.dataset.records import CameraRecord, InstanceRecord, Record
from synth.dataset.yolo_format import (
    KeypointSchema,
    LabelLine,
    format_box_labels,
    format_polygon_label,
)

_MIN_UNOCCLUDED_FRACTION = 0.99  # visible fractions are sampled


def _decode_masks(instances: list[InstanceRecord]) -> Iterator[CroppedMask | None]:
    """Yield each instance's mask, or None if it has none or it is empty."""
    crops = decode_cropped_masks([rle for instance in instances if (rle := instance.get("mask"))])
    for instance in instances:
        columns, origin_xy = next(crops) if instance.get("mask") else (np.zeros(0), (0, 0))
        yield CroppedMask(cv2.transpose(columns).view(bool), *origin_xy) if columns.size else None


def _compute_amodal_polygon(instance: Record, camera: CameraRecord) -> Floats | None:
    """Return an instance's amodal box intersected with its projected 3D box, as `(n, 2)` pixels.

    Returns None if the instance has no amodal box, or if its visible pixels bound it.
    """
    full_box = instance.get("full_box")
    if not full_box:
        return None
    width, height = camera["resolution"]
    is_truncated = min(*full_box[:2], width - full_box[2], height - full_box[3]) <= 0
    if full_box == instance.get("visible_box") and (
        is_truncated or instance["visible_fraction"] >= _MIN_UNOCCLUDED_FRACTION
    ):
        return None
    if "intrinsics" not in camera or camera.get("distortion") or "world_from_model" not in instance:
        return get_box_corners(full_box)
    cam_from_model = np.array(camera["cam_from_world"]) @ instance["world_from_model"]
    points = transform_points(cam_from_model, compute_box_corners(np.array(instance["bounds_m"])))
    if points[:, 2].min() <= 0:
        return get_box_corners(full_box)
    fx, fy, cx, cy = (camera["intrinsics"][key] for key in ("fx", "fy", "cx", "cy"))
    hull = compute_convex_hull(points[:, :2] / points[:, 2:] * (fx, fy) + (cx + 0.5, cy + 0.5))
    intersection = clip_polygon(hull, get_box_half_planes(full_box))
    return intersection if len(intersection) > 2 else get_box_corners(full_box)


def record_to_labels(record: Record, use_amodal_boxes: bool) -> list[Label]:
    """Return a label for each instance in view. Its `key` is the instance's index in `record`."""
    labels = []
    instances = record["instances"]
    for key, (instance, mask) in enumerate(zip(instances, _decode_masks(instances), strict=True)):
        if not (box := instance.get("visible_box") or instance["label_box"]):
            continue
        label = Label(
            instance["class_id"],
            tuple(box),
            mask=mask,
            polygon=np.reshape(instance["polygon"], (-1, 2)) if instance.get("polygon") else None,
            keypoints=np.array(instance["keypoints"], float) if instance.get("keypoints") else None,
            amodal_polygon=_compute_amodal_polygon(instance, record["camera"]),
            use_amodal_box=use_amodal_boxes or instance["label_box"] not in (None, box),
            # Zero keeps an unlabelled instance unlabelled in every augmented copy.
            visible_fraction=instance.get("visible_fraction", 1.0)
            if instance["label_box"]
            else 0.0,
            key=key,
        )
        labels.append(label)
    return labels


def _round_box(box: Box) -> list[float]:
    return [round(float(value), 3) for value in box]


def label_to_instance(
    label: Label,
    source: Record,
    size_wh: tuple[int, int],
    unlabelled_reason: str | None,
    keep_pose: bool,
) -> Record:
    """Return the `source` instance with its image-space keys updated from `label`."""
    updates: dict[str, Any] = {
        "label_box": None if unlabelled_reason else _round_box(label.label_box),
        "visible_box": _round_box(label.box),
        "unlabelled_reason": unlabelled_reason,
    }
    if "visible_fraction" in source:
        updates["full_box"] = _round_box(label.amodal_box)
        updates["visible_fraction"] = round(source["visible_fraction"] * label.retained_fraction, 4)
    if mask := label.mask:
        origin_xy = np.array([mask.left, mask.top])
        updates["mask"] = encode_cropped_mask(mask.pixels, origin_xy, np.array(size_wh))
    if label.polygon is not None:
        updates["polygon"] = label.polygon.round(3).ravel().tolist()
    if label.keypoints is not None:
        rows = label.keypoints.round(2).tolist()
        updates["keypoints"] = [[x, y, int(flag)] for x, y, flag in rows]
    instance = source | updates
    if not keep_pose:
        instance.pop("world_from_model", None)
    return instance


def normalise_label_file(content: bytes, lines: Iterable[LabelLine]) -> bytes:
    """Return the parsed `lines` of `content` as trainers expect them.

    This removes a byte order mark, blank lines, odd spacing, confidences and track ids.
    """
    rows = split_rows(content)
    text = ""
    for line in lines:
        fields = rows[line.line_number - 1]
        text += " ".join(fields[: len(fields) - line.extra_column_count]) + "\n"
    return text.encode()


def _format_label_line(
    label: Label, size_wh: Sequence[int], keypoint_schema: KeypointSchema | None
) -> str:
    if label.polygon is not None:
        return format_polygon_label(
            label.class_id, label.polygon.clip(0, size_wh).tolist(), size_wh
        )
    line = format_box_labels([(label.class_id, label.label_box)], size_wh)
    if keypoint_schema and label.keypoints is not None:
        return keypoint_schema.format_line(line, label.keypoints.tolist(), size_wh)
    return line


def serialise_labels(
    labels: Iterable[Label], size_wh: Sequence[int], keypoint_schema: KeypointSchema | None
) -> bytes:
    """Return the YOLO label file for `labels`, whose coordinates are in pixels."""
    return "".join(_format_label_line(label, size_wh, keypoint_schema) for label in labels).encode()
