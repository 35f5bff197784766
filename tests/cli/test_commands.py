import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from synth.cli import dataset_commands, detector_commands, main, render_commands, scene_commands


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_loaded_modules(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_help_import_loads_no_heavy_module():
    loaded = list_loaded_modules("import synth.cli")
    assert "click" in loaded
    assert not {"numpy", "pydantic", "rich", "bpy", "PIL", "cv2", "yaml"} & loaded


def test_dataset_functions_import_does_not_load_the_scene_schema():
    loaded = list_loaded_modules("from synth import check, export, merge, report")
    assert "synth.dataset.records" in loaded and "pydantic" not in loaded


def test_render_without_scene_uses_scara_cell_and_prints_only_the_summary(tmp_path):
    command = [sys.executable, "-m", "synth", "render", "--frames", "2", "--resolution", "96x54"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    prefixes = ["Scene: scara_cell", "Blender", "datasets", "Labels:", "In view without", "Contact"]
    assert all(map(str.startswith, result.stdout.splitlines(), prefixes, strict=True))
    assert all(line.startswith("Rendering") for line in result.stderr.splitlines())
    assert "frames/s" in result.stderr and "left" in result.stderr
    assert (tmp_path / "datasets/scara_cell/preview.jpg").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("render --shard 4/3", "shard is '4/3'; expected 1/3 to 3/3."),
        ("render --shard two", "such as 2/3"),
        ("render --resolution 99999x99999", "--resolution: 99999 is out of range"),
        ("render --resolution 8000x8000", "--resolution: use at most 40 megapixels"),
        ("render --resolution big", "such as 1920x1080"),
        ("render --frames 0", "--frames: 0 is out of range: use at least 1"),
        ("render scara_cel", "Did you mean 'scara_cell'?"),
        ("merge", "No shards in"),
        ("merge nowhere", "nowhere is not a directory"),
        ("preview --out sheet.txt", "ends in .jpg"),
        ("blend --frame -1", "frame is -1; expected an index of at least 0"),
    ],
)
def test_main_with_invalid_input_reports_an_error_and_writes_nothing(tmp_path, arguments, message):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code != 0 and message in result.output
    assert not list(tmp_path.iterdir())


def test_preview_with_output_below_a_file_fails_before_rendering(tmp_path):
    (tmp_path / "notes").touch()
    result = CliRunner().invoke(main, ["preview", "--out", "notes/sheet.jpg"])
    assert "notes, which is a file" in result.output and "Scene" not in result.output


def test_main_registers_every_command_with_help_for_every_option():
    registered = [*main.commands.values(), *render_commands.cluster.commands.values()]
    modules = scene_commands, render_commands, dataset_commands, detector_commands
    members = [member for module in modules for member in vars(module).values()]
    assert {member for member in members if isinstance(member, click.Command)} == set(registered)
    for command in registered:
        assert all(option.help for option in command.params if isinstance(option, click.Option))
