"""Loads the model that `--model` names, with what reads and writes its prompts."""

from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from prelayer._text import shortened


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any
    processor: Any  # or None
    why_no_processor: str

    def text(self, token_ids: list[int]) -> str:
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        return text

    @property
    def eos_token_id(self) -> Any:
        own = self.model.generation_config.eos_token_id
        return self.tokenizer.eos_token_id if own is None else own


def load(name: str, dtype: str, device: torch.device) -> Loaded:
    local_code_only = {"trust_remote_code": False}
    try:
        # A LoRA's folder has no model_type. transformers finds its base model.
        model_type = transformers.PretrainedConfig.get_config_dict(name)[0].get("model_type")
        sees = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        # Hub kernels would be downloaded at the next eval() on a GPU, which fails offline. The engine has its own.
        model = kind.from_pretrained(name, dtype=dtype, use_kernels=False, **local_code_only).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local_code_only)
    except Exception as error:  # the hub client, the config classes and safetensors each have their own
        raise ValueError(f"--model {name} cannot be loaded: {error}") from error
    if not sees:
        return Loaded(model, tokenizer, None, f"{type(model).__name__} reads text only")
    try:
        return Loaded(model, tokenizer, transformers.AutoProcessor.from_pretrained(name, **local_code_only), "")
    except Exception as error:  # such as a want of torchvision, which text does without
        return Loaded(model, tokenizer, None, f"the model's processor cannot be loaded: {shortened(error).strip()}")
