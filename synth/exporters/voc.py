"""Pascal VOC: one XML file for each image, in the VOC devkit's directory layout."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.sax.saxutils import escape

from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem
from synth.exporters.context import ExportContext, Exporter
from synth.utils.errors import SynthError

_INVALID_XML_CHARACTERS = "\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff"
_MIN_UNOCCLUDED_FRACTION = 0.95

_ANNOTATION_TEMPLATE = """\
<annotation>
  <folder>JPEGImages</folder>
  <filename>{}</filename>
  <size><width>{}</width><height>{}</height><depth>3</depth></size>
  <segmented>0</segmented>
{}</annotation>
"""
_OBJECT_TEMPLATE = """\
  <object>
    <name>{}</name>
    <pose>Unspecified</pose>
    <truncated>{:d}</truncated>
    <occluded>{:d}</occluded>
    <difficult>0</difficult>
    <bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>
  </object>
"""


def _make_image_ids(items: Sequence[DatasetItem]) -> list[str]:
    """Return ids that are unique across splits, and have no whitespace, at which readers split."""
    names = [re.sub(rf"[\s{_INVALID_XML_CHARACTERS}]", "_", item.name) for item in items]
    name_counts = Counter(name.casefold() for name in names)
    used_names = set(name_counts)
    for index, (item, name) in enumerate(zip(items, names, strict=True)):
        if name_counts[name.casefold()] > 1:
            name = f"{item.split}_{name}"
            while name.casefold() in used_names:
                name += f"_{index}"
            names[index] = name
            used_names.add(name.casefold())
    return names


def _to_pixel_range(low: float, high: float, size_px: int) -> tuple[int, int]:
    """Return the 1-based indices of the first and last pixel from `low` to `high`."""
    first = min(round(low) + 1, size_px)
    return first, max(round(high), first)


def _format_object(instance: Record, name: str, width: int, height: int) -> str:
    left, top, right, bottom = instance["label_box"]
    xmin, xmax = _to_pixel_range(left, right, width)
    ymin, ymax = _to_pixel_range(top, bottom, height)
    is_truncated = xmin == 1 or ymin == 1 or xmax == width or ymax == height
    # Truncation also lowers the visible fraction, so it then gives no evidence of occlusion.
    is_occluded = (
        not is_truncated and (instance.get("visible_fraction") or 1) < _MIN_UNOCCLUDED_FRACTION
    )
    return _OBJECT_TEMPLATE.format(name, is_truncated, is_occluded, xmin, ymin, xmax, ymax)


def _write_dataset(context: ExportContext) -> None:
    for name in context.dataset.class_names:
        if re.search(f"[{_INVALID_XML_CHARACTERS}]", name):
            raise SynthError(f"Class name {name!r} has a character that XML forbids. Rename it.")
    context.make_directories("Annotations", "JPEGImages", "ImageSets/Main")
    context.write_lines("labels.txt", context.dataset.class_names)
    names = [escape(name) for name in context.dataset.class_names]
    ids_by_split: dict[str, list[str]] = {"train": [], "val": []}
    for sample, image_id in zip(
        context.iter_samples(), _make_image_ids(context.dataset.items), strict=True
    ):
        file_name = image_id + context.images.add(sample.item.image_path, f"JPEGImages/{image_id}")
        objects = [
            _format_object(instance, names[instance["class_id"]], *sample.size_wh)
            for instance in sample.labelled_instances
        ]
        text = _ANNOTATION_TEMPLATE.format(escape(file_name), *sample.size_wh, "".join(objects))
        context.write_file(f"Annotations/{image_id}.xml", text)
        ids_by_split.setdefault(sample.item.split, []).append(image_id)
    for split, image_ids in (
        ids_by_split | {"trainval": ids_by_split["train"] + ids_by_split["val"]}
    ).items():
        context.write_lines(f"ImageSets/Main/{split}.txt", image_ids)


EXPORTER = Exporter(_write_dataset, default_image_mode="jpeg")
