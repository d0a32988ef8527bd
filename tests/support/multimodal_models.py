"""A tiny random model of any family with several position axes, with the tokens and patches of `tiny_prompt`."""

import tiny_models
import torch
import transformers

from support.causal_models import HIDDEN, _shrunk

_TOKENS = {"image": "IMAGE", "video": "VIDEO", "vision_start": "START", "vision_end": "END", "image_start": "START"}
_TOKENS |= {"image_end": "END", "video_start": "VIDEO_START", "video_end": "VIDEO_END"}
_TOWER = {"patch_size": tiny_models.PATCH, "out_hidden_size": HIDDEN, "text_hidden_size": HIDDEN, "image_size": 8}
_TOWER |= {"max_image_size": 16}
_TOWER |= {"num_heads": 2, "depth": 2, "window_size": 8, "fullatt_block_indexes": [1], "num_position_embeddings": 16}
_TOWER |= {"deepstack_visual_indexes": [0, 1]}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 16}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_TEXT = {
    "cohere_compass": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [1, 1, 2]}}},
    "ernie4_5_vl_moe": {"rope_parameters": {**_ROPE, "mrope_section": [1, 1, 2]}, "moe_intermediate_size": [48, 16]},
    "hunyuan_vl": {"rope_parameters": {**_ROPE, "mrope_section": [1, 1, 1, 1]}},
    "qwen4_exp": {**_INDEXER, "indexer_compress_ratio": 2},
}


def tiny_multimodal(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    fields = _shrunk(default)
    fields |= {f"{name}_token_id": getattr(tiny_models, token) for name, token in _TOKENS.items()}
    fields["vision_config"] |= {name: size for name, size in _TOWER.items() if hasattr(default.vision_config, name)}
    rope = dict(_ROPE)
    if "partial_rotary_factor" in default.text_config.rope_parameters:
        rope["partial_rotary_factor"], fields["text_config"]["head_dim"] = 0.5, 16
    fields["text_config"] |= {"rope_parameters": rope, **_TEXT.get(model_type, {})}
    model = transformers.AutoModelForImageTextToText.from_config(type(default)(**fields), dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.dim() <= 1 and not name.endswith("bias")), 0.2)
    return model
