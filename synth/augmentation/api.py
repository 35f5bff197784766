"""`synth.augment`: writes each image of a dataset, and its augmented copies."""

import hashlib
import math
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from augment import AugmentedSample, Label, Recipe, RecipeError, Warp, load_recipe
from augment.labels import compute_bounding_box
from synth.augmentation.class_colours import fit_recipe
from synth.augmentation.output_dataset import (
    OutputDataset,
    StoredFiles,
    build_settings,
    read_settings,
    restore_recipe,
)
from synth.augmentation.source_dataset import SourceDataset, SourceImage
from synth.core.geometry import Floats, Pixels, make_axis_rotation
from synth.dataset.label_conversion import label_to_instance, serialise_labels
from synth.dataset.label_rule import find_unlabelled_reason, is_black_frame
from synth.dataset.oriented_boxes import compute_oriented_box
from synth.dataset.records import Record, serialise_record
from synth.dataset.yolo_dataset import DatasetItem
from synth.dataset.yolo_format import describe_missing_validation
from synth.imaging.image_io import encode_png
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.disk_space import DiskMonitor, report_full_disk
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

_MAX_SKEW_ERROR_PX = 0.25
MAX_COPIES = 1000
MAX_WORKERS = 256
_MAX_DEFAULT_WORKERS = 16
_MAX_LISTED_COUNT = 5


def _rotate_distortion(distortion: list[float] | None, roll: Floats) -> list[float] | None:
    """Rotate the tangential coefficients (p2, p1) as a vector. The radial ones are invariant."""
    if not distortion:
        return distortion
    k1, k2, p1, p2, *radial = distortion
    p2, p1 = (roll[:2, :2] @ (p2, p1)).tolist()
    return [k1, k2, p1, p2, *radial]


def transform_camera(camera: Record, warp: Warp | None, size_wh: tuple[int, int]) -> Record:
    """Return the camera record of an image after `warp`.

    Crops and zooms change the intrinsics, and a rotation changes the roll. No such camera fits a
    reflection, a shear or a non-linear warp, so only the resolution is returned for those.
    """
    resolution_only = {"resolution": list(size_wh)}
    if warp and not warp.has_steps:
        return camera
    if not warp or "intrinsics" not in camera or warp.is_reflection or warp.matrix[2, :2].any():
        return resolution_only
    fx, fy, cx, cy = (camera["intrinsics"][key] for key in ("fx", "fy", "cx", "cy"))
    projection = warp.matrix @ [[fx, 0, cx + 0.5], [0, fy, cy + 0.5], [0, 0, 1]]
    roll = make_axis_rotation((0, 0, 1), math.atan2(projection[1, 0], projection[1, 1]))
    (fx, skew, cx), (_, fy, cy), _ = (projection @ roll[:3, :3].T / projection[2, 2]).tolist()
    if abs(skew) / fy * max(abs(cy), abs(size_wh[1] - cy)) > _MAX_SKEW_ERROR_PX:
        return resolution_only
    return resolution_only | {
        "intrinsics": {"fx": fx, "fy": fy, "cx": cx - 0.5, "cy": cy - 0.5},
        "distortion": _rotate_distortion(camera.get("distortion"), roll),
        "cam_from_world": ((roll @ np.array(camera["cam_from_world"])).round(9) + 0.0).tolist(),
        "view": None,
    }


@dataclass
class ItemResult:
    copy_count: int = 0  # written or repaired
    image_count: int = 0  # the same, with the original
    size_bytes: int = 0
    edited_paths: list[Path] = field(default_factory=list)
    outdated_paths: list[Path] = field(default_factory=list)  # of edited copies left as they are


def _has_same_geometry(
    stored: StoredFiles, contents: Mapping[str, bytes], is_current: bool
) -> bool:
    """Return whether a regenerated copy shows each object where the stored copy does."""
    if stored.contents.get("images") == contents["images"]:
        return True
    if not stored.record:
        return (
            stored.contents.get("labels") == contents["labels"] or "images" not in stored.contents
        )
    # Another version of OpenCV may round some pixels differently.
    return stored.matches_record("images", contents["images"]) or (
        is_current and stored.matches_record("labels", contents["labels"])
    )


