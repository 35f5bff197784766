"""Measure each default's contribution to mAP50 on real photos, changing one setting at a time.

The row `base` is the defaults plus `decoys: 0.35`, so `no-decoys` is the shipped configuration.
Seeds vary the training only. OUTPUT caches frames, runs and scores for later calls.
"""

from pathlib import Path

import trimesh
import yaml

import synth
from benchmarks.common import create_parser, print_header, print_row
from benchmarks.photo_sets import (
    SCORE_COLUMNS,
    add_photo_arguments,
    train_and_score,
    write_degraded_copy,
    write_scene,
    write_subset,
)

SINGLE_SEED_MIN_DIFFERENCE = 0.08  # a row whose mAP50 is this far from the base's gets one seed
BASE_OVERRIDES = {"validation": 0, "environment": {"decoys": 0.35}}
SCENE_OVERRIDES = {
    "base": {},
    "samples-2": {"samples": 2},
    "samples-4": {"samples": 4},
    "samples-32": {"quality": "paper"},
    "no-decoys": {"environment": {"decoys": 0}},
    "no-clutter": {"environment": {"clutter": 0}},
    "no-patterns": {"environment": {"patterns": False}},
    "no-effects": {"camera": {"effects": "off"}},
    "colours-unknown": {},
    "colours-matched": {},
}
# Each row's scene variant and `synth.train` options.
ROWS = {name: (name, {}) for name in SCENE_OVERRIDES} | {
    "no-pasting": ("base", {"paste": False}),
    "camera-recipe": ("base", {"recipe": "camera"}),
    "size-small": ("base", {"size": "small"}),
    "no-pretraining": ("base", {"weights": "none"}),
    "no-decoys-or-pasting": ("no-decoys", {"paste": False}),  # copy-paste adds its own distractors
}


def remove_model_colours(scene: dict, directory: Path) -> None:
    """Replace each model of `scene` by an STL copy, which stores no colour."""
    for entry in scene["objects"]:
        path = directory / f"{entry['class']}.stl"
        trimesh.load_mesh(directory / entry["model"]).export(path)
        entry["model"] = path.name


def write_variant(name: str, original_path: Path, tuning_photos: Path) -> Path:
    path = original_path.with_name(f"{name}.yaml")
    if path.exists():
        return path
    scene = yaml.safe_load(original_path.read_text())
    for key, value in (*BASE_OVERRIDES.items(), *SCENE_OVERRIDES[name].items()):
        scene[key] = scene.get(key, {}) | value if isinstance(value, dict) else value
    if name.startswith("colours"):
        remove_model_colours(scene, original_path.parent)
    temporary_path = path.with_suffix(".draft")
    temporary_path.write_text(yaml.safe_dump(scene, sort_keys=False))
    if name == "colours-matched":
        synth.match(temporary_path, tuning_photos)
    return temporary_path.rename(path)


def main() -> None:
    parser = create_parser(__doc__)
    add_photo_arguments(parser)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--degraded", action="store_true", help="add blur, colour casts and noise")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    directory = options.output_directory
    original_path = write_scene(options.photos, directory / "scenes")
    tuning_photos = write_subset(options.photos, "tuning", directory)
    scored_photos = write_subset(options.photos, options.half, directory)
    if options.degraded:
        scored_photos = write_degraded_copy(scored_photos)
    print_header("Row", *SCORE_COLUMNS)
    base_map50 = None
    for row in options.rows:
        variant, training_options = ROWS[row]
        dataset = directory / "frames" / variant
        scene_path = write_variant(variant, original_path, tuning_photos)
        synth.render(scene_path, dataset, frames=options.frames, resolution=options.resolution)
        paths = dataset, directory / "runs" / row, scored_photos
        training_options = training_options | {"model": options.model, "steps": options.steps}
        score = train_and_score(*paths, 1, **training_options)
        if base_map50 is None or abs(score.mean_map50 - base_map50) < SINGLE_SEED_MIN_DIFFERENCE:
            score = train_and_score(*paths, options.seeds, **training_options)
        if row == "base":
            base_map50 = score.mean_map50
        print_row(row, *score.format_cells())


if __name__ == "__main__":
    main()
