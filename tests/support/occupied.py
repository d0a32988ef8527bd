"""States that hold requests, and changes to make to them."""

import torch
from prelayer import InputState, Layout, PromptEmbedsState, RopeState

from support import P_DELTA, P, admit, batch_of, input_batch, new_request
from support.stress import DTYPE


class Occupied:
    """The three states, each with requests in slots 1 and 2."""

    def __init__(self, device, hidden=8):
        self.device, self.hidden = device, hidden
        self.inputs = InputState(self.rows(2), 4, 20, num_dims=3)
        self.rope, self.overlay = RopeState(3, 4, 20, 999, device), PromptEmbedsState(4, hidden, DTYPE, device)
        for slot in (1, 2):
            self.inputs.add_request(slot, Layout.from_dense(P + slot), [(1, self.rows(2)), (5, self.rows(3))])
            admit(self.rope, slot, P + slot, P_DELTA)
            self.overlay.add_request(slot, new_request(slot, self.rows(4), [False, True, False, False]))

    def rows(self, count):
        return torch.randn(count, self.hidden).to(self.device, DTYPE)

    def results(self):
        batch, ids = batch_of([(1, 0, 10), (2, 0, 10)], self.device), torch.arange(20, device=self.device) % 2
        overlaid, lens = torch.zeros_like(self.inputs.embeds), torch.full((4,), 10, device=self.device)
        self.overlay.apply(input_batch(batch), batch.num_computed_tokens, overlaid)
        self.rope.prepare_positions(batch.idx_mapping, batch.query_start_loc, lens, batch.num_computed_tokens)
        tensors = *self.inputs.prepare(ids, *batch), overlaid, self.rope.positions, self.rope.prefill_positions
        return [tensor.cpu().clone() for tensor in tensors]

    def gives(self, results):
        return all(map(torch.equal, self.results(), results))


NOISE = torch.arange(1500).view(3, 500) ** 2 % 1009
SPANS = [(0, torch.ones(2, 8)), (3, torch.ones(1, 8).half()), (6, torch.ones(8, 2).T)]
CHANGES = {
    "add_request": lambda s: s.inputs.add_request(1, Layout.from_dense(P + 9), SPANS),
    "add_request, long": lambda s: s.inputs.add_request(1, Layout.from_dense(NOISE), SPANS),
    "set_rows": lambda s: s.inputs.set_rows(1, SPANS),
    "init_prefill_positions": lambda s: admit(s.rope, 1, NOISE, 5),
    "update_prefill_positions": lambda s: s.rope.update_prefill_positions(1, NOISE[:, :4], 5),
    "prompt embeds": lambda s: s.overlay.add_request(1, new_request("new", torch.ones(4, 8), [0, 1, 0, 1])),
    "prompt embeds, moved": lambda s: s.overlay.add_request(1, new_request(2, torch.ones(400, 8), [0, 1] * 200)),
}
