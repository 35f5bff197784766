"""Labels stay aligned with their objects under every geometric transform."""

import cv2
import numpy as np
import pytest

from augment import CroppedMask, Label, load_recipe
from augment.label_tracking import occlude_label
from augment.labels import clip_polygon, compute_bounding_box, get_box_corners, get_box_half_planes

# isort: split
import albumentations as A

SIZE_WH = 160, 120
L_POLYGON = np.array([(30, 20), (90, 20), (90, 40), (50, 40), (50, 80), (30, 80)], float)
KEYPOINT_XY = 120.5, 90.5
REFLECT = {"border_mode": cv2.BORDER_REFLECT_101}

pytestmark = pytest.mark.filterwarnings("ignore:.*(is an alias|is a special case)")

PROJECTIVE_TRANSFORMS = [
    A.HorizontalFlip(),
    A.VerticalFlip(),
    A.Transpose(),
    A.D4(),
    A.SquareSymmetry(),
    A.RandomRotate90(),
    A.TimeReverse(),
    A.Resize(97, 211),
    A.RandomScale(0.4),
    A.LongestMaxSize(300),
    A.SmallestMaxSize(90),
    A.CenterCrop(80, 100),
    A.Crop(35, 10, 140, 100),
    A.RandomCrop(150, 130, pad_if_needed=True),
    A.RandomCropFromBorders(),
    A.RandomResizedCrop((100, 100), (0.5, 1)),
    A.RandomSizedCrop((80, 110), (128, 128)),
    A.BBoxSafeRandomCrop(),
    A.RandomSizedBBoxSafeCrop(100, 140),
    A.AtLeastOneBBoxRandomCrop(90, 90),
    A.CropNonEmptyMaskIfExists(90, 90),
    A.CropAndPad(px=(-35, 20)),
    A.CropAndPad(percent=(-0.2, 0.2), keep_size=False),
    A.Pad((3, 9, 20, 1)),
    A.PadIfNeeded(200, 200, position="random"),
    A.Rotate(),
    A.Rotate(20, crop_border=True),
    A.SafeRotate(),
    A.ShiftScaleRotate(),
    A.Affine(scale=(0.6, 1.6), translate_percent=(-0.2, 0.2)),
    A.Affine(rotate=(-90, 90), shear=(-10, 10), fit_output=True),
    A.Perspective(),
    A.Perspective(keep_size=False, fit_output=True),
    A.Sequential([A.CenterCrop(70, 70), A.Pad(30), A.Rotate(p=1), A.Resize(200, 200)]),
    A.OneOf([A.Rotate(), A.HorizontalFlip()]),
]
NON_PROJECTIVE_TRANSFORMS = [
    A.ElasticTransform(alpha=200, sigma=12),
    A.GridDistortion(),
    A.OpticalDistortion((-0.4, 0.4)),
    A.ThinPlateSpline((0.05, 0.1)),
    A.GridElasticDeform((4, 4), 6),
    A.RandomGridShuffle(),
    A.Affine(scale=0.5, rotate=(-30, 30), **REFLECT),
    A.PadIfNeeded(300, 300, **REFLECT),
    A.CropAndPad(px=60, border_mode=cv2.BORDER_WRAP),
    A.CoarseDropout((3, 6), (0.2, 0.3), (0.2, 0.3)),
    A.ConstrainedCoarseDropout((1, 2), (0.3, 0.4), (0.3, 0.4), bbox_labels=[0]),
    A.GridDropout(),
    A.Erasing(),
    A.XYMasking((1, 2), (1, 2), (10, 20), (10, 20)),
    A.MaskDropout(),
    A.Sequential([A.Rotate(30, p=1), A.GridDistortion(p=1), A.CoarseDropout(p=1), A.D4()]),
]


def draw_image():
    """Return an image of a red L shape, with a green dot at its keypoint."""
    image = np.zeros((*SIZE_WH[::-1], 3), np.uint8)
    image[20:40, 30:90, 0] = image[20:80, 30:50, 0] = image[88:93, 118:123, 1] = 255
    return image


def apply_transform(transform, label, seed, image=None):
    transform.p = 1
    image = draw_image() if image is None else image
    return load_recipe(A.Compose([transform]))(image, [label], np.random.default_rng(seed), 0)


def make_mask_label():
    keypoints = np.array([(*KEYPOINT_XY, 2)])
    return Label(
        0,
        compute_bounding_box(L_POLYGON),
        CroppedMask.from_mask(draw_image()[..., 0] > 0),
        keypoints=keypoints,
    )


def is_within_distance(inner, outer, distance_px):
    dilated = cv2.dilate(outer.view(np.uint8), np.ones((2 * distance_px + 1,) * 2, np.uint8))
    return not (inner & (dilated == 0)).any()


def get_class_name(transform):
    return type(transform).__name__


