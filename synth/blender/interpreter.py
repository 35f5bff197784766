"""The Python environment of Blender's subprocess: `bpy` is built for one Python version only.

This module imports nothing heavy, so that Blender can start before NumPy is loaded.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from synth.utils.cache import get_cache_root
from synth.utils.errors import SynthError, format_command
from synth.utils.filesystem import replace_path

PYTHON_VERSION = "3.13"
PYTHON_VARIABLE = "SYNTH_BLENDER_PYTHON"
REQUIREMENTS_PATH = Path(__file__).with_name("requirements.txt")
_EXECUTABLE = "Scripts/python.exe" if os.name == "nt" else "bin/python"
_INSTALL_PYTHON_COMMANDS = {
    "win32": f"winget install Python.Python.{PYTHON_VERSION}",
    "darwin": f"brew install python@{PYTHON_VERSION}",
}


def get_bpy_version() -> str:
    """Return the pinned version of `bpy`, such as "5.3.1"."""
    return str(re.findall(r"^bpy==([\d.]+)", REQUIREMENTS_PATH.read_text(), re.M)[0])


def _get_environment_directory() -> Path:
    digest = hashlib.sha256(REQUIREMENTS_PATH.read_text().encode()).hexdigest()[:12]
    return get_cache_root() / "blender-env" / digest


def find_blender_python() -> Path | None:
    """Return the interpreter for Blender, or None if its environment is yet to be created."""
    if configured := os.environ.get(PYTHON_VARIABLE):
        if not (executable := shutil.which(Path(configured).expanduser())):
            raise SynthError(
                f"{PYTHON_VARIABLE} is {configured}; expected the executable of a Python "
                f"{PYTHON_VERSION} that has bpy, such as ENV/{_EXECUTABLE}. Correct or unset it."
            )
        return Path(executable).absolute()
    python = _get_environment_directory() / _EXECUTABLE
    return python if python.exists() else None


def describe_incomplete_environment(python: Path) -> str:
    """Return how to repair the environment of `python`, which lacks a pinned package."""
    if PYTHON_VARIABLE not in os.environ:
        return f"Delete {_get_environment_directory()}; synth then creates it again."
    command = format_command(python, "-m", "pip", "install", "-r", REQUIREMENTS_PATH)
    return (
        f"{PYTHON_VARIABLE} must name a Python {PYTHON_VERSION} with Blender's packages. "
        f"Install them:\n  {command}"
    )


def _run_uv(*arguments: object, quiet: bool = False) -> bool:
    """Return whether uv succeeded. Unless `quiet`, its progress and errors go to stderr."""
    from uv import find_uv_bin

    # pyenv hides the versions that are not selected, and uv stops at a shim that fails.
    environment = os.environ | {"PYENV_VERSION": f"{PYTHON_VERSION}:system"}
    environment.setdefault("UV_SYSTEM_CERTS", "1")  # a company's proxy may have its own authority
    process = subprocess.run(
        [find_uv_bin(), *map(str, arguments)],
        cwd=get_cache_root(),  # away from the uv settings of the user's project
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if quiet else None,
    )
    return process.returncode == 0


def _create_environment(directory: Path) -> None:
    if not _run_uv("venv", "--quiet", "--no-project", "--python", PYTHON_VERSION, directory):
        command = _INSTALL_PYTHON_COMMANDS.get(sys.platform) or format_command(
            sys.executable, "-m", "uv", "python", "install", PYTHON_VERSION
        )
        raise SynthError(
            f"Blender needs Python {PYTHON_VERSION}, which was neither found nor downloadable. "
            f"Install it, and run this command again:\n  {command}\n"
            f"On a host with no network, set {PYTHON_VARIABLE} to a prepared environment."
        )
    install = ("pip", "install", "--no-deps", "--python", directory, "-r", REQUIREMENTS_PATH)
    # uv's own cache often has every wheel, and then no network is needed.
    if not (_run_uv(*install, "--offline", quiet=True) or _run_uv(*install)):
        raise SynthError(
            f"Installing Blender (bpy {get_bpy_version()}) into {directory.parent} failed; uv "
            "printed the cause above. Run this command again once that is fixed. For a package "
            f"mirror, set UV_DEFAULT_INDEX. With no network, set {PYTHON_VARIABLE} to a prepared "
            "environment."
        )


def provide_blender_python() -> Path:
    """Return the interpreter for Blender, creating its environment in the cache on first use."""
    if python := find_blender_python():
        return python
    from filelock import FileLock

    directory = _get_environment_directory()
    directory.parent.mkdir(parents=True, exist_ok=True)
    print(f"Setting up Blender {get_bpy_version()} in {directory}, once.", file=sys.stderr)
    with FileLock(directory.parent / ".lock"):
        if not find_blender_python():  # a concurrent command may have finished it
            # These remain after a killed set-up, or after the base Python was uninstalled.
            for stale_directory in (directory, *directory.parent.glob(".partial-*")):
                shutil.rmtree(stale_directory, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory.parent) as parent:
                _create_environment(Path(parent, "env"))
                replace_path(Path(parent, "env"), directory)
    return directory / _EXECUTABLE
