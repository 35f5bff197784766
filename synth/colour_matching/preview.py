"""Renders model thumbnails, and draws the image that compares them with the photos."""

import colorsys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from synth.cad.model import Model
from synth.colour_matching.estimation import Hsv
from synth.colour_matching.samples import TILE_PX
from synth.colour_matching.targets import MaterialTarget
from synth.core import masks
from synth.core.colour import linear_to_lab, srgb_to_linear
from synth.core.geometry import Pixels
from synth.dataset.records import Record
from synth.imaging.drawing import render_caption
from synth.rendering.frame_renderer import FrameRenderer
from synth.rendering.job import RenderJob
from synth.scene.camera_schema import CameraSettings
from synth.scene.loader import Overrides
from synth.scene.schema import Entry, Environment, Material
from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically
from synth.utils.output_paths import sign_output
from synth.utils.progress import NULL_PROGRESS

_RENDER_COUNT = 2
_MAX_VIEW_COUNT = 8
_MIN_VISIBLE_FRACTION = 0.7
_ENTRY_OVERRIDES = {
    "position": ((0, 0),) * 3,
    "rotation": None,
    "slots": None,
    "count": None,
    "chance": 1.0,
    "class_name": "shown",
}
_CAMERA_SETTINGS = {
    "resolution": (TILE_PX, TILE_PX),
    "fov": 30,
    "orbit": {"fill": 0.95, "elevation": (25, 55), "roll": 0, "off_centre": 0},
    "effects": "off",
}

_MULTICOLOUR_VIEW_COUNT = 3
_LAB_WEIGHTS = (0.5, 1, 1)  # shading changes mostly the lightness
_MAX_SAME_COLOUR_DISTANCE = 28  # in weighted CIELAB
_MIN_OTHER_COLOUR_FRACTION = 0.04

_CELL_PX = TILE_PX + 4
_HEADING_HEIGHT_PX = 24
_MIN_CAPTION_WIDTH_PX = 190
_MAX_CAPTION_WIDTH_PX = 600
_FONT_SIZE_PX = 14
_WHITE = (255, 255, 255)


@dataclass(frozen=True)
class ComparisonRow:
    caption: str
    photos: Sequence[Image.Image]
    hsv: Hsv
    renders: Sequence[Image.Image]


def _make_neutral_environment(environment: Environment) -> Environment:
    """Return `environment` without distractors, and with each lighting range at its midpoint."""
    ranges = {key: getattr(environment, key) for key in ("ambient", "lamp_strength", "exposure")}
    midpoints = {key: (sum(bounds) / 2,) * 2 for key, bounds in ranges.items()}
    return environment.model_copy(update=midpoints | {"clutter": (0, 0), "patterns": False})


def _has_one_colour(model: Model) -> bool:
    """Return whether all materials are untextured and equal in colour, as in most CAD exports."""
    pairs = [
        (component, material)
        for component in model.components
        for material in component.mesh.materials
    ]
    colours = {component.material_override.rgb or material.rgb for component, material in pairs}
    return len(colours) == 1 and all(material.is_plain for _, material in pairs)


