"""`synth.merge`: finds a run's shards, verifies them and copies their frames to one dataset."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from synth.dataset.contact_sheet import save_store_sheet
from synth.dataset.manifest import MANIFEST_FILE_NAME, CorruptManifestError, Manifest, Shard
from synth.dataset.store import (
    DATASETS_DIRECTORY,
    FrameStore,
    format_frame_indices,
    report_edited_frames,
)
from synth.dataset.summary import DatasetSummary
from synth.scene.lookup import get_default_scene
from synth.utils.disk_space import DiskMonitor
from synth.utils.errors import SynthError, format_command
from synth.utils.progress import NULL_PROGRESS, Progress


def _get_shard_count(manifest: Manifest) -> int:
    return (manifest.shard or Shard()).of


def _group_by_run(manifests: Iterable[Manifest]) -> list[list[Manifest]]:
    """Group manifests that have the same settings and shard count, whatever their ids."""
    groups: list[list[Manifest]] = []
    for manifest in manifests:
        for group in groups:
            has_same_count = _get_shard_count(group[0]) == _get_shard_count(manifest)
            if has_same_count and not manifest.describe_differences(group[0]):
                group.append(manifest)
                break
        else:
            groups.append([manifest])
    return groups


def _describe_manifest_error(directory: Path) -> str:
    path = directory / MANIFEST_FILE_NAME
    return f"{path} is {'damaged' if path.exists() else 'missing'}"


@dataclass
class ShardSet:
    """The shards of one run, and the errors that prevent merging them."""

    run_manifest: Manifest  # with no shard
    shards: dict[Shard, FrameStore] = field(default_factory=dict)
    shard_errors: list[str] = field(default_factory=list)
    # Directories that cannot be merged. Reported last, because their fix is the merge command.
    exclusion_errors: list[str] = field(default_factory=list)
    edited_kinds: dict[int, list[str]] = field(default_factory=dict)  # by frame index

    def _format_repair_command(
        self, shard: Shard, directory: Path, stored_manifest: Manifest | None = None
    ) -> str:
        is_unsharded = stored_manifest is not None and stored_manifest.shard is None
        manifest = replace(
            stored_manifest or self.run_manifest,
            frames=self.run_manifest.frames,
            shard=None if is_unsharded else shard,
        )
        return f"\n  {manifest.format_render_command(directory)}"

    def _identify_shard(self, directory: Path, shard_count: int) -> FrameStore | None:
        """Return the shard in `directory` according to its records, or None if there is none."""
        indices = FrameStore(directory, self.run_manifest).list_recorded_indices()
        shard = Shard(min(indices, default=0) % shard_count + 1, shard_count)
        store = FrameStore(directory, replace(self.run_manifest, shard=shard))
        return store if store.has_frames_of_this_run() else None

    def _add_store(self, store: FrameStore, shard_count: int) -> None:
        shard = store.manifest.shard or Shard()
        if differences := store.manifest.describe_differences(self.run_manifest):
            self.exclusion_errors.append(f"{store.directory} is foreign: {differences}.")
        elif shard.of != shard_count:
            self.exclusion_errors.append(
                f"{store.directory} is foreign: it is shard {shard}; expected one of {shard_count}."
            )
        elif other := self.shards.get(shard):
            if len(store.list_recorded_indices()) > len(other.list_recorded_indices()):
                self.shards[shard] = store
            self.exclusion_errors.append(
                f"Shard {shard} is doubled, in {other.directory} and {store.directory}."
            )
        else:
            self.shards[shard] = store

    def _classify_stores(
        self, stores: list[FrameStore], without_manifest: Sequence[Path], shard_count: int
    ) -> None:
        """Fill `shards` and both error lists. `without_manifest` have no valid `synth.json`."""
        for directory in without_manifest:
            if store := self._identify_shard(directory, shard_count):
                stores.append(store)
            else:
                self.exclusion_errors.append(
                    f"{_describe_manifest_error(directory)}, and no frame there is of this run."
                )
        for store in stores:
            self._add_store(store, shard_count)
        directories = [store.directory for store in self.shards.values()]
        self.shard_errors += [
            f"{_describe_manifest_error(store.directory)}. Copy it again, or repair it:"
            + self._format_repair_command(shard, store.directory)
            for shard, store in self.shards.items()
            if store.directory in without_manifest
        ]
        for shard in (Shard(number, shard_count) for number in range(1, shard_count + 1)):
            if shard not in self.shards and shard.get_frame_indices(self.run_manifest.frames):
                directory = directories[0].parent / shard.get_directory_name(self.run_manifest.name)
                while directory.exists():
                    directory = directory.with_name(f"{directory.name}-new")
                directories.append(directory)
                self.shard_errors.append(
                    f"Shard {shard} is missing. Copy it from its machine, or render it:"
                    + self._format_repair_command(shard, directory)
                )
        if self.exclusion_errors:
            command = format_command("synth", "merge", *directories)
            self.exclusion_errors[-1] += f" Merge the others:\n  {command}"

    def verify_frames(self, summary: DatasetSummary, progress: Progress) -> None:
        """Verify every frame's checksums and add it to `summary`. Raise if there is any error."""
        frame_count = self.run_manifest.frames
        progress.start(
            "Checking", sum(len(shard.get_frame_indices(frame_count)) for shard in self.shards)
        )
        for shard, store in self.shards.items():
            recorded_indices = store.list_recorded_indices()
            invalid_indices: dict[str, list[int]] = {"missing": [], "damaged": []}
            for index, frame in store.inspect_frames(shard.get_frame_indices(frame_count)):
                if frame and frame.is_complete:
                    summary.add_record(frame.record)
                    if frame.edited_kinds:
                        self.edited_kinds[index] = frame.edited_kinds
                else:
                    state = "damaged" if index in recorded_indices else "missing"
                    invalid_indices[state].append(index)
                progress.advance()
            errors = [
                f"{state} frames: {format_frame_indices(indices)}"
                for state, indices in invalid_indices.items()
                if indices
            ]
            if errors:
                self.shard_errors.append(
                    f"Shard {shard} in {store.directory} has {'; and '.join(errors)}. Copy it "
                    "again, or render only those frames:"
                    + self._format_repair_command(shard, store.directory, store.manifest)
                )
        if errors := self.shard_errors + self.exclusion_errors:
            raise SynthError("\n".join(["Nothing was merged.", *errors]))
        report_edited_frames(sorted(self.edited_kinds), progress)


