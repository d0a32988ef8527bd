"""Fields that config files spell in several ways, brought to the one spelling that the rules read."""

import dataclasses

from prelayer._checks import show
from prelayer.config.options import DTYPE_ALIASES, DTYPES
from prelayer.config.schema import Change, EngineConfig
from prelayer.registry.fields import HFConfig
from prelayer.registry.language import SIZE_FIELDS
from prelayer.registry.rope import ROPE_FIELDS, Rope
from prelayer.registry.table import MODEL_INFO, UNKNOWN
from prelayer.registry.warnings import rope_warnings


def check_common_fields(text: HFConfig) -> None:
    """Types of the fields that every engine reads, even where no rule does. Some models give one for each layer."""
    for name in (*SIZE_FIELDS, "vocab_size"):
        if not isinstance(text.get(name), list | None):
            text.get_int(name, low=0)
    if not isinstance(text.get("rope_theta"), list | None):
        text.get_number("rope_theta")


def settle_rope_fields(config: EngineConfig) -> None:
    """Gives `rope_theta` and `rope_scaling` the values that count, and checks the number of axes."""
    model = config.model_config
    with model.hf_config.naming_source():
        rope = Rope(model.hf_config.as_dict())
        _, found = rope.num_dims, rope_warnings(rope)
    for warning in found:
        config.warn(model.hf_config.label(warning))
    for path, hf in {"model_config.hf_config": model.hf_config, model.text_config_path: model.hf_text_config}.items():
        _settle_rope(config, rope, hf, path)
    config.changes[:] = [dataclasses.replace(change, rule=change.rule or "loading") for change in config.changes]


def _settle_rope(config: EngineConfig, rope: Rope, hf: HFConfig, path: str) -> None:
    sections = [hf.get_section(name) or HFConfig({}) for name in ROPE_FIELDS[1:]]
    with hf.naming_source():
        parameters, scaling = (rope.typed(section) for section in sections)
    inner = sections[1].get_number("rope_theta") or sections[0].get_number("rope_theta")
    if inner is not None:
        config.set(f"{path}.rope_theta", inner, "taken from the rope parameters")
    reason = "rope_type takes its current name"
    if not scaling and (parameters.get("rope_type", "default") != "default" or "mrope_section" in parameters):
        scaling, reason = {k: v for k, v in parameters.items() if k != "rope_theta"}, "taken from rope_parameters"
    if "rope_type" in scaling:
        config.set(f"{path}.rope_scaling", {**sections[1], **scaling}, reason)


def settle_dtype(config: EngineConfig) -> None:
    model = config.model_config
    model_type = model.hf_config.get_str("model_type")
    no_float16 = MODEL_INFO.get(model_type or "", UNKNOWN).no_float16
    if model.dtype != "auto":
        model.dtype = DTYPE_ALIASES.get(model.dtype, model.dtype)
        if model.dtype == "float16" and no_float16:
            raise ValueError(f"dtype is float16, in which {model_type} models overflow; use bfloat16 or float32")
        return
    saved = _saved_dtype(config, model.hf_config) or _saved_dtype(config, model.hf_text_config)
    model.dtype, reason = saved or "float32", ""
    if model.dtype == "float32":
        model.dtype = "bfloat16" if model.pooler_config is None else "float16"
        reason = f"the default precision of a {'generative' if model.pooler_config is None else 'pooling'} model"
    if model.dtype == "float16" and no_float16:
        model.dtype, reason = "bfloat16", f"{model_type} models overflow in float16"
    if reason:
        config.changes.append(Change("model_config.dtype", saved, model.dtype, reason, "loading"))


def _saved_dtype(config: EngineConfig, hf: HFConfig) -> str | None:
    found = {}
    for name in ("dtype", "torch_dtype"):
        if (value := hf.get_str(name)) not in (None, "auto"):
            short = str(value).removeprefix("torch.")
            found[name] = DTYPE_ALIASES.get(short, short)
    if not found:
        return None
    name, dtype = next(iter(found.items()))
    if dtype not in DTYPES:
        raise ValueError(
            f"{hf.label(name)} is {show(hf[name])}; expected one of {', '.join(DTYPES)}, or a dtype option"
        )
    if len(set(found.values())) > 1:
        config.warn(f"{hf.label('dtype')} is {dtype}, so torch_dtype {show(hf['torch_dtype'])} is ignored")
    return dtype
