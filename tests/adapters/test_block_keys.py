"""Prefix-cache keys: equal just where the model has read the same."""

import hashlib
import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prelayer import Layout, LRUCacheWorkerPromptAdapterManager, block_keys, load_soft_prompt
from support import P, read_cases
from support.adapters import adapter_rows, manager_of, saved_adapter

ROWS = torch.tensor([[1.0, -2.0], [0.5, 3.0], [4.0, 0.0]])


def sha(data):
    return hashlib.sha256(data).digest()


def test_the_encoding_is_the_documented_one():
    rows = [sha(b"R\x07float32" + struct.pack("<2f", *row)) for row in ROWS.tolist()]
    blocks = [
        struct.pack("<2q", 7, -1) + rows[0] + b"\x00",
        struct.pack("<2q", -1, -1) + rows[1] + rows[2] + b"\x02" + struct.pack("<4d", 1, 1, 2, 3),
        struct.pack("<2q", 8, 9) + b"\x01" + struct.pack("<2d", 6, 7),
    ]
    expected = [sha(b"prelayer.block_keys.v1" + b"tenant")]
    for block in blocks:
        expected.append(sha(b"B" + struct.pack("<I", 2) + block + expected[-1]))
    layout = Layout.from_dense([[0, 1, 1, 1, 6], [0, 1, 2, 3, 6]])
    assert block_keys([7, 0, 0, 0, 8, 9, 10], 2, [(1, ROWS)], layout, b"tenant") == expected[1:]


def test_stored_keys_stay_valid(device):
    """These values may change only together with the version in the encoding."""
    assert block_keys([1, 2, 3, 4], 4)[0].hex() == "dafe12f25dc786f22db7605316ba20e0d75197e5d2c4188c17e732b7a81385a8"
    rows = [(2, ROWS.repeat(2, 1).to(device, torch.bfloat16))]
    keys = block_keys(torch.arange(12, device=device), 4, rows, Layout.from_dense(P), b"salt")
    assert keys[-1].hex() == "1d2978e5b24c6a6df6fe243a9702891ad333ad6f4ea7d211a816629bfa6818f2"


@pytest.mark.parametrize("case", read_cases("block_keys.jsonl"), ids=lambda case: case["name"])
def test_keys_that_the_first_release_stored(device, case):
    rows = [(at, torch.tensor(values).to(device, getattr(torch, dtype))) for at, dtype, values in case["rows"]]
    layout = case["positions"] and Layout.from_dense(case["positions"])
    keys = block_keys(case["token_ids"], case["block_size"], rows, layout, case["salt"].encode())
    assert [key.hex() for key in keys] == case["keys"]


# A token is an id or one of two rows, with a position on each of two axes relative to its index.
TOKEN = st.tuples(st.sampled_from([0, 1, "a", "b"]), st.sampled_from([(0, 0), (0, 0), (1, 1), (0, 1), (0.5, 0)]))


def keys_of(tokens, size, salt):
    rows = [(i, ROWS["ab".index(what)][None]) for i, (what, _) in enumerate(tokens) if isinstance(what, str)]
    positions = [[i + shift[axis] for i, (_, shift) in enumerate(tokens)] for axis in range(2)]
    return block_keys([what for what, _ in tokens], size, rows, Layout.from_dense(positions), salt)


@given(*[st.lists(TOKEN, max_size=6)] * 3, st.integers(1, 3), st.sampled_from([b"", b"\0"]))
def test_keys_are_equal_just_where_prefixes_are(shared, left, right, size, salt):
    left, right = shared + left, shared + right
    ours, theirs = keys_of(left, size, b""), keys_of(right, size, salt)
    assert len(ours) == len(left) // size
    for block, (one, other) in enumerate(zip(ours, theirs, strict=False), start=1):
        assert (one == other) == (left[: block * size] == right[: block * size] and not salt)


def test_how_a_request_is_written_down_does_not_show():
    ids, text = list(range(8)), torch.arange(8.0).expand(3, 8).clone()
    text[:, 0] = -0.0
    layouts = [None, Layout.text(8), Layout.text(3, 1), Layout.text(2, 4).after_text(3), Layout.from_dense(text)]
    assert len({tuple(block_keys(ids, 2, layout=layout)) for layout in layouts}) == 1
    assert block_keys(ids, 2, layout=Layout.from_dense(P)) == block_keys(ids, 2, layout=Layout.from_dense(P.float()))
    assert block_keys(ids, 2, layout=Layout.from_dense(P))[0] == block_keys(ids, 2)[0]
    split = iter([(2, ROWS[1:].T.contiguous().T), (1, torch.nn.Parameter(ROWS[:1])), (6, ROWS[:0])])
    assert block_keys([0, -5, None, 2**70, 4, 5], 2, split) == block_keys(torch.arange(6), 2, [(1, ROWS)])


def test_the_same_bytes_read_otherwise_get_other_keys():
    half = ROWS.half()
    variants = [[(0, half)], [(0, half.view(torch.bfloat16))], [(0, half.view(torch.float32))], [(1, half)]]
    variants += [[(0, half.view(2, 3))], []]
    assert len({block_keys([0] * 4, 4, rows)[0] for rows in variants}) == len(variants)
    assert block_keys([0] * 4, 2)[1] != block_keys([0] * 4, 4)[0]


def loaded_rows(tmp_path, device):
    manager = manager_of(LRUCacheWorkerPromptAdapterManager, device=device)
    manager.add_adapter(saved_adapter(tmp_path, 3, adapter_rows(3)))
    return manager.get_rows(3)


def test_requests_share_the_blocks_of_an_adapter_until_its_rows_change(tmp_path, device):
    sources = [loaded_rows(tmp_path, device), load_soft_prompt(tmp_path)]
    keys = [block_keys([0] * 4 + [i, i], 2, [(0, sources[i % 2])]) for i in range(6)]
    assert [len(set(block)) for block in zip(*keys, strict=True)] == [1, 1, 6]
    sources[0].data.add_(1)  # which torch does not count as a change
    assert block_keys([0] * 4, 2, [(0, sources[0])])[0] != keys[0][0]


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (([1], 0), ValueError, "block_size"),
        (([1, -1], 1), ValueError, r"token_ids\[1\]"),
        (([1.0], 1), TypeError, r"token_ids\[0\]"),
        ((torch.ones(1, 2, dtype=torch.int64), 1), TypeError, r"token_ids\[0\]"),
        (("text", 1), TypeError, "token_ids"),
        (([1, 2], 1, [(0, ROWS)]), ValueError, "past the 2 token_ids"),
        (([0] * 9, 1, [(0, ROWS), (2, ROWS)]), ValueError, "overlaps"),
        (([0] * 9, 1, [(0, ROWS), (3, ROWS.T)]), ValueError, r"rows\[1\] must have shape"),
        (([0] * 9, 1, ROWS), TypeError, "pairs"),
        (([1], 1, (), P), TypeError, "layout"),
        (([1], 1, (), None, "salt"), TypeError, "salt must be bytes"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        block_keys(*arguments)


def test_no_full_block_gives_no_key():
    assert block_keys([], 4) == block_keys([1], 2**31 - 1, layout=Layout.from_dense(P)) == []
