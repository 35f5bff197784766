"""The COLLADA importer. It reads pycollada's raw indices, as pycollada fans concave faces."""

from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import collada
import mathutils
import numpy as np
from collada.common import DaeBrokenRefError, DaeUnsupportedError
from collada.material import Map

from synth.blender.importers.builder import DEFAULT_BODY_NAME, AssemblyBuilder, triangulate_polygons
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    WHITE,
    CornerSource,
    MaterialTable,
    MeshMaterialBuilder,
    create_srgb_material,
    decode_vertex_colours,
    sanitise_opacity,
)
from synth.core.assembly import Shape, compute_area_vectors, concatenate_shapes
from synth.core.colour import Rgb, to_rgb_tuple
from synth.core.geometry import Array, Floats
from synth.core.mesh import Channel, MeshMaterial, TextureMap, Wrap
from synth.utils.errors import SynthError

_WRAPS: dict[str, Wrap] = {"MIRROR": "MIRROR", "CLAMP": "EXTEND"}


def _read_points(source: Any) -> Floats:
    """Return the `(n, 3)` values of a position source in float64, which pycollada would round."""
    text = source.xmlnode.findtext("{*}float_array") or ""
    values = np.fromstring(text, sep=" ") if text.strip() else np.empty(0)
    return values.reshape(-1, 3) if values.size == source.data.size else np.asarray(source.data)


def _compute_node_matrix(node: Any) -> Floats:
    """Return the float64 product of a node's transforms."""
    matrices = []
    for step in node.transforms:
        matrix = np.array(step.matrix, float)
        if step.xmlnode.tag.endswith("translate"):
            matrix[:3, 3] = np.array(step.xmlnode.text.split(), float)
        elif step.xmlnode.tag.endswith("matrix"):
            matrix = np.array(step.xmlnode.text.split(), float).reshape(4, 4)
        matrices.append(matrix)
    return np.asarray(reduce(np.matmul, matrices, np.eye(4)))


def _read_opacity(effect: Any) -> float:
    if not isinstance(effect.transparent, tuple):
        return 1.0
    transparency = effect.transparency if isinstance(effect.transparency, float) else 1.0
    if effect.opaque_mode == "RGB_ZERO":
        return sanitise_opacity(1 - float(np.mean(effect.transparent[:3])) * transparency)
    return sanitise_opacity(effect.transparent[3] * transparency)


def _add_map(
    material_builder: MeshMaterialBuilder, channel: Channel, source: Any, effect: Any
) -> None:
    """Add the texture `source`, which is one of the properties of `effect`."""
    sampler = source.sampler
    if not (image := material_builder.load_image(channel, sampler.surface.image.path.strip())):
        return
    wrap_s, wrap_t = (
        _WRAPS.get(sampler.xmlnode.findtext(f".//{{*}}wrap_{axis}", "").strip(), "REPEAT")
        for axis in "st"
    )
    texture_map = TextureMap(channel, image, wrap=(wrap_s, wrap_t))
    convert = None
    if channel == "alpha" and effect.opaque_mode == "RGB_ZERO":
        texture_map = replace(texture_map, component=1)
        convert = partial(np.subtract, 1)
    elif channel == "alpha":
        texture_map = replace(texture_map, component=material_builder.find_mask_component(image))
    elif channel == "normal":
        texture_map = replace(texture_map, channel=material_builder.find_bump_channel(image))
    material_builder.add_map(
        texture_map, CornerSource.from_uv_layer(source.texcoord or ""), convert
    )


def _read_material(table: MaterialTable, material: Any) -> MeshMaterialBuilder:
    effect = material and material.effect
    if not (effect and (effect.diffuse or effect.emission)):
        return MeshMaterialBuilder(table, COLOURLESS_MATERIAL)
    material_builder = MeshMaterialBuilder(
        table, MeshMaterial(WHITE, opacity=_read_opacity(effect))
    )

    def read_colour(channel: Channel, value: Any) -> Rgb:
        if not isinstance(value, Map):
            return (
                to_rgb_tuple(value[:3])
                if table.request.has_linear_colours
                else create_srgb_material(value[:3]).rgb
            )
        _add_map(material_builder, channel, value, effect)
        if material_builder.material.get_map(channel):
            return WHITE
        return COLOURLESS_MATERIAL.rgb if channel == "colour" else COLOURLESS_MATERIAL.emission

    # An effect with no diffuse colour is unlit, and its emission is its colour.
    material_builder.update(rgb=read_colour("colour", effect.diffuse or effect.emission))
    if effect.diffuse and effect.emission:
        material_builder.update(emission=read_colour("emission", effect.emission))
    if isinstance(effect.transparent, Map):
        _add_map(material_builder, "alpha", effect.transparent, effect)
    if isinstance(effect.bumpmap, Map):
        _add_map(material_builder, "normal", effect.bumpmap, effect)
    for name in ("specular", "shininess", "reflective"):
        if isinstance(getattr(effect, name), Map):
            material_builder.drop_feature(f"a {name} map")
    return material_builder


def _read_uvs(primitive: Any, binding: Any, semantic: str, rows: Array) -> Array:
    """Return the `(t, 3, 2)` UV set that `binding` gives an effect's `semantic`, else the first."""
    if not (uv_sets := primitive.sources.get("TEXCOORD")):
        return np.zeros((len(rows), 3, 2), np.float32)
    inputs = binding.inputs if binding else ()
    set_name = next((entry[2] for entry in inputs if entry[0] == semantic), "")
    column, *_, source = next((entry for entry in uv_sets if entry[3] == set_name), uv_sets[0])
    return np.asarray(source.data[rows[..., column], :2], np.float32)


