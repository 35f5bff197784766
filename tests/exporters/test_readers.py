"""Third-party readers load the same labels from an export as the records hold."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision as sv
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import synth
from synth.core import masks
from synth.dataset.yolo_dataset import open_yolo_dataset

CLASS_NAME = "<écrou> & bolt"


def read_labelled_instances(dataset, split="train"):
    source = open_yolo_dataset(dataset)
    return {
        item.name: [
            instance for instance in source.read_record(item)["instances"] if instance["label_box"]
        ]
        for item in source.items
        if item.split == split
    }


def read_with_supervision(output_directory, format, split="train"):
    if format == "coco":
        paths = (
            output_directory / "images" / split,
            output_directory / f"annotations/instances_{split}.json",
        )
        return sv.DetectionDataset.from_coco(*map(str, paths), mask_rasterizer="pycocotools")
    if format == "voc":
        return sv.DetectionDataset.from_pascal_voc(
            f"{output_directory}/JPEGImages", f"{output_directory}/Annotations"
        )
    paths = (
        output_directory / "images" / split,
        output_directory / "labels" / split,
        output_directory / "data.yaml",
    )
    return sv.DetectionDataset.from_yolo(*map(str, paths), is_obb=format == "yolo-obb")


def index_by_name(dataset):
    return {Path(path).stem: detections for path, detections in dataset.annotations.items()}


@pytest.mark.parametrize(
    ("format", "tolerance_px"),
    [("coco", 0.01), ("voc", 0.5), ("yolo", 0.01), ("yolo-pose", 0.01), ("yolo-seg", 2)],
)
def test_export_after_move_supervision_reads_every_label(
    scara_dataset, tmp_path, format, tolerance_px
):
    moved = synth.export(scara_dataset, tmp_path / "out", format=format).folder.rename(
        tmp_path / "b"
    )
    loaded, names = (
        read_with_supervision(moved, format),
        open_yolo_dataset(scara_dataset).class_names,
    )
    detections = index_by_name(loaded)
    assert any(read_labelled_instances(scara_dataset).values())
    for name, instances in read_labelled_instances(scara_dataset).items():
        classes = [loaded.classes[index] for index in detections[name].class_id]
        assert classes == [names[instance["class_id"]] for instance in instances]
        for index, instance in enumerate(instances):
            assert detections[name].xyxy[index] == pytest.approx(
                instance["label_box"], abs=tolerance_px
            )
            if format == "coco":
                assert np.array_equal(
                    detections[name].mask[index], masks.decode_mask(instance["mask"])
                )
            if format == "yolo-seg":
                assert detections[name].mask[index][masks.decode_mask(instance["mask"])].all()


@pytest.mark.parametrize("kind", ["bbox", "segm", "keypoints"])
def test_export_coco_pycocotools_scores_records_as_perfect(scara_dataset, tmp_path, kind):
    synth.export(scara_dataset, tmp_path, format="coco")
    coco = COCO(tmp_path / "annotations/instances_train.json")
    ids = {image["file_name"]: image["id"] for image in coco.imgs.values()}
    results = []
    for name, instances in read_labelled_instances(scara_dataset).items():
        for instance in instances:
            left, top, right, bottom = instance["label_box"]
            shape = {
                "bbox": {"bbox": [left, top, right - left, bottom - top]},
                "segm": {"segmentation": instance["mask"]},
                "keypoints": {"keypoints": np.ravel(instance["keypoints"]).tolist()},
            }
            identifiers = {"image_id": ids[f"{name}.png"], "category_id": instance["class_id"] + 1}
            results.append(identifiers | shape[kind] | {"score": 1})
    evaluation = COCOeval(coco, coco.loadRes(results), kind)
    evaluation.params.kpt_oks_sigmas = np.full(8, 0.01)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)
    assert len(coco.anns) == len(results)
    assert all(
        instance["area"] == coco.annToMask(instance).sum() for instance in coco.anns.values()
    )


@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_export_third_party_dataset_keeps_labels(photos, tmp_path, format):
    result = synth.export(photos, tmp_path / "out", format=format)
    assert (result.images, result.labels) == (4, 3)
    for split in ("train", "val", "test"):
        loaded = read_with_supervision(result.folder, format, split)
        detections = index_by_name(loaded)[f"{split}_a_&_b" if format == "voc" else "a & b"]
        assert detections.xyxy.tolist() == [pytest.approx([16, 12, 32, 36], abs=0.01)]
        assert loaded.classes[detections.class_id[0]] == CLASS_NAME
    assert len(index_by_name(read_with_supervision(result.folder, format))["bare"]) == 0


def test_export_voc_lists_jpeg_files_with_one_based_boxes(photos, tmp_path):
    output_directory = synth.export(photos, tmp_path / "out", format="voc").folder
    image_ids = (output_directory / "ImageSets/Main/trainval.txt").read_text().split()
    assert image_ids == ["train_a_&_b", "bare", "val_a_&_b"]
    for name in image_ids:
        with Image.open(output_directory / f"JPEGImages/{name}.jpg") as image:
            assert image.format == "JPEG"
    root = ElementTree.parse(output_directory / "Annotations/val_a_&_b.xml")
    assert root.findtext("filename") == "val_a_&_b.jpg"
    assert [corner.text for corner in root.find("object/bndbox")] == ["17", "13", "32", "36"]


def test_export_darknet_lists_images_with_adjacent_labels(photos, tmp_path):
    output_directory = synth.export(photos, tmp_path / "out", format="darknet").folder
    settings = dict(
        line.split(" = ") for line in (output_directory / "obj.data").read_text().splitlines()
    )
    assert (output_directory / settings["names"]).read_text("utf-8").splitlines() == [
        "no",
        CLASS_NAME,
    ]
    assert settings["classes"] == "2"
    assert (output_directory / settings["backup"]).is_dir()
    images = [
        output_directory / line
        for line in (output_directory / settings["train"]).read_text().splitlines()
    ]
    assert [image.name for image in images if image.exists()] == ["a & b.jpg", "bare.png"]
    labels = [image.with_suffix(".txt").read_bytes() for image in images]
    assert labels == [b"1 0.375000 0.500000 0.250000 0.500000\n", b""]
    assert [item.split for item in open_yolo_dataset(output_directory).items] == [
        "train",
        "train",
        "val",
        "test",
    ]


@pytest.mark.parametrize("format", ["coco", "yolo-seg", "yolo-obb"])
def test_export_third_party_polygons_keeps_them(photos, tmp_path, format):
    for label in photos.rglob("*.txt"):
        label.write_text("0 .25 .25 .5 .25 .5 .75 .25 .75\n")
    detections = index_by_name(
        read_with_supervision(synth.export(photos, tmp_path / "out", format=format).folder, format)
    )
    assert detections["a & b"].xyxy.tolist() == [pytest.approx([16, 12, 32, 36], abs=0.01)]
    assert detections["a & b"].area[0] == pytest.approx(16 * 24, rel=0.11)


@pytest.mark.parametrize("name", ["lmo", "shapes"])
def test_export_real_photos_keeps_every_label(shared, tmp_path, name):
    source = shared / "photos" / name
    synth.export(source, tmp_path, format="coco")
    files = [COCO(path) for path in tmp_path.glob("annotations/*.json")]
    lines = sum(len(path.read_text().split()) // 5 for path in source.glob("labels/**/*.txt"))
    assert sum(len(coco.imgs) for coco in files) == 100
    assert sum(len(coco.anns) for coco in files) == lines


@pytest.mark.parametrize(
    ("values_per_point", "keypoint_text"), [(2, ".25 .5 0 0"), (3, ".25 .5 2 0 0 0")]
)
def test_export_third_party_keypoints_keeps_them(photos, tmp_path, values_per_point, keypoint_text):
    with (photos / "data.yaml").open("a") as file:
        file.write(f"kpt_shape: [2, {values_per_point}]\nflip_idx: [1, 0]\n")
    for label in photos.rglob("*.txt"):
        label.write_text(f"0 .375 .5 .25 .5 {keypoint_text}\n")
    output_directory = synth.export(photos, tmp_path / "pose", format="yolo-pose").folder
    data_config = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert (data_config["kpt_shape"], data_config["flip_idx"]) == ([2, 3], [1, 0])
    output_directory = synth.export(output_directory, tmp_path / "coco", format="coco").folder
    [annotation] = COCO(output_directory / "annotations/instances_val.json").anns.values()
    assert (annotation["keypoints"], annotation["num_keypoints"]) == ([16, 24, 2, 0, 0, 0], 1)


def test_export_augmented_dataset_keeps_masks_and_keypoint_names(scara_dataset, tmp_path):
    synth.augment(scara_dataset, tmp_path / "more", copies=1)
    synth.export(tmp_path / "more", tmp_path / "coco", format="coco")
    coco = COCO(tmp_path / "coco/annotations/instances_train.json")
    expected = [
        instance
        for instances in read_labelled_instances(tmp_path / "more").values()
        for instance in instances
    ]
    assert coco.cats[1]["keypoints"][0] == "box_left_front_bottom"
    assert [
        (instance["segmentation"], instance["keypoints"]) for instance in coco.anns.values()
    ] == [(instance["mask"], np.ravel(instance["keypoints"]).tolist()) for instance in expected]
