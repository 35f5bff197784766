"""`synth.start_cluster` and `synth.join_cluster`."""

import asyncio
import secrets
import socket
import threading
from contextlib import suppress
from ipaddress import ip_address

from distributed import Scheduler, SchedulerPlugin, Worker
from distributed.comm import connect, get_address_host
from distributed.comm.core import FatalCommClosedError
from distributed.security import Security

from synth.blender.interpreter import provide_blender_python
from synth.ipc.client import SubprocessClient, SubprocessExitError
from synth.rendering.cluster import config
from synth.rendering.cluster import worker as cluster_worker
from synth.rendering.cluster.config import (
    DEFAULT_PORT,
    HTTP_ADDRESS,
    LOOPBACK,
    NAME_SEPARATOR,
    Address,
    configure_dask,
    create_mutual_tls,
    find_key,
    list_local_addresses,
    parse_key,
    save_key,
)
from synth.utils.concurrency import count_usable_cores
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

_RETRY_INTERVAL_S = 1
_CONNECT_TIMEOUT_S = 5
_REGISTER_TIMEOUT_S = 30


async def _wait_for_scheduler(scheduler: Address, security: Security, progress: Progress) -> str:
    """Wait until the scheduler accepts a connection, and return its local IP address."""
    has_warned = False
    while True:
        try:
            arguments = security.get_connection_args("worker")
            connection = await connect(scheduler.to_url("tls"), _CONNECT_TIMEOUT_S, **arguments)
        except FatalCommClosedError:
            raise SynthError(
                f"The cluster at {scheduler} refuses this key. Copy the command that "
                "`synth cluster start` printed there."
            ) from None
        except OSError:
            if not has_warned:
                progress.log_message(
                    f"No answer from {scheduler}. Check that `synth cluster start` runs there and "
                    "that its firewall allows the port. Retrying until it answers."
                )
            has_warned = True
            await asyncio.sleep(_RETRY_INTERVAL_S)
        else:
            host: str = get_address_host(connection.local_address)
            connection.abort()
            return host


async def _run_worker(
    scheduler: Address, key: str, cores: int, name: str, port: int, progress: Progress
) -> None:
    """Run a Dask worker, and start a new one whenever the scheduler is lost."""
    security = create_mutual_tls(key)
    while True:
        host = await _wait_for_scheduler(scheduler, security, progress)
        save_key(scheduler, key)
        worker = Worker(
            scheduler.to_url("tls"),
            security=security,
            protocol="tls",
            host=host,
            port=port,
            dashboard=False,
            dashboard_address=HTTP_ADDRESS,
            nthreads=cores,
            name=f"{name}{NAME_SEPARATOR}{secrets.token_hex(4)}",
            memory_limit=0,  # Blender's memory is not the worker's
            death_timeout=_REGISTER_TIMEOUT_S,
        )
        try:
            with suppress(TimeoutError):
                await worker
                progress.log_message(f"Joined {scheduler} as {name}. Ctrl-C leaves.")
                await worker.finished()
                progress.log_message(f"Lost {scheduler}.")
        except RuntimeError as error:
            if port:
                raise SynthError(
                    f"Cannot listen on worker port {port}: {error.__cause__ or error}"
                ) from None
        finally:
            # Close the worker first, so that its unfinished frames do not count as failures.
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.close(1, executor_wait=False), _CONNECT_TIMEOUT_S)
            cluster_worker.close_all_sessions()
        await asyncio.sleep(_RETRY_INTERVAL_S)


def resolve_core_count(cores: int | None) -> int:
    if cores is not None and cores < 1:
        raise SynthError(f"cores is {cores}; expected at least 1.")
    return min(cores or count_usable_cores(), count_usable_cores())


def join_cluster(
    address: str,
    key: str | None = None,
    *,
    cores: int | None = None,
    name: str | None = None,
    worker_port: int = 0,
    progress: Progress = NULL_PROGRESS,
) -> None:
    """Run a worker for a cluster until interrupted, reconnecting if the connection is lost.

    Args:
        address: The scheduler's host and port.
        key: The key that `start_cluster` printed. It is saved, so only the first call needs it.
        cores: The number of cores to render on. By default, all.
        name: This host's name in progress messages. By default, its hostname.
        worker_port: The port that the worker listens on, or 0 for any free port.
        progress: Receives messages.
    """
    scheduler = Address.parse(address)
    if not (key := parse_key(key) if key else find_key(scheduler)):
        raise SynthError(
            f"This machine has no key for {scheduler}. Copy the whole command that "
            "`synth cluster start` printed, with --key. For other clusters, use `dask worker`."
        )
    cores = resolve_core_count(cores)
    provide_blender_python()
    progress.log_message(config.describe_installed_version())
    with configure_dask():
        asyncio.run(
            _run_worker(scheduler, key, cores, name or socket.gethostname(), worker_port, progress)
        )


