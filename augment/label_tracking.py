"""Propagates labels through Albumentations transforms.

The geometry reproduces the library's image code. Its box and keypoint code has errors of up to a
pixel, which differ between transforms.
"""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

import albumentations as A
import cv2
import numpy as np
from albumentations.augmentations.crops.transforms import BaseCrop, _BaseRandomSizedCrop
from albumentations.augmentations.dropout.transforms import BaseDropout
from albumentations.augmentations.geometric.resize import MaxSizeTransform

from augment.labels import (
    HIDDEN,
    Array,
    CroppedMask,
    Label,
    compute_bounding_box,
    compute_convex_hull,
    evaluate_half_planes,
    get_box_corners,
    get_box_half_planes,
    mask_to_polygon,
)
from augment.warp import Warp, convert_opencv_matrix, make_translation_matrix

_REPEATING_BORDER_MODES = (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101, cv2.BORDER_WRAP)
_KEYPOINT_SEARCH_RADIUS_PX = 3

Size = tuple[int, int]
Params = Mapping[str, Any]
Step = tuple[Array, Size]  # a matrix, and its output size

_SYMMETRY_TRANSFORMS = (A.HorizontalFlip, A.VerticalFlip, A.Transpose, A.D4, A.RandomRotate90)
_RESIZE_TRANSFORMS = (A.Resize, A.RandomScale, MaxSizeTransform)
_CROP_TRANSFORMS = (BaseCrop, _BaseRandomSizedCrop, A.CropAndPad, A.Pad)
_NON_GEOMETRIC_TRANSFORMS = (A.NoOp, A.PixelDropout, A.Morphological)
_BOX_READING_TRANSFORMS = (A.BBoxSafeRandomCrop, A.AtLeastOneBBoxRandomCrop)
_MASK_READING_TRANSFORMS = (A.CropNonEmptyMaskIfExists, A.MaskDropout, A.ConstrainedCoarseDropout)


def _replace_shape(label: Label, mask: CroppedMask, retained_fraction: float) -> Label:
    """Return `label` with the shape of `mask`, in its own representation: mask, polygon or box."""
    retained_fraction = label.retained_fraction * min(retained_fraction, 1)
    if label.mask or label.polygon is None:
        return replace(
            label, box=mask.box, mask=label.mask and mask, retained_fraction=retained_fraction
        )
    polygon = mask_to_polygon(mask.pixels) + np.array([mask.left, mask.top])
    return replace(
        label,
        box=compute_bounding_box(polygon),
        polygon=polygon,
        retained_fraction=retained_fraction,
    )


def _compute_mask_hull(mask: CroppedMask) -> Array:
    return compute_convex_hull(
        np.concatenate(
            [compute_convex_hull(mask.boundary_points) + offset for offset in (-0.5, 0.5)]
        )
    )


def occlude_label(label: Label, holes: Array) -> Label | None:
    """Return `label` without the pixels in the bool map `holes`, or None if none remains."""
    size_wh = holes.shape[1], holes.shape[0]
    if label.keypoints is not None:
        keypoints = label.keypoints.copy()
        xs, ys = keypoints[:, :2].astype(int).clip(0, np.subtract(size_wh, 1)).T
        keypoints[holes[ys, xs] & (keypoints[:, 2] > HIDDEN), 2] = HIDDEN
        label = replace(label, keypoints=keypoints)
    mask = label.to_cropped_mask(size_wh)
    visible_pixels = mask.pixels & ~holes[mask.region]
    if not (visible_mask := CroppedMask.from_mask(visible_pixels, mask.left, mask.top)):
        return None
    if visible_mask.area == mask.area:
        return label
    if label.amodal_polygon is None:
        label = replace(label, amodal_polygon=_compute_mask_hull(mask))
    if not label.has_shape and visible_mask.box == mask.box:
        return replace(
            label, retained_fraction=label.retained_fraction * visible_mask.area / mask.area
        )
    return _replace_shape(label, visible_mask, visible_mask.area / mask.area)


