"""InputHook, under an engine loop of the user's own."""

import pytest
import torch
from prelayer.integrations.continuous_batching import InputHook, NoFreeSlotError
from prelayer.integrations.serving import Request
from support.adapters import HIDDEN, VOCAB, random_model
from support.generation import alone
from transformers import ContinuousBatchingConfig, GenerationConfig


def test_transformers_own_manager_answers_as_each_request_alone():
    model, ids, rows = random_model("cpu"), [5, 6, 7], torch.randn(2, 9, HIDDEN)
    expected = [alone(model, Request(ids, own)) for own in rows]
    hook = InputHook(model, max_batch_tokens=8)
    batching = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=8, use_cuda_graph=False)
    engine = model.init_continuous_batching(GenerationConfig(max_new_tokens=6, eos_token_id=-1), batching)
    for number, own in enumerate(rows):
        engine.add_request(hook.admit([0] * 9 + ids, [(0, own)]), str(number))
    engine.start()
    outputs = sorted((engine.get_result(timeout=60) for _ in rows), key=lambda output: output.request_id)
    engine.stop()
    hook.remove()
    assert [output.generated_tokens for output in outputs] == expected


def test_a_marker_never_stands_for_other_rows():
    hook = InputHook(random_model("cpu"), max_batch_tokens=8, max_row_sets=1)
    a, b = torch.randn(2, 2, HIDDEN)
    first = hook.admit([1, -1, -1, 2], [(1, a)])
    assert [first[0], first[3], first[1] == first[2] >= VOCAB] == [1, 2, True]
    with pytest.raises(NoFreeSlotError, match="max_row_sets is 1"):
        hook.admit([0, 0], [(0, b)])
    hook.release(first)
    assert hook.admit([1, 0, 0, 2], [(1, a.clone())]) == first
    hook.release(first)
    assert hook.admit([1, 0, 0, 2], [(1, b)])[1] != first[1]
    with pytest.raises(ValueError, match="no request that is still admitted"):
        hook.release(first)


def test_an_embedding_that_does_more_than_look_up_is_refused():
    model = random_model("cpu")
    model.get_input_embeddings().register_forward_hook(lambda module, args, rows: rows + 1)
    with pytest.raises(ValueError, match="does more than look up"):
        InputHook(model, max_batch_tokens=8)
