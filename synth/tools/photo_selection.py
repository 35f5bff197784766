"""`synth.select_photos`: selects a diverse subset of photos and video frames."""

import csv
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from synth.core.geometry import Floats, Ints, Pixels
from synth.imaging.bit_depth import BIT_DEPTH_FILE_NAME
from synth.imaging.image_io import (
    ImageReadError,
    encode_image,
    is_blank,
    read_image,
    resize_to_array,
)
from synth.imaging.similarity import (
    HASH_INPUT_WH,
    THUMBNAIL_WH,
    are_thumbnails_similar,
    compare_images,
    compute_block_hash,
    embed_thumbnails,
    find_lower_rank_neighbours,
    preprocess_for_hash,
    read_comparison_pixels,
)
from synth.imaging.video import MediaSource, VideoReader, describe_read_failure, find_media_sources
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.disk_space import report_full_disk
from synth.utils.errors import SynthError
from synth.utils.filesystem import replace_path
from synth.utils.output_paths import validate_output_directory
from synth.utils.progress import NULL_PROGRESS, Progress

LIVE_DURATION_S = 60
DEFAULT_THRESHOLD = 0.95
TABLE_NAME = "photos.csv"
_NEIGHBOUR_COUNT = 6
_MAX_COMPARISON_COUNT = 3
_FULL_DISK_HINT = (
    "Nothing was kept. Free some space and run the same command again, or choose an --out on "
    "another disk."
)


@dataclass(frozen=True)
class ImageSample:
    path: Path
    source: MediaSource
    time_s: float | None = None  # None for a photo


@dataclass(frozen=True)
class ImageFeatures:
    sample: ImageSample
    hash: Floats
    thumbnail: Pixels
    quality: tuple[int, float]  # pixel count and sharpness; the highest near-duplicate is kept
    max_value: int | None = None  # full scale of a 16-bit file


@dataclass(frozen=True)
class SelectionRow:
    """The outcome for one photo or sampled frame. The fields are the columns of `photos.csv`."""

    source: str
    time_s: float | None
    cluster: int  # from 1
    outcome: str  # "kept", "duplicate" or "over the limit"
    file: str  # output file name; for a duplicate, that of its original


@dataclass(frozen=True)
class SelectionResult:
    folder: Path
    choices: list[SelectionRow]
    skipped: list[str]  # each unusable source, with the reason

    @property
    def files(self) -> list[Path]:
        return [self.folder / row.file for row in self.choices if row.outcome == "kept"]


def _sample_video(
    source: MediaSource,
    path_prefix: Path,
    interval_s: float,
    duration_s: float | None,
    progress: Progress,
) -> Iterator[ImageSample]:
    with closing(VideoReader(source)) as video:
        end_s = duration_s or (LIVE_DURATION_S if video.is_live else math.inf)
        total_s = math.ceil(end_s if video.is_live else min(end_s, video.duration_s))
        completed_s = 0
        progress.start(f"Sampling {Path(source.title).name}", max(total_s, 1), "video seconds")
        for index, (time_s, bgr) in enumerate(video.iter_frames(interval_s, end_s)):
            path = path_prefix.with_name(f"{path_prefix.name}-{index}.jpg")
            rgb = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), np.uint8)
            path.write_bytes(encode_image(rgb, "jpeg", subsample_chroma=True))
            yield ImageSample(path, source, time_s)
            if (position_s := min(math.ceil(time_s), total_s)) > completed_s:
                progress.advance(position_s - completed_s)
                completed_s = position_s
        if not video.is_live and completed_s + interval_s + 2 < total_s:
            progress.log_message(
                f"{source.title}: decoded only {completed_s} of {total_s} seconds."
            )


