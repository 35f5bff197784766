"""`synth.init`: writes a scene file with one class for each CAD model."""

import glob
import json
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from synth.cad.conversion import ModelFileIndex, run_conversions
from synth.cad.formats import FORMATS_BY_SUFFIX, UNSUPPORTED_FORMAT_MESSAGES
from synth.cad.inspection import (
    Inspection,
    ShapeSignature,
    format_extents,
    inspect_converted_model,
    validate_units,
)
from synth.cad.library import ModelLoader
from synth.scene.lookup import LOCAL_SCENE
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

MAX_MODEL_COUNT = 1000
_MAX_SIZE_RATIO = 30
_MAX_DISTANCE_M = 10_000
_IGNORED_FILE_PREFIXES = (".", "~$")  # AppleDouble files and SolidWorks lock files


@dataclass(frozen=True)
class InitResult:
    scene: Path
    classes: dict[str, Inspection]
    notes: list[str]


@dataclass(frozen=True)
class _InspectedModel:
    path: Path
    inspection: Inspection
    signature: ShapeSignature


def _is_model_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_model_format = suffix in FORMATS_BY_SUFFIX or suffix in UNSUPPORTED_FORMAT_MESSAGES
    return is_model_format and not path.name.startswith(_IGNORED_FILE_PREFIXES)


def _expand_path(path: Path) -> Iterator[Path]:
    """Yield the files of a file path, a directory or a glob pattern, in sorted order."""
    if path.is_dir():
        for directory, subdirectories, file_names in os.walk(path):
            subdirectories[:] = sorted(
                name for name in subdirectories if not name.startswith((".", "__MACOSX"))
            )
            yield from (Path(directory, name) for name in sorted(file_names))
    elif path.exists():
        yield path
    elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        for match in matches:  # Windows shells do not expand patterns
            yield from _expand_path(Path(match))
    else:
        raise SynthError(f"{path} does not exist. Pass model files, or a directory of them.")


def find_model_files(inputs: Iterable[str | Path]) -> tuple[list[Path], list[str]]:
    """Return the readable model files, and export instructions for unexported native CAD files."""
    input_paths = [Path(name).expanduser() for name in inputs]
    unique_paths: dict[Path, Path] = {}
    for input_path in input_paths:
        for path in filter(_is_model_file, _expand_path(input_path)):
            unique_paths.setdefault(path.resolve(), path)
            if len(unique_paths) > MAX_MODEL_COUNT:
                raise SynthError(
                    f"models matches more than {MAX_MODEL_COUNT} files. Pass fewer files, or a "
                    "smaller directory."
                )
    model_paths = [
        path for path in unique_paths.values() if path.suffix.lower() in FORMATS_BY_SUFFIX
    ]
    exported_stems = {path.stem.casefold() for path in model_paths}
    instructions = [
        f"{path} {UNSUPPORTED_FORMAT_MESSAGES[path.suffix.lower()]}"
        for path in unique_paths.values()
        if path.suffix.lower() not in FORMATS_BY_SUFFIX
        and not {path.stem.casefold(), Path(path.stem).stem.casefold()} & exported_stems
    ]
    if not model_paths:
        raise SynthError(
            "\n".join(instructions)
            or f"{', '.join(map(str, input_paths[:3]))}: no model file. Supported formats: "
            f"{' '.join(FORMATS_BY_SUFFIX)}."
        )
    return model_paths, instructions


