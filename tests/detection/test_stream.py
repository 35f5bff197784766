import json
import os
import signal
import subprocess
import sys
import threading
import time

import cv2
import pytest

import synth
from synth.detection.stream import Watch
from synth.utils.progress import Progress
from tests.detection.colour_finder import RED, command, picture
from tests.detection.loopback_camera import PASSWORD, LoopbackCamera


@pytest.fixture
def camera():
    with LoopbackCamera() as server:
        yield server


def test_watch_with_slow_consumer_yields_newest_frame(run, camera):
    lags = []
    for observation in Watch(run, camera.get_url()):
        lags.append(camera.measure_lag_frames(observation.objects[0].box_xyxy))
        if len(lags) == 4:
            break
        target_count = camera.sent_count + 20
        while camera.sent_count < target_count:
            time.sleep(0.01)
    assert min(lags[2:]) < 10  # a queue would be 40 frames behind by now


def test_watch_with_dropped_stream_reconnects(run, camera):
    messages = []

    class ReconnectingProgress(Progress):
        def log_message(self, message):
            messages.append(message)
            if "lost" in message:
                threading.Timer(0.4, camera.is_down.clear).start()  # the first try is refused

    for observation in Watch(run, camera.get_url(), seconds=30, progress=ReconnectingProgress()):
        if len(messages) == 2:
            assert observation.objects
            break
        if not messages:
            camera.is_down.set()
    assert messages == [
        "stream: connection lost. Trying again until it is back.",
        "stream: connected again.",
    ]


def test_detect_with_stream_down_obeys_time_limit(run, camera):
    summary = synth.detect(
        run, camera.get_url(), seconds=0.4, listener=lambda _: camera.is_down.set()
    )
    assert summary.frames >= 1 and summary.elapsed_s >= 0.4


def test_detect_with_wrong_password_or_argument_order_hides_password(run, camera, capfd):
    wrong = command("detect", run, camera.get_url("wr0ng-word"))
    swapped = command("detect", camera.get_url(), run)
    assert (wrong.exit_code, swapped.exit_code) == (1, 1) and "user and password" in wrong.stderr
    assert "-word" not in wrong.output + swapped.output + "".join(capfd.readouterr())


def test_detect_with_url_hides_it_in_messages_and_results(run, camera, monkeypatch):
    assert "TOKEN" not in command("detect", "rtsps://127.0.0.1:1/TOKEN", run).output
    assert PASSWORD not in repr(next(iter(Watch(run, camera.get_url()))))
    monkeypatch.setenv("SYNTH_SOURCE", camera.get_url("correct horse battery"))
    result = command("detect", run)
    assert result.exit_code == 1 and "horse" not in result.output


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without a signal")
def test_detect_on_sigterm_closes_files_without_password(run, camera, tmp_path):
    out = tmp_path / "out"
    arguments = ["detect", run, "--json", "--events", "--out", out, "--save", "drawn,jsonl,yolo"]
    with subprocess.Popen(
        [sys.executable, "-m", "synth", *arguments],
        env=os.environ | {"SYNTH_SOURCE": camera.get_url()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        event_line = next(line for line in process.stdout if b'"came"' in line)
        camera.is_down.set()
        assert b"connection lost" in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        output = b"".join(process.communicate(timeout=30))
    assert process.returncode == 0 and b'"stayed"' in output and "clock" in json.loads(event_line)
    assert cv2.VideoCapture(str(out / "drawn/stream.mp4")).read()[0]
    files = [os.fsencode(file) + file.read_bytes() for file in out.rglob("*.*")]
    assert PASSWORD.encode() not in b"".join([event_line, output, *files])


def test_detect_with_camera_index_reads_webcam(run, monkeypatch):
    class Webcam:
        def __init__(self, camera_index):
            assert camera_index == 1
            self.set = self.release = lambda *_: None
            self.get = lambda _: -1
            self.grab = lambda: not time.sleep(0.01)
            self.retrieve = lambda: (True, picture((RED, (8, 8, 30, 30)))[..., ::-1].copy())

    monkeypatch.setattr(cv2, "VideoCapture", Webcam)
    result = command("detect", run, "1", "--seconds", "0.3", "--every", "0.2", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert 1 <= len(lines) <= 2 and lines[0]["source"] == "camera 1"
    assert lines[0]["objects"][0]["class"] == "red"
