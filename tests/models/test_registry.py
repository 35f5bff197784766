import subprocess
import sys

from torch import nn

import synth
from synth.models import MODELS, SIZES
from synth.models.base import DetectionModel
from synth.models.registry import MODEL_SPECS, ModelSpec, TrainingDefaults
from tests.training.toys import NAMES, write_toy_dataset


class MinimalDetector(DetectionModel):
    def __init__(self, config):
        super().__init__()
        self.conv = nn.Conv2d(3, 4 + config.class_count, 32, 32)

    def predict(self, pixels):
        return [self.conv(pixels / 255)]

    def decode(self, maps):
        outputs = maps[0].flatten(2).transpose(1, 2)
        return outputs[..., :4], outputs[..., 4:].sigmoid()

    def compute_losses(self, maps, targets):
        return {"l2": maps[0].square().mean()}


def test_models_and_sizes_match_registry():
    assert tuple(MODEL_SPECS) == MODELS
    assert tuple(MODEL_SPECS["default"].sizes) == SIZES == ("small", "medium", "large")


def test_registry_import_loads_neither_torch_nor_numpy():
    script = "import sys, synth.models; assert not {'torch', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_train_with_new_registry_entry_exports_model(tmp_path, monkeypatch):
    spec = ModelSpec(f"{__name__}:MinimalDetector", TrainingDefaults(batch_size=2, nms_iou=0.3))
    monkeypatch.setitem(MODEL_SPECS, "minimal", spec)
    dataset = write_toy_dataset(tmp_path / "data")
    run = synth.train(dataset, tmp_path / "run", model="minimal", steps=2, workers=0)
    metadata = synth.Detector(run.model).metadata
    assert (metadata.model, metadata.class_names, metadata.nms_iou) == ("minimal", NAMES, 0.3)
    assert run.history.settings.batch == 2
