"""What a position function may read in place of a model: its config and its processor."""

from types import SimpleNamespace

from prelayer.positions.inputs.config import SECTION_OF, MediaConfig
from prelayer.registry.fields import HFConfig, plain_copy

# The tokens of Qwen and GLM, by the config's name for each.
_TOKENS = {
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
    "<|audio_pad|>": "audio_token_id",
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
    "<|image|>": "image_token_id",
    "<|video|>": "video_token_id",
    "<|begin_of_image|>": "image_start_token_id",
    "<|end_of_image|>": "image_end_token_id",
    "<|begin_of_video|>": "video_start_token_id",
    "<|end_of_video|>": "video_end_token_id",
}


def config_of(model: MediaConfig) -> HFConfig:
    fields = plain_copy(model.fields)
    for name in model.family.defaults:
        section = fields
        if name in SECTION_OF:
            section = fields[SECTION_OF[name]] = fields.get(SECTION_OF[name]) or {}
        section[name] = model.token_id(name) if name.endswith("_id") else model.get(name)
    return HFConfig(fields)


def processor_of(model: MediaConfig) -> SimpleNamespace:
    ids = {name: token for name in _TOKENS.values() if (token := model.token_id(name)) is not None}

    def convert_tokens_to_ids(token: str) -> int:
        if _TOKENS.get(token) not in ids:
            raise KeyError(f"the config of {model.model_type} has no id for the token {token!r}")
        return ids[_TOKENS[token]]

    sizes = SimpleNamespace(merge_size=model.merge)
    tokenizer = SimpleNamespace(convert_tokens_to_ids=convert_tokens_to_ids)
    parts = {"image_processor": sizes, "video_processor": sizes, "tokenizer": tokenizer}
    return SimpleNamespace(**parts, **ids, config=config_of(model))