@dataclass(frozen=True)
class ItemAugmenter:
    output: OutputDataset
    recipe: Recipe
    seed: int

    def process_item(self, item: DatasetItem) -> ItemResult:
        """Write those files of `item` and its copies that are missing, corrupt or outdated."""
        result = ItemResult()
        original = self._update_original(item, result)
        if item.split == "train":
            for copy_index in range(1, self.output.copy_count + 1):
                self._update_copy(original, copy_index, result)
        return result

    def _update_original(self, item: DatasetItem, result: ItemResult) -> SourceImage:
        """Return the original to augment: the output's if a user edited it, else the source's."""
        original = SourceImage(self.output.source, item)
        path = self.output.get_image_path(item)
        stored = StoredFiles(path)
        # The bit depth of a 16-bit image depends on other files, so it is converted every time.
        is_current = stored.record == original.output_record and not original.header.is_16_bit
        if is_current and stored.is_complete():
            return original
        if item.split == "train":
            original.decode()  # a corrupt image must fail before it is copied
        contents = original.build_output_files(path.suffix)
        edited_kinds = stored.find_edited_kinds(contents)
        if size_bytes := stored.update(contents, edited_kinds):
            result.size_bytes += size_bytes
            result.image_count += 1
        result.edited_paths += [stored.paths[kind] for kind in edited_kinds]
        if edited_kinds:
            return SourceImage(self.output.source, DatasetItem(path, item.split, item.name))
        return original

    def _update_copy(self, original: SourceImage, copy_index: int, result: ItemResult) -> None:
        path = self.output.get_image_path(original.item, copy_index)
        stored = StoredFiles(path)
        origin = {
            "source": original.item.name,
            "source_sha256": original.digest,
            "copy": copy_index,
        }
        is_current = stored.record.get("augmented") == origin
        if is_current and stored.is_complete():
            return
        record, contents = self._build_copy(original, copy_index, path.suffix)
        contents["records"] = serialise_record(record | {"augmented": origin}, contents)
        edited_kinds = stored.find_edited_kinds(contents)
        result.edited_paths += [stored.paths[kind] for kind in edited_kinds]
        if is_current and stored.is_complete(edited_kinds):
            return
        if edited_kinds and not _has_same_geometry(stored, contents, is_current):
            result.outdated_paths.append(path)
            return
        if "depth" not in contents and stored.is_verified("depth"):
            stored.paths["depth"].unlink()
        if size_bytes := stored.update(contents, edited_kinds):
            result.size_bytes += size_bytes
            result.image_count += 1
            result.copy_count += 1

    def _swap_mirrored_keypoints(self, label: Label, record: Record) -> Label:
        """Return `label` with its left and right keypoints exchanged, if it was mirrored."""
        if label.is_mirrored and label.keypoints is not None:
            flip_indices = self.output.source.get_flip_indices(record["instances"][label.key])
            if len(flip_indices) == len(label.keypoints):
                return replace(label, keypoints=label.keypoints[flip_indices])
        return label

    def _restore_oriented_box(self, label: Label, size_wh: tuple[int, int]) -> Label:
        """Return `label` with four corners again, if it is a truncated oriented box."""
        if label.polygon is None or len(label.polygon) == 4:
            return label
        if not self.output.source.has_oriented_boxes:
            return label
        polygon = np.array(compute_oriented_box(label.polygon, size_wh))
        return replace(label, polygon=polygon, box=compute_bounding_box(polygon))

    def _apply_recipe(self, original: SourceImage, copy_index: int) -> AugmentedSample:
        # Seeded by name, so that neither the workers nor the other images have any effect.
        key = f"{self.seed}/{copy_index}/{original.item.name!a}"
        digest = hashlib.sha256(key.encode()).digest()
        rng = np.random.default_rng(int.from_bytes(digest))
        min_visible = sys.float_info.min  # the label rule decides for all that is visible
        try:
            result = self.recipe(original.decode(), original.labels, rng, min_visible)
        except RecipeError as error:
            raise SynthError(f"{original.item.image_path}: {error}") from error
        size_wh = result.image.shape[1], result.image.shape[0]
        for labels in (result.labels, result.unlabelled):
            labels[:] = [self._swap_mirrored_keypoints(label, original.record) for label in labels]
            labels[:] = [self._restore_oriented_box(label, size_wh) for label in labels]
        return result

    def _apply_label_rule(self, label: Label, image: Pixels, visible_fraction: float) -> str | None:
        mask = label.to_cropped_mask((image.shape[1], image.shape[0]))
        settings = self.output.source.label_settings
        origin_xy = mask.left, mask.top
        return find_unlabelled_reason(
            settings, image, label.box, visible_fraction, mask.pixels, origin_xy
        )

    def _find_unlabelled_reason(
        self, original: SourceImage, label: Label, result: AugmentedSample, is_dropped: bool
    ) -> str | None:
        """Return why `label` is not in the copy's label file, or None if it is."""
        instance = original.record["instances"][label.key]
        visible_fraction = instance.get("visible_fraction", 1.0)
        reason = self._apply_label_rule(
            label, result.image, visible_fraction * label.retained_fraction
        )
        if instance["label_box"] and is_dropped:
            return reason or ("recipe_limit" if self.recipe.box_limits else "low_visibility")
        if bool(instance["label_box"]) == (reason is None):
            return reason
        # The copy gains or loses a label only if the recipe changed the rule's result.
        original_label = next(entry for entry in original.labels if entry.key == label.key)
        original_reason = self._apply_label_rule(
            original_label, original.decode(), visible_fraction
        )
        if instance["label_box"]:
            return None if reason == original_reason else reason
        if original_reason in ("low_visibility", "too_small"):  # no gain restores clipped pixels
            return None
        return instance.get("unlabelled_reason") or "low_visibility"

    def _build_copy(
        self, original: SourceImage, copy_index: int, suffix: str
    ) -> tuple[Record, dict[str, bytes]]:
        result = self._apply_recipe(original, copy_index)
        size_wh = result.image.shape[1], result.image.shape[0]
        reasons = {
            label: self._find_unlabelled_reason(original, label, result, is_dropped)
            for labels, is_dropped in ((result.labels, False), (result.unlabelled, True))
            for label in labels
        }
        labelled = [label for label, reason in reasons.items() if not reason]
        contents = {
            "labels": serialise_labels(
                labelled, size_wh, self.output.source.dataset.keypoint_schema
            ),
            "images": original.encode(result.image, suffix),
        }
        camera = transform_camera(original.record["camera"], result.warp, size_wh)
        is_posed = "intrinsics" in camera
        instances = original.record["instances"]
        record: Record = {
            "camera": camera,
            "instances": [
                label_to_instance(label, instances[label.key], size_wh, reason, is_posed)
                for label, reason in reasons.items()
            ],
            "is_black": is_black_frame(result.image),
        }
        if is_posed and result.warp and "depth_step_m" in original.record:
            record["depth_step_m"] = original.record["depth_step_m"]
            contents["depth"] = encode_png(result.warp.transform_raster(original.depth))
        return record, contents


