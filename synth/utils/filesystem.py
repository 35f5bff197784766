"""Directory traversal, atomic file writes and directory locks."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from synth.utils.errors import SynthError

IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")
PARTIAL_SUFFIX = ".partial"
REPLACE_TIMEOUT_S = 60.0
OPTIONAL_REPLACE_TIMEOUT_S = 1.0
_MAX_RETRY_DELAY_S = 0.5


def find_existing_ancestor(path: Path) -> Path:
    """Return the absolute `path` if it exists, or else its closest parent that does."""
    path = path.absolute()
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def walk_files(
    directory: Path, suffixes: tuple[str, ...], _ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory that has files with one of `suffixes`, and their sorted names.

    Symbolic links are followed. Names that start with one of `IGNORED_PREFIXES` are skipped.
    """
    if (resolved_path := directory.resolve()) in _ancestors:
        return
    names, subdirectory_names = [], []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(IGNORED_PREFIXES):
                continue
            if entry.is_dir():
                subdirectory_names.append(entry.name)
            elif entry.name.lower().endswith(suffixes):
                names.append(entry.name)
    if names:
        yield directory, sorted(names)
    for name in sorted(subdirectory_names):
        yield from walk_files(directory / name, suffixes, _ancestors | {resolved_path})


def replace_path(source: Path, target: Path, timeout_s: float | None = None) -> None:
    """Rename `source` over `target`, retrying until `timeout_s` while either is held open.

    Windows refuses the rename while a viewer, an indexer or a virus scanner has the file open.
    """
    deadline = time.monotonic() + (REPLACE_TIMEOUT_S if timeout_s is None else timeout_s)
    delay_s = 0.01
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)


@contextmanager
def open_atomic_path(
    path: Path, *, durable: bool = False, optional: bool = False
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block succeeds.

    Args:
        path: The file to write. Its parent directories are created.
        durable: Sync to disk first, so that a power loss leaves the old file or the complete new
            one. Use it for files that have no checksum.
        optional: Keep the old file if another program holds it open. Use it for previews and
            plots, which must not end a long job.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # A process id is unique neither among threads nor among hosts that share a disk.
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        try:
            replace_path(temporary_path, path, OPTIONAL_REPLACE_TIMEOUT_S if optional else None)
        except PermissionError as error:
            if not optional:
                raise SynthError(
                    f"Cannot replace {path}: {error.strerror}. Close the program that has it "
                    "open, and run the same command again."
                ) from None
    except OSError as error:
        # A failed `write` names no file, and a failed copy names its source first.
        if error.errno and (error.filename is None or error.filename2):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(
    path: Path, content: bytes, *, durable: bool = False, optional: bool = False
) -> None:
    """Write `content` to `path` through `open_atomic_path`."""
    with open_atomic_path(path, durable=durable, optional=optional) as temporary_path:
        temporary_path.write_bytes(content)


def link_or_copy(source: Path, target: Path) -> int:
    """Hard-link `target` to `source`, or copy it across volumes. Return the bytes copied."""
    with open_atomic_path(target) as temporary_path:
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            return shutil.copyfile(source, temporary_path).stat().st_size
    return 0


@contextmanager
def lock_directory(
    directory: Path, timeout_s: float = 0, lock_name: str = ".lock"
) -> Iterator[None]:
    """Create `directory` and hold its writer lock, which never outlives this process."""
    from filelock import FileLock, Timeout  # imports asyncio, which would slow `synth --help`

    lock_path = directory / lock_name
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(timeout_s)
    except Timeout:
        raise SynthError(
            f"Another synth command is writing to {directory}. Wait, or choose another --out."
        ) from None
    with lock:
        yield
