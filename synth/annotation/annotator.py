"""Computes each instance's boxes, mask, visible fraction and keypoints."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from augment.labels import HIDDEN, OUT_OF_FRAME, VISIBLE
from synth.annotation.ray_tracer import RayTracer
from synth.annotation.see_through import correct_depth, trace_masks
from synth.annotation.silhouette import SAMPLE_SPACING_PX, SilhouetteEdges
from synth.annotation.traced_silhouette import TracedSilhouette
from synth.annotation.visibility import (
    VisibilityTester,
    estimate_visible_fraction,
    find_visible_extremes,
)
from synth.core.frame_spec import FrameSpec, Instance, Placement
from synth.core.geometry import (
    Bools,
    Floats,
    Ints,
    compute_bounds,
    compute_box_corners,
    transform_points,
)
from synth.scene.schema import LabelSettings

type Keypoint = tuple[float, float, int]  # image coordinates and COCO's visibility flag
type Box = tuple[float, float, float, float]  # left, top, right, bottom in image coordinates

_KEYPOINT_DEPTH_TOLERANCE = 0.02  # of the 3D box's diagonal; keypoints may lie below the surface
_EDGE_TOLERANCE_PX = 0.1  # silhouette samples are inset from the exact edge
_MIN_BOX_SIDE_PX = 1.0  # trainers discard boxes that have no area
_DEFAULT_SETTINGS = LabelSettings()


@dataclass(frozen=True)
class InstanceAnnotation:
    """The ground truth of one instance in one frame."""

    instance: Instance
    bounds_m: Floats  # (2, 3): the 3D bounding box, in model coordinates
    full_box: Box | None = None  # amodal; None if the instance is outside the frame
    visible_box: Box | None = None  # None if no part of it is visible
    mask: Bools | None = None  # cropped; its first pixel is at `mask_origin_xy`
    mask_origin_xy: tuple[int, int] = (0, 0)
    visible_fraction: float = 0.0
    keypoints: tuple[Keypoint, ...] = ()


def _annotate_keypoints(
    tester: VisibilityTester, instance: Instance, bounds_m: Floats, tracer: RayTracer | None = None
) -> tuple[Keypoint, ...]:
    """Project the instance's keypoints, or the corners of `bounds_m` if it has none."""
    named_points = list(instance.keypoints.values())
    model_points = np.array(named_points) if named_points else compute_box_corners(bounds_m)
    points = transform_points(tester.cam_from_world @ instance.world_from_model, model_points)
    is_in_front = points[:, 2] >= tester.camera.near_m
    tolerance_m = _KEYPOINT_DEPTH_TOLERANCE * np.linalg.norm(bounds_m[1] - bounds_m[0])
    if tracer:
        world_points = transform_points(instance.world_from_model, model_points)
        image_xy, is_solved = tracer.locate_points(world_points, instance.pass_id)
        tolerances_m = np.full(len(points), tolerance_m)
        is_visible = is_solved & tracer.find_visible_points(
            world_points, image_xy, instance.pass_id, tolerances_m, self_occlusion=True
        )
    else:
        image_xy = np.zeros((len(points), 2))
        image_xy[is_in_front] = tester.lens.project(points[is_in_front])
        depths = tester.cast_depths(tester.find_candidate_placements(image_xy), image_xy)
        is_visible = depths >= points[:, 2] - tolerance_m
    is_in_frame = is_in_front & tester.is_in_frame(image_xy)
    flags = np.where(is_in_frame, np.where(is_visible, VISIBLE, HIDDEN), OUT_OF_FRAME)
    return tuple(
        (x, y, flag) if flag != OUT_OF_FRAME else (0.0, 0.0, OUT_OF_FRAME)
        for (x, y), flag in zip(image_xy.round(2).tolist(), flags.tolist(), strict=True)
    )


def _convert_to_box(bounds_xy: Floats, size_xy: Ints) -> Box:
    half_size = np.maximum(bounds_xy[1] - bounds_xy[0], _MIN_BOX_SIDE_PX) / 2
    centre = bounds_xy.mean(axis=0).clip(half_size, size_xy - half_size)
    left, top, right, bottom = np.r_[centre - half_size, centre + half_size].round(3).tolist()
    return abs(left), abs(top), right, bottom  # rounding can give -0.0


