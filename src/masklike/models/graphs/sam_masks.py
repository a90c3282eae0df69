"""The prompt encoder and mask decoder of SAM, SAM 2 and SAM 3, batched over the prompts of one image."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from masklike.models.graphs.sam_attention import (
    attend_image_to_tokens,
    attend_tokens_to_image,
    attend_tokens_to_tokens,
)
from masklike.models.graphs.sam_image import load_sam
from masklike.models.runtime.base import Graph

OUTPUT_TOKEN_COUNT = 5  # The first tokens: one for the predicted IoUs, and one for each mask.


class SamPromptEncoder(nn.Module):
    """Encodes points and a prior mask as the mask decoder's inputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = encoder = model.prompt_encoder
        decoder = model.mask_decoder
        label_embeddings = torch.cat(list(encoder.point_embed.parameters()))
        self.label_embeddings = nn.Buffer(torch.cat([encoder.not_a_point_embed.weight, label_embeddings]))
        outputs = [decoder.iou_token.weight, decoder.mask_tokens.weight]
        if hasattr(decoder, "obj_score_token"):
            outputs.append(decoder.obj_score_token.weight)
        self.outputs = nn.Buffer(torch.cat(outputs))

    def forward(
        self, points: Tensor, labels: Tensor, prior: Tensor, has_prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Encode B prompts.

        Args:
            points: (B, P, 2) x and y from 0 to 1.
            labels: (B, P) int64: -1 padding, 0 background, 1 object, 2 and 3 a box's corners.
            prior: (1, 1, 4g, 4g) mask logits, shared by the prompts.
            has_prior: (1,) 1 to use the prior, 0 to ignore it.

        Returns:
            Tokens (B, T, C), and (1, g², C) to add to the image's embedding.
        """
        positions = self.encoder.shared_embedding(points) * (labels >= 0)[..., None]
        prompts = positions + F.embedding(labels + 1, self.label_embeddings)
        tokens = torch.cat([self.outputs.expand(points.shape[0], -1, -1), prompts], dim=1)
        dense = self.encoder.mask_embed(prior).flatten(2).transpose(1, 2)
        return tokens, has_prior * dense + (1 - has_prior) * self.encoder.no_mask_embed.weight


class SamMaskHead(nn.Module):
    """The two-way transformer and the mask head. `guided` enables PerSAM's attention guidance."""

    def __init__(self, model: Any, guided: bool) -> None:
        super().__init__()
        self.decoder, self.guided = model.mask_decoder, guided
        positions = model.get_image_wide_positional_embeddings()
        self.grid = positions.shape[-1]
        self.positions = nn.Buffer(positions.flatten(2).transpose(1, 2).contiguous())
        # A transposed convolution of size and stride 2 is a linear layer to four pixels.
        conv1, conv2 = self.decoder.upscale_conv1, self.decoder.upscale_conv2
        self.upscale1_weight = nn.Buffer(conv1.weight.permute(2, 3, 1, 0).flatten(0, 2).contiguous())
        self.upscale2_weight = nn.Buffer(conv2.weight.permute(2, 3, 1, 0).flatten(0, 2).contiguous())
        self.upscale1_bias, self.upscale2_bias = (
            nn.Buffer(conv1.bias.repeat(4)),
            nn.Buffer(conv2.bias.repeat(4)),
        )

    def forward(self, tokens: Tensor, image: Tensor, *extra_inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Decode B prompts.

        Args:
            tokens: (B, T, C) from `SamPromptEncoder`.
            image: (1, g², C) the embedding plus the dense prompt.
            extra_inputs: If guided, an attention bias (g²,) and a target vector (C,). Then SAM 2's skip maps.

        Returns:
            Logits (B, 4, 4g, 4g) and predicted IoUs (B, 4): the single output, then the triple.
        """
        (bias, target), high_resolution = (
            (extra_inputs[:2], extra_inputs[2:]) if self.guided else ((None, None), extra_inputs)
        )
        tokens, image = self.run_transformer(tokens, image, self.positions, OUTPUT_TOKEN_COUNT, bias, target)
        logits = self.compute_logits(tokens, image, high_resolution)
        logits = logits.reshape(-1, self.grid, self.grid, 2, 2, 2, 2, 4).permute(0, 7, 1, 3, 5, 2, 4, 6)
        predicted_iou = self.decoder.iou_prediction_head(tokens[:, 0])
        return logits.reshape(-1, 4, 4 * self.grid, 4 * self.grid), predicted_iou

    def run_transformer(
        self,
        tokens: Tensor,
        image: Tensor,
        positions: Tensor,
        count: int,
        bias: Tensor | None = None,
        target: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the first `count` of the (B, T, C) tokens and the (B, N, C) cells after attention."""
        transformer = self.decoder.transformer
        token_positions = tokens if target is None else tokens + target
        for index, block in enumerate(transformer.layers):
            tokens = tokens if target is None else tokens + target
            if index == 0:
                tokens = block.layer_norm1(attend_tokens_to_tokens(block.self_attn, tokens, tokens, tokens))
            else:
                positioned = tokens + token_positions
                tokens = block.layer_norm1(
                    tokens + attend_tokens_to_tokens(block.self_attn, positioned, positioned, tokens)
                )
            keys = image + positions
            attended = attend_tokens_to_image(
                block.cross_attn_token_to_image, tokens + token_positions, keys, image, bias
            )
            tokens = block.layer_norm2(tokens + attended)
            tokens = block.layer_norm3(tokens + block.mlp(tokens))
            attended = attend_image_to_tokens(
                block.cross_attn_image_to_token, keys, tokens + token_positions, tokens
            )
            image = block.layer_norm4(image + attended)
        tokens, token_positions = tokens[:, :count], token_positions[:, :count]
        query = tokens + token_positions if target is None else tokens + token_positions + target
        attended = attend_tokens_to_image(
            transformer.final_attn_token_to_image, query, image + positions, image
        )
        return transformer.layer_norm_final_attn(tokens + attended), image

    def compute_logits(self, tokens: Tensor, image: Tensor, high_resolution: tuple[Tensor, ...]) -> Tensor:
        """Return the (B, 16 N, 4) logits of the four masks, from the outputs of `run_transformer`."""
        heads = [head(tokens[:, 1 + i]) for i, head in enumerate(self.decoder.output_hypernetworks_mlps)]
        return self._upscale_embedding(image, high_resolution) @ torch.stack(heads, dim=2)

    def _upscale_embedding(self, image: Tensor, high_resolution: tuple[Tensor, ...]) -> Tensor:
        """Map (B, g², C) to (B, 16 g², C/8), with each cell's sixteen pixels together."""
        norm, cells = self.decoder.upscale_layer_norm, image.shape[1]
        pixels = F.linear(image, self.upscale1_weight, self.upscale1_bias).reshape(
            -1, 4 * cells, len(norm.weight)
        )
        if high_resolution:
            pixels = pixels + high_resolution[0].flatten(1, 2)
        pixels = F.gelu(F.layer_norm(pixels, (len(norm.weight),), norm.weight, norm.bias, norm.eps))
        pixels = F.linear(pixels, self.upscale2_weight, self.upscale2_bias)
        if high_resolution:
            pixels = pixels + high_resolution[1].flatten(3).flatten(1, 2)
        return F.gelu(pixels).reshape(-1, 16 * cells, len(self.upscale2_weight) // 4)


def build_prompt_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the prompt encoder in `directory`."""
    model = load_sam(directory, family, side)
    grid = model.prompt_encoder.image_embedding_size[0]
    points, labels = torch.rand(2, 3, 2), torch.ones(2, 3, dtype=torch.int64)
    example = (points, labels, torch.zeros(1, 1, 4 * grid, 4 * grid), torch.zeros(1))
    return Graph(SamPromptEncoder(model).eval(), example, {0: (0, 1), 1: (0, 1)})


def build_mask_graph(directory: Path, family: str, side: int, *, guided: bool = False) -> Graph:
    """Build the mask decoder in `directory`."""
    module = SamMaskHead(load_sam(directory, family, side), guided).eval()
    _, cells, width = module.positions.shape
    shapes: list[tuple[int, ...]] = [(2, 9, width), (1, cells, width)]
    if guided:
        shapes += [(cells,), (width,)]
    if family != "sam":
        shapes += [(1, cells, 4, width // 4), (1, cells, 4, 4, width // 8)]
    return Graph(module, tuple(map(torch.zeros, shapes)), {0: (0, 1)})
