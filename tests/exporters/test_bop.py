"""BOP and keypoints, on real renders: the exported geometry must match the image."""

import json
import shutil

import numpy as np
import pytest
import shapely
import trimesh
import yaml
from PIL import Image

import synth
from synth.dataset.records import parse_verified_record, serialise_record
from synth.exporters.bop_models import compute_diameter

SCENE = """
frames: 5
environment: plain
objects:
  - class: block
    model: long.stl
    units: mm
    material: {hsv: [0, 1, 1]}
    position: [-0.1, 0.05, 0]
    rotation: [[0, 90], [0, 90], [0, 90]]
    keypoints: {Left_end: [0.01, 0, 0], right_end: [0.07, 0, 0], top: [0.04, 0, 0.015]}
  - class: block
    model: short.stl
    units: mm
    position: [0.185, 0, 0]
    keypoints: {top: [-0.015, 0, 0.01]}
  - {class: hinge, model: hinge.urdf, position: [0.03, -0.04, 0]}
  - {model: short.stl, units: mm, position: [-0.07, 0.02, 0.08]}
camera:
  resolution: [200, 150]
  intrinsics: {fx: 260, fy: 240, cx: 95, cy: 80}
  position: [0, -0.15, 0.42]
  look_at: [0, 0, 0]
"""
HINGE = """
<robot name="hinge">
  <link name="a"><visual><geometry><box size="0.06 0.03 0.01"/></geometry></visual></link>
  <link name="b"><visual><origin xyz="0 0 0.012"/>
    <geometry><mesh filename="long.stl" scale="0.001 -0.0005 0.0004"/></geometry></visual></link>
  <joint name="turn" type="revolute"><parent link="a"/><child link="b"/><axis xyz="0 0 1"/>
    <limit lower="-1.5" upper="1.5"/></joint>
</robot>
"""


@pytest.fixture(scope="module")
def render_directory(tmp_path_factory):
    """Render two models of one class, one off its origin and one truncated, and a jointed part."""
    directory = tmp_path_factory.mktemp("render")
    trimesh.creation.box(bounds=[[10, -10, -15], [70, 10, 15]]).export(directory / "long.stl")
    trimesh.creation.box([30, 30, 20]).export(directory / "short.stl")
    (directory / "hinge.urdf").write_text(HINGE)
    (directory / "scene.yaml").write_text(SCENE)
    synth.render(directory / "scene.yaml", directory / "data", depth=True, seed=3)
    synth.export(directory / "data", directory / "bop", format="bop")
    return directory


def read_json(path):
    return json.loads(path.read_text())


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def iter_posed_meshes(output_directory):
    """Yield each object's mesh in the camera frame, intrinsics, masks, depth and info."""
    for scene in output_directory.glob("*/0*"):
        cameras, infos = (
            read_json(scene / "scene_camera.json"),
            read_json(scene / "scene_gt_info.json"),
        )
        for key, poses in read_json(scene / "scene_gt.json").items():
            stem = f"{int(key):06d}"
            assert (scene / f"rgb/{stem}.png").exists()
            depth_mm = read_pixels(scene / f"depth/{stem}.png") * cameras[key]["depth_scale"]
            for index, pose in enumerate(poses):
                mesh = trimesh.load(
                    output_directory / f"models/obj_{pose['obj_id']:06d}.ply", process=False
                )
                rotation = np.reshape(pose["cam_R_m2c"], (3, 3))
                assert rotation @ rotation.T == pytest.approx(np.eye(3), abs=1e-6)
                assert np.linalg.det(rotation) > 0
                mesh.vertices = mesh.vertices @ rotation.T + pose["cam_t_m2c"]
                amodal_mask, visible_mask = (
                    read_pixels(scene / f"{kind}/{stem}_{index:06d}.png") == 255
                    for kind in ("mask", "mask_visib")
                )
                matrix = np.reshape(cameras[key]["cam_K"], (3, 3))
                yield mesh, matrix, amodal_mask, visible_mask, depth_mm, infos[key][index]


