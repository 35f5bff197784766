"""YOLO oriented boxes: the four corners of each mask's minimum-area rectangle."""

from functools import partial

from synth.dataset.oriented_boxes import compute_hull_corners, compute_oriented_box
from synth.dataset.yolo_format import format_polygon_label
from synth.exporters.context import ExportContext, Exporter, ExportSample
from synth.exporters.polygons import iter_shapes
from synth.exporters.yolo import write_yolo_dataset


def _format_labels(context: ExportContext, sample: ExportSample) -> str:
    text = ""
    for class_id, shape in iter_shapes(context, sample):
        points_xy = compute_hull_corners(*shape) if isinstance(shape, tuple) else shape
        corners = compute_oriented_box(points_xy, sample.size_wh)
        text += format_polygon_label(class_id, corners, sample.size_wh)
    return text


EXPORTER = Exporter(partial(write_yolo_dataset, format_labels=_format_labels))
