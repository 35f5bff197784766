"""Preserves the precision of a model that lies far from its origin, as in map coordinates.

Blender, Cycles and the cache hold float32, whose spacing is 0.5 m at 5,000 km. Importers therefore
give float64 where the file has it, and the offset is removed before vertices are rounded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import bpy
import numpy as np

from synth.core.assembly import AssemblyMetadata, Shape, ShapeInstances, compute_norms
from synth.core.geometry import Array, Floats, compute_bounds, make_translation
from synth.utils.errors import SynthError

_MAX_DISTANCE_RATIO = 1000  # of the size: float32 then rounds by about 1/10,000 of the size
_NOTABLE_SPACING_RATIO = 0.002
_MAX_SPACING_RATIO = 0.25
# Custom properties of Blender's data-blocks, which hold float64.
_LOCATION_KEY = "synth_location"
_VERTEX_OFFSET_KEY = "synth_vertex_offset"
MIN_FAR_TRANSLATION = 10_000  # in the file's unit; float32 is accurate to 0.001 below it


def find_far_centre(points: Array) -> Floats | None:
    """Return the centre of `(n, 3)` points if float32 is too coarse for them, else None."""
    bounds = compute_bounds(points)
    centre = bounds.mean(axis=0)
    is_far = abs(centre).max() > _MAX_DISTANCE_RATIO * np.ptp(bounds, axis=0).max()
    return centre if is_far else None


def list_far_objects() -> list[Any]:
    """Return the objects whose location may be rounded visibly. It may be in metres."""
    limit = MIN_FAR_TRANSLATION / 100
    return [entry for entry in bpy.data.objects if max(map(abs, entry.location)) > limit]


def matches_float32(precise: Array, rounded: Array) -> bool:
    """Return whether `rounded` is `precise` after a few float32 operations."""
    if np.shape(precise) != np.shape(rounded):
        return False
    is_finite = np.isfinite(precise).all(axis=-1)  # Blender zeroes the whole of an invalid vertex
    tolerance = 1e-6 * abs(precise[is_finite]).max(initial=0)
    return bool((abs(precise - rounded)[is_finite] <= tolerance).all())


def restore_location(blender_object: Any, file_location: Floats, root_matrix: Floats) -> None:
    """Attach the file's float64 translation to an imported object, if its location is that one.

    Importers apply `root_matrix`, the unit and axis conversion, to objects with no parent.
    """
    for location in (file_location, root_matrix[:3, :3] @ file_location):
        if matches_float32(location, np.array(blender_object.location)):
            blender_object[_LOCATION_KEY] = location.tolist()


def restore_vertices(mesh: Any, file_vertices: Floats) -> None:
    """Replace an imported mesh's vertices with the file's, relative to their first."""
    offset = np.nan_to_num(file_vertices[0], posinf=0, neginf=0)
    mesh[_VERTEX_OFFSET_KEY] = offset.tolist()
    local_vertices = (file_vertices - offset).astype(np.float32)
    mesh.attributes["position"].data.foreach_set("vector", local_vertices.ravel())
    mesh.update()


def _multiply_parent_chain(blender_object: Any) -> Floats:
    matrix = np.array(blender_object.matrix_basis, float)
    if _LOCATION_KEY in blender_object.original:
        matrix[:3, 3] = blender_object.original[_LOCATION_KEY]
    if not (parent := blender_object.parent):
        return matrix
    parent_inverse = np.array(blender_object.matrix_parent_inverse)
    return np.asarray(_multiply_parent_chain(parent) @ parent_inverse @ matrix)


def compute_world_matrix(instance: Any) -> Floats:
    """Return the `world_from_mesh` of a dependency graph's instance, in float64."""
    matrix: Floats = np.array(instance.matrix_world, float)
    source = instance.object.original
    if abs(matrix[:3, 3]).max() > _MAX_DISTANCE_RATIO * max(source.dimensions):
        precise = _multiply_parent_chain(source)
        if instance.is_instance:
            instancer = instance.parent.original
            if collection := instancer.instance_collection:
                precise = make_translation(np.negative(collection.instance_offset)) @ precise
            precise = _multiply_parent_chain(instancer) @ precise
        if matches_float32(precise[:, 3], matrix[:, 3]):  # a constraint may have moved it
            matrix[:, 3] = precise[:, 3]
    if source.data and _VERTEX_OFFSET_KEY in source.data:
        matrix = matrix @ make_translation(list(source.data[_VERTEX_OFFSET_KEY]))
    return matrix


def _describe_rounding(spacing_ratio: float) -> list[str]:
    """Return warnings on float32 vertices with this spacing, relative to the model's size."""
    cause = "lies so far from its origin that its 32-bit coordinates are rounded to"
    fix = "Move it to the origin before exporting it, or export it as OBJ or STEP."
    if spacing_ratio > _MAX_SPACING_RATIO:
        raise SynthError(f"{cause} over {_MAX_SPACING_RATIO:.0%} of its size. {fix}")
    if spacing_ratio > _NOTABLE_SPACING_RATIO:
        return [f"It {cause} {spacing_ratio:.1%} of its size. {fix}"]
    return []


def recentre_assembly(
    shapes: Sequence[Shape], instances: ShapeInstances, metadata: AssemblyMetadata
) -> tuple[list[Shape], ShapeInstances, AssemblyMetadata]:
    """Return float32 shapes near their origins, and instances relative to the new origin.

    Offsets that are small relative to the model's size are kept, as labelled poses refer to them.
    """
    size = max(metadata.extents)
    max_distance = _MAX_DISTANCE_RATIO * size
    scales = np.zeros(len(shapes))
    np.maximum.at(
        scales, instances.shapes, compute_norms(instances.matrices[:, :3, :3].mT).max(axis=1)
    )
    offsets = np.zeros((len(shapes), 3))
    recentred_shapes = []
    spacing = 0.0
    for index, (shape, scale) in enumerate(zip(shapes, scales, strict=True)):
        vertices = shape["vertices"]
        if abs(vertices[0]).max() * scale > max_distance:
            spacing = max(spacing, float(np.spacing(abs(vertices).max())) * scale)
            offsets[index] = compute_bounds(vertices).mean(axis=0)
            vertices = vertices - offsets[index]
        recentred_shapes.append(shape | {"vertices": vertices.astype(np.float32, copy=False)})
    origin = metadata.centre if max(map(abs, metadata.centre)) > max_distance else [0.0] * 3
    matrices = instances.matrices.copy()
    matrices[:, :3, 3] += np.matvec(matrices[:, :3, :3], offsets[instances.shapes]) - origin
    warnings = metadata.warnings + _describe_rounding(spacing / (size or 1e-30))
    metadata = replace(metadata, origin=origin, warnings=warnings)
    return recentred_shapes, replace(instances, matrices=matrices), metadata
