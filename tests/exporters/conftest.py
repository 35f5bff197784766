import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from synth.dataset import yolo_format
from synth.dataset.records import get_labelled_boxes, serialise_record

WIDTH, HEIGHT = 64, 48


def _build_instance(mask):
    rle = coco.encode(np.asfortranarray(mask, dtype=np.uint8))
    x, y, width, height = coco.toBbox(rle).tolist()
    return {
        "class_id": 0,
        "label_box": [x, y, x + width, y + height],
        "mask": rle | {"counts": rle["counts"].decode()},
    }


@pytest.fixture
def make_mask_dataset(tmp_path):
    """Return a function that writes a dataset of one image, `a.png`, with the given masks."""

    def make_dataset(masks):
        root, size = tmp_path / "masks", masks[0].shape[::-1]
        record = {"camera": {"resolution": size}, "instances": list(map(_build_instance, masks))}
        label = yolo_format.format_box_labels(get_labelled_boxes(record), size).encode()
        for kind in ("images", "labels", "records"):
            (root / kind / "train").mkdir(parents=True)
        (root / "data.yaml").write_text("train: images/train\nnames: [part]\n")
        Image.new("RGB", size).save(root / "images/train/a.png")
        (root / "labels/train/a.txt").write_bytes(label)
        contents = {"labels": label, "images": (root / "images/train/a.png").read_bytes()}
        (root / "records/train/a.json").write_bytes(serialise_record(record, contents))
        return root

    return make_dataset


@pytest.fixture
def photos(tmp_path):
    """An irregular third-party dataset. Each label spans x 16 to 32 and y 12 to 36."""
    root = tmp_path / "phötos"
    for split in ("train", "valid", "test"):
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True)
        Image.new("RGB", (WIDTH, HEIGHT), "grey").save(root / split / "images/a & b.JPEG")
        (root / split / "labels/a & b.txt").write_bytes(b"\xef\xbb\xbf1 .375 .5 .25 .5\r\n\r\n")
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "train/images/bare.bmp")
    (root / "data.yaml").write_text(
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        "names: ['no', '<écrou> & bolt']\n",
        encoding="utf-8",
    )
    return root