class LocalWorkerServer:
    """The RPC handler in the subprocess of the scheduler host's own worker."""

    def start_worker(self, address: str, key: str, cores: int) -> None:
        options = {"cores": cores}
        threading.Thread(target=join_cluster, args=(address, key), kwargs=options).start()


def _resolve_listen_hosts(host: str | None) -> list[str]:
    if host is None or host == "0.0.0.0":
        return list_local_addresses()
    with suppress(OSError, UnicodeError), socket.socket() as probe:
        probe.bind((host, 0))
        return [probe.getsockname()[0]]
    raise SynthError(
        f"host is '{host}'; expected a local address: {', '.join(list_local_addresses())}."
    )


def _format_join_instructions(addresses: list[Address], key: str) -> str:
    first, *others = addresses
    lines = [
        "To join, run this on each other machine. Whoever has the key can run any code on them.",
        f"  synth cluster join {first} --key {key}",
        "To render, on this machine or one that has joined:",
        f"  synth render --cluster {first}",
    ]
    if ip_address(first.host).is_loopback:
        lines.append(f"Only this machine can reach {first.host}.")
    elif alternatives := [
        str(address) for address in others if not ip_address(address.host).is_loopback
    ]:
        lines.append(
            f"On this machine's other networks, the address is {' or '.join(alternatives)}."
        )
    return "\n".join([*lines, "Ctrl-C stops the cluster."])


class _WorkerLogPlugin(SchedulerPlugin):  # type: ignore[misc]
    """Logs each worker that connects or disconnects."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._names: dict[str, str] = {}

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._names[worker] = str(scheduler.workers[worker].name).rsplit(NAME_SEPARATOR, 1)[0]
        self._progress.log_message(
            f"{self._names[worker]} joined; {len(self._names)} in the cluster"
        )

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: object) -> None:
        self._progress.log_message(
            f"{self._names.pop(worker)} left; {len(self._names)} in the cluster"
        )


async def _supervise_local_worker(address: Address, key: str, cores: int) -> None:
    """Keep a worker running in a subprocess, so that annotation never blocks the scheduler."""
    while True:
        with SubprocessClient(f"{__name__}:LocalWorkerServer") as client:
            with suppress(SubprocessExitError):
                await asyncio.to_thread(client.call, "start_worker", str(address), key, cores)
            while not client.exited.is_set():
                await asyncio.sleep(1)
        await asyncio.sleep(1)


async def _run_scheduler(
    hosts: list[str], port: int, key: str, cores: int | None, progress: Progress
) -> None:
    scheduler = Scheduler(
        host=hosts,
        port=port,
        protocol="tls",
        security=config.create_mutual_tls(key),
        dashboard=False,
        dashboard_address=HTTP_ADDRESS,
        plugins=[_WorkerLogPlugin(progress)],
    )
    try:
        await scheduler
    except RuntimeError as error:
        raise SynthError(
            f"Cannot listen on port {port}: {error.__cause__ or error}. Unless a cluster is "
            "already running there, choose another port."
        ) from None
    async with scheduler:
        addresses = [Address.parse(listener.listen_address) for listener in scheduler.listeners]
        for name in (f"started-{port}", *addresses):
            config.save_key(name, key)
        progress.log_message(_format_join_instructions(addresses, key))
        local_address = next(
            (address for address in addresses if address.host == LOOPBACK), addresses[0]
        )
        await (
            _supervise_local_worker(local_address, key, cores) if cores else scheduler.finished()
        )


def start_cluster(
    *,
    host: str | None = None,
    port: int = DEFAULT_PORT,
    worker: bool = True,
    cores: int | None = None,
    new_key: bool = False,
    progress: Progress = NULL_PROGRESS,
) -> None:
    """Run a Dask scheduler with mutual TLS until interrupted.

    Args:
        host: The local address to listen on. By default, each of this host's IPv4 addresses.
        port: The port to listen on.
        worker: Whether to run a worker on this host too.
        cores: The number of cores for that worker. By default, all.
        new_key: Whether to replace the saved key, with which earlier workers reconnect.
        progress: Receives messages, including the command that joins the cluster.
    """
    hosts = _resolve_listen_hosts(host)
    cores = resolve_core_count(cores)
    if worker:
        provide_blender_python()
    key = (not new_key and config.load_key(f"started-{port}")) or config.generate_key()
    with configure_dask():
        asyncio.run(_run_scheduler(hosts, port, key, cores if worker else None, progress))
