import csv
import errno
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import synth
from synth.cli import main
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.imaging.image_io import encode_png, read_pixels
from tests.imaging.sample_images import SIZE, place, with_part
from tests.support import read_contents


def write_video(path, images):
    """Write one second of each image, with sensor noise."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 6, SIZE)
    rng = np.random.default_rng(0)
    for image in images:
        for _ in range(6):
            noise = rng.integers(0, 3, (*SIZE[::-1], 3), np.uint8)
            writer.write(cv2.add(np.asarray(image)[..., ::-1], noise))
    writer.release()
    return path


def write_photos(directory, images):
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    return directory


def get_kept_seconds(selection):
    return [int(row.time_s) for row in selection.choices if row.outcome == "kept"]


@pytest.fixture
def camera_url():
    """Serve an MJPEG stream of two scenes at /video on the loopback interface."""

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/video":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for index in range(30):
                place(index // 15).save(file := BytesIO(), "JPEG")
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                self.wfile.write(header % file.tell() + file.getvalue() + b"\r\n")
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_select_photos_from_video_keeps_one_frame_per_scene(tmp_path):
    video = write_video(tmp_path / "walk.mp4", [place(seed) for seed in (0, 1, 2, 0)])
    selection = synth.select_photos(video, tmp_path / "out")
    assert [row.time_s for row in selection.choices] == [index / 2 for index in range(8)]
    assert sorted(second % 3 for second in get_kept_seconds(selection)) == [0, 1, 2]
    for file, second in zip(selection.files, get_kept_seconds(selection), strict=True):
        pixels = cv2.imread(str(file))[..., ::-1].astype(int)
        assert abs(pixels - np.asarray(place(second % 3))).mean() < 5
    short = synth.select_photos(video, tmp_path / "short", every=0, seconds=1)
    assert (len(short.choices), len(short.files)) == (6, 1)


def test_select_photos_with_moving_part_follows_keep_small_changes(tmp_path):
    frames = [with_part(place(0), 40 + 60 * step, 100, side=6) for step in range(3)]
    video = write_video(tmp_path / "belt.mp4", frames)
    assert get_kept_seconds(synth.select_photos(video, tmp_path / "a")) == [0, 1, 2]
    assert len(synth.select_photos(video, tmp_path / "b", keep_small_changes=False).files) == 1


def test_select_photos_with_duplicates_copies_highest_quality_file(tmp_path):
    images = {"small.jpg": place(0).reduce(2), "été/a.jpg": place(0), "other/A.png": place(1)}
    directory = write_photos(tmp_path / "in", images)
    before = read_contents(directory)
    selection = synth.select_photos(directory, tmp_path / "out")
    assert read_contents(directory) == before
    assert {file.read_bytes() for file in selection.files} == {
        before["été/a.jpg"],
        before["other/A.png"],
    }
    assert len({file.stem.lower() for file in selection.files}) == 2
    with (tmp_path / "out/photos.csv").open(encoding="utf-8-sig") as file:
        [dropped] = [row for row in csv.DictReader(file) if row["outcome"] == "duplicate"]
    assert dropped["source"].endswith("small.jpg")
    assert (tmp_path / "out" / dropped["file"]).read_bytes() == before["été/a.jpg"]


def test_select_photos_with_limit_includes_rare_cluster(tmp_path):
    images = {f"day{seed}.jpg": place(seed) for seed in range(9)}
    images["night.jpg"] = place(9).point(lambda level: level // 5)
    directory = write_photos(tmp_path / "in", images)
    selection = synth.select_photos(directory, tmp_path / "out", clusters=2, limit=2)
    assert [file.name[:3] for file in selection.files] == ["day", "nig"]
    assert (
        len({row.cluster for row in synth.select_photos(directory, tmp_path / "all").choices}) == 9
    )


def test_select_photos_from_stream_never_outputs_password(camera_url, tmp_path, capfd):
    selection = synth.select_photos(f"{camera_url}/video", tmp_path / "out", every=0.2)
    assert len(selection.files) == 2
    with pytest.raises(synth.SynthError, match="check its address") as error:
        synth.select_photos(f"{camera_url}/wrong", tmp_path / "none")
    assert "secret" not in str((read_contents(tmp_path), error.value, capfd.readouterr()))


def test_select_photos_on_keyboard_interrupt_keeps_recorded_frames(tmp_path, monkeypatch):
    class Webcam:
        frame_count = 0

        def grab(self):
            self.frame_count += 1
            if self.frame_count > 3:
                raise KeyboardInterrupt
            return True

        def retrieve(self):
            return True, np.asarray(place(self.frame_count))

        get = set = release = lambda *_: 0

    monkeypatch.setattr(cv2, "VideoCapture", lambda _: Webcam())
    assert len(synth.select_photos(0, tmp_path / "out", every=0).files) == 3


def test_photos_command_with_unusable_files_lists_reasons(tmp_path):
    black = place(0).point(lambda _: 0)
    directory = write_photos(tmp_path / "in", {"good.jpg": place(0), "cap.jpg": black})
    for name in ("cut.jpg", "phone.HEIC", "cut.mp4"):
        (directory / name).write_bytes(b"nothing")
    result = CliRunner().invoke(main, ["photos", str(directory), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0
    for text in (
        "cap.jpg: blank",
        "cut.jpg: not an image",
        "phone.HEIC: not an image",
        "cut.mp4: not a video",
    ):
        assert text in result.stderr
    assert "kept 1 of 1" in result.stdout


@pytest.mark.parametrize(
    ("source", "out", "options", "message"),
    [
        ("in", "in/picked", {}, "is an input of this command"),
        ("in/a.jpg", "in", {}, "is not empty"),
        ("gone.mp4", "out", {}, "does not exist"),
        ("in", "out", {"threshold": 95}, "at most 1"),
        ("in", "out", {"every": float("nan")}, "0 or more"),
    ],
)
def test_select_photos_with_invalid_argument_raises_and_writes_nothing(
    tmp_path, source, out, options, message
):
    write_photos(tmp_path / "in", {"a.jpg": place(0)})
    with pytest.raises(synth.SynthError, match=message):
        synth.select_photos(tmp_path / source, tmp_path / out, **options)
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.jpg"]


def test_select_photos_output_with_labels_opens_as_dataset(tmp_path):
    directory = write_photos(tmp_path / "in", {"a.jpg": place(0), "b.jpg": place(1)})
    out = synth.select_photos(directory, tmp_path / "out").folder
    (out / "classes.txt").write_text("nut\n")
    (out / "a.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    assert open_yolo_dataset(out).class_names == ["nut"]
    result = synth.check(out)
    assert (result.ok, result.labels) == (True, 1)


@pytest.mark.parametrize("failing_method", ["write_bytes", "open", "replace"])
def test_select_photos_after_full_disk_succeeds_with_same_arguments(
    tmp_path, monkeypatch, failing_method
):
    sources = [write_photos(tmp_path / "in", {"a.jpg": place(0)})]
    sources.append(write_video(tmp_path / "video.mp4", [place(1)]))
    output_directory = tmp_path / "out"
    method = getattr(Path, failing_method)

    def fail_with_full_disk(path, *arguments, **options):
        if failing_method == "write_bytes" or path.name == "photos.csv":
            raise OSError(errno.ENOSPC, "No space left on device")
        return method(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, failing_method, fail_with_full_disk)
        with pytest.raises(synth.SynthError, match=re.escape(f"full, at {output_directory}")):
            synth.select_photos(sources, output_directory)
    assert not output_directory.exists()
    assert len(synth.select_photos(sources, output_directory).files) == 2


def test_select_photos_with_absolute_source_writes_relative_paths(tmp_path):
    source = write_photos(tmp_path / "in", {"a.jpg": place(0)})
    synth.select_photos(source, tmp_path / "out")
    with (tmp_path / "out/photos.csv").open(encoding="utf-8-sig") as file:
        assert [Path(row["source"]) for row in csv.DictReader(file)] == [Path("in/a.jpg")]


def test_select_photos_keeps_bit_depth_of_source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/.bit-depth").write_text("12")
    values = np.asarray(place(0).convert("L"), np.uint16) * 3
    (tmp_path / "in/dark.png").write_bytes(encode_png(values))
    [path] = synth.select_photos(tmp_path / "in", tmp_path / "out").files
    assert np.array_equal(read_pixels(path)[..., 0], values >> 4)
