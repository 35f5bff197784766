import json

import cv2
import numpy as np
import pytest

from synth import SynthError
from synth.core.geometry import make_euler_rotation, make_translation
from synth.imaging.calibration_io import read_calibration
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides, load_scene
from synth.utils.progress import NULL_PROGRESS
from tests.support import write_scene

MATRIX = np.array([[612.5, 0, 318.25], [0, 610.0, 243.5], [0, 0, 1]])
DISTORTION = (-0.21, 0.08, 0.001, -5e-05, 0.01)
ROS = """image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [612.5  ,   0.     , 318.25,
           0.     , 610. , 243.5,
           0.     ,   0.     ,   1.     ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.210000, 0.080000, 0.001000, -5e-05, 0.010000]
projection_matrix:
  rows: 3
  cols: 4
  data: [580, 0, 317, 0, 0, 590, 244, 0, 0, 0, 1, 0]
"""
TOPIC = f"""header:
  frame_id: "camera"
height: 480
width: 640
distortion_model: "plumb_bob"
D: {list(DISTORTION)}
K: {MATRIX.ravel().tolist()}
roi:
  height: 0
  width: 0
---
header:
"""
SCRIPT = json.dumps(
    {"mtx": MATRIX.tolist(), "dist": [DISTORTION], "image_size": [640, 480]}, indent="\t"
)


def write_opencv_file(path, **extra):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.writeComment("flags: +fix_k4")
    storage.write("camera_matrix", MATRIX)
    storage.write("distortion_coefficients", np.array([*DISTORTION, *[0] * 9]))
    for key, value in extra.items():
        storage.write(key, value)
    storage.release()
    return path


def assert_expected_calibration(path):
    calibration = read_calibration(path)
    assert calibration.intrinsics == (612.5, 610, 318.25, 243.5)
    assert (calibration.resolution, calibration.distortion) == ((640, 480), DISTORTION)


def write_camera_scene(directory, **camera):
    return write_scene(directory, [{"class": "a", "box": (1, 1, 1)}], camera=camera)


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_read_calibration_of_opencv_file_returns_its_values(tmp_path, suffix):
    assert_expected_calibration(write_opencv_file(tmp_path / f"camera.{suffix}"))


@pytest.mark.parametrize("text", [ROS, TOPIC, SCRIPT], ids=["ros", "topic", "script"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_calibration_in_any_encoding_returns_same_values(tmp_path, text, encoding):
    (tmp_path / "kamera ü.txt").write_text(text, encoding, newline="\r\n")
    assert_expected_calibration(tmp_path / "kamera ü.txt")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 3x3"),
        (ROS[:140], "not valid YAML or JSON at line 8"),
        ("<opencv_storage><a>", "not valid"),
        (ROS.replace("plumb_bob", "equidistant"), "fisheye"),
        (ROS.replace("612.5", "0"), "uncalibrated"),
        (ROS.replace("612.5", ".Nan"), "non-numeric"),
        (ROS.replace("distortion_coefficients", "left_dist_coefs"), "should be named"),
        (ROS.replace("0.010000", "0, 0, 0, 0, 0.1, 0, 0, 0"), "thin-prism"),
        (json.dumps({"K": MATRIX.T.tolist()}), "transposed"),
        (ROS + "cam_from_world: [1, 2]", "4x4"),
        (ROS + "synth_format_version: 2", "newer synth"),
        (json.dumps({"K": MATRIX.tolist()}), "does not state its image size"),
        (ROS.replace("640", "200"), "principal point"),
    ],
    ids=lambda value: value[:16],
)
def test_load_scene_with_invalid_calibration_reports_cause(tmp_path, text, message):
    (tmp_path / "camera.yaml").write_text(text)
    with pytest.raises(SynthError, match=rf"line \d+: camera.calibration.*{message}"):
        load_scene(write_camera_scene(tmp_path, calibration="camera.yaml"))


def test_run_id_is_independent_of_calibration_source(tmp_path):
    def compute_run_id(**camera):
        return (
            RenderJob(write_camera_scene(tmp_path, **camera), Overrides(), NULL_PROGRESS)
            .build_manifest(None)
            .run_id
        )

    (tmp_path / "ros").mkdir()
    (tmp_path / "ros/ost.yaml").write_text(ROS)
    write_opencv_file(tmp_path / "a.xml")
    lens = {"fx": 612.5, "fy": 610, "cx": 318.25, "cy": 243.5}
    inline_run_id = compute_run_id(intrinsics=lens, effects={"distortion": list(DISTORTION)})
    assert (
        compute_run_id(calibration="a.xml")
        == compute_run_id(calibration="ros\\ost.yaml")
        == inline_run_id
    )
    assert compute_run_id(calibration="a.xml", effects={"distortion": False}) == compute_run_id(
        intrinsics=lens
    )
    assert compute_run_id(intrinsics=lens) != inline_run_id


