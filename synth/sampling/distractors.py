"""Distractors: unlabelled procedural objects that surround and occlude the labelled ones."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.random import Generator

from synth.core.colour import Rgb, hsv_to_linear, sample_natural_hsv, srgb_to_linear, to_rgb_tuple
from synth.core.frame_spec import SCENERY_ID, MaterialOverride, Placement
from synth.core.geometry import (
    Floats,
    make_euler_rotation,
    make_scaling,
    make_translation,
    transform_points,
)
from synth.core.mesh import Mesh, decode_texture
from synth.procedural.meshes import HAND_MESH_IDS, OBJECT_MESH_IDS, get_distractor_mesh
from synth.sampling.object_group import ObjectGroup
from synth.sampling.placement import (
    FrustumPlacer,
    OrientedObject,
    Support,
    sample_rotation,
    sample_yaw,
)
from synth.sampling.shape_analysis import (
    DOWN,
    ShapeDescriptor,
    ShapeIndex,
    compute_mesh_body,
    generate_fibonacci_directions,
)
from synth.scene.schema import Environment

_COLOUR_SAMPLE_COUNT = 32
_DECOY_BRIGHTNESS_EV = 0.8
_DECOY_TINT_EV = 0.35
_INITIAL_DOWN_DIRECTIONS = np.vstack([DOWN, DOWN, generate_fibonacci_directions(4)])
_MAX_SHAPE_ATTEMPTS = 12
_MAX_LOG_SCALE = 0.4
# Radii are fractions of the view's shorter side.
_MAX_RESTING_RADIUS = 0.17
_MAX_OCCLUDER_RADIUS = 0.12
_MAX_HAND_RADIUS = 0.3
_COMPOUND_PROBABILITY = 0.55
_LARGE_PROBABILITY = 0.08
_HAND_PROBABILITY = 0.1
_OCCLUDER_PROBABILITY = 0.1
_STACKED_PROBABILITY = 0.15

_surface_colours_cache: dict[str, Floats] = {}


def sample_surface_colours(mesh: Mesh) -> Floats:
    """Return `(32, 3)` linear colours, sampled by area. A texture counts as its median."""
    if mesh.name not in _surface_colours_cache:
        a, b, c = mesh.vertices[mesh.triangles.T]
        cumulative_areas = np.linalg.norm(np.cross(b - a, c - a), axis=1).cumsum(dtype=float)
        quantiles = (np.arange(_COLOUR_SAMPLE_COUNT) + 0.5) / _COLOUR_SAMPLE_COUNT
        triangle_indices = cumulative_areas.searchsorted(quantiles * cumulative_areas[-1])
        rgb = mesh.compute_triangle_rgb()[triangle_indices]
        material_indices = mesh.read_array("surface_of_triangle")[triangle_indices]
        for index in np.unique(material_indices):
            material = mesh.materials[index]
            has_material = material_indices == index
            if material.texture:
                pixels = decode_texture(mesh.read_array(material.texture))[::8, ::8].reshape(-1, 4)
                if material.has_alpha_map:  # transparent texels show no colour
                    pixels = pixels[pixels[:, 3] >= pixels[:, 3].mean()]
                rgb[has_material] *= srgb_to_linear(np.median(pixels[:, :3], axis=0) / 255)
            if not material.get_map("emission"):
                rgb[has_material] += material.emission
        _surface_colours_cache[mesh.name] = rgb
    return _surface_colours_cache[mesh.name]


def _sample_decoy_rgb(placements: Sequence[Placement], rng: Generator) -> Rgb:
    """Return a linear colour close to a surface colour of one of `placements`."""
    placement = placements[int(rng.integers(len(placements)))]
    rgb: Rgb | Floats | None = placement.material_override.rgb
    if rgb is None:
        rgb = sample_surface_colours(placement.mesh)[rng.integers(_COLOUR_SAMPLE_COUNT)]
    brightness_ev = rng.uniform(-_DECOY_BRIGHTNESS_EV, _DECOY_BRIGHTNESS_EV)
    tint_ev = rng.uniform(-_DECOY_TINT_EV, _DECOY_TINT_EV, 3)
    return to_rgb_tuple(np.multiply(rgb, 2 ** (brightness_ev + tint_ev)).clip(0, 0.9))


@cache
def _compute_descriptor(mesh_id: int) -> ShapeDescriptor:
    placement = Placement(get_distractor_mesh(mesh_id), np.eye(4), MaterialOverride(), SCENERY_ID)
    return ShapeDescriptor.from_placements([placement])


@cache
def _compute_resting_rotation(mesh_id: int, direction_index: int) -> Floats:
    body = compute_mesh_body(get_distractor_mesh(mesh_id))
    return body.compute_resting_rotation(_INITIAL_DOWN_DIRECTIONS[direction_index])


class DistractorSampler:
    """Samples and places one frame's distractors. None resembles a shape in `shape_index`."""

    def __init__(
        self,
        environment: Environment,
        shape_index: ShapeIndex,
        object_radius_m: float,
        placer: FrustumPlacer,
        rng: Generator,
        labelled_placements: list[Placement],
    ) -> None:
        self._environment = environment
        self._shape_index = shape_index
        self._object_radius_m = object_radius_m
        self._placer = placer
        self._rng = rng
        self._labelled_placements = labelled_placements
        self._count = int(rng.integers(*environment.clutter, endpoint=True))
        self._resting_count = 0

    def place_resting(self, min_spread: float) -> None:
        """Place distractors on the ground, on the scenery and on other objects."""
        rng, placer = self._rng, self._placer
        for _ in range(self._count):
            # The size varies between that of the labelled objects and a seventh of the view.
            radius = self._object_radius_m * float(np.exp(rng.uniform(-0.9, 0.6)))
            radius *= (placer.view_size_m / 7 / self._object_radius_m) ** rng.uniform(0, 1) ** 2
            radius = min(radius, _MAX_RESTING_RADIUS * placer.view_size_m)
            is_large = rng.random() < _LARGE_PROBABILITY
            depths_m = placer.distance_m * np.array([1.1 if is_large else 0.5, 4])
            if distractor := self._sample_distractor(radius * (2.5 if is_large else 1)):
                is_stacked = not is_large and rng.random() < _STACKED_PROBABILITY
                support: Support = "stacked" if is_stacked else "ground"
                if placer.place_object(
                    distractor, support, rng.uniform(min_spread, 1.15), depths_m
                ):
                    self._resting_count += 1

    def place_floating(self, targets: list[tuple[OrientedObject, Floats]]) -> None:
        """Place occluders in front of `targets`, and a background if no ground is in view."""
        rng, placer = self._rng, self._placer
        for _ in range(0 if placer.is_ground_visible() else self._count - self._resting_count):
            radius = placer.view_size_m * np.exp(rng.uniform(-3, -1.2))
            if distractor := self._sample_distractor(radius):
                placer.place_object(distractor, "air", 1.1, placer.distance_m * np.array([1, 2]))
        for _ in range(rng.binomial(self._count, _OCCLUDER_PROBABILITY)):
            if targets:
                target, position = targets[rng.integers(len(targets))]
                self._place_occluder(target.size, position - DOWN * target.height / 2)
            else:
                self._place_occluder(self._object_radius_m, None)

    def _place_occluder(self, target_radius: float, target_centre: Floats | None) -> None:
        """Place a distractor that partly covers a sphere, or anywhere if it has no centre."""
        rng, placer = self._rng, self._placer
        is_hand = rng.random() < _HAND_PROBABILITY
        radius = target_radius * (rng.uniform(1.3, 3) if is_hand else rng.uniform(0.35, 0.9))
        max_radius = _MAX_HAND_RADIUS if is_hand else _MAX_OCCLUDER_RADIUS
        radius = min(radius, max_radius * placer.view_size_m)
        occluder = self._sample_hand(radius) if is_hand else self._sample_distractor(radius)
        if not occluder:
            return
        directions = placer.sample_directions(1)
        far = placer.distance_m
        if target_centre is not None:
            far = float(np.linalg.norm(target_centre - placer.eye))
            offsets = np.cross(target_centre - placer.eye, rng.normal(size=directions.shape))
            offsets *= (target_radius + radius) * 0.75 / np.linalg.norm(offsets, axis=1)[:, None]
            directions = (target_centre + offsets - placer.eye) / far
        placer.place_along_rays(occluder, directions, max(far - 4 * occluder.size, far / 2), far)

    def _sample_material(self) -> MaterialOverride:
        """Sample an opaque material. Glass would need more render samples."""
        rng = self._rng
        rgb = hsv_to_linear(*sample_natural_hsv(rng))
        selector = rng.random()
        roughness = rng.uniform(0.15, 0.9)
        if self._labelled_placements and rng.random() < self._environment.decoys:
            return MaterialOverride(_sample_decoy_rgb(self._labelled_placements, rng), roughness)
        if selector < 0.3 and self._environment.patterns:
            return MaterialOverride(rgb, roughness, shader="printed")
        if selector > 0.88:
            return MaterialOverride(rgb, roughness / 2, metal=1)
        return MaterialOverride(rgb, roughness)

    def _sample_shape(self, radius: float) -> Placement | None:
        """Return a mesh in a stable pose, or None if every attempt resembles a class."""
        rng = self._rng
        for _ in range(_MAX_SHAPE_ATTEMPTS):
            mesh_id = int(rng.integers(len(OBJECT_MESH_IDS)))
            direction_index = int(rng.integers(len(_INITIAL_DOWN_DIRECTIONS)))
            # Scaling along the world axes preserves the equilibrium.
            scale = make_scaling(radius * np.exp(rng.uniform(-_MAX_LOG_SCALE, _MAX_LOG_SCALE, 3)))
            pose = sample_yaw(rng) @ scale @ _compute_resting_rotation(mesh_id, direction_index)
            if not self._shape_index.contains_similar(_compute_descriptor(mesh_id), pose[:3, :3]):
                mesh = get_distractor_mesh(mesh_id)
                return Placement(mesh, pose, self._sample_material(), SCENERY_ID)
        return None

    def _sample_distractor(self, radius: float) -> OrientedObject | None:
        """Return a shape that may have smaller shapes attached, or None as `_sample_shape` does."""
        rng = self._rng
        if not (body := self._sample_shape(radius)):
            return None
        placements = [body]
        vertices = body.compute_world_vertices()
        for _ in range(rng.integers(1, 8) if rng.random() < _COMPOUND_PROBABILITY else 0):
            if attachment := self._sample_shape(radius * rng.uniform(0.2, 0.7)):
                position = vertices[rng.integers(len(vertices))].copy()
                rotation = sample_rotation(rng) @ attachment.world_from_mesh
                min_z = transform_points(rotation, attachment.mesh.vertices)[:, 2].min()
                position[2] = max(position[2], vertices[:, 2].min() - min_z)
                material = (body if rng.random() < 0.6 else attachment).material_override
                pose = make_translation(position) @ rotation
                placements.append(Placement(attachment.mesh, pose, material, SCENERY_ID))
        return OrientedObject.from_group(ObjectGroup(tuple(placements)))

    def _sample_hand(self, radius: float) -> OrientedObject | None:
        rng = self._rng
        mesh_id = int(rng.choice(HAND_MESH_IDS))
        rotation = sample_yaw(rng) @ make_euler_rotation(rng.uniform(-0.6, 0.6, 3))
        pose = rotation @ make_scaling([radius] * 3)
        if self._shape_index.contains_similar(_compute_descriptor(mesh_id), pose[:3, :3]):
            return None
        rgb = hsv_to_linear(rng.uniform(12, 30), rng.uniform(0.25, 0.55), rng.uniform(0.3, 0.92))
        mesh = get_distractor_mesh(mesh_id)
        placement = Placement(mesh, pose, MaterialOverride(rgb, 0.55), SCENERY_ID)
        return OrientedObject.from_group(ObjectGroup((placement,)))
