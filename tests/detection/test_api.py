import json

import cv2
import numpy as np
import pytest
import supervision
from PIL import Image

import synth
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.imaging.drawing import get_class_colour
from tests.detection.colour_finder import BLUE, NAMES, RED, SIZE, command, picture, save_picture

BOX_A, BOX_B = (16, 32, 48, 64), (128, 96, 160, 128)


def write_video(path, frames, rate=10):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), rate, SIZE)
    for patches in frames:
        writer.write(picture(*patches)[..., ::-1])
    writer.release()
    return path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_detect_on_photos_writes_images_jsonl_and_yolo_dataset(run, tmp_path):
    photos, out = tmp_path / "Fotos [ü]", tmp_path / "out"
    save_picture(photos / "one/a.png", (RED, BOX_A), (BLUE, BOX_B, 0.6))
    save_picture(photos / "two/A.PNG")
    (photos / "broken.jpg").write_text("not a photo")
    result = command("detect", run, photos, "--out", out, "--save", "drawn, YOLO,jsonl", "--json")
    assert result.exit_code == 0 and "broken.jpg: not an image" in result.stderr
    assert result.stdout == (out / "detections.jsonl").read_text()
    full, empty = parse_json_lines(result.stdout)
    assert [(entry["class"], entry["score"], entry["box_xyxy"]) for entry in full["objects"]] == [
        ("red", 1, [*BOX_A]),
        ("blue", 0.6, [*BOX_B]),
    ]
    assert (empty["objects"], empty["size_wh"]) == ([], [*SIZE])

    dataset = supervision.DetectionDataset.from_yolo(
        str(out / "images"), str(out / "labels"), str(out / "data.yaml")
    )
    boxes = dataset.annotations[str(out / "images/one_a.png")]
    assert dataset.classes == NAMES and boxes.class_id.tolist() == [RED, BLUE]
    assert boxes.xyxy == pytest.approx(np.array([BOX_A, BOX_B]), abs=0.01)
    assert synth.evaluate(run, out, report=False).map50_95 == pytest.approx(1)
    drawn = np.asarray(Image.open(out / "drawn/one_a.jpg"))
    caption = drawn[BOX_A[1] - 12 : BOX_A[1] - 2, BOX_A[0] : BOX_A[0] + 40].reshape(-1, 3)
    assert np.percentile(caption, 80, axis=0) == pytest.approx(get_class_colour(RED), abs=30)
    assert (out / "drawn/two_A.jpg").is_file()


def test_detect_without_output_directory_only_prints(run, tmp_path, monkeypatch):
    monkeypatch.chdir(save_picture(tmp_path / "here/a.png", (RED, BOX_A), (RED, BOX_B)).parent)
    assert command("detect", run, "a.png").stdout == "a.png: 2 red\n"
    assert [file.name for file in (tmp_path / "here").iterdir()] == ["a.png"]


def test_detect_with_no_boxes_suggests_confidence_option(run, tmp_path):
    save_picture(tmp_path / "a.png", (RED, BOX_A, 0.2))
    assert "--confidence" in command("detect", run, tmp_path).stderr
    assert "--confidence" not in command("detect", run, tmp_path, "--confidence", 0.1).stderr


def test_detect_on_dataset_skips_depth_maps(run, tmp_path):
    for name in ("images/val/a.png", "depth/val/a.png"):
        save_picture(tmp_path / name, (RED, BOX_A))
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [red]\n")
    for source in (tmp_path, tmp_path / "data.yaml"):
        [line] = parse_json_lines(command("detect", run, source, "--json").stdout)
        assert [entry["class"] for entry in line["objects"]] == ["red"]


def test_detect_on_32_bit_image_reports_and_skips_it(run, tmp_path):
    save_picture(tmp_path / "a.png", (RED, BOX_A))
    Image.fromarray(np.ones((64, 64), np.float32)).save(tmp_path / "b.tif")
    result = command("detect", run, tmp_path, "--json")
    assert (
        len(parse_json_lines(result.stdout)) == 1
        and "b.tif: 32-bit or signed values" in result.stderr
    )


