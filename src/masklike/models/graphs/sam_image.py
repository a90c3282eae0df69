"""The image encoder of SAM, SAM 2 and SAM 3."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from masklike.models.checkpoints import FAMILIES
from masklike.models.graphs.loading import Normalize, create_example_input, load_pretrained
from masklike.models.runtime.base import Graph


def load_sam(directory: Path, family: str, side: int) -> Any:
    """Load the whole model, configured for inputs of `side` x `side` pixels."""
    if family == "sam":
        return load_pretrained(transformers.SamModel, directory)
    if family == "sam3":
        return load_pretrained(transformers.Sam3TrackerModel, directory)
    model = load_pretrained(transformers.Sam2Model, directory)
    model.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
    model.prompt_encoder.image_embedding_size = (side // 16, side // 16)
    return model


class SamImageEncoder(nn.Module):
    """Maps (B, S, S, 3) uint8 to a float16 embedding (B, g, g, C).

    SAM 2 and 3 add two high-resolution maps, grouped by the embedding's cell that each pixel falls in:
    (B, g², 4, C/4) and (B, g², 4, 4, C/8).
    """

    def __init__(self, model: Any, family: str, side: int) -> None:
        super().__init__()
        self.normalize = Normalize(FAMILIES[family])
        self.model, self.family = model, family
        if family == "sam":
            encoder = model.vision_encoder
            encoder.layers = nn.ModuleList(VitBlock(layer) for layer in encoder.layers)
        if family == "sam2":
            # Resize the position embedding in advance: converters do not reproduce torch's bicubic filter.
            backbone = model.vision_encoder.backbone
            self.positions = nn.Buffer(backbone._get_pos_embed((side // 4, side // 4)).clone())
            backbone._get_pos_embed = lambda _: self.positions
            # Only video tracking uses these encodings.
            model.vision_encoder.neck.position_encoding.forward = lambda *_: self.positions.new_zeros(1, 1, 1)
            for block in backbone.blocks:
                block.attn = PoolingAttention(block.attn)
            neck, decoder = model.vision_encoder.neck.convs, model.mask_decoder
            neck[-1], decoder.conv_s0 = _fuse_convolutions(neck[-1], decoder.conv_s0), nn.Identity()
            neck[-2], decoder.conv_s1 = _fuse_convolutions(neck[-2], decoder.conv_s1), nn.Identity()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        maps = self.model.get_image_embeddings(self.normalize(pixels))
        if self.family == "sam":
            return (maps.permute(0, 2, 3, 1).half(),)
        highest_resolution, high_resolution, embedding = (level.permute(0, 2, 3, 1) for level in maps)
        highest_resolution = _group_2x2(_group_2x2(highest_resolution).flatten(3)).unflatten(4, (4, -1))
        return (
            embedding.half(),
            _group_2x2(high_resolution).flatten(1, 2).half(),
            highest_resolution.flatten(1, 2).half(),
        )


def _fuse_convolutions(first: Any, second: Any) -> nn.Conv2d:
    """Return the composition of two 1 x 1 convolutions, which skips the wide map between them."""
    fused = nn.Conv2d(first.in_channels, second.out_channels, 1)
    weight = torch.tensordot(second.weight.flatten(1), first.weight, dims=1)
    fused.load_state_dict({"weight": weight, "bias": second(first.bias.view(-1, 1, 1)).flatten()})
    return fused.requires_grad_(False)


def _group_2x2(grid: Tensor) -> Tensor:
    """Reshape (B, 2h, 2w, C) to (B, h, w, 4, C)."""
    return grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3, 4)


class PoolingAttention(nn.Module):
    """SAM 2's attention over (B, h, w, C), fused so that no attention matrix is materialized."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention, qkv = attention, attention.qkv
        # Three products are faster than one whose output is then copied into three tensors.
        self.projections = nn.ModuleList(nn.Linear(qkv.in_features, qkv.out_features // 3) for _ in range(3))
        for projection, weight, bias in zip(
            self.projections, qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True
        ):
            projection.requires_grad_(False).load_state_dict({"weight": weight, "bias": bias})
        del attention.qkv

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        attention = self.attention
        query, key, value = (projection(hidden_states) for projection in self.projections)
        if attention.query_stride:
            query = F.max_pool2d(query.permute(0, 3, 1, 2), attention.query_stride).permute(0, 2, 3, 1)
        heads = (
            x.flatten(1, 2).unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
            for x in (query, key, value)
        )
        return attention.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(query.shape))


class VitBlock(nn.Module):
    """A block of the original SAM's encoder: equivalent to transformers' but faster.

    Its relative position bias is a row term plus a column term. Appending those terms to each query,
    and a one-hot row and column to each key, puts the bias inside the dot product, so fused attention
    applies and no 4096 x 4096 matrix is stored. Windows are padded after the linear layers, not before.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        attention = layer.attn
        self.window_size = window_size = (len(attention.rel_pos_h) + 1) // 2
        offsets = torch.arange(window_size)[:, None] - torch.arange(window_size) + window_size - 1
        self.row_bias = nn.Buffer(
            attention.rel_pos_h[offsets].transpose(1, 2).contiguous()
        )  # (span, d, span)
        self.column_bias = nn.Buffer(attention.rel_pos_w[offsets].transpose(1, 2).contiguous())
        eye = torch.eye(window_size)
        self.one_hot_positions = nn.Buffer(
            torch.cat([eye.repeat_interleave(window_size, 0), eye.repeat(window_size, 1)], dim=1)
        )

    def forward(self, grid: Tensor) -> Tensor:
        layer, attention, window_size = self.layer, self.layer.attn, self.window_size
        side = int(grid.shape[1])
        count = -(-side // window_size)
        padding = count * window_size - side
        qkv = F.linear(layer.layer_norm1(grid), attention.qkv.weight)
        qkv = (F.pad(qkv, (0, 0, 0, padding, 0, padding)) if padding else qkv) + attention.qkv.bias
        heads, depth = attention.num_attention_heads, self.row_bias.shape[1]
        qkv = qkv.reshape(-1, count, window_size, count, window_size, 3 * heads * depth).transpose(2, 3)
        query, key, value = (
            qkv.reshape(-1, window_size * window_size, 3, heads, depth).permute(2, 0, 3, 1, 4).unbind(0)
        )
        cells = query.reshape(-1, window_size, window_size, depth)
        rows = cells.transpose(0, 1).reshape(window_size, -1, depth) @ self.row_bias
        columns = cells.permute(2, 0, 1, 3).reshape(window_size, -1, depth) @ self.column_bias
        rows = rows.reshape(window_size, -1, window_size, window_size).transpose(0, 1)
        columns = columns.reshape(window_size, -1, window_size, window_size).permute(1, 2, 0, 3)
        bias = torch.cat([rows, columns], dim=-1).reshape(
            -1, heads, window_size * window_size, 2 * window_size
        )
        query = torch.cat([query * attention.scale, bias], dim=-1)
        key = torch.cat([key, self.one_hot_positions.expand_as(bias)], dim=-1)
        if value.is_cuda:  # The fused CUDA kernels require widths that are multiples of 8.
            query, key = (F.pad(x, (0, -x.shape[-1] % 8)) for x in (query, key))
        if value.is_mps:  # MPS attention requires values as wide as the keys.
            value = F.pad(value, (0, 2 * window_size))
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        attended = (attended[..., :depth] if value.is_mps else attended).transpose(1, 2)
        attended = attended.reshape(-1, count, count, window_size, window_size, heads * depth).transpose(2, 3)
        grid = grid + attention.proj(attended.flatten(3, 4).flatten(1, 2)[:, :side, :side])
        return grid + layer.mlp(layer.layer_norm2(grid))


def build_image_graph(directory: Path, family: str, side: int) -> Graph:
    """Build the image encoder in `directory`."""
    return Graph(
        SamImageEncoder(load_sam(directory, family, side), family, side).eval(), (create_example_input(side),)
    )
