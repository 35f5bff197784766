"""The commands `render`, `merge`, `preview`, `blend`, `schema`, `cluster` and `doctor`."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import synth
from synth.cli import common
from synth.cli.common import run_with_progress
from synth.utils.progress import Progress

if TYPE_CHECKING:
    from synth.dataset.summary import DatasetSummary


_KEY_VARIABLE = "SYNTH_CLUSTER_KEY"  # importing it from cluster.config would import Dask
_PORT = click.IntRange(0, 65535)


def _run_with_blender(function_name: str, arguments: dict[str, Any]) -> Any:
    """Call `synth.<function_name>`, starting Blender while its module is imported."""
    from synth.blender.client import prestart_blender

    with prestart_blender():
        return run_with_progress(getattr(synth, function_name), **arguments)


def _print_summary(summary: DatasetSummary) -> None:
    click.echo(f"{summary.folder}: {summary.frames} frames, {summary.new_frames} of them new")
    click.echo("Labels: " + ", ".join(f"{name} {count}" for name, count in summary.labels.items()))
    for line in summary.describe_omissions():
        click.echo(line)
    if summary.frames:
        click.echo(f"Contact sheet: {summary.folder / 'preview.jpg'}")


@click.command()
@common.scene_argument
@click.option(
    "--out", type=Path, metavar="DIR", help="Dataset directory. Default: one in datasets/."
)
@click.option("--frames", type=int, metavar="N", help="Total frame count, over all shards.")
@click.option("--shard", metavar="I/N", help="Render only shard I of N, such as 2/3.")
@common.seed_option
@common.resolution_option
@common.quality_option
@click.option(
    "--format", type=click.Choice(["png", "jpeg"], case_sensitive=False), help="Image format."
)
@click.option("--depth", is_flag=True, default=None, help="Also write metric depth maps.")
@common.device_option
@click.option(
    "--processes",
    type=int,
    metavar="N",
    help="Blender processes per machine. Default: as many as cores and memory allow.",
)
@click.option("--cluster", metavar="ADDRESS", help="Dask scheduler whose workers render.")
def render(**arguments: Any) -> None:
    """Render a labelled YOLO dataset.

    SCENE is a YAML file, or a shipped scene: scara_cell or single_part. The default is scene.yaml
    in the working directory, else scara_cell. Rerun the command to resume, or with a larger
    --frames to extend the dataset.
    """
    _print_summary(_run_with_blender("render", arguments))


@click.command()
@click.argument("folders", nargs=-1, type=Path, metavar="[DIR]...")
@click.option(
    "--out", type=Path, metavar="DIR", help="Dataset directory. Default: one in datasets/."
)
@click.option(
    "--images",
    type=click.Choice(["copy", "link"]),
    default="copy",
    show_default=True,
    help="Copy or hard-link the images. Hard links use no disk space, but share any in-place "
    "edit with the shards.",
)
def merge(**arguments: Any) -> None:
    """Verify a run's shards and merge them into one dataset.

    Each DIR is a shard or contains shards. By default, the working directory is searched.
    """
    _print_summary(run_with_progress(synth.merge, **arguments))


@click.command()
@common.scene_argument
@click.option("--out", type=Path, metavar="FILE", help="Output image. Default: preview.jpg.")
@click.option("--frames", type=int, metavar="N", help="Frame count. Default: 12.")
@common.seed_option
@common.resolution_option
@common.quality_option
@common.device_option
def preview(**arguments: Any) -> None:
    """Render a contact sheet of a scene's first frames, with boxes."""
    click.echo(f"Contact sheet: {_run_with_blender('preview', arguments)}")


@click.command()
@common.scene_argument
@click.option("--frame", type=int, metavar="K", default=0, help="Frame index. Default: 0.")
@click.option("--out", type=Path, metavar="FILE", help="Output file. Default: frame-NNNNNN.blend.")
@common.seed_option
@common.resolution_option
@common.quality_option
def blend(**arguments: Any) -> None:
    """Save one frame as a .blend file to open in Blender."""
    click.echo(f"Saved {_run_with_blender('blend', arguments)}")


@click.command()
def schema() -> None:
    """Print the JSON schema of scene files, for editors."""
    from synth.scene.schema import build_json_schema

    click.echo(json.dumps(build_json_schema(), indent=1))


_cores_option = click.option(
    "--cores", type=int, metavar="N", help="CPU cores to use. Default: all."
)


@click.group()
def cluster() -> None:
    """Distribute rendering over several machines with Dask."""


@cluster.command()
@click.option("--host", metavar="ADDRESS", help="Local address to listen on. Default: all.")
@click.option(
    "--port", type=_PORT, default=8786, show_default=True, metavar="P", help="Scheduler port."
)
@click.option("--worker/--no-worker", default=True, help="Also run a worker on this machine.")
@_cores_option
@click.option("--new-key", is_flag=True, help="Generate a new key, which revokes the old one.")
def start(**arguments: Any) -> None:
    """Start a scheduler, and print the command that joins it.

    Every connection uses mutual TLS. The scheduler runs until Ctrl-C.
    """
    from synth.rendering.cluster.launcher import start_cluster

    with suppress(KeyboardInterrupt):
        run_with_progress(start_cluster, **arguments)


def _move_key_to_environment(key: str) -> None:
    """Re-execute with `key` in the environment, since any POSIX user can list command lines."""
    arguments = [
        argument for argument in sys.orig_argv if argument not in ("--key", key, f"--key={key}")
    ]
    if os.name == "posix" and arguments != sys.orig_argv:
        os.execve(
            sys.executable, [sys.executable, *arguments[1:]], os.environ | {_KEY_VARIABLE: key}
        )


@cluster.command()
@click.argument("address")
@click.option(
    "--key", metavar="KEY", help="The key that `synth cluster start` printed. It is saved."
)
@_cores_option
@click.option("--name", help="Worker name in progress output. Default: the hostname.")
@click.option(
    "--worker-port",
    type=_PORT,
    default=0,
    metavar="P",
    help="Port to listen on, for firewall rules. Default: any free port.",
)
def join(**arguments: Any) -> None:
    """Run a render worker for the scheduler at ADDRESS, until Ctrl-C."""
    if arguments["key"]:
        _move_key_to_environment(arguments["key"])
    from synth.rendering.cluster.launcher import join_cluster

    with suppress(KeyboardInterrupt):
        run_with_progress(join_cluster, **arguments)


class _StderrProgress(Progress):
    def log_message(self, message: str) -> None:
        click.echo(message, err=True)


@click.command()
@common.device_option
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def doctor(device: str, as_json: bool) -> None:
    """Report Python, Blender, libraries and devices, and time a frame."""
    from synth.rendering.diagnostics import doctor

    report = doctor(device=device, progress=_StderrProgress())
    click.echo(json.dumps(asdict(report), indent=1) if as_json else report)
    if report.problems:
        sys.exit(1)
