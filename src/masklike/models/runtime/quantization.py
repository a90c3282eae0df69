"""Rewrite a converted transformer's linear layers to 8-bit integer arithmetic, without calibration data.

Each token is scaled to its own range, so accuracy does not depend on the image. The products are 1 x 1
convolutions, because with AVX2 alone OpenVINO's integer matrix product is no faster than float32.
"""

import math
from collections import defaultdict

import numpy as np
from scipy.linalg import hadamard

from masklike.models.compilation import ov

ops = ov.opset13
EQUALIZATION_EXPONENT = 0.6  # The share of each input channel's weight norm that moves to the activations.
ROTATION_SIZE = 32  # Channels that one Hadamard matrix mixes, so that no outlier sets a token's range.
MIN_WIDTH = 128  # Of a layer's input and output. In a narrower one, scaling costs as much as int8 saves.


def quantize_linear_layers(model: ov.Model) -> None:
    """Replace each product of (..., K) tokens and constant (N, K) weights in a model with static shapes."""
    products_by_input = defaultdict(list)  # Queries, keys and values share their quantized input.
    for node in model.get_ordered_ops():
        if (weights := get_linear_weights(node)) is not None and min(weights.shape) >= MIN_WIDTH:
            products_by_input[node.input_value(0).get_node().get_name()].append(node)
    for products in products_by_input.values():
        tokens, gain, shift = _remove_affine_transform(products[0].input_value(0))
        all_weights = np.concatenate([get_linear_weights(product) for product in products])
        channel_scale = np.linalg.norm(all_weights * gain, axis=0).clip(1e-6) ** EQUALIZATION_EXPONENT
        size = math.gcd(ROTATION_SIZE, len(channel_scale))
        rotation = hadamard(size, np.float32) / math.sqrt(size)  # Symmetric, and its own inverse.
        groups = ops.reshape(ops.multiply(tokens, channel_scale), [-1, size], False)
        rotated = ops.reshape(ops.matmul(groups, rotation, False, True), list(tokens.get_shape()), False)
        levels, step, minimum = _quantize_tokens(rotated)
        for product in products:
            weights = np.asarray(get_linear_weights(product))
            rotated_weights = (weights * gain / channel_scale).reshape(-1, size) @ rotation
            integers, row_scale = quantize_weights(rotated_weights.reshape(weights.shape))
            kernel = ops.multiply(
                ops.convert(integers[..., None, None], np.float32), row_scale[:, None, None, None]
            )
            output = ops.convolution(levels, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
            output = ops.reshape(
                ops.transpose(output, [0, 2, 3, 1]), list(product.get_output_shape(0)), False
            )
            offset = ops.multiply(minimum, integers.sum(axis=1, dtype=np.float32) * row_scale)
            output = ops.add(ops.add(ops.multiply(output, step), offset), weights @ shift)
            product.output(0).replace(output.output(0))


def quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split (N, K) weights into (N, K) int8 values and an (N,) scale.

    Without VNNI, the CPU adds the products of adjacent channels in saturating 16-bit integers. Each adjacent
    pair therefore sums to at most 128, which also makes the result the same with and without VNNI.
    """
    pair_sums = np.add.reduceat(weights, range(0, weights.shape[1], 2), axis=1)
    scale = (np.maximum(abs(weights).max(axis=1), abs(pair_sums).max(axis=1)) / 127).clip(1e-12)
    return np.rint(weights / scale[:, None]).astype(np.int8), scale


def get_linear_weights(node: ov.Node) -> np.ndarray | None:
    """Return W if `node` computes x @ W.T for a constant (N, K) W."""
    if node.get_type_name() != "MatMul" or node.get_attributes() != {
        "transpose_a": False,
        "transpose_b": True,
    }:
        return None
    weights = get_constant_input(node, 1)
    return weights if weights is not None and weights.ndim == 2 else None


def get_constant_input(node: ov.Node, index: int) -> np.ndarray | None:
    """Return the value of an input, or None if it is absent or computed."""
    source = node.input_value(index).get_node() if index < node.get_input_size() else None
    return source.data if source is not None and source.get_type_name() == "Constant" else None


def _remove_affine_transform(tokens: ov.Output) -> tuple[ov.Output, np.ndarray, np.ndarray]:
    """Return x, and the (K,) gain and shift for which `tokens` is x * gain + shift, as after a layer norm."""
    add, width = tokens.get_node(), tokens.get_shape()[-1]
    if (
        add.get_type_name() == "Add"
        and (multiply := add.input_value(0).get_node()).get_type_name() == "Multiply"
    ):
        gain, shift = get_constant_input(multiply, 1), get_constant_input(add, 1)
        if gain is not None and shift is not None and gain.size == shift.size == gain.shape[-1] == width:
            return multiply.input_value(0), gain.ravel(), shift.ravel()
    return tokens, np.ones(width, np.float32), np.zeros(width, np.float32)


def _quantize_tokens(tokens: ov.Node) -> tuple[ov.Node, ov.Node, ov.Node]:
    """Map T tokens (..., K) to (1, K, 1, T) levels from 0 to 255, and their (..., 1) step and minimum."""
    zero, one, top, epsilon = np.array([0, 1, 255, 1e-12], np.float32)
    minimum = ops.reduce_min(tokens, [-1], True)
    extent = ops.subtract(ops.reduce_max(tokens, [-1], True), minimum)
    step = ops.add(ops.multiply(extent, one / top), epsilon)
    levels = ops.multiply(ops.subtract(tokens, minimum), ops.divide(one, step))
    levels = ops.fake_quantize(levels, zero, top, zero, top, 256)
    levels = ops.reshape(levels, [1, 1, -1, tokens.get_output_shape(0)[-1]], False)
    return ops.transpose(levels, [0, 3, 1, 2]), step, minimum
