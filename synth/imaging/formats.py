"""The image file suffixes that every command reads, and those that it reports as skipped."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

JPEG_SUFFIXES = (".jfif", ".jpe", ".jpeg", ".jpg")
_COMMON_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_UNCOMMON_SUFFIXES = (".avif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".pgm", ".pnm", ".ppm")
IMAGE_SUFFIXES = tuple(sorted(_COMMON_SUFFIXES + _UNCOMMON_SUFFIXES))
UNSUPPORTED_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".iiq", ".nef", ".nrw", ".orf", ".pef"),
    *(".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srw", ".x3f"),
    *(".apng", ".dcm", ".dds", ".exr", ".fits", ".gif", ".hdr", ".j2k", ".jp2", ".jxl", ".jxr"),
    *(".mpo", ".pam", ".pbm", ".pcx", ".pfm", ".psd", ".qoi", ".tga"),
)
IMAGE_LIKE_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
_MAX_LISTED_COUNT = 10

_logger = logging.getLogger(__name__)


def select_dataset_images(names: Sequence[str]) -> list[str]:
    """Return the readable images among the file `names` of one directory.

    `a.heic` is omitted if `a.jpg` exists: they share a label file, so one is a converted copy.
    """
    common = [name for name in names if name.lower().endswith(_COMMON_SUFFIXES)]
    if len(common) == len(names):
        return common
    common_stems = {name.rpartition(".")[0] for name in common}
    return [
        name
        for name in names
        if name.lower().endswith(_COMMON_SUFFIXES)
        or (name.lower().endswith(IMAGE_SUFFIXES) and name.rpartition(".")[0] not in common_stems)
    ]


def warn_skipped_files(paths: Iterable[Path]) -> None:
    """Log, once per process, that the image-like files `paths` are not read, and why."""
    paths_by_reason = defaultdict[str, list[Path]](list)
    for path in sorted(set(paths)):
        reason = "another image has the same name"
        if (suffix := path.suffix.lower()) not in IMAGE_SUFFIXES:
            reason = f"{suffix} is not a supported image format; convert it to PNG or JPEG"
        paths_by_reason[reason].append(path)
    for reason, skipped_paths in paths_by_reason.items():
        names = ", ".join(map(str, skipped_paths[:_MAX_LISTED_COUNT]))
        if len(skipped_paths) > _MAX_LISTED_COUNT:
            names += f" and {len(skipped_paths) - _MAX_LISTED_COUNT} more"
        warn_once(f"Skipped {names}: {reason}.")


@cache
def warn_once(message: str) -> None:
    """Log `message` unless this process already has."""
    _logger.warning(message)
