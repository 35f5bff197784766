"""Render workers and the frame scheduler."""

import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Protocol

from synth.blender.client import BlenderClient
from synth.blender.protocol import DeviceAllocation
from synth.dataset.manifest import Manifest
from synth.dataset.store import encode_frame_files
from synth.ipc.client import ProcessSupervisor, SubprocessClient, SubprocessExitError
from synth.ipc.server import send_heartbeat
from synth.rendering.frame_renderer import (
    KERNEL_COMPILATION_MESSAGE,
    FrameRenderer,
    FrameSampler,
    get_pipeline_depth,
)
from synth.utils.errors import SynthError

MAX_CONSECUTIVE_FAILURES = 8  # after which a worker receives no more frames
_WORKER_TIMEOUT_SCALE = 8  # a worker's own watchdog must be the first to detect a hung Blender
_POLL_INTERVAL_S = 0.2
# A frame is overdue after this time plus a multiple of the idle worker's latest frame latency.
_OVERDUE_S = 10
_OVERDUE_LATENCY_SCALE = 3


class FrameError(SynthError):
    """One frame failed to render. Other frames may succeed."""


@dataclass(frozen=True)
class RenderSpec:
    """What a worker needs to render and encode any frame of a run."""

    sampler: FrameSampler
    manifest: Manifest


@dataclass(frozen=True)
class EncodedFrame:
    index: int
    contents: dict[str, bytes]  # by kind of file
    cycles_s: float


class RenderWorker(Protocol):
    host_name: str | None  # None for this host
    capacity: int  # the number of frames in flight that keeps it busy

    def submit(self, index: int) -> Future[EncodedFrame]: ...


class WorkerPool(Protocol):
    def list_workers(self) -> Sequence[RenderWorker]:
        """Return the workers that are currently available."""

    def report_lost_worker(self, worker: RenderWorker, error: Exception) -> None:
        """Handle an `error` that `worker` or its connection caused, rather than a frame."""

    def report_disabled_worker(self, worker: RenderWorker, reason: str) -> None:
        """Report that `worker` reached `MAX_CONSECUTIVE_FAILURES`."""


@contextmanager
def _wrap_frame_errors() -> Iterator[None]:
    """Convert crashes and unexpected exceptions to `FrameError`. A `SynthError` ends the run."""
    try:
        yield
    except SubprocessExitError as error:
        raise FrameError(str(error)) from None
    except SynthError:
        raise
    except Exception:
        raise FrameError(traceback.format_exc().strip()) from None


class InProcessWorker:
    """Annotates and encodes frames in this process."""

    host_name: str | None = None

    def __init__(self, renderer: FrameRenderer, manifest: Manifest, capacity: int) -> None:
        self.capacity = capacity
        self._renderer = renderer
        self._manifest = manifest

    def submit(self, index: int) -> Future[EncodedFrame]:
        return self._renderer.executor.submit(self._render_frame, index)

    def _render_frame(self, index: int) -> EncodedFrame:
        with _wrap_frame_errors():
            record, rendered = self._renderer.render_frame(index)
            contents = encode_frame_files(self._manifest, record, rendered.image, rendered.depth_m)
        return EncodedFrame(index, contents, rendered.cycles_s)

    def close(self) -> None:
        self._renderer.close()


class WorkerServer:
    """The RPC handlers in the process of a `SubprocessWorker`."""

    def open(self, spec: RenderSpec, allocation: DeviceAllocation) -> None:
        renderer = FrameRenderer(spec.sampler, allocation, print, on_status=send_heartbeat)
        self.submit = InProcessWorker(
            renderer, spec.manifest, get_pipeline_depth(allocation)
        ).submit


class SubprocessWorker:
    """Annotates and encodes in a subprocess, as one interpreter is too slow for many Blenders."""

    host_name: str | None = None

    def __init__(
        self, spec: RenderSpec, allocation: DeviceAllocation, log_message: Callable[[str], None]
    ) -> None:
        def initialise_client(client: SubprocessClient) -> None:
            client.watchdog.timeout_scale *= _WORKER_TIMEOUT_SCALE
            if allocation.gpu:
                client.watchdog.on_long_compile = lambda: log_message(KERNEL_COMPILATION_MESSAGE)
            client.call("open", spec, allocation)

        self.capacity = get_pipeline_depth(allocation)
        self._supervisor = ProcessSupervisor(
            lambda: SubprocessClient(f"{__name__}:WorkerServer"), initialise_client, log_message
        )
        self._executor = ThreadPoolExecutor(self.capacity)

    def submit(self, index: int) -> Future[EncodedFrame]:
        return self._executor.submit(self._render_frame, index)

    def _render_frame(self, index: int) -> EncodedFrame:
        with _wrap_frame_errors():
            frame: EncodedFrame = self._supervisor.call("submit", index)
        return frame

    def close(self) -> None:
        self._supervisor.close()
        self._executor.shutdown(cancel_futures=True)


@contextmanager
def open_workers(
    spec: RenderSpec,
    allocations: Sequence[DeviceAllocation],
    running_blender: BlenderClient,
    log_message: Callable[[str], None],
) -> Iterator[list[RenderWorker]]:
    """Yield a worker for each allocation. The first reuses `running_blender`."""
    logged_messages = set()

    def log_once(message: str) -> None:
        if message not in logged_messages:
            logged_messages.add(message)
            log_message(message)

    renderer = FrameRenderer(spec.sampler, allocations[0], log_once, running_blender)
    first_worker = InProcessWorker(renderer, spec.manifest, get_pipeline_depth(allocations[0]))
    with closing(first_worker), ExitStack() as stack:
        other_workers = [
            stack.enter_context(closing(SubprocessWorker(spec, allocation, log_once)))
            for allocation in allocations[1:]
        ]
        yield [first_worker, *other_workers]


