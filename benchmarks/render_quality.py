"""Measure how far rendered frames are from converged references. Camera effects are off."""

import argparse
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import trimesh
import yaml
from PIL import Image
from skimage.metrics import structural_similarity

import synth
from benchmarks.common import PEERS_DIRECTORY, Subcommands, print_header, print_row, run_command
from synth.blender.interpreter import provide_blender_python
from synth.core.colour import linear_to_lab, srgb_to_linear
from synth.core.frame_spec import FIRST_INSTANCE_ID
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.scene.lookup import BUILTIN_SCENE_DIRECTORY
from synth.utils.progress import NULL_PROGRESS

SAMPLE_COUNTS = 1, 2, 4, 8, None  # None lets `standard` choose
# Each kind of part's model and material.
PART_KINDS = {
    "Matte": ("tube", {"hsv": [30, 0.6, 0.7], "roughness": 0.8}),
    "Glossy": ("tube", {"hsv": [210, 0.4, 0.6], "preset": "painted"}),
    "Translucent": ("tube", {"hsv": [210, 0.4, 0.8], "opacity": 0.5}),
    "Metal": ("tube", {"preset": "metal"}),
    "Thin wire": ("spring", {"hsv": [0, 0, 0.2]}),
    "Glass": ("tube", {"preset": "glass"}),
}


def read_rgb(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("RGB"))


def measure_ssim(options: argparse.Namespace, directory: Path) -> None:
    """Print each quality's SSIM on `scara_cell`.

    The reference is the frame's .blend file, rendered with --samples in every pixel.
    """
    scene_text = (BUILTIN_SCENE_DIRECTORY / "scara_cell.yaml").read_text()
    scene_text = scene_text.replace("../", f"{BUILTIN_SCENE_DIRECTORY.parent.as_posix()}/")
    scene_path = directory / "scene.yaml"
    scene_path.write_text(scene_text.replace("\ncamera:\n", "\ncamera:\n  effects: off\n"))
    blend_path = directory / "frame.blend"
    reference_path = directory / "reference.png"
    command = provide_blender_python(), PEERS_DIRECTORY / "converged_cycles.py"
    resolution = options.resolution
    references = []
    for index in range(options.frames):
        synth.blend(scene_path, blend_path, frame=index, resolution=resolution, quality="paper")
        run_command(*command, blend_path, reference_path, options.samples)
        references.append(read_rgb(reference_path))
    print_header("Quality", "Mean SSIM", "Each frame")
    for quality in ("standard", "paper", "high"):
        dataset = directory / quality
        synth.render(
            scene_path, dataset, frames=options.frames, resolution=resolution, quality=quality
        )
        image_paths = sorted(dataset.glob("images/*/*.png"), key=lambda path: path.name)
        scores = [
            structural_similarity(read_rgb(path), reference, channel_axis=2)
            for path, reference in zip(image_paths, references, strict=True)
        ]
        print_row(quality, f"{np.mean(scores):.3f}", ", ".join(f"{ssim:.3f}" for ssim in scores))


def write_part_models(directory: Path) -> None:
    angles = np.linspace(0, 12 * np.pi, 150)
    helix = np.column_stack([12 * np.cos(angles), 12 * np.sin(angles), 1.5 * angles])
    wires = [trimesh.creation.cylinder(0.4, segment=ends, sections=6) for ends in pairwise(helix)]
    trimesh.util.concatenate(wires).export(directory / "spring.stl")
    trimesh.creation.annulus(16, 20, 50).export(directory / "tube.stl")


def compute_part_errors(kind: str, options: argparse.Namespace, directory: Path) -> np.ndarray:
    """Return the mean CIE76 error for each of `SAMPLE_COUNTS`."""
    model, material = PART_KINDS[kind]
    entry = {"class": model, "model": f"{model}.stl", "units": "mm", "count": 3}
    scene = {
        "objects": [entry | {"material": material}],
        "environment": {"clutter": 3},
        "camera": {"effects": "off", "orbit": {"radius": [0.2, 0.25]}},
    }
    scene_path = directory / "scene.yaml"
    scene_path.write_text(yaml.safe_dump(scene))
    job = RenderJob(scene_path, Overrides(resolution=options.resolution), NULL_PROGRESS)
    errors_by_frame = []
    with job.open_renderer("cpu") as renderer:
        for frame in map(job.sample_frame, range(options.frames)):
            renders = []
            for sample_count in (*SAMPLE_COUNTS, options.samples):
                passes = renderer.blender.call("trace", replace(frame, samples=sample_count))
                renders.append(passes.apply_camera_effects(frame))
            part_mask = (renders[-1].ids >= FIRST_INSTANCE_ID).view(np.uint8)
            dilated_mask = cv2.dilate(part_mask, np.ones((3, 3), np.uint8)) > 0
            srgb = [render.image[dilated_mask] / 255 for render in renders]
            lab = np.array([linear_to_lab(srgb_to_linear(pixels)) for pixels in srgb])
            errors_by_frame.append(np.linalg.norm(lab[:-1] - lab[-1], axis=2).mean(axis=1))
    return np.mean(errors_by_frame, axis=0)


def measure_part_errors(options: argparse.Namespace, directory: Path) -> None:
    """Print the colour error of thin, metal and transparent parts, by samples per pixel.

    The error is the mean CIE76 distance from a render with --samples, over the parts' pixels and
    their neighbours.
    """
    write_part_models(directory)
    print_header("Parts", *(count or "standard" for count in SAMPLE_COUNTS))
    for kind in options.kinds:
        errors = compute_part_errors(kind, options, directory)
        print_row(kind, *(f"{error:.1f}" for error in errors))


def main() -> None:
    subcommands = Subcommands(__doc__)
    ssim_parser = subcommands.add("ssim", measure_ssim, frame_count=3, resolution=(640, 360))
    ssim_parser.add_argument("--samples", type=int, default=256, help="of the reference")
    parts_parser = subcommands.add(
        "parts", measure_part_errors, frame_count=4, resolution=(192, 144)
    )
    parts_parser.add_argument("--samples", type=int, default=64, help="of the reference")
    parts_parser.add_argument("--kinds", nargs="+", choices=PART_KINDS, default=PART_KINDS)
    subcommands.run()


if __name__ == "__main__":
    main()
