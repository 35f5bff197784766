"""Measure a loopback cluster's scaling, and the throughput limit of its coordinator."""

import argparse
import os
import sys
import time
from collections import defaultdict
from contextlib import closing
from itertools import chain
from pathlib import Path

import psutil

import synth
from benchmarks.common import Subcommands
from benchmarks.local_cluster import LocalCluster, wait_for_line
from synth.dataset.manifest import Manifest
from synth.dataset.store import FrameStore
from synth.utils.progress import Progress

SOURCE_DATASET_VARIABLE = "BENCHMARK_SOURCE_DATASET"
STUB_WORKER_COMMAND = (
    sys.executable,
    "-c",
    "from benchmarks.cluster_speed import run_stub_worker; run_stub_worker()",
)


class ArrivalRecorder(Progress):
    """Records each frame's arrival time, and the CPU time that `processes` had used by then."""

    def __init__(self, *processes: psutil.Process) -> None:
        self._processes = processes
        self.times_s_by_worker: dict[str, list[float]] = defaultdict(list)
        self.cpu_times_s: list[list[float]] = []

    def record_worker_frame(self, host_name: str) -> None:
        self.times_s_by_worker[host_name].append(time.perf_counter())
        self.cpu_times_s.append([sum(process.cpu_times()[:2]) for process in self._processes])


def compute_frame_rate(times_s: list[float]) -> float:
    """Return frames per second after the first arrival, or 0 if there is only one."""
    return (len(times_s) - 1) / (times_s[-1] - times_s[0]) if len(times_s) > 1 else 0


def measure_scaling(options: argparse.Namespace, directory: Path) -> None:
    """Compare two workers with one, each pinned to its own core, excluding Blender's start-up."""
    cores = psutil.Process().cpu_affinity()
    if len(cores) < 2:
        sys.exit(f"The CPU affinity is {cores}; expected at least two cores.")
    render_options = {"frames": options.frames, "resolution": options.resolution, "device": "cpu"}
    rates = []
    with closing(LocalCluster(directory)) as cluster:
        for worker_count, core in enumerate(cores[:2], start=1):
            worker = cluster.start_worker(f"worker-{worker_count}")
            psutil.Process(worker.pid).cpu_affinity([core])
            wait_for_line(worker, "Joined")
            recorder = ArrivalRecorder()
            dataset = directory / f"dataset-{worker_count}"
            synth.render(
                "scara_cell", dataset, cluster=cluster.address, progress=recorder, **render_options
            )
            rates.append(sum(map(compute_frame_rate, recorder.times_s_by_worker.values())))
            print(f"{worker_count} one-core workers: {rates[-1]:.3f} frames/s", flush=True)
    print(f"Parallel efficiency: {rates[1] / (2 * rates[0]):.1%}")


def run_stub_worker() -> None:
    """Run the CLI with a worker that returns one stored frame for every request."""
    from synth.cli import main
    from synth.rendering.cluster import worker
    from synth.rendering.workers import EncodedFrame

    dataset = Path(os.environ[SOURCE_DATASET_VARIABLE])
    paths = FrameStore(dataset, Manifest.read(dataset)).get_frame_paths(0)
    contents = {kind: path.read_bytes() for kind, path in paths.items()}
    worker.render_frame = lambda _token, _worker_index, index: EncodedFrame(index, contents, 0)
    main()


def measure_throughput(options: argparse.Namespace, directory: Path) -> None:
    """Measure how fast the coordinator stores frames from workers that respond immediately."""
    source = directory / "source"
    synth.render("scara_cell", source, frames=1, resolution=options.resolution)
    frame_mb = sum(path.stat().st_size for path in source.glob("*/*/*")) / 1e6
    os.environ[SOURCE_DATASET_VARIABLE] = str(source)
    with closing(LocalCluster(directory)) as cluster:
        names = [f"worker-{index}" for index in range(options.workers)]
        for worker in [cluster.start_worker(name, STUB_WORKER_COMMAND) for name in names]:
            wait_for_line(worker, "Joined")
        recorder = ArrivalRecorder(psutil.Process(), psutil.Process(cluster.scheduler.pid))
        synth.render(
            "scara_cell",
            directory / "dataset",
            frames=options.frames,
            resolution=options.resolution,
            cluster=cluster.address,
            progress=recorder,
        )
    warm_up_count = options.frames // 5
    times_s = sorted(chain(*recorder.times_s_by_worker.values()))[warm_up_count:]
    rate = compute_frame_rate(times_s)
    print(f"{rate:.0f} frames/s of {frame_mb:.1f} MB each: {rate * frame_mb:.0f} MB/s")
    for index, name in enumerate(("coordinator", "scheduler")):
        cpu_s = recorder.cpu_times_s[-1][index] - recorder.cpu_times_s[warm_up_count][index]
        print(f"The {name} uses {1000 * cpu_s / (len(times_s) - 1):.1f} CPU ms per frame")


def main() -> None:
    subcommands = Subcommands(__doc__)
    subcommands.add("scaling", measure_scaling, frame_count=24, resolution=(480, 270))
    throughput_parser = subcommands.add(
        "throughput", measure_throughput, frame_count=500, resolution=(1920, 1080)
    )
    throughput_parser.add_argument("--workers", type=int, default=3)
    subcommands.run()


if __name__ == "__main__":
    main()
