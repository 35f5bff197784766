import colorsys
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import cad_models
import synth
from synth.dataset.manifest import Manifest
from synth.sampling.camera import estimate_scattered_fill
from synth.scene.schema import Scene

RED, BLUE = (200, 30, 30), (30, 60, 200)
PART = {"class": "part", "model": "part.stl", "material": {"hsv": [0, 0.85, 0.78]}}


def _make_frames(side=0.2, colour=RED, class_id=0):
    return [[(class_id, 0.5, 0.5, side, colour)]] * 12


def _apply_suggestions(scene, findings):
    """Return a copy of `scene` with all suggested changes applied."""
    scene = yaml.safe_load(yaml.safe_dump(scene))
    for suggestion in filter(None, (finding["suggestion"] for finding in findings)):
        for change in suggestion["changes"]:
            *path, last = (
                int(key) if key.isdigit() else key for key in re.findall(r"\w+", change["key"])
            )
            node = scene
            for step in path:
                if isinstance(node, dict) and not isinstance(node.get(step), dict | list):
                    node[step] = {}
                node = node[step]
            node[last] = change["value"]
    return scene


@pytest.fixture
def get_changes(run_report):
    """Return a function that gives a dataset a scene, and returns its validated suggestions."""

    def compute_changes(dataset, photos, **keys):
        scene = {"objects": [PART], **keys}
        resolved = Scene.model_validate(scene).model_dump(mode="json", by_alias=True)
        Manifest(1, resolved, {}, [], 12, None, "scene.yaml").write(dataset)
        findings = run_report(dataset, real=photos)["real"]["findings"]
        Scene.model_validate(_apply_suggestions(scene, findings))
        suggestions = [finding["suggestion"] for finding in findings if finding["suggestion"]]
        return {
            change["key"]: change["value"]
            for suggestion in suggestions
            for change in suggestion["changes"]
        }

    return compute_changes


@pytest.mark.parametrize(
    ("orbit", "expected"),
    [
        ({"radius": [1, 2]}, {"camera.orbit.radius": [0.5, 1]}),
        ({"fill": [0.2, 3]}, {"camera.orbit.fill": [0.4, 4]}),
    ],
)
def test_size_gap_suggests_key_that_sets_distance(make_dataset, get_changes, orbit, expected):
    dataset = make_dataset("d", ["part"], _make_frames(0.1))
    photos = make_dataset("p", ["other", "Part"], _make_frames(0.2, class_id=1), side_px=200)
    assert get_changes(dataset, photos, camera={"orbit": orbit}) == expected


def test_size_gap_without_fill_suggests_doubled_median_fill(make_dataset, get_changes):
    dataset = make_dataset("d", ["part"], _make_frames(0.1))
    photos = make_dataset("p", ["part"], _make_frames(0.2))
    fill = get_changes(dataset, photos)["camera.orbit.fill"]
    scenes = (
        Scene.model_validate({"objects": [PART], "camera": {"orbit": orbit}})
        for orbit in ({}, {"fill": fill})
    )
    before, after = (
        np.median([estimate_scattered_fill(scene, 1, index) for index in range(200)])
        for scene in scenes
    )
    assert after / before == pytest.approx(2, rel=0.1)


def test_size_gap_with_wider_spread_extends_range(make_dataset, get_changes):
    dataset = make_dataset("d", ["part"], _make_frames(0.2))
    photos = make_dataset("p", ["part"], _make_frames(0.2)[:9] + _make_frames(0.4)[:3])
    changes = get_changes(dataset, photos, camera={"orbit": {"radius": 1}})
    assert changes == {"camera.orbit.radius": [0.5, 1]}


def test_size_comparison_with_different_class_frequencies_finds_no_gap(make_dataset, get_changes):
    small, large = _make_frames(0.1), _make_frames(0.3, class_id=1)
    dataset = make_dataset("d", ["part", "b"], small + large[:2])
    assert get_changes(dataset, make_dataset("p", ["part", "b"], small[:2] + large)) == {}


def test_size_gap_in_one_class_suggests_units(make_dataset, get_changes):
    others = _make_frames(class_id=1) + _make_frames(class_id=2)
    dataset = make_dataset("d", ["part", "b", "c"], _make_frames(0.1) + others)
    photos = make_dataset("p", ["part", "b", "c"], _make_frames(0.254) + others)
    changes = get_changes(dataset, photos, objects=[PART | {"units": "cm"}])
    assert changes["objects[0].units"] == "in"


def test_brightness_gap_suggests_only_exposure(make_dataset, get_changes):
    dataset = make_dataset("d", ["part"], _make_frames(colour=(188, 0, 0)), background=(188,) * 3)
    photos = make_dataset("p", ["part"], _make_frames(colour=(99, 0, 0)), background=(99,) * 3)
    changes = get_changes(dataset, photos, environment={"exposure": [0, 1]})
    assert changes == {"environment.exposure": [-2, -1]}


def test_colour_gap_in_group_suggests_child_material(make_dataset, get_changes):
    group = {"class": "part", "children": [{"model": "a.stl", "material": PART["material"]}]}
    group["children"].append({"class": "screw", "model": "b.stl"})
    dataset = make_dataset("d", ["part"], _make_frames())
    changes = get_changes(
        dataset, make_dataset("p", ["part"], _make_frames(colour=BLUE)), objects=[group]
    )
    assert changes == {"objects[0].children[0].material.hsv": [229, 0.85, 0.78]}


