"""COCO: one JSON file for each split, with boxes and, where there are any, masks and keypoints."""

import json
from contextlib import ExitStack
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco

from synth.dataset.manifest import find_provenance
from synth.dataset.records import Record
from synth.exporters.context import ExportContext, Exporter, KeypointMapping, find_keypoint_mapping

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _build_annotation(instance: Record, mapping: KeypointMapping | None) -> dict[str, Any]:
    left, top, right, bottom = instance["label_box"]
    box = [round(value, 3) for value in (left, top, right - left, bottom - top)]
    segmentation, area = [], box[2] * box[3]
    if mask := instance.get("mask"):
        segmentation, area = mask, int(coco.area(mask))
    elif polygon := instance.get("polygon"):
        segmentation = [[round(value, 3) for value in polygon]]
        area = cv2.contourArea(np.array(polygon, np.float32).reshape(-1, 2))
    annotation = {
        "category_id": instance["class_id"] + 1,  # many readers reserve 0 for the background
        "bbox": box,
        "area": round(area, 3),
        "iscrowd": 0,
        "segmentation": segmentation,
    }
    if mapping:
        points = mapping.get_points(instance) or mapping.empty_points
        annotation["keypoints"] = values = [value for point in points for value in point]
        annotation["num_keypoints"] = len(points) - values[2::3].count(0)
    return annotation


def _build_header(class_names: list[str], mapping: KeypointMapping | None) -> dict[str, Any]:
    keypoint_fields = {"keypoints": mapping.schema.names, "skeleton": []} if mapping else {}
    categories = [
        {"id": category_id, "name": name, "supercategory": "object", **keypoint_fields}
        for category_id, name in enumerate(class_names, start=1)
    ]
    return {"info": {"description": "Exported by synth"}, "licenses": [], "categories": categories}


def _write_dataset(context: ExportContext) -> None:
    context.make_directories("annotations", *(f"images/{split}" for split in context.splits))
    mapping = find_keypoint_mapping(context.dataset)
    images: dict[str, list[dict[str, Any]]] = {split: [] for split in context.splits}
    annotation_counts = dict.fromkeys(context.splits, 0)
    mask_count = 0
    with ExitStack() as stack:
        # Annotations are streamed, since holding them all would take gigabytes of memory.
        paths = {
            split: context.directory / f"annotations/instances_{split}.json"
            for split in context.splits
        }
        files = {split: stack.enter_context(path.open("w")) for split, path in paths.items()}
        for file in files.values():
            file.write(_encode_json(_build_header(context.dataset.class_names, mapping))[:-1])
            file.write(',"annotations":[')
        for image_id, sample in enumerate(context.iter_samples(), start=1):
            item, (width, height) = sample.item, sample.size_wh
            file_name = item.name + context.images.add(
                item.image_path, f"images/{item.split}/{item.name}"
            )
            images[item.split].append(
                {"id": image_id, "file_name": file_name, "width": width, "height": height}
            )
            annotations = [
                {"id": annotation_id, "image_id": image_id, **_build_annotation(instance, mapping)}
                for annotation_id, instance in enumerate(
                    sample.labelled_instances, start=sum(annotation_counts.values()) + 1
                )
            ]
            if annotations:
                if annotation_counts[item.split]:
                    files[item.split].write(",")
                files[item.split].write(_encode_json(annotations)[1:-1])
            annotation_counts[item.split] += len(annotations)
            mask_count += sum(bool(annotation["segmentation"]) for annotation in annotations)
        for split, file in files.items():
            file.write(f'],"images":{_encode_json(images[split])}}}')
    if mask_count < context.label_count:
        box_only_count = context.label_count - mask_count
        message = f"{box_only_count} of {context.label_count} labels have a box and no mask."
        if find_provenance(context.dataset.root):
            message += " Their image or label file was changed after rendering."
        context.progress.log_message(message)


EXPORTER = Exporter(_write_dataset)
