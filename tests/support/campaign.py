"""Random operations on the three state classes, beside a reference made of lists.

Every row that a step can give is a row of one table, so the reference deals in row numbers:

    0: zeros | 1 to VOCAB: the embedding weight | the rest: what requests bring

Nothing in a round waits for the device. Results are logged there, and compared when the round ends.
"""

import collections
import contextlib
import itertools
import random

import torch
from prelayer import InputState, Layout, PromptEmbedsState, RopeState

from support import Batch, FixedModel, input_batch, new_request
from support.stress import DTYPE, is_gpu

SLOTS, MAX_REQS, MAX_TOKENS, MAX_LEN, DIMS, HIDDEN, VOCAB, POOL = 12, 4, 24, 400, 3, 24, 50, 4096
ROUND = 500
OPERATIONS = {"admit": 2, "replace": 2, "set rows": 2, "remove": 2, "step": 3, "replay": 1}
ORIGIN = (0,) * DIMS
TEXT = [], 0


def random_prompt(rng):
    """The position of each token, and a delta. A long one is too large to ride in a launch's arguments."""
    if rng.random() < 0.03:
        return [(rng.randrange(999), rng.randrange(999), i) for i in range(rng.randrange(300, MAX_LEN))], 7
    points = []
    for _ in range(rng.randint(1, 4)):
        at = max(map(max, points), default=-1) + 1
        rows, columns = range(rng.randint(1, 4)), range(rng.randint(1, 5))
        text, image = [(at + c,) * DIMS for c in columns], [(at, at + r, at + c) for r in rows for c in columns]
        points += rng.choice([text, image])
    return points, rng.randint(-9, 9)


def position(prompt, index):
    points, delta = prompt
    return points[index] if index < len(points) else (index + delta,) * DIMS


class Subject:
    """A state and its reference. `step` returns (embeds, positions), and `expected` one token of the same."""

    def __init__(self, rng, table):
        self.rng, self.table, self.host_table = rng, table, table.cpu()
        self.prompts, self.rows = {}, {}
        self.known_prompts = [random_prompt(rng) for _ in range(200)]
        self.dense = [torch.tensor(points).T for points, _ in self.known_prompts]

    def new_prompt(self):
        i, shift = self.rng.randrange(len(self.dense)), self.rng.randrange(1000)
        points, delta = self.known_prompts[i]
        return ([(t + shift, h + shift, w + shift) for t, h, w in points], delta), self.dense[i] + shift

    def new_rows(self, count):
        """Memory of their own, which only the state keeps alive, and the number of the first."""
        first, form = self.rng.randrange(1 + VOCAB, len(self.table) - count), self.rng.random()
        rows = (self.host_table if form < 0.15 else self.table)[first : first + count]
        return rows.float() if form > 0.85 else rows.clone(), first

    def remove(self, slot):
        self.prompts.pop(slot, None)
        self.rows.pop(slot, None)


class Inputs(Subject):
    def __init__(self, rng, table):
        super().__init__(rng, table)
        self.state = InputState(table[1 : 1 + VOCAB], SLOTS, MAX_TOKENS, DIMS)

    def new_spans(self, slot):
        spans, offset, self.rows[slot] = [], 0, {}
        for _ in range(self.rng.randrange(4)):
            offset, count = offset + self.rng.randrange(6), self.rng.randrange(12)
            rows, first = self.new_rows(count)
            spans.append((offset, rows))
            self.rows[slot].update((offset + i, first + i) for i in range(count))
            offset += count
        self.rng.shuffle(spans)
        return spans

    def admit(self, slot):
        prompt, dense = self.new_prompt() if self.rng.random() < 0.7 else (TEXT, None)
        self.prompts[slot] = prompt
        layout = None if dense is None else Layout.from_dense(dense, prompt[1])
        self.state.add_request(slot, layout, self.new_spans(slot), copy=self.rng.random() < 0.1)

    def set_rows(self, slot):
        self.state.set_rows(slot, self.new_spans(slot))

    def remove(self, slot):
        super().remove(slot)
        self.state.remove_request(slot)

    def step(self, ids, lens, batch):
        return self.state.prepare(ids, *batch)

    def expected(self, slot, index, token_id, prefill_len):
        if slot is None:
            return 0, ORIGIN
        return self.rows.get(slot, {}).get(index, 1 + token_id), position(self.prompts.get(slot, TEXT), index)


