"""What needs no whole vLLM, or cannot run in one here: its model-state code on a GPU and in its standalone CPU runner,
with and without the plugin, over the same random schedules. vllm_engine/ has the rest.
"""

import importlib
import importlib.metadata
import itertools
import random
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from prelayer import Media, RopeState, load_soft_prompt, place_media
from prelayer.integrations.vllm import register, soft_prompt_request
from prelayer.integrations.vllm.rotary import rotary_layer
from prelayer.integrations.vllm.states import CpuRopeState, GpuRopeState, RunnerPromptEmbedsState
from safetensors.torch import load_file
from support import P_DELTA, ROOT, FixedModel, P, adapter_path, assert_same_bits
from support.adapters import random_model
from support.vllm_source import vllm_mock, vllm_source

from benchmarks import peers

CPU = torch.device("cpu")
SLOTS, TOKENS, MAX_LEN, HIDDEN, VOCABULARY = 5, 48, 128, 32, 50


@pytest.fixture(autouse=True)
def _installed(tmp_path, monkeypatch):
    """The entry points of pyproject.toml, where importlib.metadata finds them; and a user who has not asked."""
    groups = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "prelayer-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: prelayer\nVersion: 0\n")
    lines = [f"[{group}]\n{name} = {target}" for group, points in groups.items() for name, target in points.items()]
    (folder / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("PRELAYER_VLLM", "PRELAYER_VLLM_ROTARY", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)


class Model:
    def __init__(self, weight):
        self.weight = weight

    def embed_input_ids(self, ids):
        return self.weight[ids]

    def get_mrope_input_positions(self, ids, features):
        """Under video pruning, vLLM's models answer for the tokens that a video would have had."""
        num_tokens = len(ids) + sum(feature.pruned for feature in features)
        layout = place_media({"model_type": "qwen2_5_vl"}, num_tokens, [feature.media for feature in features])
        return layout.dense(), layout.delta + num_tokens - len(ids)


def model_state(runner, weight):
    importlib.import_module("vllm.plugins").load_general_plugins()
    model_config = SimpleNamespace(
        dtype=weight.dtype,
        enable_prompt_embeds=True,
        get_inputs_embeds_size=lambda: weight.size(1),
        is_mm_prefix_lm=False,
        max_model_len=MAX_LEN,
        mrope_num_dims=3,
        supports_multimodal_inputs=False,
        uses_mrope=True,
    )
    limits = SimpleNamespace(max_num_seqs=SLOTS, max_num_batched_tokens=TOKENS)
    config = SimpleNamespace(model_config=model_config, scheduler_config=limits, kv_transfer_config=None)
    module = importlib.import_module(f"vllm.v1.worker.{runner}.model_states.default")
    return module.DefaultModelState(config, Model(weight), None, weight.device)


def new_request(req_id, ids, features=(), prompt_embeds=None, prompt_is_token_ids=None, position_delta=None):
    return SimpleNamespace(
        req_id=req_id,
        prefill_token_ids=ids,
        mm_features=features,
        prompt_embeds=prompt_embeds,
        prompt_is_token_ids=prompt_is_token_ids,
        prompt_embeds_offset=0,
        sampling_params=SimpleNamespace(position_delta=position_delta),
    )


def stripped(request, num_computed):
    """As the scheduler sends it after a prefix hit."""
    sent = SimpleNamespace(**vars(request))
    if request.prompt_embeds is not None:
        sent.prompt_embeds, sent.prompt_embeds_offset = request.prompt_embeds[num_computed:], num_computed
        sent.prompt_is_token_ids = request.prompt_is_token_ids and request.prompt_is_token_ids[num_computed:]
    return sent


def random_request(rng, number):
    length, features, options = rng.randint(1, 12), [], {}
    kind = ("media", "embeds", "media", "mixed", "transferred", "text")[number % 6]
    if kind == "media":
        for _ in range(rng.randint(1, 2)):
            t, h, w = (rng.randint(1, 3) for _ in range(3))
            media = Media("image" if t == 1 else "video", length, (t, 2 * h, 2 * w), rng.choice([0.5, 1, 2.5]))
            features.append(SimpleNamespace(modality=media.kind, media=media, pruned=0))
            length += t * h * w + rng.randint(1, 4)
        features[-1].pruned = rng.randint(0, 1)
        length -= features[-1].pruned
    elif kind == "transferred":
        options["position_delta"] = rng.randint(-9, 9)
    elif kind != "text":
        options["prompt_embeds"] = torch.randn(length, HIDDEN, generator=torch.Generator().manual_seed(number))
        if kind == "mixed":
            options["prompt_is_token_ids"] = [rng.random() < 0.5 for _ in range(length)]
    return new_request(str(number), [rng.randrange(VOCABULARY) for _ in range(length)], features, **options)


def step(state, runner, chunks, requests, padding=0):
    """`chunks` holds (slot, index of the first token, count) for each request. Padding is as for a CUDA graph."""

    def tensor(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=state.device)

    counts, firsts = [count for _, _, count in chunks], {slot: first for slot, first, _ in chunks}
    indices = [(slot, i) for slot, first, count in chunks for i in range(first, first + count)]
    ids = [(requests[slot].prefill_token_ids[i:] or [i % VOCABULARY])[0] for slot, i in indices]
    batch = SimpleNamespace(
        num_reqs=len(chunks),
        num_tokens=len(ids),
        num_tokens_after_padding=len(ids) + padding,
        num_scheduled_tokens=torch.tensor(counts).numpy(),
        idx_mapping=tensor(list(firsts), torch.int64),
        idx_mapping_np=torch.tensor(list(firsts)).numpy(),
        num_computed_tokens_np=torch.tensor(list(firsts.values())).numpy(),
        req_ids=[requests[slot].req_id for slot in firsts],
        query_start_loc=tensor([0, *itertools.accumulate(counts + [0] * padding)]),
        input_ids=tensor(ids + [0] * padding),
        positions=tensor([i for _, i in indices] + [0] * padding, torch.int64),
    )
    lengths = tensor([len(requests[slot].prefill_token_ids) if slot in requests else 0 for slot in range(SLOTS)])
    computed = tensor([firsts.get(slot, 0) for slot in range(SLOTS)])
    if runner == "cpu":
        return [state.prepare_inputs(batch, SimpleNamespace(prefill_len=lengths, num_computed_tokens=computed))]
    states = SimpleNamespace(
        prefill_len=SimpleNamespace(gpu=lengths), num_computed_tokens=SimpleNamespace(gpu=computed)
    )
    state.apply_staged_writes()
    return [state.prepare_inputs(batch, states), {"embeds": state.prepare_inputs_embeds({}, batch, states)}]


def run_schedule(state, runner, seed, num_steps):
    """Admissions, chunked prefill, decode with draft tokens, prefix hits, aborts and pruning. Returns all results."""
    rng, numbers, requests, computed, seen = random.Random(seed), itertools.count(), {}, {}, []
    for _ in range(num_steps):
        for slot in list(requests):
            if rng.random() < 0.25:
                state.remove_request(requests.pop(slot).req_id)
        earlier = list(requests)
        for slot in range(SLOTS):
            if slot not in requests and (not requests or rng.random() < 0.7):
                requests[slot] = request = random_request(rng, next(numbers))
                computed[slot] = rng.choice([0, rng.randrange(len(request.prefill_token_ids))])
                state.add_request(slot, stripped(request, computed[slot]))
        for slot in earlier:
            if requests[slot].mm_features and rng.random() < 0.3:  # the calls of vLLM's pruner
                old = state.rope_state.read_prefill_positions(slot, len(requests[slot].prefill_token_ids)).long()
                state.rope_state.update_prefill_positions(slot, old.flip(0) + 1, rng.randint(-5, 5))
                seen.append(old.cpu())

        chunks = []
        for slot in rng.sample(list(requests), rng.randint(1, len(requests))):
            left = len(requests[slot].prefill_token_ids) - computed[slot]
            chunks.append((slot, computed[slot], min(left, rng.randint(1, 9)) if left > 0 else rng.randint(1, 3)))
            computed[slot] += chunks[-1][2]
        for outputs in step(state, runner, chunks, requests, padding=rng.randint(0, 3) if runner == "gpu" else 0):
            seen += [value.to(CPU, copy=True) for value in outputs.values()]
        if runner == "gpu":
            deltas = state.rope_state.prefill_delta.gpu
            assert deltas.is_contiguous()
            seen.append(deltas.to(CPU, copy=True))
            seen.append(torch.tensor([state.get_mrope_position_delta(slot) for slot in range(SLOTS)]))
    return seen


def compare(runner, device, monkeypatch, num_schedules, num_steps):
    weight, results = torch.randn(VOCABULARY, HIDDEN).to(device, torch.float16), {}
    for switch in "01":
        monkeypatch.setenv("PRELAYER_VLLM", switch)
        results[switch] = []
        with vllm_source(device), torch.inference_mode():
            for seed in range(num_schedules):
                state = model_state(runner, weight)
                assert isinstance(state.rope_state, RopeState) == (switch == "1")
                results[switch] += run_schedule(state, runner, seed, num_steps)
                if switch == "1":
                    state.rope_state.check()
                if switch == "1" and runner == "gpu":
                    state.prompt_embeds_state.check()
    for got, expected in zip(results["1"], results["0"], strict=True):
        assert_same_bits(got, expected)


@pytest.mark.gpu
def test_gpu_runner_gives_the_same_bits(monkeypatch):
    compare("gpu", torch.device("cuda"), monkeypatch, 8, 60)


def test_standalone_cpu_runner_gives_the_same_bits(monkeypatch):
    compare("cpu", CPU, monkeypatch, 4, 60)


def classes_in_use():
    names = {"gpu.mm.rope": "RopeState", "gpu.model_states.default": "PromptEmbedsState", "cpu.rope": "RopeState"}
    return [getattr(importlib.import_module(f"vllm.v1.worker.{module}"), name) for module, name in names.items()]


OURS = [GpuRopeState, RunnerPromptEmbedsState, CpuRopeState]


@pytest.mark.parametrize(
    "environment, active",
    [
        ({}, False),
        ({"PRELAYER_VLLM": "1"}, True),
        ({"VLLM_PLUGINS": "other,prelayer"}, True),
        ({"VLLM_PLUGINS": "prelayer_other"}, False),
        ({"VLLM_PLUGINS": "prelayer", "PRELAYER_VLLM": "0"}, False),
    ],
)
@pytest.mark.parametrize("imported_before", [False, True])
def test_the_plugin_is_active_only_when_asked_for(environment, active, imported_before, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with vllm_mock(f"{peers.VLLM}+cpu"):
        if imported_before:
            classes_in_use()
        (entry_point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="prelayer")
        assert [entry_point.load()(), register()] == [active, active]
        assert ("vllm.v1.worker.gpu.mm.rope" in sys.modules) == imported_before
        assert [cls is ours for cls, ours in zip(classes_in_use(), OURS, strict=True)] == [active] * 3


@pytest.mark.parametrize("version, words", [("0.35.0", "0.36 or later"), ("0.36.1", "_process_embeds is gone")])
def test_a_vllm_without_the_names_stops_the_plugin_and_the_checks(version, words, monkeypatch):
    """vllm_engine/ has a later release in which they stand."""
    with vllm_mock(version):
        assert not register()
        monkeypatch.setenv("PRELAYER_VLLM", "1")
        with pytest.raises(ImportError, match=f"prelayer's plugin .*{words}"):
            register()
        assert not set(classes_in_use()) & set(OURS)
        with pytest.raises(ImportError, match=f"prelayer's check of requests .*{words}"):
            soft_prompt_request(torch.ones(2, 4), [1])
    with vllm_mock(version):
        soft_prompt_request(torch.ones(2, 4), [1])
        with pytest.raises(ImportError, match=words):
            importlib.import_module("vllm")


@pytest.mark.parametrize("name", ["PRELAYER_VLLM", "PRELAYER_VLLM_ROTARY"])
def test_a_misspelt_switch_is_refused(name, monkeypatch):
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"{name} must.*'yes'"):
        register()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rotary_is_probed_against_vllms_layer(device, dtype):
    if not all((peers.ROOT / file).exists() for file in peers.ROTARY_LAYER_FILES):
        pytest.skip("needs vLLM's source: run python -m benchmarks.peers")
    theirs, arguments = peers.rotary_layer_class(), (64, 64, 256, 1e4, True, dtype, [8, 12, 12])

    class Swapped(theirs):
        def forward_native(self, positions, *rest):
            return super().forward_native(positions.flip(0), *rest)

    with device:
        assert torch.equal(rotary_layer(theirs)(*arguments).cos_sin_cache, theirs(*arguments).cos_sin_cache)
        with pytest.raises(ValueError, match=r"away from this model's.*\[8, 12, 12\].*PRELAYER_VLLM_ROTARY"):
            rotary_layer(Swapped)(*arguments)


def test_the_fourth_argument_is_per_token_only_in_the_subclass(device):
    def positions(cls):
        state = cls(3, 2, 8, 16, device)
        state.init_prefill_positions(1, FixedModel(P, P_DELTA), [0] * 10, [])
        state.prepare_positions(*(torch.tensor(values, device=device) for values in ([1], [0, 2], [0, 10], [3, 10])))
        return state.get_positions(2).tolist()

    assert positions(GpuRopeState) == [[2, 7], [2, 7], [3, 7]]
    assert positions(RopeState) == [[7, 8]] * 3


def test_deltas_are_live_and_a_transferred_one_counts_only_without_media(device):
    state, model = GpuRopeState(3, 3, 8, 16, device), FixedModel(P, P_DELTA)
    held = state.prefill_delta.gpu
    state.init_prefill_positions(0, model, [0] * 10, mm_features=["image"], position_delta=-2)
    state.init_prefill_positions(2, model, [0] * 10, mm_features=[], position_delta=-2)
    with pytest.raises(TypeError, match="position_delta.*1.5"):
        state.init_prefill_positions(2, model, [0] * 10, mm_features=[], position_delta=1.5)
    assert held.tolist() == [state.get_prefill_delta(slot) for slot in range(3)] == [P_DELTA, 0, -2]
    assert state.read_prefill_positions(2, 10)[0].tolist() == [0, 0, 0, 0, 0, 0, 0, 0, 3, 4]


def test_the_runners_prompt_embeds_come_and_go(device):
    state, rows = RunnerPromptEmbedsState(2, 4, torch.float32, device), torch.randn(3, 4)
    slots, starts, computed = (torch.tensor(values, device=device) for values in ([1], [0, 3], [0, 0]))

    def overlaid():
        embeds = torch.zeros(3, 4, device=device)
        state.apply(SimpleNamespace(num_reqs=1, idx_mapping=slots, query_start_loc=starts), computed, embeds)
        return embeds.cpu()

    state.add_request(1, new_request("a", [0] * 3, prompt_embeds=rows, prompt_is_token_ids=[False, True, False]))
    assert torch.equal(overlaid(), torch.stack([rows[0], torch.zeros(4), rows[2]]))
    state.remove_request("a")
    assert not overlaid().any()


@pytest.mark.parametrize("frees", [False, True])
@pytest.mark.parametrize("mask", [None, [False, True, False, False, True, False]])
@pytest.mark.parametrize("offset", [0, 1, 3, 6])
def test_rows_start_at_their_offset_and_go_with_the_last_chunk(device, offset, mask, frees):
    state, rows = RunnerPromptEmbedsState(2, 4, torch.float32, device, free_after_prefill=frees), torch.randn(6, 4)
    expected = torch.cat([rows * ~torch.tensor(mask or [False] * 6)[:, None], torch.zeros(2, 4)])
    request = stripped(
        new_request("a", [0] * 6, prompt_embeds=rows.to(device, copy=True), prompt_is_token_ids=mask), offset
    )
    storage = weakref.ref(request.prompt_embeds.untyped_storage())
    state.add_request(1, request)
    del request
    for first in range(offset, 7, 2):
        slots, starts, computed = (torch.tensor(values, device=device) for values in ([1], [0, 2], [0, first]))
        batch = SimpleNamespace(num_reqs=1, idx_mapping=slots, query_start_loc=starts, idx_mapping_np=np.array([1]))
        batch.num_computed_tokens_np, batch.num_scheduled_tokens = np.array([first]), np.array([2])
        state.apply(batch, computed, embeds := torch.zeros(2, 4, device=device))
        assert torch.equal(embeds.cpu(), expected[first : first + 2])
        assert offset == 6 or (storage() is None) == (frees and first + 2 >= 6)


@pytest.mark.gpu
def test_admission_follows_the_runner_to_another_stream():
    state = GpuRopeState(3, 2, 16, 16, "cuda")
    batch = [torch.tensor(values, device="cuda") for values in ([0], [0, 10], [10, 0], list(range(10)))]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        state.init_prefill_positions(0, FixedModel(P, P_DELTA), [0] * 10, [])
        state.prepare_positions(*batch)
        assert state.get_positions(10).tolist() == P.tolist()
    assert state._place.stream == stream


def test_a_soft_prompt_request_has_the_rows_then_zeros():
    soft = load_file(adapter_path("capitals") / "adapter_model.safetensors")["prompt_embeddings"]
    request = soft_prompt_request(adapter_path("capitals"), [7, 8, 9])
    assert_same_bits(request.pop("prompt_embeds"), torch.cat([soft, torch.zeros(3, 576)]))
    assert request == {"prompt_token_ids": [0] * 16 + [7, 8, 9], "prompt_is_token_ids": [False] * 16 + [True] * 3}


@pytest.mark.parametrize("model_type", ["llama", "gemma", "gemma2", "gemma3_text", "granite"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embeddings_alone_are_what_peft_gives_the_model(model_type, dtype, tmp_path):
    base, given = random_model(CPU, model_type, dtype=dtype), []
    model = peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    model.save_pretrained(tmp_path)
    base.register_forward_pre_hook(lambda _, __, kwargs: given.append(kwargs["inputs_embeds"][0]), with_kwargs=True)
    with torch.no_grad():
        model(input_ids=torch.tensor([[7, 8, 9]]))
    module = base.get_input_embeddings()
    for embedding, scale in (module, None), (module.weight, getattr(module, "embed_scale", None)):
        request = soft_prompt_request(tmp_path, [7, 8, 9], embedding_weight=embedding, embed_scale=scale)
        assert_same_bits(request["prompt_embeds"], given[0])


def test_a_soft_prompt_request_from_text_and_of_embeddings_alone():
    soft = load_soft_prompt(adapter_path("capitals"))
    weight = torch.nn.Parameter(torch.randn(200, soft.size(1), dtype=torch.bfloat16))
    tokenizer = SimpleNamespace(encode=lambda text: list(text.encode()))
    request = soft_prompt_request(soft, "ab", tokenizer=tokenizer, embedding_weight=weight)
    assert list(request) == ["prompt_embeds"]
    assert not request["prompt_embeds"].requires_grad
    assert torch.equal(request["prompt_embeds"], torch.cat([soft.bfloat16(), weight[[97, 98]]]))


@pytest.mark.parametrize(
    "adapter, prompt, options, error, words",
    [
        (torch.ones(2, 4), "hi", {}, TypeError, "'hi'.*tokenizer"),
        (torch.ones(2, 4), [1, -1], {}, ValueError, r"prompt\[1\].*-1"),
        (torch.ones(2, 4), [[1]], {}, TypeError, r"prompt\[0\]"),
        (torch.ones(2, 4), None, {}, TypeError, "prompt.*None"),
        (torch.ones(2, 4), [3], {"embedding_weight": torch.ones(3, 4)}, ValueError, r"prompt\[0\].*0 to 2, got 3"),
        (torch.ones(2, 4), [1], {"embedding_weight": torch.ones(3, 5)}, ValueError, r"embedding_weight.*\[3, 5\]"),
        (torch.ones(2, 4), [1], {"task_id": 0}, ValueError, "task_id"),
        (torch.ones(2, 4), [1], {"embed_scale": 2.0}, ValueError, "embed_scale is 2.0.*embedding_weight"),
        (torch.ones(2, 4), [1], {"embedding_weight": torch.ones(3, 4), "embed_scale": 0}, ValueError, "embed_scale"),
        (torch.ones(2, 4), [1], {"embedding_weight": torch.nn.ReLU()}, TypeError, "embedding_weight"),
        (torch.ones(4), [1], {}, ValueError, r"adapter.*\[4\]"),
        (adapter_path("lora"), [1], {}, ValueError, "LORA"),
    ],
)
def test_a_bad_soft_prompt_request_is_refused(adapter, prompt, options, error, words):
    with pytest.raises(error, match=words):
        soft_prompt_request(adapter, prompt, **options)
