"""The local, content-addressed cache of converted models and background images.

A process leases each entry when it first asks for its path, and `prune_cache` evicts only entries
that no running process has leased. An entry's modification time is that of its last use.
"""

import atexit
import math
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from platformdirs import user_cache_path

from synth.utils.errors import SynthError
from synth.utils.filesystem import PARTIAL_SUFFIX

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_MAX_GB = 10
# An older synth takes no leases, and a temporary file has none: both are kept for this long.
STALE_AGE_S = 24 * 3600
_LOCK_TIMEOUT_S = 60
_LEASE_DIRECTORY = "synth-leases"
# Nothing is deleted unless both its directory's name and its own are ones that synth generates.
_DIRECTORY_NAME = re.compile(r"(meshes(?=-\d+-bpy-)|backdrops)-(\d+)(?:-bpy-\d[\w.+]*)?")
_DIGEST = "[0-9a-f]{64}"
_FILE_NAMES = {
    "meshes": rf"(?:{_DIGEST}|box|cylinder|sphere)\.(?:whole|\d+)\.npz|{_DIGEST}\.(?:npz|json)",
    "backdrops": rf"{_DIGEST}\.(?:jpg|hdr)",
}
_LEASE_NAME = re.compile(r"[0-9a-f]{32}\.names")


def get_cache_root() -> Path:
    return Path(os.environ.get("SYNTH_CACHE") or user_cache_path("synth")).absolute()


def get_max_cache_bytes() -> float:
    text = os.environ.get("SYNTH_CACHE_GB") or DEFAULT_MAX_GB
    try:
        size_gb = float(text)
    except ValueError:
        size_gb = math.nan
    if not size_gb >= 0:
        raise SynthError(
            f"SYNTH_CACHE_GB is {text!r}; expected a size in gigabytes of 0 or more, such as "
            f"{DEFAULT_MAX_GB}. Correct it, or unset it."
        )
    return size_gb * 1e9


def _create_lock(path: Path, timeout_s: float = 0) -> "BaseFileLock":
    from filelock import FileLock  # imports asyncio, which would slow `synth --help`

    return FileLock(path, timeout=timeout_s, thread_local=False)


