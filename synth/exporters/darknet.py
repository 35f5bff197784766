"""Darknet: image lists, with each label file in its image's directory, as all forks support."""

import os

from synth.exporters.context import ExportContext, Exporter
from synth.exporters.yolo import format_box_lines

_DATA_KEY_BY_SPLIT = {"train": "train", "val": "valid", "test": "test"}


def _write_dataset(context: ExportContext) -> None:
    # The original Darknet replaces `images` with `labels` in paths, so that name is avoided.
    context.make_directories("backup", *(f"obj/{split}" for split in context.splits))
    paths_by_key: dict[str, list[str]] = {"train": [], "valid": []}
    for sample in context.iter_samples():
        stem = f"obj/{sample.item.split}/{sample.item.name}"
        context.write_file(f"{stem}.txt", format_box_lines(sample))
        path = stem + context.images.add(sample.item.image_path, stem)
        paths_by_key.setdefault(_DATA_KEY_BY_SPLIT[sample.item.split], []).append(path)
    for key, paths in paths_by_key.items():
        context.write_file(f"{key}.txt", b"".join(os.fsencode(f"{path}\n") for path in paths))
    context.write_lines("obj.names", context.dataset.class_names)
    settings = {
        "classes": len(context.dataset.class_names),
        **{key: f"{key}.txt" for key in paths_by_key},
        "names": "obj.names",
        "backup": "backup",
    }
    context.write_lines("obj.data", [f"{key} = {value}" for key, value in settings.items()])


EXPORTER = Exporter(_write_dataset)
