"""Convolution blocks that the models share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import SqueezeExcitation

Activation = Callable[[], nn.Module]


def build_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = nn.SiLU,
) -> nn.Sequential:
    """Build a convolution followed by batch norm and an activation."""
    return nn.Sequential(
        nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            (kernel_size - 1) // 2,
            groups=groups,
            bias=False,
        ),
        nn.BatchNorm2d(out_channels),
        activation(),
    )


def build_output_layer(in_channels: int, biases: Tensor) -> nn.Conv2d:
    """Build a head's last layer, whose initial output is close to `biases`."""
    layer = nn.Conv2d(in_channels, len(biases), 1)
    nn.init.normal_(layer.weight, std=0.01)
    layer.bias = nn.Parameter(biases)
    return layer


def upsample_2x(features: Tensor) -> Tensor:
    return functional.interpolate(features, scale_factor=2.0)


class Residual(nn.Module):
    """The sum of two branches. `side` defaults to the identity."""

    def __init__(self, main: nn.Module, side: nn.Module | None = None) -> None:
        super().__init__()
        self.main = main
        self.side = nn.Identity() if side is None else side

    def forward(self, features: Tensor) -> Tensor:
        return torch.add(self.main(features), self.side(features))


class Concat(nn.ModuleList):
    """The outputs of several branches, concatenated along the channel axis."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self], 1)


def build_csp_block(in_channels: int, out_channels: int, *inner_layers: nn.Module) -> nn.Sequential:
    """Build a cross-stage partial block, in which half of the channels bypass `inner_layers`."""
    half_channels = out_channels // 2
    branches = Concat(
        [
            nn.Sequential(build_conv(in_channels, half_channels), *inner_layers),
            build_conv(in_channels, half_channels),
        ]
    )
    return nn.Sequential(branches, build_conv(2 * half_channels, out_channels))


def build_c3(
    in_channels: int, out_channels: int, depth: int = 1, use_shortcut: bool = True
) -> nn.Sequential:
    half_channels = out_channels // 2
    bottlenecks = [
        nn.Sequential(
            build_conv(half_channels, half_channels), build_conv(half_channels, half_channels, 3)
        )
        for _ in range(depth)
    ]
    return build_csp_block(
        in_channels,
        out_channels,
        *(Residual(bottleneck) if use_shortcut else bottleneck for bottleneck in bottlenecks),
    )


def build_ci(in_channels: int, out_channels: int) -> nn.Sequential:
    """Build a CI block: C3 with one convolution instead of the bottlenecks."""
    return build_csp_block(
        in_channels, out_channels, build_conv(out_channels // 2, out_channels // 2, 3)
    )


class SpatialPyramidPooling(nn.Module):
    """SPPF: three chained 5x5 max pools have receptive fields of 5, 9 and 13."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = build_conv(channels, channels // 2)
        self.mix = build_conv(2 * channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.reduce(features)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        mixed: Tensor = self.mix(torch.cat(pooled, 1))
        return mixed


def build_ghost_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    stride: int = 1,
    activation: Activation = nn.SiLU,
) -> nn.Sequential:
    """Build a ghost convolution: a 5x5 depthwise filter derives half of the output channels."""
    half_channels = out_channels // 2
    depthwise = build_conv(
        half_channels, half_channels, 5, groups=half_channels, activation=activation
    )
    return nn.Sequential(
        build_conv(in_channels, half_channels, kernel_size, stride, activation=activation),
        Concat([nn.Identity(), depthwise]),
    )


def build_ghost_bottleneck(in_channels: int, out_channels: int, stride: int = 1) -> Residual:
    """Build GhostNet's block, with squeeze-and-excitation between its two ghost convolutions."""

    def build_downsampling(channels: int) -> list[nn.Module]:
        return (
            [build_conv(channels, channels, 3, stride, channels, nn.Identity)] if stride > 1 else []
        )

    hidden_channels = out_channels // 2
    main = nn.Sequential(
        build_ghost_conv(in_channels, hidden_channels),
        *build_downsampling(hidden_channels),
        SqueezeExcitation(hidden_channels, hidden_channels // 8),
        build_ghost_conv(hidden_channels, out_channels, activation=nn.Identity),
    )
    if (in_channels, stride) == (out_channels, 1):
        return Residual(main)
    return Residual(
        main,
        nn.Sequential(
            *build_downsampling(in_channels),
            build_conv(in_channels, out_channels, activation=nn.Identity),
        ),
    )


class CoordinateAttention(nn.Module):
    """Channel attention per row and per column: equations 7 to 12 of the production-line paper."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden_channels = max(8, channels // reduction)
        self.encode = build_conv(channels, hidden_channels, activation=nn.Hardswish)
        self.by_row, self.by_column = (nn.Conv2d(hidden_channels, channels, 1) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        height = features.shape[2]
        encoded = self.encode(torch.cat([features.mean(3), features.mean(2)], 2)[..., None])
        row_logits: Tensor = self.by_row(encoded[:, :, :height])
        column_logits: Tensor = self.by_column(encoded[:, :, height:]).transpose(2, 3)
        return features * row_logits.sigmoid() * column_logits.sigmoid()


class GsConv(nn.Module):
    """A ghost convolution whose dense and depthwise channels are interleaved."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1
    ) -> None:
        super().__init__()
        self.halves = build_ghost_conv(in_channels, out_channels, kernel_size, stride)
        order = torch.arange(out_channels).view(2, -1).T.flatten()
        self.order = nn.Buffer(order, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.index_select(self.halves(features), 1, self.order)


def build_vov_gscsp(in_channels: int, out_channels: int) -> nn.Sequential:
    half_channels = out_channels // 2
    bottleneck = nn.Sequential(
        GsConv(half_channels, half_channels), GsConv(half_channels, half_channels, 3)
    )
    return build_csp_block(
        in_channels,
        out_channels,
        Residual(bottleneck, build_conv(half_channels, half_channels, 3, 1, 1, nn.Identity)),
    )
