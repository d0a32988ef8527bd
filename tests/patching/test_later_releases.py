"""`patch` goes by its probes. Each test edits transformers' own source, as a later release might."""

import copy
import inspect
import textwrap

import pytest
import torch
import transformers
from prelayer.integrations.transformers import is_patched, patch
from support.patching import Ops, assert_close, gradients, snapshot
from tiny_models import tiny_model, tiny_prompt


@pytest.fixture
def edit(monkeypatch):
    def apply(module, name, old, new):
        """The method keeps its module, and so passes for transformers' own. It loses its decorators."""
        own = inspect.unwrap(getattr(type(module), name))
        source = textwrap.dedent(inspect.getsource(own))
        assert old in source
        made = {}
        exec(source[source.index("def ") :].replace(old, new), own.__globals__, made)
        monkeypatch.setattr(type(module), name, made[name])

    return apply


def assert_same(patched, plain, inputs):
    with torch.no_grad(), Ops() as ops:
        logits = patched(**inputs).logits
    assert_close(logits, plain(**inputs).logits)
    assert_close(gradients(patched, inputs), gradients(plain, inputs))
    return ops


def test_the_number_of_the_release_does_not_matter(monkeypatch):
    monkeypatch.setattr(transformers, "__version__", "6.3.0")
    plain = tiny_model("qwen3_vl")
    assert assert_same(patch(copy.deepcopy(plain)), plain, tiny_prompt(plain, 2, (1, 2, 2), 3)).rotations == 4


def test_a_tower_whose_loop_does_more_than_its_one_call_keeps_its_code(edit):
    plain = tiny_model("qwen3_vl")
    edit(
        plain.model.visual.blocks[0].attn,
        "forward",
        "torch.cat(attn_outputs, dim=1)",
        "torch.cat(attn_outputs[::-1], 1)",
    )
    with pytest.warns(UserWarning, match="tower stays.*Qwen3VLVisionAttention gives another result"):
        patched = patch(copy.deepcopy(plain))
    assert assert_same(patched, plain, tiny_prompt(plain, 2, (1, 2, 2), 1, (1, 2, 3), 3)).rotations == 2


def test_a_tower_that_changes_what_it_reorders_keeps_that_code(edit):
    plain = tiny_model("qwen2_5_vl")
    edit(plain.model.visual, "permute_input_for_window_attn", "return input_tensor", "return input_tensor.abs()")
    with pytest.warns(UserWarning, match="tower stays.*does more than to move rows"):
        patched = patch(copy.deepcopy(plain))
    assert assert_same(patched, plain, tiny_prompt(plain, 2, (1, 3, 3), 3)).rotations == 2


MEDIA = {
    "positions": ("get_vision_position_ids", "vision_position_ids[0] += start_position", "vision_position_ids[0] += 0"),
    "merge": ("forward", "masked_scatter(video_mask, video_embeds)", "masked_scatter(video_mask, 2 * video_embeds)"),
    "deepstack": ("_deepstack_process", "+ visual_embeds", "- visual_embeds"),
}


@pytest.mark.parametrize("part", MEDIA)
def test_a_model_that_treats_media_otherwise_keeps_that_code(edit, part):
    plain = tiny_model("qwen3_vl")
    edit(plain.get_decoder() if part == "deepstack" else plain.model, *MEDIA[part])
    with pytest.warns(UserWarning, match="own code places and merges its media.*otherwise"):
        patched = patch(copy.deepcopy(plain))
    ops = assert_same(patched, plain, tiny_prompt(plain, 2, (1, 2, 2), 1, (2, 2, 2), 3))
    assert ops.rotations == 6
    assert "merge_embeds" not in ops.names


def test_a_norm_that_is_no_rms_norm_runs_by_itself(edit):
    plain = tiny_model("qwen3")
    edit(
        plain.model.norm,
        "forward",
        "hidden_states.pow(2).mean(-1, keepdim=True)",
        "hidden_states.var(-1, keepdim=True)",
    )
    ops = assert_same(patch(copy.deepcopy(plain)), plain, tiny_prompt(plain, 9))
    assert (ops.rotations, ops.names.count("var")) == (2, 9)


def test_an_embedding_that_our_op_cannot_follow_is_refused(edit):
    model = tiny_model("llama")
    edit(model.model.rotary_emb, "forward", "emb.cos()", "(emb + 0.1).cos()")
    before = snapshot(model)
    with pytest.raises(ValueError, match="'llama'.*LlamaRotaryEmbedding"):
        patch(model)
    assert not is_patched(model)
    assert snapshot(model) == before
