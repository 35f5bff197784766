"""Recognises label files that are still the predictions of `synth detect --save yolo`."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from synth.core.geometry import Bools
from synth.detection.boxes import Detections

PRELABELS_FILE_NAME = "prelabels.jsonl"
_REWRITE_TOLERANCE_PX = 1.0  # labelling tools round to pixels when they save a file
_PREDICTION_TOLERANCE_PX = 0.02


def format_prelabel(stem: str, boxes: list[tuple[int, list[float]]]) -> str:
    """Return the line of `PRELABELS_FILE_NAME` for an image's class ids and pixel boxes."""
    rows = [[round(value, 2) for value in box] for _, box in boxes]
    return json.dumps({"image": stem, "class_ids": [row[0] for row in boxes], "boxes_xyxy": rows})


def read_prelabels(dataset_root: Path) -> dict[str, Detections]:
    """Return the saved predictions by image stem. Malformed lines are skipped."""
    path = dataset_root / PRELABELS_FILE_NAME
    prelabels = {}
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            pairs = zip(entry["class_ids"], entry["boxes_xyxy"], strict=True)
            prelabels[entry["image"]] = Detections.from_labels(pairs)
    return prelabels


def _find_equal_boxes(first: Detections, second: Detections, tolerance_px: float) -> Bools:
    """Return which pairs have equal classes and edges, with shape `(len(first), len(second))`."""
    distances_px = np.abs(first.boxes_xyxy[:, None] - second.boxes_xyxy).max(axis=2)
    return np.asarray(
        (distances_px <= tolerance_px) & (first.class_ids[:, None] == second.class_ids)
    )


def is_unedited(labels: Detections, prelabel: Detections) -> bool:
    """Return whether no box of `prelabel` was added, removed, moved or given another class."""
    is_equal = _find_equal_boxes(labels, prelabel, _REWRITE_TOLERANCE_PX)
    return len(labels) == len(prelabel) and bool(is_equal.any(axis=0).all())


def matches_predictions(labels: Detections, predictions: Detections) -> bool:
    """Return whether `labels` repeat the top `predictions` more exactly than a labeller could.

    This needs no `PRELABELS_FILE_NAME`. Edges on whole pixels can coincide, so they prove nothing.
    """
    tolerance_px = _PREDICTION_TOLERANCE_PX
    is_fractional = np.abs(labels.boxes_xyxy - labels.boxes_xyxy.round()) > 2 * tolerance_px
    is_equal = _find_equal_boxes(labels, predictions[: len(labels)], tolerance_px)
    return bool(is_fractional.sum() >= 2 and is_equal.any(axis=1).all())
