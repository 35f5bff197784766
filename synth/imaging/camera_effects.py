"""Simulates a camera on a rendered image: exposure, lens distortion, blur and sensor noise."""

import math
from functools import lru_cache

import cv2
import numpy as np

from synth.core.camera import Camera, CameraEffects, Lens
from synth.core.colour import encode_srgb8
from synth.core.geometry import Array, Floats, Ints, Pixels

_GRID_CELL_COUNT = 320  # distortion is solved on a grid with this many cells a side
_MIN_SIGMA_PX = 0.25  # a smaller blur is invisible
_KERNEL_RADIUS_SIGMAS = 2.5
_LAPLACIAN = np.array([-1, 2, -1]) / 4
_BAND_ROWS = 32
_MAX_NOISE_OFFSET_PX = 256
_NOISE_ZERO_LEVEL = 128
_LEVELS_PER_SIGMA = 28
_CHROMA_VARIANCE_FRACTION = 0.3
_CHUNK_PIXEL_COUNT = 2**15  # small enough to stay in the CPU cache between steps


@lru_cache(2)
def _build_remap_tables(lens: Lens) -> tuple[Array, Array, Array]:
    """Return OpenCV's two fixed-point maps for `cv2.remap`, and a nearest-neighbour map."""
    width, height = lens.pinhole.width, lens.pinhole.height
    cell_px = max(1, max(width, height) // _GRID_CELL_COUNT)
    columns, rows = (
        (np.arange(-1, side // cell_px + 2) + 0.5) * cell_px for side in (width, height)
    )
    grid = np.stack(np.meshgrid(columns, rows), axis=-1)
    source = lens.canvas.project(lens.unproject(grid.reshape(-1, 2))) - 0.5
    source_map = cv2.resize(
        source.reshape(grid.shape).astype(np.float32), None, fx=cell_px, fy=cell_px
    )
    x, y = cv2.split(source_map[cell_px : cell_px + height, cell_px : cell_px + width])
    integer_map, fraction_map = cv2.convertMaps(x, y, cv2.CV_16SC2)
    return integer_map, fraction_map, cv2.convertMaps(x, y, cv2.CV_16SC2, nninterpolation=True)[0]


def distort_image(lens: Lens, canvas: Pixels) -> Pixels:
    """Remap an image of `lens.canvas` to the distorted image, with bilinear interpolation."""
    integer_map, fraction_map, _ = _build_remap_tables(lens)
    return np.asarray(cv2.remap(canvas, integer_map, fraction_map, cv2.INTER_LINEAR))


def distort_pass(lens: Lens, canvas: Array) -> Array:
    """Remap an id or depth pass without interpolation, which would mix values across edges."""
    nearest_map = _build_remap_tables(lens)[2]
    return np.asarray(cv2.remap(canvas, nearest_map, np.empty(0), cv2.INTER_NEAREST))


def _make_focus_kernel(sigma_px: float, sharpening: float) -> Floats:
    """Return one separable kernel that applies both defocus and sharpening."""
    kernel = np.ones(1)
    if sigma_px > _MIN_SIGMA_PX:
        tap_count = 2 * round(_KERNEL_RADIUS_SIGMAS * sigma_px) + 1
        kernel = np.asarray(cv2.getGaussianKernel(tap_count, sigma_px), float).ravel()
    if sharpening:
        kernel = np.convolve(kernel, sharpening * _LAPLACIAN + [0, 1, 0])
    return kernel.astype(np.float32)


def _make_motion_kernel(displacement_xy: tuple[float, float]) -> Floats:
    """Return the point spread function of linear motion by `displacement_xy` pixels."""
    count = 2 * math.ceil(8 * math.hypot(*displacement_xy))
    steps = np.rint(((np.arange(count)[:, None] + 0.5) / count - 0.5) * displacement_xy).astype(int)
    radius_xy = abs(steps).max(axis=0)
    kernel = np.zeros(2 * radius_xy[::-1] + 1, np.float32)
    np.add.at(kernel, tuple((steps + radius_xy).T[::-1]), 1 / count)
    return kernel


def apply_blur(image: Pixels, effects: CameraEffects) -> Pixels:
    if any(effects.motion_blur_xy):
        image = np.asarray(cv2.filter2D(image, -1, _make_motion_kernel(effects.motion_blur_xy)))
    kernel = _make_focus_kernel(effects.defocus_px, effects.sharpening)
    return np.asarray(cv2.sepFilter2D(image, -1, kernel, kernel)) if len(kernel) > 1 else image


@lru_cache(2)
def _build_noise_texture(width: int) -> Pixels:
    """Return fine luma noise plus coarser chroma noise, as demosaicing produces.

    It is precomputed: sampling every pixel would cost more than all other effects together.
    """
    rng = np.random.default_rng(0)
    shape = _BAND_ROWS + _MAX_NOISE_OFFSET_PX, width + _MAX_NOISE_OFFSET_PX
    grey = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (3, 3), 0.5)
    colour = cv2.GaussianBlur(rng.standard_normal((*shape, 3), np.float32), (5, 5), 1.0)
    noise = (1 - _CHROMA_VARIANCE_FRACTION) ** 0.5 / grey.std() * grey[..., None]
    noise = noise + _CHROMA_VARIANCE_FRACTION**0.5 / colour.std() * colour
    return np.asarray(np.rint(_NOISE_ZERO_LEVEL + _LEVELS_PER_SIGMA * noise).clip(0, 255), np.uint8)


def add_noise(image: Pixels, sigma: float, seed: int) -> None:
    """Add noise in place. Each band of rows has a random offset into the texture, and a sign."""
    height, width = image.shape[:2]
    rng = np.random.default_rng(seed)
    tops = range(0, height, _BAND_ROWS)
    offsets = rng.integers(_MAX_NOISE_OFFSET_PX, size=(len(tops), 2))
    weights = rng.choice([-1, 1], len(tops)) * sigma / _LEVELS_PER_SIGMA
    for top, (row, column), weight in zip(tops, offsets, weights.tolist(), strict=True):
        band = image[top : top + _BAND_ROWS]
        noise = _build_noise_texture(width)[row : row + len(band), column : column + width]
        cv2.addWeighted(band, 1, noise, weight, -_NOISE_ZERO_LEVEL * weight, dst=band)


def _encode_in_chunks(linear: Floats, exposure_ev_rgb: Floats) -> Pixels:
    height, width = linear.shape[:2]
    image = np.empty((height, width, 3), np.uint8)
    row_count = max(1, _CHUNK_PIXEL_COUNT // width)
    # Broadcasting over an axis of length 3 is slow.
    row_exposure_ev = np.tile(exposure_ev_rgb.astype(np.float32), (width, 1))
    for top in range(0, height, row_count):
        rgb = cv2.cvtColor(linear[top : top + row_count], cv2.COLOR_RGBA2RGB)
        image[top : top + row_count] = encode_srgb8(np.asarray(rgb), row_exposure_ev)
    return image


def apply_camera_effects(
    camera: Camera, exposure_ev: float, linear: Floats, ids: Ints, depth_m: Floats | None
) -> tuple[Pixels, Ints, Floats | None]:
    """Return the 8-bit sRGB image, and the id and depth passes aligned with it.

    The inputs are rendered with `camera.lens.canvas`. `linear` is RGB or, faster, RGBA.
    """
    effects = camera.effects
    image = _encode_in_chunks(linear, np.add(exposure_ev, effects.white_balance_ev))
    if camera.distortion:
        image = distort_image(camera.lens, image)
        ids = distort_pass(camera.lens, ids)
        depth_m = None if depth_m is None else distort_pass(camera.lens, depth_m)
    image = apply_blur(image, effects)
    if effects.noise_sigma:
        add_noise(image, effects.noise_sigma, effects.noise_seed)
    return image, ids, depth_m
