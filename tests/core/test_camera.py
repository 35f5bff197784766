import cv2
import numpy as np
import pytest

from synth.core.camera import Lens
from synth.core.geometry import Pinhole
from synth.imaging.camera_effects import distort_image, distort_pass

PINHOLE = Pinhole(1001, 667, 820, 790, 480.2, 350.7)
MATRIX = np.array([[820, 0, 480.2], [0, 790, 350.7], [0, 0, 1]])


def iter_random_lenses():
    rng = np.random.default_rng(0)
    for count in (4, 5, 8) * 5:
        low = [-0.3, 0.05, -0.004, -0.004, 0, 0, 0, 0]
        high = [0.3, 0.2, 0.004, 0.004, 0.05, 0.1, 0.02, 0.01]
        yield Lens(PINHOLE, tuple(rng.uniform(low, high)[:count]))


def test_unproject_with_random_distortion_inverts_opencv_projection():
    image_xy = np.mgrid[0:1001:21j, 0:667:21j].reshape(2, -1).T
    for lens in iter_random_lenses():
        rays = lens.unproject(image_xy) * 2.5
        zeros = np.zeros(3)
        opencv_xy = cv2.projectPoints(rays, zeros, zeros, MATRIX, np.array(lens.distortion))[0][
            :, 0
        ]
        assert np.allclose(opencv_xy + 0.5, image_xy, atol=1e-3)
        assert np.allclose(lens.project(rays), image_xy, atol=1e-3)


def test_project_beyond_field_of_view_is_monotonic():
    lens = Lens(PINHOLE, (-0.1, 0, 0, 0, 0))  # OpenCV projects x/z = 3.16 to the centre
    points = np.column_stack([np.linspace(0, 30, 500), np.zeros(500), np.ones(500)])
    assert (np.diff(lens.project(points)[:, 0]) > 0).all()


@pytest.mark.parametrize(
    "distortion", [(-0.25, 0, 0, 0, 0), (0.4, 0, 0.01, -0.01, 0), (0, 0, 0, 0, 0, 0.42, 0, 0)]
)
def test_distort_pass_samples_canvas_at_each_unprojected_pixel(distortion):
    lens = Lens(PINHOLE, distortion)
    canvas = lens.canvas
    assert lens.is_plausible
    assert (
        distort_image(lens, np.full((canvas.height, canvas.width, 3), 255, np.uint8)).min() == 255
    )
    rows, columns = np.mgrid[0:667:9, 0:1001:10].reshape(2, -1)
    expected_xy = canvas.project(lens.unproject(np.column_stack([columns, rows]) + 0.5))
    for axis, ramp in enumerate(np.indices((canvas.height, canvas.width), np.uint16)[::-1]):
        error_px = abs(distort_pass(lens, ramp)[rows, columns] + 0.5 - expected_xy[:, axis])
        assert error_px.max() < 1 and np.quantile(error_px, 0.99) < 0.51


def test_canvas_of_wide_lens_is_at_most_three_times_image_area():
    lens = Lens(Pinhole(640, 480, 300, 300, 319.5, 239.5), (0.1, 0, 0, 0, 0, 0.33, 0, 0))
    assert 2.9 < lens.canvas.width * lens.canvas.height / (640 * 480) <= 3