def test_load_scene_scales_calibration_only_at_same_aspect_ratio(tmp_path):
    write_opencv_file(tmp_path / "a.yml")
    camera = load_scene(
        write_camera_scene(tmp_path, calibration="a.yml", resolution=[320, 240])
    ).camera
    assert (camera.pinhole.fx, camera.pinhole.cx) == (306.25, 158.875)
    with pytest.raises(SynthError, match="another aspect ratio"):
        load_scene(write_camera_scene(tmp_path, calibration="a.yml", resolution=[320, 180]))
    with pytest.raises(SynthError, match="has no 'cam_from_world'"):
        load_scene(write_camera_scene(tmp_path, calibration="a.yml", pose="calibration"))


@pytest.mark.parametrize("angles", [(180, 0, 30), (-130, 12, 200), (-90, 0, 0), (-60, 5, 0)])
def test_load_scene_with_calibrated_pose_reproduces_it(tmp_path, angles):
    pose = make_translation([0.1, -0.4, 0.6]) @ make_euler_rotation(np.radians(angles))
    write_opencv_file(tmp_path / "a.yml", cam_from_world=np.linalg.inv(pose))
    camera = load_scene(
        write_camera_scene(tmp_path, calibration="a.yml", pose="calibration")
    ).camera
    assert camera.compute_fixed_pose(np.array(camera.look_at)) == pytest.approx(pose, abs=1e-6)


LENS_TEXT = f"image_size: [640, 480]\ncamera_matrix: {MATRIX.tolist()}\n"
NAMED = "k1: -0.21, k2: 0.08, p1: 0.001, p2: -5e-05, k3: 0.01"


def read_text_as_calibration(directory, text):
    (directory / "camera.yaml").write_text(text)
    return read_calibration(directory / "camera.yaml")


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{key}: {list(DISTORTION)}"
            for key in ("dist_matrix", "distortion_parameters", "distCoefficients", "kc")
        ),
        NAMED.replace(", ", "\n"),
        f"distortion: {{model: brown_conrady, {NAMED}}}",
        f"D: []\ndist: {list(DISTORTION)}",
        f"D: {list(DISTORTION)}\nfisheye_model: 0\nfix_k2: 1",
        f"D: {list(DISTORTION)}\ncamera_name: fisheye\nboard: {{model: charuco}}",
        *(
            f"D: {list(DISTORTION)}\n{hardware}"
            for hardware in (
                "sensor: OmniVision OV9281",
                "camera: OmniVision OV5647",
                "camera_type: usb",
                "lens_type: C-mount 8mm",
                "camera_model: Logitech C920",
                "model: acA1920",
                "roi: {x: 3, y: 5, w: 630, h: 470}",
            )
        ),
        f"D: {list(DISTORTION)}\nroi: [3, 5, 630, 470]",
        f"D: {list(DISTORTION)}\n---\nheader: [truncated",
    ],
)
def test_calibration_with_other_distortion_keys_is_read(tmp_path, text):
    read_text_as_calibration(tmp_path, LENS_TEXT + text)
    assert_expected_calibration(tmp_path / "camera.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "distance_mm: 400\nrotation: [0.5, 0.5, 0.5, 0.5]\nper_view_errors: [1, 1, 1, 1, 1]",
        "distortion_model: Inverse Brown Conrady\nD: [0, 0, 0, 0, 0]",
        "coeffs: [0, 0, 0, 0, 0]",
        "tvec: [0.1, 0.2, 0.5]\npixel_size: [0.003, 0.003]\npattern: [9, 6]",
    ],
)
def test_calibration_without_distortion_is_read_as_pinhole(tmp_path, text):
    assert read_text_as_calibration(tmp_path, LENS_TEXT + text).distortion is None