def test_export_bop_projected_models_match_masks(render_directory):
    fractions = []
    for mesh, matrix, amodal_mask, visible_mask, _, info in iter_posed_meshes(
        render_directory / "bop"
    ):
        projected = mesh.vertices @ matrix.T
        outline = shapely.MultiPoint(projected[:, :2] / projected[:, 2:]).convex_hull
        rows, columns = np.mgrid[-150:300, -200:400]
        inside = shapely.contains_xy(outline, columns, rows)
        assert (inside[150:300, 200:400] != amodal_mask).sum() <= 3
        assert amodal_mask[visible_mask].all()
        assert info["px_count_all"] == pytest.approx(inside.sum(), abs=3)
        assert (info["px_count_valid"], info["px_count_visib"]) == (
            pytest.approx(amodal_mask.sum(), abs=3),
            visible_mask.sum(),
        )
        box = (
            columns[inside].min(),
            rows[inside].min(),
            np.ptp(columns[inside]),
            np.ptp(rows[inside]),
        )
        assert info["bbox_obj"] == pytest.approx(np.add(box, [0, 0, 1, 1]), abs=1)
        fractions.append(info["visib_fract"])
    assert len(fractions) == 5 * 4
    assert min(fractions) < 0.8 < 0.99 < max(fractions)


