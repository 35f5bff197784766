"""Compare mAP50 on Linemod-Occluded after timed renders by synth and by BlenderProc's BOP recipe.

Both renderers get the same models, camera and distance, and the same trainer, with masks. synth's
procedural textures and distractors replace those that the recipe downloads. Without --blenderproc,
only synth's row is measured. OUTPUT caches finished renders, runs and scores.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import trimesh
import yaml

import synth
from benchmarks.common import (
    PEERS_DIRECTORY,
    create_parser,
    parse_absolute_path,
    print_header,
    print_row,
    run_command,
)
from benchmarks.photo_sets import (
    LMO_CAMERA,
    LMO_DISTANCE_M,
    SCORE_COLUMNS,
    add_photo_arguments,
    train_and_score,
    write_scene,
    write_subset,
)
from synth.core.colour import hsv_to_linear, linear_to_srgb, sample_natural_hsv
from synth.dataset.yolo_format import format_polygon_label
from synth.exporters.polygons import trace_outline
from synth.procedural.meshes import OBJECT_MESH_IDS, get_distractor_mesh
from synth.procedural.textures import generate_texture

MIN_MASK_AREA_PX = 40
INITIAL_FRAME_COUNT = 20
ASSET_COUNT = 42


def generate_base_texture(rng: np.random.Generator, size_px: int) -> np.ndarray:
    return generate_texture(rng, size_px, lambda _, size: np.full((size, size, 3), 128, np.uint8))


def write_assets(directory: Path) -> dict[str, list[Path]]:
    """Write procedural textures and distractors, and return their paths by kind."""
    rng = np.random.default_rng(0)
    texture_paths = []
    mesh_paths = []
    for mesh_id in OBJECT_MESH_IDS[:ASSET_COUNT]:
        texture_paths.append(directory / f"texture-{mesh_id}.png")
        cv2.imwrite(texture_paths[-1], generate_texture(rng, 2048, generate_base_texture))
        rgb = 255 * linear_to_srgb(np.array(hsv_to_linear(*sample_natural_hsv(rng))))
        mesh = get_distractor_mesh(mesh_id)
        vertices_mm = mesh.vertices * rng.uniform(40, 120)
        coloured = trimesh.Trimesh(vertices_mm, mesh.triangles, vertex_colors=rgb.astype(np.uint8))
        mesh_paths.append(directory / f"distractor-{mesh_id}.ply")
        coloured.export(mesh_paths[-1])
    return {"textures": texture_paths, "distractors": mesh_paths}


def render_with_blenderproc(options: argparse.Namespace, minutes: float, dataset: Path) -> None:
    for subdirectory in ("images/train", "labels/train", "assets"):
        (dataset / subdirectory).mkdir(parents=True)
    model_paths = sorted(options.photos.resolve().glob("models/*.ply"))
    resolution = LMO_CAMERA["image_width"], LMO_CAMERA["image_height"]
    job = write_assets(dataset / "assets") | {
        "models": model_paths,
        "intrinsics": LMO_CAMERA["camera_matrix"],
        "resolution": resolution,
        "distance": LMO_DISTANCE_M,
        "minutes": minutes,
        "output_directory": dataset / "images/train",
    }
    (dataset / "job.json").write_text(json.dumps(job, default=str))
    run_command(options.blenderproc, PEERS_DIRECTORY / "blenderproc_bop.py", dataset / "job.json")
    for path in dataset.glob("images/train/*.npy"):
        category_ids = np.load(path).T
        lines = []
        for class_id in range(len(model_paths)):
            mask = (category_ids == class_id + 1).astype(np.uint8)
            if mask.sum() >= MIN_MASK_AREA_PX:
                polygon = (trace_outline(mask) + 0.5).tolist()
                lines.append(format_polygon_label(class_id, polygon, resolution))
        (dataset / f"labels/train/{path.stem}.txt").write_text("".join(lines))
        path.unlink()
    config = {"train": "images/train", "names": [path.stem for path in model_paths]}
    (dataset / "data.yaml").write_text(yaml.safe_dump(config))


def render_with_synth(options: argparse.Namespace, minutes: float, dataset: Path) -> None:
    """Render as many frames as fit in `minutes`, in rounds of 85% of the remaining time."""
    start_s = time.monotonic()
    scene_path = write_scene(options.photos, dataset.with_name("scene"))
    frame_count = 0
    extra_count = INITIAL_FRAME_COUNT
    while extra_count >= INITIAL_FRAME_COUNT / 2:
        frame_count += extra_count
        synth.render(scene_path, dataset, frames=frame_count, resolution=options.resolution)
        elapsed_s = time.monotonic() - start_s
        extra_count = int(0.85 * (60 * minutes - elapsed_s) * frame_count / elapsed_s)
    print(f"synth rendered for {elapsed_s / 60:.1f} minutes")


def main() -> None:
    parser = create_parser(__doc__)
    add_photo_arguments(parser)
    parser.add_argument(
        "--blenderproc",
        type=parse_absolute_path,
        metavar="PYTHON",
        help="an interpreter with bpy==4.2.* and blenderproc==2.8.0",
    )
    parser.add_argument("--blenderproc-minutes", type=float, default=30)
    parser.add_argument("--synth-minutes", type=float, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    directory = options.output_directory
    renderers = [("synth", render_with_synth, options.synth_minutes)]
    if options.blenderproc:
        renderers.insert(0, ("BlenderProc", render_with_blenderproc, options.blenderproc_minutes))
    for name, render, minutes in renderers:
        completion_marker = directory / f"{name}-{minutes:g}-minutes"
        if completion_marker.exists():
            continue
        if (directory / name).exists():
            sys.exit(
                f"{directory / name} is not a finished {minutes:g}-minute render. "
                "Pass a new OUTPUT directory."
            )
        render(options, minutes, directory / name)
        completion_marker.touch()
    photos = write_subset(options.photos, options.half, directory)
    print_header("Renderer", "Minutes", "Frames", *SCORE_COLUMNS)
    for name, _, minutes in renderers:
        paths = directory / name, directory / f"{name}-runs", photos
        score = train_and_score(*paths, options.seeds, model=options.model, steps=options.steps)
        frame_count = len(list(directory.glob(f"{name}/images/*/*.png")))
        print_row(name, f"{minutes:g}", frame_count, *score.format_cells())


if __name__ == "__main__":
    main()
