"""Conversion of an instance mask to a single polygon."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import cv2
import numpy as np

from synth.core.geometry import Array, Floats, Ints, Pixels
from synth.core.masks import decode_cropped_masks
from synth.exporters.context import ExportContext, ExportSample

_MAX_BRIDGE_CANDIDATES = 4096  # keeps the time linear for thousands of components


def _find_nearest_index(points: Ints, target: Ints) -> int:
    return int(np.square(points - target, dtype=np.int64).sum(axis=1).argmin())


def _find_component_bridge(points: Ints, start: int, end: int) -> tuple[int, int]:
    """Return the indices of a point in `points[start:end]` and of a nearby earlier point."""
    stride = start // _MAX_BRIDGE_CANDIDATES + 1
    inner_index, outer_index = start, 0
    for _ in range(2):
        outer_index = stride * _find_nearest_index(points[:start:stride], points[inner_index])
        inner_index = start + _find_nearest_index(points[start:end], points[outer_index])
    return inner_index, outer_index


def _find_hole_bridge(mask: Pixels, point_index_map: Ints, hole_point: Ints) -> int:
    """Return the index of the contour point left of a hole, so that the bridge stays on `mask`."""
    column, row = hole_point.tolist()
    while column and mask[row, column - 1]:
        column -= 1
    return int(point_index_map[row, column])


def _join_contours(mask: Pixels) -> Ints:
    """Return the largest contour, with a zero-width bridge to every other component and hole."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    is_hole = (hierarchy[0, :, 3] >= 0).tolist()
    components = [contour for contour, hole in zip(contours, is_hole, strict=True) if not hole]
    holes = [contour for contour, hole in zip(contours, is_hole, strict=True) if hole]
    # In this order each bridge leads to an earlier contour, so the bridges form a tree.
    components.sort(key=len, reverse=True)
    holes.sort(key=lambda contour: contour[0, 0, ::-1].tolist())
    points: Array = np.concatenate(components + holes)[:, 0]
    starts = [0, *accumulate(map(len, components + holes))]
    point_index_map = np.full(mask.shape, len(points), np.int32)
    flat_indices = points[:, 1] * mask.shape[1] + points[:, 0]
    np.minimum.at(point_index_map.ravel(), flat_indices, np.arange(len(points), dtype=np.int32))

    detours: dict[int, list[int]] = defaultdict(list)
    for contour_index in range(1, len(contours)):
        start, end = starts[contour_index : contour_index + 2]
        if contour_index < len(components):
            inner_index, outer_index = _find_component_bridge(points, start, end)
        else:
            inner_index, outer_index = (
                start,
                _find_hole_bridge(mask, point_index_map, points[start]),
            )
        detours[outer_index] += [
            *range(inner_index, end),
            *range(start, inner_index + 1),
            outer_index,
        ]
    path, stack = [], list(range(starts[1]))[::-1]
    while stack:
        path.append(point_index := stack.pop())
        if point_index in detours:
            stack += detours.pop(point_index)[::-1]

    cycle = points[[path[-1], *path, path[0]]]
    steps = cycle[1:] - cycle[:-1]
    return np.asarray(cycle[1:-1][(steps[1:] != steps[:-1]).any(axis=1)])


def trace_outline(mask_xy: Pixels) -> Ints:
    """Return the `(n, 2)` x and y of a polygon that fills to `mask_xy`, indexed as `[x, y]`.

    Only the bridges between disconnected components add pixels.
    """
    contours: Sequence[Array] = cv2.findContours(mask_xy, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    return (contours[0][:, 0] if len(contours) == 1 else _join_contours(mask_xy))[:, ::-1]


def iter_shapes(
    context: ExportContext, sample: ExportSample
) -> Iterator[tuple[int, tuple[Pixels, tuple[int, int]] | Floats]]:
    """Yield each label's class id, with its cropped mask and origin or its `(n, 2)` polygon."""
    masks = decode_cropped_masks(
        [instance["mask"] for instance in sample.labelled_instances if instance.get("mask")]
    )
    for instance in sample.labelled_instances:
        if instance.get("mask") and (cropped_mask := next(masks))[0].size:
            yield instance["class_id"], cropped_mask
        elif polygon := instance.get("polygon"):
            yield instance["class_id"], np.reshape(polygon, (-1, 2)).clip(0, sample.size_wh)
        else:
            raise context.make_missing_data_error(sample.item, "masks")
