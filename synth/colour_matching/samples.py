"""Finds regions of interest in photos, and extracts colour samples from them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms

from synth.colour_matching.estimation import ColourCandidate, Patch, find_colour_candidates
from synth.core.geometry import Floats
from synth.dataset.discovery import match_classes
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.imaging.image_io import ImageReadError, read_image
from synth.imaging.video import find_media_sources
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

TILE_PX = 128
MAX_REGIONS_PER_NAME = 150
_PHOTO_SIDE_PX = 1200
_SAMPLES_PER_BOX_SIDE = 24
_CONTEXT_SCALE = 1.5  # size of the sampled window relative to the box
_CROP_CORNER_DISTANCE = 1.5  # in a crop, the L1 offset beyond which pixels count as background
_BOX_BACKGROUND_WEIGHT = 0.85
_CROP_BACKGROUND_WEIGHT = 0.5
_POINT_RADIUS_PER_SIDE = 0.003
_POINT_TILE_SCALE = 12
_BOX_TILE_SCALE = 1.2
_INPUT_HINT = (
    "Pass photos with YOLO labels, a directory of crops named after the classes, "
    "--crop NAME=FILE, or one photo with --at NAME=X,Y."
)


@dataclass(frozen=True)
class RegionOfInterest:
    """A box, a point or, if both are None, the whole photo."""

    name: str
    box: Sequence[float] | None = None  # normalised xyxy
    point_xy: tuple[float, float] | None = None  # in pixels


@dataclass(frozen=True)
class ColourSample:
    name: str
    candidates: list[ColourCandidate]
    tile: Image.Image


type RegionsByPhoto = dict[Path, list[RegionOfInterest]]


def _find_images(path: Path) -> list[Path]:
    return [source.image_path for source in find_media_sources(path) if source.image_path]


def _find_labelled_regions(path: Path, names: Sequence[str], progress: Progress) -> RegionsByPhoto:
    """Return the boxes of a random sample of a YOLO dataset. It is empty if there are no labels."""
    dataset = open_yolo_dataset(path)
    name_by_class_id = {
        class_id: names[name_index]
        for class_id, name_index in enumerate(match_classes(dataset.class_names, names))
        if name_index is not None
    }
    unknown_names = [
        name
        for class_id, name in enumerate(dataset.class_names)
        if class_id not in name_by_class_id
    ]
    if unknown_names and not name_by_class_id:
        raise SynthError(
            f"{path} has the classes {', '.join(unknown_names[:20])}; expected any of the scene's: "
            f"{', '.join(names[:20])}. Rename them under 'names' in the photos' data.yaml."
        )
    if unknown_names:
        progress.log_message(f"Not in the scene: {', '.join(unknown_names)}.")
    regions_by_photo = {}
    region_counts = Counter[str]()
    for index in np.random.default_rng(0).permutation(len(dataset.items)):
        incomplete_class_ids = {
            class_id
            for class_id, name in name_by_class_id.items()
            if region_counts[name] < MAX_REGIONS_PER_NAME
        }
        if not incomplete_class_ids:
            break
        item = dataset.items[index]
        lines, errors = dataset.parse_label_file(item.read_label())
        for line_number, reason in errors.items():
            progress.log_message(f"Skipped {item.label_path}, line {line_number}: {reason}.")
        regions = [
            RegionOfInterest(name_by_class_id[line.class_id], np.clip(line.box_xyxy, 0, 1).tolist())
            for line in lines
            if line.class_id in incomplete_class_ids
        ][:MAX_REGIONS_PER_NAME]
        if regions:
            regions_by_photo[item.image_path] = regions
            region_counts.update(region.name for region in regions)
    return regions_by_photo


def _find_named_crops(path: Path, names: Sequence[str]) -> RegionsByPhoto:
    """Return images named after a class: `bracket.jpg`, `bracket (2).jpg` or `bracket/1.jpg`."""
    regions_by_photo = {}
    region_counts = Counter[str]()
    for image_path in _find_images(path):
        unnumbered_stem = re.sub(r"[\s_-]*\(?\d+\)?$", "", image_path.stem)
        indices = match_classes((image_path.stem, unnumbered_stem, image_path.parent.name), names)
        name = next((names[index] for index in indices if index is not None), None)
        if name is not None and region_counts[name] < MAX_REGIONS_PER_NAME:
            regions_by_photo[image_path] = [RegionOfInterest(name)]
            region_counts[name] += 1
    return regions_by_photo


def find_regions(
    photos: Path | None,
    names: Sequence[str],
    points: Sequence[tuple[str, tuple[float, float]]],
    crops: Sequence[tuple[str, Path]],
    progress: Progress,
) -> RegionsByPhoto:
    """Return the regions that the `photos`, `at` and `crop` arguments of `match` specify."""
    regions: RegionsByPhoto = defaultdict(list)
    for path in filter(None, (photos, *(path for _, path in crops))):
        if not path.exists():
            raise SynthError(f"{path} does not exist. {_INPUT_HINT}")
    if points:
        if not (photos and photos.is_file()):
            raise SynthError(
                f"at (--at) selects pixels of one photo, but photos is {photos or 'not set'}. "
                "Pass that image file as PHOTOS."
            )
        regions[photos] += [RegionOfInterest(name, point_xy=point_xy) for name, point_xy in points]
    elif photos:
        is_image = photos.is_file() and _find_images(photos)
        labelled_regions = {} if is_image else _find_labelled_regions(photos, names, progress)
        regions.update(labelled_regions or _find_named_crops(photos, names))
        if not regions:
            raise SynthError(
                f"{photos} has no label or file name that matches a scene class. {_INPUT_HINT}"
            )
    for name, path in crops:
        for image_path in _find_images(path)[:MAX_REGIONS_PER_NAME]:
            regions[image_path].append(RegionOfInterest(name))
    if not regions:
        raise SynthError(f"There is nothing to match: photos and crop are empty. {_INPUT_HINT}")
    return regions


@lru_cache(8)
def _create_srgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None for a grey or CMYK `profile`, which does not apply to the decoded RGB pixels."""
    source = ImageCms.ImageCmsProfile(BytesIO(profile))
    if source.profile.xcolor_space.strip() != "RGB":
        return None
    flags = ImageCms.Flags.NOCACHE  # makes the transform thread-safe
    target = ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, target, "RGB", "RGB", flags=flags)