@pytest.mark.parametrize("source", ["primitives", pytest.param("scara", marks=pytest.mark.slow)])
def test_export_bop_depth_in_mask_lies_on_posed_model(
    render_directory, scara_dataset, tmp_path, source
):
    output_directory = render_directory / "bop"
    if source == "scara":
        output_directory = synth.export(scara_dataset, tmp_path, format="bop").folder
        classes = [
            description["class"]
            for description in read_json(output_directory / "objects.json").values()
        ]
        assert classes == read_json(scara_dataset / "synth.json")["classes"]
    errors_mm = []
    for mesh, matrix, _, visible_mask, depth_mm, _ in iter_posed_meshes(output_directory):
        rows, columns = (
            coordinates[:: visible_mask.sum() // 8 + 1] for coordinates in np.nonzero(visible_mask)
        )
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(matrix).T
        errors_mm += list(mesh.nearest.on_surface(rays * depth_mm[rows, columns, None])[1])
    assert np.quantile(errors_mm, 0.97) < 0.1


def test_export_bop_writes_each_rigid_shape_in_millimetres(render_directory):
    objects, infos = (
        read_json(render_directory / "bop/objects.json"),
        read_json(render_directory / "bop/models/models_info.json"),
    )
    assert [(description["class"], description["is_part"]) for description in objects.values()] == [
        ("block", False),
        ("hinge", True),
        ("block", False),
        ("hinge", True),
    ]
    assert objects["1"]["centre_mm"] == pytest.approx([40, 0, 0], abs=1e-3)
    assert list(infos["1"].values()) == pytest.approx([70, -30, -10, -15, 60, 20, 30], abs=1e-3)
    meshes = [trimesh.load(path) for path in sorted(render_directory.glob("bop/models/*.ply"))]
    assert sorted(mesh.volume for mesh in meshes) == pytest.approx(
        [7200, 18000, 18000, 36000], 1e-4
    )
    assert meshes[0].visual.vertex_colors[0].tolist() == [255, 0, 0, 255]


def test_compute_diameter_equals_max_pairwise_distance():
    rng = np.random.default_rng(0)
    for _ in range(10):
        points = rng.normal(size=(200, 3)) * rng.uniform(0.1, 1, 3)
        expected = np.linalg.norm(points[:, None] - points, axis=2).max()
        assert compute_diameter(points) == pytest.approx(expected, rel=0.002)


def test_export_bop_accepts_moved_scene_and_rejects_changed_model(render_directory, tmp_path):
    moved = shutil.copytree(render_directory, tmp_path / "moved")
    manifest = read_json(moved / "data/synth.json") | {"scene_argument": "gone.yaml"}
    (moved / "data/synth.json").write_text(json.dumps(manifest))
    with pytest.raises(synth.SynthError, match=r"gone\.yaml.*--scene"):
        synth.export(moved / "data", tmp_path / "out", format="bop")

    (moved / "scene.yaml").write_text(SCENE.replace("environment: plain", ""))
    result = synth.export(
        moved / "data", tmp_path / "out", format="bop", scene=moved / "scene.yaml"
    )
    poses = "val/000000/scene_gt.json"
    assert read_json(result.folder / poses) == read_json(render_directory / "bop" / poses)

    trimesh.creation.box([30, 30, 21]).export(moved / "short.stl")
    with pytest.raises(synth.SynthError, match=r"content of objects\[1\]\.model"):
        synth.export(moved / "data", tmp_path / "other", format="bop", scene=moved / "scene.yaml")


def test_export_labelled_assembly_part_has_pose_and_keypoints(render_directory, tmp_path):
    scene = render_directory / "parts.yaml"
    scene.write_text(SCENE.replace("hinge.urdf,", "hinge.urdf, parts: {b: {class: leaf}},"))
    data = synth.render(scene, tmp_path / "data", frames=2).folder
    objects = read_json(synth.export(data, tmp_path / "bop", format="bop").folder / "objects.json")
    assert [(description["class"], description["is_part"]) for description in objects.values()][
        2
    ] == ("leaf", False)
    synth.export(data, tmp_path / "pose", format="yolo-pose")
    [leaf] = [row for row in np.loadtxt(tmp_path / "pose/labels/train/000000.txt") if row[0] == 2]
    assert np.flatnonzero(leaf[7::3]).tolist() == list(range(3, 11))


def test_export_yolo_pose_gives_each_keypoint_name_one_slot(render_directory, tmp_path):
    synth.export(render_directory / "data", tmp_path, format="yolo-pose")
    data_config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert data_config["kpt_shape"] == [11, 3]
    assert data_config["kpt_names"][0][:4] == [
        "Left_end",
        "right_end",
        "top",
        "box_left_front_bottom",
    ]
    assert data_config["flip_idx"] == [1, 0, 2, 7, 8, 9, 10, 3, 4, 5, 6]

    rows = np.loadtxt(tmp_path / "labels/train/000000.txt")[:, 5:].reshape(-1, 11, 3)
    used = sorted(np.flatnonzero(row[:, 2]).tolist() for row in rows)
    assert used == [[0, 1, 2], [2], list(range(3, 11))]
    [pose] = [
        pose
        for pose in read_json(render_directory / "bop/train/000000/scene_gt.json")["0"]
        if pose["obj_id"] == 1
    ]
    points = [[-30, 0, 0], [30, 0, 0], [0, 0, 15]] @ np.reshape(pose["cam_R_m2c"], (3, 3)).T
    points += pose["cam_t_m2c"]
    expected = points[:, :2] / points[:, 2:] * [260, 240] + [95.5, 80.5]
    [actual] = [row[:3, :2] * [200, 150] for row in rows if row[0, 2]]
    assert actual == pytest.approx(expected, abs=0.01)


def test_export_bop_with_poses_for_another_origin_names_the_cause(render_directory, tmp_path):
    root = shutil.copytree(render_directory / "data", tmp_path / "data")
    record_path = root / "records/train/000000.json"
    record = parse_verified_record(record_path.read_bytes(), {})
    instance = record["instances"][0]
    instance["bounds_m"] = np.add(instance["bounds_m"], [5000, 0, 0]).tolist()
    contents = {
        kind: (root / kind / f"train/000000{suffix}").read_bytes()
        for kind, suffix in (("labels", ".txt"), ("images", ".png"), ("depth", ".png"))
    }
    record_path.write_bytes(serialise_record(record, contents))
    with pytest.raises(synth.SynthError, match=r"objects\[0\] that is 5000 m.*new origin"):
        synth.export(root, tmp_path / "out", format="bop", scene=render_directory / "scene.yaml")
