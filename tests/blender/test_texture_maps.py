"""`TextureMap.sample`, against SciPy's interpolation."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from synth.core.mesh import TextureMap

SCIPY_MODES = {
    "REPEAT": "grid-wrap",
    "EXTEND": "nearest",
    "MIRROR": "reflect",
    "CLIP": "grid-constant",
}


@pytest.mark.parametrize("is_nearest", [False, True])
@pytest.mark.parametrize("wrap", SCIPY_MODES)
def test_sample_with_random_uvs_matches_scipy(wrap, is_nearest):
    rng = np.random.default_rng(0)
    for _ in range(20):
        height, width = rng.integers(2, 12, 2)
        pixels = rng.integers(0, 256, (height, width), np.uint8)
        uvs = rng.uniform(-2, 3, (200, 2))
        coordinates = [(1 - uvs[:, 1]) * height - 0.5, uvs[:, 0] * width - 0.5]
        expected = map_coordinates(
            pixels / 255, coordinates, order=int(not is_nearest), mode=SCIPY_MODES[wrap]
        )
        texture_map = TextureMap("alpha", "image", 0, wrap=(wrap, wrap), is_nearest=is_nearest)
        assert texture_map.sample(pixels, uvs) == pytest.approx(expected, abs=1e-9)
