"""SAM 2's memory encoder, memory attention and object pointers, on a window of N = h w cells of any size.

Every graph takes one object, as a batch of one. C is the width of the features and D that of the memory.
"""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from masklike.models.checkpoints import FAMILIES
from masklike.models.graphs.loading import create_example_input, load_pretrained
from masklike.models.graphs.sam_image import SamImageEncoder, load_sam
from masklike.models.graphs.sam_masks import OUTPUT_TOKEN_COUNT, SamMaskHead, SamPromptEncoder
from masklike.models.runtime.base import Graph

SINE_TEMPERATURE = 10_000


class PositionEncoder(nn.Module):
    """Computes the position encodings of a window, which depend only on its size."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.prompt_embedding = model.shared_image_embedding
        self.rotary_frequencies = nn.Buffer(model.memory_attention.rotary_emb.inv_freq.clone())
        self.image_frequencies = nn.Buffer(_compute_frequencies(model.hidden_dim // 2))
        self.memory_frequencies = nn.Buffer(_compute_frequencies(model.mem_dim // 2))

    def forward(self, cells_xy: Tensor, size_wh: Tensor) -> tuple[Tensor, ...]:
        """Map (1, N, 2) columns and rows in a (1, 2) window to four encodings.

        Returns:
            The rotary cosines and then sines (1, N, C), and the encodings of the attention's queries
            (1, N, C), of the memory (1, N, D) and of the mask decoder (1, N, C).
        """
        rotations = (cells_xy[..., None] * self.rotary_frequencies).flatten(2)
        phases = (2 * math.pi * (cells_xy + 1) / size_wh).flip(2)[..., None]
        image, memory = (
            torch.stack([angles[..., ::2].sin(), angles[..., 1::2].cos()], dim=-1).flatten(2)
            for angles in (phases * self.image_frequencies, phases * self.memory_frequencies)
        )
        rotary = torch.cat([rotations.cos(), rotations.sin()], dim=2)
        return rotary, image, memory, self.prompt_embedding((cells_xy + 0.5) / size_wh)


class MemoryEncoder(nn.Module):
    """Fuses a window's features with an object's mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.mask_downsample = model.memory_encoder, model.mask_downsample
        self.mask_embed = model.prompt_encoder.mask_embed
        self.no_memory = nn.Buffer(model.no_memory_embedding.flatten().clone())
        self.scale, self.bias = model.config.sigmoid_scale_for_mem_enc, model.config.sigmoid_bias_for_mem_enc

    def forward(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Encode (1, h, w, C) features and (1, 1, 16 h, 16 w) probabilities.

        Returns:
            The memory (1, N, D), and the mask decoder's input with the mask as its prompt (1, N, C).
        """
        encoder, features = self.encoder, (features - self.no_memory).permute(0, 3, 1, 2)
        fused = encoder.feature_projection(features) + encoder.mask_downsampler(mask * self.scale + self.bias)
        memory = encoder.projection(encoder.memory_fuser(fused))
        prompted = features + self.mask_embed(self.mask_downsample(mask))
        return memory.flatten(2).transpose(1, 2), prompted.flatten(2).transpose(1, 2)


class MemoryAttention(nn.Module):
    """Conditions a window's features on M memory cells and P object pointers.

    The result equals transformers'. The values are projected after the attention instead of before it, so
    that they are D wide instead of C.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.layers, self.norm = model.memory_attention.layers, model.memory_attention.layer_norm
        self.age_projection = model.temporal_positional_encoding_projection_layer
        self.max_age = model.config.max_object_pointers_in_encoder - 1
        self.age_frequencies = nn.Buffer(_compute_frequencies(model.hidden_dim // 2))
        # SAM 2 stores the keyframes' encoding last.
        self.age_encodings = nn.Buffer(model.memory_temporal_positional_encoding.flatten(1).roll(1, 0))
        self.no_memory = nn.Buffer(model.no_memory_embedding.flatten().clone())
        self.no_mask = nn.Buffer(model.prompt_encoder.no_mask_embed.weight.clone())
        # Reorder the channels so that each rotated pair is in the two halves instead of adjacent.
        order = torch.arange(model.hidden_dim).view(-1, 2).T.flatten()
        for attention in (
            part for layer in self.layers for part in (layer.self_attn, layer.cross_attn_image)
        ):
            for projection in (attention.q_proj, attention.k_proj):
                projection.weight.data, projection.bias.data = (
                    projection.weight[order],
                    projection.bias[order],
                )

    def forward(
        self,
        features: Tensor,
        positions: Tensor,
        rotary: Tensor,
        memory: Tensor,
        memory_positions: Tensor,
        memory_rotary: Tensor,
        memory_ages: Tensor,
        pointers: Tensor,
        pointer_ages: Tensor,
    ) -> tuple[Tensor]:
        """Return the mask decoder's (1, N, C) input.

        Args:
            features: (1, N, C).
            positions: (1, N, C) from `PositionEncoder`.
            rotary: (1, N, C), likewise.
            memory: (1, M, D).
            memory_positions: (1, M, D).
            memory_rotary: (1, M, C).
            memory_ages: (1, M) int64: 0 for a keyframe, and otherwise 1 to 6 frames.
            pointers: (1, P, C).
            pointer_ages: (1, P) in frames.
        """
        angles = pointer_ages[..., None] / self.max_age * self.age_frequencies
        pointer_positions = self.age_projection(torch.cat([angles.sin(), angles.cos()], dim=2))
        pointers = pointers.unflatten(2, (-1, self.age_encodings.shape[1]))
        pointer_keys = (pointers + pointer_positions[:, :, None]).flatten(1, 2)
        memory_keys = memory + memory_positions + F.embedding(memory_ages, self.age_encodings)
        values = torch.cat([memory, pointers.flatten(1, 2)], dim=1)
        cells = features - self.no_memory + 0.1 * positions
        for layer in self.layers:
            attention, normed = layer.self_attn, layer.layer_norm1(cells)
            query, key = (_rotate(linear(normed), rotary) for linear in (attention.q_proj, attention.k_proj))
            cells = cells + attention.o_proj(_attend(query, key, attention.v_proj(normed)))
            attention = layer.cross_attn_image
            query = _rotate(attention.q_proj(layer.layer_norm2(cells)), rotary)
            key = _rotate(attention.k_proj(memory_keys), memory_rotary)
            key = torch.cat([key, attention.k_proj(pointer_keys).to(key.dtype)], dim=1)
            cells = cells + attention.o_proj(attention.v_proj(_attend(query, key, values)))
            cells = cells + layer.linear2(layer.activation(layer.linear1(layer.layer_norm3(cells))))
        return (self.norm(cells) + self.no_mask,)


class ObjectDecoder(nn.Module):
    """The mask decoder without point prompts, with its object pointers and presence score."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.head, self.pointer_projection = SamMaskHead(model, guided=False), model.object_pointer_proj
        prompts = SamPromptEncoder(model)
        padding = prompts.label_embeddings[:1]
        self.tokens = nn.Buffer(torch.cat([prompts.outputs, padding, padding])[None])

    def forward(self, cells: Tensor, positions: Tensor, *high_resolution: Tensor) -> tuple[Tensor, ...]:
        """Decode (1, N, C) cells.

        Returns:
            For the three ambiguous masks, logits (1, 16 N, 3) with each cell's pixels together, predicted
            IoUs (1, 3) and pointers (1, 3, C); then the logit (1, 1) that the object is visible.
        """
        decoder = self.head.decoder
        tokens, cells = self.head.run_transformer(self.tokens, cells, positions, OUTPUT_TOKEN_COUNT + 1)
        return (
            self.head.compute_logits(tokens, cells, high_resolution)[..., 1:],
            decoder.iou_prediction_head(tokens[:, 0])[:, 1:],
            self.pointer_projection(tokens[:, 2:OUTPUT_TOKEN_COUNT]),
            decoder.pred_obj_score_head(tokens[:, OUTPUT_TOKEN_COUNT]),
        )


def _compute_frequencies(count: int) -> Tensor:
    """Return the (count,) frequencies of a sine encoding, each one twice."""
    return SINE_TEMPERATURE ** (-2 * (torch.arange(count) // 2) / count)


def _rotate(values: Tensor, rotary: Tensor) -> Tensor:
    """Apply a (1, N, C) rotary encoding to (1, N, C) values."""
    (first, second), (cos, sin) = values.chunk(2, dim=2), rotary.chunk(2, dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute single-head attention. The values may be narrower than the keys."""
    return ((query * query.shape[2] ** -0.5) @ key.transpose(1, 2)).softmax(dim=2) @ value


def _load_video_model(directory: Path) -> Any:
    return load_pretrained(transformers.Sam2VideoModel, directory)


def build_crop_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the image encoder in `directory` for crops that are smaller than the images it was trained on.

    A crop gets the center of the position embedding at its trained scale instead of all of it squeezed, and
    attention windows that tile it without padding. Each gives finer masks, and the second is also faster.
    """
    model = load_sam(directory, family, side)
    backbone, trained_side = model.vision_encoder.backbone, max(side, FAMILIES[family].side)
    period = backbone.config.window_size_per_stage[0]  # The embedding repeats with the first stage's windows.
    start = (trained_side - side) // 8 // period * period
    center = slice(start, start + side // 4)
    positions = backbone._get_pos_embed((trained_side // 4,) * 2)[:, center, center]
    backbone._get_pos_embed = lambda _: positions
    *_, trained_window, last_window = backbone.config.window_size_per_stage
    window_size = side / 16 / math.ceil(side / 16 / trained_window)
    if window_size.is_integer():
        # The block that pools needs an even window.
        even_size = int(window_size) * (1 + int(window_size) % 2)
        for block in backbone.blocks:
            size = even_size if block.query_stride else int(window_size)
            sizes = {trained_window: size, last_window: even_size // 2}
            block.window_size = sizes.get(block.window_size, block.window_size)
    return Graph(SamImageEncoder(model, family, side).eval(), (create_example_input(side),))


def build_position_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the position encodings of the SAM 2 in `directory`."""
    module = PositionEncoder(_load_video_model(directory)).eval()
    return Graph(module, (torch.zeros(1, 12, 2), torch.ones(1, 2)), {0: (1,)})


def build_memory_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the memory encoder in `directory`."""
    model = _load_video_model(directory)
    example = torch.zeros(1, 3, 5, model.hidden_dim), torch.zeros(1, 1, 48, 80)
    return Graph(MemoryEncoder(model).eval(), example, {0: (1, 2), 1: (2, 3)})


def build_attention_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the memory attention in `directory`."""
    model = _load_video_model(directory)
    width, memory_width = model.hidden_dim, model.mem_dim
    example = (
        *(torch.zeros(1, 12, width) for _ in range(3)),
        *(torch.zeros(1, 30, size) for size in (memory_width, memory_width, width)),
        torch.zeros(1, 30, dtype=torch.int64),
        torch.zeros(1, 3, width),
        torch.zeros(1, 3),
    )
    return Graph(MemoryAttention(model).eval(), example, dict.fromkeys(range(len(example)), (1,)))


def build_object_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the tracking mask decoder in `directory`."""
    model = _load_video_model(directory)
    width = model.hidden_dim
    shapes = (1, 12, width), (1, 12, width), (1, 12, 4, width // 4), (1, 12, 4, 4, width // 8)
    return Graph(ObjectDecoder(model).eval(), tuple(map(torch.zeros, shapes)), dict.fromkeys(range(4), (1,)))
