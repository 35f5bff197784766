"""Camera and lens-distortion model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from synth.core.colour import Rgb
from synth.core.geometry import Floats, Pinhole, compute_bounds, compute_box_corners

_TABLE_RADII = np.linspace(0, math.tan(math.radians(80)), 2**14)
_MIN_RADIAL_SLOPE = 0.1
_CORNER_MARGIN = 1.05  # allows for the tangential terms
_MIN_VALID_RADIUS_RATIO = 0.8
_TOLERANCE_PX = 1e-4
_MAX_ITERATIONS = 40
_CANVAS_MARGIN_PX = 2
_MAX_CANVAS_AREA_RATIO = 3
_MAX_CANVAS_SIDE = 8192


def normalise_distortion(coefficients: Sequence[float]) -> tuple[float, ...]:
    """Return OpenCV's coefficients as 0, 5 or 8 values. Raise ValueError for other models."""
    if len(coefficients) not in (0, 1, 2, 4, 5, 8, 12, 14):
        raise ValueError(
            f"got {len(coefficients)} distortion coefficients; expected k1, k2, p1, p2, "
            "optionally k3, and optionally k4 to k6"
        )
    if any(coefficients[8:]):
        raise ValueError(
            "thin-prism and tilt terms are not supported: calibrate again without them"
        )
    count = 8 if any(coefficients[5:]) else 5 if any(coefficients) else 0
    return tuple(value + 0.0 for value in (*coefficients, 0, 0, 0, 0))[:count]


@dataclass(frozen=True)
class Lens:
    """Projects as `cv2.projectPoints` does, but to the image coordinates of `Pinhole`.

    The polynomial is invalid beyond the image corners, and where it stops being monotonic. Beyond
    that radius, the distortion factor is held constant.
    """

    pinhole: Pinhole
    distortion: tuple[float, ...] = ()  # k1, k2, p1, p2[, k3[, k4, k5, k6]]

    def project(self, points_cam: Floats) -> Floats:
        """Map `(n, 3)` points in front of the camera to `(n, 2)` image coordinates."""
        if not self.distortion:
            return self.pinhole.project(points_cam)
        distorted = self._distort(points_cam[:, :2] / points_cam[:, 2:])
        return distorted * self.pinhole.focal_xy + self.pinhole.centre_xy

    def unproject(self, image_xy: Floats) -> Floats:
        """Map `(n, 2)` image coordinates to `(n, 3)` points at depth 1."""
        rays = self.pinhole.unproject(image_xy)
        if not self.distortion or not len(rays):
            return rays
        radii, distorted_radii = _tabulate_radial_distortion(self)
        target_xy = rays[:, :2].copy()
        corrected_xy = target_xy.copy()
        # The table inverts the radial terms, and fixed-point iteration the tangential ones.
        inverse_factors = radii[1:] / distorted_radii[1:]
        for _ in range(_MAX_ITERATIONS):
            scales = np.interp(np.hypot(*corrected_xy.T), distorted_radii[1:], inverse_factors)
            rays[:, :2] = corrected_xy * scales[:, None]
            residual = target_xy - self._distort(rays[:, :2])
            if abs(residual).max() * self.pinhole.fx < _TOLERANCE_PX:
                break
            corrected_xy += residual
        return rays

    def unproject_bounds(self, window_xy: Floats) -> Floats:
        """Return the `(2, 2)` bounds, at depth 1, of the image rectangle `window_xy`."""
        if not self.distortion:
            return self.pinhole.unproject(window_xy)[:, :2]
        corners = compute_box_corners(window_xy)
        border = np.linspace(corners, corners[[1, 3, 0, 2]], 64).reshape(-1, 2)
        return compute_bounds(self.unproject(border)[:, :2])

    @property
    def canvas(self) -> Pinhole:
        """The pinhole camera to render with, so that the distorted image has no empty corner."""
        return _compute_canvas(self) if self.distortion else self.pinhole

    @property
    def max_magnification(self) -> float:
        """The maximum number of output pixels that one canvas pixel spans."""
        if not self.distortion:
            return 1.0
        radii, distorted_radii = _tabulate_radial_distortion(self)
        return float((np.diff(distorted_radii) / radii[1]).max() * self.pinhole.fx / self.canvas.fx)

    @property
    def is_plausible(self) -> bool:
        """Whether the model is invertible over the whole image, except its extreme corners."""
        if not self.distortion:
            return True
        max_radius = _tabulate_radial_distortion(self)[1][-1]
        if max_radius < _MIN_VALID_RADIUS_RATIO * _compute_corner_radius(self.pinhole):
            return False
        corners = compute_box_corners(_get_image_bounds(self.pinhole))
        return bool(abs(self.project(self.unproject(corners)) - corners).max() < 0.01)

    def _compute_radial_factor(self, radius_squared: Floats) -> Floats:
        k1, k2, _, _, k3, k4, k5, k6 = (*self.distortion, 0, 0, 0, 0)[:8]
        numerator = 1 + radius_squared * (k1 + radius_squared * (k2 + radius_squared * k3))
        return numerator / (1 + radius_squared * (k4 + radius_squared * (k5 + radius_squared * k6)))

    def _distort(self, normalised_xy: Floats) -> Floats:
        max_radius = _tabulate_radial_distortion(self)[0][-1]
        extrapolation = np.maximum(np.hypot(*normalised_xy.T) / max_radius, 1)
        x, y = normalised_xy.T / extrapolation
        p1, p2 = self.distortion[2:4]
        radius_squared = x * x + y * y
        factor = self._compute_radial_factor(radius_squared) + 2 * (p1 * y + p2 * x)
        distorted = np.array([x * factor + p2 * radius_squared, y * factor + p1 * radius_squared])
        return np.asarray((distorted * extrapolation).T)


