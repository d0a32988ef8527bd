"""What transformers itself answers to a request that is alone."""

import os
import subprocess
import sys

import torch
from prelayer.engine.inputs import prefetch
from prelayer.integrations.serving import Request
from transformers import GenerationConfig

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_TYPES = {"mm_token_type_ids", "token_type_ids"}


@torch.no_grad()
def alone(model, request, count=6):
    """`model.generate`. Rows stand in for the embeddings of the first tokens, as PEFT has it for a soft prompt."""
    rows = [t.to(model.device) for t in (request.soft_prompt, request.prompt_embeds) if t is not None]
    num_rows = sum(map(len, rows))
    ids = torch.tensor([[0] * num_rows + list(request.token_ids)], device=model.device)
    media = {name: value.to(model.device) for name, value in (request.media or {}).items()}
    for name in media.keys() & _TYPES:
        media[name] = torch.nn.functional.pad(media[name], (num_rows, 0))

    def put_rows(module, args, embeds):
        return torch.cat([*rows, embeds[0, num_rows:]])[None] if rows and embeds.shape[:-1] == ids.shape else None

    settings = GenerationConfig(max_new_tokens=request.max_new_tokens or count, do_sample=False, pad_token_id=0)
    with model.get_input_embeddings().register_forward_hook(put_rows):
        media["attention_mask"] = torch.ones_like(ids)
        return model.generate(ids, generation_config=settings, eos_token_id=None, **media)[0, ids.size(1) :].tolist()


def surprise(model, request, tokens):
    """How far the tokens' logits lie below the best, in the model's own forward pass, in standard deviations."""
    assert isinstance(tokens, list), tokens
    ids = torch.tensor([[*request.token_ids, *tokens[:-1]]], device=model.device)
    media = {name: value.to(model.device) for name, value in (request.media or {}).items()}
    for name in media.keys() & _TYPES:
        media[name] = torch.nn.functional.pad(media[name], (0, len(tokens) - 1))
    with torch.no_grad():
        logits = model(ids, **media).logits[0, -len(tokens) :].float()
    return float(((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).max())


def request_of(inputs, **more):
    """From what a processor returns."""
    media = {name: value.cpu() for name, value in inputs.items() if name != "input_ids"}
    return Request(inputs["input_ids"][0].tolist(), media=media or None, **more)


def tokens_of(results):
    return [result.error or result.token_ids for result in results]


def wait_for_full_steps(monkeypatch):
    """What a step holds then depends on the requests alone, and not on how busy the machine is."""
    for name in ("TURN", "PAUSE"):
        monkeypatch.setattr(prefetch, name, 600)


def assert_passes_interpreted(test):
    """In a process of its own, since Triton reads the variable as kernels are defined."""
    command = [sys.executable, "-m", "pytest", "-q", test]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout[-3000:]
