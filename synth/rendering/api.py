"""`synth.render`, `synth.preview` and `synth.blend`."""

import json
from bisect import bisect
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import cast

from PIL import Image

from synth.dataset.contact_sheet import (
    SHEET_FILE_NAME,
    SHEET_FRAME_COUNT,
    TILE_WIDTH_PX,
    draw_tile,
    save_sheet,
    save_store_sheet,
)
from synth.dataset.manifest import Manifest, Shard
from synth.dataset.records import FrameRecord
from synth.dataset.store import DATASETS_DIRECTORY, FrameStore, format_frame_indices
from synth.dataset.summary import DatasetSummary
from synth.rendering.device_allocation import DeviceRequest
from synth.rendering.job import RenderJob, WorkerPoolFactory, open_local_backend
from synth.rendering.workers import MAX_CONSECUTIVE_FAILURES, FrameScheduler, RenderSpec
from synth.scene.loader import Overrides
from synth.utils.disk_space import DiskMonitor
from synth.utils.errors import SynthError
from synth.utils.output_paths import choose_output_file, validate_output_file
from synth.utils.progress import NULL_PROGRESS, Progress

MAX_SHEET_FRAMES = 200


def _open_backend(
    job: RenderJob, request: DeviceRequest, cluster: str | None, progress: Progress
) -> AbstractContextManager[WorkerPoolFactory]:
    if cluster is None:
        return open_local_backend(job, request, progress)
    # Dask is an optional dependency, and slow to import.
    from synth.rendering.cluster.coordinator import open_cluster_backend

    return open_cluster_backend(cluster, job, request, progress)


def _order_gaps_last(missing_indices: list[int], store: FrameStore) -> list[int]:
    """Move frames that an earlier run skipped to the end, since they may crash again."""
    gap_count = bisect(missing_indices, max(store.list_recorded_indices(), default=-1))
    return missing_indices[gap_count:] + missing_indices[:gap_count]


def _store_frames(
    scheduler: FrameScheduler, store: FrameStore, summary: DatasetSummary, progress: Progress
) -> None:
    disk_monitor = DiskMonitor(store.directory, len(scheduler.pending_indices), progress)
    progress.start("Rendering", len(scheduler.pending_indices))
    for worker, encoded in scheduler.run():
        size_bytes = store.write_frame(encoded.index, encoded.contents)
        summary.add_record(json.loads(encoded.contents["records"]))
        summary.new_frames += 1
        summary.cycles_s += encoded.cycles_s
        if worker.host_name:
            progress.record_worker_frame(worker.host_name)
        progress.advance()
        disk_monitor.record_write(size_bytes)


def _require_all_frames(scheduler: FrameScheduler, summary: DatasetSummary) -> None:
    """Raise if `scheduler` has failed or unattempted frames."""
    failed_indices = sorted(scheduler.errors_by_index)
    messages = []
    first_error = ""
    if failed_indices:
        index_list = format_frame_indices(failed_indices, 50)
        messages.append(f"These frames failed, even when tried again: {index_list}.")
        first_index = failed_indices[0]
        first_error = f"\nFrame {first_index:06d}: {scheduler.errors_by_index[first_index]}"
    if pending_count := len(scheduler.pending_indices):
        messages.append(
            f"After {MAX_CONSECUTIVE_FAILURES} failures in a row, {pending_count} frames were left."
        )
    if messages:
        raise SynthError(
            f"{' '.join(messages)} {summary.frames} frames are finished, in {summary.folder}. "
            f"Run the same command to retry the others.{first_error}"
        )


def _open_older_generator_store(target: FrameStore) -> FrameStore | None:
    """Return the stored run if it differs from `target`'s in nothing but an older generator."""
    stored = target.read_manifest()
    if not stored or stored.generator >= target.manifest.generator:
        return None
    expected = replace(target.manifest, generator=stored.generator)
    is_same_run = stored.shard == expected.shard and not stored.describe_differences(expected)
    return FrameStore(target.directory, stored) if is_same_run else None


def _verify_complete(
    store: FrameStore, expected: Manifest, summary: DatasetSummary, progress: Progress
) -> None:
    """Count an older generator's frames, and raise if any that `expected` needs is missing."""
    if missing_indices := store.find_missing_frames(expected.indices, progress, summary.add_record):
        raise SynthError(
            f"{store.directory} needs frames {format_frame_indices(missing_indices)}, but its "
            f"generator version is {store.manifest.generator}, not {expected.generator}, so this "
            "synth would render them differently. Nothing was changed, and its frames stay usable. "
            "Choose another --out, or finish it with the synth version that started it."
        )