@pytest.mark.parametrize(
    "transform", PROJECTIVE_TRANSFORMS + NON_PROJECTIVE_TRANSFORMS, ids=get_class_name
)
@pytest.mark.parametrize("representation", ["mask", "polygon"])
def test_recipe_any_transform_keeps_shape_on_object(transform, representation):
    label = (
        make_mask_label()
        if representation == "mask"
        else Label(0, compute_bounding_box(L_POLYGON), polygon=L_POLYGON)
    )
    for seed in range(3):
        result = apply_transform(transform, label, seed)
        red = result.image[..., 0]
        label_mask = np.zeros(red.shape, bool)
        for transformed in result.labels:
            label_mask |= transformed.to_cropped_mask(red.shape[::-1]).to_full_mask(red.shape[::-1])
        if (
            representation == "polygon" and transform in NON_PROJECTIVE_TRANSFORMS
        ):  # a polygon has no holes
            assert is_within_distance(red > 200, label_mask, 2)
            continue
        tolerance_px = 1 if representation == "mask" else 2
        assert is_within_distance(red > 200, label_mask, tolerance_px)
        assert representation == "polygon" or is_within_distance(label_mask, red > 50, tolerance_px)


@pytest.mark.parametrize("transform", PROJECTIVE_TRANSFORMS, ids=get_class_name)
def test_recipe_projective_transform_gives_exact_box_and_keypoints(transform):
    for seed in range(3):
        result = apply_transform(transform, make_mask_label(), seed)
        if not result.labels:
            assert result.image[..., 0].max() < 128
            continue
        (transformed,) = result.labels
        assert transformed.box == transformed.mask.box
        expected_box = compute_bounding_box(
            result.warp.transform_points(clip_polygon(L_POLYGON, result.warp.half_planes))
        )
        assert transformed.box == pytest.approx(
            expected_box, abs=1.01 * max(1, result.image.shape[0] / 160)
        )
        green = result.image[..., 1].copy()
        x, y, flag = transformed.keypoints[0]
        if flag and 8 < x < green.shape[1] - 8 and 8 < y < green.shape[0] - 8:
            moments = cv2.moments(green)
            centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
            assert (x, y) == pytest.approx(centre, abs=0.2)


@pytest.mark.parametrize("transform", NON_PROJECTIVE_TRANSFORMS[:5], ids=get_class_name)
def test_recipe_distortion_keeps_keypoint_on_object(transform):
    result = apply_transform(transform, make_mask_label(), 0)
    x, y, flag = result.labels[0].keypoints[0]
    assert flag == 2
    assert result.image[int(y), int(x), 1] > 200


def test_recipe_reflected_border_labels_each_reflection():
    result = apply_transform(A.Pad((160, 0), border_mode=cv2.BORDER_REFLECT), make_mask_label(), 0)
    assert sorted(label.box for label in result.labels) == [
        (70, 20, 130, 80),
        (190, 20, 250, 80),
        (390, 20, 450, 80),
    ]
    assert result.warp is None


@pytest.mark.parametrize("scale", [0.2, 0.5, 1.0])
def test_recipe_one_pixel_line_keeps_its_length(scale):
    line = Label(0, (20, 60, 140, 61), CroppedMask(np.ones((1, 120), bool), 20, 60))
    for seed in range(10):
        result = apply_transform(A.Affine(scale=scale, rotate=(-180, 180)), line, seed)
        expected_box = compute_bounding_box(result.warp.transform_points(get_box_corners(line.box)))
        assert result.labels[0].box == pytest.approx(expected_box, abs=1)
        assert result.labels[0].mask.area > 120 * scale * 0.3


def test_clip_polygon_concave_shape_leaves_no_spike():
    ring = np.array([(-5, -5), (8, -5), (8, -3), (-3, -3), (-3, 4), (2, 4), (2, 6), (-5, 6)], float)
    assert compute_bounding_box(clip_polygon(ring, get_box_half_planes((0, 0, 10, 10)))) == (
        0,
        4,
        2,
        6,
    )


@pytest.mark.parametrize(("left", "is_labelled"), [(60, True), (87, False)])
@pytest.mark.parametrize(
    "label", [make_mask_label(), Label(0, compute_bounding_box(L_POLYGON))], ids=["mask", "box"]
)
def test_recipe_crop_below_min_visible_removes_label(label, left, is_labelled):
    recipe = load_recipe(A.Compose([A.Crop(left, 0, *SIZE_WH)]))
    result = recipe(draw_image(), [label], np.random.default_rng(0))
    assert (len(result.labels), len(result.unlabelled)) == (is_labelled, not is_labelled)


def test_occlude_label_shrinks_visible_box_and_keeps_amodal_box():
    holes = np.zeros(SIZE_WH[::-1], bool)
    holes[:, 70:] = True
    occluded = occlude_label(make_mask_label(), holes)
    assert occluded.box == (30, 20, 70, 80)
    assert occluded.amodal_box == (30, 20, 90, 80)
    assert occluded.retained_fraction == pytest.approx(0.8)
    assert occluded.keypoints[0, 2] == 1
