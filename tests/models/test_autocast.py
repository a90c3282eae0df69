"""The CUDA runtime on the CPU: batching and 16-bit arithmetic."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scenes import EXAMPLE_COINS, compute_iou, make_scene

from masklike import Example, Segmenter
from masklike.models.checkpoints import find_checkpoint
from masklike.models.runtime.base import Runtime
from masklike.models.runtime.cuda import CudaRuntime
from masklike.models.video_decoder import VideoDecoder

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore::masklike.core.errors.MasklikeWarning")
@pytest.mark.parametrize(
    ("encoder", "decoder"), [("dinov2_registers", "sam"), ("dinov3", "sam2"), ("resnet", "sam3")]
)
def test_concurrent_results_match_eager_pytorch(tiny_model, monkeypatch, encoder, decoder):
    choices = {"encoder": tiny_model(encoder), "decoder": tiny_model(decoder), "options": {"sam": True}}
    plain = Segmenter("fast", device="cpu", runtime="torch", **choices)
    runtime = CudaRuntime(CPU, "bfloat16")
    runtime.max_batch_size = 2
    monkeypatch.setattr("masklike.models.loader.select_runtime", lambda *_: runtime)
    batched = Segmenter("fast", **choices)
    pixels, labels = make_scene((240, 320), 1, 90, 1, coins=EXAMPLE_COINS)
    concept = plain.learn([Example(pixels, labels > 0)])
    queries = [make_scene((240, 320), 1, 90, seed)[0] for seed in (2, 3, 4)]
    with ThreadPoolExecutor(batched.workers) as pool:
        results = list(pool.map(lambda query: batched.segment(query, concept, min_score=0), queries))
    assert batched.describe()["precision"] == "bfloat16"
    for query, result in zip(queries, results, strict=True):
        assert compute_iou(result.mask, plain.segment(query, concept, min_score=0).mask) > 0.9


def test_memory_modules_match_eager_pytorch(tiny_model):
    checkpoint, outputs = find_checkpoint(tiny_model("sam2_video"), "decoder"), []
    pixels, labels = make_scene((128, 128), 1, 50, 1)
    for runtime in (Runtime(CPU), CudaRuntime(CPU, "bfloat16")):
        decoder = VideoDecoder(checkpoint, 128, runtime, None)
        embedding = decoder.embed(torch.tensor(pixels))
        memory = decoder.encode_memory(embedding, np.s_[:, :], (labels > 0).astype(np.float32))
        outputs.append(decoder.predict_object(embedding, np.s_[0:6, 2:5], [memory], [memory]).logits)
    assert np.linalg.norm(outputs[1] - outputs[0]) < 0.06 * np.linalg.norm(outputs[0])
