"""Occlusion queries for opaque objects, by the id pass and by ray casting."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np

from synth.annotation.silhouette import INSET_PX, SAMPLE_SPACING_PX, SilhouetteEdges
from synth.core.frame_spec import BACKGROUND_ID, FrameSpec, Placement
from synth.core.geometry import Bools, Floats, Ints, compute_bounds, transform_points
from synth.core.raycast import compute_hit_distances

MIN_PROBE_HITS = 40
_MAX_PROBE_COUNT = 2048
# The R2 low-discrepancy sequence covers a square evenly, and does not alias with a grating.
_R2_STEPS = [0.7548776662466927, 0.5698402909980532]
_R2_SEQUENCE = (0.5 + np.arange(_MAX_PROBE_COUNT)[:, None] * _R2_STEPS) % 1
_NEIGHBOUR_OFFSETS = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
_CONTACT_TOLERANCE_PX = 0.02  # a surface this close in front of a point does not occlude it
_FLOAT32_TOLERANCE = 1e-6
_SCANLINE_STEP_PX = 0.5
_DETECTION_RAYS_PER_PX = 6
_BISECTION_RAYS_PER_PX = 32
_MAX_SCANLINE_PX = 1024  # a longer scanline is sampled more sparsely


class VisibilityTester:
    """Tests visibility in one rendered frame. `image_xy` is always `(n, 2)` image coordinates."""

    def __init__(self, frame: FrameSpec, ids: Ints) -> None:
        self.ids = ids
        self.camera = frame.camera
        self.lens = frame.camera.lens
        self.size_xy = np.array([self.lens.pinhole.width, self.lens.pinhole.height])
        self.frame_xy: Floats = np.array([(0, 0), self.size_xy], dtype=float)
        # As in BOP, parts up to one frame size outside the frame lower the visible fraction.
        self.padded_frame_xy = self.frame_xy * 3 - self.size_xy
        # Distorting the id pass displaces each id by up to half a rendered pixel.
        self.id_tolerance_px = self.lens.max_magnification / 2 if self.lens.distortion else 0.0
        self.cam_from_world = np.linalg.inv(frame.camera.world_from_cam)
        self._placements = frame.placements
        corners = [
            transform_points(self.cam_from_world, placement.compute_world_box_corners())
            for placement in frame.placements
        ]
        self._corner_depths = np.reshape(corners, (-1, 8, 3))[..., 2]
        self.ray_bounds = np.array([self._compute_ray_bounds(points) for points in corners])

    @cached_property
    def depth_ranges(self) -> Floats:
        """The `(n, 2)` minimum and maximum depth of each placement's 3D box."""
        return np.column_stack([self._corner_depths.min(axis=1), self._corner_depths.max(axis=1)])

    def _compute_ray_bounds(self, corners: Floats) -> Floats:
        """Return the `(2, 2)` bounds of a 3D box's projection on the plane at depth 1."""
        if corners[:, 2].max() < self.camera.near_m:
            return np.array([[np.inf, np.inf], [-np.inf, -np.inf]])  # empty
        if corners[:, 2].min() < self.camera.near_m:
            return np.array([[-np.inf, -np.inf], [np.inf, np.inf]])
        return compute_bounds(corners[:, :2] / corners[:, 2:])

    def to_pixel_indices(self, image_xy: Floats) -> Ints:
        """Return each point's column and row, clamped to the frame."""
        return np.asarray(np.floor(image_xy).astype(int).clip(0, self.size_xy - 1))

    def is_in_frame(self, image_xy: Floats) -> Bools:
        return np.asarray(((image_xy >= 0) & (image_xy <= self.size_xy)).all(axis=1))

    def get_ids(self, image_xy: Floats) -> Ints:
        columns, rows = self.to_pixel_indices(image_xy).T
        return np.asarray(self.ids[rows, columns])

    def get_neighbour_ids(self, image_xy: Floats) -> Ints:
        """Return the `(n, 9)` ids in each point's 3x3 neighbourhood."""
        neighbours_xy = (image_xy[:, None] + _NEIGHBOUR_OFFSETS).reshape(-1, 2)
        return self.get_ids(neighbours_xy).reshape(-1, len(_NEIGHBOUR_OFFSETS))

    def cast_depths(self, placements: Sequence[Placement], image_xy: Floats) -> Floats:
        """Return the depth of each ray's first hit on `placements`, or inf for a miss."""
        pose, near = self.camera.world_from_cam, self.camera.near_m
        directions = self.lens.unproject(image_xy) @ pose[:3, :3].T
        return near + compute_hit_distances(placements, pose[:3, 3] + directions * near, directions)

    def find_candidate_placements(self, image_xy: Floats) -> list[Placement]:
        """Return the placements whose projected 3D boxes overlap the bounds of `image_xy`."""
        low, high = compute_bounds(self.lens.unproject(image_xy)[:, :2])
        overlaps = ((self.ray_bounds[:, 0] <= high) & (self.ray_bounds[:, 1] >= low)).all(axis=1)
        return [self._placements[index] for index in np.flatnonzero(overlaps)]

    def is_unoccluded(self, points_cam: Floats, pass_id: int) -> Bools:
        """Return whether no other object lies in front of each point of instance `pass_id`.

        Rays are cast only where the id pass shows another object within a pixel.
        """
        image_xy = self.lens.project(points_cam)
        neighbour_ids = self.get_neighbour_ids(image_xy)
        needs_ray = ((neighbour_ids != pass_id) & (neighbour_ids != BACKGROUND_ID)).any(axis=1)
        depths = points_cam[needs_ray, 2]
        is_clear = ~needs_ray
        is_clear[needs_ray] = self._is_ray_clear(image_xy[needs_ray], depths, pass_id)
        return np.asarray(is_clear)

    def is_first_hit(self, placements: Sequence[Placement], image_xy: Floats) -> Bools:
        """Return whether each ray hits one instance's `placements` before any other object."""
        depths = self.cast_depths(placements, image_xy)
        is_hit = np.isfinite(depths)
        is_hit[is_hit] = self._is_ray_clear(image_xy[is_hit], depths[is_hit], placements[0].pass_id)
        return np.asarray(is_hit)

    def _is_ray_clear(self, image_xy: Floats, depths: Floats, pass_id: int) -> Bools:
        if not len(image_xy):
            return np.zeros(0, bool)
        candidates = self.find_candidate_placements(image_xy)
        occluders = [placement for placement in candidates if placement.pass_id != pass_id]
        tolerance = _CONTACT_TOLERANCE_PX / self.lens.pinhole.fx + _FLOAT32_TOLERANCE
        return np.asarray(self.cast_depths(occluders, image_xy) >= depths * (1 - tolerance))


