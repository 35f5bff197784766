"""The interface that every detector implements, and shared box and anchor utilities.

The attribute names of submodules, parameters and buffers in this package are checkpoint keys.
Renaming one prevents existing runs from resuming.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from synth.core.geometry import Floats
from synth.models.layers import build_output_layer
from synth.models.registry import SizePreset

CLASS_MAP_STRIDE = 8
# Values of a class map, in which class k is k + 1.
BACKGROUND_CLASS = 0
UNKNOWN_CLASS = -1
# Values of `ModelConfig.weights` other than a path.
HUB_WEIGHTS = "hub"
RANDOM_WEIGHTS = "none"
ANCHORS_PER_HEAD = 3
BOX_FIELD_COUNT = 5  # x, y, width, height and objectness; the class logits follow
_OBJECTNESS_PRIOR = 0.01

Losses = dict[str, Tensor]
ParameterGroup = dict[str, Any]  # in the format of torch.optim


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """The argument of a model's builder."""

    class_count: int
    box_sizes_wh: Floats  # (n, 2): a sample of the training boxes, in input pixels
    crop_px: int | None = None  # None for whole frames
    pyramid_levels: int = 1
    size: SizePreset | None = None  # with the user's backbone; None for a model without sizes
    weights: str = RANDOM_WEIGHTS  # of the backbone
    load_weights: bool = True  # False if a checkpoint will supply them


@dataclass(frozen=True)
class Targets:
    """The ground truth of a batch."""

    image_indices: Tensor  # (n,)
    class_ids: Tensor  # (n,)
    boxes_xyxy: Tensor  # (n, 4) pixels
    class_map: Tensor  # (batch, height / 8, width / 8); UNKNOWN_CLASS where an object has no mask
    ignore_mask: Tensor  # bool, same shape: cells of objects that are too occluded to label

    def sample_ignore_mask(self, stride: int) -> Tensor:
        step = stride // CLASS_MAP_STRIDE
        return self.ignore_mask[:, step // 2 :: step, step // 2 :: step]


class DetectionModel(nn.Module, ABC):
    """A detector network. Subclasses implement `predict`, `decode` and `compute_losses`."""

    max_cpu_pixels = 2**62  # per training pass; a CPU cannot retry after running out of memory

    @abstractmethod
    def predict(self, pixels: Tensor) -> list[Tensor]:
        """Return raw output maps for float `(batch, 3, height, width)` pixels from 0 to 255."""

    @abstractmethod
    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return boxes and scores in the layout that `synth.detection.metadata` specifies."""

    @abstractmethod
    def compute_losses(self, maps: Sequence[Tensor], targets: Targets) -> Losses:
        """Return the weighted loss terms by name. Their sum is the mean loss per image."""

    def compute_maps(self, images: Tensor, levels: Tensor | None = None) -> list[Tensor]:
        """Return raw output maps for uint8 `images`, which come from these pyramid `levels`."""
        return self.predict(to_float_nchw(images))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes and scores for uint8 RGB `images` of shape `(batch, height, width, 3)`."""
        return self.decode(self.compute_maps(images))

    def build_parameter_groups(self, learning_rate: float) -> list[ParameterGroup]:
        return group_by_weight_decay(self, learning_rate)


def to_float_nchw(images: Tensor) -> Tensor:
    # The permutation copies nothing, and yields the faster channels-last memory format.
    return images.permute(0, 3, 1, 2).float()


def group_by_weight_decay(module: nn.Module, learning_rate: float) -> list[ParameterGroup]:
    """Return a group of weights with decay, and a group of biases and norm gains without it."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    weights = [parameter for parameter in trainable if parameter.ndim > 1]
    biases = [parameter for parameter in trainable if parameter.ndim <= 1]
    return [
        {"params": weights, "lr": learning_rate},
        {"params": biases, "lr": learning_rate, "weight_decay": 0.0},
    ]


def to_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def make_cell_grid(features: Tensor) -> Tensor:
    """Return the column and row of each cell of a feature map, with shape `(2, height * width)`."""
    rows, columns = (torch.arange(side, device=features.device) for side in features.shape[-2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1]).flatten(1).float()


def compute_box_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the IoU of `(..., 4)` boxes, which are broadcast against each other."""
    top_left = torch.maximum(first_xyxy[..., :2], second_xyxy[..., :2])
    sides = (torch.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:]) - top_left).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    first_area, second_area = (
        (box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1])
        for box in (first_xyxy, second_xyxy)
    )
    return intersection / (first_area + second_area - intersection).clamp(min=1e-9)


