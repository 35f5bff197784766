"""COCO RLE encoding and cropped decoding."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np
from pycocotools import mask as coco

from synth.core.geometry import Array, Bools, Ints, Pixels


class Rle(TypedDict):
    size: list[int]  # height, width
    counts: str


def encode_cropped_mask(crop: Bools, origin_xy: Ints, size_xy: Ints) -> Rle:
    """Encode a mask that is zero outside `crop`, in time proportional to the crop's area."""
    width, height = size_xy.tolist()
    columns, rows = np.nonzero(np.diff(crop.T, axis=1, prepend=False, append=False))
    transitions, counts = np.unique(
        (columns + origin_xy[0]) * height + rows + origin_xy[1], return_counts=True
    )
    # A run that continues from the end of one column into the next has no transition there.
    transitions = transitions[(counts == 1) & (transitions < width * height)]
    runs = np.diff(transitions, prepend=0, append=width * height).tolist()
    rle = coco.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def decode_mask(mask: Rle) -> Bools:
    """Return the `(height, width)` boolean mask."""
    return np.asarray(coco.decode(dict(mask))).view(bool)


def _parse_rle_counts(masks: Sequence[Rle]) -> list[Array]:
    """Decode each mask's signed integers. A character holds 5 bits and a continuation bit."""
    codes = np.frombuffer("".join([mask["counts"] for mask in masks]).encode(), np.uint8) - 48
    last_indices = np.flatnonzero(codes < 32)
    first_indices = np.concatenate([[0], last_indices[:-1] + 1])
    digits = (codes & 31).astype(np.int64)
    digits[last_indices] = (digits[last_indices] ^ 16) - 16  # the last character carries the sign
    digit_indices = np.arange(len(codes)) - first_indices.repeat(last_indices - first_indices + 1)
    numbers = np.add.reduceat(digits << 5 * digit_indices, first_indices)
    ends = last_indices.searchsorted(np.cumsum([len(mask["counts"]) for mask in masks])).tolist()
    return [numbers[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def decode_cropped_masks(masks: Sequence[Rle]) -> Iterator[tuple[Pixels, tuple[int, int]]]:
    """Yield each mask cropped to its bounding box, indexed `[x, y]`, and the box's origin.

    A frame's masks are decoded in one batch, as NumPy's call overhead dominates the cost.
    """
    if not masks:
        return
    bounds = coco.toBbox(list(masks)).astype(int).tolist()
    for mask, runs, box in zip(masks, _parse_rle_counts(masks), bounds, strict=True):
        left, top, width, height = box
        # From the fourth on, a run is stored as its difference from the one two before.
        runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
        runs = runs[: len(runs) // 2 * 2]
        # Each gap loses the rows above and below the crop, once for every column that it enters.
        frame_height = mask["size"][0]
        columns = runs.cumsum()[::2] // frame_height
        runs[2::2] -= (columns[1:] - columns[:-1]) * (frame_height - height)
        runs[:1] -= left * frame_height + top
        crop = np.zeros(width * height, np.uint8)
        filled = np.frombuffer(b"\0\1" * len(columns), np.uint8).repeat(runs)
        crop[: len(filled)] = filled
        yield crop.reshape(width, height), (left, top)