def _snap_bounds(visible_xy: Floats, full_xy: Floats) -> Floats:
    """Clip `visible_xy` to `full_xy`, and snap the sides that nearly coincide."""
    is_close = abs(visible_xy - full_xy) < _EDGE_TOLERANCE_PX
    return np.where(is_close, full_xy, visible_xy.clip(*full_xy))


def _clip_silhouette(
    tester: VisibilityTester,
    placements: Sequence[Placement],
    edges: SilhouetteEdges,
    window_xy: Floats,
) -> tuple[SilhouetteEdges, Floats | None]:
    """Return `edges` clipped to `window_xy`, and the silhouette's bounds there, if any."""
    clipped = edges.clip_to_window(window_xy, tester.camera)
    # The extremes lie on an edge, or in a corner of the window that the silhouette covers.
    corners = compute_box_corners(window_xy)
    covered_corners = corners[np.isfinite(tester.cast_depths(placements, corners))]
    extremes = np.concatenate([clipped.project_endpoints(tester.lens), covered_corners])
    return clipped, compute_bounds(extremes).clip(*window_xy) if len(extremes) else None


def _compute_mask_bounds(mask: Bools, origin_xy: Ints) -> Floats:
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    bounds_xy = [[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]]
    return np.asarray(np.add(bounds_xy, origin_xy), float)


def _measure_instance(
    tester: VisibilityTester, instance: Instance, placements: Sequence[Placement]
) -> tuple[Floats, bool]:
    """Return the instance's bounds in model coordinates, and whether it crosses the near plane."""
    model_from_world = np.linalg.inv(instance.world_from_model)
    vertices = [
        transform_points(model_from_world @ placement.world_from_mesh, placement.mesh.vertices)
        for placement in placements
    ]
    depth_row = (tester.cam_from_world @ instance.world_from_model)[2]
    min_depth_m = min((points @ depth_row[:3]).min() for points in vertices) + depth_row[3]
    return compute_bounds(np.concatenate(vertices)), bool(min_depth_m < tester.camera.near_m)


def _annotate_opaque_instance(
    tester: VisibilityTester, instance: Instance, placements: Sequence[Placement]
) -> InstanceAnnotation:
    """Annotate an instance from the id pass and its silhouette edges."""
    frame_xy = tester.frame_xy
    bounds_m, crosses_near = _measure_instance(tester, instance, placements)
    all_edges = SilhouetteEdges.from_placements(placements, tester.camera)
    edges, full_xy = _clip_silhouette(tester, placements, all_edges, frame_xy)
    search_xy = frame_xy if crosses_near else full_xy
    if search_xy is None:
        return InstanceAnnotation(instance, bounds_m)
    origin, last = tester.to_pixel_indices(search_xy + np.array([[-1], [1]]))
    mask = tester.ids[origin[1] : last[1] + 1, origin[0] : last[0] + 1] == instance.pass_id

    # The mask bounds the visible region to within a pixel. Edge samples add the sharp tips, and
    # the features so thin that they pass between pixel centres.
    points, _ = edges.sample_points(tester.lens, SAMPLE_SPACING_PX)
    points_xy = tester.lens.project(points)
    is_isolated = ~(tester.get_neighbour_ids(points_xy) == instance.pass_id).any(axis=1)
    extremes: Floats = np.empty((0, 2))
    is_candidate = is_isolated.copy()
    if mask.any():
        extremes = _compute_mask_bounds(mask, origin)
        insets = np.minimum(tester.id_tolerance_px, (extremes[1] - extremes[0]) / 2)
        extremes += insets * [[1], [-1]]
        is_candidate |= ((points_xy < extremes[0]) | (points_xy > extremes[1])).any(axis=1)
    is_visible = is_candidate.copy()
    is_visible[is_candidate] = tester.is_unoccluded(points[is_candidate], instance.pass_id)
    extremes = np.concatenate([extremes, points_xy[is_visible]])
    columns, rows = (tester.to_pixel_indices(points_xy[is_visible & is_isolated]) - origin).T
    mask[rows, columns] = True

    if crosses_near:  # the projection is unbounded, so the full box is the visible one
        full_xy = compute_bounds(extremes).clip(*frame_xy) if len(extremes) else None
    if full_xy is None:
        return InstanceAnnotation(instance, bounds_m)
    full_box = _convert_to_box(full_xy, tester.size_xy)
    if not mask.any():
        return InstanceAnnotation(instance, bounds_m, full_box)

    amodal_xy = full_xy
    if crosses_near:
        amodal_xy = frame_xy
    elif (abs(full_xy - frame_xy) < _EDGE_TOLERANCE_PX).any():
        edges, padded_xy = _clip_silhouette(tester, placements, all_edges, tester.padded_frame_xy)
        amodal_xy = full_xy if padded_xy is None else padded_xy
    known_xy = compute_bounds(extremes).clip(*full_xy)
    outlying_xy = find_visible_extremes(tester, placements, known_xy, full_xy)
    columns, rows = (tester.to_pixel_indices(outlying_xy) - origin).T
    mask[rows, columns] = True
    visible_xy = compute_bounds(np.concatenate([extremes, outlying_xy])).clip(*full_xy)
    return InstanceAnnotation(
        instance,
        bounds_m,
        full_box,
        visible_box=_convert_to_box(_snap_bounds(visible_xy, full_xy), tester.size_xy),
        mask=mask,
        mask_origin_xy=(int(origin[0]), int(origin[1])),
        visible_fraction=round(estimate_visible_fraction(tester, placements, edges, amodal_xy), 4),
        keypoints=_annotate_keypoints(tester, instance, bounds_m),
    )


