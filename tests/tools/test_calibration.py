"""Calibration from synthetic board photos, projected by OpenCV through a known lens."""

import re
import shutil
from functools import cache

import cv2
import numpy as np
import pillow_heif
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import synth
from synth.cli import main
from synth.core.geometry import make_direction, make_look_at_pose
from synth.scene.loader import load_scene
from tests.support import read_label_boxes, render_scene, write_scene

MATRIX = np.array([[560.0, 0, 326], [0, 555, 233], [0, 0, 1]])
DISTORTION = np.array([-0.22, 0.09, 0.001, -0.002, 0])
POSES = [make_look_at_pose([0.05, -0.22, 0.34], [0.01, 0, 0], [0.2, 0, 1])] + [
    make_look_at_pose(
        0.34 * make_direction(45 * index, 58),
        0.07 * make_direction(135 * index + 20, 0),
        [0.1, 1, 0],
    )
    for index in range(8)
]


@cache
def compute_rays():
    pixels = np.mgrid[0:640:0.5, 0:480:0.5].T.reshape(-1, 1, 2) - 0.25
    criteria = (cv2.TERM_CRITERIA_COUNT, 12, 0)
    slopes = cv2.undistortPoints(pixels, MATRIX, DISTORTION, criteria=criteria)
    return slopes.reshape(960, 1280, 2).astype(np.float32)


def render_photo(page, pose):
    """Render `page`, which has 2 px per mm and is centred on the origin."""
    x, y, z = pose[:3, 3]
    table_from_ray = np.array([[-z, 0, x], [0, -z, y], [0, 0, 1]]) @ pose[:3, :3]
    page_from_table = [
        [2000, 0, page.shape[1] / 2 - 0.5],
        [0, -2000, page.shape[0] / 2 - 0.5],
        [0, 0, 1],
    ]
    page_points = cv2.perspectiveTransform(compute_rays(), page_from_table @ table_from_ray)
    projected = cv2.remap(page, page_points, None, cv2.INTER_LINEAR, borderValue=120)
    return Image.fromarray(cv2.GaussianBlur(projected, (0, 0), 1.2)).reduce(2)


def write_photos(directory, page, poses):
    directory.mkdir(exist_ok=True)
    for index, pose in enumerate(poses):
        render_photo(page, pose).save(directory / f"{index}.jpg", quality=90)
    return directory


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with Image.open(synth.calibrate(out=tmp_path_factory.mktemp("page") / "board.png")) as image:
        assert image.info["dpi"][0] == pytest.approx(20 * 25.4, abs=0.1)
        return np.asarray(image.convert("L").reduce(10))


@pytest.fixture(scope="module")
def photos(tmp_path_factory, page):
    return write_photos(tmp_path_factory.mktemp("photos"), page, POSES)


def assert_matches_lens(path):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_READ)
    assert storage.getNode("camera_matrix").mat() == pytest.approx(MATRIX, abs=1.5)
    distortion = storage.getNode("distortion_coefficients").mat().ravel()
    assert distortion[0] == pytest.approx(DISTORTION[0], abs=0.015)


def test_calibrate_without_photos_saves_board_at_true_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Saved board.pdf" in CliRunner().invoke(main, ["calibrate"]).output
    box = re.search(rb"/MediaBox \[(.*?)\]", (tmp_path / "board.pdf").read_bytes())[1]
    assert np.array(box.split(), float) / 72 * 25.4 == pytest.approx([0, 0, 279, 210])
    assert synth.calibrate().name == "board.pdf"
    (tmp_path / "board.pdf").write_text("a circuit board")
    with pytest.raises(synth.SynthError, match="not an unmodified output"):
        synth.calibrate()


def test_calibrate_output_in_scene_reproduces_real_projection(tmp_path, photos):
    result = CliRunner().invoke(main, ["calibrate", str(photos), "--out", str(tmp_path / "a.yaml")])
    assert "over 9 photos" in result.output and "pose: calibration" in result.output
    assert_matches_lens(tmp_path / "a.yaml")
    tile = {"class": "tile", "box": (0.05, 0.05, 1e-5), "position": [0.1, 0.05, 0]}
    camera = {"calibration": "a.yaml", "pose": "calibration", "resolution": [160, 120]}
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [tile], camera=camera))
    face = np.mgrid[0.075:0.125:9j, 0.025:0.075:9j, 0:1].reshape(3, -1).T
    pose = np.linalg.inv(POSES[0])
    projected = (
        cv2.projectPoints(face, pose[:3, :3], pose[:3, 3], MATRIX, DISTORTION)[0][:, 0] + 0.5
    )
    assert box * 4 == pytest.approx([*projected.min(axis=0), *projected.max(axis=0)], abs=0.4)


