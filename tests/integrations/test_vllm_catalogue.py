"""The soft prompts of `prelayer serve`, without the server."""

import asyncio
import threading
import weakref

import pytest
import torch
import transformers
from prelayer.integrations.vllm import catalogue as module
from prelayer.integrations.vllm.catalogue import Catalogue, Limits, Source, checked_entries
from prelayer.integrations.vllm.embeds import check_scaling
from support.adapters import adapter_rows, saved_adapter

NAMES = "abcd"


@pytest.fixture
def catalogue(tmp_path):
    paths = [saved_adapter(tmp_path, i, adapter_rows(i)).prompt_adapter_local_path for i in range(1, 5)]
    entries = checked_entries(map(Source, NAMES, paths), ["base"], Limits(8, torch.bfloat16, 64))
    return Catalogue(entries, 2, torch.bfloat16)


@pytest.fixture
def reads(monkeypatch):
    """The names that were read from disk, and a gate at which reads of "b" wait."""
    names, gate, read = [], threading.Event(), module._read

    def noting(entry):
        names.append(entry.request.prompt_adapter_name)
        assert names[-1] != "b" or gate.wait(120)
        return read(entry)

    monkeypatch.setattr(module, "_read", noting)
    yield names, gate
    gate.set()


def test_only_the_recently_used_stay_in_memory(catalogue, reads):
    async def use(names):
        held = {}
        for name in names:
            rows = await catalogue.rows(name)
            assert (rows.dtype, rows.tolist()) == (torch.bfloat16, adapter_rows(NAMES.index(name) + 1).tolist())
            held[name] = weakref.ref(rows)
        return held

    held = asyncio.run(use("acadac"))
    assert reads[0] == list("acdc")
    assert [name for name, rows in held.items() if rows() is not None] == ["a", "c"]


def test_a_slow_read_is_shared_stalls_nobody_and_outlives_a_hang_up(catalogue, reads):
    async def scene():
        await catalogue.rows("a")
        leaver, stayer = (asyncio.create_task(catalogue.rows("b")) for _ in range(2))
        while "b" not in reads[0]:
            await asyncio.sleep(0.01)
        leaver.cancel()
        assert [len(await catalogue.rows(name)) for name in "ac"] == [2, 4]
        assert not stayer.done()
        reads[1].set()
        return await stayer

    assert asyncio.run(scene()).tolist() == adapter_rows(2).tolist()
    assert reads[0] == list("abc")


def test_a_failed_read_is_tried_again(catalogue, tmp_path):
    (tmp_path / "adapter-1").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        asyncio.run(catalogue.rows("a"))
    (tmp_path / "away").rename(tmp_path / "adapter-1")
    assert asyncio.run(catalogue.rows("a")).tolist() == adapter_rows(1).tolist()


def test_a_model_that_vllm_scales_otherwise_is_refused():
    with pytest.raises(ValueError, match="'falcon_h1'.*embedding_multiplier, 5.0"):
        check_scaling(transformers.FalconH1Config(embedding_multiplier=5.0))
    for config in (
        transformers.FalconH1Config(embedding_multiplier=1.0),
        transformers.GraniteConfig(embedding_multiplier=5.0),
    ):
        check_scaling(config)
