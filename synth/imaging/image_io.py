"""The image decoder and encoders of every command.

A decoded image is upright, 8-bit RGB. Alpha is discarded and an RGB colour profile is not applied,
as in OpenCV, torchvision and the training frameworks that read exported datasets.
"""

import math
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from isal import isal_zlib
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError

from synth.core.geometry import Array, Floats, Pixels
from synth.imaging.bit_depth import RawImage, resolve_max_value, scale_to_8_bits
from synth.utils.errors import SynthError

MAX_PIXEL_COUNT = 250_000_000
SUFFIX_BY_FORMAT = {"png": ".png", "jpeg": ".jpg"}

_LARGE_PIXEL_COUNT = 64_000_000
_HEADER_BYTES = 4096
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_GREY, _PNG_RGB, _PNG_FILTER_UP = 0, 2, 2
_PNG_BIT_DEPTH_OFFSET = 24
_PNM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d+)){3}")  # captures maxval
_TIFF_MAX_SAMPLE_VALUE = 281
_AUTO_ROTATED_FORMATS = ("heif", "tiff")  # their decoders return upright pixels and sizes
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_large_image_lock = threading.Lock()  # one decode at a time, since each takes up to 2 GB

# Pillow's default limit rejects a 200-megapixel photo. `_open_image` enforces MAX_PIXEL_COUNT.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXEL_COUNT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageReadError(SynthError):
    """An image file cannot be opened or decoded. `reason` gives the cause without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} is not a readable image ({self.reason}). Replace or remove it."


@dataclass(frozen=True)
class ImageHeader:
    """The properties of an image file that are known without decoding it."""

    format: str  # Pillow's name in lower case, such as "jpeg", "png" or "heif"
    size_wh: tuple[int, int]  # after the EXIF rotation, as labelling tools show the image
    orientation: int  # the EXIF value: 1 is upright
    is_grey: bool
    is_16_bit: bool
    # Upright 8-bit grey or RGB, in JPEG or PNG: any library decodes the pixels of `read_image`.
    is_portable: bool


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image  # upright RGB, smaller than `header.size_wh` only if `min_side` was given
    header: ImageHeader
    max_value: int  # the stored value that became 255


def read_header(path: Path, *, content: bytes | None = None) -> ImageHeader:
    """Return the header of the file `path`, or of its `content`. Raise `ImageReadError`."""
    with _translate_errors(path), path.open("rb") if content is None else BytesIO(content) as file:
        return _open_image(path, file)[1]


def is_decodable(content: bytes) -> bool:
    """Return whether `content` is a complete image file."""
    with suppress(ImageReadError), _translate_errors(path := Path()):
        _decode_8_bit(path, content, _open_image(path, BytesIO(content))[0], min_side=None)
        return True
    return False


def read_image(
    path: Path, min_side: int | None = None, *, content: bytes | None = None
) -> DecodedImage:
    """Decode an image file to upright 8-bit RGB.

    Args:
        path: The file. Other files in its set determine the bit depth of 16-bit data.
        min_side: Permits faster decoding at a reduced size, with both sides at least this long.
        content: The bytes of `path`, if the caller has already read them.

    Raises:
        ImageReadError: The file is missing, corrupt, not an image, or over `MAX_PIXEL_COUNT`.
    """
    with _translate_errors(path):
        content = path.read_bytes() if content is None else content
        image, header = _open_image(path, BytesIO(content))
        max_value = 255
        is_large = math.prod(image.size) > _LARGE_PIXEL_COUNT
        with _large_image_lock if is_large else nullcontext():
            if header.is_16_bit:
                raw = _decode_16_bit(content, image)
                max_value = resolve_max_value(path, raw, _read_16_bit_sample)
                image = Image.fromarray(scale_to_8_bits(raw.values, max_value))
            else:
                image = _decode_8_bit(path, content, image, min_side)
            image = _convert_to_rgb(image)
            if is_large and min_side and (factor := min(image.size) // min_side) > 1:
                image = image.reduce(factor)
            if header.orientation != 1 and header.format not in _AUTO_ROTATED_FORMATS:
                image = image.transpose(_TRANSPOSE_BY_ORIENTATION[header.orientation])
        return DecodedImage(image, header, max_value)


def read_pixels(path: Path, *, content: bytes | None = None) -> Pixels:
    """Return the full-size pixels of `read_image` as a writable `(height, width, 3)` array."""
    with _translate_errors(path):
        content = path.read_bytes() if content is None else content
        header = read_header(path, content=content)
        # OpenCV decodes into an array, which saves a copy. It prints an error for a truncated PNG.
        if header.is_portable and (header.format == "jpeg" or b"IEND" in content[-64:]):
            flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
            if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), flags)) is not None:
                return np.asarray(pixels, np.uint8)
    return np.array(read_image(path, content=content).image)


def read_depth_map(path: Path, *, content: bytes | None = None) -> Array:
    """Return the stored values of an image file, unscaled. Raise `ImageReadError`."""
    with _translate_errors(path):
        return _decode_unchanged(path.read_bytes() if content is None else content)


def resize_to_array(image: Image.Image, size_wh: tuple[int, int]) -> Pixels:
    return np.asarray(image.resize(size_wh, Image.Resampling.BILINEAR, reducing_gap=2))


def is_blank(image: Image.Image) -> bool:
    """Return whether the whole image is one colour."""
    return all(high - low <= 1 for low, high in np.reshape(image.getextrema(), (-1, 2)))


def encode_image(pixels: Pixels, image_format: str, *, subsample_chroma: bool = False) -> bytes:
    """Encode grey or RGB `pixels` as "png", or as "jpeg" at quality 95."""
    if image_format == "png":
        return encode_png(pixels)
    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
    if subsample_chroma:
        sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    options = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling]
    stored = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    return cv2.imencode(".jpg", stored, options)[1].tobytes()


def encode_depth(depth_m: Floats) -> tuple[bytes, float]:
    """Return a 16-bit PNG, and its quantisation step in metres: the smallest that fits."""
    step_m = float(depth_m.max() or 1) / 65535
    return encode_png(np.rint(depth_m / step_m).astype(np.uint16)), step_m


def encode_png(pixels: Array) -> bytes:
    """Encode 8- or 16-bit grey or RGB. ISA-L deflates several times faster than libpng's zlib."""
    height, width = pixels.shape[:2]
    big_endian = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder(">"))
    rows = big_endian.reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _PNG_FILTER_UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    colour_type = _PNG_RGB if pixels.ndim == 3 else _PNG_GREY
    header = struct.pack(">IIBB3x", width, height, 8 * pixels.itemsize, colour_type)
    parts = [_PNG_SIGNATURE]
    compressed = isal_zlib.compress(filtered.data, 2)
    for chunk_type, data in ((b"IHDR", header), (b"IDAT", compressed), (b"IEND", b"")):
        checksum = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
        parts += [struct.pack(">I", len(data)), chunk_type, data, struct.pack(">I", checksum)]
    return b"".join(parts)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except SynthError, MemoryError:
        raise
    except Exception as error:  # decoders raise many types on corrupt data
        os_reason = error.strerror if isinstance(error, OSError) else None
        reason = os_reason or f"damaged: {' '.join(str(error).split())}"
        raise ImageReadError(path, reason) from None


