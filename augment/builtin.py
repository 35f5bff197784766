"""The built-in pipelines, and faster implementations of two Albumentations transforms.

`augment.json` stores this module's path, and the names and parameters of its transform classes.
"""

import math
from functools import cache
from typing import Any

import albumentations as A
import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from augment.labels import Array

_BORDER_GREY = 114  # as YOLO trainers pad with
_HUE_STEPS = 180  # in OpenCV's 8-bit HSV
_LEVELS_PER_SIGMA = 32
_NOISE_TABLE_SIZE = 2**21


Range = tuple[float, float]


def _apply_hsv_table(rgb: Array, table: Array) -> Array:
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV)
    return cv2.cvtColor(cv2.LUT(hsv, table.astype(np.uint8), dst=hsv), cv2.COLOR_HSV2RGB, hsv)


class DarknetColour(A.ImageOnlyTransform):  # type: ignore[misc]
    """Scales saturation and value by up to a factor or its inverse, and shifts hue."""

    def __init__(self, saturation: float, exposure: float, hue: float, p: float = 1.0) -> None:
        super().__init__(p=p)
        self.saturation = saturation
        self.exposure = exposure
        self.hue = hue

    def _sample_factor(self, limit: float) -> float:
        return float(self.py_random.uniform(1, limit) ** self.py_random.choice((-1, 1)))

    def get_params(self) -> dict[str, Any]:
        return {
            "hue_shift": self.py_random.uniform(-self.hue, self.hue),
            "gains": (self._sample_factor(self.saturation), self._sample_factor(self.exposure)),
        }

    def apply(self, img: Array, hue_shift: float, gains: tuple[float, float], **_: Any) -> Array:
        levels = np.arange(256)
        hues = (levels + round(hue_shift * _HUE_STEPS)) % _HUE_STEPS
        table = np.dstack([hues, *np.rint(np.outer(gains, levels)).clip(0, 255)])
        return _apply_hsv_table(img, table)


class Tone(A.ImageOnlyTransform):  # type: ignore[misc]
    """Randomises exposure, gamma, black level and saturation, and preserves hue."""

    def __init__(
        self, exposure: Range, gamma: float, black: Range, saturation: Range, p: float = 1.0
    ):
        super().__init__(p=p)
        self.exposure = exposure
        self.gamma = gamma
        self.black = black
        self.saturation = saturation

    def get_params(self) -> dict[str, Any]:
        uniform = self.py_random.uniform
        levels = np.linspace(0, 1, 256)
        black = uniform(*self.black)
        curve = levels**self.gamma ** uniform(-1, 1) * uniform(*self.exposure)
        fractions = np.dstack(
            [levels, levels * uniform(*self.saturation), black + (1 - black) * curve]
        )
        return {"table": np.rint(255 * fractions.clip(0, 1))}

    def apply(self, img: Array, table: Array, **_: Any) -> Array:
        return _apply_hsv_table(img, table)


def _make_zoom(limit: float, **settings: Any) -> A.Affine:
    scale = 1 / limit, limit
    return A.Affine(scale, keep_ratio=True, balanced_scale=True, fill=_BORDER_GREY, **settings)


def _make_blur(p: float) -> A.OneOf:
    blurs = [
        A.GaussianBlur(blur_limit=(5, 5), sigma_limit=(0.4, 1.1)),
        A.MotionBlur(blur_limit=(3, 5), allow_shifted=False, direction_range=(0, 0)),
    ]
    return A.OneOf(blurs, p=p)


def build_paper_pipeline() -> A.Compose:
    """Return the augmentation of Table 2 in the SCARA paper, interpreted as Darknet settings."""
    return A.Compose([DarknetColour(saturation=1.2, exposure=1.2, hue=0.1), _make_zoom(1.3, p=1)])


def build_camera_pipeline(roll_deg: float = 8) -> A.Compose:
    """Return one camera's variation, in imaging order: pose, lens, sensor, encoder.

    Gains above 1 are small, because a clipped channel shifts orange towards yellow.
    """
    return A.Compose(
        [
            _make_zoom(1.2, rotate=(-roll_deg, roll_deg), translate_percent=(-0.06, 0.06), p=0.8),
            _make_blur(p=0.4),
            A.MultiplicativeNoise((0.97, 1.03), per_channel=True, p=0.5),  # white balance
            A.RandomBrightnessContrast((-0.02, 0.03), (-0.25, 0.1), p=0.9),  # flare and exposure
            A.GaussNoise(std_range=(0.003, 0.025), p=0.9),
            A.ImageCompression(quality_range=(55, 95), p=0.3),
        ]
    )


