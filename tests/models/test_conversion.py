"""The rewrites that conversion applies, including quantization, keep a graph's outputs."""

import gc
import os

import cv2
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from skimage import data
from torch import nn

from masklike import Segmenter
from masklike.models.runtime import select_runtime
from masklike.models.runtime.base import Graph, GraphOptions

conversion = pytest.importorskip("masklike.models.runtime.conversion")
quantization = pytest.importorskip("masklike.models.runtime.quantization")


class ScaledAttention(nn.Module):
    def __init__(self, scale_shape, is_product_reused, is_masked):
        super().__init__()
        self.linear, self.is_product_reused = nn.Linear(4, 4, bias=False), is_product_reused
        self.scale = nn.Buffer(1 + torch.rand(scale_shape))
        self.mask = nn.Buffer(torch.ones(4, 4, dtype=torch.bool).tril(0 if is_masked else 4))

    def forward(self, tokens):
        product = self.linear(tokens)
        keys = product if self.is_product_reused else tokens
        return (F.scaled_dot_product_attention(product * self.scale, keys, tokens, self.mask),)


@pytest.mark.parametrize(
    ("scale_shape", "is_product_reused", "is_masked"),
    [((4,), False, False), ((4,), True, True), ((4, 1), False, True), ((4, 4), False, False)],
)
def test_rewritten_model_matches_pytorch(scale_shape, is_product_reused, is_masked):
    torch.manual_seed(0)
    module, tokens = ScaledAttention(scale_shape, is_product_reused, is_masked), torch.randn(1, 1, 4, 4)
    model = conversion._convert_graph(Graph(module.requires_grad_(False), (tokens,)), False)
    compiled = conversion.ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(tokens.numpy())[0], module(tokens)[0], atol=1e-5)
    nodes = {node.get_type_name(): node for node in model.get_ops()}
    assert (len(nodes["ScaledDotProductAttention"].input(3).get_shape()) > 0) == is_masked
    if scale_shape == (4,):
        assert ("Multiply" in nodes) == is_product_reused


class TokenMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 130), nn.GELU(), nn.Linear(130, 128))
        for parameter in self.layers[0].parameters():
            parameter.data.normal_()

    def forward(self, tokens):
        return (self.layers(tokens), self.layers[1](tokens))


@pytest.mark.parametrize("batch_shape", [(1,), (3, 2)])
def test_quantized_layers_are_accurate_for_tokens_of_any_magnitude(batch_shape):
    torch.manual_seed(0)
    module = TokenMlp().requires_grad_(False)
    tokens = torch.randn(*batch_shape, 7, 128) * torch.tensor([0, 1e-2, 0.1, 1, 10, 1e2, 1e4])[:, None]
    model = conversion._convert_graph(Graph(module, (tokens,)), True)
    assert [node.get_type_name() for node in model.get_ops()].count("Convolution") == 3
    compiled = conversion.ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for actual, expected in zip(compiled(tokens.numpy()).to_tuple(), module(tokens), strict=True):
        assert ((torch.from_numpy(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.03


def test_an_outlier_channel_costs_the_others_little_precision():
    torch.manual_seed(0)
    linear, tokens = nn.Linear(128, 128).requires_grad_(False), torch.randn(1, 50, 128)
    tokens[..., 5] = 100
    model = conversion._convert_graph(Graph(linear, (tokens,)), True)
    compiled = conversion.ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    errors = compiled(tokens.numpy())[0] - linear(tokens).numpy()
    assert errors.std(axis=1).mean() < 0.04  # Without the rotation it is 0.067.


def test_a_compiled_int8_model_is_reused_and_replaced_if_corrupt(monkeypatch, tmp_path):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    graph = Graph(TokenMlp().requires_grad_(False), (torch.randn(1, 7, 128),))

    def run_network():
        network = select_runtime("cpu", "int8").load("mlp", lambda: graph, GraphOptions(allows_int8=True))
        return network(*graph.example_inputs)[0]

    expected, (path,) = run_network(), tmp_path.rglob("*.blob")
    size = path.stat().st_size
    for truncated_size in (0, size // 2):
        os.truncate(path, truncated_size)
        assert torch.equal(run_network(), expected) and path.stat().st_size > size // 2
    path.with_name("model.xml").unlink()
    assert torch.equal(run_network(), expected)


@pytest.mark.parametrize("runtime_name", ["openvino", "int8"])
def test_a_network_keeps_its_weights_mapped_until_it_is_released(monkeypatch, tmp_path, runtime_name):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    graph = Graph(TokenMlp().requires_grad_(False), (torch.randn(1, 7, 128),))

    def count_open_files():
        gc.collect()
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    for _ in range(2):  # The second load imports the compiled model.
        network = select_runtime("cpu", runtime_name).load(
            "mlp", lambda: graph, GraphOptions(allows_int8=True)
        )
        assert count_open_files() == 1 and network(*graph.example_inputs)[0].isfinite().all()
        del network
        assert count_open_files() == 0


@pytest.mark.parametrize("width", [1, 2, 7, 64])
def test_adjacent_quantized_weights_cannot_saturate_16_bits(width):
    weights = np.random.default_rng(width).normal(1, 1, (500, width)).astype(np.float32)
    integers, scale = quantization.quantize_weights(weights)
    assert (abs(integers * scale[:, None] - weights) <= 0.501 * scale[:, None]).all()
    pair_sums = np.pad(integers.astype(int), ((0, 0), (0, width % 2))).reshape(500, -1, 2).sum(axis=2)
    assert 255 * abs(pair_sums).max() < 2**15


def test_int8_networks_agree_with_float32():
    (encoder, sam), (float32_encoder, float32_sam) = (
        Segmenter("fast", runtime=runtime).networks for runtime in ("int8", "torch")
    )
    small, large = (torch.from_numpy(cv2.resize(data.coffee(), (x.side, x.side))) for x in (encoder, sam))
    for actual, expected in (
        (encoder.encode(small).normed, float32_encoder.encode(small).normed),
        (sam.embed(large).grid, float32_sam.embed(large).grid),
    ):
        assert 0.997 < F.cosine_similarity(actual, expected, dim=-1).mean() < 0.99999


@pytest.mark.parametrize("prefers_int8", [True, False])
def test_int8_is_the_default_only_where_it_is_faster_and_validated(monkeypatch, prefers_int8):
    monkeypatch.setattr(select_runtime("cpu", "auto"), "prefers_int8", prefers_int8)

    def find_int8_networks(preset, **settings):
        networks = Segmenter(preset, device="cpu", **settings).networks
        return [network.runtime.precision == "int8" for network in networks]

    assert find_int8_networks("fast") == find_int8_networks("balanced") == [prefers_int8, prefers_int8]
    assert find_int8_networks("balanced", encoder="resnet-50") == [False, prefers_int8]
    assert find_int8_networks("balanced", encoder="dinov2-base") == [False, prefers_int8]
    assert find_int8_networks("paper") == find_int8_networks("balanced", runtime="openvino") == [False, False]


def test_no_boolean_is_cast_to_float():
    class MaskedRows(nn.Module):
        def forward(self, rows):
            return (rows * (rows[:, :1] >= 0),)

    rows = torch.tensor([[0.5, 0.25], [-0.5, 0.25]])
    model = conversion._convert_graph(Graph(MaskedRows(), (rows,)), False)
    assert "Convert" not in {node.get_type_name() for node in model.get_ops()}
    assert conversion.ov.Core().compile_model(model, "CPU")(rows.numpy())[0].tolist() == [[0.5, 0.25], [0, 0]]