def sample_sources(
    sources: Sequence[MediaSource],
    frame_directory: Path,
    interval_s: float,
    duration_s: float | None,
    progress: Progress,
) -> tuple[list[ImageSample], list[MediaSource]]:
    """Return the samples and the unreadable sources. Video frames go to `frame_directory`."""
    samples = []
    unreadable_sources = []
    for index, source in enumerate(sources):
        if source.image_path:
            samples.append(ImageSample(source.image_path, source))
            continue
        previous_count = len(samples)
        path_prefix = frame_directory / str(index)
        try:
            for sample in _sample_video(source, path_prefix, interval_s, duration_s, progress):
                samples.append(sample)
        except KeyboardInterrupt:
            if isinstance(source.address, Path) or len(samples) == previous_count:
                raise
            progress.log_message("Recording stopped. Selecting from the recorded frames.")
        if len(samples) == previous_count:
            unreadable_sources.append(source)
    return samples, unreadable_sources


def compute_features(sample: ImageSample) -> ImageFeatures:
    """Return the features of `sample`. Raise `ImageReadError` if it is unreadable or blank."""
    decoded = read_image(sample.path, HASH_INPUT_WH[1])
    if is_blank(decoded.image):
        raise ImageReadError(sample.path, "blank")
    grey = preprocess_for_hash(decoded.image)
    sharpness = float(cv2.Laplacian(grey, cv2.CV_32F).std())
    return ImageFeatures(
        sample,
        hash=compute_block_hash(grey),
        thumbnail=resize_to_array(decoded.image, THUMBNAIL_WH),
        quality=(math.prod(decoded.header.size_wh), sharpness),
        max_value=decoded.max_value if decoded.header.is_16_bit else None,
    )


def _compute_all_features(
    samples: list[ImageSample], skipped: list[str], progress: Progress
) -> list[ImageFeatures]:
    """Return the features of the usable `samples`, and append the other ones to `skipped`."""

    def try_compute_features(sample: ImageSample) -> ImageFeatures | ImageReadError:
        try:
            return compute_features(sample)
        except ImageReadError as error:
            return error

    images = []
    progress.start("Hashing", len(samples), "images")
    results = map_threads(try_compute_features, samples, count_usable_cores())
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, ImageReadError):
            skipped.append(f"{sample.source.title}: {result.reason}")
        else:
            images.append(result)
        progress.advance()
    if not images:
        reasons = list(dict.fromkeys(skipped))[:10]
        raise SynthError("\n  ".join(["source has no usable image.", *reasons]))
    return images


def find_originals(
    images: Sequence[ImageFeatures], threshold: float, keep_small_changes: bool, progress: Progress
) -> list[int]:
    """Return for each image the index of the image that it duplicates, or its own index."""
    order = sorted(range(len(images)), key=lambda index: images[index].quality, reverse=True)
    ranks = np.argsort(order)
    hashes = np.stack([image.hash for image in images])
    embeddings = embed_thumbnails(np.stack([image.thumbnail for image in images]))
    appearance_neighbours = find_lower_rank_neighbours(embeddings, ranks, _NEIGHBOUR_COUNT)
    hash_neighbours = find_lower_rank_neighbours(hashes, ranks, _NEIGHBOUR_COUNT)

    @lru_cache(maxsize=256)
    def load_pixels(index: int) -> Pixels:
        return read_comparison_pixels(images[index].sample.path)

    def has_local_change(index: int, original: int) -> bool:
        # With a fixed camera, the hash does not detect that a small object was added or removed.
        difference = compare_images(load_pixels(index), load_pixels(original))
        return not (
            difference.has_moved or difference.is_negligible or difference.changed_fraction > 0.5
        )

    originals = list(range(len(images)))
    progress.start("Comparing", len(order), "images")
    for index in order:
        neighbours = appearance_neighbours[index] + hash_neighbours[index]
        candidates = [
            original
            for original in dict.fromkeys(originals[neighbour] for neighbour in neighbours)
            if hashes[index] @ hashes[original] >= threshold - 1e-6
            and are_thumbnails_similar(images[index].thumbnail, images[original].thumbnail)
        ]
        for original in candidates[:_MAX_COMPARISON_COUNT]:
            if not (keep_small_changes and has_local_change(index, original)):
                originals[index] = original
                break
        progress.advance()
    return originals


