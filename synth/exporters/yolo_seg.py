"""YOLO segmentation: one polygon for each instance."""

from functools import lru_cache, partial

import numpy as np

from synth.core.geometry import Array, Pixels
from synth.dataset.yolo_format import format_polygon_label
from synth.exporters.context import ExportContext, Exporter, ExportSample
from synth.exporters.polygons import iter_shapes, trace_outline
from synth.exporters.yolo import write_yolo_dataset

# To find a vertex's pixel, Ultralytics truncates and supervision rounds. They agree on the first
# half of a pixel, and two offsets within it give a one-pixel mask a non-zero width.
_SUBPIXEL_OFFSETS = (0.03, 0.47)
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


@lru_cache(maxsize=16)
def _build_coordinate_table(width: int, height: int) -> Array:
    """Return the text of every normalised x, then every y. A lookup is faster than formatting."""
    return np.array(
        [
            b" %.6f" % ((pixel + offset) / side)
            for side in (width, height)
            for pixel in range(side)
            for offset in _SUBPIXEL_OFFSETS
        ]
    )


def _format_outline(mask_xy: Pixels, origin_xy: tuple[int, int], size_wh: tuple[int, int]) -> bytes:
    vertices = trace_outline(mask_xy)
    if len(vertices) < 3 or 1 in mask_xy.shape:
        indices = (2 * vertices[:, None] + _UNIT_SQUARE).reshape(-1, 2)
    else:
        indices = 2 * vertices + (vertices > 0)
    origin_indices = 2 * origin_xy[0], 2 * (origin_xy[1] + size_wh[0])
    return bytes(_build_coordinate_table(*size_wh).take(indices + origin_indices).tobytes())


def _format_labels(context: ExportContext, sample: ExportSample) -> bytes:
    return b"".join(
        b"%d%b\n" % (class_id, _format_outline(*shape, sample.size_wh))
        if isinstance(shape, tuple)
        else format_polygon_label(class_id, shape.tolist(), sample.size_wh).encode()
        for class_id, shape in iter_shapes(context, sample)
    )


EXPORTER = Exporter(partial(write_yolo_dataset, format_labels=_format_labels))