def make_class_names(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem, made unique with its directories, its format or its index."""
    names = [" ".join(path.stem.split()) or "part" for path in paths]
    for qualifiers in (
        [path.resolve().parent.name for path in paths],
        [path.resolve().parent.parent.name for path in paths],
        [path.suffix[1:].lower() for path in paths],
        [str(paths.index(path) + 1) for path in paths],
    ):
        distinct_pairs = set(zip(map(str.casefold, names), qualifiers, strict=True))
        qualifier_counts = Counter(name for name, _ in distinct_pairs)
        names = [
            f"{name}_{qualifier}" if qualifier_counts[name.casefold()] > 1 else name
            for name, qualifier in zip(names, qualifiers, strict=True)
        ]
    return names


def _inspect_models(
    paths: Sequence[Path], units: str | None, progress: Progress
) -> Iterator[_InspectedModel]:
    file_index = ModelFileIndex()
    loaders = {path: ModelLoader.from_path(path, file_index) for path in paths}
    dependencies = {  # a URDF's meshes and a USD stage's layers are not classes
        dependency.resolve()
        for path, loader in loaders.items()
        for visual in loader.visuals
        for dependency in (visual.source.request.path, *visual.source.dependencies)
        if dependency != path.absolute()
    }
    loaders = {
        path: loader for path, loader in loaders.items() if path.resolve() not in dependencies
    }
    progress.log_message(f"Reading {len(loaders)} {'models' if len(loaders) > 1 else 'model'}")
    run_conversions(task for loader in loaders.values() for task in loader.list_import_tasks())
    for path, loader in loaders.items():
        has_unit = loader.is_robot or loader.assemblies[0].metadata.unit_m
        inspection, meshes = inspect_converted_model(path, loader, None if has_unit else units)
        yield _InspectedModel(path, inspection, ShapeSignature.from_meshes(meshes))


def _remove_duplicate_exports(
    models: Sequence[_InspectedModel], notes: list[str]
) -> list[_InspectedModel]:
    """Keep one of the files with the same stem and shape, and add a note for each other one."""
    suffixes = list(FORMATS_BY_SUFFIX)

    def get_rank(model: _InspectedModel) -> tuple[bool, int]:
        return model.inspection.colourless, suffixes.index(model.path.suffix.lower())

    preferred_by_stem: dict[Path, _InspectedModel] = {}
    duplicate_paths = set()
    for model in sorted(models, key=get_rank):
        preferred = preferred_by_stem.setdefault(model.path.with_suffix(""), model)
        if preferred is not model and preferred.signature.has_same_shape(model.signature):
            notes.append(f"{model.path} is left out, as {preferred.path.name} is the same part.")
            duplicate_paths.add(model.path)
    return [model for model in models if model.path not in duplicate_paths]


def _have_same_appearance(model: _InspectedModel, reference: _InspectedModel) -> bool:
    first, second = model.inspection, reference.inspection
    return (
        (first.colourless or second.colourless or first.colours == second.colours)
        and first.textures == second.textures
        and model.signature.has_same_shape(reference.signature)
    )


def _describe_similar_classes(
    classes: dict[str, _InspectedModel], has_distance: bool
) -> Iterator[str]:
    groups: list[list[str]] = []
    for name, model in classes.items():
        for group in groups:
            if _have_same_appearance(model, classes[group[0]]):
                group.append(name)
                break
        else:
            groups.append([name])
    for group in groups:
        if len(group) == 1:
            continue
        names = ", ".join(group)
        if all(
            classes[name].signature.has_same_size(classes[group[0]].signature) for name in group
        ):
            yield (
                f"{names} have the same shape and size. If they are one part, keep one class. "
                "If their colours differ, set them with `synth match`."
            )
        else:
            hint = (
                "Keep the working distance range below their size ratio, and use the real lens."
                if has_distance
                else "Set the working distance with --distance MIN MAX or camera.orbit.radius."
            )
            yield f"{names} differ only in size, which is ambiguous at an unknown distance. {hint}"


def _describe_model_problems(classes: dict[str, _InspectedModel]) -> Iterator[str]:
    sizes_m = {name: max(model.inspection.extents_m) for name, model in classes.items()}
    smallest = min(sizes_m, key=sizes_m.__getitem__)
    largest = max(sizes_m, key=sizes_m.__getitem__)
    if (ratio := sizes_m[largest] / sizes_m[smallest]) > _MAX_SIZE_RATIO:
        yield f"{largest} is {ratio:,.0f} times as long as {smallest}. Check their units."
    for model in classes.values():
        for texture in model.inspection.missing_textures:
            yield f"{model.path}: the texture {texture} is missing. Copy it to the same directory."


def _format_scalar(text: str) -> str:
    """Return `text` as a YAML scalar, quoted only if necessary."""
    is_plain = re.fullmatch(r"[\w./][\w./ -]*", text) and yaml.safe_load(text) == text
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _format_path(path: Path, scene_path: Path) -> str:
    """Return `path` as a YAML scalar, relative to the scene if they share a top-level directory."""
    output_path = path.parent.resolve() / path.name
    scene_directory = scene_path.resolve().parent
    if output_path.parts[:2] == scene_directory.parts[:2] or scene_directory in output_path.parents:
        output_path = Path(os.path.relpath(output_path, scene_directory))
    if re.search("[\ud800-\udfff]", str(output_path)):
        raise SynthError(f"The path {str(path)!a} is not UTF-8. Rename the file.")
    return _format_scalar(output_path.as_posix())


def _format_entry(class_name: str, model: _InspectedModel, scene_path: Path) -> Iterator[str]:
    inspection = model.inspection
    size = format_extents(inspection.extents_m)
    yield f"  - class: {_format_scalar(class_name)}"
    model_line = f"    model: {_format_path(model.path, scene_path)}"
    if inspection.units_from == "file":
        yield f"{model_line}  # {size} (unit declared: {inspection.units})"
    else:
        yield model_line
        prefix = "a guess, which " if inspection.units_from == "guess" else ""
        yield f"    units: {inspection.units}  # {prefix}makes it {size}"
    if inspection.up_from == "guess":
        height = format_extents([inspection.extents_m["xyz".index(inspection.up)]])
        yield f"    up: {inspection.up}  # a guess, which makes it {height} high"


def _format_camera(
    scene_path: Path, distance_m: tuple[float, float] | None, calibration_path: Path | None
) -> list[str]:
    lines = []
    if calibration_path:
        lines.append(f"  calibration: {_format_path(calibration_path, scene_path)}")
    if distance_m:
        radius = f"[{distance_m[0]:g}, {distance_m[1]:g}]"
        lines += ["  orbit:", f"    radius: {radius}  # the working distance, in metres"]
    if lines:
        return ["camera:", *lines]
    return ["# camera:", "#   orbit:", "#     radius: [0.4, 0.8]  # the working distance, if known"]


def init(
    models: str | Path | Iterable[str | Path],
    out: str | Path = LOCAL_SCENE,
    *,
    units: str | None = None,
    distance: tuple[float, float] | None = None,
    camera: str | Path | None = None,
    progress: Progress = NULL_PROGRESS,
) -> InitResult:
    """Write a scene file with one class for each model.

    Args:
        models: Model files, directories or glob patterns.
        out: The scene file, or its directory. The file must not exist.
        units: Length unit of the files that declare none. The default is inferred from their size.
        distance: Minimum and maximum working distance of the camera, in metres.
        camera: An OpenCV or ROS calibration file.
        progress: Receives progress updates.
    """
    units = validate_units(units)
    scene_path = Path(out, LOCAL_SCENE) if Path(out).is_dir() else Path(out)
    if scene_path.exists():
        raise SynthError(f"{scene_path} already exists. Set another out (--out), or remove it.")
    if distance and not 0 < distance[0] <= distance[1] <= _MAX_DISTANCE_M:
        raise SynthError(
            f"distance (--distance) is {distance}; expected 0 < MIN <= MAX <= {_MAX_DISTANCE_M} in "
            "metres, such as 0.4 0.8."
        )
    calibration_path = Path(camera) if camera else None
    if calibration_path:
        from synth.imaging.calibration_io import read_calibration

        read_calibration(calibration_path)  # raises if the file is invalid
    paths, notes = find_model_files([models] if isinstance(models, str | Path) else models)
    inspected = _remove_duplicate_exports(list(_inspect_models(paths, units, progress)), notes)
    class_names = make_class_names([model.path for model in inspected])
    classes = dict(zip(class_names, inspected, strict=True))
    notes += _describe_similar_classes(classes, has_distance=distance is not None)
    notes += _describe_model_problems(classes)

    lines = [
        "# A synth scene. Lengths are metres, and paths start from this file.",
        "# Check each size below; `synth preview` then shows some frames.",
    ]
    for note in notes:
        printable = "".join(character if character.isprintable() else "?" for character in note)
        lines += textwrap.wrap(printable, 100, initial_indent="# Note: ", subsequent_indent="#   ")
    lines.append("objects:")
    for name, model in classes.items():
        lines += _format_entry(name, model, scene_path)
    lines += _format_camera(scene_path, distance, calibration_path)
    scene_path.parent.mkdir(parents=True, exist_ok=True)
    with scene_path.open("x", encoding="utf-8", newline="\n") as file:
        file.write("\n".join([*lines, ""]))

    inspections = {name: model.inspection for name, model in classes.items()}
    # This note is not written to the scene, because `synth match` would make it stale.
    if colourless := [name for name, inspection in inspections.items() if inspection.colourless]:
        notes.append(
            f"No colour, or only the exporter's default: {', '.join(colourless)}. Materials are "
            "randomised until `synth match` sets one."
        )
    return InitResult(scene_path, inspections, notes)