def _crop_photo(
    photo: Image.Image, box: Floats, size_wh: Floats, resampling: Image.Resampling
) -> Image.Image:
    """Return `box`, resized to `size_wh` and converted to sRGB."""
    width, height = np.rint(size_wh).clip(1).astype(int).tolist()
    left, top, right, bottom = box.ravel().tolist()
    crop = photo.resize((width, height), resampling, (left, top, right, bottom))
    profile = photo.info.get("icc_profile")
    transform = _create_srgb_transform(profile) if profile else None
    return transform.apply(crop) if transform else crop


def _scale_box(box: Floats, factor: float, photo: Image.Image) -> Floats:
    """Scale `box` about its centre, and clip it to `photo`."""
    return np.asarray((box.mean(axis=0) + (box - box.mean(axis=0)) * factor).clip(0, photo.size))


def _extract_patch(
    photo: Image.Image, box: Floats, region: RegionOfInterest, class_boxes: Sequence[Floats]
) -> Patch:
    """Sample `box` and its surroundings. Pixels inside `class_boxes` are not background."""
    window = _scale_box(box, _CONTEXT_SCALE if region.box else 1, photo)
    size_wh = np.ptp(window, axis=0) / np.ptp(box, axis=0) * _SAMPLES_PER_BOX_SIDE
    # Interpolation would mix the colours of a thin object and its background.
    srgb = np.asarray(_crop_photo(photo, window, size_wh, Image.Resampling.NEAREST))
    normalised_yx = (np.indices(srgb.shape[:2]).reshape(2, -1).T + 0.5) / srgb.shape[:2]
    xy = window[0] + normalised_yx[:, ::-1] * np.ptp(window, axis=0)
    offsets = (xy - box.mean(axis=0)) / np.ptp(box, axis=0) * 2
    if not region.box:
        is_corner = (abs(offsets).sum(axis=1) > _CROP_CORNER_DISTANCE) & (region.point_xy is None)
        return Patch(srgb.reshape(-1, 3), offsets, is_corner, _CROP_BACKGROUND_WEIGHT)
    box_masks = [((low <= xy) & (xy <= high)).all(axis=1) for low, high in class_boxes]
    is_background = ~np.asarray(np.any(box_masks, axis=0))
    return Patch(srgb.reshape(-1, 3), offsets, is_background, _BOX_BACKGROUND_WEIGHT)


