import json

import cv2
import numpy as np
import pytest

import synth
from synth.core.camera import Lens
from synth.core.geometry import Pinhole
from synth.detection.boxes import Detections
from synth.detection.localisation import Locator
from tests.detection.colour_finder import RED, SIZE, command, save_picture, write_run
from tests.detection.position_errors import measure_position_errors_m

BOX = (160, 40, 190, 70)
MATRIX = np.array([[300, 0, 127.5], [0, 300, 95.5], [0, 0, 1]])
LOCATOR = Locator(Lens(Pinhole(*SIZE, 300, 300, 127.5, 95.5), ()))
ROWS, COLUMNS = np.indices(SIZE[::-1]) + 0.5
RADIUS = np.hypot(COLUMNS - 128, ROWS - 96)
SQUARE = (abs(COLUMNS - 128) < 30) & (abs(ROWS - 96) < 30)
TABLE_M = 1 / (1.6 + 0.003 * (ROWS - 96))  # a sloping plane
EXPECTED_XYZ_M = [47 / 600, -41 / 600, 0.5]  # the centre of BOX at a depth of 0.5 m


def write_camera(path, distortion=(0, 0, 0, 0, 0)):
    file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    file.write("image_width", SIZE[0])
    file.write("image_height", SIZE[1])
    file.write("camera_matrix", MATRIX)
    file.write("distortion_coefficients", np.array([distortion], float))
    file.release()
    return path


def detect_positions(*arguments):
    lines = map(json.loads, command("detect", *arguments, "--json").stdout.splitlines())
    return [entry["position"] for line in lines for entry in line["objects"]]


@pytest.mark.parametrize("noise_m", [0, 0.002])
@pytest.mark.parametrize(
    ("part", "height_m", "occluder_mask"),
    [
        pytest.param(SQUARE, 0.02, False, id="block"),
        pytest.param((RADIUS > 20) & (RADIUS < 30), 0.02, False, id="ring"),
        pytest.param(SQUARE & ((COLUMNS < 108) | (ROWS > 116)), 0.02, False, id="bracket"),
        pytest.param(SQUARE & (abs(ROWS - COLUMNS + 32) < 3), 0.02, False, id="rod"),
        pytest.param(SQUARE, 0.02, abs(COLUMNS - 128) < 8, id="block behind a bar"),
        pytest.param(SQUARE, 0, abs(COLUMNS - 128) < 8, id="sticker behind a bar"),
    ],
)
def test_locate_with_hole_or_occluder_at_centre_returns_point_on_part(
    part, height_m, occluder_mask, noise_m
):
    rng = np.random.default_rng(0)
    true_m = TABLE_M - height_m * part - 0.15 * occluder_mask
    depth_m = true_m + rng.normal(0, noise_m, true_m.shape)
    depth_m[(rng.random(true_m.shape) < 0.2) | (RADIUS < 6)] = np.nan
    [position] = LOCATOR.locate(Detections.from_labels([(0, (98, 66, 158, 126))]), depth_m)
    column, row = np.floor(LOCATOR.lens.project(np.array([position.xyz_m]))[0]).astype(int)
    assert (part & ~np.asarray(occluder_mask))[row, column]
    assert position.xyz_m[2] == pytest.approx(true_m[row, column], abs=0.0002 + 1.5 * noise_m)


def test_locate_with_any_box_returns_point_on_surface():
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(-20, np.add(SIZE, 20), (40, 2, 2)), axis=1).clip(0, SIZE)
    boxes = [box for box in corners.reshape(-1, 4) if (box[2:] > box[:2]).all()]
    boxes += [(0, 0, *SIZE), (0, 0, 0.3, 0.3), (255, 0, 256, 192), (7.9, 7.9, 8.1, 8.1)]
    for position in LOCATOR.locate(Detections.from_labels((0, box) for box in boxes), TABLE_M):
        assert position.xyz_m[2] == pytest.approx(TABLE_M[int(position.pixel_xy[1]), 0], abs=1e-4)


def test_locate_without_valid_depth_uses_plane_or_returns_none():
    detections, depth_m = Detections.from_labels([(0, BOX)]), TABLE_M.copy()
    depth_m[40:70, 160:190] = 0
    assert LOCATOR.locate(detections, depth_m) == [None]
    [position] = LOCATOR.locate(detections, depth_m, (0, 0, 2, 1))
    assert (position.measured_by, position.xyz_m) == ("plane", pytest.approx(EXPECTED_XYZ_M))
    assert LOCATOR.locate(detections, plane=(0, 0, 1, -1)) == [None]


