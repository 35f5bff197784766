import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image

import synth
from synth.core import masks
from synth.core.frame_spec import MaterialOverride
from synth.rendering.job import RenderJob
from synth.sampling.objects import sample_material
from synth.scene.loader import Overrides
from synth.scene.schema import Material
from synth.utils.progress import NULL_PROGRESS
from tests.support import FRONT_CAMERA, read_images, read_records, render_scene, write_scene

CUBE = {"class": "cube", "box": (0.05, 0.05, 0.05)}
SMALL_CAMERA = {"resolution": [64, 48], "effects": "off"}
EVEN_LIGHT = {"clutter": 0, "patterns": False, "lamps": 0, "ambient": 1, "exposure": 0}


def test_render_with_distractors_is_independent_of_frame_order(tmp_path):
    scene = write_scene(tmp_path, [CUBE], environment={}, camera={"resolution": [64, 48]})

    def render_images(indices):
        with RenderJob(scene, Overrides(), NULL_PROGRESS).open_renderer("cpu") as renderer:
            return {
                record["index"]: rendered.image
                for record, rendered in renderer.render_frames(indices)
            }

    forwards = render_images(range(14))
    backwards = render_images(range(13, -1, -1))
    assert [
        index for index in range(14) if not np.array_equal(forwards[index], backwards[index])
    ] == []


def test_render_with_photos_and_textures_shows_upright_background_or_floor(tmp_path):
    (tmp_path / "my photos").mkdir()
    stored_pixels = np.zeros((90, 120, 3), np.uint8)
    stored_pixels[:45, :, 0] = stored_pixels[45:, :, 2] = (
        200  # the EXIF orientation puts blue at the top
    )
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(stored_pixels).save(tmp_path / "my photos/Größe.JPG", exif=exif)
    Image.new("RGB", (16, 16), (0, 200, 0)).save(tmp_path / "felt.png")
    environment = EVEN_LIGHT | {"photos": "my photos", "textures": "felt.png"}
    camera = SMALL_CAMERA | {"orbit": {"elevation": 80, "fill": 0.1}}
    directory = render_scene(
        tmp_path, [CUBE | {"count": 1}], environment=environment, camera=camera, frames=8
    )
    backgrounds = set()
    for image in read_images(directory):
        top, bottom = (np.median(rows, axis=(0, 1)).argmax() for rows in (image[:4], image[-4:]))
        backgrounds.add("photo" if (top, bottom) == (2, 0) else "felt")
        assert (top, bottom) == (2, 0) or (image.argmax(axis=2) == 1).mean() > 0.05
    assert backgrounds == {"photo", "felt"}


def test_render_with_hdri_file_shows_its_colours(tmp_path):
    sky = np.ones((32, 64, 3), np.float32)
    sky[16:] = (0, 0, 1)  # red ground
    cv2.imwrite(str(tmp_path / "hall.hdr"), sky * 40)
    environment = EVEN_LIGHT | {"hdri_files": "hall.hdr", "floor": False, "ambient": 0.5}
    part = CUBE | {"position": [0, 1, 0]}
    [image] = read_images(render_scene(tmp_path, [part], environment=environment))
    assert image[:20].mean(axis=(0, 1)) == pytest.approx([188] * 3, abs=14)
    assert image[-20:].mean(axis=(0, 1)) == pytest.approx([188, 0, 0], abs=14)


def test_environment_photos_are_hashed_by_content_and_invalid_ones_are_named(tmp_path):
    (tmp_path / "a").mkdir()

    def compute_run_id(directory):
        scene = write_scene(tmp_path, [CUBE], environment={"photos": directory})
        return RenderJob(scene, Overrides(), NULL_PROGRESS).build_manifest(None).run_id

    for invalid_directory, message in (
        ("b", "environment.photos: .* does not exist"),
        ("a", "holds no"),
    ):
        with pytest.raises(synth.SynthError, match=message):
            compute_run_id(invalid_directory)
    Image.new("RGB", (8, 8)).save(tmp_path / "a/one.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/one.png").rename(tmp_path / "b/other.png")
    assert compute_run_id("a") == compute_run_id("b")
    (tmp_path / "b/cut.jpg").write_bytes(b"\xff\xd8")
    assert compute_run_id("a") != compute_run_id("b")
    with pytest.raises(synth.SynthError, match=r"cut\.jpg is"):
        synth.render(tmp_path / "scene.yaml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_render_of_glass_is_transparent_and_labelled(tmp_path):
    trimesh.creation.icosphere(3, 0.12).export(tmp_path / "ball.stl")
    wall = {"box": (3, 0.01, 3), "position": [0, 1.6, 0], "material": {"hsv": [120, 1, 0.8]}}
    balls = [
        {"class": name, "model": "ball.stl", "position": [x, 1, 0], "material": {"preset": name}}
        for x, name in ((-0.26, "glass"), (0, "Brushed metal"), (0.26, "rubber"))
    ]
    directory = render_scene(tmp_path, [wall, *balls], camera=FRONT_CAMERA)
    [image], [record] = read_images(directory), read_records(directory)
    glass, steel, rubber = (
        np.median(image[masks.decode_mask(entry["mask"])], axis=0) for entry in record["instances"]
    )
    assert glass[1] > glass[0] + 80 and steel.min() > 100 > rubber.max()


def test_grained_shader_is_sampled_only_for_unspecified_materials_and_adds_noise(tmp_path):
    def sample_overrides(**material):
        rng = np.random.default_rng(0)
        scene_material = Material(**material)
        return [
            sample_material(scene_material, rng, is_randomised=True, colourless=True)
            for _ in range(200)
        ]

    assert 30 < sum(entry.shader == "grained" for entry in sample_overrides()) < 70
    assert not any(
        entry.shader for entry in sample_overrides(preset="plastic") + sample_overrides(hsv="any")
    )
    wall = {"class": "wall", "box": (0.6, 0.01, 0.6), "position": [0, 1, 0]}
    job = RenderJob(write_scene(tmp_path, [wall], camera=FRONT_CAMERA), Overrides(), NULL_PROGRESS)
    deviations = []
    with job.open_renderer("cpu") as renderer:
        frame = job.sample_frame(0)
        for shader in (None, "grained"):
            override = MaterialOverride((0.5, 0.5, 0.5), 0.8, shader=shader)
            overridden_frame = replace(
                frame, placements=(replace(frame.placements[0], material_override=override),)
            )
            rendered = renderer.blender.call("trace", overridden_frame).apply_camera_effects(
                overridden_frame
            )
            deviations.append(rendered.image[40:80, 60:100].std())
    assert deviations[0] < 3 and deviations[1] > 10
