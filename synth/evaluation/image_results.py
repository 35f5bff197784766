"""Per-image results, and their aggregation into counts, curves and a confusion matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from synth.core.geometry import Floats, Ints
from synth.dataset.discovery import match_classes
from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.detection.boxes import (
    EVALUATION_MAX_BOXES,
    EVALUATION_MIN_SCORE,
    Detections,
    apply_class_agnostic_nms,
)
from synth.detection.detector import Detector
from synth.evaluation.metrics import (
    IOU_THRESHOLDS,
    UNMATCHED,
    MatchOutcome,
    classify_outcomes,
    match_boxes,
)
from synth.imaging.image_io import read_image
from synth.utils.errors import SynthError, suggest_choice

CONFIDENCE_THRESHOLDS = np.arange(1, 100) / 100  # searched for the best F1
_HELD_OUT_SPLITS = ("test", "val")  # in order of preference


@dataclass(frozen=True, eq=False)
class ImageResult:
    """One image's boxes, with the detector's class ids and only the classes shared by both."""

    item: DatasetItem
    is_render: bool
    file_labels: Detections  # every label, with the dataset's class ids
    truth: Detections
    candidates: Detections  # down to `EVALUATION_MIN_SCORE`, for AP
    reportable: Detections  # the output of `synth detect` at the lowest confidence threshold
    predictions: Detections  # its output at the requested confidence
    outcomes: list[MatchOutcome]  # of `truth` and `predictions`


def evaluate_image(
    item: DatasetItem,
    dataset: YoloDataset,
    model_ids: Sequence[int | None],
    detector: Detector,
    confidence: float,
) -> ImageResult:
    """Run `detector` on `item` and match its boxes. Raises `ImageReadError` for a corrupt image."""
    decoded = read_image(item.image_path, min(detector.metadata.input_wh))
    size_wh = decoded.header.size_wh
    record = dataset.read_record(item)
    # A record keeps the size that it was rendered at, even if its image has been resized since.
    scale = np.tile(np.divide(size_wh, record["camera"]["resolution"]), 2)
    labels = [(class_id, (box * scale).tolist()) for class_id, box in get_labelled_boxes(record)]
    truth = Detections.from_labels(
        (model_id, box) for class_id, box in labels if (model_id := model_ids[class_id]) is not None
    )
    min_score = min(EVALUATION_MIN_SCORE, confidence)
    max_boxes = max(EVALUATION_MAX_BOXES, 2 * len(truth))
    candidates = detector.find_candidates(np.asarray(decoded.image), min_score, max_boxes, size_wh)
    # A class that the dataset lacks still suppresses other boxes, as in `synth detect`.
    reportable = apply_class_agnostic_nms(
        candidates[candidates.scores >= min(CONFIDENCE_THRESHOLDS[0], confidence)]
    )
    shared_ids = [model_id for model_id in model_ids if model_id is not None]
    candidates, reportable = (
        boxes[np.isin(boxes.class_ids, shared_ids)] for boxes in (candidates, reportable)
    )
    predictions = reportable[reportable.scores >= confidence]
    is_render = "intrinsics" in record["camera"]
    return ImageResult(
        item,
        is_render,
        Detections.from_labels(labels),
        truth,
        candidates,
        reportable,
        predictions,
        classify_outcomes(truth, predictions),
    )


@dataclass(frozen=True)
class DetectionCounts:
    labels: int
    tp: int
    fp: int
    fn: int
    precision: float | None  # None with no prediction
    recall: float | None  # None with no label
    f1: float | None


def compute_detection_counts(
    truth_count: int, prediction_count: int, tp_count: int
) -> DetectionCounts:
    precision, recall = (
        tp_count / total if total else None for total in (prediction_count, truth_count)
    )
    f1 = 2 * tp_count / (prediction_count + truth_count) if prediction_count + truth_count else None
    return DetectionCounts(
        truth_count,
        tp_count,
        prediction_count - tp_count,
        truth_count - tp_count,
        precision,
        recall,
        f1,
    )


def compute_confusion_matrix(results: Sequence[ImageResult], class_count: int) -> Ints:
    """Return counts by true class (row) and predicted class (column). The last is background."""
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    for result in results:
        true_ids = result.truth.class_ids
        predicted_ids = result.predictions.class_ids
        for outcome in result.outcomes:
            if outcome.kind in ("right", "wrong class"):
                matrix[true_ids[outcome.truth_index], predicted_ids[outcome.prediction_index]] += 1
                continue
            if outcome.prediction_index != UNMATCHED:
                matrix[-1, predicted_ids[outcome.prediction_index]] += 1
            if outcome.kind in ("missed", "misplaced"):
                matrix[true_ids[outcome.truth_index], -1] += 1
    return matrix


def compute_confidence_curves(
    truths: Sequence[Detections], predictions: Sequence[Detections]
) -> tuple[Floats, Floats, Floats]:
    """Return precision, recall and F1 over all classes, at each of `CONFIDENCE_THRESHOLDS`."""
    prediction_counts, tp_counts = np.zeros((2, len(CONFIDENCE_THRESHOLDS)))
    for truth, detections in zip(truths, predictions, strict=True):
        is_reported = detections.scores[:, None] >= CONFIDENCE_THRESHOLDS
        prediction_counts += is_reported.sum(axis=0)
        tp_counts += is_reported[
            match_boxes(truth, detections, IOU_THRESHOLDS[:1])[0] != UNMATCHED
        ].sum(axis=0)
    truth_count = sum(map(len, truths))
    return (
        tp_counts / np.where(prediction_counts, prediction_counts, np.nan),
        tp_counts / truth_count,
        2 * tp_counts / (prediction_counts + truth_count),
    )


def choose_split(dataset: YoloDataset, split: str | None) -> tuple[str, list[DatasetItem]]:
    """Return a split's name and items. The default is the first labelled of test, val and all."""
    all_items = dataset.items + dataset.duplicate_items
    if split is None:
        labelled_splits = (
            name
            for name in _HELD_OUT_SPLITS
            if any(item.split == name and item.label_path.is_file() for item in all_items)
        )
        split = next(labelled_splits, "all")
    if split == "all":
        return split, dataset.items
    if items := [item for item in all_items if item.split == split]:
        return split, items
    split_names = [*dict.fromkeys(item.split for item in all_items), "all"]
    raise SynthError(f"{dataset.root} has no split '{split}'. {suggest_choice(split, split_names)}")


def map_class_ids(
    dataset_names: Sequence[str], model_names: Sequence[str], rename: Mapping[str, str]
) -> list[int | None]:
    """Return the detector's id for each of `dataset_names`, or None where it has no such class."""
    names = list(dataset_names)
    for dataset_name, model_name in rename.items():
        [dataset_id] = match_classes([dataset_name], dataset_names)
        [model_id] = match_classes([model_name], model_names)
        if dataset_id is None:
            hint = suggest_choice(dataset_name, dataset_names)
            raise SynthError(f"--rename: the dataset has no class '{dataset_name}'. {hint}")
        if model_id is None:
            hint = suggest_choice(model_name, model_names)
            raise SynthError(f"--rename: the detector has no class '{model_name}'. {hint}")
        names[dataset_id] = model_names[model_id]
    model_ids = match_classes(names, model_names)
    if names and all(class_id is None for class_id in model_ids):
        raise SynthError(
            f"The dataset's classes ({', '.join(names)}) share no name with the detector's "
            f"({', '.join(model_names)}). Correct `names` in its data.yaml, or pair them with "
            f"--rename '{names[0]}={model_names[0]}'."
        )
    return model_ids