def test_detect_on_large_jpeg_returns_full_size_boxes_and_pixels(run, tmp_path):
    Image.fromarray(picture((RED, BOX_A)).repeat(8, 0).repeat(8, 1)).save(tmp_path / "large.jpg")
    observations = []
    synth.detect(run, tmp_path / "large.jpg", listener=observations.append)
    assert observations[0].frame.rgb.shape == (1536, 2048, 3)
    assert observations[0].objects[0].box_xyxy == pytest.approx(np.multiply(BOX_A, 8), abs=8)


def test_detect_on_video_draws_every_frame_and_reports_events(run, tmp_path):
    one_box, two_boxes = [(RED, BOX_A)], [(RED, BOX_A), (RED, BOX_B)]
    frames = (
        [[]] * 5
        + [one_box] * 8
        + [[]]
        + [one_box] * 6
        + [two_boxes] * 10
        + [[]] * 9
        + [[(BLUE, BOX_B)]]
    )
    frames += [one_box] * 10
    video, out = write_video(tmp_path / "shift.avi", frames), tmp_path / "out"
    result = command("detect", run, video, "--events", "--out", out)
    events = parse_json_lines((out / "events.jsonl").read_text())
    assert [
        (entry["event"], entry["time_s"], entry["count"], entry["duration_s"]) for entry in events
    ] == [
        ("came", 0.5, 1, None),
        ("changed", 2.0, 2, None),
        ("went", 3.0, 0, 2.5),
        ("came", 4.0, 1, None),
        ("stayed", 4.9, 1, 0.9),
    ]
    assert "red went after 2.5 s" in result.stdout and "blue" not in result.stdout
    assert "red: visits 2, objects 3, most at once 2, there for 3.4 s" in result.stdout
    lines = parse_json_lines((out / "detections.jsonl").read_text())
    assert [len(line["objects"]) for line in lines] == [len(patches) for patches in frames]
    drawn = cv2.VideoCapture(str(out / "drawn/shift.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (50, 10)


def test_detect_on_sampled_videos_writes_yolo_dataset(run, tmp_path):
    videos = [write_video(tmp_path / f"{name}.avi", [[(RED, BOX_A)]] * 30) for name in "ab"]
    options = {"save": ["yolo"], "every": 0.5, "seconds": 1.2, "events": True}
    summary = synth.detect(run, videos, out=tmp_path / "out", **options)
    assert (summary.frames, summary.boxes, summary.totals["red"].visits) == (6, {"red": 6}, 2)
    items = open_yolo_dataset(tmp_path / "out").items
    assert [item.name for item in items] == [
        f"{video_name}_{index:06d}" for video_name in "ab" for index in (0, 5, 10)
    ]
    assert all(item.read_label().startswith(b"0 ") for item in items)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png", "--out", "."], "is not empty"),
        (["a.png", "--save", "yolo"], "Add --out"),
        (["a.png", "--out", "new", "--save", "json"], "Did you mean 'jsonl'"),
        (["a.png", "--events"], "photos have no timestamps"),
        (["a.png", "--hold", "1"], "requires --events"),
        (["a.png", "--every", "-1"], "--every is -1"),
        (["a.png", "--seconds", "nan"], "--seconds is nan"),
        (["a.png", "0"], "must be the only source"),
        (["notes.mp4", "--out", "new"], "notes.mp4: not a video"),
        (["b.png"], "b.png does not exist"),
    ],
)
def test_detect_with_invalid_arguments_reports_error_and_writes_nothing(
    run, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(save_picture(tmp_path / "here/a.png").parent)
    (tmp_path / "here/notes.mp4").write_text("words")
    result = command("detect", run, *arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert len([*(tmp_path / "here").iterdir()]) == 2