@dataclass(frozen=True)
class FixedWorkerPool:
    workers: Sequence[RenderWorker]
    log_message: Callable[[str], None]

    def list_workers(self) -> Sequence[RenderWorker]:
        return self.workers

    def report_lost_worker(self, worker: RenderWorker, error: Exception) -> None:
        raise error

    def report_disabled_worker(self, worker: RenderWorker, reason: str) -> None:
        self.log_message(f"A Blender process keeps failing, and gets no more frames. {reason}")


@dataclass(frozen=True)
class _Task:
    worker: RenderWorker
    index: int
    start_time_s: float


class FrameScheduler:
    """Submits a worker's next frame when it finishes one, so that faster workers render more."""

    def __init__(self, indices: Iterable[int], pool: WorkerPool) -> None:
        self.pending_indices = deque(indices)
        self.errors_by_index: dict[int, str] = {}
        self._pool = pool
        self._unfinished_indices = set(self.pending_indices)
        self._tasks: dict[Future[EncodedFrame], _Task] = {}
        self._done_futures: SimpleQueue[Future[EncodedFrame]] = SimpleQueue()
        self._task_counts: Counter[RenderWorker] = Counter()
        self._failure_counts: Counter[RenderWorker] = Counter()  # consecutive failures
        self._latencies_s: dict[RenderWorker, float] = {}  # of each worker's latest frame
        self._retry_queue: dict[int, RenderWorker] = {}  # frames that failed once, and where

    def run(self) -> Iterator[tuple[RenderWorker, EncodedFrame]]:
        """Yield each frame once, in completion order.

        Frames that were not yielded remain in `errors_by_index` or `pending_indices`.
        """
        while self._unfinished_indices:
            workers = self._pool.list_workers()
            for worker in workers:
                if self._failure_counts[worker] < MAX_CONSECUTIVE_FAILURES:
                    self._submit_tasks(worker)
            if not self._tasks and (workers or not self.pending_indices):
                return
            try:
                future = self._done_futures.get(timeout=_POLL_INTERVAL_S)
            except Empty:
                continue
            task = self._tasks.pop(future)
            if frame := self._collect_result(task, future):
                yield task.worker, frame

    def _submit_tasks(self, worker: RenderWorker) -> None:
        while self._task_counts[worker] < worker.capacity:
            if (index := self._take_next_index(worker)) is None:
                return
            future = worker.submit(index)
            self._tasks[future] = _Task(worker, index, time.monotonic())
            self._task_counts[worker] += 1
            future.add_done_callback(self._done_futures.put)

    def _take_next_index(self, worker: RenderWorker) -> int | None:
        if worker in self._latencies_s and not self._failure_counts[worker]:
            # A frame that failed on one worker may succeed on another, e.g. with more memory.
            for index, failed_worker in self._retry_queue.items():
                if failed_worker is not worker:
                    del self._retry_queue[index]
                    return index
        if self.pending_indices:
            return self.pending_indices.popleft()
        return None if self._task_counts[worker] else self._find_overdue_index(worker)

    def _find_overdue_index(self, worker: RenderWorker) -> int | None:
        """Return a straggler on another host for the idle `worker` to duplicate, or None."""
        timeout_s = _OVERDUE_S + _OVERDUE_LATENCY_SCALE * self._latencies_s.get(worker, 0)
        cutoff_s = time.monotonic() - timeout_s
        excluded_indices = self.errors_by_index.keys() | {
            task.index
            for task in self._tasks.values()
            if task.start_time_s >= cutoff_s or task.worker.host_name == worker.host_name
        }
        running_indices = {task.index for task in self._tasks.values()}
        return min((running_indices & self._unfinished_indices) - excluded_indices, default=None)

    def _record_failure(self, task: _Task, error: FrameError) -> None:
        worker = task.worker
        self._failure_counts[worker] += 1
        if self._failure_counts[worker] == MAX_CONSECUTIVE_FAILURES:
            self._pool.report_disabled_worker(worker, str(error).splitlines()[0])
        if task.index in self._unfinished_indices:
            if task.index not in self.errors_by_index:
                self._retry_queue[task.index] = worker
            prefix = f"On {worker.host_name}: " if worker.host_name else ""
            self.errors_by_index[task.index] = f"{prefix}{error}"

    def _collect_result(self, task: _Task, future: Future[EncodedFrame]) -> EncodedFrame | None:
        """Return the task's frame, or None if it failed or another worker finished it first."""
        self._task_counts[task.worker] -= 1
        try:
            frame = future.result()
        except FrameError as error:
            self._record_failure(task, error)
            return None
        except SynthError:
            raise
        except Exception as error:
            self._pool.report_lost_worker(task.worker, error)
            is_running = any(other.index == task.index for other in self._tasks.values())
            if task.index in self._unfinished_indices and not is_running:
                self.pending_indices.appendleft(task.index)
            return None
        self._failure_counts[task.worker] = 0
        self._latencies_s[task.worker] = time.monotonic() - task.start_time_s
        if task.index not in self._unfinished_indices:
            return None
        self._unfinished_indices.remove(task.index)
        self.errors_by_index.pop(task.index, None)
        self._retry_queue.pop(task.index, None)
        return frame