def _compute_source_map(transform: A.DualTransform, params: Params, border_mode: int) -> Array:
    """Return the `(h, w, 2)` input column and row of each output pixel, or -1 for none."""
    coordinate_transform = copy(transform)
    coordinate_transform.border_mode = border_mode
    coordinate_transform.fill_mask = 0
    coordinate_transform.area_for_downscale = None
    coordinate_transform.mask_interpolation = cv2.INTER_NEAREST
    rows, columns = np.indices(params["shape"][:2], np.float32) + 1
    grid = np.dstack([columns, rows, rows])  # some transforms accept only three channels
    transformed = coordinate_transform.apply_to_mask(grid, **{**params, "fill_mask": 0})
    return np.asarray(np.rint(transformed[..., :2]).astype(np.int32) - 1)


def _remap_mask(mask: CroppedMask, source_map: Array) -> Array:
    """Return a bool map of the output pixels whose source is in `mask`."""
    local_map = (source_map - (mask.left, mask.top)).astype(np.float32)
    no_second_map: Any = None
    return cv2.remap(mask.pixels.view(np.uint8), local_map, no_second_map, cv2.INTER_NEAREST).view(
        bool
    )


class _PixelRemap:
    """A transform's pixel mapping, measured by applying it to an image of coordinates."""

    def __init__(self, transform: A.DualTransform, params: Params) -> None:
        self._size_wh = params["shape"][1], params["shape"][0]
        self._source_map = _compute_source_map(transform, params, cv2.BORDER_CONSTANT)
        self._border_source_map = None
        if (border_mode := getattr(transform, "border_mode", None)) in _REPEATING_BORDER_MODES:
            self._border_source_map = _compute_source_map(transform, params, border_mode)
            self._border_source_map[self._source_map[..., 0] >= 0] = -1
        self._target_map = np.full((*self._size_wh[::-1], 2), -1, np.int32)
        ys, xs = np.nonzero(self._source_map[..., 0] >= 0)
        self._target_map[self._source_map[ys, xs, 1], self._source_map[ys, xs, 0]] = np.c_[xs, ys]

    def _transform_keypoint(self, x: float, y: float, flag: float) -> tuple[float, float, float]:
        left, top = (max(int(coordinate) - _KEYPOINT_SEARCH_RADIUS_PX, 0) for coordinate in (x, y))
        side = 2 * _KEYPOINT_SEARCH_RADIUS_PX + 1
        window = self._target_map[top : top + side, left : left + side]
        ys, xs = np.nonzero(window[..., 0] >= 0)
        if not (flag and len(xs)):
            return 0, 0, 0
        offsets = np.c_[x - (xs + left + 0.5), y - (ys + top + 0.5)]
        nearest = np.hypot(*offsets.T).argmin()
        x, y = window[ys[nearest], xs[nearest]] + 0.5 + offsets[nearest]
        height, width = self._source_map.shape[:2]
        return (x, y, flag) if 0 <= x <= width and 0 <= y <= height else (0, 0, 0)

    def _iter_components(self, label: Label, source_map: Array) -> Iterator[Label]:
        mask = label.to_cropped_mask(self._size_wh)
        left, top, right, bottom = np.rint(label.amodal_box).astype(int).tolist()
        # The box is connected even if the mask is not, so each component is a copy of the object.
        in_box = cv2.inRange(
            source_map, np.array([left - 1, top - 1]).clip(0), np.r_[right, bottom]
        )
        component_count, component_ids, stats, _ = cv2.connectedComponentsWithStats(in_box)
        for component_id in range(1, component_count):
            x, y, width, height = stats[component_id, :4].tolist()
            window = np.s_[y : y + height, x : x + width]
            in_component = component_ids[window] == component_id
            window_sources = source_map[window]
            visible_pixels = in_component & _remap_mask(mask, window_sources)
            if not (component_mask := CroppedMask.from_mask(visible_pixels, x, y)):
                continue
            # Distortion changes areas, so the retained fraction is measured in input pixels.
            span = np.ptp(window_sources[visible_pixels], axis=0) + 1
            retained_fraction = span.prod() / mask.pixels.size
            amodal_polygon = None
            if label.amodal_polygon is not None:
                amodal_pixels = in_component & _remap_mask(
                    CroppedMask.from_polygon(label.amodal_polygon, self._size_wh), window_sources
                )
                amodal_polygon = _compute_mask_hull(
                    CroppedMask.from_mask(amodal_pixels, x, y) or component_mask
                )
            yield replace(
                _replace_shape(label, component_mask, float(retained_fraction)),
                amodal_polygon=amodal_polygon,
            )

    def transform_label(self, label: Label) -> Iterator[Label]:
        """Yield a label for each copy or disconnected part of the object."""
        keypoints = absent_keypoints = None
        if label.keypoints is not None:
            keypoints = np.array(
                [self._transform_keypoint(*point) for point in label.keypoints.tolist()], float
            )
            absent_keypoints = np.zeros_like(keypoints)
        components = list(self._iter_components(label, self._source_map))
        for component in components:
            component_keypoints = keypoints
            if keypoints is not None and len(components) > 1:
                low, high = np.reshape(component.amodal_box, (2, 2))
                is_inside = ((low - 1 <= keypoints[:, :2]) & (keypoints[:, :2] <= high + 1)).all(1)
                component_keypoints = keypoints * is_inside[:, None]
            yield replace(component, keypoints=component_keypoints)
        if self._border_source_map is not None:
            yield from (
                replace(repetition, keypoints=absent_keypoints)
                for repetition in self._iter_components(label, self._border_source_map)
            )


