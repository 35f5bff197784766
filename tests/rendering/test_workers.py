"""`FrameScheduler` with fake workers, whose frames finish in a seeded random order."""

import random
from collections import Counter
from concurrent.futures import Future

import pytest

from synth.rendering import workers
from synth.rendering.workers import (
    MAX_CONSECUTIVE_FAILURES,
    EncodedFrame,
    FrameError,
    FrameScheduler,
)
from synth.utils.errors import SynthError


class FakeWorker:
    capacity = 2

    def __init__(self, host_name, speed=1.0, failing_indices=()):
        self.host_name = host_name
        self.speed = speed
        self.failing_indices = failing_indices
        self.tasks = []

    def submit(self, index):
        assert len(self.tasks) < self.capacity
        self.tasks.append((index, Future()))
        return self.tasks[-1][1]

    def finish_task(self):
        index, future = self.tasks.pop(0)
        if index in self.failing_indices:
            future.set_exception(FrameError("crashed"))
        else:
            future.set_result(EncodedFrame(index, {}, 0))


class FakeWorkerPool:
    """Advances the simulation by one step on each call of `list_workers`."""

    def __init__(self, workers, seed=0, churn=0.0):
        self.workers = workers
        self.rng = random.Random(seed)
        self.churn = churn
        self.disabled_hosts = []

    def list_workers(self):
        if self.workers and self.rng.random() < self.churn:
            lost_worker = self.workers.pop(self.rng.randrange(len(self.workers)))
            for _, future in lost_worker.tasks:
                future.cancel()
        if self.rng.random() < self.churn:
            self.workers.append(FakeWorker(f"pc {self.rng.random()}"))
        if busy := [worker for worker in self.workers if worker.tasks and worker.speed]:
            self.rng.choices(busy, [worker.speed for worker in busy])[0].finish_task()
        return self.workers

    def report_lost_worker(self, worker, error):
        assert worker not in self.workers

    def report_disabled_worker(self, worker, reason):
        self.disabled_hosts.append(worker.host_name)


@pytest.fixture(autouse=True)
def _disable_poll_interval(monkeypatch):
    monkeypatch.setattr(workers, "_POLL_INTERVAL_S", 0)


def run_scheduler(frame_count, pool):
    scheduler = FrameScheduler(range(frame_count), pool)
    results = list(scheduler.run())
    frame_counts = Counter(worker.host_name for worker, _ in results)
    return scheduler, sorted(frame.index for _, frame in results), frame_counts


@pytest.mark.parametrize("seed", range(30))
def test_scheduler_with_workers_joining_and_leaving_yields_each_frame_once(seed, monkeypatch):
    monkeypatch.setattr(workers, "_OVERDUE_S", seed % 2 * 1000)
    frame_count = random.Random(seed).randrange(1, 200)
    scheduler, indices, _ = run_scheduler(
        frame_count, FakeWorkerPool([FakeWorker("first")], seed, churn=0.1)
    )
    assert indices == list(range(frame_count)) and not scheduler.errors_by_index


def test_scheduler_with_unequal_workers_gives_the_faster_more_frames():
    _, _, frame_counts = run_scheduler(
        2000, FakeWorkerPool([FakeWorker("slow", 1), FakeWorker("fast", 4)])
    )
    assert frame_counts["fast"] > 2.5 * frame_counts["slow"] > 0


def test_scheduler_with_frozen_worker_reassigns_its_frames(monkeypatch):
    monkeypatch.setattr(workers, "_OVERDUE_S", 0)
    _, indices, frame_counts = run_scheduler(
        10, FakeWorkerPool([FakeWorker("frozen", 0), FakeWorker("healthy")])
    )
    assert indices == list(range(10)) and frame_counts == {"healthy": 10}


def test_scheduler_reports_only_frames_that_fail_on_every_worker():
    pool = FakeWorkerPool(
        [
            FakeWorker("broken", failing_indices=range(99)),
            FakeWorker("healthy", failing_indices={7, 50}),
        ]
    )
    scheduler, indices, _ = run_scheduler(99, pool)
    assert scheduler.errors_by_index.keys() == {7, 50} == set(range(99)) - set(indices)
    assert pool.disabled_hosts == ["broken"]


def test_scheduler_when_every_frame_fails_stops_early():
    scheduler, indices, _ = run_scheduler(
        10_000, FakeWorkerPool([FakeWorker(None, failing_indices=range(10_000))])
    )
    assert (
        not indices
        and len(scheduler.errors_by_index) <= MAX_CONSECUTIVE_FAILURES + FakeWorker.capacity
    )


def test_scheduler_with_scene_error_raises_it():
    worker = FakeWorker(None)
    worker.finish_task = lambda: worker.tasks.pop()[1].set_exception(
        SynthError("the objects do not fit")
    )
    with pytest.raises(SynthError, match="do not fit"):
        run_scheduler(5, FakeWorkerPool([worker]))
