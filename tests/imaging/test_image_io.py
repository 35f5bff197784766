import pickle
import struct
import zlib
from io import BytesIO

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageOps

from synth.imaging import image_io
from synth.imaging.image_io import (
    ImageReadError,
    encode_image,
    encode_png,
    read_depth_map,
    read_header,
    read_image,
    read_pixels,
)
from synth.utils.errors import SynthError


def create_gradient(max_value=255, channel_count=3):
    """Return a 64x48 image whose channels differ and whose maximum is `max_value`."""
    ramp = np.linspace(0, max_value, 48 * 64).reshape(48, 64)
    values = np.dstack([ramp, ramp[::-1] / 2, ramp / 4]) if channel_count == 3 else ramp
    return np.rint(values).astype(np.uint8 if max_value == 255 else np.uint16)


def write_16_bit(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), values[..., ::-1] if values.ndim == 3 else values)
    return path


def create_png_chunk(chunk_type, data):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".jfif", ".ppm", ".webp", ".bmp", ".tif"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_read_image_decodes_each_format_upright(tmp_path, suffix, orientation):
    pillow_heif.register_heif_opener()
    image, path = Image.fromarray(create_gradient()), tmp_path / f"image{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif.tobytes())
    is_rotated = orientation == 6 and suffix not in (".ppm", ".bmp")
    expected = np.rot90(image, -1 if is_rotated else 0)
    assert read_header(path).size_wh == expected.shape[1::-1]
    assert np.abs(read_pixels(path).astype(int) - expected).mean() < 3


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("max_value", [255, 65535])
def test_read_image_applies_each_exif_orientation(tmp_path, suffix, orientation, max_value):
    values, path = create_gradient(max_value, 1), tmp_path / f"image{suffix}"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(values).save(path, exif=exif)
    expected = Image.fromarray((values >> (max_value.bit_length() - 8)).astype(np.uint8))
    expected.info["exif"] = exif.tobytes()
    expected = ImageOps.exif_transpose(expected)
    assert read_header(path).size_wh == expected.size
    assert np.array_equal(read_pixels(path)[..., 0], expected)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, ".png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((mode, ".jpg") for mode in ("L", "RGB", "CMYK")),
    ],
)
def test_read_pixels_equals_read_image_in_each_mode(tmp_path, mode, suffix):
    path = tmp_path / f"image{suffix}"
    image = Image.fromarray(create_gradient()).convert(mode)
    if mode.endswith("A"):
        image.putalpha(7)
    image.save(path)
    assert np.array_equal(read_pixels(path), read_image(path).image)
    assert np.array_equal(read_pixels(path), Image.open(path).convert("RGB"))
    assert read_header(path).is_portable == (mode in ("L", "RGB"))


@pytest.mark.parametrize("read", [read_image, read_pixels, read_depth_map])
@pytest.mark.parametrize("defect", ["missing", "empty", "text", "png", "jpeg"])
def test_reader_with_unreadable_file_raises_image_read_error(tmp_path, read, defect):
    path = tmp_path / "image.png"
    if defect in ("png", "jpeg"):
        path.write_bytes(encode_image(create_gradient(), defect)[:-200])
    elif defect != "missing":
        path.write_text("text" if defect == "text" else "")
    with pytest.raises(ImageReadError, match=r"image\.png is not a readable image") as caught:
        read(path)
    assert pickle.loads(pickle.dumps(caught.value)).reason == caught.value.reason


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 60_000])
def test_read_image_over_pixel_limit_is_rejected_from_header(tmp_path, side):
    content = encode_png(create_gradient())
    header = create_png_chunk(b"IHDR", struct.pack(">IIBB3x", side, side, 8, 2))
    with pytest.raises(ImageReadError, match="limit of 250 megapixels"):
        read_image(tmp_path / "image.png", content=content[:8] + header + content[33:])


def test_read_image_decodes_200_megapixels_at_reduced_size(tmp_path):
    file = BytesIO()
    Image.new("L", (16320, 12240), 90).save(file, "JPEG")
    decoded = read_image(tmp_path / "photo.jpg", 480, content=file.getvalue())
    assert decoded.header.size_wh == (16320, 12240)
    assert 480 <= decoded.image.height < 960


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_read_image_scales_by_inferred_bit_depth(
    tmp_path, caplog, suffix, channel_count, bit_depth
):
    values = create_gradient(int(0.9 * 2**bit_depth), channel_count)
    pixels = read_pixels(write_16_bit(tmp_path / f"image{suffix}", values))
    assert (pixels == np.atleast_3d(values >> (bit_depth - 8))).all()
    assert f"as {bit_depth}-bit" in caplog.text


