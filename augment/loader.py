"""Loads a built-in recipe by name, or validates a pipeline that `albumentations.save` wrote."""

import difflib
import json
import re
import warnings
from inspect import signature
from pathlib import Path
from typing import Any

import albumentations as A
import yaml
from albumentations.core.serialization import SERIALIZABLE_REGISTRY, serialize_enum
from pydantic import ValidationError

from augment import builtin
from augment.bounded_parsing import BoundedLoader, LimitError, parse_json, read_limited_bytes
from augment.colour_strength import TRANSFORM_NAME_KEY
from augment.label_tracking import affects_labels
from augment.recipe import Recipe, RecipeError, SerialisedPipeline

DEFAULT_RECIPE_NAME = "camera"
BUILTIN_RECIPE_NAMES = (DEFAULT_RECIPE_NAME, "transfer", "paper")
MAX_TRANSFORMS = 1000

_JSON_START_PATTERN = re.compile(r'\s*\{\s*"')
_TENSOR_TRANSFORMS = ("Normalize", "ToFloat", "FromFloat", "ToTensorV2")
_MULTI_INPUT_TRANSFORMS = (
    *("FDA", "HistogramMatching", "Lambda", "Mosaic", "OverlayElements"),
    *("PixelDistributionAdaptation", "RandomCropNearBBox", "TextImage"),
)
_BOX_LIMIT_KEYS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")


def _serialise_pipeline(pipeline: Any) -> SerialisedPipeline:
    return {"transform": serialize_enum(A.to_dict(pipeline)["transform"])}


class _PipelineNormaliser:
    """Reduces a serialised pipeline to 8-bit image-to-image transforms, or raises `RecipeError`."""

    def __init__(self) -> None:
        self.skipped_transforms: list[str] = []
        self._transform_count = 0

    def normalise_node(self, node: Any) -> dict[str, Any]:
        self._transform_count += 1
        if self._transform_count > MAX_TRANSFORMS:
            raise RecipeError(f"it has over {MAX_TRANSFORMS} transforms")
        if not (isinstance(node, dict) and isinstance(node.get(TRANSFORM_NAME_KEY), str)):
            raise RecipeError(
                f"a transform has no '{TRANSFORM_NAME_KEY}'. Write it with albumentations.save"
            )
        name = node[TRANSFORM_NAME_KEY].removeprefix("albumentations.")
        name = name if name == node[TRANSFORM_NAME_KEY] else name.rpartition(".")[2]
        if name in _TENSOR_TRANSFORMS:
            self.skipped_transforms.append(name)
            return {TRANSFORM_NAME_KEY: "NoOp", "p": node.get("p", 1)}
        transform_class = SERIALIZABLE_REGISTRY.get(name)
        if (
            name in _MULTI_INPUT_TRANSFORMS
            or name == "ToTensor3D"
            or issubclass(transform_class or int, A.Transform3D)
        ):
            raise RecipeError(f"{name} needs more than one image and its labels. Remove it")
        if not transform_class:
            close_names = difflib.get_close_matches(name, SERIALIZABLE_REGISTRY, n=1)
            hint = f"Check the spelling: {close_names[0]} exists" if close_names else "Remove it"
            raise RecipeError(f"Albumentations {A.__version__} has no {name}. {hint}")
        if issubclass(transform_class, A.Compose):  # `Recipe` handles labels and seeds
            arguments = {key: node[key] for key in ("p", "transforms") if key in node}
            node = {TRANSFORM_NAME_KEY: "Compose", "transforms": [], **arguments}
        if issubclass(transform_class, A.BaseCompose):
            node = node | {
                "transforms": [self.normalise_node(child) for child in node["transforms"]]
            }
        if transform_class is A.ConstrainedCoarseDropout and not node.get("mask_indices"):
            class_ids = node.get("bbox_labels") or []
            if not all(isinstance(class_id, int | float) for class_id in class_ids):
                raise RecipeError(f"{name} has names in 'bbox_labels'. Write class ids")
            node = node | {"mask_indices": [int(class_id) + 1 for class_id in class_ids]}
        if issubclass(transform_class, A.BasicTransform):
            rejected_names = _find_inherited_parameters(transform_class)
            node = {key: value for key, value in node.items() if key not in rejected_names}
        _validate_transform(name, node)
        return dict(node)


