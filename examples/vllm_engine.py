"""Writes vLLM's greedy tokens for an image request and a soft-prompt request to the file that is named.

It needs vLLM and a GPU, so the tests do not run it. docs/vllm.md uses it to check the plugin on a GPU.
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from prelayer.integrations.vllm import soft_prompt_request
from vllm import LLM, SamplingParams

MODEL, HIDDEN = "Qwen/Qwen2.5-VL-3B-Instruct", 2048


def main(path: str) -> None:
    llm = LLM(MODEL, max_model_len=4096, enable_prompt_embeds=True)
    image = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>This picture shows",
        "multi_modal_data": {"image": Image.radial_gradient("L").convert("RGB")},
    }
    rows = 0.02 * torch.randn(16, HIDDEN, generator=torch.Generator().manual_seed(0))
    tuned = soft_prompt_request(rows, "The capital of France is", tokenizer=llm.get_tokenizer())
    # One at a time, since in 16 bits an answer can depend on what shares its batch.
    results = [llm.generate(prompt, SamplingParams(temperature=0, max_tokens=64))[0] for prompt in (image, tuned)]
    Path(path).write_text("".join(f"{list(result.outputs[0].token_ids)}\n" for result in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
