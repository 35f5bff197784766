"""Assignment of frames to the training and validation splits."""

from fractions import Fraction
from functools import cache

SPLITS = ("train", "val")


@cache
def _to_integer_ratio(fraction: float) -> tuple[int, int]:
    return Fraction(str(fraction)).as_integer_ratio()


def count_validation_frames(frame_count: int, validation_fraction: float) -> int:
    """Return how many of the first `frame_count` frames are in the validation split."""
    numerator, denominator = _to_integer_ratio(validation_fraction)
    return frame_count * numerator // denominator


def assign_split(index: int, validation_fraction: float) -> str:
    """Return "train" or "val". Validation frames are evenly spaced, whatever the frame count."""
    previous_count = count_validation_frames(index, validation_fraction)
    is_validation = count_validation_frames(index + 1, validation_fraction) > previous_count
    return "val" if is_validation else "train"
