"""Scenes for the sets of real photos, and training and scoring against those photos."""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import trimesh
import yaml

import synth
from benchmarks.common import SYNTH_COMMAND, parse_absolute_path, parse_resolution, run_command
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.models import MODELS

HALVES = {"tuning": slice(0, None, 2), "held-out": slice(1, None, 2), "all": slice(None)}
SCORE_COLUMNS = "mAP50", "95% interval", "Each seed"

LMO_DISTANCE_M = 0.35, 1.5
LMO_CAMERA = {
    "camera_matrix": [[572.4114, 0, 325.2611], [0, 573.57043, 242.04899], [0, 0, 1]],
    "image_width": 640,
    "image_height": 480,
}
# The published working distance and camera of each set, keyed by a model that only it has.
_CAPTURE_SETUPS = {
    "holepuncher": (LMO_DISTANCE_M, LMO_CAMERA),  # lmo
    "distance_tube": ((0.15, 1), None),  # atwork
    "t_joint": ((0.885, 0.885), None),  # phoxi
}

_BLUR_FILTERS = (
    lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 2),
    lambda pixels: cv2.filter2D(pixels, -1, np.eye(7) / 7),
    lambda pixels: cv2.blur(pixels, (9, 1)),
)
_BGR_GAINS = (0.7, 0.97, 1.15), (1.15, 0.97, 0.78), (0.85, 1.05, 0.85), (0.5, 0.5, 0.5)
_NOISE_SIGMA = 4


def add_photo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=parse_absolute_path, metavar="PHOTOS")
    parser.add_argument("output_directory", type=parse_absolute_path, metavar="OUTPUT")
    parser.add_argument("--half", choices=HALVES, default="held-out", help="photos to score")
    parser.add_argument("--model", choices=MODELS, default="default")
    parser.add_argument("--resolution", type=parse_resolution, help="overrides the scene's")


def _write_primitives(directory: Path) -> list[Path]:
    meshes = {
        directory / "cube.stl": trimesh.creation.box([50, 50, 50]),
        directory / "cylinder.stl": trimesh.creation.cylinder(25, 50, sections=64),
        directory / "sphere.stl": trimesh.creation.icosphere(4, 30),
    }
    for path, mesh in meshes.items():
        mesh.export(path)
    return list(meshes)


def write_scene(photos: Path, directory: Path) -> Path:
    """Run `synth init` on `photos/models`, or on three primitives if the set has no models.

    Returns the scene file. An existing one is reused.
    """
    scene_path = directory / "scene.yaml"
    if scene_path.exists():
        return scene_path
    directory.mkdir(parents=True, exist_ok=True)
    model_paths = sorted(photos.resolve().glob("models/*")) or _write_primitives(directory)
    arguments = [*model_paths, "--units", "mm", "--out", scene_path]
    distance_m, camera = next(
        (_CAPTURE_SETUPS[path.stem] for path in model_paths if path.stem in _CAPTURE_SETUPS),
        (None, None),
    )
    if distance_m:
        arguments += ["--distance", *distance_m]
    if camera:
        (directory / "camera.json").write_text(json.dumps(camera))
        arguments += ["--camera", directory / "camera.json"]
    run_command(*SYNTH_COMMAND, "init", *arguments)
    return scene_path


def write_subset(photos: Path, half: str, parent_directory: Path) -> Path:
    """Write a dataset that lists `HALVES[half]` of the photos, sorted by name."""
    dataset = open_yolo_dataset(photos)
    items = sorted(dataset.items, key=lambda item: item.name)[HALVES[half]]
    directory = parent_directory / f"{photos.resolve().name}-{half}"
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "val.txt").write_text("".join(f"{item.image_path.resolve()}\n" for item in items))
    config = {"val": "val.txt", "names": dataset.class_names}
    (directory / "data.yaml").write_text(yaml.safe_dump(config))
    return directory


def write_degraded_copy(photos: Path) -> Path:
    """Copy a dataset to a sibling directory, adding blur, a colour cast and noise to each photo."""
    dataset = open_yolo_dataset(photos)
    directory = photos.with_name(f"{photos.name}-degraded")
    for kind in ("images", "labels"):
        (directory / kind / "val").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for index, item in enumerate(dataset.items):
        apply_blur = _BLUR_FILTERS[index % len(_BLUR_FILTERS)]
        pixels = apply_blur(cv2.imread(item.image_path)) * _BGR_GAINS[index % len(_BGR_GAINS)]
        pixels += rng.normal(0, _NOISE_SIGMA, pixels.shape)
        cv2.imwrite(directory / f"images/val/{index}.png", pixels.clip(0, 255).astype(np.uint8))
        shutil.copyfile(item.label_path, directory / f"labels/val/{index}.txt")
    config = {"val": "images/val", "names": dataset.class_names}
    (directory / "data.yaml").write_text(yaml.safe_dump(config))
    return directory


@dataclass(frozen=True)
class Score:
    map50_by_seed: tuple[float, ...]
    interval: tuple[float, float]  # the mean of the seeds' 95% bootstrap intervals

    @property
    def mean_map50(self) -> float:
        return fmean(self.map50_by_seed)

    def format_cells(self) -> tuple[str, str, str]:
        """Return the cells for `SCORE_COLUMNS`."""
        low, high = self.interval
        per_seed = ", ".join(f"{map50:.3f}" for map50 in self.map50_by_seed)
        return f"{self.mean_map50:.3f}", f"{low:.2f} to {high:.2f}", per_seed


def train_and_score(
    dataset: Path, runs_directory: Path, photos: Path, seed_count: int, **training_options
) -> Score:
    """Train once per seed, and score each run on `photos`.

    Runs and scores in `runs_directory` are reused, so changed code needs a new directory.
    """
    scores = []
    for seed in range(seed_count):
        run = synth.train(dataset, runs_directory / f"seed-{seed}", seed=seed, **training_options)
        score_path = run.folder / f"{photos.name}-{run.history.steps}.json"
        if not score_path.exists():
            evaluation = synth.evaluate(run.folder, photos, report=False)
            score_path.write_text(json.dumps([evaluation.map50, *evaluation.map50_interval]))
        scores.append(json.loads(score_path.read_text()))
    map50_by_seed, lower_bounds, upper_bounds = zip(*scores, strict=True)
    return Score(map50_by_seed, (fmean(lower_bounds), fmean(upper_bounds)))
