"""Collision-free poses for sibling entries that have `position` ranges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.random import Generator

from synth.core.geometry import (
    Bools,
    Floats,
    Ints,
    compute_bounds,
    make_euler_rotation,
    make_translation,
)
from synth.sampling.object_group import ObjectGroup, collect_vertices
from synth.sampling.shape_analysis import compute_rigid_body
from synth.scene.schema import Entry

_MAX_FAILURES_PER_ENTRY = 8
_SHUFFLE_SWEEPS = 3
_MIN_THICKNESS = 1e-4  # of a box's diagonal
_CONTACT_TOLERANCE = 1e-6  # of a box's diagonal, so that float32 models can fill a range exactly


def _find_free_position(blocked: Floats, span: Floats, start: Floats) -> list[float] | None:
    """Return the first position from `start` that is in no blocked box, or None if there is none.

    Args:
        blocked: Open boxes of shape `(n, 2, axis_count)`.
        span: The lowest and highest allowed position, of shape `(2, axis_count)`.
        start: Where the sweep begins. The first axis varies fastest.
    """
    coordinate = start[-1]
    while coordinate <= span[1, -1]:
        crossing = blocked[(blocked[:, 0, -1] < coordinate) & (coordinate < blocked[:, 1, -1])]
        if not len(crossing):
            return [*start[:-1], coordinate]
        if len(start) > 1 and (
            position := _find_free_position(crossing[..., :-1], span[:, :-1], start[:-1])
        ):
            return [*position, coordinate]
        coordinate = crossing[:, 1, -1].min()
        start = span[0]
    return None


@dataclass(frozen=True)
class PackingProblem:
    """Boxes that must not overlap. Methods return `(n, 3)` positions, with NaN if unplaced."""

    bounds: Floats  # (n, 2, 3), relative to each box's position
    spans: Floats  # (n, 2, 3): the lowest and highest position; equal for a fixed box
    entry_ids: Ints  # equal for the copies of one scene entry

    @property
    def is_fixed(self) -> Bools:
        return np.asarray((self.spans[:, 0] == self.spans[:, 1]).all(axis=1))

    def remove_overlapping(self, positions: Floats) -> Floats:
        """Return `positions` without the boxes that overlap a fixed or an earlier box."""
        valid = self._place_fixed()
        for index in np.flatnonzero(~self.is_fixed).tolist():
            blocked = self._compute_blocked(index, valid)
            position = positions[index]
            if not ((blocked[:, 0] < position) & (position < blocked[:, 1])).all(axis=1).any():
                valid[index] = position
        return valid

    def fill_gaps(self, positions: Floats, rng: Generator) -> Floats:
        """Insert unplaced boxes between the others, until one does not fit."""
        positions = positions.copy()
        for index in np.flatnonzero(np.isnan(positions[:, 0])).tolist():
            if not self._insert(index, positions, rng.uniform(*self.spans[index])):
                break
        return positions

    def pack(self, is_required: Bools, rng: Generator) -> Floats:
        """Pack by first-fit decreasing from a random corner, then spread over any free space."""
        signs = rng.choice([-1.0, 1.0], 3)
        mirrored = replace(
            self, bounds=np.sort(self.bounds * signs, 1), spans=np.sort(self.spans * signs, 1)
        )
        positions = mirrored._pack_from_low_corner(is_required) * signs
        movable_indices = np.flatnonzero(~self.is_fixed & ~np.isnan(positions[:, 0]))
        for _ in range(_SHUFFLE_SWEEPS):
            for index in rng.permutation(movable_indices).tolist():
                self._resample(index, positions, rng)
        return np.asarray(positions)

    def _place_fixed(self) -> Floats:
        return np.where(self.is_fixed[:, None], self.spans[:, 0], np.nan)

    def _compute_blocked(self, index: int, positions: Floats) -> Floats:
        """Return the `(m, 2, 3)` open boxes in which box `index` would overlap a placed one.

        An overlap with another entry that no position avoids, as of a part in a tray, is allowed.
        """
        bounds, span = self.bounds[index], self.spans[index]
        tolerance = _CONTACT_TOLERANCE * np.linalg.norm(bounds[1] - bounds[0])
        offsets = self.bounds - bounds[::-1] + [[tolerance], [-tolerance]]
        always_blocked = offsets + self.spans[:, ::-1]
        covers_span = (always_blocked[:, 0] < span[0]) & (span[1] < always_blocked[:, 1])
        is_unavoidable = covers_span.all(axis=1) & (self.entry_ids != self.entry_ids[index])
        is_obstacle = ~np.isnan(positions[:, 0]) & ~is_unavoidable
        is_obstacle[index] = False
        blocked = offsets + positions[:, None]
        fixed_blocked = blocked[is_obstacle & self.is_fixed]
        if len(fixed_blocked) > 1 and not _find_free_position(fixed_blocked, span, span[0]):
            is_obstacle &= ~self.is_fixed
        return np.asarray(blocked[is_obstacle])

    def _insert(self, index: int, positions: Floats, start: Floats) -> bool:
        """Set `positions[index]` to a free position, from `start` if possible. False if none."""
        blocked, span = self._compute_blocked(index, positions), self.spans[index]
        position = _find_free_position(blocked, span, start)
        position = position or _find_free_position(blocked, span, span[0])
        if position:
            positions[index] = position
        return bool(position)

    def _pack_from_low_corner(self, is_required: Bools) -> Floats:
        positions = self._place_fixed()
        volumes = np.ptp(self.bounds, axis=1).prod(axis=1)
        order = np.lexsort((-volumes, ~is_required))
        starts: dict[int, Floats] = {}  # resuming each entry's sweep keeps large counts fast
        failure_counts = Counter[int]()
        for index in order[~self.is_fixed[order]]:
            entry_id = self.entry_ids[index]
            if failure_counts[entry_id] >= _MAX_FAILURES_PER_ENTRY:
                continue
            if self._insert(index, positions, starts.get(entry_id, self.spans[index, 0])):
                starts[entry_id] = positions[index]
            else:
                failure_counts[entry_id] += 1
        return positions

    def _resample(self, index: int, positions: Floats, rng: Generator) -> None:
        """Move a box along each axis, uniformly within its free interval (a Gibbs step)."""
        blocked, position = self._compute_blocked(index, positions), positions[index]
        for axis in range(3):
            is_inside = (blocked[:, 0] < position) & (position < blocked[:, 1])
            is_inside[:, axis] = True
            intervals = blocked[is_inside.all(axis=1), :, axis]
            is_below = intervals.mean(axis=1) < position[axis]
            low = intervals[is_below, 1].max(initial=self.spans[index, 0, axis])
            high = intervals[~is_below, 0].min(initial=self.spans[index, 1, axis])
            if low < high:
                position[axis] = rng.uniform(low, high)


def compute_collision_bounds(points: Floats) -> Floats:
    """Return `(2, 3)` bounds, thickened so that two coplanar sheets count as overlapping."""
    low, high = compute_bounds(points)
    return np.array([low, np.maximum(high, low + _MIN_THICKNESS * np.linalg.norm(high - low))])


@dataclass(frozen=True)
class PosedCopy:
    """One copy of an entry, with its pose in the parent's frame."""

    key: str
    entry: Entry
    body: ObjectGroup  # in the entry's own frame
    is_required: bool  # within the minimum of `count`
    rotation: Floats  # 4x4
    position: Floats

    @cached_property
    def group(self) -> ObjectGroup:
        return self.body.apply_transform(make_translation(self.position) @ self.rotation)

    @property
    def is_collider(self) -> bool:
        """False for a single piece of scenery, which may be a table or a whole room."""
        return bool(self.body.instances) or self.entry.count_range[1] > 1

    @property
    def span(self) -> Floats:
        """The `(2, 3)` lowest and highest position that it may be moved to."""
        if self.entry.position and not self.entry.slots:
            return np.transpose(self.entry.position)
        return np.array([self.position, self.position])


