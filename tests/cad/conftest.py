import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from synth.blender.client import BlenderClient
from synth.blender.interpreter import provide_blender_python
from synth.cad.conversion import ModelFileIndex, run_conversions
from synth.cad.inspection import inspect_converted_model
from synth.cad.library import ModelLoader


@pytest.fixture(scope="session")
def blender():
    with BlenderClient() as client:
        yield client


@pytest.fixture
def load(blender, tmp_path):
    """Return a function that optionally writes a file, imports it and returns its inspection."""

    def load_model(name, content=None, units="", max_triangles=None):
        path = tmp_path / name
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        loader = ModelLoader.from_path(path, ModelFileIndex())
        run_conversions(loader.list_import_tasks(), blender)
        run_conversions(loader.plan_decimation(max_triangles).values(), blender)
        has_unit = loader.is_robot or loader.assemblies[0].metadata.unit_m
        inspection, _ = inspect_converted_model(path, loader, units or (None if has_unit else "m"))
        model = loader.build_model({}, {}, max_triangles)
        return SimpleNamespace(
            **vars(inspection) | {"extents_m": np.array(inspection.extents_m)},
            components=model.components,
            mesh=model.components[0].mesh,
            names=[part.name for part in inspection.parts],
            digest=model.digest,
        )

    return load_model


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Return a directory with one small assembly in each format that Blender writes."""
    directory = tmp_path_factory.mktemp("exported")
    script = Path(__file__).with_name("blender_exports.py")
    subprocess.run([provide_blender_python(), script, directory], check=True, capture_output=True)
    return directory
