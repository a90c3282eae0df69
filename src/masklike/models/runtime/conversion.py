"""Convert a graph to OpenVINO and store it in the cache."""

import ctypes
import gc
import logging
import shutil
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from masklike.core.errors import ModelError
from masklike.models.compilation import ov
from masklike.models.runtime.base import Graph
from masklike.models.runtime.quantization import (
    get_constant_input,
    get_linear_weights,
    quantize_linear_layers,
)

logger = logging.getLogger(__name__)


def store_converted_model(path: Path, build_graph: Callable[[], Graph], quantize: bool) -> None:
    """Create the model at `path`. Only one process converts it, and its directory appears atomically."""
    directory = path.parent
    partial_directory = directory.with_suffix(".partial")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                logger.info("Converting it to OpenVINO in %s", directory)
                shutil.rmtree(partial_directory, ignore_errors=True)
                _save_model(_convert_graph(build_graph(), quantize), partial_directory / path.name)
                partial_directory.rename(directory)
    except OSError as error:
        shutil.rmtree(partial_directory, ignore_errors=True)
        raise ModelError(
            f"Cannot store a converted network in {directory.parent}. "
            "Free disk space, or set MASKLIKE_CACHE to a writable directory."
        ) from error
    gc.collect()  # Return PyTorch's copy of the weights to the system before OpenVINO makes its own.
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def _convert_graph(graph: Graph, quantize: bool) -> ov.Model:
    dynamic_shapes = torch.export.ShapesCollection()
    for index, axes in graph.dynamic_axes.items():
        dynamic_shapes[graph.example_inputs[index]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore", append=True), torch.inference_mode(False), torch.no_grad():
        program = torch.export.export(graph.module, graph.example_inputs, dynamic_shapes=dynamic_shapes)
        model = ov.convert_model(program)
    # The compiler would repeat the first two steps at every start, where they take two thirds of its time.
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Multiply":
            _fold_scale_into_weights(node)
        elif node.get_type_name() == "ScaledDotProductAttention":
            _remove_all_true_mask(node)
        elif node.get_type_name() == "Convert":
            _replace_boolean_cast(node)
    if quantize:
        model.reshape({index: list(tensor.shape) for index, tensor in enumerate(graph.example_inputs)})
        quantize_linear_layers(model)
    return model


def _fold_scale_into_weights(multiply: ov.Node) -> None:
    """Replace (x @ W.T) * s by x @ (s * W).T, for a constant (N, K) W and a constant (..., N) s."""
    product, scale = multiply.input_value(0).get_node(), get_constant_input(multiply, 1)
    weights, output = get_linear_weights(product), multiply.input_value(0)
    if (
        weights is not None
        and scale is not None
        and scale.shape[-1:] == (scale.size,) == weights.shape[:1]
        and len(output.get_target_inputs()) == 1
        and output.get_partial_shape() == multiply.get_output_partial_shape(0)
    ):
        product.input(1).replace_source_output(ov.op.Constant(weights * scale.reshape(-1, 1)).output(0))
        multiply.output(0).replace(output)


def _remove_all_true_mask(attention: ov.Node) -> None:
    """Replace the mask that transformers creates during export by 0, which is OpenVINO's absent mask."""
    mask = get_constant_input(attention, 3)
    if mask is not None and mask.dtype == bool and mask.all():
        attention.input(3).replace_source_output(ov.op.Constant(np.array(0, np.float32)).output(0))


def _replace_boolean_cast(cast: ov.Node) -> None:
    """Select 1 or 0 instead. On ARM, OpenVINO drops the cast and computes a following product in int8."""
    if cast.input(0).get_element_type() == ov.Type.boolean and cast.get_element_type() == ov.Type.f32:
        cast.output(0).replace(ov.opset13.select(cast.input_value(0), np.float32(1), np.float32(0)).output(0))


def _save_model(model: ov.Model, path: Path) -> None:
    try:
        ov.save_model(model, path, compress_to_fp16=False)
    except RuntimeError as error:  # OpenVINO's error for a full disk.
        raise OSError(str(error)) from error
