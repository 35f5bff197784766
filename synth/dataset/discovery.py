"""Discovery of a YOLO dataset's splits, image directories and class names."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PureWindowsPath

from synth.dataset.data_config import MAX_CLASSES, DataConfig, find_data_config, read_data_config
from synth.dataset.extra_columns import LabelSample
from synth.dataset.listing import (
    IMAGE_DIRECTORY_NAMES,
    find_label_directory,
    read_nonblank_lines,
    read_text,
)
from synth.dataset.yolo_format import parse_labels
from synth.imaging.formats import IMAGE_LIKE_SUFFIXES, select_dataset_images
from synth.utils.errors import SynthError
from synth.utils.filesystem import IGNORED_PREFIXES, walk_files

SPLIT_ORDER = ("train", "val", "test")
CLASS_NAME_FILE_PATTERNS = ("classes.txt", "*.names", "*.labels", "labels.txt")
_SPLIT_NAME = re.compile(
    r"(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:_?(?:\d+|data|set|images))?", re.IGNORECASE
)


@dataclass(frozen=True)
class ImageGroup:
    """The images of one split in one directory."""

    split: str
    directory: Path
    file_names: list[str]


@dataclass
class DatasetLayout:
    root: Path
    groups: list[ImageGroup] = field(default_factory=list)
    # The configured path of each split for which that path does not exist.
    missing_splits: dict[str, str] = field(default_factory=dict)
    skipped_images: list[Path] = field(default_factory=list)


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as "valid" or "train2017", or else None."""
    match = _SPLIT_NAME.fullmatch(name)
    return match and match[1].lower()


def _iter_path_candidates(config_path: str, bases: list[Path]) -> Iterator[Path]:
    """Yield what `config_path` may refer to if the dataset has moved, even between systems.

    Paths inside the dataset come first, so that a copy is read instead of its original.
    """
    windows_path = PureWindowsPath(config_path)  # splits at either kind of slash
    parts = windows_path.parts
    literal_path = Path(config_path.replace("\\", "/")).expanduser()
    first_start = 1 if windows_path.anchor or parts[:1] in (("..",), ("~",)) else 0
    # Leading components may be dropped, but not the one that names the split.
    min_length = 2 if len(parts) > 1 and parse_split_name(parts[-2]) else 1
    starts = range(first_start, len(parts) - min_length + 1)
    tails = [parts[start:] for start in starts if ".." not in parts[start:]]
    full_paths = [Path(os.path.normpath(base / literal_path)) for base in bases]
    yield from (path for path in full_paths if path.is_relative_to(bases[0]))
    yield from (base.joinpath(*tail) for tail in tails if len(tail) > 1 for base in bases)
    yield from full_paths
    yield from (base.joinpath(*tail) for tail in tails if len(tail) == 1 for base in bases)


def resolve_config_path(
    config_path: str, bases: list[Path], is_match: Callable[[Path], bool] = os.path.exists
) -> Path | None:
    """Return the first candidate for `config_path` that satisfies `is_match`, or None."""
    return next(filter(is_match, _iter_path_candidates(config_path, bases)), None)


def _read_image_list(list_path: Path, split: str, bases: list[Path]) -> Iterator[ImageGroup]:
    names_by_directory: dict[str, list[str]] = {}
    for line in read_nonblank_lines(list_path):
        directory, _, name = line.strip('"').replace("\\", "/").rpartition("/")
        if name.lower().endswith(IMAGE_LIKE_SUFFIXES) and not name.startswith("."):
            names_by_directory.setdefault(directory, []).append(name)
    for directory, names in names_by_directory.items():

        def has_listed_image(candidate: Path, names: list[str] = names) -> bool:
            return candidate.is_dir() and any((candidate / name).exists() for name in names)

        # A listed image that is missing stays in its group, so that it is reported later.
        resolved = resolve_config_path(directory, [list_path.parent, *bases], has_listed_image)
        fallbacks = filter(has_listed_image, [list_path.parent, bases[0] / "images"])
        yield ImageGroup(split, resolved or next(fallbacks, list_path.parent / directory), names)


def _discover_groups(root: Path) -> list[ImageGroup]:
    """Infer splits from directory names. Skip unlabelled previews and masks next to a dataset."""
    listings = [
        (directory, names, directory.relative_to(root).parts)
        for directory, names in walk_files(root, IMAGE_LIKE_SUFFIXES)
    ]
    is_under_images = [
        any(part.lower() in IMAGE_DIRECTORY_NAMES for part in parts) for *_, parts in listings
    ]
    splits = [next(filter(None, map(parse_split_name, parts)), None) for *_, parts in listings]
    standard_flags = is_under_images if any(is_under_images) else [bool(split) for split in splits]
    return [
        ImageGroup(split or "train", directory, names)
        for (directory, names, _), split, is_standard in zip(
            listings, splits, standard_flags, strict=True
        )
        if is_standard or not any(standard_flags) or find_label_directory(directory, names, root)
    ]


