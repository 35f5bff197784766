"""Debounces per-class object counts into events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from synth.detection.boxes import Detections

DEFAULT_HOLD_S = 0.5
_TOLERANCE_S = 1e-6


@dataclass(frozen=True)
class Event:
    kind: str  # "came", "changed", "went", or "stayed" for a class that is present at the end
    name: str  # of the class
    time_s: float  # when the change began, which is before it was confirmed
    count: int  # objects of the class after the change
    duration_s: float | None = None  # since "came"; only for "went" and "stayed"


@dataclass
class ClassTotals:
    visits: int = 0  # the number of "came" events
    objects: int = 0  # the sum of all increases of the count
    most: int = 0  # the maximum count
    duration_s: float = 0.0  # for which the count was positive


@dataclass
class _DebouncedFlag:
    """An integrating debouncer. The flag changes only when the integral reaches 0 or `hold_s`."""

    is_set: bool = False
    integral_s: float = 0.0
    pending_since_s: float | None = None

    def update(self, value: bool, time_s: float, step_s: float, hold_s: float) -> float | None:
        """Return the time at which the change began if the flag changes now, or else None."""
        if value != self.is_set and self.pending_since_s is None:
            self.pending_since_s = time_s
        self.integral_s = min(max(self.integral_s + (step_s if value else -step_s), 0), hold_s)
        if abs(self.integral_s - (hold_s if value else 0)) > _TOLERANCE_S:
            return None
        change_time_s = None if value == self.is_set else self.pending_since_s
        self.is_set = value
        self.pending_since_s = None
        return change_time_s


@dataclass
class _ClassState:
    flags: list[_DebouncedFlag] = field(default_factory=list)  # flag i: the count exceeds i
    count: int = 0
    arrival_time_s: float = 0.0
    change_time_s: float = 0.0


class CountDebouncer:
    """Tracks each class's count through a video. A change is confirmed after `hold_s`."""

    def __init__(
        self, class_names: Sequence[str], confidence: float, hold_s: float = DEFAULT_HOLD_S
    ) -> None:
        self._class_names = class_names
        self._confidence = confidence
        self._hold_s = hold_s
        self._states: dict[int, _ClassState] = {}
        self._last_time_s: float | None = None
        self.totals: dict[str, ClassTotals] = {}

    def update_counts(self, time_s: float, candidates: Detections) -> list[Event]:
        """Return the events that this frame confirms.

        Candidates below the confidence threshold can maintain a count, but not raise it.
        """
        step_s = 0.0
        if self._last_time_s is not None:  # capped, so that a single frame never confirms a change
            step_s = min(time_s - self._last_time_s, self._hold_s / 2)
        self._last_time_s = time_s
        for class_id in candidates.class_ids.tolist():
            self._states.setdefault(class_id, _ClassState())
        events = []
        for class_id, state in sorted(self._states.items()):
            scores = candidates.scores[candidates.class_ids == class_id]
            confident_count = int((scores >= self._confidence).sum())
            count = max(confident_count, min(len(scores), state.count))
            state.flags += [_DebouncedFlag() for _ in range(count - len(state.flags))]
            updates = [
                flag.update(index < count, time_s, step_s, self._hold_s)
                for index, flag in enumerate(state.flags)
            ]
            if times_s := [update for update in updates if update is not None]:
                events.append(self._create_event(self._class_names[class_id], state, times_s))
        return sorted(events, key=lambda event: event.time_s)

    def _create_event(self, name: str, state: _ClassState, change_times_s: list[float]) -> Event:
        previous_count = state.count
        state.count = sum(flag.is_set for flag in state.flags)
        time_s = max(change_times_s) if state.count < previous_count else min(change_times_s)
        time_s = state.change_time_s = max(time_s, state.change_time_s)
        totals = self.totals.setdefault(name, ClassTotals())
        totals.objects += max(state.count - previous_count, 0)
        totals.most = max(totals.most, state.count)
        if not previous_count:
            totals.visits += 1
            state.arrival_time_s = time_s
            return Event("came", name, time_s, state.count)
        if state.count:
            return Event("changed", name, time_s, state.count)
        totals.duration_s += time_s - state.arrival_time_s
        return Event("went", name, time_s, 0, time_s - state.arrival_time_s)

    def finish_video(self) -> Iterator[Event]:
        """Yield a "stayed" event for each class that is present, and reset for the next video."""
        states, self._states = self._states, {}
        end_time_s, self._last_time_s = self._last_time_s or 0.0, None
        for class_id, state in sorted(states.items()):
            if state.count:
                name = self._class_names[class_id]
                duration_s = end_time_s - state.arrival_time_s
                self.totals[name].duration_s += duration_s
                yield Event("stayed", name, end_time_s, state.count, duration_s)
