"""NumPy to Blender mesh conversion."""

from collections.abc import Callable, Sequence
from typing import Any

import bpy
import numpy as np

from synth.blender.material_builder import build_material
from synth.blender.materials import ShaderVariant
from synth.core.geometry import Array, Ints
from synth.core.mesh import UV_ARRAYS, Mesh, MeshMaterial


def read_values(collection: Any, field: str, width: int, dtype: type = np.float32) -> Array:
    """Return `field` of each item of an RNA collection, with shape `(len(collection), width)`."""
    values: Array = np.empty((len(collection), width), dtype=dtype)
    collection.foreach_get(field, values.ravel())
    return values


def add_attribute(data: Any, name: str, kind: str, domain: str, values: Array) -> None:
    field = {"INT": "value", "FLOAT_COLOR": "color"}.get(kind, "vector")
    data.attributes.new(name, kind, domain).data.foreach_set(field, values.ravel())


def fill_mesh(data: Any, vertices: Array, corners: Ints, corner_counts: Ints | None = None) -> None:
    """Add polygons to an empty Blender mesh. It has no edges until `update(calc_edges=True)`.

    Args:
        data: The Blender mesh.
        vertices: Shape `(v, 3)`.
        corners: The vertex index of each corner, polygon by polygon.
        corner_counts: The number of corners of each polygon, or None for triangles.
    """
    if corner_counts is None:
        starts = np.arange(0, corners.size, 3, dtype=np.int32)
    else:
        starts = (np.cumsum(corner_counts) - corner_counts).astype(np.int32)
    data.vertices.add(len(vertices))
    data.loops.add(corners.size)
    data.polygons.add(len(starts))
    if len(starts):
        data.attributes["position"].data.foreach_set("vector", np.asarray(vertices, "f4").ravel())
        data.attributes[".corner_vert"].data.foreach_set("value", np.asarray(corners, "i4").ravel())
        data.polygons.foreach_set("loop_start", starts)


def create_mesh(
    vertices: Array, corners: Ints, corner_counts: Ints | None = None, name: str = "mesh"
) -> Any:
    """Return a new Blender mesh, filled as by `fill_mesh`."""
    data = bpy.data.meshes.new(name)
    fill_mesh(data, vertices, corners, corner_counts)
    return data


def add_corner_attributes(
    data: Any, materials: Sequence[MeshMaterial], read_array: Callable[[str], Array]
) -> None:
    """Add the UV layers and attributes that `materials` read, under the arrays' names."""
    for name in sorted({name for material in materials for name in material.corner_arrays}):
        kind = "FLOAT2" if name in UV_ARRAYS else "FLOAT_COLOR"
        add_attribute(data, name, kind, "CORNER", read_array(name))
    if data.uv_layers:
        data.uv_layers[0].active_render = True


def build_mesh(mesh: Mesh, variant: ShaderVariant) -> Any:
    triangles = mesh.read_array("triangles")
    data = create_mesh(mesh.read_array("vertices"), triangles, name=mesh.path.stem[:12])
    add_attribute(data, "material_index", "INT", "FACE", mesh.read_array("surface_of_triangle"))
    add_attribute(data, "custom_normal", "FLOAT_VECTOR", "POINT", mesh.read_array("normals"))
    add_corner_attributes(data, mesh.materials, mesh.read_array)
    for material in mesh.materials:
        data.materials.append(build_material(variant, material, mesh.read_array))
    data.update(calc_edges=True)
    return data


def add_object(data: Any) -> Any:
    blender_object = bpy.data.objects.new(data.name, data)
    bpy.context.scene.collection.objects.link(blender_object)
    return blender_object


def set_ray_visibility(blender_object: Any, is_visible: bool) -> None:
    """Show or hide an object while it stays loaded in Cycles. Scenes have no volumes to see it."""
    for ray_type in ("camera", "diffuse", "glossy", "transmission", "shadow"):
        setattr(blender_object, f"visible_{ray_type}", is_visible)
    blender_object.hide_viewport = not is_visible


def set_render_visibility(blender_object: Any, is_visible: bool) -> None:
    # Even an assignment that changes nothing makes Blender rebuild its dependency graph.
    if blender_object.hide_render == is_visible:
        blender_object.hide_render = not is_visible
