"""Works out which modules of a model change and how, or why it is refused. Nothing is changed here."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import transformers
from torch import nn

from prelayer.patching import (
    angles,
    classes,
    columns,
    flow,
    internals,
    media,
    media_probe,
    rotation,
    tower,
)
from prelayer.patching.pairing import LIGER_FORMS, Form, Site, form_of, pairing_of, rotations
from prelayer.registry.table import MODEL_INFO, UNKNOWN

_TOWER = "a part of the vision tower stays as it is"


class Plan:
    def __init__(self, model: Any, max_model_len: int | None) -> None:
        self.moves: dict[nn.Module, type] = {}
        self.embeddings: dict[nn.Module, angles.Measured] = {}
        self.flows: dict[nn.Module, rotation.Flow] = {}  # of every attention that changes
        self.warnings: list[str] = []
        self._problems: list[str] = []  # why a part of the language model stays as it is
        self._probed: dict[Any, rotation.Flow | ValueError | None] = {}
        modules = list(model.modules())
        self._rotations = {cls: rotations(cls) for cls in dict.fromkeys(map(classes.own_class, modules))}
        forms = {form.site: form for cls in self._rotations for form in self._forms(cls)}
        for module in modules:
            self._add_embedding(module, list(forms.values()), max_model_len)
        fitting = {site for each in self.embeddings.values() for found in each.pairings.values() for site in found}
        for module in modules:
            if self._rotations[classes.own_class(module)]:
                self._add_attention(module, fitting)
        if all(map(self._is_of_tower, self.flows)):
            self._refuse_or_warn(model)
        self._add_towers(modules)
        self._add_merger(model.base_model)
        self.moves.setdefault(model, classes.subclass(classes.own_class(model), classes.no_overrides))

    def _forms(self, cls: type) -> list[Form]:
        return [form for function in self._rotations[cls].values() if (form := form_of(function))]

    def _is_of_tower(self, attention: nn.Module) -> bool:
        return tower.ROTATION in self._rotations[classes.own_class(attention)]

    @contextmanager
    def _optional(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.warnings.append(f"{consequence}: {error}")

    def _add_embedding(self, module: nn.Module, forms: list[Form], length: int | None) -> None:
        try:
            measured = {kind: columns.measure(module, kind) for kind in columns.layer_types(module)}
        except (ValueError, RuntimeError, TypeError, AttributeError, KeyError) as error:
            self._problems.append(f"its {type(module).__name__} is unlike ours: {error}")
            return
        of_tower = any(each.of_tower for each in measured.values())
        forms = [form for form in forms if form.of_tower == of_tower]
        if not any(pairing_of(form, each) for form in forms for each in measured.values()):
            if measured and not of_tower:
                names = " or ".join(sorted({form.site[1] for form in forms}))
                self._problems.append(
                    f"our op cannot give what {names} does with its {type(module).__name__}"
                    if forms
                    else "the forward of its attention names no rotation function: other code may have replaced it"
                )
            return
        forms += [form for form in LIGER_FORMS.values() if form.of_tower == of_tower]  # it may be applied later
        pairings = {
            kind: {form.site: pairing for form in forms if (pairing := pairing_of(form, each))}
            for kind, each in measured.items()
        }
        with self._optional(_TOWER) if of_tower else nullcontext():
            self.moves[module] = _class_for(module, angles.overrides)
            fixed = None if length is None else angles.fixed_at(module, measured, length)
            self.embeddings[module] = angles.Measured(measured, pairings, angles.sections_of(module), fixed)

    def _add_attention(self, module: nn.Module, fitting: set[Site]) -> None:
        fits = any(form.site in fitting for form in self._forms(classes.own_class(module)))
        if self._is_of_tower(module):
            with self._optional(_TOWER):
                if not fits:
                    raise ValueError(f"our op cannot give the rotation of its {type(module).__name__}")
                cls = _class_for(module, tower.attention_overrides)
                if (found := self._flow(module, cls)) is None:
                    raise ValueError(f"its {type(module).__name__} cannot be probed")
                self._take(module, cls, found)
        elif fits:
            cls = _class_for(module, rotation.overrides)
            try:
                # Each call's tables and shapes are checked, so one that cannot be probed only keeps its norms.
                self._take(module, cls, self._flow(module, cls) or rotation.Flow())
            except ValueError as error:
                self._problems.insert(0, str(error))
                self.warnings.append(f"an attention stays as it is: {error}")

    def _flow(self, attention: nn.Module, cls: type) -> rotation.Flow | None:
        if (likeness := flow.likeness(attention)) not in self._probed:
            try:
                self._probed[likeness] = flow.flow_of(attention, cls, self.embeddings, self._is_of_tower(attention))
            except ValueError as error:
                self._probed[likeness] = error
        if isinstance(found := self._probed[likeness], ValueError):
            raise found
        return found

    def _take(self, attention: nn.Module, cls: type, found: rotation.Flow) -> None:
        self.moves[attention], self.flows[attention] = cls, found
        for norm in (getattr(attention, name) for name in found.norms):
            self.moves[norm] = classes.subclass(classes.own_class(norm), rotation.norm_overrides)

    def _refuse_or_warn(self, model: Any) -> None:
        """No attention of the language model is ours."""
        for cls, functions in self._rotations.items():
            for name, function in functions.items():
                if name != tower.ROTATION and classes.is_stock(cls) and form_of(function) is None:
                    self.warnings.append(
                        f"other code has replaced {cls.__module__}.{name} or a helper of it, so it stays"
                    )
                    return
        reason = next(
            iter(self._problems), "it has no rotary embedding with an inv_freq, or no attention that uses one"
        )
        raise ValueError(
            f"patch cannot take this {type(model).__name__}, of model_type {model.config.model_type!r}: {reason}"
        )

    def _add_towers(self, modules: list[nn.Module]) -> None:
        """A tower is the smallest whole model around such attention."""
        whole = [set(module.modules()) for module in modules if isinstance(module, transformers.PreTrainedModel)]
        for first in {classes.own_class(each): each for each in self.flows if self._is_of_tower(each)}.values():
            for module in min((parts for parts in whole if first in parts), key=len):
                with self._optional(_TOWER):
                    if tower.may_be_matmul(module):
                        self.moves[module] = _class_for(module, tower.convolution_overrides)
                    elif hasattr(module, tower.REORDER):
                        tower.check_reorder(module)
                        self.moves[module] = _class_for(module, tower.reorder_overrides)

    def _add_merger(self, core: Any) -> None:
        """`core` is the module that puts media among the text."""
        if not MODEL_INFO.get(core.config.model_type, UNKNOWN).tower or not hasattr(core, "language_model"):
            return
        decoder = core.language_model
        has_deepstack = hasattr(decoder, internals.ADD_DEEPSTACK)
        overrides = media.deepstack_overrides if has_deepstack else media.language_model_overrides
        with self._optional("the model's own code places and merges its media"):
            moves = {core: _class_for(core, media.model_overrides), decoder: _class_for(decoder, overrides)}
            media_probe.check(core)
            self.moves |= moves


def _class_for(module: nn.Module, overrides: classes.Overrides) -> type:
    base = classes.own_class(module)
    if not classes.is_stock(base) and not tower.may_be_matmul(module):
        raise ValueError(
            f"model has a {base.__name__} from {base.__module__}, but patch knows only transformers' own classes: "
            "call it before other code changes the model"
        )
    cls = classes.subclass(base, overrides)
    classes.check_movable(module, cls)
    return cls
