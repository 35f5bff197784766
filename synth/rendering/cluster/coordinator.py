"""The Dask client's side of a cluster render: remote hosts as a worker pool."""

import asyncio
import pkgutil
import secrets
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from distributed import Client
from distributed.security import Security

from synth.ipc.client import SubprocessExitError
from synth.rendering.cluster import config
from synth.rendering.cluster import worker as cluster_worker
from synth.rendering.cluster.config import (
    KEY_VARIABLE,
    NAME_SEPARATOR,
    Address,
    create_mutual_tls,
    find_key,
    silence_dask,
)
from synth.rendering.cluster.worker import hash_cached_file
from synth.rendering.device_allocation import DeviceRequest
from synth.rendering.job import RenderJob, WorkerPoolFactory
from synth.rendering.workers import EncodedFrame, RenderSpec, RenderWorker
from synth.utils.cache import CachedFile
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

CONNECT_TIMEOUT_S = 10
_CLOSE_TIMEOUT_S = 3
_POLL_INTERVAL_S = 0.5
_MAX_HOST_FAILURES = 3  # consecutive, with no frame delivered between them
_KEY_HINT = (
    "If `synth cluster start` started it, run this there or on a machine that has joined, or set "
    f"{KEY_VARIABLE} to the key that it printed."
)
_transfer_slots = threading.Semaphore(4)  # each file passes through the scheduler's memory


def _create_task_function() -> Callable[..., EncodedFrame]:
    # A nested function is pickled by value, so the scheduler can load the task without synth.
    def render_remote_frame(session_id: str, worker_index: int, index: int) -> Any:
        from synth.rendering.cluster.worker import render_frame

        return render_frame(session_id, worker_index, index)

    return render_remote_frame


@dataclass(eq=False)
class RemoteWorker:
    host: RemoteHost
    worker_index: int
    capacity: int
    host_name: str | None

    def submit(self, index: int) -> Future[EncodedFrame]:
        return self.host.submit(self.worker_index, index)


class RemoteHost:
    """One Dask worker, and this job's session on it."""

    def __init__(self, client: Client, address: str, name: str) -> None:
        self.address = address
        self.name = name
        self.session_id = secrets.token_hex(8)
        self.workers: list[RemoteWorker] = []
        self.has_delivered = False
        self._client = client
        self._task_function = _create_task_function()
        self._futures: set[Future[EncodedFrame]] = set()
        self._is_cancelled = False

    def _run(self, function: Callable[..., Any], *arguments: object, **options: object) -> Any:
        results = self._client.run(function, *arguments, workers=[self.address], **options)
        return results[self.address]

    def require_same_version(self) -> None:
        get_version = config.describe_running_version
        try:
            # Dask raises no ImportError for a function that the worker cannot unpickle.
            self._run(pkgutil.resolve_name, f"{config.__name__}:{get_version.__name__}")
            remote_version = self._run(get_version)
        except ImportError, AttributeError:
            remote_version = "no synth[cluster], or an old one"
        if remote_version != (local_version := config.describe_installed_version()):
            raise SynthError(
                f"it has {remote_version}, and this machine has {local_version}. "
                "Install the same version on both, and restart its worker."
            )

    def send_files(self, digests: Mapping[str, str]) -> int:
        """Send the files that are missing from the host's cache, and return their number."""
        names = self._run(cluster_worker.run_in_thread, cluster_worker.find_missing_files, digests)
        for name in names:
            with _transfer_slots:
                content = CachedFile(name).path.read_bytes()
                self._run(
                    cluster_worker.run_in_thread, cluster_worker.write_cached_file, name, content
                )
        return len(names)

    def open_session(self, spec: RenderSpec, request: DeviceRequest, topic: str) -> str:
        """Start the host's render workers, and return a description of their devices."""
        description, capacities = self._run(
            cluster_worker.open_session, self.session_id, spec, request, topic
        )
        # One extra frame in flight hides the network latency.
        self.workers = [
            RemoteWorker(self, worker_index, capacity + 1, self.name)
            for worker_index, capacity in enumerate(capacities)
        ]
        return str(description)

    def submit(self, worker_index: int, index: int) -> Future[EncodedFrame]:
        future = asyncio.run_coroutine_threadsafe(
            self._fetch_frame(worker_index, index), self._client.loop.asyncio_loop
        )
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self._is_cancelled:
            future.cancel()
        return future

    async def _fetch_frame(self, worker_index: int, index: int) -> EncodedFrame:
        arguments = self.session_id, worker_index, index
        task = self._client.submit(
            self._task_function, *arguments, workers=[self.address], pure=False
        )
        try:
            frame: EncodedFrame = await task  # `gather`, if cancelled, would print a traceback
        finally:
            task.release()
        self.has_delivered = True
        return frame

    def cancel_frames(self) -> None:
        """Cancel the frames in flight, and any that are submitted later."""
        self._is_cancelled = True
        for future in self._futures.copy():
            future.cancel()

    def close_session(self) -> None:
        """Stop the host's Blender processes. If it is unreachable, the lease expires instead."""
        with suppress(Exception):
            self._run(
                cluster_worker.run_in_thread,
                cluster_worker.close_session,
                self.session_id,
                callback_timeout=_CLOSE_TIMEOUT_S,
            )


