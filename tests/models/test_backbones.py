import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

import synth
from synth import SynthError
from synth.detection.metadata import ModelMetadata
from synth.models.anchor_free import AnchorFreeDetector, ImagePyramid
from synth.models.backbones import Backbone, Tiling
from synth.training.checkpoint import export_onnx
from tests.training.toys import write_toy_dataset

PAIR = "test_resnet+test_vit"


@pytest.mark.parametrize("seed", range(12))
def test_tiling_on_any_size_blends_to_whole_image_map(seed):
    torch.manual_seed(seed)
    height, width, side = (32 * torch.randint(1, 12, [3]) + torch.tensor([0, 0, 32])).tolist()
    images = torch.rand(2, 3, height, width)
    tiling = Tiling(images, side, 16)
    tiles = tiling.extract_tiles(images)
    assert tiles.shape[1:] == (3, side, side)
    tokens = functional.avg_pool2d(tiles, 16).flatten(2).transpose(1, 2)
    assert torch.allclose(tiling.blend_tokens(tokens), functional.avg_pool2d(images, 16), atol=1e-5)


@pytest.mark.parametrize(("width", "tiles"), [(160, 1), (192, 2), (256, 2), (288, 3), (544, 5)])
def test_tiling_uses_fewest_tiles_with_30_percent_overlap(width, tiles):
    images = torch.zeros(1, 3, 160, width)
    assert len(Tiling(images, 160, 16).extract_tiles(images)) == tiles


def test_onnx_export_on_any_size_matches_torch(tmp_path):
    torch.manual_seed(0)
    network = AnchorFreeDetector(
        2, Backbone(PAIR, "none", tile_px=96), 16, ImagePyramid(2, 96)
    ).eval()
    for layer in (network.head.scores[-1], network.head.reach[-1]):
        layer.weight.data.normal_()
    metadata = ModelMetadata(model="default", class_names=["a", "b"], input_wh=(96, 64))
    export_onnx(network, metadata, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for shape in [(1, 32, 32), (3, 96, 96), (2, 128, 352), (1, 416, 64)]:
        images = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
        with torch.no_grad():
            expected = network(torch.from_numpy(images))
        for actual, reference in zip(session.run(None, {"images": images}), expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-3, atol=1e-3)


def test_backbone_pair_loads_both_weights_and_freezes_early_blocks(tmp_path):
    models = {name: timm.create_model(name) for name in PAIR.split("+")}
    for name, model in models.items():
        with pytest.raises(SynthError, match=f"DIR/{name}/model.safetensors"):
            Backbone(PAIR, str(tmp_path))
        (tmp_path / name).mkdir()
        save_file(model.state_dict(), tmp_path / name / "model.safetensors")
    backbone = Backbone(PAIR, str(tmp_path), tile_px=64)
    first, *_, last = backbone.transformer.body.blocks
    assert torch.equal(last.attn.qkv.weight, models["test_vit"].blocks[-1].attn.qkv.weight)
    sum(output.square().sum() for output in backbone(torch.rand(1, 3, 64, 64) * 255)).backward()
    trained = {parameter for parameter in backbone.parameters() if parameter.grad is not None}
    assert last.attn.qkv.weight in trained and first.attn.qkv.weight not in trained
    assert trained == {
        parameter for group in backbone.build_parameter_groups(1) for parameter in group["params"]
    }


@pytest.mark.parametrize("name", ["test_resnet+test_resnet", "test_resnet+", "test_vit+test_vit"])
def test_backbone_with_invalid_pair_suggests_valid_one(name):
    with pytest.raises(SynthError, match=r"such as|as in"):
        Backbone(name, "none")


def test_train_on_whole_frames_on_cpu_splits_batch(tmp_path, monkeypatch):
    sizes, predict = [], AnchorFreeDetector.predict

    def record_size(network, pixels, levels):
        if network.training:
            sizes.append(len(pixels))
        return predict(network, pixels, levels)

    monkeypatch.setattr(AnchorFreeDetector, "predict", record_size)
    dataset = write_toy_dataset(tmp_path / "toys")
    options = {"backbone": PAIR, "weights": "none", "steps": 1, "workers": 0, "device": "cpu"}
    synth.train(dataset, tmp_path / "run", crop="whole", input_wh=(576, 384), batch=3, **options)
    assert sizes == [2, 1]
