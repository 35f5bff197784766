"""Hosts in separate network namespaces, which reach each other and nothing else."""

import os
import subprocess

import pytest

from tests.rendering.helpers import count_frames, read_until, wait_until
from tests.support import read_contents

pytestmark = pytest.mark.slow

HOSTS = {"hub": "10.77.0.1", "pc1": "10.77.0.2", "pc2": "10.77.0.3"}


def get_namespace(name):
    return f"synth-test-{os.getpid()}-{name}"


def run_ip(name, arguments):
    subprocess.run(["ip", "-n", get_namespace(name), *arguments.split()], check=True)


def get_exec_prefix(name):
    return ["ip", "netns", "exec", get_namespace(name)]


@pytest.fixture
def network():
    """Create a namespace per host, connected by a bridge in that of "hub"."""
    created_names = []
    try:
        for name in HOSTS:
            try:
                subprocess.run(["ip", "netns", "add", get_namespace(name)], check=True)
            except OSError, subprocess.CalledProcessError:
                pytest.skip("no right to make network namespaces")
            created_names.append(name)
            if name == "hub":
                run_ip(name, "link add eth0 type bridge")
            else:
                run_ip(
                    "hub", f"link add {name} type veth peer name eth0 netns {get_namespace(name)}"
                )
                run_ip("hub", f"link set {name} master eth0 up")
            run_ip(name, f"address add {HOSTS[name]}/24 dev eth0")
            run_ip(name, "link set eth0 up")
            run_ip(name, "link set lo up")
        yield
    finally:
        for name in created_names:
            subprocess.run(["ip", "netns", "delete", get_namespace(name)], check=True)


def list_external_ports(name):
    table = subprocess.check_output([*get_exec_prefix(name), "ss", "-ltnH"], text=True)
    listening = [line.split()[3] for line in table.splitlines()]
    return [address for address in listening if not address.startswith("127.0.0.1:")]


def test_render_with_link_cut_and_restored_finishes(
    network, cluster, tiny_scene_path, expected_contents, tmp_path, monkeypatch
):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP", "11s")  # Dask's minimum
    output_directory = tmp_path / "out"
    cluster.start_scheduler("--no-worker", prefix=get_exec_prefix("hub"))
    assert cluster.address == "10.77.0.1:8786" and list_external_ports("hub") == [cluster.address]
    first = cluster.start_worker("pc1", prefix=get_exec_prefix("pc1"))
    read_until(first, "Joined")
    assert len(list_external_ports("pc1")) == 1

    # A machine that has joined can coordinate, as it has the key.
    second = cluster.start_worker("pc2", prefix=get_exec_prefix("pc2"))
    read_until(second, "Joined")
    second.kill()
    command = cluster.run_command(
        "pc2",
        "render",
        tiny_scene_path,
        "--out",
        output_directory,
        "--cluster",
        cluster.address,
        prefix=get_exec_prefix("pc2"),
    )
    wait_until(lambda: count_frames(output_directory) >= 3)
    run_ip("hub", "link set pc1 down")
    read_until(command, "pc1 left")
    read_until(first, "No answer")
    assert command.poll() is None
    run_ip("hub", "link set pc1 up")
    read_until(command, "pc1 joined")
    assert command.wait() == 0 and read_contents(output_directory) == expected_contents
