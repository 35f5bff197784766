"""Measures the gaps between synthetic and real images, and suggests scene values to close them.

Sizes and brightness are in stops, which are base-2 logarithms of ratios.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from synth.core.colour import linear_to_srgb, srgb_to_linear
from synth.core.geometry import METRES_PER_UNIT, Floats
from synth.dataset.discovery import match_classes
from synth.dataset.manifest import iter_labelled_entries
from synth.reporting.appearance import Appearance, ColourSamples, apply_exposure, srgb_to_lab
from synth.reporting.statistics import (
    DatasetStatistics,
    Json,
    compute_histogram,
    compute_relative_sizes,
    format_names,
)
from synth.sampling.camera import FIXED_FILL_RANGE, SCATTERED_FILL_RANGE
from synth.scene.schema import Environment

_SIZE_TOLERANCE_STOPS = float(np.log2(1.25))
_CLASS_SIZE_TOLERANCE_STOPS = 1.0
_UNITS_TOLERANCE_STOPS = 0.4
_BRIGHTNESS_TOLERANCE_STOPS = 0.5
_COLOUR_TOLERANCE_LAB = 10  # in addition to the dataset's own spread
_MIN_SAMPLES_FOR_SPREAD = 10
_MIN_MASK_COVERAGE = 0.6
_MAX_SWATCH_COUNT = 24
_MAX_STEP_FRACTION = 0.9  # of the distance from the camera to `look_at`

# Estimates from renders, for values that cannot be measured in the dataset.
_RANDOMISED_REFLECTANCE = 0.28  # the mean of a frame's floor, background and distractors
_SIDE_IRRADIANCE_FRACTION = 0.5  # relative to an upward face


# viewer/comparison.js reads the fields of these four classes.
@dataclass(frozen=True)
class SceneChange:
    key: str
    current: Any
    value: Any


@dataclass(frozen=True)
class Suggestion:
    text: str
    changes: list[SceneChange] = field(default_factory=list)


@dataclass(frozen=True)
class GapFinding:
    topic: str
    text: str
    suggestion: Suggestion | None  # None if there is no gap
    chart: Json


@dataclass(frozen=True)
class Comparison:
    findings: list[GapFinding]
    notes: list[str]  # what was not compared, with the reason


def _round_significant(values: Floats) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def _round_hsv(hsv: Floats) -> list[float]:
    hue, *fractions = hsv.tolist()
    return [round(hue), *(round(min(max(fraction, 0), 1), 2) for fraction in fractions)]


def _iter_class_entries(scene: Json, class_name: str) -> Iterator[tuple[str, Json]]:
    """Yield the key path and content of each entry whose model is labelled `class_name`."""
    for key, entry, label in iter_labelled_entries(scene["objects"]):
        if label == class_name and entry["model"]:
            yield key, entry


def _suggest_without_scene(keys: str) -> Suggestion:
    return Suggestion(
        "This dataset has no synth.json, so its scene is unknown. If it derives from a synth "
        f"render, run the report on that render to get a value for {keys}."
    )


def _suggest_camera_position(
    camera: Json, size_ratio: float, statistics: DatasetStatistics
) -> Suggestion:
    distances_m = np.linalg.norm(statistics.labels["to_camera"], axis=1)
    indices = np.flatnonzero(np.isfinite(distances_m))
    if not len(indices):
        return Suggestion(f"Move camera.position to {1 / size_ratio:.2f} times its distance.")
    item = statistics.get_item(int(statistics.labels["frame_index"][indices[0]]))
    forward = np.array(statistics.dataset.read_record(item)["camera"]["cam_from_world"])[2, :3]
    step_m = float(np.median(distances_m[indices])) * (1 - 1 / size_ratio)
    keys = ["position"]
    if camera["look_at"]:
        target_distance_m = np.linalg.norm(np.subtract(camera["look_at"], camera["position"]))
        if step_m > target_distance_m * _MAX_STEP_FRACTION:  # passing it would reverse the view
            keys.append("look_at")
    changes = []
    for key in keys:
        point = (camera[key] + forward * step_m).round(4) + 0  # adding 0 turns -0.0 into 0.0
        changes.append(SceneChange(f"camera.{key}", camera[key], point.tolist()))
    direction = "closer" if size_ratio > 1 else "back"
    return Suggestion(f"Move the camera {direction} along its optical axis.", changes)


def _get_default_fill(scene: Json) -> tuple[float, float]:
    """Return the `fill` range that gives the same median object size as an unset `fill`."""
    fixed_entries = [entry for entry in scene["objects"] if entry["position"] or entry["slots"]]
    if not scene["environment"] or any(iter_labelled_entries(fixed_entries)):
        return FIXED_FILL_RANGE
    low, high = SCATTERED_FILL_RANGE  # sampled log-uniformly, while an explicit range is uniform
    return low, 2 * (low * high) ** 0.5 - low


def suggest_size(scene: Json, shifts_stops: Floats, statistics: DatasetStatistics) -> Suggestion:
    """Suggest a camera change that scales the smallest and largest objects by `shifts_stops`."""
    camera = scene["camera"]
    ratios = 2.0**shifts_stops
    if camera["position"]:
        if shifts_stops[0] == shifts_stops[1]:
            return _suggest_camera_position(camera, float(ratios[0]), statistics)
        return Suggestion(
            "A fixed camera has a constant distance. Set ranges in the objects' 'position', or "
            "replace camera.position with camera.orbit and a range in 'radius'."
        )
    orbit = camera["orbit"]
    if orbit["radius"]:
        radius = _round_significant((orbit["radius"] / ratios[::-1]).clip(max=10_000))
        change = SceneChange("camera.orbit.radius", orbit["radius"], radius)
    else:
        fill = ((orbit["fill"] or _get_default_fill(scene)) * ratios).clip(0.01, 4)
        change = SceneChange("camera.orbit.fill", orbit["fill"], _round_significant(fill))
    return Suggestion("Change the camera's distance.", [change])


def suggest_units(scene: Json, class_name: str, gap_stops: float) -> Suggestion:
    """Suggest a length unit that scales the class's models by about `gap_stops`."""
    changes = [
        SceneChange(f"{key.partition('.parts.')[0]}.units", entry["units"], units)
        for key, entry in _iter_class_entries(scene, class_name)
        for units, metres in METRES_PER_UNIT.items()
        if abs(np.log2(metres / METRES_PER_UNIT[entry["units"] or "m"]) - gap_stops)
        < _UNITS_TOLERANCE_STOPS
    ]
    text = "Check that the model has the real part's size: `synth inspect` prints it."
    if changes:
        text += " Other units would explain this gap."
    return Suggestion(text, changes)


