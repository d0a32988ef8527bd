"""A patched model learns what its unpatched copy does."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from prelayer.integrations.transformers import patch
from support.causal_models import tiny_causal
from support.multimodal_models import tiny_multimodal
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


def log_probs(model, inputs):
    return model(**inputs, use_cache=False).logits.float().log_softmax(-1)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "gemma4_text", "qwen3_vl", "glm_ocr"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_rollout_and_training_give_the_same_bits(device, model_type, precision):
    has_media = model_type in ("qwen3_vl", "glm_ocr")
    model = (tiny_multimodal if has_media else tiny_causal)(model_type).to(device)
    model = patch(model if precision == "autocast" else model.bfloat16())
    inputs = tiny_prompt(model, 9, *[(1, 2, 3)] * has_media, 9)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        trained = log_probs(model.train(), inputs)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(log_probs(model.eval(), inputs), trained)
        for use_reentrant in (False, True):
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
            assert torch.equal(log_probs(model.train(), inputs), trained)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_vl"])
def test_per_sample_gradients(device, model_type, full_float32):
    plain, patched = pair(model_type, device)
    shared = tiny_prompt(plain, 3, *[(1, 2, 2)] * (model_type == "qwen3_vl"), 3) | {"use_cache": False}
    if "pixel_values" in shared:
        shared["position_ids"] = plain.model.get_rope_index(**shared)[0]
        samples = {"pixel_values": torch.randn(3, *shared.pop("pixel_values").shape, device=device)}
    else:
        samples = {name: torch.randint(99, (3, 1, 6), device=device) for name in ("input_ids", "position_ids")}
        shared = {"attention_mask": torch.full((1, 1, 6, 6), -1e9, device=device).triu(1), "use_cache": False}
        for model in (plain, patched):  # on a GPU, torch cannot vmap sdpa with a mask that the samples share
            model.set_attn_implementation("eager")

    def loss(parameters, sample, model=patched):
        return torch.func.functional_call(model, parameters, (), shared | sample).logits.sin().mean()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(patched.named_parameters()), samples)
    parameters = dict(plain.named_parameters())
    for i in range(3):
        alone = loss(parameters, {name: x[i] for name, x in samples.items()}, plain)
        expected = torch.autograd.grad(alone, list(parameters.values()))
        assert_close({name: x[i] for name, x in got.items()}, dict(zip(parameters, expected, strict=True)))
    with torch.no_grad():  # nothing that a transform made has stayed behind
        sample = shared | {name: x[0] for name, x in samples.items()}
        assert_close(patched(**sample).logits, plain(**sample).logits)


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
        assert (ops.rotations, ops.names.count("apply_rope_backward")) == (6, 2)  # the tower's is its own gradient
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
