"""Device selection, with a mocked GPU."""

import pytest
import torch

from synth import SynthError
from synth.training.devices import choose_device, select_precision, use_mixed_precision
from tests.training.toys import RecordingProgress


def mock_gpu(monkeypatch, name, capability, error=None, available=True, cuda="13.0"):
    def create_ones(*_, **__):
        if error:
            raise RuntimeError(error)
        return torch.zeros(1)

    monkeypatch.setattr("shutil.which", lambda _: "nvidia-smi")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch, "ones", create_ones)


NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (
            {"capability": (6, 1), "error": NO_KERNEL},
            "no kernels for the GTX.*\n.*torch==2.14.1.*whl/cu126",
        ),
        ({"capability": (12, 0), "error": NO_KERNEL}, "no kernels for the GTX.*\n.*whl/cu132"),
        ({"capability": (3, 5), "error": NO_KERNEL}, "too old"),
        ({"capability": (6, 1), "available": False}, "Update the driver"),
        ({"capability": (6, 1), "available": False, "cuda": None}, "built without CUDA"),
    ],
)
def test_choose_device_with_unusable_gpu_reports_fix(gpu, message, monkeypatch):
    mock_gpu(monkeypatch, "GTX", **gpu)
    with pytest.raises(SynthError, match=message) as raised:
        choose_device("gpu", RecordingProgress())
    assert choose_device("auto", progress := RecordingProgress()).type == "cpu"
    assert progress.text.splitlines()[0] == str(raised.value).splitlines()[0]


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("GeForce GTX 1050 Ti", (6, 1), torch.float32),
        ("GeForce GTX 1660", (7, 5), torch.float32),
        ("GeForce RTX 2070", (7, 5), torch.float16),
        ("GeForce RTX 4090", (8, 9), torch.bfloat16),
    ],
)
def test_select_precision_on_gpu_uses_16_bits_with_tensor_cores(
    name, capability, precision, monkeypatch
):
    mock_gpu(monkeypatch, name, capability)
    assert select_precision(choose_device("auto", RecordingProgress())) == precision


def test_select_precision_on_cpu_uses_16_bits_if_native(monkeypatch):
    for feature, precision in (("avx512_f", torch.float32), ("avx512_bf16", torch.bfloat16)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda feature=feature: {feature: True})
        assert select_precision(torch.device("cpu")) == precision


def test_mixed_precision_on_cpu_keeps_depthwise_convolutions_in_float32():
    torch.manual_seed(0)
    features = torch.randn(2, 8, 9, 9)
    depthwise, dense = torch.nn.Conv2d(8, 8, 3, groups=8), torch.nn.Conv2d(8, 8, 3)
    with use_mixed_precision(torch.device("cpu"), torch.bfloat16):
        depthwise_output, dense_dtype = depthwise(features), dense(features).dtype
    assert torch.equal(depthwise_output, depthwise(features)) and dense_dtype == torch.bfloat16
