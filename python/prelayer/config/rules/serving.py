"""Rules that choose an engine's settings: the cache format, the reasoning parser and the graph sizes."""

from prelayer.config.rules.base import VerifyAndUpdateConfig
from prelayer.config.schema import EngineConfig

_GPT_OSS_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 993, 16))


class DeepseekV32ForCausalLM(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        config.model_config.hf_config.need_int("index_topk")
        path, dtype = "cache_config.cache_dtype", config.cache_config.cache_dtype
        # An "auto" that this rule made out of "bfloat16" is not a request for the default.
        last = next((change for change in reversed(config.changes) if change.field == path), None)
        if last is not None and (last.old, last.new) == ("bfloat16", dtype):
            return
        if dtype == "bfloat16":
            config.set(path, "auto", "sparse attention calls its unquantised cache auto")
        elif dtype == "auto" or dtype.startswith("fp8"):
            config.set(path, "fp8_ds_mla", "sparse attention has an fp8 cache format of its own")


class GptOssForCausalLMConfig(VerifyAndUpdateConfig):
    @classmethod
    def verify_and_update_config(cls, config: EngineConfig) -> None:
        if not config.structured_outputs_config.reasoning_parser:
            config.set("structured_outputs_config.reasoning_parser", "openai_gptoss", "the model's reasoning format")
        sizes = config.scheduler_config.cuda_graph_sizes
        if len(sizes) == 1 and sizes[0] < _GPT_OSS_GRAPH_SIZES[-1]:
            reason = "gpt-oss is captured for batches of up to 992 tokens"
            config.set("scheduler_config.cuda_graph_sizes", list(_GPT_OSS_GRAPH_SIZES), reason)
