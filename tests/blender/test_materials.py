import colorsys

import numpy as np
import pytest
import trimesh
from skimage.color import deltaE_cie76, rgb2lab

import synth
from synth.core import masks
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS
from tests.support import FRONT_CAMERA, read_images, read_records, render_scene, write_scene

COLOURS = [
    (222, 0.85, 0.7),
    (0, 1, 1),
    (120, 1, 0.5),
    (55, 0.9, 0.95),
    (300, 0.4, 0.3),
    (0, 0, 0.05),
    (0, 0, 0.5),
    (30, 0.05, 0.97),
]
SURFACE_SETTINGS = [
    {},
    {"roughness": 0.05},
    {"roughness": 1},
    {"metal": 1, "roughness": 0.2},
    {"metal": 1, "roughness": 0.6},
    {"metal": 1, "roughness": 1},
    {"metal": 0.5},
]


@pytest.mark.parametrize("tilt_deg", [0, 50, 70])
def test_calibrated_shader_under_even_light_shows_its_base_colour(tmp_path, tilt_deg):
    """Each frame has one tile, so that no light is reflected between tiles."""
    tiles = [
        {"class": "tile", "box": (0.4, 0.001, 0.3), "material": {"hsv": list(hsv), **settings}}
        for hsv in COLOURS
        for settings in SURFACE_SETTINGS
    ]
    entry = {"one_of": tiles, "position": [0, 1, 0], "rotation": [0, 0, tilt_deg]}
    camera = FRONT_CAMERA | {"resolution": [64, 48], "fov": 30}
    del camera["intrinsics"]
    job = RenderJob(write_scene(tmp_path, [entry], camera=camera), Overrides(), NULL_PROGRESS)
    with job.open_renderer("cpu") as renderer:
        frame_index_by_entry = {
            job.sample_frame(index).instances[0].entry: index for index in range(400)
        }
        assert len(frame_index_by_entry) == len(tiles)
        errors = {}
        for record, rendered in renderer.render_frames(frame_index_by_entry.values()):
            tile_index = int(record["instances"][0]["entry"].split("[")[-1].rstrip("]"))
            hue, *saturation_value = tiles[tile_index]["material"]["hsv"]
            expected = np.array(colorsys.hsv_to_rgb(hue / 360, *saturation_value), dtype=float)
            actual = np.median(rendered.image[rendered.ids > 1], axis=0) / 255
            errors[str(tiles[tile_index]["material"])] = deltaE_cie76(
                rgb2lab(expected), rgb2lab(actual)
            )
    assert {name: round(error, 1) for name, error in errors.items() if error >= 3} == {}


def test_plastic_shader_under_a_lamp_has_a_highlight(tmp_path):
    trimesh.creation.icosphere(4, 0.25).export(tmp_path / "ball.stl")
    ball = {"class": "ball", "model": "ball.stl", "position": [0, 1, 0]}
    ball["material"] = {"hsv": [222, 0.6, 0.6], "roughness": 0.2}
    environment = {"ambient": 0.05, "lamps": 1, "lamp_strength": 1, "exposure": 0, "floor": False}
    dataset_directory = render_scene(tmp_path, [ball], environment=environment, frames=3)
    for image, record in zip(
        read_images(dataset_directory), read_records(dataset_directory), strict=True
    ):
        red = image[..., 0][masks.decode_mask(record["instances"][0]["mask"])]
        assert red.max() > 100  # the diffuse colour alone reaches 0.24 * 255


def test_render_of_a_shard_equals_its_frames_in_a_full_render(scara_dataset, tmp_path):
    settings = {"frames": 10, "resolution": (320, 180), "depth": True}
    shard_directory = synth.render("scara_cell", tmp_path, shard="4/4", **settings).folder
    assert np.array_equal(read_images(shard_directory), read_images(scara_dataset)[3::4])
    assert read_records(shard_directory) == read_records(scara_dataset)[3::4]
