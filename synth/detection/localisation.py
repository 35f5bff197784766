"""3D position from depth or a plane.

The centre of a box often shows another surface, such as the table through a bore, or an occluder.
The depth around the box is therefore segmented, and the object is the segment that spans the box
and is contained in it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from synth.core.camera import Lens
from synth.core.geometry import (
    Array,
    Bools,
    Floats,
    Ints,
    Pinhole,
    compute_bounds,
    transform_points,
)
from synth.dataset.records import Record
from synth.detection.arguments import check_size, require_path
from synth.detection.boxes import Detections, compute_iou_matrix
from synth.imaging.calibration_io import read_calibration
from synth.utils.errors import SynthError

_MARGIN_FRACTION = 0.3  # of the box's size, on each side
_MAX_SAMPLES_PER_AXIS = 64  # across the box and its margin
_MAX_SURFACE_SLOPE = 6  # depth change per lateral distance
_MIN_PLANE_OFFSET_M = 0.0002
_MAX_QUANTISATION_M = 0.001  # of a camera's depth values
_PLANE_HYPOTHESIS_COUNT = 40
_PLANE_SAMPLE_COUNT = 300
_MAD_TO_SIGMA = 1.48
_MIN_FRAGMENT_CONTAINMENT = 0.8
_MIN_FRAGMENT_SAMPLES = 6
_MIN_VALID_FRACTION = 0.02  # of the samples in the box

Plane = float | Sequence[float]  # a height Z, or a, b, c, d of ax + by + cz = d


def _fill_holes(depth_m: Floats) -> Floats:
    """Fill each zero with the nearest valid depth, so that holes do not split a surface."""
    holes = (depth_m == 0).astype(np.uint8)
    if not holes.any():
        return depth_m
    _, nearest = cv2.distanceTransformWithLabels(
        holes, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.asarray(depth_m[holes == 0][nearest.astype(int) - 1])


def _compute_plane_offsets(depth_m: Floats, is_margin: Bools) -> tuple[Floats, float]:
    """Fit a plane to the margin by least median of residuals.

    Return each pixel's distance in front of the plane, and the noise of the margin, in metres.
    """
    rows, columns = np.indices(depth_m.shape)
    grid = np.stack([rows, columns, np.ones_like(rows)], axis=-1).astype(float)
    indices = np.random.default_rng(0).integers(is_margin.sum(), size=_PLANE_SAMPLE_COUNT)
    # On a plane, inverse depth is linear in the pixel's row and column.
    points = grid[is_margin][indices]
    inverse_depths = 1 / depth_m[is_margin][indices]
    triples = np.arange(3 * _PLANE_HYPOTHESIS_COUNT).reshape(-1, 3)
    triples = triples[np.abs(np.linalg.det(points[triples])) > 0.5]
    planes = np.linalg.solve(points[triples], inverse_depths[triples][..., None])[..., 0]
    planes = np.vstack([planes, [0, 0, np.median(inverse_depths)]])
    residuals = np.abs(planes @ points.T - inverse_depths)
    best_residuals = residuals[np.median(residuals, axis=1).argmin()]
    is_inlier = best_residuals <= 4 * np.median(best_residuals)
    plane = np.linalg.lstsq(points[is_inlier], inverse_depths[is_inlier], rcond=None)[0]
    offsets_m = 1 / np.maximum(grid @ plane, 1e-6) - depth_m
    return offsets_m, _MAD_TO_SIGMA * float(np.median(np.abs(offsets_m[is_margin])))


def _compute_edge_threshold_m(spacing_m: float, noise_m: float) -> float:
    """Return the depth difference above which adjacent samples belong to different surfaces."""
    return max(_MAX_SURFACE_SLOPE * spacing_m, 5 * noise_m)


def _segment_surfaces(
    depth_m: Floats, is_margin: Bools, pitch_rad: float
) -> tuple[Ints, Bools, float]:
    """Return each pixel's segment id, a mask of pixels behind the support plane, and the noise.

    Segment 0 is the far side of every depth edge, and segment 1 is the support plane.
    `pitch_rad` is the angle between adjacent samples.
    """
    is_off_plane = np.ones(depth_m.shape, bool)
    is_recessed = np.zeros(depth_m.shape, bool)
    spacing_m = pitch_rad * float(np.median(depth_m))
    noise_m = 0.0
    if is_margin.any():
        offsets_m, noise_m = _compute_plane_offsets(depth_m, is_margin)
        noise_m = min(noise_m, spacing_m * max(depth_m.shape) / 40)  # any excess is clutter
        quantisation_m = np.diff(np.unique(depth_m)).min(initial=_MAX_QUANTISATION_M)
        tolerance_m = max(3 * noise_m, 1.2 * quantisation_m, _MIN_PLANE_OFFSET_M)
        is_off_plane = np.abs(offsets_m) > tolerance_m
        is_recessed = is_off_plane & (offsets_m < 0)
    jumps_m = depth_m - cv2.erode(depth_m, np.ones((3, 3), np.uint8))
    is_edge = jumps_m > _compute_edge_threshold_m(spacing_m, noise_m)
    _, labels = cv2.connectedComponents((is_off_plane & ~is_edge).astype(np.uint8), connectivity=4)
    return np.where(is_edge, 0, labels + 1), is_recessed, noise_m


def _score_segments(segment_ids: Ints, is_inside: Bools) -> Floats:
    """Score from 0 to 1 how well each segment spans the box and is contained in it."""
    flat_ids = segment_ids.ravel()
    bounds = np.zeros((4, flat_ids.max() + 1))
    bounds[:2] = max(segment_ids.shape)
    for axis, coordinates in enumerate(np.indices(segment_ids.shape, float).reshape(2, -1)):
        np.minimum.at(bounds[axis], flat_ids, coordinates)
        np.maximum.at(bounds[axis + 2], flat_ids, coordinates + 1)
    areas = np.bincount(flat_ids)
    containment = np.bincount(flat_ids, is_inside.ravel()) / np.maximum(areas, 1)
    # Holes and occluders split an object into fragments, which span its box only together.
    is_fragment = (containment >= _MIN_FRAGMENT_CONTAINMENT) & (areas >= _MIN_FRAGMENT_SAMPLES)
    is_fragment[:2] = False
    if is_fragment.any():
        bounds[:2, is_fragment] = bounds[:2, is_fragment].min(axis=1, keepdims=True)
        bounds[2:, is_fragment] = bounds[2:, is_fragment].max(axis=1, keepdims=True)
    box = compute_bounds(np.argwhere(is_inside).astype(float)).reshape(1, 4)
    ious = compute_iou_matrix(box + np.array([0, 0, 1, 1]), bounds.T)[0]
    return np.asarray(ious**3 * containment**2)


def _sample_axis(low: float, high: float, size: int) -> tuple[slice, Floats]:
    """Return the pixels to sample on one axis, and their offsets from the centre in half sides."""
    margin = max(3, _MARGIN_FRACTION * (high - low))
    start, stop = max(0, math.floor(low - margin)), min(size, math.ceil(high + margin))
    span = slice(start, stop, max(1, math.ceil((stop - start) / _MAX_SAMPLES_PER_AXIS)))
    return span, (np.arange(size)[span] + 0.5 - (low + high) / 2) / max((high - low) / 2, 0.5)


def zero_invalid_depth(depth_m: Array) -> Floats:
    """Replace the values that cameras use for missing depth, such as NaN and infinity, by 0."""
    return np.where(np.isfinite(depth_m) & (depth_m > 0), depth_m, 0).astype(float)


def _find_surface_point(
    depth_m: Floats, box_xyxy: Floats, focal_px: float
) -> tuple[float, float, float] | None:
    """Return x, y and depth of the object's pixel nearest the box centre, or None without depth."""
    rows, offsets_y = _sample_axis(box_xyxy[1], box_xyxy[3], depth_m.shape[0])
    columns, offsets_x = _sample_axis(box_xyxy[0], box_xyxy[2], depth_m.shape[1])
    window = zero_invalid_depth(depth_m[rows, columns])
    is_inside = (np.abs(offsets_y[:, None]) <= 1) & (np.abs(offsets_x) <= 1)
    is_candidate = is_inside & (window > 0)
    if is_candidate.sum() <= _MIN_VALID_FRACTION * is_inside.sum():
        return None
    is_margin = ~is_inside & (window > 0)
    pitch_rad = max(rows.step, columns.step) / focal_px
    segment_ids, is_recessed, noise_m = _segment_surfaces(_fill_holes(window), is_margin, pitch_rad)

    centre_distance = np.hypot(offsets_y[:, None], offsets_x)
    weights = np.exp(-(centre_distance**2)) * np.where(is_recessed, 0.25, 1) * is_candidate
    segment_weights = np.bincount(segment_ids.ravel(), weights.ravel())
    scores = segment_weights * _score_segments(segment_ids, is_inside)
    scores[0] *= 1e-6
    object_mask = (segment_ids == scores.argmax()).astype(np.uint8)
    # Depth at a boundary mixes two surfaces, so prefer samples at least two from it.
    inset = np.minimum(cv2.distanceTransform(object_mask, cv2.DIST_C, 3), 2) * is_candidate
    best_index = np.where(inset == inset.max(), centre_distance, np.inf).argmin()
    row, column = divmod(int(best_index), window.shape[1])
    y, x = rows.start + row * rows.step, columns.start + column * columns.step

    # On any slope, opposite neighbours average to the centre's depth, so pairs reduce the noise.
    radius = min(2, y, x, depth_m.shape[0] - 1 - y, depth_m.shape[1] - 1 - x)
    patch = zero_invalid_depth(depth_m[y - radius : y + radius + 1, x - radius : x + radius + 1])
    threshold_m = _compute_edge_threshold_m(window[row, column] / focal_px, noise_m)
    is_on_surface = (patch > 0) & (np.abs(patch - window[row, column]) <= threshold_m)
    pair_means = (patch + patch[::-1, ::-1])[is_on_surface & is_on_surface[::-1, ::-1]] / 2
    return x + 0.5, y + 0.5, float(np.median(pair_means))


