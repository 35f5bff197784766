"""The report's images. Import this module only to write them: matplotlib is slow to load."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from PIL import Image

from synth.core.geometry import Floats, Ints, compute_bounds
from synth.detection.boxes import compute_iou_matrix
from synth.evaluation.image_results import CONFIDENCE_THRESHOLDS, ImageResult
from synth.evaluation.metrics import (
    ERROR_KINDS,
    RECALL_THRESHOLDS,
    UNMATCHED,
    AveragePrecision,
    MatchOutcome,
)
from synth.imaging.drawing import CaptionedBox, draw_boxes, render_caption, save_image_grid
from synth.imaging.image_io import read_image
from synth.imaging.plots import open_figure
from synth.utils.concurrency import count_usable_cores, map_threads

_MAX_CLASS_COUNT = 30
_LINE_STYLES = ("-", "--", ":")  # the colour cycle repeats every ten classes
_MAX_TILE_COUNT = 20
_MAX_TILES_PER_IMAGE = 2
_TILE_SIDE_PX = 320
_TRUTH_COLOUR = (80, 240, 110)
_PREDICTION_COLOUR = (255, 100, 100)
_WHITE = (255, 255, 255)

DetectionError = tuple[ImageResult, MatchOutcome]


def _shorten_name(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:13]}\u2026{name[-14:]}"


def save_curves(
    path: Path,
    title: str,
    class_names: Sequence[str],
    scores: AveragePrecision,
    confidence_curves: Sequence[Floats],
    confidence: float,
) -> None:
    """Plot precision against recall, and precision, recall and F1 against confidence."""
    labelled_ids = np.flatnonzero(~np.isnan(scores.ap50))
    lowest_ap_ids = np.sort(labelled_ids[np.argsort(scores.ap50[labelled_ids])[:_MAX_CLASS_COUNT]])
    with open_figure(path, (12.5, 5.5)) as figure:
        figure.suptitle(title)
        recall_axes = figure.add_subplot(1, 2, 1)
        confidence_axes = figure.add_subplot(1, 2, 2)
        for index, class_id in enumerate(lowest_ap_ids):
            label = f"{scores.ap50[class_id]:.3f}  {_shorten_name(class_names[class_id])}"
            recall_axes.plot(
                RECALL_THRESHOLDS,
                scores.precision[0, :, class_id],
                _LINE_STYLES[index // 10],
                label=label,
            )
        mean = scores.precision[0][:, labelled_ids].mean(axis=1)
        recall_axes.plot(
            RECALL_THRESHOLDS, mean, "k", linewidth=2.5, label=f"{scores.map50:.3f}  mean"
        )
        recall_axes.set(xlabel="Recall", ylabel="Precision at IoU 0.5")
        recall_axes.legend(title="AP50", loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
        for label, values in zip(("Precision", "Recall", "F1"), confidence_curves, strict=True):
            confidence_axes.plot(CONFIDENCE_THRESHOLDS, values, label=label)
        confidence_axes.axvline(confidence, color="grey", linestyle=":", label="Confidence used")
        confidence_axes.set(xlabel="Confidence")
        confidence_axes.legend()
        for axes in (recall_axes, confidence_axes):
            axes.set(xlim=(0, 1.01), ylim=(0, 1.02))
            axes.grid(alpha=0.3)


def save_confusion_matrix(path: Path, title: str, class_names: Sequence[str], matrix: Ints) -> None:
    """Plot `matrix` for the `_MAX_CLASS_COUNT` classes with the most errors."""
    error_counts = (matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal())[:-1]
    shown_ids = [
        *np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CLASS_COUNT]),
        len(class_names),
    ]
    ticks = [*(_shorten_name(class_names[class_id]) for class_id in shown_ids[:-1]), "(nothing)"]
    fractions = (matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1))[
        np.ix_(shown_ids, shown_ids)
    ]
    side_in = 4 + 0.3 * len(shown_ids)
    with open_figure(path, (side_in, side_in)) as figure:
        figure.suptitle(title, wrap=True)
        axes = figure.add_subplot(xlabel="Found as", ylabel="Labelled as")
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(ticks)), ticks)
        for row, column in np.argwhere(fractions).tolist():
            colour = "white" if fractions[row, column] > 0.5 else "black"
            count = str(matrix[shown_ids[row], shown_ids[column]])
            axes.text(column, row, count, ha="center", va="center", color=colour)


def _compute_severity(error: DetectionError) -> float:
    """Return a false positive's score, or a miss's size times one minus its best score."""
    result, outcome = error
    if outcome.prediction_index != UNMATCHED:
        return float(result.predictions.scores[outcome.prediction_index])
    box = result.truth.boxes_xyxy[outcome.truth_index]
    candidates = result.candidates
    is_overlapping = compute_iou_matrix(box[None], candidates.boxes_xyxy)[0] >= 0.5
    candidate_scores = candidates.scores[
        is_overlapping & (candidates.class_ids == result.truth.class_ids[outcome.truth_index])
    ]
    return float(np.sqrt(np.prod(box[2:] - box[:2])) * (1 - candidate_scores.max(initial=0)))


def _select_worst_errors(results: Sequence[ImageResult]) -> list[DetectionError]:
    """Return the worst errors, round-robin by kind and with a soft limit for each image."""
    errors = [(result, outcome) for result in results for outcome in result.outcomes]
    errors = [error for error in errors if error[1].kind != "right"]
    errors.sort(key=_compute_severity, reverse=True)
    errors_by_kind = [[error for error in errors if error[1].kind == kind] for kind in ERROR_KINDS]
    tile_counts = Counter[ImageResult]()
    selected: list[DetectionError] = []
    overflow: list[DetectionError] = []
    for result, outcome in filter(None, chain.from_iterable(zip_longest(*errors_by_kind))):
        tile_counts[result] += 1
        target = selected if tile_counts[result] <= _MAX_TILES_PER_IMAGE else overflow
        target.append((result, outcome))
    return (selected + overflow)[:_MAX_TILE_COUNT]


def _render_tile(error: DetectionError, class_names: Sequence[str]) -> Image.Image:
    result, outcome = error
    boxes = []
    if outcome.truth_index != UNMATCHED:
        class_id, box, _ = result.truth.to_rows()[outcome.truth_index]
        boxes.append(CaptionedBox(box, _TRUTH_COLOUR, f"label: {class_names[class_id]}"))
    if outcome.prediction_index != UNMATCHED:
        class_id, box, score = result.predictions.to_rows()[outcome.prediction_index]
        boxes.append(
            CaptionedBox(
                box,
                _PREDICTION_COLOUR,
                f"{class_names[class_id]} {score:.2f}",
                is_caption_below=True,
            )
        )
    low, high = compute_bounds(np.reshape([entry.box_xyxy for entry in boxes], (-1, 2)))
    image = read_image(result.item.image_path).image
    size_wh = image.size
    side_px = round(
        np.clip(2.5 * (high - low).max(), min(_TILE_SIDE_PX / 3, *size_wh), max(size_wh))
    )
    corner = np.clip((low + high - side_px) / 2, 0, np.maximum(np.subtract(size_wh, side_px), 0))
    left, top = corner.round().tolist()
    tile = image.crop((left, top, left + side_px, top + side_px)).resize(
        (_TILE_SIDE_PX, _TILE_SIDE_PX)
    )
    origin = np.array([left, top, left, top])
    tile_boxes = [
        replace(entry, box_xyxy=[*(entry.box_xyxy - origin) * _TILE_SIDE_PX / side_px])
        for entry in boxes
    ]
    draw_boxes(tile, tile_boxes)
    name = " ".join(result.item.image_path.name.split())
    title = f"{outcome.kind}: {name if len(name) <= 36 else f'{name[:24]}...{name[-9:]}'}"
    captioned_tile = Image.new("RGB", (_TILE_SIDE_PX, _TILE_SIDE_PX + 16), _WHITE)
    captioned_tile.paste(render_caption(title, _WHITE, 12))
    captioned_tile.paste(tile, (0, 16))
    return captioned_tile


def save_error_gallery(
    path: Path, results: Sequence[ImageResult], class_names: Sequence[str]
) -> None:
    """Save a grid of the worst errors. With no errors, remove an earlier grid at `path`."""
    if errors := _select_worst_errors(results):
        tiles = map_threads(
            lambda error: _render_tile(error, class_names), errors, count_usable_cores()
        )
        save_image_grid(list(tiles), path, command="eval", optional=True)
    else:
        with suppress(PermissionError):  # a viewer has it open
            path.unlink(missing_ok=True)
