"""`synth.train`: from a YOLO dataset to an ONNX file."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from augment import Recipe, RecipeError, load_recipe
from augment.loader import BUILTIN_RECIPE_NAMES
from synth.augmentation.class_colours import fit_recipe
from synth.core.geometry import Floats
from synth.dataset.yolo_dataset import DatasetItem
from synth.detection.arguments import check_numbers, check_paths, check_size, require_path
from synth.detection.fingerprints import list_digests
from synth.detection.metadata import ModelMetadata
from synth.models.backbones import compute_weights_digest
from synth.models.base import HUB_WEIGHTS, RANDOM_WEIGHTS, DetectionModel, ModelConfig
from synth.models.registry import MODEL_SPECS
from synth.training.checkpoint import History, InputDigests, RunDirectory, export_onnx
from synth.training.config import Budget, Settings, TrainingOptions
from synth.training.dataloader import BatchDataset, open_batch_stream
from synth.training.devices import choose_device, describe_device, select_precision
from synth.training.samples import BoxStatistics, TrainingDataset, open_dataset, open_photos
from synth.training.trainer import Trainer, TrainingLoop, Validator, select_validation_size
from synth.utils.concurrency import count_usable_cores
from synth.utils.errors import SynthError
from synth.utils.progress import NULL_PROGRESS, Progress

_RUNS_DIRECTORY = Path("runs")
_MAX_WORKER_COUNT = 64
_DEFAULT_MINUTES = {"cpu": 30, "cuda": 10}
_MIN_USEFUL_STEPS = 200


@dataclass(frozen=True)
class TrainingResult:
    folder: Path  # the run directory
    model: Path  # the ONNX file
    history: History

    @property
    def map50(self) -> float | None:
        """The last mAP50 on a sample of the validation images, or None if there are none."""
        return self.history.scores[-1].map50 if self.history.scores else None

    @property
    def data_wait(self) -> float:
        """The fraction of step time that was spent waiting for a batch."""
        return self.history.waiting_seconds / self.history.stepping_seconds


def _load_recipe(name: str | Path) -> tuple[Recipe, str]:
    """Return the recipe and its name. The name of a recipe file includes a content digest."""
    try:
        recipe = load_recipe(name)
    except RecipeError as error:
        raise SynthError(str(error)) from None
    if recipe.name in BUILTIN_RECIPE_NAMES:
        return recipe, recipe.name
    digest = hashlib.sha256(ascii(recipe.pipeline).encode()).hexdigest()[:8]
    return recipe, f"{recipe.name} {digest}"


def _resolve_worker_count(requested: int | None, device: torch.device) -> int:
    if requested is not None:
        if not 0 <= requested <= _MAX_WORKER_COUNT:
            raise SynthError(f"--workers is {requested}; expected 0 to {_MAX_WORKER_COUNT}.")
        return requested
    if device.type == "cpu":
        return 1 + torch.get_num_threads() // 6
    return max(1, min(count_usable_cores() - 1, 14))


def build_network(
    settings: Settings, box_sizes_wh: Floats, weights: str, load_weights: bool = True
) -> DetectionModel:
    """Build the model that `settings` describes, seeded. See `ModelConfig` for the arguments."""
    torch.manual_seed(settings.seed)
    spec = MODEL_SPECS[settings.model]
    size = None
    if settings.size and settings.backbone:
        size = spec.sizes[settings.size]._replace(backbone=settings.backbone)
    config = ModelConfig(
        class_count=len(settings.class_names),
        box_sizes_wh=box_sizes_wh,
        crop_px=settings.crop,
        pyramid_levels=settings.levels,
        size=size,
        weights=weights,
        load_weights=load_weights,
    )
    return spec.build_model(config)


def _list_input_directories(
    datasets: list[TrainingDataset], validation_items: list[DatasetItem]
) -> set[Path]:
    items = [*validation_items, *(item for dataset in datasets for item in dataset.yolo.items)]
    return {dataset.yolo.root for dataset in datasets} | {item.image_path.parent for item in items}


def _find_changed_inputs(
    previous: History, digests: InputDigests, weights: str | None, progress: Progress
) -> Iterator[str]:
    """Yield a phrase for each input whose content differs from what `previous` started with."""
    stored = previous.digests
    if stored is None:
        progress.log_message(
            "This run stores no digest of its images, so only the labels are compared."
        )
    elif stored.images != digests.images:
        yield "other images (the labels are the same, but the image files changed)"
    elif stored.real_images != digests.real_images:
        yield "other real photos (the labels are the same, but the image files changed)"
    if previous.settings.backbone and weights and weights != RANDOM_WEIGHTS:
        weights_digest = compute_weights_digest(previous.settings.backbone, weights)
        if not (stored and stored.weights and weights_digest):
            progress.log_message(f"--weights {weights} is not read: the run keeps its own weights.")
        elif stored.weights != weights_digest:
            yield f"other initial weights than --weights {weights}"
    elif stored and stored.weights and stored.has_local_weights:
        progress.log_message(
            "This run started from --weights files, and not from the hub's weights."
        )


def _log_configuration(loop: TrainingLoop, image_count: int, precision: torch.dtype) -> None:
    settings = loop.history.settings
    width, height = settings.input_wh
    name = f"{settings.model} ({settings.backbone})" if settings.backbone else settings.model
    samples = f"crops of {settings.crop} px" if settings.crop else "whole frames"
    loop.progress.log_message(
        f"Training {name} on {image_count} images for {loop.budget}: input {width}x{height}, "
        f"batches of {settings.batch} {samples}, {str(precision).removeprefix('torch.')} on "
        f"{describe_device(loop.device)}."
    )
    if loop.history.steps:
        loop.progress.log_message(f"Resuming from step {loop.history.steps}.")
    if not loop.validator.has_labels:
        loop.progress.log_message(
            "The dataset has no labelled validation images, so no score is shown."
        )


def train(
    dataset: str | Path,
    out: str | Path | None = None,
    *,
    model: str = "default",
    steps: int | None = None,
    minutes: float | None = None,
    real: str | Path | None = None,
    real_share: float | None = None,
    size: str | None = None,
    backbone: str | None = None,
    weights: str | Path | None = None,
    input_wh: tuple[int, int] | None = None,
    crop: int | str | None = None,
    batch: int | None = None,
    recipe: str | Path | None = None,
    paste: bool | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress = NULL_PROGRESS,
) -> TrainingResult:
    """Train a detector, or resume the run in `out`, and export it as `out/model.onnx`.

    An argument of None selects the default for the model, the data and the device. Batches are
    prepared in subprocesses, so on Windows and macOS call this under `if __name__ == "__main__":`.

    Args:
        dataset: A YOLO dataset directory, or its `data.yaml`.
        out: A new or empty directory, or a run to resume. By default `runs/DATASET-MODEL`.
        model: One of `synth.models.MODELS`.
        steps: The budget in optimiser steps.
        minutes: The budget in minutes, instead of `steps`.
        real: A YOLO dataset of real photos to mix into each batch.
        real_share: The fraction of each batch that is sampled from `real`.
        size: "small", "medium" or "large", for the default model.
        backbone: A timm model name, or two joined by "+", instead of the backbone of `size`.
        weights: A directory with `NAME/model.safetensors` for each backbone model, or "none" for
            random weights. By default they are downloaded.
        input_wh: The width and height in pixels that images are resized to fit.
        crop: "auto", "whole" for whole frames, or the crop side in pixels.
        batch: The number of images per step.
        recipe: The name or file of an augmentation recipe.
        paste: Whether to apply copy-paste augmentation.
        seed: The seed for weight initialisation, sampling and augmentation.
        device: "auto", "cpu" or "gpu".
        workers: The number of data loader processes; 0 loads in this process.
        progress: Receives messages and progress updates.

    Raises:
        SynthError: An argument or input is invalid, or `out` contains a different run.
    """
    require_path("dataset", dataset)
    check_paths(out=out, real=real, weights=weights)
    check_numbers(minutes=minutes, real_share=real_share)
    check_numbers(steps=steps, batch=batch, seed=seed, workers=workers, are_integers=True)
    if not isinstance(crop, str):
        check_numbers(crop=crop, are_integers=True)
    if input_wh is not None:
        check_size("input_wh", input_wh)
    start_time_s = time.monotonic()
    weights = None if weights is None else str(weights)
    options = TrainingOptions(
        model, size, backbone, weights, input_wh, crop, batch, bool(real), real_share, seed, paste
    )
    budget = Budget(steps, minutes)
    defaults = MODEL_SPECS[model].defaults
    augmentation, recipe_name = _load_recipe(recipe or defaults.recipe)
    torch_device = choose_device(device, progress)
    worker_count = _resolve_worker_count(workers, torch_device)
    main_dataset, validation_items = open_dataset(dataset, progress)
    class_names = main_dataset.yolo.class_names
    real_dataset = open_photos(real, class_names, progress) if real else None
    if steps is None and minutes is None:
        steps = defaults.steps_per_class and defaults.steps_per_class * len(class_names)
        budget = Budget(steps, None if steps else _DEFAULT_MINUTES[torch_device.type])

    run = RunDirectory(Path(out or _RUNS_DIRECTORY / f"{main_dataset.yolo.root.name}-{model}"))
    datasets = [main_dataset, real_dataset] if real_dataset else [main_dataset]
    run.validate(_list_input_directories(datasets, validation_items))
    digests = InputDigests(
        images=main_dataset.image_digest,
        real_images=real_dataset.image_digest if real_dataset else None,
        weights=None,
        has_local_weights=weights not in (None, RANDOM_WEIGHTS),
    )
    previous = run.read_history()
    statistics = BoxStatistics.from_dataset(main_dataset)
    previous_settings = previous.settings if previous else None
    settings = options.resolve_settings(
        main_dataset, real_dataset, statistics, recipe_name, torch_device, previous_settings
    )
    if previous:
        differences = previous.settings.describe_differences(settings)
        differences = differences or [*_find_changed_inputs(previous, digests, weights, progress)]
        if differences:
            raise SynthError(
                f"{run.path} contains a run with {', '.join(differences)}. Nothing was changed. To "
                "resume it, repeat its command; for a new run, choose another --out."
            )
        is_spent = budget.compute_spent_fraction(previous.steps, previous.seconds, 0) >= 1
        finished = previous.finished_budget
        if finished and (finished == str(budget) or is_spent) and run.model_path.exists():
            progress.log_message(
                f"This run has completed its {finished}. Increase the budget to continue."
            )
            return TrainingResult(run.path, run.model_path, previous)

    # Everything that can reject the arguments runs before the directory is created.
    box_sizes_wh = statistics.scale_sizes(settings.input_wh)
    network = build_network(settings, box_sizes_wh, weights or HUB_WEIGHTS, not previous)
    if not previous and settings.backbone:
        digests.weights = compute_weights_digest(settings.backbone, weights or HUB_WEIGHTS)
    fingerprints = [fingerprint for source in datasets for fingerprint in source.fingerprints]
    metadata = ModelMetadata(
        model=model,
        class_names=class_names,
        input_wh=settings.input_wh,
        nms_iou=defaults.nms_iou,
        votes=defaults.use_box_voting,
        training_digests=list_digests(fingerprints),
    )
    validation_size = select_validation_size(network, metadata, torch_device)
    validator = Validator(main_dataset.yolo, validation_items, metadata, validation_size)
    precision = select_precision(torch_device)
    trainer = Trainer(network, defaults, torch_device, precision)
    augmentation = fit_recipe(augmentation, main_dataset.yolo, progress)
    batches = BatchDataset(main_dataset, real_dataset, augmentation, settings, max(worker_count, 1))

    with run.open_for_writing(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        if run.read_history() != previous:
            raise SynthError(f"Another `synth train` just wrote to {run.path}. Run this again.")
        history = previous or History(settings=settings)
        history.digests = history.digests or digests
        history.finished_budget = None
        if previous:
            trainer.restore_state(run.read_state())
        start_time_s -= history.seconds
        loop = TrainingLoop(
            trainer, validator, run, history, budget, torch_device, progress, start_time_s
        )
        _log_configuration(loop, len(main_dataset.yolo.items), precision)
        try:
            with open_batch_stream(batches, history.steps, worker_count) as stream:
                loop.run_steps(stream)
            loop.run_final_validation()
            confidence = validator.calibrate_threshold(trainer.ema_network, torch_device)
            metadata = metadata.model_copy(update={"confidence": confidence})
            export_onnx(trainer.ema_network, metadata, run.model_path)
            progress.log_message(
                f"Confidence threshold, calibrated and stored with the model: {confidence}"
            )
            history.confidence = confidence
            history.finished_budget = str(budget)
        finally:
            if history.steps:
                loop.save_checkpoint()
    if budget.minutes and history.steps < _MIN_USEFUL_STEPS:
        progress.log_message(
            f"Only {history.steps} steps ran in {budget}, too few to converge. Repeat the command "
            "with a larger --minutes to continue."
        )
    return TrainingResult(run.path, run.model_path, history)
