"""The meshes and node tree of a glTF or GLB file, in the pose that its nodes define.

Blender's importer is not used: it takes quadratic time in the number of parts, and rounds node
transforms to float32.
"""

from pathlib import Path
from typing import Any

import numpy as np

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.gltf_document import (
    DRACO_EXTENSION,
    INDICES,
    AttributeReader,
    GltfDocument,
    get_extension,
)
from synth.blender.importers.gltf_materials import GltfMaterials
from synth.core.assembly import Shape, compute_cofactors, concatenate_shapes, convert_quaternion
from synth.core.geometry import Array, Floats, Ints

# Primitive modes. Modes 0 to 3 are points and lines, and 6 is a triangle fan.
_TRIANGLES = 4
_STRIP = 5


def _compose_matrix(translation: Any, rotation_xyzw: Any, scale: Any) -> Floats:
    """Return a 4x4 TRS matrix. A None argument is the identity."""
    matrix = np.eye(4) if rotation_xyzw is None else convert_quaternion(rotation_xyzw)
    if scale is not None:
        matrix[:3, :3] *= scale
    if translation is not None:
        matrix[:3, 3] = translation
    return matrix


def _build_triangles(indices: Ints, mode: int) -> Ints:
    if mode == _TRIANGLES:
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    first = indices[:-2] if mode == _STRIP else indices[:1].repeat(len(indices[2:]))
    triangles = np.column_stack([first, indices[1:-1], indices[2:]])
    if mode == _STRIP:
        triangles[1::2] = triangles[1::2, ::-1]
    return triangles


def _blend_joints(read_attribute: AttributeReader, joint_matrices: Floats) -> Floats:
    """Return the `(v, 4, 4)` linear-blend skinning matrix of each vertex."""
    matrices: Any = 0.0
    set_index = 0
    while (weights := read_attribute(f"WEIGHTS_{set_index}")) is not None:
        joints = np.asarray(read_attribute(f"JOINTS_{set_index}"), int)
        for weight, joint in zip(weights.T, joints.T, strict=True):
            matrices += weight[:, None, None] * joint_matrices[joint]
        set_index += 1
    matrices[matrices[:, 3, 3] == 0] = joint_matrices[0]
    return np.asarray(matrices / matrices[:, 3:, 3:])  # which normalises the weights


