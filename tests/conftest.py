from pathlib import Path

import pytest

import synth
from synth.blender.interpreter import PYTHON_VARIABLE, provide_blender_python

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PYTHON_VARIABLE, str(provide_blender_python()))  # from the user's own cache
        patch.setenv("SYNTH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Real CAD exports and photos that are kept outside the project."""
    if not SHARED.is_dir():
        pytest.skip("no shared folder beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def scara_dataset(tmp_path_factory, _isolate_cache):
    """Ten real frames of `scara_cell` with depth, rendered once. Copy it before changing it."""
    out = tmp_path_factory.mktemp("scara") / "dataset"
    return synth.render("scara_cell", out, frames=10, resolution=(320, 180), depth=True).folder
