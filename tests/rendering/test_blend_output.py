"""The .blend file that `synth.blend` saves."""

import pytest

import synth
from tests.support import write_scene


def test_blend_second_call_replaces_only_an_unmodified_file(tmp_path):
    scene = write_scene(tmp_path, [{"class": "cube", "box": (0.1, 0.1, 0.1)}])
    path = synth.blend(scene, tmp_path / "frame.blend")
    first_content = path.read_bytes()
    second_content = synth.blend(scene, path, frame=1).read_bytes()
    assert second_content != first_content
    # Blender's own reader opens the signed file.
    assert synth.inspect(path).triangles >= 12

    path.write_bytes(second_content.replace(b"camera", b"CAMERA"))
    with pytest.raises(synth.SynthError, match="not an unmodified output"):
        synth.blend(scene, path)
