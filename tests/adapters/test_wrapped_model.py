"""A model that a manager has wrapped."""

import json

import peft
import pytest
import torch
from prelayer import LRUCacheWorkerPromptAdapterManager as Lru
from prelayer import PromptAdapterConfig, PromptAdapterMapping, PromptAdapterRequest, WorkerPromptAdapterManager
from prelayer.cli.generate import DEFAULT_MODEL
from prelayer.state.tables import RowTable
from support import FIXTURES, adapter_path
from support.adapters import HIDDEN, adapter_rows, manager_of, random_model, saved_adapter
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, DynamicCache, T5Config, T5ForConditionalGeneration


class Case:
    """A plain module, with adapter i of 1 + i rows."""

    def __init__(self, tmp_path, device, cls=Lru):
        self.device, self.manager = device, manager_of(cls, device=device, max_tokens=12)
        self.requests = {i: saved_adapter(tmp_path, i, adapter_rows(i)) for i in (1, 2, 3)}
        self.model = self.manager.create_prompt_adapter_manager(nn.Sequential(nn.Embedding(20, 8, device=device)))

    def map(self, ids, rows=None):
        self.manager.set_active_adapters({self.requests.get(i) for i in ids}, PromptAdapterMapping(ids, [], rows))

    def inputs(self, ids):
        return torch.tensor([-1 if i else token for token, i in enumerate(ids)], device=self.device)

    def expected(self, ids, rows):
        table = self.model[0].weight.detach().cpu()
        return torch.stack([adapter_rows(i)[rows[t]] if i else table[t] for t, i in enumerate(ids)]).to(self.device)


# index_mapping, row_mapping, and the rows meant
STEPS = [
    ([1, 1, 0, 0, 0, 0, 2, 2, 2, 0, 0], None, [0, 1, 0, 0, 0, 0, 0, 1, 2, 0, 0]),
    ([1, 1, 1, 1, 2, 2, 2, 1, 1, 0, 0, 0], None, [0, 1, 0, 1, 0, 1, 2, 0, 1, 0, 0, 0]),
    ([3, 3, 0, 3, 1], [2, 3, -1, 0, 1], [2, 3, 0, 0, 1]),
    ([0] * 7, None, None),
    ([0, 2], [99, 2], [0, 2]),
]


@torch.no_grad()
def test_more_adapters_change_at_once_than_one_launch_can_write(tmp_path, device):
    ids, rows = list(range(1, 151)), torch.randn(151, 1, 8)
    manager = Lru(150, 150, device, PromptAdapterConfig(max_prompt_adapters=150))
    model = manager.create_prompt_adapter_manager(nn.Embedding(20, 8, device=device))
    manager.set_active_adapters([saved_adapter(tmp_path, i, rows[i]) for i in ids], PromptAdapterMapping(ids, []))
    assert torch.equal(model(torch.zeros(150, dtype=torch.int64, device=device)).cpu(), rows[1:, 0])


@pytest.mark.parametrize("cls", [WorkerPromptAdapterManager, Lru])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_virtual_tokens_take_their_rows(tmp_path, device, cls, mode):
    with mode():
        case = Case(tmp_path, device, cls)
        for ids, given, rows in STEPS:
            case.map(ids, given)
            assert torch.equal(case.model(case.inputs(ids)), case.expected(ids, rows))
        case.map([1, 1, 0, 0, 2], [0, 1, 0, 0, 2])
        padded = [1, 1, 0, 0, 2, 0]
        got = case.model(case.inputs(padded).view(2, 3))
        assert torch.equal(got, case.expected(padded, [0, 1, 0, 0, 2, 0]).view(2, 3, 8))
        case.manager.set_active_adapters([], None)
        assert torch.equal(case.model(case.inputs([0])), case.expected([0], None))
        case.manager.check()


def test_a_step_rewrites_only_the_adapters_that_came(tmp_path, device, monkeypatch):
    case, written, write = Case(tmp_path, device), [], RowTable.set
    monkeypatch.setattr(RowTable, "set", lambda *arguments: (written.append(1), write(*arguments)))
    for ids, arrivals in (([1, 2], 2), ([2, 0, 1], 0), ([3, 2], 1), ([2], 0), ([1, 2], 1), ([3, 1], 1)):
        written.clear()
        case.map(ids, [1] * len(ids))
        assert torch.equal(case.model(case.inputs(ids)), case.expected(ids, [1] * len(ids)))
        assert len(written) == arrivals