class ClusterWorkerPool:
    """A `WorkerPool` that polls the scheduler, and opens a session on each host that joins."""

    def __init__(
        self,
        client: Client,
        spec: RenderSpec,
        request: DeviceRequest,
        digests: Mapping[str, str],
        log_message: Callable[[str], None],
    ) -> None:
        self._client = client
        self._spec = spec
        self._request = request
        self._digests = digests
        self._log_message = log_message
        self._topic = f"synth-{secrets.token_hex(8)}"
        self._lock = threading.RLock()
        self._hosts: dict[str, RemoteHost] = {}  # by address, as are the next two
        self._rejections: dict[str, str] = {}
        self._failure_counts: Counter[str] = Counter()
        self._has_any_host_joined = False
        self._fatal_error: str | None = None
        self._closed = threading.Event()
        client.subscribe_topic(self._topic, self._log_event)
        threading.Thread(target=self._poll_scheduler, daemon=True).start()

    def list_workers(self) -> list[RenderWorker]:
        if self._fatal_error:
            raise SynthError(self._fatal_error)
        with self._lock:
            return [worker for host in self._hosts.values() for worker in host.workers]

    def report_lost_worker(self, worker: RenderWorker, error: Exception) -> None:
        with self._lock:
            for host in list(self._hosts.values()):
                if worker in host.workers:
                    self._reset_host(host, error)

    def report_disabled_worker(self, worker: RenderWorker, reason: str) -> None:
        self._log_message(
            f"A Blender on {worker.host_name} keeps failing, and gets no more frames. {reason}"
        )

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            hosts = list(self._hosts.values())
        for host in hosts:
            host.cancel_frames()
        with ThreadPoolExecutor(len(hosts) or 1) as executor:
            executor.map(RemoteHost.close_session, hosts)

    def _log_event(self, event: tuple[float, list[str]]) -> None:
        session_id, message = event[1]
        for host in list(self._hosts.values()):
            if host.session_id == session_id:
                self._log_message(f"{host.name}: {message}")

    def _poll_scheduler(self) -> None:
        had_workers = True
        while not self._closed.is_set():
            try:
                addresses = self._client.nthreads().keys()
                if had_workers and not addresses:
                    self._log_message("The cluster has no workers. Waiting for one to join.")
                had_workers = bool(addresses)
                self._update_hosts(set(addresses))
            except Exception as error:  # Dask raises many exception types for a lost scheduler
                self._fatal_error = (
                    f"The cluster's scheduler no longer answers ({error}). Finished frames are "
                    "kept, and the same command resumes."
                )
                return
            self._closed.wait(_POLL_INTERVAL_S)

    def _update_hosts(self, addresses: set[str]) -> None:
        with self._lock:
            for address in self._hosts.keys() - addresses:
                host = self._hosts.pop(address)
                host.cancel_frames()
                self._log_message(f"{host.name} left. Other machines take its frames.")
            for address in self._rejections.keys() - addresses:
                del self._rejections[address]
            if addresses and addresses == self._rejections.keys() and not self._has_any_host_joined:
                self._fatal_error = "\n".join(
                    ["No worker of the cluster can render this scene.", *self._rejections.values()]
                )
            new_addresses = addresses - self._hosts.keys() - self._rejections.keys()
        if new_addresses:
            worker_info = self._client.scheduler_info(n_workers=-1)["workers"]
            for address in sorted(new_addresses & worker_info.keys()):
                host = RemoteHost(self._client, address, worker_info[address]["host"])
                with self._lock:
                    self._hosts[address] = host
                arguments = host, worker_info[address]["name"]
                threading.Thread(target=self._initialise_host, args=arguments, daemon=True).start()

    def _assign_unique_name(self, host: RemoteHost, dask_name: object) -> None:
        name, separator, _ = str(dask_name).rpartition(NAME_SEPARATOR)
        if not separator:  # started by `dask worker`
            name = self._client.run(socket.gethostname, workers=[host.address])[host.address]
        with self._lock:
            used_names = {other.name for other in self._hosts.values() if other is not host}
            candidates = (f"{name} ({number})" if number > 1 else name for number in count(1))
            host.name = next(candidate for candidate in candidates if candidate not in used_names)

    def _initialise_host(self, host: RemoteHost, dask_name: object) -> None:
        try:
            self._assign_unique_name(host, dask_name)
            host.require_same_version()
            file_count = host.send_files(self._digests)
            description = host.open_session(self._spec, self._request, self._topic)
        except SubprocessExitError as error:
            self._reset_host(host, error)
        except SynthError as error:
            self._reject_host(host, str(error))
        except Exception as error:
            self._reset_host(host, error)
        else:
            self._has_any_host_joined = True
            if file_count:
                description += f"; sent it {file_count} {'file' if file_count == 1 else 'files'}"
            if not self._closed.is_set():
                self._log_message(f"{host.name} joined, with {description}")

    def _remove_host(self, host: RemoteHost) -> bool:
        """Cancel the frames of `host`, and return whether it was still in the open pool."""
        host.cancel_frames()
        if self._closed.is_set() or self._hosts.get(host.address) is not host:
            return False
        del self._hosts[host.address]
        return True

    def _reset_host(self, host: RemoteHost, error: Exception) -> None:
        """Remove `host` so that the next poll adds it again, or reject it after many failures."""
        with self._lock:
            failure_count = 1 if host.has_delivered else self._failure_counts[host.address] + 1
            self._failure_counts[host.address] = failure_count
            if failure_count < _MAX_HOST_FAILURES:
                self._remove_host(host)
            elif isinstance(error, OSError) and "connect" in str(error):
                self._reject_host(
                    host,
                    f"the scheduler cannot reach it at {host.address}. Open that port in its "
                    "firewall; `synth cluster join --worker-port` sets the port number.",
                )
            else:
                self._reject_host(host, str(error) or repr(error))

    def _reject_host(self, host: RemoteHost, reason: str) -> None:
        with self._lock:
            if self._remove_host(host):
                self._rejections[host.address] = f"{host.name} is rejected: {reason}"
                self._log_message(self._rejections[host.address])