def build_transfer_pipeline(roll_deg: float = 20) -> A.Compose:
    """Return a pipeline for sim-to-real transfer, with ranges wide enough to cover any camera."""
    return A.Compose(
        [
            _make_zoom(1.2, rotate=(-roll_deg, roll_deg), p=0.6),
            _make_blur(p=0.25),
            Tone((0.75, 1.45), gamma=1.4, black=(-0.05, 0.08), saturation=(0.6, 1.4), p=0.9),
            A.MultiplicativeNoise((0.95, 1.05), per_channel=True, p=0.9),  # white balance
            A.GaussNoise(std_range=(0.003, 0.025), p=0.6),
            A.UnsharpMask((5, 5), sigma_limit=(0.7, 1.5), alpha=(0.3, 1), threshold=0, p=0.4),
            A.ImageCompression(quality_range=(55, 95), p=0.4),
        ]
    )


@cache
def _build_noise_table() -> Array:
    normal = np.random.default_rng(0).standard_normal(_NOISE_TABLE_SIZE, np.float32)
    return np.asarray(np.rint(normal * _LEVELS_PER_SIGMA + 128).clip(1, 255).astype(np.uint8))


def _optimise_noise(noise: A.GaussNoise) -> None:
    """Read each row's noise at a random offset in a table, instead of sampling every value."""

    def sample_params(params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        return {
            "sigma": 255 * noise.py_random.uniform(*noise.std_range),
            "mean": 255 * noise.py_random.uniform(*noise.mean_range),
        }

    def apply_noise(params: dict[str, Any], image: Array, **data: Any) -> dict[str, Any]:
        rows = sliding_window_view(_build_noise_table(), image[0].size)
        levels = rows[noise.random_generator.integers(len(rows), size=len(image))]
        gain = params["sigma"] / _LEVELS_PER_SIGMA
        offset = params["mean"] - 128 * gain
        return data | {
            "image": cv2.addWeighted(image, 1, levels.reshape(image.shape), gain, offset)
        }

    noise.get_params_dependent_on_data = sample_params
    noise.apply_with_params = apply_noise


def _fit_zoom_axis(matrix: Array, axis: int, input_px: int, output_px: int) -> tuple[slice, int]:
    """Return the input slice to resize, and the output index of its first pixel.

    Shifts `matrix` in place, so that this pixel is aligned with the output grid.
    """
    scale = matrix[axis, axis]
    origin = matrix[axis, 2] + 0.5 - scale / 2  # of the input's edge, in the output
    first_index = max(math.floor(-origin / scale) - 1, 0)
    start = round(origin + first_index * scale)
    matrix[axis, 2] += start - (origin + first_index * scale)
    return slice(
        first_index, max(min(math.ceil((output_px - origin) / scale) + 2, input_px), 0)
    ), start


def _optimise_zoom(affine: A.Affine) -> None:
    """Replace a warp with no rotation or shear by a resize, shifted by at most half a pixel."""
    apply_affine = affine.apply_with_params

    def apply_zoom(params: dict[str, Any], image: Array, **data: Any) -> Any:
        matrix = params["matrix"].copy()
        (scale_x, skew_x), (skew_y, scale_y) = matrix[:2, :2].tolist()
        height, width = image.shape[:2]
        if skew_x or skew_y or scale_x <= 0 or scale_y <= 0:
            return apply_affine(params, image=image, **data)
        columns, left = _fit_zoom_axis(matrix, 0, width, width)
        rows, top = _fit_zoom_axis(matrix, 1, height, height)
        crop = image[rows, columns]
        if min(crop.shape[0] * scale_y, crop.shape[1] * scale_x) < 8:
            return apply_affine(params, image=image, **data)
        crop = cv2.resize(crop, None, fx=scale_x, fy=scale_y, interpolation=cv2.INTER_LINEAR)
        crop = crop[max(-top, 0) : height - top, max(-left, 0) : width - left]
        top, left = max(top, 0), max(left, 0)
        padding = top, height - top - crop.shape[0], left, width - left - crop.shape[1]
        fill = np.resize(affine.fill, 3).tolist()
        params["matrix"] = matrix
        return data | {"image": cv2.copyMakeBorder(crop, *padding, cv2.BORDER_CONSTANT, value=fill)}

    affine.apply_with_params = apply_zoom


def optimise_transform(transform: A.BasicTransform) -> None:
    """Install a faster implementation for 8-bit images, if `transform` has one."""
    if type(transform) is A.GaussNoise:
        if transform.per_channel and transform.noise_scale_factor == 1:
            _optimise_noise(transform)
    elif type(transform) is A.Affine:
        settings = transform.interpolation, transform.border_mode, transform.fit_output
        if settings == (cv2.INTER_LINEAR, cv2.BORDER_CONSTANT, False):
            _optimise_zoom(transform)
