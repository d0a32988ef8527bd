"""Brings a config's rope fields to the one spelling that the rules read, and says where they conflict."""

from prelayer._checks import show
from prelayer.config.fields import HFConfig
from prelayer.config.normalize import warn_if_misspelt
from prelayer.config.rotary import LAYOUT_FIELDS
from prelayer.config.rotary_families import SCALING_ALIASES
from prelayer.config.schema import EngineConfig

_OLD_ROPE_TYPES = {"su": "longrope", "mrope": "default"}
_ROPE_TYPES = ("default", "linear", "dynamic", "ntk", "yarn", "longrope", "llama3", *SCALING_ALIASES)


def settle_rope_fields(config: EngineConfig) -> None:
    """Fills in `rope_theta` and `rope_scaling` from `rope_parameters`, and checks the number of axes."""
    model = config.model_config
    _settle_rope(config, model.hf_config, "model_config.hf_config")
    if model.hf_text_config is not model.hf_config:
        _settle_rope(config, model.hf_text_config, model.text_config_path)
    with model.hf_config.naming_source():
        _ = model.mrope_num_dims  # raises for a broken mrope_section


def _settle_rope(config: EngineConfig, hf: HFConfig, path: str) -> None:
    for name in ("rope_scaling", "rope_parameters"):
        _settle_theta(config, hf, name, path)
    scaling, reason = hf.get_section("rope_scaling"), "rope_type takes its current name"
    parameters = hf.get_section("rope_parameters")
    if parameters and (kind := parameters.get_str("rope_type") or parameters.get_str("type")):
        if scaling is None and (kind != "default" or "mrope_section" in parameters):
            scaling, reason = parameters, "taken from rope_parameters"
        elif scaling is not None and kind != "default" and _scaling_only(scaling) != _scaling_only(parameters):
            config.warn(f"{hf.label('rope_scaling')} is used, and the other scaling in rope_parameters is not")
    if scaling is None:
        return
    kind = _rope_type(scaling)
    kept = {key: value for key, value in scaling.items() if key != "rope_theta" or scaling is not parameters}
    config.set(f"{path}.rope_scaling", {**kept, "rope_type": kind}, reason)
    label = scaling.label("rope_type")
    if not warn_if_misspelt(config, label, kind, _ROPE_TYPES) and kind not in _ROPE_TYPES and "factor" in scaling:
        config.warn(f"{label} is {show(kind)}, an unknown scaling; its factor is taken to multiply the length")


def _settle_theta(config: EngineConfig, hf: HFConfig, name: str, path: str) -> None:
    """Leaves one value in both places, so that no reader finds a stale one."""
    section = hf.get_section(name)
    if section is None or (inner := section.get_number("rope_theta")) is None:
        return
    if (outer := hf.get_number("rope_theta")) is None:
        config.set(f"{path}.rope_theta", inner, f"taken from {name}")
    elif outer != inner:
        config.set(f"{path}.{name}", {**section.as_dict(), "rope_theta": outer}, "rope_theta differs")
        config.warn(f"{hf.label('rope_theta')} is {outer}; transformers would use the {inner} in {name}")


def _scaling_only(section: HFConfig) -> dict[str, object]:
    own = {key: value for key, value in section.items() if key not in (*LAYOUT_FIELDS, "type")}
    return {**own, "rope_type": _rope_type(section)}


def _rope_type(scaling: HFConfig) -> str:
    new, old = scaling.get_str("rope_type"), scaling.get_str("type")
    # transformers itself saves type "mrope" beside rope_type "default", so names are compared once renamed.
    kinds = {_OLD_ROPE_TYPES.get(kind, kind) for kind in (new, old) if kind}
    if not kinds:
        raise scaling.missing("rope_type", f"a name such as 'yarn' in {show(scaling.as_dict())}")
    if len(kinds) > 1:
        raise ValueError(f"{scaling.label('rope_type')} is {show(new)}, but the older key type says {show(old)}")
    if "mrope" in (new, old) and scaling.get("mrope_section") is None:
        raise scaling.missing("mrope_section", "a list, because rope_type is 'mrope'")
    return kinds.pop()
