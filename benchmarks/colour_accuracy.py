"""Measure how well `synth match` recovers class colours, and how well augmentation keeps them."""

import argparse
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import trimesh
import yaml

import synth
from augment import Recipe, load_recipe
from benchmarks.common import Subcommands, print_header, print_row
from synth.augmentation.class_colours import convert_to_lab, fit_recipe
from synth.core.colour import subtract_hsv
from synth.dataset.label_conversion import record_to_labels
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.imaging.image_io import read_pixels

type Sample = tuple[np.ndarray, list]  # an RGB image and its labels

MAX_IMAGE_COUNT = 200
HSV_BY_CLASS = {
    f"class_{index}": [(358 + 30 * index) % 360, (0.85, 0.65, 0.45)[index % 3], value]
    for index, value in enumerate([0.75, 0.5, 0.85, 0.35, 0.65] * 2 + [0.75, 0.5])
}
LIGHTING_SETTINGS = {
    "white": {
        "environment": {"hdris": ["studio"], "lamps": [1, 2], "lamp_temperature": 6500},
        "camera": {"effects": {"white_balance": "off"}},
    },
    "default": {},
}


def create_meshes() -> list[trimesh.Trimesh]:
    """Return a cube, a sphere, a torus and an L-shape."""
    arm = trimesh.creation.box((0.08, 0.015, 0.015))
    leg = trimesh.creation.box((0.015, 0.08, 0.015)).apply_translation((0.0325, 0.0475, 0))
    sphere = trimesh.creation.icosphere(3, 0.025)
    torus = trimesh.creation.torus(0.035, 0.007)
    return [trimesh.creation.box([0.04] * 3), sphere, torus, arm + leg]


def write_scenes(directory: Path, settings: dict) -> tuple[Path, Path]:
    """Write the ground-truth scene and a copy without colours, and return their paths."""
    directory.mkdir()
    meshes = create_meshes()
    for index, mesh in enumerate(meshes):
        mesh.export(directory / f"{index}.stl")
    colourless_objects = [
        {"class": name, "model": f"{index % len(meshes)}.stl"}
        for index, name in enumerate(HSV_BY_CLASS)
    ]
    material = {"jitter": [0, 0, 0], "roughness": [0.15, 0.7]}
    coloured_objects = [
        entry | {"count": [0, 1], "material": material | {"hsv": HSV_BY_CLASS[entry["class"]]}}
        for entry in colourless_objects
    ]
    camera = {"orbit": {"fill": [0.8, 1.4]}} | settings.get("camera", {})
    scenes = {
        directory / "coloured.yaml": settings | {"objects": coloured_objects, "camera": camera},
        directory / "colourless.yaml": {"objects": colourless_objects, "environment": "plain"},
    }
    for path, scene in scenes.items():
        path.write_text(yaml.safe_dump(scene))
    return tuple(scenes)


def copy_first_images(dataset_directory: Path, image_count: int, output_directory: Path) -> None:
    """Copy images and YOLO labels, but not the records, which contain masks."""
    dataset = open_yolo_dataset(dataset_directory)
    output_directory.mkdir(exist_ok=True)
    (output_directory / "classes.txt").write_text("\n".join(dataset.class_names))
    for item in sorted(dataset.items, key=lambda item: item.name)[:image_count]:
        shutil.copy(item.image_path, output_directory)
        shutil.copy(item.label_path, output_directory)


