"""Options and helpers that several commands share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from synth.utils.concurrency import DEVICES


def parse_size_option(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    """Parse "WxH" as width and height."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9}) ?[xX\u00d7] ?(\d{1,9})", text.strip())):
        raise click.BadParameter(f"got '{text}'; expected WIDTHxHEIGHT, such as 1920x1080.")
    return int(match[1]), int(match[2])


scene_argument = click.argument("scene", required=False)
seed_option = click.option(
    "--seed", type=int, metavar="S", help="Random seed; overrides the scene's."
)
resolution_option = click.option(
    "--resolution",
    metavar="WxH",
    callback=parse_size_option,
    help="Image size in pixels; overrides the scene's.",
)
quality_option = click.option(
    "--quality",
    type=click.Choice(["standard", "high", "paper"], case_sensitive=False),
    help="Render preset: standard for training, high for figures, paper for stock Cycles at 32 "
    "samples.",
)
device_option = click.option(
    "--device",
    type=click.Choice(DEVICES, case_sensitive=False),
    default="auto",
    help="Compute device. Default: auto, which uses a GPU if one is available.",
)


def run_with_progress[T](function: Callable[..., T], **arguments: Any) -> T:
    """Call an API function with `progress` set to a terminal progress display."""
    from synth.cli.progress import TerminalProgress

    with TerminalProgress() as progress:
        return function(**arguments, progress=progress)


@contextmanager
def exit_on_interrupt(message: str) -> Iterator[None]:
    """On Ctrl-C, print `message` to standard error and exit with the status of SIGINT."""
    try:
        yield
    except KeyboardInterrupt:
        click.echo(message, err=True)
        raise click.exceptions.Exit(130) from None