@dataclass(frozen=True)
class Position:
    xyz_m: tuple[float, float, float]
    coordinates: str  # "cell", or "camera" (X right, Y down, Z forward) if its pose is unknown
    measured_by: str  # "depth" or "plane"
    pixel_xy: tuple[float, float]  # the point's projection in the image


def parse_plane(plane: Plane) -> Floats:
    """Return a, b, c and d of the plane ax + by + cz = d, or raise `SynthError`."""
    try:
        numbers = np.asarray(plane, float).ravel()
    except TypeError, ValueError:
        numbers = np.empty(0)
    equation = np.array([0, 0, 1, *numbers]) if len(numbers) == 1 else numbers
    if len(equation) != 4 or not np.isfinite(equation).all() or not equation[:3].any():
        raise SynthError(
            f"--plane is {plane!r}; expected a height in metres, such as 0.8, or four numbers "
            "a,b,c,d for the plane ax + by + cz = d, with decimal points."
        )
    return equation


@dataclass(frozen=True, eq=False)
class Locator:
    """Computes the 3D position of each detection for one calibrated camera."""

    lens: Lens
    cam_from_world: Floats | None = None

    @classmethod
    def from_file(cls, calibration: str | Path, size_wh: tuple[int, int]) -> Locator:
        """Load the OpenCV or ROS file `calibration`, for images of `size_wh` pixels."""
        require_path("calibration", calibration)
        check_size("size_wh", size_wh)
        parsed = read_calibration(Path(calibration))
        return cls(parsed.create_lens(size_wh), parsed.cam_from_world)

    @classmethod
    def from_record(cls, camera: Record, size_wh: tuple[int, int]) -> Locator:
        """Use the `camera` of a rendered frame's record, for images of `size_wh` pixels."""
        pinhole = Pinhole(*camera["resolution"], **camera["intrinsics"]).resize(*size_wh)
        lens = Lens(pinhole, tuple(camera.get("distortion") or ()))
        return cls(lens, np.array(camera["cam_from_world"]))

    def locate(
        self, found: Detections, depth_m: Floats | None = None, plane: Plane | None = None
    ) -> list[Position | None]:
        """Return a position for each detection, or None where neither depth nor plane gives one.

        Args:
            found: The result of `Detector.find`.
            depth_m: Float `(height, width)` depth along the camera's axis, aligned to the image.
            plane: The fallback where there is no depth: a height in metres, or a, b, c and d of
                the plane ax + by + cz = d.
        """
        if not isinstance(found, Detections):
            raise SynthError(
                f"`found` has type {type(found).__name__}; expected the result of Detector.find."
            )
        if not isinstance(depth_m, np.ndarray | None):
            raise SynthError(
                f"`depth_m` has type {type(depth_m).__name__}; expected a float array in metres."
            )
        size = self.lens.pinhole.height, self.lens.pinhole.width
        if depth_m is not None and (depth_m.shape != size or depth_m.dtype.kind != "f"):
            raise SynthError(
                f"`depth_m` is {depth_m.dtype} of shape {depth_m.shape}; expected floats in metres "
                f"of shape {size}, aligned to the colour image."
            )
        equation = None if plane is None else parse_plane(plane)
        if self.cam_from_world is None and plane is not None and np.size(plane) == 1:
            raise SynthError(
                "--plane as a height needs the camera's pose, which its calibration file lacks. "
                "`synth calibrate` finds it. Or pass a,b,c,d in the camera's axes: 0,0,1,0.5 faces "
                "the camera from 0.5 m."
            )
        pose = np.eye(4) if self.cam_from_world is None else np.linalg.inv(self.cam_from_world)
        return [self._locate_box(box, depth_m, equation, pose) for box in found.boxes_xyxy]

    def _locate_box(
        self, box: Floats, depth_m: Floats | None, plane: Floats | None, world_from_cam: Floats
    ) -> Position | None:
        point = None if depth_m is None else _find_surface_point(depth_m, box, self.lens.pinhole.fx)
        x, y = point[:2] if point else ((box[:2] + box[2:]) / 2).tolist()
        ray = self.lens.unproject(np.array([[x, y]]))
        if point:
            z_m = point[2]
        elif plane is not None and (slope := plane[:3] @ world_from_cam[:3, :3] @ ray[0]):
            z_m = (plane[3] - plane[:3] @ world_from_cam[:3, 3]) / slope
        else:
            return None
        if z_m <= 0:  # the plane lies behind the camera
            return None
        xyz_m = transform_points(world_from_cam, ray * z_m)[0].tolist()
        coordinates = "camera" if self.cam_from_world is None else "cell"
        return Position(tuple(xyz_m), coordinates, "depth" if point else "plane", (x, y))
