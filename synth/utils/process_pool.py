"""An ordered parallel map over processes, for work that holds the GIL."""

import signal
from collections.abc import Callable, Iterator, Sequence
from itertools import batched

from synth.utils.concurrency import count_usable_cores

_MIN_VALUES_PER_PROCESS = 3000  # amortises the start-up time
_MAX_PROCESSES = 4  # the parent writes the files, and cannot keep up with more
_CHUNK_SIZE = 128
_IDLE_TIMEOUT_S = 10  # workers exit if the parent is killed


def _map_chunk[T, R](function: Callable[[T], R], values: Sequence[T]) -> list[R]:
    return list(map(function, values))


def map_processes[T, R](function: Callable[[T], R], values: Sequence[T]) -> Iterator[R]:
    """Yield `function` of each value in order, with at most two chunks buffered per process."""
    process_count = min(
        count_usable_cores(), len(values) // _MIN_VALUES_PER_PROCESS, _MAX_PROCESSES
    )
    if process_count < 2:
        yield from map(function, values)
        return
    # Unlike the standard library's pool, it does not run the caller's script again.
    from loky import ProcessPoolExecutor

    ignore_sigint = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
    with ProcessPoolExecutor(process_count, timeout=_IDLE_TIMEOUT_S, **ignore_sigint) as pool:
        pending = []
        for chunk in batched(values, _CHUNK_SIZE, strict=False):
            pending.append(pool.submit(_map_chunk, function, chunk))
            if len(pending) > 2 * process_count:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()