def _find_image_lists(root: Path) -> dict[str, list[str]]:
    """Return list files such as `train.txt` by split. Darknet datasets may have no other config."""
    file_names: dict[str, list[str]] = {}
    for path in sorted(root.glob("*.txt")):
        split = parse_split_name(path.stem)
        if split and any(
            line.lower().endswith(IMAGE_LIKE_SUFFIXES) for line in read_nonblank_lines(path)
        ):
            file_names.setdefault(split, []).append(path.name)
    return file_names


def _resolve_base_directory(config_root: Path, config: DataConfig) -> Path:
    """Resolve the `path` key. Ignore it if it leaves `config_root` and the splits are there."""
    split_path = next(iter(config.split_paths.values()), [""])[0].replace("\\", "/")

    def has_split(directory: Path) -> bool:
        return os.path.exists(directory / split_path)  # noqa: PTH110 (no PermissionError)

    if not config.base_path:
        return config_root
    base = resolve_config_path(config.base_path, [config_root], has_split)
    if base and (base.is_relative_to(config_root) or not has_split(config_root)):
        return base
    return config_root


def find_dataset_root(directory: Path) -> Path:
    """Return the root of the dataset that contains a directory such as `images/val`."""
    while directory.name.lower() in IMAGE_DIRECTORY_NAMES or parse_split_name(directory.name):
        directory = directory.parent
    return directory


def _get_config_root(config_path: Path) -> Path:
    """Return the directory that a config's paths are relative to: for Darknet, that of `cfg`."""
    is_in_cfg = config_path.suffix == ".data" and config_path.parent.name == "cfg"
    return config_path.parent.parent if is_in_cfg else config_path.parent


def _find_nested_config(directory: Path) -> DataConfig:
    """Return the config one level down, as in an extracted archive or Darknet's `data` or `cfg`."""
    with os.scandir(directory) as entries:
        subdirectories = sorted(directory / entry.name for entry in entries if entry.is_dir())
    candidates = (
        find_data_config(path)
        for path in subdirectories
        if find_dataset_root(path) == path and not path.name.startswith(IGNORED_PREFIXES)
    )
    configs = {config.path: config for config in candidates if config.path}
    if not configs:
        return DataConfig()
    config_path, *other_paths = configs
    config_root = _get_config_root(config_path)
    if other_paths or not all(
        group.directory.is_relative_to(config_root) for group in _discover_groups(directory)
    ):
        raise SynthError(
            f"{directory} contains more than one dataset, and their class ids may differ. Pass "
            f"one, such as {config_path.parent}, or add a data.yaml that covers all of them."
        )
    return configs[config_path]


def find_root_and_config(path: Path) -> tuple[Path, DataConfig]:
    """Return the dataset directory that `path` refers to, and its config, which may be empty."""
    config = find_data_config(path) if path.is_dir() else read_data_config(path)
    if not config.path:
        if (root := find_dataset_root(path)) != path:
            return path, replace(find_data_config(root), base_path="", split_paths={})
        config = _find_nested_config(path)
    return _get_config_root(config.path) if config.path else path, config


def _select_readable(groups: list[ImageGroup]) -> tuple[list[ImageGroup], list[Path]]:
    """Return the groups with only the images to read, and the image-like files that are skipped."""
    readable_groups = []
    skipped_paths: list[Path] = []
    for group in groups:
        if names := select_dataset_images(group.file_names):
            readable_groups.append(replace(group, file_names=names))
        skipped_names = set(group.file_names) - set(names)
        skipped_paths += sorted(group.directory / name for name in skipped_names)
    return readable_groups, skipped_paths


def _validate_missing_splits(layout: DatasetLayout, config: DataConfig) -> None:
    """Raise if a missing split looks like a typo, which leaves images that no split lists.

    Roboflow configures all three splits even if one has no directory, so that alone is valid.
    """
    for split, split_path in layout.missing_splits.items():
        directories = {group.directory for group in layout.groups}
        all_groups, _ = _select_readable(_discover_groups(layout.root))
        unlisted = [group.directory for group in all_groups if group.directory not in directories]
        if not (directories or layout.skipped_images) or (unlisted and split != "test"):
            hint = f" There are images in {unlisted[0]}." if unlisted else ""
            raise SynthError(
                f"{config.path}: '{split}' names {split_path}, which is not in {layout.root}."
                f"{hint} Correct that line."
            )


