"""A vLLM plugin, and soft prompts as vLLM's requests and model names. Importing this does not import vLLM."""

from prelayer.integrations.vllm.plugin import register
from prelayer.integrations.vllm.requests import soft_prompt_request

__all__ = ["register", "soft_prompt_request"]
