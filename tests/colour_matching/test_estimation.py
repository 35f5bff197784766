"""Colour estimation on synthetic photos with known colours."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from synth import SynthError
from synth.colour_matching.estimation import estimate_palette
from synth.colour_matching.samples import find_regions, sample_photos
from synth.core.colour import hsv_to_linear, linear_to_srgb, subtract_hsv
from synth.utils.progress import NULL_PROGRESS

Y, X = (np.indices((90, 120)) - np.array([45, 60])[:, None, None]) / 28
BALL = np.hypot(X, Y) < 1
SHAPES = {
    "ball": BALL,
    "ring": BALL & (np.hypot(X, Y) > 0.75),
    "corner": (np.maximum(abs(X), abs(Y)) < 1) & ((X < -0.7) | (Y > 0.7)),
}
LABEL = f"0 0.5 0.5 {56 / 120} {56 / 90}\n"


def render_photo(hsv, rng, shape="ball", floor=None):
    """Draw a side-lit shape with a highlight and a cast shadow."""
    floor = floor or (rng.uniform(0, 360), rng.uniform(0, 0.6), rng.uniform(0.2, 0.9))
    mask = SHAPES[shape][..., None]
    shadow = np.where(np.roll(mask, (5, 7), (0, 1)), 0.35, 1)
    light = (1 - 0.6 * (X + Y).clip(0, 1))[..., None] * rng.uniform(0.8, 1.2)
    highlight = np.exp(-((X + 0.3) ** 2 + (Y + 0.3) ** 2) / 0.04)[..., None]
    linear = np.where(mask, light * hsv_to_linear(*hsv) + highlight, shadow * hsv_to_linear(*floor))
    srgb = 255 * linear_to_srgb(linear) + rng.normal(0, 2, linear.shape)
    return Image.fromarray(srgb.clip(0, 255).round().astype(np.uint8))


def write_dataset(directory, photos, label=LABEL, **save_options):
    directory.mkdir(exist_ok=True)
    (directory / "classes.txt").write_text("Part")
    for index, image in enumerate(photos):
        image.save(directory / f"{index}.png", **save_options)
        (directory / f"{index}.txt").write_text(label)
    return directory


def measure_palette(photos=None, points=(), crops=()):
    samples = sample_photos(
        find_regions(photos, ["part"], points, crops, NULL_PROGRESS), NULL_PROGRESS
    )
    return estimate_palette([sample.candidates for sample in samples["part"]])


def assert_hsv_close(actual, hsv, hue=3):
    assert (abs(subtract_hsv(np.array(actual), hsv)) <= (hue, 0.05, 0.08)).all(), actual


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("hsv", [(222, 0.8, 0.7), (45, 0.9, 0.9), (130, 0.35, 0.4)])
def test_palette_with_background_highlight_and_shadow_has_object_colour(tmp_path, shape, hsv):
    rng = np.random.default_rng(0)
    photos = [render_photo(hsv, rng, shape, floor=(20, 0.5, 0.6)) for _ in range(3)]
    [actual] = measure_palette(write_dataset(tmp_path, photos)).colours
    assert_hsv_close(actual, hsv)


def test_palette_with_hues_around_zero_has_one_colour(tmp_path):
    rng = np.random.default_rng(1)
    photos = [render_photo((hue, 0.8, 0.7), rng) for hue in np.linspace(-6, 6, 12)]
    actual = measure_palette(write_dataset(tmp_path, photos))
    assert len(actual.colours) == 1 and actual.jitter[0] == pytest.approx(6, abs=1.5)
    assert_hsv_close(actual.colours[0], (0, 0.8, 0.7))


@pytest.mark.parametrize("value", [0.12, 0.5, 0.9])
def test_palette_with_tinted_greys_has_one_colour(tmp_path, value):
    rng = np.random.default_rng(2)
    photos = [render_photo((hue, 0.04, value), rng) for hue in range(0, 360, 40)]
    actual = measure_palette(write_dataset(tmp_path, photos))
    assert len(actual.colours) == 1 and actual.jitter[0] > 60
    assert_hsv_close(actual.colours[0], (0, 0.04, value), hue=180)


def test_palette_with_several_colours_separates_them_and_drops_outlier(tmp_path):
    rng = np.random.default_rng(3)
    colours = [(2, 0.8, 0.7), (28, 0.8, 0.8), (0, 0, 0.85), (0, 0, 0.15)]
    photos = [render_photo(hsv, rng) for index, hsv in enumerate(colours) for _ in range(7 - index)]
    actual = measure_palette(
        write_dataset(tmp_path, [*photos, render_photo((280, 0.8, 0.6), rng)])
    ).colours
    for colour, hsv in zip(actual, colours, strict=True):
        assert_hsv_close(colour, hsv, hue=3 if hsv[1] else 180)


def test_regions_in_exif_rotated_photo_use_upright_coordinates(tmp_path):
    upright = Image.new("RGB", (200, 100), "grey")
    upright.paste((200, 40, 40), (10, 10, 50, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_dataset(tmp_path, [upright.rotate(90, expand=True)], "0 0.15 0.25 0.2 0.3", exif=exif)
    assert measure_palette(tmp_path).colours == [(0, 0.8, 0.78)]
    assert measure_palette(tmp_path / "0.png", points=[("part", (30, 20))]).colours == [
        (0, 0.8, 0.78)
    ]
    with pytest.raises(SynthError, match="200x100"):
        measure_palette(tmp_path / "0.png", points=[("part", (30, 150))])


def test_palette_with_icc_profile_is_converted_to_srgb(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, green = profile.index(b"rXYZ"), profile.index(b"gXYZ")
    struct.pack_into("4s", profile, red, b"gXYZ")  # its first channel is now green
    struct.pack_into("4s", profile, green, b"rXYZ")
    Image.new("RGB", (40, 40), (200, 40, 40)).save(tmp_path / "a.jpg", icc_profile=bytes(profile))
    assert_hsv_close(
        measure_palette(crops=[("part", tmp_path / "a.jpg")]).colours[0], (120, 0.8, 0.78)
    )


@pytest.mark.parametrize("name", ["Part.png", "part (2).png", "part/IMG_7.png"])
def test_find_regions_with_named_crop_matches_class(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    render_photo((300, 0.6, 0.6), np.random.default_rng(4)).crop((28, 13, 92, 77)).save(
        tmp_path / name
    )
    Image.new("RGB", (9, 9), "green").save(tmp_path / "other.png")
    [actual] = measure_palette(tmp_path).colours
    assert_hsv_close(actual, (300, 0.6, 0.6))
