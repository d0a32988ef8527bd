"""What each image-text-to-text type needs before its default config, shrunk, agrees with its default processor."""

import collections
import dataclasses


@dataclasses.dataclass
class Recipe:
    like: str | None = None  # the type whose processor it uses
    images: dict = dataclasses.field(default_factory=dict)  # keywords of its image processor,
    processor: dict = dataclasses.field(default_factory=dict)  # of its processor,
    call: dict = dataclasses.field(default_factory=dict)  # of a call of that,
    default: dict = dataclasses.field(default_factory=dict)  # and of its default config
    config: object = dataclasses.field(default_factory=dict)  # fields, or a function of the hidden size and processor
    mark: str | None = None  # what stands for an image in a prompt
    sizes: tuple = ((112, 112), (112, 112), (168, 112), (112, 168))


_RECIPES = collections.defaultdict(Recipe)
recipe_of = _RECIPES.__getitem__


def _set(model_types, **fields):
    for name in model_types.split():
        vars(_RECIPES[name]).update(fields)


def _vision(**fields):
    return {"vision_config": fields}


def _square(side):
    return {"size": {"height": side, "width": side}}


def _image_token(processor, token):
    return {"image_token_index": processor.tokenizer.convert_tokens_to_ids(token)}


_PINPOINTS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 112]]}
_CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_CROPS = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}, **_PINPOINTS}
_OMNI = "qwen2_5_omni_thinker qwen3_omni_moe_thinker"

_set("glm_ocr glmga", like="glm46v")
_set("cosmos3_omni qwen3_omni_moe_thinker", like="qwen3_vl")
_set("qwen2_5_omni_thinker", like="qwen2_5_vl")
_set("fast_vlm", like="llava")
_set("qwen3_vl qwen3_vl_moe cosmos3_omni qwen3_omni_moe_thinker video_llama_3 lfm3_vl", images={"patch_size": 16})
_set("qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe", images={"patch_size": 16})
_set(_OMNI, call={"return_mm_token_type_ids": False})
_set(_OMNI, config=lambda size, p: {"vision_start_token_id": p.tokenizer.convert_tokens_to_ids("w2")})
_set("qwen2_vl", config=lambda size, p: _vision(hidden_size=size))
_set("cosmos3_edge", call={"return_mm_token_type_ids": True})

_set("llava llava_next llava_next_video vipllava video_llava", processor=_CLIP, config=_vision(image_size=224))
_set("llava_next llava_next_video", images=_CROPS, config=_vision(image_size=56) | _PINPOINTS)
_set("vipllava", config=_vision(image_size=224) | {"vision_feature_layers": [-2, -1]})
_set("llava_onevision", images=_square(56) | _PINPOINTS, config=_vision(image_size=56) | _PINPOINTS)
_set("llava_onevision", processor={"num_image_tokens": 16, "vision_feature_select_strategy": "full"})
_set("llava_onevision1_5", images={"temporal_patch_size": 1})
_QFORMER = {"hidden_size": 64, "encoder_hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
_GRANITE = {"deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [], "qformer_config": _QFORMER}
_GRANITE |= _vision(image_size=56, patch_size=14, hidden_size=64) | _PINPOINTS | {"downsample_rate": "1/2"}
_set("granite4_vision", images=_CROPS, processor=_CLIP | {"downsample_rate": "1/2"}, config=_GRANITE)

_set("gemma3", processor={"image_seq_length": 49}, mark="<|boi_token|>")
_set("gemma3", config=lambda size, p: {"mm_tokens_per_image": 49} | _image_token(p, "<|image_token|>"))
_set("gemma4 gemma4_unified", default={"vision_config": {}})
_set("gemma4_unified", config=_vision(mm_embed_dim=32, output_proj_dims=32))
_set("paligemma", images=_square(224) | {"image_seq_length": 256})
_set("paligemma", config=lambda size, p: {"image_token_index": p.image_token_id})

_set("aria", images={"max_image_size": 980}, processor={"size_conversion": {490: 128, 980: 128}})
_set("aria", config=_vision(image_size=980, patch_size=28))
_set("aya_vision", images=_square(56) | {"crop_to_patches": True}, processor={"patch_size": 28, "img_size": 56})
_AYA = _vision(image_size=56) | {"alignment_intermediate_size": 64}
_set("aya_vision", config=lambda size, p: _AYA | _image_token(p, "<|IMG_PATCH|>"))
_set("deepseek_ocr2 unlimited_ocr", config=_vision(sam_config={"downsample_channels": [16, 32], "window_size": 4}))
_set("deepseek_ocr2 unlimited_ocr", sizes=((112, 112), (112, 112), (1000, 500)))
_set("deepseek_vl", images=_square(224), processor={"num_image_tokens": 196})
_set("dots3_note", config=_vision(adapter_in_dim=32) | {"audio_config": {"adapter_input_size": 32}})
_set("got_ocr2 pp_chart2table", images=_square(1024), sizes=((112, 112),) * 2)
_set("got_ocr2", config=lambda size, p: _image_token(p, "<imgpad>"))
_set("hunyuan_vl", mark="<|image_start_token|><|image_token|><|image_end_token|>")
_set("idefics3 smolvlm", images={"size": {"longest_edge": 728}}, config=_vision(image_size=364, patch_size=14))
_set("internvl qianfan_ocr", images=_square(56), processor={"image_seq_length": 4}, config=_vision(image_size=[56, 56]))
_set("qianfan_ocr", mark="<image>")
_set("kimi_k25", config={"projection_hidden_size": 32})
_set("lfm2_vl lfm3_vl", config={"text_config": {"layer_types": ["conv", "full_attention"] * 2}})  # as published
_LLAMA4 = _vision(
    image_size=56, intermediate_size=128, projector_input_dim=32, projector_output_dim=32, vision_output_dim=32
)
_set("llama4", images=_square(56), processor={"patch_size": 14})
_set("llama4", config=lambda size, p: _LLAMA4 | _image_token(p, p.img_patch_token))
_set("minicpm_ocr minicpmv4_6 minicpmv4_7", config=_vision(patch_size=14))
_set(
    "minimax_m3_vl",
    config=lambda size, p: {
        "image_token_index": p.tokenizer.image_token_id,
        "projector_hidden_size": 32,
        "merged_hidden_size": 4 * size,
    },
)
_set("mistral3", images={"patch_size": 14}, processor={"patch_size": 14, "spatial_merge_size": 2})
_set("mllama", images=_square(56), config=_vision(image_size=56, intermediate_layers_indices=[0], vision_output_dim=64))
_set("molmo2 molmo3", config={"adapter_config": {"vision_feature_layer": [3, 1]}})
_set("muse_glimmer muse_spark", config={"out_hidden_size": 128})
_set("nemotron_h_omni", config=_vision(video_temporal_patch_size=2))
_set("ovis2", images=_square(224), processor={"image_seq_length": 256})
_set("ovis2", config=lambda size, p: {"hidden_size": size, "visual_indicator_token_ids": [200, 201, 202, 203, 204]})
