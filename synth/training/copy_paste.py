"""Copy-paste and photometric augmentation.

Objects and background patches from donor images are pasted into a crop, where they occlude one
another. Local lighting effects are then applied.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from augment import CroppedMask, Label
from augment.colour_strength import ColourStrength
from augment.labels import Array
from synth.core.geometry import Bools, Ints, Pixels
from synth.training.samples import BACKGROUND_KEY, TrainingImage, compute_outline

# Per crop.
_SKIP_PROBABILITY = 0.15
_BACKGROUND_RECOLOUR_PROBABILITY = 0.15
_CLUTTER_PROBABILITY = 0.35
_BACKGROUND_SHADING_PROBABILITY = 0.4
_TEXTURE_PROBABILITY = 0.6
_GLARE_PROBABILITY = 0.2
_MEAN_OBJECT_ATTEMPTS = 2.2
_MEAN_DISTRACTOR_ATTEMPTS = 3.0
_CLUTTER_COUNT_RANGE = 6, 24

# Per object or patch.
_RELIGHT_PROBABILITY = 0.6
_BEHIND_PROBABILITY = 0.35
_NEAR_OBJECT_PROBABILITY = 0.7
_DISTRACTOR_RECOLOUR_PROBABILITY = 0.2
_DISTRACTOR_CONTRAST_PROBABILITY = 0.3
_CLUTTER_CONTRAST_PROBABILITY = 0.7
_CLUTTER_DOWNSCALE_PROBABILITY = 0.4
_CLUTTER_REGION_ATTEMPTS = 2
_MIN_DONOR_VISIBLE_FRACTION = 0.7
_MIN_REMAINING_FRACTION = 0.2  # of an object's initial area; a paste that leaves less goes behind

# Gains are limited so that a dark class stays darker than a light one.
_MAX_SHADING_LOG_GAIN = 0.25
_MAX_EXPOSURE_LOG_GAIN = 0.2
_MAX_TEXTURE_LOG_GAIN = 0.15
_MAX_SPECULAR_LEVELS = 120
_TEXTURE_SIDE_PX = 96
_GLARE_RADIUS_RANGE_PX = 4, 24
_UNIFORM_COLOUR_STD = 8  # an object with a lower standard deviation has no visible shading
_HIGHLIGHT_RATIO = 1.3  # recoloured pixels above this multiple of the median fade to grey
_HIGHLIGHT_LEVEL = 220


def _translate_label(label: Label, offset_xy: Array) -> Label:
    left, top, right, bottom = np.add(label.box, np.tile(offset_xy, 2)).tolist()
    polygon, amodal_polygon = (
        None if points is None else points + offset_xy
        for points in (label.polygon, label.amodal_polygon)
    )
    box = left, top, right, bottom
    return replace(label, box=box, polygon=polygon, amodal_polygon=amodal_polygon)


class CopyPasteCanvas:
    """A mutable copy of an image that tracks how pastes occlude its labels."""

    def __init__(self, image: TrainingImage, colour_strength: ColourStrength | None = None) -> None:
        self.colour_strength = colour_strength or ColourStrength()  # limits the lighting effects
        self.pixels = image.pixels.copy()
        self.key_map = image.key_map.copy()
        self.size_wh = np.array(self.key_map.shape[::-1])
        self.labels = list(image.labels)  # before occlusion
        self._initial_areas = {label.key: self._count_pixels(label.key) for label in self.labels}
        self._max_key = max([int(self.key_map.max()), *self._initial_areas])

    def _count_pixels(self, key: int) -> int:
        return int(np.count_nonzero(self.key_map == key))

    def paste_patch(
        self,
        pixels: Pixels,
        mask: Bools,
        corner_xy: Ints,
        is_behind: bool,
        label: Label | None = None,
    ) -> None:
        """Paste the masked `pixels` with their top left at `corner_xy`.

        If `is_behind`, they occlude no object. `label` is in the coordinates of `pixels`.
        """
        min_xy = corner_xy.clip(0, self.size_wh)
        max_xy = (corner_xy + mask.shape[::-1]).clip(0, self.size_wh)
        if (max_xy <= min_xy).any():
            return
        (left, top), (right, bottom) = min_xy - corner_xy, max_xy - corner_xy
        region = np.s_[min_xy[1] : max_xy[1], min_xy[0] : max_xy[0]]
        visible_mask = mask[top:bottom, left:right].copy()
        keys = self.key_map[region]
        occluded_keys, occluded_areas = np.unique(keys[visible_mask], return_counts=True)
        for key, occluded_area in zip(occluded_keys, occluded_areas, strict=True):
            min_area = _MIN_REMAINING_FRACTION * self._initial_areas.get(key, 0)
            is_protected = self._count_pixels(key) - occluded_area < min_area
            if key != BACKGROUND_KEY and (is_behind or is_protected):
                visible_mask &= keys != key
        # Feather the boundary, whose pixels contain some of the donor's background.
        blurred = cv2.GaussianBlur(visible_mask.astype(np.float32), (3, 3), 0.6)
        alpha = (1.6 * blurred - 0.5).clip(0, 1) * visible_mask
        patch = pixels[top:bottom, left:right]
        self.pixels[region] = cv2.blendLinear(patch, self.pixels[region], alpha, 1 - alpha)
        keys[visible_mask] = BACKGROUND_KEY
        if label:
            self._max_key += 1
            keys[visible_mask] = self._max_key
            self._initial_areas[self._max_key] = int(mask.sum())
            self.labels.append(replace(_translate_label(label, corner_xy), key=self._max_key))

    def _update_occluded_label(self, label: Label) -> Label | None:
        """Return `label` fitted to its visible pixels, or None if it is fully occluded."""
        mask = CroppedMask.from_mask(self.key_map == label.key)
        initial_area = self._initial_areas[label.key]
        if (mask.area if mask else 0) == initial_area:
            return label
        if not mask:
            return None
        amodal_polygon = label.amodal_polygon
        if amodal_polygon is None and label.use_amodal_box:
            amodal_polygon = label.outline
        return replace(
            label,
            box=mask.box,
            polygon=compute_outline(replace(label, box=mask.box, mask=mask)),
            amodal_polygon=amodal_polygon,
            visible_fraction=label.visible_fraction * mask.area / initial_area,
        )

    def to_image(self) -> TrainingImage:
        labels = list(filter(None, map(self._update_occluded_label, self.labels)))
        return TrainingImage(self.pixels, labels, self.key_map)


def _scale_specular(canvas: CopyPasteCanvas, levels: float) -> float:
    """Limit an amount of added white, which raises brightness and lowers saturation."""
    return levels * canvas.colour_strength.exposure * canvas.colour_strength.saturation


def _add_white(pixels: Pixels, levels: Array) -> Array:
    return cv2.add(pixels, cv2.merge([levels.clip(0, 255).astype(np.uint8)] * 3))


def _apply_gains(canvas: CopyPasteCanvas, pixels: Pixels, log_gains: Array) -> None:
    """Scale `pixels` in place. Gains are capped, since clipping one channel would shift the hue."""
    red, green, blue = cv2.split(pixels)
    max_gains = np.float32(255) / cv2.max(cv2.max(red, green), blue).clip(1)
    gains = np.exp(log_gains * canvas.colour_strength.exposure)
    gains = np.minimum(gains, max_gains, dtype=np.float32)
    pixels[:] = cv2.multiply(pixels, cv2.merge([gains] * 3), dtype=cv2.CV_8U)


def relight_objects(canvas: CopyPasteCanvas, rng: Generator) -> None:
    """Apply smooth random shading and specular highlights to some of the objects."""
    for label in canvas.labels:
        if rng.random() < _RELIGHT_PROBABILITY and (
            mask := CroppedMask.from_mask(canvas.key_map == label.key)
        ):
            pixels = canvas.pixels[mask.region]
            grid = rng.uniform(-_MAX_SHADING_LOG_GAIN, _MAX_SHADING_LOG_GAIN, (3, 3))
            shading = cv2.resize(grid.astype(np.float32), mask.pixels.shape[::-1])
            exposure = rng.uniform(-_MAX_EXPOSURE_LOG_GAIN, _MAX_EXPOSURE_LOG_GAIN)
            _apply_gains(canvas, pixels, (shading + exposure) * mask.pixels)
            specular = _scale_specular(canvas, rng.uniform(0, _MAX_SPECULAR_LEVELS))
            pixels[:] = _add_white(pixels, shading * mask.pixels * specular)


def shade_background(canvas: CopyPasteCanvas, rng: Generator) -> None:
    """Shade the background with two octaves of noise, so that shading does not reveal objects."""

    def sample_noise(cell_count: int) -> Array:
        grid = rng.standard_normal((cell_count, cell_count), np.float32)
        noise = cv2.resize(grid, canvas.size_wh.tolist(), interpolation=cv2.INTER_CUBIC)
        return np.asarray(noise * (canvas.key_map == BACKGROUND_KEY))

    shading = sample_noise(7) * _MAX_SHADING_LOG_GAIN / 2
    shading = shading.clip(-_MAX_SHADING_LOG_GAIN, _MAX_SHADING_LOG_GAIN)
    texture = sample_noise(int(rng.integers(16, 60))) * rng.uniform(0, _MAX_TEXTURE_LOG_GAIN)
    _apply_gains(canvas, canvas.pixels, shading + texture)
    specular = _scale_specular(canvas, rng.uniform(0, _MAX_SPECULAR_LEVELS))
    canvas.pixels = _add_white(canvas.pixels, shading * specular)


def overlay_texture(canvas: CopyPasteCanvas, donor: TrainingImage, rng: Generator) -> None:
    """Modulate the brightness of the whole canvas by a patch of the donor's background."""
    region = donor.sample_square(_TEXTURE_SIDE_PX, rng)
    if donor.key_map[region].any():  # an object in the texture would have no label
        return
    texture = donor.pixels[region][..., 1].astype(np.float32)
    texture = ((texture - texture.mean()) / (texture.std() + 4)).clip(-2.5, 2.5)
    log_gains = texture * rng.uniform(0, _MAX_TEXTURE_LOG_GAIN)
    _apply_gains(canvas, canvas.pixels, cv2.resize(log_gains, canvas.size_wh.tolist()))


