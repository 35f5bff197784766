"""Bad arguments, image formats, paths in results, and a full disk."""

import errno
import json
import os
from io import BytesIO, FileIO

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import ExifTags, Image

import synth
from synth import SynthError
from synth.core.camera import Lens
from synth.core.geometry import Pinhole
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.detection import writers
from synth.detection.boxes import Detections
from synth.training.samples import read_rgb
from synth.utils.filesystem import lock_directory
from tests.detection.colour_finder import RED, SIZE, command, picture, save_picture, write_dataset
from tests.detection.test_api import write_video

BOX = (16, 32, 48, 64)
EXPECTED_ROWS = [(RED, [*BOX], 1)]


def test_detector_disables_telemetry_before_creating_session(run, monkeypatch):
    calls, create_session = [], onnxruntime.InferenceSession

    def record_session(*arguments):
        calls.append("session")
        return create_session(*arguments)

    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", lambda: calls.append("disable"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", record_session)
    synth.Detector(run)
    assert calls == ["disable", "session"]


def test_find_with_path_or_pil_image_returns_upright_boxes(run, tmp_path):
    upright, path, exif = Image.fromarray(picture((RED, BOX))), tmp_path / "a.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(path, exif=exif)
    edited = Image.open(save_picture(tmp_path / "blank.png"))
    edited.paste(upright)
    images = path, str(path), Image.open(path), Image.open(BytesIO(path.read_bytes())), edited
    detector = synth.Detector(run)
    for image in (*images, upright.convert("RGBA"), upright.quantize()):
        assert detector.find(image).to_rows() == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "is a NoneType"),
        (b"bytes", "is a bytes"),
        ([[1, 2]], "is a list"),
        (np.zeros((8, 8, 3)), r"float64 of shape \(8, 8, 3\)"),
        (np.zeros((3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"shape \(0, 8, 3\)"),
        (Image.new("I;16", (8, 8)), "mode I;16"),
        ("missing.jpg", "missing.jpg is not a readable image"),
        ("rtsp://user:password@127.0.0.1/", "is a URL"),
    ],
)
def test_find_with_invalid_image_raises_synth_error(run, image, message):
    with pytest.raises(SynthError, match=message):
        synth.Detector(run).find(image)


def test_entry_points_with_wrong_types_name_the_argument(run, tmp_path):
    photo, pixels = save_picture(tmp_path / "a.png"), picture()
    locator, found = synth.Locator(Lens(Pinhole(8, 8, 8, 8, 4, 4), ())), Detections.from_labels([])
    for message, call in [
        ("`run`", lambda: synth.Detector(None)),
        ("`threads`", lambda: synth.Detector(run, threads="2")),
        ("`confidence`", lambda: synth.Detector(run).find(pixels, "0.5")),
        ("`source`", lambda: synth.Watch(run, pixels)),
        ("`source`", lambda: synth.detect(run, [Image.fromarray(pixels)])),
        ("`source`", lambda: synth.detect(run, None)),
        ("`every`", lambda: synth.Watch(run, photo, every="1")),
        ("`depth`", lambda: synth.Watch(run, photo, depth=pixels)),
        ("`out`", lambda: synth.detect(run, photo, out=1)),
        ("`dataset`", lambda: synth.evaluate(run, [photo])),
        ("`rename`", lambda: synth.evaluate(run, tmp_path, rename="a=b")),
        ("`steps`", lambda: synth.train(tmp_path, steps=1.5)),
        ("`input_wh`", lambda: synth.train(tmp_path, input_wh="96x64")),
        ("`size_wh`", lambda: synth.Locator.from_file(photo, pixels.shape)),
        ("`found`", lambda: locator.locate([BOX], plane=[0, 0, 1, 1])),
        ("`depth_m`", lambda: locator.locate(found, "depth.png")),
        ("--plane", lambda: locator.locate(found, plane="table")),
    ]:
        with pytest.raises(SynthError, match=message):
            call()


