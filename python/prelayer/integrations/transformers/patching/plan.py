"""Works out which modules of a model change and how, or why it is refused. Nothing is changed here."""

import warnings
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from prelayer.integrations.transformers import internals
from prelayer.integrations.transformers.patching import angles, classes, columns, media, rotation, tower
from prelayer.integrations.transformers.patching.pairing import form_of, pairing_of, rotations
from prelayer.models.table import ROWS, UNKNOWN


class Plan:
    def __init__(self, model: Any, max_model_len: int | None) -> None:
        self.moves: dict[nn.Module, type] = {}
        self.embeddings: dict[nn.Module, angles.Measured] = {}
        self.attentions: list[nn.Module] = []
        self.merger: Any = None  # the module that puts media among the text
        modules = list(model.modules())
        named = {cls: rotations(cls) for cls in set(map(classes.own_class, modules))}
        sites = {cls: {(cls.__module__, name): f for name, f in found.items()} for cls, found in named.items() if found}
        functions = {site: function for found in sites.values() for site, function in found.items()}
        problems = [problem for module in modules for problem in self._add_embedding(module, functions, max_model_len)]
        fitting = {site for each in self.embeddings.values() for found in each.pairings.values() for site in found}

        for module in modules:
            if fitting & sites.get(cls := classes.own_class(module), {}).keys():
                if tower.ROTATION not in named[cls]:
                    self.add(module, rotation.overrides)
                elif not self.offer(module, tower.attention_overrides):
                    continue
                self.attentions.append(module)
        if all(tower.ROTATION in named[classes.own_class(module)] for module in self.attentions):
            self._refuse_or_warn(model, functions, problems)
        self._add_towers(modules, {cls for cls, found in named.items() if tower.ROTATION in found})
        self._add_merger(model.base_model)

    def add(self, module: nn.Module, overrides: classes.Overrides) -> None:
        base = classes.own_class(module)
        if not classes.is_stock(base) and not tower.may_be_product(module):
            raise ValueError(
                f"model has a {base.__name__} from {base.__module__}, but patch knows only transformers' own classes: "
                "call it before other code changes the model"
            )
        cls = classes.subclass(base, overrides)
        classes.check_movable(module, *(name for name, value in vars(cls).items() if callable(value)))
        self.moves[module] = cls

    def offer(self, module: nn.Module, overrides: classes.Overrides) -> bool:
        """For a part of a tower, which other code may have taken over."""
        try:
            self.add(module, overrides)
        except ValueError as error:
            warnings.warn(f"a part of the vision tower stays as it is: {error}", stacklevel=4)
        return module in self.moves

    def _add_embedding(self, module: nn.Module, functions: dict[angles.Site, Any], length: int | None) -> Iterator[str]:
        """Yields why it stays as it is."""
        try:
            measured = {kind: columns.measure(module, kind) for kind in columns.layer_types(module)}
        except (ValueError, RuntimeError, TypeError, AttributeError, KeyError) as error:
            yield f"its {type(module).__name__} is unlike ours: {error}"
            return
        of_tower = any(each.of_tower for each in measured.values())
        functions = {site: function for site, function in functions.items() if (site[1] == tower.ROTATION) == of_tower}
        pairings = {
            kind: {site: pairing for site, function in functions.items() if (pairing := pairing_of(function, each))}
            for kind, each in measured.items()
        }
        if any(pairings.values()):
            (self.offer if of_tower else self.add)(module, angles.overrides)
        elif of_tower:
            return
        elif measured and functions:
            names = " or ".join(sorted({name for _, name in functions}))
            yield f"our op cannot give what {names} does with its {type(module).__name__}"
        elif measured:
            yield "the forward of its attention names no rotation function: other code may have replaced it"
        if module in self.moves:
            fixed = None if length is None else angles.fixed_at(module, measured, length)
            self.embeddings[module] = angles.Measured(measured, pairings, angles.sections_of(module), fixed)

    def _refuse_or_warn(self, model: Any, functions: dict[angles.Site, Any], problems: list[str]) -> None:
        """No attention of the language model is ours."""
        for (home, name), function in functions.items():
            if name != tower.ROTATION and home.startswith(classes.STOCK) and form_of(function) is None:
                warnings.warn(f"other code has replaced {home}.{name} or a helper of it, so it stays", stacklevel=4)
                return
        reason = (
            problems[0] if problems else "it has no rotary embedding with an inv_freq, or no attention that uses one"
        )
        raise ValueError(
            f"patch cannot take this {type(model).__name__}, of model_type {model.config.model_type!r}: {reason}"
        )

    def _add_towers(self, modules: list[nn.Module], attention_classes: set[type]) -> None:
        """A tower is the smallest whole model around such attention."""
        whole = [set(module.modules()) for module in modules if isinstance(module, transformers.PreTrainedModel)]
        firsts = {classes.own_class(module): module for module in self.attentions}
        for first in (module for cls, module in firsts.items() if cls in attention_classes):
            for module in min((parts for parts in whole if first in parts), key=len):
                if tower.may_be_product(module):
                    self.offer(module, tower.convolution_overrides)
                elif hasattr(module, tower.REORDER):
                    self.offer(module, tower.reorder_overrides)

    def _add_merger(self, core: Any) -> None:
        if ROWS.get(core.config.model_type, UNKNOWN).tower and hasattr(core, "language_model"):
            self.merger = core
            self.add(core, media.model_overrides)
            if hasattr(core.language_model, internals.ADD_DEEPSTACK):
                self.add(core.language_model, media.deepstack_overrides)
