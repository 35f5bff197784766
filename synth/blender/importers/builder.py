"""`AssemblyBuilder`, which importers fill, and mesh extraction from the Blender scene."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.alpha_baking import bake_alpha
from synth.blender.importers.corner_data import OBJECT_DEPENDENT_KINDS, CornerReader
from synth.blender.importers.material_reader import MaterialReader
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    WHITE,
    CornerSource,
    MaterialTable,
    MeshMaterialBuilder,
    enable_vertex_colours,
    get_block_name,
)
from synth.blender.importers.precision import compute_world_matrix
from synth.blender.meshes import create_mesh, read_values
from synth.blender.protocol import ImportRequest
from synth.core.assembly import (
    Z_UP_FROM,
    AssemblyMetadata,
    Shape,
    ShapeInstances,
    select_triangles,
    validate_model_size,
)
from synth.core.colour import is_exporter_default
from synth.core.geometry import Array, Floats, Ints, make_scaling
from synth.core.mesh import MeshMaterial
from synth.utils.errors import SynthError

DEFAULT_BODY_NAME = "body"  # not the file's name, as the cache is keyed by content
MAX_COORDINATE = 1e30  # exporters write the largest float in place of a missing value
IDENTITY_AXES = {"forward_axis": "Y", "up_axis": "Z"}


class InvalidVertexError(SynthError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"holds invalid numbers: a vertex is NaN or infinite, at {location}. "
            "Delete that vertex in a mesh editor, or export it again."
        )

    def __reduce__(self) -> tuple[type[SynthError], tuple[str]]:
        return SynthError, (str(self),)  # the parent process cannot import this module


def validate_vertices(vertices: Array) -> None:
    """Raise `InvalidVertexError` unless every coordinate of `(n, 3)` vertices is finite."""
    if not (is_valid := abs(vertices) < MAX_COORDINATE).all():
        vertex = vertices[is_valid.all(axis=1).argmin()]
        raise InvalidVertexError(f"({', '.join(f'{value:g}' for value in vertex)})")


def _select_dtype(name: str, values: Array) -> type:
    if name == "vertices":  # they are rounded to float32 after recentring
        return np.float32 if values.dtype == np.float32 else np.float64
    return np.float32 if values.dtype.kind == "f" else np.int32


class AssemblyBuilder:
    """Accumulates the nodes, shapes, instances and materials of one model file."""

    def __init__(self, request: ImportRequest) -> None:
        self.request = request
        self.path = request.path
        self.metadata = AssemblyMetadata()
        self.material_table = MaterialTable(request)
        self.shapes: list[Shape] = []
        self.has_exact_normals = False  # normals from B-rep surfaces are never recomputed
        self._shape_index_by_digest: dict[bytes, int] = {}
        self._instances: list[tuple[int, int, Floats]] = []

    def set_coordinate_system(self, unit_m: float | None, up: str | None) -> Floats:
        """Record the file's unit and up axis, and return the 4x4 transform to metres and Z up."""
        if unit_m is not None and not 0 < unit_m < np.inf:
            raise SynthError(
                f"declares a unit of {unit_m} m; expected a finite value above 0. Export it again."
            )
        self.metadata.unit_m = unit_m
        self.metadata.up = up
        return np.asarray(Z_UP_FROM[up or "z"] @ make_scaling([unit_m or 1] * 3))

    def add_node(self, name: str, parent: int = -1) -> int:
        """Add a part or subassembly under node `parent`, or -1 for none, and return its index."""
        validate_model_size(part_count=len(self.metadata.names) // 4)  # most nodes are groups
        self.metadata.names.append(" ".join(name.split()))
        self.metadata.parents.append(parent)
        return len(self.metadata.names) - 1

    def add_shape(self, shape: Shape) -> int:
        """Validate `shape` and return its index. Identical shapes share one index."""
        shape = {
            name: np.ascontiguousarray(values, _select_dtype(name, values))
            for name, values in shape.items()
        }
        min_index, max_index = shape["triangles"].min(), shape["triangles"].max()
        vertex_count = len(shape["vertices"])
        if min_index < 0 or max_index >= vertex_count:
            raise SynthError(
                f"has faces with vertex indices {min_index} to {max_index}; expected 0 to "
                f"{vertex_count - 1}. Export it again."
            )
        # Unreferenced vertices do not render, and must not enlarge a bounding box.
        shape = select_triangles(shape)
        validate_vertices(shape["vertices"])
        digest = hashlib.sha1(usedforsecurity=False)
        for name in sorted(shape):
            digest.update(shape[name].data)
        index = self._shape_index_by_digest.setdefault(digest.digest(), len(self.shapes))
        if index == len(self.shapes):
            self.shapes.append(shape)
        return index

    def add_instance(self, shape_index: int, node_index: int, world_from_shape: Floats) -> None:
        self._instances.append((shape_index, node_index, world_from_shape))
        validate_model_size(part_count=len(self._instances))

    def add_body(self, shape: Shape, name: str = DEFAULT_BODY_NAME) -> None:
        """Add `shape` as a root node, for formats with no hierarchy. Empty shapes are skipped."""
        if len(shape["triangles"]):
            self.add_instance(
                self.add_shape(shape), self.add_node(name or DEFAULT_BODY_NAME), np.eye(4)
            )

    def build_instances(self) -> ShapeInstances:
        return ShapeInstances(
            *(np.array([row[column] for row in self._instances]) for column in range(3))
        )


def triangulate_polygons(corner_points: Array, corner_counts: Ints) -> tuple[Ints, Ints]:
    """Return each triangle's `(t, 3)` corner indices and `(t,)` polygon index.

    Polygons may be concave. Those with fewer than 3 corners are dropped.
    """
    if (corner_counts == 3).all():
        return np.arange(len(corner_points)).reshape(-1, 3), np.arange(len(corner_counts))
    polygons = np.flatnonzero(corner_counts >= 3)
    corners = np.flatnonzero(np.repeat(corner_counts >= 3, corner_counts))
    # Each polygon is relative to its first corner, as Blender rounds to float32.
    first_corners = np.repeat(np.cumsum(corner_counts) - corner_counts, corner_counts)[corners]
    validate_vertices(corner_points[corners])
    local_points = np.subtract(corner_points[corners], corner_points[first_corners], dtype=float)
    data = create_mesh(local_points, np.arange(len(corners)), corner_counts[polygons])
    data.update(calc_edges=True)
    triangles = read_values(data.loop_triangles, "loops", 3, np.int32)
    polygon_indices = read_values(data.loop_triangle_polygons, "value", 1, np.int32)[:, 0]
    bpy.data.meshes.remove(data)
    return corners[triangles], polygons[polygon_indices]


def read_triangles(data: Any) -> tuple[Array, Array, Array]:
    """Return each triangle's `(t, 3)` corner, `(t, 3)` vertex and `(t,)` polygon indices."""
    corners = read_values(data.loop_triangles, "loops", 3, np.int32)
    vertices = read_values(data.attributes[".corner_vert"].data, "value", 1, np.int32)[corners, 0]
    return corners, vertices, read_values(data.loop_triangle_polygons, "value", 1, np.int32)[:, 0]


@dataclass(frozen=True)
class _ExtractedMesh:
    """A mesh whose alpha masks are not baked yet: baking invalidates the instance iterator."""

    shape: Shape
    slot_of_triangle: Ints
    materials: dict[int, MeshMaterial]  # by material slot
    slots_to_bake: list[int]
    is_reusable: bool  # for other objects with the same mesh and materials


def _adapt_material(
    material_builder: MeshMaterialBuilder, reader: CornerReader, is_closed: bool
) -> tuple[MeshMaterial, dict[str, CornerSource]]:
    """Return a material and its corner sources, adapted to the mesh of `reader`."""
    material = material_builder.material
    sources = dict(material_builder.sources)
    if not is_closed:  # light that enters a sheet would stay refracted
        material = replace(material, ior=1.0)
    colours = sources.pop("colours", CornerSource("attribute"))
    if reader.find_attribute(colours.name) is None:
        if material.vertex_colours and not (material.texture or material.node_tree):
            return COLOURLESS_MATERIAL, {}
        return replace(material, vertex_colours=False, vertex_alpha=False), sources
    has_default_colour = (
        material.colourless or material.rgb == WHITE or is_exporter_default(material.rgb)
    )
    if has_default_colour and material.is_plain:
        material = enable_vertex_colours(material)
    if "colours" in material.corner_arrays:
        sources["colours"] = colours
    return material, sources


def _extract_mesh(
    instance: Any,
    blender_materials: list[Any],
    read_material: Callable[[Any], MeshMaterialBuilder],
    keeps_normals: bool,
    keeps_uvs: bool,
) -> _ExtractedMesh:
    data = instance.object.data
    reader = CornerReader(instance, *read_triangles(data))
    shape = {"vertices": reader.vertices, "triangles": reader.triangles}
    if keeps_normals or data.has_custom_normals:
        shape["corner_normals"] = read_values(data.corner_normals, "vector", 3)[reader.corners]
    slots = np.zeros(len(reader.corners), dtype=np.int32)
    if "material_index" in data.attributes:
        indices = read_values(data.attributes["material_index"].data, "value", 1, np.int32)
        slots = indices[reader.polygons, 0].clip(0, len(blender_materials) - 1)
    is_closed = 2 * len(data.edges) <= len(data.loops)
    read_source = cache(reader.read_source)
    if keeps_uvs:  # for a URDF texture
        shape["uvs"] = reader.read_source(CornerSource.from_uv_layer())
    materials = {}
    slots_to_bake = []
    is_reusable = True
    # Only used slots are read, as an unused material's texture may be absent.
    for slot in np.flatnonzero(np.bincount(slots)).tolist():
        material_builder = read_material(
            blender_materials[slot] and blender_materials[slot].original
        )
        materials[slot], sources = _adapt_material(material_builder, reader, is_closed)
        if material_builder.needs_alpha_bake and materials[slot].node_tree:
            slots_to_bake.append(slot)
        for name, source in sources.items():
            values = read_source(source)
            shape.setdefault(name, np.ones_like(values))[slots == slot] = values[slots == slot]
            is_reusable &= source.kind not in OBJECT_DEPENDENT_KINDS
    return _ExtractedMesh(shape, slots, materials, slots_to_bake, is_reusable)


def _add_shape(builder: AssemblyBuilder, extraction: _ExtractedMesh, bake_count: int) -> int:
    shape = extraction.shape
    slots = extraction.slot_of_triangle
    material_of_slot = np.zeros(max(extraction.materials) + 1, np.int32)
    for slot, material in extraction.materials.items():
        if slot in extraction.slots_to_bake:
            material = bake_alpha(
                builder.material_table, shape, slots == slot, material, bake_count
            )
        material_of_slot[slot] = builder.material_table.add_material(material)
    return builder.add_shape(shape | {"surface_of_triangle": material_of_slot[slots]})


def extract_meshes(
    builder: AssemblyBuilder,
    matrix: Floats | None = None,
    *,
    keeps_normals: bool = False,
    read_material: Callable[[Any], MeshMaterialBuilder] | None = None,
) -> None:
    """Add every visible mesh object of the Blender scene to `builder`.

    Args:
        builder: Receives the nodes, shapes and instances.
        matrix: A 4x4 transform of the whole scene.
        keeps_normals: Whether to keep Blender's normals even where they are not custom normals.
        read_material: Converts a Blender material, or None. The default is `MaterialReader`.
    """
    read_material = cache(read_material or partial(MaterialReader, builder.material_table))
    extractions: list[_ExtractedMesh] = []
    extraction_indices: dict[tuple[Any, ...], int] = {}
    placements: list[tuple[int, int, Floats]] = []
    nodes: dict[tuple[Any, ...], int] = {}

    def get_node_index(node: Any, root_index: int = -1, instance_id: tuple[int, ...] = ()) -> int:
        """Return the index of the Blender object `node`, adding it and its ancestors if new."""
        if (key := (node, root_index, instance_id)) not in nodes:
            parent = node.parent
            parent_index = get_node_index(parent, root_index, instance_id) if parent else root_index
            nodes[key] = builder.add_node(get_block_name(node), parent_index)
        return nodes[key]

    keeps_uvs = builder.request.texture_path is not None
    for instance in bpy.context.evaluated_depsgraph_get().object_instances:
        evaluated = instance.object
        if not (evaluated.type == "MESH" and instance.show_self and evaluated.data.polygons):
            continue
        materials = [slot.material for slot in evaluated.material_slots] or [None]
        key = evaluated.data.as_pointer(), *materials
        index = extraction_indices.get(key)
        if index is None or not extractions[index].is_reusable:
            index = extraction_indices[key] = len(extractions)
            extraction = _extract_mesh(instance, materials, read_material, keeps_normals, keeps_uvs)
            extractions.append(extraction)
        if instance.is_instance:
            instancer_index = get_node_index(instance.parent.original)
            instance_id = tuple(instance.persistent_id[1:])
            node_index = get_node_index(evaluated.original, instancer_index, instance_id)
        else:
            node_index = get_node_index(evaluated.original)
        world_from_mesh = compute_world_matrix(instance)
        if matrix is not None:
            world_from_mesh = matrix @ world_from_mesh
        placements.append((index, node_index, world_from_mesh))
        validate_model_size(part_count=len(placements))
    bake_count = sum(len(extraction.slots_to_bake) for extraction in extractions)
    shape_indices = [_add_shape(builder, extraction, bake_count) for extraction in extractions]
    for index, node_index, world_from_mesh in placements:
        builder.add_instance(shape_indices[index], node_index, world_from_mesh)
