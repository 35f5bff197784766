"""The user's training options, the settings resolved from them, and the training budget."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict

from synth.models.anchor_free import ImagePyramid
from synth.models.base import RANDOM_WEIGHTS
from synth.models.registry import MODEL_SPECS
from synth.training.samples import (
    MAX_SIDE_PX,
    MIN_SIDE_PX,
    BoxStatistics,
    TrainingDataset,
    round_up_to_stride,
)
from synth.utils.errors import SynthError, suggest_choice

# Values of `crop` other than a side in pixels.
AUTO_CROP = "auto"
WHOLE_FRAME = "whole"
_MAX_BATCH_SIZE = 1024
_MAX_STEPS = 100_000_000
_MAX_MINUTES = 100_000
_DEFAULT_BATCH_SIZES = {"cpu": 8, "cuda": 48}
_DEFAULT_REAL_FRACTION = 0.2


class Settings(BaseModel):
    """Everything that must match to resume a run. The field names are stored in checkpoints."""

    model_config = ConfigDict(frozen=True)

    model: str
    size: str | None  # None for a model without sizes
    backbone: str | None  # likewise
    pretrained: bool
    class_names: list[str]
    dataset: str  # a digest of the labels
    real: str | None  # likewise
    real_share: float
    input_wh: tuple[int, int]
    crop: int | None  # None for whole frames
    levels: int  # of the image pyramid
    paste: bool
    batch: int
    recipe: str
    seed: int

    @property
    def pyramid(self) -> ImagePyramid:
        return ImagePyramid(self.levels, self.crop or 0)

    def describe_differences(self, other: Settings) -> list[str]:
        """Return a phrase with this run's value for each field that differs in `other`."""
        phrases = {
            "pretrained": "pretrained weights" if self.pretrained else "--weights none",
            "dataset": "another dataset",
            "real": "other real photos",
            "input_wh": "--input {}x{}".format(*self.input_wh),
            "crop": f"--crop {self.crop or WHOLE_FRAME}",
            "levels": "other box sizes",
            "paste": "--paste" if self.paste else "--no-paste",
        }
        return [
            phrases.get(key, f"--{key.replace('_', '-')} {value}")
            for key, value in self
            if value != getattr(other, key) and key != "class_names"
        ]


