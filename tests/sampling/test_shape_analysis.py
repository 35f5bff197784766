import numpy as np
import pytest
import trimesh
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

from synth.core.frame_spec import MaterialOverride, Placement
from synth.core.mesh import Mesh, MeshMaterial
from synth.sampling.shape_analysis import RigidBody, ShapeDescriptor, ShapeIndex


def test_resting_rotation_of_random_body_is_stable():
    rng = np.random.default_rng(0)
    for _ in range(100):
        points = rng.normal(size=(rng.integers(4, 80), 3)) * np.exp(rng.uniform(-2, 2, 3))
        body = RigidBody(points, points.mean(axis=0), 1)
        down = Rotation.random(random_state=rng).apply([0, 0, 1])
        rotated = (points - body.centre) @ body.compute_resting_rotation(down)[:3, :3].T
        height = -rotated[:, 2].min()
        contacts = rotated[rotated[:, 2] < 1e-7 - height, :2]
        assert Delaunay(contacts).find_simplex([0, 0], tol=1e-4) >= 0
        assert height <= ((points - body.centre) @ down).max() + 1e-9


def test_resting_rotation_of_plank_or_sheet_is_horizontal():
    downs = Rotation.random(300, random_state=0).apply([0, 0, 1])
    for thickness, min_fraction in ((0.1, 0.8), (0, 1)):
        body = RigidBody(
            trimesh.creation.box((2, 1, 1)).vertices * (1, 1, thickness), np.zeros(3), 1
        )
        ups = abs(np.array([body.compute_resting_rotation(down)[2, :3] for down in downs]))
        assert ups.max(axis=1) == pytest.approx(1)
        assert (ups[:, 2] > 0.5).mean() >= min_fraction


def test_shape_index_under_scale_and_rotation_matches_only_the_same_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNTH_CACHE", str(tmp_path))
    rng, make = np.random.default_rng(0), trimesh.creation
    shapes = {
        "cube": make.box(),
        "plank": make.box((9, 1, 0.3)),
        "ball": make.icosphere(2),
        "cone": make.cone(1, 2),
        "cage": make.box().difference(make.box((0.8, 0.8, 2))),
    }

    def compute_descriptor(name, pose):
        mesh = Mesh(name)
        arrays = {"vertices": shapes[name].vertices.astype("f4"), "triangles": shapes[name].faces}
        mesh.path.parent.mkdir(parents=True, exist_ok=True)
        Mesh.save(mesh.path, arrays, [MeshMaterial()])
        return ShapeDescriptor.from_placements([Placement(mesh, pose, MaterialOverride(), 2)])

    for name in shapes:
        shape_index = ShapeIndex([compute_descriptor(name, np.eye(4))])
        for other in shapes:
            pose = np.eye(4) + np.eye(4, k=3) * 7
            rotation = Rotation.random(random_state=rng).as_matrix()
            pose[:3, :3] = rotation * (1, 1.3, 0.9) * rng.uniform(0.01, 50)
            assert shape_index.contains_similar(compute_descriptor(other, pose), np.eye(3)) == (
                name == other
            ), other
