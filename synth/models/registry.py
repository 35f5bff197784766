"""The model registry. The CLI imports it, so it must not import torch or NumPy.

To add a detector, write a module with a `DetectionModel` subclass and a function that builds it
from a `ModelConfig`. Then add a `ModelSpec` that names the function to `MODEL_SPECS`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from synth.models.base import DetectionModel, ModelConfig

_LINEAR_WARMUP_STEPS = 60
# The SCARA paper's schedule.
_BURN_IN_STEPS = 160
_DECAY_PER_KILOSTEP = 0.1
_PAPER_KILOSTEPS = 16


def _compute_warmup_factor(step: int, spent_fraction: float, warmup_steps: int) -> float:
    """Ramp from 0 to 1 over `warmup_steps`, or over a tenth of the budget if that is shorter."""
    return min(1.0, max((step + 1) / warmup_steps, 10 * spent_fraction))


def compute_linear_schedule(step: int, spent_fraction: float) -> float:
    """Return the learning-rate factor: warm-up, a plateau, then linear decay."""
    decay = min(1.0, 0.02 + 1.4 * (1 - spent_fraction))
    return _compute_warmup_factor(step, spent_fraction, _LINEAR_WARMUP_STEPS) * decay


def compute_exponential_schedule(step: int, spent_fraction: float) -> float:
    """Return the learning-rate factor: Darknet's burn-in, then exponential decay."""
    decay = math.exp(-_DECAY_PER_KILOSTEP * _PAPER_KILOSTEPS * spent_fraction)
    return _compute_warmup_factor(step, spent_fraction, _BURN_IN_STEPS) ** 4 * decay


@dataclass(frozen=True)
class TrainingDefaults:
    """A model's hyperparameters. The arguments of `synth.train` override some of them."""

    optimiser: str = "AdamW"  # a class in torch.optim that takes `betas` and `fused`
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.03
    learning_rate: float = 2e-3
    schedule: Callable[[int, float], float] = compute_linear_schedule
    batch_size: int | None = 16  # None: chosen for the device
    minibatch_size: int | None = None  # images per forward pass; None: as many as fit in memory
    steps_per_class: int | None = None  # None: the budget is in minutes
    input_wh: tuple[int, int] | None = None  # None: chosen from the box sizes
    recipe: str = "transfer"
    use_crops: bool = False  # otherwise whole frames
    use_pyramid: bool = False  # the model must then support `ModelConfig.pyramid_levels`
    use_copy_paste: bool = False  # applies only to datasets that suit it
    nms_iou: float = 0.6
    use_box_voting: bool = False  # needs scores that predict IoU


class SizePreset(NamedTuple):
    """The architecture that one value of `--size` selects."""

    backbone: str
    head_channels: int
    crop_px: int


@dataclass(frozen=True)
class ModelSpec:
    """A registry entry: how to build a model, and how to train it by default."""

    builder: str  # "module:function", imported on first use
    defaults: TrainingDefaults = TrainingDefaults()
    # Only a model with sizes has a timm backbone and takes --size, --backbone and --weights.
    sizes: Mapping[str, SizePreset] = field(default_factory=dict)
    size_by_device: Mapping[str, str] = field(default_factory=dict)  # otherwise the first size

    def build_model(self, config: ModelConfig) -> DetectionModel:
        builder: Callable[[ModelConfig], DetectionModel] = resolve_name(self.builder)
        return builder(config)


MODEL_SPECS = {
    "default": ModelSpec(
        "synth.models.anchor_free:build_anchor_free",
        TrainingDefaults(
            batch_size=None,
            use_crops=True,
            use_pyramid=True,
            use_copy_paste=True,
            nms_iou=0.5,
            use_box_voting=True,
        ),
        sizes={
            "small": SizePreset("convnext_atto.d2_in1k", 96, 160),
            "medium": SizePreset(
                "convnext_atto.d2_in1k+vit_small_patch14_reg4_dinov2.lvd142m", 96, 160
            ),
            "large": SizePreset(
                "convnext_tiny.fb_in22k+vit_base_patch14_reg4_dinov2.lvd142m", 192, 224
            ),
        },
        size_by_device={"cpu": "medium", "cuda": "large"},
    ),
    "robonet-rt": ModelSpec(
        "synth.models.robonet:Robonet",
        TrainingDefaults(
            optimiser="Adam",
            betas=(0.9, 0.999),
            weight_decay=5e-4,
            learning_rate=5e-4,
            schedule=compute_exponential_schedule,
            minibatch_size=8,
            steps_per_class=2000,
            input_wh=(960, 512),
            recipe="paper",
        ),
    ),
    "yolov5s": ModelSpec("synth.models.yolov5:build_yolov5s"),
    "yolov5-ytiny": ModelSpec("synth.models.yolov5:build_yolov5_ytiny"),
    "yolov5s-gs": ModelSpec("synth.models.yolov5:build_yolov5s_gs"),
    "yolov5s-ca": ModelSpec("synth.models.yolov5:build_yolov5s_ca"),
}
