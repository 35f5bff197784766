"""`synth.doctor`: reports this host's software, devices and render speed."""

import platform
import re
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from synth.blender.client import BlenderClient
from synth.blender.protocol import BACKEND_NAMES, DeviceAllocation
from synth.rendering.device_allocation import DeviceRequest, allocate_devices, describe_allocations
from synth.utils.cache import get_cache_root
from synth.utils.concurrency import count_usable_cores, get_usable_memory_bytes
from synth.utils.disk_space import format_size, get_free_bytes
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

TIMED_SCENE = "scara_cell"
TIMED_RESOLUTION = (640, 360)
_FULL_HD_PIXELS = 1920 * 1080
_REQUIREMENT = re.compile(r"([\w.-]+)(?:.*extra == ['\"](\w+))?")
_EXTRAS = ("cluster", "detect", "train")


@dataclass(frozen=True)
class DeviceTiming:
    device: str
    first_frame_s: float  # includes scene loading and kernel compilation
    frame_s: float  # the second frame, including annotation


@dataclass
class DiagnosticReport:
    """The result of `synth.doctor`. Field names are the keys of `synth doctor --json`."""

    synth: str
    python: str
    system: str
    cores: int
    memory_bytes: int
    free_disk_bytes: dict[str, int]  # by directory
    libraries: dict[str, dict[str, str | None]]  # by extra, or "core"; None if not installed
    blender: str | None = None
    gpus: list[str] = field(default_factory=list)
    plan: str | None = None  # the device allocation for a run at 1920x1080
    timings: list[DeviceTiming] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        size = "x".join(map(str, TIMED_RESOLUTION))
        rows = [
            ("synth", self.synth),
            ("Python", self.python),
            ("System", self.system),
            ("Blender", self.blender or "does not start"),
            *(
                (f"{extra.capitalize()} libraries", _format_versions(versions))
                for extra, versions in self.libraries.items()
            ),
            ("CPU", f"{self.cores} cores, {format_size(self.memory_bytes)} of memory free"),
            *(("GPU", gpu) for gpu in self.gpus or ["none usable"]),
            *(
                ("Disk", f"{format_size(free_bytes)} free at {path}")
                for path, free_bytes in self.free_disk_bytes.items()
            ),
            *([("At 1920x1080", self.plan)] if self.plan else []),
            *(
                (
                    f"Frame on {timing.device}",
                    f"{timing.frame_s:.2f} s for {TIMED_SCENE} at {size}; "
                    f"the first took {timing.first_frame_s:.1f} s",
                )
                for timing in self.timings
            ),
            *(("Problem", problem) for problem in self.problems),
        ]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {text}" for name, text in rows)


def _format_versions(versions: dict[str, str | None]) -> str:
    return ", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items())


def _get_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _get_library_versions() -> dict[str, dict[str, str | None]]:
    versions: dict[str, dict[str, str | None]] = {}
    for match in filter(None, map(_REQUIREMENT.match, metadata.requires("synth") or ())):
        name, extra = match.groups()
        if name != "synth" and extra in (None, *_EXTRAS):
            versions.setdefault(extra or "core", {})[name] = _get_version(name)
    return versions


def _time_frames(
    allocations: list[DeviceAllocation], blender: BlenderClient, progress: Progress
) -> list[DeviceTiming]:
    # Imported here, so that an ImportError is reported in `problems`.
    from synth.rendering.frame_renderer import FrameRenderer
    from synth.rendering.job import RenderJob
    from synth.scene.loader import Overrides

    job = RenderJob(TIMED_SCENE, Overrides(resolution=TIMED_RESOLUTION), NULL_PROGRESS)
    job.convert_assets(blender)
    timings: list[DeviceTiming] = []
    for allocation in allocations:
        with closing(
            FrameRenderer(job, allocation, progress.log_message, None if timings else blender)
        ) as renderer:
            timestamps_s = [time.perf_counter()]
            for index in range(2):
                renderer.render_frame(index)
                timestamps_s.append(time.perf_counter())
        device = allocation.gpu.name if allocation.gpu else "CPU"
        timings.append(
            DeviceTiming(
                device, timestamps_s[1] - timestamps_s[0], timestamps_s[2] - timestamps_s[1]
            )
        )
    return timings


def _check_blender(report: DiagnosticReport, request: DeviceRequest, progress: Progress) -> None:
    with BlenderClient() as blender:
        blender_info = blender.query_info(gpus=request.device != "cpu")
        report.blender = blender_info.version
        for gpu in blender_info.gpus:
            memory = f", {format_size(gpu.free_bytes)} free" if gpu.free_bytes else ""
            report.gpus.append(f"{gpu.name} ({BACKEND_NAMES[gpu.backend]}){memory}")
        request.require_device(blender_info)
        allocations = allocate_devices(request, blender_info.gpus, _FULL_HD_PIXELS)
        report.plan = describe_allocations(blender_info, allocations)
        allocation_by_gpu = {
            allocation.gpu: replace(allocation, thread_count=None) for allocation in allocations
        }
        if request.device == "auto":  # a low-end GPU may be slower than the CPU
            allocation_by_gpu[None] = DeviceAllocation()
        report.timings = _time_frames(list(allocation_by_gpu.values()), blender, progress)


def doctor(*, device: str = "auto", progress: Progress = NULL_PROGRESS) -> DiagnosticReport:
    """Report this host's software and devices, and time a frame on each device.

    Args:
        device: "auto" for every device, "cpu" or "gpu".
        progress: Receives messages, such as that of a long kernel compilation.

    Returns:
        The report. Errors that prevent rendering are listed in `problems`, not raised.
    """
    request = DeviceRequest(device)
    report = DiagnosticReport(
        synth=f"{_get_version('synth')} in {Path(__file__).parents[1]}",
        python=f"{platform.python_version()} at {sys.executable}",
        system=platform.platform(),
        cores=count_usable_cores(),
        memory_bytes=get_usable_memory_bytes(),
        free_disk_bytes={
            str(path): get_free_bytes(path) for path in (Path.cwd(), get_cache_root())
        },
        libraries=_get_library_versions(),
    )
    if missing_names := [name for name, version in report.libraries["core"].items() if not version]:
        report.problems.append(f"{', '.join(missing_names)}: not installed. Reinstall synth.")
    try:
        _check_blender(report, request, progress)
    except (SynthError, OSError) as error:
        report.problems.append(str(error))
    except ImportError as error:
        report.problems.append(f"A library does not load: {error}. Reinstall synth.")
    return report
