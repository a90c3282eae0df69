"""SAM 2's memory graphs against transformers' video model."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from masklike.models.checkpoints import CHECKPOINTS, FAMILIES, find_checkpoint
from masklike.models.decoder import MaskDecoder
from masklike.models.graphs.loading import Normalize
from masklike.models.graphs.sam_memory import build_crop_graph
from masklike.models.runtime import select_runtime
from masklike.models.video_decoder import VideoDecoder, has_memory_modules

SIDE = 96
WHOLE_GRID = np.s_[:, :]
FRAMES = [
    torch.tensor(np.asarray(Image.fromarray(data.coffee()[:, shift : shift + 400]).resize((SIDE, SIDE))))
    for shift in (0, 40, 80, 120)
]


def create_mask():
    mask = np.zeros((SIDE, SIDE), np.float32)
    mask[20:60, 30:80] = 1
    return mask


def open_decoder(directory, runtime="torch", network_class=VideoDecoder):
    return network_class(find_checkpoint(directory, "decoder"), SIDE, select_runtime("cpu", runtime), None)


def track_with_transformers(directory):
    config = transformers.Sam2VideoConfig.from_pretrained(directory)
    config.image_size = config.prompt_encoder_config.image_size = SIDE
    config.vision_config.backbone_feature_sizes = [[SIDE // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [SIDE // 16] * 2
    model = transformers.Sam2VideoModel.from_pretrained(directory, config=config)
    # With fewer than 16 frames, transformers would scale the pointers' ages differently.
    video = Normalize(FAMILIES["sam2"])(torch.stack(FRAMES * 4))
    session = transformers.Sam2VideoInferenceSession(video, SIDE, SIDE, dtype=torch.float32)
    session.add_mask_inputs(session.obj_id_to_idx(1), 0, torch.from_numpy(create_mask())[None, None])
    session.obj_with_new_inputs = [1]
    return [model(session, frame_idx=index) for index in range(len(FRAMES))][1:]


def test_masks_and_presence_are_those_of_transformers(tiny_model):
    decoder = open_decoder(tiny_model("sam2_video"))
    embed = open_decoder(tiny_model("sam2_video"), network_class=MaskDecoder).embed  # As transformers does.
    keyframe, recent = decoder.encode_memory(embed(FRAMES[0]), WHOLE_GRID, create_mask()), []
    for frame, expected in zip(FRAMES[1:], track_with_transformers(tiny_model("sam2_video")), strict=True):
        embedding = embed(frame)
        actual = decoder.predict_object(embedding, WHOLE_GRID, [keyframe], recent)
        expected_logits = expected.pred_masks[0, 0].numpy()
        assert np.linalg.norm(actual.logits - expected_logits) < 3e-3 * np.linalg.norm(expected_logits)
        assert actual.presence_logit == pytest.approx(float(expected.object_score_logits), abs=3e-3)
        logits = torch.nn.functional.interpolate(expected.pred_masks, (SIDE, SIDE), mode="bilinear")
        mask = logits[0, 0].sigmoid().numpy()
        recent.insert(0, decoder.encode_memory(embedding, WHOLE_GRID, mask, actual.pointer))


@pytest.mark.skipif(not find_spec("openvino"), reason="no OpenVINO")
def test_openvino_matches_pytorch_on_windows_of_different_sizes(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLIKE_CACHE", str(tmp_path))
    reference, outputs = open_decoder(tiny_model("sam2_video")), []
    embeddings = [reference.embed(frame) for frame in FRAMES[:2]]
    for decoder in (reference, open_decoder(tiny_model("sam2_video"), "openvino")):
        keyframe = decoder.encode_memory(embeddings[0], np.s_[1:5, 1:6], create_mask()[16:80, 16:96].copy())
        outputs.append(decoder.predict_object(embeddings[1], np.s_[0:6, 2:5], [keyframe], []).logits)
    assert outputs[0].shape == (24, 12)
    assert np.linalg.norm(outputs[1] - outputs[0]) < 0.05 * np.linalg.norm(outputs[0])


@pytest.mark.parametrize("side", [224, 352, 448])
def test_a_crop_keeps_the_window_embedding_aligned(tiny_model, side):
    with torch.no_grad():
        encoder = build_crop_graph(tiny_model("sam2_video"), "sam2", side).module
        assert encoder(torch.zeros(1, side, side, 3))[0].shape[1:3] == (side // 16, side // 16)
        backbone = encoder.model.vision_encoder.backbone
        trained = type(backbone)._get_pos_embed(backbone, (256, 256))
    windows = (np.s_[:, start : start + side // 4, start : start + side // 4] for start in range(0, 128, 8))
    assert any(torch.equal(trained[window], encoder.positions) for window in windows)


def test_only_sam2_video_checkpoints_have_memory_modules(tiny_model):
    local = {name: find_checkpoint(tiny_model(name), "decoder") for name in ("sam", "sam2", "sam2_video")}
    checkpoints = {**local, "sam2.1-tiny": CHECKPOINTS["sam2.1-tiny"], "sam-base": CHECKPOINTS["sam-base"]}
    assert [name for name, row in checkpoints.items() if has_memory_modules(row)] == [
        "sam2_video",
        "sam2.1-tiny",
    ]
