"""Our graphs against transformers' own forward passes, and optimized runtimes against eager PyTorch."""

import platform
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from masklike.core.settings import Settings
from masklike.models.checkpoints import FAMILIES, fetch_checkpoint
from masklike.models.graphs.features import build_feature_graph
from masklike.models.graphs.loading import Normalize
from masklike.models.graphs.sam_image import build_image_graph
from masklike.models.graphs.sam_masks import build_mask_graph, build_prompt_graph
from masklike.models.loader import open_networks
from masklike.models.protocols import Prompts

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason=f"no OpenVINO on {platform.machine()}")
POINTS = torch.tensor([[[0.4, 0.3], [0.8, 0.7]], [[0.5, 0.6], [0.1, 0.1]], [[0.45, 0.45], [0.9, 0.1]]])
POSITIVE = torch.tensor([[True, False]] * 3)
BOXES = torch.tensor([[0.28, 0.04, 0.69, 0.77]] * 3)


def open_test_networks(runtime="torch", preset="fast", device="cpu", **names):
    return open_networks(Settings(preset=preset, runtime=runtime, device=device, **names), None)


def load_cup_image(side):
    return torch.tensor(np.asarray(Image.fromarray(data.coffee()).resize((side, side))))


def compute_relative_error(actual, expected):
    return float((actual.float().cpu() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("name", ["dinov2", "dinov2_registers", "dinov3"])
def test_features_are_the_patch_tokens_of_transformers(tiny_model, name):
    encoder, _ = open_test_networks(encoder=tiny_model(name))
    features = encoder.encode(load_cup_image(encoder.side))
    model = transformers.AutoModel.from_pretrained(tiny_model(name)).requires_grad_(False)
    tokens = model(Normalize(FAMILIES["dinov2"])(load_cup_image(encoder.side)[None])).last_hidden_state[0]
    assert features.normed.shape == (24, 24, 32)
    assert compute_relative_error(features.normed.flatten(0, 1), tokens[-576:]) < 2e-3
    norm = model.norm if name == "dinov3" else model.layernorm
    assert (
        compute_relative_error(norm(features.raw), features.normed)
        < 2e-3
        < compute_relative_error(features.raw, features.normed)
    )


@pytest.mark.parametrize("name", ["resnet", "efficientnet"])
def test_convolutional_features_lie_on_the_same_grid(tiny_model, name):
    encoder, _ = open_test_networks(encoder=tiny_model(name))
    features = encoder.encode(load_cup_image(encoder.side)).raw
    assert features.shape[:2] == (24, 24) and features.std(dim=(0, 1)).max() > 0


@pytest.mark.parametrize("name", ["sam", "sam2", "sam3"])
@pytest.mark.parametrize(("with_box", "with_prior"), [(False, False), (True, True)])
def test_masks_are_those_of_transformers(tiny_model, name, with_box, with_prior):
    _, decoder = open_test_networks(decoder=tiny_model(name), preset="paper")
    side, embedding = decoder.side, decoder.embed(load_cup_image(decoder.side))
    prior = torch.randn((4 * len(embedding.grid),) * 2, generator=torch.Generator().manual_seed(0))
    prompts = Prompts(
        points=POINTS,
        positive=POSITIVE,
        boxes=BOXES if with_box else None,
        prior=prior if with_prior else None,
    )
    actual = embedding.decode(prompts, "triple")
    classes = {"sam": "SamModel", "sam2": "Sam2Model", "sam3": "Sam3TrackerModel"}
    model = (
        getattr(transformers, classes[name])
        .from_pretrained(fetch_checkpoint(decoder.checkpoint))
        .requires_grad_(False)
    )
    expected = model(
        Normalize(FAMILIES[name])(load_cup_image(side)[None]),
        input_points=side * POINTS[None],
        input_labels=POSITIVE[None].long(),
        input_boxes=side * BOXES[None] if with_box else None,
        input_masks=prior[None, None] if with_prior else None,
    )
    assert compute_relative_error(actual.logits, expected.pred_masks[0]) < 5e-3
    assert compute_relative_error(actual.predicted_iou, expected.iou_scores[0]) < 5e-3


class CpuTensors(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert not any(torch.is_tensor(x) and x.is_cpu for x in tree_leaves(arguments)), function
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("name", ["dinov2", "dinov2_registers", "dinov3", "resnet", "sam", "sam2", "sam3"])
def test_no_graph_passes_values_through_the_cpu(tiny_model, name):
    """Each such transfer would stall a GPU. The meta device has no values, so reading one raises."""
    network = (
        open_test_networks(decoder=tiny_model(name))[1]
        if "sam" in name
        else open_test_networks(encoder=tiny_model(name))[0]
    )
    for build in (
        (build_image_graph, build_prompt_graph, build_mask_graph) if "sam" in name else (build_feature_graph,)
    ):
        graph = build(fetch_checkpoint(network.checkpoint), network.checkpoint.family, network.side)
        module, inputs = graph.module.to("meta"), [x.to("meta") for x in graph.example_inputs]
        module(*inputs)
        with CpuTensors():
            assert all(output.is_meta for output in module(*inputs))


def test_guidance_changes_the_mask_and_each_half_matters(tiny_model):
    _, decoder = open_test_networks(decoder=tiny_model("sam"))
    embedding = decoder.embed(load_cup_image(decoder.side))

    def logits(bias, query):
        return embedding.decode(Prompts(points=POINTS, attention_bias=bias, target_vector=query)).logits

    flat, peaked, none, some = torch.zeros(8, 8), 9 * torch.eye(8), torch.zeros(32), embedding.grid[0, 0]
    assert compute_relative_error(logits(peaked, none), logits(flat, none)) > 1e-3
    assert compute_relative_error(logits(flat, some), logits(flat, none)) > 1e-3


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_openvino), pytest.param("cuda", marks=pytest.mark.cuda)]
)
@pytest.mark.parametrize(
    ("encoder", "decoder"),
    [("dinov2_registers", "sam"), ("dinov3", "sam3"), ("resnet", "sam2"), (None, None)],
)
def test_optimized_runtime_agrees_with_eager_pytorch(
    tiny_model, monkeypatch, tmp_path, device, encoder, decoder
):
    """The last case is the real `fast` preset."""
    names = {"encoder": tiny_model(encoder), "decoder": tiny_model(decoder)} if encoder else {}
    if names:
        monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    outputs = []
    for features, sam in (open_test_networks("auto", device=device, **names), open_test_networks(**names)):
        embedding = sam.embed(load_cup_image(sam.side))
        masks = embedding.decode(Prompts(points=POINTS, positive=POSITIVE, boxes=BOXES), "all")
        outputs.append(
            [
                features.encode(load_cup_image(features.side)).layers,
                embedding.grid,
                *embedding.high_resolution,
                masks.logits,
            ]
        )
    assert max(map(compute_relative_error, *outputs, strict=True)) < 0.06


@needs_openvino
@pytest.mark.parametrize("name", ["sam", "sam2"])
def test_exported_decoder_is_not_specialized_to_its_example_shapes(tiny_model, monkeypatch, tmp_path, name):
    """`torch.export` assumes that a dynamic axis is longer than 1."""
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    decoders = [open_test_networks(runtime, decoder=tiny_model(name))[1] for runtime in ("openvino", "torch")]
    embedding, generator = (
        decoders[1].embed(load_cup_image(decoders[1].side)),
        torch.Generator().manual_seed(0),
    )
    guidance = {"attention_bias": torch.eye(embedding.grid_side), "target_vector": embedding.grid[0, 0]}
    for prompt_count, point_count, extra in product((1, 2, 5), (0, 1, 7), ({}, guidance)):
        prompts = Prompts(points=torch.rand(prompt_count, point_count, 2, generator=generator), **extra)
        actual, expected = (embedding.decode(prompts, "all") for decoder in decoders)
        assert compute_relative_error(actual.logits, expected.logits) < 0.06
