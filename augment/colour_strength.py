"""Scaling the colour ranges of a serialised `camera` or `transfer` pipeline."""

from dataclasses import dataclass
from typing import Any

TRANSFORM_NAME_KEY = "__class_fullname__"

# For each colour transform: the strength that scales each parameter, and its neutral value.
_PARAMETERS = {
    "augment.builtin.Tone": {
        "exposure": ("exposure", 1),
        "gamma": ("exposure", 1),
        "black": ("exposure", 0),
        "saturation": ("saturation", 1),
    },
    "RandomBrightnessContrast": {
        "brightness_limit": ("exposure", 0),
        "contrast_limit": ("exposure", 0),
    },
    "MultiplicativeNoise": {"multiplier": ("white_balance", 1)},
}


@dataclass(frozen=True)
class ColourStrength:
    """The fraction of each colour range that a recipe uses, from 0 (none) to 1 (all)."""

    exposure: float = 1.0  # gain, gamma and black level
    saturation: float = 1.0
    white_balance: float = 1.0


def is_colour_transform(transform: dict[str, Any]) -> bool:
    return transform[TRANSFORM_NAME_KEY] in _PARAMETERS


def scale_colour_ranges(transform: dict[str, Any], strength: ColourStrength) -> dict[str, Any]:
    """Return a serialised `transform` with its ranges shrunk towards their neutral values."""

    def scale(value: Any, fraction: float, neutral: int) -> Any:
        if isinstance(value, list | tuple):
            return [scale(limit, fraction, neutral) for limit in value]
        return round(neutral + (value - neutral) * fraction, 6)

    parameters = _PARAMETERS.get(transform[TRANSFORM_NAME_KEY], {})
    return transform | {
        name: scale(transform[name], getattr(strength, axis), neutral)
        for name, (axis, neutral) in parameters.items()
    }
