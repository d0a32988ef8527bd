"""Loads a model, its tokenizer and its processor."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto import modeling_auto

from prelayer._checks import show
from prelayer._files import read_object, read_text
from prelayer._text import shortened
from prelayer.engine.model.probe import unwrapped
from prelayer.engine.model.upload import upload
from prelayer.registry.table import MODEL_INFO, UNKNOWN
from prelayer.state.place import Place

DTYPES = ("auto", "float32", "float16", "bfloat16")

_SEEING = "AutoModelForImageTextToText"


class Loaded(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | str  # or why there is none

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """A fine-tune often changes its tokenizer's, and leaves its config's as it was."""
        own = self.model.generation_config.eos_token_id
        ids = [*(own if isinstance(own, list | tuple) else [own]), self.tokenizer.eos_token_id]
        ids += [self.tokenizer.sep_token_id] if self.tokenizer.eos_token_id is None else []  # as BLIP ends
        return frozenset(token for token in ids if token is not None and token >= 0)


def device_of(device: torch.device | str | None) -> torch.device:
    return Place(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device).device


@contextmanager
def _bars_on_terminals_only() -> Iterator[None]:
    """With `disable=None`, tqdm draws nothing in a log. A hook that the caller has set stays."""
    set_hook = transformers.utils.logging.set_tqdm_hook
    if earlier := set_hook(lambda tqdm, args, kwargs: tqdm(*args, **{"disable": None} | kwargs)):
        set_hook(earlier)
    try:
        yield
    finally:
        set_hook(earlier)


@_bars_on_terminals_only()
def load(
    name: str | os.PathLike[str], dtype: torch.dtype | str, device: torch.device, trust_remote_code: bool = False
) -> Loaded:
    """`name` may also be a LoRA's, whose base model then supplies the missing files."""
    if (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {show(dtype)}")
    name, code = os.fspath(name), {"trust_remote_code": trust_remote_code is True}
    try:
        base = _base_of(name)
        config = transformers.PretrainedConfig.get_config_dict(base)[0]
        kind, sees = _class_for(base, config)
        # Quantised weights cannot be moved. Hub kernels would be downloaded at the next eval() on a GPU.
        place = {"device_map": device} if config.get("quantization_config") else {}
        model = kind.from_pretrained(name, dtype=_dtype_for(dtype, config, device), use_kernels=False, **place, **code)
        if not place:
            upload(model, device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(_holder(name, base, "tokenizer_config.json"), **code)
    except Exception as error:  # the hub client, the config classes and safetensors each have their own
        if "`trust_remote_code=True`" in str(error):
            raise ValueError(
                f"model {name} comes with code of its own: if you trust it, pass --trust-remote-code, or "
                "trust_remote_code=True in Python"
            ) from error
        raise ValueError(f"model {name} cannot be loaded: {error}") from error
    if not sees:
        return Loaded(model, tokenizer, f"{type(model).__name__} reads text only")
    try:
        holder = _holder(name, base, "processor_config.json", "preprocessor_config.json")
        return Loaded(model, tokenizer, transformers.AutoProcessor.from_pretrained(holder, **code))
    except Exception as error:  # such as a missing torchvision, which text does not need
        return Loaded(model, tokenizer, f"the model's processor cannot be loaded: {shortened(error).strip()}")


def _file(name: str, file: str) -> str | None:
    try:
        path: str = transformers.utils.cached_file(name, file)
    except OSError:
        return None
    return path


def _base_of(name: str) -> str:
    if _file(name, "config.json") or not (path := _file(name, "adapter_config.json")):
        return name
    adapter = read_object(Path(path))
    if adapter.get("num_virtual_tokens"):
        raise ValueError("it is a soft prompt: give its base model, and this as a request's adapter")
    return str(adapter.get("base_model_name_or_path") or name)


def _holder(name: str, base: str, *files: str) -> str:
    return name if name == base or any(_file(name, file) for file in files) else base


def _class_for(name: str, config: dict[str, Any]) -> tuple[Any, bool]:
    """The auto class, and whether it reads images. transformers would give any other model a head of random weights."""
    architecture, model_type = next(iter(config.get("architectures") or ()), ""), config.get("model_type")
    if re.search("For(Sequence|Token)Classification|Rank|Reward", architecture):
        raise ValueError(f"it is a reranker, a classifier or a reward model ({architecture}), which generates no text")
    if re.search("(?<!Head)(?<!Decoder)(?<!LM)Model$|MaskedLM|Retrieval", architecture) and "auto_map" not in config:
        raise ValueError(f"it is an embedding model ({architecture}), which generates no text")
    if (modules := _file(name, "modules.json")) and "Pooling" in read_text(Path(modules)):
        raise ValueError("it is an embedding model of sentence-transformers, which generates no text")
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or _SEEING in config.get("auto_map", ()):
        return transformers.AutoModelForImageTextToText, True
    if modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.get(model_type) == architecture:
        return transformers.AutoModelForSeq2SeqLM, False
    return transformers.AutoModelForCausalLM, False


def _dtype_for(dtype: str, config: dict[str, Any], device: torch.device) -> str:
    """A GPU before Ampere only emulates bfloat16."""
    if dtype != "auto" or device.type == "cpu":
        return dtype.replace("auto", "float32")
    saved = {level.get(key) for level in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")}
    if "bfloat16" not in saved or torch.cuda.get_device_capability(device) >= (8, 0):
        return dtype
    return "float32" if MODEL_INFO.get(config.get("model_type", ""), UNKNOWN).no_float16 else "float16"


def adopt(model: object, processor: object) -> Loaded:
    """A model that the caller has loaded."""
    model = unwrapped(model)
    if isinstance(processor, ProcessorMixin):
        return Loaded(model, processor.tokenizer, processor)
    if isinstance(processor, PreTrainedTokenizerBase):
        return Loaded(model, processor, "the LLM was given a tokenizer, and not a processor")
    raise TypeError(f"processor must be the model's processor or tokenizer, got {show(processor)}")
