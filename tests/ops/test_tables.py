"""Python's offsets and codes, against the C++ that reads them."""

import os
import subprocess

import pytest
from prelayer._checks import MAX_DIMS
from prelayer.ops import tables
from support import ROOT

pytestmark = pytest.mark.one_way
RECORDS = {
    "Header": tables.HEADER,
    "RowSpan": tables.ROW_SPAN,
    "RowEntry": tables.ROW_ENTRY,
    "PositionEntry": tables.POSITION_ENTRY,
}


def claims():
    for struct, record in RECORDS.items():
        yield f"sizeof({struct}) == {record.size}"
        ends = [*record.offsets.values(), record.size][1:]
        for (field, offset), end in zip(record.offsets.items(), ends, strict=True):
            member = f"spans.{field}" if struct == "PositionEntry" and field not in ("faults", "num_tokens") else field
            yield f"offsetof({struct}, {member}) == {offset} && sizeof({struct}{{}}.{member}) == {end - offset}"
    for fault in tables.Fault:
        yield f"k{fault.name.title().replace('_', '')} == {fault.value}"
    for dtype, code in tables.DTYPE_CODES.items():
        yield f"int(DType::k{str(dtype).removeprefix('torch.').title().replace('Bf', 'BF')}) == {code}"
    yield f"int(DType::kFloat8E4M3) == {len(tables.DTYPE_CODES)}"  # the first that no table holds
    yield f"cuda::kMaxLaunchBytes == {tables.MAX_LAUNCH_BYTES}"
    yield f"kMaxDims == {MAX_DIMS}"


def complaints(claims):
    lines = ["#include <cstddef>", '#include "tables.h"', '#include "cuda/writes.h"', "using namespace prelayer;"]
    source = "\n".join(lines + [f'static_assert({claim}, "{claim}");' for claim in claims])
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'csrc'}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    return result.stderr if result.returncode else ""


def test_the_compiler_agrees_with_every_offset():
    assert not complaints(claims())
    assert "sizeof(Header) == 1" in complaints(["sizeof(Header) == 1"])
