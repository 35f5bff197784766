"""Measure the time and peak memory of whole commands on large datasets. Linux only.

The datasets repeat a few rendered `scara_cell` frames, and are built under TMPDIR.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

import synth
from benchmarks.common import SYNTH_COMMAND, Subcommands, format_resolution, print_header, print_row
from synth.dataset.manifest import Manifest, Shard
from synth.dataset.records import serialise_record
from synth.dataset.store import FrameStore
from synth.exporters import FORMATS

EXPORT_JOBS = [*(name for name in FORMATS if name != "bop"), "report"]
EXPORT_SOURCE_FRAME_COUNT = 10
MERGE_SOURCE_FRAME_COUNT = 5
SHARD_COUNT = 3
MAX_LINKS_PER_FILE = 400  # file systems limit hard links, and an export links each file again


def render_source(directory: Path, **render_options) -> FrameStore:
    synth.render("scara_cell", directory, **render_options)
    return FrameStore(directory, Manifest.read(directory))


def measure_command(title: str, *arguments: object) -> None:
    """Run `synth`, and print a row of its duration and its peak resident memory."""
    start_s = time.perf_counter()
    peak_process_bytes = 0
    peak_total_bytes = 0
    command = [*SYNTH_COMMAND, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with suppress(psutil.Error):
                sizes = [process.memory_info().rss for process in (parent, *parent.children())]
                peak_process_bytes = max(peak_process_bytes, *sizes)
                peak_total_bytes = max(peak_total_bytes, sum(sizes))
            time.sleep(0.1)
    if parent.returncode:
        sys.exit(f"synth {arguments[0]} exited with status {parent.returncode}.")
    peaks_mb = (f"{size / 1e6:.0f}" for size in (peak_process_bytes, peak_total_bytes))
    print_row(title, f"{time.perf_counter() - start_s:.1f}", *peaks_mb)


def print_command_header() -> None:
    print_header("Job", "Seconds", "Largest process, MB", "All processes, MB")


def reindex_record(record: bytes, old_index: int, new_index: int) -> bytes:
    """Change a record's index. `serialise_record` would hash the same image for every copy."""
    checksum_field, separator, body = record.partition(b'",')
    body = body.replace(b'"index":%d,' % old_index, b'"index":%d,' % new_index, 1)
    return checksum_field[:-64] + hashlib.sha256(body).hexdigest().encode() + separator + body


def write_repeated_dataset(source: FrameStore, directory: Path, frame_count: int) -> None:
    """Repeat the frames of `source`, copying labels and records and hard-linking images."""
    source_count = source.manifest.frames
    directory.mkdir()
    manifest = replace(source.manifest, frames=frame_count)
    with FrameStore(directory, manifest).open_for_writing() as store:
        for source_index in range(source_count):
            source_paths = source.get_frame_paths(source_index)
            label = source_paths.pop("labels").read_bytes()
            record = source_paths.pop("records").read_bytes()
            for copy_index, index in enumerate(range(source_index, frame_count, source_count)):
                paths = store.get_frame_paths(index)
                paths["labels"].write_bytes(label)
                paths["records"].write_bytes(reindex_record(record, source_index, index))
                for kind, source_path in source_paths.items():
                    if copy_index % MAX_LINKS_PER_FILE:
                        paths[kind].hardlink_to(source_path)
                    else:
                        source_paths[kind] = source_path.copy(paths[kind])


def measure_exports(options: argparse.Namespace, directory: Path) -> None:
    """Measure `synth export` in each format, with hard-linked images, and `synth report`."""
    source = render_source(
        directory / "source",
        frames=EXPORT_SOURCE_FRAME_COUNT,
        resolution=options.resolution,
        depth=True,
    )
    dataset = directory / "dataset"
    write_repeated_dataset(source, dataset, options.frames)
    print_command_header()
    for job in options.jobs:
        if job == "report":
            measure_command(job, "report", dataset, "--out", directory / "report.html")
        else:
            arguments = "--format", job, "--images", "link", "--out", directory / job
            measure_command(job, "export", dataset, *arguments)
            shutil.rmtree(directory / job)


def write_shards(source: FrameStore, directory: Path, frame_count: int) -> None:
    """Repeat the frames of `source` in `SHARD_COUNT` shards, with no hard links."""
    source_frames = []
    for index in range(source.manifest.frames):
        contents = {kind: path.read_bytes() for kind, path in source.get_frame_paths(index).items()}
        record = json.loads(contents.pop("records"))
        del record["checksum"]
        source_frames.append((record, contents))
    for shard in (Shard(number, SHARD_COUNT) for number in range(1, SHARD_COUNT + 1)):
        manifest = replace(source.manifest, frames=frame_count, shard=shard)
        shard_directory = directory / shard.get_directory_name("run")
        with FrameStore(shard_directory, manifest).open_for_writing() as store:
            for index in manifest.indices:
                record, contents = source_frames[index % len(source_frames)]
                files = contents | {
                    "records": serialise_record(record | {"index": index}, contents)
                }
                for kind, path in store.get_frame_paths(index).items():
                    path.write_bytes(files[kind])


def evict_from_page_cache(directory: Path) -> None:
    os.sync()
    for parent, _, names in directory.walk():
        for name in names:
            with (parent / name).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_merge(options: argparse.Namespace, directory: Path) -> None:
    """Measure `synth merge` on three shards, then resuming the result, with a cold page cache."""
    source = render_source(
        directory / "source", frames=MERGE_SOURCE_FRAME_COUNT, resolution=options.resolution
    )
    shards = directory / "shards"
    write_shards(source, shards, options.frames)
    size_arguments = (
        "--frames",
        options.frames,
        "--resolution",
        format_resolution(options.resolution),
    )
    commands = {"merge": ("merge", shards), "resume": ("render", "scara_cell", *size_arguments)}
    print_command_header()
    for title, arguments in commands.items():
        evict_from_page_cache(shards)  # the merged files are hard links to these
        measure_command(title, *arguments, "--out", directory / "merged")


def main() -> None:
    subcommands = Subcommands(__doc__)
    export_parser = subcommands.add(
        "export", measure_exports, frame_count=36_000, resolution=(1920, 1080)
    )
    export_parser.add_argument("--jobs", nargs="+", choices=EXPORT_JOBS, default=EXPORT_JOBS)
    subcommands.add("merge", measure_merge, frame_count=36_000, resolution=(96, 54))
    subcommands.run()


if __name__ == "__main__":
    main()
