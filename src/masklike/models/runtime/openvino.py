"""The CPU runtime: each graph is converted to OpenVINO once and cached on disk."""

import platform
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from masklike.core.errors import ModelError
from masklike.models.compilation import CompileRequest, ModelCompiler, get_directory_name, get_model_path
from masklike.models.preloading import PRELOADER
from masklike.models.runtime.base import Graph, GraphOptions, Network, Runtime
from masklike.models.runtime.conversion import store_converted_model


class OpenVinoRuntime(Runtime):
    """Runs in bfloat16 on CPUs with native instructions for it, and otherwise in float32.

    If `is_quantized`, the image encoders' linear layers run in int8, and the rest of them in float32. The
    loader prefers that to float32 for validated checkpoints.
    """

    name = "openvino"

    def __init__(self, is_quantized: bool = False) -> None:
        super().__init__(torch.device("cpu"))
        self._compiler = ModelCompiler()
        if is_quantized:
            self.precision = "int8"
        elif self._compiler.uses_bfloat16:
            self.precision = "bfloat16"
        else:
            self.prefers_int8 = platform.machine() in ("x86_64", "AMD64")

    def load(self, key: str, build_graph: Callable[[], Graph], options: GraphOptions) -> Network:
        is_quantized = self.precision == "int8" and options.allows_int8
        name = get_directory_name(f"{key} int8" if is_quantized else key)
        path = get_model_path(name)
        compile_request = CompileRequest(name, options.force_float32, options.fuse_attention, is_quantized)
        if not path.parent.is_dir():
            store_converted_model(path, build_graph, is_quantized)
        try:
            model = PRELOADER.get_model(compile_request, self._compiler.compile_model)
        except RuntimeError as error:
            raise ModelError(
                f"Cannot load a converted network. Delete {path.parent} and retry, or set runtime to 'torch'."
            ) from error
        lock = threading.Lock()  # Calls of `model` share one inference request.

        def run_network(*inputs: Tensor) -> tuple[Tensor, ...]:
            with lock:
                outputs = model([tensor.contiguous().numpy() for tensor in inputs], share_inputs=True)
            return tuple(map(torch.from_numpy, outputs.to_tuple()))

        return run_network
