"""The `default` model: an anchor-free head on a timm backbone, run on an image pyramid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from synth.detection.boxes import PAD_VALUE
from synth.detection.metadata import STRIDE
from synth.models.backbones import MAX_TILE_PX, Backbone
from synth.models.base import (
    CLASS_MAP_STRIDE,
    UNKNOWN_CLASS,
    DetectionModel,
    Losses,
    ModelConfig,
    ParameterGroup,
    Targets,
    compute_box_iou,
    group_by_weight_decay,
    make_cell_grid,
    to_centres_and_sizes,
    to_float_nchw,
    to_logit,
)
from synth.models.layers import build_conv, build_output_layer, upsample_2x

_CELLS_PER_OBJECT = 12
_MIN_HALF_SIDE_PX = 6.0  # so that the smallest box contains a cell centre
_CENTRE_PRIOR_SIGMA = 0.6  # in half box sides

_MAX_PYRAMID_LEVELS = 5
# Ranges of a box's longer side, as fractions of the crop side, over which its score weight ramps.
_RAMP_UP_RANGE = 0.2, 0.3
_RAMP_DOWN_RANGE = 0.78, 0.97
_MAX_SIDE_FRACTION = sum(_RAMP_DOWN_RANGE) / 2

_INITIAL_DISTANCE_PX = 24.0  # from a cell centre to each box edge, before training
_MAX_LOG_DISTANCE = 5.0
_BOX_WEIGHT = 2.0
_MASK_WEIGHT = 2.0
_MAX_TRANSFORMER_CPU_PIXELS = 500_000

_build_relu_conv = partial(build_conv, activation=partial(nn.ReLU, inplace=True))


@torch.no_grad()
def assign_targets(
    cell_centres: Tensor, boxes: Tensor, scores: Tensor, targets: Targets
) -> tuple[Tensor, Tensor, Tensor]:
    """Assign cells to objects by task-aligned learning (Feng et al. 2021).

    A Gaussian centre prior dominates early in training, which saves hundreds of steps.

    Args:
        cell_centres: Shape `(cell, 2)`.
        boxes: Predicted boxes of shape `(batch, cell, 4)`.
        scores: Predicted scores of shape `(batch, cell, class)`.

    Returns:
        The object index, cell index and target score of each match.
    """
    cell_count = len(cell_centres)
    box_centres, sizes = to_centres_and_sizes(targets.boxes_xyxy)
    half_sizes = (sizes / 2).clamp(min=_MIN_HALF_SIDE_PX)
    offsets = (cell_centres - box_centres[:, None]) / half_sizes[:, None]
    is_inside = offsets.abs().amax(2) < 1
    prior = (-offsets.square().sum(2) / (2 * _CENTRE_PRIOR_SIGMA**2)).exp() * is_inside
    ious = compute_box_iou(boxes[targets.image_indices], targets.boxes_xyxy[:, None])
    ious = ious.clamp(min=0.01)
    class_scores = scores[targets.image_indices, :, targets.class_ids].clamp(min=1e-4)
    alignment = prior * ious**3 * class_scores.sqrt()
    alignment, cell_indices = alignment.topk(min(_CELLS_PER_OBJECT, cell_count))
    ious = ious.gather(1, cell_indices) * (alignment > 0)

    # A cell that several objects select goes to the object with the highest IoU.
    flat_indices = targets.image_indices[:, None] * cell_count + cell_indices
    max_ious = ious.new_zeros(len(boxes) * cell_count)
    max_ious.scatter_reduce_(0, flat_indices.flatten(), ious.flatten(), "amax")
    quality = alignment / alignment[:, :1] * ious.amax(1, keepdim=True)
    is_match = (ious == max_ious[flat_indices]) & (alignment > 0)
    object_indices, ranks = is_match.nonzero(as_tuple=True)
    return object_indices, cell_indices[object_indices, ranks], quality[object_indices, ranks]


@dataclass(frozen=True)
class ImagePyramid:
    """Level 0 is the input image, and each further level halves its sides."""

    levels: int = 1
    crop_px: int = 0

    @classmethod
    def from_object_side(cls, side_px: float, crop_px: int) -> Self:
        """Return the smallest pyramid that covers an object whose longer side is `side_px`."""
        return cls(cls(_MAX_PYRAMID_LEVELS, crop_px).select_level(side_px) + 1, crop_px)

    def select_level(self, side_px: float) -> int:
        """Return the finest level that detects an object whose longer side is `side_px`."""
        if self.levels == 1:
            return 0
        scale = max(side_px / (_MAX_SIDE_FRACTION * self.crop_px), 1)
        return min(math.ceil(math.log2(scale)), self.levels - 1)

    def compute_min_side(self, level: int) -> float:
        """Return the side, in pixels of `level`, below which a finer level handles an object."""
        return _RAMP_UP_RANGE[0] * self.crop_px if level else 0

    def compute_score_weights(self, boxes_xyxy: Tensor, level: int) -> Tensor:
        """Return `(..., 1)` weights from 0 to 1, which are 1 for boxes in the range of `level`."""
        sides = (boxes_xyxy[..., 2:] - boxes_xyxy[..., :2]).amax(-1, keepdim=True)

        def compute_ramp(start: float, end: float) -> Tensor:
            return ((sides / self.crop_px - start) / (end - start)).clamp(0, 1)

        weights = sides * 0 + 1
        if level > 0:
            weights = weights * compute_ramp(*_RAMP_UP_RANGE)
        if level < self.levels - 1:
            weights = weights * compute_ramp(*reversed(_RAMP_DOWN_RANGE))
        return weights


def downsample_level(pixels: Tensor) -> Tensor:
    """Halve `(batch, 3, height, width)` pixels, and pad them to a multiple of `STRIDE`."""
    halved = functional.avg_pool2d(pixels, 2)
    bottom, right = (side % STRIDE for side in halved.shape[-2:])  # 0 or STRIDE / 2
    return functional.pad(halved, (0, right, 0, bottom), value=PAD_VALUE)


class AnchorFreeHead(nn.Module):
    """A top-down FPN that predicts scores, edge distances and masks from its finest map."""

    def __init__(
        self, in_channels: Sequence[int], channels: int, class_count: int, level_count: int
    ) -> None:
        super().__init__()
        # The level embedding separates classes that differ only in size.
        self.levels = nn.Parameter(torch.zeros(level_count, channels, 1, 1))
        self.laterals = nn.ModuleList(
            build_conv(count, channels, activation=nn.Identity) for count in in_channels
        )
        self.merges = nn.ModuleList(_build_relu_conv(channels, channels, 3) for _ in in_channels)
        self.scores = nn.Sequential(
            _build_relu_conv(channels, channels, 3),
            build_output_layer(channels, torch.full([class_count], to_logit(0.01))),
        )
        self.reach = nn.Sequential(  # log distances to the four box edges
            _build_relu_conv(channels, channels // 2, 3),
            build_output_layer(channels // 2, torch.zeros(4)),
        )
        mask_priors = torch.tensor([0.85, *[0.15 / class_count] * class_count])
        self.masks = build_output_layer(channels, mask_priors.log())

    def forward(self, maps: Sequence[Tensor], levels: Tensor | int) -> list[Tensor]:
        merged = None
        for index in reversed(range(len(maps))):
            features = self.laterals[index](maps[index]) + self.levels[levels]
            if merged is not None:
                features = features + upsample_2x(merged)
            merged = self.merges[index](features)
        return [self.scores(merged), self.reach(merged), self.masks(merged)]


def _decode_boxes(log_distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(cell, 2)` cell centres and `(batch, cell, 4)` boxes, in pixels."""
    centres = (make_cell_grid(log_distances) + 0.5) * CLASS_MAP_STRIDE
    distances = log_distances.flatten(2).clamp(max=_MAX_LOG_DISTANCE).exp() * _INITIAL_DISTANCE_PX
    boxes = torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)
    return centres.transpose(0, 1), boxes.transpose(1, 2)