def classify_shards(directories: Sequence[Path]) -> ShardSet:
    """Return the shards of the run that most `directories` belong to, with errors for the rest."""
    stores = []
    without_manifest = []
    for directory in directories:
        try:
            stores.append(FrameStore(directory, Manifest.read(directory)))
        except CorruptManifestError, FileNotFoundError:
            without_manifest.append(directory)
    if not stores:
        hint = "Copy it again, or rerun the command that created the directory."
        raise SynthError(
            "\n".join(
                f"{_describe_manifest_error(directory)}. {hint}" for directory in without_manifest
            )
        )
    largest_group = max(_group_by_run(store.manifest for store in stores), key=len)
    longest_run = max(largest_group, key=lambda manifest: manifest.frames)
    shard_set = ShardSet(replace(longest_run, shard=None))
    shard_set._classify_stores(stores, without_manifest, _get_shard_count(longest_run))
    return shard_set


def _is_store(directory: Path) -> bool:
    if (directory / MANIFEST_FILE_NAME).is_file():
        return True
    # The manifest may not have been copied. An augmented dataset has records and augment.json.
    return any(directory.glob("records/*/[0-9]*.json")) and not any(directory.glob("[!.]*.json"))


def _iter_shards(parent: Path) -> Iterator[tuple[Path, Manifest | None]]:
    """Yield the shards up to two levels below `parent`, with their manifests or None if invalid."""
    for directory in sorted([*parent.glob("*/"), *parent.glob("*/*/")]):
        with suppress(PermissionError):
            if not _is_store(directory):
                continue
            try:
                manifest = Manifest.read(directory)
            except SynthError, FileNotFoundError:
                yield directory, None
                continue
            if manifest.shard:
                yield directory, manifest


