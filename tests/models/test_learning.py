"""Every model overfits a few frames, and its ONNX export matches torch."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from synth.detection.boxes import Detections
from synth.detection.detector import Detector
from synth.detection.metadata import ModelMetadata
from synth.evaluation.metrics import compute_average_precision
from synth.models import MODELS
from synth.models.anchor_free import AnchorFreeDetector, ImagePyramid
from synth.models.backbones import Backbone
from synth.models.base import ModelConfig
from synth.models.registry import MODEL_SPECS
from synth.training.checkpoint import export_onnx
from synth.training.dataloader import Batch
from synth.training.trainer import Trainer
from tests.training.toys import NAMES, make_toy_frame

STEPS = dict.fromkeys(MODELS, 40) | {"robonet-rt": 150, "yolov5-ytiny": 70, "yolov5s-gs": 60}


@pytest.mark.parametrize("name", MODELS)
def test_model_on_few_frames_overfits_and_matches_onnx(name, tmp_path):
    torch.manual_seed(0)
    pixels, labels = zip(*(make_toy_frame(seed, (64, 64)) for seed in range(3)), strict=True)
    rows = torch.tensor(
        [(index, class_id, *box) for index, pairs in enumerate(labels) for class_id, box in pairs]
    )
    unknown = torch.full((3, 8, 8), -1)
    images, levels = torch.from_numpy(np.stack(pixels)), torch.zeros(3, dtype=torch.long)
    batch = Batch(images, levels, rows.float(), unknown, unknown > 0, [])
    if name == "default":
        network = AnchorFreeDetector(2, Backbone("test_resnet", "none"), 32, ImagePyramid(3, 160))
    else:
        network = MODEL_SPECS[name].build_model(
            ModelConfig(2, (rows[:, 4:] - rows[:, 2:4]).numpy())
        )
    defaults = replace(MODEL_SPECS[name].defaults, learning_rate=3e-3)
    trainer = Trainer(network, defaults, torch.device("cpu"), torch.float32)
    steps = STEPS[name]
    for step in range(steps):
        trainer.run_step(batch, step, step / steps)
    trainer.update_ema(steps)

    model_path = tmp_path / "model.onnx"
    export_onnx(
        trainer.ema_network,
        ModelMetadata(model=name, class_names=NAMES, input_wh=(64, 64)),
        model_path,
    )
    detector = Detector(model_path, threads=1)
    predictions = [detector.find_candidates(image, 0.001) for image in pixels]
    assert (
        compute_average_precision([*map(Detections.from_labels, labels)], predictions, 2).map50
        > 0.9
    )

    other_shape = make_toy_frame(9, (160, 96))[0][None]
    boxes, scores = onnxruntime.InferenceSession(model_path).run(None, {"images": other_shape})
    torch_boxes, torch_scores = trainer.ema_network(torch.from_numpy(other_shape))
    assert boxes == pytest.approx(torch_boxes.numpy(), rel=1e-3, abs=0.01)
    assert scores == pytest.approx(torch_scores.numpy(), abs=1e-4)
