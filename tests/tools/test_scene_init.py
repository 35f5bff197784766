"""`synth init` and `synth inspect` on a directory of CAD exports."""

import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner

import synth
from synth.cad.inspection import ShapeSignature
from synth.cli import main
from synth.scene.loader import load_scene
from synth.tools.scene_init import make_class_names
from tests.cad import samples
from tests.support import create_converted_job

CALIBRATION = """image_width: 320
image_height: 240
camera_matrix: {rows: 3, cols: 3, data: [300, 0, 160, 0, 300, 120, 0, 0, 1]}
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job") / "parts"
    (directory / "robot").mkdir(parents=True)
    washer = trimesh.creation.annulus(4, 8, 2)
    washer.export(directory / "washer 8.STL", file_type="stl")
    washer.export(directory / "washer 8.ply")
    washer.apply_scale(1.5).export(directory / "washer_12.stl")
    trimesh.creation.box([0.02, 0.09, 0.04]).export(directory / "no #1.glb")
    (directory / "010.obj").write_text(f"mtllib 010.mtl\n{samples.SQUARE}usemtl t\nf 1/1 2/2 3/3\n")
    (directory / "010.mtl").write_text("newmtl t\nmap_Kd t.png\n")
    (directory / "t.png").write_bytes(samples.png())
    trimesh.creation.box([0.1, 0.1, 0.1]).export(directory / "robot/link.stl")
    (directory / "robot/arm.urdf").write_text(
        '<robot><link name="a"><visual><geometry><mesh filename="link.stl"/></geometry></visual>'
        "</link></robot>"
    )
    for name in ("washer_12.SLDPRT", "gear.ipt", "._washer_12.stl", "notes.txt"):
        (directory / name).write_text("x")
    return directory


def run_command(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


def test_init_with_model_directory_writes_valid_scene(parts, tmp_path):
    result = run_command("init", *sorted(parts.iterdir()), "--out", tmp_path / "s.yaml")
    assert result.exit_code == 0, result.output
    job, text = create_converted_job(tmp_path / "s.yaml"), (tmp_path / "s.yaml").read_text()
    assert job.scene.class_names == ["010", "no #1", "arm", "washer 8", "washer_12"]
    assert [entry.units for entry in job.scene.objects] == ["m", None, None, "mm", "mm"]
    assert "units: mm  # a guess, which makes it 16 x 16 x 2 mm" in text
    assert "up: y  # a guess" in text and "position" not in text and "count" not in text
    assert any(job.sample_frame(index).instances for index in range(5))
    for fragment in (
        "washer 8, washer_12 differ only in size",
        "--distance",
        "gear.ipt is an Inventor file",
        "washer 8.ply is left out",
        "synth match",
    ):
        assert fragment in result.output
    assert "SLDPRT" not in result.output
    assert "differ only in size" in text and "No colour" not in text


def test_init_with_options_and_patterns_writes_them_to_scene(parts, tmp_path):
    (tmp_path / "lens.yaml").write_text(CALIBRATION)
    result = synth.init(
        [parts / "*_12.stl", parts / "*.glb"],
        tmp_path / "s.yaml",
        units="Inches",
        distance=(0.4, 0.8),
        camera=tmp_path / "lens.yaml",
    )
    scene = load_scene(result.scene)
    assert [entry.units for entry in scene.objects] == ["in", None]
    assert (scene.camera.orbit.radius, scene.camera.pinhole.fx) == ((0.4, 0.8), 300)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gear.ipt"], "Export > CAD Format > STEP"),
        (["notes.txt"], "no model file"),
        (["gone/*"], "does not exist"),
        (["010.obj", "--units", "mn"], "no such unit"),
        (["010.obj", "--distance", 2, 1], "--distance"),
        (["010.obj", "--out", "010.mtl"], "already exists"),
    ],
)
def test_init_with_invalid_argument_fails_and_writes_nothing(
    parts, monkeypatch, arguments, message
):
    monkeypatch.chdir(parts)
    result = run_command("init", *arguments)
    assert result.exit_code == 1 and message in result.output
    assert not Path("scene.yaml").exists() and Path("010.mtl").read_text().startswith("newmtl")


def test_inspect_command_lists_size_parts_and_problems(parts):
    inspection = json.loads(
        run_command("inspect", parts / "010.obj", "--units", "cm", "--json").stdout
    )
    assert inspection["extents_m"] == pytest.approx([0.002, 0, 0.002])
    assert (inspection["area_m2"], inspection["textures"]) == (pytest.approx(2e-6), ["t.png"])
    text = run_command("inspect", parts / "washer_12.stl").output
    assert all(
        fragment in text for fragment in ("24 x 24 x 3 mm", "mm (a guess)", "body", "no colour")
    )


def test_make_class_names_with_equal_stems_returns_unique_names():
    paths = [
        Path(name) for name in ("a/model.dae", "b/Model.dae", "b/nut.stl", "b/nut.obj", "c.off")
    ]
    assert make_class_names(paths) == ["model_a", "Model_b", "nut_stl", "nut_obj", "c"]


@pytest.mark.parametrize("seed", range(5))
def test_shape_signature_is_invariant_to_scale_rotation_and_tessellation(seed):
    rng = np.random.default_rng(seed)
    extents = rng.uniform(1, 3, 3)
    part, other = trimesh.creation.box(extents), trimesh.creation.box(extents * [1.3, 1, 1])
    transformed = part.subdivide().apply_scale(rng.uniform(1.1, 9))
    transformed.apply_transform(trimesh.transformations.random_rotation_matrix(rng.random(3)))
    first, scaled, stretched = (
        ShapeSignature.from_meshes([(mesh.vertices, mesh.faces)])
        for mesh in (part, transformed, other)
    )
    assert first.has_same_shape(scaled) and not first.has_same_size(scaled)
    assert not first.has_same_shape(stretched)
