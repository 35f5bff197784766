import colorsys
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from augment import CroppedMask, Label, RecipeError, load_recipe

# isort: split
import albumentations as A

BOX = 22, 27, 42, 37
MASK_LABEL = Label(0, BOX, CroppedMask(np.ones((10, 20), bool), 22, 27))


def sample_results(recipe, colour, label=MASK_LABEL, count=300):
    loaded_recipe, image = load_recipe(recipe), np.full((64, 64, 3), colour, np.uint8)
    return [loaded_recipe(image, [label], np.random.default_rng(seed)) for seed in range(count)]


def measure_centre_hsv(results):
    means = (result.image[26:38, 26:38].mean(axis=(0, 1)) / 255 for result in results)
    return np.array([colorsys.rgb_to_hsv(*mean) for mean in means])


def test_paper_recipe_spans_exactly_the_ranges_of_table_2():
    results = sample_results("paper", (60, 150, 150))
    hue, saturation, value = measure_centre_hsv(results).T
    sizes = np.array([result.warp.matrix[0, 0] for result in results])
    assert (hue.min(), hue.max()) == pytest.approx((0.4, 0.6), abs=0.006)
    for factors, limit in ((saturation / 0.6, 1.2), (value * 255 / 150, 1.2), (sizes, 1.3)):
        assert (factors.min(), factors.max()) == pytest.approx((1 / limit, limit), abs=0.015)
        assert np.median(factors) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("colour", [(255, 128, 0), (240, 230, 30), (200, 20, 20), (30, 70, 180)])
@pytest.mark.parametrize(("recipe", "max_shift_deg"), [("camera", 7), ("transfer", 10)])
def test_default_recipe_preserves_hue_and_handedness(colour, recipe, max_shift_deg):
    results = sample_results(recipe, colour)
    hue_shift = (
        measure_centre_hsv(results)[:, 0] - colorsys.rgb_to_hsv(*colour)[0] + 0.5
    ) % 1 - 0.5
    assert abs(hue_shift).max() * 360 < max_shift_deg
    assert not any(result.warp.is_reflection for result in results)
    assert all(len(result.labels) == 1 for result in results)


def test_default_recipe_rotates_only_rotatable_labels():
    occluded = Label(
        0, BOX, MASK_LABEL.mask, amodal_polygon=np.array([(9.0, 9), (50, 9), (50, 50)])
    )
    amodal = replace(occluded, use_amodal_box=True)
    for label, is_rotated in (
        (MASK_LABEL, True),
        (occluded, True),
        (amodal, False),
        (Label(0, BOX), False),
    ):
        assert (
            any(result.warp.matrix[0, 1] for result in sample_results("camera", 99, label, 10))
            == is_rotated
        )


def test_recipe_with_seeded_compose_samples_transforms_independently():
    results = sample_results(A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=1), 0, count=40)
    assert len({tuple(np.diag(result.warp.matrix)) for result in results}) == 4


def test_optimised_noise_has_requested_distribution():
    noise = A.Compose([A.GaussNoise((0.05, 0.05), (0.02, 0.02), p=1)])
    values = np.array([result.image for result in sample_results(noise, 100, count=20)], float)
    assert (values.mean(), values.std()) == pytest.approx((105.1, 12.75), abs=0.15)
    for axis in range(4):
        pairs = values.ravel(), np.roll(values, 1, axis).ravel()
        assert abs(np.corrcoef(*pairs)[0, 1]) < 0.02


def test_recipe_after_pickling_gives_same_image():
    recipe = load_recipe()
    expected = sample_results(recipe, 120, count=5)
    for result, unpickled_result in zip(
        expected, sample_results(pickle.loads(pickle.dumps(recipe)), 120, count=5), strict=True
    ):
        assert np.array_equal(result.image, unpickled_result.image)


@pytest.mark.parametrize("data_format", ["yaml", "json"])
@pytest.mark.parametrize("bbox_params", [None, A.BboxParams("coco", ["names"], min_width=15)])
def test_load_recipe_saved_training_pipeline_runs_as_saved(tmp_path, data_format, bbox_params):
    steps = [A.Crop(32, 0, 64, 64), A.ToGray(1, p=1), A.Normalize()]
    A.save(A.Compose(steps, bbox_params=bbox_params), tmp_path / "é.yaml", data_format=data_format)
    (result,) = sample_results(tmp_path / "é.yaml", 77, count=1)
    assert np.array_equal(result.image, np.full((64, 32, 3), 77, np.uint8))
    assert [label.box for label in result.labels] == ([] if bbox_params else [(0, 27, 10, 37)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'transform'"),
        ("a: [", "not valid YAML"),
        ("transform: {__class_fullname__: Blurr}", "Blur exists"),
        ("transform: {__class_fullname__: Mosaic}", "more than one image"),
        ("transform: {__class_fullname__: Blur, p: 7}", "Blur: p: "),
        ("transform: {__class_fullname__: GaussNoise, var_limit: 9, p: 1}", "var_limit"),
        ("transform: {__class_fullname__: OneOf}", "not laid out"),
        ("transform: &a {__class_fullname__: OneOf, transforms: [*a]}", "contains it"),
    ],
)
def test_load_recipe_invalid_file_names_file_and_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RecipeError, match=f"mine.yaml: .*{message}"):
        load_recipe(tmp_path / "mine.yaml")


def test_import_augment_loads_neither_synth_nor_albumentations():
    script = "import sys, augment; assert not {'synth', 'albumentations'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_default_recipe_without_labels_does_not_rotate():
    recipe, image = load_recipe("camera"), np.zeros((32, 32, 3), np.uint8)
    for seed in range(5):
        assert recipe(image, [], np.random.default_rng(seed)).warp.matrix[0, 1] == 0
