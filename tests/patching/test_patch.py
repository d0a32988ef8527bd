"""A patched model against an unpatched copy of itself."""

import copy
import functools
import pickle

import peft
import pytest
import torch
import transformers
from prelayer.integrations.transformers import is_patched, patch, unpatch
from support.patching import Ops, assert_close, gradients, pair
from tiny_models import HIDDEN, IMAGE, tiny_model, tiny_prompt

pytestmark = pytest.mark.usefixtures("full_float32")

VISION = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"]
MODEL_TYPES = ["llama", "qwen2", "qwen3", *VISION]
IMAGES, VIDEO, BOTH = (2, (1, 2, 3), 1, (1, 2, 2), 3), (3, (2, 3, 2), 2), (1, (1, 2, 2), (2, 2, 3), 2, (1, 3, 2), 2)
CASES = [pytest.param(name, (9,), id=f"{name}-text") for name in MODEL_TYPES] + [
    pytest.param(name, parts, id=f"{name}-{label}")
    for name in VISION
    for label, parts in (("images", IMAGES), ("video", VIDEO), ("both", BOTH))
    if (name, label) != ("glm4v", "both")  # transformers' GLM-4V takes one kind at a time
]


def richest_prompt(model):
    name = model.config.model_type
    return tiny_prompt(model, *(VIDEO if name == "glm4v" else BOTH if name in VISION else (9,)))


def padded_batch(model, parts):
    """The prompt, and a shorter one of text, padded on the left."""
    inputs = tiny_prompt(model, *parts)
    mask = torch.ones_like(inputs["input_ids"]).repeat(2, 1)
    mask[1, :4] = 0
    inputs["input_ids"] = torch.cat([inputs["input_ids"], inputs["input_ids"] % IMAGE * mask[1]])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * mask[:1]])
    return {**inputs, "attention_mask": mask}


def with_features(model, inputs):
    """The same call, with positions and media features given."""
    given = {"input_ids": inputs["input_ids"], "use_cache": False}
    if "mm_token_type_ids" not in inputs:
        return {**given, "position_ids": torch.arange(given["input_ids"].size(1), device=model.device)[None]}
    with torch.no_grad():
        features = {
            kind: getattr(model, f"get_{kind}_features")(inputs[name], inputs[f"{kind}_grid_thw"], return_dict=True)
            for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos"))
            if name in inputs
        }
    return {**given, "position_ids": model.model.get_rope_index(**inputs)[0], "mm_encoder_outputs": features}


@pytest.mark.parametrize("model_type, parts", CASES)
def test_logits_tokens_and_gradients(device, model_type, parts):
    plain, patched = pair(model_type, device)
    inputs = padded_batch(plain, parts)
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        assert_close(patched(**inputs).logits[real], plain(**inputs).logits[real])
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(patched.generate(**inputs, **options), plain.generate(**inputs, **options))

    expected = gradients(plain, inputs)
    assert_close(gradients(patched, inputs), expected)
    assert any("visual" in name and grad.any() for name, grad in expected.items()) == (len(parts) > 1)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("kind", ["soft prompt", "lora"])
