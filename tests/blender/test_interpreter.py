"""Blender's Python environment, set up by real uv from a one-package index on disk."""

import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import synth
from synth.blender import interpreter
from synth.blender.client import BlenderClient
from synth.blender.interpreter import PYTHON_VARIABLE, find_blender_python, provide_blender_python
from synth.cli import main


def write_wheel(directory):
    with zipfile.ZipFile(directory / "bpy-0.0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("bpy.py", "IS_TEST_DOUBLE = True\n")
        wheel.writestr(
            "bpy-0.0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bpy\nVersion: 0.0.1\n"
        )
        wheel.writestr("bpy-0.0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("bpy-0.0.1.dist-info/RECORD", "")


@pytest.fixture
def index_directory(tmp_path, monkeypatch):
    """An empty cache, and requirements that name only a wheel in this directory."""
    directory = tmp_path / "index"
    directory.mkdir()
    requirements_path = tmp_path / "requirements.txt"
    requirements_path.write_text(f"--no-index\n--find-links {directory.as_uri()}\nbpy==0.0.1\n")
    monkeypatch.setattr(interpreter, "REQUIREMENTS_PATH", requirements_path)
    monkeypatch.delenv(PYTHON_VARIABLE)
    monkeypatch.setenv("SYNTH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    return directory


def test_provide_blender_python_called_concurrently_creates_one_environment(index_directory):
    write_wheel(index_directory)
    with ThreadPoolExecutor(3) as executor:
        (python,) = set(executor.map(lambda _: provide_blender_python(), range(3)))
    script = "import bpy, sys; print(bpy.IS_TEST_DOUBLE, *sys.version_info[:2])"
    assert subprocess.check_output([python, "-c", script], text=True).split() == ["True", "3", "13"]
    assert find_blender_python() == python


def test_provide_blender_python_after_failed_and_killed_setups_recovers(index_directory, tmp_path):
    with pytest.raises(synth.SynthError, match=r"Installing Blender .* UV_DEFAULT_INDEX"):
        provide_blender_python()
    assert find_blender_python() is None
    partial_directory = tmp_path / "cache/blender-env/.partial-killed"
    (partial_directory / "env/bin").mkdir(parents=True)
    write_wheel(index_directory)
    assert provide_blender_python().exists() and not partial_directory.exists()


def test_provide_blender_python_without_its_python_gives_the_install_command(
    index_directory, monkeypatch
):
    monkeypatch.setattr(interpreter, "PYTHON_VERSION", "3.99")
    with pytest.raises(synth.SynthError, match=r"(?s)needs Python 3\.99.*\n  .*install"):
        provide_blender_python()


def test_dataset_commands_and_bad_input_never_set_up_blender(
    scara_dataset, index_directory, tmp_path
):
    for arguments in (
        ["check", scara_dataset],
        ["export", scara_dataset, "--format", "coco", "--out", tmp_path / "coco"],
        ["render", "no_such_scene"],
    ):
        CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (tmp_path / "coco/annotations").is_dir() and not list(tmp_path.glob("cache/blender*"))


def test_blender_with_unusable_configured_python_names_the_fix(monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, "no-such-python")
    with pytest.raises(synth.SynthError, match=f"{PYTHON_VARIABLE} is no-such-python; expected"):
        BlenderClient()
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)
    with (
        BlenderClient() as blender,
        pytest.raises(synth.SynthError, match=r"(?s)'bpy'.* -m pip install"),
    ):
        blender.query_info(gpus=False)


def test_blender_ignores_the_callers_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError('built for another Python')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with BlenderClient() as blender:
        assert blender.query_info(gpus=False).version == interpreter.get_bpy_version()


def test_pinned_requirements_satisfy_the_declared_group():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    lines = interpreter.REQUIREMENTS_PATH.read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    requirements = [*map(Requirement, project["dependency-groups"]["blender"])]
    assert requirements
    for requirement in requirements:
        assert pins[requirement.name.lower()] in requirement.specifier
