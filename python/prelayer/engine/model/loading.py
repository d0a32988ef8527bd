"""Loads a model by its name, with what reads and writes its prompts."""

import os
from typing import NamedTuple

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto import modeling_auto

from prelayer._checks import show
from prelayer._text import shortened
from prelayer.engine.model.probe import unwrapped
from prelayer.state.place import Place

DTYPES = ("auto", "float32", "float16", "bfloat16")


class Loaded(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | str  # or why there is none

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """A fine-tune often changes its tokenizer's, and leaves its config's as it was."""
        own = self.model.generation_config.eos_token_id
        ids = [*(own if isinstance(own, list | tuple) else [own]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None and token >= 0)


def device_of(device: torch.device | str | None) -> torch.device:
    return Place(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device).device


def load(
    name: str | os.PathLike[str], dtype: torch.dtype | str, device: torch.device, trust_remote_code: bool = False
) -> Loaded:
    if (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {show(dtype)}")
    dtype = "float32" if dtype == "auto" and device.type == "cpu" else dtype
    name, code = os.fspath(name), {"trust_remote_code": trust_remote_code is True}
    try:
        # A LoRA's folder has no model_type. transformers finds its base model.
        config = transformers.PretrainedConfig.get_config_dict(name)[0]
        sees = config.get("model_type") in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        sees |= "AutoModelForImageTextToText" in config.get("auto_map", ())
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        # Hub kernels would be downloaded at the next eval() on a GPU, which fails offline. The engine has its own.
        model = kind.from_pretrained(name, dtype=dtype, use_kernels=False, **code).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **code)
    except Exception as error:  # the hub client, the config classes and safetensors each have their own
        raise ValueError(f"model {name} cannot be loaded: {error}") from error
    if not sees:
        return Loaded(model, tokenizer, f"{type(model).__name__} reads text only")
    try:
        return Loaded(model, tokenizer, transformers.AutoProcessor.from_pretrained(name, **code))
    except Exception as error:  # such as a want of torchvision, which text does without
        return Loaded(model, tokenizer, f"the model's processor cannot be loaded: {shortened(error).strip()}")


def adopt(model: object, processor: object) -> Loaded:
    """A model that the caller has loaded."""
    model = unwrapped(model)
    if isinstance(processor, ProcessorMixin):
        return Loaded(model, processor.tokenizer, processor)
    if isinstance(processor, PreTrainedTokenizerBase):
        return Loaded(model, processor, "the LLM was given a tokenizer, and not a processor")
    raise TypeError(f"processor must be the model's processor or tokenizer, got {show(processor)}")
