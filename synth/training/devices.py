"""Device and precision selection."""

import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from synth.detection.arguments import check_device
from synth.utils.errors import SynthError, format_command
from synth.utils.progress import Progress

_MIN_CAPABILITY = (5, 0)  # compute capability: the GeForce 900 series
_MIN_CUDA_13_CAPABILITY = (7, 5)  # the GTX 16 and RTX 20 series
_CUDA_12_PACKAGES = "torch==2.14.1", "torchvision==0.29.1"


def _format_reinstall_command(*, use_cuda_12: bool) -> str:
    """Return the pip command for a torch build with CUDA 12 (older GPUs) or CUDA 13."""
    current_packages = f"torch=={torch.__version__.partition('+')[0]}", "torchvision"
    packages, build = (_CUDA_12_PACKAGES, "cu126") if use_cuda_12 else (current_packages, "cu132")
    index_url = f"https://download.pytorch.org/whl/{build}"
    pip_command = sys.executable, "-m", "pip", "install", "--force-reinstall", *packages
    return format_command(*pip_command, "--index-url", index_url)


def _diagnose_gpu() -> str | None:
    """Return why torch cannot use the NVIDIA GPU and how to fix it, or None if it can."""
    cuda_12_command = _format_reinstall_command(use_cuda_12=True)
    cuda_13_command = _format_reinstall_command(use_cuda_12=False)
    if not torch.cuda.is_available():
        if not torch.version.cuda:
            return (
                f"This torch was built without CUDA. Run:\n  {cuda_13_command}\n"
                f"Or, for a GPU of the GeForce 900 or 10 series:\n  {cuda_12_command}"
            )
        return (
            f"The NVIDIA driver cannot run this torch's CUDA {torch.version.cuda}. Update the "
            f"driver, or install a torch build for older drivers:\n  {cuda_12_command}"
        )
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        name = torch.cuda.get_device_name()
        capability = torch.cuda.get_device_capability()
        if "no kernel image" not in str(error):
            return f"The {name} failed ({str(error).splitlines()[0]}). Close other GPU programs."
        if capability < _MIN_CAPABILITY:
            return f"The {name} is too old for any current torch."
        command = cuda_12_command if capability < _MIN_CUDA_13_CAPABILITY else cuda_13_command
        return f"This torch has no kernels for the {name}. Install a build that has:\n  {command}"
    return None


def choose_device(requested: str, progress: Progress) -> torch.device:
    """Resolve "auto", "cpu" or "gpu". With "auto", an unusable GPU falls back to the CPU."""
    check_device(requested)
    if requested == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same problems
        has_gpu = torch.cuda.is_available() or shutil.which("nvidia-smi")
        problem = _diagnose_gpu() if has_gpu else "No NVIDIA GPU was found."
    if not problem:
        return torch.device("cuda")
    if requested == "gpu":
        raise SynthError(f"{problem}\nOr train with --device cpu.")
    if has_gpu:
        progress.log_message(f"{problem}\nTraining on the CPU for now.")
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.get_num_threads()} CPU threads"


def select_precision(device: torch.device) -> torch.dtype:
    """Return a 16-bit type if the hardware supports it natively. Emulation is slower."""
    if device.type == "cpu":
        has_feature = torch.cpu.get_capabilities().get
        return (
            torch.bfloat16
            if has_feature("amx_bf16") or has_feature("avx512_bf16")
            else torch.float32
        )
    major = torch.cuda.get_device_capability()[0]
    if major >= 8:
        return torch.bfloat16
    has_tensor_cores = major == 7 and "GTX" not in torch.cuda.get_device_name()
    return torch.float16 if has_tensor_cores else torch.float32


class _DepthwiseInFloat32(TorchFunctionMode):
    """Keeps depthwise convolutions in float32: 16-bit CPU gradients are up to ten times slower."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.conv2d or args[1].shape[1] > 1:
            return func(*args, **kwargs or {})
        with torch.autocast("cpu", enabled=False):
            return func(args[0].float(), *args[1:], **kwargs or {}).to(args[0].dtype)


@contextmanager
def use_mixed_precision(device: torch.device, precision: torch.dtype) -> Iterator[None]:
    if precision == torch.float32:
        yield
        return
    override = _DepthwiseInFloat32() if device.type == "cpu" else nullcontext()
    with torch.autocast(device.type, precision), override:
        yield
