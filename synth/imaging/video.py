"""Reads video files, cameras and network streams, and reconnects live sources."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import cv2

from synth.core.geometry import Array
from synth.imaging.bit_depth import register_image_set
from synth.imaging.formats import (
    IMAGE_LIKE_SUFFIXES,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    warn_skipped_files,
)
from synth.utils.errors import SynthError, may_contain_secret
from synth.utils.filesystem import walk_files

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"),
)
_TIMEOUT_MS = 10_000
_MIN_RETRY_DELAY_S = 0.25
_MAX_RETRY_DELAY_S = 4.0
_POLL_INTERVAL_S = 0.1  # on Windows, Ctrl-C does not interrupt a wait
_CLOSE_TIMEOUT_S = 1.0
_MAX_DRAIN_S = 0.5


@dataclass(frozen=True)
class MediaSource:
    address: Path | str | int = field(repr=False)  # a file, a stream's URL or a camera index
    title: str  # for messages and file names: a URL may hold a password in any of its parts

    @property
    def image_path(self) -> Path | None:
        """The path if the source is an image file, or else None."""
        is_image = str(self.address).lower().endswith(IMAGE_SUFFIXES)
        return self.address if isinstance(self.address, Path) and is_image else None


def find_media_sources(source: str | Path | int) -> list[MediaSource]:
    """Expand a file, directory, URL or camera index to its sources, or raise `SynthError`."""
    text, path = str(source), Path(str(source))
    if "://" in text:
        return [MediaSource(text, "stream")]
    if path.is_dir():
        register_image_set(path)
        suffixes = IMAGE_LIKE_SUFFIXES + VIDEO_SUFFIXES
        files = [
            directory / name for directory, names in walk_files(path, suffixes) for name in names
        ]
        warn_skipped_files(file for file in files if file.suffix.lower() in UNSUPPORTED_SUFFIXES)
        files = [file for file in files if file.suffix.lower() not in UNSUPPORTED_SUFFIXES]
        if not files:
            raise SynthError(f"{path} contains no images or videos.")
        return [MediaSource(file, str(file)) for file in files]
    if path.exists():
        return [MediaSource(path, text)]
    if text.isdecimal() and len(text) < 3:
        return [MediaSource(int(text), f"camera {text}")]
    name = "The source" if may_contain_secret(text) else text
    raise SynthError(
        f"{name} does not exist. Expected an image, a video, a directory, a camera index or a "
        "URL such as rtsp://HOST/PATH."
    )


def describe_read_failure(source: MediaSource) -> str:
    """Return why `source` gave no frame. The text never contains a URL."""
    if isinstance(source.address, Path):
        if (suffix := source.address.suffix.lower()) in UNSUPPORTED_SUFFIXES:
            return f"{source.title}: {suffix} is not a supported image format"
        return f"{source.title}: not a video file, or corrupt"
    if isinstance(source.address, int):
        return f"{source.title}: no frame received; check that it is connected and not in use"
    return (
        "the stream: no frame received; check its address, user and password, and write @ / # in "
        "a password as %40 %2F %23"
    )


def _open_capture(source: MediaSource) -> cv2.VideoCapture:
    # FFmpeg and OpenCV would print the address, and a line for every lost packet.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    logging = getattr(cv2.utils, "logging", cv2)
    level = logging.getLogLevel()
    logging.setLogLevel(0)
    try:
        if isinstance(source.address, int):
            return cv2.VideoCapture(source.address)
        # A relative name with a colon in it, such as a time of day, would be taken for a URL.
        address = source.address.absolute() if isinstance(source.address, Path) else source.address
        options = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _TIMEOUT_MS]
        options += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, _TIMEOUT_MS]
        if isinstance(source.address, str):
            options += [cv2.CAP_PROP_N_THREADS, 2]  # each decoding thread adds a frame of latency
        return cv2.VideoCapture(str(address), cv2.CAP_FFMPEG, options)
    finally:
        logging.setLogLevel(level)


class VideoReader:
    """A file, stream or camera, open for reading. Close it with `contextlib.closing`."""

    def __init__(self, source: MediaSource) -> None:
        self._capture = _open_capture(source)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # phones store portrait video sideways
        frame_rate = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_interval_s = 1 / frame_rate if 0 < frame_rate < math.inf else 0.04
        self.duration_s = (
            max(self._capture.get(cv2.CAP_PROP_FRAME_COUNT), 0) * self.frame_interval_s
        )
        self.is_live = not (isinstance(source.address, Path) or self.duration_s)

    def iter_frames(self, interval_s: float, until_s: float) -> Iterator[tuple[float, Array]]:
        """Yield the time and BGR pixels of one frame per `interval_s`, or of all if that is 0."""
        start_time = time.monotonic()
        time_s = -self.frame_interval_s
        next_time_s = 0.0
        while self._capture.grab():
            # Timestamps handle variable frame rates, but a live source's are unreliable.
            timestamp_s = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if self.is_live:
                time_s = max(time_s + self.frame_interval_s, time.monotonic() - start_time)
            else:
                time_s = timestamp_s if timestamp_s > time_s else time_s + self.frame_interval_s
            if time_s >= until_s:
                return
            if time_s + 1e-4 >= next_time_s and (frame := self._capture.retrieve())[0]:
                yield time_s, frame[1]
                if interval_s:
                    next_time_s = ((time_s + 1e-4) // interval_s + 1) * interval_s

    def close(self) -> None:
        self._capture.release()


@dataclass(frozen=True, eq=False)
class LiveFrame:
    index: int  # counts all received frames, including dropped ones
    time_s: float  # since the first frame
    timestamp: datetime  # the wall-clock time of receipt
    bgr: Array


def _skip_buffered_frames(video: VideoReader) -> Iterator[Array]:
    """Yield the frames, except those buffered during opening, which arrive with no delay."""
    frames = (bgr for _, bgr in video.iter_frames(0, math.inf))
    latest = next(frames, None)
    start_time = previous_time = time.monotonic()
    for latest in frames:  # noqa: B007 (the last one is kept)
        now = time.monotonic()
        if now - previous_time > video.frame_interval_s / 2 or now - start_time > _MAX_DRAIN_S:
            break
        previous_time = now
    if latest is not None:
        yield latest
    yield from frames


class LiveFeed:
    """Reads continuously in a thread and keeps the latest frame, so a slow consumer has no lag."""

    def __init__(self, source: MediaSource, video: VideoReader, log: Callable[[str], None]) -> None:
        self._source = source
        self._log = log
        self._latest_frame: LiveFrame | None = None
        self._error: Exception | None = None
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._start_time = 0.0
        self._reader = threading.Thread(target=self._run, args=(video,), daemon=True)
        self._reader.start()

    def _run(self, video: VideoReader) -> None:
        try:
            self._read_with_reconnection(video)
        except Exception as error:  # raised again in the consumer's thread
            self._error = error

    def _read_with_reconnection(self, video: VideoReader) -> None:
        is_disconnected = False
        delay_s = _MIN_RETRY_DELAY_S
        while True:
            with closing(video):
                for bgr in _skip_buffered_frames(video):
                    if self._stop_event.is_set():
                        return
                    if is_disconnected:
                        self._log(f"{self._source.title}: connected again.")
                    is_disconnected = False
                    delay_s = _MIN_RETRY_DELAY_S
                    self._publish(bgr)
            # Retrying a wrong address or password would hide it, and may lock the account.
            if self._latest_frame is None:
                raise SynthError(f"Cannot read {describe_read_failure(self._source)}.")
            if not is_disconnected and not self._stop_event.is_set():
                self._log(f"{self._source.title}: connection lost. Trying again until it is back.")
            if self._stop_event.wait(delay_s):
                return
            is_disconnected = True
            delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)
            video = VideoReader(self._source)

    def _publish(self, bgr: Array) -> None:
        with self._condition:
            if self._latest_frame is None:
                self._start_time = time.monotonic()
            index = self._latest_frame.index + 1 if self._latest_frame else 0
            self._latest_frame = LiveFrame(
                index, self._get_elapsed_s(), datetime.now().astimezone(), bgr
            )
            self._condition.notify()

    def _get_elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    def iter_frames(self, interval_s: float, until_s: float) -> Iterator[LiveFrame]:
        """Yield the latest frame, never the same one twice. Outages count towards `until_s`."""
        previous = None
        next_time_s = 0.0
        while True:
            with self._condition:
                if self._error:
                    raise self._error
                latest = self._latest_frame
                if latest and self._get_elapsed_s() >= until_s:
                    return
                if latest is None or latest is previous or latest.time_s < next_time_s:
                    self._condition.wait(_POLL_INTERVAL_S)
                    continue
            previous = latest
            if interval_s:
                next_time_s = (latest.time_s // interval_s + 1) * interval_s
            yield latest

    def close(self) -> None:
        self._stop_event.set()
        self._reader.join(_CLOSE_TIMEOUT_S)  # a stalled read ends at its own timeout
