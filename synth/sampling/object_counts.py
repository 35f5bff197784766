"""Class statistics, and instance counts for the scattered entries that have no `count`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from synth.cad.model import Model
from synth.sampling.camera import estimate_scattered_fill
from synth.sampling.object_group import ObjectGroup
from synth.sampling.objects import ObjectSampler
from synth.sampling.shape_analysis import ShapeDescriptor, ShapeIndex, compute_rigid_body
from synth.scene.schema import MAX_COPIES, Environment, Scene, iter_entries

_SINGLE_COPY_OVERRIDES = {"position": None, "slots": None, "count": None, "chance": 1.0}
_TRIANGLE_BUDGET = 4_000_000  # per frame
_MAX_EXTRA_OBJECTS = 20
# An object's fill is the fraction of the frame's shorter side that it spans.
_MAX_COVERAGE = 0.6  # the sum of the squared fills
_MIN_USEFUL_FILL = 0.03  # a detector cannot learn from smaller objects


@dataclass(frozen=True)
class ClassStatistics:
    """The sizes and shapes of a scene's objects. Dictionaries are indexed by entry key."""

    radius_m: float  # the median over the labelled shapes
    shape_index: ShapeIndex
    radii_m: dict[str, float]
    budget_fractions: dict[str, float]  # of a frame's limit on triangles or on placements


_statistics_cache: dict[tuple[object, ...], ClassStatistics] = {}


def _compute_budget_fraction(group: ObjectGroup) -> float:
    triangle_count = sum(len(placement.mesh.triangles) for placement in group.placements)
    return max(triangle_count / _TRIANGLE_BUDGET, len(group.placements) / MAX_COPIES)


def _measure_classes(scene: Scene, models: Mapping[str, Model]) -> ClassStatistics:
    # Each entry is built once at the top level, so that no `chance` or `one_of` omits a class.
    keys, entries = zip(*iter_entries(scene.objects), strict=True)
    entries = tuple(entry.model_copy(update=_SINGLE_COPY_OVERRIDES) for entry in entries)
    rng = np.random.default_rng(0)
    sampler = ObjectSampler(scene.model_copy(update={"objects": entries}), models, rng, rng)
    groups = {keys[copy.entry_index]: copy.group for copy in sampler.sample_objects()[1]}
    shapes = {}
    for group in groups.values():
        placements_by_id = group.group_by_pass_id()
        for instance in group.instances:
            placements = placements_by_id[instance.pass_id]
            mesh_names = [placement.mesh.name for placement in placements]
            shapes[instance.class_id, *mesh_names] = placements
    radii_m = [compute_rigid_body(placements).radius for placements in shapes.values()]
    return ClassStatistics(
        float(np.median(radii_m or [0.1])),
        ShapeIndex([*map(ShapeDescriptor.from_placements, shapes.values())]),
        {key: compute_rigid_body(group.placements).radius for key, group in groups.items()},
        {key: _compute_budget_fraction(group) for key, group in groups.items()},
    )


def compute_class_statistics(scene: Scene, models: Mapping[str, Model]) -> ClassStatistics:
    """Return the statistics of the scene's objects, which are cached by content."""
    key = scene.model_dump_json(include={"objects"}), *(model.digest for model in models.values())
    if key not in _statistics_cache:
        _statistics_cache[key] = _measure_classes(scene, models)
    return _statistics_cache[key]


def _allocate_counts(
    fills: dict[int, float], costs: dict[int, float], max_count: int
) -> Counter[int]:
    """Allocate a copy to the first entry of `fills`, and then round-robin within the budgets."""
    first, *others = fills
    min_fill = min(_MIN_USEFUL_FILL, fills[first] / 2)
    counts = Counter([first])
    coverage = 0.0
    cost = costs[first]
    for index in [index for index in (*others, first) if fills[index] >= min_fill] * max_count:
        fits = coverage + fills[index] ** 2 <= _MAX_COVERAGE and cost + costs[index] <= 1
        if fits and counts.total() < max_count:
            counts[index] += 1
            coverage += fills[index] ** 2
            cost += costs[index]
    return counts


def sample_object_counts(
    scene: Scene,
    environment: Environment,
    models: Mapping[str, Model],
    frame_index: int,
    rng: Generator,
) -> tuple[Scene, int | None]:
    """Return `scene` with every `count` set, and the index of the entry to frame, if any."""
    entries = list(scene.objects)
    indices = [
        index
        for index, entry in enumerate(entries)
        if entry.is_scattered and entry.has_class and not entry.count
    ]
    if not indices:
        return scene, None
    indices = rng.permutation(indices).tolist()
    statistics = compute_class_statistics(scene, models)
    keys = {index: f"objects[{index}]" for index in indices}
    radii = {index: statistics.radii_m.get(key, statistics.radius_m) for index, key in keys.items()}
    costs = {index: statistics.budget_fractions.get(key, 0) for index, key in keys.items()}
    # A free camera adapts its distance to one class, so the frame omits much larger classes.
    can_zoom = not (scene.camera.position or scene.camera.orbit.radius)
    can_zoom &= len(indices) == sum(entry.has_class for entry in entries)
    framed_radius = radii[indices[0]] if can_zoom else statistics.radius_m
    framed_fill = estimate_scattered_fill(scene, framed_radius, frame_index)
    fills = {index: framed_fill * radius / framed_radius for index, radius in radii.items()}
    capacity = min(_MAX_COVERAGE / framed_fill**2, _MAX_EXTRA_OBJECTS)
    max_count = int(1 + capacity * rng.uniform(0.5, 1))
    if not can_zoom:  # no other frame shows a small class larger, so it must not be omitted
        fills = {index: max(fill, _MIN_USEFUL_FILL) for index, fill in fills.items()}
    is_empty = rng.random() < environment.empty
    counts = Counter[int]() if is_empty else _allocate_counts(fills, costs, max_count)
    for index in indices:
        entries[index] = entries[index].model_copy(update={"count": (counts[index],) * 2})
    return scene.model_copy(update={"objects": entries}), indices[0] if can_zoom else None
