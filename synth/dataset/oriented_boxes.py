"""Oriented boxes that stay within the frame, since Ultralytics drops an image if one does not."""

from itertools import combinations

import cv2
import numpy as np

from augment.labels import (
    clip_polygon,
    compute_bounding_box,
    compute_polygon_area,
    get_box_corners,
    get_box_half_planes,
)
from synth.core.geometry import Array, Pixels

_PIXEL_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], dtype=np.int32)
_ROUNDING_PX = 0.25
_RECTANGLE_TOLERANCE = 0.02  # of the diagonal


def compute_hull_corners(mask: Pixels, origin_xy: tuple[int, int]) -> Array:
    """Return `(n, 2)` pixel corners with the same convex hull as a mask indexed `[x, y]`."""
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    hull = cv2.convexHull(np.concatenate(contours))
    return np.asarray((hull[..., ::-1] + _PIXEL_CORNERS + origin_xy).reshape(-1, 2))


def _fit_box_to_frame(rectangle_xy: Array, points_xy: Array, size_wh: tuple[int, int]) -> Array:
    """Return four corners within the frame that approximate a rectangle that leaves it.

    The candidates are the largest quadrilateral on the clipped rectangle's vertices, to which
    trainers fit a rectangle again, and the axis-aligned box. The one with the higher IoU wins.
    """
    clipped = clip_polygon(rectangle_xy, get_box_half_planes((0, 0, *size_wh)))
    quads = (clipped[list(indices)] for indices in combinations(range(len(clipped)), 4))
    quad = max(quads, key=compute_polygon_area, default=np.r_[clipped, clipped[-1:]])
    aligned_box = compute_bounding_box(points_xy.clip(0, size_wh))
    aligned_corners = get_box_corners(aligned_box)
    clipped_area = compute_polygon_area(clipped)
    overlap_area = compute_polygon_area(clip_polygon(clipped, get_box_half_planes(aligned_box)))
    union_area = clipped_area + compute_polygon_area(aligned_corners) - overlap_area
    is_aligned_better = overlap_area * clipped_area >= compute_polygon_area(quad) * union_area
    return np.asarray(aligned_corners if is_aligned_better else quad)


def compute_oriented_box(points_xy: Array, size_wh: tuple[int, int]) -> list[list[float]]:
    """Return the corners of the minimum-area rectangle around `points_xy`, clockwise.

    A rectangle that would leave the frame is approximated by four corners within it.
    """
    width, height = size_wh
    corners = cv2.boxPoints(cv2.minAreaRect(points_xy.astype(np.float32))).tolist()
    margin = _ROUNDING_PX
    if not all(-margin < x < width + margin and -margin < y < height + margin for x, y in corners):
        corners = _fit_box_to_frame(np.array(corners), points_xy, size_wh).tolist()
    return [[min(max(0.0, x), width), min(max(0.0, y), height)] for x, y in corners]


def is_rectangle(corners_xy: Array) -> bool:
    """Return whether four corners have diagonals that are equal and bisect each other."""
    starts, ends = corners_xy[:2], corners_xy[2:]
    lengths = np.linalg.norm(ends - starts, axis=1)
    centre_distance = np.linalg.norm(np.diff(starts + ends, axis=0)) / 2
    return bool(max(np.ptp(lengths), centre_distance) <= _RECTANGLE_TOLERANCE * lengths.max())
