"""Disk-space estimates for long jobs, and the error for a full disk."""

import errno
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from synth.utils.errors import SynthError
from synth.utils.filesystem import find_existing_ancestor
from synth.utils.progress import Progress

MIN_REPORTED_BYTES = 100_000_000
BLOCK_BYTES = 4096
RESUME_HINT = (
    "Finished work is kept. Free some space and run the same command again, or choose an --out on "
    "another disk."
)
_SAMPLE_ITEM_COUNT = 8
_SAMPLE_TIMEOUT_S = 30.0  # after this, two items are enough for an estimate
_CHECK_INTERVAL_S = 1.0


def format_size(size_bytes: float) -> str:
    """Return a size such as "1.4 GB" or "230 MB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return f"{size_bytes / 1e6:.{0 if size_bytes >= 1e7 else 1}f} MB"


def round_up_to_blocks(size_bytes: int) -> int:
    """Return the disk space that a file of `size_bytes` occupies."""
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def get_free_bytes(directory: Path) -> int:
    """Return the free space on the disk of `directory`, which need not exist yet."""
    return shutil.disk_usage(find_existing_ancestor(directory)).free


def require_space(
    directory: Path,
    required_bytes: float,
    progress: Progress | None = None,
    hint: str = RESUME_HINT,
) -> None:
    """Raise unless the disk of `directory` has `required_bytes` free. Log a large requirement."""
    free_bytes = get_free_bytes(directory)
    required, free = format_size(required_bytes), format_size(free_bytes)
    if required_bytes > free_bytes:
        raise SynthError(
            f"{directory} needs about {required} more, and its disk has {free} free. {hint}"
        )
    if progress and required_bytes >= MIN_REPORTED_BYTES:
        progress.log_message(f"Disk: needs about {required}, and {free} is free")


@contextmanager
def report_full_disk(directory: Path | None = None, hint: str = RESUME_HINT) -> Iterator[None]:
    """Convert a full-disk error to a `SynthError` with the destination and `hint`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # For a copy, `filename` is the source, which may be on another disk.
        path = error.filename2 or error.filename or directory
        cause = "The disk is full" if error.errno == errno.ENOSPC else "Your disk quota is used up"
        raise SynthError(f"{cause}{f', at {path}' if path else ''}. {hint}") from None


class DiskMonitor:
    """Extrapolates the size of a job of `item_count` similar items from those written so far.

    It logs the first estimate, and raises `SynthError` as soon as the remainder does not fit.
    """

    def __init__(self, directory: Path, item_count: int, progress: Progress) -> None:
        self._directory = directory
        self._item_count = item_count
        self._progress: Progress | None = progress  # None once the estimate has been logged
        self._written_count = 0
        self._written_bytes = 0
        self._next_check_time = self._start_time = time.monotonic()

    def record_write(self, size_bytes: int, item_count: int = 1) -> None:
        """Account for `item_count` finished items that occupy `size_bytes` in total."""
        self._written_count += item_count
        self._written_bytes += size_bytes
        now = time.monotonic()
        min_count = _SAMPLE_ITEM_COUNT if now < self._start_time + _SAMPLE_TIMEOUT_S else 2
        if min_count <= self._written_count < self._item_count and now >= self._next_check_time:
            mean_bytes = self._written_bytes / self._written_count
            remaining_bytes = mean_bytes * (self._item_count - self._written_count)
            require_space(self._directory, remaining_bytes, self._progress)
            self._progress = None
            self._next_check_time = now + _CHECK_INTERVAL_S
