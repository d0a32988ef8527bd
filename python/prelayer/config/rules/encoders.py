"""Rules that decide an embedding model's layers: attention direction, activation, rotary settings and length."""

from typing import Any

from prelayer._checks import show
from prelayer.config.length import length_limit, resolve_length
from prelayer.config.rules.base import VerifyAndUpdateConfig
from prelayer.config.schema import EngineConfig
from prelayer.registry.fields import HFConfig, hidden_per_head
from prelayer.registry.rope import Rope

_HF = "model_config.hf_config"
_NOMIC_ACTIVATIONS = {"swiglu": "silu", "gelu": "gelu"}
_NOMIC_BIASES = ("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias")
_NOMIC_SIZES = {"intermediate_size": "n_inner", "hidden_size": "n_embd", "num_hidden_layers": "n_layer"}


def _check_family(hf: HFConfig, family: str, model_type: str | None) -> None:
    """`auto_map` is only compared as text: the code that it names is never imported."""
    auto_map = hf.get_section("auto_map")
    named, found = auto_map.get_str("AutoConfig") if auto_map else None, hf.get_str("model_type")
    if (named or "").rpartition(".")[2] != family and (model_type is None or found != model_type):
        alternative = f", or model_type {model_type!r}" if model_type else ""
        raise ValueError(
            f"{hf.label('model_type')} is {show(found)} and auto_map.AutoConfig is {show(named)}; "
            f"expected an AutoConfig of class {family}{alternative}"
        )


def _check(hf: HFConfig, name: str, ok: bool, expected: str) -> None:
    if not ok:
        raise ValueError(f"{hf.label(name)} is {show(hf[name]) if name in hf else 'missing'}; expected {expected}")


def _set_rotary(config: EngineConfig, *, old_base: bool, dim: int | None = None, length: int | None = None) -> None:
    """With `old_base`, `rotary_emb_base` stands in for a missing `rope_theta`."""
    hf = config.model_config.hf_config
    rope = Rope(hf.as_dict())
    base = rope.field("rope_theta") or (hf.get_number("rotary_emb_base") if old_base else None)
    if base is None:
        raise hf.missing("rope_theta", "a number, there or in rotary_emb_base" if old_base else "a number")
    head_size = hidden_per_head(hf)
    kwargs: dict[str, Any] = {
        "head_size": head_size,
        "rotary_dim": (hf.get_int("rotary_emb_dim") or head_size) if dim is None else dim,
        "max_position": length or hf.need_int("max_position_embeddings"),
        "base": base,
        "rope_scaling": rope.field("rope_scaling"),
    }
    config.set(f"{_HF}.rotary_kwargs", kwargs, "the arguments of the model's rotary embedding")


class Gemma3TextModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        causal = not config.model_config.hf_config.get_bool("use_bidirectional_attention")
        config.set(f"{_HF}.is_causal", causal, "the opposite of use_bidirectional_attention")


def _update_gte(config: EngineConfig, family: str, model_type: str) -> None:
    hf = config.model_config.hf_config
    _check_family(hf, family, model_type)
    # "geglu" beside rotary_kwargs is this rule's own work.
    accepted = ("gelu", "geglu") if "rotary_kwargs" in hf else ("gelu",)
    _check(hf, "hidden_act", hf.get("hidden_act") in accepted, "'gelu'")
    config.set(f"{_HF}.hidden_act", "geglu", "GTE's MLP is gated")
    _set_rotary(config, old_base=False)
    scaling, limit = hf.rotary_kwargs["rope_scaling"] or {}, length_limit(config.model_config).tokens
    if scaling.get("rope_type") == "ntk" and limit > (stated := hf.rotary_kwargs["max_position"]):
        config.warn(f"the length limit is {limit}, but max_position_embeddings {stated} may include the ntk factor")


class GteNewModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        _update_gte(config, "NewConfig", "new")


class SnowflakeGteNewModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        _update_gte(config, "GteConfig", "gte")


class GteForSequenceClassificationConfig(VerifyAndUpdateConfig):
    """Published files have the older config class, and transformers saves its own."""

    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        is_native = config.model_config.hf_config.get("model_type") == "gte"
        _update_gte(config, *(("GteConfig", "gte") if is_native else ("NewConfig", "new")))


class JinaRobertaModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        hf = config.model_config.hf_config
        if hf.get_str("position_embedding_type") == "rotary":
            _check_family(hf, "XLMRobertaFlashConfig", None)
            _set_rotary(config, old_base=True)


class NomicBertModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        hf = config.model_config.hf_config
        _check_nomic(hf)
        _rename_nomic(config)
        trained = hf.get_int("max_trained_positions") or 2048
        fraction = hf.need_number("rotary_emb_fraction")
        dim = int(hidden_per_head(hf) * fraction)
        _check(hf, "rotary_emb_fraction", dim > 0 and fraction <= 1, "a share of the head, at most 1")
        # rotary_scaling_factor is left out so that short inputs match sentence-transformers.
        _set_rotary(config, old_base=True, dim=dim, length=trained)

        model = config.model_config
        if model.hf_overrides or model.original_max_model_len is not None:
            _extend_nomic(config, trained)
        else:
            length = resolve_length(model, min(model.max_model_len, trained))
            config.set("model_config.max_model_len", length, f"the model was trained on {trained} positions")
            config.warn(
                f"context extension is off, so max_model_len is {length}; "
                "to go further, give rope_scaling and max_model_len in hf_overrides"
            )


def _check_nomic(hf: HFConfig) -> None:
    _check_family(hf, "NomicBertConfig", "nomic_bert")
    _check(hf, "activation_function", hf.get_str("activation_function") in _NOMIC_ACTIVATIONS, "'swiglu' or 'gelu'")
    biases = [hf.get_bool(name) for name in _NOMIC_BIASES]
    if set(biases) not in ({True}, {False}):
        raise ValueError(f"{hf.label(', '.join(_NOMIC_BIASES))} are {biases}; expected all true or all false")
    _check(hf, "rotary_emb_scale_base", hf.get("rotary_emb_scale_base") is None, "null")
    _check(hf, "rotary_emb_interleaved", not hf.get_bool("rotary_emb_interleaved"), "false")


def _rename_nomic(config: EngineConfig) -> None:
    """From GPT-2's field names to BERT's."""
    hf = config.model_config.hf_config
    if hf.get("position_embedding_type") is None:
        config.set(f"{_HF}.position_embedding_type", "rope", "the model is rotary")
    activation = hf.activation_function
    config.set(f"{_HF}.hidden_act", _NOMIC_ACTIVATIONS[activation], f"activation_function is {activation}")
    config.set(f"{_HF}.bias", hf.qkv_proj_bias, "copied from qkv_proj_bias")
    config.set(f"{_HF}.layer_norm_eps", hf.need_number("layer_norm_epsilon"), "copied from layer_norm_epsilon")
    sizes = _NOMIC_SIZES if hf.get("num_attention_heads") else {**_NOMIC_SIZES, "num_attention_heads": "n_head"}
    for name, source in sizes.items():
        config.set(f"{_HF}.{name}", hf.need_int(source), f"copied from {source}")


def _extend_nomic(config: EngineConfig, trained: int) -> None:
    """Derives the limit again from the trained length, so that only `rope_scaling` can raise it."""
    model = config.model_config
    text = model.hf_text_config
    path = model.text_config_path
    overrides = HFConfig(model.hf_overrides if isinstance(model.hf_overrides, dict) else {}, "hf_overrides: ")
    wanted = overrides.get_int("max_model_len") or model.max_model_len
    reason = f"the limit is the {trained} trained positions, times any rope_scaling factor"
    if "max_model_len" in text:
        config.set(f"{path}.max_model_len", None, "a request, not a field of the model")
        del text["max_model_len"]
    for name in ("max_position_embeddings", "n_positions"):
        config.set(f"{path}.{name}", trained, reason)
    config.set(f"{path}.rope_scaling", model.hf_config.rotary_kwargs["rope_scaling"], reason)
    if model.encoder_config is not None:
        kept = {name: value for name, value in model.encoder_config.items() if name != "max_seq_length"}
        config.set("model_config.encoder_config", kept, reason)
    try:
        length = resolve_length(model, wanted)
    except ValueError as error:
        hint = "with any hf_overrides or max_model_len, Nomic BERT needs a max_model_len that fits, or rope_scaling"
        raise ValueError(f"{error}; {hint}") from None
    config.set("model_config.max_model_len", length, "given in hf_overrides")
