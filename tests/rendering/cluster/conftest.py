import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.rendering.conftest import expected_contents, tiny_scene_path  # noqa: F401
from tests.rendering.helpers import (
    have_exited,
    list_descendants,
    read_until,
    start_command,
    wait_until,
)

pytest.importorskip("distributed")


@dataclass
class ProcessCluster:
    """Simulates hosts as processes, each with its own cache and key directory."""

    root: Path
    processes: list = field(default_factory=list)
    address: str = ""
    key: str = ""

    def build_environment(self, name, **variables):
        host_variables = {
            "SYNTH_CACHE": self.root / name / "cache",
            "SYNTH_CONFIG": self.root / name / "keys",
        }
        return os.environ | {
            variable: str(value) for variable, value in (host_variables | variables).items()
        }

    def run_command(self, name, *arguments, prefix=(), **variables):
        options = {
            "prefix": prefix,
            "cwd": self.root,
            "env": self.build_environment(name, **variables),
        }
        self.processes.append(start_command(*arguments, **options))
        return self.processes[-1]

    def start_scheduler(self, *arguments, **options):
        hub = self.run_command("hub", "cluster", "start", *arguments, **options)
        instructions = read_until(hub, "Ctrl-C")
        self.address, self.key = re.search(
            r"  synth cluster join (\S+) --key (\S+)", instructions
        ).groups()
        return hub

    def start_worker(self, name, **options):
        arguments = "cluster", "join", self.address, "--key", self.key, "--name", name, "--cores", 1
        return self.run_command(name, *arguments, **options)

    def close(self):
        running = [process for process in self.processes if process.poll() is None]
        children = [child for process in running for child in list_descendants(process.pid)]
        for process in self.processes:
            process.kill()
            process.communicate()
        assert wait_until(lambda: have_exited(children), 10)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Yield a test cluster. This process has the keys of the host "hub"."""
    monkeypatch.setenv("SYNTH_CONFIG", str(tmp_path / "hub/keys"))
    process_cluster = ProcessCluster(tmp_path)
    yield process_cluster
    process_cluster.close()
