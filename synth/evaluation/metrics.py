"""Box matching, COCO average precision, and bootstrap confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synth.core.geometry import Bools, Floats, Ints
from synth.detection.boxes import Detections, compute_iou_matrix, xyxy_to_xywh
from synth.utils.errors import require_extra

with require_extra("detect"):
    from faster_coco_eval import COCO, COCOeval_faster

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
UNMATCHED = -1
_MIN_MISPLACED_IOU = 0.1
_MIN_DUPLICATE_IOU = 0.3
ERROR_KINDS = ("missed", "wrong class", "misplaced", "duplicate", "false")
RESAMPLE_COUNT = 1000
_MAX_BATCH_ELEMENTS = 1_000_000


@dataclass(frozen=True, eq=False)
class AveragePrecision:
    """COCO's precision-recall curves. A class with no label is NaN, and not in the means."""

    precision: Floats  # (IoU thresholds, recall thresholds, classes)

    @cached_property
    def ap50(self) -> Floats:
        return np.asarray(self.precision[0].mean(axis=0))

    @cached_property
    def ap50_95(self) -> Floats:
        return np.asarray(self.precision.mean(axis=(0, 1)))

    @property
    def map50(self) -> float:
        return _average_labelled_classes(self.ap50)

    @property
    def map50_95(self) -> float:
        return _average_labelled_classes(self.ap50_95)


def _average_labelled_classes(values: Floats) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def _concatenate_images(images: Sequence[Detections]) -> tuple[Ints, Detections]:
    """Return each box's image index, and the boxes of all `images`."""
    image_ids = np.repeat(np.arange(len(images)), [len(boxes) for boxes in images])
    return image_ids, Detections(
        np.concatenate([boxes.boxes_xyxy for boxes in images]),
        np.concatenate([boxes.class_ids for boxes in images]),
        np.concatenate([boxes.scores for boxes in images]),
    )


def _to_coco(image_ids: Ints, boxes: Detections, class_id: int, image_count: int) -> COCO:
    is_class = boxes.class_ids == class_id
    columns = image_ids[is_class], xyxy_to_xywh(boxes.boxes_xyxy[is_class]), boxes.scores[is_class]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    constant_fields = {"category_id": 0, "area": 1, "iscrowd": 0}  # there is one area range
    annotations = [
        {"id": annotation_id, "image_id": image_id, "bbox": box, "score": score, **constant_fields}
        for annotation_id, (image_id, box, score) in enumerate(rows, start=1)
    ]
    images = [{"id": image_id} for image_id in range(image_count)]
    return COCO({"images": images, "categories": [{"id": 0}], "annotations": annotations})


def compute_average_precision(
    truths: Sequence[Detections], predictions: Sequence[Detections], class_count: int
) -> AveragePrecision:
    """Evaluate each image's `predictions`, including low-confidence ones, against `truths`."""
    precision = np.full((len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS), class_count), np.nan)
    if not truths:
        return AveragePrecision(precision)
    all_truths = _concatenate_images(truths)
    all_predictions = _concatenate_images(predictions)
    # One class at a time limits memory use: the library stores each box as a dictionary.
    for class_id in np.unique(all_truths[1].class_ids).tolist():
        datasets = (
            _to_coco(*concatenated, class_id, len(truths))
            for concatenated in (all_truths, all_predictions)
        )
        evaluation = COCOeval_faster(*datasets, "bbox", ranges={"any": [0, 1e10]})
        # COCO's default limit of 100 boxes would cap the recall in a crowded image.
        evaluation.params.maxDets = [max(1, *map(len, predictions))]
        evaluation.evaluate()
        evaluation.accumulate()
        precision[..., class_id] = np.array(evaluation.eval["precision"])[:, :, 0, 0, 0]
    return AveragePrecision(precision)


def _match_greedily(iou_matrix: Floats, iou_thresholds: Floats) -> Ints:
    """Match each prediction, in order, to the unmatched ground truth with the highest IoU.

    Args:
        iou_matrix: Shape `(prediction_count, truth_count)`, with rows by descending score.
        iou_thresholds: The minimum IoU of a match. Each threshold is matched independently.

    Returns:
        Ground-truth indices of shape `(threshold_count, prediction_count)`, or `UNMATCHED`.
    """
    truth_indices = np.full((len(iou_thresholds), len(iou_matrix)), UNMATCHED)
    is_unmatched = np.ones((len(iou_thresholds), iou_matrix.shape[1]), bool)
    for row in np.flatnonzero((iou_matrix >= iou_thresholds.min()).any(axis=1)):
        available_ious = iou_matrix[row] * is_unmatched
        threshold_indices = np.flatnonzero(available_ious.max(axis=1) >= iou_thresholds)
        # COCO breaks a tie by taking the last ground truth.
        columns = (
            available_ious.shape[1] - 1 - available_ious[threshold_indices, ::-1].argmax(axis=1)
        )
        truth_indices[threshold_indices, row] = columns
        is_unmatched[threshold_indices, columns] = False
    return truth_indices


def match_boxes(
    truth: Detections, predictions: Detections, iou_thresholds: Floats = IOU_THRESHOLDS
) -> Ints:
    """Match `predictions`, sorted by descending score, within each class, as `_match_greedily`."""
    is_same_class = predictions.class_ids[:, None] == truth.class_ids
    return _match_greedily(
        compute_iou_matrix(predictions.boxes_xyxy, truth.boxes_xyxy) * is_same_class, iou_thresholds
    )


@dataclass(frozen=True)
class MatchOutcome:
    """The classification of a prediction, a ground truth, or a matched pair."""

    kind: str  # "right", or one of ERROR_KINDS
    prediction_index: int  # or UNMATCHED
    truth_index: int  # or UNMATCHED


