"""A real scheduler and workers, on loopback."""

import gc
import os
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import synth
from synth.rendering.cluster import config
from synth.rendering.cluster.config import Address
from synth.rendering.cluster.coordinator import connect
from synth.rendering.cluster.launcher import join_cluster
from tests.rendering.helpers import (
    FRAME_COUNT,
    RecordingProgress,
    count_frames,
    have_exited,
    list_descendants,
    read_until,
    wait_until,
)
from tests.support import read_contents

ON_LOOPBACK = "--host", "127.0.0.1", "--port", "0"
TLS_ALERT_BYTES = 7


def read_handshake(address, context):
    """Return the first bytes that a Dask port sends, which are none if it refuses the client."""
    try:
        with socket.create_connection((address.host, address.port), 20) as raw_socket:
            if not context:
                raw_socket.sendall(bytes(64))
                return raw_socket.recv(999)[TLS_ALERT_BYTES:]
            with context.wrap_socket(raw_socket) as tls_socket:
                return tls_socket.recv(999)
    except ssl.SSLError, ConnectionError:
        return b""


def create_unverified_context(key=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if key:
        context = config.create_mutual_tls(key).get_connection_args("client")["ssl_context"]
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def test_cluster_ports_without_the_key_refuse_the_client(
    cluster, tiny_scene_path, tmp_path, monkeypatch
):
    hub = cluster.start_scheduler(*ON_LOOPBACK, "--cores", "1")
    with connect(Address.parse(cluster.address)) as client:
        workers = wait_until(client.nthreads)
    for address in map(Address.parse, [cluster.address, *workers]):
        assert read_handshake(address, create_unverified_context(cluster.key))
        for context in (
            None,
            create_unverified_context(),
            create_unverified_context(config.generate_key()),
        ):
            assert not read_handshake(address, context)
    for process in (psutil.Process(hub.pid), *list_descendants(hub.pid)):
        listening = [
            connection
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1"}
    if os.name == "posix":
        assert (tmp_path / "hub/keys/cluster-keys").stat().st_mode & 0o077 == 0

    monkeypatch.setenv("SYNTH_CONFIG", str(tmp_path / "stranger"))
    with pytest.raises(synth.SynthError, match="has no key"):
        synth.render(tiny_scene_path, tmp_path / "out", cluster=f"tls://{cluster.address}")
    monkeypatch.setenv(config.KEY_VARIABLE, config.generate_key())
    with pytest.raises(synth.SynthError, match=r"refuses this machine's key.* write tcp://"):
        synth.render(tiny_scene_path, tmp_path / "out", cluster=cluster.address)
    with pytest.raises(synth.SynthError, match="refuses this key"):
        join_cluster(cluster.address)
    assert not (tmp_path / "out").exists()


def test_render_when_worker_is_killed_finishes_on_a_new_worker(
    cluster, tiny_scene_path, expected_contents, tmp_path, caplog
):
    cluster.start_scheduler(*ON_LOOPBACK, "--no-worker")
    first, blenders = cluster.start_worker("first"), []

    def replace_worker():
        if os.name == "posix":
            assert cluster.key not in " ".join(psutil.Process(first.pid).cmdline())
        blenders.extend(list_descendants(first.pid))
        first.kill()
        cluster.start_worker("second")

    progress = RecordingProgress({4: replace_worker})
    synth.render(tiny_scene_path, tmp_path / "out", cluster=cluster.address, progress=progress)
    assert read_contents(tmp_path / "out") == expected_contents
    assert (
        set(progress.host_names) == {"first", "second"} and len(progress.host_names) == FRAME_COUNT
    )
    output = "\n".join(progress.messages)
    assert (
        "first left" in output and "second joined, with Blender" in output and "; sent it" in output
    )
    assert blenders and have_exited(blenders)
    gc.collect()
    # No traceback from asyncio for cancelled frames. Dask prints one of its own when the kill
    # falls between a frame's end and its collection.
    assert caplog.text.count("never retrieved") <= caplog.text.count("Couldn't gather")

    progress = RecordingProgress()
    synth.render(
        tiny_scene_path,
        tmp_path / "out",
        frames=FRAME_COUNT + 1,
        cluster=cluster.address,
        progress=progress,
    )
    assert progress.messages[-1].startswith("second joined") and "sent" not in progress.messages[-1]
    assert not [
        process
        for process in list_descendants(cluster.processes[-1].pid)
        if "Session" in str(process.cmdline())
    ]


def test_render_with_worker_of_another_version_rejects_it_by_name(
    cluster, tiny_scene_path, tmp_path
):
    shutil.copytree(Path(synth.__file__).parent, tmp_path / "other/synth")
    with (tmp_path / "other/synth/core/splits.py").open("a") as file:
        file.write("# from another commit\n")
    cluster.start_scheduler(*ON_LOOPBACK, "--no-worker")
    cluster.start_worker("attic", PYTHONPATH=tmp_path / "other")
    with pytest.raises(synth.SynthError, match=r"attic is rejected: it has synth \S+ \(\w{8}\)"):
        synth.render(tiny_scene_path, tmp_path / "out", cluster=cluster.address)
    assert count_frames(tmp_path / "out") == 0


@pytest.mark.slow
def test_render_after_killed_coordinator_and_scheduler_resumes(
    cluster, tiny_scene_path, expected_contents, tmp_path
):
    hub = cluster.start_scheduler(*ON_LOOPBACK, "--no-worker")
    port, output_directory = Address.parse(cluster.address).port, tmp_path / "out"
    hub.kill()
    hub.wait()
    restart_arguments = "--host", "127.0.0.1", "--port", port, "--no-worker"
    hub = cluster.start_scheduler(*restart_arguments)
    worker = cluster.start_worker("pc")
    command = cluster.run_command(
        "hub", "render", tiny_scene_path, "--out", output_directory, "--cluster", cluster.address
    )
    wait_until(lambda: count_frames(output_directory) >= 2)
    blenders = list_descendants(worker.pid)
    command.kill()
    assert blenders and wait_until(lambda: have_exited(blenders))

    with pytest.raises(synth.SynthError, match="scheduler no longer answers"):
        synth.render(
            tiny_scene_path,
            output_directory,
            cluster=cluster.address,
            progress=RecordingProgress({count_frames(output_directory) + 1: hub.kill}),
        )
    cluster.start_scheduler(
        *restart_arguments
    )  # with the same key, so the worker comes back by itself
    assert (
        read_contents(
            synth.render(tiny_scene_path, output_directory, cluster=cluster.address).folder
        )
        == expected_contents
    )


@pytest.mark.slow
def test_render_with_frozen_worker_finishes(cluster, tiny_scene_path, expected_contents, tmp_path):
    cluster.start_scheduler(*ON_LOOPBACK, "--no-worker")
    frozen = psutil.Process(cluster.start_worker("frozen").pid)
    progress = RecordingProgress({2: lambda: (frozen.suspend(), cluster.start_worker("well"))})
    synth.render(tiny_scene_path, tmp_path / "out", cluster=cluster.address, progress=progress)
    assert read_contents(tmp_path / "out") == expected_contents


@pytest.mark.slow
def test_render_on_plain_dask_cluster_uses_only_workers_with_synth(
    cluster, tiny_scene_path, expected_contents, tmp_path
):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/sitecustomize.py").write_text("import sys; sys.modules['synth'] = None")

    def start_dask(name, *arguments, **environment):
        local = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"
        command = [sys.executable, "-m", "dask", *arguments, *local]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        environment = cluster.build_environment(name, **environment)
        cluster.processes.append(
            subprocess.Popen(command, env=environment, cwd=tmp_path, **options)
        )
        return cluster.processes[-1]

    scheduler = start_dask("hub", "scheduler", "--port", "0", PYTHONPATH=tmp_path / "bare")
    address = read_until(scheduler, "Scheduler at:").split()[-1]
    read_until(start_dask("pc", "worker", address, "--nthreads", "2"), "Registered to")
    read_until(start_dask("bare", "worker", address, PYTHONPATH=tmp_path / "bare"), "Registered to")
    progress = RecordingProgress()
    synth.render(tiny_scene_path, tmp_path / "out", cluster=address, progress=progress)
    assert read_contents(tmp_path / "out") == expected_contents
    assert "is rejected: it has no synth" in "\n".join(progress.messages)
    assert socket.gethostname() in progress.host_names[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" TCP://Node1:9000/ ", Address("node1", 9000, "tcp")),
        ("192.168.1.20", Address("192.168.1.20", 8786)),
        ("tls://[::1]:1", Address("::1", 1, "tls")),
    ],
)
def test_address_parse_with_valid_text_returns_the_address(text, expected):
    assert Address.parse(text) == expected


@pytest.mark.parametrize("text", ["", "http://pc:8787/status", "pc:99999", "pc:eight", "a..b"])
def test_address_parse_with_invalid_text_raises(text):
    with pytest.raises(synth.SynthError, match="not a cluster address"):
        Address.parse(text)


def test_render_with_closed_port_raises_and_writes_nothing(tiny_scene_path, tmp_path):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(synth.SynthError, match="Cannot connect to the cluster"):
            synth.render(
                tiny_scene_path,
                tmp_path / "out",
                cluster=f"127.0.0.1:{bound_socket.getsockname()[1]}",
            )
    assert not list(tmp_path.iterdir())


def test_parse_key_normalises_formatting_and_rejects_wrong_length():
    key = config.generate_key()
    assert config.parse_key(f" {key[:16].upper()}-{key[16:]}\r\n") == key != config.generate_key()
    with pytest.raises(synth.SynthError, match="32 characters"):
        config.parse_key(key[:-1])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_save_key_in_readable_directory_restricts_its_permissions(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNTH_CONFIG", str(tmp_path))
    (tmp_path / "cluster-keys").mkdir(mode=0o755)
    config.save_key("pc", config.generate_key())
    assert (tmp_path / "cluster-keys").stat().st_mode & 0o077 == 0
