"""Pairs photos with depth images, and locates detections in them."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from synth.core.geometry import Array, Floats
from synth.dataset.records import Record, parse_verified_record
from synth.detection.boxes import Detections
from synth.detection.localisation import Locator, Plane, Position, parse_plane, zero_invalid_depth
from synth.imaging.calibration_io import read_calibration
from synth.imaging.image_io import ImageReadError, read_depth_map
from synth.imaging.video import MediaSource
from synth.utils.errors import SynthError
from synth.utils.filesystem import walk_files

_SUFFIXES = (".npy", ".pgm", ".png", ".tif", ".tiff")
_DEFAULT_DEPTH_STEP_M = 0.001
_MAX_PLAUSIBLE_DEPTH_M = 100  # larger floats are probably millimetres


def _compute_pairing_key(path: Path) -> str:
    """Return a key that is equal for names such as `color_0007.jpg` and `0007-Depth.png`."""
    stem = re.sub("rgb|colou?r|depth", " ", path.stem.casefold())
    return " ".join(re.findall(r"[^\W_]+", stem))


def _count_shared_directories(photo: Path, depth: Path) -> int:
    """Count the directory names in both paths, as in `images/val/7.png` and `depth/val/7.png`."""
    return len({*photo.parent.parts} & {*depth.parent.parts})


def _is_colour_image(photo: Path, depth_root: Path) -> bool:
    """Distinguish colour from depth images by name, if they share a directory."""
    if not photo.is_relative_to(depth_root) or re.search("rgb|colou?r", photo.stem, re.I):
        return True
    return "depth" not in str(photo.relative_to(depth_root.parent)).casefold()


def pair_with_depth(photos: Sequence[Path], depth: Path) -> dict[Path, Path]:
    """Return each photo's depth file. Entries of `photos` that are depth files are omitted."""
    if not depth.exists():
        raise SynthError(f"{depth} does not exist. Pass a depth image or a directory of them.")
    if depth.is_file():
        photos = [photo for photo in photos if not photo.samefile(depth)]
        if len(photos) != 1:
            raise SynthError(
                f"{depth} is one depth image, but there are {len(photos)} photos. Pass a directory."
            )
        return {photos[0]: depth}
    absolute_paths = {photo: Path(os.path.abspath(photo)) for photo in photos}  # noqa: PTH100 (keeps links)
    root = Path(os.path.abspath(depth))  # noqa: PTH100
    colour_paths = {path for path in absolute_paths.values() if _is_colour_image(path, root)}
    # Datasets store depth as PGM beside a colour image of the same name.
    non_pgm_keys = {
        _compute_pairing_key(path) for path in colour_paths if path.suffix.lower() != ".pgm"
    }
    colour_paths = {
        path
        for path in colour_paths
        if path.suffix.lower() != ".pgm" or _compute_pairing_key(path) not in non_pgm_keys
    }
    depth_paths_by_key = defaultdict[str, list[Path]](list)
    for directory, names in walk_files(root, _SUFFIXES):
        for depth_path in (directory / name for name in names):
            if depth_path not in colour_paths:
                depth_paths_by_key[_compute_pairing_key(depth_path)].append(depth_path)
    pairs = {}
    for photo, path in absolute_paths.items():
        if path in (candidates := depth_paths_by_key[_compute_pairing_key(photo)]):
            continue
        ranked = sorted(
            (_count_shared_directories(path, depth_path), depth_path) for depth_path in candidates
        )
        if not ranked:
            raise SynthError(f"{depth} has no depth for {photo}. Name it {photo.stem}.png there.")
        if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
            raise SynthError(
                f"Both {ranked[-2][1]} and {ranked[-1][1]} may be the depth of {photo}. Pass a "
                "directory that contains only one of them."
            )
        pairs[photo] = ranked[-1][1]
    if not pairs:
        raise SynthError(f"Every image in {depth} is depth. Pass the colour photos as the source.")
    return pairs


def read_depth(path: Path) -> Array:
    """Return the stored `(h, w)` depth values, in the camera's unit."""
    try:
        if path.suffix.lower() == ".npy":
            values = np.load(path, allow_pickle=False)
        else:
            values = read_depth_map(path)
    except ValueError, EOFError, ImageReadError:
        values = None
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "uif":
        raise SynthError(f"{path} cannot be read as depth. Save it as a 16-bit PNG, TIFF or .npy.")
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if values.ndim != 2 or values.itemsize == 1:
        raise SynthError(
            f"{path} is {values.dtype} of shape {values.shape}, which is a depth visualisation; "
            "expected one channel of at least 16 bits. Save the camera's raw depth as a 16-bit PNG."
        )
    return np.asarray(values)