def to_centres_and_sizes(boxes_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    top_left, bottom_right = boxes_xyxy[..., :2], boxes_xyxy[..., 2:]
    return (top_left + bottom_right) / 2, bottom_right - top_left


def to_xyxy(centres: Tensor, sizes: Tensor, dim: int = -1) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim)


def cluster_anchors(sizes_wh: Floats, anchor_count: int) -> Floats:
    """Return `(anchor_count, 2)` box sizes by k-means++, smallest first.

    Clustering is in log space because IoU depends only on the ratio of two sizes.
    """
    # Scaled copies mimic augmentation, and separate the anchors when all boxes are equal.
    log_scales = np.log([0.8, 0.9, 0.95, 1, 1, 1, 1.05, 1.1, 1.25])
    points = (np.log(sizes_wh) + log_scales[:, None, None]).reshape(-1, 2).astype(np.float32)
    cv2.setRNGSeed(0)
    criteria = cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_MAX_ITER, 100, 1e-4
    labels = np.empty(0, np.int32)
    centres = cv2.kmeans(points, anchor_count, labels, criteria, 3, cv2.KMEANS_PP_CENTERS)[2]
    return np.asarray(np.exp(centres[np.argsort(centres.sum(axis=1))]))


def split_by_anchor(features: Tensor) -> Tensor:
    """Reshape a head's output map to `(batch, anchor, field, cell)`."""
    flat = features.flatten(2)
    return torch.unflatten(flat, 1, (ANCHORS_PER_HEAD, features.shape[1] // ANCHORS_PER_HEAD))


def compute_prior_logits(class_count: int) -> Tensor:
    """Return one anchor's initial biases: low objectness and equally likely classes."""
    class_logits = [to_logit(1 / (class_count + 1))] * class_count
    return torch.tensor([0, 0, 0, 0, to_logit(_OBJECTNESS_PRIOR), *class_logits])


def build_prediction_layer(in_channels: int, class_count: int) -> nn.Conv2d:
    """Build the linear convolution that ends a YOLO head."""
    biases = compute_prior_logits(class_count).repeat(ANCHORS_PER_HEAD)
    return build_output_layer(in_channels, biases)


class AnchorBasedDetector(DetectionModel):
    """A YOLO detector with one head per stride, and anchors clustered from the training boxes."""

    def __init__(self, strides: Sequence[int], box_sizes_wh: Floats) -> None:
        super().__init__()
        self.strides = strides
        anchors_wh = cluster_anchors(box_sizes_wh, ANCHORS_PER_HEAD * len(strides))
        self.anchors_wh = nn.Buffer(torch.from_numpy(anchors_wh).view(-1, ANCHORS_PER_HEAD, 2))

    @abstractmethod
    def decode_offsets_and_scales(self, xy: Tensor, wh: Tensor) -> tuple[Tensor, Tensor]:
        """Return the centre's offset from its cell's corner in cells, and the size in anchors."""

    def decode_head_boxes(self, head_index: int, features: Tensor) -> Tensor:
        """Return one head's boxes in pixels, with shape `(batch, anchor, 4, cell)`."""
        fields = split_by_anchor(features)
        offsets, scales = self.decode_offsets_and_scales(fields[:, :, :2], fields[:, :, 2:4])
        centres = (offsets + make_cell_grid(features)) * self.strides[head_index]
        return to_xyxy(centres, scales * self.anchors_wh[head_index, :, :, None], dim=2)

    def decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        # onnxruntime is fastest if the cell axis stays last until the end.
        boxes, scores = [], []
        for head_index, features in enumerate(maps):
            probabilities = split_by_anchor(features)[:, :, 4:].sigmoid()
            boxes.append(self.decode_head_boxes(head_index, features).transpose(2, 3).flatten(1, 2))
            head_scores = probabilities[:, :, :1] * probabilities[:, :, 1:]
            scores.append(head_scores.transpose(2, 3).flatten(1, 2))
        return torch.cat(boxes, 1), torch.cat(scores, 1)
