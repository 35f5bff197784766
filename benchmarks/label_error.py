"""Measure the error of visible boxes against silhouettes computed by OpenCV and Shapely.

Each frame has five randomly rotated boxes and pins that occlude one another. A label's error is
that of its worst side, in pixels.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import shapely
import trimesh
import yaml

import synth
from benchmarks.common import create_parser, print_header, print_row
from synth.core.geometry import compute_box_corners

RESOLUTION = 160, 120
IMAGE_BOUNDS = shapely.box(0, 0, *RESOLUTION)
DISTORTIONS = {
    "pinhole": "off",
    "barrel": [-0.55, 0.3, 0.004, -0.003, 0],
    "pincushion": [0.9, 0.1, -0.003, 0.002, 0, 0.5, 0.1, 0],
}
# Front to back, and too far apart to intersect at any rotation.
EXTENTS_M_BY_DEPTH_M = {
    1: (0.3, 0.1, 0.2),
    1.5: (0.002, 0.002, 0.5),
    2.2: (0.6, 0.3, 0.4),
    3.1: (0.004, 0.004, 0.9),
    4: (0.5, 0.5, 0.5),
}


def write_scene(directory: Path, lens: str) -> Path:
    objects = []
    for index, (depth_m, extents_m) in enumerate(EXTENTS_M_BY_DEPTH_M.items()):
        trimesh.creation.box(extents_m).export(directory / f"{index}.stl")
        position = [[-0.3 * depth_m, 0.3 * depth_m], depth_m, [-0.2 * depth_m, 0.2 * depth_m]]
        pose = {"position": position, "rotation": [[0, 360]] * 3}
        objects.append({"class": f"layer_{index}", "model": f"{index}.stl"} | pose)
    scene = {
        "environment": "plain",
        "objects": objects,
        "camera": {
            "resolution": list(RESOLUTION),
            "intrinsics": {"fx": 230, "fy": 205, "cx": 71.3, "cy": 66.8},
            "position": [0, 0, 0],
            "look_at": [0, 1, 0],
            "effects": {"distortion": DISTORTIONS[lens]},
        },
        "labels": {"min_visible": 0.1, "min_size": 0, "min_contrast": 0},
    }
    (directory / "scene.yaml").write_text(yaml.safe_dump(scene, sort_keys=False))
    return directory / "scene.yaml"


def project_silhouette(camera: dict, instance: dict) -> shapely.Geometry:
    """Return a box-shaped instance's amodal silhouette in pixels, with lens distortion."""
    fx, fy, cx, cy = (camera["intrinsics"][key] for key in ("fx", "fy", "cx", "cy"))
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    pose = np.array(camera["cam_from_world"]) @ instance["world_from_model"]
    rotation = cv2.Rodrigues(pose[:3, :3])[0]

    def project_points(points: np.ndarray, distortion: list[float] | None) -> np.ndarray:
        coefficients = np.array(distortion or [0.0] * 5)
        return cv2.projectPoints(points, rotation, pose[:3, 3], matrix, coefficients)[0][:, 0] + 0.5

    corners = compute_box_corners(np.array(instance["bounds_m"]))
    undistorted = project_points(corners, None).astype(np.float32)
    hull = corners[cv2.convexHull(undistorted, returnPoints=False).ravel()]
    outline = np.linspace(hull, np.roll(hull, -1, axis=0), 40, endpoint=False, axis=1)
    return shapely.Polygon(project_points(outline.reshape(-1, 3), camera["distortion"])).buffer(0)


def iter_boxes(dataset: Path) -> Iterator[tuple]:
    """Yield each label's box, its expected box and its unoccluded box, all as pixel xyxy."""
    for record_path in dataset.glob("records/*/*.json"):
        record = json.loads(record_path.read_bytes())
        label_path = dataset / "labels" / record_path.parent.name / f"{record_path.stem}.txt"
        rows = np.array(label_path.read_text().split(), float).reshape(-1, 5)
        centres = rows[:, 1:3] * RESOLUTION
        half_sizes = rows[:, 3:] * RESOLUTION / 2
        boxes = np.hstack([centres - half_sizes, centres + half_sizes])
        box_by_class_id = dict(zip(rows[:, 0].astype(int), boxes, strict=True))
        occluders = shapely.Polygon()
        for instance in record["instances"]:
            silhouette = project_silhouette(record["camera"], instance) & IMAGE_BOUNDS
            if (box := box_by_class_id.get(instance["class_id"])) is not None:
                yield box, (silhouette - occluders).bounds, silhouette.bounds
            occluders |= silhouette


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--frames", type=int, default=400, help="per lens")
    options = parser.parse_args()
    print_header("Lens", "Boxes", "Occluded", "Median px", "99% px", "Max px", "Over 1 px")
    for lens in DISTORTIONS:
        with TemporaryDirectory() as directory:
            dataset = Path(directory, "dataset")
            synth.render(write_scene(Path(directory), lens), dataset, frames=options.frames)
            actual, expected, unoccluded = np.array(list(iter_boxes(dataset))).swapaxes(0, 1)
        errors_px = abs(actual - expected).max(axis=1)
        occluded_count = (abs(expected - unoccluded).max(axis=1) > 1).sum()
        quantiles = (f"{error:.2f}" for error in np.quantile(errors_px, (0.5, 0.99, 1)))
        print_row(lens, len(errors_px), occluded_count, *quantiles, (errors_px > 1).sum())


if __name__ == "__main__":
    main()
