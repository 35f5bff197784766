"""A .blend file's node materials, against Cycles' own render of that file."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import synth
from synth.blender.interpreter import provide_blender_python
from tests.blender import tiles
from tests.blender.tiles import RED, WALL, crop_tile, measure_quadrants
from tests.support import write_scene

CUTOUTS = ["image_alpha", "procedural_alpha", "transparent_shader"]
NAMES = [
    *("generated_coordinates", "object_coordinates", "other_object_coordinates", "world_position"),
    *("ramp_and_curve", "node_group", "mixed_shaders", "second_uv_map", "named_attribute"),
    *("object_colour", "float_image", "generated_image", "emission", *CUTOUTS, "coat", "scripted"),
]
MAX_MEAN_ERROR = 8  # of 255


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node_materials")
    positions = [tiles.get_tile_position(index) for index in range(len(NAMES))]
    layout = {"positions": positions, "side_m": tiles.SIDE_M, "camera": tiles.CAMERA}
    script = Path(__file__).with_name("blend_materials.py")
    subprocess.run([provide_blender_python(), script, directory, json.dumps(layout)], check=True)
    assert json.loads((directory / "names.json").read_text()) == NAMES
    return directory


def render_blend(directory, output_directory, **entry):
    output_directory.mkdir(exist_ok=True)
    entry |= {"model": str(directory / "tiles.blend"), "position": [0, 0, 0]}
    image = tiles.render_models(output_directory, [entry])
    return {name: crop_tile(image, index) for index, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def expected(directory):
    image = np.asarray(Image.open(directory / "reference.png"))
    return {name: crop_tile(image, index) for index, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def rendered(directory):
    return render_blend(directory, directory / "default")


@pytest.fixture(scope="module")
def mesh(directory):
    return tiles.load_mesh(directory / "tiles.blend")


def measure_error(actual, expected):
    """Return the mean difference of 4 by 4 pixel blocks, which ignores the pixel filter."""
    return abs((actual - expected)[4:-4, 4:-4].reshape(6, 4, 6, 4, 3).mean(axis=(1, 3))).mean()


@pytest.mark.parametrize("name", NAMES)
def test_render_of_node_material_matches_cycles(name, rendered, expected):
    assert measure_error(rendered[name], expected[name]) < MAX_MEAN_ERROR


def test_import_with_python_driver_does_not_run_it(directory, rendered):
    assert not (directory / "driver_ran").exists()


def test_cached_mesh_of_node_materials_holds_no_path(directory, mesh):
    assert sum(bool(material.node_tree) for material in mesh.materials) > 10
    assert directory.name.encode() not in mesh.path.read_bytes()


def test_decimated_parts_with_node_materials_match_cycles(directory, expected, tmp_path):
    parts = {"object_coordinates": {"class": "part"}, "procedural_alpha": {"class": "part"}}
    rendered = render_blend(directory, tmp_path, max_triangles=2000, parts=parts)
    for name in ("object_coordinates", "procedural_alpha", "world_position", "second_uv_map"):
        assert measure_error(rendered[name], expected[name]) < MAX_MEAN_ERROR, name


def test_hsv_on_node_materials_sets_colour_and_keeps_cutouts(directory, expected, tmp_path):
    rendered = render_blend(directory, tmp_path, material={"hsv": [0, 1, 1]})
    for name in ("node_group", "world_position", "coat"):
        assert measure_quadrants(rendered[name]) == pytest.approx(np.array([RED] * 4), abs=12)
    assert measure_quadrants(rendered["emission"]).argmax(axis=1).tolist() == [0] * 4
    for name in CUTOUTS:
        is_clear = measure_quadrants(expected[name])[:, 2] > 200
        colours = np.where(is_clear[:, None], WALL, RED)
        assert is_clear.sum() == 2
        assert measure_quadrants(rendered[name]) == pytest.approx(colours, abs=20), name


@pytest.mark.parametrize("name", CUTOUTS)
def test_sample_opacity_of_node_material_matches_cycles(name, mesh, expected):
    centre = np.array(tiles.get_tile_position(NAMES.index(name)))
    offsets = (mesh.vertices[mesh.triangles].mean(axis=1) - centre)[:, [0, 2]] / tiles.SIDE_M
    indices = np.flatnonzero((abs(offsets) < 0.5).all(axis=1) & (abs(offsets) > 0.06).all(axis=1))
    columns, rows = ((offsets[indices] * [1, -1] + 0.5) * tiles.TILE_PX).astype(int).T
    opacities = mesh.sample_opacity(indices, np.full((len(indices), 2), 1 / 3))
    assert mesh.materials[mesh.read_array("surface_of_triangle")[indices[0]]].has_alpha_map
    assert opacities == pytest.approx(1.0 * (expected[name][rows, columns, 2] < 128), abs=0.05)


def test_blend_command_with_node_materials_saves_a_file(directory, tmp_path):
    entry = {"class": "tile", "model": str(directory / "tiles.blend"), "position": [0, 0, 0]}
    synth.blend(write_scene(tmp_path, [entry], camera=tiles.CAMERA), tmp_path / "frame.blend")
    assert synth.inspect(tmp_path / "frame.blend").missing_textures == []


def test_import_of_glass_refracts_only_in_a_closed_body(directory):
    mesh = tiles.load_mesh(directory / "glass.blend")
    is_cube = mesh.vertices[mesh.triangles[:, 0], 0] > 1
    iors = np.array([material.ior for material in mesh.materials])[
        mesh.read_array("surface_of_triangle")
    ]
    assert iors == pytest.approx(np.where(is_cube, 1.4, 1))
    assert [material.transmission for material in mesh.materials] == [1, 1]


def test_render_of_fbx_cutout_shows_what_is_behind(directory, tmp_path):
    [tile] = tiles.render_tiles(tmp_path, {"a": {"model": str(directory / "cutout.fbx")}}).values()
    colours = np.array([(230, 0, 0), WALL, WALL, (0, 230, 0)])
    assert measure_quadrants(tile) == pytest.approx(colours, abs=20)


def test_inspect_with_unsupported_nodes_names_them(directory):
    problems = synth.inspect(directory / "unsupported.blend").problems
    assert "Its materials render without a holdout shader; a volume shader." in problems
