"""SmolLM2 and adapters that PEFT trained, behind two front ends and with no plugin, against PEFT's stored answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FIXTURES, adapter_path
from support.whole_vllm.processes import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.weights
def test_the_model_and_its_adapters_in_one_batch_give_pefts_tokens(tmp_path):
    cases = json.loads((FIXTURES / "adapters" / "expected.json").read_text())
    cases = [case for case in cases if case["adapter"] in (None, "capitals", "sentiment") or case.get("task_id") == 1]
    multitask = json.dumps({"name": "multitask", "path": str(adapter_path("multitask")), "task_id": 1})
    adapters = [f"{name}={adapter_path(name)}" for name in ("capitals", "sentiment")]
    options = {"max_num_seqs": len(cases), "kv_cache_memory_bytes": 2**27, "api_server_count": 2}
    server = Server(tmp_path / "log", [MODEL, "--prompt-adapters", *adapters, multitask], **options)

    def tokens(case):
        request = {"model": case["adapter"] or MODEL, "prompt": case["prompt"], "temperature": 0, "max_tokens": 12}
        reply = server.client.completions.create(**request, extra_body={"return_token_ids": True, "ignore_eos": True})
        return reply.choices[0].token_ids

    with server.running(), ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(tokens, cases)) == [case["token_ids"] for case in cases]
    assert len(cases) == 16
