"""Edits that turn an image into a near-duplicate of itself."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter


def _recompress(image, quality):
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def _crop_margins(image, left, top, right, bottom):
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def _add_noise(image, sigma):
    noise = np.random.default_rng(0).normal(0, sigma, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


EDITS = {
    "identity": lambda image: image,
    "JPEG 75": lambda image: _recompress(image, 75),
    "JPEG 30": lambda image: _recompress(image, 30),
    "half size, JPEG 60": lambda image: _recompress(image.reduce(2), 60),
    "resize to 416x416": lambda image: image.resize((416, 416)),
    "brightness 1.2": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "brightness 0.85": lambda image: ImageEnhance.Brightness(image).enhance(0.85),
    "gamma 0.8": lambda image: image.point(lambda level: round(255 * (level / 255) ** 0.8)),
    "saturation 1.2": lambda image: ImageEnhance.Color(image).enhance(1.2),
    "noise, sigma 8": lambda image: _add_noise(image, 8),
    "blur, radius 1 px": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "greyscale": lambda image: image.convert("L").convert("RGB"),
    "crop 2% from four sides": lambda image: _crop_margins(image, 0.02, 0.02, 0.02, 0.02),
    "crop 4% from two sides": lambda image: _crop_margins(image, 0.04, 0.04, 0, 0),
}
