"""Narrowing a default recipe, so that it keeps apart classes that differ only by a close colour.

Wide colour augmentation is what transfers to real photos. So a range shrinks only for classes of
the same shape, such as a grey and a white cap, and only as far as those need.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from augment import Recipe
from augment.colour_strength import ColourStrength, is_colour_transform
from augment.recipe import list_transforms, replace_transforms
from synth.augmentation.appearance import ObjectAppearance, sample_appearances
from synth.core.colour import linear_to_lab, srgb_to_hsv, srgb_to_linear, subtract_hsv
from synth.core.geometry import Array, Floats
from synth.dataset.manifest import (
    CorruptManifestError,
    Manifest,
    find_provenance,
    iter_labelled_entries,
)
from synth.dataset.yolo_dataset import YoloDataset
from synth.utils.progress import NULL_PROGRESS, Progress

# Beyond these differences, no default recipe can bring two colours together.
_MAX_HUE_DIFFERENCE_DEG = 20
_MAX_SATURATION_RATIO = 2.4
_MAX_VALUE_RATIO = 2.6
_MAX_GREY_SATURATION = 0.2

_MIN_COLOUR_ACCURACY = 0.7
_MIN_Z_SCORE = 2.3
_MAX_PROPORTION_RATIO = 1.15
_MIN_SILHOUETTE_AUC = 0.8
_MIN_INVARIANT_DIFFERENCES = (0.2, 0.08, 0.15)  # of the first three silhouette features
_MIN_SILHOUETTE_ACCURACY = 0.66
_MIN_FEATURE_DIFFERENCE = 0.12
_MIN_FEATURE_DEVIATION = 0.02

_ABSOLUTE_TOLERANCE = 0.01  # of the confusion that a recipe may add
_RELATIVE_TOLERANCE = 0.1
_MIN_IMPROVEMENT = 0.002
_STRENGTH_STEP = 0.7
_MIN_STRENGTH = 0.1
_SIMULATION_COUNT = 128
_MAX_LISTED_PAIR_COUNT = 3


def convert_to_lab(rgb: Array) -> Floats:
    """Convert `(..., 3)` sRGB values from 0 to 255 to CIELAB."""
    return linear_to_lab(srgb_to_linear(rgb / 255))


@dataclass(frozen=True, eq=False)
class ClassAppearance:
    class_id: int
    objects: Sequence[ObjectAppearance]
    models: set[str]  # empty unless the dataset was rendered

    @cached_property
    def colours(self) -> Floats:
        return np.array([appearance.rgb for appearance in self.objects])

    @cached_property
    def median_rgb(self) -> Floats:
        return np.asarray(np.median(self.colours, axis=0))

    @cached_property
    def median_hsv(self) -> Floats:
        return srgb_to_hsv(self.median_rgb / 255)

    @cached_property
    def silhouettes(self) -> Floats:
        silhouettes = (appearance.silhouette for appearance in self.objects)
        return np.array([silhouette for silhouette in silhouettes if silhouette is not None])

    @cached_property
    def proportions(self) -> Floats | None:
        known = [entry.proportions for entry in self.objects if entry.proportions is not None]
        return np.median(known, axis=0) if known else None

    def measure_confusion(self, other: ClassAppearance, colours: Array) -> float:
        """Return the fraction of `colours` that is nearer to the median of `other` than to ours."""
        lab = convert_to_lab(colours)
        own_distances, other_distances = (
            np.linalg.norm(lab - convert_to_lab(entry.median_rgb), axis=-1)
            for entry in (self, other)
        )
        return float(np.mean(other_distances <= own_distances))


ClassPair = tuple[ClassAppearance, ClassAppearance]


def _have_close_colours(first: ClassAppearance, second: ClassAppearance) -> bool:
    hsv = np.array([first.median_hsv, second.median_hsv])
    _, saturation_ratio, value_ratio = (hsv.max(axis=0) + 0.1) / (hsv.min(axis=0) + 0.1)
    hue_difference_deg = abs(subtract_hsv(hsv[0], hsv[1])[0])
    is_grey = hsv[:, 1] <= _MAX_GREY_SATURATION
    return bool(
        (is_grey.any() or hue_difference_deg <= _MAX_HUE_DIFFERENCE_DEG)
        and (is_grey.all() or saturation_ratio <= _MAX_SATURATION_RATIO)
        and value_ratio <= _MAX_VALUE_RATIO
    )


def _is_significant(accuracy: float, first_count: int, second_count: int) -> bool:
    """Return whether a two-class balanced `accuracy` exceeds chance."""
    standard_error = math.sqrt(1 / first_count + 1 / second_count) / 4
    return accuracy >= 0.5 + _MIN_Z_SCORE * standard_error


def _differ_by_colour(first: ClassAppearance, second: ClassAppearance) -> bool:
    """Return whether the nearer median colour identifies the class."""
    first_error = first.measure_confusion(second, first.colours)
    second_error = second.measure_confusion(first, second.colours)
    accuracy = 1 - (first_error + second_error) / 2
    is_significant = _is_significant(accuracy, len(first.objects), len(second.objects))
    return is_significant and accuracy >= _MIN_COLOUR_ACCURACY


def _measure_centroid_accuracy(first: Floats, second: Floats) -> float:
    """Return the balanced leave-one-out accuracy of a nearest-centroid classifier of the rows."""
    scale = np.sqrt((first.var(axis=0) + second.var(axis=0)) / 2) + _MIN_FEATURE_DEVIATION
    accuracy = 0.0
    for rows, other_rows in ((first, second), (second, first)):
        held_out_centroids = (rows.sum(axis=0) - rows) / (len(rows) - 1)
        own_distances, other_distances = (
            np.linalg.norm((rows - centroid) / scale, axis=1)
            for centroid in (held_out_centroids, other_rows.mean(axis=0))
        )
        accuracy += float(np.mean(own_distances < other_distances)) / 2
    return accuracy


def _differ_by_silhouette(first: Floats, second: Floats) -> bool:
    """Return whether one invariant feature, or all features together, identify the class."""
    if min(len(first), len(second)) < 2:
        return False
    differences = first[:, None, :3] - second[:, :3]
    auc = (1 + abs(np.sign(differences).mean(axis=(0, 1)))) / 2
    is_large = abs(np.median(differences, axis=(0, 1))) > _MIN_INVARIANT_DIFFERENCES
    if (is_large & (auc >= _MIN_SILHOUETTE_AUC)).any():
        return True
    if abs(first.mean(axis=0) - second.mean(axis=0)).max() < _MIN_FEATURE_DIFFERENCE:
        return False
    accuracy = _measure_centroid_accuracy(first, second)
    is_significant = _is_significant(accuracy, len(first), len(second))
    return is_significant and accuracy >= _MIN_SILHOUETTE_ACCURACY


def _differ_by_shape(first: ClassAppearance, second: ClassAppearance) -> bool:
    if not first.models.isdisjoint(second.models):
        return False
    if first.proportions is not None and second.proportions is not None:
        proportions = np.array([first.proportions, second.proportions]) + 0.01
        if (proportions.max(axis=0) / proportions.min(axis=0)).max() > _MAX_PROPORTION_RATIO:
            return True
    return _differ_by_silhouette(first.silhouettes, second.silhouettes)


def _find_class_models(dataset: YoloDataset) -> defaultdict[str, set[str]]:
    """Return each class's model digests and part patterns, if `dataset` was rendered."""
    models = defaultdict[str, set[str]](set)
    if provenance := find_provenance(dataset.root):
        with suppress(CorruptManifestError):
            manifest = Manifest.read(provenance.manifest_path.parent, provenance.manifest_path.name)
            for key, entry, class_name in iter_labelled_entries(manifest.scene["objects"]):
                if entry["class"] is not None and (digest := manifest.models.get(entry["model"])):
                    models[class_name].add(digest + key.partition(".parts.")[2])
    return models


