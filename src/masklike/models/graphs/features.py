"""Feature encoders. Each maps (B, S, S, 3) uint8 to two float16 tensors.

- (B, h, w, C): the last block's output, before any final norm.
- (B, L, h, w, C): blocks at increasing depth, after the final norm. The last is the standard output.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from masklike.core.errors import import_extra
from masklike.models.checkpoints import FAMILIES
from masklike.models.graphs.loading import Normalize, create_example_input, load_pretrained
from masklike.models.runtime.base import Graph

LAYER_DEPTHS = (0.5, 0.75, 1.0)


class TransformerFeatures(nn.Module):
    """DINOv2, with or without registers, and DINOv3."""

    def __init__(self, model: Any, family: str, side: int) -> None:
        super().__init__()
        self.normalize = Normalize(FAMILIES[family])
        self.model = model
        self.grid = side // model.config.patch_size
        self.blocks = [max(1, round(depth * model.config.num_hidden_layers)) for depth in LAYER_DEPTHS]
        norm_name = "layernorm" if family == "dinov2" else "norm"
        self.norm = getattr(model, norm_name)
        setattr(model, norm_name, nn.Identity())
        if family == "dinov2":
            # Resize the position embedding in advance: converters do not reproduce torch's bicubic filter.
            tokens = torch.zeros(1, 1 + self.grid**2, model.config.hidden_size)
            self.positions = nn.Buffer(model.embeddings.interpolate_pos_encoding(tokens, side, side).clone())
            model.embeddings.interpolate_pos_encoding = lambda *_, **__: self.positions

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        states = self.model(self.normalize(pixels), output_hidden_states=True).hidden_states
        # Class and register tokens come first.
        grids = [states[i][:, -(self.grid**2) :].unflatten(1, (self.grid, self.grid)) for i in self.blocks]
        return grids[-1].half(), torch.stack([self.norm(grid) for grid in grids], dim=1).half()


class ConvolutionalFeatures(nn.Module):
    """The last map of ResNet or EfficientNet, upsampled to the grid that DINOv2 would give."""

    def __init__(self, model: Any, family: str, side: int) -> None:
        super().__init__()
        self.normalize = Normalize(FAMILIES[family])
        self.model = model
        self.grid = side // 14

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        last = self.model(self.normalize(pixels)).last_hidden_state
        grid = F.interpolate(last, (self.grid, self.grid), mode="bilinear").permute(0, 2, 3, 1).half()
        return grid, grid[:, None]


def build_feature_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the encoder in `directory` for inputs of `side` x `side` pixels."""
    if family == "timm":
        import_extra("timm", "timm", "EfficientNet")
    module_class = TransformerFeatures if family.startswith("dino") else ConvolutionalFeatures
    return Graph(
        module_class(load_pretrained(AutoModel, directory), family, side).eval(),
        (create_example_input(side),),
    )
