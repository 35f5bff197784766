"""The check that every command applies to its output path, so that no user's file is replaced."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from synth.utils.errors import SynthError
from synth.utils.filesystem import find_existing_ancestor

_SIGNATURE = re.compile(rb"# synth \w+ [0-9a-f]{16}\r?\n")


def _raise_conflict(path: Path, reason: str, hint: str = "Choose another --out.") -> None:
    raise SynthError(f"{path} {reason}. Nothing was changed. {hint}")


def _validate_location(path: Path, inputs: Iterable[Path]) -> None:
    resolved_path = path.resolve()
    for input_path in inputs:
        resolved_input = input_path.resolve()
        if resolved_path == resolved_input:
            _raise_conflict(path, "is an input of this command")
        if resolved_path.is_relative_to(resolved_input):
            _raise_conflict(path, f"is inside {input_path}, which is an input of this command")
    if not (ancestor := find_existing_ancestor(path.absolute().parent)).is_dir():
        _raise_conflict(path, f"is under {ancestor}, which is a file")


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries of `directory` other than hidden ones, such as locks and partial files."""
    return list(directory.glob("[!.]*"))


def validate_output_directory(
    path: Path,
    inputs: Iterable[Path] = (),
    find_conflict: Callable[[], str | None] = lambda: "is not empty",
) -> None:
    """Raise `SynthError` unless a command may write to the directory `path`.

    Args:
        path: The output directory, which need not exist.
        inputs: Files and directories that the command reads. `path` must lie outside them.
        find_conflict: Called only if `path` has visible entries. Returns None if the command may
            resume or replace them, or else the reason as a predicate, such as "is not empty".
    """
    _validate_location(path, inputs)
    if path.exists() and not path.is_dir():
        _raise_conflict(path, "is a file")
    if list_visible_entries(path) and (reason := find_conflict()):
        _raise_conflict(path, reason)


def validate_output_file(
    out: str | Path,
    *suffixes: str,
    command: str,
    inputs: Iterable[Path] = (),
    is_replaceable: Callable[[bytes], bool] | None = None,
) -> Path:
    """Return `out` as a path, or raise `SynthError` if `synth COMMAND` may not write that file.

    Args:
        out: The output file, which need not exist.
        suffixes: The permitted suffixes, in lower case.
        command: The command's name. A file that it signed with `sign_output` may be replaced.
        inputs: Files and directories that the command reads. `out` must lie outside them.
        is_replaceable: Recognises the content of an earlier output that carries no signature.
    """
    path = Path(out)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SynthError(f"--out {out}: expected a file name that ends in {' or '.join(suffixes)}.")
    _validate_location(path, inputs)
    if path.exists() and (content := path.read_bytes()):
        is_signed = content == sign_output(content, command)
        if not (is_signed or (is_replaceable and is_replaceable(content))):
            reason = f"exists, and is not an unmodified output of `synth {command}`"
            _raise_conflict(path, reason, "Choose another --out, or delete it.")
    return path


def choose_output_file(default_path: Path, command: str) -> Path:
    """Return `default_path`, or else the first of NAME-2, NAME-3... that `command` may write."""
    path = default_path
    numbers = count(2)
    while path.exists():
        with suppress(SynthError):
            return validate_output_file(path, path.suffix, command=command)
        path = default_path.with_stem(f"{default_path.stem}-{next(numbers)}")
    return path


def remove_signature(content: bytes) -> bytes:
    """Return `content` without the line that `sign_output` appended, if it ends with one."""
    start = content.rfind(b"# synth ", -64)
    return content[:start] if start >= 0 and _SIGNATURE.fullmatch(content, start) else content


def sign_output(content: bytes, command: str) -> bytes:
    """Append a line with the command's name and a digest, by which any later edit is detected.

    YAML reads the line as a comment. JPEG, PNG and .blend readers stop before it.
    """
    content = remove_signature(content)
    return content + f"# synth {command} {hashlib.sha256(content).hexdigest()[:16]}\n".encode()
