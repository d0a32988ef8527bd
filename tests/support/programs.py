"""Seeded random programs that make views of a few buffers, and hand them to an in-place op."""

import math
import random
from typing import NamedTuple

import torch
from prelayer import InputState, Layout, Rotary

from support import P_DELTA, P, batch_of

LAYERS, HEADS, DIM, PAGE, ROWS = 3, 2, 16, 8, 4096  # so that a cache has at least LARGE bytes
LARGE = ROWS * HEADS * DIM
TOKENS = "n"


# A step of a view. `outer` gives the shape that it needs, in order to give `shape`.
class Slice(NamedTuple):
    dim: int
    before: int | str
    after: int
    step: int

    def outer(self, shape, n):
        size = (n if self.before == TOKENS else self.before) + shape[self.dim] * self.step + self.after
        return (*shape[: self.dim], size, *shape[self.dim + 1 :])

    def apply(self, x, shape, n, layer):
        start = n if self.before == TOKENS else self.before
        return torch.ops.aten.slice(x, self.dim, start, x.size(self.dim) - self.after, self.step)


class Transpose(NamedTuple):
    first: int
    second: int

    def outer(self, shape, n):
        swapped = {self.first: self.second, self.second: self.first}
        return tuple(shape[swapped.get(dim, dim)] for dim in range(len(shape)))

    def apply(self, x, shape, n, layer):
        return x.transpose(self.first, self.second)


class Layer(NamedTuple):
    dim: int

    def outer(self, shape, n):
        return (*shape[: self.dim], LAYERS, *shape[self.dim :])

    def apply(self, x, shape, n, layer):
        return x.select(self.dim, layer)


class Reshape(NamedTuple):
    def outer(self, shape, n):
        return (math.prod(shape),)

    def apply(self, x, shape, n, layer):
        return x.view(shape)


class Recast(NamedTuple):
    """Of a flat buffer of bytes."""

    dtype: torch.dtype

    def outer(self, shape, n):
        return (shape[0] * self.dtype.itemsize,)

    def apply(self, x, shape, n, layer):
        return x.view(self.dtype)


class Pair(NamedTuple):
    """Makes two tensors of one. Shifted ones overlap, as in transformers' paged cache."""

    how: str
    dim: int

    def outer(self, shape, n):
        if self.how == "unbind":
            return (*shape[: self.dim], 2, *shape[self.dim :])
        size = shape[self.dim] + 1 if self.how == "shifted" else 2 * shape[self.dim]
        return (*shape[: self.dim], size, *shape[self.dim + 1 :])

    def apply(self, x, shape, n, layer):
        if self.how == "shifted":
            return x[:-1], x[1:]
        return x.unbind(self.dim) if self.how == "unbind" else x.split(shape[self.dim], self.dim)


