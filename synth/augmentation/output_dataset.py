"""The resumable output directory of an augmentation, and its `augment.json`."""

import filecmp
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from augment import Recipe
from augment.colour_strength import TRANSFORM_NAME_KEY
from augment.recipe import list_transforms, replace_transforms
from synth.augmentation.source_dataset import SOURCE_DIGEST_KEY, SourceDataset, get_original_suffix
from synth.dataset.image_files import get_portable_suffix
from synth.dataset.manifest import SOURCE_MANIFEST_FILE_NAME, Manifest
from synth.dataset.records import Record, is_label_edit, parse_record
from synth.dataset.yolo_dataset import DatasetItem
from synth.dataset.yolo_format import format_data_yaml, get_split_directories
from synth.imaging.formats import IMAGE_SUFFIXES
from synth.imaging.image_io import is_decodable
from synth.utils.disk_space import round_up_to_blocks
from synth.utils.filesystem import PARTIAL_SUFFIX, lock_directory, write_atomically
from synth.utils.output_paths import validate_output_directory

SETTINGS_FILE_NAME = "augment.json"
VERSION = 2  # a stored dataset of another version cannot be resumed

_DEFAULT_RECIPE_KEY = "default recipe"
# Files without that key hold one of these transforms at the top level only for a default recipe.
_RECIPE_BY_TRANSFORM = {"RandomBrightnessContrast": "camera", "augment.builtin.Tone": "transfer"}
# In write order: an image never exists without its labels, and the record marks completion.
_SUFFIX_BY_KIND = {"labels": ".txt", "images": "", "depth": ".png", "records": ".json"}


def build_settings(source: SourceDataset, recipe: Recipe, seed: int) -> dict[str, Any]:
    """Return the content of `augment.json`. Error messages quote its keys."""
    return {
        "version of synth": VERSION,
        "seed": seed,
        "list of classes": source.dataset.class_names,
        "set of splits": source.splits,  # data.yaml is written once
        "recipe": recipe.pipeline | {"bbox_params": recipe.box_limits},
        _DEFAULT_RECIPE_KEY: recipe.name if recipe.is_default else None,
    }


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the settings stored in `directory`, or an empty dict if it has no valid ones."""
    try:
        settings = dict(json.loads((directory / SETTINGS_FILE_NAME).read_bytes()))
        names = (node[TRANSFORM_NAME_KEY] for node in list_transforms(settings["recipe"]))
        inferred_name = next(filter(None, map(_RECIPE_BY_TRANSFORM.get, names)), None)
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError:
        return {}
    return {_DEFAULT_RECIPE_KEY: inferred_name} | settings


def restore_recipe(recipe: Recipe, settings: dict[str, Any]) -> Recipe | None:
    """Return the default `recipe` with the ranges in `settings`, or None if they hold another."""
    if not recipe.is_default or settings.get(_DEFAULT_RECIPE_KEY) != recipe.name:
        return None
    pipeline = {"transform": settings["recipe"]["transform"]}
    upright_transforms = (
        node | {"rotate": [0, 0]} if "rotate" in node else node
        for node in list_transforms(pipeline)
    )
    upright = replace_transforms(pipeline, upright_transforms)
    return replace(recipe, pipeline=pipeline, upright_pipeline=upright)


class StoredFiles:
    """The files that the output directory holds for one image, by kind."""

    def __init__(self, image_path: Path) -> None:
        directory = image_path.parents[2]
        split = image_path.parent.name
        self.paths = {
            kind: directory / f"{kind}/{split}/{image_path.stem}{suffix or image_path.suffix}"
            for kind, suffix in _SUFFIX_BY_KIND.items()
        }
        self.contents: dict[str, bytes] = {}
        for kind, path in self.paths.items():
            with suppress(FileNotFoundError):
                self.contents[kind] = path.read_bytes()
        self._record_file = self.contents.pop("records", b"")
        record, changed_kinds = parse_record(self._record_file, self.contents)
        self.record: Record = record or {}
        self._unverified_kinds = changed_kinds if record else list(self.contents)

    def is_verified(self, kind: str) -> bool:
        """Return whether the file of this `kind` exists and matches the record's checksum."""
        return kind in self.contents and kind not in self._unverified_kinds

    def is_complete(self, edited_kinds: Collection[str] = ()) -> bool:
        """Return whether every file that the record lists is verified or in `edited_kinds`."""
        kinds = ["labels", "images"]
        if "depth_step_m" in self.record:
            kinds.append("depth")
        return all(kind in edited_kinds or self.is_verified(kind) for kind in kinds)

    def matches_record(self, kind: str, content: bytes) -> bool:
        """Return whether `content` is the file of this `kind` that the record was written with."""
        record, changed_kinds = parse_record(self._record_file, {kind: content})
        return record is not None and not changed_kinds

    def find_edited_kinds(self, expected: Mapping[str, bytes]) -> list[str]:
        """Return the kinds whose file is neither as it was written, `expected`, nor corrupt."""
        return [
            kind
            for kind in self._unverified_kinds
            if kind in expected
            and self.contents[kind] != expected[kind]
            and (
                is_label_edit(self.contents[kind], expected[kind], bool(self.record))
                if kind == "labels"
                else is_decodable(self.contents[kind])
            )
        ]

    def update(self, contents: Mapping[str, bytes], edited_kinds: Collection[str]) -> int:
        """Write those `contents` that differ, except `edited_kinds`. Return their disk usage."""
        kinds = [
            kind
            for kind in _SUFFIX_BY_KIND
            if kind in contents.keys() - {"records", *edited_kinds}
            and contents[kind] != self.contents.get(kind)
        ]
        if kinds or contents["records"] != self._record_file:
            kinds.append("records")
        for kind in kinds:
            write_atomically(self.paths[kind], contents[kind])
        return sum(round_up_to_blocks(len(contents[kind])) for kind in kinds)


