"""Asks transformers' own classes about each model type, and writes python/prelayer/registry/survey.json.

    python scripts/survey_models.py [TYPE ...]

Measuring every rotation takes some minutes. With types named, only theirs are measured.

Nothing is read from transformers' source: each fact comes from building a config, or running a tiny model, and looking
at the result. `ModelInfo`, in python/prelayer/registry/model_info.py, says what each entry means.
"""

import copy
import dataclasses
import importlib
import inspect
import json
import re
import sys
import warnings
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

sys.path.append(str(Path(__file__).parent))
from survey_rotations import FACTS, rotation

SURVEY = Path(__file__).parents[1] / "python/prelayer/registry/survey.json"
GENERATIVE = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_ENCODERS = ("MASKED_LM", "SEQUENCE_CLASSIFICATION", "TEXT_ENCODING")
_HEADLESS = ("glm_image", "glmga", "neomme", "embedding_gemma2")

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
_LENGTHS = re.compile(
    r"(original_)?max_position_embeddings|n_positions|(max_)?seq(uence)?_len(gth)?|model_max_length"
    r"|max_target_positions"
)
_LATENT = re.compile(r"qk_(no|ro)pe_head_dim|kv_lora_rank|index_topk|rotary_dim")
_STATES = re.compile(
    r"(n_)?mamba_(?!dt|.*bias).*|linear_.*(dim|heads|size)|ssm_state_size|state_size|conv_(kernel|L_cache|dim).*|n_groups"
    r"|num_heads|expand|chunk_size|attention_head_dim|cca_time\d|hc_count|ple_(conv.*|embed_dim)|ngram_size|swa_.*"
    r"|conv1d_width|lru_width|short_conv_kernel_size"
)
_MEDIA = re.compile(
    r"(image|video|audio|vision|document)(_start|_end)?_token_id|(temporal_)?patch_size|(spatial|temporal)_merge_size"
    r"|tokens_per_second|position_id_per_seconds|seconds_per_chunk|n_window|downsample_mode"
)
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "recurrent"}
# Fields that may stand beside rope_parameters, by the parameter that they give.
_LOOSE = {
    "rope_theta": "rope_theta rotary_emb_base rope_local_base_freq global_rope_theta local_rope_theta swa_rope_theta "
    "compress_rope_theta",
    "partial_rotary_factor": "partial_rotary_factor rotary_pct",
}
_ODD_SIZE = 2**7 * 3 * 71  # no default, and a multiple of most counts of heads
_LENGTH = "max_position_embeddings"  # which some classes copy into their rope parameters
_LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
_MARKS = {"rope_theta": 777.0, "partial_rotary_factor": 0.75}

Make = Callable[..., Any]  # fields -> the language model's config, or None if transformers refuses them