def _get_image_bounds(pinhole: Pinhole) -> Floats:
    return np.array([(0, 0), (pinhole.width, pinhole.height)], float)


def _compute_corner_radius(pinhole: Pinhole) -> float:
    return float(np.hypot(*abs(pinhole.unproject(_get_image_bounds(pinhole))[:, :2]).max(axis=0)))


@lru_cache(16)
def _tabulate_radial_distortion(lens: Lens) -> tuple[Floats, Floats]:
    """Return undistorted and distorted radii at depth 1, over the model's valid range."""
    with np.errstate(divide="ignore", invalid="ignore"):
        distorted = _TABLE_RADII * lens._compute_radial_factor(_TABLE_RADII**2)
    is_valid = np.diff(distorted) > _MIN_RADIAL_SLOPE * _TABLE_RADII[1]
    is_valid &= distorted[:-1] < _CORNER_MARGIN * _compute_corner_radius(lens.pinhole)
    count = max(2, 1 + int(np.logical_and.accumulate(is_valid).sum()))
    return _TABLE_RADII[:count], distorted[:count]


@lru_cache(16)
def _compute_canvas(lens: Lens) -> Pinhole:
    pinhole = lens.pinhole
    bounds = lens.unproject_bounds(_get_image_bounds(pinhole))
    low, high = bounds * pinhole.focal_xy + pinhole.centre_xy
    # An integer offset, so that the centre of the image is copied rather than interpolated.
    low, high = np.floor(low) - _CANVAS_MARGIN_PX, np.ceil(high) + _CANVAS_MARGIN_PX
    size = (high - low).astype(int)
    cx, cy = (pinhole.centre_xy - 0.5 - low).tolist()
    canvas = Pinhole(int(size[0]), int(size[1]), pinhole.fx, pinhole.fy, cx, cy)
    area_scale = math.sqrt(_MAX_CANVAS_AREA_RATIO * pinhole.width * pinhole.height / size.prod())
    scale = min(area_scale, _MAX_CANVAS_SIDE / size.max())
    return canvas if scale >= 1 else canvas.resize(*(size * scale).astype(int).tolist())


@dataclass(frozen=True)
class OrbitView:
    """A camera position on the orbit. Records store the field names."""

    ring: int
    step: int
    azimuth_deg: float
    elevation_deg: float
    roll_deg: float
    radius_m: float


@dataclass(frozen=True)
class CameraEffects:
    """One frame's image effects, which do not change its labels. The defaults disable them."""

    white_balance_ev: Rgb = (0.0, 0.0, 0.0)
    defocus_px: float = 0.0  # Gaussian sigma
    motion_blur_xy: tuple[float, float] = (0.0, 0.0)  # displacement in pixels
    sharpening: float = 0.0
    noise_sigma: float = 0.0  # in 8-bit levels
    noise_seed: int = 0


@dataclass(frozen=True)
class Camera:
    pinhole: Pinhole
    world_from_cam: Floats  # OpenCV axes
    near_m: float
    far_m: float
    view: OrbitView | None  # None for a fixed camera
    distortion: tuple[float, ...] = ()
    effects: CameraEffects = CameraEffects()

    @property
    def lens(self) -> Lens:
        return Lens(self.pinhole, self.distortion)
