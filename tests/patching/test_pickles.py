"""A patched model, pickled whole."""

import copy
import importlib
import io
import pickle

import peft
import pytest
import torch
from prelayer.integrations import transformers as public
from prelayer.integrations.transformers import is_patched, patch
from prelayer.patching import angles, classes
from support.patching import Ops, assert_close, pair
from tiny_models import tiny_model, tiny_prompt


class _Recorder(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        self.names.add((module, name))
        return super().find_class(module, name)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@torch.no_grad()
def test_it_names_only_public_things_and_opens_patched(model_type, is_wrapped):
    model = tiny_model(model_type)
    inputs = tiny_prompt(model, 3, *[(1, 2, 2)] * model_type.endswith("vl"), 3)
    model = patch(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if is_wrapped else model)
    recorder = _Recorder(data := pickle.dumps(model))
    loaded, runs = recorder.load(), []
    assert {name for name in recorder.names if "prelayer" in name[0]} == {(public.__name__, "repatch")}
    assert "repatch" in public.__all__
    assert data.count(b"prelayer") == 1
    for each in (model, loaded):
        with Ops() as ops:
            runs.append((each(**inputs).logits, ops.names))
    assert torch.equal(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


@torch.no_grad()
def test_torch_save_keeps_the_fixed_length(tmp_path):
    plain = tiny_model("llama", rope_type="dynamic", factor=4.0)
    model, ids = patch(copy.deepcopy(plain), max_model_len=50_000), torch.arange(1, 30)[None]
    torch.save(model, tmp_path / "model.pt")
    logits = torch.load(tmp_path / "model.pt", weights_only=False)(ids).logits
    assert torch.equal(logits, model(ids).logits)
    assert not torch.allclose(logits, plain(ids).logits, atol=1e-2)


@torch.no_grad()
def test_a_part_is_pickled_plain_and_copied_patched():
    plain, patched = pair("qwen3_vl")
    inputs, data = tiny_prompt(plain, 3, (1, 2, 2), 3), pickle.dumps(patched.model)
    assert b"prelayer" not in data
    expected = plain.model(**inputs).last_hidden_state
    assert torch.equal(pickle.loads(data)(**inputs).last_hidden_state, expected)
    for twin in (copy.copy(patched.model), copy.deepcopy(patched.model)):
        with Ops() as ops:
            assert_close(twin(**inputs).last_hidden_state, expected)
        assert ops.rotations == 4


@torch.no_grad()
def test_it_opens_unpatched_where_patch_would_refuse(monkeypatch):
    plain, patched = pair("llama")
    data, cls, ids = pickle.dumps(patched), type(plain.model.layers[0].self_attn), torch.arange(1, 8)[None]
    own = cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: own(*args, **kwargs))
    with pytest.warns(UserWarning, match="loaded unpatched.*'llama'"):
        loaded = pickle.loads(data)
    assert not is_patched(loaded)
    assert torch.equal(loaded(ids).logits, plain(ids).logits)


@torch.no_grad()
def test_an_older_pickle_that_is_saved_again_loses_nothing():
    model, ids = (
        patch(tiny_model("llama", rope_type="dynamic", factor=4.0), max_model_len=50_000),
        torch.arange(1, 30)[None],
    )
    expected, embedding = model(ids).logits, model.model.rotary_emb
    older = classes._blank(classes.own_class(embedding), angles.overrides)  # as such a pickle makes it
    older.__setstate__(embedding.__getstate__())
    model.model.rotary_emb = older
    classes.restore(model)  # which no older pickle changes
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_the_names_in_older_pickles_are_still_there():
    names = {
        "angles": "Measured overrides",
        "classes": "_blank",
        "columns": "Columns",
        "media": "deepstack_overrides merge_hook model_overrides",
        "pairing": "Pairing",
        "rotation": "Flow norm_overrides overrides",
        "tower": "attention_overrides convolution_overrides reorder_overrides",
    }
    for file, listed in names.items():
        assert set(listed.split()) <= vars(importlib.import_module(f"{public.__name__}.patching.{file}")).keys()
