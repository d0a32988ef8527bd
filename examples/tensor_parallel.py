"""Two processes each hold a shard of the vocabulary. One all-reduce gives both the whole step's embeddings."""

import datetime
import tempfile
from pathlib import Path

import prelayer
import torch
import torch.distributed as dist

VOCABULARY, HIDDEN, SHARD, WORLD = 101, 32, 64, 2  # the last shard is padded, as engines do


def run(rank: int, folder: str) -> None:
    store = dist.FileStore(str(Path(folder, "store")), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=datetime.timedelta(seconds=120))
    torch.manual_seed(0)  # every rank is sent the same requests
    for dtype in (torch.float32, torch.bfloat16):
        weight = torch.randn(WORLD * SHARD, HIDDEN).to(dtype)
        soft_prompt, image = torch.randn(3, HIDDEN).to(dtype), torch.randn(4, HIDDEN).to(dtype)
        start, stop = rank * SHARD, min((rank + 1) * SHARD, VOCABULARY)
        state = prelayer.InputState(
            weight[start : start + SHARD].clone(),
            max_num_reqs=2,
            max_num_tokens=16,
            num_dims=3,
            vocab_range=(start, stop),
            write_rows=rank == 0,
        )
        layout = prelayer.place_media({"model_type": "qwen2_5_vl"}, 7, [prelayer.Media("image", 1, (1, 4, 4))])
        state.add_request(0, rows=[(0, soft_prompt)])
        state.add_request(1, layout, rows=[(1, image)])

        # Slot 1 resumes inside its image. Ids under rows fall in both shards, and the last token is padding.
        ids = torch.tensor([5, 99, 70, 63, 64, 0, 80, 1, 0, 100, 7])
        embeds, positions = state.prepare(ids, torch.tensor([1, 0]), torch.tensor([0, 5, 10]), torch.tensor([0, 2]))
        dist.all_reduce(embeds)

        whole = torch.cat([image[1:], weight[[63, 64]], soft_prompt, weight[[0, 100]], weight.new_zeros(1, HIDDEN)])
        line = f"rank {rank}, {dtype}: exact: {torch.equal(embeds, whole)}, widths: {positions[2].tolist()}\n"
        print(line, end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared:
        torch.multiprocessing.spawn(run, (shared,), nprocs=WORLD)
