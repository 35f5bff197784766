"""Stable resting poses, and shape descriptors that keep distractors distinct from the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from synth.core.frame_spec import Placement
from synth.core.geometry import (
    Floats,
    compute_bounding_sphere,
    make_axis_rotation,
    transform_points,
)
from synth.core.mesh import Mesh
from synth.core.raycast import compute_hit_distances


def generate_fibonacci_directions(count: int) -> Floats:
    """Return `(count, 3)` unit vectors that are evenly distributed on a Fibonacci spiral."""
    indices = np.arange(count) + 0.5
    z = 1 - 2 * indices / count
    azimuths = indices * np.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - z * z)
    return np.column_stack([radii * np.cos(azimuths), radii * np.sin(azimuths), z])


DOWN = np.array([0.0, 0, -1])
_MAX_PIVOT_STEPS = 60
_BATCH_SIZE = 4096
_TOLERANCE = 1e-5
_INVERTED_COSINE = 0.9371  # chosen so that no common face angle lies on the threshold
_PERTURBATION_RAD = np.radians(10)  # rejects poses whose tipping angle is under half of this
_PERTURBATION_DIRECTIONS = generate_fibonacci_directions(60)
_SUPPORT_DIRECTIONS = generate_fibonacci_directions(400).astype(np.float32)
_DESCRIPTOR_DIRECTIONS = generate_fibonacci_directions(200)
_FACET_NORMALS = generate_fibonacci_directions(3000).astype(np.float32)  # fit any hull to 3%
_HARMONIC_DEGREES = range(3, 9)
_FITTING_STEPS = 30
_MIN_ASPECT_RATIO = 0.02  # thinner shapes count as sheets
_SPECTRUM_TOLERANCE = 0.045
_CONCAVITY_QUANTILES = (0.5, 0.7, 0.9)
_CONCAVITY_TOLERANCE = 0.05
_CONCAVITY_RELATIVE_TOLERANCE = 0.2
_ASPECT_TOLERANCE = np.log(1.8)
_CONVEX_ASPECT_TOLERANCE = np.log(4)  # wider, as a long box seen end-on resembles a cube


def _select_hull_points(points: Floats) -> Floats:
    """Return the `points` that are extreme along any of `_SUPPORT_DIRECTIONS`."""
    if len(points) > _BATCH_SIZE:
        batches = np.split(points, range(_BATCH_SIZE, len(points), _BATCH_SIZE))
        return _select_hull_points(np.concatenate([*map(_select_hull_points, batches)]))
    # Without normalisation, a long, thin part would keep only the points at its ends.
    extents = np.ptp(points, axis=0)
    normalised = (points - points[0]) / np.maximum(extents, extents.max() * _TOLERANCE + 1e-30)
    return np.asarray(points[np.unique((_SUPPORT_DIRECTIONS @ normalised.T).argmax(axis=1))])


@dataclass(frozen=True)
class RigidBody:
    points: Floats  # (n, 3): a few hundred vertices of the convex hull
    centre: Floats  # the surface centroid; an open mesh has no centre of mass
    area: float

    @property
    def radius(self) -> float:
        return compute_bounding_sphere(self.points)[1]

    def compute_resting_rotation(self, down: Floats) -> Floats:
        """Return the 4x4 stable rotation that is reached from gravity along the body's `down`."""
        points = (self.points - self.centre) / self.radius
        down = _resolve_unstable_pose(points, _find_equilibrium(points, down))
        # For an inverted body, rounding errors would determine the axis, and so the yaw.
        flip = make_axis_rotation((1, 0, 0), np.pi) if down[2] > _INVERTED_COSINE else np.eye(4)
        down = flip[:3, :3] @ down
        axis = np.cross(down, DOWN)
        angle = float(np.arctan2(np.linalg.norm(axis), down @ DOWN))
        return np.asarray(make_axis_rotation(axis if axis.any() else (1, 0, 0), angle) @ flip)


_body_cache: WeakKeyDictionary[Mesh, RigidBody] = WeakKeyDictionary()