def _read_record(path: Path | None, directory_name: str) -> Record:
    """Return the record of a file in a dataset's `images` or `depth`, or {} if it has none."""
    if path is None:
        return {}
    path = path.absolute()
    if len(path.parents) < 3 or path.parts[-3] != directory_name:
        return {}
    record_path = path.parents[2] / "records" / path.parent.name / f"{path.stem}.json"
    if not record_path.is_file():
        return {}
    if not (record := parse_verified_record(record_path.read_bytes(), {})):
        raise SynthError(f"{record_path} is corrupt. Render that frame again.")
    return record


class SourceLocator:
    """Finds the calibration and depth image of each source, and locates its detections."""

    def __init__(
        self,
        sources: Sequence[MediaSource],
        camera: str | Path | None,
        depth: str | Path | None,
        depth_step: float | None,
        plane: Plane | None,
    ) -> None:
        if depth_step is not None and depth is None:
            raise SynthError("--depth-step requires --depth. Add --depth PATH.")
        if depth_step is not None and not 0 < depth_step < math.inf:
            raise SynthError(
                f"--depth-step is {depth_step:g}; expected metres per depth unit, over 0, such as "
                "0.001 for millimetres."
            )
        if depth is None and plane is None:
            raise SynthError("Positions also need --depth, or a work plane such as --plane 0.")
        if plane is not None:
            parse_plane(plane)
        self._calibration = None if camera is None else read_calibration(Path(camera))
        self._step_m = depth_step
        self._plane = plane
        self._depth_paths: dict[Path, Path] = {}
        self.sources = list(sources)
        if depth is not None:
            if not all(source.image_path for source in sources):
                raise SynthError(
                    "--depth needs photos. For a video or a camera use --plane, or pass depth "
                    "to `Locator.locate` in Python."
                )
            photos = [source.image_path for source in sources if source.image_path]
            self._depth_paths = pair_with_depth(photos, Path(depth))
            self.sources = [source for source in sources if source.image_path in self._depth_paths]

    def _create_locator(
        self, source: MediaSource, record: Record, size_wh: tuple[int, int]
    ) -> Locator:
        if self._calibration:
            return Locator(self._calibration.create_lens(size_wh), self._calibration.cam_from_world)
        camera = record.get("camera", {})
        if not {"intrinsics", "cam_from_world"} <= camera.keys():
            raise SynthError(
                f"Positions in {source.title} need its camera's intrinsics. Pass an OpenCV or ROS "
                "calibration file as --camera; `synth calibrate` makes one."
            )
        return Locator.from_record(camera, size_wh)

    def _read_depth_m(self, depth_path: Path, record: Record, size_wh: tuple[int, int]) -> Floats:
        values = read_depth(depth_path)
        if values.shape[::-1] != size_wh:
            raise SynthError(
                f"{depth_path} is {values.shape[1]}x{values.shape[0]} and its photo is "
                f"{size_wh[0]}x{size_wh[1]}. Have the camera align its depth to its colour image."
            )
        step_m = self._step_m or record.get("depth_step_m")
        if values.dtype.kind != "f":
            # Cameras saturate invalid pixels. In synth's files, the maximum value is valid.
            is_hole = values == (0 if record else np.iinfo(values.dtype).max)
            return np.where(is_hole, 0, values).astype(np.float32) * (
                step_m or _DEFAULT_DEPTH_STEP_M
            )
        samples = zero_invalid_depth(values[::4, ::4])
        if (
            not step_m
            and samples.any()
            and (median := np.median(samples[samples > 0])) > _MAX_PLAUSIBLE_DEPTH_M
        ):
            raise SynthError(
                f"{depth_path} has a median depth of {median:.0f}, too large for metres. Pass its "
                "unit: --depth-step 0.001 for millimetres, or 1 for metres."
            )
        return np.asarray(values.astype(np.float32) * (step_m or 1))

    def locate_detections(
        self, source: MediaSource, detections: Detections, size_wh: tuple[int, int]
    ) -> list[Position | None]:
        depth_path = self._depth_paths.get(source.image_path) if source.image_path else None
        depth_record = _read_record(depth_path, "depth")
        locator = self._create_locator(
            source, depth_record or _read_record(source.image_path, "images"), size_wh
        )
        depth_m = self._read_depth_m(depth_path, depth_record, size_wh) if depth_path else None
        return locator.locate(detections, depth_m, self._plane)
