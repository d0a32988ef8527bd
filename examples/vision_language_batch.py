"""Serves image, video, text and soft-prompt requests together through InputState, in chunks that cut through images.

The engine here is as small as one can be: every step's tokens form one row, all share one KV cache, and a mask keeps
the requests apart. Each request's logits are then compared with transformers' for that request alone.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import prelayer
import torch
from tiny_models import HIDDEN, IMAGE, tiny_model, tiny_prompt
from torch import Tensor
from transformers import DynamicCache


@dataclass
class Request:
    name: str
    inputs: dict[str, Tensor]  # as a processor gives them
    soft_prompt: Tensor | None = None  # rows trained under M-RoPE. For PEFT's, admit the request with no layout
    token_ids: list[int] = field(default_factory=list)  # virtual, prompt and generated
    logits: list[Tensor] = field(default_factory=list)  # a row for each computed token

    @property
    def num_virtual(self) -> int:
        return 0 if self.soft_prompt is None else len(self.soft_prompt)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_virtual - self.inputs["input_ids"].size(1)


class Engine:
    def __init__(self, model: Any, max_num_reqs: int, max_num_tokens: int) -> None:
        self.model, self.config, self.device = model, prelayer.load_config(model.config), model.device
        weight = model.get_input_embeddings().weight
        self.state = prelayer.InputState(weight, max_num_reqs, max_num_tokens, num_dims=3)
        # Qwen3-VL adds more features after its first layers. They are rows too, side by side, in a state whose empty
        # vocabulary gives zeros for text.
        self.deepstack = None
        if num_levels := len(getattr(model.config.vision_config, "deepstack_visual_indexes", ())):
            no_words = weight.new_zeros(1, num_levels * weight.size(1))
            self.deepstack = prelayer.InputState(no_words, max_num_reqs, max_num_tokens, vocab_range=(0, 0))
        self.running: dict[int, Request] = {}
        self.cache, self.owners = DynamicCache(), torch.empty(0, dtype=torch.int64, device=self.device)

    def admit(self, slot: int, request: Request) -> None:
        inputs, shift = request.inputs, request.num_virtual
        rows, deep_rows = [] if request.soft_prompt is None else [(0, request.soft_prompt)], []
        for code, kind, pixels in ((1, "image", "pixel_values"), (2, "video", "pixel_values_videos")):
            if pixels in inputs:
                encode = getattr(self.model, f"get_{kind}_features")
                encoded = encode(inputs[pixels], inputs[f"{kind}_grid_thw"], return_dict=True)
                is_media = (inputs["mm_token_type_ids"][0] == code).tolist()
                rows += spans(is_media, joined(encoded.pooler_output), shift)
                if self.deepstack is not None:
                    levels = torch.cat([joined(level) for level in encoded.deepstack_features], dim=1)
                    deep_rows += spans(is_media, levels, shift)
        self.state.add_request(slot, prelayer.build_layout(self.config, **inputs).after_text(shift), rows)
        if self.deepstack is not None:
            self.deepstack.add_request(slot, rows=deep_rows)
        request.token_ids = [0] * shift + inputs["input_ids"][0].tolist()
        self.running[slot] = request

    def release(self, slot: int) -> None:
        del self.running[slot]
        self.state.remove_request(slot)
        if self.deepstack is not None:
            self.deepstack.remove_request(slot)
        self.owners[self.owners == slot] = -1

    def step(self) -> None:
        """Every request gets an equal share of the step's tokens, wherever that cuts its prompt."""
        share = self.state.max_num_tokens // len(self.running)
        computed, chunks = [0] * self.state.max_num_reqs, []
        for slot, request in self.running.items():
            computed[slot] = len(request.logits)
            chunks.append(request.token_ids[computed[slot] :][:share])
        counts = [len(chunk) for chunk in chunks]
        lists = [*itertools.chain(*chunks)], [*self.running], [0, *itertools.accumulate(counts)], computed
        batch = [torch.tensor(values, device=self.device) for values in lists]

        embeds, positions = self.state.prepare(*batch)
        extra = {}
        if self.deepstack is not None:
            extra["deepstack_visual_embeds"] = self.deepstack.prepare(*batch)[0].split(embeds.size(1), dim=1)
            extra["visual_pos_masks"] = torch.ones(1, len(embeds), dtype=torch.bool, device=self.device)

        owners = batch[1].repeat_interleave(batch[2].diff())
        self.owners = torch.cat([self.owners, owners])
        mask = (owners[:, None] == self.owners).tril(len(self.owners) - len(owners))
        # By position, since the cache's keyword differs between releases: ids, mask, positions, cache, embeddings.
        arguments = None, mask[None, None], positions[:, None], self.cache, embeds[None]
        logits = self.model.lm_head(self.model.model.language_model(*arguments, **extra).last_hidden_state[0])
        self.state.check()
        for request, rows in zip(self.running.values(), logits.split(counts), strict=True):
            request.logits += rows
            if len(request.logits) == len(request.token_ids):
                request.token_ids.append(int(rows[-1, :IMAGE].argmax()))  # a random model may favour a placeholder