def _open_image(path: Path, file: IO[bytes]) -> tuple[Image.Image, ImageHeader]:
    """Parse the header of `file`, and return the image, whose pixels are not yet decoded."""
    header_bytes = file.read(_HEADER_BYTES)
    if header_bytes[4:8] == b"ftyp":
        from pillow_heif import register_heif_opener  # loads 28 MB of libraries

        register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    limit = f"over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        raise ImageReadError(path, "not an image" if header_bytes else "an empty file") from None
    except Image.DecompressionBombError:
        raise ImageReadError(path, limit) from None
    width, height = image.size
    if width * height > MAX_PIXEL_COUNT:
        raise ImageReadError(path, f"{width}x{height} pixels, {limit}")

    image_format = "jpeg" if image.format == "MPO" else str(image.format).lower()
    orientation = 1
    if "exif" in image.info or image_format == "tiff":  # otherwise a PNG would be decoded
        with suppress(Exception):  # corrupt EXIF does not affect the pixels
            value = image.info.get("original_orientation")  # pillow-heif resets the EXIF tag
            value = value or image.getexif().get(ExifTags.Base.Orientation)
            orientation = int(value) if value in _TRANSPOSE_BY_ORIENTATION else 1
    if orientation >= 5 and image_format not in _AUTO_ROTATED_FORMATS:
        width, height = height, width
    is_16_bit = _is_16_bit(header_bytes, image)
    is_grey = image.mode in ("1", "L", "LA", "I") or image.mode.startswith("I;16")
    is_portable = (
        image_format in SUFFIX_BY_FORMAT
        and image.mode in ("L", "RGB")
        and orientation == 1
        and not is_16_bit
        and "transparency" not in image.info
    )
    size_wh = width, height
    return image, ImageHeader(image_format, size_wh, orientation, is_grey, is_16_bit, is_portable)