def sample_probes(bounds_xy: Floats) -> Floats:
    """Return the pixel centres in `bounds_xy`, subsampled to at most `_MAX_PROBE_COUNT`."""
    low, high = np.floor(bounds_xy[0]), np.ceil(bounds_xy[1])
    if np.prod(high - low) > _MAX_PROBE_COUNT:
        return np.asarray(np.floor(low + _R2_SEQUENCE * (high - low)) + 0.5)
    return np.asarray(np.mgrid[low[0] : high[0], low[1] : high[1]].reshape(2, -1).T + 0.5)


def estimate_visible_fraction(
    tester: VisibilityTester,
    placements: Sequence[Placement],
    edges: SilhouetteEdges,
    bounds_xy: Floats,
) -> float:
    """Return the visible fraction of the amodal silhouette that has `edges` and `bounds_xy`."""
    pass_id = placements[0].pass_id
    probes_xy = sample_probes(bounds_xy)
    hits_xy = probes_xy[np.isfinite(tester.cast_depths(placements, probes_xy))]
    if len(hits_xy) >= MIN_PROBE_HITS or not len(edges.starts):
        in_frame_xy = hits_xy[tester.is_in_frame(hits_xy)]
        if tester.lens.distortion:  # a distorted id pass is misaligned with thin features
            is_visible = tester.is_first_hit(placements, in_frame_xy)
        else:
            is_visible = tester.get_ids(in_frame_xy) == pass_id
        return float(is_visible.sum() / max(len(hits_xy), 1))
    # The silhouette covers too few pixel centres, so its edges are measured instead.
    length_px = float(edges.compute_lengths_px(tester.lens).sum())
    spacing_px = max(SAMPLE_SPACING_PX, length_px / _MAX_PROBE_COUNT)
    points, lengths_px = edges.sample_points(tester.lens, spacing_px)
    is_in_frame = tester.is_in_frame(tester.lens.project(points))
    is_visible = is_in_frame & tester.is_unoccluded(points, pass_id)
    return float(np.average(is_visible, weights=lengths_px + 1e-12))


def _sample_scanline(full_xy: Floats, axis: int, coordinate: float, rays_per_px: int) -> Floats:
    """Return points across the bounds `full_xy`, with `axis` fixed at `coordinate`."""
    low, high = full_xy[:, 1 - axis]
    line_xy = np.full((int(min(high - low, _MAX_SCANLINE_PX) * rays_per_px) + 2, 2), coordinate)
    line_xy[:, 1 - axis] = np.linspace(low + INSET_PX, high - INSET_PX, len(line_xy))
    return line_xy


def find_visible_extremes(
    tester: VisibilityTester, placements: Sequence[Placement], known_xy: Floats, full_xy: Floats
) -> Floats:
    """Return visible points outside the bounds `known_xy`, up to the outermost on each side.

    They lie in sub-pixel wedges between two occluders, or between one and the frame's border.
    """
    hits: list[Floats] = [np.empty((0, 2))]
    for side, axis in product((0, 1), (0, 1)):
        visible_limit, hidden_limit = known_xy[side, axis], full_xy[side, axis]
        # The first scanline usually has no hit, which ends the search. Otherwise, bisect.
        coordinate = visible_limit + (_SCANLINE_STEP_PX if side else -_SCANLINE_STEP_PX)
        rays_per_px = _DETECTION_RAYS_PER_PX
        while abs(hidden_limit - visible_limit) > _SCANLINE_STEP_PX + 1e-6:
            line_xy = _sample_scanline(full_xy, axis, coordinate, rays_per_px)
            hits.append(line_xy[tester.is_first_hit(placements, line_xy)])
            if len(hits[-1]):
                visible_limit = coordinate
            else:
                hidden_limit = coordinate
            coordinate = (visible_limit + hidden_limit) / 2
            rays_per_px = _BISECTION_RAYS_PER_PX
    return np.concatenate(hits)
