"""Random textures for floors, backgrounds and distractors.

They contain no letters or digits, since those may be a scene's classes.
"""

import colorsys
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from synth.core.colour import sample_natural_hsv
from synth.core.geometry import Array, Floats, Pixels


def _sample_colour(rng: Generator) -> Floats:
    hue, *saturation_value = sample_natural_hsv(rng)
    return np.multiply(colorsys.hsv_to_rgb(hue / 360, *saturation_value), 255.0)


def _generate_fractal_noise(
    rng: Generator, size: int, cells: tuple[int, int], persistence: float
) -> Floats:
    """Return `(size, size)` fractal noise with a standard deviation of about 1."""
    noise = rng.standard_normal(cells, dtype=np.float32)
    weight = 1.0
    while max(noise.shape) < size / 4:
        weight *= persistence
        noise = np.asarray(cv2.pyrUp(noise), dtype=np.float32)
        noise += weight * rng.standard_normal(noise.shape, dtype=np.float32)
    return np.asarray(cv2.resize(noise / noise.std(), (size, size), interpolation=cv2.INTER_CUBIC))


def _apply_random_colour_ramp(rng: Generator, shade: Array) -> Pixels:
    """Map `shade`, from 0 to 1, through three random colours, which usually share a hue."""
    stops = _sample_colour(rng) * rng.uniform(0.55, 1.2, (3, 1))
    if rng.random() < 0.4:
        stops = np.array([_sample_colour(rng) for _ in range(3)])
    ramp = np.array([np.interp(range(256), (0, 128, 255), channel) for channel in stops.T])
    levels = (shade * 255).clip(0, 255).astype(np.uint8)
    return np.asarray(
        cv2.applyColorMap(levels, ramp.T.clip(0, 255).astype(np.uint8)[:, None].copy())
    )


def _generate_plain(rng: Generator, size: int) -> Pixels:
    noise = _generate_fractal_noise(rng, size, (3, 3), 0.6)
    return _apply_random_colour_ramp(rng, 0.5 + 0.04 * noise)


def _generate_stone(rng: Generator, size: int) -> Pixels:
    cells = int(rng.integers(3, 30))
    noise = _generate_fractal_noise(rng, size, (cells, cells), rng.uniform(0.4, 1.2))
    return _apply_random_colour_ramp(rng, 0.5 + 0.25 * noise)


def _generate_stripes(rng: Generator, size: int) -> Pixels:
    """Generate distorted stripes, as on wood, brushed metal and corrugated sheet."""
    rows = np.linspace(0, rng.uniform(20, 300), size, dtype=np.float32)[:, None]
    phase_noise = rng.uniform(0, 8) * _generate_fractal_noise(rng, size, (12, 2), 0.5)
    return _apply_random_colour_ramp(rng, 0.5 + rng.uniform(0.15, 0.6) * np.sin(rows + phase_noise))


def _generate_tiles(rng: Generator, size: int) -> Pixels:
    """Generate a grid of cells, as on tiles, planks, keyboards and fabric."""
    counts = np.exp(rng.uniform(0.7, 3.7, 2)).astype(int)
    row_coordinates, column_coordinates = (np.arange(size) * count / size for count in counts)
    shades = rng.uniform(0.5 - rng.uniform(0, 0.5), 1, tuple(counts)).astype(np.float32)
    shade = shades[row_coordinates.astype(int)][:, column_coordinates.astype(int)]
    joint_widths = rng.uniform(1, 4) * counts / size
    shade[row_coordinates % 1 < joint_widths[0]] = shade[
        :, column_coordinates % 1 < joint_widths[1]
    ] = 0
    return _apply_random_colour_ramp(rng, shade)


def _draw_dead_leaves(rng: Generator, texture: Pixels) -> None:
    """Draw overlapping polygons with power-law sizes, which model natural image statistics."""
    size = len(texture)
    count = int(np.exp(rng.uniform(2.5, 6.2)))
    palette = [_sample_colour(rng) for _ in range(rng.integers(3, 16))]
    radii = np.sort(size / 90 / np.sqrt(rng.uniform(0.002, 1, count)))[::-1] * rng.uniform(1, 2.5)
    for radius in radii:
        corner_count = rng.choice([2, 3, 4, 4, 4, 7, 14])
        angles = (
            (np.arange(corner_count) + rng.uniform(0, 0.4, corner_count)) * 2 * np.pi / corner_count
        )
        outline = np.column_stack([np.cos(angles), np.sin(angles)]) @ rng.normal(0, radius, (2, 2))
        points = [(outline + rng.uniform(0, size, 2)).astype(np.int32)]
        colour = (palette[rng.integers(len(palette))] * rng.uniform(0.7, 1.15)).tolist()
        if corner_count == 2 or rng.random() < 0.15:
            cv2.polylines(texture, points, True, colour, int(rng.integers(1, 4)), cv2.LINE_AA)
        else:
            cv2.fillPoly(texture, points, colour, cv2.LINE_AA)


def _draw_stickers(rng: Generator, texture: Pixels) -> None:
    """Draw rectangles of random blocks that resemble printed labels and barcodes."""
    size = len(texture)
    for _ in range(rng.integers(2, 24)):
        log_scale = rng.uniform(-3, -1.2) + rng.uniform(-0.3, 0.3, 2)
        width, height = (size * np.exp(log_scale)).astype(int)
        cells = np.exp(rng.uniform(1.2, 3.5, 2)).astype(int).tolist()
        ink_mask = rng.random(cells) < rng.uniform(0.15, 0.6)
        if rng.random() < 0.5:
            ink_mask[::2] = False  # lines of text
        is_white = rng.random() < 0.6
        paper = np.full(3, rng.uniform(190, 250)) if is_white else _sample_colour(rng)
        ink = _sample_colour(rng) * (0.25 if is_white else 1)
        sheet = np.where(np.pad(ink_mask, 1)[..., None], ink, paper).astype(np.uint8)
        left, top = rng.integers(0, (size - width, size - height))
        texture[top : top + height, left : left + width] = cv2.resize(
            sheet, (width, height), interpolation=cv2.INTER_AREA
        )


def generate_texture(
    rng: Generator, size: int, sample_photo_crop: Callable[[Generator, int], Pixels]
) -> Pixels:
    """Return a `(size, size, 3)` sRGB texture.

    `sample_photo_crop(rng, size)` must return a crop of a real image, of the same shape.
    """
    generators = [_generate_plain, _generate_plain, _generate_stone, _generate_stripes]
    base_generators = [*generators, _generate_tiles, sample_photo_crop, sample_photo_crop]
    texture = np.ascontiguousarray(base_generators[rng.integers(len(base_generators))](rng, size))
    for overlay in (_draw_dead_leaves, _draw_stickers):
        if rng.random() < 0.4:
            overlay(rng, texture)
    amplitude = rng.uniform(0.01, 0.1)
    gain = 1 + amplitude * _generate_fractal_noise(rng, size, (6, 6), rng.uniform(0.6, 1.1))
    return np.asarray(cv2.multiply(texture, cv2.merge([gain] * 3), dtype=cv2.CV_8U))