def test_colour_gap_in_labelled_part_suggests_part_material(make_dataset, get_changes):
    assembly = {
        "model": "a.step",
        "parts": {"bolt": {"class": "part", "material": PART["material"]}},
    }
    dataset = make_dataset("d", ["part"], _make_frames())
    photos = make_dataset("p", ["part"], _make_frames(colour=BLUE))
    changes = get_changes(dataset, photos, objects=[assembly])
    assert changes == {"objects[0].parts.bolt.material.hsv": [229, 0.85, 0.78]}


@pytest.mark.parametrize("hsv", ["any", [[0, 1, 1], [20, 1, 1], [340, 1, 1]]])
def test_colour_gap_with_random_hsv_suggests_measured_colour(make_dataset, get_changes, hsv):
    dataset = make_dataset("d", ["part"], _make_frames())
    photos = make_dataset("p", ["part"], _make_frames(colour=BLUE))
    changes = get_changes(dataset, photos, objects=[PART | {"material": {"hsv": hsv}}])
    assert changes["objects[0].material.hsv"][:2] == [229, 0.85]


def test_colour_comparison_with_hues_around_zero_finds_no_gap(make_dataset, get_changes):
    reds = _make_frames(colour=(200, 30, 38))[:6] + _make_frames(colour=(200, 38, 30))[:6]
    assert (
        get_changes(make_dataset("d", ["part"], _make_frames()), make_dataset("p", ["part"], reds))
        == {}
    )


def test_colour_gap_with_varied_hues_suggests_jitter(make_dataset, get_changes):
    colours = [tuple(map(round, colorsys.hsv_to_rgb(index / 12, 0.85, 200))) for index in range(12)]
    photos = make_dataset("p", ["part"], [_make_frames(colour=colour)[0] for colour in colours])
    changes = get_changes(make_dataset("d", ["part"], _make_frames()), photos)
    assert changes["objects[0].material.jitter"][0] > 150


def test_comparison_without_labels_reports_brightness_and_overall_colour(make_dataset, run_report):
    photos = make_dataset("p", ["part"], _make_frames(), background=(20, 90, 20)) / "images/train"
    unlabelled = shutil.copytree(photos, photos.parents[2] / "loose")
    real = run_report(make_dataset("d", ["part"], _make_frames()), real=unlabelled)["real"]
    assert [finding["topic"] for finding in real["findings"]] == ["Brightness", "Overall colour"]
    assert all("no synth.json" in finding["suggestion"]["text"] for finding in real["findings"])
    assert "no labels" in real["notes"][0]


def test_comparison_with_unmatched_class_names_it(make_dataset, run_report):
    dataset, photos = (
        make_dataset("d", ["part"], _make_frames()),
        make_dataset("p", ["nut"], _make_frames()),
    )
    real = run_report(dataset, real=photos)["real"]
    assert "Object size" not in [finding["topic"] for finding in real["findings"]]
    assert real["notes"][0].endswith("nut.")


def test_suggestions_applied_to_plain_scene_close_gaps(make_dataset, run_report, tmp_path):
    def render_and_compare(name, scene):
        (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(scene))
        dataset = synth.render(file, tmp_path / name, frames=2).folder
        return run_report(dataset, real=photos)["real"]["findings"]

    photos = make_dataset("p", ["part"], _make_frames(0.2, BLUE), background=(255,) * 3)
    cube = Path(cad_models.__file__).parent / "scara_cell/cube.stl"
    scene = {
        "objects": [PART | {"model": str(cube), "units": "mm", "position": [0, 0, 0]}],
        "environment": "plain",
        "camera": {"resolution": [96, 96], "position": [0, -0.3, 0.3], "look_at": [0, 0, 0]},
    }
    before = render_and_compare("before", scene)
    assert [finding["topic"] for finding in before if finding["suggestion"]] == [
        "Object size",
        "Colour of part",
    ]
    updated_scene = _apply_suggestions(scene, before)
    assert np.linalg.norm(updated_scene["camera"]["position"]) < 0.3
    assert [
        finding["topic"]
        for finding in render_and_compare("after", updated_scene)
        if finding["suggestion"]
    ] == []


@pytest.mark.slow
def test_suggestions_applied_to_default_scene_close_gaps(make_dataset, run_report, tmp_path):
    def render_and_compare(name, scene):
        (file := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(scene))
        dataset = synth.render(file, tmp_path / name, frames=40).folder
        return run_report(dataset, real=photos)["real"]["findings"]

    photos = make_dataset("p", ["part"], _make_frames(0.3, (15, 30, 100)), background=(50,) * 3)
    cube = Path(cad_models.__file__).parent / "scara_cell/cube.stl"
    scene = {
        "objects": [PART | {"model": str(cube), "units": "mm"}],
        "camera": {"resolution": [96, 72]},
    }
    before = render_and_compare("before", scene)
    gaps = {"Object size", "Brightness", "Colour of part"}
    assert gaps <= {finding["topic"] for finding in before if finding["suggestion"]}
    after = render_and_compare("after", _apply_suggestions(scene, before))
    assert [
        finding["text"] for finding in after if finding["suggestion"] and finding["topic"] in gaps
    ] == []
