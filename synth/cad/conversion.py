"""Content digests of model files, and the tasks that convert them into the cache."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from synth.blender.client import BlenderClient
from synth.blender.interpreter import get_bpy_version
from synth.blender.protocol import (
    ConversionRequest,
    DecimateRequest,
    ImportRequest,
    ReferencesRequest,
)
from synth.cad.dependencies import Dependencies
from synth.cad.formats import (
    MAX_FILE_BYTES,
    FileProbe,
    ModelFormat,
    get_model_format,
    validate_model_file,
)
from synth.core.assembly import Assembly
from synth.utils.asset_paths import resolve_asset_path
from synth.utils.cache import CachedFile, prune_cache
from synth.utils.errors import SynthError, suggest_choice

CONVERTER_VERSION = 6  # increment it when the same file would convert differently
_MIN_PARALLEL_TASK_COUNT = 5  # fewer do not repay the start of a second Blender process
_BLENDER_EXPORT_HEADER = re.compile(rb"# Blender|<authoring_tool>Blender|Blender \(stable FBX")


@dataclass(frozen=True)
class ConversionTask:
    request: ConversionRequest
    target: CachedFile
    display_name: str  # for error messages
    needs_isolation: bool = False  # it must not run in the Blender process that renders

    @property
    def size_bytes(self) -> int:
        """The size of the input file, or 0 for a primitive."""
        request = self.request
        path = request.assembly.path if isinstance(request, DecimateRequest) else request.path
        return path.stat().st_size if path.is_absolute() else 0


def _run_task(task: ConversionTask, blender: BlenderClient) -> None:
    try:
        blender.convert_model(task.request, task.target.path)
    except SynthError as error:
        # An importer's message continues the sentence. That of a crash is a sentence by itself.
        separator = " " if str(error)[0].islower() else " was being read. "
        raise SynthError(f"{task.display_name}{separator}{error}") from None


def _run_worker(
    blender: BlenderClient | None, queue: deque[ConversionTask], *, from_end: bool = False
) -> None:
    """Run tasks until `queue` is empty, in a new process if `blender` is None."""
    with nullcontext(blender) if blender else BlenderClient() as worker, suppress(IndexError):
        try:
            while True:
                _run_task(queue.pop() if from_end else queue.popleft(), worker)
        finally:
            queue.clear()  # an error stops the other worker too


def run_conversions(tasks: Iterable[ConversionTask], blender: BlenderClient | None = None) -> None:
    """Run the `tasks` whose targets are not cached. Blender starts only if it is needed."""
    pending = {task.target.name: task for task in tasks if not task.target.path.exists()}.values()
    if pending:
        prune_cache()  # first, to free the space that the conversions need
    if isolated_queue := deque(task for task in pending if task.needs_isolation):
        _run_worker(None, isolated_queue)
    shared_tasks = [task for task in pending if not task.needs_isolation]
    queue = deque(sorted(shared_tasks, key=lambda task: -task.size_bytes))
    if len(queue) >= _MIN_PARALLEL_TASK_COUNT:
        with ThreadPoolExecutor(max_workers=1) as pool:
            future = pool.submit(_run_worker, None, queue, from_end=True)
            _run_worker(blender, queue)
            future.result()
    elif queue:
        _run_worker(blender, queue)


@dataclass(frozen=True)
class ModelFile:
    """A validated model file or a primitive, and the cache entry that it converts to."""

    request: ImportRequest
    format: ModelFormat
    digest: str
    assembly: Assembly
    dependencies: tuple[Path, ...] = ()


def _validate_readable(path: Path) -> None:
    if path.is_dir():
        raise SynthError(f"{path} is a directory; expected a model file. Name a file in it.")
    if not path.is_file():
        names = [other.name for other in path.parent.glob(f"*{path.suffix}") if other.is_file()]
        hint = suggest_choice(path.name, names[:20]) if names else "Add it, or correct the path."
        raise SynthError(f"{path} does not exist. {hint}")
    if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
        raise SynthError(
            f"{path} has {size_bytes:,} bytes, over the limit of 2 GB. "
            "Export it with a coarser mesh."
        )
    if not size_bytes:
        raise SynthError(f"{path} is empty. Export it again.")


def read_normalised_bytes(path: Path) -> bytes:
    """Return a file's content. Text loses its byte order mark, and gets LF line endings."""
    _validate_readable(path)
    content = path.read_bytes()
    if b"\0" in content[:8000]:
        return content
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _read_dependencies(paths: Iterable[Path]) -> list[bytes]:
    return [read_normalised_bytes(path) for path in dict.fromkeys(paths) if path.stat().st_size]


