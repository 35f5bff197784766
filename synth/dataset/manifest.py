"""The manifest (`synth.json`), shards, and the provenance of rendered and augmented datasets."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from synth.utils.cache import get_cache_root
from synth.utils.errors import SynthError, format_command
from synth.utils.filesystem import write_atomically

if TYPE_CHECKING:
    from synth.scene.schema import LabelSettings

MANIFEST_FILE_NAME = "synth.json"
SOURCE_MANIFEST_FILE_NAME = "source.json"  # an augmented dataset's copy of its source's manifest
FORMAT_VERSION = 1
MAX_SHARDS = 10_000
_FILE_KEYS = (".model", ".photos", ".textures", ".hdri_files")
_MAX_DIFFERENCES_SHOWN = 4
# In the order of `geometry.compute_box_corners`.
_CORNER_NAMES = [
    "_".join(words)
    for words in product(["box"], ("left", "right"), ("front", "back"), ("bottom", "top"))
]
_OPPOSITE_SIDE = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class Shard:
    """Shard `number`, from 1, of `of` shards. Both field names are keys of `synth.json`."""

    number: int = 1
    of: int = 1

    @staticmethod
    def parse(text: str) -> Shard:
        """Parse text such as "2/3"."""
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not 1 <= int(match[2]) <= MAX_SHARDS:
            raise SynthError(
                f"shard is '{text}'; expected the shard number and the shard count "
                f"(at most {MAX_SHARDS:,}), such as 2/3."
            )
        number, count = map(int, match.groups())
        if not 1 <= number <= count:
            raise SynthError(f"shard is '{text}'; expected 1/{count} to {count}/{count}.")
        return Shard(number, count)

    def get_frame_indices(self, frame_count: int) -> range:
        """Return this shard's frames. They are interleaved, so extending a run moves no frame."""
        return range(self.number - 1, frame_count, self.of)

    def get_directory_name(self, run_name: str) -> str:
        return f"{run_name}-shard-{self.number}-of-{self.of}"

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


def _is_absolute(path: str) -> bool:
    """Return whether `path` is absolute on any system."""
    return bool(PureWindowsPath(path).root)


def _rename_files(node: Any, new_names: dict[str, str], key: str = "") -> Any:
    """Return a copy of a scene's `node` with `new_names` in place of its file paths."""
    if isinstance(node, dict):
        return {name: _rename_files(child, new_names, f".{name}") for name, child in node.items()}
    if isinstance(node, list):
        return [_rename_files(child, new_names, key) for child in node]
    return new_names.get(node, node) if key in _FILE_KEYS else node


class CorruptManifestError(SynthError):
    """A `synth.json` cannot be parsed, or does not match its `run_id`."""


