"""The `synth` command. Subcommands import the Python API lazily, so that `--help` is fast."""

import glob
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from synth.cli import dataset_commands, detector_commands, render_commands, scene_commands
from synth.cli.common import exit_on_interrupt
from synth.utils.disk_space import report_full_disk
from synth.utils.errors import SynthError

_INTERRUPT_MESSAGE = "Stopped. Finished work is kept, and the same command resumes."


def expand_windows_arguments(arguments: Sequence[str]) -> list[str]:
    """Expand `~` and wildcards, which Windows shells pass on, and leave URLs as typed.

    Click's own expansion also substitutes `$NAME` and `%NAME%`, even within a password.
    """
    expanded = []
    for argument in arguments:
        if "://" in argument:
            expanded.append(argument)
        else:
            path = os.path.expanduser(argument)  # noqa: PTH111
            is_literal = os.path.lexists(path)  # such as "bracket [2].stl"
            matches = [] if is_literal else glob.glob(path, recursive=True)  # noqa: PTH207
            expanded += sorted(matches) or [path]
    return expanded


class _RootGroup(click.Group):
    """Reports expected errors and Ctrl-C as one message, without a traceback."""

    def main(self, args: Sequence[str] | None = None, *positional: Any, **options: Any) -> Any:
        # Redirected output has the locale's encoding, which may lack characters of a file name.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if args is None and os.name == "nt":
            args = expand_windows_arguments(sys.argv[1:])
        return super().main(args, *positional, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with exit_on_interrupt(_INTERRUPT_MESSAGE), report_full_disk():
                return super().invoke(ctx)
        except SynthError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # click exits without a message
        except OSError as error:
            path_prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{path_prefix}{error.strerror or error}.") from None


@click.group(
    cls=_RootGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        scene_commands.init,
        scene_commands.inspect,
        scene_commands.match,
        scene_commands.calibrate,
        render_commands.render,
        render_commands.merge,
        render_commands.preview,
        render_commands.blend,
        render_commands.schema,
        render_commands.cluster,
        render_commands.doctor,
        dataset_commands.augment,
        dataset_commands.export,
        dataset_commands.check,
        dataset_commands.report,
        dataset_commands.photos,
        detector_commands.train,
        detector_commands.evaluate,
        detector_commands.detect,
    ],
)
@click.version_option(package_name="synth")
def main() -> None:
    """Render labelled datasets from CAD models, and train object detectors on them."""
