import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from synth.detection.boxes import Detections, xyxy_to_xywh
from synth.evaluation.metrics import (
    UNMATCHED,
    BootstrapEstimator,
    classify_outcomes,
    compute_average_precision,
)

CLASS_COUNT = 4


def sample_boxes(rng, count):
    corners = rng.uniform(0, 80, (count, 2))
    return np.hstack([corners, corners + rng.uniform(20, 50, (count, 2))])


def sample_truths_and_predictions(seed, images=12):
    """Return labels of all but the last class, and jittered, duplicate and false predictions."""
    rng, truths, predictions = np.random.default_rng(seed), [], []
    for _ in range(images):
        count = rng.integers(0, 7)
        truth = Detections(sample_boxes(rng, count), rng.integers(0, 3, count), np.ones(count))
        copies = truth[np.repeat(np.arange(count), rng.integers(0, 3, count))]
        jittered = copies.boxes_xyxy + rng.normal(0, 2, copies.boxes_xyxy.shape)
        boxes = np.vstack([jittered, sample_boxes(rng, 3)])
        class_ids = np.hstack([copies.class_ids, rng.integers(0, CLASS_COUNT, 3)])
        detections = Detections(boxes, class_ids, rng.random(len(boxes)))
        truths.append(truth)
        predictions.append(detections[np.argsort(-detections.scores)])
    return truths, predictions


def compute_reference_scores(truths, predictions):
    def to_coco_rows(images):
        return [
            {"image_id": image, "category_id": class_id, "bbox": box, "score": score}
            for image, boxes in enumerate(images)
            for (class_id, _, score), box in zip(
                boxes.to_rows(), xyxy_to_xywh(boxes.boxes_xyxy).tolist(), strict=True
            )
        ]

    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truths))],
        "categories": [{"id": class_id} for class_id in range(CLASS_COUNT)],
        "annotations": [
            row | {"id": index, "area": 1, "iscrowd": 0}
            for index, row in enumerate(to_coco_rows(truths), 1)
        ],
    }
    labels.createIndex()
    evaluation = COCOeval(labels, labels.loadRes(to_coco_rows(predictions)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[1], evaluation.stats[0]


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_random_boxes_equals_pycocotools(seed):
    truths, predictions = sample_truths_and_predictions(seed)
    scores = compute_average_precision(truths, predictions, CLASS_COUNT)
    assert (scores.map50, scores.map50_95) == pytest.approx(
        compute_reference_scores(truths, predictions)
    )
    assert np.isnan(scores.ap50).tolist() == [False, False, False, True]


@pytest.mark.parametrize("seed", range(6))
def test_bootstrap_weights_equal_average_precision_of_sampled_images(seed):
    truths, predictions = sample_truths_and_predictions(seed)
    image_indices = np.random.default_rng(seed).integers(12, size=12)
    [actual] = BootstrapEstimator(truths, predictions).compute_mean_ap(
        np.bincount(image_indices, minlength=12)[None]
    )
    expected = compute_average_precision(
        [truths[index] for index in image_indices],
        [predictions[index] for index in image_indices],
        CLASS_COUNT,
    )
    assert (actual[0], actual.mean()) == pytest.approx((expected.map50, expected.map50_95))


def test_bootstrap_interval_of_hit_or_miss_images_equals_binomial_interval():
    label, empty = Detections.from_labels([(0, (0, 0, 9, 9))]), Detections.from_labels([])
    interval, _ = BootstrapEstimator([label] * 100, [label, empty] * 50).compute_intervals()
    assert interval == pytest.approx((0.5 - 1.96 * 0.05, 0.5 + 1.96 * 0.05), abs=0.02)


def test_average_precision_over_100_boxes_is_not_capped():
    boxes = Detections.from_labels((0, (10 * index, 0, 10 * index + 8, 8)) for index in range(250))
    assert compute_average_precision([boxes], [boxes], 1).map50_95 == pytest.approx(1)


def test_average_precision_without_predictions_is_zero():
    truths, _ = sample_truths_and_predictions(0)
    predictions = [Detections.from_labels([])] * len(truths)
    assert compute_average_precision(truths, predictions, CLASS_COUNT).map50 == 0
    assert BootstrapEstimator(truths, predictions).compute_intervals() == ((0, 0), (0, 0))


@pytest.mark.parametrize("seed", range(4))
def test_classify_outcomes_assigns_each_box_and_label_once(seed):
    for truth, predictions in zip(*sample_truths_and_predictions(seed), strict=True):
        results = classify_outcomes(truth, predictions)
        assert sorted(
            outcome.prediction_index for outcome in results if outcome.prediction_index != UNMATCHED
        ) == [*range(len(predictions))]
        labels = [
            outcome.truth_index for outcome in results if outcome.kind not in ("duplicate", "false")
        ]
        assert sorted(labels) == [*range(len(truth))]
