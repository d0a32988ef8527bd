"""The parts of vLLM's interfaces that the property tests do not reach."""

from types import SimpleNamespace

import pytest
import torch
from prelayer import Layout, PromptEmbedsState, RopeState, SupportsMRoPE, get_rope_state
from support import P_DELTA, FixedModel, P, admit, batch_of, input_batch, new_request

MROPE = SimpleNamespace(uses_mrope=True, mrope_num_dims=4)


def test_get_rope_state(device):
    model = FixedModel(P, P_DELTA)
    assert isinstance(model, SupportsMRoPE)
    assert get_rope_state(SimpleNamespace(uses_mrope=False), object(), 2, 8, 16, device) is None
    state = get_rope_state(
        model_config=MROPE, model=model, max_num_reqs=2, max_num_tokens=8, max_model_len=16, device=device
    )
    assert (state.num_dims, state.max_num_reqs, state.max_num_tokens, state.max_model_len) == (4, 2, 8, 16)
    assert (state.device, state.positions.shape, state.positions.dtype) == (device, (4, 9), torch.int64)
    assert state.get_positions(8).data_ptr() == state.positions.data_ptr()
    assert not state.get_positions(8).is_contiguous()
    with pytest.raises(TypeError, match="model.*SupportsMRoPE.*Linear"):
        get_rope_state(MROPE, torch.nn.Linear(1, 1), 2, 8, 16, device)


@pytest.mark.parametrize("delta", [P_DELTA, 40])
def test_a_model_may_answer_with_a_layout(device, delta):
    state = RopeState(3, 4, 16, 16, device)
    state.init_prefill_positions(
        req_idx=1, model=FixedModel(Layout.from_dense(P), delta), prefill_token_ids=[0] * 10, mm_features=[]
    )
    assert state.read_prefill_positions(req_idx=1, length=10).tolist() == P.tolist()
    assert state.prefill_delta.tolist() == [0, delta, 0, 0]


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda s: admit(s, 4, P, 0), IndexError, "req_idx.*4"),
        (lambda s: admit(s, -1, P, 0), IndexError, "req_idx.*-1"),
        (lambda s: admit(s, 1, P.repeat(1, 2), 0), ValueError, "prefill_token_ids.*20.*max_model_len.*12"),
        (lambda s: admit(s, 1, P[:2], 0), ValueError, r"\[2, 10\].*num_dims is 3"),
        (lambda s: admit(s, 1, P + 0.5, 0), ValueError, r"0\.5.*truncated\(\)"),
        (lambda s: admit(s, 1, P, 2**40), ValueError, "delta.*1099511627776"),
        (lambda s: s.init_prefill_positions(1, FixedModel(P, 0), [0] * 9, []), ValueError, r"\[3, 10\].*9 tokens"),
        (lambda s: s.update_prefill_positions(1, P.repeat(1, 2), 0), ValueError, "positions.*20.*max_model_len"),
        (lambda s: s.update_prefill_positions(1, P[:1], 0), ValueError, r"positions.*\[1, 10\]"),
        (lambda s: s.update_prefill_positions(1, P + 1, None), TypeError, "delta.*None"),
        (lambda s: s.read_prefill_positions(1, 13), ValueError, "length.*13"),
        (lambda s: s.get_positions(17), ValueError, "num_tokens.*17"),
        (lambda s: s.get_positions(-1), ValueError, "num_tokens.*-1"),
        (lambda s: s.get_positions(1.5), TypeError, "num_tokens.*1.5"),
    ],
)
def test_rope_state_refuses_and_changes_nothing(device, call, error, words):
    state = RopeState(3, 4, 16, 12, device)
    admit(state, 1, P, P_DELTA)
    with pytest.raises(error, match=words):
        call(state)
    mapping, starts, computed = batch_of([(1, 0, 11)], device)
    state.prepare_positions(mapping, starts, torch.full_like(computed, 10), computed)
    assert state.get_positions(11).tolist() == [[*axis, 7] for axis in P.tolist()]


@pytest.mark.parametrize(
    "count, prefill_len, words", [(17, 0, "query_start_loc.*max_num_tokens"), (14, 14, "prefill_lens.*max_model_len")]
)
def test_rope_state_keeps_its_limits_in_a_step(device, count, prefill_len, words):
    state = RopeState(3, 4, 16, 12, device)
    mapping, starts, computed = batch_of([(1, 0, count)], device)

    def step():
        state.prepare_positions(mapping, starts, torch.full_like(computed, prefill_len), computed)
        state.check()

    with pytest.raises(IndexError, match=words):
        step()
    assert not state.positions.any()


def test_apply_reads_only_the_first_num_reqs_requests(device):
    state, rows = PromptEmbedsState(max_num_reqs=4, hidden_size=8, dtype=torch.float32, device=device), torch.ones(2, 8)
    state.add_request(req_index=0, new_req_data=new_request("a", rows))
    state.add_request(req_index=1, new_req_data=new_request("b", rows))
    batch, embeds = batch_of([(0, 0, 2), (1, 0, 2)], device), torch.zeros(4, 8, device=device)
    state.apply(SimpleNamespace(num_reqs=1, **batch._asdict()), batch.num_computed_tokens, embeds)
    assert embeds[:, 0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    "embeds, error, words",
    [
        (torch.zeros(4, 8).half(), TypeError, "inputs_embeds.*float16"),
        (torch.zeros(4, 9), ValueError, r"inputs_embeds.*\[4, 9\]"),
        (torch.zeros(4, 8, requires_grad=True), ValueError, "inputs_embeds needs gradients"),
        (torch.zeros(1, 8).expand(4, 8), ValueError, "embeds.*expanded"),
    ],
)
def test_apply_refuses_a_wrong_buffer(embeds, error, words):
    batch = batch_of([(0, 0, 2)], "cpu")
    with pytest.raises(error, match=words):
        PromptEmbedsState(4, 8, torch.float32, "cpu").apply(
            SimpleNamespace(num_reqs=1, **batch._asdict()), batch.num_computed_tokens, embeds
        )


ROWS = torch.ones(3, 8)


@pytest.mark.parametrize(
    "rows, mask, error, words",
    [
        (torch.ones(3, 7), None, ValueError, r"prompt_embeds.*\[3, 7\]"),
        (torch.ones(3, 16), None, ValueError, r"prompt_embeds.*\[3, 16\]"),
        (torch.ones(8), None, ValueError, r"prompt_embeds.*\[8\]"),
        (ROWS.long(), None, TypeError, "prompt_embeds.*int64"),
        (ROWS.to_sparse(), None, TypeError, "prompt_embeds.*sparse"),
        (ROWS.to("meta"), None, TypeError, "prompt_embeds.*meta"),
        (ROWS, [0.5] * 3, TypeError, "prompt_is_token_ids.*float"),
        *[(ROWS, [False] * n, ValueError, rf"prompt_is_token_ids.*\[3\].*\[{n}\]") for n in (0, 1, 2, 4)],
    ],
)
def test_malformed_embeddings_are_refused_and_change_nothing(device, rows, mask, error, words):
    state, good = PromptEmbedsState(4, 8, torch.bfloat16, device), torch.randn(8, 3).T
    state.add_request(1, new_request("good", good))
    with pytest.raises(error, match=words):
        state.add_request(1, new_request("bad", rows, mask))
    batch, embeds = batch_of([(1, 0, 3)], device), torch.zeros(3, 8, dtype=torch.bfloat16, device=device)
    state.remove_request("bad")
    state.apply(input_batch(batch), batch.num_computed_tokens, embeds)
    assert torch.equal(embeds.cpu(), good.bfloat16())