def test_calibration_with_four_coefficients_and_pinhole_model_is_read(tmp_path):
    text = LENS_TEXT + "distortion_model: plumb_bob\nD: [-0.2, 0.1, 0.001, 0.002]"
    assert read_text_as_calibration(tmp_path, text).distortion == (-0.2, 0.1, 0.001, 0.002, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("camera_model: fisheye\nD: [-0.03, 0.01, 0.02, -0.01]", "camera_model: fisheye"),
        ("model_type: KANNALA_BRANDT", "KANNALA_BRANDT' is a fisheye"),
        ("Camera.type: KannalaBrandt8", "fisheye"),
        ("is_fisheye: true", "fisheye"),
        ("calibrated_with: OPENCV_FISHEYE", "fisheye"),
        ("distortion: {type: division, data: [0.1]}", "type: division"),
        ("distortion_model: Mei\nD: [0.88]", "distortion_model: Mei"),
        ("lens_model: custom", "lens_model: custom"),
        ("camera_model: omni", "camera_model: omni"),
        ("camera_model: THIN_PRISM", "camera_model: THIN_PRISM"),
        ("distortion: {model: custom}", "model: custom"),
        ("dc: [0.12, -1.1, 0.001, 0.002, 2.9]", "'dc'"),
        ("dc: [14.2, -60.5, 0.001, 0.002, 70.1, 13.9, -59.3, 68.8]", "'dc'"),
        ("dc: [-0.3, 0.1]", "'dc'"),
        ("xi: 0.9", "'xi'"),
        ("D: [-0.03, 0.01, 0.02, -0.01]", "'D' has four coefficients"),
        ("k1: 0.1\nk2: 0.1\nk3: 0.1\nk4: 0.1", "fisheye"),
        ("distortion_model: Inverse Brown Conrady\nD: [0.1, 0, 0, 0, 0]", "RealSense"),
        ("RadialDistortion: [-0.3, 0.1]", "'RadialDistortion'"),
        ("k1: -0.3\ntangential: [0.01, 0.01]", "'tangential'"),
        ("lens: {k1: -0.3}", "'k1'"),
        ("verzeichnung: [-0.3, 0.1, 0, 0, 0]", "'verzeichnung'"),
        ("distortion: {a: 0.1}", "'distortion'"),
        ("D: [0, 0, 0, 0, 0]\ndist: [0.1, 0, 0, 0, 0]", "'D' and 'dist'"),
        ("D: [0, 0, 0, 0, 0]\nD: [0.1, 0, 0, 0, 0]", "'D' appears twice"),
        ("roi: {x_offset: 400, y_offset: 0, width: 320, height: 240}", "does not fit"),
        ("roi: {x: 10, y: 0, width: 320, height: 240}", "'roi' has 'x'"),
        ("binning_x: -2", "'binning_x'"),
        ("width: 480\nheight: 640", "width first"),
    ],
)
def test_calibration_with_unsupported_lens_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(SynthError, match=rf"camera\.yaml.*{message}"):
        read_text_as_calibration(tmp_path, LENS_TEXT + text)


@pytest.mark.parametrize("binning", [0, 1, 2, 4])
@pytest.mark.parametrize("roi", [(0, 0, 0, 0), (160, 80, 320, 240)])
def test_calibration_with_roi_and_binning_projects_into_delivered_image(tmp_path, roi, binning):
    x, y, width, height = roi
    text = LENS_TEXT + (
        f"D: {list(DISTORTION)}\nbinning_x: {binning}\nbinning_y: {binning}\n"
        f"roi: {{x_offset: {x}, y_offset: {y}, width: {width}, height: {height}}}"
    )
    calibration = read_text_as_calibration(tmp_path, text)
    scale = max(binning, 1)
    assert calibration.resolution == ((width or 640) // scale, (height or 480) // scale)
    points = np.random.default_rng(0).uniform([-0.1, -0.1, 1], [0.1, 0.1, 2], (20, 3))
    sensor_xy, _ = cv2.projectPoints(points, np.zeros(3), np.zeros(3), MATRIX, np.array(DISTORTION))
    expected_xy = (sensor_xy[:, 0] + 0.5 - (x, y)) / scale
    assert calibration.create_lens(calibration.resolution).project(points) == pytest.approx(
        expected_xy
    )


def test_calibration_without_size_refuses_image_that_excludes_principal_point(tmp_path):
    calibration = read_text_as_calibration(tmp_path, f"K: {MATRIX.tolist()}")
    with pytest.raises(SynthError, match="principal point"):
        calibration.create_lens((160, 120))
