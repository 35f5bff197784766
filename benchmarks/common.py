"""Argument parsing, timing and table output that the benchmarks share."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

SYNTH_COMMAND = (sys.executable, "-m", "synth")
PEERS_DIRECTORY = Path(__file__).parent / "peers"


def parse_resolution(text: str) -> tuple[int, int]:
    width, height = text.split("x")
    return int(width), int(height)


def format_resolution(resolution: tuple[int, int]) -> str:
    return "x".join(map(str, resolution))


def parse_absolute_path(text: str) -> Path:
    """Return an absolute path. Resolving links would take an interpreter out of its venv."""
    return Path(text).absolute()


def create_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


class Subcommands:
    """A parser whose subcommands are functions of the options and a temporary directory."""

    def __init__(self, description: str) -> None:
        self._parser = create_parser(description)
        self._subparsers = self._parser.add_subparsers(required=True)

    def add(
        self,
        name: str,
        function: Callable[[argparse.Namespace, Path], None],
        *,
        frame_count: int | None = None,
        resolution: tuple[int, int] | None = None,
    ) -> argparse.ArgumentParser:
        """Register `function`, with `--frames` and `--resolution` if they are given defaults."""
        summary = function.__doc__.splitlines()[0]
        parser = self._subparsers.add_parser(name, help=summary, description=function.__doc__)
        parser.set_defaults(function=function)
        if frame_count:
            parser.add_argument("--frames", type=int, default=frame_count)
        if resolution:
            parser.add_argument("--resolution", type=parse_resolution, default=resolution)
        return parser

    def run(self) -> None:
        options = self._parser.parse_args()
        with TemporaryDirectory() as directory:
            options.function(options, Path(directory))


def run_command(*command: object, **subprocess_options) -> str:
    """Return the command's stdout, or exit with all of its output if it fails."""
    arguments = [str(argument) for argument in command]
    process = subprocess.run(arguments, capture_output=True, encoding="utf-8", **subprocess_options)
    if process.returncode:
        sys.exit(
            f"{' '.join(arguments)} exited with status {process.returncode}:\n"
            f"{process.stdout}{process.stderr}"
        )
    return process.stdout


def time_call(function: Callable, /, *arguments, **keywords) -> float:
    """Return the wall-clock seconds of one call."""
    start_s = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_s


def time_synth(*arguments: object) -> float:
    """Return the wall-clock seconds of a `synth` command, including its start-up."""
    return time_call(run_command, *SYNTH_COMMAND, *arguments)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: object) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")
