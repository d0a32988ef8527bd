"""Requests as lines of a file, and what transformers answers to the same messages."""

import numpy as np
import torch
from PIL import Image


def asking(*parts, text="w1 w2", **fields):
    """A part is a dict, or the path of an image."""
    content = [part if isinstance(part, dict) else {"type": "image", "path": str(part)} for part in parts]
    return {"messages": [{"role": "user", "content": [*content, {"type": "text", "text": text}]}], **fields}


def own_answer(model, processor, request, count=6, **options):
    inputs = processor.apply_chat_template(
        request["messages"],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    with torch.no_grad():
        output = model.generate(**inputs.to(model.device), max_new_tokens=count, do_sample=False)
    return output[0, inputs["input_ids"].size(1) :].tolist()


def noise(seed, height=40, width=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def showing(image, **fields):
    return asking({"type": "image", "image": image}, **fields)


def own_completion(model, tokenizer, prompt, count=6, **options):
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"].to(model.device)
    return model.generate(ids, max_new_tokens=count, do_sample=False, **options)[0, ids.size(1) :].tolist()
