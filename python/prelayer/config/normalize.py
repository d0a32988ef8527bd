"""Fields that config files spell in several ways, brought to the one spelling that the rules read."""

from collections.abc import Iterable

from prelayer._checks import show
from prelayer._files import misspelt
from prelayer.config.fields import HFConfig
from prelayer.config.options import DTYPE_ALIASES, DTYPES
from prelayer.config.schema import Change, EngineConfig

_OLD_ROPE_TYPES = {"su": "longrope", "mrope": "default"}
_ROPE_TYPES = ("default", "linear", "dynamic", "ntk", "yarn", "longrope", "llama3", *_OLD_ROPE_TYPES)
_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "plamo2", "glm4")
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


def check_common_fields(text: HFConfig) -> None:
    """Types of the fields that every engine reads, even where no rule does. Some models give one for each layer."""
    for name in _SIZES:
        if not isinstance(text.get(name), list):
            text.get_int(name, low=0)
    if not isinstance(text.get("rope_theta"), list):
        text.get_number("rope_theta")


def warn_if_misspelt(config: EngineConfig, label: str, word: str | None, known: Iterable[str]) -> None:
    """An unknown name is no error, so one that is nearly known would otherwise miss its rule unnoticed."""
    if meant := misspelt(word, known):
        config.warn(f"{label} is {show(word)}, which is not read as {meant!r}")


def settle_rope_fields(config: EngineConfig) -> None:
    """Fills in `rope_theta` and `rope_scaling` from `rope_parameters`."""
    model = config.model_config
    _settle_rope(config, model.hf_config, "model_config.hf_config")
    if model.hf_text_config is not model.hf_config:
        _settle_rope(config, model.hf_text_config, model.text_config_path)


def _settle_rope(config: EngineConfig, hf: HFConfig, path: str) -> None:
    scaling, reason = hf.get_section("rope_scaling"), "rope_type takes its current name"
    parameters = hf.get_section("rope_parameters")
    if parameters and (kind := parameters.get_str("rope_type")):
        _settle_theta(config, hf, parameters, path)
        if scaling is None and (kind != "default" or "mrope_section" in parameters):
            scaling, reason = parameters, "taken from rope_parameters"
    if scaling is not None:
        kept = {key: value for key, value in scaling.items() if key != "rope_theta" or scaling is not parameters}
        config.set(f"{path}.rope_scaling", {**kept, "rope_type": _rope_type(scaling)}, reason)
        warn_if_misspelt(config, scaling.label("rope_type"), hf.rope_scaling["rope_type"], _ROPE_TYPES)


def _settle_theta(config: EngineConfig, hf: HFConfig, parameters: HFConfig, path: str) -> None:
    """Leaves one value in both places. An override wins; otherwise rope_parameters does, as in transformers."""
    outer, inner = hf.get_number("rope_theta"), parameters.get_number("rope_theta")
    if inner is None or inner == outer:
        return
    overrides = config.model_config.hf_overrides
    if outer is not None and (
        callable(overrides) or (hf is config.model_config.hf_config and "rope_theta" in overrides)
    ):
        config.set(f"{path}.rope_parameters", {**parameters.as_dict(), "rope_theta": outer}, "rope_theta is overridden")
    else:
        config.set(f"{path}.rope_theta", inner, "taken from rope_parameters")


def _rope_type(scaling: HFConfig) -> str:
    new, old = scaling.get_str("rope_type"), scaling.get_str("type")
    # transformers itself saves type "mrope" beside rope_type "default", so names are compared once renamed.
    kinds = {_OLD_ROPE_TYPES.get(kind, kind) for kind in (new, old) if kind}
    if not kinds:
        raise scaling.missing("rope_type", f"a name such as 'yarn' in {show(scaling.as_dict())}")
    if len(kinds) > 1:
        raise ValueError(f"{scaling.label('rope_type')} is {show(new)}, but the older key type says {show(old)}")
    if "mrope" in (new, old) and scaling.get("mrope_section") is None:
        raise scaling.missing("mrope_section", "a list, because rope_type is 'mrope'")
    return kinds.pop()


def settle_dtype(config: EngineConfig) -> None:
    model = config.model_config
    model_type = model.hf_config.get_str("model_type")
    warn_if_misspelt(config, model.hf_config.label("model_type"), model_type, _NO_FLOAT16)
    if model.dtype != "auto":
        model.dtype = DTYPE_ALIASES.get(model.dtype, model.dtype)
        if model.dtype == "float16" and model_type in _NO_FLOAT16:
            raise ValueError(f"dtype is float16, in which {model_type} models overflow; use bfloat16 or float32")
        return
    saved = _saved_dtype(config, model.hf_config) or _saved_dtype(config, model.hf_text_config)
    model.dtype, reason = saved or "float32", ""
    if model.dtype == "float32":
        model.dtype = "bfloat16" if model.pooler_config is None else "float16"
        reason = f"the default precision of a {'generative' if model.pooler_config is None else 'pooling'} model"
    if model.dtype == "float16" and model_type in _NO_FLOAT16:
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