@dataclass(frozen=True)
class TrainingOptions:
    """Validated arguments of `train`. None selects the default for the model, data and device."""

    model: str
    size: str | None
    backbone: str | None
    weights: str | None
    input_wh: tuple[int, int] | None
    crop: int | str | None
    batch: int | None
    has_real: bool
    real_share: float | None
    seed: int
    paste: bool | None = None

    def __post_init__(self) -> None:
        if self.model not in MODEL_SPECS:
            raise SynthError(
                f"Unknown model '{self.model}'. {suggest_choice(self.model, MODEL_SPECS)}"
            )
        sizes = MODEL_SPECS[self.model].sizes
        if not sizes and (self.size or self.backbone or self.weights):
            supported = " or ".join(name for name, spec in MODEL_SPECS.items() if spec.sizes)
            raise SynthError(
                f"--size, --backbone and --weights are for the {supported} model. {self.model} has "
                "one size and starts from random weights, so omit them."
            )
        if self.size not in (None, *sizes):
            raise SynthError(f"Unknown size '{self.size}'. {suggest_choice(str(self.size), sizes)}")
        if isinstance(self.crop, str) and self.crop not in (AUTO_CROP, WHOLE_FRAME):
            raise SynthError(
                f"--crop is '{self.crop}'; expected {AUTO_CROP}, {WHOLE_FRAME} or a side in pixels."
            )
        sides = [("--input", side) for side in self.input_wh or ()] + [("--crop", self.crop)]
        for option, side in sides:
            if isinstance(side, int) and not MIN_SIDE_PX <= side <= MAX_SIDE_PX:
                raise SynthError(
                    f"{option} has a side of {side}; expected {MIN_SIDE_PX} to {MAX_SIDE_PX}."
                )
        if self.batch is not None and not 1 <= self.batch <= _MAX_BATCH_SIZE:
            raise SynthError(f"--batch is {self.batch}; expected 1 to {_MAX_BATCH_SIZE}.")
        if self.real_share is not None and not self.has_real:
            raise SynthError("--real-share requires --real. Add --real DIR.")
        if self.real_share is not None and not 0 < self.real_share < 1:
            raise SynthError(f"--real-share is {self.real_share}; expected over 0 and under 1.")
        if not 0 <= self.seed < 2**63:
            raise SynthError(f"--seed is {self.seed}; expected 0 to 2**63 - 1.")

    def _resolve_size_and_backbone(
        self, device: torch.device, previous: Settings | None
    ) -> tuple[str, str] | tuple[None, None]:
        spec = MODEL_SPECS[self.model]
        if not spec.sizes:
            return None, None
        previous_size = previous.size if previous and previous.size in spec.sizes else None
        default_size = spec.size_by_device.get(device.type, next(iter(spec.sizes)))
        size = self.size or previous_size or default_size
        previous_backbone = previous.backbone if previous and previous.size == size else None
        return size, self.backbone or previous_backbone or spec.sizes[size].backbone

    def resolve_settings(
        self,
        dataset: TrainingDataset,
        real_dataset: TrainingDataset | None,
        statistics: BoxStatistics,
        recipe_name: str,
        device: torch.device,
        previous: Settings | None,
    ) -> Settings:
        """Fill in the defaults.

        Device-dependent values come from the `previous` session, so a run can change machines.
        """
        spec = MODEL_SPECS[self.model]
        defaults = spec.defaults
        size, backbone = self._resolve_size_and_backbone(device, previous)
        width, height = self.input_wh or defaults.input_wh or statistics.select_input_wh()
        input_wh = round_up_to_stride(width), round_up_to_stride(height)
        crop = self.crop or (AUTO_CROP if defaults.use_crops else WHOLE_FRAME)
        if not isinstance(crop, str):
            crop_px = round_up_to_stride(crop)
        elif size:
            crop_px = spec.sizes[size].crop_px
        else:
            crop_px = statistics.select_crop_side(input_wh)
        max_side_px = statistics.estimate_max_side(input_wh)
        if real_dataset:
            real_statistics = BoxStatistics.from_dataset(real_dataset)
            max_side_px = max(max_side_px, real_statistics.estimate_max_side(input_wh))
        has_pyramid = defaults.use_pyramid and crop != WHOLE_FRAME
        if self.paste and not statistics.has_shapes:
            raise SynthError("--paste needs masks or polygons, but this dataset has only boxes.")
        default_paste = defaults.use_copy_paste and dataset.is_scattered and statistics.has_shapes
        device_batch_size = previous.batch if previous else _DEFAULT_BATCH_SIZES[device.type]
        return Settings(
            model=self.model,
            size=size,
            backbone=backbone,
            pretrained=backbone is not None and self.weights != RANDOM_WEIGHTS,
            class_names=dataset.yolo.class_names,
            dataset=dataset.label_digest,
            real=real_dataset.label_digest if real_dataset else None,
            real_share=(self.real_share or _DEFAULT_REAL_FRACTION) if real_dataset else 0.0,
            input_wh=input_wh,
            crop=None if crop == WHOLE_FRAME else crop_px,
            levels=ImagePyramid.from_object_side(max_side_px, crop_px).levels if has_pyramid else 1,
            paste=default_paste if self.paste is None else self.paste,
            batch=self.batch or defaults.batch_size or device_batch_size,
            recipe=recipe_name,
            seed=self.seed,
        )


@dataclass(frozen=True)
class Budget:
    """The length of a run, in either `steps` or `minutes`."""

    steps: int | None
    minutes: float | None

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise SynthError("--steps and --minutes both set the budget. Pass only one.")
        if self.steps is not None and not 1 <= self.steps <= _MAX_STEPS:
            raise SynthError(f"--steps is {self.steps}; expected 1 to {_MAX_STEPS:,}.")
        if self.minutes is not None and not 0 < self.minutes <= _MAX_MINUTES:
            raise SynthError(
                f"--minutes is {self.minutes:g}; expected over 0 and up to {_MAX_MINUTES:,}."
            )

    def __str__(self) -> str:
        """Return the text that `History.finished_budget` stores."""
        return f"{self.steps} steps" if self.steps else f"{self.minutes:g} minutes"

    @property
    def progress_total(self) -> int:
        return self.steps or 100

    @property
    def progress_unit(self) -> str:
        return "steps" if self.steps else "%"

    def compute_spent_fraction(self, step_count: int, elapsed_s: float, reserved_s: float) -> float:
        """Return the fraction of the budget that is spent.

        `reserved_s`, up to a fifth of a time budget, is kept for the last validation and export.
        """
        if self.minutes is None:
            return step_count / self.progress_total
        return elapsed_s / max(60 * self.minutes - reserved_s, 48 * self.minutes)