def compute_mesh_body(mesh: Mesh) -> RigidBody:
    """Return the cached body of `mesh`, in mesh coordinates."""
    if mesh not in _body_cache:
        a, b, c = (mesh.vertices[corner] for corner in mesh.triangles.T)
        areas = np.linalg.norm(np.cross(b - a, c - a).astype(float), axis=1) / 2 + 1e-300
        centre = np.average(a + b + c, axis=0, weights=areas) / 3
        points = _select_hull_points(mesh.vertices).astype(float)
        _body_cache[mesh] = RigidBody(points, centre, float(areas.sum()))
    return _body_cache[mesh]


def compute_rigid_body(placements: Sequence[Placement]) -> RigidBody:
    """Return the body that `placements` form together, in world coordinates."""
    parts = [(compute_mesh_body(item.mesh), item.world_from_mesh) for item in placements]
    points = np.concatenate([transform_points(pose, body.points) for body, pose in parts])
    centres = np.concatenate([transform_points(pose, body.centre[None]) for body, pose in parts])
    areas = [body.area * abs(np.linalg.det(pose)) ** (2 / 3) for body, pose in parts]
    points = _select_hull_points(points) if len(parts) > 1 else points
    return RigidBody(points, np.average(centres, axis=0, weights=areas), sum(areas))


def _resolve_unstable_pose(points: Floats, down: Floats) -> Floats:
    """Perturb an equilibrium, to reject marginal ones such as that of a needle on its end."""
    tangents = _PERTURBATION_DIRECTIONS - np.outer(_PERTURBATION_DIRECTIONS @ down, down)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True).clip(min=_TOLERANCE)
    tilted = down * np.cos(_PERTURBATION_RAD) + tangents * np.sin(_PERTURBATION_RAD)
    heights = (tilted @ points.T).max(axis=1)
    is_unstable = heights.min() < 0.999 * (points @ down).max()
    return _find_equilibrium(points, tilted[heights.argmin()]) if is_unstable else down


def _find_equilibrium(points: Floats, down: Floats) -> Floats:
    """Pivot about successive contacts until three support the origin, and return the new `down`.

    The ground is the set of all p with `p @ plane == 1`. It lies `1 / |plane|` below the origin,
    so the centre of mass descends as `plane` grows.
    """
    depths = points @ down
    if depths.max() < _TOLERANCE:  # a horizontal sheet
        return down
    contacts = [int(depths.argmax())]
    plane = down / depths.max()
    for _ in range(_MAX_PIVOT_STEPS):
        forces = np.linalg.lstsq(points[contacts].T, plane, rcond=None)[0]
        direction = plane - forces @ points[contacts]
        if len(contacts) == 3 or np.linalg.norm(direction) < _TOLERANCE:
            if forces.min() >= -_TOLERANCE:
                break
            del contacts[forces.argmin()]
            continue
        direction /= np.linalg.norm(direction)
        approach_rates = points @ direction
        if approach_rates.max() < _TOLERANCE:  # a sheet that falls flat
            return np.asarray(direction)
        steps = np.where(approach_rates >= _TOLERANCE, 1 - points @ plane, np.inf).clip(min=0)
        steps /= np.maximum(approach_rates, _TOLERANCE)
        contacts.append(int(steps.argmin()))
        plane = plane + direction * steps.min()
    return np.asarray(plane / np.linalg.norm(plane))


@cache
def _compute_harmonic_kernels() -> Floats:
    """Return the quadratic form that gives the power of each degree, by the addition theorem."""
    cosines = _DESCRIPTOR_DIRECTIONS @ _DESCRIPTOR_DIRECTIONS.T
    kernels = [(2 * n + 1) * np.polynomial.Legendre.basis(n)(cosines) for n in _HARMONIC_DEGREES]
    return np.asarray(np.array(kernels) / cosines.size)


def _fit_enclosing_ellipsoid(points: Floats) -> tuple[Floats, Floats]:
    """Return the minimum ellipsoid's centre and covariance, by Titterington's iteration."""
    weights = np.full(len(points), 1 / len(points))
    regulariser = np.eye(3) * (1e-4 * np.ptp(points, axis=0).max()) ** 2
    for _ in range(_FITTING_STEPS):
        centre = weights @ points
        offsets = points - centre
        covariance = offsets.T * weights @ offsets + regulariser
        weights *= 1 + ((offsets @ np.linalg.inv(covariance)) * offsets).sum(axis=1)
        weights /= weights.sum()
    return centre, covariance


