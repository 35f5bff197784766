"""Parser and writer for Ultralytics' YOLO format: boxes, polygons and keypoints."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import yaml

from augment.labels import OUT_OF_FRAME, VISIBLE
from synth.core.splits import SPLITS
from synth.dataset.extra_columns import MAX_COORDINATE, ExtraColumnDetector, LabelSample, split_rows

_COORDINATE_SCALE = 1_000_000
_ABSENT_KEYPOINT_TEXT = {
    3: "0 0 0",
    2: "-0.001 -0.001",
}  # by values per point

Points = Sequence[Sequence[float]]


def _format_centre_and_size(min_px: float, max_px: float, side_px: int) -> tuple[str, str]:
    # Rounding both edges to even millionths keeps the centre exact in six decimals. The margin
    # keeps centre + size / 2 within 1 however a reader rounds.
    start, end = (
        min(max(2 * round(edge_px / side_px * _COORDINATE_SCALE / 2), 2), _COORDINATE_SCALE - 2)
        for edge_px in (min_px, max_px)
    )
    centre = (start + end) // 2 / _COORDINATE_SCALE
    return f"{centre:.6f}", f"{(end - start) / _COORDINATE_SCALE:.6f}"


def format_box_labels(
    boxes: Iterable[tuple[int, Sequence[float]]], resolution_wh: Sequence[int]
) -> str:
    """Return a label file for pairs of class id and pixel box (left, top, right, bottom)."""
    lines = []
    for class_id, (left, top, right, bottom) in boxes:
        x, width = _format_centre_and_size(left, right, resolution_wh[0])
        y, height = _format_centre_and_size(top, bottom, resolution_wh[1])
        lines.append(f"{class_id} {x} {y} {width} {height}\n")
    return "".join(lines)


def format_polygon_label(class_id: int, points_xy: Points, resolution_wh: Sequence[int]) -> str:
    """Return the label line of a segment or an oriented box. `points_xy` are in pixels."""
    width, height = resolution_wh
    return f"{class_id}{''.join([f' {x / width:.6f} {y / height:.6f}' for x, y in points_xy])}\n"


def get_split_directories(splits: Collection[str]) -> dict[str, str]:
    """Return the split keys of data.yaml. Ultralytics requires `val`, so it has a fallback."""
    fallback_split = "test" if "test" in splits else "train"
    return {"val": f"images/{fallback_split}"} | {split: f"images/{split}" for split in splits}


def describe_missing_validation(splits: Collection[str]) -> str:
    """Return the warning for `splits` that do not include a validation split."""
    return "The dataset has no validation split, so data.yaml validates on " + (
        "the test images." if "test" in splits else "the training images, so metrics are too high."
    )


def format_data_yaml(class_names: Sequence[str], **settings: Any) -> str:
    """Return data.yaml. It has no `path` key, so Ultralytics resolves splits relative to it."""
    split_paths = {split: f"images/{split}" for split in SPLITS}
    return yaml.safe_dump(
        split_paths | {"nc": len(class_names), "names": list(class_names)} | settings,
        sort_keys=False,
    )


def _are_extra_columns(values: Sequence[float]) -> bool:
    """Return whether `values` are a confidence, a track id, or both in that order."""
    is_confidence = 0 <= values[0] <= 1
    is_track_id = values[-1].is_integer() and values[-1] >= -1  # -1 marks an untracked object
    return (is_confidence or is_track_id) if len(values) == 1 else (is_confidence and is_track_id)


@dataclass(frozen=True)
class KeypointSchema:
    """The keypoints that follow each box in a pose dataset: x, y and COCO's visibility flag."""

    names: list[str]
    flip_indices: list[int]  # each keypoint's index after a horizontal flip; empty if unknown
    values_per_point: int = 3  # or 2, with no flag

    def to_data_config(self, class_count: int) -> dict[str, Any]:
        """Return the keypoint keys of data.yaml."""
        return {
            "kpt_shape": [len(self.names), self.values_per_point],
            **({"flip_idx": self.flip_indices} if self.flip_indices else {}),
            # Copy the list, or YAML would write all but the first as an alias.
            "kpt_names": {class_id: list(self.names) for class_id in range(class_count)},
        }

    def count_extra_columns(self, values: list[float]) -> int:
        """Return how many of the `values` after a box are a confidence or a track id."""
        point_value_count = len(self.names) * self.values_per_point
        extra_count = len(values) - point_value_count
        # Flags at coordinate positions mean a wrong `kpt_shape`, not extra columns.
        has_flags = self.values_per_point == 2 and VISIBLE in values[:point_value_count]
        if extra_count in (1, 2) and not has_flags and _are_extra_columns(values[-extra_count:]):
            return extra_count
        return 0

    def parse_keypoints(self, values: list[float]) -> Points:
        """Return normalised x, y and a flag for each keypoint in the `values` after a box."""
        expected_count = len(self.names) * self.values_per_point
        if len(values) != expected_count:
            raise ValueError(
                f"it has {len(values)} values after its box, and 'kpt_shape' asks for "
                f"{expected_count}"
            )
        points = []
        for x, y, *flags in batched(values, self.values_per_point, strict=False):
            if flags and 0 <= flags[0] <= VISIBLE:
                flag = round(flags[0])
            else:
                flag = VISIBLE if x or y else OUT_OF_FRAME
            is_in_frame = flag != OUT_OF_FRAME and 0 <= x <= 1 and 0 <= y <= 1
            points.append((x, y, flag) if is_in_frame else (0, 0, OUT_OF_FRAME))
        return points

    def format_line(self, box_line: str, points: Points, resolution_wh: Sequence[int]) -> str:
        """Append `points`, in pixels, to a line from `format_box_labels`."""
        width, height = resolution_wh
        absent_text = _ABSENT_KEYPOINT_TEXT[self.values_per_point]
        template = "%.6f %.6f %d" if self.values_per_point == 3 else "%.6f %.6f%.0s"
        fields = [
            template % (x / width, y / height, flag) if flag else absent_text
            for x, y, flag in points
        ]
        return f"{box_line.rstrip()} {' '.join(fields)}\n"


