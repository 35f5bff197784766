"""YOLO lines that end in a confidence, a track id or both."""

import json
import random

import pytest
from PIL import Image

import synth
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.dataset.yolo_format import KeypointSchema, parse_labels

BOX = "0 0.5 0.5 0.4 0.2"
POLYGON = "0 0.3 0.4 0.7 0.4 0.7 0.6 0.3 0.6"


def write_dataset(root, labels):
    root.mkdir(exist_ok=True)
    for index, label in enumerate(labels):
        Image.effect_noise((100, 100), 40).save(root / f"{index}.png")
        (root / f"{index}.txt").write_text(label)
    return root


def read_instances(root):
    dataset = open_yolo_dataset(root)
    return [
        instance for item in dataset.items for instance in dataset.read_record(item)["instances"]
    ]


@pytest.mark.parametrize("line", [BOX, POLYGON])
@pytest.mark.parametrize("ending", ["7", "1", "0", "-1", "0.91", "0.91 7", "0.91 1", "1 12.0"])
def test_read_record_one_line_per_file_with_extra_columns_ignores_them(tmp_path, line, ending):
    instances = read_instances(write_dataset(tmp_path, [f"{line} {ending}"] * 3))
    assert [entry["label_box"] for entry in instances] == [pytest.approx([30, 40, 70, 60])] * 3
    assert len(instances[0].get("polygon", ())) == (8 if line == POLYGON else 0)


@pytest.mark.parametrize("ending", ["", "0.9", "3", "0.9 1"])
@pytest.mark.parametrize(
    ("points", "values_per_point"), [(".4 .5 2 .6 .5 2", 3), (".4 .5 .6 .5", 2)]
)
def test_parse_labels_keypoints_with_extra_columns_ignores_them(points, values_per_point, ending):
    schema = KeypointSchema(["a", "b"], [], values_per_point)
    (line,), errors = parse_labels(f"{BOX} {points} {ending}".encode(), schema)
    assert (line.keypoints, errors) == ([(0.4, 0.5, 2), (0.6, 0.5, 2)], {})


@pytest.mark.parametrize(
    ("other_line", "is_polygon"),
    [(f"{BOX} 0.8 2", False), (f"{BOX} 0.8", False), (POLYGON, True)],
)
@pytest.mark.parametrize("separator", ["\n", "another file"])
def test_read_record_ambiguous_line_follows_other_lines(
    tmp_path, other_line, is_polygon, separator
):
    labels = f"{BOX} 0.9 1{separator}{other_line}".split("another file")
    assert ("polygon" in read_instances(write_dataset(tmp_path, labels))[0]) == is_polygon


def test_read_record_polygons_along_the_bottom_edge_keep_every_vertex(tmp_path):
    instances = read_instances(write_dataset(tmp_path, ["0 .4 .5 .6 .5 .9 1 .1 1"] * 5))
    assert [len(instance["polygon"]) for instance in instances] == [8] * 5


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"{BOX} 0.9 1"], "either a confidence and a track id or a polygon's last vertex"),
        ([f"{BOX} 0.9 1", f"{BOX} 0.9 2", POLYGON], "do not decide which"),
        ([f"{BOX} 0.9 1", BOX, BOX], "do not decide which"),
        ([f"{BOX} 0.9 1\n{BOX}"], "do not decide which"),
        ([f"{POLYGON} 0.2", POLYGON], "Add the missing coordinate"),
        ([f"{BOX} .5 .5 2"] * 3, "no 'kpt_shape'"),
        ([f"{BOX} 91.5"], "ends in '91.5'"),
        (["0 30 40 70 40 70 60"], "divide pixels"),
    ],
)
def test_read_record_undecidable_or_invalid_line_names_the_cause(tmp_path, labels, message):
    write_dataset(tmp_path, labels)
    (tmp_path / "classes.txt").write_text("part")
    with pytest.raises(synth.SynthError, match=rf"0\.txt, line 1: .*{message}"):
        read_instances(tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_parse_labels_random_ultralytics_output_returns_the_written_coordinates(seed):
    rng = random.Random(seed)
    has_confidence, has_track_id, is_box = (rng.random() < 0.5 for _ in range(3))
    rows, text = [], ""
    for track_id in range(1, 5):
        value_count = 4 if is_box else 2 * rng.randint(3, 9)
        rows.append([round(rng.uniform(0.1, 0.6), 4) for _ in range(value_count)])
        values = [0, *rows[-1]]
        values += [rng.uniform(0.25, 1)] if has_confidence else []
        values += [track_id] if has_track_id else []
        text += " ".join(f"{value:g}" for value in values) + "\n"
    lines, errors = parse_labels(text.encode())
    assert not errors
    assert [line.polygon for line in lines] == ([None] * 4 if is_box else rows)


def test_commands_on_tracked_labels_write_plain_boxes_and_check_warns(tmp_path):
    source = write_dataset(tmp_path / "source", [f"{BOX} 0.9 1", f"{BOX} 0.8 7"])
    synth.export(source, tmp_path / "coco", format="coco")
    content = json.loads((tmp_path / "coco/annotations/instances_train.json").read_bytes())
    assert [entry["bbox"] for entry in content["annotations"]] == [[30, 40, 40, 20]] * 2
    output_directory = synth.augment(source, tmp_path / "augmented", copies=1).folder
    assert (output_directory / "labels/train/0.txt").read_text() == f"{BOX}\n"
    assert [finding.kind for finding in synth.check(source).findings] == ["extra columns"]