def compute_colour_layouts(images: Sequence[ImageFeatures]) -> Floats:
    """Return `(n, 192)` mean colours of an 8x8 grid, which vary with location and lighting."""
    grids = [cv2.resize(image.thumbnail, (8, 8), interpolation=cv2.INTER_AREA) for image in images]
    return np.reshape(grids, (len(grids), -1)).astype(np.float32)


def cluster_vectors(vectors: Floats, cluster_count: int) -> Ints:
    """Return each vector's k-means cluster id, numbered from 0 in order of first occurrence."""
    if len(vectors) <= cluster_count:
        return np.arange(len(vectors))
    cv2.setRNGSeed(1)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 0.1)
    initial_ids = np.zeros((len(vectors), 1), np.int32)
    _, ids, _ = cv2.kmeans(vectors, cluster_count, initial_ids, criteria, 3, cv2.KMEANS_PP_CENTERS)
    _, first_indices, inverse = np.unique(ids.ravel(), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse]


def sample_farthest_points(vectors: Floats, cluster_ids: Ints, limit: int) -> list[int]:
    """Return up to `limit` sorted indices by farthest-point sampling, round-robin over clusters."""
    if len(vectors) <= limit:
        return list(range(len(vectors)))
    selected: list[int] = []
    distances = np.full(len(vectors), np.inf)  # squared, to the nearest selected vector
    while len(selected) < limit:
        for cluster_id in np.unique(cluster_ids[distances >= 0])[: limit - len(selected)]:
            index = int(np.where(cluster_ids == cluster_id, distances, -1).argmax())
            selected.append(index)
            distances = np.minimum(distances, ((vectors - vectors[index]) ** 2).sum(axis=1))
            distances[index] = -1
    return sorted(selected)


@contextmanager
def _open_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory on the output's disk. A failure leaves no output behind."""
    is_new = not output_directory.exists()
    with report_full_disk(output_directory, _FULL_DISK_HINT):
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix=".synth-photos-", dir=output_directory) as name:
                yield Path(name)
        except BaseException:
            if is_new:
                with suppress(OSError):
                    output_directory.rmdir()
            raise


def _move_files(paths: Sequence[Path], output_directory: Path) -> None:
    """Move all of `paths` or none, so that the same command can be run again."""
    with ExitStack() as rollback:
        for path in paths:
            replace_path(path, output_directory / path.name)
            rollback.callback((output_directory / path.name).unlink, missing_ok=True)
        rollback.pop_all()


def _stage_images(image_by_name: dict[str, ImageFeatures], staging_directory: Path) -> None:
    """Put the kept images in `staging_directory`, with their bit depth if they are 16-bit."""
    for name, image in image_by_name.items():
        if image.sample.time_s is None:
            shutil.copyfile(image.sample.path, staging_directory / name)
        else:
            replace_path(image.sample.path, staging_directory / name)
    # Inferred from the subset alone, the bit depth could be lower than that of the source.
    max_values = {image.max_value for image in image_by_name.values()} - {None}
    if len(max_values) == 1 and (max_value := max_values.pop()) and not max_value & (max_value + 1):
        (staging_directory / BIT_DEPTH_FILE_NAME).write_text(f"{max_value.bit_length()}\n")


def _remove_absolute_prefix(title: str, input_paths: Sequence[Path]) -> str:
    """Return `title` relative to its input's parent, because the table is shared with labellers."""
    for input_path in input_paths:
        if input_path.is_absolute() and Path(title).is_relative_to(input_path):
            return str(Path(title).relative_to(input_path.parent))
    return title


def _make_file_names(samples: dict[int, ImageSample]) -> dict[int, str]:
    """Return output file names with unique stems, because a label file has its image's stem."""
    names = {}
    stem_counts: dict[str, int] = {}
    for index, sample in samples.items():
        base_stem = re.sub(r'[<>:"\\|?*]', "_", Path(sample.source.title).stem).lstrip(".")
        if sample.time_s is not None:
            base_stem += f"_{round(sample.time_s * 1000):08d}ms"
        stem = base_stem
        while stem.casefold() in stem_counts:
            stem_counts[base_stem.casefold()] += 1
            stem = f"{base_stem}_{stem_counts[base_stem.casefold()]}"
        stem_counts[stem.casefold()] = 1
        names[index] = stem + sample.path.suffix
    return names


