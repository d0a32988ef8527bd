"""Model configs, in pure Python: one reader, and the corrections that each architecture needs."""

from prelayer.config.loading import load_config
from prelayer.config.pages import MAMBA_FAMILIES, PageSizes, page_sizes, state_shapes
from prelayer.config.reader import read_config
from prelayer.config.rules import MODELS_CONFIG_MAP, apply_rules
from prelayer.config.rules.base import VerifyAndUpdateConfig
from prelayer.config.rules.caching import HybridAttentionMambaModelConfig, MambaModelConfig
from prelayer.config.rules.encoders import (
    Gemma3TextModelConfig,
    GteNewModelConfig,
    JinaRobertaModelConfig,
    NomicBertModelConfig,
    SnowflakeGteNewModelConfig,
)
from prelayer.config.rules.pooling import (
    JambaForSequenceClassificationConfig,
    JinaVLForSequenceClassificationConfig,
    Qwen2ForProcessRewardModelConfig,
    Qwen2ForRewardModelConfig,
    Qwen3ForSequenceClassificationConfig,
)
from prelayer.config.rules.serving import DeepseekV32ForCausalLM, GptOssForCausalLMConfig
from prelayer.config.schema import (
    CacheConfig,
    Change,
    EngineConfig,
    ModelConfig,
    ParallelConfig,
    PoolerConfig,
    SchedulerConfig,
    StructuredOutputsConfig,
)
from prelayer.registry.fields import HFConfig

__all__ = [
    "MAMBA_FAMILIES",
    "MODELS_CONFIG_MAP",
    "CacheConfig",
    "Change",
    "DeepseekV32ForCausalLM",
    "EngineConfig",
    "Gemma3TextModelConfig",
    "GptOssForCausalLMConfig",
    "GteNewModelConfig",
    "HFConfig",
    "HybridAttentionMambaModelConfig",
    "JambaForSequenceClassificationConfig",
    "JinaRobertaModelConfig",
    "JinaVLForSequenceClassificationConfig",
    "MambaModelConfig",
    "ModelConfig",
    "NomicBertModelConfig",
    "PageSizes",
    "ParallelConfig",
    "PoolerConfig",
    "Qwen2ForProcessRewardModelConfig",
    "Qwen2ForRewardModelConfig",
    "Qwen3ForSequenceClassificationConfig",
    "SchedulerConfig",
    "SnowflakeGteNewModelConfig",
    "StructuredOutputsConfig",
    "VerifyAndUpdateConfig",
    "apply_rules",
    "load_config",
    "page_sizes",
    "read_config",
    "state_shapes",
]
