"""Path and text-file helpers for finding a dataset's label files."""

import os
from collections.abc import Iterable
from pathlib import Path

from synth.utils.errors import SynthError

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def get_stem(file_name: str) -> str:
    return file_name.rpartition(".")[0]


def replace_images_component(directory: Path, kind: str) -> Path:
    """Return `directory` with its last `images` component, if any, replaced by `kind`."""
    parts = directory.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in IMAGE_DIRECTORY_NAMES:
            return Path(*parts[:index], kind, *parts[index + 1 :])
    return directory


def list_label_directory_candidates(directory: Path, root: Path) -> list[Path]:
    """Return where labelling tools store the labels of an image directory, most likely first."""
    candidates = [
        replace_images_component(directory, "labels"),
        replace_images_component(directory, "Labels"),
        directory,
        directory / "labels",
    ]
    if directory.is_relative_to(root):
        candidates += [root / "labels" / directory.relative_to(root), directory.parent / "labels"]
    if directory == root:
        candidates.pop()  # the parent of `root` is outside the dataset
    return list(dict.fromkeys(candidates))


def find_label_directory(directory: Path, image_names: Iterable[str], root: Path) -> Path | None:
    """Return the first candidate with a label file for any of `image_names`, or None."""
    label_names = {f"{get_stem(name)}.txt" for name in image_names}
    for candidate in list_label_directory_candidates(directory, root):
        if candidate.is_dir() and not label_names.isdisjoint(os.listdir(candidate)):  # noqa: PTH208
            return candidate
    return None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise SynthError(
            f"{path}: the encoding is not UTF-8. Save the file as UTF-8 text."
        ) from None


def read_nonblank_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a UTF-8 file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
