"""The error that users see, and helpers for its messages."""

import difflib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class SynthError(Exception):
    """An error that the user can fix. The message states the cause and the fix."""


def suggest_choice(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `choices` to `value`, or lists them all."""
    choices = list(choices)
    matches = difflib.get_close_matches(value.lower(), choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."


def format_command(*arguments: object) -> str:
    """Return a command line, quoted for this platform's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument) for argument in arguments])


def may_contain_secret(text: str) -> bool:
    """Return whether `text` may be a URL with credentials, which a message must not contain."""
    return any(marker in text for marker in ("@", "=", "//"))


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import to a `SynthError` with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        checkout = Path(__file__).parents[2]
        is_checkout = (checkout / "pyproject.toml").is_file()
        # pip finds an installed synth by name, and fetches only what the extra adds.
        target = ("-e", f"{checkout}[{extra}]") if is_checkout else (f"synth[{extra}]",)
        command = format_command(sys.executable, "-m", "pip", "install", *target)
        raise SynthError(
            f"The module {error.name} is missing. Install the extra '{extra}' with:\n  {command}"
        ) from None
