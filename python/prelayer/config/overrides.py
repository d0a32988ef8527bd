"""Applies `hf_overrides` to the file's fields."""

from collections.abc import Mapping
from typing import Any

from prelayer._checks import show
from prelayer.config.length import LIMIT_FIELDS
from prelayer.config.rope_overrides import reconcile
from prelayer.config.schema import EngineConfig
from prelayer.registry.fields import HFConfig, plain_copy
from prelayer.registry.language import SIZE_FIELDS, LanguageModel
from prelayer.registry.rope import ROPE_FIELDS, rope_level


def apply_overrides(config: EngineConfig) -> None:
    model = config.model_config
    hf = model.hf_config
    before = plain_copy(rope_level(model.language))
    if callable(model.hf_overrides):
        returned = model.hf_overrides(hf)
        if not isinstance(returned, Mapping) and not hasattr(returned, "to_dict"):
            raise TypeError(f"hf_overrides must return the config to use, got {show(returned)}")
        fields = plain_copy(returned, "hf_overrides")
        hf.clear()
        hf.update(fields)
    else:
        _edit(hf, _as_the_file_has_it(hf, model.hf_overrides))
        _warn_if_idle(config, model.hf_overrides)
    with hf.naming_source():
        reconcile(hf.as_dict(), before)


def _as_the_file_has_it(hf: HFConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """A file may keep its language model at the top or under another name, where a new text_config would hide it."""
    inner, path = overrides.get("text_config"), LanguageModel(hf.as_dict()).path
    if not isinstance(inner, dict) or hf.get("text_config") or not (path or any(name in hf for name in SIZE_FIELDS)):
        return overrides
    inner = {name: value for name, value in inner.items() if path or name != "model_type"}
    for key in reversed(path):
        inner = {key: inner}
    return {name: value for name, value in overrides.items() if name != "text_config"} | inner


def _edit(hf: HFConfig, overrides: Mapping[str, Any]) -> None:
    """A part of the model is edited field by field. Any other value, such as a scaling, is replaced whole."""
    for name, value in overrides.items():
        is_part = name == "decoder" or (str(name).endswith("_config") and name != "quantization_config")
        if is_part and isinstance(value, dict) and isinstance(hf.get(name), dict):
            _edit(HFConfig(hf[name]), value)
        else:
            hf[name] = value


def _warn_if_idle(config: EngineConfig, overrides: Mapping[str, Any]) -> None:
    hf, text = config.model_config.hf_config, config.model_config.hf_text_config
    parameters = text.get_section("rope_parameters") or HFConfig({})
    own = overrides.get("text_config") or overrides
    if own.get("rope_scaling", True) is None and parameters.get("rope_type", "default") != "default":
        config.warn("hf_overrides clears rope_scaling, but rope_parameters supplies it again; override that too")
    if text is not hf:
        section = config.model_config.text_config_path.rpartition(".")[2]
        for name in (*ROPE_FIELDS, *LIMIT_FIELDS, *SIZE_FIELDS, "vocab_size"):
            if name in overrides and hf.get(name) != text.get(name):
                config.warn(f"hf_overrides sets {name} at the top level, but the language model's is in {section}")
