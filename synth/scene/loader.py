"""Validates scene files, and reports errors with their line and key."""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from synth.scene.camera_schema import CameraSettings, Resolution, resolve_calibration
from synth.scene.document import NULL_TAG, Document, Keys
from synth.scene.schema import Scene
from synth.utils.errors import SynthError, suggest_choice

MAX_REPORTED_ERRORS = 10
PATH_KEYS = ("model", "calibration", "photos", "textures", "hdri_files")
_VALUE_LIKE_COMMENT = re.compile(r"[ \t]+(#[^\s#]+)")  # as in `class: screw #8`
_BOUND_DESCRIPTIONS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}
_MESSAGE_BY_ERROR_TYPE = {
    "missing": "this key is required: add it.",
    "model_type": "expected indented 'key: value' lines, with a space after each colon.",
    "dict_type": "expected indented 'key: value' lines, with a space after each colon.",
    "list_type": "expected a list: start each item with '- '.",
    "tuple_type": "expected numbers in brackets, with commas between them.",
    "string_too_short": "the value is empty: give one, or remove the key.",
    "too_short": "the list is empty: add an item.",
}


def format_key_path(keys: Sequence[str | int]) -> str:
    """Return a key path as text, such as "objects[0].material"."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")


def _iter_allowed_keys(annotation: Any, keys: Sequence[str | int]) -> Iterator[str]:
    """Yield the keys of the section that `keys` lead to, from a value of type `annotation`."""
    arguments = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not keys:
            yield from fields
        elif field := fields.get(str(keys[0])):
            yield from _iter_allowed_keys(field.annotation, keys[1:])
    elif get_origin(annotation) in (list, dict):  # the key is an index, or a name of the user's
        yield from _iter_allowed_keys(arguments[-1], keys[1:])
    else:  # a union, or `Annotated`
        for argument in arguments:
            yield from _iter_allowed_keys(argument, keys)


def describe_validation_error(error: ErrorDetails) -> tuple[Keys, str]:
    """Return the key path of a pydantic error, and a message that states the fix."""
    keys = error["loc"]
    error_type = error["type"]
    value = error["input"]
    context = error.get("ctx", {})
    if error_type in ("extra_forbidden", "invalid_key"):
        suggestion = suggest_choice(str(keys[-1]), _iter_allowed_keys(Scene, keys[:-1]))
        return keys, f"unknown key. {suggestion}"
    if error_type == "value_error":
        return keys, f"{context['error']}."
    if error_type == "missing" and isinstance(keys[-1], int):
        return keys[:-1], f"{len(value)} numbers are too few: add the rest, separated by commas."
    if error_type == "too_long":
        return keys, (
            f"got {len(value)} numbers; expected {context['max_length']}. "
            "Use a point as the decimal separator."
        )
    if error_type in _MESSAGE_BY_ERROR_TYPE:
        return keys, _MESSAGE_BY_ERROR_TYPE[error_type]
    # A single number given for a range fails at both indices, so report only the key.
    while keys and isinstance(keys[-1], int):
        keys = keys[:-1]
    for bound, description in _BOUND_DESCRIPTIONS.items():
        if bound in context:
            hint = " Divide percentages by 100." if bound == "le" and context[bound] == 1 else ""
            return keys, f"{value} is out of range: use {description} {context[bound]:.10g}.{hint}"
    actual = "nothing" if value is None else reprlib.repr(value)
    expected = error["msg"].removeprefix("Input should be ").split(", unable")[0]
    return keys, f"found {actual}: use {expected}."


@dataclass(frozen=True)
class Overrides:
    """Values that replace the scene file's. Each field is named after its command-line option."""

    frames: int | None = None
    seed: int | None = None
    resolution: tuple[int, int] | None = None
    quality: str | None = None
    format: str | None = None
    depth: bool | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def _format_errors(
    errors: Iterable[tuple[Keys, str]], locate: Callable[[Sequence[str | int]], str]
) -> str:
    """Return a line for each of the first distinct errors. Aliases can repeat one very often."""
    lines: dict[str, None] = {}
    for keys, message in errors:
        lines[f"{locate(keys)}: {message}"] = None
        if len(lines) == MAX_REPORTED_ERRORS:
            break
    return "\n".join(lines)


def _find_lost_values(document: Document) -> Iterator[tuple[Keys, str]]:
    """Yield an error for each blank class, and each value that YAML parsed as a `#` comment."""
    for keys, node in document.iter_scalars():
        is_blank = not node.value.strip()
        comment = _VALUE_LIKE_COMMENT.match(node.end_mark.buffer or "", node.end_mark.pointer or 0)
        if keys[-1] == "class" and is_blank:
            message = (
                "'class' is empty. A name that starts with # needs quotes, as in "
                "class: '#8 screw'. For no label, remove the key."
            )
        elif not comment or node.style:
            continue
        elif keys[-1] == "class" and node.tag != NULL_TAG:
            message = (
                f"# starts a comment, so the name is only '{node.value}'. Quote it, as in "
                f"class: '{node.value} {comment[1]}', or put a space after the #."
            )
        elif keys[-1] in (*PATH_KEYS, "hsv") and is_blank:
            message = (
                f"the value is empty, because '{comment[1]}' is a comment. Text that starts with "
                "# needs quotes. For no value, remove the key."
            )
        else:
            continue
        yield keys, message


def _convert_validation_error(
    error: ValidationError, locate: Callable[[Sequence[str | int]], str]
) -> SynthError:
    # A misspelt key also leaves the right one missing, so it is reported first.
    details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    return SynthError(_format_errors(map(describe_validation_error, details), locate))


def load_scene(path: Path, overrides: Overrides | None = None) -> Scene:
    """Return the validated scene in `path`, with its calibration file and `overrides` applied.

    Raises:
        SynthError: The file is invalid. The message has the line and key of each error.
    """
    document = Document(path)
    if not isinstance(document.content, dict):
        raise SynthError(
            f"{path}: not a scene. A scene file is YAML, and needs at least:\n"
            "objects:\n  - class: bracket\n    model: bracket.stl"
        )
    overridden = overrides.to_dict() if overrides else {}
    resolution = overridden.pop("resolution", None)

    def locate(keys: Sequence[str | int]) -> str:
        if not keys:
            return str(path)
        if keys[0] in overridden:
            return f"--{keys[0]}"
        return f"{path}, line {document.find_line_number(keys)}: {format_key_path(keys)}"

    if message := _format_errors(_find_lost_values(document), locate):
        raise SynthError(message)
    try:
        scene = Scene.model_validate(document.content | overridden)
    except ValidationError as error:
        raise _convert_validation_error(error, locate) from None
    camera = scene.camera
    if camera.calibration is not None:
        location = locate(("camera", "calibration"))
        try:
            camera = CameraSettings.model_validate(resolve_calibration(camera, path.parent))
        except SynthError as error:
            raise SynthError(f"{location}: {error}") from None
        except ValidationError as error:
            raise _convert_validation_error(
                error, lambda keys: " ".join([location, *map(str, keys)])
            ) from None
    if scene.environment is None:
        camera = camera.model_copy(update={"effects": camera.effects.disable_unset_effects()})
    if resolution is not None:
        try:
            camera = camera.resize(TypeAdapter(Resolution).validate_python(resolution))
        except ValidationError as error:
            raise _convert_validation_error(error, lambda _: "--resolution") from None
    return scene.model_copy(update={"camera": camera})
