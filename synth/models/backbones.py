"""timm backbones: weight loading, batch-norm folding and a tiled vision transformer."""

import errno
import hashlib
import logging
import math
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import timm
import torch
from huggingface_hub import constants as hub_constants
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from timm.layers.norm_act import BatchNormAct2d
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from synth.models.base import HUB_WEIGHTS, RANDOM_WEIGHTS, ParameterGroup
from synth.utils.errors import SynthError

_WEIGHTS_FILE_NAME = "model.safetensors"
_STAGE_STRIDES = [4, 8, 16, 32]
_STAGE_INDICES = (-4, -3, -2, -1)
_CONV_RATE_FACTOR = 1.5  # times the head's learning rate and each tensor's mean magnitude

MAX_TILE_PX = 224
_MAX_TILE_STEP_FRACTION = 0.7  # without overlap, objects on tile borders are missed
_PATCH_PX = 16
_FROZEN_BLOCK_FRACTION = 0.25
_LAST_BLOCK_RATE_FACTOR = 0.008  # times the head's learning rate
_FIRST_BLOCK_RATE_FACTOR = 0.25  # times the last block's learning rate

# timm warns about the classifier's weights, which a backbone does not use.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


def _describe_manual_download(name: str) -> str:
    return (
        f"Download {_WEIGHTS_FILE_NAME} from https://huggingface.co/timm/{name}, save it as "
        f"DIR/{name}/{_WEIGHTS_FILE_NAME}, and pass --weights DIR. If the backbone is a pair, as "
        "in every --size except small, DIR needs both models."
    )


def _find_cached_weights(name: str) -> Path | None:
    """Return the model's file in the hub's cache. timm would contact the hub even for that."""
    config = timm.models.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        return None
    repository, _, revision = config.hf_hub_id.partition("@")
    # timm prefers a safetensors file, and loads a .bin file without running its code.
    file_name = config.hf_hub_filename or "pytorch_model.bin"
    safe_name = file_name.replace("pytorch_model.bin", _WEIGHTS_FILE_NAME)
    for candidate in (safe_name, str(Path(file_name).with_suffix(".safetensors")), file_name):
        path = try_to_load_from_cache(repository, candidate, revision=revision or None)
        if isinstance(path, str):
            return Path(path)
    return None


def _find_weights_file(weights: str, name: str) -> Path | None:
    if weights == HUB_WEIGHTS:
        return _find_cached_weights(name)
    path = Path(weights).expanduser()
    candidates = path / name / _WEIGHTS_FILE_NAME, path / _WEIGHTS_FILE_NAME, path
    return next(filter(Path.is_file, candidates), None)


def _require_weights_file(weights: str, name: str) -> Path:
    if not (path := _find_weights_file(weights, name)):
        raise SynthError(
            f"{weights} contains no weights for {name}. {_describe_manual_download(name)}"
        )
    if path.suffix != ".safetensors":
        raise SynthError(
            f"{path} is not a .safetensors file. Pickled weights can run code, so they are not "
            f"loaded. {_describe_manual_download(name)}"
        )
    return path


def compute_weights_digest(backbone: str, weights: str) -> str | None:
    """Return a digest of the backbone's weights files, or None if any is not on this machine."""
    digest = hashlib.sha256()
    for name in backbone.split("+"):
        if weights == RANDOM_WEIGHTS or not (path := _find_weights_file(weights, name.strip())):
            return None
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _describe_download_error(error: BaseException) -> str:
    """Return the cause without the error's own text, which may contain a proxy's password."""
    cause: BaseException | None = error
    while cause:
        if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or (
            "No space left" in str(cause)  # from the Xet client, which sets no errno
        ):
            return f"the disk of {hub_constants.HF_HUB_CACHE} is full"
        if status_code := getattr(getattr(cause, "response", None), "status_code", None):
            return f"HTTP status {status_code}"
        error, cause = cause, cause.__cause__
    return type(error).__name__


def _download_model(name: str, **options: Any) -> Any:
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub's HTTP and Xet clients share no narrower base class
        raise SynthError(
            f"The weights of {name} could not be downloaded: {_describe_download_error(error)}. "
            f"{_describe_manual_download(name)}"
        ) from error


