"""A patched model under Liger, applied before or after.

Liger's kernels need a GPU. On a CPU its own code changes the model, and plain torch stands in for the kernels.
"""

import collections
import copy
import importlib
import inspect
import os
import subprocess
import sys

import pytest
import torch
from liger_kernel import transformers as liger
from liger_kernel.transformers import geglu, rms_norm, rope, swiglu
from prelayer.integrations.transformers import patch, unpatch
from prelayer.patching.foreign import LIGER_ROTATIONS
from support.causal_models import tiny_causal
from support.patching import Ops, assert_close, gradients, snapshot
from tiny_models import tiny_model, tiny_prompt
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("full_float32")


def _norm(x, weight, eps, offset, *_):
    """Without `mean`, by which the test knows a norm of transformers."""
    return x * (x.square().sum(-1, keepdim=True) / len(weight) + eps).rsqrt() * (offset + weight)


def keep_globals(monkeypatch, model):
    """Those of its modeling file, which Liger replaces, are put back after the test."""
    home = inspect.getmodule(type(model))
    for name, value in vars(home).items():
        if not name.startswith("__"):
            monkeypatch.setattr(home, name, value)


@pytest.fixture
def calls(monkeypatch, device):
    """Counts those of Liger's kernels."""
    counts = collections.Counter()

    def count(owner, name, kind, on_cpu):
        function = on_cpu if device.type == "cpu" else getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: counts.update([kind]) or function(*args, **kwargs))

    count(rms_norm.LigerRMSNormFunction, "apply", "norm", _norm)
    count(swiglu.LigerSiLUMulFunction, "apply", "mlp", lambda gate, up, *_: functional.silu(gate) * up)
    count(geglu.LigerGELUMulFunction, "apply", "mlp", lambda gate, up: functional.gelu(gate, approximate="tanh") * up)
    count(rope, "dispatch", "rotation", None)
    return counts


@pytest.mark.parametrize("order", ["patch first", "Liger first", "Liger before the model is built"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3_text", "qwen3_vl"])
def test_it_keeps_its_norms_and_mlps_while_ours_norms_and_rotates_q_and_k(
    monkeypatch, device, calls, model_type, order
):
    has_media = model_type == "qwen3_vl"
    plain = (tiny_model if has_media else tiny_causal)(model_type).to(device)
    model, inputs = copy.deepcopy(plain), tiny_prompt(plain, 4, *[(1, 2, 2)] * has_media, 3)
    logits, grads = plain(**inputs).logits, gradients(plain, inputs)
    keep_globals(monkeypatch, plain)
    apply = getattr(liger, f"apply_liger_kernel_to_{model_type}")

    if order == "patch first":
        apply(model=patch(model), fused_linear_cross_entropy=False)
    else:
        apply(model=model if order == "Liger first" else None, fused_linear_cross_entropy=False)
        if order != "Liger first":
            model = type(plain)(plain.config).to(device).eval()
            model.load_state_dict(plain.state_dict())
        before = snapshot(model)
        assert snapshot(unpatch(patch(model))) == before
        patch(model)

    names = [name for name, _ in model.get_decoder().named_modules()]
    layers = len(model.get_decoder().layers)
    norms = sum(name.endswith(("layernorm", "norm")) and not name.endswith(("q_norm", "k_norm")) for name in names)
    with torch.no_grad(), Ops() as ops:
        assert_close(model(**inputs).logits, logits)
    assert ops.rotations == layers + 2 * has_media
    assert "mean" not in ops.names
    assert calls == collections.Counter(norm=norms, mlp=layers * (not has_media))
    assert_close(gradients(model, inputs), grads)
    assert not calls["rotation"]


@pytest.mark.parametrize("model_type, name", [("gpt_oss", "gpt_oss"), ("llama4_text", "llama4")])
@pytest.mark.parametrize("is_first", [False, True])
@torch.no_grad()
def test_ours_takes_the_place_of_its_other_rotations(monkeypatch, model_type, name, is_first):
    model, ids = tiny_causal(model_type), torch.arange(1, 6)[None]
    expected, without_liger = model(ids).logits, patch(copy.deepcopy(model))
    with Ops() as alone:
        without_liger(ids)
    keep_globals(monkeypatch, model)
    apply = getattr(liger, f"apply_liger_kernel_to_{name}")
    steps = [lambda: apply(fused_linear_cross_entropy=False), lambda: patch(model)]
    for step in steps if is_first else reversed(steps):
        step()
    with Ops() as ops:
        assert_close(model(ids).logits, expected)
    assert ops.rotations == alone.rotations > 0


def assert_rotations_are_ligers(device):
    shapes = {
        "liger_rotary_pos_emb": [((2, 3, 5, 16), (2, 5, 8), 2), ((2, 3, 5, 16), (1, 5, 4), 2)],
        "liger_rotary_pos_emb_gpt_oss": [((2, 3, 5, 16), (2, 5, 8), 1)],
        "liger_rotary_pos_emb_vision": [((5, 3, 16), (5, 8), 2)],
    }
    shapes["liger_llama4_text_rotary_pos_emb"] = [((2, 5, 3, 16), (1, 5, 8), 1)]
    for (home, name), ours in LIGER_ROTATIONS.items():
        for heads, table, repeats in shapes[name]:
            q, k = torch.randn(2, *heads, device=device)
            tables = torch.randn(2, *table, device=device).tile(repeats)
            tables = [torch.complex(*tables)] if "llama4" in name else tables
            theirs = getattr(importlib.import_module(home), name)
            assert_close(ours(q, k, *tables), theirs(q.clone(), k.clone(), *tables))


def test_the_probes_stand_ins_give_what_its_rotations_do(device):
    if device.type == "cuda":
        assert_rotations_are_ligers(device)
        return
    paths = os.pathsep.join(sys.path)
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": paths}  # before Triton is imported
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    assert_rotations_are_ligers("cpu")