@dataclass(frozen=True)
class AugmentationResult:
    """The output directory and its image counts. `new_copies` were written by this call."""

    folder: Path
    originals: int  # of all splits
    copies: int
    new_copies: int


def _report_warnings(source: SourceDataset, recipe: Recipe, progress: Progress) -> None:
    if recipe.skipped_transforms:
        progress.log_message(
            f"Skipping {', '.join(recipe.skipped_transforms)}: copies are saved as 8-bit images."
        )
    if split := source.renamed_split:
        progress.log_message(
            f"The dataset's only split is {split}. Its images are training images in the output, "
            "so do not evaluate on them."
        )
    elif "val" not in source.splits:
        progress.log_message(describe_missing_validation(source.splits))
    if duplicate_count := len(source.dataset.duplicate_items):
        progress.log_message(
            f"{duplicate_count} images are in two splits, which inflates validation scores. "
            "They stay in both."
        )


def _list_paths(paths: list[Path], directory: Path) -> str:
    names = ", ".join(str(path.relative_to(directory)) for path in paths[:_MAX_LISTED_COUNT])
    omitted_count = len(paths) - _MAX_LISTED_COUNT
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def _report_edits(total: ItemResult, directory: Path, progress: Progress) -> None:
    if total.edited_paths:
        names = _list_paths(total.edited_paths, directory)
        progress.log_message(f"Keeping edited files: {names}. To restore a file, delete it.")
    if total.outdated_paths:
        progress.log_message(
            "These copies were not updated or repaired, since a new copy would not fit the file "
            f"that was edited: {_list_paths(total.outdated_paths, directory)}. To regenerate a "
            "copy, delete its edited file."
        )


