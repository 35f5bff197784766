"""The run directory: training history, checkpoint, curves and ONNX export."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal

import onnx
import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from synth.detection.metadata import INPUT_NAME, MODEL_FILE_NAME, OUTPUT_NAMES, ModelMetadata
from synth.imaging.plots import open_figure
from synth.models.base import DetectionModel
from synth.training.config import Settings
from synth.utils.disk_space import report_full_disk
from synth.utils.errors import SynthError
from synth.utils.filesystem import (
    PARTIAL_SUFFIX,
    lock_directory,
    open_atomic_path,
    write_atomically,
)
from synth.utils.output_paths import validate_output_directory

_HISTORY_KEY = "history"
_LOCK_TIMEOUT_S = 6  # the workers of a killed run hold its lock until they exit
_FULL_DISK_HINT = (
    "Free some space and run the same command again: it resumes from the last checkpoint, if "
    "there is one."
)
_ONNX_OPSET = 17


class LossPoint(BaseModel):
    step: int
    parts: dict[str, float]  # mean loss terms since the previous point


class ScorePoint(BaseModel):
    step: int
    seconds: float
    map50: float
    map50_95: float


class InputDigests(BaseModel):
    """Digests of a run's inputs other than the labels, which `Settings` covers."""

    images: str
    real_images: str | None
    weights: str | None  # None if they were random, or are unknown
    has_local_weights: bool  # they came from --weights, and not from the hub


class History(BaseModel):
    """A run's progress. The field names are stored in checkpoints and `training.json`."""

    format: Literal["synth train"] = "synth train"
    format_version: Literal[1] = 1
    settings: Settings
    digests: InputDigests | None = None  # None in a run that stored none
    steps: int = 0
    seconds: float = 0.0  # over all sessions; counts against a budget in minutes
    stepping_seconds: float = 0.0  # the part of `seconds` spent in steps
    waiting_seconds: float = 0.0  # the part of `stepping_seconds` spent waiting for batches
    finished_budget: str | None = None
    confidence: float | None = None  # the threshold in the last exported model
    losses: list[LossPoint] = []
    scores: list[ScorePoint] = []


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def model_path(self) -> Path:
        return self.path / MODEL_FILE_NAME

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def curves_path(self) -> Path:
        return self.path / "training.png"

    def validate(self, inputs: Iterable[Path] = ()) -> None:
        """Raise unless the directory is outside `inputs`, and is empty or contains a run."""
        conflict = "is not empty, and contains no run to resume"
        validate_output_directory(
            self.path, inputs, lambda: None if self.checkpoint_path.exists() else conflict
        )

    def read_history(self) -> History | None:
        """Return the history in the checkpoint, or None for a new run."""
        if not self.checkpoint_path.exists():
            return None
        try:
            with safe_open(self.checkpoint_path, "pt") as file:
                return History.model_validate_json((file.metadata() or {})[_HISTORY_KEY])
        except SafetensorError, KeyError, ValidationError:
            raise SynthError(
                f"{self.checkpoint_path} is corrupt, or is not from this version of `synth train`. "
                "Nothing was changed. Choose another --out."
            ) from None

    def read_state(self) -> dict[str, Tensor]:
        return load(
            self.checkpoint_path.read_bytes()
        )  # a mapped file could not be replaced on Windows

    def save_checkpoint(self, history: History, state: dict[str, Tensor]) -> None:
        tensors = {key: tensor.contiguous() for key, tensor in state.items()}
        content = save(tensors, {_HISTORY_KEY: history.model_dump_json()})
        # Nested, so that a full disk leaves both files as they were.
        with open_atomic_path(self.path / "training.json") as temporary_path:
            temporary_path.write_text(history.model_dump_json(indent=1), "utf-8", newline="\n")
            write_atomically(self.checkpoint_path, content, durable=True)

    @contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Lock the directory. Write the checkpoint first: without it, a run cannot resume."""
        with (
            report_full_disk(self.path, _FULL_DISK_HINT),
            lock_directory(self.path, _LOCK_TIMEOUT_S),
        ):
            self.validate()
            for partial_path in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                partial_path.unlink()
            yield


def save_curves(history: History, path: Path) -> None:
    with open_figure(path, (10, 4)) as figure:
        loss_axes, score_axes = figure.subplots(1, 2, sharex=True)
        loss_axes.set(title=f"Loss of {history.settings.model}", xlabel="step")
        score_axes.set(title="Score on the dataset's validation images", xlabel="step", ylim=(0, 1))
        steps = [point.step for point in history.losses]
        for name in history.losses[0].parts if history.losses else ():
            loss_axes.plot(steps, [point.parts[name] for point in history.losses], label=name)
        steps = [point.step for point in history.scores]
        score_axes.plot(steps, [point.map50 for point in history.scores], "o-", label="mAP50")
        score_axes.plot(steps, [point.map50_95 for point in history.scores], "o-", label="mAP50-95")
        loss_axes.set_ylim(bottom=0)
        for axes in (loss_axes, score_axes):
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend()


def export_onnx(network: DetectionModel, metadata: ModelMetadata, path: Path) -> None:
    """Export `network` with a dynamic batch and image size, and embed `metadata`."""
    graph = BytesIO()
    example = torch.zeros(2, 64, 96, 3, dtype=torch.uint8)
    dynamic_axes = {INPUT_NAME: {0: "batch", 1: "height", 2: "width"}}
    dynamic_axes |= {name: {0: "batch", 1: "places"} for name in OUTPUT_NAMES}
    # The tracing exporter takes only a second, but emits a deprecation warning.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            deepcopy(network).cpu().eval(),
            (example,),
            graph,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=list(OUTPUT_NAMES),
            opset_version=_ONNX_OPSET,
            dynamic_axes=dynamic_axes,
            dynamo=False,
        )
    model = onnx.load_from_string(graph.getvalue())
    onnx.helper.set_model_props(model, metadata.to_onnx_properties())
    write_atomically(path, model.SerializeToString(), durable=True)