def _find_run_shards(parent: Path) -> list[Path]:
    """Return the shards below `parent`. Of several runs, choose that of the default scene."""
    manifests = dict(_iter_shards(parent))
    if not manifests:
        raise SynthError(
            f"No shards in {parent.absolute()} or its subdirectories. Copy each machine's shard "
            "directory there, or pass them: synth merge DIR DIR ..."
        )
    # Machines may name one scene differently. The default name is sorted last, so that it wins.
    default_name = Path(get_default_scene()).stem
    valid_manifests = sorted(
        filter(None, manifests.values()), key=lambda manifest: manifest.name == default_name
    )
    name_by_run_id = {manifest.run_id: manifest.name for manifest in valid_manifests}
    run_names = set(name_by_run_id.values())
    name_by_path = {
        path: name_by_run_id[manifest.run_id] if manifest else None
        for path, manifest in manifests.items()
    }
    if len(run_names) < 2:
        return list(manifests)
    if default_name in run_names:
        return [path for path, name in name_by_path.items() if name in (default_name, None)]
    commands = (
        format_command(
            "synth", "merge", *(path for path in manifests if name_by_path[path] == name)
        )
        for name in sorted(run_names)
    )
    raise SynthError("\n  ".join([f"{parent} contains several runs. Choose one:", *commands]))


def find_shards(directories: Sequence[Path]) -> list[Path]:
    """Return the shards that are, or are below, `directories`: by default the working directory."""
    shard_paths = []
    for directory in directories or [Path()]:
        if not directory.is_dir():
            raise SynthError(
                f"{directory} is not a directory. Pass the extracted shard directories."
            )
        shard_paths += [directory] if _is_store(directory) else _find_run_shards(directory)
    return list({directory.resolve(): directory for directory in shard_paths}.values())


def merge(
    folders: Sequence[str | Path] | str | Path = (),
    out: str | Path | None = None,
    *,
    images: str = "copy",
    progress: Progress = NULL_PROGRESS,
) -> DatasetSummary:
    """Verify a run's shards and merge them into one dataset. The shards are never changed.

    Args:
        folders: Shards, or directories that contain shards. By default, the working directory.
        out: The output directory. By default, `datasets/NAME` for the scene `NAME.yaml`.
        images: "copy", or "link" for hard links, which share any in-place edit with the shards.
        progress: Receives messages and progress.

    Raises:
        SynthError: A shard is missing, incomplete or of another run. It gives the repair commands.
    """
    if images not in ("copy", "link"):
        raise SynthError(f"images is {images!r}; expected 'copy' or 'link'.")
    input_paths = [folders] if isinstance(folders, str | Path) else folders
    shard_paths = find_shards([Path(directory) for directory in input_paths])
    progress.log_message(f"Shards: {', '.join(map(str, shard_paths))}")
    shard_set = classify_shards(shard_paths)
    target = FrameStore(
        Path(out or DATASETS_DIRECTORY / shard_set.run_manifest.name), shard_set.run_manifest
    )
    target.validate_directory(inputs=shard_paths)
    summary = DatasetSummary(target.directory, dict.fromkeys(shard_set.run_manifest.classes, 0))
    shard_set.verify_frames(summary, progress)
    summary.require_labels(shard_set.run_manifest)

    with target.open_for_writing() as store:
        missing_indices = store.find_missing_frames(range(shard_set.run_manifest.frames), progress)
        disk_monitor = DiskMonitor(store.directory, len(missing_indices), progress)
        sources = {shard.number - 1: source for shard, source in shard_set.shards.items()}
        shard_count = next(iter(shard_set.shards)).of
        if missing_indices:
            progress.start("Merging", len(missing_indices))
        for index in missing_indices:
            source = sources[index % shard_count]
            disk_monitor.record_write(store.copy_frame(index, source, link_image=images == "link"))
            progress.advance()
        conflict_indices = [
            index
            for index, kinds in sorted(shard_set.edited_kinds.items())
            if not store.copy_edits(index, sources[index % shard_count], kinds)
        ]
        if conflict_indices:
            progress.log_message(
                f"Frames with different edits in their shard and in {store.directory}: "
                f"{format_frame_indices(conflict_indices)}. The merged files are kept. To use the "
                "shard's file, delete the merged one and merge again."
            )
        summary.new_frames = len(missing_indices)
        save_store_sheet(store)
    return summary
