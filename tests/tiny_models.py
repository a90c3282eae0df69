"""Tiny, randomly initialised models of the real classes, saved as local directories."""

import torch
import transformers as t

DECODER = {"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16}
PROMPT_ENCODER = {"hidden_size": 32, "mask_input_channels": 4}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def dinov2():
    return t.Dinov2Model(t.Dinov2Config(**VIT, image_size=70, patch_size=14, mlp_ratio=1))


def dinov2_registers():
    return t.Dinov2WithRegistersModel(
        t.Dinov2WithRegistersConfig(**VIT, image_size=70, patch_size=14, mlp_ratio=1)
    )


def dinov3():
    return t.DINOv3ViTModel(t.DINOv3ViTConfig(**VIT, intermediate_size=32, num_register_tokens=4))


def resnet():
    return t.ResNetModel(t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 32], depths=[1, 1, 1, 1]))


def efficientnet():
    return t.TimmWrapperModel(t.TimmWrapperConfig(architecture="test_efficientnet"))


def sam():
    vision = t.SamVisionConfig(
        **VIT,
        output_channels=32,
        image_size=128,
        window_size=3,
        global_attn_indexes=[1],
        num_pos_feats=16,
        mlp_dim=32,
    )
    config = t.SamConfig(
        vision_config=vision,
        prompt_encoder_config={**PROMPT_ENCODER, "image_size": 128},
        mask_decoder_config=DECODER,
    )
    return t.SamModel(config)


def create_sam2_config():
    backbone = t.Sam2HieraDetConfig(
        hidden_size=8,
        blocks_per_stage=[1, 1, 2, 1],
        embed_dim_per_stage=[8, 16, 32, 64],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        global_attention_blocks=[3],
    )
    vision = t.Sam2VisionConfig(
        backbone_config=backbone, backbone_channel_list=[64, 32, 16, 8], fpn_hidden_size=32
    )
    return {"vision_config": vision, "prompt_encoder_config": PROMPT_ENCODER, "mask_decoder_config": DECODER}


def sam2():
    return t.Sam2Model(t.Sam2Config(**create_sam2_config()))


def sam2_video():
    """transformers fixes the memory's width at 64, so the features are 128 wide."""
    parts = create_sam2_config()
    parts["vision_config"].fpn_hidden_size = 128
    config = t.Sam2VideoConfig(
        vision_config=parts["vision_config"],
        prompt_encoder_config={**PROMPT_ENCODER, "hidden_size": 128},
        mask_decoder_config={**DECODER, "hidden_size": 128},
        memory_attention_hidden_size=128,
        memory_attention_num_layers=2,
        memory_attention_feed_forward_hidden_size=32,
        memory_encoder_hidden_size=128,
        mask_downsampler_embed_dim=128,
        memory_fuser_embed_dim=128,
        memory_fuser_intermediate_dim=32,
        memory_fuser_layer_scale_init_value=0.5,
    )
    model = t.Sam2VideoModel(config)
    torch.nn.init.constant_(model.mask_decoder.pred_obj_score_head.proj_out.bias, 10)  # Always visible.
    return model


def sam3():
    backbone = t.Sam3ViTConfig(
        **VIT,
        intermediate_size=32,
        image_size=112,
        pretrain_image_size=56,
        window_size=4,
        global_attn_indexes=[1],
    )
    vision = t.Sam3VisionConfig(
        backbone_config=backbone, fpn_hidden_size=32, backbone_feature_sizes=[[32, 32], [16, 16], [8, 8]]
    )
    config = t.Sam3TrackerConfig(
        vision_config=vision,
        prompt_encoder_config={**PROMPT_ENCODER, "image_size": 112},
        mask_decoder_config=DECODER,
    )
    return t.Sam3TrackerModel(config)


def save(name, directory):
    """Save the named model, with weights large enough that every layer matters."""
    torch.manual_seed(0)
    model = globals()[name]()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter[0].numel() ** -0.5)
    model.save_pretrained(directory)
    return str(directory)
