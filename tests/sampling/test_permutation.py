import pytest

from pyloader import _core

from order_specification import derive, permute


def shuffled(size, seed, epoch, start=0, count=None):
    recipe = _core.chunks_recipe([size], 0)
    return _core.Schedule(recipe, shuffle=True, seed=seed, epoch=epoch, start=start, batch_size=count or size).deal(0)[
        0
    ]


@pytest.mark.parametrize("size", [1, 2, 37, 256, 257, 10**6 + 3, 10**12, 2**63 - 1])
def test_matches_the_specification(size):
    start, count = size // 2, min(40, size - size // 2)
    expected = [permute(size, derive(5, 2), position) for position in range(start, start + count)]
    assert shuffled(size, 5, 2, start, count) == expected


def test_pinned_vectors():
    """Users' saved positions mean nothing under another order, so these must never change."""
    assert shuffled(10, 0, 0) == [3, 2, 9, 5, 8, 4, 6, 0, 1, 7]
    assert shuffled(10**12, 42, 7, 5 * 10**11, 3) == [540959284816, 150352170563, 245992074364]