class Positions(Subject):
    def __init__(self, rng, table):
        super().__init__(rng, table)
        self.state = RopeState(DIMS, SLOTS, MAX_TOKENS, MAX_LEN, table.device)

    def admit(self, slot):
        (points, delta), dense = self.prompts[slot], _ = self.new_prompt()
        self.state.init_prefill_positions(slot, FixedModel(dense, delta), [0] * len(points), [])

    def set_rows(self, slot):
        """It has no rows. Its partial change is to overwrite the first columns."""
        (points, delta), dense = self.new_prompt()
        self.prompts[slot] = points + self.prompts.get(slot, TEXT)[0][len(points) :], delta
        self.state.update_prefill_positions(slot, dense, delta)

    def remove(self, slot):
        super().remove(slot)
        self.state.init_prefill_positions(slot, FixedModel(Layout.text(0), 0), [], [])

    def step(self, ids, lens, batch):
        self.state.positions.zero_()
        self.state.prepare_positions(batch.idx_mapping, batch.query_start_loc, lens, batch.num_computed_tokens)
        return None, self.state.get_positions(len(ids))

    def expected(self, slot, index, token_id, prefill_len):
        if slot is None:
            return 0, ORIGIN
        points, delta = self.prompts.get(slot, TEXT)
        if index >= prefill_len:
            return 0, (index + delta,) * DIMS
        return 0, points[index] if index < len(points) else ORIGIN


class Overlay(Subject):
    def __init__(self, rng, table):
        super().__init__(rng, table)
        self.state = PromptEmbedsState(SLOTS, HIDDEN, DTYPE, table.device)
        self.ids = itertools.count()

    def admit(self, slot, req_id=None):
        req_id = next(self.ids) if req_id is None else req_id
        count = self.rng.randrange(40) if self.rng.random() < 0.97 else 2 * MAX_LEN
        rows, first = self.new_rows(count)
        mask = [self.rng.random() < 0.4 for _ in range(count)] if self.rng.random() < 0.6 else None
        self.prompts[slot] = req_id
        self.rows[slot] = {i: first + i for i in range(count) if mask is None or not mask[i]}
        self.state.add_request(slot, new_request(req_id, rows, mask))

    def set_rows(self, slot):
        """The request of this slot comes back with other rows, in any slot."""
        req_id = self.prompts.get(slot)
        super().remove(slot)
        self.admit(self.rng.randrange(SLOTS), req_id)

    def remove(self, slot):
        self.state.remove_request(self.prompts.get(slot))
        super().remove(slot)

    def step(self, ids, lens, batch):
        embeds = self.table.new_zeros(len(ids), HIDDEN)
        self.state.apply(input_batch(batch), batch.num_computed_tokens, embeds)
        return embeds, None

    def expected(self, slot, index, token_id, prefill_len):
        return self.rows.get(slot, {}).get(index, 0), ORIGIN


def random_step(rng):
    """A step's arguments as one list, padded as for a graph, and what `expected` takes for each token."""
    ids, lens = rng.choices(range(VOCAB), k=MAX_TOKENS), rng.choices(range(60), k=SLOTS)
    slots, starts, computed, tokens = [], [0], [0] * SLOTS, []
    for slot in rng.sample(range(SLOTS), MAX_REQS):
        count = rng.choice([0, 1, 1, 3, 6, 6])
        computed[slot] = first = rng.randrange(30 if rng.random() < 0.9 else MAX_LEN + 20)
        tokens += [(slot, first + i, ids[starts[-1] + i], lens[slot]) for i in range(count)]
        slots.append(slot if count else -1)
        starts.append(len(tokens))
    return ids + lens + slots + starts + computed, tokens + [(None, 0, 0, 0)] * (MAX_TOKENS - len(tokens))


