"""Detection of the confidence and track id that predictions append to a YOLO label line.

Ultralytics writes `class coordinates... [confidence] [track id]`. A polygon has no fixed length,
so `0 .5 .5 .2 .2 .9 1` is a tracked box or a triangle. The other lines of its file decide, or
else those of its dataset.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

MAX_COORDINATE = 1.01  # Ultralytics' tolerance for rounding
_MAX_KEYPOINT_FLAG = 2
_MIN_MAJORITY = 0.9
_MIN_FILE_EVIDENCE = 3
_MIN_DATASET_EVIDENCE = 2
_MAX_SAMPLED_FILES = 500


class _Ending(Enum):
    COORDINATE = auto()  # a polygon with no extra column
    PLAIN_BOX = auto()
    EXTRA_COLUMN = auto()
    ODD_COUNT = auto()  # a polygon with one extra column, or with one coordinate missing
    TRACK_OR_EDGE = auto()  # a confidence and track 0 or 1, or a vertex on the image's edge
    PROBABLY_EDGE = auto()
    TRACK_OR_FLAG = auto()  # a triangle with a track id, or a box with one keypoint


_PLAIN_ENDINGS = frozenset({_Ending.COORDINATE, _Ending.PLAIN_BOX})


def _classify_ending(fields: Sequence[str]) -> _Ending | None:
    """Return what the last value of a box or polygon line is, or None if the line is invalid."""
    value_count = len(fields) - 1
    if value_count < 6:
        return {4: _Ending.PLAIN_BOX, 5: _Ending.EXTRA_COLUMN}.get(value_count)
    try:
        previous, last = float(fields[-2]), float(fields[-1])
        if not last.is_integer():
            return _Ending.ODD_COUNT if value_count % 2 else _Ending.COORDINATE
        if value_count == 7 and last <= _MAX_KEYPOINT_FLAG:
            return _Ending.TRACK_OR_FLAG
        if last > MAX_COORDINATE:
            return _Ending.EXTRA_COLUMN if previous <= MAX_COORDINATE else None
        if value_count % 2:
            return _Ending.ODD_COUNT
        has_side_on_edge = last in map(float, fields[2:-1:2])
    except ValueError:
        return None
    if fields[-1].isdecimal() and 0 < previous < 1 and not has_side_on_edge:
        return _Ending.TRACK_OR_EDGE
    return _Ending.PROBABLY_EDGE


def _infer_extra_columns(rows: Iterable[Sequence[str]], min_evidence: int) -> bool | None:
    """Return whether `rows` have extra columns, or None if the evidence is inconclusive."""
    counts = Counter(map(_classify_ending, rows))
    extra_count = counts[_Ending.EXTRA_COLUMN]
    plain_count = counts[_Ending.COORDINATE] + counts[_Ending.PLAIN_BOX]
    if extra_count or plain_count:
        if max(extra_count, plain_count) < _MIN_MAJORITY * (extra_count + plain_count):
            return None
        if extra_count > plain_count:
            return True
        # Plain boxes are no evidence of polygons: they may be a tracker's corrected output.
        return False if counts[_Ending.COORDINATE] else None
    evidence = 2 * counts[_Ending.ODD_COUNT] + counts[_Ending.TRACK_OR_EDGE]
    return True if evidence >= max(min_evidence, counts[_Ending.PROBABLY_EDGE] + 1) else None


def split_rows(content: bytes) -> list[list[str]]:
    """Return the fields of each line of a label file. A blank line has none."""
    return [line.split() for line in content.decode("utf-8-sig", "replace").splitlines()]


class LabelSample:
    """A sample of a dataset's label files, which are read only if a line is ambiguous."""

    def __init__[T](self, items: Sequence[T], get_path: Callable[[T], Path]) -> None:
        stride = len(items) // _MAX_SAMPLED_FILES + 1
        self._paths = [str(get_path(item)) for item in items[::stride]]  # strings pickle quickly

    @cached_property
    def has_extra_columns(self) -> bool | None:
        rows = []
        for path in self._paths:
            with suppress(OSError):
                rows += split_rows(Path(path).read_bytes())
        return _infer_extra_columns(rows, _MIN_DATASET_EVIDENCE)


class ExtraColumnDetector:
    """Counts the extra columns in each box or polygon line of one file."""

    def __init__(self, rows: Sequence[Sequence[str]], label_sample: LabelSample | None) -> None:
        self._rows = rows
        self._label_sample = label_sample

    @cached_property
    def _has_extra_columns(self) -> bool | None:
        if (has_extra_columns := _infer_extra_columns(self._rows, _MIN_FILE_EVIDENCE)) is not None:
            return has_extra_columns
        return self._label_sample.has_extra_columns if self._label_sample else None

    @cached_property
    def _has_plain_rows(self) -> bool:
        return not _PLAIN_ENDINGS.isdisjoint(map(_classify_ending, self._rows))

    def count_columns(self, fields: Sequence[str]) -> int:
        """Return 0, 1 or 2. Raise `ValueError` if the line is ambiguous or lacks a coordinate."""
        ending = _classify_ending(fields)
        if ending is None or ending in _PLAIN_ENDINGS:
            return 0
        if len(fields) == 6 and not float(fields[-1]).is_integer() and self._has_plain_rows:
            raise ValueError(
                "it has 6 values, and other lines of the file have no confidence. A box has 5: "
                "class, x, y, width, height"
            )
        if ending is _Ending.EXTRA_COLUMN or self._has_extra_columns:
            return 1 + len(fields) % 2
        if ending is _Ending.TRACK_OR_FLAG:
            raise ValueError(
                "it has 8 values, like a box with one keypoint, but data.yaml has no 'kpt_shape'. "
                "Add `kpt_shape: [1, 3]`, or remove the last value if it is a track id"
            )
        if ending is _Ending.ODD_COUNT:
            raise ValueError(
                f"it has {len(fields) - 1} values after its class; a polygon has an even count. "
                "Add the missing coordinate, or remove the last value if it is a confidence or a "
                "track id"
            )
        if ending is _Ending.TRACK_OR_EDGE and self._has_extra_columns is None:
            raise ValueError(
                f"'{fields[-2]} {fields[-1]}' is either a confidence and a track id or a polygon's "
                "last vertex, and the dataset's other lines do not decide which. Remove both "
                f"values, or write the vertex as '{fields[-2]} {fields[-1]}.0'"
            )
        return 0