def joined(rows: Any) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.cat(rows)


def spans(is_media: list[bool], features: Tensor, shift: int) -> list[tuple[int, Tensor]]:
    """(offset, rows) for each run of media tokens. Qwen3-VL puts text between a video's frames."""
    runs = [list(run) for inside, run in itertools.groupby(range(len(is_media)), is_media.__getitem__) if inside]
    return list(zip([shift + run[0] for run in runs], features.split([len(run) for run in runs]), strict=True))


@torch.no_grad()
def serve(model: Any, requests: list[Request], max_num_reqs: int, max_num_tokens: int, new_tokens: int) -> None:
    engine, waiting = Engine(model, max_num_reqs, max_num_tokens), list(requests)
    while waiting or engine.running:
        for slot in range(max_num_reqs):
            if waiting and slot not in engine.running:
                engine.admit(slot, waiting.pop(0))
        engine.step()
        for slot in [slot for slot, request in engine.running.items() if request.num_generated == new_tokens]:
            engine.release(slot)


@torch.no_grad()
def logits_alone(model: Any, request: Request) -> Tensor:
    """transformers' own logits for the same tokens, in one call. A hook writes the soft prompt over its first rows."""
    inputs = {**request.inputs, "input_ids": torch.tensor([request.token_ids[:-1]], device=model.device)}
    if "mm_token_type_ids" in inputs:
        text = request.num_virtual, request.num_generated - 1
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], text)

    def write_soft_prompt(module: Any, arguments: Any, embeds: Tensor) -> None:
        if request.soft_prompt is not None:
            embeds[0, : request.num_virtual] = request.soft_prompt

    with model.get_input_embeddings().register_forward_hook(write_soft_prompt):
        return model(**inputs).logits[0]


def mixed_requests(model: Any) -> list[Request]:
    soft_prompt = torch.randn(5, HIDDEN, device=model.device)
    return [
        Request("image", tiny_prompt(model, 3, (1, 3, 4), 4)),
        Request("video", tiny_prompt(model, 2, (2, 3, 2), 3)),
        Request("text", tiny_prompt(model, 9)),
        Request("soft prompt", tiny_prompt(model, 4), soft_prompt),
        Request("all at once", tiny_prompt(model, 1, (1, 2, 2), (2, 2, 3), 2, (1, 3, 2), 1), soft_prompt),
    ]


def main() -> None:
    torch.manual_seed(0)
    for model_type in ("qwen2_5_vl", "qwen3_vl"):
        model = tiny_model(model_type)
        requests = mixed_requests(model)
        serve(model, requests, max_num_reqs=4, max_num_tokens=16, new_tokens=4)
        for request in requests:
            same = torch.allclose(torch.stack(request.logits), logits_alone(model, request), atol=1e-4)
            print(f"{model_type}, {request.name}: logits equal transformers': {same}")


if __name__ == "__main__":
    main()
