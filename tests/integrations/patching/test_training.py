"""A patched model learns what its unpatched copy does."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from prelayer.integrations.transformers import patch
from support.patching import Ops, assert_close, gradients, pair
from tiny_models import tiny_model, tiny_prompt
from torch.distributed.fsdp import fully_shard


def test_trainer_with_lora_and_checkpointing(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "k_proj", "qkv"], init_lora_weights=False)
    plain = peft.get_peft_model(tiny_model("qwen3_vl"), config)
    patched, before = patch(copy.deepcopy(plain)), copy.deepcopy(plain.state_dict())
    samples = [tiny_prompt(plain, 2, (1, 2, size), 3) for size in (2, 3)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        gradient_checkpointing=True,
        remove_unused_columns=False,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    for model in (plain, patched):
        collate = lambda batch: {**batch[0], "labels": batch[0]["input_ids"]}  # noqa: E731
        transformers.Trainer(model, arguments, collate, samples).train()
    assert_close(patched.state_dict(), plain.state_dict())
    assert all(not torch.equal(value, before[name]) for name, value in patched.state_dict().items() if "lora" in name)


def test_fsdp2(tmp_path):
    plain, patched = pair("qwen3_vl")
    inputs = tiny_prompt(plain, 2, (1, 2, 3), 3)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        for module in (*patched.model.visual.blocks, *patched.get_decoder().layers, patched):
            fully_shard(module, mesh=mesh)
        with Ops() as ops:
            got = gradients(patched, inputs)
        assert ops.rotations == 8  # forward and backward, in two blocks and two layers
        assert_close({name: grad.full_tensor() for name, grad in got.items()}, gradients(plain, inputs))
        with torch.no_grad():
            assert_close(patched.eval()(**inputs).logits, plain.eval()(**inputs).logits)
    finally:
        dist.destroy_process_group()


@pytest.mark.compiles
@pytest.mark.parametrize("trains", [False, True])
def test_a_compiled_layer_has_the_graph_of_the_unpatched_one(trains):
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    for model in pair("qwen3"):
        torch._dynamo.reset()
        model.train(trains).model.layers[0].compile(backend=backend, fullgraph=True)
        with torch.set_grad_enabled(trains):
            model(torch.arange(1, 8)[None], use_cache=False)
    assert len(graphs) == 2
    assert graphs[0] == graphs[1]
