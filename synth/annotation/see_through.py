"""Traces the masks and the depth of a frame that has clear or cut-out surfaces."""

from collections import defaultdict
from dataclasses import dataclass

import cv2
import numpy as np

from synth.annotation.ray_tracer import RayTracer
from synth.annotation.visibility import VisibilityTester
from synth.core.frame_spec import FIRST_INSTANCE_ID
from synth.core.geometry import Bools, Floats, Ints

_CELL_PX = 4  # a coarse grid finds the regions that need a ray for every pixel
_MARGIN_CELLS = 2
# Hits belong to one image of an object if their displacements by refraction agree to within
# this fraction of its size.
_MAX_DISPLACEMENT_SPREAD = 0.25
_MIN_DISPLACEMENT_SPREAD_PX = 2


@dataclass(frozen=True)
class _Hits:
    """The pixels whose rays reach one instance."""

    pixels_xy: Ints
    displacements_xy: Floats  # from the unrefracted projection of each hit


class _CellGrid:
    def __init__(self, tester: VisibilityTester) -> None:
        self._size_xy = tester.size_xy
        column_count, row_count = -(-tester.size_xy // _CELL_PX)
        self.shape = int(row_count), int(column_count)
        cells_xy = np.indices(self.shape).reshape(2, -1)[::-1].T
        self.centres_xy = (cells_xy + 0.5) * _CELL_PX
        self._slopes = tester.lens.unproject(self.centres_xy)[:, :2].T.copy()
        focal_px = min(tester.lens.pinhole.focal_xy)
        self._margin = _CELL_PX * _MARGIN_CELLS / focal_px

    def select_near_bounds(self, ray_bounds: Floats) -> Bools:
        """Return which cells lie near any of the `(n, 2, 2)` bounds at depth 1."""
        is_covered = np.zeros(len(self.centres_xy), bool)
        x, y = self._slopes
        for (left, top), (right, bottom) in ray_bounds + np.array([[-1], [1]]) * self._margin:
            is_covered |= (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        return is_covered

    def dilate(self, is_selected: Bools) -> Bools:
        cells = is_selected.reshape(self.shape).view(np.uint8)
        return cv2.dilate(cells, np.ones((3, 3), np.uint8), iterations=_MARGIN_CELLS).ravel() > 0

    def list_pixels(self, is_selected: Bools) -> Ints:
        """Return the columns and rows of all pixels in the selected cells."""
        offsets_xy = np.indices((_CELL_PX, _CELL_PX)).reshape(2, -1).T - _CELL_PX // 2
        pixels_xy = (self.centres_xy[is_selected, None].astype(int) + offsets_xy).reshape(-1, 2)
        return np.asarray(pixels_xy[(pixels_xy < self._size_xy).all(axis=1)])


def _find_instances_behind(tester: VisibilityTester, tracer: RayTracer) -> set[int]:
    """Return the pass ids of the instances that have holes, or may lie behind a clear surface."""
    pass_ids, bounds = tracer.pass_ids, tester.ray_bounds
    is_affected = tracer.has_holes.copy()
    for index in np.flatnonzero(tracer.is_clear):
        low, high = bounds[index]
        overlaps = ((bounds[:, 0] <= high) & (bounds[:, 1] >= low)).all(axis=1)
        is_deeper = tester.depth_ranges[:, 1] > tester.depth_ranges[index, 0]
        is_affected |= overlaps & is_deeper & (pass_ids != pass_ids[index])
    return set(pass_ids[is_affected & (pass_ids >= FIRST_INSTANCE_ID)].tolist())


def _trace_pixels(tracer: RayTracer, pixels_xy: Ints) -> dict[int, _Hits]:
    """Return the first hit of each pixel's ray on each instance, by pass id."""
    parts: dict[int, list[tuple[Ints, Floats]]] = defaultdict(list)
    for segments in tracer.trace(pixels_xy + 0.5):
        for pass_id in np.unique(
            segments.pass_ids[segments.pass_ids >= FIRST_INSTANCE_ID]
        ).tolist():
            is_hit = segments.pass_ids == pass_id
            parts[pass_id].append((segments.ray_indices[is_hit], segments.get_ends(is_hit)))
    hits = {}
    for pass_id, pairs in parts.items():
        ray_indices, points = map(np.concatenate, zip(*pairs, strict=True))
        ray_indices, first_indices = np.unique(ray_indices, return_index=True)
        hit_xy = pixels_xy[ray_indices]
        hits[pass_id] = _Hits(hit_xy, hit_xy + 0.5 - tracer.project(points[first_indices]))
    return hits


def _remove_ghost_images(hits: _Hits) -> Ints:
    """Return the pixels of an instance's main image.

    The edge of a pane or a nearby lens shows secondary images, which would widen the box.
    """
    displacements = hits.displacements_xy
    is_direct = abs(displacements).max(axis=1) < _MIN_DISPLACEMENT_SPREAD_PX
    if is_direct.all():
        return hits.pixels_xy
    medoid = displacements[abs(displacements - np.median(displacements, axis=0)).sum(1).argmin()]
    size_px = np.ptp(hits.pixels_xy - displacements, axis=0).max()
    spread_px = max(_MAX_DISPLACEMENT_SPREAD * size_px, _MIN_DISPLACEMENT_SPREAD_PX)
    is_main = is_direct | (abs(displacements - medoid).max(axis=1) <= spread_px)
    # A curved surface displaces one image unevenly, so whole connected components are kept.
    columns, rows = (hits.pixels_xy - hits.pixels_xy.min(axis=0)).T
    mask = np.zeros((rows.max() + 1, columns.max() + 1), np.uint8)
    mask[rows, columns] = 1
    components = cv2.connectedComponents(mask)[1][rows, columns]
    return np.asarray(hits.pixels_xy[np.isin(components, components[is_main])])


def trace_masks(tester: VisibilityTester, tracer: RayTracer) -> dict[int, Ints]:
    """Return the `(n, 2)` visible pixels of each instance that the id pass may misreport."""
    grid = _CellGrid(tester)
    pass_ids = _find_instances_behind(tester, tracer)
    is_refracted_hit = np.zeros(len(grid.centres_xy), bool)
    # Refraction can show an instance anywhere on the refracting surface.
    cell_indices = np.flatnonzero(grid.select_near_bounds(tester.ray_bounds[tracer.refracts]))
    for pass_id, hits in _trace_pixels(tracer, grid.centres_xy[cell_indices].astype(int)).items():
        is_displaced = abs(hits.displacements_xy).max(axis=1) > _MIN_DISPLACEMENT_SPREAD_PX
        if is_displaced.any():
            pass_ids.add(pass_id)
            columns, rows = (hits.pixels_xy[is_displaced] // _CELL_PX).T
            is_refracted_hit.reshape(grid.shape)[rows, columns] = True
    is_needed = grid.select_near_bounds(tester.ray_bounds[np.isin(tracer.pass_ids, list(pass_ids))])
    traced = _trace_pixels(tracer, grid.list_pixels(is_needed | grid.dilate(is_refracted_hit)))
    return {
        pass_id: _remove_ghost_images(traced[pass_id])
        if pass_id in traced
        else np.empty((0, 2), int)
        for pass_id in pass_ids
    }


def correct_depth(tester: VisibilityTester, tracer: RayTracer, depth_m: Floats) -> None:
    """Replace the depth of holes and clear scenery in `depth_m` by that of what they show."""
    grid = _CellGrid(tester)
    pixels_xy = grid.list_pixels(grid.select_near_bounds(tester.ray_bounds[tracer.is_clear]))
    is_changed, traced_m = tracer.trace_depth(pixels_xy + 0.5)
    columns, rows = pixels_xy[is_changed].T
    depth_m[rows, columns] = traced_m[is_changed]