@dataclass(frozen=True)
class OutputDataset:
    directory: Path
    source: SourceDataset
    copy_count: int
    settings: dict[str, Any]  # the content of `augment.json`

    @cached_property
    def _copy_marker(self) -> str:
        """The infix of a copy's name. It occurs in no source name, even in an augmented source."""
        names = "/".join(item.name for item in self.source.items).casefold()
        marker = "_aug"
        while marker in names:
            marker += "x"
        return marker

    def get_image_path(self, item: DatasetItem, copy_index: int = 0) -> Path:
        """Return the output path of a copy of `item`. Copy 0 is the original."""
        if copy_index:
            name = (
                f"{item.name}{self._copy_marker}{copy_index}{get_portable_suffix(item.image_path)}"
            )
        else:
            name = item.name + get_original_suffix(item.image_path)
        return self.directory / "images" / item.split / name

    def count_finished_images(self) -> int:
        return sum(1 for _ in self.directory.glob("records/*/*.json"))

    def _has_other_source(self, item: DatasetItem) -> bool:
        """Return whether the stored original is unedited, and was made from another image."""
        path = self.get_image_path(item)
        if filecmp.cmp(path, item.image_path, shallow=False):
            return False
        stored = StoredFiles(path)
        digest = hashlib.sha256(item.image_path.read_bytes()).hexdigest()
        return stored.is_verified("images") and stored.record.get(SOURCE_DIGEST_KEY) != digest

    def _find_conflict(self) -> str | None:
        """Return why this run cannot resume in the non-empty output directory, if it cannot."""
        if self.source.dataset.root.resolve().is_relative_to(self.directory.resolve()):
            return "contains the dataset, which is never changed"
        if not (stored_settings := read_settings(self.directory)):
            return "is not empty, and holds no augmented dataset"
        for key, value in json.loads(json.dumps(self.settings)).items():
            if stored_settings.get(key) != value:
                return f"was augmented with another {key}"
        paths = set(self.directory.glob("images/*/[!.]*"))
        for item in self.source.items:
            path = self.get_image_path(item)
            if path in paths and self._has_other_source(item):
                return f"was made from other images: {path.name} differs from {item.image_path}"
            copy_count = self.copy_count if item.split == "train" else 0
            paths -= {self.get_image_path(item, copy_index) for copy_index in range(copy_count + 1)}
        # A stale image that has since moved to validation would be trained on.
        for path in sorted(paths):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                return f"holds {path.relative_to(self.directory)}, which this run would not write"
        return None

    def _validate_directory(self) -> None:
        dataset = self.source.dataset
        inputs = {dataset.root, *(item.image_path.parent for item in dataset.items)}
        validate_output_directory(self.directory, inputs, self._find_conflict)

    def _format_data_yaml(self) -> bytes:
        dataset = self.source.dataset
        data_config: dict[str, Any] = dict(get_split_directories(self.source.splits))
        if dataset.keypoint_schema:
            data_config |= dataset.keypoint_schema.to_data_config(len(dataset.class_names))
        return format_data_yaml(dataset.class_names, **data_config).encode()

    @contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Validate and lock the output directory, and write the files that describe it."""
        self._validate_directory()
        is_new = not (self.directory / SETTINGS_FILE_NAME).exists()
        with lock_directory(self.directory):
            if is_new:
                self._validate_directory()
            self._write_metadata()
            yield

    def _write_metadata(self) -> None:
        provenance = self.source.provenance
        manifest = provenance and Manifest.read(
            provenance.manifest_path.parent, provenance.manifest_path.name
        )
        settings = json.dumps(self.settings, indent=1).encode()
        write_atomically(self.directory / SETTINGS_FILE_NAME, settings, durable=True)
        data_path = self.directory / "data.yaml"
        if not data_path.exists() or not data_path.stat().st_size:  # users add keys to it
            write_atomically(data_path, self._format_data_yaml())
        if manifest:
            write_atomically(self.directory / SOURCE_MANIFEST_FILE_NAME, manifest.serialise())
        for partial_path in self.directory.glob(f"*/*/.*{PARTIAL_SUFFIX}"):
            partial_path.unlink()
