"""Windows' consoles and shells, simulated."""

import os
import subprocess
import sys

from synth.cli import expand_windows_arguments
from tests.support import write_scene


def test_cli_with_cp1252_output_prints_a_non_latin_file_name(tmp_path):
    cube = {"class": "łożysko", "box": (0.1, 0.1, 0.1)}
    scene = write_scene(tmp_path, [cube], "łożysko.yaml", camera={"resolution": [32, 24]})
    result = subprocess.run(
        [sys.executable, "-m", "synth", "render", scene, "--out", tmp_path / "out"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert result.returncode == 0 and r"Labels: \u0142o\u017cysko 1" in result.stdout


def test_expand_windows_arguments_expands_wildcards_and_keeps_passwords(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORD", "substituted")
    for name in ("b.stl", "a.stl", "nut [2].step", "nut 2.step"):
        (tmp_path / name).touch()
    literals = ["rtsp://user:pa$WORD$$%WORD%@camera/live?a=*", "$WORD.obj", "nut [2].step"]
    assert expand_windows_arguments(["*.stl", *literals]) == ["a.stl", "b.stl", *literals]
