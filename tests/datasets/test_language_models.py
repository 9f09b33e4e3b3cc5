"""mix, pack and cu_seqlens; Pad and Cast."""

import collections
import itertools
import pickle
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from pyloader import Array, List, Loader, SchemaError, StateError, UsageError, cu_seqlens, mix, pack
from pyloader.transforms import Cast, Pad

from support import assert_same, ids_of, write


def documents(lengths, first=1):
    """Every token is different."""
    ends = np.cumsum([first, *lengths])
    return [list(range(start, end)) for start, end in itertools.pairwise(ends)]


def packed_by_hand(texts, length, separator):
    tagged = [
        (number, token) for number, text in enumerate(texts) for token in text + [separator] * (separator is not None)
    ]
    rows = []
    for start in range(0, len(tagged) - length + 1, length):
        row = tagged[start : start + length]
        lengths = [len(list(run)) for _, run in itertools.groupby(row, lambda pair: pair[0])]
        rows.append(([token for _, token in row], [i for count in lengths for i in range(count)], lengths))
    return rows


def rows_of(batches):
    return [
        row
        for b in batches
        for row in zip(b["text"].tolist(), b["position_ids"].tolist(), b["seq_lens"].tolist(), strict=True)
    ]


@pytest.mark.slow
@settings(max_examples=100)
@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=25),
    st.integers(1, 17),
    st.sampled_from([None, -7]),
    st.sampled_from([1, 90, 10**6]),
    st.sampled_from([List(int), Array("int16", (None,))]),
    st.sampled_from([None, "lz4"]),
)
def test_pack(lengths, length, separator, chunk_bytes, kind, compression):
    assume(sum(lengths) + len(lengths) * (separator is not None) >= length)
    texts = documents(lengths)
    with tempfile.TemporaryDirectory() as folder:
        options = {"schema": {"n": int, "text": kind}, "chunk_bytes": chunk_bytes, "compression": compression}
        packed = pack(
            write(folder, ({"n": 0, "text": text} for text in texts), **options), "text", length, separator=separator
        )
        expected = packed_by_hand(texts, length, separator)
        assert rows_of(Loader(packed, 3)) == expected
        assert [sample["text"].tolist() for sample in packed] == [row[0] for row in expected]
        for options in ({"order": "full"}, {"order": "striped", "lanes": 2}):
            assert sorted(rows_of(Loader(packed, 3, shuffle=True, **options))) == sorted(expected)

        rows = rows_of(Loader(packed, 3, shuffle=True, order="windowed", lanes=2))
        tokens = [token for row in rows for token in row[0] if token != separator]
        assert len(rows) == len(expected) and len(set(tokens)) == len(tokens) > sum(lengths) - length
        for row, positions, _ in rows:
            assert all(
                p == 0 or token in (separator, row[i - 1] + 1)
                for i, (token, p) in enumerate(zip(row, positions, strict=True))
            )


def test_pack_documents_that_all_have_one_length(tmp_path):
    packed = pack(write(tmp_path, np.arange(12).reshape(4, 3), chunk_bytes=40), "value", 5, separator=99)
    assert [sample["value"].tolist() for sample in packed] == [[0, 1, 2, 99, 3], [4, 5, 99, 6, 7], [8, 99, 9, 10, 11]]


def test_cu_seqlens(tmp_path):
    packed = pack(write(tmp_path, ({"text": text} for text in documents([3, 6, 1, 2]))), "text", 4)
    (batch,) = Loader(packed, 3, device="cpu")
    assert_same(cu_seqlens(batch), (torch.tensor([0, 3, 4, 8, 9, 10, 12], dtype=torch.int32), 4))
    assert_same(
        cu_seqlens({key: field[2:] for key, field in batch.items()}), (torch.tensor([0, 1, 2, 4], dtype=torch.int32), 2)
    )


@pytest.fixture
def sources(tmp_path):
    """Their fields are in different orders."""
    first = write(tmp_path / "a", ({"id": i, "tags": [str(i)]} for i in range(10)), chunk_bytes=60)
    return first, write(tmp_path / "b", ({"tags": [str(i)], "id": i} for i in range(100, 170)), chunk_bytes=200)


def test_mix_by_size_is_every_sample_once(sources):
    batches = list(Loader(mix(sources), 7, shuffle=True))
    assert sorted(ids_of(batches)) == [*range(10), *range(100, 170)]
    assert [tags for batch in batches for tags in batch["tags"]] == [[str(i)] for i in ids_of(batches)]
    assert [sample["id"] for sample in pickle.loads(pickle.dumps(mix(sources)))] == ids_of(Loader(mix(sources), 7))


@pytest.mark.parametrize("order", ["full", "striped", "windowed"])
def test_sources_go_on_across_epochs_in_reshuffled_passes(sources, order):
    mixed = mix(sources, [0.6, 0.4], length=35)
    loader = Loader(mixed, 1, shuffle=True, order=order)
    drawn = [i for _ in range(10) for i in ids_of(loader)]
    assert mixed.quotas == [21, 14] and collections.Counter(drawn) == dict.fromkeys(range(10), 21) | dict.fromkeys(
        range(100, 170), 2
    )
    small = [i for i in drawn if i < 10]
    assert small[:10] != small[10:20]