def create_timm_model(name: str, weights: str, **options: Any) -> Any:
    """Return the timm model `name`. Only `HUB_WEIGHTS` that are not cached use the network."""
    if weights == RANDOM_WEIGHTS:
        return timm.create_model(name, **options)
    is_from_hub = weights == HUB_WEIGHTS
    path = _find_cached_weights(name) if is_from_hub else _require_weights_file(weights, name)
    if path is None:
        return _download_model(name, **options)
    overlay = {"file": str(path), "custom_load": False}
    try:
        if not is_from_hub:  # a features-only model would accept any file, so load it in full
            timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except (OSError, RuntimeError, SafetensorError) as error:
        hint = "--backbone selects another model."
        if is_from_hub:
            hint = f"delete {path.resolve()} to download it again."
        raise SynthError(
            f"{path} does not contain the weights of {name}; {hint} "
            f"{_describe_manual_download(name)}"
        ) from error


def _create_meta_model(name: str, **options: Any) -> Any:
    """Return the model on the meta device, or None if it does not support `options`."""
    known_names = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known_names:
        matches = get_close_matches(name.lower(), known_names, n=1) or ["resnet34.a1_in1k"]
        raise SynthError(f"Unknown backbone '{name}'; expected a timm model such as {matches[0]}.")
    try:
        with torch.device("meta"):
            return timm.create_model(name, **options)
    except RuntimeError, AssertionError, IndexError, TypeError:
        return None


def _create_normalisation_buffers(model: Any) -> tuple[Tensor, Tensor]:
    """Return the gain and offset that map pixels from 0 to 255 to the model's input range."""
    mean, std = (
        255 * torch.tensor(model.pretrained_cfg[key]).view(1, 3, 1, 1) for key in ("mean", "std")
    )
    return nn.Buffer(1 / std), nn.Buffer(-mean / std)


@dataclass(frozen=True)
class _TileAxis:
    pixel_indices: Tensor  # (tile count * tile pixels,): the image pixel for each tile pixel
    blend_weights: Tensor  # (image cells, tile count * tile cells)

    @classmethod
    def from_length(cls, length_px: int, tile_px: int, stride: int, device: torch.device) -> Self:
        """Tile one axis with tensor operations only, so that an ONNX trace accepts any length."""
        tile_cell_count = tile_px // stride
        image_cells = torch.arange(length_px // stride)
        tile_cells = torch.arange(tile_cell_count)
        last_start = (image_cells[-1] + 1 - tile_cell_count).clamp(min=0)
        max_step = round(_MAX_TILE_STEP_FRACTION * tile_px / stride)
        step_count = (last_start + max_step - 1) // max_step
        starts = torch.arange(step_count + 1)[:, None] * last_start // step_count.clamp(min=1)  # type: ignore[call-overload]
        pixel_indices = torch.minimum(
            starts * stride + torch.arange(tile_px), (image_cells[-1] + 1) * stride - 1
        )
        # A Hann window down-weights cells near a tile border, which lack context.
        window = torch.sin(math.pi * (tile_cells + 1.0) / (tile_cell_count + 1)).square()
        weights = ((image_cells[:, None, None] == starts + tile_cells) * window).flatten(1)
        return cls(
            pixel_indices.flatten().to(device), (weights / weights.sum(1, keepdim=True)).to(device)
        )


class Tiling:
    """Overlapping square tiles for one image size. Smaller images are padded by replication."""

    def __init__(self, images: Tensor, tile_px: int, stride: int) -> None:
        self._tile_px = tile_px
        self._tile_cell_count = tile_px // stride
        self._y_axis, self._x_axis = (
            _TileAxis.from_length(length_px, tile_px, stride, images.device)
            for length_px in images.shape[2:]
        )
        self._row_count = self._y_axis.pixel_indices.shape[0] // tile_px
        self._column_count = self._x_axis.pixel_indices.shape[0] // tile_px

    def extract_tiles(self, images: Tensor) -> Tensor:
        """Return tiles of shape `(batch * tile count, 3, tile_px, tile_px)`."""
        side = self._tile_px
        mosaic = images.index_select(2, self._y_axis.pixel_indices)
        mosaic = mosaic.index_select(3, self._x_axis.pixel_indices)
        tiles = mosaic.reshape(-1, 3, self._row_count, side, self._column_count, side)
        return tiles.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, side, side)

    def blend_tokens(self, tokens: Tensor) -> Tensor:
        """Blend `(batch * tile count, cell, channel)` tokens into one feature map per image."""
        rows, columns = self._row_count, self._column_count
        side = self._tile_cell_count
        channels = tokens.shape[2]
        mosaic = tokens.reshape(-1, rows, columns, side, side, channels).transpose(2, 3)
        mosaic = mosaic.reshape(-1, rows * side, columns * side, channels)
        blended = self._x_axis.blend_weights @ mosaic
        return (self._y_axis.blend_weights @ blended.transpose(1, 2)).permute(0, 3, 2, 1)


