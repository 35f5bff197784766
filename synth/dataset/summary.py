"""The result of `synth.render` and `synth.merge`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from synth.dataset.label_rule import count_unlabelled, describe_unlabelled
from synth.dataset.manifest import Manifest
from synth.dataset.records import FrameRecord, get_labelled_boxes
from synth.utils.errors import SynthError

MIN_FRAMES_TO_REQUIRE_LABELS = 20


@dataclass
class DatasetSummary:
    """Frame and label counts of a dataset."""

    folder: Path
    labels: dict[str, int]  # label count by class name
    frames: int = 0
    new_frames: int = 0  # frames that this call rendered or merged
    cycles_s: float = 0.0  # Cycles' render time for the new frames
    unlabelled: Counter[str] = field(default_factory=Counter)  # instances in view, by reason
    black_frames: int = 0
    unplaced: Counter[str] = field(default_factory=Counter)  # unplaced copies, by scene entry
    frames_with_unplaced: int = 0
    _instance_count: int = field(default=0, repr=False)
    _in_frame_count: int = field(default=0, repr=False)
    _max_visible_fraction: float = field(default=0.0, repr=False)

    def add_record(self, record: FrameRecord) -> None:
        self.frames += 1
        self.black_frames += record.get("is_black", False)
        self.unlabelled.update(count_unlabelled(record["instances"]))
        self.unplaced.update(record.get("unplaced", {}))
        self.frames_with_unplaced += "unplaced" in record
        class_names = list(self.labels)
        for class_id, _ in get_labelled_boxes(record):
            self.labels[class_names[class_id]] += 1
        for instance in record["instances"]:
            self._instance_count += 1
            self._in_frame_count += instance["full_box"] is not None
            self._max_visible_fraction = max(
                self._max_visible_fraction, instance["visible_fraction"]
            )

    def describe_omissions(self) -> list[str]:
        """Return a line each for unlabelled instances, black frames and unplaced copies."""
        lines = []
        if self.unlabelled:
            lines.append(f"In view without a label: {describe_unlabelled(self.unlabelled)}")
        if self.black_frames:
            lines.append(f"Black frames: {self.black_frames}")
        if self.unplaced:
            lines.append(self.describe_unplaced())
        return lines

    def describe_unplaced(self) -> str:
        """Return the number of copies that could not be placed, by scene entry, and the fix."""
        entries = ", ".join(f"{key}: {count}" for key, count in sorted(self.unplaced.items()))
        return (
            f"No room for {self.unplaced.total()} copies in {self.frames_with_unplaced} frames "
            f"({entries}). Lower 'count', or widen 'position' or the camera's view."
        )

    def require_labels(self, manifest: Manifest) -> None:
        """Raise with the likely cause if a complete run of enough frames has no label at all."""
        is_partial_run = manifest.shard and manifest.shard.of > 1
        if (
            is_partial_run
            or self.frames < MIN_FRAMES_TO_REQUIRE_LABELS
            or any(self.labels.values())
        ):
            return
        if not self._instance_count:
            cause = "no object with a class was ever placed. Raise its 'count' or 'chance'"
        elif not self._in_frame_count:
            cause = (
                "every object was off screen or behind the camera. "
                "Check camera.position, camera.look_at, and each model's 'units' and 'position'"
            )
        elif self.black_frames == self.frames:
            cause = (
                "every frame is black. Raise environment.exposure, or let light reach the objects"
            )
        elif self.unlabelled.keys() - {"low_visibility"}:
            cause = f"the objects in view were left out: {describe_unlabelled(self.unlabelled)}"
        elif not self._max_visible_fraction:
            cause = (
                "every object in view was hidden. Move the camera, or the scenery in front of it"
            )
        else:
            cause = (
                f"no object was over {self._max_visible_fraction:.0%} visible. "
                "Lower labels.min_visible, or check the camera and each model's 'units'"
            )
        raise SynthError(
            f"{manifest.scene_argument}: none of the {self.frames} frames in {self.folder} has a "
            f"label: {cause}. `synth preview` shows what the camera sees."
        )
