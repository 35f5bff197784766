"""The request and response types of the Blender subprocess. This module does not import bpy."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from synth.core.assembly import Assembly
from synth.core.frame_spec import BACKGROUND_ID, FrameSpec
from synth.core.geometry import Floats, Ints, Pixels

BACKEND_NAMES = {
    "OPTIX": "OptiX",
    "CUDA": "CUDA",
    "HIP": "HIP",
    "ONEAPI": "oneAPI",
    "METAL": "Metal",
}


class Denoiser(StrEnum):
    OIDN_CPU = "OpenImageDenoise on the CPU"
    OIDN_GPU = "OpenImageDenoise on the GPU"
    OPTIX = "OptiX on the GPU"


@dataclass(frozen=True)
class GpuInfo:
    """A GPU that Cycles can use. Only NVIDIA GPUs report memory and compute capability."""

    backend: str
    id: str
    name: str
    supports_oidn: bool
    supports_optix_denoiser: bool
    free_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class BlenderInfo:
    version: str
    gpus: tuple[GpuInfo, ...]
    gpu_warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeviceAllocation:
    """The GPU, denoiser and CPU threads of one Blender process. The default is the whole CPU."""

    gpu: GpuInfo | None = None
    denoiser: Denoiser = Denoiser.OIDN_CPU
    thread_count: int | None = None


@dataclass(frozen=True)
class RendererInfo:
    """The configuration that rendered a frame. Identical pixels require identical fields.

    Frame records store these fields by name.
    """

    blender: str
    device: str
    card: str | None
    denoiser: str


@dataclass(frozen=True)
class RenderedFrame:
    image: Pixels  # (height, width, 3) sRGB
    ids: Ints  # (height, width): the pass id at each pixel's centre
    depth_m: Floats | None  # (height, width) along the camera's Z axis; 0 where there is nothing
    cycles_s: float


@dataclass(frozen=True)
class RenderPasses:
    """Cycles' raw passes, bottom row first. The client converts them during the next render."""

    rgba: Floats
    ids: Ints
    depth_m: Floats | None
    cycles_s: float

    def apply_camera_effects(self, frame: FrameSpec) -> RenderedFrame:
        # Imported here, as only the client calls this method.
        from synth.imaging.camera_effects import apply_camera_effects

        ids = np.ascontiguousarray(self.ids[::-1])
        depth_m = self.depth_m
        if depth_m is not None:
            depth_m = np.where(ids == BACKGROUND_ID, np.float32(0), depth_m[::-1])
        exposure_ev = frame.environment.exposure_ev
        outputs = apply_camera_effects(frame.camera, exposure_ev, self.rgba[::-1], ids, depth_m)
        return RenderedFrame(*outputs, self.cycles_s)


@dataclass(frozen=True)
class ImportRequest:
    """Converts a model file to an assembly. For a URDF primitive, `path` is its name."""

    path: Path
    importer: str  # a module of synth.blender.importers
    mtl_text: str = ""  # an OBJ file's normalised material libraries
    has_linear_colours: bool = False  # false for CAD programs, which write sRGB
    texture_path: Path | None = None  # a URDF material's image, for colourless materials


@dataclass(frozen=True)
class ReferencesRequest:
    """Lists, as JSON, the files that a USD or .blend file references."""

    path: Path
    importer: str


@dataclass(frozen=True)
class DecimateRequest:
    """Reduces an assembly to at most `max_triangles`, counting every instance."""

    assembly: Assembly
    max_triangles: int


ConversionRequest = ImportRequest | ReferencesRequest | DecimateRequest
