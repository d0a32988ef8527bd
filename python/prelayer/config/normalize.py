"""Fields that config files spell in several ways, brought to the one spelling that the rules read."""

from collections.abc import Iterable

from prelayer._checks import show
from prelayer._files import misspelt
from prelayer.config.fields import HFConfig
from prelayer.config.options import DTYPE_ALIASES, DTYPES
from prelayer.config.schema import Change, EngineConfig

_NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "plamo2", "glm4")
SIZE_FIELDS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)


def check_common_fields(text: HFConfig) -> None:
    """Types of the fields that every engine reads, even where no rule does. Some models give one for each layer."""
    for name in SIZE_FIELDS:
        if not isinstance(text.get(name), list):
            text.get_int(name, low=0)
    if not isinstance(text.get("rope_theta"), list):
        text.get_number("rope_theta")


def warn_if_misspelt(config: EngineConfig, label: str, word: str | None, known: Iterable[str]) -> bool:
    """An unknown name is no error, so one that is nearly known would otherwise miss its rule unnoticed."""
    if meant := misspelt(word, known):
        config.warn(f"{label} is {show(word)}, which is not read as {meant!r}")
    return bool(meant)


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
