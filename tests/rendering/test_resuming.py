"""Seeded sequences of interrupts, corruption and extensions, with a fake render worker."""

import os
import random
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import synth
from synth.dataset.manifest import Manifest
from synth.dataset.store import encode_frame_files
from synth.rendering import api as rendering_api
from synth.rendering.job import RenderJob
from synth.rendering.workers import (
    MAX_CONSECUTIVE_FAILURES,
    EncodedFrame,
    FixedWorkerPool,
    FrameError,
)
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS
from tests.rendering.helpers import RecordingProgress, count_frames, write_tiny_scene
from tests.support import read_contents


class FakeWorker:
    host_name = None
    capacity = 3

    def __init__(self, manifest):
        self.manifest = manifest

    def submit(self, index):
        box = [1, 1, 2 + index % 20, 9]
        instance = {"class_id": 0, "label_box": box, "full_box": box, "visible_fraction": 1}
        record = {"index": index, "camera": {"resolution": [32, 24]}, "instances": [instance]}
        image = np.random.default_rng(index).integers(0, 256, (24, 32, 3), np.uint8)
        future = Future()
        future.set_result(EncodedFrame(index, encode_frame_files(self.manifest, record, image), 0))
        return future


@pytest.fixture(autouse=True)
def _use_fake_worker(monkeypatch):
    @contextmanager
    def open_pool(spec, frame_count):
        yield FixedWorkerPool([FakeWorker(spec.manifest)], print)

    monkeypatch.setattr(rendering_api, "open_local_backend", lambda *_: nullcontext(open_pool))
    monkeypatch.setattr("synth.dataset.contact_sheet.TILE_WIDTH_PX", 32)


def raise_interrupt():
    raise KeyboardInterrupt


