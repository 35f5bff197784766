"""`synth.Watch`: per-frame detection on photos, videos and live sources."""

import math
import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from synth.core.geometry import Array, Pixels
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.detection.arguments import check_numbers, check_paths, make_relative_like
from synth.detection.boxes import Detections, apply_class_agnostic_nms
from synth.detection.depth_io import SourceLocator
from synth.detection.detector import MAX_OBJECTS, Detector
from synth.detection.localisation import Plane, Position
from synth.imaging.image_io import ImageReadError, read_image
from synth.imaging.video import (
    LiveFeed,
    MediaSource,
    VideoReader,
    describe_read_failure,
    find_media_sources,
)
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

SourceArgument = str | Path | int
_MIN_LIVE_INTERVAL_S = 0.1
HYSTERESIS_RATIO = 0.5  # times the confidence: the score that keeps an object counted


@dataclass(frozen=True, eq=False)
class InputFrame:
    source: MediaSource
    number: int = 0  # its index in the video; for a live source, gaps are dropped frames
    time_s: float | None = None  # from its video's start; None for a photo
    clock: datetime | None = None  # its arrival time, for a live source
    interval_s: float = 0.0  # between frames of the output video
    bgr: Array | None = None

    @cached_property
    def rgb(self) -> Pixels:
        """The upright image at full size."""
        return self.decode_pixels(None)[0]

    def decode_pixels(self, min_side_px: int | None) -> tuple[Pixels, tuple[int, int]]:
        """Return RGB pixels and the full size. A JPEG is downscaled towards `min_side_px`."""
        if self.bgr is not None:
            rgb: Array = cv2.cvtColor(self.bgr, cv2.COLOR_BGR2RGB)
            return rgb, (rgb.shape[1], rgb.shape[0])
        decoded = read_image(Path(str(self.source.address)), min_side_px)
        image = decoded.image
        size_wh = decoded.header.size_wh
        if image.size == size_wh:
            vars(self)["rgb"] = np.asarray(image)  # fill the cache, so drawing need not decode
            return self.rgb, size_wh
        return np.asarray(image), size_wh


def _expand_source(argument: SourceArgument) -> list[MediaSource]:
    # A dataset also contains depth maps and a contact sheet, which are not inputs.
    path = Path(str(argument))
    if "://" not in str(argument) and (path.suffix == ".yaml" or (path / "data.yaml").is_file()):
        items = open_yolo_dataset(path).items
        return [
            MediaSource(item.image_path, str(make_relative_like(item.image_path, path)))
            for item in items
        ]
    return find_media_sources(argument)


def list_sources(argument: SourceArgument | Sequence[SourceArgument]) -> list[MediaSource]:
    is_collection = isinstance(argument, Iterable) and not isinstance(
        argument, str | bytes | np.ndarray
    )
    arguments: list[Any] = list(argument) if is_collection else [argument]  # type: ignore[arg-type]
    for value in arguments:
        if not isinstance(value, str | os.PathLike | Integral):
            raise SynthError(
                f"`source` has type {type(value).__name__}; expected a path, a camera index or "
                "a URL. For an image in memory, call Detector.find."
            )
    sources = list(dict.fromkeys(source for value in arguments for source in _expand_source(value)))
    if not sources:
        raise SynthError("`source` is empty; expected a path, a camera index or a stream URL.")
    if len(sources) > 1 and not all(isinstance(source.address, Path) for source in sources):
        raise SynthError("A camera or a stream must be the only source. Run a command for each.")
    return sources


def iter_live_frames(
    source: MediaSource, video: VideoReader, every_s: float, until_s: float, progress: Progress
) -> Generator[InputFrame]:
    interval_s = max(every_s, _MIN_LIVE_INTERVAL_S)
    with closing(LiveFeed(source, video, progress.log_message)) as feed:
        for frame in feed.iter_frames(every_s, until_s):
            yield InputFrame(
                source, frame.index, frame.time_s, frame.timestamp, interval_s, frame.bgr
            )


def iter_recorded_frames(
    source: MediaSource, video: VideoReader, every_s: float, until_s: float, progress: Progress
) -> Iterator[InputFrame]:
    total_s = math.ceil(min(until_s, video.duration_s))
    reported_s = 0
    frame_index = -1
    progress.start(Path(source.title).name, max(total_s, 1), "video seconds")
    with closing(video):
        for time_s, bgr in video.iter_frames(every_s, until_s):
            frame_index = max(
                frame_index + 1, round(time_s / video.frame_interval_s) if every_s else 0
            )
            yield InputFrame(
                source, frame_index, time_s, None, max(every_s, video.frame_interval_s), bgr
            )
            if (reached_s := min(math.ceil(time_s), total_s)) > reported_s:
                progress.advance(reached_s - reported_s)
                reported_s = reached_s
    if frame_index >= 0 and reported_s + every_s + 2 < total_s:
        progress.log_message(
            f"{source.title} could be read for only {reported_s} of its {total_s} seconds."
        )


@dataclass(frozen=True)
class DetectedObject:
    name: str
    class_id: int
    score: float
    box_xyxy: list[float]  # pixels; the image spans (0, 0) to (width, height)
    position: Position | None  # None if not requested or not measurable


@dataclass(frozen=True, eq=False)
class Observation:
    frame: InputFrame
    size_wh: tuple[int, int]
    objects: list[DetectedObject]  # by descending score
    candidates: Detections  # also includes scores down to HYSTERESIS_RATIO times the confidence

    @property
    def counts(self) -> Counter[str]:
        """The number of objects by class name, in class order."""
        objects = sorted(self.objects, key=lambda detected: detected.class_id)
        return Counter(detected.name for detected in objects)


