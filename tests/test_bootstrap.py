import os
import platform
import sys
from pathlib import Path

import pytest

import bootstrap

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows finds its Pythons through `py`")
REAL_PYTHON = sys.executable


@pytest.fixture
def search_directory(monkeypatch, tmp_path):
    """Run the script on another Python version, with no network and an empty PATH directory."""
    other_python = tmp_path / "other-python"
    other_python.write_text("#!/bin/sh\necho 3.99 /other-python\n")
    other_python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(other_python))
    monkeypatch.setattr(bootstrap, "download_python", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_find_python_from_another_version_returns_the_required_one(search_directory):
    (search_directory / f"python{bootstrap.PYTHON_VERSION}").symlink_to(REAL_PYTHON)
    assert Path(bootstrap.find_python()).samefile(REAL_PYTHON)


def test_find_python_without_the_required_version_gives_the_install_command(search_directory):
    with pytest.raises(SystemExit, match=r"(?s)libraries need 3\.14.*\n  .*install.*3\.14"):
        bootstrap.find_python()


def test_create_environment_over_another_version_refuses_and_keeps_it(
    search_directory, monkeypatch
):
    (search_directory / "pip").touch()
    monkeypatch.setattr(bootstrap, "PYTHON", search_directory / "other-python")
    with pytest.raises(SystemExit, match="Delete it"):
        bootstrap.create_environment()
    assert (search_directory / "pip").exists()


def test_main_on_macos_14_exits_before_installing(monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.7.1", ("", "", ""), "arm64"))
    monkeypatch.setattr(bootstrap, "create_environment", lambda: pytest.fail("it installed"))
    with pytest.raises(SystemExit, match=r"macOS 14\.7\.1; OpenCV's wheels need macOS 15"):
        bootstrap.main("demo")