def _estimate_light_stops(environment: Json | None) -> float:
    """Return the typical brightness of a rendered object relative to its albedo."""
    if not environment:
        return 0.0
    lamp_strength = np.mean(environment["lamp_strength"]) if environment["lamps"][1] else 0.0
    irradiance = float(np.mean(environment["ambient"]) + lamp_strength) * _SIDE_IRRADIANCE_FRACTION
    return float(np.log2(max(irradiance, 0.01)) + np.mean(environment["exposure"]))


def estimate_randomised_stops(real_stops: float) -> float:
    """Return the change in object brightness that `suggest_exposure` causes in a plain scene."""
    return real_stops - float(np.log2(_RANDOMISED_REFLECTANCE))


def suggest_exposure(scene: Json, shifts_stops: Floats, real_stops: float) -> Suggestion:
    """Suggest an exposure that shifts the darkest and brightest frames by `shifts_stops`."""
    if scene["environment"]:
        text = "Change the exposure."
        current = scene["environment"]["exposure"]
        exposure = current + shifts_stops
    else:
        text = "A plain scene's light is fixed. Replace `environment: plain` with this."
        current = None
        default = Environment().model_dump()
        gap_stops = estimate_randomised_stops(real_stops) - _estimate_light_stops(default)
        exposure = np.add(default["exposure"], gap_stops)
    value = (exposure.clip(-10, 10).round(1) + 0).tolist()
    return Suggestion(text, [SceneChange("environment.exposure", current, value)])


