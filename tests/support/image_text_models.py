"""A tiny random model of any image-text-to-text type, and a prompt with images from its real image processor."""

import inspect

import numpy as np
import prelayer
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from support.causal_models import HIDDEN, VOCAB, _shrunk
from support.multimodal_models import tiny_multimodal

IMAGE_TEXT_TYPES = sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
PATCH, SIDE = 4, 16
_START, _END, _IMAGE, _VIDEO = 3, 4, VOCAB - 10, VOCAB - 11
# Any config, at any depth, that has one of these gets this value.
_FIELDS = dict.fromkeys(("out_hidden_size", "text_hidden_size", "projection_dim", "output_hidden_size"), HIDDEN)
_FIELDS |= dict.fromkeys(("mlp_dim", "projector_hidden_size", "projection_intermediate_size"), HIDDEN)
_FIELDS |= {
    "moe_hidden_size": HIDDEN,
    "patch_size": PATCH,
    "image_size": SIDE,
    "image_token_id": _IMAGE,
    "image_token_index": _IMAGE,
}
_FIELDS |= {"video_token_id": _VIDEO, "video_token_index": _VIDEO, "fullatt_block_indexes": [1]}
_FIELDS |= {"image_grid_pinpoints": [[SIDE, 2 * SIDE], [2 * SIDE, SIDE]], "tie_word_embeddings": False}
_SQUARE = {"height": SIDE, "width": SIDE}
# What else a type needs: fields by their paths in the config, and keywords of its image processor.
_CONFIGS = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "deepseek_ocr2": {"text.mlp_layer_types": ["dense"] * 4, "vision.sam.downsample_channels": [16, HIDDEN]},
    "dots3_note": dict.fromkeys(("vision.adapter_in_dim", "vision.adapter_out_dim"), HIDDEN)
    | dict.fromkeys(("audio.adapter_input_size", "audio.adapter_out_dim", "audio.downsample_hidden_size"), HIDDEN)
    | {"text.index_head_dim": 16, "text.head_dim": 16, "text.per_layer_config": {}},
    "gemma3": {"mm_tokens_per_image": 4},
    "janus": {"vq.base_channels": 32, "vq.channel_multiplier": [1], "vq.num_embeddings": 8},
    "kimi_k25": {"projection_hidden_size": HIDDEN},
    "llama4": {"vision.intermediate_size": 4 * HIDDEN}
    | {f"vision.{name}_dim": HIDDEN for name in ("projector_input", "projector_output", "vision_output")},
    "minimax_m3_vl": {"merged_hidden_size": 4 * HIDDEN},
    "muse_glimmer": {"out_hidden_size": 4 * HIDDEN},
    "muse_spark": {"out_hidden_size": 4 * HIDDEN, "audio.hidden_sizes": [8] * 4},
    "ovis2_5": {"vision.window_size": 4 * PATCH, "image_start_token_id": _START, "image_end_token_id": _END},
    "step3p7": {"text.sliding_window": 6},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": []}
    | {f"{name}hidden_size": 64 for name in ("vision.", "qformer.", "qformer.encoder_")},
    "vipllava": {"vision_feature_layers": [1, 2]},
}
_CONFIGS |= {name: {"vision.window_size": 4 * PATCH} for name in ("exaone4_5", "hyperclovax_vision_v2")}
_CONFIGS["shieldgemma2"], _CONFIGS["unlimited_ocr"] = _CONFIGS["gemma3"], _CONFIGS["deepseek_ocr2"]
_PROCESSORS = {
    "aria": {"of": "siglip"},
    "lfm2_vl": {"encoder_patch_size": PATCH, "tile_size": SIDE, "min_image_tokens": 1, "max_image_tokens": 8},
    "gemma4": {"max_soft_tokens": 70},
}
_PROCESSORS |= {name: {"of": "glm4v"} for name in ("glm4v_moe", "glm_ocr")}
_PROCESSORS |= {name: {"of": "qwen2_vl"} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker", "qwen3_vl_moe")}
_PROCESSORS |= {name: {"max_image_size": {"longest_edge": SIDE}} for name in ("idefics3", "smolvlm")}
_PROCESSORS |= {name: {"temporal_patch_size": 1} for name in ("dots3_note", "llava_onevision1_5")}
_PROCESSORS |= {name: {"scale_resolution": SIDE} for name in ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")}


def _fitted(config, fields):
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _fitted(value, fields[name])
        elif name in _FIELDS and (value is not None or "token" in name):
            is_pair = isinstance(value, list | tuple) and isinstance(_FIELDS[name], int)
            fields[name] = [_FIELDS[name]] * len(value) if is_pair else _FIELDS[name]
    return fields


def tiny_image_text(model_type):
    """Raises if the type cannot be built this way."""
    if model_type in prelayer.known_families() and model_type not in _CONFIGS:
        return tiny_multimodal(model_type)
    changes = _CONFIGS.get(model_type, {})
    default = transformers.AutoConfig.for_model(model_type)
    if getattr(default, "vision_config", {}) is None:
        default = transformers.AutoConfig.for_model(model_type, vision_config={})
    fields = _fitted(default, _shrunk(default))
    for path, value in changes.items():
        *parents, name = path.split(".")
        owner = fields
        for parent in parents:
            owner = owner[f"{parent}_config"]
        owner[name] = value
    config = type(default)(**fields)
    with torch.device("meta"):
        if (size := transformers.AutoModelForImageTextToText.from_config(config).num_parameters()) > 30_000_000:
            raise MemoryError(f"{size} parameters")
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() <= 1 and not name.endswith("bias")
        torch.nn.init.normal_(
            parameter, float(is_gain), min(0.2, parameter[0].numel() ** -0.5) if parameter.dim() else 0.2
        )
    return model


def _image_processor(config):
    changes = dict(_PROCESSORS.get(config.model_type, {}))
    names = IMAGE_PROCESSOR_MAPPING_NAMES[changes.pop("of", config.model_type)]
    cls = getattr(transformers, names.get("torchvision") or names["pil"])
    vision, default = getattr(config, "vision_config", config), cls()
    patch = getattr(vision, "patch_size", PATCH)
    sides = {name for name, value in dict(getattr(default, "size", None) or {}).items() if value}
    if {"shortest_edge", "longest_edge"} <= sides:  # which count pixels
        size = {"shortest_edge": 1, "longest_edge": 10_000}
    else:
        size = dict.fromkeys(sides, SIDE)
    wanted = {"size": size, "crop_size": _SQUARE, "patch_size": patch if isinstance(patch, int) else patch[-1]}
    wanted |= {"image_grid_pinpoints": _FIELDS["image_grid_pinpoints"], "max_patches": 2}
    wanted |= {"temporal_patch_size": getattr(vision, "temporal_patch_size", None)}
    return cls(**{name: x for name, x in wanted.items() if x and getattr(default, name, None)} | changes)


def image_prompt(model):
    """Two images of different shapes among text."""
    config, random = model.config, np.random.default_rng(0)
    images = [Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)) for shape in ((16, 32), (32, 32))]
    processor, known = _image_processor(config), inspect.signature(model.forward).parameters
    inputs = {
        name: x for name, x in processor(images=images, return_tensors="pt").to(torch.float32).items() if name in known
    }
    takes = inspect.signature(model.base_model.get_image_features).parameters
    with torch.no_grad():
        given = {name: x for name, x in inputs.items() if name in takes}
        output = model.base_model.get_image_features(**given, return_dict=True)
    features = output.deepstack_features[0][1] if output.pooler_output is None else output.pooler_output
    ids = [1, 2]
    for rows in features if len(features) == 2 else [torch.cat(list(features))]:
        ids += [_START, *[config.image_token_id] * (rows.numel() // config.get_text_config().hidden_size), _END, 5]
    inputs["input_ids"] = torch.tensor([ids])
    if config.model_type == "minicpmv4_7":  # its own positions need the markers of its processor
        inputs["position_ids"] = torch.arange(3 * len(ids)).view(3, 1, -1)
    elif "mm_token_type_ids" in known:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == config.image_token_id).long()
    return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
