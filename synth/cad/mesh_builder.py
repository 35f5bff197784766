"""Partitions an assembly by label and material rule, and merges each partition into a mesh."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from posixpath import dirname

import numpy as np

from synth.cad.model import ModelComponent, PartAssignment, PartLabel, extract_rigid_transform
from synth.core.assembly import (
    PER_CORNER_ARRAYS,
    Assembly,
    Shape,
    compute_cofactors,
    concatenate_shapes,
    normalise_vectors,
    select_triangles,
)
from synth.core.geometry import Bools, Floats, Ints, transform_points
from synth.core.mesh import CORNER_ARRAYS, Mesh, MeshMaterial

_MAX_MATERIAL_COUNT = 16  # each needs a shader, so more colours are stored as vertex colours


def _transform_shape(shape: Shape, matrix: Floats, cofactor: Floats) -> Shape:
    is_mirrored = cofactor[0] @ matrix[0, :3] < 0
    result: Shape = shape | {
        "vertices": transform_points(matrix.astype(np.float32), shape["vertices"]),
        "normals": shape["normals"] @ (cofactor.T / (abs(cofactor).max() or 1)).astype(np.float32),
    }
    if is_mirrored:  # mirroring reverses the winding
        result["normals"] = np.negative(result["normals"])
        result |= {name: result[name][:, ::-1] for name in result.keys() & set(PER_CORNER_ARRAYS)}
    return result


def _compact_materials(mesh: Shape, materials: Sequence[MeshMaterial]) -> list[MeshMaterial]:
    """Return the materials that `mesh` uses, reindex it to them and drop its unused arrays."""
    indices = mesh["surface_of_triangle"]
    used = {index: materials[index] for index in np.flatnonzero(np.bincount(indices)).tolist()}
    if len(used) > _MAX_MATERIAL_COUNT:
        tints = np.array([(*material.rgb, 1) for material in materials], np.float32)[indices, None]
        channels = [
            [material.vertex_colours] * 3 + [material.vertex_alpha] for material in materials
        ]
        has_channel = np.array(channels)[indices, None]
        mesh["colours"] = tints * np.where(
            has_channel, mesh.get("colours", 1), np.ones((3, 4), "f4")
        )
        used = {
            index: replace(
                material, rgb=(1, 1, 1), roughness=round(material.roughness, 1), vertex_colours=True
            )
            for index, material in used.items()
        }
    unique = {material: index for index, material in enumerate(dict.fromkeys(used.values()))}
    new_indices = np.zeros(len(materials), np.int32)
    new_indices[list(used)] = [unique[material] for material in used.values()]
    mesh["surface_of_triangle"] = new_indices[indices]
    for name in CORNER_ARRAYS.keys() - {name for item in unique for name in item.corner_arrays}:
        mesh.pop(name, None)
    return list(unique)


def _merge_shapes(
    assembly: Assembly, shapes: Sequence[Shape], indices: Ints, matrices: Floats, is_selected: Bools
) -> tuple[Shape, list[MeshMaterial]]:
    """Merge transformed `shapes`, keeping the triangles whose material `is_selected`."""
    instances = zip(indices.tolist(), matrices, compute_cofactors(matrices), strict=True)
    mesh = concatenate_shapes(
        [_transform_shape(shapes[index], matrix, cofactor) for index, matrix, cofactor in instances]
    )
    if not (is_kept := is_selected[mesh["surface_of_triangle"]]).all():
        mesh = select_triangles(mesh, is_kept)
    mesh["normals"] = normalise_vectors(mesh["normals"])
    return mesh, _compact_materials(mesh, assembly.materials)


def _quantise_matrices(matrices: Floats, size: float) -> Floats:
    """Round `matrices`, so that the copies of one part hash to the same mesh."""
    steps = np.ones_like(matrices)
    steps[:, :3, :3] = abs(matrices[:, :3, :3]).max(axis=(1, 2), keepdims=True) + 1e-30
    steps[:, :3, 3] = size
    steps = 10 ** (np.floor(np.log10(steps) + 0.3) - 5)
    return np.asarray((matrices / steps).round() * steps + 0.0)


class MeshBuilder:
    def __init__(self, assembly: Assembly, meshes: dict[str, Mesh]) -> None:
        """Share `meshes` by name, as BVHs and topologies are cached per `Mesh` object."""
        self._assembly = assembly
        self._meshes = meshes
        self._is_colourless = np.array([material.colourless for material in assembly.materials])

    @cached_property
    def _shapes(self) -> list[Shape]:
        return self._assembly.read_shapes()

    @cached_property
    def _colourless_fractions(self) -> Floats:
        """The fraction of each shape's triangles that has no colour."""
        starts = self._assembly.read_array("triangle_starts")
        is_colourless = self._is_colourless[self._assembly.read_array("surface_of_triangle")]
        return np.asarray(np.add.reduceat(is_colourless, starts[:-1], dtype=int) / np.diff(starts))

    def _build_mesh(self, shapes: Ints, matrices: Floats, colourless: bool) -> Mesh:
        key = f"{self._assembly.name} {colourless}".encode() + shapes.astype("<i8").tobytes()
        digest = hashlib.sha256(key + matrices.tobytes()).hexdigest()
        name = f"{dirname(self._assembly.name)}/{digest}.npz"
        if name not in self._meshes:
            mesh = self._meshes[name] = Mesh(name)
            if not mesh.path.exists():
                is_selected = self._is_colourless == colourless
                arrays, materials = _merge_shapes(
                    self._assembly, self._shapes, shapes, matrices, is_selected
                )
                Mesh.save(mesh.path, arrays | self._assembly.read_textures(materials), materials)
        return self._meshes[name]

    def build_components(self, assignments: Sequence[PartAssignment]) -> Iterator[ModelComponent]:
        """Yield components, given each node's assignment. A labelled part gets a local frame."""
        instances = self._assembly.instances
        size = max(self._assembly.metadata.extents)
        groups = defaultdict(list)
        for index, node in enumerate(instances.nodes.tolist()):
            groups[assignments[node]].append(index)
        frames: dict[PartLabel, Floats] = {}
        for assignment, members in groups.items():
            shapes, matrices = instances.shapes[members], instances.matrices[members]
            frame: Floats = np.eye(4)
            if assignment.label:
                frame = frames.setdefault(assignment.label, extract_rigid_transform(matrices[0]))
                matrices = _quantise_matrices(np.linalg.inv(frame) @ matrices, size)
            fractions = self._colourless_fractions[shapes]
            for colourless, is_included in ((False, fractions < 1), (True, fractions > 0)):
                if is_included.any():
                    mesh = self._build_mesh(shapes[is_included], matrices[is_included], colourless)
                    yield ModelComponent(mesh, "", frame, colourless=colourless, **vars(assignment))
