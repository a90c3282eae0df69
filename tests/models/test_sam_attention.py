"""The rearranged attentions are the same functions as transformers' own."""

import pytest
import torch
from transformers import SamMaskDecoderConfig
from transformers.models.sam.modeling_sam import SamAttention

from masklike.models.graphs.sam_attention import (
    attend_image_to_tokens,
    attend_tokens_to_image,
    attend_tokens_to_tokens,
)


@pytest.mark.parametrize(
    ("function", "queries", "keys"),
    [
        (attend_tokens_to_tokens, (3, 7), (3, 7)),
        (attend_tokens_to_image, (3, 7), (3, 20)),
        (attend_tokens_to_image, (3, 7), (1, 20)),
        (attend_image_to_tokens, (3, 20), (3, 7)),
        (attend_image_to_tokens, (1, 20), (3, 7)),
    ],
)
def test_attention_agrees_with_transformers(function, queries, keys):
    torch.manual_seed(0)
    config = SamMaskDecoderConfig(hidden_size=32, num_attention_heads=4, attn_implementation="eager")
    layer = SamAttention(config).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    inputs = [torch.randn(*shape, 32) for shape in (queries, keys, keys)]
    expected, _ = layer(*(x.expand(3, -1, -1)[:, None] for x in inputs))
    torch.testing.assert_close(function(layer, *inputs), expected[:, 0], atol=1e-4, rtol=1e-4)
