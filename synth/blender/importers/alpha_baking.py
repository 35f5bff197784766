"""Bakes a node tree's alpha to a mask, so that annotation can sample it without Blender."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.materials import MaterialTable
from synth.blender.material_builder import build_alpha_material
from synth.blender.meshes import add_attribute, add_corner_attributes, create_mesh, read_values
from synth.core.assembly import Shape
from synth.core.geometry import Array
from synth.core.mesh import UV_ARRAYS, MeshMaterial, TextureMap

_MAX_SIDE_PX = 2048
_MIN_SIDE_PX = 256
_UNIFORM_SIDE_PX = 32  # for a tree that reads no coordinates
_MARGIN_PX = 3
_MASK_UVS = UV_ARRAYS[-1]
_UV_LAYER = "atlas"


@contextmanager
def _open_bake_scene(data: Any) -> Iterator[None]:
    """Make `data` the active object of a temporary scene, as the current one may render later."""
    scene = bpy.data.scenes.new("bake")
    scene.render.engine = "CYCLES"
    scene.cycles.samples = 1
    scene.collection.objects.link(bake_object := bpy.data.objects.new("bake", data))
    view_layer = scene.view_layers[0]
    view_layer.update()
    view_layer.objects.active = bake_object
    bake_object.select_set(True, view_layer=view_layer)
    window = bpy.context.window_manager.windows[0]
    previous_scene, window.scene = window.scene, scene
    try:
        yield
    finally:
        window.scene = previous_scene
        bpy.data.batch_remove([bake_object, scene])


def _bake_mask(
    table: MaterialTable, shape: Shape, material: MeshMaterial, side_px: int
) -> tuple[Array, Array]:
    """Return the `(side_px, side_px)` 8-bit mask and its `(t, 3, 2)` UVs."""
    triangles = shape["triangles"]
    data = create_mesh(shape["vertices"], triangles)
    add_attribute(data, _UV_LAYER, "FLOAT2", "CORNER", np.zeros((triangles.size, 2), np.float32))
    add_corner_attributes(data, [material], shape.__getitem__)
    data.uv_layers.active = data.uv_layers[_UV_LAYER]
    data.update(calc_edges=True)
    blender_material = build_alpha_material(material, table.textures.__getitem__)
    data.materials.append(blender_material)
    image = bpy.data.images.new("mask", side_px, side_px, is_data=True)
    nodes = blender_material.node_tree.nodes
    nodes.active = nodes.new("ShaderNodeTexImage")
    nodes.active.image = image
    nodes.active.select = True
    with _open_bake_scene(data):
        bpy.ops.object.mode_set(mode="EDIT")
        bpy.ops.mesh.select_all(action="SELECT")
        margin = min(2 * _MARGIN_PX / side_px, 0.003)
        bpy.ops.uv.smart_project(island_margin=margin, correct_aspect=False, scale_to_bounds=True)
        bpy.ops.object.mode_set(mode="OBJECT")
        bpy.ops.object.bake(type="EMIT", margin=side_px // 16, margin_type="EXTEND")
    pixels = np.empty((side_px, side_px, 4), np.float32)
    image.pixels.foreach_get(pixels.ravel())
    uvs = read_values(data.uv_layers[_UV_LAYER].uv, "vector", 2).reshape(-1, 3, 2)
    bpy.data.batch_remove([data, blender_material, image])
    return np.rint(pixels[::-1, :, 0] * 255).astype(np.uint8), uvs


def bake_alpha(
    table: MaterialTable, shape: Shape, is_selected: Array, material: MeshMaterial, bake_count: int
) -> MeshMaterial:
    """Return `material` with its node tree's alpha, and store the mask's UVs in `shape`.

    Args:
        table: Stores the mask.
        shape: A mesh with the corner arrays that the node tree reads.
        is_selected: `(t,)`, true for the triangles of `material`.
        material: A material with a node tree.
        bake_count: How many masks the model needs, which share one budget of texels.
    """
    side_px = max(int(_MAX_SIDE_PX / bake_count**0.5), _MIN_SIDE_PX)
    selection = {
        name: values if name == "vertices" else values[is_selected]
        for name, values in shape.items()
    }
    if not material.corner_arrays:
        side_px = _UNIFORM_SIDE_PX
    mask, uvs = _bake_mask(table, selection, material, side_px)
    alpha_map = TextureMap("alpha", "", 0, _MASK_UVS, ("EXTEND", "EXTEND"))
    if not material.corner_arrays:
        opacity = np.median(alpha_map.sample(mask, uvs.mean(axis=1)))
        return replace(material, opacity=round(float(opacity), 4))
    shape.setdefault(_MASK_UVS, np.zeros((len(is_selected), 3, 2), np.float32))[is_selected] = uvs
    return replace(
        material, maps=(*material.maps, replace(alpha_map, image=table.add_pixels(mask)))
    )