class TiledTransformer(nn.Module):
    """A ViT that runs on tiles of its training size. On whole images its recall is far lower."""

    def __init__(self, name: str, weights: str, is_pretrained: bool, tile_px: int) -> None:
        super().__init__()
        options = {"img_size": tile_px, "patch_size": _PATCH_PX, "num_classes": 0}
        if type(_create_meta_model(name, **options)) is not VisionTransformer:
            raise SynthError(
                f"The backbone after the + is {name}; expected a plain vision transformer such as "
                "vit_small_patch14_reg4_dinov2.lvd142m."
            )
        self._tile_px = tile_px
        self.body = create_timm_model(name, weights, **options)
        self.body.prune_intermediate_layers(prune_norm=True)
        self.gain, self.offset = _create_normalisation_buffers(self.body)
        self._attentions = [layer for layer in self.body.modules() if hasattr(layer, "fused_attn")]
        depth = len(self.body.blocks)
        self._output_block_indices = sorted({depth // 2, depth - 1})
        self.out_channels: int = len(self._output_block_indices) * self.body.embed_dim
        if is_pretrained:
            self.body.requires_grad_(False)
            for block in self.body.blocks[round(_FROZEN_BLOCK_FRACTION * depth) :]:
                for key, parameter in block.named_parameters():
                    # Many LayerScale gains are smaller than one optimiser step.
                    parameter.requires_grad_(not key.endswith("gamma"))

    def forward(self, pixels: Tensor) -> Tensor:
        for attention in self._attentions:
            attention.fused_attn = pixels.is_cuda  # on a CPU, it makes a step a third slower
        tiling = Tiling(pixels, self._tile_px, _PATCH_PX)
        outputs = self.body.forward_intermediates(
            tiling.extract_tiles(pixels * self.gain + self.offset),
            self._output_block_indices,
            output_fmt="NLC",
            intermediates_only=True,
        )
        normalised = [functional.layer_norm(tokens, [self.body.embed_dim]) for tokens in outputs]
        return tiling.blend_tokens(torch.cat(normalised, 2))

    def build_parameter_groups(self, learning_rate: float) -> list[ParameterGroup]:
        """Return one group per block, with layer-wise learning-rate decay."""
        last_index = len(self.body.blocks) - 1
        last_rate = learning_rate * _LAST_BLOCK_RATE_FACTOR
        return [
            {
                "params": trainable,
                "lr": last_rate * _FIRST_BLOCK_RATE_FACTOR ** (1 - index / last_index),
                "weight_decay": 0.0,
            }
            for index, block in enumerate(self.body.blocks)
            if (trainable := [tensor for tensor in block.parameters() if tensor.requires_grad])
        ]


def _create_convolutional_body(name: str, weights: str, stage_count: int) -> Any:
    meta_model = _create_meta_model(name, features_only=True, out_indices=_STAGE_INDICES)
    if meta_model is None or meta_model.feature_info.reduction() != _STAGE_STRIDES:
        raise SynthError(
            f"The backbone {name} has no feature maps at strides 4 to 32. Choose a ResNet, "
            "MobileNet or ConvNeXt. A plain vision transformer may follow it after a +, as in "
            "convnext_atto.d2_in1k+VIT."
        )
    out_indices = _STAGE_INDICES[:stage_count]
    return create_timm_model(name, weights, features_only=True, out_indices=out_indices)


class _FilterGains(nn.Module):
    """A fixed gain per filter. Keeping it out of the weights keeps their magnitudes uniform."""

    def __init__(self, gains: Tensor) -> None:
        super().__init__()
        self.gains = nn.Buffer(gains.view(-1, 1, 1, 1))

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.gains


def _find_conv_norm_pairs(body: nn.Module, example: Tensor) -> list[tuple[nn.Conv2d, str]]:
    """Return each convolution that directly feeds a batch norm, with that norm's name."""
    pairs: list[tuple[nn.Conv2d, str]] = []
    latest: dict[str, Any] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if type(module) is nn.Conv2d:
            latest.update(conv=module, output=output)
        elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and inputs[0] is latest.get("output"):
            pairs.append((latest["conv"], names[module]))

    names = {module: name for name, module in body.named_modules()}
    hooks = [module.register_forward_hook(record_call) for module in names]
    body(example)
    for hook in hooks:
        hook.remove()
    return pairs


@torch.no_grad()
def _fold_batch_norms(body: nn.Module, example: Tensor) -> None:
    """Fold each batch norm into the convolution before it.

    This saves two passes over every feature map, and keeps the statistics of photos.
    """
    for conv, norm_name in _find_conv_norm_pairs(body, example):
        norm: Any = body.get_submodule(norm_name)
        gains = norm.weight / (norm.running_var + norm.eps).sqrt()
        bias = 0 if conv.bias is None else conv.bias
        conv.bias = nn.Parameter(norm.bias + (bias - norm.running_mean) * gains)
        parametrize.register_parametrization(conv, "weight", _FilterGains(gains))
        body.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))