def render(
    scene: str | Path | None = None,
    out: str | Path | None = None,
    *,
    frames: int | None = None,
    shard: str | None = None,
    seed: int | None = None,
    resolution: tuple[int, int] | None = None,
    quality: str | None = None,
    format: str | None = None,
    depth: bool | None = None,
    device: str = "auto",
    processes: int | None = None,
    cluster: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> DatasetSummary:
    """Render and label the frames that are missing from `out`. A repeated call resumes.

    `frames`, `seed`, `resolution`, `quality`, `format` and `depth` override the scene's values.

    Args:
        scene: A scene file or a shipped scene's name. By default `scene.yaml`, else `scara_cell`.
        out: The dataset directory. By default, one in `datasets/` that is named after the scene.
        frames: The number of frames in the run, over all shards.
        shard: Text such as "2/3", to render only the second of three shards.
        seed: The random seed.
        resolution: The image width and height, in pixels.
        quality: "standard", "high" or "paper".
        format: "png" or "jpeg".
        depth: Whether to write metric depth maps.
        device: "auto", "cpu" or "gpu", on each host.
        processes: The number of Blender processes per host. By default, as many as fit.
        cluster: The address of a Dask scheduler, whose workers then render the frames.
        progress: Receives messages and progress.
    """
    request = DeviceRequest(device, processes)
    parsed_shard = None if shard is None else Shard.parse(shard)
    job = RenderJob(scene, Overrides(frames, seed, resolution, quality, format, depth), progress)
    manifest = job.build_manifest(parsed_shard)
    name = parsed_shard.get_directory_name(manifest.name) if parsed_shard else manifest.name
    target = FrameStore(Path(out or DATASETS_DIRECTORY / name), manifest)
    summary = DatasetSummary(target.directory, dict.fromkeys(manifest.classes, 0))
    if older_store := _open_older_generator_store(target):
        _verify_complete(older_store, manifest, summary, progress)
        return summary
    target.validate_directory()

    # The backend converts the models first, so that an invalid one leaves no output directory.
    with (
        _open_backend(job, request, cluster, progress) as open_pool,
        target.open_for_writing() as store,
    ):
        missing_indices = store.find_missing_frames(
            store.manifest.indices, progress, summary.add_record
        )
        scheduler = None
        if missing_indices:
            with open_pool(RenderSpec(job.sampler, store.manifest), len(missing_indices)) as pool:
                scheduler = FrameScheduler(_order_gaps_last(missing_indices, store), pool)
                _store_frames(scheduler, store, summary, progress)
        save_store_sheet(store)
    if scheduler:
        _require_all_frames(scheduler, summary)
    summary.require_labels(manifest)
    return summary


def preview(
    scene: str | Path | None = None,
    out: str | Path | None = None,
    *,
    frames: int | None = None,
    seed: int | None = None,
    resolution: tuple[int, int] | None = None,
    quality: str | None = None,
    device: str = "auto",
    progress: Progress = NULL_PROGRESS,
) -> Path:
    """Draw a run's first frames, with their boxes, on a contact sheet, and return its path.

    Args:
        scene: A scene file or a shipped scene's name, as for `render`.
        out: A JPEG or PNG file. By default `preview.jpg`, numbered if a user's file has that name.
        frames: The number of frames. By default, at most 12.
        seed: Overrides the scene's seed.
        resolution: The width and height to render at. By default, at most the sheet's tile size.
        quality: Overrides the scene's quality.
        device: "auto", "cpu" or "gpu".
        progress: Receives messages and progress.
    """
    out = choose_output_file(Path(SHEET_FILE_NAME), "preview") if out is None else out
    path = validate_output_file(out, ".jpg", ".jpeg", ".png", command="preview")
    if frames is not None and frames > MAX_SHEET_FRAMES:
        raise SynthError(f"frames is {frames}; expected at most {MAX_SHEET_FRAMES} on a sheet.")
    job = RenderJob(scene, Overrides(frames, seed, resolution, quality), progress)
    camera = job.scene.camera
    scale = TILE_WIDTH_PX / max(camera.resolution)
    if resolution is None and scale < 1:
        width, height = (max(16, round(side * scale)) for side in camera.resolution)
        labels = job.scene.labels  # the sheet shows the labels of the full-size render
        labels = labels.model_copy(update={"min_size": labels.min_size * scale})
        changes = {"camera": camera.resize((width, height)), "labels": labels}
        job.scene = job.scene.model_copy(update=changes)
    indices = range(frames or min(SHEET_FRAME_COUNT, job.scene.frames))
    tiles = []
    summary = DatasetSummary(path.parent, dict.fromkeys(job.scene.class_names, 0))
    with job.open_renderer(device) as renderer:
        progress.start("Rendering", len(indices))
        for record, rendered in renderer.render_frames(indices):
            tiles.append(draw_tile(Image.fromarray(rendered.image), record, job.scene.class_names))
            summary.add_record(cast(FrameRecord, record))
            progress.advance()
    save_sheet(tiles, path)
    if summary.unplaced:
        progress.log_message(summary.describe_unplaced())
    return path


def blend(
    scene: str | Path | None = None,
    out: str | Path | None = None,
    *,
    frame: int = 0,
    seed: int | None = None,
    resolution: tuple[int, int] | None = None,
    quality: str | None = None,
    progress: Progress = NULL_PROGRESS,
) -> Path:
    """Save one frame as a self-contained .blend file, and return its path.

    Args:
        scene: A scene file or a shipped scene's name, as for `render`.
        out: The output file. By default, `frame-NNNNNN.blend`.
        frame: The frame index, from 0.
        seed: Overrides the scene's seed.
        resolution: Overrides the scene's image width and height.
        quality: Overrides the scene's quality.
        progress: Receives messages.
    """
    if frame < 0:
        raise SynthError(f"frame is {frame}; expected an index of at least 0.")
    path = validate_output_file(out or f"frame-{frame:06d}.blend", ".blend", command="blend")
    job = RenderJob(scene, Overrides(seed=seed, resolution=resolution, quality=quality), progress)
    # The scene's own model may be an earlier, unmodified output.
    validate_output_file(path, ".blend", command="blend", inputs=job.model_paths)
    with job.open_renderer("cpu") as renderer:
        renderer.blender.save_blend(job.sample_frame(frame), path)
    return path
