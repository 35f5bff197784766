"""`synth.detect`: runs a detector to the end of its source and saves the results."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synth.detection.arguments import check_numbers, check_paths
from synth.detection.detector import Detector
from synth.detection.events import DEFAULT_HOLD_S, ClassTotals, CountDebouncer
from synth.detection.stream import InputFrame, Observation, SourceArgument, Watch
from synth.detection.writers import DEFAULT_SAVE_FORMATS, FrameEvent, ResultWriter
from synth.utils.errors import SynthError

Listener = Callable[[Observation | FrameEvent], None]


@dataclass(frozen=True)
class DetectionSummary:
    frames: int
    elapsed_s: float
    boxes: dict[str, int]  # per class, over all frames
    totals: dict[str, ClassTotals]  # per class that appeared; empty without `events`
    skipped: list[str]  # each unreadable file, with the reason
    folder: Path | None  # the output directory
    confidence: float  # the threshold that was applied


class EventDispatcher:
    """Passes each observation, and the events that it confirms, to the listeners."""

    def __init__(self, listeners: Sequence[Listener], debouncer: CountDebouncer | None) -> None:
        self._listeners = listeners
        self._debouncer = debouncer
        self._last_frame: InputFrame | None = None

    def _notify_listeners(self, result: Observation | FrameEvent) -> None:
        for listener in self._listeners:
            listener(result)

    def dispatch_observation(self, observation: Observation) -> None:
        frame = observation.frame
        if self._last_frame and self._last_frame.source != frame.source:
            self.finish_video()
        self._last_frame = frame
        self._notify_listeners(observation)
        if self._debouncer and frame.time_s is not None:
            for event in self._debouncer.update_counts(frame.time_s, observation.candidates):
                self._notify_listeners(FrameEvent(event, frame))

    def finish_video(self) -> None:
        if self._debouncer and self._last_frame:
            for event in self._debouncer.finish_video():
                self._notify_listeners(FrameEvent(event, self._last_frame))

    @property
    def is_live(self) -> bool:
        return bool(self._last_frame and self._last_frame.clock)


def _create_debouncer(watch: Watch, events: bool, hold_s: float | None) -> CountDebouncer | None:
    if not events:
        if hold_s is not None:
            raise SynthError("--hold requires --events. Add --events, or omit --hold.")
        return None
    hold_s = DEFAULT_HOLD_S if hold_s is None else hold_s
    if not 0 <= hold_s < math.inf:
        raise SynthError(f"--hold is {hold_s:g}; expected a finite number of seconds, 0 or more.")
    if all(source.image_path for source in watch.sources):
        raise SynthError("--events needs a video, a camera or a stream: photos have no timestamps.")
    return CountDebouncer(watch.detector.class_names, watch.confidence, hold_s)


def detect(
    run: str | Path | Detector,
    source: SourceArgument | Sequence[SourceArgument],
    *,
    out: str | Path | None = None,
    save: Collection[str] | None = None,
    events: bool = False,
    hold: float | None = None,
    listener: Listener | None = None,
    **watch_options: Any,
) -> DetectionSummary:
    """Run a detector on photos, directories and videos, or on one camera or stream.

    With a live source, Ctrl-C closes the output files and returns the summary.

    Args:
        run: A run directory, its ONNX file, or a `Detector`.
        source: One or more paths, or a camera index, or a stream URL.
        out: A new or empty directory for the results. By default nothing is written.
        save: Any of "drawn", "yolo" and "jsonl". By default "drawn" and "jsonl".
        events: Whether to report changes in the object count of each class.
        hold: How long a change must last to be reported, in seconds. By default 0.5.
        listener: Called with each `Observation` and each `FrameEvent`.
        **watch_options: The keyword arguments of `Watch`.
    """
    check_paths(out=out)
    check_numbers(hold=hold)
    if save and out is None:
        raise SynthError("--save needs an output directory. Add --out DIR.")
    output_directory = None if out is None else Path(out)
    watch = Watch(run, source, **watch_options)
    debouncer = _create_debouncer(watch, events, hold)
    frame_count = 0
    box_counts = Counter[str]()
    start_time_s = time.perf_counter()
    with ExitStack() as stack:
        listeners = [listener] if listener else []
        if output_directory:
            formats = [save] if isinstance(save, str) else save or DEFAULT_SAVE_FORMATS
            class_names = watch.detector.class_names
            writer = ResultWriter(output_directory, formats, watch.sources, class_names)
            listeners.insert(0, stack.enter_context(closing(writer)).write_result)
        dispatcher = EventDispatcher(listeners, debouncer)
        try:
            for observation in stack.enter_context(closing(iter(watch))):
                frame_count += 1
                box_counts += observation.counts
                dispatcher.dispatch_observation(observation)
        except KeyboardInterrupt:
            if not dispatcher.is_live:
                raise
        dispatcher.finish_video()
    return DetectionSummary(
        frame_count,
        time.perf_counter() - start_time_s,
        dict(box_counts),
        debouncer.totals if debouncer else {},
        watch.skipped,
        output_directory,
        watch.confidence,
    )
