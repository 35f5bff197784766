"""Chooses the number of Blender processes on a host, and the device of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest

from synth.blender.protocol import BACKEND_NAMES, BlenderInfo, Denoiser, DeviceAllocation, GpuInfo
from synth.utils.concurrency import DEVICES, count_usable_cores, get_usable_memory_bytes
from synth.utils.errors import SynthError, suggest_choice

MAX_PROCESSES = 64

# Each frame has single-threaded steps, so several small processes are faster than one large one.
_CORES_PER_CPU_PROCESS = 4
_CORES_PER_GPU_PROCESS = 3
_MAX_PROCESSES_PER_GPU = 6
# Upper estimates of one process's memory: a constant, plus an amount per pixel.
_HOST_BYTES = 1.5e9
_HOST_BYTES_PER_PIXEL = 400
_GPU_BYTES = 4e9
_GPU_BYTES_PER_PIXEL = 500
_MIN_GPU_BYTES_TO_DENOISE = 1.5e9


@dataclass(frozen=True)
class DeviceRequest:
    """The `device` and `processes` arguments, which apply to each host."""

    device: str = "auto"
    process_count: int | None = None

    def __post_init__(self) -> None:
        if self.device not in DEVICES:
            hint = suggest_choice(self.device, DEVICES)
            raise SynthError(f"device is '{self.device}', which is not supported. {hint}")
        if self.process_count is not None and not 1 <= self.process_count <= MAX_PROCESSES:
            raise SynthError(f"processes is {self.process_count}; expected 1 to {MAX_PROCESSES}.")

    def require_device(self, blender_info: BlenderInfo) -> None:
        """Raise if a GPU was requested and `blender_info` lists none."""
        if self.device == "gpu" and not blender_info.gpus:
            hint = " ".join(blender_info.gpu_warnings) or "Install the GPU's current driver."
            raise SynthError(
                f"device is 'gpu', but Cycles finds no GPU to use. {hint} Or use --device cpu."
            )


def _is_low_on_memory(gpu: GpuInfo, pixel_count: int) -> bool:
    required_bytes = _MIN_GPU_BYTES_TO_DENOISE + _GPU_BYTES_PER_PIXEL * pixel_count
    return gpu.free_bytes is not None and gpu.free_bytes < required_bytes


def _select_denoiser(gpu: GpuInfo, pixel_count: int) -> Denoiser:
    if _is_low_on_memory(gpu, pixel_count) or not (
        gpu.supports_oidn or gpu.supports_optix_denoiser
    ):
        return Denoiser.OIDN_CPU
    return Denoiser.OIDN_GPU if gpu.supports_oidn else Denoiser.OPTIX


def _compute_process_capacity(gpu: GpuInfo, pixel_count: int) -> int:
    """Return how many processes fit in the GPU's free memory: 1 if that is unknown."""
    capacity = int((gpu.free_bytes or 0) // (_GPU_BYTES + _GPU_BYTES_PER_PIXEL * pixel_count))
    return min(max(capacity, 1), _MAX_PROCESSES_PER_GPU)


def allocate_devices(
    request: DeviceRequest,
    gpus: Sequence[GpuInfo],
    pixel_count: int,
    core_count: int | None = None,
    memory_bytes: float | None = None,
    frame_count: int = MAX_PROCESSES,
) -> list[DeviceAllocation]:
    """Return one allocation per process, at most `frame_count`, round-robin over `gpus`.

    `core_count` and `memory_bytes` default to what this host makes available.
    """
    core_count = core_count or count_usable_cores()
    process_bytes = _HOST_BYTES + _HOST_BYTES_PER_PIXEL * pixel_count
    memory_limit = max(1, int((memory_bytes or get_usable_memory_bytes()) // process_bytes))
    rounds = zip_longest(*([gpu] * _compute_process_capacity(gpu, pixel_count) for gpu in gpus))
    gpu_slots = list(filter(None, chain(*rounds)))
    if gpus:
        default_count = min(max(len(gpus), core_count // _CORES_PER_GPU_PROCESS), len(gpu_slots))
    else:
        default_count = max(1, core_count // _CORES_PER_CPU_PROCESS)
    count = min(request.process_count or min(default_count, memory_limit), max(frame_count, 1))
    if not gpus:
        thread_counts = (max(1, (core_count + index) // count) for index in range(count))
        return [DeviceAllocation(thread_count=thread_count) for thread_count in thread_counts]
    return [
        DeviceAllocation(gpu, _select_denoiser(gpu, pixel_count), max(1, core_count // count))
        for gpu in islice(cycle(gpu_slots), count)
    ]


def _describe_device(gpu: GpuInfo | None, denoiser: Denoiser, process_count: int) -> str:
    text = f"{gpu.name} ({BACKEND_NAMES[gpu.backend]})" if gpu else "CPU"
    if process_count > 1:
        text += f", in {process_count} processes"
    if not gpu:
        return text
    text += f", denoised by {denoiser}"
    if denoiser == Denoiser.OIDN_GPU:
        return text
    if gpu.supports_oidn or (gpu.supports_optix_denoiser and denoiser != Denoiser.OPTIX):
        return f"{text} as the GPU has too little free memory"
    return f"{text} as the GPU cannot run OpenImageDenoise"


def describe_allocations(blender_info: BlenderInfo, allocations: Sequence[DeviceAllocation]) -> str:
    """Return text such as "Blender 5.3.1 on CPU, in 4 processes", then any GPU warnings."""
    counts = Counter((allocation.gpu, allocation.denoiser) for allocation in allocations)
    devices = "; and ".join(_describe_device(*device, count) for device, count in counts.items())
    return "\n".join([f"Blender {blender_info.version} on {devices}", *blender_info.gpu_warnings])
