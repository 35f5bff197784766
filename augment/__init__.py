"""Albumentations recipes that augment an image together with its labels."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Albumentations asks a package index for its latest version when imported, unless this is set.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

from augment.labels import CroppedMask, Label
from augment.warp import Warp

if TYPE_CHECKING:
    from augment.loader import load_recipe
    from augment.recipe import AugmentedSample, Recipe, RecipeError

__all__ = [
    "AugmentedSample",
    "CroppedMask",
    "Label",
    "Recipe",
    "RecipeError",
    "Warp",
    "load_recipe",
]


def __getattr__(name: str) -> Any:
    """Import the recipe modules on first use, because Albumentations is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module 'augment' has no attribute {name!r}")
    module = "augment.loader" if name == "load_recipe" else "augment.recipe"
    return getattr(import_module(module), name)
