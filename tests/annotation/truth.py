"""Real renders with reference silhouettes computed by OpenCV and Shapely."""

import cv2
import numpy as np
import shapely

from synth.core.geometry import compute_box_corners
from tests.support import FRONT_CAMERA, read_label_boxes, read_records, render_scene

FRAME = shapely.box(0, 0, 160, 120)
DISTORTIONS = {
    "pinhole": "off",
    "barrel": [-0.55, 0.3, 0.004, -0.003, 0],
    "pincushion": [0.9, 0.1, -0.003, 0.002, 0, 0.5, 0.1, 0],
}


def project_points(record, instance, points):
    lens = record["camera"]["intrinsics"]
    matrix = np.array([[lens["fx"], 0, lens["cx"]], [0, lens["fy"], lens["cy"]], [0, 0, 1]])
    pose = np.array(record["camera"]["cam_from_world"]) @ instance["world_from_model"]
    rotation = cv2.Rodrigues(pose[:3, :3])[0]
    distortion = np.array(record["camera"]["distortion"] or [0.0] * 5)
    return cv2.projectPoints(points, rotation, pose[:3, 3], matrix, distortion)[0][:, 0] + 0.5


def compute_silhouette(record, instance):
    corners = compute_box_corners(np.array(instance["bounds_m"]))
    undistorted = project_points(
        {"camera": record["camera"] | {"distortion": None}}, instance, corners
    )
    hull = corners[cv2.convexHull(undistorted.astype(np.float32), returnPoints=False).ravel()]
    points = np.linspace(hull, np.roll(hull, -1, axis=0), 40, endpoint=False, axis=1).reshape(-1, 3)
    return shapely.Polygon(project_points(record, instance, points)).buffer(0)


def layered_cases(directory, lens, frames, scenery=()):
    """Render randomly rotated boxes and pins at disjoint depths, and return reference cases."""
    shapes = [
        (0.3, 0.1, 0.2),
        (0.002, 0.002, 0.5),
        (0.6, 0.3, 0.4),
        (0.004, 0.004, 0.9),
        (0.5,) * 3,
    ]
    objects = [
        {
            "class": f"layer_{index}",
            "box": shape,
            "position": [[-0.3 * depth, 0.3 * depth], depth, [-0.2 * depth, 0.2 * depth]],
            "rotation": [[0, 360]] * 3,
        }
        for index, (shape, depth) in enumerate(zip(shapes, (1, 1.5, 2.2, 3.1, 4), strict=True))
    ]
    camera = FRONT_CAMERA | {"intrinsics": {"fx": 230, "fy": 205, "cx": 71.3, "cy": 66.8}}
    camera["effects"] = {"distortion": DISTORTIONS[lens]}
    settings = {"min_visible": 0.1, "min_size": 0, "min_contrast": 0}  # geometry alone decides
    directory = render_scene(
        directory, [*objects, *scenery], frames=frames, camera=camera, labels=settings
    )
    cases = []
    for record, lines in zip(read_records(directory), read_label_boxes(directory), strict=True):
        occluders = shapely.Polygon()
        for instance in record["instances"]:
            amodal = compute_silhouette(record, instance)
            cases.append((instance, dict(lines).get(instance["class_id"]), amodal, occluders))
            occluders = occluders | amodal
    return cases
