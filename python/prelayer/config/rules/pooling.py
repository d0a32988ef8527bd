"""Rules that decide how a classifier, ranker or reward model turns hidden states into scores."""

from typing import Any

from prelayer._checks import show
from prelayer.config.rules.base import VerifyAndUpdateConfig, set_on_both
from prelayer.config.schema import EngineConfig


class _PoolerDefault(VerifyAndUpdateConfig):
    default: tuple[str, Any, str]  # the option, its value, and why

    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        (name, value, reason), model = cls.default, config.model_config
        if model.pooler_config is None:
            raise ValueError(f"pooler_config.{name} cannot be set: {show(model.architecture)} is generative")
        if getattr(model.pooler_config, name) is None:
            config.set(f"model_config.pooler_config.{name}", value, reason)


class JinaVLForSequenceClassificationConfig(_PoolerDefault):
    default = "logit_bias", 2.65, "the offset of the ranker's score"

    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        set_on_both(config, "num_labels", 1, "the ranker gives one score")
        super().verify_and_update_config(config)


class JambaForSequenceClassificationConfig(_PoolerDefault):
    default = "activation", False, "the classifier returns raw scores"


class Qwen2ForProcessRewardModelConfig(_PoolerDefault):
    default = "step_tag_id", 151651, "the token at which each step is scored"


class Qwen2ForRewardModelConfig(_PoolerDefault):
    default = "softmax", False, "a reward is a raw score"


class Qwen3ForSequenceClassificationConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        hf = config.model_config.hf_config
        if not hf.get_bool("is_original_qwen3_reranker"):
            return
        tokens = hf.get_strings("classifier_from_token")
        if tokens is None or len(tokens) != 2:
            raise ValueError(
                f"{hf.label('classifier_from_token')} is {show(tokens)}; expected two tokens, such as ['no', 'yes']"
            )
        _compare_tokens(config, tokens)


def _compare_tokens(config: EngineConfig, tokens: list[str]) -> None:
    set_on_both(config, "method", "from_2_way_softmax", "the score compares two tokens' logits")
    set_on_both(config, "classifier_from_token", tokens, "the tokens for no and yes")


class ShieldGemma2ForImageClassificationConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        text, name = config.model_config.hf_text_config, "final_logit_softcapping"
        if text.get(name) is not None:
            raise ValueError(f"{text.label(name)} is {show(text[name])}; expected null")
        _compare_tokens(config, ["No", "Yes"])
        set_on_both(config, "num_labels", 1, "the classifier gives one score")


class JinaForRankingConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        config.set("model_config.hf_config.embedding_size", 512, "the width of the ranker's projection")


class EmbeddingGemma2ModelConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        model = config.model_config
        if model.hf_config.keys().isdisjoint(["matryoshka_dimensions", "is_matryoshka"]):
            reason = "the widths to which the model's embeddings may be cut"
            config.set("model_config.hf_config.matryoshka_dimensions", [128, 256, 512, 768], reason)
        if model.original_max_model_len is None:
            config.set("model_config.max_model_len", min(model.max_model_len, 8192), "the model's default length")
