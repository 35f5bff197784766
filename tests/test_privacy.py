import os
import subprocess
import sys

import synth
from tests.support import read_contents, write_box_model, write_scene

OPT_OUTS = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "NO_ALBUMENTATIONS_UPDATE")


def test_onnxruntime_imported_through_synth_stores_no_device_id(tmp_path):
    unset = (*OPT_OUTS, "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "CI")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    script = (
        "import os, sys, synth; synth.Detector; assert 'onnxruntime' in sys.modules; "
        f"assert all(os.environ[name] == '1' for name in {OPT_OUTS})"
    )
    environment["HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_render_with_absolute_paths_stores_none_and_still_resumes_and_exports(tmp_path):
    project = tmp_path / "confidential"
    project.mkdir()
    cube = {"class": "cube", "model": str(project / write_box_model(project, (0.1, 0.1, 0.1)))}
    scene = write_scene(project, [cube], camera={"resolution": [64, 48]})
    synth.render(scene, tmp_path / "dataset")
    assert synth.render(scene, tmp_path / "dataset", frames=2).new_frames == 1
    synth.augment(tmp_path / "dataset", tmp_path / "augmented", copies=1)
    synth.export(tmp_path / "dataset", tmp_path / "bop", format="bop")
    for output in ("dataset", "augmented", "bop"):
        files = read_contents(tmp_path / output)
        assert files and not [name for name, content in files.items() if b"confidential" in content]
