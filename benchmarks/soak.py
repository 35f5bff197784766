"""Soak tests: recovery from killed processes, and resource use over a long render."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil

import synth
from benchmarks.common import SYNTH_COMMAND, Subcommands, print_header, print_row, run_command
from benchmarks.local_cluster import LocalCluster
from synth.blender.client import SESSION_CLASS_PATH
from synth.ipc.watchdog import list_process_tree
from synth.utils.progress import Progress

RENDER_COMMAND = *SYNTH_COMMAND, "render", "single_part", "--resolution", "48x36"
UNREACHABLE_FRAME_COUNT = 100_000
WORKER_NAMES = "worker-1", "worker-2"
ORPHAN_TIMEOUT_S = 10
INTERVAL_COUNT = 5
SAMPLES_PER_INTERVAL = 20


def list_recorded_indices(dataset: Path) -> list[int]:
    return [int(path.stem) for path in dataset.glob("records/*/*.json")]


def read_visible_files(dataset: Path) -> dict[str, bytes]:
    paths = (path for path in dataset.rglob("[!.]*") if path.is_file())
    return {path.relative_to(dataset).as_posix(): path.read_bytes() for path in paths}


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class FaultInjector:
    """Renders into `dataset`, and kills the processes that it started at random times."""

    def __init__(self, dataset: Path, rng: random.Random) -> None:
        self._dataset = dataset
        self._rng = rng
        self._startup_s = 0.0
        self.kill_counts: Counter[str] = Counter()
        self.orphan_count = 0
        self.unexpected_exit_messages: list[str] = []

    def _start_render(self, arguments: tuple[str, ...]) -> subprocess.Popen:
        output_arguments = "--frames", str(UNREACHABLE_FRAME_COUNT), "--out", self._dataset
        command = [*RENDER_COMMAND, *output_arguments, *arguments]
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    def _wait_for_kill_time(self, render: subprocess.Popen) -> None:
        """Return during start-up or recovery half of the time, and otherwise between frames."""
        if self._startup_s and self._rng.random() < 0.5:
            time.sleep(self._rng.uniform(0, self._startup_s))
            return
        start_s = time.monotonic()
        target_count = len(list_recorded_indices(self._dataset)) + 3
        while len(list_recorded_indices(self._dataset)) < target_count and render.poll() is None:
            time.sleep(0.05)
        self._startup_s = self._startup_s or time.monotonic() - start_s
        time.sleep(self._rng.uniform(0, 0.2))

    def _kill_process(self, kind: str, pid: int) -> None:
        processes = list_process_tree(pid)
        with suppress(psutil.NoSuchProcess, IndexError):
            processes[0].kill()
            self.kill_counts[kind] += 1
        deadline_s = time.monotonic() + ORPHAN_TIMEOUT_S
        while any(map(is_alive, processes)) and time.monotonic() < deadline_s:
            time.sleep(0.02)
        self.orphan_count += sum(map(is_alive, processes))

    def _kill_blender(self, parent_pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            blender_pids = [
                process.pid
                for process in list_process_tree(parent_pid)
                if SESSION_CLASS_PATH in " ".join(process.cmdline())
            ]
            if blender_pids:
                self._kill_process("Blender", self._rng.choice(blender_pids))

    def inject_faults(
        self, total_kill_count: int, *arguments: str, cluster: LocalCluster | None = None
    ) -> None:
        """Render with `arguments` until `kill_counts` totals `total_kill_count`."""
        targets = ["command", "Blender"]
        workers = {}
        if cluster:
            targets += ["worker", "worker"]
            workers = {name: cluster.start_worker(name) for name in WORKER_NAMES}
        render = self._start_render(arguments)
        try:
            while self.kill_counts.total() < total_kill_count - 1:
                self._wait_for_kill_time(render)
                target = self._rng.choice(targets)
                name = self._rng.choice(WORKER_NAMES)
                if render.poll() is not None:
                    self.unexpected_exit_messages.append(render.communicate()[1])
                    if not list_recorded_indices(self._dataset):
                        sys.exit(
                            f"synth render wrote no frame: {self.unexpected_exit_messages[-1]}"
                        )
                    render = self._start_render(arguments)
                elif target == "Blender":
                    self._kill_blender(workers.get(name, render).pid)
                elif target == "worker":
                    self._kill_process(target, workers[name].pid)
                    workers[name] = cluster.start_worker(name)
                else:
                    self._kill_process(target, render.pid)
                    render.communicate()
                    render = self._start_render(arguments)
        finally:
            if render.poll() is None:
                self._kill_process("command", render.pid)
                render.communicate()


def measure_fault_recovery(options: argparse.Namespace, directory: Path) -> None:
    """Kill the command, Blender and workers at random, then compare with an uninterrupted render.

    Exits with status 1 if a file differs or a process is orphaned.
    """
    actual_dataset = directory / "interrupted"
    expected_dataset = directory / "uninterrupted"
    injector = FaultInjector(actual_dataset, random.Random(options.seed))
    injector.inject_faults(options.kills * 4 // 10)
    injector.inject_faults(options.kills * 6 // 10, "--processes", "2")
    with closing(LocalCluster(directory)) as cluster:
        injector.inject_faults(options.kills, "--cluster", cluster.address, cluster=cluster)
    frame_count = max(list_recorded_indices(actual_dataset), default=0) + 1
    for dataset in (actual_dataset, expected_dataset):
        run_command(*RENDER_COMMAND, "--frames", frame_count, "--out", dataset)
    actual = read_visible_files(actual_dataset)
    expected = read_visible_files(expected_dataset)
    mismatches = [name for name in actual | expected if actual.get(name) != expected.get(name)]
    mismatches += [path.name for path in actual_dataset.rglob("*.partial")]
    messages = injector.unexpected_exit_messages
    print(f"{injector.kill_counts.total()} kills: {dict(injector.kill_counts)}")
    print(
        f"{frame_count} frames; {len(mismatches)} of {len(expected)} files differ {mismatches[:9]}"
    )
    print(f"{injector.orphan_count} orphans; {len(messages)} unexpected exits", *messages, sep="\n")
    sys.exit(1 if mismatches or injector.orphan_count else 0)


class ResourceMonitor(Progress):
    """Prints CPU time per frame and mean resident memory for each interval of a render."""

    def __init__(self, frame_count: int) -> None:
        self._interval_frame_count = max(2, frame_count // INTERVAL_COUNT)
        self._sampling_period = max(1, self._interval_frame_count // SAMPLES_PER_INTERVAL)
        self._frame_count = 0
        self._interval_start_cpu_s = 0.0
        self._memory_samples_mb: list[tuple[float, float]] = []

    def advance(self, steps: int = 1) -> None:
        self._frame_count += steps
        is_interval_end = self._frame_count % self._interval_frame_count == 0
        if (
            self._frame_count > 1
            and self._frame_count % self._sampling_period
            and not is_interval_end
        ):
            return
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        synth_mb, *children_mb = (process.memory_info().rss / 1e6 for process in processes)
        self._memory_samples_mb.append((synth_mb, sum(children_mb)))
        cpu_s = sum(sum(process.cpu_times()[:2]) for process in processes)
        if self._frame_count == 1:  # excludes start-up
            self._interval_start_cpu_s = cpu_s
        elif is_interval_end:
            frame_ms = 1000 * (cpu_s - self._interval_start_cpu_s) / self._interval_frame_count
            memory_mb = (f"{size:.0f}" for size in np.mean(self._memory_samples_mb, axis=0))
            print_row(self._frame_count, f"{frame_ms:.1f}", *memory_mb)
            self._interval_start_cpu_s = cpu_s
            self._memory_samples_mb.clear()


def measure_resource_drift(options: argparse.Namespace, directory: Path) -> None:
    """Print CPU time per frame and memory over a long render, in five intervals."""
    print_header("Frames", "CPU ms per frame", "synth, MB", "Blender, MB")
    synth.render(
        options.scene,
        directory / "dataset",
        frames=options.frames,
        resolution=options.resolution,
        processes=1,
        progress=ResourceMonitor(options.frames),
    )


def main() -> None:
    subcommands = Subcommands(__doc__)
    faults_parser = subcommands.add("faults", measure_fault_recovery)
    faults_parser.add_argument("--kills", type=int, default=100)
    faults_parser.add_argument("--seed", type=int, default=0)
    drift_parser = subcommands.add(
        "drift", measure_resource_drift, frame_count=5000, resolution=(48, 27)
    )
    drift_parser.add_argument("--scene", default="scara_cell")
    subcommands.run()


if __name__ == "__main__":
    main()