def test_gradients_reach_a_peft_adapter(model_type, kind):
    sizes = {"token_dim": HIDDEN, "num_layers": 2, "num_attention_heads": 4}
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **sizes)
    if kind == "lora":
        config = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(tiny_model(model_type), config)
    patched = patch(copy.deepcopy(plain))
    # PEFT gives the model embeddings and no ids, and GLM-4V then finds only images.
    inputs = tiny_prompt(plain, *IMAGES) if model_type == "glm4v" else richest_prompt(plain)
    expected = gradients(plain, inputs)
    assert expected
    assert all(grad.any() for grad in expected.values())
    assert_close(gradients(patched, inputs), expected)
    with torch.no_grad():
        assert_close(patched(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    plain, patched = pair("qwen3_vl")
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    inputs = richest_prompt(plain)
    assert_close(gradients(patched, inputs), gradients(plain, inputs))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_our_ops_run_and_nothing_waits(device, model_type):
    plain, patched = pair(model_type, device)
    inputs = richest_prompt(plain)
    given = {**with_features(patched, inputs), "use_cache": True}
    with torch.no_grad():
        expected = plain(**inputs).logits
        with Ops() as ops:
            patched(**given)
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            logits = patched(**given).logits
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    assert_close(logits, expected)
    assert ops.rotations == 2
    assert ("merge_embeds" in ops.names) == (model_type in VISION)
    assert not {"neg", "masked_scatter", "masked_index", "nonzero"} & set(ops.names)


def assert_compiles(model_type, device, backend, training):
    plain, patched = pair(model_type, device)
    inputs = richest_prompt(plain)
    given = with_features(patched, inputs)
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    with torch.set_grad_enabled(training):
        logits, expected = compiled(**given).logits, plain(**inputs).logits
    assert_close(logits, expected)
    if training:
        weights = [model.get_input_embeddings().weight for model in (patched, plain)]
        assert_close(*(torch.autograd.grad(x.mean(), w) for x, w in zip((logits, expected), weights, strict=True)))
    return compiled, given


@pytest.mark.compiles
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_whole_model_is_one_graph_that_reads_nothing_back(model_type):
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    assert_compiles(model_type, "cpu", backend, training=False)
    assert not [name for name in targets if "apply_rope" in name]  # Inductor fuses the model's own
    assert not [name for name in targets if name in ("item", "tolist") or "nonzero" in name or "_check" in name]


@pytest.mark.compiles
def test_a_training_step_compiles():
    assert_compiles("qwen3_vl", "cpu", "aot_eager", training=True)


@pytest.mark.compiles
def test_inductor_compiles_it_and_a_miscount_gives_nan(device):
    compiled, given = assert_compiles("qwen3_vl", device, "inductor", training=False)
    given["input_ids"][0, -1] = IMAGE
    with torch.no_grad():
        assert compiled(**given).logits.isnan().all()


@pytest.mark.parametrize("token", [IMAGE, 1])
def test_a_miscount_is_refused(device, token):
    patched = patch(tiny_model("qwen2_5_vl").to(device))
    inputs = tiny_prompt(patched, *IMAGES)
    given = with_features(patched, inputs)
    inputs["input_ids"][0, -1 if token == IMAGE else 3] = token
    with pytest.raises(ValueError, match="image features have 10 rows, but the input has (11|9)"):
        patched(**inputs)
    if device.type == "cuda":
        assert patched(**given).logits.isnan().all()


@pytest.mark.parametrize("model_type, source", [("llama", "q_proj"), ("qwen2_vl", "k_proj"), ("qwen3", "q_norm")])
@pytest.mark.parametrize("keeper", ["hook", "global hook", "wrapper"])
@torch.no_grad()
def test_what_others_keep_is_not_rotated(model_type, source, keeper):
    kept, models = [], pair(model_type)

    class Wrapper(torch.nn.Sequential):
        def forward(self, x):
            kept.append(super().forward(x))
            return kept[-1]

    for model in models:
        attention = model.get_decoder().layers[0].self_attn
        target = getattr(attention, source)
        if keeper == "wrapper":
            setattr(attention, source, Wrapper(target))
        register = (
            target.register_forward_hook if keeper == "hook" else torch.nn.modules.module.register_module_forward_hook
        )
        wanted = None if keeper == "wrapper" else target
        with register(lambda module, _, output, wanted=wanted: kept.append(output) if module is wanted else None):
            model(input_ids=torch.arange(1, 7)[None])
    assert len(kept) == 2
    assert torch.equal(*kept)


@torch.no_grad()
def test_outputs_hooks_and_positional_arguments_are_as_before():
    seen, outputs, models = [], [], pair("qwen3_vl")
    inputs = richest_prompt(models[0])
    ids = inputs.pop("input_ids")
    for model in models:
        text = model.model.language_model
        text.register_forward_pre_hook(lambda module, args, kwargs: seen.append(kwargs), with_kwargs=True)
        outputs.append(model.model(ids, None, **inputs, output_hidden_states=True))
        assert len(model.model(ids, **inputs, output_hidden_states=True, return_dict=False)) == len(outputs[-1])
    assert list(outputs[0]) == list(outputs[1])
    assert_close(outputs[1].hidden_states, outputs[0].hidden_states)
    for name in ("inputs_embeds", "position_ids", "visual_pos_masks", "deepstack_visual_embeds"):
        assert_close(seen[2][name], seen[0][name])


@pytest.mark.parametrize("model_type", ["llama", "qwen3_vl"])
@torch.no_grad()
def test_one_instance_changes_and_can_be_copied_saved_and_undone(model_type, tmp_path):
    plain = tiny_model(model_type)
    inputs, model = richest_prompt(plain), copy.deepcopy(plain)
    expected = plain(**inputs).logits
    assert patch(patch(model)) is model
    assert list(model.state_dict()) == list(plain.state_dict())
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(tiny := patch(tiny_model(model_type))))]
    copies[1].load_state_dict(plain.state_dict())
    for parameter in (*model.parameters(), *tiny.parameters()):
        parameter.zero_()
    unpatch(model)
    for twin in copies:
        assert is_patched(twin)
        assert_close(twin(**inputs).logits, expected)
    for other in (plain, *map(unpatch, copies), type(plain).from_pretrained(tmp_path)):
        assert not is_patched(other)
        assert [type(module) for module in other.modules()] == [type(module) for module in plain.modules()]
        assert torch.equal(other(**inputs).logits, expected)