def _write_table(path: Path, rows: list[SelectionRow], input_paths: Sequence[Path]) -> None:
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(vars(rows[0]))
        for row in rows:
            cells = vars(row) | {"source": _remove_absolute_prefix(row.source, input_paths)}
            # The prefix stops a spreadsheet from evaluating a name such as =1+1 as a formula.
            writer.writerow(
                re.sub(r"^(?=[=+@-])", "./", str("" if cell is None else cell))
                for cell in cells.values()
            )


def select_photos(
    source: str | Path | int | Sequence[str | Path | int],
    out: str | Path,
    *,
    every: float = 0.5,
    seconds: float | None = None,
    clusters: int = 9,
    threshold: float = DEFAULT_THRESHOLD,
    limit: int = 200,
    keep_small_changes: bool = True,
    progress: Progress = NULL_PROGRESS,
) -> SelectionResult:
    """Copy a diverse subset of the photos and video frames in `source` to a new directory.

    Args:
        source: Videos, photos, directories of both, stream URLs or camera indices.
        out: Output directory, which must be new or empty.
        every: Interval between sampled video frames, in seconds.
        seconds: Duration sampled from each video. The default is all of it, or 60 s if it is live.
        clusters: Number of k-means clusters that the selection is spread over.
        threshold: Minimum hash correlation of near-duplicates.
        limit: Maximum number of images kept.
        keep_small_changes: Keep a near-duplicate in which a small area changed.
        progress: Receives progress updates and warnings.
    """
    for name, value, is_valid, expected in (
        ("every", every, 0 <= every < math.inf, "0 or more"),
        ("seconds", seconds, seconds is None or 0 < seconds < math.inf, "above 0"),
        ("clusters", clusters, clusters >= 1, "1 or more"),
        ("threshold", threshold, 0 < threshold <= 1, "above 0 and at most 1"),
        ("limit", limit, limit >= 1, "1 or more"),
    ):
        if not is_valid:
            raise SynthError(f"{name} (--{name}) is {value}; expected {expected}.")
    output_directory = Path(out)
    addresses = [source] if isinstance(source, str | Path | int) else source
    sources = [media for address in addresses for media in find_media_sources(address)]
    input_paths = [Path(str(address)) for address in addresses if "://" not in str(address)]
    validate_output_directory(output_directory, input_paths)
    with _open_staging_directory(output_directory) as temporary_directory:
        samples, unreadable = sample_sources(sources, temporary_directory, every, seconds, progress)
        skipped = [describe_read_failure(media) for media in unreadable]
        images = _compute_all_features(samples, skipped, progress)
        originals = find_originals(images, threshold, keep_small_changes, progress)
        distinct = sorted(set(originals))
        layouts = compute_colour_layouts([images[index] for index in distinct])
        cluster_ids = cluster_vectors(layouts, clusters)
        cluster_by_index = dict(zip(distinct, (cluster_ids + 1).tolist(), strict=True))
        kept = [distinct[index] for index in sample_farthest_points(layouts, cluster_ids, limit)]
        names = _make_file_names({index: images[index].sample for index in kept})
        rows = [
            SelectionRow(
                image.sample.source.title,
                None if image.sample.time_s is None else round(image.sample.time_s, 3),
                cluster_by_index[original],
                "duplicate"
                if original != index
                else "kept"
                if index in names
                else "over the limit",
                names.get(original, ""),
            )
            for index, (image, original) in enumerate(zip(images, originals, strict=True))
        ]
        staging_directory = temporary_directory / "output"
        staging_directory.mkdir()
        _stage_images({name: images[index] for index, name in names.items()}, staging_directory)
        _write_table(staging_directory / TABLE_NAME, rows, input_paths)
        # The directory may have changed during a long recording.
        validate_output_directory(output_directory, input_paths)
        _move_files(list(staging_directory.iterdir()), output_directory)
    return SelectionResult(output_directory, rows, list(dict.fromkeys(skipped)))
