"""The three attention layers of SAM's mask decoder, for T tokens, N image cells and H heads of width d.

N is much larger than T, so each projection of the cells is algebraically moved to the tokens. The result is
the same as transformers', with two wide matrix products instead of several per head.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


def attend_tokens_to_tokens(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute self-attention between (B, T, C) tokens."""
    query, key, value = layer.q_proj(query), layer.k_proj(key), layer.v_proj(value)
    attended = F.scaled_dot_product_attention(
        _split_heads(layer, query), _split_heads(layer, key), _split_heads(layer, value), scale=layer.scaling
    )
    return _get_output_projection(layer)(attended.transpose(1, 2).flatten(2))


def attend_tokens_to_image(
    layer: Any, tokens: Tensor, keys: Tensor, cells: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Attend from (B, T, C) tokens to (B or 1, N, C) cells. PerSAM adds an (N,) `bias` to the weights."""
    queries = _split_heads(layer, layer.q_proj(tokens)) @ (
        layer.scaling * _split_weight_by_head(layer, layer.k_proj)
    )
    # Fold the heads, and the prompts if they share the cells, into the rows of one product.
    queries, keys, cells = queries.reshape(keys.shape[0], 1, -1, keys.shape[2]), keys[:, None], cells[:, None]
    if bias is None:  # Fused attention keeps its scores in 32 bits, and these reach 70.
        attended = F.scaled_dot_product_attention(queries, keys, cells, scale=1.0)
    else:
        attended = ((queries @ keys.transpose(2, 3)).softmax(dim=-1) + bias).softmax(dim=-1) @ cells
    attended = attended.reshape(
        tokens.shape[0], layer.num_attention_heads, -1, tokens.shape[2]
    )  # (B, H, T, C)
    values = attended @ _split_weight_by_head(layer, layer.v_proj).transpose(1, 2)
    return _get_output_projection(layer)(values.transpose(1, 2).flatten(2) + layer.v_proj.bias)


def attend_image_to_tokens(layer: Any, cells: Tensor, keys: Tensor, tokens: Tensor) -> Tensor:
    """Attend from (B or 1, N, C) cells to (B, T, C) tokens."""
    heads, output = layer.num_attention_heads, _get_output_projection(layer)
    keys = _split_heads(layer, layer.k_proj(keys)) * layer.scaling  # (B, H, T, d)
    scores = (keys @ _split_weight_by_head(layer, layer.q_proj)).flatten(1, 2) @ cells.transpose(
        1, 2
    )  # (B, H T, N)
    scores = scores.unflatten(1, (heads, -1)) + keys @ layer.q_proj.bias.view(heads, -1, 1)
    values = _split_heads(layer, layer.v_proj(tokens)) @ output.weight.T.unflatten(
        0, (heads, -1)
    )  # (B, H, T, C)
    values = values + output.bias / heads  # Each head's weights sum to 1.
    return scores.softmax(dim=2).flatten(1, 2).transpose(1, 2) @ values.flatten(1, 2)


def _split_heads(layer: Any, projected: Tensor) -> Tensor:
    """Reshape (B, T, H d) to (B, H, T, d)."""
    return projected.unflatten(2, (layer.num_attention_heads, -1)).transpose(1, 2)


def _split_weight_by_head(layer: Any, projection: nn.Linear) -> Tensor:
    """Return a projection's weight as (H, d, C)."""
    return projection.weight.unflatten(0, (layer.num_attention_heads, -1))


def _get_output_projection(layer: Any) -> nn.Linear:
    return layer.o_proj if hasattr(layer, "o_proj") else layer.out_proj
