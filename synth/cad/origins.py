"""Moves the origin of a model in map coordinates to the model, so that `position` places it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from synth.cad.model import Model
from synth.core.geometry import (
    Floats,
    compute_bounds,
    make_euler_rotation,
    make_translation,
    transform_points,
)
from synth.scene.schema import Entry, Scene

_MIN_DISTANCE_M = 1000
_MIN_DISTANCE_RATIO = 10  # of the model's size
_MAX_SITE_RADIUS_M = 10_000
_ROUND_STEP_RATIO = 100  # of the model's size


@dataclass(frozen=True)
class _ModelReference:
    """One entry's model, at the midpoints of its position and rotation ranges."""

    entry: Entry
    space: tuple[int, ...]  # () is the world; each scattered entry and `one_of` option has its own
    space_from_entry: Floats
    entry_from_file: Floats
    bounds: Floats  # in the entry's frame

    @property
    def centre(self) -> Floats:
        return np.asarray(self.bounds.mean(axis=0))

    @property
    def size(self) -> float:
        return float(np.ptp(self.bounds, axis=0).max())

    @property
    def is_far(self) -> bool:
        distance_m = np.linalg.norm(self.centre)
        return bool(distance_m > max(_MIN_DISTANCE_M, _MIN_DISTANCE_RATIO * self.size))

    def to_space(self, point: Floats) -> Floats:
        return transform_points(self.space_from_entry, point)


def _iter_references(
    entry: Entry, models: Mapping[str, Model], space: tuple[int, ...], space_from_parent: Floats
) -> Iterator[_ModelReference]:
    position, rotation_deg = (
        np.mean(ranges, axis=1) if ranges else np.zeros(3)
        for ranges in (entry.position, entry.rotation)
    )
    if entry.slots:
        position = position + np.array(entry.slots[0])
    matrix = (
        space_from_parent
        @ make_translation(position)
        @ make_euler_rotation(np.radians(rotation_deg))
    )
    if entry.model:
        model = models[entry.model_key]
        entry_from_file = model.compute_import_transform(entry.units, entry.up)
        poses = entry_from_file @ np.array(model.compute_component_poses({}))
        corners = np.array([component.mesh.box_corners for component in model.components])
        points = corners @ poses[:, :3, :3].mT + poses[:, None, :3, 3]
        yield _ModelReference(
            entry, space, matrix, entry_from_file, compute_bounds(points.reshape(-1, 3))
        )
    for child in entry.children:
        yield from _iter_references(child, models, space, matrix)
    for index, option in enumerate(entry.one_of):
        yield from _iter_references(option, models, (*space, -1 - index), matrix)


def _is_addressed_in_file_coordinates(
    reference: _ModelReference, references: Sequence[_ModelReference], scene: Scene
) -> bool:
    """Return whether the scene cancels the model's offset, or puts something else beside it."""
    anchors = [
        np.zeros(3),
        *(reference.to_space(np.array(point)) for point in reference.entry.keypoints.values()),
    ]
    anchors += [
        other.to_space(other.centre)
        for other in references
        if other.space == reference.space and not other.is_far
    ]
    if not reference.space:
        anchors += [
            np.array(point) for point in (scene.camera.look_at, scene.camera.position) if point
        ]
    distances = np.linalg.norm(np.array(anchors) - reference.to_space(reference.centre), axis=1)
    return bool(distances.min() < np.linalg.norm(reference.centre) / 2)


def _choose_origin(reference: _ModelReference) -> Floats:
    """Return the bounding box's centre, except along an axis where it spans a round coordinate.

    Such a coordinate, like an elevation of 0, is where the model's author put it.
    """
    step = 10 ** np.ceil(np.log10(_ROUND_STEP_RATIO * reference.size))
    rounded = np.round(reference.centre / step) * step
    half_extents = np.ptp(reference.bounds, axis=0) / 2 + 0.01 * reference.size
    return np.where(abs(rounded - reference.centre) <= half_extents, rounded, reference.centre)


def relocate_far_models(
    scene: Scene, models: Mapping[str, Model]
) -> tuple[dict[str, Model], list[str]]:
    """Return the converted `models` that need a new origin, by key, and their warnings.

    Nearby models with the same pose share an origin, which preserves their arrangement.
    """
    references = [
        reference
        for index, entry in enumerate(scene.objects)
        for reference in _iter_references(
            entry, models, (index,) if entry.is_scattered else (), np.eye(4)
        )
    ]
    far_references = [reference for reference in references if reference.is_far]
    excluded_keys = {
        reference.entry.model_key
        for reference in far_references
        if _is_addressed_in_file_coordinates(reference, references, scene)
    }
    far_references = [
        reference for reference in far_references if reference.entry.model_key not in excluded_keys
    ]
    relocated = {}
    warnings = []
    for reference in far_references:
        if (key := reference.entry.model_key) in relocated:
            continue
        distance_m = float(np.linalg.norm(reference.centre))
        radius_m = min(_MAX_SITE_RADIUS_M, distance_m / 2)
        site = next(
            other
            for other in far_references
            if other.space == reference.space
            and np.allclose(other.space_from_entry, reference.space_from_entry)
            and np.linalg.norm(other.centre - reference.centre) < radius_m
        )
        origin_m = _choose_origin(site)
        x, y, z = transform_points(np.linalg.inv(reference.entry_from_file), origin_m).tolist()
        relocated[key] = replace(models[key], origin=(x, y, z))
        warnings.append(
            f"{reference.entry.model} lies {distance_m / 1000:,.0f} km from its origin. "
            f"The point ({', '.join(f'{value:.3f}' for value in origin_m)}) m is its origin in "
            "this scene, for 'position', keypoints and poses."
        )
    return relocated, warnings