def connect(address: Address) -> Client:
    """Return a Dask client for the scheduler at `address`, with TLS if a key is known."""
    try:  # Dask would retry a closed port until its timeout
        socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise SynthError(
            f"Cannot connect to the cluster at {address} ({error.strerror or error}). Check the "
            "address, and that `synth cluster start` or a Dask scheduler is running."
        ) from None
    key = None if address.scheme == "tcp" else find_key(address)
    security = create_mutual_tls(key) if key else Security()  # the latter reads Dask's settings
    if address.scheme == "tls" and not security.tls_ca_file:
        raise SynthError(f"This machine has no key for the cluster at {address}. {_KEY_HINT}")
    try:
        return Client(
            address.to_url(address.scheme or ("tls" if security.tls_ca_file else "tcp")),
            security=security,
            timeout=CONNECT_TIMEOUT_S,
            set_as_default=False,
            direct_to_workers=False,  # workers may be unreachable from this host
        )
    except OSError, RuntimeError:
        cause = "refuses this machine's key" if key else "requires a key, or is no Dask scheduler"
        tcp_hint = f" If it has no TLS, write {address.to_url('tcp')}." if key else ""
        raise SynthError(f"The cluster at {address} {cause}. {_KEY_HINT}{tcp_hint}") from None


@contextmanager
def open_cluster_backend(
    address: str, job: RenderJob, request: DeviceRequest, progress: Progress
) -> Iterator[WorkerPoolFactory]:
    """Connect, convert the job's assets locally, and yield a factory of cluster worker pools."""
    with silence_dask(), closing(connect(Address.parse(address))) as client:
        with job.prepare_assets(gpus=False):
            files = [*job.library.cached_files, *job.environment_assets.cached_files]

        def open_pool(spec: RenderSpec, frame_count: int) -> closing[ClusterWorkerPool]:
            digests = {file.name: str(hash_cached_file(file.name)) for file in files}
            return closing(ClusterWorkerPool(client, spec, request, digests, progress.log_message))

        yield open_pool
