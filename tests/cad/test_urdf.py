import re

import numpy as np
import pytest
import trimesh
import yourdfpy
from PIL import Image
from scipy.spatial.transform import Rotation

from synth import SynthError
from synth.cad.conversion import compute_combined_digest
from synth.sampling.object_group import collect_vertices
from tests.cad import samples
from tests.cad.gltf_files import GltfWriter
from tests.support import create_converted_job, read_images, render_scene, write_scene

ROBOT = """<?xml version="1.0"?>
<robot name="r">
  <material name="red"><color rgba="1 0 0 1"/></material>
  <joint name="wrist" type="continuous">
    <parent link="slider"/><child link="hand"/><origin xyz="0 0 .2"/><axis xyz="0 1 0"/>
  </joint>
  <link name="base"><visual><geometry><box size=".2 .3 .1"/></geometry>
    <material name="red"/></visual></link>
  <link name="arm"><visual><origin xyz=".1 0 0" rpy=".3 .2 .1"/>
    <geometry><mesh filename="package://robot/meshes/arm.stl" scale=".001 .002 .001"/></geometry>
  </visual></link>
  <link name="slider"><visual><geometry><cylinder radius=".02" length=".3"/></geometry></visual>
  </link>
  <link name="hand"><visual><geometry><sphere radius=".05"/></geometry></visual></link>
  <link name="twin"><visual><geometry><box size=".1 .02 .04"/></geometry></visual></link>
  <joint name="shoulder" type="revolute">
    <parent link="base"/><child link="arm"/><origin xyz="0 .1 .2" rpy="0 .4 1"/>
    <axis xyz="0 0 -1"/><limit lower="-1" upper=".5" effort="1" velocity="1"/>
  </joint>
  <joint name="lift" type="prismatic">
    <parent link="arm"/><child link="slider"/><origin xyz=".3 0 0"/><axis xyz="0 0 1"/>
    <limit lower="0" upper=".15" effort="1" velocity="1"/>
  </joint>
  <joint name="follower" type="revolute">
    <parent link="hand"/><child link="twin"/><limit lower="-9" upper="9" effort="1" velocity="1"/>
    <mimic joint="lift" multiplier="-4" offset=".2"/>
  </joint>
</robot>
"""


def write_robot_scene(directory, text=ROBOT, **keys):
    for name in ("meshes", "urdf"):
        (directory / "robot-main" / name).mkdir(parents=True)
    trimesh.creation.box([300, 20, 50]).export(directory / "robot-main/meshes/arm.stl")
    (directory / "robot-main/urdf/r.urdf").write_text(text)
    entry = {"class": "robot", "model": "robot-main/urdf/r.urdf", "position": [0, 0, 0]}
    return write_scene(directory, [entry | keys])


def test_urdf_sampled_poses_are_within_limits_and_match_yourdfpy(tmp_path):
    job = create_converted_job(write_robot_scene(tmp_path))
    arm = str(tmp_path / "robot-main/meshes/arm.stl")
    reference = yourdfpy.URDF.load(
        tmp_path / "robot-main/urdf/r.urdf", filename_handler=lambda fname: arm
    )
    joint_values = []
    for frame in map(job.sample_frame, range(40)):
        joints = frame.instances[0].joints
        joint_values.append([joints["shoulder"], joints["lift"]])
        reference.update_cfg({n: v if n == "lift" else np.radians(v) for n, v in joints.items()})
        points = collect_vertices(frame.placements)
        expected = reference.scene.to_mesh().bounds
        assert np.allclose([points.min(axis=0), points.max(axis=0)], expected, atol=1e-3)
    fractions = (np.array(joint_values) - [np.degrees(-1), 0]) / [np.degrees(1.5), 0.15]
    assert fractions.min() >= 0 and fractions.max() <= 1 and (np.ptp(fractions, axis=0) > 0.8).all()
    assert frame.placements[0].material_override.rgb == (1, 0, 0)


def test_urdf_joints_with_scene_ranges_stay_within_them(tmp_path):
    job = create_converted_job(
        write_robot_scene(tmp_path, joints={"shoulder": 10, "lift": [0.1, 0.11]})
    )
    for joints in (job.sample_frame(index).instances[0].joints for index in range(10)):
        assert joints["shoulder"] == 10 and 0.1 <= joints["lift"] <= 0.11