def measure_match_error(options: argparse.Namespace, directory: Path) -> None:
    """Print the error of `synth match` on renders of twelve known colours.

    It reads only images and YOLO boxes: those of all frames, then those of the first fifth.
    """
    error_titles = "Mean hue error", "Max hue error", "Mean saturation error", "Mean value error"
    print_header("Lighting", "Boxes per class", *error_titles, "Classes with a second colour")
    for lighting in options.lighting:
        scenes = directory / lighting
        coloured_path, colourless_path = write_scenes(scenes, LIGHTING_SETTINGS[lighting])
        dataset = scenes / "dataset"
        synth.render(coloured_path, dataset, frames=options.frames, resolution=options.resolution)
        for image_count in (options.frames, max(1, options.frames // 5)):
            photos = scenes / f"photos-{image_count}"
            copy_first_images(dataset, image_count, photos)
            matches = synth.match(colourless_path, photos, photos.with_suffix(".yaml")).matches
            actual_hsv = np.array([match.colours[0] for match in matches.values()])
            expected_hsv = np.array([HSV_BY_CLASS[name] for name in matches])
            errors = abs(subtract_hsv(actual_hsv, expected_hsv))
            hue_error, saturation_error, value_error = errors.mean(axis=0)
            print_row(
                lighting,
                f"{np.mean([match.samples for match in matches.values()]):.0f}",
                f"{hue_error:.1f}",
                f"{errors[:, 0].max():.0f}",
                f"{saturation_error:.2f}",
                f"{value_error:.2f}",
                f"{sum(len(match.colours) > 1 for match in matches.values())} of {len(matches)}",
            )


def measure_colours(samples: Iterable[Sample]) -> dict[int, list[np.ndarray]]:
    """Return each label's median CIELAB colour, grouped by class id."""
    colours = defaultdict(list)
    for image, labels in samples:
        for label in labels:
            mask = label.to_cropped_mask(image.shape[1::-1])
            crop = image[mask.region]
            height, width = mask.pixels.shape
            centre = crop[height // 4 : height - height // 4, width // 4 : width - width // 4]
            pixels = crop[mask.pixels] if label.has_shape else centre.reshape(-1, 3)
            colours[label.class_id].append(convert_to_lab(np.median(pixels, axis=0)))
    return colours


def augment_samples(samples: list[Sample], recipe: Recipe, copy_count: int) -> Iterator[Sample]:
    for sample_index, (image, labels) in enumerate(samples):
        for copy_index in range(copy_count):
            augmented = recipe(image, labels, np.random.default_rng([sample_index, copy_index]))
            yield augmented.image, augmented.labels


def measure_class_confusion(options: argparse.Namespace, _directory: Path) -> None:
    """Print the fraction of objects whose colour is nearest to another class's median.

    Each recipe runs at its full range, and again if `fit_recipe` narrows it. A colour is the median
    within the mask, or within the central half of a box. Distances are CIE76.
    """
    dataset = open_yolo_dataset(options.dataset)
    items = [replace(item, split="train") for item in dataset.items[:MAX_IMAGE_COUNT]]
    dataset = replace(dataset, items=items)
    samples = []
    for item in items:
        labels = record_to_labels(dataset.read_record(item), use_amodal_boxes=False)
        visible_labels = [label for label in labels if label.visible_fraction]
        samples.append((read_pixels(item.image_path), visible_labels))
    original_colours = measure_colours(samples)
    class_ids = sorted(original_colours)
    medians = np.array([np.median(original_colours[class_id], axis=0) for class_id in class_ids])

    def print_confusion(title: str, colours: dict[int, list[np.ndarray]]) -> None:
        fractions = []
        for index, class_id in enumerate(class_ids):
            distances = np.linalg.norm(np.reshape(colours[class_id], (-1, 1, 3)) - medians, axis=2)
            fractions.append(np.mean(distances.argmin(axis=1) != index))
        print_row(title, *(f"{fraction:.1%}" for fraction in (np.mean(fractions), *fractions)))

    print_header("Images", "Mean", *(dataset.class_names[class_id] for class_id in class_ids))
    print_confusion("originals", original_colours)
    for name in ("camera", "transfer"):
        recipes = {name: load_recipe(name)}
        if (fitted := fit_recipe(recipes[name], dataset)) is not recipes[name]:
            recipes[f"{name} at {fitted.colour_strength}"] = fitted
        for title, recipe in recipes.items():
            augmented = augment_samples(samples, recipe, options.copies)
            print_confusion(title, measure_colours(augmented))


def main() -> None:
    subcommands = Subcommands(__doc__)
    match_parser = subcommands.add(
        "match", measure_match_error, frame_count=60, resolution=(320, 240)
    )
    match_parser.add_argument(
        "--lighting", nargs="+", choices=LIGHTING_SETTINGS, default=LIGHTING_SETTINGS
    )
    augment_parser = subcommands.add("augment", measure_class_confusion)
    augment_parser.add_argument("dataset", type=Path, metavar="DATASET")
    augment_parser.add_argument("--copies", type=int, default=10)
    subcommands.run()


if __name__ == "__main__":
    main()
