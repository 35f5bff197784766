"""Near-duplicate detection: perceptual hash, nearest-neighbour search and pixel comparison.

A hash cannot separate a recompressed copy from a fixed camera's next frame in which one small
part has changed: the copy has the greater distance. Pixel comparison can, because a copy has small
errors everywhere and the next frame has large errors in one region.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from synth.core.geometry import Array, Bools, Floats, Ints, Pixels
from synth.imaging.image_io import read_image, resize_to_array

_COMPARISON_SIDE = 400
_MAX_ARTEFACT_PIXELS = 3  # changed pixels that compression alone can leave
_BASE_THRESHOLD = 14  # the tolerance in smooth, noise-free regions, in grey levels
_EDGE_WEIGHT = 0.25  # of the contrast around a pixel: blur and resampling change edges most
_COLOUR_WEIGHT = 0.7
_NOISE_WEIGHT = 4
_MAX_NOISE = 6  # the median difference, in grey levels
_MAX_TONE_SHIFT = {True: 80, False: 45}  # by whether the image is textured
_MAX_GAIN = 1.15  # of one colour against the others
_MAX_MOTION = 0.08  # a fraction of the image size
_MIN_MOTION = 0.001
_CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
_KERNEL_3X3 = np.ones((3, 3), np.uint8)

THUMBNAIL_WH = (32, 32)
_LEAF_SIZE = 400
_TREE_COUNT = 8
_EMBEDDING_SIZE = 64
_PCA_SAMPLE_COUNT = 600

HASH_INPUT_WH = (608, 304)
_HASH_BLOCK_PX = 76
_HASH_COMPONENT_COUNT = 10


@dataclass(frozen=True)
class ImageDifference:
    changed_mask: Bools  # in the first image's coordinates
    has_moved: bool  # whether the whole view shifted

    @property
    def changed_fraction(self) -> float:
        return float(self.changed_mask.mean())

    @property
    def is_negligible(self) -> bool:
        return int(self.changed_mask.sum()) <= _MAX_ARTEFACT_PIXELS * (4 if self.has_moved else 1)


def read_comparison_pixels(path: Path) -> Pixels:
    """Return the pixels of an image file at the size that `compare_images` needs."""
    decoded = read_image(path, _COMPARISON_SIDE)
    width, height = decoded.header.size_wh
    scale = min(
        _COMPARISON_SIDE / max(width, height), 0.5
    )  # halving suppresses noise and sharpening
    return resize_to_array(
        decoded.image, (max(round(width * scale), 8), max(round(height * scale), 8))
    )


def _resize_area(image: Array, size_wh: tuple[int, int]) -> Array:
    return cv2.resize(image, size_wh, interpolation=cv2.INTER_AREA)


def _convert_to_grey(image: Array) -> Array:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _compute_gradient(image: Array) -> Array:
    return cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _KERNEL_3X3)


def _blur_image(image: Array) -> Array:
    """Suppress one-pixel lines, which differ after resampling even if they are aligned."""
    return cv2.GaussianBlur(image, (5, 5), 0.8)


def _compute_error_and_edges(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return the per-pixel error and edge strength. Chroma is blurred, as codecs subsample it."""
    signed = first - second
    colour = cv2.split(np.abs(cv2.GaussianBlur(signed, (5, 5), 1.2)))
    luma_error = np.abs(_convert_to_grey(signed))
    error = np.maximum.reduce([luma_error, *(_COLOUR_WEIGHT * channel for channel in colour)])
    gradients = [_compute_gradient(_convert_to_grey(image)) for image in (first, second)]
    return error, np.minimum(gradients[0], gradients[1])


def _is_textured(image: Floats) -> bool:
    """Return False for a plain background, where a shift or a tone change is a new example."""
    gradient = _compute_gradient(_resize_area(_convert_to_grey(image), (32, 32)))
    return float((gradient > 4).mean()) > 0.4


def _is_grey(image: Floats) -> bool:
    return float(np.abs(np.diff(image[::2, ::2])).max()) < 3


def _estimate_affine_motion(first: Floats, second: Floats) -> Floats | None:
    """Return the affine warp from `first` to `second`, in fractions of the image size.

    Returns None if the motion is negligible or too large, or if the images are unrelated.
    """
    warp: Array = np.eye(2, 3, dtype=np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-4)
    greys = _convert_to_grey(first), _convert_to_grey(second)
    for side in (32, 96):
        first_grey, second_grey = (_resize_area(grey, (side, side)) for grey in greys)
        initial_warp = _scale_warp_to_pixels(warp, (side, side))
        try:
            pixel_warp = cv2.findTransformECC(
                first_grey, second_grey, initial_warp, cv2.MOTION_AFFINE, criteria
            )[1]
        except cv2.error:  # no convergence: the images are unrelated
            return None
        warp = pixel_warp.copy()
        warp[:, 2] = (pixel_warp[:, 2] + 0.5 - pixel_warp[:, :2].sum(1) / 2) / side
        if not _MIN_MOTION < np.abs(warp @ _CORNERS - _CORNERS[:2]).max() < _MAX_MOTION:
            return None
    return warp