@torch.no_grad()
def test_accelerates_hooks_are_followed():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    plain, model = (copy.deepcopy(model) for model in [tiny_model("qwen2_5_vl")] * 2)
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    inputs = richest_prompt(plain)
    assert_close(patch(model)(**inputs).logits, plain(**inputs).logits)
    assert torch.equal(unpatch(model)(**inputs).logits, plain(**inputs).logits)


@torch.no_grad()
def test_bfloat16_errs_no_more_than_transformers():
    plain, patched = pair("qwen2_5_vl")
    inputs = richest_prompt(plain)
    exact = plain(**inputs).logits
    theirs, ours = ((model.bfloat16()(**inputs).logits - exact).norm() for model in (plain, patched))
    assert ours < 1.25 * theirs
    assert is_patched(patch(plain))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "model_type, rope",
    [
        ("llama", LLAMA3),
        ("qwen2", {"rope_type": "linear", "factor": 3.0}),
        ("qwen2_5_vl", YARN),
        *(("qwen3_vl", {"mrope_section": sections}) for sections in ([24, 20, 20], [1, 2, 1], [2, 9, 5])),
    ],
)
@torch.no_grad()
def test_scalings_and_sections_that_do_not_add_up(model_type, rope):
    plain, patched = pair(model_type, **rope)
    inputs = richest_prompt(plain)
    assert_close(patched(**inputs).logits, plain(**inputs).logits)


@pytest.mark.compiles
@torch.no_grad()
def test_a_scaling_follows_the_length_unless_it_is_fixed():
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 8}
    for rope in ({"rope_type": "dynamic", "factor": 2.0}, {"rope_type": "longrope", "factor": 2.0, **factors}):
        config = tiny_model("llama", **rope).config
        config.max_position_embeddings = 16
        plain = transformers.AutoModelForCausalLM.from_config(config)
        inputs, model = tiny_prompt(plain, 24), copy.deepcopy(plain)
        patch(model)
        for length in (5, 24, 20, 5):
            with Ops() as ops:
                logits = model(inputs["input_ids"][:, :length]).logits
            assert ops.rotations == 2
            assert_close(logits, plain(inputs["input_ids"][:, :length]).logits)
        fixed, expected = patch(model, max_model_len=24), plain(**inputs).logits[:, :5]
        for each in (fixed, torch.compile(fixed, fullgraph=True, backend="eager")):
            assert_close(each(inputs["input_ids"][:, :5], use_cache=False).logits, expected)
        with pytest.raises(ValueError, match="max_model_len.*0"):
            patch(model, max_model_len=0)


def test_a_long_video_with_a_fractional_interval():
    plain, patched = pair("qwen2_5_vl")
    inputs = {**tiny_prompt(plain, (4, 1, 1), 1), "second_per_grid_ts": torch.tensor([0.75])}
    ours, theirs = (model.model.get_rope_index(**inputs)[0] for model in (patched, plain))
    assert ours[0, 0].tolist() == theirs[0, 0].tolist() == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "model_type, path, value",
    [
        ("qwen2_5_vl", "vision_config.tokens_per_second", 25),
        ("qwen2_5_vl", "vision_config.spatial_merge_size", 1),
        ("qwen3_vl", "vision_config.spatial_merge_size", 1),
        ("qwen2_vl", "video_token_id", 119),
    ],
)
@torch.no_grad()
def test_a_later_edit_of_the_config_counts(model_type, path, value):
    plain, patched = pair(model_type)
    inputs = {**tiny_prompt(plain, *VIDEO), "second_per_grid_ts": torch.tensor([1.0])}
    before = patched(**inputs).logits
    *parents, name = path.split(".")
    for model in (plain, patched):
        setattr(functools.reduce(getattr, parents, model.config), name, value)
    if name == "video_token_id":
        ids = inputs["input_ids"].masked_fill(inputs["input_ids"] == value, 1)
        inputs["input_ids"] = ids.masked_fill(inputs["mm_token_type_ids"] == 2, value)
    if name == "spatial_merge_size":  # the tower has its own copy, so only the positions follow
        inputs["video_grid_thw"][:, 1:] //= 2
        assert_close(*(model.model.get_rope_index(**inputs) for model in (patched, plain)))
        return
    assert_close(patched(**inputs).logits, plain(**inputs).logits)
    assert name == "video_token_id" or not torch.allclose(patched(**inputs).logits, before, atol=0.1)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="model.*Linear"):
        patch(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"Qwen2VLRotaryEmbedding.*fails on a probe"):
        patch(tiny_model("qwen2_vl", mrope_section=[3, 3, 3]))
