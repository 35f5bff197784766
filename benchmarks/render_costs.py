"""Measure what start-up, the environment, camera effects and large assemblies add to a render."""

import argparse
import json
import os
import struct
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import psutil
import trimesh
import yaml

import synth
from benchmarks.common import (
    SYNTH_COMMAND,
    Subcommands,
    format_resolution,
    print_header,
    print_row,
    time_call,
    time_synth,
)
from synth.blender.interpreter import PYTHON_VARIABLE, provide_blender_python
from synth.core.camera import Camera, CameraEffects
from synth.imaging.camera_effects import apply_camera_effects
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.scene.lookup import BUILTIN_SCENE_DIRECTORY
from synth.utils.progress import NULL_PROGRESS

MODELS_DIRECTORY = BUILTIN_SCENE_DIRECTORY.parent / "cad_models/scara_cell"
BARREL_DISTORTION = -0.2, 0.08, 0.0, 0.0, 0.0
TRIANGLES_PER_PART = 400
MATERIAL_COUNT = 12


def use_empty_cache(directory: Path) -> None:
    """Point `SYNTH_CACHE` at `directory`, keeping Blender's installed environment."""
    os.environ[PYTHON_VARIABLE] = str(provide_blender_python())
    os.environ["SYNTH_CACHE"] = str(directory)


def measure_startup(options: argparse.Namespace, directory: Path) -> None:
    """Time the whole command for one `scara_cell` frame, with an empty and a warm cache."""
    use_empty_cache(directory / "cache")
    resolution = format_resolution(options.resolution)
    for state in ("empty", "warm"):
        arguments = "--frames", 1, "--resolution", resolution, "--out", directory / state
        duration_s = time_synth("render", "scara_cell", *arguments)
        print(f"One frame at {resolution}, {state} cache: {duration_s:.2f} s")


def measure_peak_memory(options: argparse.Namespace, directory: Path) -> None:
    """Print the peak resident memory of `synth render` and of each of its subprocesses."""
    resolution = format_resolution(options.resolution)
    arguments = "--frames", str(options.frames), "--resolution", resolution, "--out", directory
    command = [*SYNTH_COMMAND, "render", "scara_cell", *arguments]
    peak_bytes_by_pid = {}
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with suppress(psutil.Error):
                for process in (parent, *parent.children(recursive=True)):
                    peak_bytes = peak_bytes_by_pid.get(process.pid, 0)
                    peak_bytes_by_pid[process.pid] = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.05)
    if parent.returncode:
        sys.exit(f"synth render exited with status {parent.returncode}.")
    print_header("Process", f"Peak GB at {resolution}")
    for pid, peak_bytes in peak_bytes_by_pid.items():
        print_row("synth" if pid == parent.pid else "subprocess", f"{peak_bytes / 1e9:.2f}")


def measure_environment(options: argparse.Namespace, directory: Path) -> None:
    """Time a scene of three parts on a bare floor and in the default environment."""
    model_names = "srx611/gripper.glb", "srx611/base.glb", "pallet.glb"
    model_paths = [MODELS_DIRECTORY / name for name in model_names]
    objects = [{"class": path.stem, "model": str(path)} for path in model_paths]
    bare_floor = {"environment": {"clutter": 0, "patterns": False}, "camera": {"effects": "off"}}
    scene_path = directory / "scene.yaml"
    size_options = {"frames": options.frames, "resolution": options.resolution}
    print_header("Environment", "Seconds per frame")
    for name, settings in (("bare floor", bare_floor), ("default", {})):
        scene_path.write_text(yaml.safe_dump({"objects": objects, **settings}))
        synth.render(scene_path, directory / f"{name} warm-up", frames=1, resolution=(16, 16))
        duration_s = time_call(synth.render, scene_path, directory / name, **size_options)
        print_row(name, f"{duration_s / options.frames:.2f}")


def time_effects_ms(cameras: list[Camera]) -> float:
    """Return the mean over `cameras` of the fastest of three calls."""
    canvas = cameras[0].lens.canvas
    shape = canvas.height, canvas.width
    rgba = np.random.default_rng(0).random((*shape, 4), np.float32)
    ids = np.zeros(shape, np.uint16)
    durations_s = [
        min(time_call(apply_camera_effects, camera, 0, rgba, ids, None) for _ in range(3))
        for camera in cameras
    ]
    return 1000 * np.mean(durations_s)


def measure_effects(options: argparse.Namespace, _directory: Path) -> None:
    """Time the camera effects of `scara_cell` frames on one thread, excluding Cycles."""
    cv2.setNumThreads(1)
    job = RenderJob("scara_cell", Overrides(resolution=options.resolution), NULL_PROGRESS)
    job.library.convert_models()
    cameras = [job.sample_frame(index).camera for index in range(options.frames)]
    baseline_ms = time_effects_ms([replace(camera, effects=CameraEffects()) for camera in cameras])
    default_ms = time_effects_ms(cameras)
    distorted_ms = time_effects_ms(
        [replace(camera, distortion=BARREL_DISTORTION) for camera in cameras]
    )
    print_header("Resolution", "No effects, ms", "Default effects add, ms", "Distortion adds, ms")
    durations_ms = baseline_ms, default_ms - baseline_ms, distorted_ms - default_ms
    print_row(format_resolution(options.resolution), *(f"{ms:.1f}" for ms in durations_ms))


