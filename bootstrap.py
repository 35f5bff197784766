"""Installs synth into .venv, on a machine that has only Python.

python bootstrap.py demo      render a small SCARA dataset and its contact sheet into demo/
python bootstrap.py test      run the tests; further arguments go to pytest
python bootstrap.py install   only install, with every extra
"""

from __future__ import annotations  # this script runs on any Python from 3.8

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
EXECUTABLE = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PYTHON = VENV / EXECUTABLE
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
MIN_MACOS_VERSION = 15
UNSUPPORTED_PLATFORMS = (("darwin", "x86_64"), ("linux", "aarch64"))
EXTRAS = {"demo": "", "test": "[dev]", "install": "[all]"}
DEMO_ARGUMENTS = ("scara_cell", "--frames", "12", "--resolution", "640x360", "--out", "demo")
INSTALL_PYTHON_COMMANDS = {
    "win32": f"winget install Python.Python.{PYTHON_VERSION}",
    "darwin": f"brew install python@{PYTHON_VERSION}",
    "linux": f"sudo apt-get install pipx && pipx run uv python install {PYTHON_VERSION}",
}


def run_python(*arguments: object) -> None:
    """Run the environment's Python, and exit with its status if it fails."""
    if exit_code := subprocess.call([str(PYTHON), *map(str, arguments)], cwd=ROOT):
        sys.exit(exit_code)


def validate_platform() -> None:
    if (sys.platform, platform.machine()) in UNSUPPORTED_PLATFORMS:
        sys.exit(
            f"Blender 5 has no wheel for {platform.system()} on {platform.machine()}. Use Linux or "
            "Windows on x86-64, or an arm64 Python on a Mac with Apple silicon."
        )
    macos_version = platform.mac_ver()[0]
    if macos_version and int(macos_version.split(".")[0]) < MIN_MACOS_VERSION:
        sys.exit(
            f"This is macOS {macos_version}; OpenCV's wheels need macOS {MIN_MACOS_VERSION} or "
            "later. Update macOS. Nothing was installed."
        )


def query_python(*launcher: object) -> str | None:
    """Return the executable that `launcher` starts, if it has the required version."""
    script = "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"
    with suppress(OSError, subprocess.CalledProcessError):
        output = subprocess.check_output(
            [*map(str, launcher), "-c", script],
            # pyenv hides the versions that are not selected.
            env={**os.environ, "PYENV_VERSION": PYTHON_VERSION, "PYTHONIOENCODING": "utf-8"},
            encoding="utf-8",
        )
        version, executable = output.strip().split(" ", 1)
        return executable if version == PYTHON_VERSION else None
    return None


def download_python() -> str | None:
    """Return an executable of the required version from uv, or None if uv cannot get one."""
    with suppress(subprocess.CalledProcessError), tempfile.TemporaryDirectory() as directory:
        python = Path(directory, EXECUTABLE)
        subprocess.check_call([sys.executable, "-m", "venv", directory])
        subprocess.check_call(
            [python, "-m", "pip", "install", "-qc", "constraints.txt", "uv"], cwd=ROOT
        )
        return query_python(
            python.with_name("uv"), "run", "--no-project", "--python", PYTHON_VERSION, "python"
        )
    return None


def find_python() -> str:
    """Return an executable of the required version, whichever version runs this script."""
    launcher = ["py", f"-{PYTHON_VERSION}"] if os.name == "nt" else [f"python{PYTHON_VERSION}"]
    if executable := query_python(sys.executable) or query_python(*launcher) or download_python():
        return executable
    command = INSTALL_PYTHON_COMMANDS.get(sys.platform, INSTALL_PYTHON_COMMANDS["linux"])
    sys.exit(
        f"This is Python {platform.python_version()}; synth's libraries need {PYTHON_VERSION}, "
        "which was neither found nor downloadable. Install it, and run this script again:\n"
        f"  {command}"
    )


def create_environment() -> None:
    if not (PYTHON.exists() and any(PYTHON.parent.glob("pip*"))):
        if subprocess.call([find_python(), "-m", "venv", str(VENV)]):
            sys.exit(
                "Python could not create .venv. On Debian or Ubuntu, run:\n"
                f"  sudo apt-get install python{PYTHON_VERSION}-venv"
            )
    elif not query_python(PYTHON):
        sys.exit(f"{VENV} has another Python than {PYTHON_VERSION}. Delete it, and run this again.")


def install_synth(extras: str) -> None:
    requirements = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    digest = hashlib.sha256(requirements + extras.encode()).hexdigest()[:16]
    marker_path = VENV / f"installed-{digest}"
    if not marker_path.exists():
        print("Installing synth into .venv. This takes a few minutes, once.", flush=True)
        run_python("-m", "pip", "install", "--quiet", "-c", "constraints.txt", "-e", f".{extras}")
        marker_path.touch()


def main(command: str = "", *arguments: str) -> None:
    if command not in EXTRAS:
        sys.exit(__doc__)
    validate_platform()
    create_environment()
    install_synth(EXTRAS[command])
    if command == "demo":
        run_python("-m", "synth", "render", *DEMO_ARGUMENTS, *arguments)
    if command == "test":
        run_python("-m", "synth", "doctor")  # sets up Blender, and names a missing library once
        # Threads that spin while they wait would take the other test process's core.
        os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
        run_python("-m", "pytest", "--numprocesses=2", "--dist=worksteal", *arguments)
    else:
        activate = r".venv\Scripts\activate" if os.name == "nt" else "source .venv/bin/activate"
        print(f"To use the synth command yourself: {activate}")


if __name__ == "__main__":
    main(*sys.argv[1:])