def test_locate_on_plane_matches_opencv_projection():
    distortion, rotation, translation = (
        (-0.3, 0.1, 0.002, -0.001, 0),
        np.array([2.4, 0.2, 0.1]),
        [0, 0.1, 0.9],
    )
    pose = np.eye(4)
    pose[:3] = np.column_stack([cv2.Rodrigues(rotation)[0], translation])
    locator = Locator(Lens(LOCATOR.lens.pinhole, distortion), pose)
    [position] = locator.locate(Detections.from_labels([(0, BOX)]), plane=0.03)
    pixel, _ = cv2.projectPoints(
        np.array([position.xyz_m]), rotation, pose[:3, 3], MATRIX, np.array(distortion)
    )
    assert (position.coordinates, position.xyz_m[2]) == ("cell", pytest.approx(0.03))
    assert pixel.ravel() + 0.5 == pytest.approx((175, 55), abs=0.01)


@pytest.mark.parametrize("holes", [False, True])
def test_locate_on_rendered_depth_is_within_5_mm(scara_dataset, holes):
    errors_m = measure_position_errors_m(scara_dataset, holes)
    assert len(errors_m) > 40 and np.mean(errors_m <= 0.005) >= 0.95
    assert np.median(errors_m) < 0.001


def test_detect_on_rendered_dataset_uses_recorded_camera_and_depth_unit(scara_dataset, tmp_path):
    run = write_run(tmp_path, input_wh=(320, 192))
    positions = detect_positions(
        run, scara_dataset, "--depth", scara_dataset / "depth", "--confidence", 0.4
    )
    heights_m = np.array([position["xyz_m"][2] for position in positions if position])
    assert {position["coordinates"] for position in positions if position} == {"cell"}
    assert ((heights_m > 0.814) & (heights_m < 0.85)).sum() >= 5  # the red and blue cubes
    lines = command("detect", run, scara_dataset / "images", "--plane", 0.8).stdout
    assert "0.800) m in cell coordinates, by plane" in lines


@pytest.mark.parametrize(
    ("photo", "file", "value", "depth_option", "arguments"),
    [
        ("a.png", "d.png", np.uint16(500), "d.png", []),
        ("rgb/7.jpg", "depth/7.png", np.uint16(2500), "depth", ["--depth-step", 0.0002]),
        ("rgb/7.png", "depth/7.tiff", np.float32(0.5), ".", []),
        ("color_07.png", "07-Depth.png", np.uint16(500), ".", []),
        ("7.png", "7.npy", np.float64(0.5), ".", []),
    ],
)
def test_detect_with_camera_depth_formats_pairs_and_reads_them(
    run, tmp_path, photo, file, value, depth_option, arguments
):
    photos, camera = tmp_path / "shots", write_camera(tmp_path / "camera.yaml")
    save_picture(photos / photo, (RED, BOX))
    (photos / file).parent.mkdir(exist_ok=True)
    save = np.save if file.endswith(".npy") else cv2.imwrite
    save(str(photos / file), np.full(SIZE[::-1], value))
    [position] = detect_positions(
        run, photos, "--camera", camera, "--depth", photos / depth_option, *arguments
    )
    assert (position["coordinates"], position["measured_by"]) == ("camera", "depth")
    assert position["xyz_m"] == pytest.approx(EXPECTED_XYZ_M, abs=0.003)


@pytest.mark.parametrize(
    ("depth", "options", "message"),
    [
        (np.ones((192, 256, 3), np.uint8), {}, "depth visualisation"),
        (np.ones((96, 128), np.uint16), {}, "align its depth"),
        (np.full((192, 256), 500, np.float32), {}, "--depth-step 0.001"),
        (np.ones((192, 256), np.uint16), {"camera": None}, "intrinsics"),
        (None, {}, "has no depth for"),
        (None, {"depth": None}, "also need --depth"),
        (None, {"depth": None, "plane": 0.8}, "needs the camera's pose"),
        (None, {"depth": None, "plane": (0, 8)}, "decimal points"),
    ],
)
def test_detect_with_invalid_depth_or_calibration_raises(run, tmp_path, depth, options, message):
    (tmp_path / "depth").mkdir()
    if depth is not None:
        np.save(tmp_path / "depth/a.npy", depth)
    defaults = {"camera": write_camera(tmp_path / "camera.yaml"), "depth": tmp_path / "depth"}
    with pytest.raises(synth.SynthError, match=message):
        synth.detect(run, save_picture(tmp_path / "a.png", (RED, BOX)), **defaults | options)
