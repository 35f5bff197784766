"""The user's background photos, textures and HDRIs that a scene refers to."""

import hashlib
from contextlib import suppress
from pathlib import Path

from PIL import Image

from synth.blender.client import BlenderClient
from synth.imaging.bit_depth import register_image_set
from synth.imaging.formats import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, warn_skipped_files
from synth.imaging.image_io import ImageReadError, read_header, read_image, read_pixels
from synth.scene.schema import Scene
from synth.utils.cache import CachedFile
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.filesystem import open_atomic_path, walk_files

MAX_FILES = 5_000
_CACHE_DIRECTORY = "backdrops-1"  # increment the number when the conversion changes
_MAX_SIDE_PX = 2048
_SUFFIXES = {"photos": IMAGE_SUFFIXES, "textures": IMAGE_SUFFIXES, "hdri_files": (".exr", ".hdr")}


def _find_files(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    suffix_list = ", ".join(suffixes)
    if not path.exists():
        raise SynthError(
            f"{path} does not exist; expected a file or directory, relative to the scene."
        )
    if not path.is_dir():
        if path.suffix.lower() not in suffixes:
            raise SynthError(f"{path} has an unsupported suffix; expected one of {suffix_list}.")
        return [path]
    register_image_set(path)
    paths: list[Path] = []
    skipped_paths: list[Path] = []
    reported_suffixes = UNSUPPORTED_SUFFIXES if suffixes == IMAGE_SUFFIXES else ()
    for directory, names in walk_files(path, suffixes + reported_suffixes):
        for name in names:
            (paths if name.lower().endswith(suffixes) else skipped_paths).append(directory / name)
        if len(paths) > MAX_FILES:
            raise SynthError(
                f"{path} has over {MAX_FILES:,} files. Select fewer with `synth photos`."
            )
    warn_skipped_files(skipped_paths)
    if not paths:
        raise SynthError(f"{path} holds no {suffix_list} file. Add some, or remove the key.")
    return paths


def _compute_digest(path: Path) -> str:
    with suppress(ImageReadError):  # conversion reports it
        if read_header(path).is_16_bit:  # its pixels also depend on the bit depth of its set
            return hashlib.sha256(read_pixels(path).data).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _convert_image(files: tuple[Path, CachedFile]) -> None:
    source_path, cached_file = files
    image = read_image(source_path, _MAX_SIDE_PX // 2).image
    image.thumbnail((_MAX_SIDE_PX, _MAX_SIDE_PX), Image.Resampling.BICUBIC)
    with open_atomic_path(cached_file.path, durable=True) as temporary_path:
        image.save(temporary_path, "JPEG", quality=95)


class EnvironmentAssets:
    """Finds and hashes the files. `convert` then caches upright, downscaled copies.

    Files are identified by content, so their names and order may differ between hosts.
    """

    def __init__(self, scene: Scene, scene_path: Path) -> None:
        self.digests: dict[str, str] = {}  # by the path as written in the scene
        self._source_paths: dict[str, Path] = {}
        files_by_key: dict[str, list[CachedFile]] = {key: [] for key in _SUFFIXES}
        for key, suffixes in _SUFFIXES.items():
            if not (scene_value := getattr(scene.environment, key, None)):
                continue
            try:
                files = _find_files(scene_path.parent / scene_value, suffixes)
            except SynthError as error:
                raise SynthError(f"{scene_path}: environment.{key}: {error}") from None
            suffix = ".hdr" if key == "hdri_files" else ".jpg"
            digests = map_threads(_compute_digest, files, count_usable_cores())
            names = [f"{_CACHE_DIRECTORY}/{digest}{suffix}" for digest in digests]
            self._source_paths |= dict(zip(names, files, strict=True))
            files_by_key[key] = [CachedFile(name) for name in sorted(set(names))]
            digest_input = self.digests.get(scene_value, "") + "".join(
                file.name for file in files_by_key[key]
            )
            self.digests[scene_value] = hashlib.sha256(digest_input.encode()).hexdigest()
        self.photos, self.textures, self.hdris = files_by_key.values()

    @property
    def cached_files(self) -> list[CachedFile]:
        return [CachedFile(name) for name in self._source_paths]

    def convert(self) -> None:
        """Convert the files that are not yet in the cache."""
        pending = [
            (self._source_paths[file.name], file)
            for file in self.cached_files
            if not file.path.exists()
        ]
        images = [(path, file) for path, file in pending if file.name.endswith(".jpg")]
        hdris = [(path, file) for path, file in pending if file.name.endswith(".hdr")]
        list(map_threads(_convert_image, images, count_usable_cores()))
        if hdris:
            with BlenderClient() as blender:
                for source_path, file in hdris:
                    blender.call("convert_panorama", source_path.absolute(), file.path)

    def __getstate__(self) -> dict[str, object]:
        # Workers need no source files, and Windows and POSIX cannot unpickle each other's paths.
        return vars(self) | {"_source_paths": dict.fromkeys(self._source_paths)}