def suggest_background(scene: Json, real: ColourSamples, exposure_stops: float) -> Suggestion:
    colour = ColourSamples(apply_exposure(real.typical_srgb, -exposure_stops)[None])
    text = (
        "List background photos, without your parts, in `environment.photos`, or add the "
        "workbench's model under `objects`, with no class and with "
        f"`material: {{hsv: {_round_hsv(colour.typical_hsv)}}}`. "
        "If the light causes the colour cast, set the real camera's white balance."
    )
    if not scene["environment"]:
        text = f"Remove `environment: plain`, whose background is white. {text}"
    return Suggestion(text)


def suggest_colour(
    scene: Json,
    class_name: str,
    synthetic: ColourSamples,
    real: ColourSamples,
    needs_jitter: bool,
    exposure_stops: float,
) -> Suggestion:
    """Suggest the material that matches `real` after the exposure changes by `exposure_stops`."""
    changes = []
    overrides_model_colours = False
    for key, entry in _iter_class_entries(scene, class_name):
        material = entry["material"]
        hue, saturation, value = real.typical_hsv
        gain = 2.0**exposure_stops
        if np.shape(material["hsv"]) == (3,):  # one colour, not a list or `any`
            # The renders show how the scene's light changes the configured value and saturation.
            values = [synthetic.typical_hsv[2], material["hsv"][2]]
            rendered_value, configured_value = srgb_to_linear(values).clip(min=0.005)
            gain *= rendered_value / configured_value
            saturation += material["hsv"][1] - synthetic.typical_hsv[1]
        else:
            gain *= 2 ** _estimate_light_stops(scene["environment"])
            overrides_model_colours |= not material["hsv"]
        value = linear_to_srgb(srgb_to_linear(value) / gain)
        hsv = _round_hsv(np.array([hue, saturation, value]))
        changes.append(SceneChange(f"{key}.material.hsv", material["hsv"], hsv))
        if needs_jitter:
            current = material["jitter"] if material["hsv"] else None
            changes.append(SceneChange(f"{key}.material.jitter", current, _round_hsv(real.jitter)))
    text = "Vary the colour." if needs_jitter else "Change the colour."
    if overrides_model_colours:
        text += " This overrides the model file's colours and textures."
    if needs_jitter and not scene["environment"]:
        text += " Remove `environment: plain`, which disables jitter."
    return Suggestion(text, changes)


def _compute_shifts(synthetic: Floats, real: Floats, tolerance: float) -> Floats:
    """Return the shifts of the lower and upper bounds of `synthetic` that make it cover `real`.

    If the medians differ, both bounds shift equally. Otherwise each only extends outwards.
    """
    percentiles = [10, 50, 90]
    low, median, high = np.percentile(real, percentiles) - np.percentile(synthetic, percentiles)
    if abs(median) > tolerance:
        return np.array([median, median])
    if min(len(synthetic), len(real)) < _MIN_SAMPLES_FOR_SPREAD:
        return np.zeros(2)
    return np.array([low if low < -tolerance else 0.0, high if high > tolerance else 0.0])


def _build_size_chart(synthetic_stops: Floats, real_stops: Floats) -> Json:
    counts = [compute_histogram(size=stops) for stops in (synthetic_stops, real_stops)]
    return {"axis": "size", "counts": counts}