@pytest.mark.parametrize("kind", ["alpha", "12-bit", "heic"])
def test_training_and_detection_read_equal_pixels(run, tmp_path, kind):
    dataset = write_dataset(tmp_path / "data", {"train/a": ([], [(RED, BOX)])})
    path, expected = dataset / "images/train/a.png", picture((RED, BOX))
    if kind == "alpha":
        Image.fromarray(np.dstack([expected, expected[..., 0]])).save(path)
    elif kind == "12-bit":
        cv2.imwrite(str(path), expected[..., ::-1].astype(np.uint16) * 16 + 15)
    else:
        import pillow_heif

        path.unlink()
        pillow_heif.from_pillow(Image.fromarray(expected)).save(path.with_suffix(".heic"))
    [observation] = synth.Watch(run, dataset)
    assert np.array_equal(observation.frame.rgb, read_rgb(open_yolo_dataset(dataset).items[0]))
    assert np.abs(observation.frame.rgb - expected.astype(int)).mean() < 1
    assert synth.evaluate(run, dataset, report=False).tp == 1


def test_results_with_relative_arguments_hold_no_absolute_path(run, tmp_path, monkeypatch):
    images = {"val/a": ([], [(RED, BOX)]), "val/bare": ([], None), "val/cut": ([], [])}
    (write_dataset(tmp_path / "data", images) / "images/val/cut.png").write_bytes(b"")
    monkeypatch.chdir(tmp_path)
    synth.evaluate("run", "data", out="report")
    synth.detect("run", "data", out="found", save=["jsonl", "yolo", "drawn"])
    files = [path for name in ("report", "found") for path in (tmp_path / name).rglob("*.*")]
    assert not [path for path in files if tmp_path.name.encode() in path.read_bytes()]
    [unlabelled] = json.loads((tmp_path / "report/metrics.json").read_bytes())["unlabelled"]
    assert (tmp_path / unlabelled).is_file()


def test_detect_on_filling_disk_keeps_playable_video_and_true_advice(run, tmp_path, monkeypatch):
    video, out = write_video(tmp_path / "shift.avi", [[(RED, BOX)]] * 20), tmp_path / "out"
    free_bytes = iter([10**9] * 9)
    with monkeypatch.context() as patch:
        patch.setattr(writers, "get_free_bytes", lambda _: next(free_bytes, 500_000))
        message = command("detect", run, video, "--out", out).stderr
    assert f"The disk is full, at {out}" in message and "with a new --out" in message
    assert command("detect", run, video, "--out", out).exit_code == 1
    assert [path.name for path in (out / "drawn").iterdir()] == ["shift.mp4"]
    recording = cv2.VideoCapture(str(out / "drawn/shift.mp4"))
    assert recording.get(cv2.CAP_PROP_FRAME_COUNT) == 10
    assert recording.read()[1].shape[1::-1] == SIZE
    assert synth.detect(run, video, out=tmp_path / "new").frames == 20


def test_detect_with_failed_write_keeps_only_complete_lines(run, tmp_path, monkeypatch):
    class LimitedFile(FileIO):
        def write(self, content):
            if self.tell() >= 1000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content[: 1000 - self.tell()])

    monkeypatch.setattr(writers, "FileIO", LimitedFile)
    video, out = write_video(tmp_path / "shift.avi", [[]] * 20), tmp_path / "out"
    with pytest.raises(SynthError, match="disk is full"):
        synth.detect(run, video, out=out, save=["jsonl"])
    frames = [json.loads(line)["frame"] for line in (out / "detections.jsonl").open()]
    assert frames and frames == [*range(len(frames))]


@pytest.mark.parametrize("function_name", ["detect", "evaluate"])
def test_command_with_locked_output_refuses(run, tmp_path, function_name):
    dataset = write_dataset(tmp_path / "data", {"val/a": ([], [(RED, BOX)])})
    with lock_directory(tmp_path / "out"), pytest.raises(SynthError, match="Another synth"):
        getattr(synth, function_name)(run, dataset, out=tmp_path / "out")
