from pathlib import Path

import numpy as np
import pytest
import trimesh
import yaml
from click.testing import CliRunner
from PIL import Image

import synth
from synth.cli import main
from synth.colour_matching.targets import TargetIndex
from synth.core.colour import subtract_hsv
from synth.scene.editor import apply_material_edits
from synth.scene.loader import load_scene
from synth.scene.lookup import find_scene
from synth.scene.schema import iter_entries
from tests.support import write_scene

CUBE = {"class": "cube", "box": (0.05, 0.05, 0.05)}


def load_material(scene, index=0):
    return load_scene(scene).objects[index].material


@pytest.fixture
def photo(tmp_path):
    image = Image.new("RGB", (100, 50), (200, 40, 40))
    image.paste((40, 40, 200), (50, 0, 100, 50))
    image.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def two_tone_scene(tmp_path):
    """Return a scene whose model has a white body and a black lid."""
    parts = trimesh.Scene()
    for name, height, grey in (("body", 0, 240), ("lid", 0.05, 10)):
        part = trimesh.creation.box((0.05, 0.05, 0.05)).apply_translation((height, 0, 0))
        pbr_material = trimesh.visual.material.PBRMaterial(
            baseColorFactor=[grey] * 3, metallicFactor=0
        )
        part.visual = trimesh.visual.TextureVisuals(material=pbr_material)
        parts.add_geometry(part, name, name)
    parts.export(tmp_path / "box.glb")
    return write_scene(tmp_path, [{"class": "box", "model": "box.glb"}])


def test_match_on_renders_recovers_known_hues(tmp_path):
    expected = {"red": [357, 0.8, 0.7], "teal": [175, 0.7, 0.55]}
    real = [
        CUBE | {"class": name, "material": {"hsv": hsv, "jitter": [0, 0, 0]}}
        for name, hsv in expected.items()
    ]
    reference_scene = write_scene(
        tmp_path, real, "real.yaml", environment={}, camera={"resolution": [128, 96]}
    )
    photos = synth.render(reference_scene, tmp_path / "photos", frames=16).folder
    scene = write_scene(tmp_path, [CUBE | {"class": name} for name in ("Teal", "spare", "red")])
    scene.write_text("# mine\n" + scene.read_text())
    match_result = synth.match(scene, photos)
    assert scene.read_text().startswith("# mine\n") and match_result.unseen == ["spare"]
    assert load_material(scene, 1).hsv is None
    for index, name in ((0, "teal"), (2, "red")):
        assert abs(subtract_hsv(np.array(load_material(scene, index).hsv), expected[name])[0]) <= 5
    comparison = np.asarray(Image.open(match_result.picture), int)
    for column in (520, 910):  # a photo and a render of each
        teal, red = comparison[88, column], comparison[220, column]
        assert teal[1] > teal[0] + 20 and red[0] > red[1] + 20


def test_match_command_with_points_and_out_writes_relocatable_copy(tmp_path, photo):
    scene = write_scene(tmp_path, [CUBE | {"material": {"hsv": [99, 1, 1], "metal": 0}}])
    before, out = scene.read_bytes(), tmp_path / "else where/copy.yaml"
    points = ["--at", "cube=10,10", "--at", "Cube=80, 10"]
    result = CliRunner().invoke(main, ["match", str(scene), str(photo), *points, "--out", str(out)])
    assert "was [99" in result.output and scene.read_bytes() == before
    assert sorted(load_material(out).hsv) == [(0, 0.8, 0.78), (240, 0.8, 0.78)]
    assert (
        load_material(out).metal == 0 and (out.parent / load_scene(out).objects[0].model).exists()
    )


def test_match_with_multicoloured_model_writes_only_with_repaint(two_tone_scene, photo):
    before = two_tone_scene.read_bytes()
    assert not synth.match(two_tone_scene, photo, at={"box": (9, 9)}).matches["box"].written
    assert two_tone_scene.read_bytes() == before
    synth.match(two_tone_scene, photo, at={"box": (9, 9)}, repaint=True)
    assert load_material(two_tone_scene).hsv == (0, 0.8, 0.78)