@dataclass(frozen=True)
class ShapeDescriptor:
    """A convex hull's enclosing ellipsoid, and the hull after that is mapped to a sphere.

    All boxes share one `spectrum` and all cylinders another. `axes` distinguishes a cube from a
    plank, and `concavity` a box from a tray or a bracket.
    """

    spectrum: Floats  # the rotation-invariant amplitude of each spherical-harmonic degree
    axes: Floats  # (3, 3): the ellipsoid's axes, as columns
    concavity: Floats  # quantiles of the surface's depth below the hull, from 0 to 1

    @classmethod
    def from_placements(cls, placements: Sequence[Placement]) -> Self:
        points = compute_rigid_body(placements).points
        centre, covariance = _fit_enclosing_ellipsoid(points)
        variances, directions = np.linalg.eigh(covariance)
        axes = directions * np.sqrt(variances)
        whitened = (points - centre) @ np.linalg.inv(axes).T
        support = (whitened @ _DESCRIPTOR_DIRECTIONS.T).max(axis=0)
        deviations = support / support.mean() - 1
        facet_distances = (whitened.astype(np.float32) @ _FACET_NORMALS.T).max(axis=0)
        facets = _FACET_NORMALS.T / facet_distances.clip(min=1e-3)
        hull_radii = 1 / (_DESCRIPTOR_DIRECTIONS.astype(np.float32) @ facets).max(axis=1)
        hull_offsets = _DESCRIPTOR_DIRECTIONS * hull_radii[:, None] @ axes.T
        depths = compute_hit_distances(placements, centre + 2 * hull_offsets, -hull_offsets) - 1
        spectrum = np.sqrt(abs(_compute_harmonic_kernels() @ deviations @ deviations))
        return cls(spectrum, axes, np.quantile(depths.clip(0, 1), _CONCAVITY_QUANTILES))

    def compute_log_aspects(self, matrix: Floats) -> Floats:
        """Return the log ratios of the two shorter axes to the longest, after a 3x3 `matrix`."""
        lengths = np.linalg.svd(matrix @ self.axes, compute_uv=False)
        return np.asarray(np.log((lengths[1:] / lengths[0]).clip(min=_MIN_ASPECT_RATIO)))


class ShapeIndex:
    """A set of shape descriptors, for similarity queries."""

    def __init__(self, shapes: list[ShapeDescriptor]) -> None:
        spectra = [shape.spectrum for shape in shapes]
        log_aspects = [shape.compute_log_aspects(np.eye(3)) for shape in shapes]
        concavities = [shape.concavity for shape in shapes]
        self._spectra = np.reshape(spectra, (-1, len(_HARMONIC_DEGREES)))
        self._log_aspects = np.reshape(log_aspects, (-1, 2))
        self._concavities = np.reshape(concavities, (-1, len(_CONCAVITY_QUANTILES)))
        is_convex = self._concavities[:, -1] < 2 * _CONCAVITY_TOLERANCE
        self._aspect_tolerances = np.where(is_convex, _CONVEX_ASPECT_TOLERANCE, _ASPECT_TOLERANCE)

    def contains_similar(self, shape: ShapeDescriptor, matrix: Floats) -> bool:
        """Return whether `shape`, transformed by a 3x3 `matrix`, resembles an indexed shape."""
        aspect_errors = abs(self._log_aspects - shape.compute_log_aspects(matrix)).max(axis=1)
        max_concavities = np.maximum(self._concavities, shape.concavity)
        tolerances = _CONCAVITY_TOLERANCE + _CONCAVITY_RELATIVE_TOLERANCE * max_concavities
        is_similar = np.linalg.norm(self._spectra - shape.spectrum, axis=1) < _SPECTRUM_TOLERANCE
        is_similar &= aspect_errors < self._aspect_tolerances
        is_similar &= (abs(self._concavities - shape.concavity) < tolerances).all(axis=1)
        return bool(is_similar.any())
