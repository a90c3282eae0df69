"""Load pretrained weights, and normalize input pixels."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from masklike.core.errors import ModelError
from masklike.models.checkpoints import Family


def load_pretrained(model_class: Any, directory: Path, **arguments: Any) -> Any:
    """Load a float32 model without log output. Raise `ModelError` if any weight is missing."""
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = model_class.from_pretrained(
            directory,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,  # By default, transformers may download and execute kernels from the hub.
            output_loading_info=True,
            **arguments,
        )
    except Exception as error:  # Corrupt files raise many different exception types.
        raise ModelError(
            f"Cannot load the model in {directory} ({type(error).__name__}). Download it again."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise ModelError(f"The model in {directory} lacks weights such as {missing}. Download it again.")
    return model.eval().requires_grad_(False)


class Normalize(nn.Module):
    """Maps (B, H, W, 3) uint8 to (B, 3, H, W) float with the family's mean and standard deviation."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.mean = nn.Buffer(255 * torch.tensor(family.mean).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(family.std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.float().permute(0, 3, 1, 2) - self.mean) / self.std


def create_example_input(side: int) -> Tensor:
    """Create a (1, side, side, 3) uint8 input for exporting a graph."""
    return torch.zeros(1, side, side, 3, dtype=torch.uint8)
