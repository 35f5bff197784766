"""YOLO pose: each box, followed by its keypoints."""

from synth.exporters.context import ExportContext, Exporter, ExportSample, find_keypoint_mapping
from synth.exporters.yolo import format_box_lines, write_yolo_dataset


def _write_dataset(context: ExportContext) -> None:
    mapping = find_keypoint_mapping(context.dataset)
    if not mapping:
        raise context.make_missing_data_error(context.dataset.items[0], "keypoints")

    def format_labels(context: ExportContext, sample: ExportSample) -> str:
        text = ""
        box_lines = format_box_lines(sample).splitlines()
        for box_line, instance in zip(box_lines, sample.labelled_instances, strict=True):
            if not (points := mapping.get_points(instance)):
                raise context.make_missing_data_error(sample.item, "keypoints")
            text += mapping.schema.format_line(box_line, points, sample.size_wh)
        return text

    data_config = mapping.schema.to_data_config(len(context.dataset.class_names))
    write_yolo_dataset(context, format_labels, **data_config)


EXPORTER = Exporter(_write_dataset)