@pytest.mark.parametrize(
    ("text", "joints", "message"),
    [
        (ROBOT, {"sholder": 1}, "Did you mean 'shoulder'"),
        (ROBOT, {"shoulder": 90}, "within -57.3 to 28.65 degrees"),
        (ROBOT[:400], {}, "not a usable URDF"),
        (ROBOT.replace("0 .1 .2", "0,1 0 2"), {}, "should hold 3 number"),
        (ROBOT.replace('<parent link="arm"/>', '<parent link="hand"/>'), {}, "one tree"),
        (ROBOT.replace("arm.stl", "gone.stl"), {}, "gone.stl does not exist"),
    ],
    ids=["name", "limit", "cut", "comma", "loop", "mesh"],
)
def test_urdf_invalid_file_or_joint_range_names_the_cause(tmp_path, text, joints, message):
    with pytest.raises(SynthError, match=message):
        create_converted_job(write_robot_scene(tmp_path, text, joints=joints))


def test_urdf_collada_mesh_follows_ros_conventions(load, tmp_path):
    asset = '<unit meter="0.01"/><up_axis>Y_UP</up_axis>'
    (tmp_path / "m.dae").write_text(
        samples.build_dae(samples.U_POINTS, samples.build_polylist(range(8)), asset)
    )
    model = load(
        "r.urdf",
        '<robot><link name="a"><visual><geometry><mesh filename="M.DAE"/></geometry>'
        '<material name="m"><color rgba="1 0 0 1"/></material></visual></link></robot>',
    )
    assert model.extents_m == pytest.approx([0.03, 0.03, 0])
    assert model.colours == ["#339966"]


BAR = '<geometry><box size=".4 .1 .2"/></geometry>'
TEXTURE = '<material name="print"><texture filename="package://robot/print.png"/></material>'


def write_robot(visual, extra="", attributes=""):
    return f'<robot{attributes}>{extra}<link name="a"><visual>{visual}</visual></link></robot>'


def write_joint(body, joint_type="fixed"):
    ends = '<parent link="b"/><child link="a"/>'
    return f'<link name="b"/><joint name="j" type="{joint_type}">{ends}{body}</joint>'


@pytest.mark.parametrize("seed", range(3))
def test_urdf_quaternion_origin_equals_its_rpy(load, seed):
    rotation = Rotation.random(rng=seed)
    extents = []
    for name, values in (("rpy", rotation.as_euler("xyz")), ("quat_xyzw", 2 * rotation.as_quat())):
        origin = f'<origin {name}="{" ".join(map(str, values))}"/>'
        robot = write_robot(origin + BAR, write_joint(origin), ' version="1.1"')
        extents.append(load("r.urdf", robot).extents_m)
    expected = abs((rotation * rotation).as_matrix()) @ [0.4, 0.1, 0.2]
    assert np.allclose(extents, expected)


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        ('<origin quat_xyzw="0 0 0 0"/>', "length of 0"),
        ('<origin quat_xyzw="0 0 1"/>', "4 number"),
        ('<origin rpy="0 0 1" quat_xyzw="0 0 0 1"/>', "a different rotation"),
    ],
)
def test_urdf_invalid_quaternion_is_refused(load, origin, message):
    with pytest.raises(SynthError, match=message):
        load("r.urdf", write_robot(origin + BAR))


@pytest.mark.parametrize("length", [0, 0.3])
def test_urdf_capsule_has_its_size_and_area(load, length):
    capsule = f'<geometry><capsule radius=".1" length="{length}"/></geometry>'
    model = load("r.urdf", write_robot(capsule, attributes=' xmlns="http://www.ros.org"'))
    assert model.extents_m == pytest.approx([0.2, 0.2, 0.2 + length])
    assert model.area_m2 == pytest.approx(np.pi * (0.04 + 0.2 * length), rel=3e-3)
    assert trimesh.Trimesh(model.mesh.vertices, model.mesh.triangles).is_volume
    assert not model.problems[1:]  # the first says that it has no colour


