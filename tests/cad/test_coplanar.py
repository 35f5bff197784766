"""Flush and unmerged bodies, whose coplanar faces overlap."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from trimesh.transformations import translation_matrix

from tests.cad import samples
from tests.support import read_images, read_label_boxes, render_scene

YELLOW, BLUE = (0.8, 0.6, 0.05), (0.05, 0.1, 0.8)
TILT = np.eye(4)
TILT[:3, :3] = Rotation.from_euler("xyz", [11, 17, 23], degrees=True).as_matrix()


def build_box(low, high):
    return trimesh.creation.box(bounds=[low, high])


def write_insert_glb():
    """A yellow plate with a flush blue insert and a blue decal whose winding is reversed."""
    plate = samples.apply_colour(trimesh.creation.box([0.2, 0.2, 0.02]), YELLOW)
    insert = samples.apply_colour(trimesh.creation.box([0.08, 0.06, 0.01]), BLUE)
    corners = [(-0.04, -0.03, 0), (0.04, -0.03, 0), (0.04, 0.03, 0), (-0.04, 0.03, 0)]
    decal = samples.apply_colour(trimesh.Trimesh(corners, [(2, 1, 0), (3, 2, 0)]), BLUE)
    return samples.build_assembly_glb(
        [
            ("plate", None, plate, np.eye(4)),
            ("insert", None, insert, translation_matrix([0, 0.05, 0.005])),
            ("decal", None, decal, translation_matrix([0, -0.05, 0.01])),
        ]
    )


def write_insert_urdf():
    visuals = (
        ("a", ".2 .02 .2", "0 0 0", ".9 .8 .2"),
        ("b", ".08 .01 .06", "0 -.005 0", ".2 .3 .9"),
    )
    links = "".join(
        f'<link name="{name}"><visual><origin xyz="{xyz}"/><geometry><box size="{size}"/>'
        f'</geometry><material name="{name}"><color rgba="{rgb} 1"/></material></visual></link>'
        for name, size, xyz, rgb in visuals
    )
    ends = '<parent link="a"/><child link="b"/><origin xyz="0 0 .05"/>'
    return f'<robot>{links}<joint name="j" type="fixed">{ends}</joint></robot>'


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    """Three models side by side, with faces 1 m from the camera: 200 px a metre."""
    directory = tmp_path_factory.mktemp("coplanar")
    (directory / "insert.glb").write_bytes(write_insert_glb())
    (directory / "insert.urdf").write_text(write_insert_urdf())
    arms = [build_box((-100, -10, -100), high) for high in ((100, 10, 0), (0, 10, 100))]
    trimesh.util.concatenate(arms).export(directory / "bracket.stl")
    objects = [
        {"class": "a", "model": "insert.glb", "parts": {"insert": {"class": "insert"}}},
        {"class": "b", "model": "insert.urdf"},
        {"class": "c", "model": "bracket.stl", "units": "mm", "material": {"hsv": [20, 0.7, 0.9]}},
    ]
    for x, entry in zip((-0.25, 0, 0.25), objects, strict=True):
        entry["position"] = [x, 1.01, 0]
    output_directory = render_scene(directory, objects)
    return read_images(output_directory)[0].astype(int), dict(read_label_boxes(output_directory)[0])


@pytest.mark.parametrize(
    ("row", "column", "expected_rgb"),
    [(50, 30, (63, 89, 231)), (70, 30, (63, 89, 231)), (50, 80, (51, 77, 230))],
    ids=["insert", "decal", "urdf"],
)
def test_render_flush_body_shows_its_own_colour(frame, row, column, expected_rgb):
    assert abs(frame[0][row - 3 : row + 3, column - 4 : column + 4] - expected_rgb).max() < 15


def test_render_unmerged_bodies_have_one_colour(frame):
    overlap, single = frame[0][65:75, 115:125], frame[0][65:75, 135:145]
    assert (
        abs(overlap.mean(axis=(0, 1)) - single.mean(axis=(0, 1))).max() < 8
    )  # of 255; sampling noise is about 3


def test_render_flush_bodies_keep_their_boxes(frame):
    assert np.allclose(frame[1][1], [22, 44, 38, 56], atol=0.1)
    assert np.allclose(frame[1][3][1::2], [40, 80], atol=0.1)


def cast_rays(mesh, origins, direction):
    """Return each ray's distances to the triangles that face it, sorted, with inf for a miss."""
    corners = mesh.vertices[mesh.triangles].astype(float)
    edges = corners[:, 1:] - corners[:, :1]
    is_facing = trimesh.unitize(np.cross(edges[:, 0], edges[:, 1])) @ direction < -0.5
    corners, edges = corners[is_facing], edges[is_facing]
    systems = np.concatenate([edges, np.broadcast_to(-direction, (len(edges), 1, 3))], axis=1)
    u, v, distances = np.vecmat(origins[:, None] - corners[:, 0], np.linalg.inv(systems)).T
    return np.sort(np.where((u >= 0) & (v >= 0) & (u + v <= 1), distances, np.inf).T, axis=1)


