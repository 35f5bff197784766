import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import synth
from synth.blender.interpreter import provide_blender_python
from synth.cli import main
from synth.ipc.client import describe_exit
from synth.rendering.job import RenderJob
from synth.utils.progress import Progress
from tests.rendering.helpers import CUBE
from tests.support import FRONT_CAMERA, read_contents, read_images, render_scene, write_scene


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path, [CUBE], environment={}, camera={"resolution": [64, 48]})


class InterruptAfterTwoSteps(Progress):
    step_count = 0

    def advance(self, steps=1):
        self.step_count += steps
        if self.step_count == 2:
            raise KeyboardInterrupt


def test_render_resumed_and_extended_equals_the_single_run(scene, tmp_path):
    output_directory = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        synth.render(scene, output_directory, frames=5, progress=InterruptAfterTwoSteps())
    (output_directory / "images/train/.000002.png.1.partial").write_text("left by a power cut")
    assert synth.render(scene, output_directory, frames=5).new_frames == 3
    assert synth.render(scene, output_directory, frames=7).new_frames == 2
    assert synth.render(scene, output_directory, frames=3).new_frames == 0
    assert read_contents(output_directory) == read_contents(
        synth.render(scene, tmp_path / "single", frames=7).folder
    )
    assert not list(output_directory.rglob("*.partial"))


def test_render_into_other_run_or_unrelated_directory_raises(scene, tmp_path):
    output_directory = synth.render(scene, tmp_path / "out", format="jpeg").folder
    assert Image.open(output_directory / "images/train/000000.jpg").format == "JPEG"
    before = read_contents(tmp_path)
    for settings, message in [
        ({"format": "png"}, 'format is "jpeg", not "png"'),
        ({"format": "jpeg", "seed": 1}, "seed is 0, not 1"),
        ({"format": "jpeg", "shard": "1/2"}, "holds a whole run"),
    ]:
        with pytest.raises(synth.SynthError, match=message):
            synth.render(scene, output_directory, **settings)
    with pytest.raises(synth.SynthError, match="is not empty"):
        synth.render(scene, tmp_path)
    assert read_contents(tmp_path) == before


def test_render_into_locked_directory_raises(scene, tmp_path):
    class ConcurrentWriter(Progress):
        def advance(self, steps=1):
            with pytest.raises(synth.SynthError, match="Another synth command"):
                synth.render(scene, tmp_path / "out")

    assert synth.render(scene, tmp_path / "out", progress=ConcurrentWriter()).frames == 1


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ([CUBE | {"position": [0, -1, 0]}], "off screen or behind the camera"),
        ([CUBE | {"position": [0, 3, 0]}, {"box": (1, 1, 1), "position": [0, 1, 0]}], "was hidden"),
        ([CUBE | {"count": 0}], "was ever placed"),
    ],
)
def test_render_with_no_labels_raises_the_cause(tmp_path, objects, cause):
    camera = {"resolution": [32, 32], "position": [0, 0, 0], "look_at": [0, 1, 0]}
    with pytest.raises(synth.SynthError, match=f"none of the 20 frames .*{cause}"):
        render_scene(tmp_path, objects, frames=20, camera=camera)


def test_preview_draws_the_box_at_the_object(tmp_path):
    plate = {"class": "plate", "box": (0.2, 1e-4, 0.2), "position": [0, 1, 0]}
    scene = write_scene(tmp_path, [plate], camera=FRONT_CAMERA)
    sheet = np.asarray(Image.open(synth.preview(scene, tmp_path / "sheet.png")), dtype=int)
    coloured_columns = np.flatnonzero(np.ptp(sheet[240], axis=1) > 100)
    assert coloured_columns == pytest.approx([60 * 4, 100 * 4], abs=1)


def test_preview_replaces_its_own_sheet_but_not_a_photo(scene, tmp_path):
    sheet_path = synth.preview(scene, tmp_path / "sheet.jpg")
    first_sheet = sheet_path.read_bytes()
    assert synth.preview(scene, sheet_path, seed=1).read_bytes() != first_sheet
    Image.open(sheet_path).save(photo_path := tmp_path / "photo.jpg")
    before = read_contents(tmp_path)
    with pytest.raises(synth.SynthError, match=r"photo\.jpg exists, and is not"):
        synth.preview(scene, photo_path)
    assert read_contents(tmp_path) == before


def test_blend_onto_the_scene_model_raises(scene, tmp_path):
    model_path = synth.blend(scene, tmp_path / "part.blend")
    other_scene = write_scene(tmp_path, [{"class": "part", "model": "part.blend"}], "other.yaml")
    before = model_path.read_bytes()
    with pytest.raises(synth.SynthError, match=r"part\.blend is an input"):
        synth.blend(other_scene, model_path)
    assert model_path.read_bytes() == before


def test_blend_file_rendered_in_plain_blender_equals_the_frame(tmp_path):
    camera = {"resolution": [64, 48], "effects": False}  # effects are applied outside Blender
    scene = write_scene(tmp_path, [CUBE], environment={}, camera=camera)
    expected_image = read_images(
        synth.render(scene, tmp_path / "out", frames=4, quality="paper").folder
    )[3]
    blend_path = synth.blend(scene, tmp_path / "frame.blend", frame=3, quality="paper")
    script = f"""
import bpy, json
bpy.ops.wm.open_mainfile(filepath={str(blend_path)!r})
scene = bpy.context.scene
scene.render.filepath = {str(tmp_path / "actual.png")!r}
bpy.ops.render.render(write_still=True)
recipe = [scene.cycles.samples, scene.cycles.max_bounces, scene.cycles.use_denoising]
open({str(tmp_path / "recipe.json")!r}, "w").write(json.dumps(recipe))
"""
    subprocess.run([provide_blender_python(), "-c", script], check=True, capture_output=True)
    actual_image = np.asarray(Image.open(tmp_path / "actual.png").convert("RGB"), dtype=int)
    assert abs(actual_image - expected_image).mean() < 1.5
    assert json.loads((tmp_path / "recipe.json").read_text()) == [32, 12, True]


def test_describe_exit_with_missing_system_library_gives_the_install_command():
    log = "ImportError: libXi.so.6: cannot open shared object file: No such file or directory"
    assert "libXi.so.6" in describe_exit(1, log) and "apt-get install libx11-6" in describe_exit(
        1, log
    )


def test_preview_default_name_taken_by_a_photo_writes_a_numbered_sheet(scene, monkeypatch):
    monkeypatch.chdir(scene.parent)
    photo_path = scene.with_name("preview.jpg")
    photo_path.write_bytes(b"a user's file")
    for _ in range(2):
        output = CliRunner().invoke(main, ["preview", str(scene)]).output
        assert "Contact sheet: preview-2.jpg" in output
    assert photo_path.read_bytes() == b"a user's file"


def test_preview_with_unplaced_copies_reports_them(scene, tmp_path, monkeypatch):
    sample_frame = RenderJob.sample_frame
    monkeypatch.setattr(
        RenderJob,
        "sample_frame",
        lambda job, index: replace(sample_frame(job, index), unplaced_counts={"objects[0]": 2}),
    )
    output = CliRunner().invoke(main, ["preview", str(scene), "--out", tmp_path / "a.jpg"]).output
    assert "No room for 2 copies in 1 frames (objects[0]: 2)" in output
