"""Ultralytics' directory layout with boxes. The other YOLO formats change only the label lines."""

from collections.abc import Callable
from typing import Any

from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_format import (
    describe_missing_validation,
    format_box_labels,
    format_data_yaml,
    get_split_directories,
)
from synth.exporters.context import ExportContext, Exporter, ExportSample


def format_box_lines(sample: ExportSample) -> str:
    return format_box_labels(get_labelled_boxes(sample.record), sample.size_wh)


def write_yolo_dataset(
    context: ExportContext,
    format_labels: Callable[[ExportContext, ExportSample], str | bytes],
    **data_config: Any,
) -> None:
    """Write a label file per image with `format_labels`, and `data.yaml` with `data_config`."""
    for split in {"train", *context.splits}:
        context.make_directories(f"images/{split}", f"labels/{split}")
    for item, content in context.map_samples(format_labels):
        context.write_file(f"labels/{item.split}/{item.name}.txt", content)
        context.images.add(item.image_path, f"images/{item.split}/{item.name}")
    data_config = get_split_directories(context.splits) | data_config
    context.write_file("data.yaml", format_data_yaml(context.dataset.class_names, **data_config))
    if "train" not in context.splits:
        context.progress.log_message(
            "images/train is empty. Ultralytics needs images there to train."
        )
    elif "val" not in context.splits:
        context.progress.log_message(describe_missing_validation(context.splits))


def _write_dataset(context: ExportContext) -> None:
    write_yolo_dataset(context, lambda _, sample: format_box_lines(sample))


EXPORTER = Exporter(_write_dataset)
