"""The resumable frame store: one run's frames in one directory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, chain
from pathlib import Path
from typing import cast

from synth.core.geometry import Floats, Pixels
from synth.core.splits import SPLITS, assign_split
from synth.dataset import yolo_format
from synth.dataset.manifest import CorruptManifestError, Manifest
from synth.dataset.records import (
    FrameRecord,
    InstanceRecord,
    Record,
    get_labelled_boxes,
    is_label_edit,
    parse_record,
    replace_run_id,
    serialise_record,
)
from synth.imaging.image_io import SUFFIX_BY_FORMAT, encode_depth, encode_image, is_decodable
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.disk_space import report_full_disk, round_up_to_blocks
from synth.utils.filesystem import PARTIAL_SUFFIX, link_or_copy, lock_directory, write_atomically
from synth.utils.output_paths import validate_output_directory
from synth.utils.progress import Progress

DATASETS_DIRECTORY = Path("datasets")
_VERIFICATION_BATCH_SIZE = 32
_MAX_VERIFICATION_THREADS = 8
_MIN_PIXELS_FOR_THREADS = 200_000  # with smaller files, threads only contend for the GIL


def _format_labels(record: FrameRecord | Record) -> bytes:
    return yolo_format.format_box_labels(
        get_labelled_boxes(record), record["camera"]["resolution"]
    ).encode()


def encode_frame_files(
    manifest: Manifest, record: Record, image: Pixels, depth_m: Floats | None = None
) -> dict[str, bytes]:
    """Return the bytes of a frame's files by kind, for `FrameStore.write_frame`."""
    contents = {
        "labels": _format_labels(record),
        "images": encode_image(image, manifest.scene["format"]),
    }
    if depth_m is not None:
        contents["depth"], step_m = encode_depth(depth_m)
        record = record | {"depth_step_m": step_m}
    return contents | {"records": serialise_record(record | {"run_id": manifest.run_id}, contents)}


def format_frame_indices(indices: Sequence[int], max_count: int = 5) -> str:
    """Return a text such as "000003, 000007 and 12 more"."""
    names = ", ".join(f"{index:06d}" for index in indices[:max_count])
    return f"{names} and {len(indices) - max_count} more" if len(indices) > max_count else names


def report_edited_frames(indices: Sequence[int], progress: Progress) -> None:
    """Log which frames keep a user's edit, if any do."""
    if indices:
        progress.log_message(
            f"Keeping edited frames: {format_frame_indices(indices)}. To restore a file, delete it."
        )


