"""A tiny random model of any image-text-to-text type, beside its real processor class with a word tokenizer."""

import copy
import inspect
import re
import sys

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from support import rotations
from support.causal_models import _shrunk
from support.processed_recipes import recipe_of

WORDS = [f"w{i}" for i in range(200)]
_BASIC = ["<pad>", "<unk>", "<end>", "<bos>"]
_AS_WIDE_AS_TEXT = ("out_hidden_size", "text_hidden_size", "projection_dim", "output_hidden_size")
_NARROW = ("mlp_dim", "projector_hidden_size", "projection_intermediate_size", "output_channels")


def _tokenizer_for(kind):
    """It has every special token that the processor's source names or spells."""
    source = inspect.getsource(sys.modules[kind.__module__])
    names = {*re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source), "image_token"}
    names -= set(transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES)
    named = {name: f"<|{name}|>" for name in sorted(names) if not name.startswith(("add_", "convert"))}
    spelled = re.findall(r"[\"'](<[^<>\s{}\"']+>|\[[A-Z_]+\])[\"']", source)
    special = [*_BASIC, *sorted({*named.values(), *spelled} - set(_BASIC))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(special + WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    basic = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<bos>", "extra_special_tokens": named}
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **basic)


def processor_of(model_type):
    recipe = recipe_of(model_type)
    name = recipe.like or model_type
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[name])

    def part(table, **options):
        classes = table.get(name) or table["qwen2_vl"]
        return getattr(transformers, classes.get("torchvision") or classes["pil"])(**options)

    tokenizer, wanted = _tokenizer_for(kind), inspect.signature(kind.__init__).parameters
    makers = {
        "tokenizer": lambda: tokenizer,
        "qformer_tokenizer": lambda: tokenizer,
        "image_processor": lambda: part(IMAGE_PROCESSOR_MAPPING_NAMES, **recipe.images),
        "video_processor": lambda: part(VIDEO_PROCESSOR_MAPPING_NAMES),
        "feature_extractor": getattr(
            transformers, FEATURE_EXTRACTOR_MAPPING_NAMES.get(name, "WhisperFeatureExtractor")
        ),
    }
    return kind(**{key: make() for key, make in makers.items() if key in wanted}, **recipe.processor)


def _fit_parts(config, text, fields, hidden_size):
    """The other parts must agree with the language model, and with their processor."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig) and value is not text:
            _fit_parts(value, text, fields[name], hidden_size)
        elif config is text:
            continue
        elif name in (*_AS_WIDE_AS_TEXT, *_NARROW) and value:
            fields[name] = hidden_size if name in _AS_WIDE_AS_TEXT else 32
        elif name in ("window_size", "image_size", "patch_size"):
            fields[name] = value
        elif name in ("fullatt_block_indexes", "global_attn_indexes"):
            fields[name] = []
        elif name == "num_key_value_heads" or (name == "deepstack_visual_indexes" and value):
            fields[name] = 4 if name == "num_key_value_heads" else [0, 1]


def _merge(fields, changes):
    for name, value in changes.items():
        is_part = name.endswith("config") and isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = _merge(fields[name], value) if is_part else copy.deepcopy(value)
    return fields


def _config_of(model_type, processor, changes):
    recipe, tokenizer = recipe_of(model_type), processor.tokenizer
    default = transformers.CONFIG_MAPPING[model_type](**recipe.default)
    fields, text, size = _shrunk(default), default.get_text_config(), len(tokenizer) + 8
    try:
        own = rotations.small_fields(text.model_type)
    except Exception:  # it has no rotary embedding to size
        own = _shrunk(text)
    own = {name: value for name, value in own.items() if name != "is_decoder"} | {"max_position_embeddings": 32768}
    own |= {name: size for name in ("vocab_size", "vocab_size_per_layer_input") if name in own}
    fields |= {"text_config": own | {"model_type": text.model_type}} if "text_config" in fields else own
    fields |= {"vocab_size": size} if "vocab_size" in fields else {}
    _fit_parts(default, text, fields, hidden_size := own.get("hidden_size", 32))
    for name in vars(default):
        if found := re.fullmatch(r"(\w+_token)_(id|index)", name):
            token, known = getattr(processor, found[1], None), getattr(tokenizer, f"{found[1]}_id", None)
            token = (
                getattr(processor, f"{found[1]}_id", None)
                or (token and tokenizer.convert_tokens_to_ids(str(token)))
                or known
            )
            fields[name] = token if isinstance(token, int) and token != 1 else size - 1 - len(name) % 7
    _merge(fields, recipe.config(hidden_size, processor) if callable(recipe.config) else recipe.config)
    return type(default)(**_merge(fields, changes) | {"tie_word_embeddings": False})


def model_of(model_type, processor, **changes):
    """It says only WORDS."""
    config, kind = _config_of(model_type, processor, changes), transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        if (size := kind.from_config(config).num_parameters()) > 130_000_000:
            raise MemoryError(f"{size} parameters")
    model = kind.from_config(config, dtype=torch.float32).eval()
    for name, weight in model.named_parameters():
        spread = 0.1 if weight.dim() <= 1 else 0.5 if "embed_tokens" in name else 1.5 / weight[0].numel() ** 0.5
        torch.nn.init.normal_(weight, float(weight.dim() <= 1 and not name.endswith("bias")), spread)
    if (head := model.get_output_embeddings()) is not None and head.weight is not model.get_input_embeddings().weight:
        said = torch.tensor(processor.tokenizer.convert_tokens_to_ids(WORDS))
        head.weight.data *= torch.zeros(len(head.weight), 1).index_fill_(0, said, 1)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def mark_of(model_type, processor):
    return recipe_of(model_type).mark or str(getattr(processor, "image_token", ""))


def questions_for(model_type, processor):
    """Pairs of a raw prompt and its image."""
    recipe, mark = recipe_of(model_type), mark_of(model_type, processor)
    blots = (np.random.default_rng(i).integers(0, 256, (4, 4, 3), dtype=np.uint8) for i in range(len(recipe.sizes)))
    images = [Image.fromarray(blot).resize(size, Image.BICUBIC) for blot, size in zip(blots, recipe.sizes, strict=True)]
    return [(f"w1 w{i + 2} {mark} w3 w4 w{i + 9}" + " w5" * (i // 2), image) for i, image in enumerate(images)]


def inputs_for(model_type, processor, text, image):
    return dict(
        processor(text=[text], images=[image], return_tensors="pt", **recipe_of(model_type).call).to(torch.float32)
    )