def add_glare(canvas: CopyPasteCanvas, rng: Generator) -> None:
    """Add the specular reflection of a lamp: a saturated ellipse with a halo."""
    radii = np.exp(rng.uniform(*np.log(_GLARE_RADIUS_RANGE_PX))) * rng.uniform(0.7, 1.3, 2)
    grid_xy = np.indices(canvas.key_map.shape, np.float32)[::-1]
    x, y = (grid_xy.T - rng.uniform(0, canvas.size_wh)).T
    squared_radius = ((x + rng.uniform(-0.5, 0.5) * y) / radii[0]) ** 2 + (y / radii[1]) ** 2
    core = np.exp(-(squared_radius ** rng.uniform(1.5, 5)))
    levels = 300 * core + rng.uniform(10, 110) * np.exp(-squared_radius / rng.uniform(2, 8))
    # A saturated object would be invisible but still labelled.
    max_object_levels = _scale_specular(canvas, _MAX_SPECULAR_LEVELS / 2)
    levels = np.where(canvas.key_map == BACKGROUND_KEY, levels, levels.clip(max=max_object_levels))
    canvas.pixels = _add_white(canvas.pixels, levels)


def _measure_colour(image: TrainingImage, key: int) -> tuple[Array, Array]:
    """Return the per-channel mean and standard deviation of the object `key`."""
    mean, std = cv2.meanStdDev(image.pixels, mask=(image.key_map == key).view(np.uint8))
    return mean.ravel(), std.ravel()


