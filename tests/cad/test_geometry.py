"""Repairs and decimation, against shapes whose surfaces are known."""

import numpy as np
import pytest
import trimesh

from synth import SynthError
from tests.cad import samples


def to_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.triangles)


def assert_cylinder_normals(mesh, tolerance):
    normals = mesh.read_array("normals")
    on_side = abs(normals[:, 2]) < 0.5
    assert np.allclose(normals[~on_side, 2], np.sign(mesh.vertices[~on_side, 2]), atol=tolerance)
    assert np.allclose(normals[on_side, :2], mesh.vertices[on_side, :2], atol=tolerance)


@pytest.mark.parametrize("normals", ["none", "flat", "smeared"])
def test_normals_from_any_file_normals_keep_sharp_edges_and_smooth_curves(load, normals):
    cylinder = trimesh.creation.cylinder(1, 2, sections=48)
    if normals == "flat":
        cylinder.unmerge_vertices()
    content = cylinder.export(file_type="obj", include_normals=normals != "none")
    assert_cylinder_normals(load("can.obj", content).mesh, 2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_repair_of_flipped_and_duplicate_faces_restores_the_volume(load, seed):
    rng = np.random.default_rng(seed)
    cylinder = trimesh.creation.cylinder(1, 2, sections=48)
    faces = np.vstack([cylinder.faces, rng.choice(cylinder.faces, 20)])
    flipped = rng.random(len(faces)) < (seed + 1) / 4
    faces[flipped] = faces[flipped, ::-1]
    broken = trimesh.Trimesh(cylinder.vertices, faces, process=False)
    model = load("can.off", broken.export(file_type="off"))
    assert to_trimesh(model.mesh).volume == pytest.approx(cylinder.volume)
    assert_cylinder_normals(model.mesh, 2e-3)
    assert "Repaired: 20 doubled faces were merged." in model.problems


def test_import_of_mirrored_copy_faces_outward(load):
    mirror = np.diag([-1.0, 1, 2, 1])
    mesh = load(
        "a.glb", samples.build_assembly_glb([("a", None, trimesh.creation.box(), mirror)])
    ).mesh
    assert to_trimesh(mesh).volume == pytest.approx(2)
    assert (np.einsum("ij,ij->i", mesh.read_array("normals"), mesh.vertices) > 0).all()


def test_decimation_of_cylinder_keeps_silhouette_and_sharp_edges(load):
    cylinder = trimesh.creation.cylinder(1, 2, sections=256).subdivide().subdivide()
    mesh = load("can.stl", cylinder.export(file_type="stl"), max_triangles=400).mesh
    reduced = to_trimesh(mesh)
    assert 300 < len(mesh.triangles) <= 400 and reduced.is_watertight
    directions = trimesh.unitize(np.random.default_rng(0).normal(size=(3, 200)).T).T
    supports = [(item.vertices @ directions).max(axis=0) for item in (cylinder, reduced)]
    assert np.allclose(*supports, atol=0.005)
    assert_cylinder_normals(mesh, 0.08)


def test_decimation_of_assembly_counts_copies_and_keeps_simple_parts(load):
    ball = samples.apply_colour(trimesh.creation.icosphere(3), (1.0, 0.0, 0.0))
    box = samples.apply_colour(trimesh.creation.box([9, 1, 1]), (0.0, 0.0, 1.0))
    move = trimesh.transformations.translation_matrix
    parts = [(f"ball{n}", None, ball, move([3 * n, 3, 0])) for n in range(5)]
    content = samples.build_assembly_glb([*parts, ("box", None, box, np.eye(4))])
    mesh = load("a.glb", content, max_triangles=1000).mesh
    assert 800 < len(mesh.triangles) <= 1000
    blue = np.array([item.rgb[2] == 1 for item in mesh.materials])[
        mesh.read_array("surface_of_triangle")
    ]
    assert trimesh.Trimesh(mesh.vertices, mesh.triangles[blue]).area == pytest.approx(38)
    with pytest.raises(SynthError, match=r"a\.glb needs \d+ triangles.*max_triangles"):
        load("a.glb", max_triangles=8)


def test_decimation_of_textured_mesh_keeps_uvs(load, tmp_path):
    sheet = trimesh.creation.icosphere(3)
    (tmp_path / "t.png").write_bytes(samples.png())
    points = "".join(f"{x} {y} {z} {x} {y}\n" for x, y, z in sheet.vertices)
    faces = "".join(f"3 {a} {b} {c}\n" for a, b, c in sheet.faces)
    content = samples.build_ply(points, faces, "s,t", comment="comment TextureFile t.png\n")
    mesh = load("a.ply", content, max_triangles=300).mesh
    assert abs(mesh.read_array("uvs") - mesh.vertices[mesh.triangles][..., :2]).mean() < 0.03
