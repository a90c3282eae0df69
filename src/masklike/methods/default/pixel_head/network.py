"""A three-level U-Net of about 200,000 parameters, as pure functions of a dictionary of tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]
STRIDE = 8  # The input's sides must be multiples of this.
CONTEXT_STRIDE = 4
RECEPTIVE_RADIUS = 56
# Input channels, output channels and kernel side of each convolution with batch norm. Side 4 has stride 2.
_BLOCKS = {
    "down1": (3, 24, 4),
    "encode1": (24, 24, 3),
    "down2": (24, 48, 4),
    "encode2": (48, 48, 3),
    "down3": (48, 64, 4),
    "encode3": (64, 64, 3),
    "decode2": (48, 48, 3),
    "decode1": (24, 24, 3),
}


def initialize_weights(context_channel_count: int, generator: torch.Generator) -> Weights:
    """Draw the initial weights. Keys that end in "mean" or "variance" are batch norm statistics."""
    linear_layers = {"context": (context_channel_count, 48, 1), "up2": (64, 48, 1), "up1": (48, 24, 1)}
    weights = {"output.bias": torch.zeros(8)}
    for name, (inputs, outputs, side) in (_BLOCKS | linear_layers | {"output": (24, 8, 3)}).items():
        uniform = 2 * torch.rand(outputs, inputs, side, side, generator=generator) - 1
        weights[f"{name}.kernel"] = uniform / (inputs * side**2) ** 0.5
    for name, (_, outputs, _) in _BLOCKS.items():
        for key, value in (("scale", 1.0), ("bias", 0.0), ("mean", 0.0), ("variance", 1.0)):
            weights[f"{name}.{key}"] = torch.full((outputs,), value)
    return weights


def run_network(weights: Weights, pixels: Tensor, context: Tensor, is_training: bool = False) -> Tensor:
    """Map (B, 3, H, W) pixels and (B, K, H/4, W/4) context to (B, 2, H, W) logits.

    The first output is the foreground, and the second the normalized distance to the instance's boundary.
    """

    def apply_block(name: str, x: Tensor) -> Tensor:
        x = F.conv2d(x, weights[f"{name}.kernel"], stride=_BLOCKS[name][2] // 2, padding=1)
        norm = (weights[f"{name}.{key}"] for key in ("mean", "variance", "scale", "bias"))
        return F.batch_norm(x, *norm, training=is_training).relu_()  # type: ignore[misc, arg-type]

    def upsample(name: str, x: Tensor) -> Tensor:
        return F.interpolate(F.conv2d(x, weights[f"{name}.kernel"]), scale_factor=2, mode="bilinear")

    pixels, context = (x.contiguous(memory_format=torch.channels_last) for x in (pixels, context))
    half = apply_block("encode1", apply_block("down1", pixels))
    quarter = apply_block(
        "encode2", apply_block("down2", half) + F.conv2d(context, weights["context.kernel"])
    )
    eighth = apply_block("encode3", apply_block("down3", quarter))
    quarter = apply_block("decode2", quarter + upsample("up2", eighth))
    half = apply_block("decode1", half + upsample("up1", quarter))
    return F.pixel_shuffle(F.conv2d(half, weights["output.kernel"], weights["output.bias"], padding=1), 2)