def test_calibrate_with_rotated_corrupt_and_resized_photos_recovers_lens(tmp_path, photos):
    directory = shutil.copytree(photos, tmp_path / "fotos ü")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(photos / "3.jpg").save(directory / "3.jpg", exif=exif, quality=95)
    Image.open(photos / "4.jpg").resize((800, 600)).save(directory / "larger.jpg")
    Image.new("L", (640, 480)).save(directory / "dark.png")
    (directory / "broken.jpg").write_bytes(b"x")
    result = synth.calibrate(directory, tmp_path / "a.xml", pose=directory / "2.jpg", square=50)
    assert sorted(photo.stem for photo in result.photos) == list("012345678")
    assert_matches_lens(result.file)
    assert result.position_m == pytest.approx(2 * POSES[2][:3, 3], abs=0.003)


def test_calibrate_with_plain_chessboard_recovers_lens(tmp_path):
    squares = np.kron(np.indices((6, 9)).sum(axis=0) % 2, np.full((30, 30), 255))
    page = np.pad(squares, 30, constant_values=255).astype(np.uint8)
    directory = write_photos(tmp_path / "photos", page, POSES)
    result = synth.calibrate(directory, tmp_path / "a.json", chessboard=(8, 5), square=15)
    assert result.lens.pinhole.fx == pytest.approx(560, rel=0.01)
    assert result.position_m[2] == pytest.approx(0.34, abs=0.004)


def test_calibrate_without_board_tilt_raises(tmp_path, page):
    frontal_poses = [
        make_look_at_pose([x, y, 0.4], [x, y, 0], [0, 1, 0])
        for x in (-0.06, 0.06)
        for y in (-0.05, 0.05)
    ]
    with pytest.raises(synth.SynthError, match="tilted"):
        synth.calibrate(write_photos(tmp_path / "photos", page, frontal_poses), tmp_path / "a.yaml")
    assert not (tmp_path / "a.yaml").exists()


def test_calibrate_with_invalid_argument_raises_and_keeps_files(tmp_path, photos):
    (tmp_path / "scene.yaml").write_text("objects: []")
    for arguments, message in [
        ({"out": tmp_path / "scene.yaml"}, "not an unmodified output"),
        ({"out": tmp_path / "a.txt"}, "ends in"),
        ({"square": 0.025}, "millimetres"),
        ({"chessboard": (9, 6)}, "needs --square"),
        ({"pose": "nowhere.jpg"}, "no such photo"),
        ({"photos": photos / "0.jpg"}, "usable in 1 of 1"),
    ]:
        with pytest.raises(synth.SynthError, match=message):
            synth.calibrate(**{"photos": photos, "out": tmp_path / "a.yaml"} | arguments)
    assert (tmp_path / "scene.yaml").read_text() == "objects: []"


@pytest.mark.parametrize("suffix", [".yaml", ".xml", ".json"])
def test_calibrate_replaces_only_unmodified_output(tmp_path, photos, suffix):
    path = tmp_path / f"camera{suffix}"
    photo_paths = sorted(photos.glob("*.jpg"))[:5]
    for _ in range(2):
        synth.calibrate(photo_paths, path)
    box = {"class": "box", "box": (0.05, 0.05, 0.05)}
    scene_path = write_scene(tmp_path, [box], camera={"calibration": path.name})
    assert tuple(load_scene(scene_path).camera.resolution) == (640, 480)
    for text in (path.read_text().replace("640", "641"), "# notes on synth_format_version\n"):
        path.write_text(text)
        with pytest.raises(synth.SynthError, match="not an unmodified output"):
            synth.calibrate(photo_paths, path)
        assert path.read_text() == text


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_calibrate_with_rotated_phone_photo_uses_sensor_orientation(tmp_path, photos, suffix):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated_path = tmp_path / f"8{suffix}"
    Image.open(photos / "8.jpg").save(rotated_path, exif=exif.tobytes(), quality=90)
    photo_paths = [*sorted(photos.glob("[0-7].jpg")), rotated_path]
    assert synth.calibrate(photo_paths, tmp_path / "camera.yaml").photos == photo_paths
    assert_matches_lens(tmp_path / "camera.yaml")