@dataclass(frozen=True)
class LabelLine:
    """A parsed label line. Coordinates are fractions of the image's width and height."""

    line_number: int  # in the file, from 1
    class_id: int
    box_xyxy: tuple[float, float, float, float]
    polygon: list[float] | None  # x, y, x, y ... for a segment or an oriented box
    keypoints: Points | None
    extra_column_count: int = 0  # a confidence, a track id or both, which are not read


def _parse_line(
    line_number: int,
    fields: list[str],
    keypoint_schema: KeypointSchema | None,
    detector: ExtraColumnDetector,
) -> LabelLine:
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError(
            "expected a class id and coordinates as numbers, space-separated, with decimal points"
        ) from None
    if not (class_id.is_integer() and class_id >= 0):
        raise ValueError(f"the class id is {fields[0]}; expected a non-negative integer")
    keypoints = None
    extra_count = 0
    if len(values) > 4:
        extra_count = (
            keypoint_schema.count_extra_columns(values[4:])
            if keypoint_schema
            else detector.count_columns(fields)
        )
    if extra_count:
        if not _are_extra_columns(values[-extra_count:]):
            raise ValueError(
                f"it ends in '{' '.join(fields[-extra_count:])}'; after the coordinates, expected "
                "only a confidence from 0 to 1, an integer track id, or both"
            )
        del values[-extra_count:]
    if len(values) == 4 or (keypoint_schema and len(values) > 4):
        keypoints = keypoint_schema.parse_keypoints(values[4:]) if keypoint_schema else None
        values = values[:4]
        polygon = None
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        polygon = values
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise ValueError(f"it has {len(fields)} values; expected 5: class, x, y, width, height")
    if not all(1 - MAX_COORDINATE <= value <= MAX_COORDINATE for value in values):
        raise ValueError("a value lies outside 0 to 1: divide pixels by the image's size")
    if max(box[0], 0) >= min(box[2], 1) or max(box[1], 0) >= min(box[3], 1):
        raise ValueError("the box has no area in the image: remove the line")
    return LabelLine(line_number, int(class_id), box, polygon, keypoints, extra_count)


def parse_labels(
    content: bytes,
    keypoint_schema: KeypointSchema | None = None,
    label_sample: LabelSample | None = None,
) -> tuple[list[LabelLine], dict[int, str]]:
    """Return a label file's valid lines, and an error message by number for each invalid line.

    `label_sample` resolves lines that could end in a confidence and a track id, if the other
    lines of `content` do not.
    """
    if b"\0" in content:
        return [], {1: "the file is corrupt or is UTF-16: save it as UTF-8 text"}
    lines = []
    errors = {}
    rows = split_rows(content)
    detector = ExtraColumnDetector(rows, label_sample)
    for line_number, fields in enumerate(rows, start=1):
        if fields:
            try:
                lines.append(_parse_line(line_number, fields, keypoint_schema, detector))
            except ValueError as error:
                errors[line_number] = str(error)
    return lines, errors
