"""Parser for dataset config files: Ultralytics' data.yaml and Darknet's `.data`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from synth.dataset.listing import read_nonblank_lines
from synth.dataset.yolo_format import KeypointSchema
from synth.scene.document import Document
from synth.utils.errors import SynthError

MAX_CLASSES = 100_000
_SUFFIXES = (".yaml", ".yml", ".data")
_SPLIT_KEYS = {
    "train": ("train",),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}


@dataclass(frozen=True)
class DataConfig:
    """A parsed config file. With no arguments, the config of a dataset that has no such file."""

    path: Path | None = None
    base_path: str = ""  # Ultralytics' `path`
    split_paths: dict[str, list[str]] = field(default_factory=dict)  # directories and image lists
    class_names: list[str] | str | None = None  # the names, or the path of a file of them
    class_count: int | None = None
    keypoint_schema: KeypointSchema | None = None


def _parse_integer(text: Any, field_name: str, path: Path) -> int:
    if not (isinstance(text, str) and text.isdecimal() and float(text) <= MAX_CLASSES):
        raise SynthError(
            f"{path}: {field_name} is '{text}'; expected an integer from 0 to {MAX_CLASSES}."
        )
    return int(text)


def _parse_strings(value: Any, key: str, path: Path) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise SynthError(f"{path}: an entry of '{key}' is empty or is not plain text. Quote it.")
    return texts


def _parse_class_names(value: Any, path: Path) -> list[str] | str | None:
    if isinstance(value, dict):
        names_by_id = {_parse_integer(key, "a class id", path): name for key, name in value.items()}
        value = [
            names_by_id.get(class_id, str(class_id))
            for class_id in range(max(names_by_id, default=-1) + 1)
        ]
    return value if isinstance(value, str | None) else _parse_strings(value, "names", path)


def _parse_keypoint_schema(settings: dict[str, Any], path: Path) -> KeypointSchema:
    def parse_integers(key: str) -> list[int]:
        texts = _parse_strings(settings.get(key) or [], key, path)
        return [_parse_integer(text, f"an entry of '{key}'", path) for text in texts]

    shape = parse_integers("kpt_shape")
    flip_indices = parse_integers("flip_idx")
    if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
        raise SynthError(f"{path}: 'kpt_shape' is {shape}; expected [keypoint count, 2 or 3].")
    point_count, values_per_point = shape
    if flip_indices and sorted(flip_indices) != [*range(point_count)]:
        raise SynthError(
            f"{path}: 'flip_idx' is {flip_indices}; expected each index from 0 to "
            f"{point_count - 1} once."
        )
    names_by_class = settings.get("kpt_names")
    name_lists = list(names_by_class.values()) if isinstance(names_by_class, dict) else []
    names = _parse_strings(name_lists[0], "kpt_names", path) if name_lists else []
    if len(names) != point_count or any(class_names != names for class_names in name_lists):
        names = [f"point_{index}" for index in range(point_count)]
    return KeypointSchema(names, flip_indices, values_per_point)


def _read_settings(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".data":
        pairs = (line.partition("=") for line in read_nonblank_lines(path))
        return {key.strip().replace("classes", "nc"): value.strip() for key, _, value in pairs}
    content = Document(path).content
    return {str(key).lower(): content[key] for key in content} if isinstance(content, dict) else {}


def _is_data_config(path: Path) -> bool:
    return not _read_settings(path).keys().isdisjoint(("names", "train"))


def read_data_config(path: Path) -> DataConfig:
    """Parse a config file. Raise `SynthError` if it does not describe a dataset."""
    if path.suffix.lower() not in _SUFFIXES:
        raise SynthError(f"{path} is not a dataset; expected a YOLO directory or its data.yaml.")
    settings = _read_settings(path)
    if settings.keys().isdisjoint(("names", "nc", *_SPLIT_KEYS)):
        if "objects" in settings:
            raise SynthError(
                f"{path} is a scene; expected a dataset, such as `synth render` writes."
            )
        raise SynthError(f"{path} has no 'names', 'train' or 'val'. Add them, or remove the file.")
    split_paths = {
        split: _parse_strings(settings[key], key, path)
        for split, keys in _SPLIT_KEYS.items()
        for key in keys
        if settings.get(key)
    }
    return DataConfig(
        path,
        _parse_strings(settings.get("path") or "", "path", path)[0],
        split_paths,
        _parse_class_names(settings.get("names"), path),
        _parse_integer(settings["nc"], "the class count", path) if settings.get("nc") else None,
        _parse_keypoint_schema(settings, path) if "kpt_shape" in settings else None,
    )


def find_data_config(directory: Path) -> DataConfig:
    """Return the config file in `directory`, parsed, or an empty config if there is none."""
    if (directory / "data.yaml").is_file():
        return read_data_config(directory / "data.yaml")
    for suffix in _SUFFIXES:
        visible_paths = (path for path in directory.glob(f"[!.]*{suffix}") if path.is_file())
        config_paths = sorted(filter(_is_data_config, visible_paths))
        if len(config_paths) > 1:
            file_names = ", ".join(path.name for path in config_paths)
            raise SynthError(
                f"{directory} has several config files: {file_names}. Pass one of them."
            )
        if config_paths:
            return read_data_config(config_paths[0])
    return DataConfig()