@pytest.mark.parametrize("order", ["full", "striped", "windowed"])
def test_a_mix_of_packs_resumes_exactly_on_another_world_size(tmp_path, order):
    lengths = np.random.default_rng(0).integers(0, 30, 200)
    stored = [
        write(tmp_path / str(n), ({"text": text} for text in documents(lengths[: n // 50], n)), chunk_bytes=900)
        for n in (2000, 10_000)
    ]
    mixed = mix([pack(dataset, "text", 16, separator=0) for dataset in stored], [1, 1])

    def run(world_size, batch_size, state, steps):
        rows = []
        for rank in range(world_size):
            options = {"rank": rank, "world_size": world_size, "transforms": {"text": Cast(torch.int32)}}
            loader = Loader(mixed, batch_size, shuffle=True, **options, order="auto" if state else order)
            loader.load_state_dict(state) if state else loader.set_epoch(2)
            rows += rows_of(itertools.islice(loader, steps))
        return rows, loader.state_dict()

    before, state = run(4, 3, None, 7)
    assert sorted(before + run(3, 5, state, None)[0]) == sorted(run(1, 8, None, None)[0])
    with pytest.raises(StateError, match="other data"):
        Loader(mix(mixed.sources, [1, 2]), 1, shuffle=True).load_state_dict(state)


def test_bad_mixes_and_packs(sources, tmp_path):
    floats, empty = (
        write(tmp_path / "c", [{"id": 0.5, "tags": ["a"]}]),
        write(tmp_path / "d", [], schema=sources[0].schema),
    )
    for kind, message, call in [
        (UsageError, "a weight of 0 or more", lambda: mix(sources, [1, -1])),
        (UsageError, "each of its 2 datasets", lambda: mix(sources, [1])),
        (UsageError, "is empty", lambda: mix([sources[0], empty], [1, 1])),
        (SchemaError, "Write them all with", lambda: mix([sources[0], floats])),
        (SchemaError, "dataset 1 of this mix", lambda: mix([sources[0], write(tmp_path / "e", [{"id": 1}])])),
        (UsageError, "'tags' is not one", lambda: pack(sources[0], "tags", 4)),
        (UsageError, "Pack each one first", lambda: pack(mix(sources), "tags", 4)),
        (
            UsageError,
            "separator must be.* to 255",
            lambda: pack(write(tmp_path / "f", [np.ones(3, "u1")]), "value", 2, separator=256),
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize("side", ["right", "left"])
def test_pad(tmp_path, side):
    rows = [torch.arange(1, count + 1).to(torch.uint16) for count in (3, 0, 5, 1)]
    dataset = write(
        tmp_path, ({"in": {"ids": row}, "boxes": torch.ones(len(row), 2), "same": torch.ones(3)} for row in rows)
    )
    transforms = {
        "in.ids": [Cast(torch.int64), Pad(-100, multiple_of=4, side=side, mask_key="mask")],
        "boxes": Pad(0.5, side=side),
        "same": Pad(7, multiple_of=2, side=side),
    }
    (batch,) = Loader(dataset, 4, transforms=transforms, device="cpu")
    expected = pad_sequence([row.long() for row in rows] + [torch.zeros(8).long()], True, -100, side)[:4]
    assert_same(batch["in"], {"ids": expected, "mask": expected != -100})
    assert_same(batch["boxes"], pad_sequence([torch.ones(len(row), 2) for row in rows], True, 0.5, side))
    assert batch["same"].tolist() == [[1, 1, 1, 7][:: 1 if side == "right" else -1]] * 4


CASTABLE = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]
CASTABLE += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def within_range(values, dtype):
    """The others are refused: see transforms/test_casting.py."""
    exact = values.double()
    if dtype.is_floating_point or dtype is torch.bool:
        return values.to(dtype).double().isfinite() | ~exact.isfinite()
    return (exact > float(torch.iinfo(dtype).min - 1)) & (exact < float(torch.iinfo(dtype).max + 1))


@pytest.mark.slow
@pytest.mark.parametrize("source", CASTABLE, ids=str)
def test_cast_equals_torchs(tmp_path, source):
    bits = torch.randint(256, (2**16 * source.itemsize,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    values = bits % 2 == 0 if source is torch.bool else bits.view(source)
    if source.is_floating_point:
        values = torch.cat([values, (torch.randn(9999) * 10.0 ** torch.randint(-9, 6, (9999,))).to(source)])
    for target in CASTABLE:
        given = values[within_range(values, target)]
        dataset = write(tmp_path / str(target), [{"x": given}])
        (batch,) = Loader(dataset, 1, transforms={"x": Cast(target)}, device="cpu")
        found, expected = batch["x"][0].double(), given.to(target).double()
        assert batch["x"].dtype == target
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"name": Cast("int8")}, "which 'name' is not"),
        ({"id": Pad(0)}, "one number a row"),
        ({"ids": Pad(0.5)}, "cannot hold the padding"),
        ({"ids": [Cast("uint8"), Pad(-1)]}, "cannot hold the padding"),
        ({"ids": Pad(0, mask_key="name")}, "has already"),
        ({"idz": Pad(0)}, "not a field"),
    ],
)
def test_transforms_that_cannot_apply(records, transforms, message):
    with pytest.raises(UsageError, match=message):
        Loader(records, 1, transforms=transforms)


def test_a_bare_sample_is_called_value(tmp_path):
    (batch,) = Loader(write(tmp_path, [[1], [2, 3]]), 2, transforms={"value": Pad(0)})
    assert batch.tolist() == [[1, 0], [2, 3]]
