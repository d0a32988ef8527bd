"""The names of vLLM's that each part relies on. They are checked on any release but the tested one."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

from prelayer.integrations.compatibility import Needs, Replaces, Uses, members, require

TESTED = "0.36.0"
logger = logging.getLogger("vllm.prelayer")  # under vLLM's, so that it shows in the engine's log

_BOTH_ENDS: Needs = (
    Uses("vllm.exceptions", ("VLLMValidationError.__init__(message, *, parameter)", "VLLMServerError")),
    members("vllm.config.model", "ModelConfig", "hf_text_config", "dtype", "get_hidden_size()", "get_vocab_size()"),
    members("vllm.inputs.engine", "EmbedsInput", "type", "prompt_embeds", "prompt_token_ids", "is_token_ids"),
)
CHECKS: Needs = (
    *_BOTH_ENDS,
    members("vllm.renderers.base", "BaseRenderer", "_process_embeds(prompt)", "model_config"),
    members(
        "vllm.v1.engine.input_processor",
        "InputProcessor",
        "_validate_model_input(prompt_input, prompt_type)",
        "model_config",
    ),
)

_ROPE_STATE = (
    "__init__(num_dims, max_num_reqs, max_num_tokens, max_model_len, device)",
    "init_prefill_positions(req_idx, model, prefill_token_ids, mm_features)",
    "init_prefill_positions(req_idx, model, prefill_token_ids, mm_features, position_delta)",
    "get_positions(num_tokens)",
    "read_prefill_positions(req_idx, length)",
    "update_prefill_positions(req_idx, positions, delta)",
)
_REQUEST_FIELDS = ("req_id", "prompt_embeds", "prompt_is_token_ids", "prompt_embeds_offset")
STATES: Needs = (
    Replaces(
        "vllm.v1.worker.gpu.mm.rope",
        "RopeState",
        (
            *_ROPE_STATE,
            *("apply_staged_writes()", "get_prefill_delta(req_idx)"),
            "prepare_positions(idx_mapping, query_start_loc, prefill_lens, input_positions)",
        ),
    ),
    Replaces(
        "vllm.v1.worker.cpu.rope",
        "RopeState",
        (*_ROPE_STATE, "prepare_positions(idx_mapping, query_start_loc, prefill_lens, num_computed_tokens)"),
    ),
    Replaces(
        "vllm.v1.worker.gpu.model_states.default",
        "PromptEmbedsState",
        (
            "__init__(max_num_reqs, hidden_size, dtype, device, free_after_prefill)",
            *("add_request(req_index, new_req_data)", "remove_request(req_id)", "apply_staged_writes()"),
            "apply(input_batch, num_computed_tokens, inputs_embeds)",
            *(f"new_req_data.{field}" for field in _REQUEST_FIELDS),
        ),
    ),
    members("vllm.v1.core.sched.output", "NewRequestData", *_REQUEST_FIELDS),
    members(
        "vllm.v1.worker.gpu.input_batch",
        "InputBatch",
        *("num_reqs", "idx_mapping", "query_start_loc"),
        *("idx_mapping_np", "num_computed_tokens_np", "num_scheduled_tokens"),
    ),
)

ROTARY: Needs = (
    Uses("vllm.envs", ("environment_variables",)),
    Uses("vllm.model_executor.custom_op", ("op_registry_oot", "CustomOp.register_oot(_decorated_op_cls, *, name)")),
    members(
        "vllm.model_executor.layers.rotary_embedding.mrope",
        "MRotaryEmbedding",
        "forward_native(positions, query, key, offsets)",
        *("head_size", "rotary_dim", "max_position_embeddings", "base", "is_neox_style", "cos_sin_cache"),
        *("mrope_section", "mrope_interleaved", "scaling_factor", "mscale", "beta_fast", "beta_slow", "truncate"),
    ),
    Uses("vllm.config", ("get_current_vllm_config()",)),
    members("vllm.config.compilation", "CompilationConfig", "splitting_ops"),
    Uses(
        "vllm.utils.torch_utils",
        (
            *("LayerNameType", "_encode_layer_name(layer_name)", "_resolve_layer_name(layer_name)"),
            "direct_register_custom_op(op_name, op_func, mutates_args)",
        ),
    ),
    Uses(
        "vllm.model_executor.layers.attention.attention",
        (
            *(f"Attention.{name}" for name in ("attn_backend", "attn_type", "kv_cache_dtype", "layer_name")),
            "get_attention_context(layer_name)",
            "unified_attention_with_output(query, key, value, output, layer_name)",
        ),
    ),
    members(
        "vllm.model_executor.models.qwen3",
        "Qwen3Attention",
        "forward(positions, hidden_states)",
        *("qkv_proj", "o_proj", "qk_norm", "q_norm", "k_norm", "rotary_emb", "attn"),
        *("num_heads", "num_kv_heads", "head_dim"),
    ),
)

_HANDLER = ("models", "engine_client", "renderer", "model_config", "create_error_response(message)")
SERVER: Needs = (
    *_BOTH_ENDS,
    members(
        "vllm.entrypoints.cli.serve", "ServeSubcommand", "subparser_init(subparsers)", "validate(args)", "cmd(args)"
    ),
    Uses("vllm.entrypoints.common.startup", ("cli_env_setup()",)),
    Uses("vllm.logger", ("configure_logging_from_args(args)",)),
    Uses("vllm.utils.argparse_utils", ("FlexibleArgumentParser",)),
    Uses("vllm.envs", ("VLLM_USE_RUST_FRONTEND", "VLLM_SKIP_MODEL_NAME_VALIDATION")),
    members("vllm.engine.arg_utils", "AsyncEngineArgs", "from_cli_args(args)", "create_model_config()"),
    members(
        "vllm.config.model",
        "ModelConfig",
        *("hf_config", "runner_type", "is_encoder_decoder", "is_multimodal_model", "max_model_len"),
        "enable_prompt_embeds",
    ),
    members(
        "vllm.engine.protocol",
        "EngineClient",
        "generate(prompt, sampling_params, request_id)",
        "renderer",
        "model_config",
    ),
    Uses("vllm.entrypoints.serve.engine.protocol", ("ModelCard", "ModelPermission")),
    Uses("vllm.entrypoints.serve.exception_handling.error_response", ("create_error_response(message)",)),
    members("vllm.entrypoints.openai.models.serving", "OpenAIModelRegistry", "is_base_model(model_name)"),
    members(
        "vllm.entrypoints.openai.models.serving",
        "OpenAIServingModels",
        *("registry", "lora_requests", "is_base_model(model_name)", "model_name(lora_request)"),
        "async show_available_models()",
    ),
    members(
        "vllm.entrypoints.openai.completion.serving",
        "OpenAIServingCompletion",
        *("async create_completion(request, raw_request)", "async render_completion_request(request)", *_HANDLER),
    ),
    members(
        "vllm.entrypoints.openai.chat_completion.serving",
        "OpenAIServingChat",
        *("async create_chat_completion(request, raw_request)", "async render_chat_request(request)", *_HANDLER),
    ),
    members("vllm.inputs.engine", "TokensInput", "type", "prompt_token_ids", "prompt_echo_mask"),
    members("vllm.renderers.base", "BaseRenderer", "validate_token_ids(token_ids)", "tokenizer", "model_config"),
    members("vllm.sampling_params", "SamplingParams", "repetition_penalty", "extra_args", "clone()"),
    members(
        "vllm.v1.worker.gpu.sample.penalties",
        "PenaltiesState",
        *("add_request(req_idx, sampling_params)", "apply_staged_writes()", "prompt_bin_mask"),
    ),
    Uses("vllm.renderers.hf", ("PROMPT_EMBEDS_PLACEHOLDER_TOKEN",)),
    Uses("vllm.renderers.chat_utils.chat_message", ("has_non_text_content(messages)",)),
)


def require_names(needs: Needs, user: str) -> None:
    """Raises ImportError if this vLLM is too old, or is a later one in which these names have changed."""
    require(importlib.import_module("vllm"), TESTED, needs, user)


def layer_name_codec() -> tuple[Callable[[str], Any], Callable[[Any], str]]:
    """From a layer's name to what a custom op takes in its place, and back."""
    torch_utils = importlib.import_module("vllm.utils.torch_utils")
    return torch_utils._encode_layer_name, torch_utils._resolve_layer_name


def width(model_config: Any) -> int:
    """OPT's embeddings are narrower than its layers."""
    return int(getattr(model_config.hf_text_config, "word_embed_proj_dim", model_config.get_hidden_size()))


def bad_request(message: str, parameter: str) -> Exception:
    error: Exception = importlib.import_module("vllm.exceptions").VLLMValidationError(message, parameter=parameter)
    return error