def _compare_sizes(
    synthetic: DatasetStatistics,
    real: DatasetStatistics,
    class_pairs: dict[str, tuple[int, int]],
    scene: Json | None,
) -> Iterator[GapFinding]:
    """Yield the overall size finding, then one for each class that deviates from the others."""
    synthetic_labels = synthetic.split_by_class(synthetic.labels)
    real_labels = real.split_by_class(real.labels)
    synthetic_stops = {}
    real_stops = {}
    for name, (synthetic_id, real_id) in class_pairs.items():
        synthetic_stops[name] = np.log2(compute_relative_sizes(synthetic_labels[synthetic_id]))
        real_stops[name] = np.log2(compute_relative_sizes(real_labels[real_id]))
    # Each class is normalised by its median, so that different class frequencies are not a gap.
    medians = {name: np.median(stops) for name, stops in synthetic_stops.items()}
    synthetic_offsets = np.concatenate([synthetic_stops[name] - medians[name] for name in medians])
    real_offsets = np.concatenate([real_stops[name] - medians[name] for name in medians])
    shifts = _compute_shifts(synthetic_offsets, real_offsets, _SIZE_TOLERANCE_STOPS)
    ratio = 2 ** np.median(real_offsets)
    text = f"Objects in the photos are {ratio:.2f} times as large as in the dataset."
    if shifts[0] != shifts[1]:
        text += " Their size range exceeds the dataset's."
    suggestion = None
    if shifts.any():
        keys = "camera.orbit.radius, camera.orbit.fill or camera.position"
        suggestion = (
            suggest_size(scene, shifts, synthetic) if scene else _suggest_without_scene(keys)
        )
    chart = _build_size_chart(
        np.concatenate([*synthetic_stops.values()]), np.concatenate([*real_stops.values()])
    )
    yield GapFinding("Object size", text, suggestion, chart)

    gaps = {name: np.median(real_stops[name]) - medians[name] for name in medians}
    median_gap = np.median(list(gaps.values()))
    for name, gap in gaps.items():
        if abs(gap - median_gap) > _CLASS_SIZE_TOLERANCE_STOPS:
            yield GapFinding(
                f"Size of {name}",
                f"It is {2**gap:.2f} times as large in the photos; the median over all classes "
                f"is {2**median_gap:.2f}.",
                suggest_units(scene, name, gap - median_gap)
                if scene
                else _suggest_without_scene("units"),
                _build_size_chart(synthetic_stops[name], real_stops[name]),
            )


def _compare_brightness(
    synthetic_stops: Floats, real_stops: Floats, shifts: Floats, scene: Json | None
) -> GapFinding:
    real_median = float(np.median(real_stops))
    gap = real_median - np.median(synthetic_stops)
    text = f"The photos are {abs(gap):.1f} stops {'brighter' if gap > 0 else 'darker'}."
    if shifts[0] != shifts[1]:
        text += " Their brightness range exceeds the dataset's."
    suggestion = None
    if shifts.any():
        suggestion = (
            suggest_exposure(scene, shifts, real_median)
            if scene
            else _suggest_without_scene("environment.exposure")
        )
    counts = [compute_histogram(brightness=stops) for stops in (synthetic_stops, real_stops)]
    return GapFinding("Brightness", text, suggestion, {"axis": "brightness", "counts": counts})


def _build_swatches(synthetic: ColourSamples, real: ColourSamples) -> Json:
    """Return two rows of hex colours: the typical colour, then samples from dark to light."""
    rows = []
    for samples in (synthetic, real):
        srgb = samples.srgb[np.argsort(srgb_to_lab(samples.srgb)[:, 0])]
        indices = np.linspace(0, len(srgb) - 1, min(len(srgb), _MAX_SWATCH_COUNT)).astype(int)
        levels = np.rint(np.vstack([samples.typical_srgb, srgb[indices]]) * 255).astype(np.uint8)
        rows.append(["#" + rgb.tobytes().hex() for rgb in levels])
    return {"swatches": rows}


def _compute_lab_difference(
    synthetic: ColourSamples, real: ColourSamples, exposure_stops: float
) -> Floats:
    """Return the `(1, 3)` CIELAB difference of the typical colours after the exposure change."""
    exposed_srgb = apply_exposure(synthetic.typical_srgb, exposure_stops)
    return srgb_to_lab(real.typical_srgb) - srgb_to_lab(exposed_srgb)


