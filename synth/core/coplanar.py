"""Separates coplanar faces that overlap, as those of flush or unmerged bodies do.

In a ray tracer such faces shadow each other, and either may be hit. Of two that overlap, the larger
is moved into its body by a small gap. The smaller, such as an insert, is then the visible one, and
the outline of the model stays where it was.

The unit of work is the patch: a connected planar region, which mesh repair has labelled.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from synth.core.assembly import (
    VERTEX_ARRAYS,
    Shape,
    ShapeInstances,
    compute_area_vectors,
    compute_cofactors,
    compute_norms,
    compute_start_indices,
    normalise_vectors,
    select_triangles,
)
from synth.core.geometry import Array, Bools, Floats, Ints

_GAP_RATIO = 1e-4  # of the model's size
_MIN_GAP_RATIO = 1e-5  # about 100 float32 steps
_MAX_GAP_M = 2e-5  # below the thickness of sheet metal
_TOLERANCE_RATIO = 0.25  # of the gap: faces closer than this are coplanar
_NORMAL_CELL_SIZE = 0.0037
_SIGN_DIRECTION = np.array([0.5377, 0.6123, 0.5796])  # perpendicular to no common normal
# These bound the time for a large assembly, of which only the largest patches are examined.
_MAX_PATCH_COUNT = 100_000
_MAX_TESTED_TRIANGLES = 1_000_000
_MAX_TRIANGLE_PAIRS = 5_000_000
_MAX_PATCH_PAIRS = 50_000_000
_CHUNK_PAIR_COUNT = 500_000


def compute_gap(size: float, has_unit: bool) -> float:
    """Return the separation for a model whose longest side is `size`, in metres if `has_unit`."""
    gap = _GAP_RATIO * size
    return min(gap, max(_MAX_GAP_M, _MIN_GAP_RATIO * size)) if has_unit else gap


def _expand_ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Return the index of each element's range, and the elements of all the ranges."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]


@dataclass(frozen=True)
class _Patches:
    """Patches of all instances, by descending area. Every array has one row for each."""

    instance_indices: Ints
    labels: Ints  # the value in its shape's "patches"
    areas: Floats
    normals: Floats
    points: Floats  # one on its plane
    bounds: Floats  # (n, 2, 3)
    is_two_sided: Bools
    triangle_starts: Ints  # into `local_corners`
    triangle_counts: Ints
    local_corners: Floats  # (t, 3, 3): the triangles of all the patches, in their shapes' frames


def _collect_patches(shapes: Sequence[Shape], instances: ShapeInstances) -> _Patches:
    """Return the largest patches of all the instances."""
    vertex_starts, triangle_starts = (
        compute_start_indices(shapes, name) for name in ("vertices", "triangles")
    )
    owners = np.repeat(np.arange(len(shapes)), np.diff(triangle_starts))
    vertices, triangles, labels, is_two_sided = (
        np.concatenate([shape[name] for shape in shapes])
        for name in ("vertices", "triangles", "patches", "is_two_sided")
    )
    triangles += vertex_starts.astype(np.int32)[owners, None]
    first_triangles = labels + triangle_starts[owners]
    scales = np.zeros(len(shapes))
    np.maximum.at(
        scales, instances.shapes, compute_norms(instances.matrices[:, :3, :3].mT).max(axis=1)
    )
    scales /= scales.max()
    triangle_areas = compute_norms(compute_area_vectors(vertices, triangles)) * scales[owners] ** 2
    areas = np.bincount(first_triangles, triangle_areas, len(triangles))
    selected = np.flatnonzero(areas)
    if len(selected) > _MAX_PATCH_COUNT:
        selected = selected[np.argpartition(-areas[selected], _MAX_PATCH_COUNT)[:_MAX_PATCH_COUNT]]
    selected = selected[np.argsort(-areas[selected], kind="stable")]
    instance_counts = np.bincount(instances.shapes, minlength=len(shapes))
    selected = np.sort(selected[np.cumsum(instance_counts[owners[selected]]) <= _MAX_PATCH_COUNT])

    is_selected = np.zeros(len(triangles), bool)
    is_selected[selected] = True
    members = np.flatnonzero(is_selected[first_triangles])
    members = members[np.argsort(first_triangles[members], kind="stable")]
    starts = np.searchsorted(first_triangles[members], selected)
    corners = vertices.take(triangles.take(members, axis=0), axis=0).astype(float)
    a, b, c = corners.swapaxes(0, 1)
    area_vectors = np.add.reduceat(np.cross(b - a, c - a), starts)
    low = np.minimum.reduceat(np.minimum(np.minimum(a, b), c), starts)
    high = np.maximum.reduceat(np.maximum(np.maximum(a, b), c), starts)

    shape_indices = owners[selected]
    instance_starts = np.cumsum(instance_counts) - instance_counts
    rows, positions = _expand_ranges(instance_starts[shape_indices], instance_counts[shape_indices])
    instance_indices = np.argsort(instances.shapes, kind="stable")[positions]
    # A mirrored instance's triangles are reversed when it is placed.
    normal_matrices = compute_cofactors(instances.matrices)
    normal_matrices[np.linalg.det(instances.matrices) < 0] *= -1
    area_vectors = np.matvec(normal_matrices[instance_indices], area_vectors[rows])
    order = np.argsort(-compute_norms(area_vectors), kind="stable")
    rows, instance_indices, area_vectors = rows[order], instance_indices[order], area_vectors[order]
    linear, offsets = (
        instances.matrices[instance_indices, :3, :3],
        instances.matrices[instance_indices, :3, 3],
    )
    centres = np.matvec(linear, (low + high)[rows] / 2) + offsets
    half_sizes = np.matvec(abs(linear), (high - low)[rows] / 2)
    return _Patches(
        instance_indices=instance_indices,
        labels=labels[selected][rows],
        areas=compute_norms(area_vectors) / 2,
        normals=normalise_vectors(area_vectors),
        points=np.matvec(linear, corners[starts[rows]].mean(axis=1)) + offsets,
        bounds=np.stack([centres - half_sizes, centres + half_sizes], axis=1),
        is_two_sided=is_two_sided[selected][rows],
        triangle_starts=starts[rows],
        triangle_counts=np.diff(starts, append=len(members))[rows],
        local_corners=corners,
    )


def _separate_groups(groups: Ints, intervals: Floats) -> Floats:
    """Shift `(n, 2)` intervals so that those of different groups never intersect."""
    return np.asarray(intervals + groups[:, None] * 2 * np.ptp(intervals))


def _group_by_plane(patches: _Patches, tolerance: float) -> Ints:
    """Return a group for each patch, which it shares with those that may be on its plane."""
    normals = patches.normals * np.where(patches.normals @ _SIGN_DIRECTION < 0, -1, 1)[:, None]
    cells = np.floor(normals / _NORMAL_CELL_SIZE + 0.41).astype(np.int64) @ [1, 2**10, 2**20]
    _, largest, groups = np.unique(cells, return_index=True, return_inverse=True)
    references = normals[largest[groups]]
    distances = np.vecdot(references, patches.points)
    diameters = compute_norms(patches.bounds[:, 1] - patches.bounds[:, 0])
    margins = compute_norms(normals - references) * diameters + tolerance / 2
    intervals = _separate_groups(groups, distances[:, None] + margins[:, None] * [-1, 1])
    order = np.argsort(intervals[:, 0])
    starts_group = intervals[order[1:], 0] > np.maximum.accumulate(intervals[order[:-1], 1])
    groups[order] = np.r_[0, np.cumsum(starts_group)]
    return np.asarray(groups)


class _SweepAndPrune:
    """Sweep and prune: the pairs of `(n, 2, 3)` boxes in one group that intersect.

    The costliest groups are skipped, so that at most `max_pair_count` pairs are examined.
    """

    def __init__(self, bounds: Floats, groups: Ints, max_pair_count: int) -> None:
        self._bounds = bounds
        orders, counts = [], []
        for axis in range(3):
            intervals = _separate_groups(groups, bounds[:, :, axis])
            orders.append(order := np.argsort(intervals[:, 0]))
            ends = np.searchsorted(intervals[order, 0], intervals[order, 1], "right")
            counts.append(ends - np.arange(1, len(order) + 1))
        sorted_groups = np.sort(groups)
        costs = np.array([np.bincount(sorted_groups, axis_counts) for axis_counts in counts])
        by_cost = np.argsort(costs.min(axis=0))
        self.is_skipped = np.zeros(len(by_cost), bool)  # by group
        self.is_skipped[by_cost] = np.cumsum(costs.min(axis=0)[by_cost]) > max_pair_count
        best_axes = costs.argmin(axis=0)[sorted_groups]
        self._order = np.choose(best_axes, orders)
        self._counts = np.where(self.is_skipped[sorted_groups], 0, np.choose(best_axes, counts))

    def iter_pairs(self) -> Iterator[Ints]:
        """Yield `(2, n)` indices, with the lower of each pair first."""
        chunk_of_row = np.cumsum(self._counts) // _CHUNK_PAIR_COUNT
        for rows in np.split(
            np.arange(len(chunk_of_row)), np.flatnonzero(np.diff(chunk_of_row)) + 1
        ):
            owners, partners = _expand_ranges(rows + 1, self._counts[rows])
            pairs = self._order[np.array([rows[owners], partners])]
            for low, high in self._bounds.transpose(2, 1, 0):
                first, second = pairs
                pairs = pairs[:, (low[first] <= high[second]) & (low[second] <= high[first])]
            yield np.sort(pairs, axis=0)


def _are_coincident(patches: _Patches, pairs: Ints, tolerance: float) -> Bools:
    """Return whether each pair lies on one plane, where both faces could be seen."""
    larger, smaller = pairs
    normals = patches.normals[pairs]
    distances = abs(np.vecdot(normals[0], patches.points[smaller] - patches.points[larger]))
    # Solids that touch hide their contact faces. A sheet's back face is offset already.
    is_back_face = patches.instance_indices[larger] == patches.instance_indices[smaller]
    is_back_face &= np.isclose(patches.areas[larger], patches.areas[smaller], rtol=1e-3, atol=0)
    is_exposed = patches.is_two_sided[pairs].any(axis=0) & ~is_back_face
    is_exposed |= np.vecdot(*normals) > 0
    return np.asarray((distances <= tolerance) & is_exposed & (larger != smaller))


def _do_triangles_overlap(first: Floats, second: Floats, normals: Floats, depth: float) -> Bools:
    """Apply the separating axis test to coplanar `(n, 3, 3)` corners, ignoring under `depth`."""
    overlaps = np.arange(len(first))
    for corners in (first, second):
        for index in range(3):
            edges = corners[overlaps, index] - corners[overlaps, index - 1]
            axes = normalise_vectors(np.cross(edges, normals[overlaps]))
            first_dots = np.matvec(first[overlaps], axes)
            second_dots = np.matvec(second[overlaps], axes)
            low = np.maximum(first_dots.min(axis=1), second_dots.min(axis=1))
            high = np.minimum(first_dots.max(axis=1), second_dots.max(axis=1))
            overlaps = overlaps[high - low > depth]
    return np.isin(np.arange(len(first)), overlaps)


def _confirm_overlaps(
    patches: _Patches, instances: ShapeInstances, groups: Ints, pairs: Ints, tolerance: float
) -> Ints:
    """Return the candidate `pairs` whose triangles overlap, or that are too costly to test."""
    members = np.unique(pairs)
    group_sizes = np.bincount(groups[members], patches.triangle_counts[members])
    by_size = np.argsort(group_sizes)
    is_untested = np.zeros(len(by_size), bool)
    is_untested[by_size] = np.cumsum(group_sizes[by_size]) > _MAX_TESTED_TRIANGLES
    if not len(members := members[~is_untested[groups[members]]]):
        return pairs
    rows, triangles = _expand_ranges(
        patches.triangle_starts[members], patches.triangle_counts[members]
    )
    owners = members[rows]
    matrices = instances.matrices[patches.instance_indices[owners]]
    corners = patches.local_corners[triangles] @ matrices[:, :3, :3].mT + matrices[:, None, :3, 3]
    bounds = np.stack([corners.min(axis=1) - tolerance, corners.max(axis=1)], axis=1)
    sweep = _SweepAndPrune(bounds, groups[owners], _MAX_TRIANGLE_PAIRS)
    is_untested[: len(sweep.is_skipped)] |= sweep.is_skipped
    confirmed = [pairs[:, is_untested[groups[pairs[0]]]]]
    for chunk in sweep.iter_pairs():
        first, second = chunk[:, owners[chunk[0]] != owners[chunk[1]]]
        normals = patches.normals[owners[first]]
        overlaps = _do_triangles_overlap(corners[first], corners[second], normals, tolerance)
        overlapping_pairs = np.unique(owners[np.array([first, second])[:, overlaps]], axis=1)
        confirmed.append(
            overlapping_pairs[:, _are_coincident(patches, overlapping_pairs, tolerance)]
        )
    return np.concatenate(confirmed, axis=1)


def _find_overlaps(patches: _Patches, instances: ShapeInstances, tolerance: float) -> Ints:
    """Return the `(2, n)` indices of overlapping patches, with the larger of each pair first."""
    groups = _group_by_plane(patches, tolerance)
    if not len(shared := np.flatnonzero(np.bincount(groups)[groups] > 1)):
        return np.empty((2, 0), int)
    sweep = _SweepAndPrune(
        patches.bounds[shared] - [[tolerance], [0]], groups[shared], _MAX_PATCH_PAIRS
    )
    chunks = (shared[chunk] for chunk in sweep.iter_pairs())
    pairs = np.hstack([chunk[:, _are_coincident(patches, chunk, tolerance)] for chunk in chunks])
    return _confirm_overlaps(patches, instances, groups, pairs, tolerance) if pairs.size else pairs


def _assign_layers(pairs: Ints) -> dict[int, int]:
    """Colour the overlap graph greedily, smallest patch first. Layer 0 is omitted."""
    smaller_neighbours = defaultdict(list)
    for larger, smaller in pairs.T.tolist():
        smaller_neighbours[larger].append(smaller)
    layers: dict[int, int] = {}
    for patch in sorted(smaller_neighbours, reverse=True):
        occupied = {layers.get(neighbour, 0) for neighbour in smaller_neighbours[patch]}
        if layer := min(set(range(len(occupied) + 1)) - occupied):
            layers[patch] = layer
    return layers


def _offset_patches(shape: Shape, depths: dict[int, float]) -> Shape:
    """Give each patch in `depths` separate vertices, with "offsets" along its inward normal."""
    moved = np.flatnonzero(np.isin(shape["patches"], list(depths)))
    labels, patch_indices = np.unique(shape["patches"][moved], return_inverse=True)
    normals = np.zeros((len(labels), 3))
    areas = compute_area_vectors(shape["vertices"].astype(float), shape["triangles"][moved])
    np.add.at(normals, patch_indices, areas)
    offsets = -normalise_vectors(normals) * np.array([depths[label] for label in labels])[:, None]
    vertex_count = len(shape["vertices"])
    keys = patch_indices[:, None] * vertex_count + shape["triangles"][moved]
    keys, new_corners = np.unique(keys, return_inverse=True)
    owners, sources = np.divmod(keys, vertex_count)
    arrays: dict[str, Array] = {"offsets": np.zeros_like(shape["vertices"])} | shape
    for name in VERTEX_ARRAYS:
        arrays[name] = np.concatenate([arrays[name], arrays[name][sources]])
    arrays["offsets"][vertex_count:] += offsets[owners]
    arrays["triangles"] = shape["triangles"].copy()
    arrays["triangles"][moved] = vertex_count + new_corners
    return select_triangles(arrays)


def separate_coplanar_faces(
    shapes: Sequence[Shape], instances: ShapeInstances, gap: float
) -> tuple[list[Shape], ShapeInstances, int]:
    """Return `shapes` with variants appended, the instances, and the moved patch count.

    A variant has "offsets" to add to its vertices. `gap` is in the assembly's unit.
    """
    patches = _collect_patches(shapes, instances)
    if not len(patches.areas):
        return list(shapes), instances, 0
    layers = _assign_layers(_find_overlaps(patches, instances, gap * _TOLERANCE_RATIO))
    moved = np.array(list(layers), int)
    linear = instances.matrices[patches.instance_indices[moved], :3, :3]
    normal_scales = compute_norms(np.vecmat(patches.normals[moved], linear))
    depths_by_instance: dict[int, dict[int, float]] = defaultdict(dict)
    for patch, scale in zip(moved.tolist(), normal_scales.tolist(), strict=True):
        if scale:  # rounding lets the instances of a part share one variant
            depth = float(f"{layers[patch] * gap / scale:.3g}")
            depths_by_instance[patches.instance_indices[patch]][patches.labels[patch]] = depth
    all_shapes, shape_indices = list(shapes), instances.shapes.copy()
    variants: dict[tuple[object, ...], int] = {}
    for instance_index, depths in depths_by_instance.items():
        key = instances.shapes[instance_index], *sorted(depths.items())
        if key not in variants:
            variants[key] = len(all_shapes)
            all_shapes.append(_offset_patches(shapes[instances.shapes[instance_index]], depths))
        shape_indices[instance_index] = variants[key]
    return all_shapes, replace(instances, shapes=shape_indices), len(moved)


def drop_unused_shapes(
    shapes: Sequence[Shape], instances: ShapeInstances
) -> tuple[list[Shape], ShapeInstances]:
    used, shape_indices = np.unique(instances.shapes, return_inverse=True)
    return [shapes[index] for index in used.tolist()], replace(instances, shapes=shape_indices)