def _annotate_traced_instance(
    tester: VisibilityTester,
    tracer: RayTracer,
    instance: Instance,
    placements: Sequence[Placement],
    pixels_xy: Ints,
) -> InstanceAnnotation:
    """Annotate an instance that has holes or lies behind a clear surface, given its pixels."""
    bounds_m, crosses_near = _measure_instance(tester, instance, placements)
    window_xy = tester.frame_xy if crosses_near else tester.padded_frame_xy
    all_edges = SilhouetteEdges.from_placements(placements, tester.camera)
    edges, amodal_xy = _clip_silhouette(tester, placements, all_edges, window_xy)
    if amodal_xy is None:
        return InstanceAnnotation(instance, bounds_m)

    silhouette = TracedSilhouette(tester, tracer, instance.pass_id, edges, amodal_xy, pixels_xy)
    visible_xy = silhouette.compute_visible_bounds()
    full_xy = visible_xy if crosses_near else silhouette.compute_full_bounds()
    if full_xy is None:
        return InstanceAnnotation(instance, bounds_m)
    full_box = _convert_to_box(full_xy, tester.size_xy)
    if visible_xy is None:
        return InstanceAnnotation(instance, bounds_m, full_box)
    mask, origin_xy = silhouette.build_mask()
    return InstanceAnnotation(
        instance,
        bounds_m,
        full_box,
        visible_box=_convert_to_box(_snap_bounds(visible_xy, full_xy), tester.size_xy),
        mask=mask,
        mask_origin_xy=origin_xy,
        visible_fraction=round(silhouette.compute_visible_fraction(), 4),
        keypoints=_annotate_keypoints(tester, instance, bounds_m, tracer),
    )


def annotate_frame(
    frame: FrameSpec,
    ids: Ints,
    settings: LabelSettings = _DEFAULT_SETTINGS,
    depth_m: Floats | None = None,
) -> list[InstanceAnnotation]:
    """Return an annotation for each of `frame.instances`, including those out of view.

    Args:
        frame: The frame that was rendered.
        ids: The render's `(height, width)` id pass.
        settings: The scene's label settings.
        depth_m: The depth pass. It is corrected in place to match the masks behind clear surfaces.
    """
    tester = VisibilityTester(frame, ids)
    placements_by_id = defaultdict(list)
    for placement in frame.placements:
        placements_by_id[placement.pass_id].append(placement)
    tracer = RayTracer.from_frame(frame, settings.min_transmittance)
    traced_pixels = trace_masks(tester, tracer) if tracer else {}
    if tracer and depth_m is not None:
        correct_depth(tester, tracer, depth_m)

    def annotate_instance(instance: Instance) -> InstanceAnnotation:
        placements = placements_by_id[instance.pass_id]
        if tracer and (pixels_xy := traced_pixels.get(instance.pass_id)) is not None:
            return _annotate_traced_instance(tester, tracer, instance, placements, pixels_xy)
        return _annotate_opaque_instance(tester, instance, placements)

    return [annotate_instance(instance) for instance in frame.instances]