def find_colour_pairs(dataset: YoloDataset) -> list[ClassPair]:
    """Return the pairs of classes that have the same shape, and different but close colours."""
    if len(dataset.class_names) < 2:
        return []
    models = _find_class_models(dataset)
    classes = [
        ClassAppearance(class_id, objects, models[dataset.class_names[class_id]])
        for class_id, objects in sample_appearances(dataset).items()
    ]
    return [
        pair
        for pair in combinations(classes, 2)
        if _have_close_colours(*pair) and _differ_by_colour(*pair) and not _differ_by_shape(*pair)
    ]


def _measure_excess_confusion(recipe: Recipe, pairs: Sequence[ClassPair]) -> float:
    """Return the confusion that `recipe` adds to each pair beyond the tolerance, summed."""
    transforms = filter(is_colour_transform, list_transforms(recipe.pipeline))
    colour_recipe = Recipe(recipe.name, replace_transforms(recipe.pipeline, transforms))
    classes = list(dict.fromkeys(entry for pair in pairs for entry in pair))
    colour_row = np.concatenate([entry.colours for entry in classes]).round().astype(np.uint8)[None]
    rngs = map(np.random.default_rng, range(_SIMULATION_COUNT))
    results = np.concatenate([colour_recipe(colour_row, [], rng).image for rng in rngs])
    offsets = np.cumsum([len(entry.colours) for entry in classes[:-1]])
    augmented = dict(zip(classes, np.split(results, offsets, axis=1), strict=True))
    excess = 0.0
    for first, second in pairs:
        before, after = (
            first.measure_confusion(second, first_colours) / 2
            + second.measure_confusion(first, second_colours) / 2
            for first_colours, second_colours in (
                (first.colours, second.colours),
                (augmented[first], augmented[second]),
            )
        )
        excess += max(0.0, after - before * (1 + _RELATIVE_TOLERANCE) - _ABSOLUTE_TOLERANCE)
    return excess


