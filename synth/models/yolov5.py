"""YOLOv5s, and three published variants of it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from synth.core.geometry import Floats
from synth.models import layers
from synth.models.base import (
    ANCHORS_PER_HEAD,
    BOX_FIELD_COUNT,
    AnchorBasedDetector,
    Losses,
    ModelConfig,
    Targets,
    build_prediction_layer,
    compute_box_iou,
    compute_prior_logits,
    split_by_anchor,
    to_centres_and_sizes,
    to_xyxy,
)
from synth.models.layers import SpatialPyramidPooling, build_c3, build_ci, build_conv, upsample_2x

_MAX_SCALE = 4.0  # ratio of a box's side to its anchor's, or its inverse
_BOX_WEIGHT = 2.0
_CLASS_WEIGHT = 1.0

StageFactory = Callable[[int, int], nn.Module]  # input and output channels
ConvFactory = Callable[[int, int, int, int], nn.Module]  # also kernel size and stride


class PathAggregation(nn.Module):
    """The PANet neck: a top-down path followed by a bottom-up path."""

    def __init__(
        self,
        channel_counts: Sequence[int],
        make_stage: StageFactory,
        make_conv: ConvFactory = build_conv,
    ) -> None:
        super().__init__()
        channel_pairs = list(pairwise(channel_counts))
        self.narrow = nn.ModuleList(make_conv(coarse, fine, 1, 1) for fine, coarse in channel_pairs)
        self.down = nn.ModuleList(make_stage(2 * fine, fine) for fine, _ in channel_pairs)
        self.shrink = nn.ModuleList(make_conv(fine, fine, 3, 2) for fine, _ in channel_pairs)
        self.up = nn.ModuleList(make_stage(2 * fine, coarse) for fine, coarse in channel_pairs)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        features = maps[-1]
        reduced = []
        for level in reversed(range(len(self.down))):
            reduced.append(self.narrow[level](features))
            features = self.down[level](torch.cat([upsample_2x(reduced[-1]), maps[level]], 1))
        outputs = [features]
        for shrink, up in zip(self.shrink, self.up, strict=True):
            outputs.append(up(torch.cat([shrink(outputs[-1]), reduced.pop()], 1)))
        return outputs


class DecoupledHead(nn.Module):
    """One branch for the classes, and another for box and objectness."""

    def __init__(self, in_channels: int, class_count: int, channels: int = 256) -> None:
        super().__init__()

        def build_branch(priors: Tensor) -> nn.Sequential:
            last = layers.build_output_layer(channels, priors.repeat(ANCHORS_PER_HEAD))
            return nn.Sequential(
                build_conv(channels, channels, 3), build_conv(channels, channels, 3), last
            )

        self.shared = build_conv(in_channels, channels)
        self.branches = nn.ModuleList(
            map(
                build_branch,
                torch.split(compute_prior_logits(class_count), [BOX_FIELD_COUNT, class_count]),
            )
        )

    def forward(self, features: Tensor) -> Tensor:
        features = self.shared(features)
        fields = torch.cat([split_by_anchor(branch(features)) for branch in self.branches], 2)
        return fields.reshape(features.shape[0], -1, *features.shape[2:])


class YoloV5(AnchorBasedDetector):
    def __init__(
        self,
        stages: Sequence[nn.Module],
        neck: nn.Module,
        heads: Sequence[nn.Module],
        box_sizes_wh: Floats,
    ) -> None:
        """Take `stages` that end at strides 8, 16 and 32. With two heads, stride 8 is unused."""
        super().__init__((8, 16, 32)[-len(heads) :], box_sizes_wh)
        self.stages = nn.ModuleList(stages)
        self.neck = neck
        self.heads = nn.ModuleList(heads)

    def predict(self, pixels: Tensor) -> list[Tensor]:
        maps = [pixels]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        merged = self.neck(maps[-len(self.heads) :])
        return [head(features) for head, features in zip(self.heads, merged, strict=True)]

    def decode_offsets_and_scales(self, xy: Tensor, wh: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * xy.sigmoid() - 0.5, _MAX_SCALE * wh.sigmoid().square()

    def _match_targets(
        self, head_index: int, targets: Targets, grid_wh: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the object index, anchor index and `(column, row)` of each positive sample.

        An object matches every anchor of similar size, in its cell and the two nearest cells.
        """
        centres, sizes = to_centres_and_sizes(targets.boxes_xyxy)
        ratios = (sizes[:, None, None] / self.anchors_wh).log().abs().amax(3).exp()
        is_similar = (ratios < _MAX_SCALE) | (ratios == ratios.amin((1, 2), keepdim=True))
        centres = centres / self.strides[head_index]
        directions = torch.where(centres.frac() < 0.5, -1, 1)
        steps = torch.tensor([[0, 0], [1, 0], [0, 1]], device=centres.device)
        cells = centres.long()[:, None] + directions[:, None] * steps
        is_inside = ((cells >= 0) & (cells < grid_wh)).all(2)
        is_match = is_similar[:, head_index, :, None] & is_inside[:, None]
        object_indices, anchor_indices, step_indices = is_match.nonzero(as_tuple=True)
        return object_indices, anchor_indices, cells[object_indices, step_indices]

    def compute_losses(self, maps: Sequence[Tensor], targets: Targets) -> Losses:
        """Return CIoU loss for boxes, and binary cross-entropy for objectness and classes."""
        compute_bce = partial(functional.binary_cross_entropy_with_logits, reduction="sum")
        head_losses = []
        match_count = 0
        for head_index, (features, stride) in enumerate(zip(maps, self.strides, strict=True)):
            fields = split_by_anchor(features)
            height, width = features.shape[2:]
            object_indices, anchor_indices, cells = self._match_targets(
                head_index, targets, features.new_tensor([width, height])
            )
            image_indices = targets.image_indices[object_indices]
            cell_indices = cells[:, 1] * width + cells[:, 0]
            outputs = fields[image_indices, anchor_indices, :, cell_indices]
            target_boxes = targets.boxes_xyxy[object_indices]
            offsets, scales = self.decode_offsets_and_scales(outputs[:, :2], outputs[:, 2:4])
            anchors_wh = self.anchors_wh[head_index, anchor_indices]
            boxes = to_xyxy((offsets + cells) * stride, scales * anchors_wh)
            objectness = features.new_zeros(len(features), ANCHORS_PER_HEAD, height * width)
            map_indices = image_indices * ANCHORS_PER_HEAD + anchor_indices
            flat_indices = map_indices * height * width + cell_indices
            ious = compute_box_iou(boxes.detach(), target_boxes)
            objectness.view(-1).scatter_reduce_(0, flat_indices, ious, "amax")
            loss_mask = ~targets.sample_ignore_mask(stride).flatten(1)[:, None] | (objectness > 0)
            class_count = outputs.shape[1] - BOX_FIELD_COUNT
            one_hot = functional.one_hot(targets.class_ids[object_indices], class_count).float()
            terms = (
                _BOX_WEIGHT * complete_box_iou_loss(boxes, target_boxes, "sum"),
                compute_bce(fields[:, :, 4], objectness, loss_mask.float()),
                _CLASS_WEIGHT * compute_bce(outputs[:, BOX_FIELD_COUNT:], one_hot),
            )
            head_losses.append(torch.stack(terms))
            match_count += len(object_indices)
        totals = torch.stack(head_losses).sum(0) / max(match_count, len(maps[0]))
        return dict(zip(("box", "object", "class"), totals, strict=True))