def test_match_with_part_name_sets_only_that_part(two_tone_scene, photo):
    before = two_tone_scene.read_bytes()
    with pytest.raises(synth.SynthError, match=r"scene\.yaml: .*lidd"):
        synth.match(two_tone_scene, photo, at={"box/lidd": (80, 9)})
    assert two_tone_scene.read_bytes() == before
    synth.match(two_tone_scene, photo, at={"box/lid": (80, 9)})
    [entry] = load_scene(two_tone_scene).objects
    assert entry.material.hsv is None and entry.parts["lid"].material.hsv == (240, 0.8, 0.78)
    assert synth.match(two_tone_scene, photo, at={"box": (9, 9)}).matches["box"].written


def test_match_with_unmeasured_labelled_part_keeps_model_colours(tmp_path, two_tone_scene, photo):
    box = {"class": "box", "model": "box.glb", "parts": {"lid": {"class": "cap"}}}
    scene = write_scene(tmp_path, [box])
    assert not synth.match(scene, photo, at={"box": (9, 9)}).matches["box"].written
    synth.match(scene, photo, at={"box": (9, 9), "cap": (80, 9)})
    [entry] = load_scene(scene).objects
    assert (entry.material.hsv[0], entry.parts["lid"].material.hsv[0]) == (0, 240)


def test_apply_material_edits_on_builtin_scene_keeps_models_and_other_materials(tmp_path):
    source, out = find_scene("scara_cell"), tmp_path / "scene.yaml"
    keys = ("objects", 2, "children", 4, "one_of", 0, "children", 0, "material")
    out.write_bytes(apply_material_edits(source, out, {keys: {"hsv": [200, 0.5, 0.5]}}))
    pairs = zip(
        iter_entries(load_scene(source).objects), iter_entries(load_scene(out).objects), strict=True
    )
    for (_, old), (_, new) in pairs:
        assert (old.material == new.material) == (old.class_name != "blue_cube")
        assert not old.model or (tmp_path / new.model).samefile(source.parent / old.model)
    assert out.read_text().count("*seat") == source.read_text().count("*seat") > 0


def test_target_index_with_unlabelled_copies_adds_them_to_class():
    targets = TargetIndex(load_scene(find_scene("scara_cell"))).by_name
    assert (len(targets["empty_cube"]), len(targets["blue_cube"])) == (4, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photo.png"], "no label or file name that matches"),
        (["nowhere"], "does not exist"),
        ([], "nothing to match"),
        (["photo.png", "--at", "cub=1,1"], "Did you mean 'cube'"),
        (["photo.png", "--at", "cube"], "bracket=412,230"),
        ([".", "--at", "cube=1,1"], "one photo"),
        (["--crop", "cube=broken.jpg"], "broken.jpg: not an image"),
        (["--crop", "cube=photo.png", "--out", "photo.png"], "ends in .yaml"),
    ],
)
def test_match_command_with_invalid_input_keeps_scene(
    tmp_path, photo, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    before = write_scene(tmp_path, [CUBE]).read_bytes()
    (tmp_path / "broken.jpg").write_text("x")
    result = CliRunner().invoke(main, ["match", "scene.yaml", *arguments])
    assert result.exit_code and message in result.output
    assert (tmp_path / "scene.yaml").read_bytes() == before


def test_match_replaces_only_its_unmodified_outputs(tmp_path, photo):
    scene_path, copy_path = write_scene(tmp_path, [CUBE]), tmp_path / "copy.yaml"
    scene_path.write_text(scene_path.read_text().rstrip(), "utf-16")
    user_image_path = tmp_path / "copy-match.png"
    user_image_path.write_bytes(photo.read_bytes())
    for point_xy in ((9, 9), (80, 9)):
        match_result = synth.match(scene_path, photo, copy_path, at={"cube": point_xy})
        assert match_result.picture.name == "copy-match-2.png"
    assert load_material(copy_path).hsv == (240, 0.8, 0.78)
    assert user_image_path.read_bytes() == photo.read_bytes()

    synth.match(copy_path, photo, at={"cube": (9, 9)})
    edited_content = copy_path.read_bytes()
    assert b"# synth" not in edited_content
    with pytest.raises(synth.SynthError, match="not an unmodified output"):
        synth.match(scene_path, photo, copy_path, at={"cube": (9, 9)})
    assert copy_path.read_bytes() == edited_content


def test_with_materials_under_another_root_directory_writes_relative_paths(tmp_path):
    scene_path = write_scene(tmp_path, [CUBE])
    content = apply_material_edits(scene_path, Path(tmp_path.anchor, "elsewhere/copy.yaml"), {})
    assert yaml.safe_load(content)["objects"][0]["model"].startswith("../")
