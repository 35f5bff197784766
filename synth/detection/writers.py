"""Detection output: text, JSONL, YOLO labels, and annotated images and videos."""

import errno
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from io import FileIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from PIL import Image

from synth.dataset.yolo_format import format_box_labels
from synth.detection.events import Event
from synth.detection.prelabels import PRELABELS_FILE_NAME, format_prelabel
from synth.detection.stream import DetectedObject, InputFrame, Observation
from synth.imaging.drawing import CaptionedBox, draw_boxes, get_class_colour
from synth.imaging.image_io import encode_image, read_header
from synth.imaging.video import MediaSource, VideoReader
from synth.utils.disk_space import get_free_bytes, report_full_disk
from synth.utils.errors import SynthError, suggest_choice
from synth.utils.filesystem import lock_directory, open_atomic_path, write_atomically
from synth.utils.output_paths import validate_output_directory

FORMAT_VERSION = 1
SAVE_FORMATS = ("drawn", "yolo", "jsonl")
DEFAULT_SAVE_FORMATS = ("drawn", "jsonl")
_MAX_FRAME_REPEATS = 10  # to fill a gap in a video
_VIDEO_BUFFER_BYTES = 512_000
_INDEX_BYTES_PER_FRAME = 32


@dataclass(frozen=True, eq=False)
class FrameEvent:
    """An event, and the frame that confirmed it."""

    event: Event
    frame: InputFrame

    @property
    def clock(self) -> datetime | None:
        """The wall-clock time at which the change began, for a live source."""
        delay = timedelta(seconds=(self.frame.time_s or 0) - self.event.time_s)
        return self.frame.clock and self.frame.clock - delay


def _format_json_record(
    kind: str, frame: InputFrame, time_s: float | None, clock: datetime | None, /, **fields: Any
) -> str:
    header = {"format_version": FORMAT_VERSION, "type": kind, "source": frame.source.title}
    if time_s is not None:
        header["time_s"] = round(time_s, 3)
    if clock:
        header["clock"] = clock.isoformat(timespec="milliseconds")
    return json.dumps(header | fields)


def _serialise_object(detected: DetectedObject) -> dict[str, Any]:
    fields = {
        "class": detected.name,
        "class_id": detected.class_id,
        "score": round(detected.score, 4),
        "box_xyxy": [round(value, 2) for value in detected.box_xyxy],
        "position": None,
    }
    if detected.position:
        fields["position"] = vars(detected.position) | {
            "xyz_m": [round(value, 5) for value in detected.position.xyz_m],
            "pixel_xy": [round(value, 2) for value in detected.position.pixel_xy],
        }
    return fields


def format_json_line(result: Observation | FrameEvent) -> str:
    frame = result.frame
    if isinstance(result, Observation):
        content = {"frame": frame.number, "size_wh": result.size_wh}
        objects = [*map(_serialise_object, result.objects)]
        return _format_json_record(
            "frame", frame, frame.time_s, frame.clock, **content, objects=objects
        )
    event = result.event
    duration_s = None if event.duration_s is None else round(event.duration_s, 3)
    fields = {"event": event.kind, "class": event.name, "count": event.count}
    return _format_json_record(
        "event", frame, event.time_s, result.clock, **fields, duration_s=duration_s
    )


def _format_timestamp(frame: InputFrame, time_s: float | None, clock: datetime | None) -> str:
    if clock:
        return f"{frame.source.title} {clock:%H:%M:%S}"
    return frame.source.title + ("" if time_s is None else f" {time_s:.2f} s")


def format_position(detected: DetectedObject) -> str:
    """Return text such as "at (0.026, 0.034, 0.846) m", or "" if there is no position."""
    return (
        "at ({:z.3f}, {:z.3f}, {:z.3f}) m".format(*detected.position.xyz_m)
        if detected.position
        else ""
    )


def format_text_line(result: Observation | FrameEvent) -> str:
    if isinstance(result, FrameEvent):
        event = result.event
        action = {
            "came": f"came: {event.count}",
            "changed": f"changed to {event.count}",
            "went": "went",
            "stayed": f"stayed to the end: {event.count},",
        }[event.kind]
        duration = "" if event.duration_s is None else f" after {event.duration_s:.1f} s"
        timestamp = _format_timestamp(result.frame, event.time_s, result.clock)
        return f"{timestamp}: {event.name} {action}{duration}"
    counts = ", ".join(f"{count} {name}" for name, count in result.counts.items()) or "nothing"
    position_lines = [
        f"\n  {detected.name} {detected.score:.2f} {format_position(detected)} "
        f"in {position.coordinates} coordinates, by {position.measured_by}"
        for detected in result.objects
        if (position := detected.position)
    ]
    timestamp = _format_timestamp(result.frame, result.frame.time_s, result.frame.clock)
    return f"{timestamp}: {counts}{''.join(position_lines)}"