def sample_object_colour(image: TrainingImage, rng: Generator) -> Array:
    """Return the mean RGB colour of a random object."""
    return _measure_colour(image, image.labels[rng.integers(len(image.labels))].key)[0]


def recolour_pixels(pixels: Pixels, colour: Array) -> Pixels:
    """Return `pixels` with the median mapped to `colour`, keeping their luminance detail."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    ratios = (np.arange(256)[:, None] + 8) / (np.median(grey) + 8)
    highlight = (ratios - _HIGHLIGHT_RATIO).clip(0, 1)
    shaded = ratios.clip(max=_HIGHLIGHT_RATIO) * colour
    lookup_table = shaded * (1 - highlight) + highlight * _HIGHLIGHT_LEVEL
    return np.asarray(lookup_table.clip(0, 255).astype(np.uint8)[grey])


def recolour_background(canvas: CopyPasteCanvas, image: TrainingImage, rng: Generator) -> None:
    """Give the background an object's colour, unless that makes an unshaded object invisible."""
    colour = sample_object_colour(image, rng)
    for mean, std in (_measure_colour(image, label.key) for label in image.labels):
        if std.max() < _UNIFORM_COLOUR_STD and abs(mean - colour).max() < 3 * _UNIFORM_COLOUR_STD:
            return
    is_background = (image.key_map == BACKGROUND_KEY)[..., None]
    np.copyto(canvas.pixels, recolour_pixels(image.pixels, colour), where=is_background)


