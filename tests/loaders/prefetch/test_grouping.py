"""torch's default_collate is the oracle."""

import collections
import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from pyloader import prefetch
from pyloader._util import native

from support import assert_same

Pair = collections.namedtuple("Pair", "a b")
DTYPES = "? u1 i1 i2 i4 i8 longlong u2 f2 f4 f8 c8 >f4 M8[s] U1 S1"
# Each makes the value for one row.
LEAVES = [
    int,
    float,
    str,
    lambda i: i % 2 == 0,
    lambda i: bytes(i),
    lambda i: None,
    lambda i: 2**63 - 2 + i,
    lambda i: [1, 0.5, True][i % 3],
    lambda i: [i] * i,
    lambda i: {"a": i, f"k{i}": 0},
    lambda i: torch.tensor(i),
    lambda i: torch.full((2, 3), i, dtype=torch.bfloat16),
    lambda i: torch.full((2, 3), i, dtype=[torch.int32, torch.float32][i % 2]),
    lambda i: torch.arange(6).reshape(2, 3).add(i).T,
    lambda i: torch.full((2,), 1j + i).conj(),
    lambda i: torch.zeros(i % 2, 2),
    lambda i: torch.zeros(0),
    lambda i: torch.full((20_000,), i),
    lambda i: np.arange(6).reshape(2, 3).T + i,
    lambda i: np.array(i, np.float32),
    *(lambda i, name=name: np.full((2, 1), i).astype(name) for name in DTYPES.split()),
    *(lambda i, name=name: np.array(i).astype(name)[()] for name in DTYPES.split()),
]
CONTAINERS = [list, tuple, lambda parts: dict(zip("abc", parts, strict=False)), lambda parts: Pair(parts, 0)]
makers = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda kind, parts: lambda i: kind([part(i) for part in parts]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, max_size=3),
    ),
    max_leaves=4,
)


def check(make, count):
    try:
        expected = default_collate([make(i) for i in range(count)])
    except Exception as error:
        with pytest.raises(type(error)):
            list(prefetch(map(make, range(count)), "cpu", batch_size=count))
    else:
        kept = [make(i) for i in range(count)]
        for source in (kept, map(make, range(count))):
            assert_same(list(prefetch(source, "cpu", batch_size=count)), [expected])


@pytest.mark.parametrize("count", [1, 3])
def test_each_kind_of_value(count):
    for make in LEAVES:
        check(make, count)


@given(makers, st.integers(1, 4))
def test_any_nesting(make, count):
    check(make, count)


def test_plain_items_run_no_collation_in_python(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.collate.default_collate", None)
    (batch,) = prefetch([{"x": (torch.ones(2), np.ones(3)), "y": np.int64(1), "z": "a"}] * 2, "cpu", batch_size=2)
    assert batch["y"].tolist() == [1, 1]


def test_a_rule_that_the_user_gave_torch_is_followed(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert list(prefetch(range(4), "cpu", batch_size=2)) == [1, 5]


@pytest.mark.parametrize("size", [2, 100_000])
def test_memory_that_the_source_can_reach_is_copied(size):
    tensor, array, box = torch.zeros(size), np.zeros(size, np.float32), [torch.zeros(size)]
    shared = torch.zeros(size).share_memory_()
    ways = [
        lambda: tensor,
        lambda: tensor[:],
        lambda: tensor.detach(),
        lambda: array,
        lambda: torch.from_numpy(array),
        lambda: torch.from_dlpack(tensor),
        lambda: shared.view(-1),
        lambda: {"a": (box,)},
    ]

    def refilled(way):
        for i in range(3):
            for memory in (tensor, array, box[0], shared):
                memory[:] = i
            yield way()

    for way in ways:
        expected = default_collate(list(map(copy.deepcopy, refilled(way))))
        assert_same(list(prefetch(refilled(way), "cpu", batch_size=3)), [expected])


def test_memory_that_nobody_else_can_reach_is_not_copied():
    items = [{"x": (torch.zeros(100_000),)}]
    address = items[0]["x"][0].data_ptr()
    assert native.transfer().own_last(items) and items[0]["x"][0].data_ptr() == address