@pytest.mark.parametrize(
    ("dark_name", "bright_name"),
    [
        ("dark.png", "bright.png"),
        ("images/val/dark.png", "images/train/bright.png"),
        ("valid/images/dark.png", "train/images/bright.png"),
        ("val/dark.png", "train/bright.png"),
    ],
)
def test_dark_image_uses_bit_depth_of_its_set(tmp_path, dark_name, bright_name):
    dark_path = write_16_bit(tmp_path / dark_name, create_gradient(800, 1))
    write_16_bit(tmp_path / bright_name, create_gradient(4000, 1))
    write_16_bit(dark_path.with_name("0_depth.png"), create_gradient(60_000, 1))
    assert read_pixels(dark_path).max() == 800 >> 4


def test_images_of_different_sizes_and_suffixes_share_bit_depth(tmp_path):
    write_16_bit(tmp_path / "bright.png", create_gradient(4000, 1))
    for name, row_count in (("crop.png", 40), ("crop.tif", 30)):
        path = write_16_bit(tmp_path / name, create_gradient(800, 1)[-row_count:])
        assert read_pixels(path).max() == 800 >> 4


def test_hot_pixel_saturates_without_raising_bit_depth(tmp_path, caplog):
    values = create_gradient(4000, 1)
    paths = [write_16_bit(tmp_path / "normal.png", values)]
    values[0, 0] = 65535
    paths.append(write_16_bit(tmp_path / "hot.png", values))
    assert [read_pixels(path)[-1, -1, 0] for path in paths] == [4000 >> 4] * 2
    assert read_pixels(paths[1])[0, 0, 0] == 255 and "exceed" not in caplog.text


def test_bit_depth_inference_decodes_bounded_sample_once(tmp_path, monkeypatch):
    content = encode_png(create_gradient(800, 1))
    for index in range(600):
        (tmp_path / f"{index:03}.png").write_bytes(content)
    noise = np.random.default_rng(0).integers(4096, size=(48, 64), dtype=np.uint16)
    write_16_bit(tmp_path / "001.png", noise)
    sampled_paths = []
    read_sample = image_io._read_16_bit_sample
    monkeypatch.setattr(
        image_io,
        "_read_16_bit_sample",
        lambda path: sampled_paths.append(path) or read_sample(path),
    )
    assert {read_pixels(tmp_path / name).max() for name in ("000.png", "599.png")} == {800 >> 4}
    assert len(sampled_paths) <= 256


def test_dark_left_justified_data_is_read_as_16_bit(tmp_path):
    path = write_16_bit(tmp_path / "image.png", create_gradient(800, 1) << 4)
    assert read_pixels(path).max() == 800 >> 4


@pytest.mark.parametrize("shift", [0, 4])
def test_png_sbit_gives_bit_depth_in_either_justification(tmp_path, shift):
    content = encode_png(create_gradient(200, 1) << shift)
    content = content[:33] + create_png_chunk(b"sBIT", b"\x0c") + content[33:]
    assert read_pixels(tmp_path / "image.png", content=content).max() == 200 >> 4


@pytest.mark.parametrize(("max_value", "expected"), [(4095, 50), (1000, 204)])
def test_pgm_maxval_gives_full_scale(tmp_path, max_value, expected):
    header = f"P5\n# camera 7\n64 48\n{max_value}\n".encode()
    content = header + create_gradient(800, 1).astype(">u2").tobytes()
    assert read_pixels(tmp_path / "image.pgm", content=content).max() == expected


def test_tiff_max_sample_value_gives_full_scale(tmp_path):
    Image.fromarray(create_gradient(800, 1)).save(tmp_path / "image.tif", tiffinfo={281: 4095})
    assert read_pixels(tmp_path / "image.tif").max() == 800 >> 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_bit_depth_file_overrides_inference(tmp_path, encoding):
    path = write_16_bit(tmp_path / "images/train/image.png", create_gradient(800, 1))
    (tmp_path / ".bit-depth").write_text("14\n", encoding)
    assert read_pixels(path).max() == 800 >> 6
    (tmp_path / ".bit-depth").write_text("twelve", encoding)
    with pytest.raises(SynthError, match="from 8 to 16, got 'twelve'"):
        read_pixels(path)


def test_read_depth_map_returns_unscaled_values(tmp_path):
    values = create_gradient(4000, 1)
    assert np.array_equal(read_depth_map(write_16_bit(tmp_path / "0.png", values)), values)


def test_read_image_with_deep_monochrome_heif_is_not_saturated(tmp_path):
    pillow_heif.register_heif_opener()
    Image.new("I;16", (64, 48), 30_000).save(tmp_path / "image.heic")
    assert read_pixels(tmp_path / "image.heic").mean() == pytest.approx(30_000 >> 8, abs=2)


def test_packed_tiff_gives_bit_depth(tmp_path, caplog):
    data = bytes.fromhex("".join(f"{value:03x}" for value in create_gradient(800, 1).ravel()))
    tags = {256: 64, 257: 48, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 48, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    content = b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory
    assert read_pixels(tmp_path / "image.tif", content=content).max() == 800 >> 4
    assert "as 12-bit" in caplog.text
