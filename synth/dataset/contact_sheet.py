"""Contact sheets: a grid of frames with their boxes drawn."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from synth.dataset.records import FrameRecord, Record, get_labelled_boxes
from synth.dataset.store import FrameStore
from synth.imaging.drawing import (
    CaptionedBox,
    draw_boxes,
    get_class_colour,
    render_caption,
    save_image_grid,
)
from synth.imaging.image_io import read_image

SHEET_FILE_NAME = "preview.jpg"
SHEET_FRAME_COUNT = 12
TILE_WIDTH_PX = 640


def draw_tile(
    image: Image.Image, record: FrameRecord | Record, class_names: Sequence[str]
) -> Image.Image:
    """Return `image` resized to `TILE_WIDTH_PX`, with the record's boxes and frame index."""
    scale = TILE_WIDTH_PX / max(image.size)
    tile = image.resize([max(1, round(side * scale)) for side in image.size])
    boxes = [
        CaptionedBox(
            [value * scale for value in box], get_class_colour(class_id), class_names[class_id]
        )
        for class_id, box in get_labelled_boxes(record)
    ]
    draw_boxes(tile, boxes, line_width_px=1)
    caption = render_caption(f"{record['index']:06d}", (255, 255, 255), 11)
    tile.paste(caption, (0, tile.height - caption.height))
    return tile


def save_sheet(tiles: Sequence[Image.Image], path: Path, *, optional: bool = False) -> None:
    """Write `tiles` as a grid, signed so that `synth preview` may replace the file."""
    save_image_grid(tiles, path, command="preview", optional=optional)


def save_store_sheet(store: FrameStore) -> None:
    """Draw a dataset's first frames, as they are on disk, to its `preview.jpg`."""
    tiles = []
    for index in store.manifest.indices[:SHEET_FRAME_COUNT]:
        if record := store.read_verified_record(index):
            image = read_image(store.get_frame_paths(index)["images"]).image
            tiles.append(draw_tile(image, record, store.manifest.classes))
    if tiles:
        save_sheet(tiles, store.directory / SHEET_FILE_NAME, optional=True)