class _Lease:
    """The names that this process uses, in a file that is valid while its lock is held."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.path = root / _LEASE_DIRECTORY / f"{os.urandom(16).hex()}.names"
        self.cache_lock = _create_lock(self.path.with_name("cache.lock"), _LOCK_TIMEOUT_S)
        self._liveness_lock = _create_lock(self.path.with_suffix(".lock"))
        self.use_times: dict[str, float] = {}

    def add(self, name: str) -> None:
        if name in self.use_times:
            self.use_times[name] = time.monotonic()
            return
        self.use_times[name] = time.monotonic()
        # A read-only cache takes no lease, and a missing entry is about to be written.
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.cache_lock:
                if not self._liveness_lock.is_locked:
                    self._liveness_lock.acquire()
                    atexit.register(self._remove)
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(f"{name}\n")
            os.utime(self._root / name)

    def release_unused(self, grace_s: float) -> None:
        """Release the names that no `CachedFile` holds and that were unused for `grace_s`."""
        live_names = {file.name for file in _live_files.values()}
        deadline = time.monotonic() - grace_s
        self.use_times = {
            name: use_time
            for name, use_time in self.use_times.items()
            if name in live_names or use_time > deadline
        }
        if self._liveness_lock.is_locked:
            with suppress(OSError):  # on a full disk, eviction must still go ahead
                self.path.write_text("".join(f"{name}\n" for name in self.use_times), "utf-8")

    def _remove(self) -> None:
        with suppress(OSError):
            self.path.unlink(missing_ok=True)
            self._liveness_lock.release(force=True)
            self.path.with_suffix(".lock").unlink(missing_ok=True)


_mutex = threading.RLock()
_leases: dict[tuple[int, Path], _Lease] = {}  # by process id and root
_live_files: WeakValueDictionary[int, "CachedFile"] = WeakValueDictionary()


def _get_lease(root: Path) -> _Lease:
    if (key := (os.getpid(), root)) not in _leases:
        _leases[key] = _Lease(root)
    return _leases[key]


class CachedFile:
    """A cache entry. Pickles as its name, which is small and valid on any machine."""

    def __init__(self, name: str, takes_lease: bool = True) -> None:
        """Refer to the entry `name`. An unpickled copy takes no lease: its sender holds one."""
        self.name = name  # relative to the cache's root, with forward slashes
        self._takes_lease = takes_lease
        with _mutex:
            _live_files[id(self)] = self

    @property
    def path(self) -> Path:
        root = get_cache_root()
        if self._takes_lease:
            with _mutex:
                _get_lease(root).add(self.name)
        return root / self.name

    def __reduce__(self) -> tuple[type[Self], tuple[str, bool]]:
        return type(self), (self.name, False)


@dataclass(frozen=True)
class _Entry:
    name: str
    size_bytes: int
    use_time: float
    is_obsolete: bool  # a later converter version has replaced its own
    is_partial: bool


def _scan_files(directory: Path) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError), os.scandir(directory) as files:
        for file in files:
            with suppress(FileNotFoundError):  # a temporary file has been renamed
                if file.is_file(follow_symlinks=False):
                    yield file.name, file.stat()


def _iter_entries(root: Path) -> Iterator[_Entry]:
    versions: dict[str, dict[Path, int]] = defaultdict(dict)
    for directory in root.iterdir():
        if (match := _DIRECTORY_NAME.fullmatch(directory.name)) and not directory.is_symlink():
            versions[match[1]][directory] = int(match[2])
    for kind, directories in versions.items():
        name_pattern = _FILE_NAMES[kind]
        partial_pattern = rf"\.(?:{name_pattern})\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}"
        pattern = re.compile(f"{name_pattern}|({partial_pattern})")
        for directory, version in directories.items():
            is_obsolete = version < max(directories.values())
            for name, status in _scan_files(directory):
                if match := pattern.fullmatch(name):
                    # An older synth's use shows only in the access time.
                    use_time = max(status.st_mtime, status.st_atime if is_obsolete else 0)
                    entry_name = f"{directory.name}/{name}"
                    yield _Entry(entry_name, status.st_size, use_time, is_obsolete, bool(match[1]))


def _read_other_leases(own_path: Path) -> set[str]:
    """Return the names that other processes lease, and delete the leases of those that ended."""
    from filelock import Timeout

    names: set[str] = set()
    for path in own_path.parent.iterdir():
        if path == own_path or not _LEASE_NAME.fullmatch(path.name):
            continue
        try:
            with _create_lock(path.with_suffix(".lock")):
                path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
        except (Timeout, PermissionError):  # another user's lease is assumed to be live
            with suppress(FileNotFoundError):
                names.update(path.read_text("utf-8").splitlines())
    return names


def _evict_entries(root: Path, leased_names: set[str], max_bytes: float) -> None:
    entries = sorted(_iter_entries(root), key=lambda entry: (not entry.is_obsolete, entry.use_time))
    total_bytes = sum(entry.size_bytes for entry in entries)
    stale_time = time.time() - STALE_AGE_S
    for entry in entries:
        is_stale = (entry.is_obsolete or entry.is_partial) and entry.use_time < stale_time
        is_excess = total_bytes > max_bytes and not entry.is_partial
        if (is_stale or is_excess) and entry.name not in leased_names:
            with suppress(OSError):  # Windows refuses while the file is open
                (root / entry.name).unlink()
                total_bytes -= entry.size_bytes
    for directory in {entry.name.partition("/")[0] for entry in entries if entry.is_obsolete}:
        with suppress(OSError):  # it is not empty
            (root / directory).rmdir()


def prune_cache(grace_s: float = 0) -> None:
    """Evict old converter versions, then the least recently used entries over `SYNTH_CACHE_GB`.

    This process keeps the entries that a `CachedFile` still names, and those that it used in the
    last `grace_s` seconds. Leased entries stay even if they alone exceed the limit.
    """
    max_bytes, root = get_max_cache_bytes(), get_cache_root()
    if not (root / _LEASE_DIRECTORY).is_dir():
        return
    with _mutex, suppress(OSError), (lease := _get_lease(root)).cache_lock:
        lease.release_unused(grace_s)
        _evict_entries(root, _read_other_leases(lease.path) | lease.use_times.keys(), max_bytes)
