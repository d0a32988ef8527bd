"""Which rules run for which architecture."""

from prelayer._checks import show
from prelayer.config.changes import all_or_nothing
from prelayer.config.pages import is_hybrid
from prelayer.config.rules import caching, encoders, pooling, serving
from prelayer.config.rules.base import VerifyAndUpdateConfig, check_is_loaded
from prelayer.config.schema import EngineConfig

MODELS_CONFIG_MAP: dict[str, type[VerifyAndUpdateConfig]] = {
    "DeepseekV32ForCausalLM": serving.DeepseekV32ForCausalLM,
    "GptOssForCausalLM": serving.GptOssForCausalLMConfig,
    "Gemma3TextModel": encoders.Gemma3TextModelConfig,
    "GteNewModel": encoders.GteNewModelConfig,
    "GteNewForSequenceClassification": encoders.GteNewModelConfig,
    "GteModel": encoders.SnowflakeGteNewModelConfig,
    "XLMRobertaModel": encoders.JinaRobertaModelConfig,
    "NomicBertModel": encoders.NomicBertModelConfig,
    "JinaVLForRanking": pooling.JinaVLForSequenceClassificationConfig,
    "JambaForSequenceClassification": pooling.JambaForSequenceClassificationConfig,
    "Qwen2ForProcessRewardModel": pooling.Qwen2ForProcessRewardModelConfig,
    "Qwen2ForRewardModel": pooling.Qwen2ForRewardModelConfig,
    "Qwen3ForSequenceClassification": pooling.Qwen3ForSequenceClassificationConfig,
    "MambaForCausalLM": caching.MambaModelConfig,
    "Mamba2ForCausalLM": caching.MambaModelConfig,
    "FalconMambaForCausalLM": caching.MambaModelConfig,
}


def rules_for(config: EngineConfig) -> list[type[VerifyAndUpdateConfig]]:
    """The architecture's own rule, then the one that every hybrid gets."""
    rules = []
    if (name := config.model_config.architecture) is not None and name in MODELS_CONFIG_MAP:
        rule = MODELS_CONFIG_MAP[name]
        if not (isinstance(rule, type) and issubclass(rule, VerifyAndUpdateConfig)):
            raise TypeError(
                f"MODELS_CONFIG_MAP[{name!r}] must be a subclass of VerifyAndUpdateConfig, got {show(rule)}"
            )
        rules.append(rule)
    if is_hybrid(config) and caching.HybridAttentionMambaModelConfig not in rules:
        rules.append(caching.HybridAttentionMambaModelConfig)
    return rules


def apply_rules(config: EngineConfig) -> None:
    """Does nothing if `model_config.config_updated` is set. If one rule fails, none has any effect."""
    check_is_loaded(config)
    if config.model_config.config_updated:
        return
    with all_or_nothing(config):
        for rule in rules_for(config):
            rule.verify_and_update_config(config)
    config.model_config.config_updated = True