class _ReadFailure(NamedTuple):
    """A skipped file. It is a result, because an exception would end the parallel map."""

    message: str


class Watch:
    """An iterable that yields an `Observation` for each frame."""

    def __init__(
        self,
        run: str | Path | Detector,
        source: SourceArgument | Sequence[SourceArgument],
        *,
        confidence: float | None = None,
        every: float = 0,
        seconds: float | None = None,
        camera: str | Path | None = None,
        depth: str | Path | None = None,
        depth_step: float | None = None,
        plane: Plane | None = None,
        device: str = "auto",
        threads: int | None = None,
        progress: Progress = NULL_PROGRESS,
    ) -> None:
        """Run a detector on photos, directories and videos, or on one camera or stream.

        A live source always supplies its newest frame, and is reconnected if it drops.

        Args:
            run: A run directory, its ONNX file, or a `Detector`.
            source: One or more paths, or a camera index, or a stream URL.
            confidence: The minimum score. By default, the threshold stored with the model.
            every: The seconds between sampled video frames; 0 for all frames.
            seconds: The maximum duration to read from each video or live source.
            camera: A calibration file. 3D positions need it, unless the photos are renders.
            depth: A depth image or a directory of them, for 3D positions.
            depth_step: Metres per depth unit. By default 0.001 for integers and 1 for floats.
            plane: The work plane for 3D positions: a height in metres, or a, b, c and d.
            device: "auto", "cpu" or "gpu".
            threads: The number of CPU threads for inference.
            progress: Receives messages and progress updates.
        """
        check_numbers(every=every, seconds=seconds, depth_step=depth_step)
        check_paths(camera=camera, depth=depth)
        if not 0 <= every < math.inf:
            raise SynthError(
                f"--every is {every:g}; expected the seconds between frames, or 0 for all."
            )
        if seconds is not None and not seconds > 0:
            raise SynthError(f"--seconds is {seconds:g}; expected a duration over 0.")
        self.detector = run if isinstance(run, Detector) else Detector(run, device, threads)
        self.confidence = self.detector.resolve_threshold(confidence)
        self.sources = list_sources(source)
        self.skipped: list[str] = []  # each unreadable file so far, with the reason
        self._interval_and_duration_s = every, seconds or math.inf
        self._progress = progress
        self._has_logged_limit = False
        self._locator = None
        if any(argument is not None for argument in (camera, depth, depth_step, plane)):
            self._locator = SourceLocator(self.sources, camera, depth, depth_step, plane)
            self.sources = self._locator.sources

    def _observe_frame(self, detector: Detector, frame: InputFrame) -> Observation | _ReadFailure:
        try:
            rgb, size_wh = frame.decode_pixels(min(detector.metadata.input_wh))
        except ImageReadError as error:
            return _ReadFailure(f"{frame.source.title}: {error.reason}")
        min_score = self.confidence * HYSTERESIS_RATIO
        boxes = detector.find_candidates(rgb, min_score, full_wh=size_wh)
        if (boxes.scores >= self.confidence).sum() == MAX_OBJECTS and not self._has_logged_limit:
            self._has_logged_limit = True
            self._progress.log_message(
                f"{frame.source.title}: only the best {MAX_OBJECTS} boxes are kept."
            )
        candidates = apply_class_agnostic_nms(boxes)
        detections = candidates[candidates.scores >= self.confidence]
        positions: Sequence[Position | None] = [None] * len(detections)
        if self._locator:
            positions = self._locator.locate_detections(frame.source, detections, size_wh)
        objects = [
            DetectedObject(detector.class_names[class_id], class_id, score, box, position)
            for (class_id, box, score), position in zip(
                detections.to_rows(), positions, strict=True
            )
        ]
        return Observation(frame, size_wh, objects, candidates)

    def _iter_video_results(self, source: MediaSource) -> Iterator[Observation | _ReadFailure]:
        video = VideoReader(source)
        if video.is_live:  # prefetching would add latency
            with closing(
                iter_live_frames(source, video, *self._interval_and_duration_s, self._progress)
            ) as live_frames:
                yield from (self._observe_frame(self.detector, frame) for frame in live_frames)
            return
        result = None
        frames = iter_recorded_frames(source, video, *self._interval_and_duration_s, self._progress)
        for result in self.detector.map(self._observe_frame, frames):
            yield result
        if result is None:
            yield _ReadFailure(describe_read_failure(source))

    def _iter_results(self) -> Generator[Observation | _ReadFailure]:
        for is_image_group, group in groupby(self.sources, lambda source: bool(source.image_path)):
            if not is_image_group:
                for source in group:
                    yield from self._iter_video_results(source)
                continue
            photos = list(group)
            if len(photos) == 1:
                yield self._observe_frame(self.detector, InputFrame(photos[0]))
                continue
            self._progress.start("Detecting", len(photos), "photos")
            for result in self.detector.map(self._observe_frame, map(InputFrame, photos)):
                yield result
                self._progress.advance()

    def __iter__(self) -> Generator[Observation]:
        self.skipped = []
        has_observations = False
        with closing(self._iter_results()) as results:
            for result in results:
                if isinstance(result, _ReadFailure):
                    self.skipped.append(result.message)
                else:
                    has_observations = True
                    yield result
        if self.skipped and not has_observations:
            others = f", nor {len(self.skipped) - 1} more" if len(self.skipped) > 1 else ""
            raise SynthError(f"Cannot read {self.skipped[0]}{others}.")