def _compute_symmetry_matrix(
    transform: A.DualTransform, params: Params, input_wh: Size, output_wh: Size
) -> Array:
    # The permutation of a 2x2 image identifies which of the eight square symmetries it is.
    transformed = transform.apply(np.arange(4, dtype=np.uint8).reshape(2, 2, 1), **params)
    origin, right, below = (np.argwhere(transformed == value)[0][1::-1] for value in range(3))
    unit_matrix = np.vstack([np.column_stack([right - origin, below - origin, origin]), (0, 0, 1)])
    return np.asarray(np.diag([*output_wh, 1]) @ unit_matrix / (*input_wh, 1))


def _make_resize_step(input_wh: Size, output_wh: Size) -> Step:
    return np.diag([output_wh[0] / input_wh[0], output_wh[1] / input_wh[1], 1]), output_wh


def _make_crop_step(left: int, top: int, right: int, bottom: int) -> Step:
    return make_translation_matrix(-left, -top), (int(right - left), int(bottom - top))


def _list_crop_steps(params: Params, size_wh: Size, output_wh: Size) -> list[Step]:
    steps = []
    if params.get("crop_params"):
        steps.append(_make_crop_step(*params["crop_params"]))
        size_wh = steps[-1][1]
    padding = params.get("pad_params") or params
    if isinstance(padding, Mapping):
        padding = [padding.get(f"pad_{side}", 0) for side in ("top", "bottom", "left", "right")]
    top, bottom, left, right = padding
    steps.append(_make_crop_step(-left, -top, size_wh[0] + right, size_wh[1] + bottom))
    if "crop_coords" in params:
        steps.append(_make_crop_step(*params["crop_coords"]))
    return [*steps, _make_resize_step(steps[-1][1], output_wh)]


def _list_steps(
    transform: A.DualTransform, params: Params, input_wh: Size, output_wh: Size
) -> list[Step] | None:
    """Return the matrices of `transform` in order, or None if it is not projective."""
    if isinstance(transform, _SYMMETRY_TRANSFORMS):
        return [(_compute_symmetry_matrix(transform, params, input_wh, output_wh), output_wh)]
    if isinstance(transform, _RESIZE_TRANSFORMS):
        return [_make_resize_step(input_wh, output_wh)]
    if isinstance(transform, _CROP_TRANSFORMS):
        return _list_crop_steps(params, input_wh, output_wh)
    if isinstance(transform, A.Affine):
        return [(convert_opencv_matrix(params["matrix"]), output_wh)]
    if isinstance(transform, A.Rotate):
        corner = (params["x_min"], params["y_min"]) if transform.crop_border else (0, 0)
        rotation = convert_opencv_matrix(params["matrix"])
        return [(rotation, input_wh), (make_translation_matrix(-corner[0], -corner[1]), output_wh)]
    if isinstance(transform, A.Perspective):
        resize, _ = _make_resize_step((params["max_width"], params["max_height"]), output_wh)
        return [(convert_opencv_matrix(resize @ params["matrix"]), output_wh)]
    return None


def _is_border_visible(warp: Warp, input_wh: Size) -> bool:
    """Return whether the output of `warp` has pixels from outside its input."""
    inverse = Warp.identity(warp.size_wh).compose(np.linalg.inv(warp.matrix), input_wh)
    corners = inverse.transform_points(get_box_corners((0, 0, *warp.size_wh)))
    return bool(evaluate_half_planes(corners, get_box_half_planes((0, 0, *input_wh))).min() < -0.5)


