"""Labels, cropped masks and polygon geometry. This module does not import Albumentations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Box = tuple[float, float, float, float]  # left, top, right, bottom

OUT_OF_FRAME, HIDDEN, VISIBLE = 0, 1, 2  # COCO's keypoint flags
_COLLINEAR_TOLERANCE_PX2 = 1e-7


def get_box_corners(box: Box) -> Array:
    left, top, right, bottom = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def compute_bounding_box(points: Array) -> Box:
    xs, ys = points.T.tolist()
    return min(xs), min(ys), max(xs), max(ys)


def compute_polygon_area(polygon: Array) -> float:
    return cv2.contourArea(polygon.astype(np.float32)) if len(polygon) > 2 else 0.0


def compute_convex_hull(points: Array) -> Array:
    indices: Array = cv2.convexHull(points.astype(np.float32), returnPoints=False)
    return points[indices.ravel()]


def get_box_half_planes(box: Box) -> Array:
    """Return the box's `(4, 3)` half-planes. A point is inside (a, b, c) if ax + by + c >= 0."""
    left, top, right, bottom = box
    return np.array([(1, 0, -left), (0, 1, -top), (-1, 0, right), (0, -1, bottom)], float)


def evaluate_half_planes(points: Array, half_planes: Array) -> Array:
    """Return ax + by + c with shape `(point_count, plane_count)`: negative outside a half-plane."""
    return np.asarray(points @ half_planes[:, :2].T + half_planes[:, 2])


def clip_polygon(polygon: Array, half_planes: Array) -> Array:
    """Clip with the Sutherland-Hodgman algorithm. Returns `polygon` itself if it is inside.

    Disconnected parts stay joined by zero-width edges along the clipping line.
    """
    crossed_planes = half_planes[
        (evaluate_half_planes(polygon, half_planes) < 0).any(axis=0)
    ].tolist()
    if not crossed_planes:
        return polygon
    points: list[complex] = (polygon @ [1, 1j]).tolist()
    for a, b, c in crossed_planes:
        distances = [(point, a * point.real + b * point.imag + c) for point in points]
        points = []
        for (start, start_distance), (end, end_distance) in zip(
            distances[-1:] + distances[:-1], distances, strict=True
        ):
            if start_distance * end_distance < 0:
                points.append(
                    start + (end - start) * start_distance / (start_distance - end_distance)
                )
            if end_distance >= 0:
                points.append(end)
    return np.array(_remove_collinear_points(points), complex).view(float).reshape(-1, 2)


def _remove_collinear_points(points: list[complex]) -> list[complex]:
    """Remove zero-area spikes, which clipping a concave polygon adds and which widen its box."""
    index = 0
    while len(points) > 2 and index < len(points):
        incoming = points[index] - points[index - 1]
        outgoing = points[(index + 1) % len(points)] - points[index]
        if abs((incoming.conjugate() * outgoing).imag) > _COLLINEAR_TOLERANCE_PX2:
            index += 1
        else:
            del points[index]
            index = 0 if index == len(points) else max(index - 1, 0)
    return points