def corrupt_random_file(directory, rng):
    """Delete, truncate or zero one file of a frame, as a power loss or a partial copy would."""
    if files := sorted(directory.glob("*/*/0*")):
        file = rng.choice(files)
        content = file.read_bytes()
        file.unlink()
        if corrupt_content := rng.choice([None, content[: len(content) // 2], bytes(len(content))]):
            file.write_bytes(corrupt_content)


def render_with_interrupts(scene, output_directory, frame_count, rng, shard=None):
    for _ in range(rng.randrange(4)):
        stop = RecordingProgress({rng.randrange(1, 2 * frame_count): raise_interrupt})
        with suppress(KeyboardInterrupt):
            synth.render(
                scene,
                output_directory,
                frames=rng.randint(1, frame_count),
                shard=shard,
                progress=stop,
            )
        corrupt_random_file(output_directory, rng)
    return synth.render(scene, output_directory, frames=frame_count, shard=shard)


@pytest.mark.parametrize("seed", range(10))
def test_render_after_any_interrupts_and_corruption_equals_the_single_run(
    tiny_scene_path, tmp_path, seed
):
    rng = random.Random(seed)
    frame_count = rng.randint(1, 40)
    single = synth.render(tiny_scene_path, tmp_path / "single", frames=frame_count)
    resumed = render_with_interrupts(tiny_scene_path, tmp_path / "out", frame_count, rng)
    assert read_contents(resumed.folder) == read_contents(single.folder)
    assert (resumed.frames, resumed.labels) == (frame_count, single.labels)


@pytest.mark.parametrize("seed", range(10))
def test_merge_of_any_shards_in_any_order_equals_the_single_run(
    tiny_scene_path, tmp_path, seed, monkeypatch
):
    monkeypatch.setattr("synth.dataset.store._MIN_PIXELS_FOR_THREADS", seed % 2 * 10**6)
    monkeypatch.setattr("synth.dataset.store._VERIFICATION_BATCH_SIZE", 3)
    rng = random.Random(seed)
    frame_count, count = rng.randint(1, 40), rng.randint(1, 5)
    single, output_directory = (
        synth.render(tiny_scene_path, tmp_path / "single", frames=frame_count).folder,
        tmp_path / "out",
    )
    shards = [
        render_with_interrupts(
            tiny_scene_path, tmp_path / str(number), frame_count, rng, f"{number}/{count}"
        ).folder
        for number in rng.sample(range(1, count + 1), count)
    ]
    assert sum(map(count_frames, shards)) == frame_count
    with suppress(KeyboardInterrupt):
        synth.merge(
            shards,
            output_directory,
            progress=RecordingProgress({rng.randint(1, 2 * frame_count): raise_interrupt}),
        )
    corrupt_random_file(output_directory, rng)
    assert read_contents(synth.merge(shards, output_directory).folder) == read_contents(single)

    file = rng.choice(sorted(shard for directory in shards for shard in directory.glob("*/*/0*")))
    file.unlink()
    with pytest.raises(synth.SynthError, match=f"frames: {file.stem}"):
        synth.merge(shards, tmp_path / "never")


def test_render_with_fewer_frames_reports_and_repairs_a_corrupt_frame(tiny_scene_path, tmp_path):
    before = read_contents(synth.render(tiny_scene_path, tmp_path, frames=8).folder)
    (tmp_path / "images/train/000006.png").write_bytes(b"")
    synth.render(tiny_scene_path, tmp_path, frames=3, progress=(progress := RecordingProgress()))
    assert progress.messages[-1].endswith("frames: 000006") and read_contents(tmp_path) == before


def test_render_with_only_a_disabled_worker_left_raises(tiny_scene_path, tmp_path, monkeypatch):
    class FailingWorker(FakeWorker):
        capacity = 1
        attempt_count = 0

        def submit(self, index):
            self.attempt_count += 1
            future = Future()
            future.set_exception(FrameError("crashed"))
            return future

    class ShrinkingPool(FixedWorkerPool):
        def list_workers(self):
            failing_worker, _ = self.workers
            has_left = (
                failing_worker.attempt_count == MAX_CONSECUTIVE_FAILURES
                and count_frames(tmp_path) > 60
            )
            return [failing_worker] if has_left else self.workers

    def open_pool(spec, frame_count):
        return nullcontext(ShrinkingPool([FailingWorker(None), FakeWorker(spec.manifest)], print))

    monkeypatch.setattr(rendering_api, "open_local_backend", lambda *_: nullcontext(open_pool))
    with pytest.raises(synth.SynthError, match=r"^After 8 failures in a row, \d+ frames were left"):
        synth.render(tiny_scene_path, tmp_path, frames=100)


LABEL_EDITS = {
    "train/000000": b"0 0.5 0.5 0.25 0.25\r\n0 0.2 0.2 0.1 0.1\r\n",
    "train/000001": b"",
    "train/000002": b"0 0.5 0.5 0.25 0.25",
}


def edit_labels(directory):
    for name, content in LABEL_EDITS.items():
        (directory / f"labels/{name}.txt").write_bytes(content)


def read_edited_labels(directory):
    return {name: (directory / f"labels/{name}.txt").read_bytes() for name in LABEL_EDITS}


def test_render_extending_keeps_edited_labels_and_images(tiny_scene_path, tmp_path):
    synth.render(tiny_scene_path, tmp_path, frames=4)
    edit_labels(tmp_path)
    os.utime(tmp_path / "labels/train/000001.txt", (0, 0))  # as after a copy, older than its record
    image_path = tmp_path / "images/train/000003.png"
    Image.open(image_path).resize((16, 12)).save(image_path)
    summary = synth.render(
        tiny_scene_path, tmp_path, frames=6, progress=(progress := RecordingProgress())
    )
    assert read_edited_labels(tmp_path) == LABEL_EDITS and Image.open(image_path).size == (16, 12)
    assert (summary.frames, summary.new_frames, summary.labels) == (6, 2, {"cube": 6})
    assert "Keeping edited frames: 000000, 000001, 000002, 000003" in "".join(progress.messages)


@pytest.mark.parametrize("lost_kind", ["images", "records"])
def test_render_repairing_a_frame_keeps_its_edited_label(tiny_scene_path, tmp_path, lost_kind):
    original = read_contents(synth.render(tiny_scene_path, tmp_path, frames=4).folder)
    edit_labels(tmp_path)
    lost_paths = [*tmp_path.glob(f"{lost_kind}/train/00000[02].*")]
    for path in (*lost_paths, tmp_path / "images/train/000001.png"):
        path.unlink()
    assert synth.render(tiny_scene_path, tmp_path, frames=4).new_frames == 3
    assert synth.render(tiny_scene_path, tmp_path, frames=4).new_frames == 0
    assert read_edited_labels(tmp_path) == LABEL_EDITS
    assert all(original[p.relative_to(tmp_path).as_posix()] == p.read_bytes() for p in lost_paths)


def test_render_with_label_emptied_by_a_crash_restores_it(tiny_scene_path, tmp_path):
    original = read_contents(synth.render(tiny_scene_path, tmp_path, frames=2).folder)
    for name in ("labels/train/000001.txt", "records/train/000001.json"):
        (tmp_path / name).write_bytes(b"")
    assert read_contents(synth.render(tiny_scene_path, tmp_path, frames=2).folder) == original


@pytest.mark.parametrize("images", ["copy", "link"])
def test_merge_carries_edited_labels_and_shares_none_with_the_shard(
    tiny_scene_path, tmp_path, images
):
    shard = synth.render(tiny_scene_path, tmp_path / "shard", frames=4, shard="1/1").folder
    edit_labels(shard)
    original = read_contents(shard)
    merged = synth.merge(shard, tmp_path / "merged", images=images).folder
    (merged / "labels/train/000003.txt").write_text("0 0.1 0.1 0.1 0.1\n")
    assert synth.merge(shard, merged).new_frames == 0
    assert read_edited_labels(merged) == LABEL_EDITS and read_contents(shard) == original
    image_name = "images/train/000003.png"
    assert (merged / image_name).samefile(shard / image_name) == (images == "link")


@contextmanager
def emulate_older_synth(monkeypatch, generator_offset=0):
    """Write manifests that lack some of today's scene keys, at every depth of the schema."""
    build_manifest = RenderJob.build_manifest

    def build_older_manifest(job, shard):
        manifest = build_manifest(job, shard)
        del manifest.scene["samples"], manifest.scene["camera"]["orbit"]["steps"]
        del manifest.scene["objects"][0]["material"]["roughness"]
        del manifest.scene["objects"][0]["chance"], manifest.scene["labels"]
        return replace(manifest, generator=manifest.generator + generator_offset)

    with monkeypatch.context() as patch:
        patch.setattr(RenderJob, "build_manifest", build_older_manifest)
        yield


def test_render_into_dataset_that_predates_scene_keys_extends_it(
    tiny_scene_path, tmp_path, monkeypatch
):
    with emulate_older_synth(monkeypatch):
        synth.render(tiny_scene_path, tmp_path, frames=3)
    run_id = Manifest.read(tmp_path).run_id
    assert (
        run_id != RenderJob(tiny_scene_path, Overrides(), NULL_PROGRESS).build_manifest(None).run_id
    )
    assert synth.render(tiny_scene_path, tmp_path, frames=5).new_frames == 2
    assert synth.render(tiny_scene_path, tmp_path, frames=5).new_frames == 0
    assert Manifest.read(tmp_path).run_id == run_id

    changed = write_tiny_scene(tmp_path / ".changed")
    changed.write_text(changed.read_text() + "samples: 3\n")
    with pytest.raises(synth.SynthError, match=r"there, samples is null, not 3\. Nothing"):
        synth.render(changed, tmp_path)


def test_merge_of_shards_from_before_and_after_new_scene_keys_succeeds(
    tiny_scene_path, tmp_path, monkeypatch
):
    with emulate_older_synth(monkeypatch):
        synth.render(tiny_scene_path, tmp_path / "old", frames=6, shard="1/2")
    synth.render(tiny_scene_path, tmp_path / "new", frames=6, shard="2/2")
    merged = synth.merge(tmp_path, tmp_path / "merged")
    assert (
        merged.frames == 6
        and synth.render(tiny_scene_path, merged.folder, frames=6).new_frames == 0
    )


def test_render_into_older_generator_dataset_verifies_but_never_extends(
    tiny_scene_path, tmp_path, monkeypatch
):
    with emulate_older_synth(monkeypatch, generator_offset=-1):
        original = read_contents(synth.render(tiny_scene_path, tmp_path, frames=3).folder)
    summary = synth.render(tiny_scene_path, tmp_path, frames=3)
    assert (summary.frames, summary.new_frames) == (3, 0)
    with pytest.raises(synth.SynthError, match=r"needs frames 000003, but its generator version"):
        synth.render(tiny_scene_path, tmp_path, frames=4)
    assert read_contents(tmp_path) == original


def test_merge_after_shard_edit_updates_unedited_frames_and_reports_conflicts(
    tiny_scene_path, tmp_path
):
    shard = synth.render(tiny_scene_path, tmp_path / "shard", frames=4, shard="1/1").folder
    merged = synth.merge(shard, tmp_path / "merged").folder
    edit_labels(shard)
    merged_edit = b"0 0.1 0.1 0.1 0.1\n"
    (merged / "labels/train/000002.txt").write_bytes(merged_edit)
    synth.merge(shard, merged, progress=(progress := RecordingProgress()))
    assert read_edited_labels(merged) == LABEL_EDITS | {"train/000002": merged_edit}
    assert f"different edits in their shard and in {merged}: 000002." in progress.messages[-1]
