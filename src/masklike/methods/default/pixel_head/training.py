"""Train the network from scratch. Muon on the kernels converges in far fewer steps than Adam."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from masklike.core.cancellation import raise_if_cancelled
from masklike.methods.default.pixel_head.network import initialize_weights, run_network
from masklike.methods.default.pixel_head.samples import WEIGHT_UNIT, TrainingImage, sample_batch

MUON_LEARNING_RATE, MUON_MOMENTUM, ADAM_LEARNING_RATE = 0.012, 0.85, 0.01
WARMUP_STEPS = 5
DISTANCE_LOSS_WEIGHT = 8.0


class Trainer:
    """One seeded training run of `total_steps`, which can be paused to validate or to change the images."""

    @torch.inference_mode(False)
    def __init__(self, context_channel_count: int, total_steps: int, is_thin: bool, seed: int) -> None:
        self.weights = initialize_weights(context_channel_count, torch.Generator().manual_seed(seed))
        self._total_steps, self._is_thin, self._step = total_steps, is_thin, 0
        self._generator = np.random.default_rng(seed)
        self._parameters = {
            key: tensor.requires_grad_()
            for key, tensor in self.weights.items()
            if not key.endswith(("mean", "variance"))
        }
        self._momenta = {
            key: torch.zeros_like(tensor)
            for key, tensor in self._parameters.items()
            if tensor.ndim > 1 and key != "output.kernel"
        }
        # `torch.optim` imports TorchDynamo, which takes longer than the training.
        self._adam_moments = {
            key: (torch.zeros_like(tensor), torch.zeros_like(tensor))
            for key, tensor in self._parameters.items()
            if key not in self._momenta
        }

    @torch.inference_mode(False)
    @torch.enable_grad()
    def train(self, images: Sequence[TrainingImage], until_fraction: float = 1.0) -> None:
        """Run up to this fraction of the steps."""
        while self._step < until_fraction * self._total_steps:
            raise_if_cancelled()
            pixels, context, targets = sample_batch(images, self._is_thin, self._generator)
            logits = run_network(self.weights, pixels, context, is_training=True)
            loss = compute_loss(logits, targets, self._is_thin)
            gradients = torch.autograd.grad(loss, list(self._parameters.values()))
            self._update_weights(dict(zip(self._parameters, gradients, strict=True)))

    @torch.no_grad()
    def _update_weights(self, gradients: dict[str, Tensor]) -> None:
        schedule = min((self._step + 1) / WARMUP_STEPS, 1, 1.5 * (1 - self._step / self._total_steps))
        self._step += 1
        for key, momentum in self._momenta.items():
            direction = gradients[key].lerp(momentum.lerp_(gradients[key], 1 - MUON_MOMENTUM), MUON_MOMENTUM)
            self.weights[key].sub_(_orthogonalize_kernel(direction), alpha=schedule * MUON_LEARNING_RATE)
        for key, (mean, square) in self._adam_moments.items():
            numerator = mean.lerp_(gradients[key], 0.1) / (1 - 0.9**self._step)
            denominator = (square.lerp_(gradients[key].square(), 0.05) / (1 - 0.95**self._step)).sqrt_()
            self.weights[key].addcdiv_(
                numerator, denominator.add_(1e-8), value=-schedule * ADAM_LEARNING_RATE
            )


def compute_loss(logits: Tensor, targets: Tensor, is_thin: bool) -> Tensor:
    """Add cross-entropy and Dice loss on the foreground to cross-entropy on the normalized distance."""
    foreground, distance, distance_weights, weights = targets.unbind(dim=1)
    probability, total_weight = logits[:, 0].sigmoid(), weights.sum() + 1
    loss = (
        F.binary_cross_entropy_with_logits(logits[:, 0], foreground, weights, reduction="sum") / total_weight
    )
    loss += 1 - (2 * (weights * probability * foreground).sum() + 1) / (
        (weights * (probability + foreground)).sum() + 1
    )
    if not is_thin:
        weights = weights * distance_weights * (DISTANCE_LOSS_WEIGHT * 255 / WEIGHT_UNIT)
        loss += (
            F.binary_cross_entropy_with_logits(logits[:, 1], distance, weights, reduction="sum")
            / total_weight
        )
    return loss


def _orthogonalize_kernel(kernel: Tensor) -> Tensor:
    """Push the singular values towards 1 by five Newton-Schulz iterations.

    `torch.optim.Muon` does this in bfloat16, which is ten times slower on CPUs without it.
    """
    matrix = F.normalize(kernel.reshape(1, -1)).view(len(kernel), -1)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix.view(kernel.shape)
