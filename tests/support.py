"""Small scenes of known geometry, for tests that render."""

import json

import numpy as np
import trimesh
import yaml
from PIL import Image

import synth
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS

# Looks along +Y from the origin, so that X is to the right and Z is up in the image.
LENS = {"fx": 200.0, "fy": 200.0, "cx": 79.5, "cy": 59.5}
FRONT_CAMERA = {
    "resolution": [160, 120],
    "intrinsics": LENS,
    "position": [0, 0, 0],
    "look_at": [0, 1, 0],
}


def write_box_model(directory, extents):
    """Write an STL box centred on the origin, and return its file name."""
    name = "box_" + "x".join(map(str, extents)) + ".stl"
    trimesh.creation.box(extents).export(directory / name)
    return name


def write_scene(directory, objects, name="scene.yaml", **settings):
    """Write a plain scene. An object's `box` key stands for a model of those extents."""

    def add_model(entry):
        entry = dict(entry)
        if "box" in entry:
            entry["model"] = write_box_model(directory, entry.pop("box"))
        for key in entry.keys() & {"children", "one_of"}:
            entry[key] = [add_model(child) for child in entry[key]]
        return entry

    directory.mkdir(parents=True, exist_ok=True)
    scene = {"frames": 1, "environment": "plain", "objects": [*map(add_model, objects)]} | settings
    (directory / name).write_text(yaml.safe_dump(scene, sort_keys=False))
    return directory / name


def create_converted_job(scene, **overrides):
    """Return a job whose models are converted, so that its frames can be sampled."""
    job = RenderJob(scene, Overrides(**overrides), NULL_PROGRESS)
    with job.open_renderer("cpu"):
        return job


def _list_frame_files(directory, kind):
    return sorted((directory / kind).glob("*/*"), key=lambda path: path.name)


def read_records(directory):
    return [json.loads(path.read_bytes()) for path in _list_frame_files(directory, "records")]


def read_images(directory):
    return [np.asarray(Image.open(path)) for path in _list_frame_files(directory, "images")]


def read_label_boxes(directory, size_wh=(160, 120)):
    """Return, for each frame, its label file's pairs of class id and pixel box."""
    frames = []
    for path in _list_frame_files(directory, "labels"):
        rows = np.array(path.read_text().split(), dtype=float).reshape(-1, 5)
        centres, halves = rows[:, 1:3] * size_wh, rows[:, 3:] * size_wh / 2
        boxes = np.hstack([centres - halves, centres + halves])
        frames.append(list(zip(rows[:, 0].astype(int).tolist(), boxes, strict=True)))
    return frames


def render_scene(directory, objects, **settings):
    scene = write_scene(directory, objects, **{"camera": FRONT_CAMERA} | settings)
    return synth.render(scene, directory / "out").folder


def read_contents(directory):
    """Return every visible file's bytes, by relative path."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