def test_virtual_tokens_send_no_gradient_to_the_table(tmp_path, device):
    case = Case(tmp_path, device)
    case.map([1, 1, 0])
    case.model(torch.tensor([0, 5, 7], device=device)).sum().backward()
    assert case.model[0].weight.grad.sum(1).tolist() == [8.0 * (i == 7) for i in range(20)]


@pytest.mark.parametrize(
    "ids, rows, words",
    [
        ([0, 2, 2, 2, 2], None, "run of 4 tokens of adapter 2 at token 1, which is no multiple of its 3 rows"),
        ([0, 3, 3], [0, 3, 4], r"row_mapping\[2\] is 4, but adapter 3 has 4 rows"),
        ([3], [-1], r"row_mapping\[0\] is -1"),
        ([9], [0], "adapter 9, which is neither requested nor loaded"),
        ([0] * 13, None, "13 tokens, but max_num_batched_tokens is 12"),
    ],
)
def test_a_bad_mapping_changes_nothing(tmp_path, ids, rows, words):
    case = Case(tmp_path, "cpu")
    case.map([1, 1, 0])
    with pytest.raises(ValueError, match=words):
        case.map(ids, rows)
    assert case.manager.list_adapters() == {1}
    assert torch.equal(case.model(case.inputs([1, 1, 0])), case.expected([1, 1, 0], [0, 1, 0]))


def test_misuse_is_reported(tmp_path):
    case = Case(tmp_path, "cpu")
    case.map([1, 1, 0])
    with pytest.raises(ValueError, match="batch has 1 tokens, but index_mapping has 3"):
        case.model(torch.tensor([4]))
    with pytest.raises(ValueError, match="13 tokens, but max_num_batched_tokens is 12"):
        case.model(torch.arange(13))
    with pytest.raises(ValueError, match="wrapped as torch.float32.*now torch.float16"):
        case.model.half()(torch.arange(3))
    with pytest.raises(ValueError, match="Sequential has 2"):
        case.manager.create_prompt_adapter_manager(nn.Sequential(nn.Embedding(2, 8), nn.Embedding(2, 8)))
    manager_of(Lru).create_prompt_adapter_manager(case.model)
    assert torch.equal(case.model(torch.arange(3)), case.model[0].weight[:3])
    with pytest.raises(RuntimeError, match="another manager has wrapped"):
        case.map([1, 1, 0])