def draw_observation(observation: Observation) -> Image.Image:
    image = Image.fromarray(observation.frame.rgb)
    boxes = [
        CaptionedBox(
            detected.box_xyxy,
            get_class_colour(detected.class_id),
            f"{detected.name} {detected.score:.2f} {format_position(detected)}",
        )
        for detected in reversed(observation.objects)
    ]
    draw_boxes(image, boxes)
    return image


def _make_unique_names(sources: Sequence[MediaSource]) -> dict[MediaSource, str]:
    """Return output stems. Case-insensitive duplicates get their directory's name and a number."""
    paths = [Path(source.title) for source in sources]
    stem_counts = Counter(path.stem.casefold() for path in paths)
    name_counts = Counter(stem_counts)
    names = {}
    for source, path in zip(sources, paths, strict=True):
        name = path.stem
        if stem_counts[name.casefold()] > 1:
            name = base_name = f"{path.absolute().parent.name}_{path.stem}"
            while name.casefold() in name_counts:
                name_counts[base_name.casefold()] += 1
                name = f"{base_name}_{name_counts[base_name.casefold()]}"
            name_counts[name.casefold()] = 1
        names[source] = name
    return names


class VideoWriter:
    """Writes a constant-rate video, repeating or dropping frames to keep the source's timing."""

    def __init__(self, path: Path, first_frame: InputFrame, size_wh: tuple[int, int]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.source = first_frame.source
        self._interval_s = first_frame.interval_s
        self._next_frame_index = 0
        self._path = path
        self._placeholder_path = path.with_name(f".{path.name}.reserved")
        self._frame_count = self._reserved_bytes = 0
        self._size_wh = tuple(max(2, side - side % 2) for side in size_wh)
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        frame_rate = max(1 / first_frame.interval_s, 1)
        self._writer = cv2.VideoWriter(str(path.absolute()), codec, frame_rate, self._size_wh)
        if not self._writer.isOpened():
            raise SynthError(f"{path} cannot be written as a video. Use --save jsonl or yolo.")

    def count_due_frames(self, frame: InputFrame) -> int:
        return round((frame.time_s or 0) / self._interval_s) + 1 - self._next_frame_index

    def write_frame(self, image: Image.Image, frame_count: int) -> None:
        bgr = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
        if image.size != self._size_wh:
            bgr = cv2.resize(bgr, self._size_wh)
        for _ in range(min(frame_count, _MAX_FRAME_REPEATS)):
            self._writer.write(bgr)
            self._frame_count += 1
        self._next_frame_index += frame_count

    def reserve_space(self) -> None:
        """Raise `OSError` unless another frame fits, and reserve the space that `close` needs.

        No player opens an MP4 without its final index. A placeholder file keeps that space from
        other programs.
        """
        frame_bytes = _VIDEO_BUFFER_BYTES + 3 * math.prod(self._size_wh)
        if get_free_bytes(self._path.parent) < frame_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self._reserved_bytes < _VIDEO_BUFFER_BYTES + _INDEX_BYTES_PER_FRAME * self._frame_count:
            with self._placeholder_path.open("ab") as file:  # random, in case the disk compresses
                self._reserved_bytes += file.write(os.urandom(_VIDEO_BUFFER_BYTES))

    def close(self) -> None:
        """Write the index. OpenCV reports no write error, so read the video back."""
        self._placeholder_path.unlink(missing_ok=True)
        self._writer.release()
        with closing(VideoReader(MediaSource(self._path, self._path.name))) as video:
            if self._frame_count and not video.duration_s:
                raise SynthError(
                    f"{self._path} is incomplete, as a write failed. Check the disk's free space "
                    "and your quota, and run the command again with a new --out."
                )


class ResultWriter:
    """Saves results to a directory, which is created on the first write. It must be closed."""

    def __init__(
        self,
        output_directory: Path,
        formats: Collection[str],
        sources: Sequence[MediaSource],
        class_names: Sequence[str],
    ) -> None:
        for save_format in formats:
            if save_format not in SAVE_FORMATS:
                raise SynthError(
                    f"Unknown --save format '{save_format}'. "
                    f"{suggest_choice(save_format, SAVE_FORMATS)}"
                )
        validate_output_directory(output_directory)
        self._output_directory = output_directory
        self._formats = formats
        self._class_names = list(class_names)
        self._output_names = _make_unique_names(sources)
        self._exit_stack = ExitStack()
        self._jsonl_files: dict[str, FileIO] = {}
        self._video_writer: VideoWriter | None = None
        self._is_locked = False

    def _append_line(self, name: str, line: str) -> None:
        if name not in self._jsonl_files:
            self._jsonl_files[name] = self._exit_stack.enter_context(
                FileIO(self._output_directory / name, "x")
            )
        file = self._jsonl_files[name]
        content = f"{line}\n".encode()
        start = file.tell()
        try:
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(start)  # a partial line would make the file invalid
            raise

    def _write_drawn_frame(self, observation: Observation, name: str) -> None:
        frame = observation.frame
        directory = self._output_directory / "drawn"
        if frame.source.image_path:
            with open_atomic_path(directory / f"{name}.jpg") as temporary_path:
                draw_observation(observation).save(temporary_path, "JPEG", quality=90)
            return
        if not self._video_writer or self._video_writer.source != frame.source:
            self._close_video()
            self._video_writer = VideoWriter(directory / f"{name}.mp4", frame, observation.size_wh)
        if (frame_count := self._video_writer.count_due_frames(frame)) > 0:
            self._video_writer.write_frame(draw_observation(observation), frame_count)

    def _write_yolo_sample(self, observation: Observation, name: str) -> None:
        if not (config_path := self._output_directory / "data.yaml").exists():
            content = {"train": "images", "nc": len(self._class_names), "names": self._class_names}
            write_atomically(config_path, yaml.safe_dump(content, sort_keys=False).encode())
        photo = observation.frame.source.image_path
        name = name if photo else f"{name}/{name}_{observation.frame.number:06d}"
        boxes = [(detected.class_id, detected.box_xyxy) for detected in observation.objects]
        # Write the image last: without its label file, it would count as background.
        self._append_line(PRELABELS_FILE_NAME, format_prelabel(Path(name).name, boxes))
        text = format_box_labels(boxes, observation.size_wh)
        write_atomically(self._output_directory / "labels" / f"{name}.txt", text.encode())
        stem = self._output_directory / "images" / name
        if photo is None:
            write_atomically(Path(f"{stem}.jpg"), encode_image(observation.frame.rgb, "jpeg"))
        elif read_header(photo).is_16_bit:  # another dataset could infer a different bit depth
            write_atomically(Path(f"{stem}.png"), encode_image(observation.frame.rgb, "png"))
        else:
            with open_atomic_path(Path(f"{stem}{photo.suffix}")) as temporary_path:
                shutil.copyfile(photo, temporary_path)

    def _write_outputs(self, result: Observation | FrameEvent) -> None:
        if not self._is_locked:
            self._exit_stack.enter_context(lock_directory(self._output_directory))
            validate_output_directory(self._output_directory)
            self._is_locked = True
        if self._video_writer:
            self._video_writer.reserve_space()
        if isinstance(result, FrameEvent):
            self._append_line("events.jsonl", format_json_line(result))
            return
        if "jsonl" in self._formats:
            self._append_line("detections.jsonl", format_json_line(result))
        if "yolo" in self._formats:
            self._write_yolo_sample(result, self._output_names[result.frame.source])
        if "drawn" in self._formats:
            self._write_drawn_frame(result, self._output_names[result.frame.source])

    def write_result(self, result: Observation | FrameEvent) -> None:
        # A second run never reuses the directory: a live recording cannot be repeated.
        hint = (
            f"The results so far are kept in {self._output_directory}. Free some space, and run "
            "the command again with a new --out."
        )
        with report_full_disk(self._output_directory, hint):
            self._write_outputs(result)

    def _close_video(self) -> None:
        video_writer, self._video_writer = self._video_writer, None
        if video_writer:
            video_writer.close()

    def close(self) -> None:
        with self._exit_stack:
            self._close_video()