class LabelTracker:
    """Tracks labels through a pipeline. Matrices are composed, and applied only on demand."""

    def __init__(self, labels: Iterable[Label], size_wh: Size) -> None:
        self._labels = list(labels)
        self._pending_warp = Warp.identity(size_wh)
        self.warp: Warp | None = self._pending_warp  # cumulative; None after a pixel remap

    def resolve_labels(self) -> list[Label]:
        """Apply the pending warp, and return the labels that remain."""
        self._labels = list(filter(None, map(self._pending_warp.transform_label, self._labels)))
        self._pending_warp = Warp.identity(self._pending_warp.size_wh)
        return self._labels

    def build_transform_inputs(self, transform: A.DualTransform) -> dict[str, Array]:
        """Return the labels as Albumentations inputs, if `transform` samples from them."""
        size_wh = self._pending_warp.size_wh
        if isinstance(transform, _BOX_READING_TRANSFORMS):
            boxes = np.reshape([label.label_box for label in self.resolve_labels()], (-1, 4))
            return {"bboxes": boxes / np.tile(size_wh, 2)}
        if not isinstance(transform, _MASK_READING_TRANSFORMS):
            return {}
        class_map = np.zeros(size_wh[::-1], np.int32)
        for label in self.resolve_labels():
            mask = label.to_cropped_mask(size_wh)
            class_map[mask.region][mask.pixels] = label.class_id + 1
        return {"mask": class_map}

    def _occlude_labels(self, holes: Array) -> None:
        self._labels = list(
            filter(None, (occlude_label(label, holes) for label in self.resolve_labels()))
        )

    def track_transform(self, transform: A.DualTransform, params: Params, output_wh: Size) -> None:
        input_wh = self._pending_warp.size_wh
        if isinstance(transform, BaseDropout):
            holes = np.zeros(input_wh[::-1], bool)
            for left, top, right, bottom in params["holes"].reshape(-1, 4).tolist():
                holes[top:bottom, left:right] = True
            self._occlude_labels(holes)
        elif isinstance(transform, A.MaskDropout):
            if params["dropout_mask"] is not None:
                self._occlude_labels(params["dropout_mask"])
        elif not self._compose_steps(transform, params, output_wh):
            remap = _PixelRemap(transform, params)
            self._labels = [
                remapped
                for label in self.resolve_labels()
                for remapped in remap.transform_label(label)
            ]
            self._pending_warp = Warp.identity(output_wh)
            self.warp = None

    def _compose_steps(self, transform: A.DualTransform, params: Params, output_wh: Size) -> bool:
        """Compose the matrices of `transform`, or return False if it needs a pixel remap."""
        input_wh = self._pending_warp.size_wh
        if (steps := _list_steps(transform, params, input_wh, output_wh)) is None:
            return False
        if getattr(transform, "border_mode", cv2.BORDER_CONSTANT) in _REPEATING_BORDER_MODES:
            step_warp = Warp.identity(input_wh)
            for step in steps:
                step_warp = step_warp.compose(*step)
            if _is_border_visible(step_warp, input_wh) or (
                params.get("crop_params") and params["pad_params"]
            ):
                return False
        for step in steps:
            self._pending_warp = self._pending_warp.compose(*step)
            self.warp = self.warp and self.warp.compose(*step)
        return True


def affects_labels(transform: A.BasicTransform) -> bool:
    return isinstance(transform, A.DualTransform) and not isinstance(
        transform, _NON_GEOMETRIC_TRANSFORMS
    )


def install_tracking_hooks(transform: A.DualTransform) -> None:
    """Make `transform` update the `LabelTracker` in the pipeline's `tracker` argument."""
    sample_params = transform.get_params_dependent_on_data
    apply = transform.apply_with_params

    def sample_params_from_labels(params: dict[str, Any], data: dict[str, Any]) -> Any:
        return sample_params(params, data | data["tracker"].build_transform_inputs(transform))

    def apply_and_track(params: dict[str, Any], **data: Any) -> Any:
        result = apply(params, **data)
        height, width = result["image"].shape[:2]
        data["tracker"].track_transform(transform, params, (width, height))
        return result

    transform.get_params_dependent_on_data = sample_params_from_labels
    transform.apply_with_params = apply_and_track
