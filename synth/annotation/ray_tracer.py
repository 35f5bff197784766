"""Camera rays that continue through clear surfaces, of which the id pass shows only the first."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synth.annotation.surface_optics import ClearPlacement
from synth.core.frame_spec import BACKGROUND_ID, SCENERY_ID, FrameSpec
from synth.core.geometry import Bools, Floats, Ints, transform_points
from synth.core.raycast import intersect_placement

_MAX_SURFACE_COUNT = 64  # the bounce limit in `synth.blender.session`
_BATCH_SIZE = 2**14
_RAY_OFFSET = 2e-6  # a fraction of the coordinates' magnitude: a few float32 rounding errors
_MAX_SOLVER_STEPS = 8
_CONVERGENCE_PX = 0.002
_ACCEPTABLE_ERROR_PX = 0.1
_NO_PLACEMENT = -1


@dataclass(frozen=True)
class Segments:
    """One straight part of each of `n` rays, in world coordinates, and the surface at its end."""

    ray_indices: Ints
    origins: Floats
    directions: Floats  # unit vectors
    lengths: Floats  # inf for a miss
    pass_ids: Ints  # BACKGROUND_ID for a miss or a hole
    is_opaque: Bools  # the surface passes no light at all; True for a miss

    def get_ends(self, selection: Bools) -> Floats:
        return np.asarray(
            self.origins[selection] + self.directions[selection] * self.lengths[selection, None]
        )


def _dot_rows(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", first, second))


class RayTracer:
    """Traces one frame. A `selection` is a boolean mask over the frame's placements."""

    def __init__(
        self,
        frame: FrameSpec,
        clear_placements: dict[int, ClearPlacement],
        min_transmittance: float,
    ) -> None:
        self._frame = frame
        self._lens = frame.camera.lens
        self._cam_from_world = np.linalg.inv(frame.camera.world_from_cam)
        self._clear_placements = clear_placements
        self._min_transmittance = min_transmittance
        corners = np.array(
            [placement.compute_world_box_corners() for placement in frame.placements]
        )
        self._centres = corners.mean(axis=1)
        self._radii = np.linalg.norm(corners - self._centres[:, None], axis=2).max(axis=1)
        self.pass_ids = np.array([placement.pass_id for placement in frame.placements])
        self.is_clear, self.refracts, self.has_holes = np.zeros((3, len(corners)), bool)
        for index, clear_placement in clear_placements.items():
            self.is_clear[index] = True
            self.refracts[index] = clear_placement.refracts
            self.has_holes[index] = clear_placement.has_holes

    @staticmethod
    def from_frame(frame: FrameSpec, min_transmittance: float) -> RayTracer | None:
        """Return None if nothing in `frame` is see-through."""
        clear_placements = {
            index: clear_placement
            for index, placement in enumerate(frame.placements)
            if (clear_placement := ClearPlacement.from_placement(placement, min_transmittance))
        }
        return RayTracer(frame, clear_placements, min_transmittance) if clear_placements else None

    def project(self, points: Floats) -> Floats:
        """Return the image coordinates of world points, without refraction."""
        points_cam = transform_points(self._cam_from_world, points)
        points_cam[:, 2] = np.maximum(points_cam[:, 2], self._frame.camera.near_m / 2)
        return self._lens.project(points_cam)

    def _cull_placements(self, origins: Floats, directions: Floats, selection: Bools) -> Ints:
        """Return the indices of the placements whose bounding spheres intersect the rays' cone."""
        apex, axis = origins.mean(axis=0), directions.mean(axis=0)
        axis /= np.linalg.norm(axis) + 1e-300
        half_angle = np.arccos((directions @ axis).min().clip(-1, 1))
        offsets = self._centres - apex
        distances = np.linalg.norm(offsets, axis=1) + 1e-300
        radii = self._radii + np.sqrt(_dot_rows(origins - apex, origins - apex).max())
        angles = np.arccos((offsets @ axis / distances).clip(-1, 1))
        is_in_cone = (
            angles <= half_angle + np.arcsin(np.minimum(radii, distances) / distances) + 1e-6
        )
        return np.flatnonzero(selection & (is_in_cone | (distances <= radii)))

    def _intersect_floor(self, origins: Floats, directions: Floats) -> Floats:
        if not (floor := self._frame.environment.floor):
            return np.full(len(origins), np.inf)
        square_from_world = np.linalg.inv(floor.world_from_square)
        origins = transform_points(square_from_world, origins)
        directions = directions @ square_from_world[:3, :3].T
        with np.errstate(divide="ignore", invalid="ignore"):
            lengths = -origins[:, 2] / directions[:, 2]
            is_inside = (abs(origins + directions * lengths[:, None])[:, :2] <= 1).all(axis=1)
        return np.asarray(np.where(is_inside & (lengths > 0), lengths, np.inf))

    def _intersect(
        self, origins: Floats, directions: Floats, selection: Bools, lengths: Floats
    ) -> tuple[Ints, Ints, Floats]:
        """Shorten `lengths` to the nearest hits, and return their placements, triangles and UVs."""
        placement_indices = np.full(len(origins), _NO_PLACEMENT)
        triangle_indices = np.zeros(len(origins), int)
        barycentric_uv = np.zeros((len(origins), 2))
        for index in self._cull_placements(origins, directions, selection):
            offsets, radius = self._centres[index] - origins, self._radii[index] * 1.001
            projections = _dot_rows(offsets, directions)
            is_near = (_dot_rows(offsets, offsets) - projections**2 <= radius**2) & (
                projections > -radius
            )
            rays = np.flatnonzero(is_near & (projections - radius < lengths))
            if not len(rays):
                continue
            distances, triangles, uvs = intersect_placement(
                self._frame.placements[index], origins[rays], directions[rays]
            )
            is_nearer = distances < lengths[rays]
            rays = rays[is_nearer]
            lengths[rays] = distances[is_nearer]
            placement_indices[rays] = index
            triangle_indices[rays] = triangles[is_nearer]
            barycentric_uv[rays] = uvs[is_nearer]
        return placement_indices, triangle_indices, barycentric_uv

    def trace(
        self,
        image_xy: Floats,
        selection: Bools | None = None,
        opaque_id: int | None = None,
        min_throughput: float | None = None,
    ) -> Iterator[Segments]:
        """Yield each ray's segments in order, until its throughput is too low.

        Args:
            image_xy: `(n, 2)` image coordinates.
            selection: By default, every placement and the floor.
            opaque_id: The pass id of an instance that stops rays everywhere but in its holes.
            min_throughput: By default, the scene's `min_transmittance`.
        """
        pose, near_m = self._frame.camera.world_from_cam, self._frame.camera.near_m
        min_throughput = min_throughput or self._min_transmittance
        for start in range(0, len(image_xy), _BATCH_SIZE):
            directions = (
                self._lens.unproject(image_xy[start : start + _BATCH_SIZE]) @ pose[:3, :3].T
            )
            origins = pose[:3, 3] + directions * near_m
            directions /= np.linalg.norm(directions, axis=1, keepdims=True)
            ray_indices = start + np.arange(len(origins))
            yield from self._trace_batch(
                ray_indices, origins, directions, selection, opaque_id, min_throughput
            )

    def _trace_batch(
        self,
        ray_indices: Ints,
        origins: Floats,
        directions: Floats,
        selection: Bools | None,
        opaque_id: int | None,
        min_throughput: float,
    ) -> Iterator[Segments]:
        has_floor = selection is None
        selection = np.ones(len(self.pass_ids), bool) if selection is None else selection
        throughputs = np.ones(len(origins))
        for _ in range(_MAX_SURFACE_COUNT + 1):
            lengths = np.full(len(origins), np.inf)
            if has_floor:
                lengths = self._intersect_floor(origins, directions)
            pass_ids = np.where(np.isfinite(lengths), SCENERY_ID, BACKGROUND_ID)
            indices, triangles, uvs = self._intersect(origins, directions, selection, lengths)
            is_hit = indices != _NO_PLACEMENT
            pass_ids[is_hit] = self.pass_ids[indices[is_hit]]

            transmittances = np.zeros(len(origins))
            next_origins, next_directions = origins.copy(), directions.copy()
            for index in np.unique(indices[is_hit & self.is_clear[indices]]).tolist():
                rays = np.flatnonzero(indices == index)
                interaction = self._clear_placements[index].interact(
                    triangles[rays], uvs[rays], directions[rays]
                )
                transmittances[rays] = interaction.transmittances
                pass_ids[rays[~interaction.is_solid]] = BACKGROUND_ID
                offsets = _RAY_OFFSET * (lengths[rays, None] + self._radii[index])
                next_origins[rays] += directions[rays] * lengths[rays, None]
                next_origins[rays] += interaction.normals * offsets
                next_directions[rays] = interaction.directions
            if opaque_id is not None:
                transmittances[pass_ids == opaque_id] = 0
            yield Segments(ray_indices, origins, directions, lengths, pass_ids, transmittances == 0)

            throughputs = throughputs * transmittances
            is_active = throughputs >= min_throughput
            if not is_active.any():
                return
            ray_indices, throughputs = ray_indices[is_active], throughputs[is_active]
            origins, directions = next_origins[is_active], next_directions[is_active]

    def find_surface_points(self, image_xy: Floats, pass_id: int) -> tuple[Bools, Floats]:
        """Return which rays would hit an instance without occluders, and the hits' world points."""
        is_hit, points = np.zeros(len(image_xy), bool), np.zeros((len(image_xy), 3))
        for segments in self.trace(image_xy, self.pass_ids == pass_id, pass_id):
            is_solid = segments.pass_ids == pass_id
            is_hit[segments.ray_indices[is_solid]] = True
            points[segments.ray_indices[is_solid]] = segments.get_ends(is_solid)
        return is_hit, points[is_hit]

    @staticmethod
    def _find_closest_points(
        trace: Iterator[Segments], points: Floats, tolerances_m: Floats
    ) -> tuple[Bools, Floats]:
        """Return whether each ray reaches its point, and its closest approach to that point."""
        is_reached, closest_points = np.zeros(len(points), bool), points.copy()
        for segments in trace:
            is_pending = ~is_reached[segments.ray_indices]
            rays = segments.ray_indices[is_pending]
            origins, directions = segments.origins[is_pending], segments.directions[is_pending]
            projections = _dot_rows(points[rays] - origins, directions)
            closest_points[rays] = origins + directions * projections[:, None]
            is_reached[rays] = projections <= segments.lengths[is_pending] + tolerances_m[rays]
        return is_reached, closest_points

    def locate_points(self, points: Floats, pass_id: int) -> tuple[Floats, Bools]:
        """Find where the image shows an instance's world points, after refraction by others.

        Returns:
            The `(n, 2)` image coordinates, and whether each was solved. An unsolved point, such
            as one behind the edge of a pane, keeps its unrefracted projection.
        """
        projected_xy = self.project(points)
        image_xy, errors_px = projected_xy.copy(), np.zeros(len(points))
        selection = self.refracts & (self.pass_ids != pass_id)
        pending = np.arange(len(points) if selection.any() else 0)
        # A ray that enters rough glass must also leave it, or it would be refracted only once.
        min_throughput = self._min_transmittance**2
        for _ in range(_MAX_SOLVER_STEPS):
            if not len(pending):
                break
            segments = self.trace(image_xy[pending], selection, min_throughput=min_throughput)
            _, closest_points = self._find_closest_points(
                segments, points[pending], np.zeros(len(pending))
            )
            residuals_xy = projected_xy[pending] - self.project(closest_points)
            errors_px[pending] = abs(residuals_xy).max(axis=1)
            image_xy[pending] += residuals_xy
            pending = pending[errors_px[pending] > _CONVERGENCE_PX]
        is_solved = errors_px < _ACCEPTABLE_ERROR_PX
        return np.where(is_solved[:, None], image_xy, projected_xy), is_solved

    def find_visible_points(
        self,
        points: Floats,
        image_xy: Floats,
        pass_id: int,
        tolerances_m: Floats,
        *,
        self_occlusion: bool,
    ) -> Bools:
        """Return whether the ray through each of `image_xy` reaches an instance's world point."""
        selection = None if self_occlusion else self.pass_ids != pass_id
        trace = self.trace(image_xy, selection, pass_id)
        return self._find_closest_points(trace, points, tolerances_m)[0]

    def trace_depth(self, image_xy: Floats) -> tuple[Bools, Floats]:
        """Return which rays start with a see-through surface, and the depth that each then shows.

        That is the depth of the first instance or opaque surface, or 0 if there is none. A ray
        that fades out within clear scenery has the depth of the first surface that it entered.
        """
        depths_m = np.zeros(len(image_xy))
        is_changed, is_entered, is_done = np.zeros((3, len(image_xy)), bool)
        for segments in self.trace(image_xy):
            rays, is_miss = segments.ray_indices, np.isinf(segments.lengths)
            is_pending = ~is_done[rays]
            is_solid = segments.pass_ids != BACKGROUND_ID
            is_final = is_pending & (segments.is_opaque | (segments.pass_ids > SCENERY_ID))
            is_stored = is_solid & (is_final | ~is_entered[rays])
            ends_cam = transform_points(self._cam_from_world, segments.get_ends(is_stored))
            depths_m[rays[is_stored]] = ends_cam[:, 2]
            depths_m[rays[is_pending & is_miss]] = 0
            is_changed[rays[is_pending & ~is_final]] = True
            is_entered[rays[is_solid]] = True
            is_done[rays[is_final]] = True
        return is_changed, depths_m
