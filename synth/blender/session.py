"""The RPC handlers of the Blender subprocess, Cycles' settings and render pass capture."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import bpy
import cycles
import numpy as np

from synth.blender import environment
from synth.blender.devices import apply_device_allocation, find_driver_problems, find_gpus
from synth.blender.importers import conversion
from synth.blender.interpreter import get_bpy_version
from synth.blender.protocol import (
    BlenderInfo,
    ConversionRequest,
    DeviceAllocation,
    RendererInfo,
    RenderPasses,
)
from synth.blender.scene_builder import SceneBuilder
from synth.core.frame_spec import FIRST_INSTANCE_ID, FrameSpec, Placement
from synth.core.geometry import Floats, Ints, compute_bounds, transform_points
from synth.ipc.server import send_heartbeat
from synth.procedural.meshes import DistractorMesh
from synth.utils.filesystem import open_atomic_path
from synth.utils.output_paths import sign_output

# Samples per pixel at which each kind of part has the same error as a matte one at 1 sample.
_MATTE_SAMPLE_COUNT = 1
_SHINY_SAMPLE_COUNT = 2
_THIN_SAMPLE_COUNT = 4
_GLASS_SAMPLE_COUNT = 8
_MAX_POLISHED_ROUGHNESS = 0.12  # below it, the denoiser removes single-sample highlights as noise
_MIN_THIN_FRACTION = 0.6  # of an instance's pixels
_MIN_THIN_PIXEL_COUNT = 24  # smaller regions are not worth a second render
_MIN_WIRE_LENGTH_PX = 12
_MAX_CLEAR_SURFACES = 64  # on one camera ray. Beyond the limit, stacked panes render black
_QUALITY_PRESETS: dict[str, dict[str, Any]] = {
    "standard": {
        "samples": _MATTE_SAMPLE_COUNT,
        "use_adaptive_sampling": False,
        # The denoiser flattens highlights under Blender's blue noise, and detectors score less.
        "sampling_pattern": "TABULATED_SOBOL",
        "max_bounces": _MAX_CLEAR_SURFACES,
        "transmission_bounces": _MAX_CLEAR_SURFACES,
        "diffuse_bounces": 1,
        "glossy_bounces": 2,
        "use_light_tree": False,
        "caustics_reflective": False,
        "sample_clamp_indirect": 3.0,
        "denoising_quality": "FAST",
    },
    "high": {
        "samples": 64,
        "adaptive_threshold": 0.02,
        "use_light_tree": False,
        "max_bounces": _MAX_CLEAR_SURFACES,
        "transmission_bounces": _MAX_CLEAR_SURFACES,
    },
    "paper": {"samples": 32},  # Blender's defaults otherwise
}
_VERSION = ".".join(map(str, bpy.app.version))
_STATUS_INTERVAL_S = 1.0


class _PassCapture:
    """Copies the passes at the end of Cycles' `render`, as only an engine can read its result."""

    def __init__(self) -> None:
        self._passes: dict[str, Floats] = {}
        original_render = cycles.CyclesRender.render

        def render_and_capture(engine: Any, depsgraph: Any) -> None:
            original_render(engine, depsgraph)
            result = engine.get_result()
            for name in set(result.layers[0].passes.keys()) & {"Combined", "Object Index", "Depth"}:
                render_pass = result.layers[0].passes[name]
                shape = result.resolution_y, result.resolution_x, render_pass.channels
                values = np.empty(shape, dtype=np.float32)
                render_pass.rect.foreach_get(values.ravel())
                self._passes[name] = values

        cycles.CyclesRender.render = render_and_capture

    def render_passes(self) -> RenderPasses:
        start_time = time.perf_counter()
        bpy.ops.render.render()
        cycles_s = time.perf_counter() - start_time
        rgba = self._passes.pop("Combined")
        ids = self._passes.pop("Object Index")
        depth = self._passes.pop("Depth", None)
        depth_m = None if depth is None else depth[..., 0]
        return RenderPasses(rgba, ids[..., 0].astype(np.uint16), depth_m, cycles_s)


