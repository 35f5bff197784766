"""Samples, renders and annotates frames, and builds their records."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from synth.annotation.annotator import InstanceAnnotation, annotate_frame
from synth.blender.client import BlenderClient
from synth.blender.protocol import DeviceAllocation, RenderedFrame
from synth.cad.model import Model
from synth.core.camera import Camera
from synth.core.frame_spec import FrameSpec
from synth.core.geometry import Floats, Pixels
from synth.core.masks import encode_cropped_mask
from synth.dataset.label_rule import UnlabelledReason, find_unlabelled_reason, is_black_frame
from synth.dataset.records import CameraRecord, FrameRecord, InstanceRecord, Record
from synth.ipc.client import ProcessSupervisor
from synth.rendering.environment_assets import EnvironmentAssets
from synth.sampling.frame_sampler import sample_frame
from synth.scene.schema import LabelSettings, Scene

KERNEL_COMPILATION_MESSAGE = (
    "Compiling GPU kernels. The first time, this can take minutes; later runs skip it. "
    "For an A100, H100 or H200, `pip install nvidia-cuda-nvcc-cu12` makes it much shorter."
)


def _round_to_list(values: Floats) -> Any:
    return (values.round(9) + 0.0).tolist()  # adding 0 turns -0.0 into 0.0


def _build_camera_record(camera: Camera) -> CameraRecord:
    intrinsics = asdict(camera.pinhole)
    return {
        "resolution": [intrinsics.pop("width"), intrinsics.pop("height")],
        "intrinsics": intrinsics,
        "distortion": list(camera.distortion) or None,
        "cam_from_world": _round_to_list(np.linalg.inv(camera.world_from_cam)),
        "view": asdict(camera.view) if camera.view else None,
    }


def _build_instance_record(
    annotation: InstanceAnnotation, settings: LabelSettings, image: Pixels
) -> InstanceRecord:
    reason: UnlabelledReason | None = "occluded" if annotation.full_box else "out_of_view"
    mask = None
    if annotation.visible_box and annotation.mask is not None:
        origin_xy = annotation.mask_origin_xy
        mask = encode_cropped_mask(
            annotation.mask, np.array(origin_xy), np.array(image.shape[1::-1])
        )
        reason = find_unlabelled_reason(
            settings,
            image,
            annotation.visible_box,
            annotation.visible_fraction,
            annotation.mask,
            origin_xy,
        )
    box = annotation.full_box if settings.box == "full" else annotation.visible_box
    return {
        "class_id": annotation.instance.class_id,
        "entry": annotation.instance.entry,
        "label_box": None if reason else box,
        "unlabelled_reason": reason,
        "visible_box": annotation.visible_box,
        "full_box": annotation.full_box,
        "visible_fraction": annotation.visible_fraction,
        "mask": mask,
        "keypoints": annotation.keypoints,
        "world_from_model": _round_to_list(annotation.instance.world_from_model),
        "bounds_m": _round_to_list(annotation.bounds_m),
        "joints": annotation.instance.joints,
    }


def build_record(
    frame: FrameSpec,
    annotations: Sequence[InstanceAnnotation],
    settings: LabelSettings,
    image: Pixels,
) -> FrameRecord:
    """Return the record of `frame`, whose final `(height, width, 3)` pixels are `image`."""
    record: FrameRecord = {
        "index": frame.index,
        "camera": _build_camera_record(frame.camera),
        "is_black": is_black_frame(image),
        "instances": [
            _build_instance_record(annotation, settings, image) for annotation in annotations
        ],
    }
    if frame.unplaced_counts:
        record["unplaced"] = frame.unplaced_counts
    return record


def get_pipeline_depth(allocation: DeviceAllocation) -> int:
    """Return the frames in flight per Blender: 1 rendering, plus 1 annotating (2 on a GPU)."""
    return 3 if allocation.gpu else 2


class FrameSource(Protocol):
    @property
    def scene(self) -> Scene: ...
    def sample_frame(self, index: int) -> FrameSpec: ...


class FrameRenderer:
    """Renders with one Blender process. Threads annotate their frames while another's renders."""

    def __init__(
        self,
        frame_source: FrameSource,
        allocation: DeviceAllocation,
        log_message: Callable[[str], None],
        running_blender: BlenderClient | None = None,
        on_status: Callable[[bool], None] = lambda is_compiling: None,
    ) -> None:
        self.frame_source = frame_source
        self.executor = ThreadPoolExecutor(get_pipeline_depth(allocation))
        self._geometry_lock = threading.Lock()  # sampling and annotation share caches
        # Extra BLAS threads busy-wait after each matrix product, on cores that Cycles needs.
        self._blas_limits = threadpool_limits(1, "blas")

        def configure_blender(blender: BlenderClient) -> None:
            blender.on_status = on_status
            if allocation.gpu:
                blender.watchdog.on_long_compile = lambda: log_message(KERNEL_COMPILATION_MESSAGE)
            self._renderer_info = blender.configure_renderer(
                frame_source.scene.quality, allocation, frame_source.scene.depth
            )

        self._supervisor = ProcessSupervisor(
            BlenderClient, configure_blender, log_message, running_blender
        )

    @property
    def blender(self) -> BlenderClient:
        return self._supervisor.ensure_started()

    def render_frame(self, index: int) -> tuple[Record, RenderedFrame]:
        """Sample, render and annotate frame `index`. Return its record and its pixels."""
        with self._geometry_lock:
            frame = self.frame_source.sample_frame(index)
        rendered = self._supervisor.call("trace", frame).apply_camera_effects(frame)
        with self._geometry_lock:
            annotations = annotate_frame(
                frame, rendered.ids, self.frame_source.scene.labels, rendered.depth_m
            )
        record = build_record(frame, annotations, self.frame_source.scene.labels, rendered.image)
        record["renderer"] = asdict(self._renderer_info)
        return dict(record), rendered

    def render_frames(self, indices: Iterable[int]) -> Iterator[tuple[Record, RenderedFrame]]:
        """Yield `render_frame` results in order, rendering the next while the caller uses one."""
        futures: deque[Future[tuple[Record, RenderedFrame]]] = deque()
        for index in indices:
            futures.append(self.executor.submit(self.render_frame, index))
            if len(futures) > 1:
                yield futures.popleft().result()
        if futures:
            yield futures.popleft().result()

    def close(self) -> None:
        self._supervisor.close()
        self.executor.shutdown(cancel_futures=True)
        self._blas_limits.restore_original_limits()


@dataclass(frozen=True)
class FrameSampler:
    """The picklable inputs from which, with the cached files, any frame can be sampled."""

    scene: Scene
    models: Mapping[str, Model]
    environment_assets: EnvironmentAssets

    @property
    def pixel_count(self) -> int:
        width, height = self.scene.camera.resolution
        return width * height

    def sample_frame(self, index: int) -> FrameSpec:
        return sample_frame(self.scene, self.models, self.environment_assets, index)