def boost_contrast(pixels: Pixels, rng: Generator) -> Pixels:
    """Return `pixels` with shuffled channels and the high contrast of print or cables."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    target = (grey - np.median(grey)) * (rng.uniform(50, 130) / (grey.std() + 3))
    target = (target + rng.uniform(30, 130)).clip(rng.uniform(4, 30), rng.uniform(150, 250))
    stretched = cv2.multiply(pixels, cv2.merge([target / (grey + 4)] * 3), dtype=cv2.CV_8U)
    return np.ascontiguousarray(stretched[..., rng.permutation(3)])


def _sample_reference_box(canvas: CopyPasteCanvas, rng: Generator) -> tuple[Array, Array]:
    """Return the centre and size of a box to paste near: an object's box, or a random one."""
    if canvas.labels and rng.random() < _NEAR_OBJECT_PROBABILITY:
        label = canvas.labels[rng.integers(len(canvas.labels))]
        top_left, bottom_right = np.reshape(label.box, (2, 2))
        return (top_left + bottom_right) / 2, bottom_right - top_left
    return rng.uniform(0, canvas.size_wh), canvas.size_wh * rng.uniform(0.1, 0.4)


def _is_copyable(label: Label, donor: TrainingImage, max_side_px: int) -> bool:
    height, width = donor.key_map.shape
    left, top, right, bottom = label.box
    return (
        label.visible_fraction >= _MIN_DONOR_VISIBLE_FRACTION
        and min(left, top, width - right, height - bottom) > 0
        and max(right - left, bottom - top) <= max_side_px
    )


def _paste_object(canvas: CopyPasteCanvas, donor: TrainingImage, rng: Generator) -> None:
    max_side_px = canvas.size_wh.min()
    candidates = [label for label in donor.labels if _is_copyable(label, donor, max_side_px)]
    if not candidates:
        return
    label = candidates[rng.integers(len(candidates))]
    left, top, right, bottom = map(int, label.box)
    region = np.s_[top : bottom + 1, left : right + 1]
    if not (mask := donor.key_map[region] == label.key).any():
        return
    centre_xy, reference_wh = _sample_reference_box(canvas, rng)
    patch_wh = np.array(mask.shape[::-1])
    angle = rng.uniform(0, math.tau)
    direction = math.cos(angle), math.sin(angle)
    centre_xy += (reference_wh + patch_wh) / 2 * rng.uniform(0.4, 1.3) * direction
    corner_xy = np.rint(centre_xy - patch_wh / 2).astype(int)
    is_behind = rng.random() < _BEHIND_PROBABILITY
    patch_label = _translate_label(label, -np.array([left, top]))
    canvas.paste_patch(donor.pixels[region], mask, corner_xy, is_behind, patch_label)


def _sample_patch_mask(side_px: int, rng: Generator) -> Bools:
    """Return a square mask with a union of one to three rectangles and ellipses."""
    mask = np.zeros((side_px, side_px), np.uint8)
    for _ in range(rng.integers(1, 4)):
        centre_xy = rng.uniform(0.35, 0.65, 2) * side_px
        size_wh = rng.uniform(0.25, 0.7, 2) * side_px
        if rng.random() < 0.3:  # elongated
            size_wh = np.array([0.8 * side_px, max(2, size_wh[1] / 5)])
        rotated_box = centre_xy.tolist(), size_wh.tolist(), rng.uniform(0, 180)
        if rng.random() < 0.4:
            cv2.ellipse(mask, rotated_box, (1,), cv2.FILLED)
        else:
            cv2.fillConvexPoly(mask, cv2.boxPoints(rotated_box).astype(np.int32), (1,))
    return mask.view(bool)