@dataclass(frozen=True)
class Manifest:
    """The content of `synth.json`. Field names are its keys."""

    generator: int
    scene: dict[str, Any]  # with every default filled in, without `frames`
    models: dict[str, str]  # each model's path in the scene, and the digest of its files
    classes: list[str]
    frames: int  # in the whole run
    shard: Shard | None
    scene_argument: str  # as typed; of an absolute path, only the file name is stored

    @property
    def name(self) -> str:
        return Path(self.scene_argument.replace("\\", "/")).stem

    @property
    def indices(self) -> range:
        return (self.shard or Shard()).get_frame_indices(self.frames)

    def _flatten_settings(self, node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the scene's leaves by dotted key. The key strings are hashed into `run_id`."""
        if key.endswith(".parts") and isinstance(node, dict) and len(node) > 1:
            yield f"the order of {key}", list(node)  # sets class ids and pattern priority
        if key.endswith(".keypoints") and node:
            yield key, list(node.items())  # their order sets their indices
        elif key.endswith(_FILE_KEYS) and isinstance(node, str) and node in self.models:
            yield f"the content of {key}", self.models[node][:16]
        elif key.endswith(_FILE_KEYS) and isinstance(node, list) and node:
            yield f"the content of {key}", [self.models.get(path, str(path))[:16] for path in node]
        elif isinstance(node, dict):
            for name, child in node.items():
                yield from self._flatten_settings(child, f"{key}.{name}" if key else name)
        elif isinstance(node, list) and node and isinstance(node[0], dict):
            for index, child in enumerate(node):
                yield from self._flatten_settings(child, f"{key}[{index}]")
        else:
            yield key, node

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every value that determines a frame, by dotted key. Files appear as content digests."""
        return {
            "synth's generator version": self.generator,
            **dict(self._flatten_settings(self.scene)),
        }

    @cached_property
    def run_id(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:16]

    def describe_differences(self, expected: Manifest) -> str:
        """Return a text such as "seed is 1, not 0", which is empty if both describe one run.

        A scene key that either manifest predates counts as having its default value.
        """
        if self.run_id == expected.run_id:
            return ""
        from synth.scene.defaults import fill_defaults  # the schema is slow to import

        actual_settings, expected_settings = (
            replace(manifest, scene=fill_defaults(manifest.scene)).settings
            for manifest in (self, expected)
        )
        messages = []
        for key in actual_settings | expected_settings:
            actual_value, expected_value = actual_settings.get(key), expected_settings.get(key)
            if actual_value != expected_value:
                messages.append(
                    f"{key} is {json.dumps(actual_value)}, not {json.dumps(expected_value)}"
                )
        if (omitted_count := len(messages) - _MAX_DIFFERENCES_SHOWN) > 0:
            messages[_MAX_DIFFERENCES_SHOWN:] = [f"{omitted_count} more"]
        return "; ".join(messages)

    @property
    def _scene_pointer_path(self) -> Path:
        return get_cache_root() / "scene-paths" / self.run_id

    def locate_scene(self) -> str:
        """Return the scene argument, or its absolute path if the run was rendered on this host."""
        with suppress(OSError):
            path = Path(os.fsdecode(self._scene_pointer_path.read_bytes()))
            if path.name == self.scene_argument and path.is_file():
                return str(path)
        return self.scene_argument

    def format_render_command(self, output_directory: Path) -> str:
        """Return the shell command that renders the frames missing from `output_directory`."""
        options = {
            "shard": self.shard,
            "frames": self.frames,
            "seed": self.scene["seed"],
            "resolution": "x".join(map(str, self.scene["camera"]["resolution"])),
            "quality": self.scene["quality"],
            "format": self.scene["format"],
            "out": output_directory,
        }
        set_options = {name: value for name, value in options.items() if value is not None}
        arguments = [word for name, value in set_options.items() for word in (f"--{name}", value)]
        if self.scene["depth"]:
            arguments.append("--depth")
        return format_command("synth", "render", self.locate_scene(), *arguments)

    def serialise(self) -> bytes:
        """Return the content of `synth.json`, with absolute paths reduced to file names."""
        # The digest distinguishes files of one name. `run_id` hashes content, so it is unchanged.
        new_names = {
            path: f"{digest[:8]}/{PureWindowsPath(path).name}"
            for path, digest in self.models.items()
            if _is_absolute(path)
        }
        portable = replace(
            self,
            scene=_rename_files(self.scene, new_names),
            models={new_names.get(path, path): digest for path, digest in self.models.items()},
        )
        if _is_absolute(self.scene_argument):
            portable = replace(portable, scene_argument=PureWindowsPath(self.scene_argument).name)
        content = {"format_version": FORMAT_VERSION, "run_id": self.run_id, **asdict(portable)}
        return json.dumps(content, indent=1).encode()

    def write(self, directory: Path) -> None:
        """Write `synth.json`. An absolute scene path goes to this host's cache instead."""
        write_atomically(directory / MANIFEST_FILE_NAME, self.serialise(), durable=True)
        if _is_absolute(self.scene_argument):
            write_atomically(self._scene_pointer_path, os.fsencode(self.scene_argument))

    @staticmethod
    def read(directory: Path, file_name: str = MANIFEST_FILE_NAME) -> Manifest:
        """Read a manifest. Raise `CorruptManifestError` if it is invalid."""
        path = directory / file_name
        try:
            content = json.loads(path.read_bytes())
            if content.pop("format_version") > FORMAT_VERSION:
                raise SynthError(f"{path} was written by a newer synth. Upgrade synth to open it.")
            run_id, shard = content.pop("run_id"), content.pop("shard")
            manifest = Manifest(**content, shard=shard and Shard(**shard))
            if manifest.run_id == run_id:
                return manifest
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            pass
        raise CorruptManifestError(
            f"{path} is damaged. Rerun the command that created the directory: it rewrites that "
            "file and keeps the valid frames."
        )


@dataclass(frozen=True)
class Provenance:
    """The label settings of the scene from which a dataset was rendered."""

    manifest_path: Path
    has_amodal_boxes: bool
    min_visible: float
    keypoint_names: dict[str, list[str]]  # by scene entry
    is_scattered: bool  # every class is a top-level object with a random position
    stored_label_settings: dict[str, Any]

    @cached_property
    def label_settings(self) -> LabelSettings:
        from synth.scene.schema import LabelSettings  # slow to import, and few callers need it

        known_keys = self.stored_label_settings.keys() & LabelSettings.model_fields.keys()
        return LabelSettings(**{key: self.stored_label_settings[key] for key in known_keys})


def iter_labelled_entries(
    entries: list[dict[str, Any]], key: str = "objects", parent_class: str | None = None
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the key, content and class name of each entry or part that has or inherits a class."""
    for index, entry in enumerate(entries):
        entry_key = f"{key}[{index}]"
        class_name = parent_class if entry["class"] is None else entry["class"]
        if class_name is not None:
            yield entry_key, entry, class_name
        for pattern, part in entry.get("parts", {}).items():
            if part["class"] is not None:
                part_entry = entry | part | {"keypoints": {}}
                yield f"{entry_key}.parts.{pattern}", part_entry, part["class"]
        for child_key in ("children", "one_of"):
            yield from iter_labelled_entries(
                entry[child_key], f"{entry_key}.{child_key}", class_name
            )


def compute_flip_indices(names: list[str]) -> list[int]:
    """Return each keypoint's index after a horizontal flip, which swaps "left" and "right"."""
    lower_names = [name.lower() for name in names]
    flipped_names = [
        re.sub("left|right", lambda side: _OPPOSITE_SIDE[side[0]], name) for name in lower_names
    ]
    return [
        lower_names.index(flipped_name)
        if lower_names.count(flipped_name) == lower_names.count(lower_names[index]) == 1
        else index
        for index, flipped_name in enumerate(flipped_names)
    ]


def find_provenance(root: Path) -> Provenance | None:
    """Return the provenance of a rendered or augmented dataset, or None for any other."""
    path = root / MANIFEST_FILE_NAME
    if not path.is_file():
        path = root / SOURCE_MANIFEST_FILE_NAME
    if not (path.is_file() and (root / "records").is_dir()):
        return None
    try:
        scene = json.loads(path.read_bytes())["scene"]
        entries = {
            key: entry
            for key, entry, _ in iter_labelled_entries(scene["objects"])
            if entry["class"] is not None
        }
        return Provenance(
            manifest_path=path,
            has_amodal_boxes=scene["labels"]["box"] == "full",
            min_visible=float(scene["labels"]["min_visible"]),
            keypoint_names={
                key: list(entry["keypoints"]) or _CORNER_NAMES for key, entry in entries.items()
            },
            is_scattered=all(
                "." not in key and entry["position"] is None and not entry["slots"]
                for key, entry in entries.items()
            ),
            stored_label_settings=scene["labels"],
        )
    except ValueError, KeyError, TypeError, RecursionError:
        raise SynthError(
            f"{path} does not describe a render. Restore it, or move it out of the dataset."
        ) from None
