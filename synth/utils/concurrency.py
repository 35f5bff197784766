"""Device names, CPU and memory limits, and ordered parallel maps with bounded memory."""

import math
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

DEVICES = ("auto", "cpu", "gpu")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_cgroup_limits(file_name: str) -> list[list[int]]:
    """Return the numbers in `file_name` for this process's control group and its ancestors."""
    limits = []
    with suppress(OSError):
        cgroup = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        for group in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # no such file, or its value is "max"
                words = (_CGROUP_ROOT / group / file_name).read_text().split()
                limits.append([int(word) for word in words])
    return limits


def count_usable_cores() -> int:
    """Return the core count under CPU affinity and any container or Slurm quota."""
    quotas = (math.ceil(quota / period) for quota, period in _read_cgroup_limits("cpu.max"))
    return min([os.process_cpu_count() or 1, *quotas])


def get_usable_memory_bytes() -> int:
    """Return the available memory under any container or Slurm limit."""
    import psutil

    limits = (limit for (limit,) in _read_cgroup_limits("memory.max"))
    return min([int(psutil.virtual_memory().available), *limits])


def map_threads[T, R](
    function: Callable[[T], R], values: Iterable[T], thread_count: int
) -> Generator[R]:
    """Yield `function` of each value in order, with at most two results buffered per thread."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, values, buffersize=2 * thread_count)
