"""Array types, 4x4 homogeneous transforms, the pinhole camera model and length units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Pixels = NDArray[np.uint8]
Vector = Sequence[float] | Floats

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "um": 1e-6, "in": 0.0254, "ft": 0.3048}
_UNIT_NAMES = {
    "m": ("metre", "metres", "meter", "meters"),
    "cm": ("centimetre", "centimetres", "centimeter", "centimeters"),
    "mm": ("millimetre", "millimetres", "millimeter", "millimeters"),
    "um": ("micron", "microns", "micrometre", "micrometres", "micrometer", "micrometers"),
    "in": ("inch", "inches"),
    "ft": ("foot", "feet"),
}


def make_translation(offset: Vector) -> Floats:
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    return matrix


def make_scaling(factors: Vector) -> Floats:
    return np.diag([*factors, 1.0])


def make_axis_rotation(axis: Vector, angle_rad: float) -> Floats:
    x, y, z = np.asarray(axis) / np.linalg.norm(axis)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += np.sin(angle_rad) * cross + (1 - np.cos(angle_rad)) * cross @ cross
    return matrix


def make_euler_rotation(angles_rad: Vector) -> Floats:
    """Return a rotation about the fixed X axis, then Y, then Z, as in Blender and URDF."""
    about_x, about_y, about_z = map(make_axis_rotation, np.eye(3), angles_rad)
    return np.asarray(about_z @ about_y @ about_x)


def transform_points(matrix: Floats, points: Floats) -> Floats:
    """Apply the 4x4 affine `matrix` to `(n, 3)` points."""
    return np.asarray(points @ matrix[:3, :3].T + matrix[:3, 3])


def make_direction(azimuth_deg: float, elevation_deg: float) -> Floats:
    """Return a unit vector. Azimuth is from +X towards +Y, and elevation from the XY plane."""
    azimuth, elevation = np.radians([azimuth_deg, elevation_deg])
    horizontal = np.cos(elevation)
    return np.array([horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)])


def make_look_at_pose(position: Vector, target: Vector, up: Vector) -> Floats:
    """Return `world_from_cam` for an OpenCV camera that looks at `target`, with `up` upward."""
    forward = np.subtract(target, position, dtype=float)
    right = np.cross(forward, up)
    axes = np.column_stack([right, np.cross(forward, right), forward])
    pose = make_translation(position)
    pose[:3, :3] = axes / np.linalg.norm(axes, axis=0)
    return pose


@dataclass(frozen=True)
class Pinhole:
    """An OpenCV camera: X right, Y down, Z forward, and `cx` = 0 at the first pixel's centre.

    Its methods use image coordinates, in which the image spans (0, 0) to (width, height).
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float

    @property
    def focal_xy(self) -> Floats:
        return np.array([self.fx, self.fy])

    @property
    def centre_xy(self) -> Floats:
        return np.array([self.cx + 0.5, self.cy + 0.5])

    def project(self, points_cam: Floats) -> Floats:
        """Map `(n, 3)` points in front of the camera to `(n, 2)` image coordinates."""
        return points_cam[:, :2] / points_cam[:, 2:] * self.focal_xy + self.centre_xy

    def unproject(self, image_xy: Floats) -> Floats:
        """Map `(n, 2)` image coordinates to `(n, 3)` points at depth 1."""
        normalised_xy = (image_xy - self.centre_xy) / self.focal_xy
        return np.column_stack([normalised_xy, np.ones(len(normalised_xy))])

    def resize(self, width: int, height: int) -> "Pinhole":
        """Return the camera with the same field of view at another resolution."""
        scale = np.array([width / self.width, height / self.height])
        focal = self.focal_xy * scale
        centre = self.centre_xy * scale - 0.5
        return Pinhole(width, height, *focal.tolist(), *centre.tolist())


def compute_bounds(points: Floats) -> Floats:
    """Return the `(2, d)` minimum and maximum of `(n, d)` points."""
    # Reducing each column is many times faster than reducing along the long axis.
    return np.array([(column.min(), column.max()) for column in points.T], dtype=float).T


def compute_box_corners(bounds: Floats) -> Floats:
    """Return the `(2**d, d)` corners of `(2, d)` bounds. The last axis varies fastest."""
    return np.array(list(product(*bounds.T)))


def compute_bounding_sphere(points: Floats) -> tuple[Floats, float]:
    """Return the centre of the points' bounding box, and the distance to the farthest point."""
    centre = compute_bounds(points).mean(axis=0)
    offsets = points - centre
    return centre, float(np.sqrt(np.einsum("ij,ij->i", offsets, offsets).max()))


def normalise_unit(unit: object) -> str:
    """Return the symbol for a unit's name, such as "mm". An unknown name is only lower-cased."""
    name = str(unit).strip().lower()
    return next((symbol for symbol, names in _UNIT_NAMES.items() if name in names), name)


def get_metres_per_unit(name: str) -> float | None:
    """Return the length of the unit `name` in metres, or None if it is unknown."""
    return METRES_PER_UNIT.get(normalise_unit(name))


def format_unit(unit_m: float) -> str:
    """Return the symbol of the unit of `unit_m` metres, or else that length as text."""
    matches = (
        name
        for name, metres in METRES_PER_UNIT.items()
        if math.isclose(metres, unit_m, rel_tol=1e-4)
    )
    return next(matches, f"{unit_m:g} m")
