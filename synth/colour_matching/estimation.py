"""Estimates the dominant colours of each image patch, and clusters them across patches.

An object's colour is a mode of the centre-weighted colour density inside its box, minus the density
around the box.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from synth.core.colour import average_hsv, estimate_hsv_jitter, srgb_to_hsv, subtract_hsv
from synth.core.geometry import Bools, Floats, Pixels
from synth.scene.schema import Material

Hsv = tuple[float, float, float]

# Dominant colours of one patch.
_CHROMA_BANDWIDTH = 0.09
_LIGHTNESS_BANDWIDTH = 0.45
_PIXEL_VALUE_OFFSET = 0.08  # attenuates the chroma of dark pixels, which is mostly noise
_CENTRE_SIGMA = 0.8  # fraction of the box's half-size
_MAX_SQUARED_DISTANCE = 40  # prevents subnormal numbers, which are slow
_CLIPPED_LEVEL = 253
_LIT_QUANTILES = (0.45, 0.85)  # excludes shadows and highlights
_MIN_SURFACE_AFFINITY = 0.1
_MAX_CANDIDATE_COUNT = 3
_MIN_CANDIDATE_STRENGTH = 0.2

# Clustering across patches.
_HUE_BANDWIDTH_DEG = 18
_SATURATION_BANDWIDTH = 0.28
_VALUE_BANDWIDTH_STOPS = 0.9
_COLOUR_VALUE_OFFSET = 0.1
_MIN_STABLE_VALUE = 0.5  # below it, a weak reflection changes the saturation strongly
_MAX_GREY_SATURATION = 0.12  # the colour cast that the light can give to a grey surface
_MIN_CLUSTER_STRENGTH = 0.4
_MAX_COLOUR_COUNT = 8
_MIN_FRACTION_OF_PATCHES = 0.15
_MIN_FRACTION_OF_LARGEST_CLUSTER = 0.3
_MIN_PATCHES_FOR_OUTLIERS = 6  # fewer patches are assumed to be selected by hand
_MIN_JITTER = (2, 0.03, 0.04)
_MAX_JITTER = (12, 0.12, 0.12)  # the measured spread includes lighting, which the scene adds again


@dataclass(frozen=True)
class Patch:
    """The downsampled pixels of a box and its surroundings."""

    srgb: Pixels  # (n, 3)
    offsets: Floats  # (n, 2) from the centre of the box, whose edges are at -1 and 1
    is_background: Bools  # (n,)
    background_weight: float  # weight of the background density in a colour's score


@dataclass(frozen=True)
class ColourCandidate:
    hsv: Floats
    strength: float  # score relative to the best candidate of the patch


@dataclass(frozen=True)
class Palette:
    colours: list[Hsv]  # most frequent first
    jitter: Hsv
    patch_indices: list[list[int]]  # the patches of each colour, most representative first

    @property
    def material(self) -> dict[str, object]:
        hsv = [list(colour) for colour in self.colours]
        return {"hsv": hsv if len(hsv) > 1 else hsv[0], "jitter": list(self.jitter)}


def _compute_features(srgb: Pixels) -> Floats:
    """Return `(n, 3)`: two shading-invariant chroma values and lightness, in bandwidths."""
    red, green, blue = srgb.T / np.float32(255)
    value = srgb.max(axis=1) / np.float32(255) + _PIXEL_VALUE_OFFSET
    chroma = np.array([red - (green + blue) / 2, (green - blue) * 0.866]) / value
    # Lightness matters less for saturated colours, but is the only difference between greys.
    lightness = np.log2(value) / _LIGHTNESS_BANDWIDTH / (1 + 4 * np.hypot(*chroma))
    return np.column_stack([*chroma / _CHROMA_BANDWIDTH, lightness]).astype(np.float32)


def _compute_affinity(first: Floats, second: Floats) -> Floats:
    """Return the `(len(first), len(second))` Gaussian kernel matrix of two feature arrays."""
    squared_distances = cdist(first, second, "sqeuclidean").astype(np.float32)
    return np.asarray(np.exp(-np.minimum(squared_distances, _MAX_SQUARED_DISTANCE) / 2))


def _estimate_lit_colour(srgb: Pixels) -> Floats:
    """Return the median HSV of the directly lit pixels of one surface."""
    value = srgb.max(axis=1)
    if (is_unclipped := value < _CLIPPED_LEVEL).mean() > 0.2:  # a clipped channel shifts the hue
        srgb = srgb[is_unclipped]
        value = value[is_unclipped]
    low, high = np.quantile(value, _LIT_QUANTILES, method="nearest")
    return srgb_to_hsv(np.median(srgb[(low <= value) & (value <= high)], axis=0) / 255)


def find_colour_candidates(patch: Patch) -> list[ColourCandidate]:
    """Return the possible colours of the object in `patch`, by descending strength."""
    is_inside = (abs(patch.offsets) <= 1).all(axis=1)
    features = _compute_features(patch.srgb)
    srgb = patch.srgb[is_inside]
    weights = np.exp(-(patch.offsets[is_inside] ** 2).sum(axis=1) / (2 * _CENTRE_SIGMA**2))
    affinity = _compute_affinity(features[is_inside], features[is_inside])
    density = (affinity * (weights / weights.sum()).astype(np.float32)).sum(axis=1)
    background = _compute_affinity(features[is_inside], features[patch.is_background]).sum(axis=1)
    background_count = max(1, int(patch.is_background.sum()))
    scores = density - patch.background_weight * background / background_count
    if scores.max() <= 0:  # the object has the background's colour
        scores = density
    candidates: list[ColourCandidate] = []
    max_score = scores.max()
    is_unassigned = scores > 0
    while is_unassigned.any() and len(candidates) < _MAX_CANDIDATE_COUNT:
        mode = np.where(is_unassigned, scores, -1).argmax()
        if scores[mode] < _MIN_CANDIDATE_STRENGTH * max_score:
            break
        is_surface = is_unassigned & (affinity[mode] > _MIN_SURFACE_AFFINITY)
        hsv = _estimate_lit_colour(srgb[is_surface])
        candidates.append(ColourCandidate(hsv, float(scores[mode] / max_score)))
        is_unassigned &= ~is_surface
    return candidates


def _compute_hue_reliability(hsv: Floats) -> Floats:
    """Return a weight from 0 for grey or dark colours to 1 for saturated ones."""
    saturation = hsv[:, 1] * hsv[:, 2] / (hsv[:, 2] + _COLOUR_VALUE_OFFSET)
    return np.asarray(np.clip((saturation - _MAX_GREY_SATURATION) / 0.2, 0, 1))


def _compute_distances(first: Floats, second: Floats) -> Floats:
    """Return pairwise HSV distances. Lighting can explain a distance below 1."""
    hue, saturation, _ = np.moveaxis(subtract_hsv(second, first[:, None]), -1, 0)
    hue_weight = np.sqrt(
        np.outer(_compute_hue_reliability(first), _compute_hue_reliability(second))
    )
    saturation_weight = np.minimum((first[:, 2:] + second[:, 2]) / 2 / _MIN_STABLE_VALUE, 1)
    stops = np.log2((first[:, 2:] + _COLOUR_VALUE_OFFSET) / (second[:, 2] + _COLOUR_VALUE_OFFSET))
    terms = [
        hue / _HUE_BANDWIDTH_DEG * hue_weight,
        saturation / _SATURATION_BANDWIDTH * saturation_weight,
        stops / _VALUE_BANDWIDTH_STOPS / (1 + hue_weight / 2),
    ]
    return np.asarray(np.linalg.norm(terms, axis=0))


def _round_hsv(hsv: Floats) -> Hsv:
    return round(hsv[0]) % 360, round(float(hsv[1]), 2), round(float(hsv[2]), 2)


def _cluster_candidates(hsv: Floats, strengths: Floats, patch_indices: Floats) -> list[list[int]]:
    """Return clusters of candidate indices, largest first. Each patch is used at most once."""
    support = np.exp(-2 * _compute_distances(hsv, hsv) ** 2) * strengths**2
    clusters: list[list[int]] = []
    is_unassigned = strengths >= _MIN_CLUSTER_STRENGTH
    while is_unassigned.any() and len(clusters) < _MAX_COLOUR_COUNT:
        seed = np.where(is_unassigned, support @ is_unassigned, -1).argmax()
        is_near_seed = is_unassigned & (_compute_distances(hsv[[seed]], hsv)[0] < 1)
        distances = _compute_distances(average_hsv(hsv[is_near_seed])[None], hsv)[0]
        inliers = np.flatnonzero(is_near_seed | is_unassigned & (distances < 1))
        members = inliers[np.unique(patch_indices[inliers], return_index=True)[1]]
        clusters.append(members[np.argsort((distances - strengths)[members])].tolist())
        is_unassigned &= ~np.isin(patch_indices, patch_indices[members])
    return sorted(clusters, key=len, reverse=True)


def estimate_palette(patches: Sequence[Sequence[ColourCandidate]]) -> Palette:
    """Cluster the candidates of all `patches` of one class into colours and a jitter."""
    table = np.array(
        [
            (index, candidate.strength, *candidate.hsv)
            for index, candidates in enumerate(patches)
            for candidate in candidates
        ]
    )
    patch_indices = table[:, 0]
    hsv = table[:, 2:]
    clusters = _cluster_candidates(hsv, table[:, 1], patch_indices)
    if len(patches) >= _MIN_PATCHES_FOR_OUTLIERS:  # a small cluster is occluded or mislabelled
        min_size = min(
            _MIN_FRACTION_OF_PATCHES * len(patches),
            _MIN_FRACTION_OF_LARGEST_CLUSTER * len(clusters[0]),
        )
        clusters = [cluster for cluster in clusters if len(cluster) >= max(2, min_size)] or clusters
    colours = [average_hsv(hsv[cluster]) for cluster in clusters]
    offsets = [
        subtract_hsv(hsv[cluster], colour)
        for cluster, colour in zip(clusters, colours, strict=True)
        if len(cluster) > 1
    ]
    jitter = np.array(Material().jitter)
    if offsets:
        # A grey's hue comes from the light. A detector could overfit to it if it were fixed.
        is_grey = all(saturation < _MAX_GREY_SATURATION for _, saturation, _ in colours)
        max_jitter = (180, *_MAX_JITTER[1:]) if is_grey else _MAX_JITTER
        jitter = estimate_hsv_jitter(np.concatenate(offsets)).clip(_MIN_JITTER, max_jitter)
    return Palette(
        [_round_hsv(colour) for colour in colours],
        _round_hsv(jitter),
        [patch_indices[cluster].astype(int).tolist() for cluster in clusters],
    )
