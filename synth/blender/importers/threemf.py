"""The 3MF importer, by lib3mf: components, base materials, colour groups and textures."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

import lib3mf
import numpy as np
from lib3mf import PropertyType

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    VERTEX_COLOUR_MATERIAL,
    create_srgb_material,
    decode_vertex_colours,
)
from synth.blender.importers.precision import MIN_FAR_TRANSLATION, find_far_centre, matches_float32
from synth.core.assembly import Shape
from synth.core.geometry import Array, Floats, Ints
from synth.core.mesh import Wrap

_UNITS_M = (1e-6, 1e-3, 1e-2, 0.0254, 0.3048, 1.0)  # in the order of lib3mf.ModelUnit
_WRAPS: tuple[Wrap, ...] = ("REPEAT", "MIRROR", "EXTEND", "EXTEND")  # of lib3mf.TextureTileStyle


class _Float64Coordinates:
    """Restores coordinates that lib3mf rounds to float32. Parses the XML only for a far model."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _elements(self) -> dict[int | None, list[Element]]:
        """The objects by id, which is not unique across model parts, and the builds under None."""
        elements: dict[int | None, list[Element]] = defaultdict(list)
        with ZipFile(self._path) as package:
            for name in package.namelist():
                if name.lower().endswith(".model"):
                    model = fromstring(package.read(name))
                    elements[None] += model.findall("{*}build")
                    for element in model.iterfind("{*}resources/{*}object"):
                        elements[int(element.attrib["id"])].append(element)
        return elements

    def refine_vertices(self, object_id: int, vertices: Array) -> Array:
        if find_far_centre(vertices) is not None:
            for element in self._elements[object_id]:
                rows = element.iterfind("{*}mesh/{*}vertices/{*}vertex")
                precise = np.array([[row.attrib[axis] for axis in "xyz"] for row in rows], float)
                if matches_float32(precise, vertices):
                    return precise
        return vertices

    def refine_matrix(self, object_id: int | None, index: int, matrix: Floats) -> Floats:
        """Refine an object's component `index`, or that build item if `object_id` is None."""
        if abs(matrix[:3, 3]).max() > MIN_FAR_TRANSLATION:
            for element in self._elements[object_id]:
                references = element.findall("{*}item") or element.findall(
                    "{*}components/{*}component"
                )
                if index < len(references) and (text := references[index].get("transform")):
                    rows = np.array(text.split(), float).reshape(4, 3).T
                    if matches_float32(rows, matrix[:3]):
                        return np.vstack([rows, matrix[3]])
        return matrix


def _stack_structs(structures: list[Any], dtype: type, width: int) -> Array:
    return np.frombuffer(b"".join(structures), dtype).reshape(-1, width).copy()


def _convert_transform(transform: Any) -> Floats:
    return np.vstack([np.array(transform.Fields).T, [0, 0, 0, 1]])


def _convert_colour(colour: Any) -> Array:
    return np.asarray(np.divide([colour.Red, colour.Green, colour.Blue, colour.Alpha], 255))


