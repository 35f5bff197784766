from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh
from PIL import Image
from skimage.color import rgb2lab
from trimesh.visual.material import PBRMaterial

from synth import SynthError
from synth.cad.model import Model
from synth.core import masks
from synth.core.camera import Camera, CameraEffects
from synth.core.colour import encode_srgb8, hsv_to_linear, linear_to_lab, linear_to_srgb
from synth.core.geometry import Pinhole
from synth.imaging.camera_effects import apply_camera_effects
from synth.sampling.camera import sample_camera_effects
from synth.scene.loader import load_scene
from tests.support import (
    FRONT_CAMERA,
    create_converted_job,
    read_images,
    read_label_boxes,
    read_records,
    render_scene,
    write_scene,
)

PART = "objects: [{class: a, model: a.stl, material: {hsv: any}}]\n"


def make_camera(**effects):
    pinhole = Pinhole(201, 151, 200, 200, 100, 75)
    return Camera(pinhole, np.eye(4), 0.01, 10, None, effects=CameraEffects(**effects))


def apply_effects(linear, **effects):
    linear = np.broadcast_to(np.float32(linear), (151, 201, 3)).copy()
    return apply_camera_effects(
        make_camera(**effects), 0, linear, np.zeros((151, 201), np.uint16), None
    )[0]


def sample_scene_effects(tmp_path, text, frame_count=200):
    (tmp_path / "s.yaml").write_text(text)
    scene = load_scene(tmp_path / "s.yaml")
    return sample_effects(scene, {"a.stl": Model(digest="")}, frame_count)


def sample_effects(scene, models, frame_count=200):
    generators = map(np.random.default_rng, range(frame_count))
    return [sample_camera_effects(scene, models, make_camera(), rng).effects for rng in generators]


def make_square_image():
    linear = np.zeros((151, 201, 1))
    linear[71:80, 96:105] = 1
    return linear


def compute_moments(image):
    actual = cv2.moments(image[..., 1].astype(float))
    spread = np.array([[actual["mu20"], actual["mu11"]], [actual["mu11"], actual["mu02"]]])
    return np.array([actual["m10"], actual["m01"]]) / actual["m00"], spread / actual["m00"]


def test_default_effects_only_encode_srgb():
    linear = np.random.default_rng(0).random((151, 201, 3), np.float32) * 1.2
    assert np.array_equal(apply_effects(linear), encode_srgb8(linear, 0))


@pytest.mark.parametrize(
    ("effects", "spread"),
    [
        ({"defocus_px": 2}, np.eye(2) * 4),
        ({"motion_blur_xy": (12, -6)}, np.outer((12, -6), (12, -6)) / 12),
        ({"motion_blur_xy": (0, 30)}, np.diag([0, 75])),
    ],
)
def test_blur_adds_expected_covariance_and_keeps_centroid(effects, spread):
    centre, actual = compute_moments(apply_effects(make_square_image(), **effects))
    assert centre == pytest.approx([100, 75], abs=0.01)
    assert actual - compute_moments(apply_effects(make_square_image()))[1] == pytest.approx(
        spread, rel=0.05, abs=0.2
    )


def test_sharpening_overshoots_at_edges_only():
    plain, sharp = (
        apply_effects(0.1 + 0.3 * make_square_image()),
        apply_effects(0.1 + 0.3 * make_square_image(), sharpening=1),
    )
    change = (sharp.astype(int) - plain)[75, :, 0]
    assert np.flatnonzero(change).tolist() == [95, 96, 104, 105]
    assert change[95] < -15 and change[96] > 15


def test_noise_has_requested_sigma_and_depends_on_seed():
    first, second = (
        apply_effects(0.2, noise_sigma=5, noise_seed=seed) - apply_effects(0.2).astype(int)
        for seed in (1, 2)
    )
    assert first.std() == pytest.approx(5, rel=0.05) and abs(first.mean()) < 0.1
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05
    assert np.array_equal(
        apply_effects(0.2, noise_sigma=5, noise_seed=1), first + apply_effects(0.2)
    )


def test_white_balance_scales_linear_values():
    expected = 255 * linear_to_srgb(np.array([0.4, 0.2, 0.1]))
    assert apply_effects(0.2, white_balance_ev=(1, 0, -1))[9, 9] == pytest.approx(expected, abs=0.6)


def test_linear_to_lab_matches_scikit_image():
    linear = np.random.default_rng(0).random((200, 3)) ** 3
    assert np.allclose(linear_to_lab(linear), rgb2lab(linear_to_srgb(linear)), atol=0.05)


WHITE_AND_CREAM_HSV = {"white": [0, 0, 0.85], "cream": [40, 0.1, 0.88]}


def write_coloured_box(path, hsv):
    box = trimesh.creation.box()
    material = PBRMaterial(baseColorFactor=[*hsv_to_linear(*hsv), 1.0], metallicFactor=0)
    box.visual = trimesh.visual.TextureVisuals(material=material)
    box.export(path)
    return path.name