def _scale_warp_to_pixels(warp: Floats, size_wh: tuple[int, int]) -> Array:
    scale = np.array([[size_wh[0], 0, -0.5], [0, size_wh[1], -0.5], [0, 0, 1]])
    return np.array((scale @ np.vstack([warp, [0, 0, 1]]) @ np.linalg.inv(scale))[:2], np.float32)


def _match_tone(source: Floats, target: Floats, max_shift: float) -> Floats:
    """Return `source` with the exposure, contrast, gamma and white balance of `target`."""
    step = max(1, len(source) // 48)
    source_samples = source[::step, ::step].reshape(-1, 3)
    target_samples = target[::step, ::step].reshape(-1, 3)
    # Histogram matching, unlike regression, is robust to the regions that really differ.
    indices = np.linspace(0, source_samples.size - 1, 200).astype(int)
    levels, level_indices = np.unique(
        np.sort(source_samples, None)[indices].round(), return_inverse=True
    )
    target_sums = np.bincount(level_indices, np.sort(target_samples, None)[indices])
    shifts = target_sums / np.bincount(level_indices) - levels
    curve = np.interp(np.arange(256), levels, shifts.clip(-max_shift, max_shift)) + np.arange(256)
    toned: Array = cv2.LUT(cv2.convertScaleAbs(source), curve.astype(np.float32))
    gains = (target_samples.sum(0) + 1) / (toned[::step, ::step].reshape(-1, 3).sum(0) + 1)
    return np.minimum(cv2.transform(toned, np.diag(gains.clip(1 / _MAX_GAIN, _MAX_GAIN))), 255)


def _compute_changed_mask(first: Floats, second: Floats, max_shift: float) -> Bools:
    # Highlights and shadows clipped in one image can be matched in one direction only.
    best = np.ones(first.shape[:2], bool)
    for source, target in ((first, second), (second, first)):
        toned = _match_tone(source, target, max_shift)
        error, edges = _compute_error_and_edges(toned, target)
        noise = float(np.median(error[::2, ::2]))
        if noise < _MAX_NOISE:
            changed = error > _BASE_THRESHOLD + _NOISE_WEIGHT * noise + _EDGE_WEIGHT * edges
            best = changed if changed.sum() < best.sum() else best
        if best.sum() <= _MAX_ARTEFACT_PIXELS:
            break
    return best


def compare_images(first: Pixels, second: Pixels) -> ImageDifference:
    """Find the regions in which two RGB images, of any sizes, differ after tone and alignment."""
    size = min(first.shape[1], second.shape[1]), min(len(first), len(second))
    reference, candidate = (
        _resize_area(image, size).astype(np.float32) for image in (first, second)
    )
    is_textured = _is_textured(reference) and _is_textured(candidate)
    if is_textured and _is_grey(reference) != _is_grey(candidate):
        reference, candidate = (
            np.dstack([_convert_to_grey(channel)] * 3) for channel in (reference, candidate)
        )
    changed = _compute_changed_mask(reference, candidate, _MAX_TONE_SHIFT[is_textured])
    if (
        changed.sum() <= _MAX_ARTEFACT_PIXELS
        or not is_textured
        or (warp := _estimate_affine_motion(reference, candidate)) is None
    ):
        return ImageDifference(changed, has_moved=False)
    warp = _scale_warp_to_pixels(warp, size)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    aligned = cv2.warpAffine(candidate, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    covered = cv2.warpAffine(np.ones(size[::-1], np.float32), warp, size, flags=flags) > 0.99
    covered = cv2.erode(covered.astype(np.uint8), _KERNEL_3X3, borderValue=[0]).astype(bool)
    aligned = np.where(covered[..., None], aligned, reference)
    max_shift = _MAX_TONE_SHIFT[True]
    residual = _compute_changed_mask(_blur_image(reference), _blur_image(aligned), max_shift)
    residual &= covered
    has_moved = bool(residual.sum() < changed.sum() / 2 or changed.mean() > 0.5)
    return ImageDifference(residual if has_moved else changed, has_moved)


def standardise_rows(rows: Array) -> Floats:
    """Scale each row to zero mean and unit length, so that a dot product is a correlation."""
    flat = rows.reshape(len(rows), -1).astype(np.float32)
    flat -= flat.mean(axis=1, keepdims=True)
    flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-6)
    return flat


def are_thumbnails_similar(first: Pixels, second: Pixels) -> bool:
    """Return whether two thumbnails correlate. The threshold is low, so that any copy passes."""
    pooled = np.stack([first, second]).reshape(2, 8, 4, 8, 12).sum(axis=(2, 4))
    first_vector, second_vector = standardise_rows(pooled)
    return bool(first_vector @ second_vector > 0.75)


def embed_thumbnails(thumbnails: Pixels) -> Floats:
    """Project `(n, h, w, 3)` thumbnails onto their first 64 principal components, at most.

    The embedding is insensitive to exposure, and to a background that all the images share.
    """
    sample = standardise_rows(
        thumbnails[np.random.default_rng(0).permutation(len(thumbnails))[:_PCA_SAMPLE_COUNT]]
    )
    mean = sample.mean(axis=0)
    sample -= mean
    axes = standardise_rows(np.linalg.eigh(sample @ sample.T)[1][:, -_EMBEDDING_SIZE:].T @ sample)
    batches = (
        thumbnails[start : start + _PCA_SAMPLE_COUNT]
        for start in range(0, len(thumbnails), _PCA_SAMPLE_COUNT)
    )
    return np.concatenate([(standardise_rows(batch) - mean) @ axes.T for batch in batches])


def _iter_leaves(vectors: Floats, members: Ints, rng: np.random.Generator) -> Iterator[Ints]:
    """Split `members` recursively along random directions, and yield the leaves."""
    if len(members) <= _LEAF_SIZE:
        yield members
        return
    direction = vectors[rng.choice(members)] - vectors[rng.choice(members)]
    ordered = members[np.argsort(vectors[members] @ direction, kind="stable")]
    for half in np.array_split(ordered, 2):
        yield from _iter_leaves(vectors, half, rng)


def _select_nearest(indices: Ints, distances: Floats, count: int) -> tuple[Ints, Floats]:
    best = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return np.take_along_axis(indices, best, 1), np.take_along_axis(distances, best, 1)


def find_lower_rank_neighbours(vectors: Floats, ranks: Ints, count: int) -> list[list[int]]:
    """Return for each vector up to `count` near neighbours of a lower rank, nearest first.

    It uses a forest of random projection trees, and compares only within leaves, so the cost is
    O(n log n) even for identical vectors. Up to `_LEAF_SIZE` vectors, the result is exact.
    """
    rng = np.random.default_rng(0)
    vector_count = len(vectors)
    tree_count = _TREE_COUNT if vector_count > _LEAF_SIZE else 1
    neighbours = np.zeros((vector_count, tree_count, count), np.int32)
    distances = np.full(neighbours.shape, np.inf, np.float32)
    for tree in range(tree_count):
        for leaf in _iter_leaves(vectors, rng.permutation(vector_count), rng):
            query_indices = leaf[ranks[leaf] > ranks[leaf].min()]
            points, queries = vectors[leaf], vectors[query_indices]
            squared = (queries**2).sum(1)[:, None] + (points**2).sum(1) - 2 * queries @ points.T
            squared[ranks[query_indices][:, None] <= ranks[leaf]] = np.inf
            kept_count = min(count, len(leaf))
            (
                neighbours[query_indices, tree, :kept_count],
                distances[query_indices, tree, :kept_count],
            ) = _select_nearest(np.broadcast_to(leaf, squared.shape), squared, kept_count)
    results = []
    for indices, row_distances in zip(neighbours, distances, strict=True):
        is_found = row_distances < np.inf
        nearest_first = indices[is_found][np.argsort(row_distances[is_found])]
        results.append(list(dict.fromkeys(nearest_first.tolist()))[:count])
    return results


def preprocess_for_hash(image: Image.Image) -> Array:
    return cv2.GaussianBlur(
        resize_to_array(image.convert("L"), HASH_INPUT_WH).astype(np.float32), (0, 0), 1.5
    )


def compute_block_hash(grey: Floats) -> Floats:
    """Return 32 values: each block's distance from the mean block, in 10 principal components.

    They are standardised, so the dot product of two hashes is their correlation coefficient.
    The paper's secret key is omitted: it prevents forgery, and changes no correlation.
    """
    rows, columns = HASH_INPUT_WH[1] // _HASH_BLOCK_PX, HASH_INPUT_WH[0] // _HASH_BLOCK_PX
    grid = grey.reshape(rows, _HASH_BLOCK_PX, columns, _HASH_BLOCK_PX)
    blocks = grid.swapaxes(1, 2).reshape(rows * columns, -1)
    blocks = blocks - blocks.mean(axis=0)
    # The 32x32 Gram matrix has the same components as the 5776x5776 covariance.
    variances, vectors = np.linalg.eigh(blocks @ blocks.T)
    squared = vectors[:, -_HASH_COMPONENT_COUNT:] ** 2 @ variances[-_HASH_COMPONENT_COUNT:].clip(0)
    return standardise_rows(np.sqrt(squared)[None]).ravel()
