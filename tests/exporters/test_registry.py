"""Formats that another distribution registers through entry points."""

import os
import subprocess
import sys

import pytest

import synth
from synth.exporters import FORMATS, load_exporter

PLUGIN_MODULE = """
from synth.exporters.context import Exporter

def write_counts(context):
    context.make_directories("images")
    lines = []
    for index, sample in enumerate(context.iter_samples()):
        suffix = context.images.add(sample.item.image_path, f"images/{index}")
        lines.append(f"{index}{suffix},{len(sample.labelled_instances)}")
    context.write_lines("counts.csv", lines)

EXPORTER = Exporter(write_counts, default_image_mode="jpeg")
"""
ENTRY_POINTS = """
[synth.exporters]
Counts = counts_plugin:EXPORTER
coco = counts_plugin:EXPORTER
missing = absent_module:EXPORTER
function = counts_plugin:write_counts
"""


@pytest.fixture
def run_with_plugin(tmp_path):
    """Return a function that runs Python code with the plugin's distribution on its path."""
    site_directory = tmp_path / "site"
    metadata_directory = site_directory / "counts_plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: counts-plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(ENTRY_POINTS)
    (site_directory / "counts_plugin.py").write_text(PLUGIN_MODULE)
    search_path = os.pathsep.join([str(site_directory), *sys.path])

    def run_code(code, *arguments):
        return subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": search_path},
            capture_output=True,
            text=True,
            check=False,
        )

    return run_code


def test_export_command_with_plugin_format_writes_its_files(run_with_plugin, photos, tmp_path):
    arguments = ["export", photos, "--format", "counts", "--out", tmp_path / "out"]
    process = run_with_plugin("from synth.cli import main; main()", *arguments)
    assert process.returncode == 0, process.stderr
    lines = (tmp_path / "out/counts.csv").read_text().split()
    assert lines == ["0.jpg,1", "1.jpg,0", "2.jpg,1", "3.jpg,1"]
    assert len(list(tmp_path.glob("out/images/*.jpg"))) == 4


def test_registry_with_plugin_imports_no_format_and_keeps_builtin_names(run_with_plugin):
    process = run_with_plugin(
        "import sys\n"
        "from synth.exporters import FORMATS, load_exporter\n"
        "assert 'counts' in FORMATS\n"
        "assert not {'counts_plugin', 'numpy', 'cv2'} & set(sys.modules)\n"
        "assert load_exporter('coco').write.__module__ == 'synth.exporters.coco'\n"
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("format", "message"),
    [("missing", "Cannot load absent_module:EXPORTER"), ("function", "has type function")],
)
def test_load_exporter_with_invalid_entry_point_names_it(run_with_plugin, format, message):
    process = run_with_plugin(f"import synth.exporters as e; e.load_exporter({format!r})")
    assert "SynthError" in process.stderr
    assert message in process.stderr


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "bop"])
def test_export_with_scene_for_format_without_one_raises(photos, tmp_path, format):
    assert not load_exporter(format).accepts_scene
    with pytest.raises(synth.SynthError, match=f"'{format}' uses no scene"):
        synth.export(photos, tmp_path / "out", format=format, scene="scene.yaml")
