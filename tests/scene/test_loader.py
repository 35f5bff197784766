import json

import jsonschema
import pytest
import yaml

from docs.make_scene_reference import PAGE, reference
from synth import SynthError
from synth.scene.loader import Overrides, load_scene
from synth.scene.lookup import BUILTIN_SCENE_DIRECTORY, list_builtin_scenes
from synth.scene.schema import build_json_schema

PART = "objects:\n  - class: a\n    model: a.stl\n"


def load_text(directory, text, encoding="utf-8", **overrides):
    (directory / "s.yaml").write_bytes(text.encode(encoding))
    return load_scene(directory / "s.yaml", Overrides(**overrides))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PART + "frmes: 3", "line 4: frmes: unknown key. Did you mean 'frames'?"),
        (PART + "    materal: {}", "objects[0].materal: unknown key. Did you mean 'material'?"),
        (PART + "camera: {orbit: {radus: 1}}", "camera.orbit.radus: unknown key. Did you mean"),
        (
            PART + "    material: {hsv: [10, 85, 0.7]}",
            "hsv: 85 is out of range: use at most 1. Div",
        ),
        (PART + "    count: [3, 1]", "count: expected a range from low to high: write [1, 3]"),
        (PART + "    count: -1", "count: -1 is out of range: use at least 0"),
        (PART + "    count: 2\n    position: [0, 0, 0]", "2 instances at one position"),
        (PART + "    position: [0,5, 0, 0]", "position: got 4 numbers; expected 3"),
        (PART + "    position: [1, 2]", "position: 2 numbers are too few"),
        (PART + "    units: furlong", "units: found 'furlong': use 'm', 'cm'"),
        (PART + "camera: {resolution: [90000, 10]}", "90000 is out of range: use at most 8192"),
        (PART + "camera: {fov: nan}", "camera.fov: found 'nan': use a finite number"),
        (PART + "camera: {position: [1, 1, 1], orbit: {}}", "exclude each other"),
        (PART + "environment: plane", "environment: got 'plane'; expected 'plain'"),
        (PART + "seed: 1\nseed: 2", "line 5: not valid YAML: the key 'seed' appears twice"),
        (PART + "\tunits: mm", "line 4: not valid YAML"),
        ('objects: [{class: a, model: "C:\\Users\\a.stl"}]', "single quotes"),
        ("objects: [{model: a.stl}]", "none has a 'class'"),
        ("objects: [{class: a}]", "objects[0]: add 'model'"),
        ("seed: 1", "objects: this key is required"),
        ("", "not a scene"),
    ],
)
def test_load_scene_with_invalid_text_reports_file_key_and_fix(tmp_path, text, message):
    with pytest.raises(SynthError) as raised:
        load_text(tmp_path, text)
    assert "s.yaml" in str(raised.value) and message in str(raised.value)


def test_load_scene_keeps_class_names_as_strings(tmp_path):
    names = ["0", "010", "no", "1.10", "12:30", "Größe"]
    text = "objects:\n" + "".join(f"- {{class: {name}, model: a.stl}}\n" for name in names * 2)
    assert load_text(tmp_path, text).class_names == names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_scene_with_windows_encoding_gives_same_scene(tmp_path, encoding):
    text = PART + "    position: [1e-3, .5, +2]\n"
    scene = load_text(tmp_path, text.replace("\n", "\r\n"), encoding)
    assert scene == load_text(tmp_path, text)
    assert scene.objects[0].position == ((0.001, 0.001), (0.5, 0.5), (2, 2))


def test_load_scene_with_resolution_override_scales_intrinsics(tmp_path):
    text = PART + "camera: {intrinsics: {fx: 600, fy: 610, cx: 319.5, cy: 249.5}}"
    pinhole = load_text(tmp_path, text, resolution=(320, 240)).camera.pinhole
    assert (pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy) == (300, 305, 159.5, 124.5)


def test_shipped_json_schema_is_current_and_validates_scenes():
    schema = json.loads((BUILTIN_SCENE_DIRECTORY / "scene.schema.json").read_text())
    assert schema == json.loads(json.dumps(build_json_schema())), "run: synth schema > that file"
    for path in list_builtin_scenes().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    jsonschema.validate(yaml.safe_load(PART + "environment: plain"), schema)
    for invalid_text in ("frmes: 3", "    count: -1", "labels: {box: some}"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(PART + invalid_text), schema)


def test_scene_reference_matches_schema():
    assert PAGE.read_text("utf-8") == reference(), "run: python docs/make_scene_reference.py"
