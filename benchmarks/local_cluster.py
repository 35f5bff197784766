"""A cluster on loopback, in which each worker process has its own cache and configuration."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import SYNTH_COMMAND


def wait_for_line(process: subprocess.Popen, pattern: str) -> re.Match[str]:
    """Read `process.stdout` up to the first line that matches `pattern`."""
    for line in process.stdout:
        if match := re.search(pattern, line):
            return match
    raise RuntimeError(f"Process {process.pid} exited before printing a match for {pattern!r}.")


class LocalCluster:
    """Starts a scheduler, and points this process's `SYNTH_CONFIG` at the scheduler's key."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        os.environ["SYNTH_CONFIG"] = str(directory / "scheduler")
        arguments = "cluster", "start", "--host", "127.0.0.1", "--port", "0", "--no-worker"
        self.scheduler = subprocess.Popen(
            [*SYNTH_COMMAND, *arguments], stdout=subprocess.PIPE, text=True
        )
        self._processes = [self.scheduler]
        self.address, self._key = wait_for_line(self.scheduler, r"join (\S+) --key (\S+)").groups()

    def start_worker(self, name: str, command: Sequence[str] = SYNTH_COMMAND) -> subprocess.Popen:
        """Start a one-core worker, without waiting for it to connect."""
        environment = os.environ | {
            "SYNTH_CACHE": str(self._directory / name / "cache"),
            "SYNTH_CONFIG": str(self._directory / name),
            "SYNTH_CLUSTER_KEY": self._key,
        }
        arguments = "cluster", "join", self.address, "--name", name, "--cores", "1"
        worker = subprocess.Popen(
            [*command, *arguments], env=environment, stdout=subprocess.PIPE, text=True
        )
        self._processes.append(worker)
        return worker

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()
