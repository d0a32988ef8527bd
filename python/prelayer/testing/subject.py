"""Calls a `get_rope_index`-shaped function with the arguments that it names, and no model."""

import functools
import importlib
import inspect
import itertools
import runpy
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from prelayer._checks import show
from prelayer.config.reader import read_config
from prelayer.positions.inputs.processor import IMAGE_GRID_KEYS, SECONDS_NAMES, VIDEO_GRID_KEYS
from prelayer.positions.rules import rule_of
from prelayer.testing.cases import Case
from prelayer.testing.prompts import Part
from prelayer.testing.stand_ins import config_of, processor_of
from prelayer.testing.writers import kinds_of, synthetic, with_token_ids

DEFAULT_MODEL_TYPE = "qwen2_5_vl"
_NEEDS = {
    "image": IMAGE_GRID_KEYS,
    "video": VIDEO_GRID_KEYS,
    "audio": ("audio_seqlens",),
    "target": ("image_grid_thw",),
}
_BY_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids")
_INPUTS = {*_BY_TOKEN, "use_audio_in_video", "images_per_sample"}.union(SECONDS_NAMES, *_NEEDS.values())


class Subject:
    """The function under test, and what it can be asked."""

    def __init__(self, function: Callable[..., Any] | str, config: Any) -> None:
        found, owner = _imported(function) if isinstance(function, str) else (function, None)
        if not callable(found):
            raise TypeError(f"function must be callable, got {show(found)}")
        self._function: Callable[..., Any] = found
        parameters = inspect.signature(self._function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        owner = owner or _owner(self._function)
        if config is None:
            config = getattr(getattr(self._function, "__self__", None), "config", None)
        if config is None:
            config = {"model_type": getattr(getattr(owner, "config_class", None), "model_type", DEFAULT_MODEL_TYPE)}
        self.fields = with_token_ids(read_config(config))
        model = rule_of(self.fields, False)
        if model is None:
            raise ValueError(
                f"config is of a model with 1-D positions ({self.fields.get('model_type')}): nothing to check"
            )
        self.model = model

        settings = config_of(model)
        self._fixed: dict[str, Any] = {}
        for name, parameter in named.items():
            if name == "self":
                self._fixed[name] = instance = object.__new__(owner) if owner else SimpleNamespace()
                vars(instance).update(config=settings, spatial_merge_size=model.merge)
            elif name == "config":
                self._fixed[name] = settings
            elif name == "processor" and parameter.default in (parameter.empty, None):
                self._fixed[name] = processor_of(model)
            elif name in _INPUTS:
                if parameter.default is parameter.empty:
                    self._fixed[name] = None
            elif (value := model.get(name)) is not None:
                self._fixed[name] = value
            elif parameter.default is parameter.empty:
                raise TypeError(
                    f"the function needs {name!r}, which is neither an argument of get_rope_index nor a field of the "
                    "config: wrap it in a function that supplies it"
                )
        self._positional = [name for name, p in named.items() if p.kind == p.POSITIONAL_ONLY and name in {*self._fixed}]
        self._named = set(named)
        # transformers' own functions end in **kwargs, and drop what lands there.
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        if not self._takes_all and "input_ids" not in named:
            raise TypeError(f"the function must take input_ids, but takes ({', '.join(named)})")
        self.kinds = [kind for kind in kinds_of(model) if self.takes(*_NEEDS[kind])]
        if not self.kinds:
            raise TypeError(f"the function takes no grid, such as image_grid_thw, but only ({', '.join(named)})")
        self.is_batched = True
        self._find_batching()

    def _find_batching(self) -> None:
        """Only a call tells whether it wants [batch, n] or [n]. One that fails every way is not being called right."""
        cases = [Case(((part,),)) for part in (Part(self.kinds[0], grid=(1, 2, 3)), Part("text", 3))]
        errors: list[Exception] = []
        answers: list[bool] = []
        for case, self.is_batched in itertools.product(cases, (True, False)):
            (inputs,) = self.calls(case)
            try:
                result = self(inputs)
            except Exception as error:
                errors.append(error)
                continue
            answers.append(self.is_batched)
            positions = result[0] if isinstance(result, tuple) and result else result
            if getattr(positions, "shape", ())[1:] == inputs["input_ids"].shape:
                return
        if not answers:
            raise TypeError(
                f"the function cannot be checked: it fails on every plain prompt of {self.model.model_type}, batched "
                f"or not, first with {type(errors[0]).__name__}: {errors[0]}. Give its model's config, or wrap it in a "
                "function that supplies what it needs"
            ) from errors[0]
        self.is_batched = any(answers)

    def calls(self, case: Case) -> list[dict[str, Any]]:
        """The inputs of each call that a case takes: one for the batch, or one for each of its padded rows."""
        inputs = synthetic(self.model, case.rows).inputs(case.pad_left)
        if self.is_batched:
            return [inputs]
        return [synthetic(self.model, [row]).inputs(case.pad_left, inputs["input_ids"].size(1)) for row in case.rows]

    def takes(self, *names: str) -> bool:
        return self._takes_all or not self._named.isdisjoint(names)

    @property
    def untried(self) -> list[str]:
        """What the model has but the function takes no argument for, with the argument that it would need."""
        needs = {kind: _NEEDS[kind] for kind in kinds_of(self.model)} | {"padding": ("attention_mask",)}
        if "video" in self.kinds and self.model.family.video == "timed":
            needs["intervals"] = SECONDS_NAMES
        return [f"{what} ({' or '.join(names)})" for what, names in needs.items() if not self.takes(*names)]

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        given = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
        seconds = next((name for name in SECONDS_NAMES if name in given), None)
        wanted = next((name for name in SECONDS_NAMES if name in self._named), None)
        if seconds and wanted:
            given[wanted] = given.pop(seconds)
        arguments = self._fixed | {name: value for name, value in given.items() if self.takes(name)}
        if not self.is_batched:
            arguments |= {name: arguments[name][0] for name in _BY_TOKEN if arguments.get(name) is not None}
        result = self._function(*[arguments.pop(name) for name in self._positional], **arguments)
        return result if self.is_batched else _batched(result)


def _batched(result: Any) -> Any:
    if isinstance(result, tuple) and len(result) == 2:
        return _batched(result[0]), result[1]
    return result[:, None] if getattr(result, "ndim", 0) == 2 else result


def _imported(name: str) -> tuple[Any, type | None]:
    """The function that "module:function", "module:Class.method" or "file.py:function" names, and its class."""
    source, _, path = name.rpartition(":")
    if not source or not path:
        raise ValueError(f"function must be written MODULE:FUNCTION, got {show(name)}")
    try:
        found: Any = (
            SimpleNamespace(**runpy.run_path(source)) if source.endswith(".py") else importlib.import_module(source)
        )
    except Exception as error:
        raise ImportError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise ValueError(f"{source} has no {path}")
        parent, found = found, getattr(found, attribute)
    return found, parent if isinstance(parent, type) else None


def _owner(function: Any) -> type | None:
    module = sys.modules.get(getattr(function, "__module__", ""))
    path = getattr(function, "__qualname__", "").split(".")[:-1]
    owner = functools.reduce(lambda parent, name: getattr(parent, name, None), path, module)
    return owner if isinstance(owner, type) else None
