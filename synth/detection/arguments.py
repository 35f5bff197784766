"""Type checks for the public functions' arguments, and paths in the form that the user typed."""

import os
from numbers import Integral, Real
from pathlib import Path

import numpy as np

from synth.utils.concurrency import DEVICES
from synth.utils.errors import SynthError, suggest_choice


def _require_type(name: str, value: object, types: tuple[type, ...], expected: str) -> None:
    if not isinstance(value, types):
        raise SynthError(f"`{name}` has type {type(value).__name__}; expected {expected}.")


def require_path(name: str, value: object) -> None:
    """Raise `SynthError` unless the argument `name` is a path."""
    _require_type(name, value, (str, os.PathLike), "a path")


def check_paths(**arguments: object) -> None:
    """Raise `SynthError` unless each argument is a path or None."""
    for name, value in arguments.items():
        if value is not None:
            require_path(name, value)


def check_numbers(*, are_integers: bool = False, **arguments: object) -> None:
    """Raise `SynthError` unless each argument is a number or None."""
    number_type, expected = (Integral, "an integer") if are_integers else (Real, "a number")
    for name, value in arguments.items():
        _require_type(name, value, (number_type, type(None)), expected)


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise SynthError(f"Unknown device '{device}'. {suggest_choice(str(device), DEVICES)}")


def check_size(name: str, size_wh: object) -> None:
    """Raise `SynthError` unless the argument `name` is a pair of positive integers."""
    match size_wh.tolist() if isinstance(size_wh, np.ndarray) else size_wh:
        case [Integral() as width, Integral() as height] if min(int(width), int(height)) > 0:
            return
    raise SynthError(f"`{name}` is {size_wh!r}; expected (width, height) in pixels.")


def make_relative_like(path: Path, argument: str | Path) -> Path:
    """Return `path` relative to the working directory, unless the user's `argument` is absolute.

    Result files are shared, so they must not reveal a directory that the user did not type.
    """
    if Path(argument).is_absolute() or path.drive.casefold() != Path.cwd().drive.casefold():
        return path
    return Path(os.path.relpath(path))
