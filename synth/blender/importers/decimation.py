"""Decimation to a triangle budget, by Blender's quadric edge collapse.

All shapes are decimated as one mesh, so the collapses with the least error go first across the
whole assembly: a finely meshed screw loses triangles before a box loses a corner.
"""

from pathlib import Path
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.builder import read_triangles
from synth.blender.importers.mesh_repair import repair_shapes, separate_overlaps, weld_vertices
from synth.blender.meshes import add_attribute, add_object, create_mesh, read_values
from synth.core.assembly import (
    Assembly,
    Shape,
    compute_start_indices,
    concatenate_shapes,
    measure_assembly,
    select_triangles,
    split_shapes,
)
from synth.core.geometry import Array, compute_bounds
from synth.core.mesh import CORNER_ARRAYS
from synth.utils.errors import SynthError

_WORKING_SIZE = 100  # Blender treats a collapse cost under a fixed epsilon as 0
_MAX_ATTEMPTS = 8
_MIN_BUDGET_FRACTION = 0.9
_SOURCE_ARRAYS = {"vertices", "triangles", "surface_of_triangle", *CORNER_ARRAYS}
_CORNER_LAYERS = {
    name: ("FLOAT2", "vector", 2) if width == 2 else ("FLOAT_COLOR", "color", 4)
    for name, (width, _) in CORNER_ARRAYS.items()
}


def _create_joined_object(shapes: list[Shape]) -> Any:
    mesh = concatenate_shapes(shapes)
    shape_indices = np.arange(len(shapes), dtype=np.int32)
    shape_of_vertex = shape_indices.repeat(np.diff(compute_start_indices(shapes, "vertices")))
    mesh["shape_of_triangle"] = shape_indices.repeat(
        np.diff(compute_start_indices(shapes, "triangles"))
    )
    mesh["triangles"] = weld_vertices(mesh["vertices"], shape_of_vertex)[mesh["triangles"]]
    is_nondegenerate = np.diff(np.sort(mesh["triangles"], axis=1), axis=1).all(axis=1)
    mesh = select_triangles(mesh, is_nondegenerate)
    data = create_mesh(mesh["vertices"], mesh["triangles"])
    for name in ("shape_of_triangle", "surface_of_triangle"):
        add_attribute(data, name, "INT", "FACE", mesh[name])
    for name in mesh.keys() & _CORNER_LAYERS.keys():
        add_attribute(data, name, _CORNER_LAYERS[name][0], "CORNER", mesh[name])
    data.update(calc_edges=True)
    return add_object(data)


def _read_evaluated_mesh(blender_object: Any) -> Shape:
    data = blender_object.evaluated_get(bpy.context.evaluated_depsgraph_get()).data
    corners, triangles, polygons = read_triangles(data)
    mesh = {"vertices": read_values(data.attributes["position"].data, "vector", 3)}
    for name in ("shape_of_triangle", "surface_of_triangle"):
        mesh[name] = read_values(data.attributes[name].data, "value", 1, np.int32)[polygons, 0]
    for name, (_, field, width) in _CORNER_LAYERS.items():
        if name in data.attributes:
            mesh[name] = read_values(data.attributes[name].data, field, width)[corners]
    return mesh | {"triangles": triangles}


def _collapse_edges(
    shapes: list[Shape], instance_counts: Array, max_triangles: int, source_count: int
) -> list[Shape]:
    blender_object = _create_joined_object(shapes)
    modifier = blender_object.modifiers.new("reduce", "DECIMATE")
    modifier.use_collapse_triangulate = True
    # A shape counts once per instance, so the ratio that meets the budget needs a search.
    low, high = 0.0, 1.0
    ratio = 0.995 * max_triangles / source_count
    best_mesh = None
    triangle_count = source_count
    for attempt in range(_MAX_ATTEMPTS):
        modifier.ratio = ratio if best_mesh or attempt < _MAX_ATTEMPTS - 1 else 0
        mesh = _read_evaluated_mesh(blender_object)
        previous_count = triangle_count
        triangle_count = int(instance_counts[mesh["shape_of_triangle"]].sum())
        if triangle_count <= max_triangles:
            best_mesh = mesh
            low = ratio
            if triangle_count >= _MIN_BUDGET_FRACTION * max_triangles:
                break
        elif triangle_count == previous_count:  # no edge can collapse
            break
        else:
            high = ratio
        estimate = ratio * 0.97 * max_triangles / triangle_count
        ratio = estimate if low < estimate < high else (low + high) / 2
    if best_mesh is None:
        raise SynthError(
            f"needs {triangle_count:,} triangles to keep all its parts and holes, but its budget "
            f"is {max_triangles:,}. Raise 'max_triangles'."
        )
    shape_of_triangle = best_mesh.pop("shape_of_triangle")
    boundaries = np.arange(len(shapes) + 1)
    shape_of_vertex = np.zeros(len(best_mesh["vertices"]), np.int32)
    shape_of_vertex[best_mesh["triangles"]] = shape_of_triangle[:, None]
    # Blender preserves vertex order. An unreferenced vertex joins the preceding shape.
    sorted_shape_of_vertex = np.maximum.accumulate(shape_of_vertex)
    parts = split_shapes(
        best_mesh,
        np.searchsorted(sorted_shape_of_vertex, boundaries),
        np.searchsorted(shape_of_triangle, boundaries),
    )
    return [*map(select_triangles, parts)]


def decimate_assembly(assembly: Assembly, max_triangles: int, output_path: Path) -> None:
    instances = assembly.instances
    metadata = assembly.metadata
    # Offsets would open seams between faces, so coplanar faces are separated again afterwards.
    shapes = [
        {name: values for name, values in shape.items() if name in _SOURCE_ARRAYS}
        for shape in assembly.read_source_shapes()
    ]
    # Each shape is centred, and scaled as its largest instance is.
    scales = np.full(len(shapes), 1e-20)
    np.maximum.at(
        scales, instances.shapes, np.linalg.norm(instances.matrices[:, :3, :3], 2, (1, 2))
    )
    scales *= _WORKING_SIZE / max(metadata.extents)
    centres = [compute_bounds(shape["vertices"]).mean(axis=0) for shape in shapes]
    normalised = [
        shape | {"vertices": ((shape["vertices"] - centre) * scale).astype(np.float32)}
        for shape, centre, scale in zip(shapes, centres, scales, strict=True)
    ]
    collapsed = _collapse_edges(
        normalised, np.bincount(instances.shapes), max_triangles, metadata.triangles
    )
    restored = [
        shape | {"vertices": (shape["vertices"] / scale + centre).astype(np.float32)}
        if len(shape["triangles"])
        else original
        for shape, original, centre, scale in zip(collapsed, shapes, centres, scales, strict=True)
    ]
    shapes, _ = repair_shapes(restored)
    metadata = measure_assembly(metadata, shapes, instances)
    shapes, instances, _ = separate_overlaps(shapes, instances, metadata, assembly.materials)
    textures = assembly.read_textures(assembly.materials)
    Assembly.write(output_path, shapes, instances, metadata, assembly.materials, textures)
