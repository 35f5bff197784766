"""Converts assemblies (millimetres, Z up) to glTF scenes (metres, Y up) and STL files."""

from collections import Counter
from functools import cache

import numpy as np
import trimesh
from manifold3d import Manifold
from trimesh.exchange.gltf import export_glb
from trimesh.exchange.stl import export_stl
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from cad_models.assembly import Assembly
from cad_models.materials import Material

GLTF_FROM_MODEL = np.array(
    [[0.001, 0, 0, 0], [0, 0, 0.001, 0], [0, -0.001, 0, 0], [0, 0, 0, 1]], dtype=float
)
# Between the 30 degree facets of the coarsest cylinder and a 45 degree chamfer.
CREASE_DEG = 37


def encode_glb(parts: Assembly) -> bytes:
    """Encode one named node for each part. Parts of equal shape and material share a mesh."""
    scene = trimesh.Scene()
    model_from_gltf = np.linalg.inv(GLTF_FROM_MODEL)
    mesh_names: dict[tuple[bytes, Material], str] = {}
    copy_counts: Counter[str] = Counter()
    for part in parts:
        copy_counts[part.name] += 1
        node_name = f"{part.name}_{copy_counts[part.name]}"
        key = (part.solid.to_mesh().vert_properties.tobytes(), part.material)
        if key not in mesh_names:
            mesh_names[key] = node_name
            scene.geometry[node_name] = _make_gltf_mesh(part.solid, part.material)
        matrix = GLTF_FROM_MODEL @ part.assembly_from_part @ model_from_gltf
        scene.graph.update(node_name, matrix=matrix.round(9) + 0.0, geometry=mesh_names[key])
    return bytes(export_glb(scene, include_normals=True))  # type: ignore[no-untyped-call]


def encode_stl(solid: Manifold) -> bytes:
    """Encode binary STL in millimetres and Z up, as CAD programs write it."""
    return export_stl(_convert_to_trimesh(solid))


def _convert_to_trimesh(solid: Manifold) -> trimesh.Trimesh:
    mesh = solid.to_mesh()
    return trimesh.Trimesh(mesh.vert_properties[:, :3], mesh.tri_verts, process=False)


def _make_gltf_mesh(solid: Manifold, material: Material) -> trimesh.Trimesh:
    mesh = _split_normals(_convert_to_trimesh(solid))
    rotation = 1000 * GLTF_FROM_MODEL[:3, :3]
    return trimesh.Trimesh(
        mesh.vertices @ GLTF_FROM_MODEL[:3, :3].T,
        mesh.faces,
        vertex_normals=mesh.vertex_normals @ rotation.T,
        visual=TextureVisuals(material=_make_pbr_material(material)),  # type: ignore[no-untyped-call]
        process=False,
    )


def _split_normals(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """Split vertices along sharp edges, and smooth the normals everywhere else."""
    mesh.update_faces(mesh.area_faces > 1e-6)
    normals = mesh.face_normals
    offsets = (normals * mesh.triangles_center).sum(axis=1)
    planes = np.column_stack([normals.round(3), offsets.round(1)]) + 0.0
    plane_of_face = np.unique(planes, axis=0, return_inverse=True)[1].ravel()
    # Weighting by area keeps a large planar face flat next to narrow fillet strips.
    plane_weights = np.bincount(plane_of_face, mesh.area_faces)[plane_of_face] ** 2
    corner_weights = (plane_weights[:, None] * np.maximum(mesh.face_angles, 1e-6)).ravel()

    corner_vertices = mesh.faces.ravel()
    corner_normals = np.repeat(normals, 3, axis=0)
    for corners in trimesh.grouping.group(corner_vertices):
        adjacent_normals = corner_normals[corners]
        is_smooth = adjacent_normals @ adjacent_normals.T > np.cos(np.radians(CREASE_DEG))
        blended = (is_smooth * corner_weights[corners]) @ adjacent_normals
        corner_normals[corners] = blended / np.linalg.norm(blended, axis=1, keepdims=True)

    keys = np.column_stack([corner_vertices, corner_normals.round(3)]) + 0.0
    _, first_indices, faces = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return trimesh.Trimesh(
        mesh.vertices[corner_vertices[first_indices]],
        faces.reshape(-1, 3),
        vertex_normals=corner_normals[first_indices],
        process=False,
    )


@cache
def _make_pbr_material(material: Material) -> PBRMaterial:
    return PBRMaterial(  # type: ignore[no-untyped-call]
        name=material.name,
        baseColorFactor=[*material.linear_rgb, 1.0],
        roughnessFactor=material.roughness,
        metallicFactor=material.metallic,
    )
