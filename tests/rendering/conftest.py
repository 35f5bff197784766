import pytest

import synth
from tests.rendering.helpers import write_tiny_scene
from tests.support import read_contents


@pytest.fixture(scope="session")
def tiny_scene_path(tmp_path_factory, _isolate_cache):
    return write_tiny_scene(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def expected_contents(tiny_scene_path):
    return read_contents(
        synth.render(tiny_scene_path, tiny_scene_path.parent / "undisturbed").folder
    )