@pytest.mark.parametrize("seed", range(6))
def test_repair_random_flush_boxes_leaves_no_coincident_hits(load, seed):
    rng = np.random.default_rng(seed)
    matrices = []
    for _ in range(12):
        size = rng.uniform(0.1, 0.6, 3) * [rng.choice([-1, 1]), 1, 1]  # some are mirrored
        centre = [*rng.uniform(0.2, 0.8, 2), -size[2] / 2]
        matrices.append(TILT @ translation_matrix(centre) @ np.diag([*size, 1]))
    box = trimesh.creation.box()
    y_up = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    if seed % 2:
        parts = [(str(index), None, box, y_up @ m) for index, m in enumerate(matrices)]
        model = load("a.glb", samples.build_assembly_glb(parts))
    else:
        bodies = trimesh.util.concatenate([box.copy().apply_transform(m) for m in matrices])
        model = load("a.stl", bodies.export(file_type="stl"))
    origins = trimesh.transform_points(np.c_[rng.random((2000, 2)), np.ones(2000)], TILT)
    distances = cast_rays(model.mesh, origins, -TILT[:3, 2])
    overlaps = distances[np.isfinite(distances[:, 1])]
    assert len(overlaps) > 200
    assert (overlaps[:, 1] - overlaps[:, 0]).min() > 1e-5
    assert abs(distances[np.isfinite(distances)] - 1).max() < 2e-3


def test_repair_bodies_that_only_touch_are_not_moved(load):
    ring = trimesh.creation.annulus(0.3, 0.5, 0.2)
    parts = [
        ("ring", None, ring, TILT),
        ("pin", None, trimesh.creation.cylinder(0.3, 0.2), TILT),
        ("lid", None, ring, TILT @ translation_matrix([0, 0, 0.2])),
    ]
    model = load("a.glb", samples.build_assembly_glb(parts))
    assert not [problem for problem in model.problems if "coplanar" in problem]


def test_reduction_keeps_flush_faces_separated(load):
    tops = [build_box((0, 0, 0), (1, 1, 1)), build_box((0.2, 0.2, 0.5), (0.8, 0.8, 1))]
    content = trimesh.util.concatenate(tops).subdivide().subdivide().export(file_type="stl")
    model = load("a.stl", content, max_triangles=100)
    assert "Repaired: 1 faces that overlapped coplanar ones were inset." in model.problems
    [distances] = cast_rays(model.mesh, np.array([[0.43, 0.52, 2]]), np.array([0, 0, -1]))
    assert distances[:2] == pytest.approx([1, 1.0001], abs=1e-5)


def test_repair_cavity_keeps_facing_inward(load):
    cavity, inverted_solid = build_box((1, 1, 1), (2, 2, 2)), build_box((5, 0, 0), (7, 1, 1))
    cavity.invert()
    inverted_solid.invert()
    bodies = trimesh.util.concatenate([build_box((0, 0, 0), (3, 3, 3)), cavity, inverted_solid])
    mesh = load("a.stl", bodies.export(file_type="stl")).mesh
    assert trimesh.Trimesh(mesh.vertices, mesh.triangles).volume == pytest.approx(27 - 1 + 2)
