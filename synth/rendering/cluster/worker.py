"""Functions that run on a Dask worker: cache transfer and leased render sessions."""

import asyncio
import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from synth.blender.client import BlenderClient
from synth.rendering.device_allocation import DeviceRequest, allocate_devices, describe_allocations
from synth.rendering.workers import EncodedFrame, RenderSpec, open_workers
from synth.utils.cache import CachedFile, prune_cache
from synth.utils.concurrency import count_usable_cores
from synth.utils.filesystem import write_atomically

LEASE_TIMEOUT_S = 30.0
_CACHE_GRACE_S = 600  # another job's files may have arrived before its session opens


async def run_in_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` off the event loop, which `Client.run` would block, with its heartbeat."""
    return await asyncio.to_thread(function, *arguments)


def hash_cached_file(name: str) -> str | None:
    """Return the SHA-256 of the cached file `name`, or None if it does not exist."""
    try:
        with CachedFile(name).path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def find_missing_files(digests: Mapping[str, str]) -> list[str]:
    """Return the names in `digests` whose cached files are missing or have other content."""
    return [name for name, expected in digests.items() if hash_cached_file(name) != expected]


def write_cached_file(name: str, content: bytes) -> None:
    write_atomically(CachedFile(name).path, content, durable=True)


class _WorkerSession:
    """One job's render workers. It expires when idle, in case its coordinator was killed."""

    def __init__(
        self,
        spec: RenderSpec,
        request: DeviceRequest,
        core_count: int,
        log_message: Callable[[str], None],
    ) -> None:
        with ExitStack() as stack:
            blender = stack.enter_context(BlenderClient())
            blender_info = blender.query_info(gpus=request.device != "cpu")
            request.require_device(blender_info)
            allocations = allocate_devices(
                request, blender_info.gpus, spec.sampler.pixel_count, core_count
            )
            self.description = describe_allocations(blender_info, allocations)
            self.workers = stack.enter_context(
                open_workers(spec, allocations, blender, log_message)
            )
            self.close = stack.pop_all().close
        self._spec = spec  # its files are leased from the cache while it is referenced
        prune_cache(grace_s=_CACHE_GRACE_S)
        self._active_calls: list[None] = []
        self._last_used_s = time.monotonic()

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        self._active_calls.append(None)
        try:
            yield
        finally:
            self._last_used_s = time.monotonic()
            self._active_calls.pop()

    @property
    def is_expired(self) -> bool:
        return not self._active_calls and time.monotonic() > self._last_used_s + LEASE_TIMEOUT_S


_sessions: dict[str, _WorkerSession] = {}


def _close_session_on_expiry(session_id: str) -> None:
    while (session := _sessions.get(session_id)) and not session.is_expired:
        time.sleep(1)
    close_session(session_id)


async def open_session(
    session_id: str, spec: RenderSpec, request: DeviceRequest, topic: str, dask_worker: Any
) -> tuple[str, list[int]]:
    """Start as many render workers as the Dask worker's threads allow.

    Returns a description of their devices, and each one's capacity. They log to `topic`.
    """

    def log_message(message: str) -> None:
        dask_worker.log_event(topic, [session_id, message])

    core_count = min(dask_worker.state.nthreads, count_usable_cores())
    _sessions[session_id] = session = await asyncio.to_thread(
        _WorkerSession, spec, request, core_count, log_message
    )
    threading.Thread(target=_close_session_on_expiry, args=[session_id], daemon=True).start()
    return session.description, [worker.capacity for worker in session.workers]


def render_frame(session_id: str, worker_index: int, index: int) -> EncodedFrame:
    try:
        session = _sessions[session_id]
        with session.hold_lease():
            return session.workers[worker_index].submit(index).result()
    except Exception:
        if session_id in _sessions:
            raise
        raise ConnectionResetError("the worker restarted, or its session expired") from None


def close_session(session_id: str) -> None:
    if session := _sessions.pop(session_id, None):
        session.close()


def close_all_sessions() -> None:
    for session_id in list(_sessions):
        close_session(session_id)