def _search_strength(recipe: Recipe, pairs: Sequence[ClassPair]) -> ColourStrength:
    """Repeatedly narrow the one range that removes the most confusion."""
    strength = ColourStrength()
    excess = _measure_excess_confusion(recipe, pairs)
    while excess:
        candidates = [
            replace(strength, **{axis: round(value * _STRENGTH_STEP, 2)})
            for axis, value in asdict(strength).items()
            if value * _STRENGTH_STEP >= _MIN_STRENGTH
        ]
        excesses = {
            candidate: _measure_excess_confusion(recipe.narrow_colours(candidate), pairs)
            for candidate in candidates
        }
        best = min(excesses, key=excesses.__getitem__, default=None)
        if best is None or excesses[best] > max(0.0, excess - _MIN_IMPROVEMENT):
            break
        strength = best
        excess = excesses[best]
    return strength


def fit_recipe(recipe: Recipe, dataset: YoloDataset, progress: Progress = NULL_PROGRESS) -> Recipe:
    """Return `recipe`, narrowed if it would move one class's colour to another's in `dataset`.

    Only `camera` and `transfer` are narrowed. The result's `colour_strength` says by how much.
    """
    if not recipe.is_default or not (pairs := find_colour_pairs(dataset)):
        return recipe
    strength = _search_strength(recipe, pairs)
    if strength == ColourStrength():
        return recipe
    names = dataset.class_names
    pair_names = [
        f"'{names[first.class_id]}' and '{names[second.class_id]}'" for first, second in pairs
    ]
    if len(pair_names) > _MAX_LISTED_PAIR_COUNT:
        pair_names[_MAX_LISTED_PAIR_COUNT:] = [
            f"{len(pair_names) - _MAX_LISTED_PAIR_COUNT} more pairs"
        ]
    ranges = ", ".join(
        f"{axis.replace('_', ' ')} to {value:.0%}"
        for axis, value in asdict(strength).items()
        if value < 1
    )
    progress.log_message(
        f"Classes that differ only by a close colour: {'; '.join(pair_names)}. To keep them apart, "
        f"the recipe's range is narrowed: {ranges}."
    )
    return recipe.narrow_colours(strength)
