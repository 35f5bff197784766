import numpy as np
import pytest
import torch

from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.detection.boxes import Detections
from synth.detection.metadata import ModelMetadata
from synth.training.trainer import MAX_THRESHOLD, MIN_THRESHOLD, Validator, compute_threshold
from tests.training.toys import NAMES, write_toy_dataset

TRUE_BOX, FALSE_BOX = [0.0, 0, 10, 10], [20.0, 20, 30, 30]


def compute_threshold_for_scores(true_scores, false_scores):
    """Return the threshold for images that each have a true box and a false one."""
    truths = [Detections.from_labels([(0, TRUE_BOX)])] * len(true_scores)
    predictions = [
        Detections(np.array([TRUE_BOX, FALSE_BOX]), np.zeros(2, int), scores)[np.argsort(-scores)]
        for scores in np.column_stack([true_scores, false_scores])
    ]
    return compute_threshold(truths, predictions)


@pytest.mark.parametrize("seed", range(10))
def test_compute_threshold_at_any_score_scale_keeps_most_true_boxes(seed):
    rng = np.random.default_rng(seed)
    median = rng.uniform(0.15, 0.8)
    true_scores, false_scores = median * rng.normal([[1], [0.35]], 0.12, (2, 100))
    threshold = compute_threshold_for_scores(true_scores, false_scores)
    assert np.mean(0.85 * true_scores >= threshold) > 0.85  # as lower scores on photos
    assert np.mean(false_scores >= threshold) < 0.15


def test_compute_threshold_with_extreme_scores_stays_within_limits():
    assert compute_threshold_for_scores([0.99], [0.9]) == MAX_THRESHOLD
    assert compute_threshold_for_scores([0.03], [0.01]) == MIN_THRESHOLD
    assert compute_threshold_for_scores([0.001], [0.3]) == MAX_THRESHOLD
    assert compute_threshold([], []) == MAX_THRESHOLD


def test_calibrate_threshold_without_validation_images_uses_training_images(tmp_path):
    dataset = open_yolo_dataset(write_toy_dataset(tmp_path, train=30, val=0))
    items = iter(dataset.items)

    def predict_labels(_):
        instances = dataset.read_record(next(items))["instances"]
        boxes = torch.tensor([[instance["label_box"] for instance in instances]])
        return boxes, 0.205 * torch.eye(2)[[instance["class_id"] for instance in instances]][None]

    metadata = ModelMetadata(model="default", class_names=NAMES, input_wh=(96, 64))
    validator = Validator(dataset, [], metadata, max_image_count=4)
    assert validator.calibrate_threshold(predict_labels, torch.device("cpu")) == 0.1
    assert len(list(items)) == 10  # it stopped at 40 labels
