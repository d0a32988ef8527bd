"""Seeded damage to values and bytes, and the check that a reader takes it or refuses it properly."""

import json
import math
import random
import traceback

from support.stress import sized

NUMBERS = [0, 1, -1, 2, 3, 7, 255, 2**24, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, 2**63, 2**64, 10**400, -(10**400)]
FLOATS = [0.0, -0.0, 0.5, 2.0, -1.5, 1e-320, 1e-40, 1e9, 3e38, 1e99, 1e308, math.inf, -math.inf, math.nan]
STRINGS = ["", " ", "1", "auto", "yarn", "\x1b[2J\x9b\x07", "\0", "\ud800", "é\u2028", "..", "x" * 9000]
OTHERS = [None, True, False, [], {}, [[]], [None], [1, 2, 3], {"": {}}, {"__float__": "NaN"}, {"__float__": []}]
JSON_VALUES = NUMBERS + FLOATS + STRINGS + OTHERS
MAX_MESSAGE = 3000


def mutated(rng, value, values=JSON_VALUES, keys=()):
    """A copy of nested dicts, lists and tuples with one change. `keys` may be added to a dict."""
    if isinstance(value, dict) and rng.random() < 0.97:
        if keys and rng.random() < 0.2:
            return {**value, rng.choice(keys): rng.choice([rng.choice(values), value])}
        if value:
            key = rng.choice(list(value))
            if rng.random() < 0.1:
                return {name: item for name, item in value.items() if name != key}
            return {**value, key: mutated(rng, value[key], values, keys)}
    if isinstance(value, list | tuple) and value and rng.random() < 0.9:
        i, kind = rng.randrange(len(value)), type(value)
        new = rng.choice([[], [value[i]] * 2, [rng.choice(value)]] + [[mutated(rng, value[i], values, keys)]] * 5)
        return value[:i] + kind(new) + value[i + 1 :]
    if type(value) in (int, float) and abs(value) < 2**64 and rng.random() < 0.7:
        return rng.choice([value + 1, value - 1, value * 2, -value, value + 0.0, *rng.sample(NUMBERS + FLOATS, 5)])
    if type(value) is bytes and rng.random() < 0.9:
        return damaged(rng, value)
    return rng.choice([rng.choice(values)] * 9 + [[value]])


def spoilt(rng, value, **options):
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        value = mutated(rng, value, **options)
    return value


def damaged(rng, data):
    """Bytes that were cut, repeated or overwritten, mostly near an end, where formats keep their structure."""
    near = rng.randrange(min(len(data), 700) + 1)
    at = rng.choice([near, near, len(data) - near, rng.randrange(len(data) + 1)])
    word = rng.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\xff" * 4, b"\0\0\xc0\x7f", rng.randbytes(4)])
    byte = rng.choice([rng.randbytes(1), bytes([rng.choice(b'0129[]{}",:-e\\\n')])])
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + rng.randint(1, 8) :],
            data[:at] + data[max(at - 8, 0) :],
            *[data[: at // 4 * 4] + word + data[at // 4 * 4 + 4 :]] * 2,
            *[data[:at] + byte + data[at + 1 :]] * 3,
        ]
    )


def spoilt_json(rng, value, **options):
    if rng.random() < 0.8:
        return json.dumps(spoilt(rng, value, **options)).encode()
    return damaged(rng, json.dumps(value, indent=rng.choice([None, 1])).encode(rng.choice(["utf-8", "utf-16"])))


def fuzz(attempt, count, errors=(TypeError, ValueError)):
    """Calls attempt(rng) under `count` seeds, or 25 times as many at full size.

    It must return, or raise one of `errors` from a `raise` of ours with a short message. Some attempts must
    be taken and some refused, by an error or by returning False.
    """
    faults, outcomes = {}, set()
    for seed in range(sized(count, 25 * count)):
        try:
            outcomes.add("refused" if attempt(random.Random(seed)) is False else "taken")
        except Exception as error:
            outcomes.add("refused")
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "/prelayer/" in frame.filename and "/tests/" not in frame.filename]
            meant = isinstance(error, OSError) or "_host." in frames[-1].line or frames[-1].line.startswith("raise")
            meant &= "incompatible function arguments" not in str(error) and bool(ours)
            if not isinstance(error, errors) or not meant or len(str(error)) > MAX_MESSAGE:
                frame = (ours or frames)[-1]
                place = f"{frame.filename.rpartition('/prelayer/')[2]}:{frame.lineno}"
                faults.setdefault((type(error), place), f"seed {seed}, {place}: {ascii(error)[:150]}")
    assert not faults, "\n".join(["", *faults.values()])
    assert outcomes == {"taken", "refused"}