def _compare_backgrounds(
    synthetic: ColourSamples, real: ColourSamples, exposure_stops: float, scene: Json | None
) -> GapFinding:
    gap = float(np.hypot(*_compute_lab_difference(synthetic, real, exposure_stops)[0, 1:]))
    text = f"The frames' median colours are {gap:.0f} CIELAB units apart, ignoring lightness."
    suggestion = None
    if gap > _COLOUR_TOLERANCE_LAB + synthetic.chroma_spread:
        suggestion = (
            suggest_background(scene, real, exposure_stops)
            if scene
            else _suggest_without_scene("environment.photos")
        )
    return GapFinding("Overall colour", text, suggestion, _build_swatches(synthetic, real))


def _compare_colours(
    class_name: str,
    synthetic: ColourSamples,
    real: ColourSamples,
    exposure_stops: float,
    scene: Json | None,
) -> GapFinding:
    gap = float(np.linalg.norm(_compute_lab_difference(synthetic, real, exposure_stops)))
    text = f"The typical colours are {gap:.0f} CIELAB units apart"
    text += ", after matching the brightness." if exposure_stops else "."
    tolerance = _COLOUR_TOLERANCE_LAB + synthetic.chroma_spread
    needs_jitter = len(real.srgb) >= _MIN_SAMPLES_FOR_SPREAD and real.chroma_spread > tolerance
    if needs_jitter:
        text += " The photos have a wider range of colours."
    suggestion = None
    if needs_jitter or gap > tolerance:
        suggestion = (
            suggest_colour(scene, class_name, synthetic, real, needs_jitter, exposure_stops)
            if scene
            else _suggest_without_scene("material.hsv")
        )
    return GapFinding(f"Colour of {class_name}", text, suggestion, _build_swatches(synthetic, real))


def _pair_classes(
    synthetic: Appearance, real: Appearance
) -> tuple[dict[str, tuple[int, int]], list[str]]:
    """Return `(synthetic_id, real_id)` by shared class name, and the unmatched real classes."""
    synthetic_names = synthetic.statistics.dataset.class_names
    real_names = real.statistics.dataset.class_names
    synthetic_ids = match_classes(real_names, synthetic_names)
    pairs = {}
    unmatched_names = []
    for real_id in sorted(real.classes):
        synthetic_id = synthetic_ids[real_id]
        if synthetic_id is not None and synthetic_id in synthetic.classes:
            pairs[synthetic_names[synthetic_id]] = synthetic_id, real_id
        else:
            unmatched_names.append(real_names[real_id])
    return dict(sorted(pairs.items(), key=lambda item: item[1])), unmatched_names


def compare_appearances(synthetic: Appearance, real: Appearance, scene: Json | None) -> Comparison:
    """Compare size, brightness and colour. `scene` is the dataset's resolved scene, if known."""
    class_pairs, unmatched_names = _pair_classes(synthetic, real)
    findings: list[GapFinding] = []
    if class_pairs:
        findings += _compare_sizes(synthetic.statistics, real.statistics, class_pairs, scene)
    shifts = _compute_shifts(synthetic.stops, real.stops, _BRIGHTNESS_TOLERANCE_STOPS)
    findings.append(_compare_brightness(synthetic.stops, real.stops, shifts, scene))
    exposure_stops = float(shifts.mean())
    if shifts.any() and scene and not scene["environment"]:
        # A plain scene's white background raises the brightness of frames, but not of objects.
        exposure_stops = estimate_randomised_stops(float(np.median(real.stops)))
    findings.append(
        _compare_backgrounds(synthetic.background, real.background, exposure_stops, scene)
    )
    thin_names = []
    for name, (synthetic_id, real_id) in class_pairs.items():
        if synthetic.mask_coverage[synthetic_id] < _MIN_MASK_COVERAGE:
            thin_names.append(name)
        else:
            colours = synthetic.classes[synthetic_id], real.classes[real_id]
            findings.append(_compare_colours(name, *colours, exposure_stops, scene))
    notes = []
    if not real.classes:
        notes.append("The photos have no labels. Label some to compare object size and colour.")
    if unmatched_names:
        notes.append(f"Not compared, as the dataset lacks them: {format_names(unmatched_names)}.")
    if thin_names:
        notes.append(f"Too thin or hollow to measure colour in a box: {format_names(thin_names)}.")
    return Comparison(findings, notes)
