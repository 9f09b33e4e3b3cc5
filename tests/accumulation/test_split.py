import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from pyloader import Ragged, UsageError, split_batch

from support import assert_same

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Holder:
    inner: object


@pytest.mark.parametrize(("rows", "sizes"), [(2, [1, 1]), (10, [3, 3, 2, 2]), (3, [1, 1, 1]), (0, [])])
def test_sizes(rows, sizes):
    batch = {"a": torch.arange(rows), "b": np.zeros((rows, 2)), "c": torch.zeros(rows, 3)}
    pieces = split_batch(batch, 4)
    assert [len(piece["b"]) for piece in pieces] == sizes
    assert all(piece["a"]._base is batch["a"] and piece["b"].base is batch["b"] for piece in pieces)


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
def test_a_multi_view_batch_and_a_dataloaders_list(rows):
    def batch(start, stop):
        ids = torch.arange(rows * 2).reshape(rows, 2)[start:stop]
        images = {"images": (3, 4, 4), "depths": (4, 4), "extrinsics": (3, 4)}
        fields = {key: ids.reshape(-1, 2, *[1] * len(shape)).expand(-1, -1, *shape) for key, shape in images.items()}
        meta = {"scale": ids[:, 0] / 2, "dataset": "co3d"}
        names = list("abcde")[start:stop]
        return {"seq_name": names, "ids": ids, **fields, "point_masks": fields["depths"] > 2, "meta": meta}

    assert_same(split_batch(batch(0, rows), rows), [batch(row, row + 1) for row in range(rows)])
    samples = [(torch.rand(2), row, f"name {row}") for row in range(rows)]
    assert_same(split_batch(default_collate(samples), 9), [default_collate([sample]) for sample in samples])
    assert_same(split_batch(default_collate([s[:2] for s in samples]), 9), [default_collate([s[:2]]) for s in samples])


def ragged(rows):
    values = torch.tensor([row for row in rows for _ in range(row % 3)]).long()
    return Ragged(values, torch.tensor([0, *(row % 3 for row in rows)]).cumsum(0))


# Each makes a field from a range of rows.
FIELDS = [
    lambda rows: torch.tensor(rows),
    lambda rows: np.array(rows)[:, None] * np.ones(3),
    lambda rows: [str(row) for row in rows],
    lambda rows: [None if row % 2 else row for row in rows],
    lambda rows: [torch.full((20 + row, 4), row) for row in rows],
    lambda rows: [{"boxes": np.zeros((20 + row, 4)), "id": row} for row in rows],
    ragged,
    *(lambda _, value=value: value for value in (7, "text", None, torch.tensor(2.0), torch.Size([2, 2]), [])),
]


def containers(inner):
    return st.one_of(
        st.dictionaries(st.sampled_from("abc"), inner).map(
            lambda d: lambda rows: {key: make(rows) for key, make in d.items()}
        ),
        st.tuples(inner, inner).map(lambda pair: lambda rows: Pair(pair[0](rows), pair[1](rows))),
        inner.map(lambda make: lambda rows: Holder(make(rows))),
    )


def comparable(value):
    if isinstance(value, Ragged | Holder):
        return type(value).__name__, value.tolist() if isinstance(value, Ragged) else comparable(value.inner)
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return Pair(*map(comparable, value)) if isinstance(value, Pair) else value


