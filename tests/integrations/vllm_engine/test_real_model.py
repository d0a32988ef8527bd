"""SmolLM2 and adapters that PEFT trained, served with no plugin, against PEFT's stored answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FIXTURES, adapter_path
from support.whole_vllm.processes import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = 6  # Triton's interpreter takes most of a second to pick each token of this vocabulary


@pytest.mark.weights
def test_the_model_and_its_adapters_in_one_batch_give_pefts_tokens(tmp_path):
    cases = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
    cases = [case for case in cases if case["adapter"] in (None, "capitals", "sentiment") or case.get("task_id") == 1]
    cases = [case for case in cases if "We waited" in case["prompt"]]
    expected = [case["token_ids"][:COUNT] for case in cases]
    assert len(set(map(tuple, expected))) == len(cases) == 4
    multitask = json.dumps({"name": "multitask", "path": str(adapter_path("multitask")), "task_id": 1})
    adapters = [f"{name}={adapter_path(name)}" for name in ("capitals", "sentiment")]
    options = {"max_num_seqs": len(cases), "kv_cache_memory_bytes": 2**27}
    server = Server(tmp_path / "log", [MODEL, "--prompt-adapters", *adapters, multitask], **options)

    def tokens(case):
        request = {"model": case["adapter"] or MODEL, "prompt": case["prompt"], "temperature": 0, "max_tokens": COUNT}
        reply = server.client.completions.create(**request, extra_body={"return_token_ids": True, "ignore_eos": True})
        return reply.choices[0].token_ids

    with server.running(), ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(tokens, cases)) == expected
