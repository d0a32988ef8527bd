"""A patched model under the kernels that transformers takes from the Hub. Local layers stand in for those."""

import collections
import copy
import json

import kernels
import pytest
import torch
import transformers
from prelayer.engine.model.loading import load
from prelayer.integrations.serving import Request, generate
from prelayer.integrations.transformers import patch, unpatch
from support.causal_models import tiny_causal
from support.generation import alone, tokens_of
from support.patching import Ops, assert_close, gradients, snapshot
from torch import nn

IDS = torch.arange(1, 8)[None]
CALLS = collections.Counter()


class Norm(nn.Module):
    def forward(self, x):
        CALLS["norm"] += 1
        return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


class Activation(nn.Module):
    def forward(self, x):
        CALLS["activation"] += 1
        return x * x.sigmoid()


class Rotation(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        CALLS["rotation"] += 1
        signs = torch.tensor([-1.0, 1.0]).repeat_interleave(q.size(-1) // 2)
        return tuple(x * cos[:, None] + x.roll(q.size(-1) // 2, -1) * signs * sin[:, None] for x in (q, k))


class Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        if self.layer is None:
            raise ConnectionError("the Hub cannot be reached")
        return self.layer


def hub(norm=Norm, activation=Activation, rotation=Rotation):
    layers = {"RMSNorm": norm, "SiLU": activation, "rotary_pos_emb": rotation}
    return kernels.use_kernel_mapping({name: {"cpu": Repository(layer)} for name, layer in layers.items()})


@pytest.mark.parametrize("order", ["Hub first", "patch first"])
def test_they_keep_their_norms_and_mlps_while_ours_norms_and_rotates_q_and_k(order):
    plain = tiny_causal("qwen3")
    model, layers = copy.deepcopy(plain), plain.config.num_hidden_layers
    with hub():
        if order == "patch first":
            patch(model)
        model.set_use_kernels(True)
        if order == "Hub first":
            before = snapshot(model)
            assert snapshot(unpatch(patch(model))) == before
            patch(model)
        for trains in (False, True, False):  # each change of mode sets the kernels again
            CALLS.clear()
            with torch.set_grad_enabled(trains), Ops() as ops:
                logits = model.train(trains)(IDS).logits
            assert ops.rotations == layers
            assert dict(CALLS) == {"norm": 2 * layers + 1, "activation": layers}
            assert_close(logits, plain(IDS).logits)
        assert_close(*(gradients(each, {"input_ids": IDS}) for each in (model, plain)))

        CALLS.clear()
        unpatch(model)(IDS)
        assert dict(CALLS) == {"norm": 4 * layers + 1, "activation": layers, "rotation": layers}


@torch.no_grad()
def test_a_forward_that_is_set_over_a_hub_kernel_runs():
    models = [tiny_causal("qwen3")]
    models.append(patch(copy.deepcopy(models[0])))
    with hub():
        for model in models:
            model.set_use_kernels(True)
            norm = model.model.layers[0].self_attn.q_norm
            norm.forward = (lambda self, x: 3 * x).__get__(norm)
        assert_close(*(model(IDS).logits for model in models))


def test_generate_serves_such_a_model():
    model, request = tiny_causal("qwen3"), Request(list(range(1, 12)))
    expected = alone(model, request)
    with hub():
        model.set_use_kernels(True)
        assert tokens_of(generate(model, [request], max_new_tokens=6)) == [expected]


def test_our_own_loading_asks_the_hub_for_no_kernels(tmp_path):
    tiny_causal("qwen3").save_pretrained(tmp_path)
    vocabulary = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": vocabulary, "added_tokens": []}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    with hub(None, None, None):
        with pytest.raises(ConnectionError):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        model = load(str(tmp_path), "float32", torch.device("cpu")).model
        assert model.train().eval()(IDS).logits.isfinite().all()