def _build_problem(copies: Sequence[PosedCopy]) -> PackingProblem:
    bounds = [
        compute_collision_bounds(collect_vertices(copy.body.placements) @ copy.rotation[:3, :3].T)
        for copy in copies
    ]
    _, entry_ids = np.unique([copy.key for copy in copies], return_inverse=True)
    return PackingProblem(np.array(bounds), np.array([copy.span for copy in copies]), entry_ids)


def _find_densest_rotation(copy: PosedCopy) -> Floats | None:
    """Return the rotation that fits the most copies in a grid, or None if there is no choice."""
    ranges, span = copy.entry.rotation, np.ptp(copy.span, axis=0)
    if not (ranges and np.ptp(ranges, axis=1).any() and span.any()):
        return None
    points = compute_rigid_body(copy.body.placements).points

    def rank_rotation(rotation: Floats) -> tuple[float, float]:
        size = np.ptp(compute_collision_bounds(points @ rotation[:3, :3].T), axis=0)
        return float(np.floor(span / size + 1.000001).prod()), float(-size.prod())

    angles_deg = [
        np.unique([low, *(np.ceil(low / 90) * 90 + np.array([0, 90])).clip(max=high)])
        for low, high in ranges
    ]
    return max(
        (make_euler_rotation(np.radians(xyz)) for xyz in product(*angles_deg)), key=rank_rotation
    )


def _align_rotations(copies: Sequence[PosedCopy]) -> list[PosedCopy]:
    """Give all copies of each entry the rotation in its ranges that packs most densely."""
    copy_by_key = {copy.key: copy for copy in copies}
    rotations = {key: _find_densest_rotation(copy) for key, copy in copy_by_key.items()}
    return [
        copy if (rotation := rotations[copy.key]) is None else replace(copy, rotation=rotation)
        for copy in copies
    ]


def resolve_overlaps(copies: Sequence[PosedCopy], rng: Generator) -> list[PosedCopy | None]:
    """Return the copies moved apart within their ranges, with None for each that does not fit.

    Tries in turn, until all fit: moving only the copies that overlap, packing all of them, and
    packing them with aligned rotations. Leaves `rng` unchanged if no copy has to move.
    """
    problem = _build_problem(copies)
    is_required = np.array([copy.is_required for copy in copies])

    def count_unplaced(positions: Floats) -> tuple[int, int]:
        is_unplaced = np.isnan(positions[:, 0])
        return int((is_unplaced & is_required).sum()), int(is_unplaced.sum())

    positions = problem.remove_overlapping(np.array([copy.position for copy in copies]))
    positions = problem.fill_gaps(positions, rng)
    for should_align in (False, True):
        if not any(count_unplaced(positions)):
            break
        candidates = _align_rotations(copies) if should_align else copies
        packed = (_build_problem(candidates) if should_align else problem).pack(is_required, rng)
        if count_unplaced(packed) < count_unplaced(positions):
            copies, positions = candidates, packed
    return [
        None if np.isnan(position[0]) else replace(copy, position=position)
        for copy, position in zip(copies, positions, strict=True)
    ]
