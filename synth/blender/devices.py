"""GPU discovery and selection."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import bpy
import cycles

from synth.blender.protocol import BACKEND_NAMES, Denoiser, DeviceAllocation, GpuInfo
from synth.ipc.client import SubprocessExitError
from synth.ipc.server import send_heartbeat
from synth.utils.filesystem import write_atomically

MIN_DRIVER_VERSION = 580
_GPU_ROW_PATTERN = re.compile(r"\w*(\w{4}:\w\w:\w\w)\.\w, (\d+), (\d+)\.(\d+)")
_QUERY_TIMEOUT_S = 20
# Indices into the flags of an entry of Cycles' device list.
_OIDN_FLAG_INDEX = 2
_OPTIX_DENOISER_FLAG_INDEX = 3
_DRIVER_FLAG_INDEX = 5
_NVIDIA_BACKENDS = ("OPTIX", "CUDA")


def _query_gpus(columns: str) -> str:
    """Return `nvidia-smi`'s CSV table of `columns`, which is empty without NVIDIA's driver."""
    command = ["nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True, timeout=_QUERY_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return ""


def find_outdated_drivers() -> dict[str, str]:
    """Return, by GPU name, the problem of each NVIDIA GPU whose driver Cycles does not support."""
    rows = re.findall(r"^(.+), ((\d+)[\d.]*)\s*$", _query_gpus("name,driver_version"), re.M)
    return {
        name: f"has driver {version}; Cycles needs {MIN_DRIVER_VERSION} or newer"
        for name, version, major_version in rows
        if int(major_version) < MIN_DRIVER_VERSION
    }


def add_nvidia_details(gpus: tuple[GpuInfo, ...]) -> tuple[GpuInfo, ...]:
    """Return `gpus` with the free memory and compute capability that `nvidia-smi` reports."""
    table = _query_gpus("pci.bus_id,memory.free,compute_cap")

    def add_details(gpu: GpuInfo) -> GpuInfo:
        for pci_address, free_mib, major, minor in _GPU_ROW_PATTERN.findall(table):
            if pci_address.lower() in gpu.id:  # Cycles' id holds the PCI address
                capability = int(major), int(minor)
                return replace(gpu, free_bytes=int(free_mib) * 2**20, compute_capability=capability)
        return gpu

    return tuple(map(add_details, gpus))


def _get_kernel_path(directory: Path, major: int, minor: int) -> Path:
    return directory / f"kernel_sm_{major}{minor}.cubin.zst"


def ensure_kernel(directory: Path, capability: tuple[int, int]) -> None:
    """Assemble a kernel on all cores if Cycles' `directory` has none for `capability` (an H100).

    If `ptxas` is missing or fails, the driver assembles the kernel itself, on one core.
    """
    import zstandard
    from filelock import FileLock

    major, minor = capability
    if any(
        _get_kernel_path(directory, major, older_minor).exists() for older_minor in range(minor + 1)
    ):
        return
    ptxas = shutil.which("ptxas")
    ptx_path = min(directory.glob("kernel_compute_*.zst"), default=None)
    if not (ptxas and ptx_path):
        return
    kernel_path = _get_kernel_path(directory, major, minor)
    send_heartbeat(compiling=True)
    with (
        suppress(OSError, subprocess.CalledProcessError),
        FileLock(directory / "kernel.lock"),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        if not kernel_path.exists():
            source_path = Path(temporary_directory, "kernel.ptx")
            cubin_path = Path(temporary_directory, "kernel.cubin")
            with zstandard.open(ptx_path) as ptx_file:
                source_path.write_bytes(ptx_file.read())
            options = ["-arch", f"sm_{major}{minor}", "--split-compile", "0", "-o", str(cubin_path)]
            subprocess.run([ptxas, *options, source_path], check=True)
            write_atomically(kernel_path, zstandard.compress(cubin_path.read_bytes()), durable=True)
    send_heartbeat(compiling=False)


def _get_cycles_preferences() -> Any:
    return bpy.context.preferences.addons["cycles"].preferences


def _iter_gpus_by_backend(has_supported_driver: bool) -> Iterator[tuple[GpuInfo, ...]]:
    """Yield the GPUs of each backend that has any, best backend first."""
    preferences = _get_cycles_preferences()
    compiled_backends = {
        device_type[0] for device_type in preferences.get_device_types(bpy.context)
    }
    for backend in filter(compiled_backends.__contains__, BACKEND_NAMES):
        if gpus := tuple(
            GpuInfo(
                device_type,
                identifier,
                name,
                flags[_OIDN_FLAG_INDEX],
                flags[_OPTIX_DENOISER_FLAG_INDEX],
            )
            for name, device_type, identifier, *flags in preferences.get_device_list(backend)
            if device_type == backend and flags[_DRIVER_FLAG_INDEX] == has_supported_driver
        ):
            yield gpus


def find_gpus() -> tuple[GpuInfo, ...]:
    """Return the usable GPUs of the best backend that has any."""
    gpus = next(_iter_gpus_by_backend(has_supported_driver=True), ())
    return add_nvidia_details(gpus) if gpus and gpus[0].backend in _NVIDIA_BACKENDS else gpus


def find_driver_problems() -> tuple[str, ...]:
    """Return a message for each GPU that Cycles disables because its driver is too old."""
    # Cycles does not list a GPU at all if its driver cannot initialise CUDA.
    problems = find_outdated_drivers()
    for gpu in chain.from_iterable(_iter_gpus_by_backend(has_supported_driver=False)):
        is_nvidia = gpu.backend in _NVIDIA_BACKENDS
        expected = f"{MIN_DRIVER_VERSION} or newer" if is_nvidia else "a newer one"
        problems.setdefault(gpu.name, f"has a driver that is too old; Cycles needs {expected}")
    return tuple(f"{name} {problem}. Update the driver." for name, problem in problems.items())


def apply_device_allocation(allocation: DeviceAllocation) -> None:
    """Select Cycles' device, denoiser and thread count.

    Raises `SubprocessExitError` if the allocated GPU is no longer available.
    """
    scene = bpy.context.scene
    if allocation.thread_count:
        scene.render.threads_mode = "FIXED"
        scene.render.threads = allocation.thread_count
    if not (gpu := allocation.gpu):
        return
    preferences = _get_cycles_preferences()
    preferences.compute_device_type = gpu.backend
    preferences.get_device_list(gpu.backend)
    for device in preferences.devices:
        device.use = (device.type, device.id) == (gpu.backend, gpu.id)
    if not preferences.has_active_device():  # Cycles would silently fall back to the CPU
        raise SubprocessExitError(
            f"{gpu.name} no longer answers. Check its driver, or use --device cpu."
        )
    if gpu.compute_capability:
        ensure_kernel(Path(cycles.__file__).with_name("lib"), gpu.compute_capability)
    scene.cycles.device = "GPU"
    scene.cycles.denoiser = "OPTIX" if allocation.denoiser == Denoiser.OPTIX else "OPENIMAGEDENOISE"
    scene.cycles.denoising_use_gpu = allocation.denoiser != Denoiser.OIDN_CPU
