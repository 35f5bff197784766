"""Rules for the image and depth files that `augment` and `export` write for other programs."""

from pathlib import Path

from synth.core.geometry import Array
from synth.imaging.formats import JPEG_SUFFIXES
from synth.imaging.image_io import read_depth_map
from synth.utils.errors import SynthError

_LOSSY_SUFFIXES = (*JPEG_SUFFIXES, ".avif", ".heic", ".heif", ".hif")


def get_portable_suffix(source_path: Path) -> str:
    """Return ".jpg" for a lossy photo format, and otherwise ".png". Every trainer reads both."""
    return ".jpg" if source_path.suffix.lower() in _LOSSY_SUFFIXES else ".png"


def read_frame_depth(path: Path, image_size_wh: tuple[int, int]) -> Array:
    """Return a frame's depth map. Raise `SynthError` unless it has the size of the image."""
    depth = read_depth_map(path)
    width, height = image_size_wh
    if depth.shape != (height, width):
        raise SynthError(
            f"{path} has shape {depth.shape}; expected {(height, width)}, that of its image. "
            "Delete it, and run the command that made the dataset again."
        )
    return depth