def test_urdf_texture_renders_on_meshes_and_primitives(tmp_path):
    pixels = np.array([[(220, 30, 30)] * 8] * 4 + [[(20, 60, 220)] * 8] * 4, np.uint8)
    Image.fromarray(pixels).save(tmp_path / "print.png")
    # The OBJ file's own UVs turn the image upside down.
    (tmp_path / "plate.obj").write_text(f"{samples.SQUARE}f 1/4 2/3 3/2 4/1\n")
    trimesh.creation.box([0.2, 0.01, 0.2]).export(tmp_path / "plate.stl")
    shapes = [
        '<mesh filename="plate.obj" scale=".5 1 1"/>',
        '<mesh filename="plate.stl" scale=".5 1 1"/>',
        '<box size=".1 .01 .2"/>',
        '<cylinder radius=".05" length=".2"/>',
        '<capsule radius=".05" length=".1"/>',
        '<sphere radius=".06"/>',
    ]
    positions = np.linspace(-0.3, 0.3, len(shapes))
    visuals = "</visual><visual>".join(
        f'<origin xyz="{x} 0 0"/><geometry>{shape}</geometry><material name="print"/>'
        for x, shape in zip(positions, shapes, strict=True)
    )
    (tmp_path / "r.urdf").write_text(write_robot(visuals, TEXTURE))
    entry = {"class": "robot", "model": "r.urdf", "position": [0, 1, 0]}
    [image] = read_images(render_scene(tmp_path, [entry]))
    columns = np.rint(80 + 200 * positions).astype(int)
    assert image[53, columns].argmax(axis=1).tolist() == [2, 0, 0, 0, 0, 0]
    assert image[67, columns].argmax(axis=1).tolist() == [0, 2, 2, 2, 2, 2]


def write_triangle_files():
    points, uvs = np.eye(3), np.array([[0.25, 0.25], [0.5, 0.25], [0.25, 0.75]])
    writer = GltfWriter()
    attributes = {"POSITION": points, "TEXCOORD_0": uvs * [1, -1] + [0, 1]}
    writer.add_mesh_node(writer.add_plain_primitive([0, 1, 2], attributes))
    rows = "".join(f"{x} {y} {z} {u} {v}\n" for x, y, z, u, v in np.c_[points, uvs])
    visual = trimesh.visual.TextureVisuals(uvs)
    collada = trimesh.Trimesh(points, [[0, 1, 2]], visual=visual).export(file_type="dae").decode()
    return uvs, {
        "m.glb": writer.to_glb(),
        "m.ply": samples.build_ply(rows, "3 0 1 2\n", "s,t").encode(),
        "m.dae": re.sub(r"(?s)<bind_material>.*</bind_material>", "", collada).encode(),
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning:collada")
@pytest.mark.parametrize("name", ["m.glb", "m.ply", "m.dae"])
def test_urdf_texture_uses_the_mesh_files_uvs(load, tmp_path, name):
    uvs, files = write_triangle_files()
    (tmp_path / name).write_bytes(files[name])
    (tmp_path / "print.png").write_bytes(samples.png())
    model = load("r.urdf", write_robot(f'<geometry><mesh filename="{name}"/></geometry>{TEXTURE}'))
    assert (model.textures, model.colourless) == (["print.png"], False)
    assert np.allclose(model.mesh.read_array("uvs"), uvs)


def test_urdf_edited_texture_is_converted_again_under_the_same_digest(load, tmp_path):
    robot = write_robot(BAR + TEXTURE)
    assert load("r.urdf", robot).missing_textures == ["print.png"]
    for rgb in ((1, 2, 3), (4, 5, 6)):
        (tmp_path / "print.png").write_bytes(samples.png(rgb))
        model = load("r.urdf")
        assert model.mesh.read_array(model.mesh.materials[0].texture).tobytes() == samples.png(rgb)
        assert model.digest == compute_combined_digest([robot.encode(), b"box"])


@pytest.mark.parametrize(
    ("visual", "extra", "warning"),
    [
        (BAR, write_joint("", "planar"), "'j' of type 'planar' stays at its origin"),
        (f'<origin quat="1 0 0 0"/>{BAR}', "", "'quat' of <origin> is not URDF"),
        (BAR * 2, "", "uses only its first geometry"),
        (f'{BAR}<material name="red"/>', "", "'red' has no <color> or <texture>"),
        (BAR, '<include filename="arm.urdf"/>', "robot/include is not URDF"),
        (BAR + TEXTURE.replace("><", '><color rgba="1 0 0 1"/><', 1), "", "<color> is used"),
    ],
    ids=["joint", "attribute", "geometry", "material", "include", "texture"],
)
def test_urdf_ignored_content_is_reported(load, visual, extra, warning):
    problems = load("r.urdf", write_robot(visual, extra)).problems
    assert any(warning in problem for problem in problems)
