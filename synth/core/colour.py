"""Colour-space conversions and default colours."""

import colorsys
from functools import cache

import numpy as np
from numpy.random import Generator

from synth.core.geometry import Floats, Pixels, Vector

Rgb = tuple[float, float, float]

_TABLE_SIZE = 2**14  # fine enough that even the darkest 8-bit steps span several entries
# Each row sums to 1, so that white maps to (1, 1, 1).
_XYZ_FROM_RGB = np.array(
    [[0.43395, 0.37622, 0.18983], [0.21267, 0.71516, 0.07217], [0.01776, 0.10948, 0.87276]]
)
_LAB_FROM_CUBE_ROOTS = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_DEFAULT_SRGB_BY_EXPORTER = {
    "SolidWorks": (202, 209, 238),
    "Fusion": (160, 160, 160),
    "Onshape": (157, 207, 237),
    "CATIA": (210, 210, 255),
    "FreeCAD, and MTL files": (204, 204, 204),
    "OpenSCAD": (249, 215, 44),
    "MeshLab": (192, 192, 192),
    "Blender": (231, 231, 231),
    "trimesh": (102, 102, 102),
}


def srgb_to_linear(srgb: Vector) -> Floats:
    srgb = np.asarray(srgb)
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def linear_to_srgb(linear: Floats) -> Floats:
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def linear_to_lab(linear: Floats) -> Floats:
    """Convert `(..., 3)` linear RGB to CIELAB."""
    xyz = linear @ _XYZ_FROM_RGB.T
    roots = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz * 841 / 108 + 4 / 29)
    return np.asarray(roots @ _LAB_FROM_CUBE_ROOTS.T - (16, 0, 0))


def to_rgb_tuple(values: Vector) -> Rgb:
    red, green, blue = map(float, values)
    return red, green, blue


def hsv_to_linear(hue_deg: float, saturation: float, value: float) -> Rgb:
    """Convert HSV, defined on sRGB values as in a colour picker, to linear RGB."""
    return to_rgb_tuple(srgb_to_linear(colorsys.hsv_to_rgb(hue_deg % 360 / 360, saturation, value)))


def srgb_to_hsv(srgb: Vector) -> Floats:
    return np.asarray(np.multiply(colorsys.rgb_to_hsv(*to_rgb_tuple(srgb)), (360, 1, 1)))


def subtract_hsv(hsv: Floats, origin: Floats) -> Floats:
    """Return the differences of `(..., 3)` HSV colours, with hue wrapped to ±180 degrees."""
    offsets = np.subtract(hsv, origin, dtype=float)
    offsets[..., 0] = (offsets[..., 0] + 180) % 360 - 180
    return np.asarray(offsets)


def average_hsv(hsv: Floats) -> Floats:
    """Return the chroma-weighted circular mean hue, median saturation and median value."""
    hue, saturation, value = hsv.T
    mean_hue = np.angle((saturation * value * np.exp(1j * np.radians(hue))).sum(), deg=True)
    return np.array([mean_hue % 360, np.median(saturation), np.median(value)])


def estimate_hsv_jitter(offsets: Floats) -> Floats:
    """Return the half-widths of a uniform distribution that fits the `(n, 3)` HSV `offsets`."""
    return np.asarray(np.minimum(2 * np.median(abs(offsets), axis=0), (180, 1, 1)))


@cache
def _build_srgb_table() -> Pixels:
    return np.array(255 * linear_to_srgb(np.linspace(0, 1, _TABLE_SIZE)) + 0.5, dtype=np.uint8)


def encode_srgb8(linear: Floats, exposure_ev: float | Floats) -> Pixels:
    """Apply `exposure_ev` and encode 8-bit sRGB. A tone curve would shift matched colours."""
    indices = linear * np.asarray(np.exp2(exposure_ev) * (_TABLE_SIZE - 1), np.float32)
    indices += 0.5
    np.minimum(indices, _TABLE_SIZE, out=indices)  # an HDRI's sun would overflow the cast
    return np.asarray(_build_srgb_table().take(indices.astype(np.intp), mode="clip"))


@cache
def _compute_default_colour_bounds() -> tuple[Floats, Floats]:
    srgb = np.array(list(_DEFAULT_SRGB_BY_EXPORTER.values()))
    return srgb_to_linear((srgb - 0.6) / 255), srgb_to_linear((srgb + 0.6) / 255)


def is_exporter_default(rgb: Rgb) -> bool:
    """Return whether linear `rgb` is a CAD program's default colour, within 8-bit rounding."""
    low, high = _compute_default_colour_bounds()
    return bool(((rgb >= low) & (rgb <= high)).all(axis=1).any())


def sample_natural_hsv(rng: Generator) -> tuple[float, float, float]:
    """Sample a colour of a typical object: usually near grey, and biased towards warm hues."""
    hue = rng.normal(30, 15) % 360 if rng.random() < 0.3 else rng.uniform(0, 360)
    saturation = rng.uniform(0.3, 0.95) if rng.random() < 0.45 else rng.uniform(0, 0.2)
    return hue, saturation, rng.uniform(0.08, 0.95)
