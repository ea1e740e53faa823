"""Seeded damage to JSON values and to bytes."""

import copy
import random

from tests.support.effort import EFFORT

"""Multiplies the rounds of the fuzz and soak tests."""

NUMBERS = [0, 1, -1, 2, 3, 7, 17, 4096, 65_536, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 63, 10**30]
FRACTIONS = [0.0, 0.5, -0.5, 1e-45, 1e39, 1e308, float("nan"), float("inf")]
JUNK = [*NUMBERS, *FRACTIONS, None, True, False, "", " ", "x", "1", "\ud800", "\0", "../x", "{{", "🦉" * 3000]
JUNK += [[], {}, [[]], [None], [-1], [1 << 40], ["x"], [[1], []], {"": None}, {"type": "x"}, {"1": 1e9}, [{}]]


def rounds(name, count):
    """A generator for each round, so that a failure names the seed that repeats it."""
    for number in range(count * EFFORT):
        print(f"round {number}")
        yield random.Random(f"{name} {number}")


def junk(rng, like=None):
    """Often of the right type, which gets past the first check."""
    if isinstance(like, int | float) and not isinstance(like, bool) and rng.random() < 0.6:
        return rng.choice([like + 1, like - 1, like * 2, *NUMBERS] if isinstance(like, int) else FRACTIONS)
    return not like if isinstance(like, bool) and rng.random() < 0.6 else copy.deepcopy(rng.choice(JUNK))


def mutated(rng, value, names=()):
    """With one part replaced or removed, or one of `names` added. Shallow parts are the likeliest."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.03:
        return junk(rng, value)
    value, chance = copy.copy(value), rng.random()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if names and isinstance(value, dict) and chance < 0.4:
        value[rng.choice(names)] = junk(rng)
    elif chance > 0.88:
        del value[key]
    else:
        value[key] = mutated(rng, value[key], names) if rng.random() < 0.8 else junk(rng, value[key])
    return value


def damaged(rng, data, within=None):
    """Cut, spliced or overwritten, at a place in the first `within` bytes."""
    at = rng.randrange(min(len(data), within or len(data)) + 1)
    end = at + rng.choice([0, 1, 1, 2, 8, 100, len(data)])
    marks = [b"", b"\0", b'"', b"\r", b"\n", b",", b"\t", b"{", b"[" * 200, b"\xff\xfe", b"\xef\xbb\xbf", b"\xff" * 8]
    return data[:at] + rng.choice([*marks, rng.randbytes(min(end - at, 99)), data[at:end] * 2]) + data[end:]