def _triangulate_with_holes(polygon: Any, width: int, points: Array, column: int) -> Array:
    """Return the `(t, 3, width)` index rows of a `<ph>` element, wound as its outer ring is."""
    rings = [np.array(ring.text.split(), int).reshape(-1, width) for ring in polygon]
    outlines = [(points[ring[:, column]] - points[rings[0][0, column]]).tolist() for ring in rings]
    rows = np.concatenate(rings)[
        np.array(mathutils.geometry.tessellate_polygon(outlines), int).reshape(-1, 3)
    ]
    polygon_normal = np.cross(outlines[0], np.roll(outlines[0], -1, axis=0)).sum(axis=0)
    is_reversed = compute_area_vectors(points, rows[..., column]) @ polygon_normal < 0
    rows[is_reversed] = rows[is_reversed, ::-1]
    return np.asarray(rows)


def _read_primitive(
    builder: AssemblyBuilder,
    primitive: Any,
    points: Array,
    binding: Any,
    material_builder: MeshMaterialBuilder,
) -> Shape | None:
    inputs = {
        name: (entries[0][0], entries[0][4].data)
        for name, entries in primitive.sources.items()
        if entries
    }
    column, _ = inputs["VERTEX"]
    rows = primitive.index.reshape(-1, primitive.nindices)
    corner_counts = getattr(primitive, "vcounts", np.full(len(rows) // 3, 3))
    rows = rows[triangulate_polygons(points[rows[:, column]], corner_counts)[0]]
    polygons_with_holes = primitive.xmlnode.findall("{*}ph")
    rows = np.concatenate(
        [
            rows,
            *(
                _triangulate_with_holes(polygon, rows.shape[2], points, column)
                for polygon in polygons_with_holes
            ),
        ]
    )
    if not len(rows):
        return None
    corner_values = {
        name: values[rows[..., input_column]] for name, (input_column, values) in inputs.items()
    }
    shape = {"vertices": points, "triangles": rows[..., column]}
    material = material_builder.material
    if "NORMAL" in inputs:
        shape["corner_normals"] = corner_values["NORMAL"]
    if builder.request.texture_path:
        shape["uvs"] = _read_uvs(primitive, binding, "", rows)
    for name, source in material_builder.sources.items():
        shape[name] = _read_uvs(primitive, binding, source.name, rows)
    has_colours = "COLOR" in inputs and not material.texture
    if has_colours and (material.colourless or np.ptp(corner_values["COLOR"][..., :3])):
        shape["colours"] = decode_vertex_colours(corner_values["COLOR"][..., :3])
        material = replace(material, rgb=WHITE, vertex_colours=True, colourless=False)
    return builder.material_table.assign_material(shape, material)


def import_model(builder: AssemblyBuilder) -> None:
    document = collada.Collada(str(builder.path), ignore=[DaeUnsupportedError, DaeBrokenRefError])
    for error in document.errors:
        if isinstance(error, DaeBrokenRefError) and "Geometry" in str(error):
            raise SynthError(f"is incomplete ({error.msg}). Export it again.")
    shape_indices: dict[tuple[Any, ...], int | None] = {}
    read_material = cache(partial(_read_material, builder.material_table))
    read_points = cache(_read_points)

    def add_element(element: Any, parent: int, matrix: Floats) -> None:
        if hasattr(element, "children"):
            definition = getattr(element, "node", element)  # resolves an <instance_node>
            node_index = builder.add_node(
                definition.xmlnode.get("name") or definition.id or "", parent
            )
            matrix = matrix @ _compute_node_matrix(definition)
            for child in element.children:
                add_element(child, node_index, matrix)
            return
        if hasattr(element, "controller"):  # a skin, in its bind pose
            geometry = element.controller.geometry
            matrix = matrix @ getattr(element.controller, "bind_shape_matrix", np.eye(4))
        elif (geometry := getattr(element, "geometry", None)) is None:
            return
        bindings = {binding.symbol: binding for binding in element.materials}
        key = geometry, *((symbol, binding.target) for symbol, binding in bindings.items())
        if key not in shape_indices:
            primitive_shapes = []
            for primitive in geometry.primitives:
                if isinstance(primitive, collada.lineset.LineSet):
                    continue
                binding = bindings.get(primitive.material)
                material_builder = read_material(binding and binding.target)
                points = read_points(primitive.sources["VERTEX"][0][4])
                if shape := _read_primitive(builder, primitive, points, binding, material_builder):
                    primitive_shapes.append(shape)
            shape_indices[key] = (
                builder.add_shape(concatenate_shapes(primitive_shapes))
                if primitive_shapes
                else None
            )
        if (shape_index := shape_indices[key]) is not None:
            builder.add_instance(
                shape_index, parent if parent >= 0 else builder.add_node(DEFAULT_BODY_NAME), matrix
            )

    asset = document.assetInfo
    root_matrix = builder.set_coordinate_system(asset.unitmeter, asset.upaxis[0].lower())
    for scene in [document.scene] if document.scene else document.scenes[:1]:
        for root_node in scene.nodes:
            add_element(root_node, -1, root_matrix)
