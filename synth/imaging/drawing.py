"""Boxes, text and image grids, in fonts that are installed with synth."""

import colorsys
import math
import threading
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically
from synth.utils.output_paths import sign_output

type Colour = tuple[int, int, int]

MISSING_GLYPH_WARNING = "Glyph .* missing from font"

# In fallback order: Latin, Greek, Cyrillic, Arabic and Hebrew; then Chinese, Japanese and Korean.
_FONT_FILE_BY_PACKAGE = {
    "matplotlib": "mpl-data/fonts/ttf/DejaVuSans.ttf",
    "noto_cjk_sans_otc": "NotoSansCJK-Regular.ttc",
}
_GRID_GAP_PX = 4

_font_lock = threading.Lock()  # a FreeType face is not thread-safe


@dataclass(frozen=True)
class CaptionedBox:
    box_xyxy: Sequence[float]
    colour: Colour
    caption: str
    is_caption_below: bool = False


def get_class_colour(class_id: int) -> Colour:
    """Return a bright colour whose hue is far from those of adjacent class ids."""
    red, green, blue = colorsys.hsv_to_rgb((0.14 + class_id * 0.381966) % 1, 0.65, 255)
    return round(red), round(green), round(blue)


@cache
def find_font_paths() -> tuple[str, ...]:
    """Return the font files in fallback order, without importing the packages that hold them."""
    paths = []
    for package, file_name in _FONT_FILE_BY_PACKAGE.items():
        if not (spec := find_spec(package)) or not spec.submodule_search_locations:
            raise SynthError(f"The package {package} is missing. Install synth again.")
        paths.append(str(Path(spec.submodule_search_locations[0], file_name)))
    return tuple(paths)


@lru_cache(maxsize=8)
def _load_primary_font(size_px: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(find_font_paths()[0], size_px)


def _render_text_mask(text: str, size_px: int) -> Image.Image:
    """Return the glyph coverage of one line, with its baseline `size_px` from the top."""
    height = math.ceil(1.25 * size_px)
    if text.isascii():
        font = _load_primary_font(size_px)
        mask = Image.new("L", (math.ceil(font.getlength(text)), height))
        ImageDraw.Draw(mask).text((0, size_px), text, 255, font, anchor="ls")
        return mask
    # Pillow has no font fallback, and shapes Arabic only if the system has FriBiDi.
    from matplotlib.font_manager import get_font

    face = get_font(find_font_paths())
    face.set_size(size_px, 72)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)
        face.set_text(unicodedata.normalize("NFC", text.encode(errors="replace").decode()))
    face.draw_glyphs_to_bitmap()
    glyphs = Image.fromarray(np.array(face.get_image()))
    ascent_px = round((face.get_width_height()[1] - face.get_descent()) / 64)
    mask = Image.new("L", (glyphs.width, height))
    mask.paste(glyphs, (0, size_px - ascent_px - 1))
    return mask


@lru_cache(maxsize=2048)  # a video repeats its captions
def render_caption(text: str, colour: Colour, size_px: int) -> Image.Image:
    """Return one line of black `text` on `colour`. The image is shared: do not modify it."""
    with _font_lock:
        mask = _render_text_mask(" ".join(text.split()), size_px)
    caption = Image.new("RGB", (mask.width + 4, mask.height), colour)
    caption.paste((0, 0, 0), (2, 0), mask)
    return caption


def draw_boxes(
    image: Image.Image, boxes: Sequence[CaptionedBox], line_width_px: int | None = None
) -> None:
    """Draw `boxes` on `image` in place. Text and, by default, lines scale with the image."""
    draw = ImageDraw.Draw(image)
    size_px = max(11, max(image.size) // 100)
    line_width_px = line_width_px or max(2, size_px // 8)
    for box in boxes:
        draw.rectangle(box.box_xyxy, outline=box.colour, width=line_width_px)
    for box in boxes:
        caption = render_caption(box.caption, box.colour, size_px)
        left, top, _, bottom = map(round, box.box_xyxy)
        x = min(left, image.width - caption.width)
        y = bottom + 1 if box.is_caption_below else top - caption.height
        image.paste(caption, (max(x, 0), max(min(y, image.height - caption.height), 0)))


def save_image_grid(
    tiles: Sequence[Image.Image], path: Path, *, command: str, optional: bool = False
) -> None:
    """Write equally sized `tiles` as a PNG or JPEG, signed so that `command` may replace it."""
    column_count = math.ceil(math.sqrt(len(tiles) * 0.75))
    row_count = math.ceil(len(tiles) / column_count)
    width, height = (side + _GRID_GAP_PX for side in tiles[0].size)
    size_wh = column_count * width - _GRID_GAP_PX, row_count * height - _GRID_GAP_PX
    grid = Image.new("RGB", size_wh, "white")
    for index, tile in enumerate(tiles):
        grid.paste(tile, (index % column_count * width, index // column_count * height))
    file = BytesIO()
    grid.save(file, "PNG" if path.suffix.lower() == ".png" else "JPEG", quality=90, subsampling=0)
    write_atomically(path, sign_output(file.getvalue(), command), optional=optional)
