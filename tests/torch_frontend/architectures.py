"""Architectures of transformers from tiny configs, each with a batch that gives a loss."""

import pytest
import torch

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4}
DECODER = TEXT | HEADS | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
DECODER |= {"bos_token_id": 1, "eos_token_id": 2}
IMAGE = {"image_size": 32, "patch_size": 8}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2} | HEADS | IMAGE
PAIR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
PAIR |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0, "dropout_rate": 0.0, "use_cache": False}
SPEECH = TEXT | HEADS | {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "layerdrop": 0.0}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
BACKBONE = {"model_type": "resnet", "out_indices": [2]} | RESNET
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}


def words():
    tokens = torch.randint(3, 64, (2, 16))
    return {"input_ids": tokens, "labels": tokens}


def images(size=32):
    return {"pixel_values": torch.randn(4, 3, size, size), "labels": torch.tensor([0, 1, 1, 0])}


def masks():
    return images() | {"labels": torch.randint(2, (4, 32, 32))}


def boxes():
    target = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}
    return images() | {"labels": [target] * 4}


def sound():
    return {"input_values": torch.randn(2, 400), "labels": torch.randint(3, 64, (2, 4))}


def spectra():
    return {"input_features": torch.randn(2, 8, 32), "labels": torch.randint(3, 64, (2, 6))}


def captions():
    return {"input_ids": words()["input_ids"], "pixel_values": torch.randn(2, 3, 32, 32), "return_loss": True}


ARCHITECTURES = {
    "LlamaForCausalLM": (DECODER, words),
    "MistralForCausalLM": (DECODER | {"sliding_window": 8}, words),
    "Qwen3ForCausalLM": (DECODER | {"head_dim": 8}, words),
    "Gemma2ForCausalLM": (DECODER | {"head_dim": 8}, words),
    "PhiForCausalLM": (DECODER, words),
    "GPTNeoXForCausalLM": (DECODER, words),
    "GPT2LMHeadModel": (DECODER, words),
    "BloomForCausalLM": (DECODER, words),
    "FalconForCausalLM": (DECODER, words),
    "OPTForCausalLM": (DECODER | {"ffn_dim": 64, "word_embed_proj_dim": 32}, words),
    "MixtralForCausalLM": (DECODER | {"num_local_experts": 4}, words),
    "Qwen3MoeForCausalLM": (DECODER | EXPERTS | {"num_experts": 4, "head_dim": 8}, words),
    "GptOssForCausalLM": (DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}, words),
    "MambaForCausalLM": (DECODER | {"state_size": 4}, words),
    "Mamba2ForCausalLM": (
        DECODER | {"state_size": 8, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8},
        words,
    ),
    "RwkvForCausalLM": (DECODER, words),
    "BertForMaskedLM": (TEXT | HEADS, words),
    "DebertaV2ForMaskedLM": (
        TEXT | HEADS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        words,
    ),
    "XLNetLMHeadModel": ({"vocab_size": 64, "d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 64}, words),
    "T5ForConditionalGeneration": (T5, words),
    "BartForConditionalGeneration": (PAIR | {"vocab_size": 64}, words),
    "ViTForImageClassification": (VISION, images),
    "SwinForImageClassification": (
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "ResNetForImageClassification": (RESNET, images),
    "ConvNextForImageClassification": ({"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}, images),
    # With ReLU, its untrained batch norms magnify bf16's rounding many times, under `torch.autocast` too.
    "MobileNetV2ForImageClassification": (
        {"depth_multiplier": 0.25, "hidden_act": "tanh"},
        lambda: images(96),
    ),
    "SegformerForSemanticSegmentation": (
        {"hidden_sizes": [8, 16, 40, 32], "depths": [1] * 4, "decoder_hidden_size": 16, "num_labels": 2},
        masks,
    ),
    "CLIPModel": ({"text_config": DECODER, "vision_config": VISION, "projection_dim": 16}, captions),
    "Wav2Vec2ForCTC": (SPEECH, sound),
    "WavLMForCTC": (SPEECH, sound),
    "WhisperForConditionalGeneration": (
        PAIR
        | {
            "vocab_size": 64,
            "num_mel_bins": 8,
            "max_source_positions": 16,
            "pad_token_id": 0,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "decoder_start_token_id": 1,
        },
        spectra,
    ),
    "DetrForObjectDetection": (PAIR | {"backbone_config": BACKBONE, "num_queries": 4}, boxes),
    "DeformableDetrForObjectDetection": (
        PAIR | {"backbone_config": BACKBONE, "num_queries": 4, "num_feature_levels": 1, "decoder_layers": 2},
        boxes,
    ),
    "YolosForObjectDetection": (VISION | {"image_size": [32, 32], "num_detection_tokens": 4}, boxes),
}
# With a scoped entry for each.
COMPILED = {
    "LlamaForCausalLM": "linear@model.layers.1.mlp",
    "T5ForConditionalGeneration": "linear@encoder.block.*.wo",
    "ViTForImageClassification": "linear@classifier",
    "ResNetForImageClassification": "conv2d@resnet.embedder",
}


def build(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    settings, batch = ARCHITECTURES[name]
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).train(), batch()
