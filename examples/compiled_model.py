"""A model that calls torch.ops.prelayer, under torch.compile and, on a GPU, in a captured CUDA graph.

It is compiled and captured once, on text. An image request that arrives later needs neither again.
"""

import prelayer
import torch
from torch import Tensor, nn

HIDDEN, NUM_SLOTS, NUM_TOKENS = 64, 4, 8


class Model(nn.Module):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, HIDDEN, device=device)
        self.layer = nn.Linear(HIDDEN, HIDDEN, device=device)
        self.inputs = prelayer.InputState(
            self.embedding.weight, max_num_reqs=NUM_SLOTS, max_num_tokens=NUM_TOKENS, num_dims=3
        )

    def forward(self, ids: Tensor, slots: Tensor, starts: Tensor, computed: Tensor) -> tuple[Tensor, Tensor]:
        # self.inputs.prepare(ids, slots, starts, computed) does just this: whole buffers in, slices out.
        state, n = self.inputs, ids.size(0)
        tables = state.row_table, state.position_table
        torch.ops.prelayer.prepare_inputs(
            state.embeds, state.positions, *tables, self.embedding.weight, ids, slots, starts, computed
        )
        return self.layer(state.embeds[:n]), state.positions[:, :n]


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(device)
    compiled = torch.compile(model, fullgraph=True)

    # A graph reads the same tensors at every replay. The second request is padding for now.
    ids = torch.arange(NUM_TOKENS, device=device)
    slots, starts = torch.tensor([0, -1], device=device), torch.tensor([0, 8, 8], device=device)
    computed = torch.zeros(NUM_SLOTS, dtype=torch.int64, device=device)
    hidden, positions = compiled(ids, slots, starts, computed)
    print("text: ", positions.tolist())
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden, positions = compiled(ids, slots, starts, computed)

    # Slot 3 brings a text token and a 2 x 2 image, while slot 0 decodes. Two tokens are left as padding.
    image = torch.randn(4, HIDDEN, device=device)
    layout = prelayer.Layout.from_dense([[0, 1, 1, 1, 1], [0, 1, 1, 2, 2], [0, 1, 2, 1, 2]])
    model.inputs.add_request(3, layout, rows=[(1, image)])
    slots.copy_(torch.tensor([0, 3]))
    starts.copy_(torch.tensor([0, 1, 6]))
    computed[0] = 8
    if device == "cuda":
        graph.replay()
    else:
        hidden, positions = compiled(ids, slots, starts, computed)
    model.inputs.check()
    print("mixed:", positions.tolist())
    print("the image reached the layer:", torch.allclose(hidden[2:6], model.layer(image), atol=1e-5))


if __name__ == "__main__":
    main()
