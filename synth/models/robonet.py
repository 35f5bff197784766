"""Robonet-RT, from sections 6 to 8 of the SCARA paper."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from synth.models.base import (
    ANCHORS_PER_HEAD,
    BOX_FIELD_COUNT,
    AnchorBasedDetector,
    Losses,
    ModelConfig,
    Targets,
    build_prediction_layer,
    compute_box_iou,
    split_by_anchor,
    to_centres_and_sizes,
)
from synth.models.layers import build_conv, upsample_2x

# The paper gives no values for these two weights, so they are those of YOLOv1.
_COORD_WEIGHT = 5.0
_NO_OBJECT_WEIGHT = 0.5
_IGNORE_IOU = 0.5  # an unassigned prediction above this IoU has no loss, as in YOLOv3
_MAX_LOG_SCALE = 4.0
_LEAKY_SLOPE = 0.1

_build_leaky_conv = partial(build_conv, activation=partial(nn.LeakyReLU, _LEAKY_SLOPE))


class _MaxPoolLeakyRelu(nn.MaxPool2d):
    """Max pooling, then leaky ReLU: equal to the reverse order, and faster."""

    def __init__(self, channels: int, pool_size: int) -> None:
        super().__init__(pool_size)
        self.ones = nn.Buffer(torch.ones(channels, 1, 1, 1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        pooled = functional.max_pool2d(features, self.kernel_size)
        # onnxruntime keeps its blocked layout only for an activation that follows a convolution.
        if torch.onnx.is_in_onnx_export():
            pooled = functional.conv2d(pooled, self.ones, groups=len(self.ones))
        return functional.leaky_relu(pooled, _LEAKY_SLOPE)


def _build_block(in_channels: int, out_channels: int, pool_size: int) -> nn.Sequential:
    return build_conv(
        in_channels, out_channels, 3, activation=partial(_MaxPoolLeakyRelu, out_channels, pool_size)
    )


class _FirstConvolution(nn.Conv2d):
    def __init__(self, out_channels: int) -> None:
        super().__init__(3, out_channels, 3, padding=1, bias=False)

    def forward(self, pixels: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export():
            return super().forward(pixels)
        # Convolving interleaved RGB directly is equivalent, and saves a tenth of inference time.
        rows, filters = (
            tensor.permute(0, 2, 3, 1).flatten(2)[:, None] for tensor in (pixels, self.weight)
        )
        return functional.conv2d(rows, filters, stride=(1, 3), padding=(1, 3))


def _apply_straight_through_sigmoid(logits: Tensor) -> Tensor:
    """Apply a sigmoid with a gradient of 1, as Darknet does, so that saturated errors recover."""
    return logits.sigmoid().detach() + (logits - logits.detach())


class Robonet(AnchorBasedDetector):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__((8, 16), config.box_sizes_wh)
        stem = nn.Sequential(_FirstConvolution(16), *_build_block(3, 16, 4)[1:])
        self.to_eighth = nn.Sequential(stem, _build_block(16, 32, 2))
        self.to_sixteenth = _build_block(32, 64, 2)
        self.coarse = nn.Sequential(_build_leaky_conv(64, 64, 3), _build_leaky_conv(64, 64, 3))
        self.narrow = _build_leaky_conv(64, 32)
        self.coarse_head = build_prediction_layer(64, config.class_count)
        self.fine_head = nn.Sequential(
            _build_leaky_conv(32, 48, 3), build_prediction_layer(48, config.class_count)
        )

    def predict(self, pixels: Tensor) -> list[Tensor]:
        stride_8 = self.to_eighth(pixels)
        stride_16 = self.to_sixteenth(stride_8)
        coarse = stride_16 + self.coarse(stride_16)
        return [
            self.fine_head(stride_8 + upsample_2x(self.narrow(coarse))),
            self.coarse_head(coarse),
        ]

    def decode_offsets_and_scales(self, xy: Tensor, wh: Tensor) -> tuple[Tensor, Tensor]:
        return xy.sigmoid(), wh.clamp(max=_MAX_LOG_SCALE).exp()

    def _match_anchors(self, sizes_wh: Tensor) -> Tensor:
        """Return for each box size the flat index of the anchor with the highest IoU."""
        boxes, anchors = (functional.pad(wh, (2, 0)) for wh in (sizes_wh, self.anchors_wh))
        return compute_box_iou(boxes[:, None], anchors.flatten(0, 1)).argmax(1)

    @torch.no_grad()
    def _compute_ignore_mask(self, head_index: int, features: Tensor, targets: Targets) -> Tensor:
        """Return a `(batch, anchor, cell)` mask of the predictions that have no objectness loss."""
        boxes = self.decode_head_boxes(head_index, features).transpose(2, 3)
        ignored_cells = targets.sample_ignore_mask(self.strides[head_index]).flatten(1)
        ignore_mask = ignored_cells[:, None].repeat(1, ANCHORS_PER_HEAD, 1)
        # Nearly all predictions have low objectness and negligible loss, so skip their IoU.
        confident = (split_by_anchor(features)[:, :, 4] > -3).nonzero(as_tuple=True)
        is_same_image = confident[0][:, None] == targets.image_indices
        prediction_indices, object_indices = is_same_image.nonzero(as_tuple=True)
        target_boxes = targets.boxes_xyxy[object_indices]
        ious = compute_box_iou(boxes[confident][prediction_indices], target_boxes)
        is_overlapping = ious > _IGNORE_IOU
        ignore_mask[tuple(index[prediction_indices[is_overlapping]] for index in confident)] = True
        return ignore_mask

    def compute_losses(self, maps: Sequence[Tensor], targets: Targets) -> Losses:
        """Return the four sums of squares of equations 5 to 10, in units of cells and anchors."""
        centres, sizes = to_centres_and_sizes(targets.boxes_xyxy)
        matched_anchors = self._match_anchors(sizes)
        head_losses = []
        for head_index, (features, stride) in enumerate(zip(maps, self.strides, strict=True)):
            fields = split_by_anchor(features)
            is_assigned = matched_anchors // ANCHORS_PER_HEAD == head_index
            image_indices = targets.image_indices[is_assigned]
            anchors = matched_anchors[is_assigned] % ANCHORS_PER_HEAD
            cells = (centres[is_assigned] / stride).long()
            cell_indices = cells[:, 1] * features.shape[3] + cells[:, 0]
            outputs = fields[image_indices, anchors, :, cell_indices]
            offsets, scales = self.decode_offsets_and_scales(outputs[:, :2], outputs[:, 2:4])
            target_scales = sizes[is_assigned] / self.anchors_wh[head_index, anchors]
            target_classes = functional.one_hot(
                targets.class_ids[is_assigned], outputs.shape[1] - BOX_FIELD_COUNT
            )
            ignore_mask = self._compute_ignore_mask(head_index, features, targets)
            ignore_mask[image_indices, anchors, cell_indices] = True
            centre_errors = offsets + cells - centres[is_assigned] / stride
            size_errors = (scales + 1e-9).sqrt() - target_scales.sqrt()
            errors = (
                _apply_straight_through_sigmoid(outputs[:, BOX_FIELD_COUNT:]) - target_classes,
                torch.cat([centre_errors, size_errors]),
                1 - _apply_straight_through_sigmoid(outputs[:, 4]),
                _apply_straight_through_sigmoid(fields[:, :, 4]) * ~ignore_mask,
            )
            head_losses.append(torch.stack([error.square().sum() for error in errors]))
        totals = torch.stack(head_losses).sum(0) / len(maps[0])
        class_loss, box_loss, object_loss, no_object_loss = totals
        return {
            "class": class_loss,
            "box": _COORD_WEIGHT * box_loss,
            "object": object_loss,
            "no object": _NO_OBJECT_WEIGHT * no_object_loss,
        }
