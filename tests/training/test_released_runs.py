"""The archives hold runs that released code wrote, with their datasets. Never regenerate them.

To keep them small, the `robonet-rt` checkpoint's large tensors hold one value. In the `default`
run the weights have four mantissa bits, and the optimiser's large moments hold one value.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import synth
from synth.models import SIZES
from synth.training.api import build_network
from synth.training.checkpoint import RunDirectory
from tests.training.toys import RecordingProgress

DEFAULT_RUN_OPTIONS = {"input_wh": (96, 64), "crop": 64, "batch": 4, "workers": 0}


@pytest.fixture
def default_run(tmp_path):
    """Return a pretrained `default` run of 80 steps. Its dataset is the sibling `toys`."""
    shutil.unpack_archive(
        Path(__file__).with_name("format_1_default.tar.xz"), tmp_path, filter="data"
    )
    return tmp_path / "run"


def test_train_with_released_robonet_run_detects_and_resumes(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    dataset, run, progress = tmp_path / "toys", tmp_path / "run", RecordingProgress()
    assert synth.evaluate(run, dataset, report=False).map50 > 0.85
    settings = {"model": "robonet-rt", "input_wh": (96, 64), "batch": 4, "workers": 0}
    assert synth.train(dataset, run, steps=251, progress=progress, **settings).history.steps == 251
    assert "Resuming from step 250" in progress.text


def test_detector_with_released_default_model_returns_released_boxes(default_run):
    detector = synth.Detector(default_run)
    detections = detector.find(np.asarray(Image.open(default_run.parent / "toys/images/val/8.png")))
    expected_boxes = np.array([[27.53, 0.38, 49.0, 21.51], [61.71, 30.86, 89.14, 58.67]])
    assert detector.resolve_threshold(None) == 0.5
    assert detections.class_ids.tolist() == [1, 0]
    assert detections.scores == pytest.approx([0.777, 0.526], abs=0.002)
    assert detections.boxes_xyxy == pytest.approx(expected_boxes, abs=0.05)


def test_train_with_released_default_run_resumes_from_its_weights(default_run):
    dataset, progress = default_run.parent / "toys", RecordingProgress()
    synth.train(dataset, default_run, steps=80, progress=progress, **DEFAULT_RUN_OPTIONS)
    assert "has completed its 80 steps" in progress.text
    run = synth.train(dataset, default_run, steps=81, progress=progress, **DEFAULT_RUN_OPTIONS)
    assert "Resuming from step 80" in progress.text
    assert run.history.steps == 81
    assert synth.evaluate(default_run, dataset, report=False).map50 > 0.9


@pytest.mark.parametrize("size", SIZES)
def test_build_network_for_shipped_size_keeps_released_tensor_layout(size, default_run):
    """Checkpoints store weights by name, and optimiser state by parameter index."""
    expected = json.loads((default_run.parent / "tensor_layouts.json").read_bytes())[size]
    changes = {"size": size, "backbone": expected["backbone"], "crop": expected["crop"]}
    settings = RunDirectory(default_run).read_history().settings.model_copy(update=changes)
    network = build_network(settings, np.ones((1, 2)), "hub", load_weights=False)
    shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    names = {parameter: name for name, parameter in network.named_parameters()}
    groups = [
        [names[tensor] for tensor in group["params"]] for group in network.build_parameter_groups(1)
    ]
    assert shapes == expected["shapes"]
    assert groups == expected["optimiser_groups"]