class AnchorFreeDetector(DetectionModel):
    def __init__(
        self, class_count: int, backbone: Backbone, head_channels: int, pyramid: ImagePyramid
    ) -> None:
        super().__init__()
        self._pyramid = pyramid
        self.backbone = backbone
        self.head = AnchorFreeHead(
            backbone.out_channels, head_channels, class_count, pyramid.levels
        )
        if backbone.transformer:
            self.max_cpu_pixels = _MAX_TRANSFORMER_CPU_PIXELS

    def predict(self, pixels: Tensor, levels: Tensor | int = 0) -> list[Tensor]:
        return list(self.head(self.backbone(pixels), levels))

    def compute_maps(self, images: Tensor, levels: Tensor | None = None) -> list[Tensor]:
        return self.predict(to_float_nchw(images), 0 if levels is None else levels)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pixels = to_float_nchw(images)
        all_boxes, all_scores = [], []
        for level in range(self._pyramid.levels):
            pixels = downsample_level(pixels) if level else pixels
            boxes, scores = self.decode(self.predict(pixels, level))
            all_boxes.append(boxes * 2**level)
            all_scores.append(scores * self._pyramid.compute_score_weights(boxes, level))
        return torch.cat(all_boxes, 1), torch.cat(all_scores, 1)

    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return _decode_boxes(maps[1])[1], maps[0].sigmoid().flatten(2).transpose(1, 2)

    def compute_losses(self, maps: Sequence[Tensor], targets: Targets) -> Losses:
        """Return quality focal loss for scores, GIoU for boxes and cross-entropy for masks."""
        class_logits, log_distances, mask_logits = maps
        logits = class_logits.flatten(2).transpose(1, 2)
        cell_centres, boxes = _decode_boxes(log_distances)
        scores = logits.sigmoid()
        object_indices, cell_indices, quality = assign_targets(cell_centres, boxes, scores, targets)
        image_indices = targets.image_indices[object_indices]
        target_scores = torch.zeros_like(scores)
        target_scores[image_indices, cell_indices, targets.class_ids[object_indices]] = quality
        loss_mask = ~targets.ignore_mask.flatten(1)
        loss_mask[image_indices, cell_indices] = True
        cross_entropy = functional.binary_cross_entropy_with_logits(
            logits, target_scores, reduction="none"
        )
        focal_loss = cross_entropy * (scores - target_scores).square() * loss_mask[..., None]
        box_loss = generalized_box_iou_loss(
            boxes[image_indices, cell_indices], targets.boxes_xyxy[object_indices]
        )
        # The auxiliary mask loss supervises every cell of an object, not only the assigned ones.
        mask_loss = functional.cross_entropy(
            mask_logits, targets.class_map, ignore_index=UNKNOWN_CLASS, reduction="none"
        )
        normaliser = quality.sum().clamp(min=len(logits))
        return {
            "class": focal_loss.sum() / normaliser,
            "box": _BOX_WEIGHT * (box_loss * quality).sum() / normaliser,
            "mask": _MASK_WEIGHT * mask_loss.mean(),
        }

    def build_parameter_groups(self, learning_rate: float) -> list[ParameterGroup]:
        if not self.backbone.is_pretrained:
            return super().build_parameter_groups(learning_rate)
        head_groups = group_by_weight_decay(self.head, learning_rate)
        return head_groups + self.backbone.build_parameter_groups(learning_rate)


def build_anchor_free(config: ModelConfig) -> AnchorFreeDetector:
    assert config.size, "the registry entry must define sizes"
    tile_px = config.crop_px or MAX_TILE_PX
    backbone = Backbone(config.size.backbone, config.weights, config.load_weights, tile_px)
    pyramid = ImagePyramid(config.pyramid_levels, config.crop_px or 0)
    return AnchorFreeDetector(config.class_count, backbone, config.size.head_channels, pyramid)
