"""Show what the rules change in a model's config, its rotary layout, maximum length and cache pages."""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prelayer._files import parse_object
from prelayer._text import one_line
from prelayer.config import EngineConfig, load_config, page_sizes, state_shapes
from prelayer.config.length import length_limit
from prelayer.config.options import OPTIONS
from prelayer.config.rules import rules_for
from prelayer.registry.rope import Rope
from prelayer.rotary.frequencies import scaled_frequencies

_FLAG_KINDS: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    list: {"type": int, "nargs": "+", "metavar": "N"},
    dict: {"metavar": "JSON"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a config.json, a model folder or a hub id")
    parser.add_argument("--sentence-bert-config", metavar="FILE", help="default: that of the folder or hub model")
    for name, option in OPTIONS.items():
        kind = {"choices": option.choices} if option.choices else _FLAG_KINDS.get(option.kind, {"metavar": "NAME"})
        parser.add_argument(f"--{name.replace('_', '-')}", help=option.help, **kind)


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in OPTIONS}
    if args.hf_overrides is not None:
        options["hf_overrides"] = parse_object(args.hf_overrides, "--hf-overrides")
    config = load_config(args.config, args.sentence_bert_config, **options)
    report = {name: section(config) for name, section in SECTIONS.items()}
    print(json.dumps(_strict(report)) if args.json else "\n".join(map(one_line, _lines(report))))
    if error := report["rotary"].get("error"):  # the rest of the report still holds
        raise ValueError(error)
    return 0


def _model(config: EngineConfig) -> dict[str, Any]:
    model = config.model_config
    return {
        "source": config.inputs.source,
        "architecture": model.architecture,
        "model_type": model.hf_config.get("model_type"),
        "language_model": ".".join(model.language.path) or None,
        "dtype": model.dtype,
        "rules": [rule.__name__ for rule in rules_for(config)],
    }


def _rotary(config: EngineConfig) -> dict[str, Any]:
    model = config.model_config
    rotary = Rope(model.hf_config.as_dict())
    facts: dict[str, Any] = {"position_axes": rotary.num_dims}
    if not rotary.is_known:
        return {**facts, "layout": "unknown: the model has no rotary embedding, or not one that prelayer knows"}
    layer_types: Sequence[str | None] = rotary.layer_types
    for layer_type in layer_types or [None]:
        try:
            with model.hf_config.naming_source():
                spec = rotary.spec(layer_type)
                scaled_frequencies(spec, None)
        except (TypeError, ValueError) as error:
            return {**facts, "error": str(error)}
        layout = {
            "head_size": spec.head_size,
            "rotary_dim": spec.rotary_dim,
            "base": spec.base,
            "scaling": (spec.rope_scaling or {}).get("rope_type", "default"),
            "pairing": spec.pairing,
            "sections": spec.sections and list(spec.sections),
            "section_layout": spec.sections and spec.section_layout,
        }
        facts.update(layout if layer_type is None else {layer_type: layout})
    return facts


def _length(config: EngineConfig) -> dict[str, Any]:
    limit = length_limit(config.model_config)
    return {
        "max_model_len": config.model_config.max_model_len,
        "stated_limit": limit.tokens if limit.binding else None,
        "stated_by": limit.reason if limit.binding else None,
    }


def _pages(config: EngineConfig) -> dict[str, Any] | None:
    if (pages := page_sizes(config)) is None:
        return None
    return {
        "block_size": pages.block_size,
        "mamba_block_size": config.cache_config.mamba_block_size,
        "mamba_states": [f"{state.dtype} {list(state.shape)}" for state in state_shapes(config)],
        "attention_bytes_per_token": pages.attention_bytes_per_token,
        "attention_page_bytes": pages.attention_page_bytes,
        "mamba_page_bytes": pages.mamba_page_bytes,
        "padding_bytes": pages.padding_bytes,
        "padding_percent": round(pages.padding_percent, 2),
    }


# The report, in order. A section gives a dict of facts, a list, or None if it does not apply to the model.
SECTIONS: dict[str, Callable[[EngineConfig], Any]] = {
    "model": _model,
    "changes": lambda config: [dataclasses.asdict(change) for change in config.changes],
    "rotary": _rotary,
    "length": _length,
    "pages": _pages,
    "warnings": lambda config: config.warnings,
}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for name, section in report.items():
        if section is None or (name == "warnings" and not section):
            continue
        yield name.capitalize()
        if isinstance(section, dict):
            yield from (f"  {key.replace('_', ' '):26} {_fact(value)}" for key, value in section.items())
        elif name == "changes" and section:
            for change in section:
                yield f"  {change['field']}: {_value(change['old'])} -> {_value(change['new'])}"
                yield f"      {change['reason']} [{change['rule']}]"
        else:
            yield from (f"  {_fact(item)}" for item in section or [None])


def _fact(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value) or None
    return "none" if value is None else value if isinstance(value, str) else _value(value)


def _value(value: Any) -> str:
    if isinstance(value, list) and len(value) > 12:
        return f"{_value(value[:4])[:-1]}, ..., {_value(value[-1])}] ({len(value)} items)"
    return json.dumps(value, ensure_ascii=False)


def _strict(value: Any) -> Any:
    """JSON has no Infinity or NaN, so they are written as transformers writes them."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return {"__float__": json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value