def _paste_distractor(canvas: CopyPasteCanvas, donor: TrainingImage, rng: Generator) -> None:
    """Paste an object-sized patch of the donor's background, usually near an object."""
    centre_xy, reference_wh = _sample_reference_box(canvas, rng)
    side_px = int(min(max(reference_wh.mean() * rng.uniform(0.7, 1.8), 8), *donor.key_map.shape))
    region = donor.sample_square(side_px, rng)
    if donor.key_map[region].any():  # part of an object would have no label
        return
    pixels = donor.pixels[region]
    if rng.random() < _DISTRACTOR_CONTRAST_PROBABILITY:
        pixels = boost_contrast(pixels, rng)
    if donor.labels and rng.random() < _DISTRACTOR_RECOLOUR_PROBABILITY:
        pixels = recolour_pixels(pixels, sample_object_colour(donor, rng))
    offset_xy = reference_wh * rng.uniform(-0.65, 0.65, 2)
    corner_xy = np.rint(centre_xy + offset_xy - side_px / 2).astype(int)
    mask = _sample_patch_mask(side_px, rng)
    canvas.paste_patch(pixels, mask, corner_xy, is_behind=rng.random() < _BEHIND_PROBABILITY)


def _paste_clutter(canvas: CopyPasteCanvas, donor: TrainingImage, rng: Generator) -> None:
    """Paste a large patch of the donor's background at a random position behind the objects."""
    donor = donor.get_level(int(rng.random() < _CLUTTER_DOWNSCALE_PROBABILITY))
    side_px = int(min(canvas.size_wh.min() * rng.uniform(0.3, 0.9), *donor.key_map.shape))
    mask = _sample_patch_mask(side_px, rng)
    for _ in range(_CLUTTER_REGION_ATTEMPTS):
        region = donor.sample_square(side_px, rng)
        if not donor.key_map[region][mask].any():
            break
    else:
        return
    pixels = donor.pixels[region]
    if rng.random() < _CLUTTER_CONTRAST_PROBABILITY:
        pixels = boost_contrast(pixels, rng)
    corner_xy = rng.integers(-side_px // 3, canvas.size_wh - 2 * side_px // 3)
    canvas.paste_patch(pixels, mask, corner_xy, is_behind=True)


def _apply_lighting_effects(canvas: CopyPasteCanvas, donor: TrainingImage, rng: Generator) -> None:
    relight_objects(canvas, rng)
    if rng.random() < _BACKGROUND_SHADING_PROBABILITY:
        shade_background(canvas, rng)
    if rng.random() < _TEXTURE_PROBABILITY:
        overlay_texture(canvas, donor, rng)
    if rng.random() < _GLARE_PROBABILITY:
        add_glare(canvas, rng)


def apply_copy_paste(
    image: TrainingImage,
    sample_donor: Callable[[], TrainingImage],
    rng: Generator,
    colour_strength: ColourStrength | None = None,
) -> TrainingImage:
    """Return an augmented copy of `image`, or `image` itself if it is skipped or has no masks.

    `sample_donor` returns a random image of the dataset. `colour_strength` limits colour changes.
    """
    if not image.is_separable or rng.random() < _SKIP_PROBABILITY:
        return image
    canvas = CopyPasteCanvas(image, colour_strength)
    if image.labels and rng.random() < _BACKGROUND_RECOLOUR_PROBABILITY:
        recolour_background(canvas, image, rng)
    has_clutter = rng.random() < _CLUTTER_PROBABILITY
    operations = [_paste_clutter] * (rng.integers(*_CLUTTER_COUNT_RANGE) if has_clutter else 0)
    pastes = [_paste_object] * rng.poisson(_MEAN_OBJECT_ATTEMPTS)
    pastes += [_paste_distractor] * rng.poisson(_MEAN_DISTRACTOR_ATTEMPTS)
    operations += [pastes[index] for index in rng.permutation(len(pastes))]
    for operation in (*operations, _apply_lighting_effects):
        if (donor := sample_donor()).is_separable:
            operation(canvas, donor, rng)
    return canvas.to_image()