def model_types(*tasks: str) -> list[str]:
    return sorted({name for task in tasks for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")})


def survey(measured: Container[str] | None = None) -> dict[str, Any]:
    """`measured` names the types whose rotation is measured anew, by default all. The rest keep what is stored."""
    stored = json.loads(SURVEY.read_text())["types"]
    found: dict[str, Any] = {}
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in (*model_types(*GENERATIVE, *_ENCODERS), *_HEADLESS):
                _visit(found, name, transformers.CONFIG_MAPPING[name])
            for name, facts in found.items():
                if measured is not None and name not in measured:
                    facts |= {key: value for key, value in stored.get(name, {}).items() if key in FACTS}
                elif "section" not in facts:
                    facts |= rotation(name, facts)
    finally:
        transformers.logging.set_verbosity(verbosity)
    for name, facts in found.items():
        inner = facts
        while inner.get("section") and not inner["any_type"]:
            inner = found.get(inner["section_type"], {})
        if inner.get("recurrent"):
            inner["architectures"] = sorted({*inner.get("architectures", ()), *_architectures(name)})
    decoders = {*model_types(*GENERATIVE)} - {*model_types("MASKED_LM")} | {*model_types("SEQ_TO_SEQ_CAUSAL_LM")}
    for name in decoders & found.keys():
        found[name]["generates"] = True
    kept = {name: {key: value for key, value in found[name].items() if value} for name in sorted(found)}
    return {"transformers": transformers.__version__, "types": json.loads(json.dumps(kept))}


def _architectures(model_type: str) -> list[str]:
    """The classes of a model type that generate, without those that it borrows from another."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in GENERATIVE]
    prefix = model_type.replace("_", "").removesuffix("text")
    names = {table[model_type] for table in tables if model_type in table}
    return sorted(name for name in names if name.lower().replace("_", "").startswith(prefix))


def _visit(found: dict[str, Any], name: str, cls: Any) -> None:
    def make(**fields: Any) -> Any:
        try:
            return cls(**copy.deepcopy(fields)).get_text_config(decoder=True)
        except Exception:
            return None

    if name in found or (text := make()) is None:
        return
    config = cls()
    text = config.get_text_config(decoder=True)
    sections = {key: value for key, value in vars(config).items() if isinstance(value, transformers.PreTrainedConfig)}
    key = next((key for key, value in sections.items() if text is value or text is _thinker_text(value)), None)
    if key is None:
        found[name] = {
            **_fields(make, cls),
            "rope": _rope(make),
            "rope_extras": _extras(config),
            "media": _media(config),
        }
        return
    inner = type(sections[key])
    is_named = (
        inner.model_type in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[inner.model_type] is inner
    )
    text_type = inner.model_type if is_named else f"{name}.{key}"
    _visit(found, text_type, inner)
    other = "gpt2" if text_type == "mistral" else "mistral"
    own = inner().get_text_config(decoder=True)
    given = make(**{key: {"model_type": inner.model_type}}) or own
    when_given = _differences(given, own)
    marked = make(**{key: {"model_type": inner.model_type, "rope_theta": _MARKS["rope_theta"]}})
    reads_theta = found.get(text_type, {}).get("rope", {}).get("", {}).keys() == {"given"}
    if reads_theta and marked and _by_layer(marked) == _by_layer(given):
        when_given["rope_parameters"] = _value(given, "rope_parameters")  # which outrank the file's rope_theta
    found[name] = {
        "section": key,
        "section_type": text_type,
        "any_type": getattr(make(**{key: {"model_type": other}}), "model_type", None) == other,
        "flat": _value(make(vocab_size=777), "vocab_size") == 777,
        "when_absent": _differences(text, own),
        "when_given": {key: value for key, value in when_given.items() if value is not None or key == "head_dim"},
        "media": _media(getattr(config, "thinker_config", config)),
    }


def _thinker_text(config: Any) -> Any:
    return getattr(config, "text_config", None)


def _value(config: Any, name: str) -> Any:
    """None also for a value that differs from layer to layer, which transformers refuses to give."""
    try:
        return getattr(config, name)
    except Exception:
        return None


def _per_head(config: Any) -> int:
    return (_value(config, "hidden_size") or 0) // (_value(config, "num_attention_heads") or 2**62)


def _is_recurrent(config: Any) -> bool:
    kinds = {*(_value(config, "layer_types") or ()), *(_value(config, "layers_block_type") or ())}
    return not _RECURRENT_LAYERS.isdisjoint(kinds) or any(
        re.match("conv_L|.*mamba_|linear_conv", n) for n in vars(config)
    )


def _wanted(config: Any) -> list[str]:
    patterns = [_LENGTHS, _LATENT, *[_STATES] * _is_recurrent(config)]
    names = {*vars(config), *config.attribute_map, "max_position_embeddings"}
    return [*_SIZES, *sorted(name for name in names if any(pattern.fullmatch(name) for pattern in patterns))]


def _fields(make: Make, cls: Any) -> dict[str, Any]:
    """A value is a default if the class declares it. One that it works out from others is left to the reader."""
    bare = make()
    declared = {field.name: field.default for field in dataclasses.fields(cls)}
    defaults, names, ignored = {}, {}, []
    for name in _wanted(bare):
        value = _value(bare, name)
        if type(value) not in (int, float, str) or value == -1:  # XLNet's length, for none
            continue
        if declared.get(name) == value:
            defaults[name] = value
        elif type(value) is int and declared.get(name) is None:
            twins = [cls.attribute_map.get(name, ""), *declared]
            twins = [twin for twin in twins if twin not in _SIZES and declared.get(twin) == value]
            twins.sort(key=lambda twin: not twin.startswith(("decoder", "num_decoder")))
            for twin in twins:
                if any(_value(make(**{twin: new}), name) == new for new in (2 * value, value // 2, value + 64)):
                    names[name], defaults[name] = twin, value
                    break
        if type(value) is int and _value(make(**{name: 2 * value}), name) == value:
            ignored.append(name)
            if name == "head_dim" and value == declared.get("qk_rope_head_dim"):  # which cannot always be changed alone
                names[name], defaults[name] = "qk_rope_head_dim", value
    for name in (name for name in _wanted(bare) if name not in defaults and name not in ignored):
        if _LENGTHS.fullmatch(name) and type(value := _value(bare, name)) is int and value > 0:
            defaults[name] = value
    for pair in cls.attribute_map.items():
        for name, twin in (pair, pair[::-1]):
            if name in defaults:
                names.setdefault(name, twin)
    for word in (word for word in _words(cls) if word not in declared and word not in defaults):
        changed = make(**{word: _ODD_SIZE})
        names |= {name: word for name in defaults if _value(changed, name) == _ODD_SIZE}
    try:
        wider = make(hidden_size=2 * bare.hidden_size) or bare
        is_plain = all(getattr(each, "head_dim", None) in (None, _per_head(each)) for each in (bare, wider))
        is_plain = "head_dim" in defaults or (is_plain and _per_head(bare) > 0)
    except Exception:
        is_plain = False
    facts = {"defaults": defaults, "names": names, "ignored": ignored, "odd_heads": not is_plain}
    return {**facts, "recurrent": _is_recurrent(bare)}


def _words(cls: Any) -> list[str]:
    """An older name that a class takes from its keywords can only be a string in its code."""
    constants = inspect.unwrap(cls.__post_init__).__code__.co_consts
    return [word for word in constants if isinstance(word, str) and word.isidentifier()]


def _differences(config: Any, own: Any) -> dict[str, Any]:
    """What a wrapper changes in the defaults of its language model."""
    changed = {name: _value(config, name) for name in _wanted(config) if _value(config, name) != _value(own, name)}
    ours, theirs = _value(config, "rope_parameters"), _value(own, "rope_parameters")
    if ours != theirs:
        only_theta = {**ours, "rope_theta": 0} == {**(theirs or {}), "rope_theta": 0}
        changed |= {"rope_theta": ours["rope_theta"]} if only_theta else {"rope_parameters": ours}
    if (head_size := _value(config, "head_dim")) and head_size != _per_head(config):
        changed |= {"head_dim": head_size} if _value(own, "head_dim") in (None, _per_head(own)) else {}
    elif "head_dim" in changed:
        changed["head_dim"] = None
    return changed


def _media(config: Any) -> dict[str, Any]:
    """Only for models that may have several position axes."""
    if not config.model_type.startswith(("neomme", "glmga")) and not any(
        "get_rope_index" in vars(value) for value in _classes(config)
    ):
        return {}
    media: dict[str, Any] = {}
    for key, names in (("vision_config", "size|second$"), ("audio_config", "n_window"), (None, "")):
        section = config if key is None else getattr(config, key, None)
        for name in (*vars(section), *section.attribute_map) if section else ():
            if _MEDIA.fullmatch(name) and re.search(names, name) and getattr(section, name, None) is not None:
                media.setdefault(name, getattr(section, name))
    return dict(sorted(media.items()))


def _code(config: Any) -> dict[str, Any]:
    try:
        return vars(importlib.import_module(type(config).__module__.replace("configuration_", "modeling_")))
    except ImportError:
        return {}


def _classes(config: Any) -> list[type]:
    return [value for value in _code(config).values() if isinstance(value, type)]


def _by_layer(config: Any) -> dict[str, dict[str, Any]]:
    parameters = _value(config, "rope_parameters") or {}
    nested = sorted((name for name, value in parameters.items() if isinstance(value, dict)), reverse=True)
    return {name: parameters[name] for name in nested} or {"": parameters}


def _rope(make: Make) -> dict[str, Any]:
    if not _value(make(), "rope_parameters"):
        return {}
    layers = _by_layer(make())
    plain = {"rope_type": "default"}
    if "mrope_section" in layers.get("", {}):
        plain["mrope_section"] = layers[""]["mrope_section"]
    given = {"rope_parameters": plain if "" in layers else {layer: dict(plain) for layer in layers}}
    facts = {}
    for layer, bare in layers.items():

        def parameters(layer: str = layer, **fields: Any) -> dict[str, Any]:
            return _by_layer(make(**fields)).get(layer, {})

        def loose(**fields: Any) -> dict[str, str]:
            marks = [(key, name, _MARKS[key]) for key, names in _LOOSE.items() for name in names.split()]
            return {
                key: name for key, name, mark in marks[::-1] if parameters(**fields, **{name: mark}).get(key) == mark
            }

        filled = parameters(**given) or {key: bare[key] for key in _LOOSE if key in bare}
        filled = {key: value for key, value in filled.items() if value is not None and key not in (*plain, _LENGTH)}
        absent = {key: value for key, value in bare.items() if value is not None and key != _LENGTH}
        scaled = parameters(**_LINEAR) or (not layer and {"factor": 3})
        own = {
            "given": {"defaults": filled, "loose": loose(**given) if parameters(**given) else loose()},
            "absent": {"defaults": absent, "loose": loose()},
            "unscaled": not scaled or scaled.get("factor") != 3,
        }
        own["head"] = layer and _head(make, layer)
        if layer and not own["unscaled"]:
            variant = {"defaults": {key: scaled[key] for key in _LOOSE if key in scaled}, "loose": loose(**_LINEAR)}
            own["scaled"] = variant != own["given"] and variant
        if own["absent"] == {**own["given"], "defaults": {**filled, "rope_type": "default"}}:
            del own["absent"]
        if own["given"]["loose"] == {key: key for key in _LOOSE}:
            del own["given"]["loose"]
        facts[layer] = {key: value for key, value in own.items() if value}
    return facts


def _head(make: Make, layer: str) -> list[Any] | None:
    """Where layer types differ in their head size: the field that gives this one's, and its default."""

    def size(**fields: Any) -> Any:
        config = make(**fields)
        return config.per_layer_config[layer].head_dim if config and layer in config.layer_types else None

    if (
        not hasattr(type(bare := make()), "head_dim")
        or _value(bare, "head_dim") is not None
        or not bare.is_heterogeneous
    ):
        return None
    return next(([word, size()] for word in ("head_dim", *_words(type(bare))) if size(**{word: 96}) == 96), None)


def _extras(config: Any) -> list[str]:
    """Rope parameters that only this model type reads: those that its class does not complain of."""
    own = {key for parameters in _by_layer(config).values() for key in parameters}
    common = {"rope_type", "type", "factor", "original_max_position_embeddings", *_LOOSE}
    return sorted({*own, *(config.ignore_keys_at_rope_validation or ())} - common)


def as_text(result: dict[str, Any]) -> str:
    """A line for each type, so that a new release of transformers gives a diff that can be read."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in result["types"].items())
    return f'{{"transformers": "{result["transformers"]}", "types": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    SURVEY.write_text(as_text(survey(sys.argv[1:] or None)))