class Views:
    """The way from one buffer to one or two arguments. The first `cut` steps are taken outside the graph."""

    def __init__(self, rng, shape, dtype, pair=None):
        self.shape, self.dtype, self.steps = shape, dtype, [] if pair is None else [pair]
        kinds = rng.choices([Slice, Slice, Transpose], k=rng.randrange(3)) + [Layer] * (rng.random() < 0.6)
        rng.shuffle(kinds)
        for kind in kinds:
            rank = len(self.shapes(2)[0])
            if kind is Slice:
                step = Slice(
                    rng.randrange(rank), rng.choice([0, 1, 8, TOKENS]), rng.choice([0, 3]), rng.choice([1, 1, 2])
                )
            else:
                step = Layer(rng.randrange(rank + 1)) if kind is Layer else Transpose(*rng.sample(range(rank), 2))
            self.steps.insert(0, step)
        if rng.random() < 0.4:
            self.steps[:0] = [Slice(0, rng.choice([0, 16]), 0, 1), *[Recast(dtype)] * (rng.random() < 0.7), Reshape()]
        self.cut = rng.choice([0, len(self.steps), rng.randint(0, len(self.steps))])
        self.is_made_inside = False

    def shapes(self, n):
        shapes = [tuple(n if size == TOKENS else size for size in self.shape)]
        for step in reversed(self.steps):
            shapes.insert(0, step.outer(shapes[0], n))
        return shapes

    def buffer(self, n, device):
        recasts = any(type(step) is Recast for step in self.steps)
        shape = self.shapes(n)[0]
        count = math.prod(shape) // (self.dtype.itemsize if recasts else 1)
        values = torch.randint(-9, 9, (251,), device=device).to(self.dtype).view(torch.uint8)
        values = values.repeat(count // 251 + 1)[: count * self.dtype.itemsize].clone()
        return values if recasts else values.view(self.dtype).view(shape).detach()

    def take(self, x, start, stop, n, layer):
        shapes = self.shapes(n)
        for i in range(start, stop):
            x = self.steps[i].apply(x, shapes[i + 1], n, layer)
        return x

    def __repr__(self):
        made = "a new tensor" if self.is_made_inside else self.steps[: self.cut]
        return f"{self.shape} {self.dtype}: {made}, then inside {self.steps[self.cut :]}"


def _two(rng, shape, dtype, may_overlap=False):
    how = rng.choice(["apart", "split", "unbind", "shifted"][: 3 + may_overlap])
    if how == "apart":
        return [Views(rng, shape, dtype) for _ in range(2)]
    return [Views(rng, shape, dtype, Pair(how, 0 if how == "shifted" else rng.randrange(len(shape))))]


class Program:
    """`forward` writes one layer or all of them, and may read around the writes."""

    def __init__(self, op, seed, device):
        rng = random.Random(f"{op} {seed}")
        self.op, self.device, dtype = op, device, rng.choice([torch.float32, torch.bfloat16])
        self.rope, self.dtype = Rotary(DIM, device=device), dtype
        self.state = InputState(torch.randn(20, DIM, device=device).to(dtype), 4, 64, num_dims=3)
        self.state.add_request(2, Layout.from_dense(P), [(0, torch.randn(3, DIM))])
        heads, rows, columns = (TOKENS, HEADS, DIM), (ROWS, DIM), (3, ROWS * 2)
        if op in ("apply_rope_", "apply_rope_and_cache_"):
            self.views = _two(rng, heads, dtype)
        elif op == "apply_rope_qkv_":
            self.views = [Views(rng, (TOKENS, 3 * HEADS, DIM), dtype)]
        else:
            self.views = [Views(rng, rows, dtype)] * (op in ("prepare_inputs", "overlay_embeds"))
            self.views += [Views(rng, columns, torch.int64)] * (op != "overlay_embeds")
        for views in self.views:
            if TOKENS in views.shape and rng.random() < 0.4:
                views.is_made_inside, views.cut = True, 0
        if op == "apply_rope_and_cache_":
            shape = rng.choice([(ROWS, HEADS, DIM), (ROWS // PAGE, PAGE, HEADS, DIM)])
            self.views += _two(rng, shape, rng.choice([dtype, torch.float8_e4m3fn]), may_overlap=True)
        self.dynamic, self.all_layers = rng.choice([None, True, False]), rng.random() < 0.4
        self.holder = rng.choice(["arguments", "attributes", "buffers"])
        self.reads = rng.choice([None, None, "views", "buffers"])
        self.inference = rng.random() < 0.5

    def __repr__(self):
        options = {name: getattr(self, name) for name in ("dynamic", "all_layers", "holder", "reads", "inference")}
        return "\n".join(map(str, [self.op, options, *self.views]))

    def arguments(self, buffers, n, layer):
        """For `forward`."""
        layers = range(LAYERS) if self.all_layers else [layer]
        given = {}
        for i, (views, buffer) in enumerate(zip(self.views, buffers, strict=True)):
            given[f"buffer_{i}"] = buffer
            for j, each in enumerate(layers):
                made = views.take(buffer, 0, views.cut, n, each)
                given |= {f"view_{i}_{j}_{k}": x for k, x in enumerate(made if type(made) is tuple else [made])}
        if self.holder != "arguments":
            module = torch.nn.Module()
            for name, x in given.items():
                module.register_buffer(name, x) if self.holder == "buffers" else setattr(module, name, x)
            given = module
        index = torch.arange(n, device=self.device)
        batch = batch_of([(2, layer, n)], self.device)
        dense = (
            x.to(self.device, torch.int32) for x in (P.repeat(4, 1), torch.full((4,), P_DELTA), torch.full((4,), 10))
        )
        v = (index[:, None, None] + layer).expand(n, HEADS, DIM).to(self.dtype)
        return given, layer, index + 1, index * 2 * PAGE + 2, v, batch, tuple(dense)

    def forward(self, given, layer, positions, *rest):
        get = given.__getitem__ if self.holder == "arguments" else lambda name: getattr(given, name)
        n, results = positions.size(0), []
        made = {i: get(f"buffer_{i}") * 1 for i, views in enumerate(self.views) if views.is_made_inside}
        for j, each in enumerate(range(LAYERS) if self.all_layers else [layer]):
            written = []
            for i, views in enumerate(self.views):
                if views.steps and views.cut == len(views.steps) and type(views.steps[-1]) is Pair:
                    written += [get(f"view_{i}_{j}_0"), get(f"view_{i}_{j}_1")]
                else:
                    x = made[i] if i in made else get(f"view_{i}_{j}_0")
                    x = views.take(x, views.cut, len(views.steps), n, each)
                    written += x if type(x) is tuple else [x]
            results += self._read(written, get)
            self._write(written, positions, *rest)
            results += self._read(written, get)
        return results + list(made.values())

    def _read(self, written, get):
        if self.reads is None:
            return []
        last = written[-1] if self.reads == "views" else get(f"buffer_{len(self.views) - 1}")
        return [last[(slice(40 if last.dim() == 1 else 3),) * last.dim()].float() + 1]

    def _write(self, written, positions, slots, v, batch, dense):
        op, state = getattr(torch.ops.prelayer, self.op), self.state
        if self.op == "apply_rope_":
            self.rope.rotate_(positions, *written, heads_first=False)
        elif self.op == "apply_rope_qkv_":
            self.rope.rotate_qkv_(positions, *written, HEADS, HEADS, heads_first=False)
        elif self.op == "apply_rope_and_cache_":
            self.rope.rotate_and_cache_(positions, *written[:2], v, *written[2:], slots, heads_first=False)
        elif self.op == "prepare_inputs":
            state.prepare(positions, *batch, out=tuple(written))
        elif self.op == "prepare_positions":
            op(*written, state.position_table, *batch)
        elif self.op == "overlay_embeds":
            op(*written, state.row_table, *batch)
        else:
            op(*written, *dense[:2], *batch[:2], dense[2], batch[2])


def largest_allocation(call, device):
    """The call's result, and the bytes of the largest buffer that it took."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        result = call()
    return result, max((event.nbytes() for event in profile.profiler.kineto_results.events()), default=0)