def compute_combined_digest(contents: list[bytes]) -> str:
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    return hashlib.sha256(digests).hexdigest()


class ModelFileIndex:
    """Validates and hashes each model file once."""

    def __init__(self) -> None:
        self.cache_directory = f"meshes-{CONVERTER_VERSION}-bpy-{get_bpy_version()}"
        self._files: dict[Path, ModelFile] = {}

    def get_primitive(self, name: str) -> ModelFile:
        request = ImportRequest(Path(name), "primitive")
        assembly = self._get_assembly(compute_combined_digest([name.encode()]))
        return ModelFile(request, ModelFormat((), request.importer), name, assembly)

    def add_texture(self, model_file: ModelFile, texture_path: Path) -> ModelFile:
        """Return `model_file` with an image, which may be missing, on its colourless surfaces.

        The digest does not change, as stored run ids include it.
        """
        content = texture_path.read_bytes() if texture_path.is_file() else b""
        contents = [model_file.assembly.name.encode(), content or bytes(texture_path)]
        assembly = self._get_assembly(compute_combined_digest(contents))
        request = replace(model_file.request, texture_path=texture_path.absolute())
        return replace(model_file, request=request, assembly=assembly)

    def load_file(self, path: Path) -> ModelFile:
        if path not in self._files:
            self._files[path] = self._scan_file(path)
        return self._files[path]

    def _get_assembly(self, cache_key: str) -> Assembly:
        return Assembly(f"{self.cache_directory}/{cache_key}.whole.npz")

    def _scan_file(self, path: Path) -> ModelFile:
        _validate_readable(path)
        model_format = get_model_format(path)
        if not (importer := model_format.importer):
            raise SynthError(f"{path} is a robot description; expected a mesh file.")
        probe = FileProbe.from_path(path)
        dependencies = Dependencies()
        try:
            validate_model_file(path, probe)
            content = read_normalised_bytes(path)
            if model_format.find_dependencies:
                dependencies = model_format.find_dependencies(path, content)
        except SynthError as error:
            raise SynthError(f"{path} {error}") from None
        if model_format.layer_suffixes:
            dependencies = self._find_layer_dependencies(path, importer, model_format)
        is_blender_export = _BLENDER_EXPORT_HEADER.search(probe.head) is not None
        is_linear = model_format.colour_space == "linear" or is_blender_export
        request = ImportRequest(path.absolute(), importer, dependencies.mtl_text, is_linear)
        digest = cache_key = compute_combined_digest(
            [content, *_read_dependencies(dependencies.paths)]
        )
        if contents := _read_dependencies(dependencies.cache_only_paths):
            cache_key = compute_combined_digest([digest.encode(), *contents])
        paths = (*dependencies.paths, *dependencies.cache_only_paths)
        return ModelFile(request, model_format, digest, self._get_assembly(cache_key), paths)

    def _find_layer_dependencies(
        self, path: Path, importer: str, model_format: ModelFormat
    ) -> Dependencies:
        """Search breadth-first, so that one Blender process reads all layers of a level."""
        paths: dict[Path, None] = {}
        layers = [path]
        while layers:
            tasks = {}
            for layer in layers:
                digest = compute_combined_digest([read_normalised_bytes(layer)])
                target = CachedFile(f"{self.cache_directory}/{digest}.json")
                request = ReferencesRequest(layer.absolute(), importer)
                tasks[layer] = ConversionTask(request, target, str(layer), needs_isolation=True)
            run_conversions(tasks.values())
            new_paths = {
                file.resolve(): None
                for layer, task in tasks.items()
                for name in json.loads(task.target.path.read_bytes())
                if (file := resolve_asset_path(layer, name)) and file.resolve() not in paths
            }
            paths |= new_paths
            suffixes = model_format.layer_suffixes
            layers = [file for file in new_paths if file.suffix.lower() in suffixes]
        return Dependencies(list(paths))
