import shutil
from io import BytesIO

import pytest
from PIL import Image

from synth import SynthError, check
from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.dataset.yolo_format import parse_labels

BOX = "1 0.5 0.5 0.5 0.25\n"
NAMES = "names: [nut, bolt]\n"


def write_files(root, files):
    """Write `files` under `root`. A content of None writes a 40x20 PNG."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (40, 20)).save(file := BytesIO(), "PNG")
            path.write_bytes(file.getvalue())
        else:
            path.write_bytes(content.encode())
    return root


def build_split_files(
    train, val, get_label_directory=lambda directory: directory.replace("images", "labels")
):
    return {
        f"{train}/a.jpg": None,
        f"{get_label_directory(train)}/a.txt": BOX,
        f"{val}/b.v2.PNG": None,
        f"{get_label_directory(val)}/b.v2.txt": BOX,
    }


ULTRALYTICS = build_split_files("images/train", "images/val")
ROBOFLOW = build_split_files("train/images", "valid/images")
SPLITS = "train: images/train\nval: images/val\n"
OBJ_DATA = "classes= 2\ntrain = data/t.txt\nvalid = data/v.txt\nnames = data/obj.names\n"
DARKNET_PROJECT = build_split_files("data/obj", "data/obj") | {
    "data/obj.names": "nut\nbolt\n",
    "data/t.txt": "data/obj/a.jpg\n",
    "data/v.txt": "data/obj/b.v2.PNG\n",
}
LAYOUTS = {
    "plain": ULTRALYTICS | {"data.yaml": SPLITS + NAMES},
    "windows text": ULTRALYTICS
    | {"data.yaml": "\ufeff" + (SPLITS + NAMES).replace("/", "\\").replace("\n", "\r\n")},
    "mapping": ULTRALYTICS | {"data.yaml": SPLITS + "test:\nnames:\n  1: bolt\n  0: nut\n"},
    "other name": ULTRALYTICS | {"parts.yml": SPLITS + NAMES, "hyp.yaml": "lr0: 0.01"},
    "stale path": ULTRALYTICS | {"data.yaml": "path: ../datasets/gone\n" + SPLITS + NAMES},
    "inner path": build_split_files("v1/images/train", "v1/images/val")
    | {"data.yaml": "path: v1\n" + SPLITS + NAMES},
    "stale splits": ULTRALYTICS
    | {"data.yaml": "train: C:\\me\\images\\train\nval: /content/x/images/val/\n" + NAMES},
    "folder lists": ULTRALYTICS
    | {"data.yaml": "train: [images/train, images/train]\nval: [images/val]\n" + NAMES},
    "image lists": build_split_files("images", "images")
    | {
        "data.yaml": "train: lists/t.txt\nval: v.txt\n" + NAMES,
        "lists/t.txt": "\ufeff../images/a.jpg\r\n\r\n",
        "v.txt": "./images/b.v2.PNG",
    },
    "roboflow": ROBOFLOW
    | {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n"
        + NAMES,
        "../train/images/another_datasets.jpg": None,
    },
    "names alone": ROBOFLOW | {"data.yaml": NAMES, "preview.jpg": None},
    "labelimg": build_split_files("train", "val")
    | {"train/classes.txt": "\ufeffnut\r\nbolt \r\n\r\n", "val/classes.txt": "nut\n"},
    "labels apart": build_split_files("train", "val", lambda directory: f"labels/{directory}")
    | {"labels/classes.txt": "nut\nbolt"},
    "unzipped twice": build_split_files("v1/train/images", "v1/valid/images")
    | {"v1/data.yaml": NAMES, "__MACOSX/data.yaml": "{"},
    "darknet project": DARKNET_PROJECT | {"data/obj.data": OBJ_DATA},
    "darknet cfg": DARKNET_PROJECT | {"cfg/obj.data": OBJ_DATA},
    "darknet": build_split_files("obj", "obj")
    | {
        "obj.data": "classes= 2\ntrain = data/train.txt\nvalid=data/test.txt\nnames=data/obj.names",
        "obj.names": "nut\nbolt\n",
        "train.txt": "data/obj/a.jpg\n",
        "test.txt": "D:\\darknet\\data\\obj\\b.v2.PNG\n",
    },
    "darknet lists": build_split_files("JPEGImages", "JPEGImages", lambda _: "labels")
    | {
        "voc.names": "nut\nbolt",
        "train.txt": "/home/x/JPEGImages/a.jpg",
        "valid.txt": "JPEGImages/b.v2.PNG",
    },
    "cvat": ULTRALYTICS
    | {
        "data.yaml": "path: .\ntrain: train.txt\nval: val.txt\nnames:\n  0: nut\n  1: bolt\n",
        "train.txt": "data/images/train/a.jpg\n",
        "val.txt": "images/val/b.v2.PNG\n",
    },
    "roboflow darknet": build_split_files("train", "valid")
    | {"train/_darknet.labels": "nut\nbolt"},
    "macos": ULTRALYTICS
    | {
        "classes.txt": "nut\nbolt",
        "._obj.data": "\0",
        "images/train/._a.jpg": "\0",
        "images/train/.ipynb_checkpoints/a-checkpoint.jpg": None,
        "__MACOSX/images/train/c.jpg": "\0",
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_open_dataset_in_any_layout_returns_the_same_items(tmp_path, files):
    root = write_files(tmp_path / "images" / "données [1]", files)
    for path in [root, *root.glob("data.yaml"), *root.glob("obj.data")]:
        dataset = open_yolo_dataset(path)
        assert dataset.class_names == ["nut", "bolt"]
        assert [(item.split, item.name) for item in dataset.items] == [
            ("train", "a"),
            ("val", "b.v2"),
        ]
        for item in dataset.items:
            assert get_labelled_boxes(dataset.read_record(item)) == [(1, [10, 7.5, 30, 12.5])]


def test_open_dataset_flat_without_names_has_one_split_and_numbered_classes(tmp_path):
    dataset = open_yolo_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": BOX, "b.jpg": None}))
    assert dataset.class_names == ["0", "1"]
    assert [item.split for item in dataset.items] == ["train", "train"]
    assert [len(dataset.read_record(item)["instances"]) for item in dataset.items] == [1, 0]


def test_open_dataset_from_label_studio_reads_class_names(tmp_path):
    files = {"images/a.jpg": None, "labels/a.txt": BOX, "classes.txt": "nut\nbolt\n"}
    dataset = open_yolo_dataset(write_files(tmp_path, files | {"notes.json": "{}"}))
    [(class_id, _)] = get_labelled_boxes(dataset.read_record(dataset.items[0]))
    assert dataset.class_names[class_id] == "bolt"


def test_open_dataset_copy_with_absolute_path_key_reads_the_copy(tmp_path):
    original = tmp_path / "original"
    write_files(original, ULTRALYTICS | {"data.yaml": f"path: {original}\n{SPLITS}{NAMES}"})
    copy = shutil.copytree(original, tmp_path / "copy")
    assert all(item.image_path.is_relative_to(copy) for item in open_yolo_dataset(copy).items)


@pytest.mark.parametrize(
    "text", ["path: ../set\n" + SPLITS, SPLITS.replace("images", "../set/images")]
)
def test_open_dataset_with_external_config_finds_the_root(tmp_path, text):
    write_files(tmp_path / "set", ULTRALYTICS)
    dataset = open_yolo_dataset(
        write_files(tmp_path / "configs", {"set.yaml": text + NAMES}) / "set.yaml"
    )
    assert (dataset.root, len(dataset.items)) == (tmp_path / "set", 2)


def test_open_dataset_with_directory_in_two_splits_lists_it_once(tmp_path):
    files = build_split_files("images", "images") | {
        "data.yaml": "train: images\nval: ./images/\n" + NAMES
    }
    dataset = open_yolo_dataset(write_files(tmp_path, files))
    assert [item.split for item in dataset.items] == ["train", "train"]
    assert [item.split for item in dataset.duplicate_items] == ["val", "val"]


def test_open_dataset_with_colliding_stems_assigns_unique_names(tmp_path):
    images = ["day/1.jpg", "day/1.png", "day_1.jpg", "night/1.jpg", "x/day/1.jpg", "2.jpg"]
    files = {f"images/{name}": None for name in images} | {"labels/night/1.txt": BOX}
    dataset = open_yolo_dataset(write_files(tmp_path, files))
    assert len({item.name for item in dataset.items}) == len(images)
    assert {"2", "day_1"} < {item.name for item in dataset.items}
    assert [item.name for item in dataset.items if dataset.read_record(item)["instances"]] == [
        "night_1"
    ]


def test_open_dataset_at_split_directory_finds_labels_and_class_names(tmp_path):
    dataset = open_yolo_dataset(write_files(tmp_path, LAYOUTS["plain"]) / "images" / "val")
    (item,) = dataset.items
    assert (dataset.class_names, len(dataset.read_record(item)["instances"])) == (
        ["nut", "bolt"],
        1,
    )


def test_open_dataset_with_numeric_or_boolean_names_keeps_their_text(tmp_path):
    files = ULTRALYTICS | {"data.yaml": SPLITS + "names: {0: no, 1: 010, 3: 1.10}"}
    assert open_yolo_dataset(write_files(tmp_path, files)).class_names == ["no", "010", "2", "1.10"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": SPLITS.replace("/val", "/vall") + NAMES}, "'val' names images/vall"),
        ({"data.yaml": SPLITS + "nc: 3\n" + NAMES}, "counts 3 classes and names 2"),
        ({"data.yaml": SPLITS + "names: nut, bolt"}, "neither a list nor a file"),
        ({"data.yaml": SPLITS + "names: {nut: 0}"}, "class id is 'nut'"),
        ({"data.yaml": SPLITS + "names: {99999999999: nut}"}, "expected an integer from 0 to"),
        ({"data.yaml": "train: {a: b}\n" + NAMES}, "not plain text"),
        ({"data.yaml": ""}, "has no 'names'"),
        ({"data.yaml": "objects: [{class: nut, model: nut.stl}]"}, "is a scene"),
        ({"a.yaml": NAMES, "b.yaml": NAMES}, "several config files: a.yaml, b.yaml"),
        ({"labels/train/classes.txt": "a\nb", "labels/val/classes.txt": "b\na"}, "same id"),
    ],
)
def test_open_dataset_with_invalid_config_raises_the_cause(tmp_path, files, message):
    with pytest.raises(SynthError, match=message):
        open_yolo_dataset(write_files(tmp_path, ULTRALYTICS | files))


def test_open_dataset_without_images_raises(tmp_path):
    with pytest.raises(SynthError, match="has no images"):
        open_yolo_dataset(tmp_path)
    with pytest.raises(SynthError, match="does not exist"):
        open_yolo_dataset(tmp_path / "typo")


def test_read_record_with_exif_rotation_returns_upright_boxes(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(write_files(tmp_path, {"a.txt": BOX}) / "a.jpg", exif=exif)
    dataset = open_yolo_dataset(tmp_path)
    assert get_labelled_boxes(dataset.read_record(dataset.items[0])) == [(1, [5, 15, 15, 25])]


@pytest.mark.parametrize(
    "text", ["\ufeff1 .5 .5 .5 .25\r\n\r\n", "\n 1.0\t5e-1  0.50 0.5 0.25 ", "1 0.5 0.5 0.5 0.25\r"]
)
def test_parse_labels_with_irregular_whitespace_returns_the_box(text):
    (line,), errors = parse_labels(text.encode())
    assert (line.class_id, line.box_xyxy, errors) == (1, (0.25, 0.375, 0.75, 0.625), {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nut 0.5 0.5 0.1 0.1", "as numbers"),
        ("0 0,5 0,5 0,1 0,1", "decimal points"),
        ("-1 0.5 0.5 0.1 0.1", "non-negative integer"),
        ("0 320 240 10 10", "outside 0 to 1"),
        ("0 nan 0.5 0.1 0.1", "outside 0 to 1"),
        ("0 0.5 0.5 0 0.1", "no area"),
        ("0 1.008 0.5 0.004 0.1", "no area"),
        ("0 0.5 0.5 0.1 0.1 0.93", "6 values"),
    ],
)
def test_parse_labels_with_invalid_line_reports_it_and_keeps_the_others(text, cause):
    lines, errors = parse_labels(f"{BOX}\n{text}".encode())
    assert len(lines) == 1
    assert cause in errors[3]


def test_open_dataset_of_real_photos_lists_every_image(shared):
    dataset = open_yolo_dataset(shared / "photos" / "lmo")
    assert (len(dataset.items), len(dataset.class_names)) == (100, 8)
    assert dataset.read_record(dataset.items[0])["camera"]["resolution"] == [640, 480]


@pytest.mark.parametrize("other_path", ["two/data.yaml", "two/notes.md"])
def test_open_dataset_with_two_nested_datasets_raises(tmp_path, other_path):
    write_files(
        tmp_path,
        build_split_files("one/images", "two/images") | {"one/data.yaml": NAMES, other_path: NAMES},
    )
    with pytest.raises(SynthError, match="more than one dataset"):
        open_yolo_dataset(tmp_path)


@pytest.mark.parametrize(
    ("used_ids", "names"),
    [
        ([0, 3], ["nut", "1", "bolt", "pin"]),
        ([1, 2], ["nut", "bolt", "pin"]),
        ([0], ["nut", "bolt", "pin"]),
        ([0, 2], None),
    ],
)
def test_open_dataset_with_blank_class_name_line_infers_ids_from_labels(tmp_path, used_ids, names):
    label = "".join(f"{class_id} .5 .5 .2 .2\n" for class_id in used_ids)
    write_files(tmp_path, {"a.jpg": None, "a.txt": label, "classes.txt": "nut\n\nbolt\npin\n\n"})
    if names:
        assert open_yolo_dataset(tmp_path).class_names == names
    else:
        with pytest.raises(SynthError, match="line 2 is blank"):
            open_yolo_dataset(tmp_path)


def test_read_record_with_only_voc_label_raises(tmp_path):
    voc = "<annotation><object><bndbox></bndbox></object></annotation>"
    files = {"a.jpg": None, "a.txt": BOX, "a.xml": voc, "b.jpg": None, "b.xml": voc}
    dataset = open_yolo_dataset(
        write_files(tmp_path, files | {"c.jpg": None, "c.xml": "<annotation/>"})
    )
    both, only_voc, empty = dataset.items
    assert [len(dataset.read_record(item)["instances"]) for item in (both, empty)] == [1, 0]
    with pytest.raises(SynthError, match=r"b\.xml, as Pascal VOC"):
        dataset.read_record(only_voc)
    assert [
        problem.files for problem in check(tmp_path).problems if problem.kind == "bad label"
    ] == [(only_voc.image_path,)]
