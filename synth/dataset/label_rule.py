"""Which instances get a label, and why the others do not."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import cv2
import numpy as np

from synth.core.geometry import Bools, Pixels

if TYPE_CHECKING:  # the schema is slow to import
    from synth.scene.schema import LabelSettings

UnlabelledReason = Literal[
    "out_of_view", "occluded", "low_visibility", "too_small", "underexposed", "overexposed"
]
_DESCRIPTIONS = {
    "low_visibility": "mostly hidden or off screen (labels.min_visible)",
    "too_small": "too small (labels.min_size)",
    "underexposed": "lost in black (labels.min_contrast)",
    "overexposed": "lost in white (labels.min_contrast)",
}
_BORDER_PX = 3
# An object is discernible if 5% of its mask, or 20% of its border, has enough contrast.
_MASK_QUANTILE = 0.95
_BORDER_QUANTILE = 0.8
_BLACK_LEVEL = 8
_BLOCK_PX = 8  # averaging over a block removes sensor noise
_QUICK_TEST_STRIDE_PX = 32


def _find_clipping(
    image: Pixels, mask: Bools, origin_xy: tuple[int, int], min_contrast: int
) -> UnlabelledReason | None:
    """Return the reason if both the mask and its border are within `min_contrast` of 0 or 255."""
    left, top = origin_xy
    height, width = mask.shape
    mask_bytes = np.ascontiguousarray(mask).view(np.uint8)
    mean_rgb = cv2.mean(image[top : top + height, left : left + width], mask_bytes)[:3]
    is_dark = max(mean_rgb) < min_contrast
    if not is_dark and 255 - min(mean_rgb) >= min_contrast:
        return None

    left_margin, top_margin = min(left, _BORDER_PX), min(top, _BORDER_PX)
    crop = image[
        top - top_margin : top + height + _BORDER_PX, left - left_margin : left + width + _BORDER_PX
    ]
    inside = np.zeros(crop.shape[:2], np.uint8)
    inside[top_margin : top_margin + height, left_margin : left_margin + width] = mask_bytes
    border = cv2.dilate(inside, np.ones((3, 3), np.uint8), iterations=_BORDER_PX) > inside
    distance = crop if is_dark else 255 - crop
    # The mean suppresses sensor noise. The median removes isolated specks, which the mean spreads.
    contrast = np.minimum(cv2.blur(distance, (3, 3)), cv2.medianBlur(distance, 3)).max(axis=2)
    for region, quantile in ((inside > 0, _MASK_QUANTILE), (border, _BORDER_QUANTILE)):
        if region.any() and np.quantile(contrast[region], quantile) >= min_contrast:
            return None
    return "underexposed" if is_dark else "overexposed"


def find_unlabelled_reason(
    settings: LabelSettings,
    image: Pixels,
    visible_box: tuple[float, float, float, float],
    visible_fraction: float,
    mask: Bools,
    mask_origin_xy: tuple[int, int],
) -> UnlabelledReason | None:
    """Return why an instance that is in view gets no label, or None if it gets one.

    Args:
        settings: The scene's thresholds.
        image: The final `(height, width, 3)` 8-bit image.
        visible_box: Left, top, right and bottom, in pixels.
        visible_fraction: The fraction of the whole object that `image` shows.
        mask: The visible pixels: a crop that lies within the image and is not empty.
        mask_origin_xy: The column and row of the first pixel of `mask`.
    """
    if visible_fraction < settings.min_visible:
        area_fraction = np.count_nonzero(mask) / (image.shape[0] * image.shape[1])
        if settings.keep_area is None or area_fraction < settings.keep_area:
            return "low_visibility"
    left, top, right, bottom = visible_box
    if round(max(right - left, bottom - top), 3) < settings.min_size:
        return "too_small"
    return _find_clipping(image, mask, mask_origin_xy, settings.min_contrast)


def is_black_frame(image: Pixels) -> bool:
    """Return whether an 8-bit image shows nothing but black and sensor noise."""
    if image[::_QUICK_TEST_STRIDE_PX, ::_QUICK_TEST_STRIDE_PX].mean() > 2 * _BLACK_LEVEL:
        return False
    block_counts = [max(1, side // _BLOCK_PX) for side in image.shape[1::-1]]
    return bool(cv2.resize(image, block_counts, interpolation=cv2.INTER_AREA).max() < _BLACK_LEVEL)


def count_unlabelled(instances: Iterable[Mapping[str, Any]]) -> Counter[str]:
    """Count a record's instances that are in view and have no label, by reason.

    A record without `unlabelled_reason` had only one rule, that of `min_visible`.
    """
    return Counter(
        instance.get("unlabelled_reason") or "low_visibility"
        for instance in instances
        if instance.get("visible_box") and not instance["label_box"]
    )


def describe_unlabelled(counts: Mapping[str, int]) -> str:
    """Return text such as "3 too small (labels.min_size)", in descending order of count."""
    return ", ".join(
        f"{count} {_DESCRIPTIONS.get(reason, reason.replace('_', ' '))}"
        for reason, count in sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
    )
