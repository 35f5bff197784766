"""Synthetic images with the texture of a photo."""

import cv2
import numpy as np
from PIL import Image

SIZE = 320, 240


def place(seed, size=SIZE):
    """Return a smooth random image. Different seeds give unrelated images."""
    rng = np.random.default_rng(seed)
    coarse, fine = (rng.integers(30, 210, (*cells, 3), np.uint8) for cells in ((5, 6), (24, 32)))
    mixed = cv2.addWeighted(cv2.resize(coarse, size), 0.75, cv2.resize(fine, size), 0.25, 0)
    return Image.fromarray(mixed)


def with_part(image, left, top, colour="white", side=14):
    image = image.copy()
    image.paste(colour, (left, top, left + side, top + side))
    return image
