"""The longest sequence that a model takes."""

from typing import NamedTuple

from prelayer.config.fields import HFConfig
from prelayer.config.schema import ModelConfig

LIMIT_FIELDS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_DEFAULT_LIMIT = 2048


class Limit(NamedTuple):
    tokens: int
    reason: str
    binding: bool  # false if config.json gives no length, so that any request is granted


def length_limit(model: ModelConfig) -> Limit:
    text = model.hf_text_config
    stated = {name: value for name in LIMIT_FIELDS if (value := text.get_int(name))}
    if declared := text.get_int("model_max_length", low=0):
        stated = {"model_max_length": declared}
    name = min(stated, key=stated.__getitem__, default="the default of")
    tokens = stated.get(name, _DEFAULT_LIMIT)
    reason = f"{name} {tokens}"

    scaling = text.get_section("rope_scaling")
    model_type = text.get_str("model_type") or model.hf_config.get_str("model_type") or ""
    # These three state a length that already includes the factor.
    if scaling and (kind := scaling.get_str("rope_type")) not in ("longrope", "llama3") and "gemma3" not in model_type:
        if kind == "yarn":
            tokens = scaling.need_int("original_max_position_embeddings")
            reason = f"original_max_position_embeddings {tokens}"
        if (factor := scaling.get_number("factor") or 1) != 1:
            tokens, reason = int(tokens * factor), f"{reason} x {kind} factor {factor}"
            if tokens < 1:
                raise ValueError(f"{scaling.label('factor')} is {factor}, which leaves no tokens")

    if trained := HFConfig(model.encoder_config or {}, "encoder_config.").get_int("max_seq_length"):
        tokens, reason = trained, f"max_seq_length {trained} in sentence_bert_config"
    return Limit(tokens, reason, binding=bool(stated))


def resolve_length(model: ModelConfig, requested: int | None) -> int:
    limit = length_limit(model)
    if requested is None:
        return limit.tokens
    if limit.binding and requested > max(limit.tokens, model.hf_text_config.get_int("model_max_length", low=0) or 0):
        raise ValueError(f"max_model_len is {requested}, but the model takes at most {limit.tokens} ({limit.reason})")
    return requested
