import math

import pytest

from pyloader import _core

MASK = 2**64 - 1


def scramble(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & MASK
    return x ^ (x >> 31)


def derive(key, label):
    return scramble(scramble(key) ^ label)


def specified(size, key, value):
    """The permutation as docs/format.md gives it."""
    height = max(16, math.isqrt(size - 1) + 1)
    sides = height, max(16, -(-size // height))
    cell = list(divmod(value, sides[1]))
    while True:
        for number in range(8):
            mixed = ((cell[1 - number % 2] ^ derive(key, number)) * 0xBF58476D1CE4E5B9) & MASK
            mixed = ((mixed ^ (mixed >> 32)) * 0x94D049BB133111EB) & MASK
            cell[number % 2] = (cell[number % 2] + ((mixed >> 32) * sides[number % 2] >> 32)) % sides[number % 2]
        if (value := cell[0] * sides[1] + cell[1]) < size:
            return value


def shuffled(size, seed, epoch, start=0, count=None):
    order = _core.FullShuffle(size, _core.derive(seed, epoch))
    return _core.Schedule(order, start, count or size, 0, 1, False, False).deal(0)[0]


@pytest.mark.parametrize("size", [1, 2, 37, 256, 257, 10**6 + 3, 10**12, 2**63 - 1])
def test_matches_the_specification(size):
    start, count = size // 2, min(40, size - size // 2)
    expected = [specified(size, derive(5, 2), position) for position in range(start, start + count)]
    assert shuffled(size, 5, 2, start, count) == expected


def test_pinned_vectors():
    """Users' saved positions mean nothing under another order, so these must never change."""
    assert shuffled(10, 0, 0) == [3, 2, 9, 5, 8, 4, 6, 0, 1, 7]
    assert shuffled(10**12, 42, 7, 5 * 10**11, 3) == [540959284816, 150352170563, 245992074364]