@pytest.mark.parametrize("file_classes", [[], ["cream"], ["white", "cream"]], ids=len)
def test_white_balance_with_close_class_colours_keeps_them_separable(tmp_path, file_classes):
    def sample_casts(class_names):
        objects = [
            {"class": class_name, "model": write_coloured_box(tmp_path / f"{name}.glb", hsv)}
            if name in file_classes
            else {"class": class_name, "box": (1, 1, 1), "material": {"hsv": hsv}}
            for class_name, (name, hsv) in zip(
                class_names, WHITE_AND_CREAM_HSV.items(), strict=True
            )
        ]
        camera = {"effects": {"white_balance": [-0.5, 0.5]}}
        job = create_converted_job(write_scene(tmp_path, objects, camera=camera))
        effects = sample_effects(job.scene, job.library.models)
        return np.array([effect.white_balance_ev for effect in effects])

    linear = np.array([hsv_to_linear(*hsv) for hsv in WHITE_AND_CREAM_HSV.values()])
    casts = sample_casts(["white", "cream"])
    observed_lab = linear_to_lab(linear * 2 ** casts[:, None])
    distances = np.linalg.norm(observed_lab[:, :, None] - linear_to_lab(linear), axis=3)
    assert (distances.argmin(axis=2) == [0, 1]).all()
    assert np.ptp(casts[:, 0]) > 0.1
    assert sample_casts(["white", "white"])[:, 0].max() > 0.45


@pytest.mark.parametrize("text", ["environment: plain", "camera: {effects: off}"])
def test_effects_when_off_are_all_disabled(tmp_path, text):
    for effects in sample_scene_effects(tmp_path, PART + text, 20):
        assert effects == CameraEffects(noise_seed=effects.noise_seed)


def test_effects_in_plain_scene_are_only_those_set(tmp_path):
    [effects] = sample_scene_effects(
        tmp_path, PART + "environment: plain\ncamera: {effects: {noise: 3}}", 1
    )
    assert effects == CameraEffects(noise_sigma=3, noise_seed=effects.noise_seed)


def test_disabling_motion_blur_keeps_other_sampled_effects(tmp_path):
    default_effects = sample_scene_effects(tmp_path, PART)
    unblurred_effects = sample_scene_effects(
        tmp_path, PART + "camera: {effects: {motion_blur: Off}}"
    )
    assert [
        replace(effects, motion_blur_xy=(0, 0)) for effects in default_effects
    ] == unblurred_effects
    assert np.mean([any(effects.motion_blur_xy) for effects in default_effects]) == pytest.approx(
        0.25, abs=0.08
    )


def test_defocus_scales_with_resolution(tmp_path):
    small, large = (
        sample_scene_effects(tmp_path, PART + f"camera: {{resolution: [{width}, 100]}}", 1)[0]
        for width in (320, 1920)
    )
    assert large.defocus_px == pytest.approx(6 * small.defocus_px)


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        ("{noice: 1}", "Did you mean 'noise'"),
        ("{defocus: -1}", "defocus: -1 is out of range"),
        ("{distortion: [0.1, 0.2, 0.3]}", "k1, k2, p1, p2"),
        ("{distortion: -3}", "not invertible"),
        ("{distortion: [0, 0, 0.5, 0]}", "not invertible"),
    ],
)
def test_load_scene_with_invalid_effect_reports_cause(tmp_path, effects, message):
    with pytest.raises(SynthError, match=message):
        sample_scene_effects(tmp_path, PART + f"camera: {{effects: {effects}}}")


def test_pixels_mask_depth_and_keypoints_follow_the_distortion(tmp_path):
    distortion = [-0.6, 0.3, 0.005, -0.004, 0.0]
    corner = {"corner": [0.08, -0.1, 0.06]}
    tile = {"class": "tile", "box": (0.16, 1e-4, 0.12), "position": [0.3, 1, 0.2]}
    tile |= {"material": {"hsv": [0, 0, 0]}, "keypoints": corner}
    view = FRONT_CAMERA | {"effects": {"distortion": distortion}}
    dataset_directory = render_scene(tmp_path, [tile], camera=view, depth=True)
    [record], [image], [[(_, box)]] = (
        read_records(dataset_directory),
        read_images(dataset_directory),
        read_label_boxes(dataset_directory),
    )
    assert record["camera"]["distortion"] == distortion

    def project(points):
        matrix, zeros = np.array([[200, 0, 79.5], [0, 200, 59.5], [0, 0, 1]]), np.zeros(3)
        return cv2.projectPoints(points, zeros, zeros, matrix, np.array(distortion))[0][:, 0] + 0.5

    face = project(np.mgrid[0.22:0.38:50j, -0.26:-0.14:50j, 1:2].reshape(3, -1).T)
    expected_box = [*face.min(axis=0), *face.max(axis=0)]
    assert box == pytest.approx(expected_box, abs=0.05) and expected_box[2] < 80 + 200 * 0.38 - 5
    depth = (
        np.asarray(Image.open(dataset_directory / "depth/train/000000.png"))
        * record["depth_step_m"]
    )
    mask = masks.decode_mask(record["instances"][0]["mask"])
    # A black corner would stretch the dark pixels' bounds to the frame's.
    for region in (image[..., 0] < 160, mask, abs(depth - 1) < 1e-3):
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(region, np.uint8))
        assert [x, y, x + width, y + height] == pytest.approx(expected_box, abs=1)
    [(x, y, _)] = record["instances"][0]["keypoints"]
    assert [x, y] == pytest.approx(project(np.array([[0.38, -0.26, 0.9]]))[0], abs=0.01)
