"""An instance's silhouette as the image shows it through clear surfaces and around its holes."""

from dataclasses import dataclass

import cv2
import numpy as np

from synth.annotation.ray_tracer import RayTracer
from synth.annotation.silhouette import SAMPLE_SPACING_PX, SilhouetteEdges
from synth.annotation.visibility import MIN_PROBE_HITS, VisibilityTester, sample_probes
from synth.core.geometry import (
    Bools,
    Floats,
    Ints,
    compute_bounds,
    compute_box_corners,
    transform_points,
)

_MAX_EDGE_POINTS = 2048
_CONTACT_TOLERANCE_PX = 0.05  # a surface this close in front of a point does not occlude it
_ROUNDING_PX = 0.01
_MIN_SOLVED_FRACTION = 0.75
_HALF_PIXEL = np.array([[-0.5], [0.5]])


@dataclass(frozen=True)
class _TracedPoints:
    image_xy: Floats
    is_solved: Bools  # refraction leaves a path to the point
    is_in_frame: Bools
    is_visible: Bools

    @property
    def in_frame_xy(self) -> Floats:
        return self.image_xy[self.is_solved & self.is_in_frame]

    @property
    def visible_xy(self) -> Floats:
        return self.image_xy[self.is_visible]


def _find_extreme_indices(points_xy: Floats) -> Ints:
    if not len(points_xy):
        return np.empty(0, int)
    return np.concatenate([points_xy.argmin(axis=0), points_xy.argmax(axis=0)])