class GltfImporter:
    def __init__(self, path: Path, builder: AssemblyBuilder) -> None:
        self._document = GltfDocument(path)
        self._builder = builder
        self._data = self._document.data
        self._materials = GltfMaterials(
            self._data, builder.material_table, self._document.read_texture
        )
        self._shape_indices: dict[str, int | None] = {}
        self._world_from_node: dict[int, Floats] = {}
        self.mesh_names: dict[int, str] = {}  # by the builder's node index

    def _apply_morph(self, values: Array, primitive: Any, name: str, weights: list[float]) -> Array:
        for target, weight in zip(primitive.targets or [], weights, strict=False):
            if weight and name in target:
                values = values + weight * self._document.read_accessor(target[name])
        return values

    def _read_primitive(
        self, primitive: Any, morph_weights: list[float], joint_matrices: Floats | None
    ) -> Shape | None:
        mode = _TRIANGLES if primitive.mode is None else primitive.mode
        if mode < _TRIANGLES or "POSITION" not in primitive.attributes:
            return None
        if get_extension(primitive, DRACO_EXTENSION):  # it decodes strips to triangles
            mode = _TRIANGLES
        read_attribute = self._document.open_primitive(primitive)
        vertices = np.asarray(read_attribute("POSITION"), np.float32)
        if (indices := read_attribute(INDICES)) is None:
            indices = np.arange(len(vertices))
        if not len(triangles := _build_triangles(indices.ravel().astype(np.int32), mode)):
            return None
        vertices = self._apply_morph(vertices, primitive, "POSITION", morph_weights)
        if (normals := read_attribute("NORMAL")) is not None:
            normals = self._apply_morph(normals, primitive, "NORMAL", morph_weights)
        if joint_matrices is not None:
            matrices = _blend_joints(read_attribute, joint_matrices)
            vertices = np.einsum("vij,vj->vi", matrices[:, :3, :3], vertices) + matrices[:, :3, 3]
            if normals is not None:
                normals = np.einsum("vij,vj->vi", compute_cofactors(matrices), normals)
        shape = {"vertices": vertices, "triangles": triangles}
        if normals is not None:
            shape["corner_normals"] = normals.astype(np.float32, copy=False)[triangles]
        if self._builder.request.texture_path and (uvs := read_attribute("TEXCOORD_0")) is not None:
            shape["uvs"] = (uvs * [1.0, -1.0] + [0, 1])[triangles]  # glTF's V runs down
        return self._materials.assign_material(shape, primitive.material, read_attribute)

    def _compute_joint_matrices(self, skin: Any) -> Floats:
        matrices = np.array([self._world_from_node.get(joint, np.eye(4)) for joint in skin.joints])
        if skin.inverse_bind_matrices is None:
            return matrices
        columns = self._document.read_accessor(skin.inverse_bind_matrices)[: len(matrices)]
        return np.asarray(matrices @ columns.reshape(-1, 4, 4).transpose(0, 2, 1))

    def _add_shape(self, node: Any, skin_index: int | None) -> int | None:
        mesh = self._data.meshes[node.mesh]
        weights = node.weights or mesh.weights or []
        sources = [
            (primitive.attributes, primitive.indices, primitive.material, primitive.targets)
            for primitive in mesh.primitives
        ]
        key = repr((sources, weights, skin_index))
        if key not in self._shape_indices:
            joints = None
            if skin_index is not None:
                joints = self._compute_joint_matrices(self._data.skins[skin_index])
            primitives = (
                self._read_primitive(primitive, weights, joints) for primitive in mesh.primitives
            )
            shapes = [shape for shape in primitives if shape]
            self._shape_indices[key] = (
                self._builder.add_shape(concatenate_shapes(shapes)) if shapes else None
            )
        return self._shape_indices[key]

    def _place_mesh(self, node: Any, node_index: int, matrix: Floats) -> None:
        mesh = self._data.meshes[node.mesh]
        builder = self._builder
        self.mesh_names[node_index] = mesh.name or ""
        has_weights = all("WEIGHTS_0" in primitive.attributes for primitive in mesh.primitives)
        skin_index = node.skin if has_weights else None
        if (shape_index := self._add_shape(node, skin_index)) is None:
            return
        if skin_index is not None:  # only its joints move a skinned mesh
            matrix = np.eye(4)
        accessors = get_extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
        kinds = ("TRANSLATION", "ROTATION", "SCALE")
        columns = {
            kind: self._document.read_accessor(accessors[kind]).tolist()
            for kind in kinds
            if kind in accessors
        }
        if not columns:
            builder.add_instance(shape_index, node_index, matrix)
            return
        # The name moves to each instance, so that a `parts` key labels them separately.
        name = builder.metadata.names[node_index]
        builder.metadata.names[node_index] = ""
        for row in zip(*columns.values(), strict=True):
            instance = _compose_matrix(*map(dict(zip(columns, row, strict=True)).get, kinds))
            builder.add_instance(shape_index, builder.add_node(name, node_index), matrix @ instance)

    def add_nodes(self, root_matrix: Floats) -> None:
        """Add the default scene to the builder, transformed by `root_matrix`."""
        data = self._data
        nodes = data.nodes or []
        children = {child for node in nodes for child in node.children or []}
        root_indices = [index for index in range(len(nodes)) if index not in children]
        if data.scenes:
            root_indices = data.scenes[data.scene or 0].nodes or []
        stack = [(index, -1, root_matrix) for index in reversed(root_indices)]
        mesh_nodes = []
        while stack:
            index, parent, world_from_parent = stack.pop()
            node = nodes[index]
            if node.matrix:
                parent_from_node = np.reshape(node.matrix, (4, 4)).T
            else:
                parent_from_node = _compose_matrix(node.translation, node.rotation, node.scale)
            matrix = self._world_from_node[index] = world_from_parent @ parent_from_node
            name = node.name or ""
            if not name and node.mesh is not None:
                name = data.meshes[node.mesh].name or f"mesh {node.mesh}"
            node_index = self._builder.add_node(name, parent)
            if node.mesh is not None:
                mesh_nodes.append((node, node_index, matrix))
            stack += [(child, node_index, matrix) for child in reversed(node.children or [])]
        for node, node_index, matrix in mesh_nodes:  # after every joint has its transform
            self._place_mesh(node, node_index, matrix)


def import_model(builder: AssemblyBuilder) -> None:
    GltfImporter(builder.path, builder).add_nodes(builder.set_coordinate_system(1.0, "y"))
