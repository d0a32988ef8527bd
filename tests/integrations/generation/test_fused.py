"""Fused norms and activations against their definitions, and the blocks that get them."""

import copy
import importlib
import os
import subprocess
import sys
import types

import pytest
import torch
import transformers
from prelayer.integrations.serving import generate
from prelayer.integrations.transformers.generation import fused, tuning
from prelayer.integrations.transformers.generation.blocks import faster_forward
from support import DTYPES
from support.causal_models import CAUSAL_TYPES, tiny_causal
from support.generation import alone, tokens_of
from support.vision_models import vision_model, vision_request
from torch import nn
from torch.nn import functional

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def assert_rounded(got, exact, times=1):
    torch.testing.assert_close(got.double(), exact, rtol=times * torch.finfo(got.dtype).eps / 2 + 1e-5, atol=1e-5)


def check_kernels(device, dtype, width):
    x, up = (torch.randn(2, 3, 5, width, device=device) * 4 + 2).to(dtype).unbind()
    x[0, 0] = 0
    weight, bias = torch.randn(2, width, device=device).to(dtype).unbind()
    exact = x.double(), [width], weight.double()
    assert_rounded(fused.norm(x, weight, None, 0.3), functional.rms_norm(*exact, 0.3))
    assert_rounded(fused.norm(x, weight, bias, 0.3), functional.layer_norm(*exact, bias.double(), 0.3))
    x[0, 1, :2] = torch.tensor([-1000, 1000])
    assert_rounded(fused.silu_times(x, up), functional.silu(x.double()) * up.double(), times=2)


@pytest.fixture
def launches(monkeypatch):
    """Tensors of any size are fused. Gathers the kernels that run."""
    module = importlib.import_module("prelayer.integrations.transformers.generation.fused_kernels")
    monkeypatch.setattr(fused, "_pays", lambda x: True)
    names = set()
    for owner, name in ((module, "norm"), (module, "silu_times"), (fused, "cuda_linear_gelu")):
        own = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, own=own, name=name: (names.add(name), own(*args))[1])
    return names


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 1152, 2**14])
def test_kernels(dtype, width, launches):
    check_kernels("cuda", dtype, width)


@pytest.mark.gpu
def test_tensors_of_over_2_to_the_31_elements():
    x = torch.empty(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda")
    last = x[-3:].normal_().double()
    assert_rounded(fused.norm(x, x[-1], None, 1e-6)[-3:], functional.rms_norm(last, [4096], last[-1], 1e-6))
    assert_rounded(fused.silu_times(x, x)[-3:], functional.silu(last) * last, times=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("rows, inputs, outputs", [(300, 64, 256), (1, 64, 256), (5, 7, 33)])
def test_a_product_with_gelu_is_as_close_as_the_two_ops(dtype, rows, inputs, outputs):
    x, weight, bias = (
        torch.randn(shape, device="cuda").to(dtype) for shape in ((1, rows, inputs), (outputs, inputs), outputs)
    )
    weight /= 4

    def two_ops(dtype):
        return functional.gelu(functional.linear(x.to(dtype), weight.to(dtype), bias.to(dtype)), approximate="tanh")

    ours, theirs = (
        (out - two_ops(torch.float64)).norm() for out in (fused.linear_gelu(x, weight, bias), two_ops(dtype))
    )
    assert ours <= 1.5 * theirs


@pytest.mark.gpu
def test_tensors_that_the_kernels_would_misread_are_left(launches):
    x = torch.randn(8, 8, device="cuda").half()
    assert fused.norm(x.T, x[0], None, 0.1) is None
    assert fused.norm(x, x[0], x[:, 0], 0.1) is None
    assert fused.norm(x, x, x, 0.1) is None
    assert fused.norm(x.double(), x[0].double(), None, 0.1) is None
    assert fused.silu_times(x, x[:1]) is None
    assert fused.silu_times(x, x.float()) is None
    assert fused.linear_gelu(x.float(), x.float(), x[0].float()) is None
    with torch.autocast("cuda"):
        assert fused.norm(x, x[0], x[1], 0.1) is None


def check_job(model, launches):
    requests = [vision_request(model, 2, (1, 2, 2), 3), vision_request(model, 4)]
    answers = tokens_of(generate(model, requests, max_new_tokens=4))
    assert launches == {"norm", "silu_times"}
    assert not any("forward" in vars(module) for module in model.modules())
    assert answers == [alone(model, request, 4) for request in requests]


@pytest.mark.gpu
@pytest.mark.pager
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "smolvlm"])
def test_a_job_answers_as_the_model_does(model_type, launches):
    check_job(vision_model(model_type, "cuda"), launches)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_vl", "smolvlm"])