def _list_names(directory: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(directory)  # noqa: PTH208
    return []


@dataclass(frozen=True)
class StoredFrame:
    """A frame whose record is valid. Kinds of file are "labels", "images" and "depth"."""

    record: FrameRecord  # with the label file's boxes as its instances, if that file was edited
    edited_kinds: list[str]
    is_complete: bool  # none of its files is missing or corrupt


@dataclass(frozen=True)
class FrameStore:
    """Writes and verifies the frames of the run and shard that `manifest` describes."""

    directory: Path
    manifest: Manifest

    @cached_property
    def _suffixes(self) -> dict[str, str]:
        scene = self.manifest.scene
        depth = {"depth": ".png"} if scene["depth"] else {}
        return {
            "labels": ".txt",
            "images": SUFFIX_BY_FORMAT[scene["format"]],
            **depth,
            "records": ".json",
        }

    def _get_paths(self, index: int) -> dict[str, str]:
        """Return plain strings, since building a `Path` takes longer than reading a small file."""
        stem = f"{assign_split(index, self.manifest.scene['validation'])}/{index:06d}"
        return {
            kind: f"{self.directory}/{kind}/{stem}{suffix}"
            for kind, suffix in self._suffixes.items()
        }

    def get_frame_paths(self, index: int) -> dict[str, Path]:
        """Return a frame's paths by kind, in write order.

        In this order, an image always has its label file, and a record marks a finished frame.
        """
        return {kind: Path(path) for kind, path in self._get_paths(index).items()}

    def _read_files(self, index: int, skipped_kinds: Sequence[str] = ()) -> dict[str, bytes]:
        """Return the content of those of a frame's files that exist."""
        contents = {}
        for kind, path in self._get_paths(index).items():
            if kind not in skipped_kinds:
                with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
                    contents[kind] = file.readall()
        return contents

    def write_frame(self, index: int, contents: Mapping[str, bytes]) -> int:
        """Write a frame's files, except any that the user has edited. Return the bytes used."""
        paths = self.get_frame_paths(index)
        edited_kinds = []
        if paths["labels"].exists() or paths["records"].exists():
            if frame := self.inspect_frame(index):
                edited_kinds = frame.edited_kinds
            elif paths["labels"].exists() and is_label_edit(
                paths["labels"].read_bytes(), contents["labels"], has_valid_record=False
            ):
                edited_kinds = ["labels"]
        for kind, path in paths.items():
            if kind in contents and kind not in edited_kinds:
                write_atomically(path, contents[kind])
        return sum(round_up_to_blocks(len(content)) for content in contents.values())

    def copy_frame(self, index: int, source: FrameStore, link_image: bool = False) -> int:
        """Copy a frame from another store of this run. Return the bytes used."""
        link_image = link_image and not self.get_frame_paths(index)["images"].exists()
        contents = source._read_files(index, ["images"] if link_image else [])
        if source.manifest.run_id != self.manifest.run_id:  # either predates some scene keys
            contents["records"] = replace_run_id(contents["records"], self.manifest.run_id)
        size_bytes = self.write_frame(index, contents)
        if link_image:
            size_bytes += link_or_copy(
                source.get_frame_paths(index)["images"], self.get_frame_paths(index)["images"]
            )
        return size_bytes

    def copy_edits(self, index: int, source: FrameStore, edited_kinds: Sequence[str]) -> bool:
        """Copy the files of `edited_kinds` from `source` to a complete frame of this store.

        Returns False if a file was also edited here, differently. That file is kept.
        """

        def has_same_files() -> bool:
            actual = self._read_files(index)
            expected = source._read_files(index)
            return all(actual[kind] == expected[kind] for kind in edited_kinds)

        if has_same_files():
            return True
        self.copy_frame(index, source)
        return has_same_files()

    def inspect_frame(self, index: int) -> StoredFrame | None:
        """Verify a frame's checksums. Return None if it has no valid record of this run."""
        contents = self._read_files(index)
        record, changed_kinds = parse_record(contents.pop("records", b""), contents)
        if not record or (record["index"], record["run_id"]) != (index, self.manifest.run_id):
            return None
        edited_kinds = [
            kind for kind in changed_kinds if kind != "labels" and is_decodable(contents[kind])
        ]
        if "labels" in changed_kinds and is_label_edit(
            contents["labels"], _format_labels(record), has_valid_record=True
        ):
            edited_kinds.append("labels")
            record["instances"] = self._parse_instances(contents["labels"])
        has_all_files = len(contents) == len(self._suffixes) - 1
        is_complete = has_all_files and len(edited_kinds) == len(changed_kinds)
        return StoredFrame(cast(FrameRecord, record), edited_kinds, is_complete)

    def _parse_instances(self, label_content: bytes) -> list[InstanceRecord]:
        """Return an instance for each valid line of an edited label file."""
        scale = 2 * self.manifest.scene["camera"]["resolution"]
        instances: list[InstanceRecord] = []
        for line in yolo_format.parse_labels(label_content)[0]:
            if line.class_id < len(self.manifest.classes):
                box = [value * side for value, side in zip(line.box_xyxy, scale, strict=True)]
                instances.append(
                    {
                        "class_id": line.class_id,
                        "visible_fraction": 1.0,
                        "label_box": box,
                        "visible_box": box,
                        "full_box": box,
                    }
                )
        return instances

    def read_verified_record(self, index: int) -> FrameRecord | None:
        """Return the frame's record if the frame is complete and its image is as rendered."""
        frame = self.inspect_frame(index)
        is_valid = frame and frame.is_complete and "images" not in frame.edited_kinds
        return frame.record if frame and is_valid else None

    def inspect_frames(self, indices: Sequence[int]) -> Iterator[tuple[int, StoredFrame | None]]:
        """Yield each index with its `inspect_frame` result, in order, hashing on several cores."""

        def inspect_batch(batch: Iterable[int]) -> list[tuple[int, StoredFrame | None]]:
            return [(index, self.inspect_frame(index)) for index in batch]

        batches = batched(indices, _VERIFICATION_BATCH_SIZE, strict=False)
        width, height = self.manifest.scene["camera"]["resolution"]
        if width * height < _MIN_PIXELS_FOR_THREADS:
            return chain.from_iterable(map(inspect_batch, batches))
        thread_count = min(count_usable_cores(), _MAX_VERIFICATION_THREADS)
        return chain.from_iterable(map_threads(inspect_batch, batches, thread_count))

    def list_recorded_indices(self) -> set[int]:
        """Return the indices of the frames that were once finished. They may be corrupt now."""
        names = (
            name for split in SPLITS for name in _list_names(self.directory / "records" / split)
        )
        stems = (name.removesuffix(".json") for name in names)
        return {int(stem) for stem in stems if stem.isdecimal()}

    def find_missing_frames(
        self,
        expected_indices: range,
        progress: Progress,
        on_valid_record: Callable[[FrameRecord], None] | None = None,
    ) -> list[int]:
        """Return the `expected_indices` whose files are missing or corrupt.

        Calls `on_valid_record` for each complete frame, including those outside the range.
        """
        valid_indices = self.list_recorded_indices()
        corrupt_indices = []
        edited_indices = []
        if valid_indices:
            progress.start("Checking", len(valid_indices))
        for index, frame in self.inspect_frames(sorted(valid_indices)):
            if frame and frame.edited_kinds:
                edited_indices.append(index)
            if not (frame and frame.is_complete):
                valid_indices.remove(index)
                if index in expected_indices:
                    corrupt_indices.append(index)
            elif on_valid_record:
                on_valid_record(frame.record)
            progress.advance()
        report_edited_frames(edited_indices, progress)
        if corrupt_indices:
            progress.log_message(
                f"Incomplete or corrupt frames: {format_frame_indices(corrupt_indices)}"
            )
        return [index for index in expected_indices if index not in valid_indices]

    def read_manifest(self) -> Manifest | None:
        """Return the manifest in the directory, or None if it is missing or corrupt."""
        with suppress(CorruptManifestError, FileNotFoundError, NotADirectoryError):
            return Manifest.read(self.directory)
        return None

    def _find_conflict(self) -> str | None:
        if not (stored := self.read_manifest()):
            is_this_run = self.has_frames_of_this_run()
            return None if is_this_run else "is not empty, and holds no dataset of this run"
        if differences := stored.describe_differences(self.manifest):
            return f"holds a run with other settings: there, {differences}"
        if stored.shard != self.manifest.shard:
            return f"holds shard {stored.shard}" if stored.shard else "holds a whole run"
        return None

    def validate_directory(self, inputs: Iterable[Path] = ()) -> None:
        """Raise if the directory is within `inputs`, or holds anything but this run and shard."""
        validate_output_directory(self.directory, inputs, self._find_conflict)

    def has_frames_of_this_run(self) -> bool:
        """Return whether the records alone show that this run and shard are stored here."""
        indices = self.list_recorded_indices()
        shard = self.manifest.shard
        if shard and any(index % shard.of != shard.number - 1 for index in indices):
            return False
        return any(self.read_verified_record(index) for index in indices)

    @contextmanager
    def open_for_writing(self) -> Iterator[FrameStore]:
        """Lock the directory, and yield a store that covers every frame already there."""
        self.validate_directory()
        with report_full_disk(self.directory), lock_directory(self.directory):
            self.validate_directory()
            frame_count = max(
                self.manifest.frames, max(self.list_recorded_indices(), default=0) + 1
            )
            manifest = replace(self.manifest, frames=frame_count)
            stored = self.read_manifest()
            if stored and stored.run_id != manifest.run_id:
                # The stored run predates some scene keys. Keep its scene: records store its id.
                manifest = replace(manifest, scene=stored.scene, models=stored.models)
            store = FrameStore(self.directory, manifest)
            store._initialise_directory()
            yield store

    def _initialise_directory(self) -> None:
        self.manifest.write(self.directory)
        config_path = self.directory / "data.yaml"
        if not config_path.exists() or not config_path.stat().st_size:  # users add keys to it
            write_atomically(
                config_path, yolo_format.format_data_yaml(self.manifest.classes).encode()
            )
        subdirectories = (
            self.directory / kind / split for kind in self._suffixes for split in SPLITS
        )
        for directory in (self.directory, *subdirectories):
            directory.mkdir(parents=True, exist_ok=True)
            for name in _list_names(directory):
                if name.endswith(PARTIAL_SUFFIX) and name.startswith("."):
                    (directory / name).unlink()