def _is_shiny(placement: Placement) -> bool:
    override = placement.material_override
    material = placement.mesh.materials[0]
    metal = material.metal if override.metal is None else override.metal
    roughness = material.roughness if override.roughness is None else override.roughness
    return metal > 0.5 or roughness < _MAX_POLISHED_ROUGHNESS


def _is_translucent(placement: Placement) -> bool:
    """Return whether each sample chooses at random between the surface and what is behind it."""
    override = placement.material_override
    if override.shader == "glass":
        return True
    if override.opacity is not None:
        return override.opacity < 1
    return any(entry.transmission or 0 < entry.opacity < 1 for entry in placement.mesh.materials)


def _select_material_sample_count(frame: FrameSpec) -> int:
    labelled = [entry for entry in frame.placements if entry.pass_id >= FIRST_INSTANCE_ID]
    # Unlabelled models count too, as a part behind a clear guard is labelled. Distractors do not.
    models = [entry for entry in frame.placements if not isinstance(entry.mesh, DistractorMesh)]
    if any(map(_is_translucent, models)):
        return _GLASS_SAMPLE_COUNT
    is_mostly_shiny = 2 * sum(map(_is_shiny, labelled)) > len(labelled)
    return _SHINY_SAMPLE_COUNT if is_mostly_shiny else _MATTE_SAMPLE_COUNT


def _has_thin_instance(ids: Ints) -> bool:
    """Return whether an instance is mostly one pixel wide, which aliases at one sample."""
    rows, columns = np.nonzero(ids[1:-1, 1:-1] >= FIRST_INSTANCE_ID)
    centre, above, below, left, right = (
        ids[rows + row_offset, columns + column_offset]
        for row_offset, column_offset in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2))
    )
    is_thin = ((centre != above) & (centre != below)) | ((centre != left) & (centre != right))
    thin_counts, pixel_counts = np.bincount(centre, is_thin), np.bincount(centre)
    return bool(
        (
            (thin_counts >= _MIN_THIN_PIXEL_COUNT)
            & (thin_counts > _MIN_THIN_FRACTION * pixel_counts)
        ).any()
    )


def _has_subpixel_wire(frame: FrameSpec) -> bool:
    """Return whether a labelled part in view is long and under one pixel wide.

    A single sample lies at each pixel's centre, and can miss such a part along its whole length.
    """
    pinhole = frame.camera.pinhole
    cam_from_world = np.linalg.inv(frame.camera.world_from_cam)
    for placement in frame.placements:
        if placement.pass_id < FIRST_INSTANCE_ID:
            continue
        corners = transform_points(
            cam_from_world @ placement.world_from_mesh, placement.mesh.box_corners
        )
        if corners[:, 2].min() < frame.camera.near_m:
            continue
        bounds_xy = compute_bounds(pinhole.project(corners)).clip(
            0, (pinhole.width, pinhole.height)
        )
        width_px, length_px = np.sort(bounds_xy[1] - bounds_xy[0])
        if 0 < width_px < 1 and length_px >= _MIN_WIRE_LENGTH_PX:
            return True
    return False


def _apply_sampling(frame: FrameSpec, quality: str) -> None:
    """Set the frame's sample count, and the denoiser's prefilter that suits it."""
    cycles = bpy.context.scene.cycles
    material_sample_count = _select_material_sample_count(frame)
    sample_count = max(_QUALITY_PRESETS[quality]["samples"], material_sample_count)
    if sample_count < _THIN_SAMPLE_COUNT and _has_subpixel_wire(frame):
        sample_count = _THIN_SAMPLE_COUNT
    cycles.samples = frame.samples or sample_count
    # Behind glass the albedo pass is noisy too, and the fast prefilter keeps that noise as texture.
    is_fast = quality == "standard" and material_sample_count < _GLASS_SAMPLE_COUNT
    cycles.denoising_prefilter = "FAST" if is_fast else "ACCURATE"