def write_assembly(path: Path, part_count: int) -> None:
    """Write a GLB file of distinct tori on a cubic grid."""
    rng = np.random.default_rng(0)
    torus = trimesh.creation.torus(0.01, 0.004, major_sections=20, minor_sections=10)
    vertices = (torus.vertices * rng.uniform(0.6, 1.1, (part_count, 1, 3))).astype("<f4")
    index_bytes = torus.faces.astype("<u4").tobytes()
    grid_shape = (int(np.ceil(part_count ** (1 / 3))),) * 3
    translations = np.transpose(np.unravel_index(np.arange(part_count), grid_shape)) * 0.03
    rotations = trimesh.unitize(rng.normal(size=(part_count, 4)))
    accessors = []
    meshes = []
    nodes = []
    for index, part_vertices in enumerate(vertices):
        accessors.append(
            {
                "bufferView": 1,
                "byteOffset": index * part_vertices.nbytes,
                "componentType": 5126,
                "type": "VEC3",
                "count": len(part_vertices),
                "min": part_vertices.min(axis=0).tolist(),
                "max": part_vertices.max(axis=0).tolist(),
            }
        )
        primitive = {"attributes": {"POSITION": index}, "indices": part_count}
        meshes.append({"primitives": [primitive | {"material": index % MATERIAL_COUNT}]})
        pose = {"translation": translations[index].tolist(), "rotation": rotations[index].tolist()}
        nodes.append({"name": f"part {index}", "mesh": index} | pose)
    accessors.append(
        {"bufferView": 0, "componentType": 5125, "type": "SCALAR", "count": torus.faces.size}
    )
    vertex_view = {"byteOffset": len(index_bytes), "byteLength": vertices.nbytes, "byteStride": 12}
    binary_chunk = index_bytes + vertices.tobytes()
    document = {
        "asset": {"version": "2.0"},
        "buffers": [{"byteLength": len(binary_chunk)}],
        "bufferViews": [{"buffer": 0, "byteLength": len(index_bytes)}, {"buffer": 0} | vertex_view],
        "accessors": accessors,
        "materials": [
            {"pbrMetallicRoughness": {"baseColorFactor": [*rgb, 1]}}
            for rgb in rng.random((MATERIAL_COUNT, 3)).tolist()
        ],
        "meshes": meshes,
        "nodes": nodes,
        "scenes": [{"nodes": list(range(part_count))}],
    }
    json_chunk = json.dumps(document).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    body = struct.pack("<I4s", len(json_chunk), b"JSON") + json_chunk
    body += struct.pack("<I4s", len(binary_chunk), b"BIN\0") + binary_chunk
    path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body)


def measure_assembly(options: argparse.Namespace, directory: Path) -> None:
    """Time `synth inspect` on a large assembly with an empty cache, then its first frame.

    Every part is a distinct torus, so instancing saves nothing. The assembly is one labelled
    object in the default environment.
    """
    use_empty_cache(directory / "cache")
    scene_path = directory / "scene.yaml"
    scene_path.write_text("objects: [{class: assembly, model: assembly.glb, count: 1}]\n")
    size_arguments = "--frames", 1, "--resolution", format_resolution(options.resolution)
    print_header("Parts", "Triangles", "Conversion, s", "First frame, s")
    for part_count in options.parts:
        write_assembly(directory / "assembly.glb", part_count)
        conversion_s = time_synth("inspect", directory / "assembly.glb")
        dataset = directory / f"dataset-{part_count}"
        frame_s = time_synth("render", scene_path, *size_arguments, "--out", dataset)
        counts = f"{part_count:,}", f"{TRIANGLES_PER_PART * part_count:,}"
        print_row(*counts, f"{conversion_s:.1f}", f"{frame_s:.1f}")


def main() -> None:
    subcommands = Subcommands(__doc__)
    subcommands.add("startup", measure_startup, resolution=(640, 360))
    subcommands.add("memory", measure_peak_memory, frame_count=4, resolution=(1920, 1080))
    subcommands.add("environment", measure_environment, frame_count=100, resolution=(640, 480))
    subcommands.add("effects", measure_effects, frame_count=40, resolution=(1920, 1080))
    assembly_parser = subcommands.add("assembly", measure_assembly, resolution=(640, 480))
    assembly_parser.add_argument("--parts", type=int, nargs="+", default=[5_000, 50_000])
    subcommands.run()


if __name__ == "__main__":
    main()