def _find_inherited_parameters(transform_class: Any) -> set[str]:
    """Return the base classes' parameters that `save` writes but `transform_class` rejects."""
    declared, *inherited = (
        set(signature(base.__init__).parameters) for base in transform_class.__mro__
    )
    return set().union(*inherited) - declared


def _validate_transform(name: str, node: dict[str, Any]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Otherwise a misspelt or outdated setting silently becomes the default.
            warnings.filterwarnings("error", "Argument.* not valid")
            transform = A.from_dict({"transform": node})
    except (ValueError, TypeError, ZeroDivisionError, UserWarning) as error:
        cause = error.__cause__ if isinstance(error.__cause__, ValidationError) else error
        if isinstance(cause, ValidationError):
            first_error = cause.errors()[0]
            raise RecipeError(
                ": ".join(map(str, [name, *first_error["loc"][:1], first_error["msg"]]))
            ) from None
        raise RecipeError(f"{name}: {error}") from None
    if isinstance(transform, A.SelectiveChannelTransform) and any(
        map(affects_labels, transform.transforms)
    ):
        raise RecipeError(f"{name} moves only some channels, so labels are undefined. Remove it")


def _build_recipe(name: str, serialised: Any) -> Recipe:
    if not (isinstance(serialised, dict) and "transform" in serialised):
        raise RecipeError("it has no 'transform'. Write it with albumentations.save")
    normaliser = _PipelineNormaliser()
    try:
        pipeline = {
            TRANSFORM_NAME_KEY: "Compose",
            "transforms": [normaliser.normalise_node(serialised["transform"])],
        }
        settings = serialised["transform"].get("bbox_params") or {}
        limits = {key: float(settings[key]) for key in _BOX_LIMIT_KEYS if settings.get(key)}
    except RecipeError:
        raise
    except KeyError, TypeError, ValueError, AttributeError, RecursionError:
        raise RecipeError("it is not laid out as albumentations.save writes it") from None
    return Recipe(name, {"transform": pipeline}, None, limits, tuple(normaliser.skipped_transforms))


def _parse_pipeline_file(path: Path) -> Any:
    try:
        content = read_limited_bytes(path)
        # `save` writes JSON unless told otherwise, whatever the file is called.
        text = content.decode(json.detect_encoding(content))
        return (
            parse_json(text) if _JSON_START_PATTERN.match(text) else yaml.load(text, BoundedLoader)
        )
    except LimitError as error:
        raise RecipeError(str(error)) from None
    except (ValueError, yaml.YAMLError) as error:
        raise RecipeError(f"not valid YAML or JSON: {' '.join(str(error).split())}") from None


def load_recipe(recipe: str | Path | A.BaseCompose | Recipe = DEFAULT_RECIPE_NAME) -> Recipe:
    """Return a validated recipe.

    Args:
        recipe: "camera", "transfer" or "paper"; the path of a file from `albumentations.save`;
            an Albumentations pipeline; or a `Recipe`, which is returned unchanged.

    Raises:
        RecipeError: `recipe` is unknown, invalid, or uses an unsupported transform.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if recipe in (DEFAULT_RECIPE_NAME, "default", "transfer"):
        name = "transfer" if recipe == "transfer" else "camera"
        build = (
            builtin.build_transfer_pipeline if name == "transfer" else builtin.build_camera_pipeline
        )
        return Recipe(name, _serialise_pipeline(build()), _serialise_pipeline(build(roll_deg=0)))
    if recipe == "paper":
        return Recipe("paper", _serialise_pipeline(builtin.build_paper_pipeline()))
    if not isinstance(recipe, str | Path):
        return _build_recipe(type(recipe).__name__, _serialise_pipeline(recipe))
    if not Path(recipe).is_file():
        names = ", ".join(BUILTIN_RECIPE_NAMES)
        raise RecipeError(
            f"'{recipe}' is not a recipe. Expected {names}, or a saved pipeline's path."
        )
    try:
        return _build_recipe(Path(recipe).name, _parse_pipeline_file(Path(recipe)))
    except RecipeError as error:
        raise RecipeError(f"{recipe}: {error}.") from None