@settings(max_examples=500)
@given(st.recursive(st.sampled_from(FIELDS), containers), st.integers(1, 12), st.integers(1, 14), st.booleans())
def test_the_pieces_join_into_the_batch(make, count, limit, by_rows):
    pieces = split_batch((torch.arange(count), make(range(count))), **{"max_rows" if by_rows else "n": limit})
    assert torch.cat([ids for ids, _ in pieces]).tolist() == list(range(count))
    sizes = [len(ids) for ids, _ in pieces]
    assert max(sizes) - 1 <= min(sizes) > 0 and len(sizes) == (-(-count // limit) if by_rows else min(count, limit))
    for ids, piece in pieces:
        assert_same(comparable(piece), comparable(make(ids.tolist())))


def test_lists_of_fields_and_lists_of_rows():
    x = torch.arange(4).reshape(2, 2)
    assert_same(split_batch({"x": x, "scales": [x, x, x]}, 2)[1], {"x": x[1:], "scales": [x[1:]] * 3})
    for batch in ({"x": x, "both": [x, x + 4]}, {"both": [torch.zeros(3, 5)] * 2}, {"x": x, "both": (224, 224)}):
        with pytest.raises(UsageError, match=r"'both' is ambiguous.*per_sample.*dims.*shared"):
            split_batch(batch, 2)
    assert_same(split_batch({"x": x, "both": [x, x + 4]}, 2, per_sample=["both"])[1]["both"], [x + 4])
    assert_same(split_batch({"x": x, "both": [x, x + 4]}, 2, dims={"both": 0})[1]["both"], [x[1:], x[1:] + 4])
    images, targets = (torch.zeros(3, 5, 5),) * 4, tuple({"boxes": torch.zeros(n, 4)} for n in range(4))
    assert_same(split_batch((images, targets), 2)[1], (images[2:], targets[2:]))


def test_declared_fields():
    batch = {"names": list("abcd"), "owned": torch.tensor([2, 0, 1, 3]), "images": torch.arange(6)}
    batch |= {"prior": torch.arange(4), "time": {"major": np.arange(20).reshape(5, 4)}, "files": list("uvwxyz")}
    for counts in ([2, 0, 1, 3], "owned", lambda whole: whole["owned"]):
        pieces = split_batch(batch, 3, shared=["prior"], dims={"time": -1}, counts={"images": counts, "files": counts})
        found = [(piece["names"], piece["images"].tolist(), "".join(piece["files"])) for piece in pieces]
        assert found == [(["a", "b"], [0, 1], "uv"), (["c"], [2], "w"), (["d"], [3, 4, 5], "xyz")]
        assert pieces[1]["prior"] is batch["prior"]
        assert pieces[1]["time"]["major"].tolist() == [[2], [6], [10], [14], [18]]
    with pytest.raises(UsageError, match=r"'images' has 6 rows, but 'names' has 4.*counts"):
        split_batch(batch, 2)


def test_by_budget():
    batch = {"tokens": torch.tensor([5, 5, 1, 9, 0, 0, 0, 10])}
    pieces = split_batch(batch, max_weight=10, max_rows=4, weight=lambda piece: piece["tokens"].sum())
    assert [piece["tokens"].tolist() for piece in pieces] == [[5, 5], [1, 9, 0, 0], [0, 10]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_nested_tensors():
    rows = [torch.rand(length, 2) for length in (1, 3, 2)]
    nested = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.jagged, torch.strided)]
    sparse, *pieces = split_batch((torch.eye(3).to_sparse(), *nested), 2)[1]
    assert sparse.to_dense().tolist() == [[0, 0, 1]]
    assert_same([list(piece.unbind()) for piece in pieces], [rows[2:]] * 2)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        (["a", "b"], {"n": 2}, "'extra' has 2 rows"),
        ([torch.zeros(1), torch.zeros(2)], {"n": 2}, "'extra' has 2 rows"),
        ([torch.zeros(3), torch.zeros(3)], {"n": 2}, r"'extra\.0' has 3 rows"),
        (pack_sequence([torch.zeros(1)] * 4), {"n": 2}, "PackedSequence, which cannot be cut"),
        (torch.zeros(5), {"n": 2, "counts": {"extra": [1, 1, 1, 1]}}, "4 items of 'extra'.* 5 items"),
        (torch.zeros(4), {"n": 2, "dims": {"extra": 1}}, "axis 1"),
        (0, {"n": 2, "shared": ["extar"]}, "'extar' is not a field"),
        (0, {"n": 0}, "n must be"),
        (0, {}, "say how to split"),
        (0, {"n": 2, "max_rows": 2}, "say how to split"),
        (0, {"n": 2, "weight": len}, "together with max_weight"),
        (0, {"max_weight": 1, "weight": lambda _: 2}, "row 0 alone"),
        (0, {"max_weight": 1, "weight": lambda _: float("nan")}, "finite"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_errors(extra, options, message):
    with pytest.raises(UsageError, match=message):
        split_batch({"x": torch.zeros(4), "y": torch.zeros(4), "extra": extra}, **options)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_piece_is_trimmed_to_its_own_longest_row(side):
    def collated(lengths):
        ids = torch.nn.utils.rnn.pad_sequence([torch.arange(1, n + 1) for n in lengths], True, 0, side)
        return {"in": {"ids": ids, "mask": (ids > 0).long()}, "mel": ids[:, None].repeat(1, 3, 1).numpy()}

    lengths, other = [9, 7, 3, 4, 1, 1], torch.ones(6, 9)
    pieces = split_batch(collated(lengths) | {"other": other}, 3, trim={"in.mask": {"in.ids": 1, "mel": -1}})
    for start, piece in zip((0, 2, 4), pieces, strict=True):
        assert_same(piece, collated(lengths[start : start + 2]) | {"other": other[:2]})
        assert piece["in"]["ids"].is_contiguous()
    for message, trim in [
        ("maps a mask", "in.mask"),
        ("'mask', which is not a tensor", {"mask": []}),
        ("mask of the shape", {"mel": []}),
        ("'mel' to be as wide as 'in.mask'", {"in.mask": "mel"}),
    ]:
        with pytest.raises(UsageError, match=message):
            split_batch(collated(lengths), 2, trim=trim)
