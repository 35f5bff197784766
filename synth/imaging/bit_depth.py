"""The bit depth of camera data in 16-bit files, which is the same for every image of a set."""

import multiprocessing
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from synth.core.geometry import Array
from synth.imaging.formats import warn_once
from synth.utils.errors import SynthError

BIT_DEPTH_FILE_NAME = ".bit-depth"
_CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MAX_SAMPLED_VALUE_COUNT = 50_000_000
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 8, 256
_MIN_LEVEL_COUNT = 32  # fewer distinct values may all be multiples of 4 by coincidence
_MAX_HOT_PIXEL_FRACTION = 0.001
_MAX_DATASET_NESTING = 3
_16_BIT_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".ppm")
_SPLIT_NAME = re.compile(r"(train(ing)?|val(id|idation)?|test(ing)?)\d*", re.IGNORECASE)

_inference_lock = threading.Lock()
_inferred_depths: dict[tuple[Path, int], int] = {}  # by set root and array dimension count
_registered_roots: set[Path] = set()


@dataclass(frozen=True)
class RawImage:
    """The unscaled content of a 16-bit file."""

    values: Array  # uint16, of shape (height, width) or (height, width, 3)
    declared_max_value: int | None  # full scale according to the file's metadata


def register_image_set(directory: Path) -> None:
    """Treat the images in all subdirectories of `directory` as one set, within this process."""
    _registered_roots.add(_make_absolute(directory))


def resolve_max_value(
    path: Path, image: RawImage, read_raw: Callable[[Path], RawImage | None]
) -> int:
    """Return the value that maps to white in `image`, and log the choice once per set.

    In order of precedence, it comes from a `.bit-depth` file in any parent directory, from the
    file's metadata, or from a bounded sample of the images of the same set and channel count.

    Args:
        path: The file that `image` was decoded from.
        image: Its unscaled content.
        read_raw: Decodes another file of the set. Returns None unless it is a 16-bit image.
    """
    path = _make_absolute(path)
    for directory in path.parents:
        if (setting_path := directory / BIT_DEPTH_FILE_NAME).is_file():
            bit_depth = _read_bit_depth_file(setting_path)
            _log_once(f"Reading 16-bit images as {bit_depth}-bit, as {setting_path} specifies.")
            return (1 << bit_depth) - 1
    root = _find_set_root(path)
    if image.declared_max_value:
        bit_depth = image.declared_max_value.bit_length()
        _log_once(f"Reading 16-bit images in {root} as {bit_depth}-bit, from their metadata.")
        return image.declared_max_value
    key = root, image.values.ndim
    with _inference_lock:
        if key not in _inferred_depths:
            _inferred_depths[key] = _infer_set_bit_depth(root, path, image, read_raw)
        bit_depth = _inferred_depths[key]
    hint = f"To override this, write the camera's bit depth to {root / BIT_DEPTH_FILE_NAME}."
    _log_once(f"Reading 16-bit images in {root} as {bit_depth}-bit, from their values. {hint}")
    if int(image.values.max()) >> bit_depth:
        image_depth = _infer_bit_depth(image.values)
        if image_depth > bit_depth:  # otherwise only hot pixels exceed it
            warn_once(f"Some images in {root} exceed {bit_depth} bits: using {image_depth}. {hint}")
            bit_depth = image_depth
    return (1 << bit_depth) - 1


def scale_to_8_bits(values: Array, max_value: int) -> Array:
    """Map 0 to `max_value` linearly onto uint8, and saturate greater values."""
    bit_depth = max_value.bit_length()
    if max_value == (1 << bit_depth) - 1 and bit_depth >= 8:
        return np.asarray(np.minimum(values, max_value) >> (bit_depth - 8), np.uint8)
    table = np.rint(np.arange(65536) * (255 / max_value)).clip(0, 255).astype(np.uint8)
    return table[values]


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would leave a linked directory)


def _log_once(message: str) -> None:
    if multiprocessing.parent_process() is None:  # every worker process would repeat it
        warn_once(message)