@torch.no_grad()
def test_in_16_bits_the_tuned_model_is_as_close_to_float32_as_its_own(model_type, launches):
    model = vision_model(model_type, "cuda").bfloat16()
    request = vision_request(model, 2, (1, 4, 4), 30)
    inputs = {
        name: torch.as_tensor(x).cuda() for name, x in {"input_ids": [request.token_ids], **request.media}.items()
    }
    exact, theirs = copy.deepcopy(model).float()(**inputs).logits, model(**inputs).logits
    with tuning.tuned(model, fuses_blocks=True):
        ours = model(**inputs).logits
    assert launches == {"norm", "silu_times", "cuda_linear_gelu"}
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_every_block_that_is_taken_computes_what_its_own_forward_does(monkeypatch):
    """On values large enough to meet a clamp. Plain PyTorch stands in for the kernels."""
    monkeypatch.setattr(fused, "silu_times", lambda gate, up: functional.silu(gate) * up)
    monkeypatch.setattr(fused, "linear_gelu", lambda *x: functional.gelu(functional.linear(*x), approximate="tanh"))
    taken = set()
    for make, model_type in [*((tiny_causal, name) for name in CAUSAL_TYPES), (vision_model, "qwen3_vl")]:
        try:
            model = make(model_type)
        except Exception:  # test_models.py counts the types that cannot be built
            continue
        for block in {type(module): module for module in model.modules()}.values():
            if faster := faster_forward(block):
                first = next(child for child in block.children() if isinstance(child, nn.Linear))
                x = torch.randn(3, first.in_features) * 100
                assert torch.equal(faster(x), block(x)), model_type
                taken.add(type(block).__name__)
    assert {"LlamaMLP", "Qwen2MLP", "Qwen3VLTextMLP", "Qwen3VLVisionMLP"} <= taken


def test_a_block_that_other_code_watches_or_has_changed_keeps_its_forward(monkeypatch):
    config = transformers.LlamaConfig(hidden_size=8, intermediate_size=8, num_attention_heads=1)
    block = transformers.models.llama.modeling_llama.LlamaMLP(config)
    x = torch.randn(2, 8)
    assert torch.equal(faster_forward(block)(x=x), block(x))
    with block.act_fn.register_forward_hook(lambda module, args, out: out + 1):
        assert faster_forward(block) is None
    monkeypatch.setattr(
        type(block), "forward", lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.up_proj(x))
    )
    assert faster_forward(block) is None


@pytest.mark.skipif(not IS_INTERPRETED, reason="runs inside test_the_kernels_under_the_interpreter")
@pytest.mark.pager
def test_interpreted(launches, monkeypatch):
    monkeypatch.setattr(fused, "has_fast_kernels", lambda device: True)
    monkeypatch.setattr(tuning, "kernels", types.SimpleNamespace(has_fast_kernels=lambda device: True))
    for dtype in DTYPES[:2]:
        check_kernels("cpu", dtype, 1100)
    launches.clear()
    check_job(vision_model("qwen3_vl"), launches)


@pytest.mark.skipif(IS_INTERPRETED or torch.cuda.is_available(), reason="the kernels themselves run here")
@pytest.mark.pager
def test_the_kernels_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::test_interpreted"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout[-3000:]
