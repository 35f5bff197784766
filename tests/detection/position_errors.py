"""Distance from each localised object to its own CAD surface, on rendered depth."""

import cv2
import numpy as np
import trimesh

from synth.dataset.manifest import Manifest
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.detection.boxes import Detections
from synth.detection.depth_io import read_depth
from synth.detection.localisation import Locator
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS


def _add_holes(depth_m, boxes_xyxy, rng):
    """Round to millimetres, and erase a fifth of the pixels and the centre of every box."""
    depth_m = np.where(rng.random(depth_m.shape) < 0.2, 0, depth_m.round(3))
    for left, top, right, bottom in boxes_xyxy:
        centre = int((left + right) / 2), int((top + bottom) / 2)
        cv2.circle(depth_m, centre, int(min(right - left, bottom - top) / 5), (0,), cv2.FILLED)
    return depth_m


def _collect_triangles(frame, instance_record):
    origin = np.array(instance_record["world_from_model"])[:3, 3]
    [pass_id] = [
        instance.pass_id
        for instance in frame.instances
        if instance.entry == instance_record["entry"]
        and np.allclose(instance.world_from_model[:3, 3], origin)
    ]
    return np.concatenate(
        [
            placement.compute_world_vertices()[placement.mesh.triangles]
            for placement in frame.placements
            if placement.pass_id == pass_id
        ]
    )


def _compute_distance_m(triangles, position):
    if position is None:
        return np.inf
    points = np.tile(position.xyz_m, (len(triangles), 1))
    nearest_points = trimesh.triangles.closest_point(triangles, points)
    return np.nanmin(np.linalg.norm(nearest_points - points, axis=1))


def measure_position_errors_m(dataset_directory, has_holes):
    """Return each labelled object's error in metres, or infinity where it has no position."""
    dataset = open_yolo_dataset(dataset_directory)
    manifest = Manifest.read(dataset_directory)
    resolution = tuple(manifest.scene["camera"]["resolution"])
    overrides = Overrides(seed=manifest.scene["seed"], resolution=resolution)
    job = RenderJob(manifest.scene_argument, overrides, NULL_PROGRESS)
    job.library.convert_models()
    job.environment_assets.convert()
    errors_m = []
    for item in dataset.items:
        record = dataset.read_record(item)
        frame = job.sample_frame(record["index"])
        instances = [instance for instance in record["instances"] if instance["label_box"]]
        detections = Detections.from_labels((0, instance["label_box"]) for instance in instances)
        depth_m = read_depth(item.get_sibling_path("depth", ".png")) * record["depth_step_m"]
        if has_holes:
            depth_m = _add_holes(depth_m, detections.boxes_xyxy, np.random.default_rng(frame.index))
        positions = Locator.from_record(record["camera"], resolution).locate(detections, depth_m)
        for instance, position in zip(instances, positions, strict=True):
            errors_m.append(_compute_distance_m(_collect_triangles(frame, instance), position))
    return np.array(errors_m)