def classify_outcomes(truth: Detections, predictions: Detections) -> list[MatchOutcome]:
    """Return one outcome per prediction and ground truth. A duplicate repeats its truth index."""
    iou_matrix = compute_iou_matrix(predictions.boxes_xyxy, truth.boxes_xyxy)
    is_same_class = predictions.class_ids[:, None] == truth.class_ids
    is_unmatched_prediction = np.ones(len(predictions), bool)
    is_unmatched_truth = np.ones(len(truth), bool)
    outcomes = []
    for kind, is_allowed, min_iou in (
        ("right", is_same_class, 0.5),
        ("wrong class", ~is_same_class, 0.5),
        ("misplaced", is_same_class, _MIN_MISPLACED_IOU),
    ):
        available_ious = iou_matrix * (
            is_allowed & is_unmatched_prediction[:, None] & is_unmatched_truth
        )
        [truth_indices] = _match_greedily(available_ious, np.array([min_iou])).tolist()
        for prediction_index, truth_index in enumerate(truth_indices):
            if truth_index != UNMATCHED:
                outcomes.append(MatchOutcome(kind, prediction_index, truth_index))
                is_unmatched_prediction[prediction_index] = is_unmatched_truth[truth_index] = False
    for prediction_index in np.flatnonzero(is_unmatched_prediction).tolist():
        class_ious = iou_matrix[prediction_index] * is_same_class[prediction_index]
        is_duplicate = class_ious.max(initial=0) >= _MIN_DUPLICATE_IOU
        truth_index = int(class_ious.argmax()) if is_duplicate else UNMATCHED
        outcomes.append(
            MatchOutcome("duplicate" if is_duplicate else "false", prediction_index, truth_index)
        )
    return outcomes + [
        MatchOutcome("missed", UNMATCHED, truth_index)
        for truth_index in np.flatnonzero(is_unmatched_truth).tolist()
    ]


def _compute_class_ap(box_weights: Ints, hits: Bools, truth_counts: Ints) -> Floats:
    """Return one class's `(resamples, thresholds)` AP, given each ranked box's multiplicity."""
    ranks = np.maximum(box_weights.cumsum(axis=1, dtype=np.int32), 1)
    ap = np.zeros((len(box_weights), len(hits)))
    for threshold_index, is_hit in enumerate(hits):
        tp_counts = box_weights[:, is_hit].cumsum(axis=1, dtype=np.int32)
        precision = tp_counts / ranks[:, is_hit]
        interpolated = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        for row, recalls in enumerate(tp_counts / np.maximum(truth_counts, 1)[:, None]):
            indices = recalls.searchsorted(RECALL_THRESHOLDS)
            ap[row, threshold_index] = interpolated[row, indices[indices < len(recalls)]].sum()
    return np.where(truth_counts[:, None] > 0, ap / len(RECALL_THRESHOLDS), np.nan)


class BootstrapEstimator:
    """Computes COCO's mAP for any weighting of the images, and matches the boxes only once."""

    def __init__(self, truths: Sequence[Detections], predictions: Sequence[Detections]) -> None:
        self._image_count = len(truths)
        hits = np.hstack(
            [match_boxes(*pair) != UNMATCHED for pair in zip(truths, predictions, strict=True)]
        )
        prediction_image_ids, all_predictions = _concatenate_images(predictions)
        truth_image_ids, all_truths = _concatenate_images(truths)
        order = np.argsort(-all_predictions.scores, kind="stable")
        self._classes = []
        for class_id in np.unique(all_truths.class_ids):
            ranked_indices = order[all_predictions.class_ids[order] == class_id]
            # Most boxes rank after the last true positive, where they cannot change the AP.
            last_hit = np.flatnonzero(hits[:, ranked_indices].any(axis=0)).max(initial=-1)
            ranked_indices = ranked_indices[: last_hit + 1]
            class_image_ids = truth_image_ids[all_truths.class_ids == class_id]
            self._classes.append(
                (prediction_image_ids[ranked_indices], hits[:, ranked_indices], class_image_ids)
            )

    def compute_mean_ap(self, weights: Ints) -> Floats:
        """Return `(n, thresholds)` mAP for `(n, images)` weights, omitting rows with no label."""
        ap = np.array(
            [
                _compute_class_ap(
                    weights[:, prediction_image_ids], hits, weights[:, class_image_ids].sum(axis=1)
                )
                for prediction_image_ids, hits, class_image_ids in self._classes
            ]
        ).reshape(-1, len(weights), len(IOU_THRESHOLDS))
        return np.asarray(np.nanmean(ap[:, ~np.isnan(ap[:, :, 0]).all(axis=0)], axis=0))

    def compute_intervals(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Return the 95% intervals of mAP50 and mAP50-95. At least one image must have a label."""
        rng = np.random.default_rng(0)
        image_count = self._image_count
        max_width = max(
            image_count,
            *(
                max(len(prediction_ids), len(truth_ids))
                for prediction_ids, _, truth_ids in self._classes
            ),
        )
        batch_size = max(1, _MAX_BATCH_ELEMENTS // max_width)
        batch_scores = []
        for start in range(0, RESAMPLE_COUNT, batch_size):
            image_indices = rng.integers(
                image_count, size=(min(batch_size, RESAMPLE_COUNT - start), image_count)
            )
            weights = np.array(
                [np.bincount(row, minlength=image_count) for row in image_indices], np.int16
            )
            batch_scores.append(self.compute_mean_ap(weights))
        scores = np.vstack(batch_scores)
        low, high = np.percentile([scores[:, 0], scores.mean(axis=1)], [2.5, 97.5], axis=1).tolist()
        return (low[0], high[0]), (low[1], high[1])
