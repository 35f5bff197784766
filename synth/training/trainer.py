"""The optimiser step with EMA, validation, threshold calibration and the training loop."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from synth.dataset.records import get_labelled_boxes
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset
from synth.detection.boxes import (
    Detections,
    LetterboxedImage,
    apply_class_agnostic_nms,
    apply_nms,
    letterbox_image,
)
from synth.detection.metadata import ModelMetadata
from synth.evaluation.image_results import CONFIDENCE_THRESHOLDS, compute_confidence_curves
from synth.evaluation.metrics import AveragePrecision, compute_average_precision
from synth.models.base import DetectionModel
from synth.models.registry import TrainingDefaults
from synth.training.checkpoint import History, LossPoint, RunDirectory, ScorePoint, save_curves
from synth.training.config import Budget
from synth.training.dataloader import Batch
from synth.training.devices import use_mixed_precision
from synth.training.samples import read_rgb
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.progress import Progress

_MAX_GRADIENT_NORM = 10.0
_MAX_CONSECUTIVE_FAILURES = 50  # steps with non-finite gradients
_EMA_INTERVAL_STEPS = 4
_EMA_WINDOW_FRACTION = 0.08  # of the steps so far
_MAX_EMA_WINDOW_STEPS = 2000

MIN_THRESHOLD, MAX_THRESHOLD = 0.05, 0.5
_PLATEAU_FRACTION = 0.95  # of the best F1: the plateau's median is less noisy than its peak
_DOMAIN_GAP_FACTOR = 0.95  # true positives score slightly lower on photos than on renders
_CALIBRATION_LABEL_COUNT = 40
_MAX_CALIBRATION_IMAGE_COUNT = 40

_MIN_VALIDATION_SIZE = 4
_MAX_VALIDATION_SIZES = {"cpu": 40, "cuda": 200}
_CPU_VALIDATION_PASSES = 8  # of `max_cpu_pixels` each
_MAX_VALIDATION_TIME_FRACTION = 0.02

_CHECKPOINT_INTERVAL_S = 60.0
_MAX_LOSS_POINTS = 200
_MAX_SCORE_POINTS = 10
_EXPORT_DURATION_S = 6.0


class Trainer:
    """A network with its optimiser and an exponential moving average (EMA) of its weights."""

    def __init__(
        self,
        network: DetectionModel,
        defaults: TrainingDefaults,
        device: torch.device,
        precision: torch.dtype,
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema_network: DetectionModel = deepcopy(self.network).eval().requires_grad_(False)
        self._max_minibatch_size = defaults.minibatch_size
        self._schedule = defaults.schedule
        self._device = device
        self._precision = precision
        self._optimiser: torch.optim.Optimizer = getattr(torch.optim, defaults.optimiser)(
            network.build_parameter_groups(defaults.learning_rate),
            betas=defaults.betas,
            weight_decay=defaults.weight_decay,
            fused=True,
        )
        groups = self._optimiser.param_groups
        self._base_rates = torch.tensor([group["lr"] for group in groups])
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._scaler = torch.GradScaler(device.type, enabled=precision == torch.float16)
        self._failure_count = 0

    def _accumulate_gradients(self, batch: Batch, minibatch_size: int) -> dict[str, float]:
        self._optimiser.zero_grad()
        totals: Counter[str] = Counter()
        for start in range(0, len(batch.images), minibatch_size):
            stop = start + minibatch_size
            images, levels, targets = batch.slice_minibatch(start, stop, self._device)
            with use_mixed_precision(self._device, self._precision):
                maps = self.network.compute_maps(images, levels)
            losses = self.network.compute_losses([output.float() for output in maps], targets)
            terms = torch.stack(list(losses.values())) * len(images) / len(batch.images)
            torch.autograd.backward(self._scaler.scale(terms.sum()))
            totals.update(dict(zip(losses, terms.tolist(), strict=True)))
        return dict(totals)

    def _compute_gradients(self, batch: Batch) -> dict[str, float]:
        """Backpropagate `batch` and return its losses. Halve the minibatch until it fits."""
        while True:
            minibatch_size = min(self._max_minibatch_size or len(batch.images), len(batch.images))
            if self._device.type == "cpu":
                capacity = self.network.max_cpu_pixels // batch.images[0, ..., 0].numel()
                minibatch_size = min(minibatch_size, max(capacity, 1))
            try:
                return self._accumulate_gradients(batch, minibatch_size)
            except torch.OutOfMemoryError:
                if minibatch_size == 1:
                    raise SynthError(
                        "The GPU is out of memory with a minibatch of one image. Close other "
                        "programs that use it, or start a new run with a smaller --crop or --size."
                    ) from None
                self._max_minibatch_size = (minibatch_size + 1) // 2

    def run_step(self, batch: Batch, step: int, spent_fraction: float) -> dict[str, float] | None:
        """Take one optimiser step. Return the losses, or None if the gradients are not finite."""
        rates = self._base_rates * self._schedule(step, spent_fraction)
        for group, rate in zip(self._optimiser.param_groups, rates.tolist(), strict=True):
            group["lr"] = rate
        losses = self._compute_gradients(batch)
        self._scaler.unscale_(self._optimiser)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        if is_finite := bool(norm.isfinite()):
            self._scaler.step(self._optimiser)
        self._scaler.update()
        self._failure_count = 0 if is_finite else self._failure_count + 1
        if self._failure_count > _MAX_CONSECUTIVE_FAILURES:
            raise SynthError(
                f"Training diverged: {self._failure_count} consecutive steps had non-finite "
                "gradients. Start a new run with another --seed or --backbone."
            )
        if step % _EMA_INTERVAL_STEPS == 0:
            self.update_ema(step)
        return losses if is_finite else None

    @torch.no_grad()
    def update_ema(self, step: int) -> None:
        window_steps = min(step * _EMA_WINDOW_FRACTION, _MAX_EMA_WINDOW_STEPS)
        weight = _EMA_INTERVAL_STEPS / max(window_steps, _EMA_INTERVAL_STEPS)
        states = self.ema_network.state_dict().values(), self.network.state_dict().values()
        for average, latest in zip(*states, strict=True):
            if average.is_floating_point():
                average.lerp_(latest, weight)

    def export_state(self) -> dict[str, Tensor]:
        """Return a flat dictionary of tensors. Its keys are part of the checkpoint format."""
        sections = {"network": self.network.state_dict(), "average": self.ema_network.state_dict()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            sections[f"moments {index}"] = moments
        sections["rates"] = {"full": self._base_rates}
        return {
            f"{prefix}/{name}": tensor
            for prefix, section in sections.items()
            for name, tensor in section.items()
        }

    def restore_state(self, state: dict[str, Tensor]) -> None:
        sections: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            prefix, name = key.split("/")
            sections.setdefault(prefix, {})[name] = tensor
        self.network.load_state_dict(sections.pop("network"))
        self.ema_network.load_state_dict(sections.pop("average"))
        self._base_rates = sections.pop("rates")["full"]
        for prefix, moments in sections.items():
            parameter = self._parameters[int(prefix.removeprefix("moments "))]
            # The fused optimiser needs each moment in the memory format of its parameter.
            self._optimiser.state[parameter] = {
                name: torch.empty_like(parameter).copy_(tensor)
                if tensor.ndim
                else tensor.to(self._device)
                for name, tensor in moments.items()
            }


def compute_threshold(truths: Sequence[Detections], predictions: Sequence[Detections]) -> float:
    """Return a confidence threshold slightly below the one with the best F1 on these images.

    If no prediction is correct, return `MAX_THRESHOLD`: a lower one would add only false positives.
    """
    if not any(map(len, truths)):
        return MAX_THRESHOLD
    _, _, f1 = compute_confidence_curves(truths, list(map(apply_class_agnostic_nms, predictions)))
    if not f1.any():
        return MAX_THRESHOLD
    best = np.median(CONFIDENCE_THRESHOLDS[f1 >= _PLATEAU_FRACTION * f1.max()])
    return round(float(np.clip(_DOMAIN_GAP_FACTOR * best, MIN_THRESHOLD, MAX_THRESHOLD)), 2)


def select_validation_size(
    network: DetectionModel, metadata: ModelMetadata, device: torch.device
) -> int:
    """Return how many images to validate on. A transformer on a CPU gets fewer, to save time."""
    max_size = _MAX_VALIDATION_SIZES[device.type]
    if device.type != "cpu":
        return max_size
    size = _CPU_VALIDATION_PASSES * network.max_cpu_pixels // math.prod(metadata.input_wh)
    return min(max(size, _MIN_VALIDATION_SIZE), max_size)


def _sample_evenly(items: Sequence[DatasetItem], max_count: int) -> list[DatasetItem]:
    indices = np.linspace(0, len(items), min(max_count, len(items)), endpoint=False).astype(int)
    return [items[index] for index in indices]


class Validator:
    """Evaluates a network on an evenly spaced sample of validation images, kept in memory."""

    def __init__(
        self,
        dataset: YoloDataset,
        validation_items: Sequence[DatasetItem],
        metadata: ModelMetadata,
        max_image_count: int,
    ) -> None:
        """Decode the sample. `dataset.items` are the training images."""
        self._dataset = dataset
        self._metadata = metadata
        sampled_items = _sample_evenly(validation_items, max_image_count)
        samples = map_threads(self._load_sample, sampled_items, count_usable_cores())
        self._samples = list(filter(None, samples))
        self._latest_predictions: list[Detections] = []
        # For calibration, if the sample has too few labels.
        self._extra_items = [
            item
            for split_items in (validation_items, dataset.items)
            for item in _sample_evenly(split_items, _MAX_CALIBRATION_IMAGE_COUNT)
            if item not in sampled_items
        ]

    def _load_sample(self, item: DatasetItem) -> tuple[LetterboxedImage, Detections] | None:
        if (rgb := read_rgb(item)) is None:
            return None
        record = self._dataset.read_record(item)
        scale = np.tile(np.divide(rgb.shape[1::-1], record["camera"]["resolution"]), 2)
        truth = Detections.from_labels(
            (class_id, (box * scale).tolist()) for class_id, box in get_labelled_boxes(record)
        )
        return letterbox_image(rgb, self._metadata.input_wh), truth

    @property
    def has_labels(self) -> bool:
        return any(len(truth) for _, truth in self._samples)

    @torch.no_grad()
    def _predict_boxes(
        self, network: DetectionModel, device: torch.device, image: LetterboxedImage
    ) -> Detections:
        outputs = network(torch.from_numpy(image.pixels)[None].to(device))
        boxes, scores = (output[0].cpu().numpy() for output in outputs)
        metadata = self._metadata
        return apply_nms(boxes, scores, image, metadata.nms_iou, use_box_voting=metadata.votes)

    def evaluate_network(self, network: DetectionModel, device: torch.device) -> AveragePrecision:
        predictions = [self._predict_boxes(network, device, image) for image, _ in self._samples]
        self._latest_predictions = predictions
        truths = [truth for _, truth in self._samples]
        return compute_average_precision(truths, predictions, len(self._metadata.class_names))

    def calibrate_threshold(self, network: DetectionModel, device: torch.device) -> float:
        """Return the confidence threshold for the `network` that was last evaluated.

        This reuses its predictions. If they cover too few labels, further validation images are
        added, and then training images.
        """
        predictions = list(self._latest_predictions)
        truths = [truth for _, truth in self._samples[: len(predictions)]]
        for item in self._extra_items[:_MAX_CALIBRATION_IMAGE_COUNT]:
            if sum(map(len, truths)) >= _CALIBRATION_LABEL_COUNT:
                break
            if sample := self._load_sample(item):
                image, truth = sample
                predictions.append(self._predict_boxes(network, device, image))
                truths.append(truth)
        return compute_threshold(truths, predictions)


@dataclass
class TrainingLoop:
    """Runs steps until the budget is spent, with periodic validation and checkpoints."""

    trainer: Trainer
    validator: Validator
    run_directory: RunDirectory
    history: History
    budget: Budget
    device: torch.device
    progress: Progress
    start_time_s: float  # on the monotonic clock, minus the duration of previous sessions
    _validation_duration_s: float = 0.0  # of the last validation, including its file writes
    _recent_losses: list[dict[str, float]] = field(default_factory=list)
    _corrupt_paths: set[str] = field(default_factory=set)

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self.start_time_s

    def _compute_spent_fraction(self) -> float:
        reserved_s = self._validation_duration_s + _EXPORT_DURATION_S
        return self.budget.compute_spent_fraction(self.history.steps, self._elapsed_s, reserved_s)

    def _run_step(self, batches: Iterator[Batch], spent_fraction: float) -> None:
        step_start_s = time.monotonic()
        batch = next(batches)
        self.history.waiting_seconds += time.monotonic() - step_start_s
        for path in sorted(set(batch.corrupt_paths) - self._corrupt_paths):
            self.progress.log_message(f"{path} is not a readable image, and is skipped.")
            self._corrupt_paths.add(path)
        if losses := self.trainer.run_step(batch, self.history.steps, spent_fraction):
            self._recent_losses.append(losses)
        self.history.steps += 1
        self.history.stepping_seconds += time.monotonic() - step_start_s

    def _record_losses(self) -> None:
        if recent := self._recent_losses:
            means = {name: fmean(losses[name] for losses in recent) for name in recent[0]}
            self.history.losses.append(LossPoint(step=self.history.steps, parts=means))
            recent.clear()

    def _run_validation(self) -> None:
        elapsed_s = self._elapsed_s
        step = self.history.steps
        message = f"Step {step}"
        if self.history.losses:
            message += f", loss {sum(self.history.losses[-1].parts.values()):.3f}"
        if self.validator.has_labels:
            score = self.validator.evaluate_network(self.trainer.ema_network, self.device)
            self.history.scores.append(
                ScorePoint(step=step, seconds=elapsed_s, map50=score.map50, map50_95=score.map50_95)
            )
            message += f", validation mAP50 {score.map50:.3f}, mAP50-95 {score.map50_95:.3f}"
        self.progress.log_message(message)

    def save_checkpoint(self) -> None:
        self.history.seconds = self._elapsed_s
        self.run_directory.save_checkpoint(self.history, self.trainer.export_state())

    def run_steps(self, batches: Iterator[Batch]) -> None:
        self.progress.start("Training", self.budget.progress_total, self.budget.progress_unit)
        fraction = self._compute_spent_fraction()
        reported_count = 0
        last_save_s = last_validation_s = self._elapsed_s
        while fraction < 1 or not self.history.steps:
            self._run_step(batches, min(fraction, 1))
            previous_fraction, fraction = fraction, self._compute_spent_fraction()
            completed_count = round(min(fraction, 1) * self.budget.progress_total)
            if completed_count > reported_count:
                self.progress.advance(completed_count - reported_count)
                reported_count = completed_count
            if int(fraction * _MAX_LOSS_POINTS) > int(previous_fraction * _MAX_LOSS_POINTS):
                self._record_losses()
            score_index = int(fraction * _MAX_SCORE_POINTS)
            is_due = int(previous_fraction * _MAX_SCORE_POINTS) < score_index < _MAX_SCORE_POINTS
            allowed_s = _MAX_VALIDATION_TIME_FRACTION * (self._elapsed_s - last_validation_s)
            if is_due and self._validation_duration_s <= allowed_s:
                validation_start_s = self._elapsed_s
                self._run_validation()
                self.save_checkpoint()
                save_curves(self.history, self.run_directory.curves_path)
                last_save_s = last_validation_s = self._elapsed_s
                self._validation_duration_s = last_validation_s - validation_start_s
            elif self._elapsed_s > last_save_s + _CHECKPOINT_INTERVAL_S:
                self.save_checkpoint()
                last_save_s = self._elapsed_s

    def run_final_validation(self) -> None:
        self._record_losses()
        self.trainer.update_ema(self.history.steps)
        self._run_validation()
        if not self.run_directory.checkpoint_path.exists():
            self.save_checkpoint()
        save_curves(self.history, self.run_directory.curves_path)