def arguments_of(packed):
    ids, lens, *batch = packed.split_with_sizes([MAX_TOKENS, SLOTS, MAX_REQS, MAX_REQS + 1, SLOTS])
    return ids, lens, Batch(*batch)


class Campaign:
    """Steps run on the current stream. With `side_stream`, a GPU's admissions and their rows come from another."""

    def __init__(self, device, seed, side_stream=False):
        self.device, self.rng, self.counts = device, random.Random(seed), collections.Counter()
        self.table = torch.randn(1 + VOCAB + POOL, HIDDEN).to(device, DTYPE)
        self.table[0] = 0
        self.subjects = [kind(self.rng, self.table) for kind in (Inputs, Positions, Overlay)]
        self.side = torch.cuda.Stream() if side_stream and is_gpu(device) else None
        self.static = torch.tensor(random_step(self.rng)[0], dtype=torch.int32, device=device)
        self.replays = {subject: self._captured(subject) for subject in self.subjects}
        if is_gpu(device):
            torch.cuda.synchronize()

    def _captured(self, subject):
        """A CPU has no graphs: there, a replay is a call on the same tensors every time."""
        arguments = arguments_of(self.static)
        subject.step(*arguments)
        if not is_gpu(self.device):
            return lambda: subject.step(*arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = subject.step(*arguments)
        return lambda: graph.replay() or result

    def run_round(self, delay=None):
        """`delay` is called before the first operation, to hold the device back."""
        rng = self.rng
        names = rng.choices(list(OPERATIONS), list(OPERATIONS.values()), k=ROUND)
        steps = [random_step(rng) for name in names if name in ("step", "replay")]
        packed = torch.tensor([values for values, _ in steps], dtype=torch.int32, device=self.device)
        embeds = self.table.new_zeros(len(steps), MAX_TOKENS, HIDDEN)
        positions = torch.zeros(len(steps), DIMS, MAX_TOKENS, dtype=torch.int64, device=self.device)
        if delay is not None:
            delay()
        expected, history = [], []
        for name, subject in zip(names, rng.choices(self.subjects, [3, 1, 1], k=ROUND), strict=True):
            if name not in ("step", "replay"):
                self._change(name, subject)
                continue
            i = len(expected)
            if name == "replay":
                self.static.copy_(packed[i])
                result = self.replays[subject]()
            else:
                result = subject.step(*arguments_of(packed[i]))
            for log, tensor in zip((embeds, positions), result, strict=True):
                if tensor is not None:
                    log[i] = tensor
            expected.append([subject.expected(*token) for token in steps[i][1]])
            history.append((name, type(subject).__name__))
        self.counts.update(names)
        self._compare(embeds.cpu(), positions.cpu(), expected, history)

    def _change(self, name, subject):
        taken = list(subject.prompts)
        slots = [slot for slot in range(SLOTS) if slot not in taken] if name == "admit" else taken
        slot = self.rng.choice(slots or range(SLOTS))
        with contextlib.nullcontext() if self.side is None else torch.cuda.stream(self.side):
            {"set rows": subject.set_rows, "remove": subject.remove}.get(name, subject.admit)(slot)

    def _compare(self, embeds, positions, expected, history):
        numbers = torch.tensor([[number for number, _ in tokens] for tokens in expected])
        points = torch.tensor([[point for _, point in tokens] for tokens in expected])
        right = {"rows": embeds == self.subjects[0].host_table[numbers], "positions": positions.mT == points}
        for what, same in right.items():
            wrong = (~same.all(-1)).nonzero().tolist()
            assert not wrong, f"wrong {what} at (step, token) {wrong[:5]}, first in {history[wrong[0][0]]}"

    def empty(self):
        for subject in self.subjects:
            for slot in range(SLOTS):
                subject.remove(slot)
            subject.state.check()
