"""The committed CAD models, read back with trimesh and yourdfpy."""

import io
import itertools
from functools import cache

import numpy as np
import pytest
import shapely
import trimesh
import yourdfpy
from numpy.typing import NDArray

from cad_models.build import MODEL_DIR, build_files

Points = NDArray[np.float64]

Z_UP_FROM_GLTF = np.array([[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]], dtype=float)
# The placements that cad_models/README.md documents.
CELL_FROM_BASE = np.array([[0, 1, 0, 0], [-1, 0, 0, 0.45], [0, 0, 1, 0.8], [0, 0, 0, 1]])
CUBE_TOP_Z = 0.8 + 0.014 + 0.002 + 0.030


@pytest.fixture
def robot() -> yourdfpy.URDF:
    return yourdfpy.URDF.load(str(MODEL_DIR / "srx611.urdf"), load_meshes=False)


def load_scene(contents: bytes, name: str) -> trimesh.Scene:
    return trimesh.load_scene(io.BytesIO(contents), file_type=name.rpartition(".")[2])


@cache
def load_part_vertices(name: str) -> list[Points]:
    """Return one `(n, 3)` array for each part of a committed GLB file, Z up."""
    scene = load_scene((MODEL_DIR / name).read_bytes(), name)
    return [
        trimesh.transform_points(scene.geometry[mesh].vertices, Z_UP_FROM_GLTF @ pose)
        for pose, mesh in (scene.graph[node] for node in scene.graph.nodes_geometry)
    ]


def get_link_vertices(robot: yourdfpy.URDF, *links: str) -> Points:
    """Return the vertices of `links` in the cell's frame, at the robot's current pose."""
    return np.vstack(
        [
            trimesh.transform_points(vertices, CELL_FROM_BASE @ robot.get_transform(link))
            for link in links
            for vertices in load_part_vertices(
                robot.link_map[link].visuals[0].geometry.mesh.filename
            )
        ]
    )


def summarise_geometry(scene: trimesh.Scene) -> dict[str, Points]:
    """Return each part's pose, bounds and area, which are independent of the triangulation."""
    sizes = {name: [*mesh.bounds.flat, mesh.area**0.5] for name, mesh in scene.geometry.items()}
    return {
        node: np.append(scene.graph[node][0], sizes[scene.graph[node][1]])
        for node in scene.graph.nodes_geometry
    }


def test_build_files_matches_committed_files() -> None:
    built = build_files()
    committed_names = {path.relative_to(MODEL_DIR).as_posix() for path in MODEL_DIR.rglob("*.*")}
    assert committed_names == set(built)
    assert (MODEL_DIR / "srx611.urdf").read_text() == built.pop("srx611.urdf").decode()
    for name, contents in built.items():
        expected = summarise_geometry(load_scene(contents, name))
        committed = summarise_geometry(load_scene((MODEL_DIR / name).read_bytes(), name))
        assert committed.keys() == expected.keys(), name
        np.testing.assert_allclose(
            [committed[node] for node in expected],
            list(expected.values()),
            atol=1e-5,
            err_msg=f"{name} is stale: run `python -m cad_models.build`",
        )


def test_cell_has_over_1500_parts_and_few_meshes() -> None:
    scene = load_scene((MODEL_DIR / "cell.glb").read_bytes(), "cell.glb")
    assert len(scene.graph.nodes_geometry) > 1500
    assert len(scene.geometry) <= 120


def test_cube_is_30_mm_with_origin_at_bottom_centre() -> None:
    cube = trimesh.load_mesh(MODEL_DIR / "cube.stl")
    np.testing.assert_allclose(cube.bounds, [[-15, -15, 0], [15, 15, 30]], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "length_y", "height"),
    [("pallet.glb", 0.2, 0.0158), ("seat.glb", 0.042, 0.007)]
    + [(f"digit_{value}.glb", 0.026, 0.0006) for value in range(1, 5)],
)
def test_model_origin_is_at_bottom_centre(name: str, length_y: float, height: float) -> None:
    vertices = np.vstack(load_part_vertices(name))
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    np.testing.assert_allclose(low, [-high[0], -length_y / 2, 0], atol=2e-5)
    np.testing.assert_allclose(high[1:], [length_y / 2, height], atol=2e-5)


def test_arm_links_are_350_and_250_mm_along_x(robot: yourdfpy.URDF) -> None:
    np.testing.assert_allclose(robot.get_transform("outer_arm")[:2, 3], [0.35, 0])
    np.testing.assert_allclose(robot.get_transform("gripper")[:2, 3], [0.60, 0])


@pytest.mark.parametrize(
    ("name", "kind", "limits"),
    [
        ("axis_1", "revolute", np.radians([-110, 110])),
        ("axis_2", "revolute", np.radians([-150, 150])),
        ("axis_z", "prismatic", [0, 0.15]),
        ("axis_r", "revolute", np.radians([-360, 360])),
    ],
)
def test_joint_limits_match_paper(
    robot: yourdfpy.URDF, name: str, kind: str, limits: Points
) -> None:
    joint = robot.joint_map[name]
    assert joint.type == kind
    np.testing.assert_allclose([joint.limit.lower, joint.limit.upper], limits)


def test_finger_joints_open_symmetrically(robot: yourdfpy.URDF) -> None:
    robot.update_cfg({"finger_left": 0.005})
    assert robot.get_transform("left_finger", "gripper")[1, 3] == pytest.approx(0.019)
    assert robot.get_transform("right_finger", "gripper")[1, 3] == pytest.approx(-0.019)


def test_gripper_when_lowered_clears_cubes_cell_and_base(robot: yourdfpy.URDF) -> None:
    robot.update_cfg({"axis_z": 0.15, "finger_left": 0.005})
    tool = get_link_vertices(robot, "quill", "gripper", "left_finger", "right_finger")
    fingertip_z = tool[:, 2].min()
    assert CUBE_TOP_Z < fingertip_z < CUBE_TOP_Z + 0.01

    def get_tool_axis() -> Points:
        return np.array(CELL_FROM_BASE @ robot.get_transform("gripper"))[:2, 3]

    tool_radius = np.linalg.norm(tool[:, :2] - get_tool_axis(), axis=1).max()
    static = load_part_vertices("cell.glb") + [
        trimesh.transform_points(part, CELL_FROM_BASE)
        for part in load_part_vertices("srx611/base.glb")
    ]
    obstacles = shapely.union_all(
        [
            shapely.multipoints(part[:, :2]).convex_hull
            for part in static
            if part[:, 2].max() > fingertip_z
        ]
    )
    for shoulder, elbow in itertools.product(range(-110, 111, 5), range(-150, 151, 10)):
        robot.update_cfg({"axis_1": np.radians(shoulder), "axis_2": np.radians(elbow)})
        assert obstacles.distance(shapely.Point(get_tool_axis())) > tool_radius, (shoulder, elbow)
