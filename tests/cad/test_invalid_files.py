"""Errors for invalid model files name the file and the cause."""

import json

import pytest
import trimesh

import synth
from synth.cad.conversion import ModelFileIndex
from synth.cad.formats import MAX_FILE_BYTES
from tests.cad import samples
from tests.cad.samples import SQUARE, U_POINTS
from tests.support import create_converted_job, write_scene

BALL = trimesh.creation.icosphere(1)
VALID_FILES = {
    "a.stl": BALL.export(file_type="stl"),
    "b.stl": BALL.export(file_type="stl_ascii").encode(),
    "a.ply": BALL.export(file_type="ply"),
    "b.ply": BALL.export(file_type="ply", encoding="ascii"),
    "a.off": BALL.export(file_type="off").encode(),
    "a.glb": BALL.export(file_type="glb"),
    "a.3mf": samples.build_3mf("", [""]),
    "a.dae": samples.build_dae(U_POINTS, samples.build_polylist(range(8))).encode(),
    "a.step": samples.build_step([1, 1, 1], [(0, 0, 0)], (0, 0, 0)).encode(),
}
HUGE_GLTF = {
    "accessors": [{"count": 3_000_000}],
    "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
    "nodes": [{"mesh": 0}] * 26,
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_import_of_truncated_file_is_refused(load, name):
    for fraction in (0.3, 0.9):
        with pytest.raises(synth.SynthError, match=rf"{name} .*xport it again"):
            load(name, VALID_FILES[name][: int(fraction * len(VALID_FILES[name]))])


@pytest.mark.parametrize("name", ["a.fbx", "a.usdz", "a.blend"])
def test_import_of_truncated_blender_export_is_refused(load, exported, name):
    content = (exported / name).read_bytes()
    with pytest.raises(synth.SynthError, match=rf"{name} .*xport it again"):
        load(name, content[: len(content) // 2])


@pytest.mark.parametrize("name", VALID_FILES)
def test_import_with_wrong_suffix_names_the_actual_format(load, name):
    for suffix in (".obj", ".stl", ".step", ".fbx", ".glb"):
        if not name.endswith(suffix):
            with pytest.raises(synth.SynthError, match=rf"x{suffix} is named {suffix}, but is "):
                load(f"x{suffix}", VALID_FILES[name])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.stl", "", "is empty"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\n", "no faces"),
        ("a.obj", f"{SQUARE}f 1 2 3\nf 1 3", "is truncated"),
        ("a.obj", samples.png(), "not a .obj file"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 0 0\nnan 1 0\n3 0 1 2\n", "invalid numbers"),
        ("a.off", "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n", "cannot be read"),
        ("a.ply", "ply\nformat ascii 1.0\nelement face 30000000\n", "limit of 25,000,000"),
        ("a.gltf", json.dumps(HUGE_GLTF), "26,000,000 triangles"),
        ("a.gltf", '{"buffers": [{"uri": "gone.bin"}]}', "gone.bin, which is missing"),
        ("a.step", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.stl", "<!DOCTYPE html>", "web page"),
        ("a.usda", '#usda 1.0\ndef "a" (references = @gone.usda@) {}\n', "gone.usda"),
        ("a.SLDPRT", "x", "SolidWorks.*Save As > STEP"),
        ("a.ipt", "x", "Inventor.*STEP"),
        ("a.skp", "x", "SketchUp.*COLLADA"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 8 else "",
)
def test_import_of_invalid_file_names_the_cause(load, name, content, message):
    with pytest.raises(synth.SynthError, match=rf"{name} .*{message}"):
        load(name, content)


def test_import_of_file_over_size_limit_is_refused(tmp_path):
    with (tmp_path / "a.stl").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(synth.SynthError, match="limit of 2 GB"):
        ModelFileIndex().load_file(tmp_path / "a.stl")


def test_render_with_missing_texture_is_refused_unless_hsv_is_given(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl t\nmap_Kd C:\\maps\\gone.png\n")
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\n{SQUARE}usemtl t\nf 1/1 2/2 3/3\n")
    entry = {"class": "part", "model": "a.obj"}
    with pytest.raises(synth.SynthError, match=r"objects\[0\].model: .*a.obj needs .* gone.png"):
        synth.render(write_scene(tmp_path, [entry]), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    job = create_converted_job(write_scene(tmp_path, [entry | {"material": {"hsv": [0, 1, 1]}}]))
    assert job.sample_frame(0).placements[0].material_override.rgb == (1, 0, 0)


def test_obj_reader_file_cut_between_faces_is_reported(load):
    lines = BALL.export(file_type="obj").strip().splitlines(keepends=True)
    assert "truncated" not in str(load("a.obj", "".join(lines)).problems)
    assert "may be truncated" in str(load("a.obj", "".join(lines[:-50])).problems)
