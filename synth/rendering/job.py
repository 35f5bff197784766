"""`RenderJob`, a validated scene with its assets, and the local rendering backend."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from synth.blender.client import BlenderClient, start_blender
from synth.blender.protocol import BlenderInfo
from synth.cad.library import ModelLibrary
from synth.core.frame_spec import FrameSpec
from synth.dataset.manifest import Manifest, Shard
from synth.ipc.client import MAX_RETRIES
from synth.rendering.device_allocation import DeviceRequest, allocate_devices, describe_allocations
from synth.rendering.environment_assets import EnvironmentAssets
from synth.rendering.frame_renderer import FrameRenderer, FrameSampler
from synth.rendering.workers import FixedWorkerPool, RenderSpec, WorkerPool, open_workers
from synth.sampling.frame_sampler import GENERATOR_VERSION
from synth.sampling.objects import validate_capacity
from synth.scene.loader import Overrides, load_scene
from synth.scene.lookup import DEFAULT_SCENE, LOCAL_SCENE, find_scene, get_default_scene
from synth.scene.schema import iter_entries
from synth.utils.cache import prune_cache
from synth.utils.errors import SynthError
from synth.utils.progress import Progress


class RenderJob:
    """A scene and its assets. The constructor validates them, with no Blender and no writes."""

    def __init__(self, scene: str | Path | None, overrides: Overrides, progress: Progress) -> None:
        self.scene_argument = str(scene or get_default_scene())
        self._progress = progress
        path = find_scene(self.scene_argument)
        self._directory = path.parent
        if not scene and self.scene_argument == DEFAULT_SCENE:
            progress.log_message(
                f"Scene: {DEFAULT_SCENE} (shipped), as this directory has no {LOCAL_SCENE}"
            )
        else:
            progress.log_message(f"Scene: {self.scene_argument}")
        self.scene = load_scene(path, overrides)
        self.library = ModelLibrary(self.scene, path)
        self.environment_assets = EnvironmentAssets(self.scene, path)

    def build_manifest(self, shard: Shard | None) -> Manifest:
        entries = (entry for _, entry in iter_entries(self.scene.objects))
        models = self.library.models
        return Manifest(
            generator=GENERATOR_VERSION,
            scene=json.loads(self.scene.model_dump_json(by_alias=True, exclude={"frames"})),
            models={entry.model: models[entry.model_key].digest for entry in entries if entry.model}
            | self.environment_assets.digests,
            classes=self.scene.class_names,
            frames=self.scene.frames,
            shard=shard,
            scene_argument=self.scene_argument,
        )

    @property
    def model_paths(self) -> list[Path]:
        """The model files that the scene names."""
        entries = (entry for _, entry in iter_entries(self.scene.objects))
        return [self._directory / entry.model for entry in entries if entry.model]

    @property
    def sampler(self) -> FrameSampler:
        """The frame sampler, which is usable after `convert_assets`."""
        return FrameSampler(self.scene, self.library.models, self.environment_assets)

    def sample_frame(self, index: int) -> FrameSpec:
        return self.sampler.sample_frame(index)

    def convert_assets(self, blender: BlenderClient) -> None:
        self.library.convert_models(blender)
        self.environment_assets.convert()
        prune_cache()

    @contextmanager
    def prepare_assets(self, gpus: bool) -> Iterator[tuple[BlenderClient, BlenderInfo]]:
        """Convert the assets into the cache. Yield the Blender process and its host information.

        GPUs are listed only if `gpus` is true. A conversion that crashes Blender is retried.
        """
        for retries_left in range(MAX_RETRIES, -1, -1):
            with start_blender() as blender:
                try:
                    self.convert_assets(blender)
                    blender_info = blender.query_info(gpus)
                except SynthError:
                    if blender.exited.is_set() and retries_left:
                        continue
                    raise
                try:
                    validate_capacity(self.scene, self.library.models)
                except SynthError as error:
                    raise SynthError(f"{self.scene_argument}: {error}") from None
                for warning in self.library.list_warnings():
                    self._progress.log_message(warning)
                yield blender, blender_info
                return

    @contextmanager
    def open_renderer(self, device: str) -> Iterator[FrameRenderer]:
        """Convert the assets, and yield a renderer with one Blender process on every core."""
        request = DeviceRequest(device, process_count=1)
        with self.prepare_assets(gpus=device != "cpu") as (blender, blender_info):
            request.require_device(blender_info)
            allocations = allocate_devices(request, blender_info.gpus, self.sampler.pixel_count)
            allocation = replace(allocations[0], thread_count=None)
            self._progress.log_message(describe_allocations(blender_info, [allocation]))
            with closing(
                FrameRenderer(self, allocation, self._progress.log_message, blender)
            ) as renderer:
                yield renderer


# Opens the workers for a render spec and the number of frames to render.
WorkerPoolFactory = Callable[[RenderSpec, int], AbstractContextManager[WorkerPool]]


@contextmanager
def open_local_backend(
    job: RenderJob, request: DeviceRequest, progress: Progress
) -> Iterator[WorkerPoolFactory]:
    """Convert the job's assets, and yield a factory of worker pools on this host."""
    with job.prepare_assets(gpus=request.device != "cpu") as (blender, blender_info):
        request.require_device(blender_info)

        @contextmanager
        def open_pool(spec: RenderSpec, frame_count: int) -> Iterator[WorkerPool]:
            allocations = allocate_devices(
                request, blender_info.gpus, spec.sampler.pixel_count, frame_count=frame_count
            )
            progress.log_message(describe_allocations(blender_info, allocations))
            with open_workers(spec, allocations, blender, progress.log_message) as workers:
                yield FixedWorkerPool(workers, progress.log_message)

        yield open_pool