class ThumbnailRenderer:
    """Renders one entry of a scene at a time, without the other entries."""

    def __init__(self, job: RenderJob, renderer: FrameRenderer) -> None:
        self._job = job
        self._renderer = renderer
        self._scene = job.scene

    def _render_views(
        self, entry: Entry, environment: Environment | None
    ) -> Iterator[tuple[Record, Pixels]]:
        isolated = entry.model_copy(update=_ENTRY_OVERRIDES | {"children": [], "one_of": []})
        camera = CameraSettings.model_validate(_CAMERA_SETTINGS)
        self._job.scene = self._scene.model_copy(
            update={"objects": [isolated], "camera": camera, "environment": environment}
        )
        for index in range(_MAX_VIEW_COUNT):
            record, rendered = self._renderer.render_frame(index)
            yield record, rendered.image

    def is_multicoloured(self, target: MaterialTarget, material: Material) -> bool:
        """Return whether the surfaces that `material` applies to render in several colours."""
        entry = target.get_entry(self._scene).model_copy(update={"material": material})
        coloured_parts = [name for name, part in entry.parts.items() if part.material.hsv]
        if any(entry.parts[name].class_name is None for name in coloured_parts):
            return False  # the scene sets per-part colours, so `material` is for the remainder
        if entry.model and _has_one_colour(self._job.library.models[entry.model_key]):
            return False
        pixels = [np.empty((0, 3))]
        for record, image in islice(self._render_views(entry, None), _MULTICOLOUR_VIEW_COUNT):
            for instance in record["instances"]:
                # A labelled part without a colour inherits `material`, so it is included.
                part_name = instance["entry"].partition(".parts.")[2]
                if instance["mask"] and part_name not in coloured_parts:
                    mask = masks.decode_mask(instance["mask"]).astype(np.uint8)
                    pixels.append(image[cv2.erode(mask, np.ones((3, 3))) > 0] / 255)
        lab = linear_to_lab(srgb_to_linear(np.concatenate(pixels))) * _LAB_WEIGHTS
        if not len(lab):
            return False
        distances = np.linalg.norm(lab - np.median(lab, axis=0), axis=1)
        return bool((distances > _MAX_SAME_COLOUR_DISTANCE).mean() > _MIN_OTHER_COLOUR_FRACTION)

    def render_thumbnails(self, target: MaterialTarget, material: Material) -> list[Image.Image]:
        """Return up to `_RENDER_COUNT` views of `target` with `material`, in the scene's light."""
        entry = target.get_entry(self._scene)
        if target.part:
            part = entry.parts[target.part].model_copy(update={"material": material})
            entry = entry.model_copy(update={"parts": entry.parts | {target.part: part}})
        else:
            entry = entry.model_copy(update={"material": material})
        environment = self._scene.environment
        views = self._render_views(
            entry, _make_neutral_environment(environment) if environment else None
        )
        thumbnails = (
            Image.fromarray(image)
            for record, image in views
            if any(
                instance["visible_fraction"] > _MIN_VISIBLE_FRACTION
                for instance in record["instances"]
            )
        )
        return list(islice(thumbnails, _RENDER_COUNT))


@contextmanager
def open_thumbnail_renderer(temporary_path: Path, scene_path: Path) -> Iterator[ThumbnailRenderer]:
    """Yield a renderer for the scene in `temporary_path`. Errors name `scene_path` instead."""
    try:
        job = RenderJob(temporary_path, Overrides(quality="standard"), NULL_PROGRESS)
        # GPU initialisation takes longer than rendering the thumbnails on the CPU.
        with job.open_renderer("cpu") as renderer:
            yield ThumbnailRenderer(job, renderer)
    except SynthError as error:
        raise SynthError(str(error).replace(str(temporary_path), str(scene_path))) from None


def save_comparison(rows: Sequence[ComparisonRow], path: Path) -> None:
    """Write a PNG with a caption, photos, a colour swatch and renders in each row."""
    photo_count = max((len(row.photos) for row in rows), default=1)
    captions = [
        [render_caption(line, _WHITE, _FONT_SIZE_PX) for line in row.caption.splitlines()]
        for row in rows
    ]
    text_width = max((line.width for lines in captions for line in lines), default=0)
    caption_width = min(max(text_width + 12, _MIN_CAPTION_WIDTH_PX), _MAX_CAPTION_WIDTH_PX)
    width = caption_width + (photo_count + 1 + _RENDER_COUNT) * _CELL_PX
    canvas = Image.new("RGB", (width, _HEADING_HEIGHT_PX + len(rows) * _CELL_PX), "white")
    for column, title in ((0, "Photos"), (photo_count, "Colour"), (photo_count + 1, "Renders")):
        heading = render_caption(title, _WHITE, _FONT_SIZE_PX)
        canvas.paste(heading, (caption_width + column * _CELL_PX, 4))
    for row_index, row in enumerate(rows):
        top = _HEADING_HEIGHT_PX + row_index * _CELL_PX
        for line_index, line in enumerate(captions[row_index]):
            canvas.paste(line, (6, top + 8 + line_index * line.height))
        hue, saturation, value = row.hsv
        rgb = tuple(map(round, colorsys.hsv_to_rgb(hue / 360, saturation, 255 * value)))
        tiles = [*row.photos, Image.new("RGB", (TILE_PX, TILE_PX), rgb), *row.renders]
        for column, tile in enumerate(tiles, start=photo_count - len(row.photos)):
            left = caption_width + column * _CELL_PX + (TILE_PX - tile.width) // 2
            canvas.paste(tile, (left, top + (TILE_PX - tile.height) // 2))
    buffer = BytesIO()
    canvas.save(buffer, "PNG", compress_level=1)
    write_atomically(path, sign_output(buffer.getvalue(), "match"), optional=True)