def _apply_properties(
    builder: AssemblyBuilder,
    model: Any,
    shape: Shape,
    is_selected: Array,
    group_id: int,
    property_ids: Ints,
) -> None:
    """Apply a group's `(n, 3)` corner properties `property_ids` to the selected triangles."""
    kind = model.GetPropertyTypeByID(group_id)
    table = builder.material_table
    unique_ids, key_indices = np.unique(property_ids, return_inverse=True)
    key_indices = key_indices.reshape(property_ids.shape)
    keys = unique_ids.tolist()
    triangle_count = len(shape["triangles"])
    if kind == PropertyType.BaseMaterial:
        colours = (
            _convert_colour(model.GetBaseMaterialGroupByID(group_id).GetDisplayColor(key))
            for key in keys
        )
        material_indices = [
            table.add_material(create_srgb_material(rgba[:3], rgba[3])) for rgba in colours
        ]
        shape["surface_of_triangle"][is_selected] = np.array(material_indices)[key_indices[:, 0]]
    elif kind == PropertyType.Colors:
        palette = np.array(
            [*map(_convert_colour, map(model.GetColorGroupByID(group_id).GetColor, keys))]
        )
        corner_colours = shape.setdefault("colours", np.ones((triangle_count, 3, 4), np.float32))
        corner_colours[is_selected] = decode_vertex_colours(palette[:, :3])[key_indices]
        shape["surface_of_triangle"][is_selected] = table.add_material(VERTEX_COLOUR_MATERIAL)
    elif kind == PropertyType.TexCoord:
        source = model.GetTexture2DGroupByID(group_id)
        image = source.GetTexture2D().GetAttachment()
        uvs = _stack_structs([*map(source.GetTex2Coord, keys)], np.float64, 2)
        shape.setdefault("uvs", np.zeros((triangle_count, 3, 2), np.float32))[is_selected] = uvs[
            key_indices
        ]
        material = table.create_textured_material(image.GetPath(), bytes(image.WriteToBuffer()))
        wrap_u, wrap_v = (_WRAPS[style] for style in source.GetTexture2D().GetTileStyleUV())
        maps = tuple(replace(entry, wrap=(wrap_u, wrap_v)) for entry in material.maps)
        material = replace(material, maps=maps)
        shape["surface_of_triangle"][is_selected] = table.add_material(material)
    elif kind == PropertyType.Multi:  # only the top layer is visible
        source = model.GetMultiPropertyGroupByID(group_id)
        top_index = source.GetLayerCount() - 1
        layer_ids = np.array(
            [[*source.GetMultiProperty(key), *[1] * top_index][top_index] for key in keys]
        )
        _apply_properties(
            builder,
            model,
            shape,
            is_selected,
            source.GetLayer(top_index).ResourceID,
            layer_ids[key_indices],
        )


def _read_mesh(builder: AssemblyBuilder, model: Any, mesh: Any) -> Shape:
    shape = {
        "vertices": _stack_structs(mesh.GetVertices(), np.float32, 3),
        "triangles": _stack_structs(mesh.GetTriangleIndices(), np.uint32, 3),
    }
    shape = builder.material_table.assign_material(shape, COLOURLESS_MATERIAL)
    properties = _stack_structs(mesh.GetAllTriangleProperties(), np.uint32, 4)
    group_id, key, has_object_property = mesh.GetObjectLevelProperty()
    if has_object_property:
        properties[properties[:, 0] == 0] = group_id, key, key, key
    for group_id in np.unique(properties[:, 0]).tolist():
        if group_id:
            is_selected = properties[:, 0] == group_id
            _apply_properties(
                builder, model, shape, is_selected, group_id, properties[is_selected, 1:]
            )
    return shape


def _iter_build_items(model: Any) -> Iterator[Any]:
    items = model.GetBuildItems()
    while items.MoveNext():
        yield items.GetCurrent()


def import_model(builder: AssemblyBuilder) -> None:
    model = lib3mf.get_wrapper().CreateModel()
    reader = model.QueryReader("3mf")
    reader.SetStrictModeActive(False)
    reader.ReadFromFile(str(builder.path))
    shape_indices: dict[int, int] = {}
    coordinates = _Float64Coordinates(builder.path)

    def add_resource(resource: Any, parent: int, matrix: Floats) -> None:
        if resource.GetType() == lib3mf.ObjectType.Other:  # a slicer's modifiers, never printed
            return
        key = resource.GetUniqueResourceID()
        object_id = resource.GetModelResourceID()
        default_name = "" if parent >= 0 else f"object {object_id}"
        node_index = builder.add_node(resource.GetName() or default_name, parent)
        if resource.IsComponentsObject():
            components = model.GetComponentsObjectByID(key)
            for index in range(components.GetComponentCount()):
                component = components.GetComponent(index)
                parent_from_component = coordinates.refine_matrix(
                    object_id, index, _convert_transform(component.GetTransform())
                )
                add_resource(
                    component.GetObjectResource(), node_index, matrix @ parent_from_component
                )
        elif resource.IsMeshObject() and (mesh := model.GetMeshObjectByID(key)).GetTriangleCount():
            if key not in shape_indices:
                shape = _read_mesh(builder, model, mesh)
                shape["vertices"] = coordinates.refine_vertices(object_id, shape["vertices"])
                shape_indices[key] = builder.add_shape(shape)
            builder.add_instance(shape_indices[key], node_index, matrix)

    root_matrix = builder.set_coordinate_system(_UNITS_M[model.GetUnit()], "z")
    for index, item in enumerate(_iter_build_items(model)):
        matrix = coordinates.refine_matrix(
            None, index, _convert_transform(item.GetObjectTransform())
        )
        add_resource(item.GetObjectResource(), -1, root_matrix @ matrix)
