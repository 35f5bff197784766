"""Collision-free placement of scattered objects on support surfaces and in the camera's view."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Literal

import numpy as np
from numpy.random import Generator

from synth.core.camera import Camera
from synth.core.frame_spec import SCENERY_ID
from synth.core.geometry import (
    Bools,
    Floats,
    compute_bounds,
    compute_box_corners,
    make_axis_rotation,
    make_euler_rotation,
    make_translation,
)
from synth.core.raycast import compute_hit_distances
from synth.sampling.object_group import (
    ObjectGroup,
    UnplacedObject,
    collect_box_corners,
    collect_vertices,
    compute_ground_height,
    merge_groups,
)
from synth.sampling.shape_analysis import DOWN, compute_rigid_body, generate_fibonacci_directions
from synth.scene.schema import Environment

type Support = Literal["ground", "stacked", "air"]

# Two objects do not collide if their extents are disjoint along any of these. The last is +Z.
_YAWS = np.radians(np.arange(0, 180, 15))
_HORIZONTAL_AXES = np.column_stack([np.cos(_YAWS), np.sin(_YAWS), 0 * _YAWS])
_SEPARATING_AXES = np.vstack([_HORIZONTAL_AXES, -DOWN])
_WALL_RAYS = np.tile(np.vstack([_HORIZONTAL_AXES, -_HORIZONTAL_AXES]), (2, 1))  # at two heights
_CLEARANCE_RAYS = generate_fibonacci_directions(96)
_UNIT_DISC = np.array([(x, y) for x in range(-4, 5) for y in range(-4, 5) if x**2 + y**2 < 17]) / 4
_UNIT_SQUARE = np.mgrid[0.5:12, 0.5:12].reshape(2, -1).T / 12
_LEVEL_TOLERANCE = 0.02  # maximum height variation of a support, relative to the object's radius
_CONTACT_GAP = 1e-4  # relative to the object's size; coplanar faces would z-fight
_CANDIDATE_COUNT = 48
_MAX_PROBED_CANDIDATES = 6
_SEARCH_RADIUS_GROWTH = 1.03
_MAX_LEVEL_ATTEMPTS = 100
_HEADROOM_M = 2.0  # scenery that exceeds this on every axis is a room, whose roof is no support
_CLUSTER_AREA_RATIO = 3.0  # relative to the sum of the footprints
_DEPTH_RATIO_RANGE = (0.55, 1.6)  # relative to the distance from the camera to its target
_DEPTH_TOLERANCE = 0.12  # `orbit.radius` applies to the target, not to each object
_CAMERA_CLEARANCE_RATIO = 0.15
_MAX_HELD_TILT_RAD = 0.5
_MAX_RELOCATION_ATTEMPTS = 16
_MAX_FAILED_RELOCATIONS = 3  # per entry and frame; after these the view counts as full
_MIN_GROUND_FRACTION = 0.1  # of the view; with less ground, objects are placed in the air


def _compute_extents(points: Floats) -> Floats:
    """Return the `(2, axis_count)` bounds of `points` along `_SEPARATING_AXES`."""
    return compute_bounds((_SEPARATING_AXES @ points.T).T)


@dataclass(frozen=True)
class OrientedObject:
    """An object with its final rotation. Its position is the world position of `anchor`."""

    group: ObjectGroup
    anchor: Floats  # below the centre of mass, at the height of the lowest vertex
    vertices: Floats  # relative to `anchor`
    extents: Floats  # (2, axis_count), relative to `anchor`

    @staticmethod
    def from_group(group: ObjectGroup) -> OrientedObject:
        vertices = collect_vertices(group.placements)
        body = compute_rigid_body(group.placements)
        # A sheet is raised by a gap, which it also occupies so that no other shares its plane.
        bottom_z = min(vertices[:, 2].min(), vertices[:, 2].max() - _CONTACT_GAP * body.area**0.5)
        anchor = np.r_[body.centre[:2], bottom_z]
        vertices = vertices - anchor
        extents = _compute_extents(vertices)
        extents[0, -1] = 0
        return OrientedObject(group, anchor, vertices, extents)

    @cached_property
    def radius(self) -> float:
        """The radius of the footprint."""
        return float(abs(self.extents[:, :-1]).max())

    @property
    def height(self) -> float:
        return float(self.extents[1, -1])

    @cached_property
    def size(self) -> float:
        """The radius of the sphere around the bounding cylinder."""
        return float(np.hypot(self.radius, self.height / 2))

    @cached_property
    def top_face(self) -> tuple[Floats, float]:
        """The top face's centre relative to `anchor`, and half of its minimum width."""
        is_top = self.vertices[:, 2] >= self.height - _LEVEL_TOLERANCE / 4 * self.size
        extents = _compute_extents(self.vertices[is_top])
        x, y = extents.mean(axis=0)[[0, len(_YAWS) // 2]]
        return np.array([x, y, self.height]), float(np.ptp(extents, axis=0)[:-1].min() / 2)


class PlacementSolver:
    """Tracks occupied space. A `place_*` method takes the first valid candidate position.

    Scenery may be concave, so it is tested by ray casting. Objects are tested by separating axes.
    """

    def __init__(self, fixed_group: ObjectGroup, rng: Generator) -> None:
        self.ground_z = compute_ground_height(fixed_group.placements)
        self.placed: list[tuple[OrientedObject, Floats]] = []  # with positions
        self._resting: list[tuple[OrientedObject, Floats]] = []
        self._fixed_group = fixed_group
        self._rng = rng
        placements_by_id = fixed_group.group_by_pass_id()
        self._scenery = placements_by_id.pop(SCENERY_ID, [])
        extents = [*map(_compute_extents, map(collect_vertices, placements_by_id.values()))]
        self._occupied = np.reshape(extents, (-1, 2, len(_SEPARATING_AXES)))
        low, high = self._occupied[:, 0], self._occupied[:, 1]
        # A fixed sheet needs a thickness too.
        high[:, -1] = np.maximum(high[:, -1], low[:, -1] + _CONTACT_GAP * (high - low).max(axis=1))
        self._occupied_rows: dict[int, int] = {}  # by the `id` of a placed object

    @cached_property
    def _scenery_bounds(self) -> Floats:
        return compute_bounds(collect_box_corners(self._scenery))

    @property
    def group(self) -> ObjectGroup:
        """The fixed and the placed objects, in world coordinates."""
        placed_groups = (
            obj.group.apply_transform(make_translation(position - obj.anchor))
            for obj, position in self.placed
        )
        return merge_groups([self._fixed_group, *placed_groups])

    def reserve_cube(self, centre: Floats, half_width: float) -> None:
        corners = compute_box_corners(centre + np.array([[-half_width], [half_width]]))
        self._occupied = np.concatenate([self._occupied, [_compute_extents(corners)]])

    def _cast_at_scenery(self, origin: Floats, directions: Floats) -> Floats:
        origins = np.tile(origin, (len(directions), 1))
        return compute_hit_distances(self._scenery, origins, directions)

    def cast_rays(self, origin: Floats, directions: Floats) -> Floats:
        """Return each ray's distance to the scenery or the ground, or inf for a miss."""
        with np.errstate(divide="ignore", invalid="ignore"):
            ground_distances = (self.ground_z - origin[2]) / directions[:, 2]
        ground_distances = np.where(ground_distances > 0, ground_distances, np.inf)
        return np.asarray(np.minimum(self._cast_at_scenery(origin, directions), ground_distances))

    def measure_heights(self, xy: Floats, radius: float, max_z: float | None = None) -> Floats:
        """Return heights of the topmost support below `max_z`, across a disc centred on `xy`."""
        if not self._scenery:
            return np.array([self.ground_z])
        if max_z is None:
            max_z = self._compute_probe_height(radius)
        return np.maximum(self._probe_heights(xy + _UNIT_DISC * radius, max_z), self.ground_z)

    def _compute_probe_height(self, radius: float) -> float:
        low, high = self._scenery_bounds
        headroom = max(_HEADROOM_M, 10 * radius)
        is_room = (high - low).min() > headroom
        return float(self.ground_z + headroom if is_room else high[2] + radius)

    def _probe_heights(self, points_xy: Floats, max_z: float) -> Floats:
        """Return the scenery's height below `max_z` at each point, or -inf if there is none."""
        origins = np.column_stack([points_xy, [max_z] * len(points_xy)])
        directions = np.tile(DOWN, (len(origins), 1))
        return max_z - compute_hit_distances(self._scenery, origins, directions)

    def find_work_surface(self, radius: float) -> Floats | None:
        """Return the XY centre of the scenery's largest level surface, if `radius` fits on it."""
        if not self._scenery:
            return None
        low, high = self._scenery_bounds[:, :2]
        max_z = self._compute_probe_height(radius)
        points_xy = low + _UNIT_SQUARE * (high - low)
        heights = self._probe_heights(points_xy, max_z)
        points_xy, heights = points_xy[np.isfinite(heights)], heights[np.isfinite(heights)]
        if not len(heights):
            return None
        is_coplanar = abs(heights - heights[:, None]) <= _LEVEL_TOLERANCE * radius
        surface_xy = points_xy[is_coplanar[is_coplanar.sum(axis=1).argmax()]]
        centroid = surface_xy.mean(axis=0)
        for xy in (centroid, surface_xy[np.linalg.norm(surface_xy - centroid, axis=1).argmin()]):
            heights = self._probe_heights(xy + _UNIT_DISC * 2 * radius, max_z)
            if np.isfinite(heights).all() and np.ptp(heights) <= 2 * _LEVEL_TOLERANCE * radius:
                return np.asarray(xy)
        return None

    def _intersects_wall(self, obj: OrientedObject, position: Floats) -> bool:
        """Cast horizontal rays, as vertical ones miss a thin wall and start inside a tall one."""
        heights = np.repeat([0.2, 0.9], len(_WALL_RAYS) // 2) * obj.height
        origins = position - np.outer(heights + _LEVEL_TOLERANCE * obj.radius, DOWN)
        extents = np.tile(np.r_[obj.extents[1, :-1], -obj.extents[0, :-1]], 2)
        return bool((compute_hit_distances(self._scenery, origins, _WALL_RAYS) < extents).any())

    def _is_collision_free(self, obj: OrientedObject, positions: Floats) -> Bools:
        low, high = obj.extents[:, None, None] + (positions @ _SEPARATING_AXES.T)[:, None]
        is_separated = (low >= self._occupied[:, 1]) | (high <= self._occupied[:, 0])
        return np.asarray(is_separated.any(axis=2).all(axis=1))

    def _add_object(self, obj: OrientedObject, position: Floats, is_resting: bool = True) -> None:
        self._occupied_rows[id(obj)] = len(self._occupied)
        extents = obj.extents + _SEPARATING_AXES @ position
        self._occupied = np.concatenate([self._occupied, [extents]])
        self.placed.append((obj, position))
        if is_resting:
            self._resting.append((obj, position))

    def relocate(self, obj: OrientedObject, try_place: Callable[[], bool]) -> bool:
        """Remove a resting object that supports no other, and restore it if `try_place` fails."""
        position = next(position for other, position in self.placed if other is obj)
        self._occupied[self._occupied_rows[id(obj)]] = np.inf
        self.placed = [pair for pair in self.placed if pair[0] is not obj]
        self._resting = [pair for pair in self._resting if pair[0] is not obj]
        if try_place():
            return True
        self._add_object(obj, position)
        return False

    def place_on_surface(self, obj: OrientedObject, points: Floats) -> bool:
        """Try to place `obj` on level ground or scenery, at one of the `(n, 3)` `points`."""
        for point in points[self._is_collision_free(obj, points)][:_MAX_PROBED_CANDIDATES]:
            max_z = point[2] + obj.height + obj.size * _LEVEL_TOLERANCE
            heights = self.measure_heights(point[:2], obj.radius, max_z)
            position = np.r_[point[:2], heights.max()]
            is_level = abs(heights - point[2]).max() <= _LEVEL_TOLERANCE * obj.radius
            if is_level and not self._intersects_wall(obj, position):
                self._add_object(obj, position)
                return True
        return False

    def place_in_air(self, obj: OrientedObject, centres: Floats, *, above_ground: bool) -> bool:
        """Try to centre `obj` on one of the `(n, 3)` `centres`, clear of the scenery."""
        positions = centres + DOWN * obj.height / 2
        is_valid = self._is_collision_free(obj, positions)
        if above_ground:
            is_valid &= positions[:, 2] >= self.ground_z
        for index in np.flatnonzero(is_valid)[:_MAX_PROBED_CANDIDATES]:
            if self._cast_at_scenery(centres[index], _CLEARANCE_RAYS).min() > obj.size:
                self._add_object(obj, positions[index], is_resting=False)
                return True
        return False

    def place_stacked(self, obj: OrientedObject, is_allowed: Callable[[Floats], bool]) -> bool:
        """Try to place `obj` on a resting object whose top face's centre passes `is_allowed`."""
        min_half_width = np.ptp(obj.extents, axis=0)[:-1].min() / 2
        for index in self._rng.permutation(len(self._resting)):
            base, base_position = self._resting[index]
            centre, half_width = base.top_face
            if half_width < 0.7 * min_half_width or not is_allowed(base_position + centre):
                continue
            jitter_xy = self._rng.uniform(-0.45, 0.45, 2) * half_width
            offset = centre + np.r_[jitter_xy, _CONTACT_GAP * base.size]
            position = base_position + offset
            # A cup's rim is level too, but gives no support at its centre.
            origin = base.anchor + offset
            [gap] = compute_hit_distances(base.group.placements, origin[None], DOWN[None])
            is_supported = gap <= _LEVEL_TOLERANCE * base.size
            if not (is_supported and self._is_collision_free(obj, position[None])[0]):
                continue
            heights = self.measure_heights(position[:2], obj.radius, position[2] + obj.height)
            if heights.max() <= position[2] and not self._intersects_wall(obj, position):
                self._add_object(obj, position)
                return True
        return False

    def place_near(self, obj: OrientedObject, centre_xy: Floats, max_distance: float) -> None:
        """Place `obj` near `centre_xy`, and increase `max_distance` until that succeeds."""
        for attempt in count():
            angle = self._rng.uniform(0, 2 * np.pi)
            limit = (max_distance + obj.radius) * _SEARCH_RADIUS_GROWTH**attempt - obj.radius
            distance = limit * np.sqrt(self._rng.random())
            xy = centre_xy + distance * np.array([np.cos(angle), np.sin(angle)])
            heights = self.measure_heights(xy, obj.radius)
            position = np.r_[xy, heights.max()]
            if not self._is_collision_free(obj, position[None])[0]:
                continue
            is_level = np.ptp(heights) <= _LEVEL_TOLERANCE * obj.radius
            is_exhausted = attempt >= _MAX_LEVEL_ATTEMPTS
            if is_exhausted or (is_level and not self._intersects_wall(obj, position)):
                self._add_object(obj, position)
                return

    def place_clustered(self, objects: Sequence[OrientedObject], centre_xy: Floats) -> None:
        """Place `objects` close together. A single object is placed at `centre_xy`."""
        radius = np.sqrt(_CLUSTER_AREA_RATIO * sum(obj.radius**2 for obj in objects))
        for obj in objects:
            self.place_near(obj, centre_xy, radius - obj.radius if len(objects) > 1 else 0)


def sample_support(environment: Environment, rng: Generator) -> Support:
    value = rng.random()
    if value < environment.held:
        return "air"
    return "stacked" if value < environment.held + environment.stacked else "ground"


def sample_yaw(rng: Generator) -> Floats:
    """Return a uniformly distributed 4x4 rotation about Z."""
    angle = rng.uniform(0, math.tau)
    cos, sin = math.cos(angle), math.sin(angle)
    return np.array([[cos, -sin, 0, 0], [sin, cos, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def sample_rotation(rng: Generator) -> Floats:
    """Return a 4x4 rotation that is uniformly distributed over SO(3)."""
    tilt = make_axis_rotation((1, 0, 0), math.acos(rng.uniform(-1, 1)))
    return np.asarray(sample_yaw(rng) @ tilt @ sample_yaw(rng))


def sample_orientation(
    copy: UnplacedObject, environment: Environment | None, support: Support, rng: Generator
) -> OrientedObject:
    """Rotate `copy` within its entry's `rotation` ranges, or else as `support` allows."""
    if ranges_deg := copy.entry.rotation:
        rotation = make_euler_rotation(np.radians(rng.uniform(*np.transpose(ranges_deg))))
    elif environment is None:
        rotation = sample_yaw(rng)
    else:
        is_upright = rng.random() < environment.upright
        if support != "air":
            down = DOWN if is_upright else sample_rotation(rng)[2, :3]
            body = compute_rigid_body(copy.group.placements)
            rotation = sample_yaw(rng) @ body.compute_resting_rotation(down)
        elif is_upright:
            tilt = make_axis_rotation(sample_yaw(rng)[:3, 0], rng.uniform(0, _MAX_HELD_TILT_RAD))
            rotation = tilt @ sample_yaw(rng)
        else:
            rotation = sample_rotation(rng)
    return OrientedObject.from_group(copy.group.apply_transform(rotation))


class FrustumPlacer:
    """Places objects in one camera's view.

    `spread` is the central fraction of the image's width and height that candidates come from.
    """

    def __init__(
        self,
        solver: PlacementSolver,
        camera: Camera,
        target: Floats,
        working_distance_m: tuple[float, float] | None,
        rng: Generator,
    ) -> None:
        self._solver = solver
        self._camera = camera
        self._target = target
        self._rng = rng
        self.unplaced_counts = Counter[str]()  # copies left outside the view, by entry key
        self.eye = camera.world_from_cam[:3, 3]
        self.distance_m = float(np.linalg.norm(target - self.eye))
        self._depths_m = np.multiply(_DEPTH_RATIO_RANGE, self.distance_m)
        if working_distance_m:
            limits = np.multiply(working_distance_m, (1 - _DEPTH_TOLERANCE, 1 + _DEPTH_TOLERANCE))
            self._depths_m = self._depths_m.clip(*limits)
        self._size_xy = np.array([camera.pinhole.width, camera.pinhole.height])
        self.view_size_m = self.distance_m * float((self._size_xy / camera.pinhole.focal_xy).min())
        solver.reserve_cube(self.eye, _CAMERA_CLEARANCE_RATIO * self.distance_m)

    def _is_in_frame(self, point: Floats) -> bool:
        point_cam = (point - self.eye) @ self._camera.world_from_cam[:3, :3]
        if point_cam[2] <= 0:
            return False
        image_xy = self._camera.pinhole.project(point_cam[None])
        return bool((abs(image_xy / self._size_xy - 0.5) < 0.5).all())

    def sample_directions(self, spread: float) -> Floats:
        """Return the `(n, 3)` unit directions of random camera rays, in world coordinates."""
        offsets = self._rng.uniform(-0.5, 0.5, (_CANDIDATE_COUNT, 2))
        image_xy = (0.5 + offsets * spread) * self._size_xy
        rays = self._camera.pinhole.unproject(image_xy) @ self._camera.world_from_cam[:3, :3].T
        return np.asarray(rays / np.linalg.norm(rays, axis=1, keepdims=True))

    def is_ground_visible(self) -> bool:
        """Return whether a support is in view near the target's depth. Consumes random numbers."""
        distances = self._solver.cast_rays(self.eye, self.sample_directions(1))
        near, far = self._depths_m
        fraction = np.mean((near <= distances) & (distances <= far))
        return bool(self.eye[2] > self._solver.ground_z and fraction >= _MIN_GROUND_FRACTION)

    def place_object(
        self, obj: OrientedObject, support: Support, spread: float, depths_m: Floats | None = None
    ) -> bool:
        """Try to place `obj` in view. One that cannot be stacked is placed on the ground."""
        near, far = self._depths_m if depths_m is None else depths_m

        def is_in_view(point: Floats) -> bool:
            is_in_range = near <= np.linalg.norm(point - self.eye) <= far
            return bool(is_in_range) and self._is_in_frame(point)

        if support == "stacked" and self._solver.place_stacked(obj, is_in_view):
            return True
        directions = self.sample_directions(spread)
        if support == "air":
            return self.place_along_rays(obj, directions, near, far)
        # Lowering the rays by half of the object's height puts its centre in view, not its base.
        origin = self.eye + DOWN * min(obj.height, max(self.eye[2] - self._target[2], 0)) / 2
        distances = self._solver.cast_rays(origin, directions)
        is_in_range = (near <= distances) & (distances <= far)
        points = origin + directions[is_in_range] * distances[is_in_range, None]
        return self._solver.place_on_surface(obj, points)

    def place_along_rays(
        self, obj: OrientedObject, directions: Floats, near: float, far: float
    ) -> bool:
        """Try to place `obj` in the air on one of the camera rays, between `near` and `far`."""
        distances = self._rng.uniform(near, far, len(directions))
        is_visible = distances < self._solver.cast_rays(self.eye, directions)
        centres = self.eye + directions[is_visible] * distances[is_visible, None]
        above_ground = self.eye[2] > self._solver.ground_z
        return self._solver.place_in_air(obj, centres, above_ground=above_ground)

    def place_with_fallback(self, obj: OrientedObject, support: Support, spread: float) -> bool:
        """Always place `obj`. Return False if its position may be outside the view."""
        if self.place_object(obj, support, spread) or self.place_object(obj, support, 1):
            return True
        if (support == "air" or not self.is_ground_visible()) and self.place_object(obj, "air", 1):
            return True
        self._solver.place_near(obj, self._target[:2], 0)
        return False

    def move_into_view(self, obj: OrientedObject, position: Floats, entry_key: str) -> None:
        """Move a resting object whose centre is outside the frame, or count it as unplaced."""
        if self._is_in_frame(position - DOWN * obj.height / 2):
            return

        def try_place() -> bool:
            return any(self.place_object(obj, "ground", 1) for _ in range(_MAX_RELOCATION_ATTEMPTS))

        is_full = self.unplaced_counts[entry_key] >= _MAX_FAILED_RELOCATIONS
        if is_full or not self._solver.relocate(obj, try_place):
            self.unplaced_counts[entry_key] += 1
