"""Norm and rotation, forward and backward, beside Liger, torch.compile and a pass over as many bytes."""

import functools
from collections.abc import Iterator

import torch
from prelayer import Rotary
from torch import Tensor
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

from benchmarks.rotary import (
    CONFIG,
    EPS,
    HEAD_DIM,
    MAX_POSITION,
    copy_of,
    rotate_as_transformers,
    rotate_by_flip,
    signed,
)
from benchmarks.timing import Call, Contender, Figure, race, require_close, ways

HEADS, KV_HEADS = 32, 8  # Qwen3-VL-4B's


class Case:
    """Every contender returns the new q and k, and the gradients of q, k and both weights."""

    def __init__(self, num_tokens: int, device: torch.device) -> None:
        values = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.q, self.k = (values(1, num_tokens, heads, HEAD_DIM).requires_grad_() for heads in (HEADS, KV_HEADS))
        self.gradients = [values(x.shape) for x in (self.q, self.k)]
        self.weights = [1 + values(HEAD_DIM) / 4 for _ in "qk"]
        self.positions = torch.randint(MAX_POSITION, (3, 1, num_tokens), device=device)
        self.cos, self.sin = qwen.Qwen3VLTextRotaryEmbedding(CONFIG).to(device)(self.q, self.positions)

    def norms(self, kind: type[torch.nn.Module]) -> list[torch.nn.Module]:
        norms = [kind(HEAD_DIM, EPS).to(self.q) for _ in "qk"]
        for norm, weight in zip(norms, self.weights, strict=True):
            norm.load_state_dict({"weight": weight})
        return norms

    def both_ways(self, forward: Call, norms: list[torch.nn.Module]) -> Call:
        """Each has gradients of its own, since Liger overwrites them."""
        leaves, gradients = (self.q, self.k, *(norm.weight for norm in norms)), [x.clone() for x in self.gradients]

        def call() -> tuple[Tensor, ...]:
            with torch.enable_grad():
                results = forward()
            return *(x.detach() for x in results), *torch.autograd.grad(results, leaves, gradients)

        return call

    def ours(self) -> Call:
        rope, norms = Rotary.from_config(CONFIG, device=self.q.device), self.norms(qwen.Qwen3VLTextRMSNorm)
        weights = {"q_norm": norms[0].weight, "k_norm": norms[1].weight}
        return self.both_ways(
            functools.partial(rope, self.positions, self.q, self.k, heads_first=False, **weights), norms
        )

    def liger(self) -> Call:
        """As its patch of Qwen3-VL sets it up."""
        from liger_kernel.transformers import LigerRMSNorm, liger_rotary_pos_emb

        norms = self.norms(LigerRMSNorm)

        def forward() -> list[Tensor]:
            q, k = (norm(x).transpose(1, 2) for norm, x in zip(norms, (self.q, self.k), strict=True))
            return [x.transpose(1, 2) for x in liger_rotary_pos_emb(q, k, self.cos, self.sin)]

        return self.both_ways(forward, norms)

    def plain(self) -> dict[str, Contender]:
        """Compiled in each of two formulas, with and without Inductor's tuning."""
        norms = self.norms(qwen.Qwen3VLTextRMSNorm)

        def layer(rotate: Call, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
            return rotate(norms[0](q), norms[1](k), cos, sin)

        def bound(function: Call, rotate: Call, sin: Tensor) -> Call:
            return self.both_ways(functools.partial(function, rotate, self.q, self.k, self.cos, sin), norms)

        compiled = tuple(
            bound(torch.compile(copy_of(layer), fullgraph=True, dynamic=False, options=options), rotate, sin)
            for options in ({}, {"coordinate_descent_tuning": True})[: 1 + self.q.is_cuda]
            for rotate, sin in ((rotate_as_transformers, self.sin), (rotate_by_flip, signed(self.sin)))
        )
        return {"torch.compile": compiled, "transformers": bound(layer, rotate_as_transformers, self.sin)}


def run(device: torch.device) -> Iterator[Figure]:
    cuda = device.type == "cuda"
    num_tokens = 8192 if cuda else 1024
    case = Case(num_tokens, device)
    contenders = {"prelayer": case.ours(), **({"Liger": case.liger()} if cuda else {}), **case.plain()}
    expected = contenders["prelayer"]()
    for name, contender in contenders.items():
        for call in ways(contender):
            for got, wanted in zip(call(), expected, strict=True):
                require_close(name, got, wanted, 0.02)  # the others round to bfloat16 at every step
    # Forward reads and writes q and k. Backward reads them and their results' gradients, and writes their own.
    num_bytes = 5 * (case.q.nbytes + case.k.nbytes)
    contenders["floor"] = torch.randn(num_bytes // 4, device=device).bfloat16().neg_
    for mode in ("eager", "replay")[: 1 + cuda]:
        yield from race(f"norm and rotary, forward and backward, {num_tokens}", mode, contenders, cuda, num_bytes)
