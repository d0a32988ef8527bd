"""Random prompts, intervals and padding, against transformers' own code."""

import copy
import functools
import importlib
import inspect
import os
import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from packaging.version import Version
from prelayer import build_layout, known_families, position_ids
from prelayer.positions.rules import rule_of
from prelayer.testing import assert_same_positions
from prelayer.testing.cases import random_case
from prelayer.testing.prompts import Part
from prelayer.testing.writers import kinds_of, synthetic
from support import read_cases

EXAMPLES = int(os.environ.get("PRELAYER_EXAMPLES", 100)) // 3
CONFIGS = {}
for _case in read_cases("positions.jsonl"):
    if _case["config"] not in CONFIGS.setdefault(_case["model_type"], []):
        CONFIGS[_case["model_type"]].append(_case["config"])
CONFIGS["glmga"] = CONFIGS["glm46v"]


def upstream(model_type, settings):
    """The config as a dict, and a model without weights.

    From 5.27 on, every difference is a failure. An earlier release is left out only for a model type that it lacks, or
    if it does not give the stored positions of 5.27.1 for the types that share its kind of video.
    """
    if Version(transformers.__version__) < Version("5.27"):
        kinds = {name: (family.rule, family.video) for name, family in known_families().items()}
        alike = [name for name in CONFIGS if kinds[name] == kinds[model_type] and name in transformers.CONFIG_MAPPING]
        if model_type not in alike or not all(map(gives_the_stored_positions, alike)):
            pytest.skip(f"transformers {transformers.__version__} lacks {model_type}, or places it differently")
    return without_weights(model_type, settings)


@functools.cache
def gives_the_stored_positions(model_type):
    for case in (case for case in read_cases("positions.jsonl") if case["model_type"] == model_type):
        theirs = without_weights(model_type, case["config"])[1]
        taken = inspect.signature(theirs.get_rope_index).parameters
        inputs = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in case.items()}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids"}:
            inputs[name] = inputs[name][None]
        try:
            positions, _ = theirs.get_rope_index(**{name: inputs[name] for name in inputs if name in taken})
        except ValueError:  # it wants its prompts written in another way
            return False
        if positions[:, 0].tolist() != case["positions"]:
            return False
    return True


def without_weights(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    fields = config.to_dict()
    if model_type == "neomme":
        processor = object.__new__(transformers.NeoMMEProcessor)
        vars(processor).update(image_token_id=6, tokenizer=SimpleNamespace(document_token_id=5, row_token_id=100))

        def get_rope_index(input_ids, attention_mask, image_grid_hw=()):
            return processor._build_position_ids(input_ids, attention_mask, image_grid_hw), None

        return fields, SimpleNamespace(get_rope_index=get_rope_index)
    owner = "glm46v" if model_type == "glmga" else model_type  # it has a config class, but no model class
    module = importlib.import_module(f"transformers.models.{owner}.modeling_{owner}")
    classes = [value for value in vars(module).values() if isinstance(value, type) and "get_rope_index" in vars(value)]
    model, config = object.__new__(classes[0]), getattr(config, "thinker_config", config)
    vars(model).update(config=config, spatial_merge_size=getattr(config.vision_config, "spatial_merge_size", None))
    return fields, model


@pytest.mark.parametrize("model_type", CONFIGS)
def test_random_batches(model_type):
    rng = random.Random(model_type)
    for settings in CONFIGS[model_type]:
        fields, theirs = upstream(model_type, settings)
        model = rule_of(fields, True)
        for _ in range(EXAMPLES):
            case = random_case(rng, model, kinds_of(model), max_rows=3)
            inputs = synthetic(model, case.rows).inputs(case.pad_left)
            positions, deltas = position_ids(fields, **inputs)
            expected, expected_deltas = theirs.get_rope_index(**inputs)
            assert positions.dtype == expected.dtype
            assert torch.equal(positions, expected), str(case)
            assert expected_deltas is None or deltas.tolist() == expected_deltas.tolist(), str(case)

            # The same prompts in one row, found from their ids.
            real = inputs.pop("attention_mask").bool()
            inputs.pop("mm_token_type_ids", None)
            numbers = (real * torch.arange(1, len(real) + 1)[:, None])[real]
            packed = position_ids(fields, inputs.pop("input_ids")[real], numbers, **inputs)[0]
            assert torch.equal(packed[:, 0], expected[:, real]), str(case)


@pytest.mark.parametrize("model_type", ["qwen3_omni_moe", "qwen2_5_omni", "hunyuan_vl", "minicpmv4_7", "glm_image"])
def test_after_text_and_truncated(model_type):
    rng = random.Random(model_type)
    fields, theirs = upstream(model_type, CONFIGS[model_type][-1])
    model = rule_of(fields, True)
    for _ in range(2 * EXAMPLES):
        (parts,) = random_case(rng, model, kinds_of(model), max_rows=1).rows
        count = rng.choice([1, 3, 250, 4000])
        layout = build_layout(fields, **synthetic(model, [parts]).inputs()).after_text(count)
        expected, delta = theirs.get_rope_index(**synthetic(model, [(Part("text", count), *parts)]).inputs())
        assert torch.equal(layout.dense(), expected[:, 0]), parts
        assert layout.delta == delta.item()
        assert torch.equal(layout.truncated().dense(), expected[:, 0].long())
        if (decode := vars(theirs).get("_cached_decode_position_ids")) is not None:
            assert torch.equal(layout.dense(layout.num_tokens, layout.num_tokens + decode.size(2)), decode[0])


@pytest.mark.parametrize("model_type", CONFIGS)
def test_defaults_are_those_of_the_config_class(model_type):
    upstream(model_type, {})
    config = transformers.AutoConfig.for_model(model_type)
    config = getattr(config, "thinker_config", config)
    sections = [config, getattr(config, "vision_config", None), getattr(config, "audio_config", None)]
    for name, default in known_families()[model_type].defaults.items():
        values = [getattr(section, name) for section in sections if hasattr(section, name)]
        if values:
            assert values[0] == default, name
        else:  # the class lacks it, and only `prelayer show` and `check` read it
            assert name == "temporal_patch_size" or name.endswith(("_start_token_id", "_end_token_id"))


def test_every_family_has_cases():
    assert {name for name in known_families() if name in transformers.CONFIG_MAPPING} <= {
        *CONFIGS,
        *(f"{name}_thinker" for name in CONFIGS),
    }


def test_a_transformers_config_object():
    config = transformers.Qwen2VLConfig(vision_config={"spatial_merge_size": 1})
    assert build_layout(config, [config.image_token_id] * 4, image_grid_thw=[[1, 2, 2]]).delta == -2


@pytest.mark.parametrize("model_type", sorted(set(CONFIGS) - {"neomme"}))
def test_the_checker_calls_transformers_methods_without_a_model(model_type):
    method = type(upstream(model_type, {})[1]).get_rope_index
    config = {"model_type": model_type, **CONFIGS[model_type][0]} if model_type == "hunyuan_vl" else None
    assert_same_positions(method, config, num_prompts=10)