def find_layout(config_root: Path, config: DataConfig) -> DatasetLayout:
    """List each split's images from `config`, or else from list files or directory names."""
    layout = DatasetLayout(_resolve_base_directory(config_root, config))
    config_directory = config.path.parent if config.split_paths and config.path else config_root
    bases = list(dict.fromkeys([layout.root, config_root, config_directory]))
    paths_by_split = config.split_paths or _find_image_lists(layout.root)
    for split, split_paths in paths_by_split.items():
        for split_path in split_paths:
            if not (path := resolve_config_path(split_path, bases)):
                layout.missing_splits[split] = split_path
            elif path.is_dir():
                listings = walk_files(path, IMAGE_LIKE_SUFFIXES)
                layout.groups += [ImageGroup(split, *listing) for listing in listings]
            elif path.suffix.lower() in IMAGE_LIKE_SUFFIXES:
                layout.groups.append(ImageGroup(split, path.parent, [path.name]))
            else:
                layout.groups += _read_image_list(path, split, bases)
    if not paths_by_split:
        layout.groups = _discover_groups(layout.root)
    layout.groups, layout.skipped_images = _select_readable(layout.groups)
    _validate_missing_splits(layout, config)
    directories = [group.directory for group in layout.groups]
    if directories and not any(path.is_relative_to(layout.root) for path in directories):
        layout.root = find_dataset_root(directories[0])
    layout.groups.sort(key=lambda group: SPLIT_ORDER.index(group.split))
    return layout


def _read_class_name_file(
    path: Path, class_count: int | None, find_used_ids: Callable[[], set[int]]
) -> list[str]:
    """Return the class names in `path`, one per line.

    LabelImg and Darknet assign an id to a blank line, and hand-written files usually do not.
    `class_count` or the ids that the labels use decide which convention applies.
    """
    lines = [line.strip() for line in read_text(path).rstrip().splitlines()]
    names = [line for line in lines if line]
    if len(names) in (len(lines), class_count):
        return names
    blank_ids = {class_id for class_id, line in enumerate(lines) if not line}
    max_id = max(find_used_ids(), default=-1)
    is_blank_used = bool(blank_ids & find_used_ids())
    if class_count == len(lines) or (len(names) <= max_id < len(lines) and not is_blank_used):
        return [line or str(class_id) for class_id, line in enumerate(lines)]
    if max_id < min(blank_ids) or is_blank_used:
        return names
    raise SynthError(
        f"{path}, line {min(blank_ids) + 1} is blank, so the ids of later names are ambiguous. "
        "If LabelImg or Darknet counted it as a class, write a name there; otherwise remove it."
    )


def _find_class_names_in(
    directories: list[Path], read_names: Callable[[Path], list[str]]
) -> list[str]:
    """Return the names from a class-name file in `directories`, or [] if there is none."""
    for pattern in CLASS_NAME_FILE_PATTERNS:
        names_by_path = {
            path: read_names(path)
            for directory in dict.fromkeys(directories)
            for path in sorted(directory.glob(pattern))
            if not path.name.startswith(".")
        }
        if names_by_path:
            # LabelImg appends classes as they are used, so a shorter list may be an older one.
            longest_path, all_names = max(names_by_path.items(), key=lambda pair: len(pair[1]))
            for path, names in names_by_path.items():
                if names != all_names[: len(names)]:
                    raise SynthError(
                        f"{path} and {longest_path} give different classes the same id. Renumber "
                        "the labels to follow one of them, and remove the other."
                    )
            return all_names
    return []


def resolve_class_names(
    config: DataConfig,
    layout: DatasetLayout,
    label_directories: Iterable[Path],
    label_paths: Iterable[Path],
    label_sample: LabelSample,
) -> list[str]:
    """Return the class names by id. `label_paths` are read only if no other file gives them."""
    names = config.class_names
    class_count = config.class_count

    @cache
    def find_used_ids() -> set[int]:
        return {
            line.class_id
            for path in label_paths
            if path.is_file()
            for line in parse_labels(path.read_bytes(), config.keypoint_schema, label_sample)[0]
            if line.class_id < MAX_CLASSES
        }

    def read_names(path: Path) -> list[str]:
        return _read_class_name_file(path, class_count, find_used_ids)

    if isinstance(names, str) and config.path:
        names_path = resolve_config_path(names, [config.path.parent, layout.root], os.path.isfile)
        if not names_path:
            raise SynthError(
                f"{config.path}: 'names' is '{names}', which is neither a list nor a file. "
                "Write it as [first, second], or correct the path."
            )
        names = read_names(names_path)
    if not isinstance(names, list):
        root = find_dataset_root(layout.root)
        directories = [layout.root, root, root / "labels", *label_directories]
        directories += [group.directory for group in layout.groups]
        names = _find_class_names_in(directories, read_names)
    if names and class_count not in (None, len(names)):
        raise SynthError(
            f"{config.path} counts {class_count} classes and names {len(names)}. "
            "Correct the class count or 'names'."
        )
    if not names and class_count is None:
        class_count = max(find_used_ids(), default=-1) + 1
    return names or [str(class_id) for class_id in range(class_count or 0)]


def _normalise_class_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def match_classes(source_names: Sequence[str], target_names: Sequence[str]) -> list[int | None]:
    """Return the index in `target_names` of each of `source_names`, or None if it has no match.

    An exact match takes precedence. Otherwise case is ignored, and spaces, `-` and `_` are equal.
    """
    exact_ids = {name: class_id for class_id, name in enumerate(target_names)}
    normalised_ids = {
        _normalise_class_name(name): class_id for class_id, name in enumerate(target_names)
    }
    return [
        exact_ids.get(name, normalised_ids.get(_normalise_class_name(name)))
        for name in source_names
    ]
