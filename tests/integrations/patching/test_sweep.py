"""Every causal type, and every family with several position axes: right in logits and gradients, or refused by name."""

import copy
import re
from pathlib import Path

import prelayer
import pytest
import torch
import transformers
from prelayer.integrations.transformers import MODEL_TYPES, is_patched, patch
from prelayer.models.table import ROWS
from support.causal_models import CAUSAL_TYPES, tiny_causal
from support.multimodal_models import tiny_multimodal
from support.patching import Ops
from support.rotations import small_fields
from tiny_models import tiny_prompt

pytestmark = pytest.mark.filterwarnings("ignore:transformers .* places some videos")

DOCS = (Path(__file__).parents[3] / "docs/patch.md").read_text()
REFUSED = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\| Refused: [^|]*\|(.*)$", DOCS, re.MULTILINE)))
GENERATING = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = [name for name in prelayer.known_families() if name in GENERATING]
CHANGES = {
    "zamba2": {"use_mem_rope": True},
    "lara_mini": {"layer_types": ["linear_attention", "sliding_attention", "full_attention", "sliding_attention"]},
}
# These are built only with the fields that the survey of rotations gives them.
SURVEYED = "bailing_hybrid bamba cohere_compass_text dbrx dots1 granitemoehybrid lfm2_moe qwen4_exp_text zaya"
IS_OTHER_RELEASE = not transformers.__version__.startswith("5.27.")


def apart(got, expected):
    return (got - expected).norm() / expected.norm()


def assert_same(plain, inputs):
    """A wrong pairing or axis puts these models more than 1e-2 apart."""
    patched, outputs = patch(copy.deepcopy(plain)), []
    with torch.no_grad():
        with Ops() as ops:
            logits = patched(**inputs).logits
        assert ops.rotations or IS_OTHER_RELEASE
        assert apart(logits, plain(**inputs).logits) < 1e-4
    for model in (patched, plain):
        model(**inputs, use_cache=False).logits.sin().sum().backward()
        outputs.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
    assert apart(*outputs) < 1e-3
    return patched


@pytest.mark.parametrize("model_type", CAUSAL_TYPES)
def test_a_causal_type(model_type):
    inputs = {"input_ids": torch.randint(1, 100, (2, 9))}
    try:
        changes = small_fields(model_type) if model_type in SURVEYED.split() else CHANGES.get(model_type, {})
        plain = tiny_causal(model_type, **changes)
        with torch.no_grad():
            plain(**inputs)
    except Exception as error:
        assert model_type not in {*MODEL_TYPES, *REFUSED} - {*FAMILIES} or IS_OTHER_RELEASE
        pytest.skip(f"cannot be built tiny: {error!r:.60}")
    if model_type in MODEL_TYPES and not IS_OTHER_RELEASE:
        assert_same(plain, inputs)
        return
    try:
        patch(copy.deepcopy(plain))
    except ValueError as error:
        assert repr(plain.config.model_type) in str(error)  # noqa: PT017
        rotates = any(re.search("Rotary|RoFormer", type(module).__name__) for module in plain.modules())
        assert rotates == (model_type in REFUSED) or IS_OTHER_RELEASE
    else:
        assert IS_OTHER_RELEASE, "it belongs in MODEL_TYPES"
        assert_same(plain, inputs)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_with_several_axes(model_type):
    assert model_type in MODEL_TYPES
    plain = tiny_multimodal(model_type)
    positions = torch.randint(50, (4 if model_type == "hunyuan_vl" else 3, 2, 9))
    ids = torch.randint(1, 100, (2, 9))
    assert_same(plain, {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)})


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if ROWS[name].tower])
@pytest.mark.parametrize("item", [(1, 3, 5), (2, 3, 2)], ids=["image", "video"])
def test_a_prompt_with_media(model_type, item):
    if IS_OTHER_RELEASE and (model_type, item[0]) == ("qwen2_5_vl", 2):
        pytest.skip("this release places videos otherwise, and patch says so")
    plain = tiny_multimodal(model_type)
    inputs = tiny_prompt(plain, 2, item, 3, item, 1)
    patched = assert_same(plain, inputs)
    with torch.no_grad(), Ops() as ops:
        tokens = patched.generate(**inputs, max_new_tokens=3, do_sample=False)
    assert "merge_embeds" in ops.names
    assert torch.equal(tokens, plain.generate(**inputs, max_new_tokens=3, do_sample=False))


@pytest.mark.skipif(IS_OTHER_RELEASE, reason="the lists are of transformers 5.27")
def test_the_docs_count_what_the_sweep_covers():
    causal = [name for name in MODEL_TYPES if name in CAUSAL_TYPES]
    assert set(MODEL_TYPES) == {*causal, *FAMILIES}
    assert set(REFUSED) <= set(CAUSAL_TYPES) - set(causal)
    assert f"{len(causal)} of the {len(causal) + len(REFUSED)} causal types" in DOCS
    assert f"all {len(FAMILIES)} families" in DOCS


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_vl", "qwen2_5_omni_thinker"])
def test_a_model_of_full_size_on_the_meta_device(model_type):
    auto = transformers.AutoModelForImageTextToText if model_type in FAMILIES else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert is_patched(patch(auto.from_config(transformers.AutoConfig.for_model(model_type))))