def _apply_quality(quality: str) -> None:
    scene = bpy.context.scene
    scene.render.engine = "CYCLES"
    scene.render.use_persistent_data = True
    scene.render.use_compositing = scene.render.use_sequencer = False
    scene.view_settings.view_transform = "Standard"
    scene.cycles.tile_size = 8192  # smaller tiles would pass through a file on disk
    scene.cycles.transparent_max_bounces = _MAX_CLEAR_SURFACES
    layer = scene.view_layers[0]
    layer.use_pass_object_index = True
    layer.pass_alpha_threshold = 0  # or translucent objects drop out of the id pass
    for name, value in _QUALITY_PRESETS[quality].items():
        setattr(scene.cycles, name, value)


class Session:
    """Each public method handles the RPC request of the same name."""

    def __init__(self) -> None:
        if _VERSION.split(".")[:2] != get_bpy_version().split(".")[:2]:
            raise ImportError(f"bpy is version {_VERSION}; expected {get_bpy_version()}")
        conversion.clear_blender_data()
        self._capture = _PassCapture()
        self._scene_builder: SceneBuilder | None = None
        self._is_compiling = False
        self._last_report_time = 0.0

    def convert_model(self, request: ConversionRequest, output_path: Path) -> None:
        assert self._scene_builder is None, "a conversion would clear the configured scene"
        conversion.run_conversion(request, output_path)

    def convert_panorama(self, hdri_path: Path, output_path: Path) -> None:
        environment.convert_panorama(hdri_path, output_path)

    def query_info(self, include_gpus: bool) -> BlenderInfo:
        gpus = find_gpus() if include_gpus else ()
        warnings = find_driver_problems() if include_gpus and not gpus else ()
        return BlenderInfo(_VERSION, gpus, warnings)

    def configure_renderer(
        self, quality: str, allocation: DeviceAllocation, has_depth: bool
    ) -> RendererInfo:
        _apply_quality(quality)
        self._quality = quality
        apply_device_allocation(allocation)
        bpy.context.view_layer.use_pass_z = has_depth
        bpy.app.handlers.render_stats[:] = [self._handle_status]
        self._scene_builder = SceneBuilder()
        device, gpu_name = (
            (allocation.gpu.backend, allocation.gpu.name) if allocation.gpu else ("CPU", None)
        )
        return RendererInfo(_VERSION, device, gpu_name, allocation.denoiser.value)

    def _handle_status(self, status: str, *_: object) -> None:
        is_compiling = "kernels (may take" in status
        is_due = time.monotonic() > self._last_report_time + _STATUS_INTERVAL_S
        if is_due or is_compiling != self._is_compiling:
            self._is_compiling = is_compiling
            self._last_report_time = time.monotonic()
            send_heartbeat(is_compiling)

    def _apply_frame(self, frame: FrameSpec) -> None:
        assert self._scene_builder
        self._scene_builder.apply_frame(frame)
        _apply_sampling(frame, self._quality)

    def trace(self, frame: FrameSpec) -> RenderPasses:
        """Path-trace `frame`. It is traced again with more samples if it shows a thin instance."""
        self._apply_frame(frame)
        passes = self._capture.render_passes()
        cycles = bpy.context.scene.cycles
        may_need_more = frame.samples is None and cycles.samples < _THIN_SAMPLE_COUNT
        if may_need_more and _has_thin_instance(passes.ids):
            cycles.samples = _THIN_SAMPLE_COUNT
            bpy.context.scene.update_tag()  # Cycles' own settings do not mark the scene as changed
            refined_passes = self._capture.render_passes()
            return replace(refined_passes, cycles_s=passes.cycles_s + refined_passes.cycles_s)
        return passes

    def save_blend(self, frame: FrameSpec, path: Path) -> None:
        self._apply_frame(frame)
        bpy.context.scene.view_settings.exposure = frame.environment.exposure_ev
        bpy.ops.file.pack_all()
        with open_atomic_path(path) as temporary_path:
            # A compressed file ends in a seek table, which the signature would displace.
            bpy.ops.wm.save_as_mainfile(filepath=str(temporary_path), copy=True, compress=False)
            temporary_path.write_bytes(sign_output(temporary_path.read_bytes(), "blend"))