def _compute_box_px(region: RegionOfInterest, photo: Image.Image, path: Path) -> Floats:
    """Return `[[left, top], [right, bottom]]` of `region` in pixels."""
    if region.point_xy is None:
        return np.asarray(np.reshape(region.box or (0.0, 0.0, 1.0, 1.0), (2, 2)) * photo.size)
    x, y = region.point_xy
    if not (0 <= x < photo.width and 0 <= y < photo.height):
        raise SynthError(
            f"--at {region.name}={x:g},{y:g} is outside {path}, which is {photo.width}x"
            f"{photo.height} after EXIF rotation. The origin is its top left corner."
        )
    radius = max(2.5, _POINT_RADIUS_PER_SIDE * max(photo.size))
    return np.asarray(np.add([[0.5 - radius], [0.5 + radius]], (x, y)).clip(0, photo.size))


def sample_photo(path: Path, regions: Sequence[RegionOfInterest]) -> list[ColourSample]:
    """Sample the `regions` of at least one pixel. Raise `ImageReadError` if `path` is corrupt."""
    has_points = any(region.point_xy for region in regions)
    photo = read_image(path, None if has_points else _PHOTO_SIDE_PX).image
    try:
        if profile := photo.info.get("icc_profile"):
            _create_srgb_transform(profile)
    except OSError, ImageCms.PyCMSError:
        raise ImageReadError(path, "its ICC colour profile is corrupt") from None
    boxes = [(region, _compute_box_px(region, photo, path)) for region in regions]
    samples = []
    for region, box in boxes:
        if np.ptp(box, axis=0).min() < 1:
            continue
        class_boxes = [other_box for other, other_box in boxes if other.name == region.name]
        candidates = find_colour_candidates(_extract_patch(photo, box, region, class_boxes))
        tile_box = _scale_box(box, _POINT_TILE_SCALE if region.point_xy else _BOX_TILE_SCALE, photo)
        tile_wh = np.ptp(tile_box, axis=0) * TILE_PX / np.ptp(tile_box, axis=0).max()
        tile = _crop_photo(photo, tile_box, tile_wh, Image.Resampling.BICUBIC)
        samples.append(ColourSample(region.name, candidates, tile))
    return samples


def sample_photos(regions: RegionsByPhoto, progress: Progress) -> dict[str, list[ColourSample]]:
    """Return the samples by class or part name. Unreadable photos are logged and skipped."""

    def try_sample_photo(path: Path) -> list[ColourSample] | ImageReadError:
        try:
            return sample_photo(path, regions[path])
        except ImageReadError as error:
            return error

    samples = defaultdict(list)
    errors = []
    progress.start("Measuring", len(regions), "photos")
    results = map_threads(try_sample_photo, regions, count_usable_cores())
    for path, result in zip(regions, results, strict=True):
        if isinstance(result, ImageReadError):
            errors.append(f"{path}: {result.reason}.")
        else:
            for sample in result:
                samples[sample.name].append(sample)
        progress.advance()
    if not samples:
        raise SynthError(errors[0] if errors else "All boxes are under 1 px. Check the labels.")
    for message in errors:
        progress.log_message(f"Skipped {message}")
    return samples