def _parse_pnm_max_value(content: bytes) -> int:
    match = _PNM_HEADER.match(content)
    return int(match[1]) if match else 0


def _get_tiff_bit_count(image: Image.Image) -> int:
    """Return a TIFF's bits per sample, or 0 for another format."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 0
    return int(max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))))


def _is_16_bit(header_bytes: bytes, image: Image.Image) -> bool:
    """Return whether samples are stored as uint16. Pillow's mode is "RGB" for 48-bit colour."""
    if image.format == "PNG":
        return header_bytes[_PNG_BIT_DEPTH_OFFSET] == 16
    if bit_count := _get_tiff_bit_count(image):
        return 8 < bit_count <= 16 and image.mode not in ("I", "F", "CMYK")
    return _parse_pnm_max_value(header_bytes) > 255


def _decode_8_bit(
    path: Path, content: bytes, image: Image.Image, min_side: int | None
) -> Image.Image:
    if image.mode in ("F", "I"):
        raise ImageReadError(path, "32-bit or signed values: save it as unsigned 8- or 16-bit")
    if image.format == "PNG":
        Image.open(BytesIO(content)).verify()  # decoding does not verify the chunks' checksums
    if min_side and image.format in ("JPEG", "MPO"):
        scale = max(1, min(8, min(image.size) // min_side))
        if min(image.size) < 256 * scale:  # padding to a multiple of `scale` would be visible
            scale = min(scale, math.gcd(*image.size, 8))
        image.draft("RGB", (image.width // scale, image.height // scale))
    image.load()
    return image


def _decode_unchanged(content: bytes) -> Array:
    buffer = np.frombuffer(content, np.uint8)
    if not content or (values := cv2.imdecode(buffer, cv2.IMREAD_UNCHANGED)) is None:
        raise ValueError("the pixel data cannot be decoded")
    return values


def _decode_16_bit(content: bytes, image: Image.Image) -> RawImage:
    if image.format == "PNG":
        Image.open(BytesIO(content)).verify()  # OpenCV would print libpng's error
    values = _decode_unchanged(content)
    if values.ndim == 3:  # BGR, BGRA, or grey and alpha
        values = values[..., 2::-1] if values.shape[2] > 2 else values[..., 0]
    if (bit_count := _get_tiff_bit_count(image)) in range(9, 16):
        return RawImage(values >> (16 - bit_count), (1 << bit_count) - 1)  # OpenCV left-justifies
    return RawImage(values, _find_declared_max_value(content, image, values))


def _find_declared_max_value(content: bytes, image: Image.Image, values: Array) -> int | None:
    """Return full scale according to PNG sBIT, TIFF tags or PNM maxval, if they specify it."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        max_value = int(np.max(image.tag_v2.get(_TIFF_MAX_SAMPLE_VALUE, 0)))
        # Some programs store the image's own maximum in this tag.
        return max_value if max_value in (1023, 4095, 16383) and values.max() <= max_value else None
    if image.format != "PNG":
        max_value = _parse_pnm_max_value(content)
        return max_value if max_value < 65535 else None
    chunk = re.search(rb"\0\0\0[\1-\4]sBIT([\10-\20])", content[: content.find(b"IDAT")])
    if not chunk:
        return None
    # The PNG specification left-justifies significant bits, but some cameras do not.
    bit_depth = chunk[1][0]
    padding = values & ((1 << (16 - bit_depth)) - 1)
    is_right_justified = values.max() < 1 << bit_depth and padding.max() > 1
    return (1 << bit_depth) - 1 if is_right_justified else 65535


def _read_16_bit_sample(path: Path) -> RawImage | None:
    with suppress(ImageReadError), _translate_errors(path), path.open("rb") as file:
        image, header = _open_image(path, file)
        if header.is_16_bit:
            return _decode_16_bit(path.read_bytes(), image)
    return None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Return RGB pixels. `info` keeps the ICC profile only if it still describes them."""
    if image.mode == "RGB":
        return image
    if image.mode.startswith("I;16"):  # deep monochrome HEIF, which its decoder left-justifies
        return Image.fromarray(scale_to_8_bits(np.asarray(image), 65535)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):
            source, target = BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    if image.mode not in ("RGBA", "P"):
        image.info.pop("icc_profile", None)
    image.info.pop("transparency", None)
    return image.convert("RGB")