def _augment_items(
    augmenter: ItemAugmenter, image_count: int, worker_count: int | None, progress: Progress
) -> int:
    output = augmenter.output
    items = output.source.items
    total = ItemResult()
    thread_count = worker_count or min(count_usable_cores(), _MAX_DEFAULT_WORKERS)
    disk_monitor = DiskMonitor(
        output.directory, image_count - output.count_finished_images(), progress
    )
    progress.start("Augmenting", len(items), "images")
    # OpenCV, NumPy, ISA-L and hashlib release the GIL. OpenCV's own threads would only contend.
    previous_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with closing(map_threads(augmenter.process_item, items, thread_count)) as results:
            for result in results:
                total.copy_count += result.copy_count
                total.edited_paths += result.edited_paths
                total.outdated_paths += result.outdated_paths
                disk_monitor.record_write(result.size_bytes, result.image_count)
                progress.advance()
    finally:
        cv2.setNumThreads(previous_thread_count)
    _report_edits(total, output.directory, progress)
    return total.copy_count


def augment(
    dataset: str | Path,
    out: str | Path,
    *,
    copies: int = 2,
    seed: int = 0,
    workers: int | None = None,
    recipe: Any = "camera",
    progress: Progress = NULL_PROGRESS,
) -> AugmentationResult:
    """Copy a YOLO dataset, and add augmented copies of each training image.

    Repeating the call resumes it, and a larger `copies` extends the output. Labels and images
    that were edited in `out` are kept.

    Args:
        dataset: A dataset from synth, or any YOLO dataset.
        out: The output directory.
        copies: The number of augmented copies of each training image.
        seed: With an image's name, it determines that image's copies.
        workers: The number of threads. The default is one per core, up to 16.
        recipe: A built-in recipe's name, an Albumentations pipeline, or a saved pipeline's path.
        progress: Receives progress updates and messages.
    """
    for name, value, maximum in (("copies", copies, MAX_COPIES), ("workers", workers, MAX_WORKERS)):
        if value is not None and not 1 <= value <= maximum:
            raise SynthError(f"`{name}` is {value}; expected an integer from 1 to {maximum}.")
    try:
        loaded_recipe = load_recipe(recipe)
    except RecipeError as error:
        raise SynthError(str(error)) from None
    source = SourceDataset.open(Path(dataset))
    # The stored recipe keeps repaired copies identical, and so consistent with edited labels.
    stored_recipe = restore_recipe(loaded_recipe, read_settings(Path(out)))
    loaded_recipe = stored_recipe or fit_recipe(loaded_recipe, source.dataset, progress)
    output = OutputDataset(Path(out), source, copies, build_settings(source, loaded_recipe, seed))
    original_count = len(source.items)
    total_copy_count = copies * sum(item.split == "train" for item in source.items)
    with report_full_disk(output.directory), output.open_for_writing():
        _report_warnings(source, loaded_recipe, progress)
        new_copy_count = _augment_items(
            ItemAugmenter(output, loaded_recipe, seed),
            original_count + total_copy_count,
            workers,
            progress,
        )
    return AugmentationResult(output.directory, original_count, total_copy_count, new_copy_count)