@pytest.mark.compiles
@pytest.mark.parametrize(
    "device, mode",
    [("cpu", None), *(pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in (None, "reduce-overhead"))],
)
@torch.no_grad()
def test_one_graph_serves_every_adapter_and_mapping(tmp_path, device, mode):
    case = Case(tmp_path, device)
    compiled = torch.compile(case.model, fullgraph=True, dynamic=True, mode=mode)
    compiled(case.inputs([0] * 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for ids, given, rows in STEPS * 3:
            case.map(ids, given)
            assert torch.equal(compiled(case.inputs(ids)), case.expected(ids, rows))
        case.manager.check()
        case.map([1, 1, 0, 0])
        with pytest.raises(IndexError, match="query_start_loc"):  # noqa: PT012 (a CPU raises at once, a GPU in check)
            compiled(case.inputs([0, 0]))
            case.manager.check()
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
@torch.no_grad()
def test_a_transformers_model_equals_peft_in_chunks(tmp_path, device, model_type):
    model, ids = random_model(device, model_type), torch.tensor([[5, 6, 7]], device=device)
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))
    tuned.save_pretrained(tmp_path)
    expected, keys = tuned(input_ids=ids).logits, list(model.state_dict())

    manager, request = manager_of(Lru, device=device), PromptAdapterRequest.from_path(tmp_path, 4)
    assert manager.create_prompt_adapter_manager(model) is model
    assert list(model.state_dict()) == keys
    assert model.get_input_embeddings().weight is model.lm_head.weight
    ids, virtual, cache, logits = nn.functional.pad(ids, (5, 0)), [4] * 5 + [0] * 3, DynamicCache(), []
    for chunk in (slice(0, 3), slice(3, 7), slice(7, 8)):
        manager.set_active_adapters([request], PromptAdapterMapping(virtual[chunk], [4], range(8)[chunk]))
        logits.append(model(ids[:, chunk], past_key_values=cache).logits)
    torch.testing.assert_close(torch.cat(logits, dim=1), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.compiles
@torch.no_grad()
def test_a_transformers_model_compiles_once_and_generates(tmp_path):
    model, rows, manager = random_model("cpu"), torch.randn(2, 2, HIDDEN), manager_of(Lru, 1)
    inputs = [torch.cat([soft, model.lm_head.weight[5:6]])[None] for soft in rows]
    expected = [model(inputs_embeds=embeds).logits for embeds in inputs]
    generated = model.generate(inputs_embeds=inputs[1], max_new_tokens=4, do_sample=False)
    counter, ids = CompileCounterWithBackend("aot_eager"), torch.tensor([[0, 0, 5]])
    compiled = torch.compile(manager.create_prompt_adapter_manager(model), fullgraph=True, backend=counter)
    for i in (1, 2):
        request = saved_adapter(tmp_path, i, rows[i - 1])
        manager.set_active_adapters([request], PromptAdapterMapping([i, i, 0], [i]))
        torch.testing.assert_close(compiled(ids, use_cache=False).logits, expected[i - 1])
    assert counter.frame_count == 1

    embeds = model.get_input_embeddings()(ids)
    manager.set_active_adapters([request], None)
    assert torch.equal(model.generate(inputs_embeds=embeds, max_new_tokens=4, do_sample=False), generated)


@torch.no_grad()
def test_an_encoder_decoder_model_takes_the_rows_in_its_encoder(tmp_path):
    config = T5Config(vocab_size=20, d_model=HIDDEN, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, rows, start = T5ForConditionalGeneration(config).eval(), torch.randn(2, HIDDEN), torch.tensor([[0]])
    expected = model(inputs_embeds=torch.cat([rows, model.shared.weight[5:6]])[None], decoder_input_ids=start).logits
    manager = manager_of(Lru)
    manager.create_prompt_adapter_manager(model)
    manager.set_active_adapters([saved_adapter(tmp_path, 1, rows)], PromptAdapterMapping([1, 1, 0], [1]))
    assert torch.equal(model(torch.tensor([[0, 0, 5]]), decoder_input_ids=start).logits, expected)


@pytest.mark.weights
@torch.no_grad()
def test_the_real_model_answers_as_peft_does():
    """Fed PEFT's tokens, a greedy model predicts each next one just if it would have generated them."""
    cases = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
    cases = [case for case in cases if case["adapter"] not in ("lora", "prefix-tuning")]
    manager = manager_of(Lru, max_tokens=256)
    model = manager.create_prompt_adapter_manager(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32"))
    known = {(None, None): None}
    for key in ((case["adapter"], case.get("task_id")) for case in cases):
        if key not in known:
            known[key] = PromptAdapterRequest.from_path(adapter_path(key[0]), len(known), key[1])
    cases.sort(key=lambda case: case["prompt"])
    for pair in zip(cases[::2], cases[1::2], strict=True):
        requests = [known[case["adapter"], case.get("task_id")] for case in pair]
        marks = [[r.prompt_adapter_id] * r.prompt_adapter_num_virtual_tokens if r else [] for r in requests]
        ids = [mark + c["prompt_token_ids"] + c["token_ids"][:-1] for mark, c in zip(marks, pair, strict=True)]
        width = max(map(len, ids))
        mapping = [i for mark in marks for i in mark + [0] * (width - len(mark))]
        manager.set_active_adapters(requests, PromptAdapterMapping(mapping, []))
        hidden = model.model(torch.tensor([row + [0] * (width - len(row)) for row in ids])).last_hidden_state
        for case, row, states in zip(pair, ids, hidden, strict=True):
            assert model.lm_head(states[len(row) - 12 : len(row)]).argmax(-1).tolist() == case["token_ids"]
    assert (len(cases), len(known)) == (44, 11)