def _read_bit_depth_file(path: Path) -> int:
    content = path.read_bytes()
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # from `echo` in Windows PowerShell
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").strip()
    if text not in map(str, range(8, 17)):
        raise SynthError(f"{path}: expected a bit depth from 8 to 16, got {text[:20]!r}.")
    return int(text)


def _is_image_directory(name: str) -> bool:
    return name.lower() in ("images", "jpegimages")


def _find_set_root(path: Path) -> Path:
    """Return the directory with all splits of the dataset of `path`, or else its parent."""
    root = path.parent
    for directory in path.parents[:_MAX_DATASET_NESTING]:
        if _is_image_directory(directory.name):
            is_inside_split = _SPLIT_NAME.fullmatch(directory.parent.name)
            root = directory.parent if is_inside_split else directory
            break
    else:
        root = next(filter(_registered_roots.__contains__, reversed(path.parents)), root)
    return root.parent if _SPLIT_NAME.fullmatch(root.name) else root


def _iter_set_files(root: Path, path: Path) -> Iterator[str]:
    """Yield the files of the set that may be 16-bit, except those named as depth maps."""
    max_nesting = len(path.relative_to(root).parents) - 1
    includes_all = root in _registered_roots and not any(
        map(_is_image_directory, path.relative_to(root).parts)
    )
    if includes_all:
        max_nesting += _MAX_DATASET_NESTING
    for directory, subdirectories, names in root.walk(follow_symlinks=True):
        parts = (root.name, *directory.relative_to(root).parts)
        is_image_tree = includes_all or any(map(_is_image_directory, parts))
        subdirectories[:] = [
            name
            for name in subdirectories
            if len(parts) <= max_nesting
            and not name.lower().startswith((".", "depth"))
            and (is_image_tree or _is_image_directory(name) or _SPLIT_NAME.fullmatch(name))
        ]
        for name in names:
            lowered = name.lower()
            if lowered.endswith(_16_BIT_SUFFIXES) and "depth" not in lowered and name[0] != ".":
                yield f"{directory}{os.sep}{name}"


def _get_size_bytes(file: str) -> int:
    try:
        return os.stat(file).st_size  # noqa: PTH116 (a Path per file is slow on a large set)
    except OSError:
        return 0


def _infer_set_bit_depth(
    root: Path, path: Path, image: RawImage, read_raw: Callable[[Path], RawImage | None]
) -> int:
    """Return the greatest bit depth in a sample that does not depend on which image came first."""
    files = sorted(_iter_set_files(root, path))
    # Bright images compress worst, so the largest files are likely to have the largest values.
    files_by_size = sorted(files, key=_get_size_bytes)
    reference = read_raw(Path(files_by_size[-1])) if files else None
    sample_count = _MAX_SAMPLED_VALUE_COUNT // (reference or image).values.size
    sample_count = min(max(sample_count, _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
    if len(files) > sample_count:
        largest = files_by_size[-sample_count // 4 :]
        indices = np.linspace(0, len(files) - 1, sample_count - len(largest)).astype(int)
        files = [*largest, *(files[index] for index in indices)]
    bit_depth = 0
    for file in files:
        sample = reference if file == files_by_size[-1] else read_raw(Path(file))
        if sample and sample.values.ndim == image.values.ndim:
            bit_depth = max(bit_depth, _infer_bit_depth(sample.values))
        if bit_depth == 16:
            break
    return bit_depth or _infer_bit_depth(image.values)


def _infer_bit_depth(values: Array) -> int:
    """Return the smallest camera bit depth that holds `values`, or 16 if left-justified."""
    is_hot = values == 65535  # some cameras mark defective pixels with this value
    if 0 < np.count_nonzero(is_hot) <= _MAX_HOT_PIXEL_FRACTION * values.size:
        values = values[~is_hot]
    is_padded = not np.bitwise_or.reduce(values, axis=None) & 0b11
    if is_padded and np.count_nonzero(np.bincount(values.ravel())) >= _MIN_LEVEL_COUNT:
        return 16
    max_value = int(values.max())
    return next(depth for depth in _CAMERA_BIT_DEPTHS if max_value < 1 << depth)
