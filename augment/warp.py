"""Projective transforms of labels. This module does not import Albumentations."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from augment.labels import (
    OUT_OF_FRAME,
    Array,
    CroppedMask,
    Label,
    clip_polygon,
    compute_bounding_box,
    compute_polygon_area,
    evaluate_half_planes,
    get_box_corners,
    get_box_half_planes,
)

_DILATION_KERNEL = np.ones((3, 3), np.uint8)


def make_translation_matrix(x: float, y: float) -> Array:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def convert_opencv_matrix(matrix: Array) -> Array:
    """Convert a matrix from coordinates with integer pixel centres to integer pixel corners."""
    return np.asarray(
        make_translation_matrix(0.5, 0.5) @ matrix @ make_translation_matrix(-0.5, -0.5)
    )


def warp_image(
    image: Array, matrix: Array, size_wh: tuple[int, int], interpolation: int, fill: int = 0
) -> Array:
    """Apply a 3x3 `matrix`, in pixel-corner coordinates, with an OpenCV `interpolation` flag."""
    opencv_matrix: Array = (
        make_translation_matrix(-0.5, -0.5) @ matrix @ make_translation_matrix(0.5, 0.5)
    )
    if opencv_matrix[2, :2].any():
        return cv2.warpPerspective(
            image, opencv_matrix, size_wh, flags=interpolation, borderValue=(fill,) * 3
        )
    affine = opencv_matrix[:2] / opencv_matrix[2, 2]
    return cv2.warpAffine(image, affine, size_wh, flags=interpolation, borderValue=(fill,) * 3)


def _clip_mask(mask: CroppedMask, half_planes: Array) -> Array:
    """Return `mask.pixels`, cleared where a pixel's centre is outside any of `half_planes`."""
    pixels = mask.pixels
    left, top, right, bottom = mask.box
    is_crossed = (evaluate_half_planes(get_box_corners(mask.box), half_planes) < 0).any(axis=0)
    for a, b, c in half_planes[is_crossed].tolist():
        x_terms = a * np.arange(left + 0.5, right) + c
        y_terms = -b * np.arange(top + 0.5, bottom)
        pixels = pixels & (x_terms >= y_terms[:, None])
    return pixels


@dataclass(frozen=True, eq=False)
class Warp:
    """A composition of projective transforms and crops, so that a mask is resampled only once."""

    matrix: Array  # 3x3, from input to output image coordinates
    size_wh: tuple[int, int]
    # The four edges of each step's output, in input coordinates: later steps cannot undo a crop.
    half_planes: Array

    @staticmethod
    def identity(size_wh: tuple[int, int]) -> Warp:
        return Warp(np.eye(3), size_wh, np.empty((0, 3)))

    def compose(self, matrix: Array, size_wh: tuple[int, int]) -> Warp:
        """Return this warp followed by `matrix`, whose output has the size `size_wh`."""
        if size_wh == self.size_wh and abs(matrix - np.eye(3)).max() < 1e-12:
            return self
        combined = matrix @ self.matrix
        half_planes = get_box_half_planes((0, 0, *size_wh)) @ combined
        return Warp(combined, size_wh, np.concatenate([self.half_planes, half_planes]))

    @property
    def has_steps(self) -> bool:
        return len(self.half_planes) > 0

    @cached_property
    def is_reflection(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def transform_points(self, points: Array) -> Array:
        transformed = cv2.perspectiveTransform(np.ascontiguousarray(points)[None], self.matrix)
        return transformed.reshape(-1, 2)

    def transform_raster(self, values: Array) -> Array:
        """Warp a `(height, width)` map, such as depth, by nearest neighbour with zero fill."""
        values = values * _clip_mask(
            CroppedMask(np.ones(values.shape, bool), 0, 0), self.half_planes[:-4]
        )
        return warp_image(values, self.matrix, self.size_wh, cv2.INTER_NEAREST)

    def _transform_mask(self, mask: CroppedMask) -> CroppedMask | None:
        clipped_box = clip_polygon(get_box_corners(mask.box), self.half_planes)
        if len(clipped_box) < 3:
            return None
        low_x, low_y, high_x, high_y = compute_bounding_box(self.transform_points(clipped_box))
        left, top = max(math.floor(low_x), 0), max(math.floor(low_y), 0)
        width = min(math.ceil(high_x), self.size_wh[0]) - left
        height = min(math.ceil(high_y), self.size_wh[1]) - top
        if width < 1 or height < 1:
            return None
        pixels = (
            _clip_mask(mask, self.half_planes[:-4]) if len(self.half_planes) > 4 else mask.pixels
        )
        matrix = (
            make_translation_matrix(-left, -top)
            @ self.matrix
            @ make_translation_matrix(mask.left, mask.top)
        )
        coverage = pixels.view(np.uint8) * np.uint8(255)
        warped = warp_image(coverage, matrix, (width, height), cv2.INTER_LINEAR) > 127

        # Resampling misses sharp corners, and features that are thinner than a pixel.
        boundary = mask.boundary_points
        boundary = boundary[(evaluate_half_planes(boundary, self.half_planes) > 0).all(axis=1)]
        if len(boundary):
            xs, ys = (self.transform_points(boundary) - (left, top)).astype(int).T
            xs, ys = np.minimum(xs, width - 1), np.minimum(ys, height - 1)
            is_missed = cv2.dilate(warped.view(np.uint8), _DILATION_KERNEL)[ys, xs] == 0
            is_missed[[xs.argmin(), xs.argmax(), ys.argmin(), ys.argmax()]] = True
            warped[ys[is_missed], xs[is_missed]] = True
        return CroppedMask.from_mask(warped, left, top)

    def _transform_polygon(self, polygon: Array) -> Array:
        return np.asarray(self.transform_points(polygon).clip(0, self.size_wh))

    def _transform_keypoints(self, keypoints: Array | None) -> Array | None:
        if keypoints is None:
            return None
        points = keypoints[:, :2]
        flags = keypoints[:, 2]
        transformed = np.column_stack([self.transform_points(points), flags])
        is_outside = (evaluate_half_planes(points, self.half_planes) < 0).any(axis=1)
        transformed[(flags == OUT_OF_FRAME) | is_outside] = 0
        return transformed

    def transform_label(self, label: Label) -> Label | None:
        """Return the transformed `label`, or None if it is entirely outside the output."""
        if not self.has_steps:
            return label
        mask = polygon = amodal_polygon = None
        if label.mask:
            if not (mask := self._transform_mask(label.mask)):
                return None
            box = mask.box
            retained_area = int(np.count_nonzero(_clip_mask(label.mask, self.half_planes)))
            retained_fraction = retained_area / label.mask.area
        else:
            outline = label.outline
            clipped = clip_polygon(outline, self.half_planes)
            retained_fraction = 1.0
            if clipped is not outline:
                if not (clipped_area := compute_polygon_area(clipped)):
                    return None
                retained_fraction = clipped_area / max(compute_polygon_area(outline), clipped_area)
            transformed = self._transform_polygon(clipped)
            box = compute_bounding_box(transformed)
            if label.polygon is not None:
                polygon = transformed
        if label.amodal_polygon is not None:
            clipped = clip_polygon(label.amodal_polygon, self.half_planes)
            if len(clipped):
                amodal_polygon = self._transform_polygon(clipped)
        return replace(
            label,
            box=box,
            mask=mask,
            polygon=polygon,
            amodal_polygon=amodal_polygon,
            keypoints=self._transform_keypoints(label.keypoints),
            retained_fraction=label.retained_fraction * retained_fraction,
            is_mirrored=label.is_mirrored != self.is_reflection,
        )