def mask_to_polygon(pixels: Array) -> Array:
    """Return one `(n, 2)` polygon around all components, joined by zero-width edges."""
    # Contours pass through pixel centres, which upsampling moves close to the pixel edges.
    scale = 4
    upsampled = pixels.view(np.uint8).repeat(scale, axis=0).repeat(scale, axis=1)
    rings = []
    for contour in cv2.findContours(upsampled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        simplified = cv2.approxPolyDP(contour, 0.75 * scale, closed=True)
        rings.append((simplified if len(simplified) > 3 else contour)[:, 0])
    path = [rings[0]]
    for ring in rings[1:]:
        path += [rings[0][:1], ring, ring[:1]]
    return np.asarray((np.concatenate(path) + 0.5) / scale)


@dataclass(frozen=True, eq=False)
class CroppedMask:
    """A mask cropped to its bounding box, so that its cost scales with the object's size."""

    pixels: Array  # bool
    left: int
    top: int

    @staticmethod
    def from_mask(mask: Array, left: int = 0, top: int = 0) -> CroppedMask | None:
        """Crop a bool `mask` whose first pixel is at `(left, top)`. Returns None if it is empty."""
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        pixels = mask[y : y + height, x : x + width].copy()
        return CroppedMask(pixels, left + x, top + y) if width else None

    @staticmethod
    def from_polygon(polygon: Array, size_wh: tuple[int, int]) -> CroppedMask:
        """Rasterise `polygon` approximately by pixel centres. The result has at least one pixel."""
        max_xy = np.subtract(size_wh, 1)
        low, high = np.reshape(compute_bounding_box(polygon), (2, 2))
        centre = (low + high) / 2
        first_xy, last_xy = np.minimum(low + 0.5, centre), np.maximum(high - 0.5, centre)
        # fillPoly includes the outline, so the polygon is scaled to its outermost pixel centres.
        first_xy, last_xy = (point.clip(0, max_xy).astype(int) for point in (first_xy, last_xy))
        local_polygon = (polygon - low) / np.maximum(high - low, 1e-9) * (last_xy - first_xy)
        canvas = np.zeros((last_xy - first_xy + 1)[::-1], np.uint8)
        cv2.fillPoly(canvas, [np.rint(local_polygon).astype(np.int32)], (1,))
        return CroppedMask(canvas.view(bool), *first_xy.tolist())

    @property
    def box(self) -> Box:
        height, width = self.pixels.shape
        return self.left, self.top, self.left + width, self.top + height

    @property
    def region(self) -> tuple[slice, slice]:
        """The row and column slices of the mask in the full image."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    @cached_property
    def boundary_points(self) -> Array:
        """The `(n, 2)` image coordinates of the boundary pixels' centres."""
        pixels = self.pixels.view(np.uint8)
        contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        return np.asarray(np.concatenate(contours)[:, 0] + (self.left + 0.5, self.top + 0.5))

    def to_full_mask(self, size_wh: tuple[int, int]) -> Array:
        """Return the `(height, width)` bool mask of the full image."""
        mask = np.zeros(size_wh[::-1], bool)
        mask[self.region] = self.pixels
        return mask


@dataclass(frozen=True, eq=False)
class Label:
    """One object in an image. Coordinates are pixels, with integers at pixel corners."""

    class_id: int
    box: Box  # of the visible part
    mask: CroppedMask | None = None
    polygon: Array | None = None  # used where there is no mask
    keypoints: Array | None = None  # (n, 3): x, y and COCO's flag
    amodal_polygon: Array | None = None  # the convex hull, if the object is partly occluded
    use_amodal_box: bool = False  # whether `label_box` includes the occluded parts
    visible_fraction: float = 1.0  # of the object, in the original image
    key: int = 0  # the caller's identifier, which transforms preserve
    retained_fraction: float = 1.0  # of the visible part, after augmentation
    is_mirrored: bool = False

    @property
    def amodal_box(self) -> Box:
        if self.amodal_polygon is None:
            return self.box
        return compute_bounding_box(
            np.concatenate([self.amodal_polygon, get_box_corners(self.box)])
        )

    @property
    def label_box(self) -> Box:
        """The box to train on."""
        return self.amodal_box if self.use_amodal_box else self.box

    @property
    def has_shape(self) -> bool:
        return self.mask is not None or self.polygon is not None

    @property
    def is_rotatable(self) -> bool:
        """Whether the label has the shape that keeps `label_box` tight under rotation."""
        return self.has_shape and not (self.use_amodal_box and self.amodal_polygon is not None)

    @property
    def outline(self) -> Array:
        return get_box_corners(self.box) if self.polygon is None else self.polygon

    def to_cropped_mask(self, size_wh: tuple[int, int]) -> CroppedMask:
        return self.mask or CroppedMask.from_polygon(self.outline, size_wh)