class TracedSilhouette:
    def __init__(
        self,
        tester: VisibilityTester,
        tracer: RayTracer,
        pass_id: int,
        edges: SilhouetteEdges,
        bounds_xy: Floats,
        pixels_xy: Ints,
    ) -> None:
        """Trace points on the instance's silhouette edges and surface.

        Args:
            edges: The edges of the amodal silhouette, including those outside the frame.
            bounds_xy: The bounds of that silhouette, without refraction.
            pixels_xy: The `(n, 2)` pixels whose rays reach the instance.
        """
        self._tester = tester
        self._tracer = tracer
        self._pass_id = pass_id
        self._bounds_xy = bounds_xy
        self._pixels_xy = pixels_xy
        self._frame_xy = tester.frame_xy
        self._has_holes = tracer.has_holes[tracer.pass_ids == pass_id].any()
        self._is_covered, probe_points = tracer.find_surface_points(
            sample_probes(bounds_xy), pass_id
        )
        self._probes = self._trace_points(probe_points)
        self._edge_points, self._edge_lengths_px = self._trace_edges(edges)
        # The part within the frame is sampled separately, so that it ends on the frame's border.
        self._in_frame_edges = edges.clip_to_window(self._frame_xy, tester.camera)
        is_truncated = not tester.is_in_frame(bounds_xy).all()
        self._in_frame_points = (
            self._trace_edges(self._in_frame_edges)[0] if is_truncated else self._edge_points
        )

    def _trace_points(self, world_points: Floats) -> _TracedPoints:
        image_xy, is_solved = self._tracer.locate_points(world_points, self._pass_id)
        is_in_frame = self._tester.is_in_frame(image_xy)
        is_visible = is_solved & is_in_frame
        candidates = world_points[is_visible]
        depths_m = transform_points(self._tester.cam_from_world, candidates)[:, 2]
        tolerances_m = depths_m * _CONTACT_TOLERANCE_PX / self._tester.lens.pinhole.fx
        is_visible[is_visible] = self._tracer.find_visible_points(
            candidates, image_xy[is_visible], self._pass_id, tolerances_m, self_occlusion=False
        )
        return _TracedPoints(image_xy, is_solved, is_in_frame, is_visible)

    def _trace_edges(self, edges: SilhouetteEdges) -> tuple[_TracedPoints, Floats]:
        """Trace points on `edges` that are not in holes, and return their lengths in pixels."""
        points, lengths_px = edges.sample_points(self._tester.lens, SAMPLE_SPACING_PX)
        points_xy = self._tester.lens.project(points)
        stride = len(points) // _MAX_EDGE_POINTS + 1
        indices = np.union1d(np.arange(0, len(points), stride), _find_extreme_indices(points_xy))
        if self._has_holes:
            indices = indices[
                self._tracer.find_surface_points(points_xy[indices], self._pass_id)[0]
            ]
        world_points = transform_points(self._tester.camera.world_from_cam, points[indices])
        return self._trace_points(world_points), lengths_px[indices]

    def _locate_points(self, world_points: Floats) -> Floats:
        image_xy, is_solved = self._tracer.locate_points(world_points, self._pass_id)
        return np.asarray(image_xy[is_solved].clip(*self._frame_xy))

    def _locate_edge_extremes(self) -> Floats:
        corners = np.concatenate([self._in_frame_edges.starts, self._in_frame_edges.ends])
        corners = corners[_find_extreme_indices(self._tester.lens.project(corners))]
        return self._locate_points(transform_points(self._tester.camera.world_from_cam, corners))

    def _locate_cutout_extremes(self) -> Floats:
        """Return the outermost opaque pixel centres, as a cut-out's edge is not its mesh's."""
        low, high = self._tester.to_pixel_indices(self._bounds_xy)
        centres_xy = np.mgrid[low[0] : high[0] + 1, low[1] : high[1] + 1].reshape(2, -1).T + 0.5
        is_hit, points = self._tracer.find_surface_points(centres_xy, self._pass_id)
        return self._locate_points(points[_find_extreme_indices(centres_xy[is_hit])])

    def compute_full_bounds(self) -> Floats | None:
        """Return the `(2, 2)` bounds within the frame, hidden parts included, or None if empty."""
        frame_corners = compute_box_corners(self._frame_xy)
        covered_corners = self._tracer.find_surface_points(frame_corners, self._pass_id)[1]
        exact_parts = [self._in_frame_points.in_frame_xy, self._locate_points(covered_corners)]
        centre_parts = [self._pixels_xy + 0.5, self._probes.in_frame_xy]
        if self._has_holes:
            centre_parts.append(self._locate_cutout_extremes())
        else:
            exact_parts.append(self._locate_edge_extremes())
        exact_xy, centres_xy = np.concatenate(exact_parts), np.concatenate(centre_parts)
        if not len(centres_xy):
            return compute_bounds(exact_xy) if len(exact_xy) else None
        # Where only pixel centres mark an edge, it lies on average half a pixel beyond them.
        bounds_xy = compute_bounds(centres_xy) + _HALF_PIXEL
        if len(exact_xy):
            exact_bounds_xy = compute_bounds(exact_xy)
            overshoot_px = (compute_bounds(centres_xy) - exact_bounds_xy) * np.sign(_HALF_PIXEL)
            bounds_xy = np.where(overshoot_px > _ROUNDING_PX, bounds_xy, exact_bounds_xy)
        return np.asarray(bounds_xy.clip(*self._frame_xy))

    def compute_visible_bounds(self) -> Floats | None:
        """Return the `(2, 2)` bounds of the visible pixels and edges, or None if it is hidden."""
        points_xy = np.concatenate(
            [self._pixels_xy, self._pixels_xy + 1, self._in_frame_points.visible_xy]
        )
        return compute_bounds(points_xy) if len(points_xy) else None

    def build_mask(self) -> tuple[Bools, tuple[int, int]]:
        """Return a visible instance's cropped mask, and its first column and row."""
        edge_pixels_xy = self._tester.to_pixel_indices(self._in_frame_points.visible_xy)
        first, last = compute_bounds(np.concatenate([self._pixels_xy, edge_pixels_xy])).astype(int)
        mask = np.zeros((last - first + 1)[::-1], bool)
        columns, rows = (self._pixels_xy - first).T
        mask[rows, columns] = True
        # Add the parts so thin that they pass between pixel centres.
        columns, rows = (edge_pixels_xy - first).T
        is_isolated = cv2.dilate(mask.view(np.uint8), np.ones((3, 3), np.uint8))[rows, columns] == 0
        mask[rows[is_isolated], columns[is_isolated]] = True
        return mask, (int(first[0]), int(first[1]))

    def compute_visible_fraction(self) -> float:
        probes = self._probes
        if len(probes.is_visible) < MIN_PROBE_HITS and self._edge_points.is_visible.any():
            return float(
                np.average(self._edge_points.is_visible, weights=self._edge_lengths_px + 1e-12)
            )
        if probes.is_visible.any() and probes.is_solved.mean() >= _MIN_SOLVED_FRACTION:
            return float(probes.is_visible.mean())
        # A lens distorts the instance too much for points to be followed, so compare areas.
        box_area_px = np.prod(np.ceil(self._bounds_xy[1]) - np.floor(self._bounds_xy[0]))
        amodal_area_px = float(self._is_covered.mean() * box_area_px) if box_area_px else 0
        return min(len(self._pixels_xy) / max(amodal_area_px, 1), 1)
