"""`synth.check`: finds corrupt images, invalid labels and leakage between splits."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from synth.core.geometry import Pixels
from synth.dataset.discovery import CLASS_NAME_FILE_PATTERNS, SPLIT_ORDER
from synth.dataset.listing import get_stem
from synth.dataset.yolo_dataset import YoloDataset, open_yolo_dataset
from synth.dataset.yolo_format import parse_labels
from synth.imaging.formats import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES
from synth.imaging.similarity import (
    ImageDifference,
    are_thumbnails_similar,
    compare_images,
    embed_thumbnails,
    find_lower_rank_neighbours,
    read_comparison_pixels,
)
from synth.tools.image_check import (
    TINY_BOX_PX,
    Finding,
    ImageCheck,
    check_image,
    check_pixels,
    format_path,
)
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.filesystem import walk_files
from synth.utils.progress import NULL_PROGRESS, Progress

_MAX_THREAD_COUNT = 16
_NEIGHBOUR_COUNT = 2
_MAX_OVERLAY_FRACTION = 0.02  # of the image area: a caption, a logo or a timestamp
_BOX_TOLERANCE = 0.002  # fraction of the image's side
_MIN_LOCAL_CHANGE = 10  # grey levels, in a thumbnail
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class CheckResult:
    folder: Path
    images: dict[str, int]  # image count by split
    labels: int
    findings: list[Finding]
    unlabelled: dict[str, int]  # count of visible objects without a label, by reason; from records
    tiny_boxes: int
    labels_on_black: int

    @property
    def problems(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_problem]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.is_problem]

    @property
    def ok(self) -> bool:
        return not self.problems


def _get_thread_count() -> int:
    return min(count_usable_cores(), _MAX_THREAD_COUNT)


def _are_from_same_run(first: ImageCheck, second: ImageCheck) -> bool:
    return bool(first.run_id) and first.run_id == second.run_id


def _are_independent(first: ImageCheck, second: ImageCheck) -> bool:
    """Return whether both are frames of one run with different poses, so not duplicates."""
    return _are_from_same_run(first, second) and first.pose_hash != second.pose_hash


def _select_possible_leaks(images: Sequence[ImageCheck]) -> list[ImageCheck]:
    """Return the `images` that are not independent of every image in the other splits."""
    run_ids = defaultdict(set)
    pose_hashes = defaultdict(set)
    for image in images:
        run_ids[image.item.split].add(image.run_id)
        pose_hashes[image.item.split].add(image.pose_hash)
    return [
        image
        for image in images
        if any(
            not image.run_id
            or run_ids[split] != {image.run_id}
            or image.pose_hash in pose_hashes[split]
            for split in run_ids
            if split != image.item.split
        )
    ]


def _have_same_labels(first: ImageCheck, second: ImageCheck) -> bool:
    if not len(first.boxes) == len(second.boxes) > 0:
        return False
    differences = np.sort(first.boxes, axis=0) - np.sort(second.boxes, axis=0)
    return bool(np.abs(differences).max() <= _BOX_TOLERANCE)


def _has_local_change(first: Pixels, second: Pixels) -> bool:
    """Return whether two thumbnails differ strongly in a small area, as from a fixed camera."""
    differences = np.abs((first.astype(np.float32) - second) @ _LUMA_WEIGHTS)
    return bool(
        differences.max() > _MIN_LOCAL_CHANGE
        and np.count_nonzero(differences > 1.5) < differences.size / 12
    )


def _is_duplicate(difference: ImageDifference, first: ImageCheck, second: ImageCheck) -> bool:
    """Return whether `difference` is insignificant. Changes inside a box count as significant."""
    height, width = difference.changed_mask.shape
    box_mask = np.zeros_like(difference.changed_mask)
    boxes = np.vstack([first.boxes, second.boxes])[:, 1:].clip(0, 1)
    for left, top, right, bottom in (boxes * (width, height, width, height)).astype(int):
        box_mask[max(top - 1, 0) : bottom + 2, max(left - 1, 0) : right + 2] = True
    box_difference = ImageDifference(difference.changed_mask & box_mask, difference.has_moved)
    if _have_same_labels(first, second):
        return box_difference.is_negligible and difference.changed_fraction < _MAX_OVERLAY_FRACTION
    return difference.is_negligible and (
        difference.has_moved or not box_difference.changed_mask.any()
    )


def _find_original(pair: tuple[ImageCheck, list[ImageCheck]]) -> ImageCheck | None:
    """Return the first candidate that the image duplicates, or None."""
    image, candidates = pair
    pixels = read_comparison_pixels(image.item.image_path)
    for candidate in candidates:
        difference = compare_images(pixels, read_comparison_pixels(candidate.item.image_path))
        if _is_duplicate(difference, image, candidate):
            return candidate
    return None


def _find_candidate_pairs(
    images: Sequence[ImageCheck],
) -> Iterator[tuple[ImageCheck, list[ImageCheck]]]:
    """Yield each image that has similar images in earlier splits, with those images."""
    thumbnails = np.stack([image.thumbnail for image in images if image.thumbnail is not None])
    ranks = np.array([SPLIT_ORDER.index(image.item.split) for image in images])
    embeddings = embed_thumbnails(thumbnails)
    appearance_neighbours = find_lower_rank_neighbours(embeddings, ranks, _NEIGHBOUR_COUNT)
    # All frames of a fixed camera are similar, but only a duplicate has the same labels.
    box_sums = np.stack([image.boxes.sum(axis=0, dtype=float) for image in images])
    label_neighbours = find_lower_rank_neighbours(box_sums, ranks, 1)
    for index, image in enumerate(images):
        label_matches = [
            neighbour
            for neighbour in label_neighbours[index]
            if _have_same_labels(image, images[neighbour])
        ]
        candidates = [
            images[neighbour]
            for neighbour in dict.fromkeys(label_matches + appearance_neighbours[index])
            if not _are_independent(image, images[neighbour])
            and (
                _have_same_labels(image, images[neighbour])
                or not _has_local_change(thumbnails[index], thumbnails[neighbour])
            )
            and are_thumbnails_similar(thumbnails[index], thumbnails[neighbour])
        ]
        if candidates:
            yield image, candidates


def _find_duplicate_pairs(
    images: list[ImageCheck], progress: Progress
) -> Iterator[tuple[ImageCheck, ImageCheck]]:
    """Yield `(duplicate, original)` pairs whose images are in different splits."""
    blank_by_pixels: dict[bytes, ImageCheck] = {}
    for image in images:
        if image.is_blank and len(image.boxes) and image.thumbnail is not None:
            first = blank_by_pixels.setdefault(image.thumbnail.tobytes(), image)
            if first.item.split != image.item.split:
                yield image, first
    images = [image for image in images if not image.is_blank]
    if images and (pairs := list(_find_candidate_pairs(images))):
        progress.start("Comparing", len(pairs), "images")
        originals = map_threads(_find_original, pairs, _get_thread_count())
        for (image, _), original in zip(pairs, originals, strict=True):
            progress.advance()
            if original:
                yield image, original


def find_leaks(
    dataset: YoloDataset, images: Sequence[ImageCheck], progress: Progress
) -> list[Finding]:
    """Return near-duplicates across splits. Decoding may add findings to `images`."""
    images = _select_possible_leaks(
        [image for image in images if image.run_id or image.thumbnail is not None]
    )
    if undecoded := [image for image in images if image.thumbnail is None]:
        progress.start("Decoding", len(undecoded), "images")
        for _ in map_threads(partial(check_pixels, dataset), undecoded, _get_thread_count()):
            progress.advance()
    findings = [
        Finding(
            "near-duplicate",
            f"{format_path(item.image_path, dataset.root)} is listed in {item.split} and in "
            f"another split. Use separate images for {item.split}.",
            (item.image_path,),
        )
        for item in dataset.duplicate_items
    ]
    decoded = [image for image in images if image.thumbnail is not None]
    for duplicate, original in _find_duplicate_pairs(decoded, progress):
        paths = duplicate.item.image_path, original.item.image_path
        # Empty frames from a fixed camera are always similar, and must not fail the check.
        is_expected = _are_from_same_run(duplicate, original) and not len(duplicate.boxes)
        hint = "Neither contains an object." if is_expected else "Remove one of them."
        message = (
            f"{format_path(paths[0], dataset.root)} ({duplicate.item.split}) is a near-duplicate "
            f"of {format_path(paths[1], dataset.root)} ({original.item.split}). {hint}"
        )
        findings.append(Finding("near-duplicate", message, paths, is_problem=not is_expected))
    return findings


def _list_image_stems(directory: Path) -> set[str]:
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    suffixes = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
    return {get_stem(name) for name in names if name.lower().endswith(suffixes)}


def _get_image_directory(label_directory: Path, root: Path) -> Path | None:
    """Return `label_directory` with `labels` replaced by `images` below `root`, or None."""
    if not label_directory.is_relative_to(root):
        return None
    parts = label_directory.relative_to(root).parts
    if "labels" not in parts:
        return None
    return root.joinpath(*("images" if part == "labels" else part for part in parts))


def find_orphans(dataset: YoloDataset) -> Iterator[Finding]:
    """Yield a finding for each unused label file, unless its image exists outside all splits."""
    root = dataset.root
    directory_pairs = {
        (item.label_directory or item.label_path.parent, item.image_path.parent)
        for item in dataset.items
    }
    stems_by_label_directory: dict[Path, set[str]] = {}
    label_directory_by_image_directory = {}
    for label_directory, image_directory in directory_pairs:
        stems = stems_by_label_directory.setdefault(label_directory, set())
        stems.update(_list_image_stems(image_directory))
        label_directory_by_image_directory[image_directory] = label_directory
    external_directories = [
        path for path in stems_by_label_directory if path.is_dir() and not path.is_relative_to(root)
    ]
    text_files = dict(
        pair for path in [root, *external_directories] for pair in walk_files(path, (".txt",))
    )
    for directory, names in text_files.items():
        is_image_directory = directory in label_directory_by_image_directory
        if directory not in stems_by_label_directory and not is_image_directory:
            if not (unlisted_directory := _get_image_directory(directory, root)):
                continue
            stems_by_label_directory[directory] = _list_image_stems(unlisted_directory)
        stems = stems_by_label_directory.get(directory, set())
        for name in names:
            has_image = get_stem(name) in stems
            if (has_image and name.endswith(".txt")) or name in CLASS_NAME_FILE_PATTERNS:
                continue
            path = directory / name
            if is_image_directory:  # it may also contain notes and file lists
                content = path.read_bytes()
                if not parse_labels(content, dataset.keypoint_schema, dataset.label_sample)[0]:
                    continue
            if directory not in stems_by_label_directory:
                expected = format_path(label_directory_by_image_directory[directory], root)
                detail = f"is not read: labels are in {expected}. Move it there"
            elif has_image:
                detail = "is not read on Linux. Change its suffix to .txt"
            else:
                detail = "has no image. Restore the image, or remove the label"
            yield Finding("orphaned label", f"{format_path(path, root)} {detail}.", (path,))


def _find_absent_classes(dataset: YoloDataset, images: Sequence[ImageCheck]) -> Iterator[Finding]:
    class_ids_by_split: dict[str, set[float]] = defaultdict(set)
    for image in images:
        class_ids_by_split[image.item.split].update(image.boxes[:, 0].tolist())
    if not any(class_ids_by_split.values()):
        if not any(finding.kind == "bad label" for image in images for finding in image.findings):
            yield Finding(
                "no labels",
                "No image has a label. Put each image's .txt file in the same directory, or under "
                "labels/ instead of images/.",
            )
        return
    for class_id, name in enumerate(dataset.class_names):
        if splits := [split for split, ids in class_ids_by_split.items() if class_id not in ids]:
            message = f"'{name}' (class {class_id}) has no label in {' or '.join(splits)}."
            yield Finding("absent class", f"{message} Add images that contain it.")


def _find_label_warnings(root: Path, images: Sequence[ImageCheck]) -> Iterator[Finding]:
    for image in images:
        item = image.item
        if tiny_count := image.count_tiny_boxes():
            message = (
                f"{format_path(item.label_path, root)} has {tiny_count} under {TINY_BOX_PX} px on "
                "the longest side. Remove such labels, or use a higher resolution."
            )
            yield Finding("tiny box", message, (item.label_path,), is_problem=False)
        if image.is_black:
            message = f"{format_path(item.image_path, root)} is black, and has labels. Remove them."
            files = item.image_path, item.label_path
            yield Finding("label on black image", message, files, is_problem=False)
    if paths := [image.item.label_path for image in images if image.has_extra_columns]:
        message = (
            f"{len(paths)} label files, such as {format_path(paths[0], root)}, have confidences or "
            "track ids. synth ignores them, and other trainers may not: `synth export` removes "
            "them."
        )
        yield Finding("extra columns", message, tuple(paths), is_problem=False)


def _explain_skipped_image(path: Path) -> str:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return "another image has the same name"
    return f"{path.suffix} is not a supported format. Convert it to PNG or JPEG"


def _find_layout_warnings(dataset: YoloDataset, images: Sequence[ImageCheck]) -> Iterator[Finding]:
    root = dataset.root
    for split, entry in dataset.missing_splits.items():
        message = f"{split} is set to {entry}, which does not exist."
        yield Finding("absent split", message, is_problem=False)
    for path in dataset.skipped_images:
        message = f"{format_path(path, root)} is not read: {_explain_skipped_image(path)}."
        yield Finding("skipped image", message, (path,), is_problem=False)
    image_path_by_label: dict[tuple[Path | None, str], Path] = {}
    for image in images:
        path = image.item.image_path
        if not image.has_label_file:
            message = f"{format_path(path, root)} has no label file, so it counts as background."
            yield Finding("missing label file", message, (path,), is_problem=False)
            continue
        first_path = image_path_by_label.setdefault((image.item.label_directory, path.stem), path)
        if first_path is not path:
            message = (
                f"{format_path(first_path, root)} and {format_path(path, root)} have the same "
                "label file. Rename one of them."
            )
            yield Finding("shared label file", message, (first_path, path), is_problem=False)


def check(dataset: str | Path, *, progress: Progress = NULL_PROGRESS) -> CheckResult:
    """Find corrupt images, invalid and orphaned labels, absent classes and leakage between splits.

    Findings are returned, not raised, and no file is modified.

    Args:
        dataset: A YOLO dataset directory, or its `data.yaml`.
        progress: Receives progress updates.
    """
    yolo_dataset = open_yolo_dataset(dataset)
    items = yolo_dataset.items
    images = []
    unlabelled_counts = Counter[str]()
    progress.start("Checking", len(items), "images")
    for image in map_threads(partial(check_image, yolo_dataset), items, _get_thread_count()):
        images.append(image)
        unlabelled_counts.update(image.unlabelled_counts)
        progress.advance()
    leaks = find_leaks(yolo_dataset, images, progress)  # first, as it adds findings to `images`
    return CheckResult(
        folder=yolo_dataset.root,
        images=dict(Counter(item.split for item in items)),
        labels=sum(len(image.boxes) for image in images),
        findings=[
            *(finding for image in images for finding in image.findings),
            *find_orphans(yolo_dataset),
            *_find_absent_classes(yolo_dataset, images),
            *leaks,
            *_find_label_warnings(yolo_dataset.root, images),
            *_find_layout_warnings(yolo_dataset, images),
        ],
        unlabelled=dict(unlabelled_counts),
        tiny_boxes=sum(image.count_tiny_boxes() for image in images),
        labels_on_black=sum(len(image.boxes) for image in images if image.is_black),
    )
