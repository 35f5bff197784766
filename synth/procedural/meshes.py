"""Distractor meshes.

Each generator returns vertex grids of shape `(ring_count, segment_count, 3)`.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator

from synth.core.geometry import (
    Array,
    Floats,
    Ints,
    compute_bounding_sphere,
    make_euler_rotation,
    transform_points,
)
from synth.core.mesh import Mesh

_CIRCLE_SEGMENTS = 24


def _make_circle(segment_count: int = _CIRCLE_SEGMENTS) -> Floats:
    angles = (np.arange(segment_count) + 0.5) * 2 * np.pi / segment_count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _loft_outline(outline: Floats, profile: Floats) -> Floats:
    """Return `outline` at each (scale, height) of `profile`, capped at both ends."""
    profile = np.vstack([(0, profile[0, 1]), profile, (0, profile[-1, 1])])
    heights = np.broadcast_to(profile[:, None, 1:], (len(profile), len(outline), 1))
    return np.concatenate([profile[:, None, :1] * outline, heights], axis=2)


def _sweep_tube(path: Floats, radii: Floats, segment_count: int) -> Floats:
    """Return a capped tube along `path`, whose tangent must never be vertical."""
    tangents = np.gradient(path, axis=0)
    side_vectors = np.cross((0, 0, 1), tangents)
    axes = np.stack([side_vectors, np.cross(tangents, side_vectors)], axis=1)
    axes /= np.linalg.norm(axes, axis=2, keepdims=True)
    rings = path[:, None] + radii[:, None, None] * (_make_circle(segment_count) @ axes)
    return np.concatenate([rings[:1] * 0 + path[0], rings, rings[:1] * 0 + path[-1]])


def _sample_smooth_noise(rng: Generator, positions: Floats, frequency: float) -> Floats:
    """Return a sum of random sinusoids, of about -1 to 1, at `(..., d)` positions."""
    directions = rng.normal(0, frequency, (positions.shape[-1], 6))
    return np.asarray(np.sin(positions @ directions + rng.uniform(0, 7, 6)).sum(axis=-1) / 3)


def _sample_bevel_profile(rng: Generator, height: float) -> Floats:
    bevel = rng.choice([0.01, 0.06, 0.15]) * min(height, 1)
    return np.array([(1 - bevel, 0), (1, bevel), (1, height - bevel), (1 - bevel, height)])


def _sample_rounded_square(rng: Generator) -> Floats:
    corner_radius = rng.choice([0.02, 0.1, 0.35])
    return np.asarray(
        np.sign(_make_circle(16)) * (1 - corner_radius) + _make_circle(16) * corner_radius
    )


def generate_box(rng: Generator) -> list[Floats]:
    outline = _sample_rounded_square(rng) * (1, rng.uniform(0.3, 1))
    return [_loft_outline(outline, _sample_bevel_profile(rng, rng.uniform(0.4, 2)))]


def generate_plate(rng: Generator) -> list[Floats]:
    if rng.random() < 0.8:
        outline = _sample_rounded_square(rng) * (1, rng.uniform(0.15, 0.9))
    else:
        outline = _make_circle()
    return [_loft_outline(outline, _sample_bevel_profile(rng, rng.uniform(0.02, 0.25)))]


def generate_prism(rng: Generator) -> list[Floats]:
    outline = _make_circle(int(rng.choice([3, 5, 6, *[_CIRCLE_SEGMENTS] * 3])))
    return [_loft_outline(outline, _sample_bevel_profile(rng, np.exp(rng.uniform(-0.5, 2.5))))]


def generate_gear(rng: Generator) -> list[Floats]:
    tooth_count = int(rng.integers(3, 13))
    radii = np.tile([1, 1, *[rng.uniform(0.35, 0.85)] * 2], tooth_count)
    outline = _make_circle(4 * tooth_count) * radii[:, None]
    return [_loft_outline(outline, _sample_bevel_profile(rng, rng.uniform(0.1, 0.8)))]


def generate_bottle(rng: Generator) -> list[Floats]:
    """Generate a stepped profile about an axis: a bottle, cone, spool or bolt."""
    radii = np.repeat(rng.uniform(0.15, 1, rng.integers(2, 5)), 2)
    rises = rng.uniform(0.1, 1, len(radii)) * rng.choice([0.05, 1], len(radii), p=[0.3, 0.7])
    outline = _make_circle() if rng.random() < 0.7 else _sample_rounded_square(rng)
    return [_loft_outline(outline, np.column_stack([radii, rises.cumsum()]))]


def generate_cup(rng: Generator) -> list[Floats]:
    """Generate an open container: a cup, bowl, tray or bin."""
    base_radius = rng.uniform(0.4, 1)
    height = rng.uniform(0.3, 2.6)
    wall = rng.uniform(0.04, 0.2)
    outside = [(base_radius, 0), ((1 + 2 * base_radius) / 3, height / 4), (1, height)]
    inside = [(radius - wall, max(z, wall)) for radius, z in reversed(outside)]
    outline = _make_circle() if rng.random() < 0.6 else _sample_rounded_square(rng) * (1, 0.7)
    return [_loft_outline(outline, np.array(outside + inside))]


def generate_ring(rng: Generator) -> list[Floats]:
    section = _make_circle(int(rng.choice([4, 10]))) * rng.uniform(0.08, 0.4)
    section *= (1, rng.uniform(0.5, 2))
    profile = np.vstack([section, section[0]]) + np.array([1, 0])
    return [_loft_outline(_make_circle(), profile)[1:-1]]


def _make_sphere() -> Floats:
    latitudes = np.linspace(-1.45, 1.45, 14)
    return _loft_outline(_make_circle(), np.column_stack([np.cos(latitudes), np.sin(latitudes)]))


def generate_blob(rng: Generator) -> list[Floats]:
    sphere = _make_sphere()
    noise = _sample_smooth_noise(rng, sphere, rng.uniform(1, 3))
    displacement = noise * rng.choice([0.02, 0.25, 0.4, 0.5])
    return [sphere * np.exp(displacement)[..., None] * rng.uniform(0.6, 1, 3)]


def generate_cable(rng: Generator) -> list[Floats]:
    steps = np.linspace(0, 1, 40)[:, None]
    heading = 3 * _sample_smooth_noise(rng, steps, 7)
    slope = 0.15 * _sample_smooth_noise(rng, steps, 6)
    path = np.column_stack([np.cos(heading), np.sin(heading), slope])
    return [_sweep_tube(path.cumsum(axis=0), np.full(40, rng.uniform(0.25, 1.2)), 8)]


def generate_bar(rng: Generator) -> list[Floats]:
    """Generate a bar with one or more bends, such as a handle or a bracket."""
    leg_count = rng.integers(2, 5)
    heading = np.repeat(
        rng.choice([-1.5, -0.7, 0.7, 1.5], leg_count).cumsum(), rng.integers(4, 12, leg_count)
    )
    path = np.column_stack([np.cos(heading), np.sin(heading), 0 * heading]).cumsum(axis=0)
    tube = _sweep_tube(path, np.full(len(path), rng.uniform(0.5, 1.3)), int(rng.choice([4, 10])))
    return [tube * (1, 1, rng.uniform(1, 5))]


def _generate_finger(
    rng: Generator, root: Floats, heading: float, length: float, curl: float
) -> Floats:
    pitches = np.linspace(0, curl * rng.uniform(0.7, 1.1), 9)
    path = (
        np.column_stack([np.cos(pitches), 0 * pitches, -np.sin(pitches)]).cumsum(axis=0)
        * length
        / 9
    )
    radii = np.array([1.1, 1.05, 1, 1.05, 0.95, 0.95, 0.9, 0.85, 0.5]) * 0.23
    posed_path = root + transform_points(make_euler_rotation([0, 0, heading]), path)
    return _sweep_tube(posed_path, radii, 10)


def generate_hand(rng: Generator) -> list[Floats]:
    """Generate a hand and forearm, with the fingers along +X."""
    steps = np.linspace(-4, -0.5, 4)
    arm = _sweep_tube(np.column_stack([steps, 0 * steps, 0 * steps]), np.linspace(0.8, 0.55, 4), 12)
    curl = rng.uniform(0.2, 1.3)
    splay = rng.uniform(0.02, 0.3)
    fingers = [
        _generate_finger(
            rng, np.array([0.4, side * 0.68, 0]), side * splay, 2.2 - 0.35 * abs(side), curl
        )
        for side in (-1, -0.33, 0.33, 1)
    ]
    thumb = _generate_finger(rng, np.array([-0.5, 0.5, -0.1]), rng.uniform(0.5, 1), 1.8, curl)
    return [_make_sphere() * (1.15, 0.98, 0.42), arm * (1, 1, 0.7), thumb, *fingers]


# A repeated generator is more frequent. The order determines each mesh id's shape.
_GENERATORS = (
    *(generate_box, generate_plate, generate_prism, generate_gear, generate_bottle),
    *(generate_cup, generate_ring, generate_blob, generate_cable, generate_bar),
    *(generate_box, generate_bottle, generate_blob, generate_blob),
)
OBJECT_MESH_IDS = range(10 * len(_GENERATORS))
HAND_MESH_IDS = range(OBJECT_MESH_IDS.stop, OBJECT_MESH_IDS.stop + 8)


def _triangulate_grid(ring_count: int, segment_count: int) -> Ints:
    """Return the `(t, 3)` triangles that connect consecutive rings."""
    indices = np.arange(ring_count * segment_count).reshape(ring_count, segment_count)
    next_indices = np.roll(indices, -1, axis=1)
    quads = np.stack(
        [indices[:-1], next_indices[:-1], next_indices[1:], indices[1:]], axis=-1
    ).reshape(-1, 4)
    return np.asarray(quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def concatenate_meshes(meshes: list[tuple[Floats, Ints]]) -> tuple[Floats, Ints]:
    """Merge (vertices, triangles) pairs into one."""
    starts = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
    triangles = [faces + start for (_, faces), start in zip(meshes, starts, strict=False)]
    return np.concatenate([vertices for vertices, _ in meshes]), np.concatenate(triangles)


class DistractorMesh(Mesh):
    """A generated mesh, centred on the origin with a radius of 1. Its id is its random seed."""

    def __init__(self, mesh_id: int) -> None:
        super().__init__(f"prop-{mesh_id}")
        self.mesh_id = mesh_id
        is_hand = mesh_id in HAND_MESH_IDS
        generate = generate_hand if is_hand else _GENERATORS[mesh_id % len(_GENERATORS)]
        grids = generate(np.random.default_rng(mesh_id))
        vertices, triangles = concatenate_meshes(
            [(grid.reshape(-1, 3), _triangulate_grid(*grid.shape[:2])) for grid in grids]
        )
        a, b, c = vertices[triangles.T]
        centre, radius = compute_bounding_sphere(vertices)
        self._arrays: dict[str, Array] = {
            "vertices": ((vertices - centre) / radius).astype(np.float32),
            "triangles": triangles[np.cross(b - a, c - a).any(axis=1)].astype(np.int32),
        }

    def read_array(self, name: str) -> Array:
        return self._arrays[name]

    def __reduce__(self) -> Any:
        return get_distractor_mesh, (self.mesh_id,)


@cache
def get_distractor_mesh(mesh_id: int) -> DistractorMesh:
    return DistractorMesh(mesh_id)
