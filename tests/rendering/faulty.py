"""Blender sessions that inject faults. A test selects one with `client.SESSION_CLASS_PATH`."""

import os
import time
from pathlib import Path

import bpy

from synth.blender.session import Session

GTX_1050_TI = "NVIDIA GeForce GTX 1050 Ti", "OPTIX", "CUDA_GTX_0000:01:00_OptiX"
RTX_4090 = "NVIDIA GeForce RTX 4090", "OPTIX", "CUDA_RTX_0000:c1:00_OptiX"
DRIVER_TOO_OLD = "NVIDIA GeForce RTX 3060", "OPTIX", "CUDA_RTX_0000:c2:00_OptiX"


class FaultInjectingSession(Session):
    """A file such as `3.crash`, in the directory `$FAULTS`, injects a fault into that frame."""

    def trace(self, frame):
        for fault_path in Path(os.environ["FAULTS"]).glob(f"{frame.index}.*"):
            if fault_path.suffix == ".crash":
                with fault_path.open("a") as attempt_log:
                    attempt_log.write("x")
                os._exit(9)
            fault_path.unlink()
            if fault_path.suffix == ".hang":
                time.sleep(3600)
        return super().trace(frame)


class FakeGpuSession(Session):
    """Runs Blender's preferences code on fake GPUs: two supported, and one with an old driver."""

    def __init__(self):
        import _cycles

        super().__init__()
        cpu = _cycles.available_devices("NONE")
        gpus = (
            (*GTX_1050_TI, False, False, False, True, True, True, False),
            (*RTX_4090, False, True, True, True, True, True, False),
            (*DRIVER_TOO_OLD, False, True, True, True, True, False, False),
        )
        _cycles.available_devices = lambda kind: gpus + cpu if kind == "OPTIX" else cpu

    def remove_supported_gpus(self):
        import _cycles

        list_devices = _cycles.available_devices
        _cycles.available_devices = lambda kind: tuple(
            device for device in list_devices(kind) if device[:3] not in (GTX_1050_TI, RTX_4090)
        )

    def get_device_settings(self):
        preferences = bpy.context.preferences.addons["cycles"].preferences
        cycles = bpy.context.scene.cycles
        enabled_names = [device.name for device in preferences.devices if device.use]
        return (
            cycles.device,
            preferences.compute_device_type,
            enabled_names,
            cycles.denoiser,
            cycles.denoising_use_gpu,
        )
