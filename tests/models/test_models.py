import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from synth import SynthError
from synth.models.anchor_free import AnchorFreeDetector, ImagePyramid, assign_targets
from synth.models.backbones import Backbone
from synth.models.base import ModelConfig, Targets, cluster_anchors, make_cell_grid
from synth.models.registry import MODEL_SPECS

SIZES_WH = np.random.default_rng(0).uniform(16, 60, (50, 2))
TINY_BACKBONE = "test_resnet"  # a tiny model that ships with timm


def make_targets(rows, batch=1, side=64):
    """Return targets from rows of image, class id and box."""
    table = torch.tensor(rows).float().view(-1, 6)
    grid = torch.zeros(batch, side // 8, side // 8, dtype=torch.long)
    return Targets(table[:, 0].long(), table[:, 1].long(), table[:, 2:], grid, grid.bool())


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def build_model(name, class_count):
    return MODEL_SPECS[name].build_model(ModelConfig(class_count, SIZES_WH))


def test_yolov5_variants_match_published_sizes():
    assert count_parameters(build_model("yolov5s", 80)) == pytest.approx(7.2e6, rel=0.01)
    assert count_parameters(build_model("yolov5-ytiny", 4)) == pytest.approx(1620062, rel=0.02)
    assert 2 * count_parameters(build_model("yolov5s-ca", 6)) == pytest.approx(28.7e6, 0.02)
    with FlopCounterMode(display=False) as counter:
        build_model("yolov5s-gs", 4).eval()(torch.zeros(1, 64, 64, 3))
    assert counter.get_total_flops() * (640 / 64) ** 2 == pytest.approx(5.6e9, rel=0.03)


def test_robonet_matches_published_pools_and_heads():
    network = build_model("robonet-rt", 8)
    pools = [
        module.kernel_size for module in network.modules() if isinstance(module, torch.nn.MaxPool2d)
    ]
    assert pools == [4, 2, 2]
    shapes = [output.shape[1:] for output in network.compute_maps(torch.zeros(1, 64, 96, 3))]
    assert shapes == [(39, 8, 12), (39, 4, 6)]


def test_robonet_loss_matches_published_sums_of_squares():
    network = build_model("robonet-rt", 2)
    network.anchors_wh.copy_(torch.tensor([8, 18, 24, 40, 50, 60]).view(2, 3, 1))
    maps = [torch.zeros(1, 21, 8, 8), torch.zeros(1, 21, 4, 4)]
    # Every sigmoid is now 0.5. The box is 2 by 2 cells, at a quarter of its cell from the corner.
    losses = network.compute_losses(maps, make_targets([0, 1, 18, 18, 34, 34]))
    box = 2 * 0.25**2 + 2 * (1 - math.sqrt(16 / 18)) ** 2
    assert float(losses["box"]) == pytest.approx(5 * box)
    assert (float(losses["class"]), float(losses["object"])) == (0.5, 0.25)
    assert 0.5 * 0.25 * (240 - 8) <= float(losses["no object"]) <= 0.5 * 0.25 * 239


def test_robonet_schedule_warms_up_for_160_steps_then_decays():
    factors = [
        MODEL_SPECS["robonet-rt"].defaults.schedule(step, step / 16000) for step in range(16001)
    ]
    assert np.argmax(factors) == 159 and factors[0] < 1e-6
    assert factors[2000] / factors[1000] == pytest.approx(math.exp(-0.1))


def test_cluster_anchors_on_three_clusters_returns_their_centres():
    truth = np.array([(10, 10), (20, 80), (120, 30)])
    sizes = truth.repeat(30, axis=0) * np.random.default_rng(0).uniform(0.95, 1.05, (90, 2))
    assert cluster_anchors(sizes, 3) == pytest.approx(truth, rel=0.05)
    assert len(np.unique(cluster_anchors(np.array([[20.0, 20.0]]), 6), axis=0)) == 6


@pytest.mark.parametrize("name", ["default", "robonet-rt", "yolov5-ytiny"])
@pytest.mark.parametrize(
    "rows", [[], [[0, 0, 63.5, 63.5, 64, 64], [1, 1, 0, 0, 64, 64], [1, 0, 0, 0, 64, 64]]]
)
def test_losses_with_empty_tiny_or_duplicate_boxes_have_finite_gradients(name, rows):
    if name == "default":
        network = AnchorFreeDetector(2, Backbone(TINY_BACKBONE, "none"), 16, ImagePyramid())
    else:
        network = build_model(name, 2)
    images = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    sum(
        network.compute_losses(network.compute_maps(images), make_targets(rows, 2)).values()
    ).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize("seed", range(10))
def test_assign_targets_gives_each_object_cells_near_its_box(seed):
    torch.manual_seed(seed)
    low = torch.rand(3, 2) * 40
    truth = torch.cat([low, low + 1 + torch.rand(3, 2) * 23], 1)
    batch_targets = make_targets([[image, 0, *box] for image, box in enumerate(truth.tolist())], 3)
    centres = (make_cell_grid(torch.zeros(8, 8)).T + 0.5) * 8
    boxes = torch.cat([centres - 9, centres + 9], 1).expand(3, -1, -1)
    objects, cells, quality = assign_targets(centres, boxes, torch.rand(3, 64, 1), batch_targets)
    assert set(objects.tolist()) == {0, 1, 2} and ((quality > 0) & (quality <= 1)).all()
    assert (centres[cells] > truth[objects, :2] - 6).all()
    assert (centres[cells] < truth[objects, 2:] + 6).all()


@pytest.mark.parametrize("name", [TINY_BACKBONE, "mobilenetv3_small_050", "convnext_atto"])
def test_backbone_after_folding_and_freezing_keeps_features(name, tmp_path):
    original = timm.create_model(name).eval()
    for norm in (
        module for module in original.modules() if isinstance(module, torch.nn.BatchNorm2d)
    ):
        for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            values.data.uniform_(0.5, 1.0)
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    backbone = Backbone(name, str(tmp_path)).train()
    pixels = torch.rand(2, 3, 64, 64) * 255
    mean, std = (torch.tensor(original.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = original.forward_features((pixels / 255 - mean[:, None, None]) / std[:, None, None])
    assert (backbone(pixels)[-1] - expected).abs().max() < 1e-4 * expected.abs().max()
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())
    is_trained = [parameter.requires_grad for parameter in backbone.parameters()]
    assert not is_trained[0] and is_trained[-1]


def test_backbone_with_invalid_name_or_weights_reports_fix(tmp_path, monkeypatch):
    with pytest.raises(SynthError, match="expected a timm model such as resnet18"):
        Backbone("resnet-18", "none")
    with pytest.raises(SynthError, match="strides 4 to 32"):
        Backbone("test_vit", "none")
    (tmp_path / "weights.pth").write_bytes(b"pickle")
    with pytest.raises(SynthError, match="Pickled weights can run code"):
        Backbone(TINY_BACKBONE, str(tmp_path / "weights.pth"))
    save_file({"other": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(SynthError, match="does not contain the weights of"):
        Backbone(TINY_BACKBONE, str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SynthError, match=r"could not be downloaded.*--weights"):
        Backbone(f"{TINY_BACKBONE}.r160_in1k", "hub")