class Backbone(nn.Module):
    """Feature maps at strides of 8 and more, from pixels in the range 0 to 255.

    In a pair such as "convnext_atto+vit_small_patch14_dinov2", the convolutional network supplies
    stride 8 and the transformer stride 16.
    """

    def __init__(
        self, name: str, weights: str, load_weights: bool = True, tile_px: int = MAX_TILE_PX
    ) -> None:
        """Build the layers. Without `load_weights`, a checkpoint must supply their values."""
        super().__init__()
        conv_name, separator, transformer_name = map(str.strip, name.partition("+"))
        self.is_pretrained = weights != RANDOM_WEIGHTS
        weights = weights if load_weights else RANDOM_WEIGHTS
        self.body = _create_convolutional_body(conv_name, weights, 2 if separator else 4).eval()
        self.out_channels: list[int] = self.body.feature_info.channels()[1:]
        self.gain, self.offset = _create_normalisation_buffers(self.body)
        self.transformer = None
        if self.is_pretrained:
            self._fold_norms_and_freeze_stem()
        if separator:
            self.transformer = TiledTransformer(
                transformer_name, weights, self.is_pretrained, min(tile_px, MAX_TILE_PX)
            )
            self.out_channels.append(self.transformer.out_channels)

    def _fold_norms_and_freeze_stem(self) -> None:
        example = torch.zeros(1, 3, 64, 64)
        _fold_batch_norms(self.body, example)
        self.body(example)[0].sum().backward()  # reaches only the layers up to stride 4
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter.grad is None)
        self.zero_grad()

    def train(self, mode: bool = True) -> Backbone:
        return super().train(mode and not self.is_pretrained)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = list(self.body(pixels * self.gain + self.offset)[1:])
        return [*maps, self.transformer(pixels)] if self.transformer else maps

    def build_parameter_groups(self, learning_rate: float) -> list[ParameterGroup]:
        """Scale each tensor's learning rate by its magnitude, so that one rate suits any model."""
        groups: list[ParameterGroup] = [
            {
                "params": [parameter],
                "lr": _CONV_RATE_FACTOR * learning_rate * float(parameter.detach().abs().mean()),
                "weight_decay": 0.0,
            }
            for parameter in self.body.parameters()
            if parameter.requires_grad
        ]
        if self.transformer:
            groups += self.transformer.build_parameter_groups(learning_rate)
        return groups