def _build_stem(channels: int) -> nn.Sequential:
    return build_conv(3, channels, 6, 2)


def _build_csp_darknet(*before_pooling: nn.Module) -> list[nn.Module]:
    return [
        nn.Sequential(
            _build_stem(32),
            build_conv(32, 64, 3, 2),
            build_c3(64, 64),
            build_conv(64, 128, 3, 2),
            build_c3(128, 128, 2),
        ),
        nn.Sequential(build_conv(128, 256, 3, 2), build_c3(256, 256, 3)),
        nn.Sequential(
            build_conv(256, 512, 3, 2),
            build_c3(512, 512),
            *before_pooling,
            SpatialPyramidPooling(512),
        ),
    ]


def _build_coupled_heads(channel_counts: Sequence[int], class_count: int) -> list[nn.Module]:
    return [build_prediction_layer(channels, class_count) for channels in channel_counts]


def build_yolov5s(config: ModelConfig) -> YoloV5:
    channel_counts = 128, 256, 512
    neck = PathAggregation(channel_counts, partial(build_c3, use_shortcut=False))
    return YoloV5(
        _build_csp_darknet(),
        neck,
        _build_coupled_heads(channel_counts, config.class_count),
        config.box_sizes_wh,
    )


def build_yolov5_ytiny(config: ModelConfig) -> YoloV5:
    """Build the aggregate paper's model: CI blocks, fewer channels and no head at stride 8."""
    channel_counts = 144, 256
    stages = [
        nn.Sequential(
            _build_stem(16),
            build_conv(16, 32, 3, 2),
            build_ci(32, 32),
            build_conv(32, 64, 3, 2),
            build_ci(64, 64),
        ),
        nn.Sequential(build_conv(64, 144, 3, 2), build_ci(144, 144)),
        nn.Sequential(build_conv(144, 256, 3, 2), build_ci(256, 256), SpatialPyramidPooling(256)),
    ]
    heads = _build_coupled_heads(channel_counts, config.class_count)
    return YoloV5(stages, PathAggregation(channel_counts, build_ci), heads, config.box_sizes_wh)


def build_yolov5s_gs(config: ModelConfig) -> YoloV5:
    """Build the forklift paper's model: ghost bottlenecks with squeeze-and-excitation for C3."""

    def build_stage(in_channels: int, out_channels: int, depth: int) -> list[nn.Module]:
        first = layers.build_ghost_bottleneck(in_channels, out_channels, stride=2)
        return [
            first,
            *(layers.build_ghost_bottleneck(out_channels, out_channels) for _ in range(depth)),
        ]

    channel_counts = 128, 256, 512
    stages = [
        nn.Sequential(_build_stem(16), *build_stage(16, 64, 1), *build_stage(64, 128, 3)),
        nn.Sequential(*build_stage(128, 256, 3)),
        nn.Sequential(*build_stage(256, 512, 3), SpatialPyramidPooling(512)),
    ]
    neck = PathAggregation(channel_counts, layers.build_ghost_bottleneck, layers.build_ghost_conv)
    return YoloV5(
        stages, neck, _build_coupled_heads(channel_counts, config.class_count), config.box_sizes_wh
    )


def build_yolov5s_ca(config: ModelConfig) -> YoloV5:
    """Build the production-line paper's model: coordinate attention, slim neck, decoupled heads."""
    channel_counts = 128, 256, 512
    neck = PathAggregation(channel_counts, layers.build_vov_gscsp, layers.GsConv)
    heads = [DecoupledHead(channels, config.class_count) for channels in channel_counts]
    return YoloV5(
        _build_csp_darknet(layers.CoordinateAttention(512)), neck, heads, config.box_sizes_wh
    )
