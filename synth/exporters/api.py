"""`synth.export`: validates the arguments, and stages the output so that a failure changes none."""

import hashlib
import math
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from synth.dataset.yolo_dataset import YoloDataset, open_yolo_dataset
from synth.exporters import IMAGE_MODES, load_exporter
from synth.exporters.context import ExportContext, Exporter, ImageQueue
from synth.utils.disk_space import report_full_disk, require_space
from synth.utils.errors import SynthError, suggest_choice
from synth.utils.filesystem import PARTIAL_SUFFIX, lock_directory, replace_path
from synth.utils.output_paths import list_visible_entries, validate_output_directory
from synth.utils.progress import NULL_PROGRESS, Progress

_FINGERPRINT_FILE_NAME = ".synth-export"
_STAGING_DIRECTORY_NAME = _FINGERPRINT_FILE_NAME + PARTIAL_SUFFIX
_SIZE_SAMPLE_COUNT = 16
_FULL_DISK_HINT = "Nothing was exported. Free some space, or choose an --out on another disk."


@dataclass(frozen=True)
class ExportResult:
    """The output directory, and the number of images and labels in it."""

    folder: Path
    images: int
    labels: int


def _compute_fingerprint(directory: Path, export_id: str) -> str:
    """Return a digest of `export_id` and each file's name, size and mtime, except for caches."""
    digest = hashlib.sha256(os.fsencode(export_id))
    prefixes = [""]
    while prefixes:
        prefix = prefixes.pop()
        for entry in sorted(os.scandir(directory / prefix), key=lambda entry: entry.name):
            if not prefix and entry.name.startswith("."):
                continue
            path = prefix + entry.name
            if entry.is_dir(follow_symlinks=False):
                prefixes.append(f"{path}/")
            elif not entry.name.endswith((".cache", ".DS_Store")):
                stat = entry.stat(follow_symlinks=False)
                digest.update(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns}"))
    return digest.hexdigest()


def _validate_directory(directory: Path, inputs: Collection[Path], export_id: str) -> None:
    def find_conflict() -> str | None:
        path = directory / _FINGERPRINT_FILE_NAME
        if not path.is_file():
            return "is not empty"
        if path.read_bytes() != _compute_fingerprint(directory, export_id).encode():
            return "holds another export, or one that has been changed since"
        return None

    validate_output_directory(directory, inputs, find_conflict)


@contextmanager
def _open_staging_directories(output_directory: Path) -> Iterator[tuple[Path, Path]]:
    """Lock `output_directory`, and yield two empty temporary directories on its filesystem."""
    staging_directory = output_directory / _STAGING_DIRECTORY_NAME
    subdirectories = staging_directory / "new", staging_directory / "old"
    created_directories = [
        path for path in (output_directory, *output_directory.parents) if not path.exists()
    ]
    with ExitStack() as lock:
        lock_name = f"{_STAGING_DIRECTORY_NAME}/lock"
        lock.enter_context(lock_directory(output_directory, lock_name=lock_name))
        try:
            for directory in subdirectories:
                shutil.rmtree(directory, ignore_errors=True)  # left by a killed process
                directory.mkdir()
            yield subdirectories
        finally:
            lock.close()  # Windows cannot remove a locked file
            shutil.rmtree(staging_directory, ignore_errors=True)
            for directory in created_directories:
                with suppress(OSError):  # it is not empty after a successful export
                    directory.rmdir()


def _swap_contents(directory: Path, new_directory: Path, old_directory: Path) -> None:
    """Move the entries of `directory` to `old_directory`, and those of `new_directory` in."""
    moves = [(path, old_directory / path.name) for path in list_visible_entries(directory)]
    moves += [(path, directory / path.name) for path in list_visible_entries(new_directory)]
    with ExitStack() as rollback:  # a viewer may hold one entry open until the timeout
        for source, target in moves:
            replace_path(source, target)
            rollback.callback(replace_path, target, source)
        rollback.pop_all()


@contextmanager
def _stage_export(output_directory: Path, dataset: YoloDataset, format: str) -> Iterator[Path]:
    """Yield an empty directory, whose content replaces that of `output_directory` on success.

    Only an unmodified export of the same `dataset` in the same `format` is ever replaced.
    """
    export_id = f"{format} {dataset.root.resolve()}"
    inputs = {dataset.root, *(item.image_path.parent for item in dataset.items)}
    _validate_directory(output_directory, inputs, export_id)
    with _open_staging_directories(output_directory) as (new_directory, old_directory):
        yield new_directory
        _validate_directory(output_directory, inputs, export_id)
        fingerprint = _compute_fingerprint(new_directory, export_id)
        _swap_contents(output_directory, new_directory, old_directory)
        (output_directory / _FINGERPRINT_FILE_NAME).write_text(fingerprint)


def _estimate_export_bytes(exporter: Exporter, context: ExportContext) -> float:
    """Extrapolate the export's disk usage from evenly spaced items."""
    items = context.dataset.items
    sampled_items = items[:: math.ceil(len(items) / _SIZE_SAMPLE_COUNT)]
    sampled_bytes = sum(exporter.estimate_item_bytes(context, item) for item in sampled_items)
    return sampled_bytes / len(sampled_items) * len(items)


def export(
    dataset: str | Path,
    out: str | Path,
    *,
    format: str,
    images: str | None = None,
    scene: str | Path | None = None,
    progress: Progress = NULL_PROGRESS,
) -> ExportResult:
    """Write a YOLO dataset in another label format. A failure leaves `out` unchanged.

    Args:
        dataset: A dataset from synth, or any YOLO dataset.
        out: The output directory: new, empty, or an unmodified export of the same kind.
        format: One of `synth.exporters.FORMATS`.
        images: "copy", "link" (hard links) or "jpeg". The default is "copy", or "jpeg" for VOC.
        scene: For BOP, the scene file, if it has moved since the dataset was rendered.
        progress: Receives progress updates and messages.
    """
    format = format.lower()
    exporter = load_exporter(format)
    image_mode = images or exporter.default_image_mode
    if image_mode not in IMAGE_MODES:
        hint = suggest_choice(image_mode, IMAGE_MODES)
        raise SynthError(f"Unknown `images` mode '{image_mode}'. {hint}")
    if scene and not exporter.accepts_scene:
        raise SynthError(f"`scene` is {scene}, but format '{format}' uses no scene. Omit it.")

    source = open_yolo_dataset(dataset)
    source.require_labels()
    for split, path in source.missing_splits.items():
        progress.log_message(f"Skipping the {split} split: {path} does not exist.")
    if duplicate_count := len(source.duplicate_items):
        progress.log_message(
            f"{duplicate_count} images are in two splits. Exporting each in the first."
        )
    output_directory = Path(out)
    with (
        report_full_disk(output_directory, _FULL_DISK_HINT),
        _stage_export(output_directory, source, format) as directory,
    ):
        queue = ImageQueue(directory, image_mode)
        context = ExportContext(source, format, directory, queue, scene, progress)
        size_bytes = _estimate_export_bytes(exporter, context)
        require_space(output_directory, size_bytes, progress, _FULL_DISK_HINT)
        # Labels are written first, so that an invalid one fails before the slow image transfer.
        exporter.write(context)
        queue.transfer_images(progress)
    return ExportResult(output_directory, len(source.items), context.label_count)
