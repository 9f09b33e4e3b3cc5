"""pack with several columns, and with whole examples."""

import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from earlier_chunks import as_format_1
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pyloader
from pyloader import Array, Dataset, List, Loader, SchemaError, StateError, UsageError, concat, mix, pack, weighted
from pyloader.datasets.native import impl_of
from pyloader.transforms import Cast

import order_specification
from loops import real, run_ranks
from support import write

COLUMNS = ["ids", "labels", "weight", "counts"]
SCHEMA = {
    "ids": Array("int32", (None,)),
    "labels": List(int),
    "weight": Array("float32", (None,)),
    "counts": List(bool),
}
SEPARATORS = {"ids": -1, "labels": -2, "weight": 0.25, "counts": True}
PADS = {"ids": 0, "labels": -100, "weight": 0.0, "counts": False}


def example(number, length):
    """Each token tells its example."""
    ids = [1000 * (number + 1) + place for place in range(length)]
    return {
        "ids": ids,
        "labels": [-i for i in ids],
        "weight": [i / 2 for i in ids],
        "counts": [i % 3 == 0 for i in ids],
    }


def examples(folder, lengths, **options):
    return write(folder, (example(*pair) for pair in enumerate(lengths)), schema=SCHEMA, **options)


def rows_of(batches):
    return [{key: value.tolist()[row] for key, value in b.items()} for b in batches for row in range(len(b["ids"]))]


def numbers_in(row):
    return [token // 1000 - 1 for token in row if token > 0 and token % 1000 == 0]


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 22), min_size=1, max_size=30),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from(["truncate", "drop"]),
    st.sampled_from([1, 900, 10**6]),
    st.sampled_from([None, "lz4"]),
)
def test_rows_are_those_of_the_specification(lengths, length, separated, too_long, chunk_bytes, compression):
    sizes = [n + separated if n + separated <= length else length * (too_long == "truncate") for n in lengths]
    assume(any(sizes))
    expected = []
    for members in order_specification.best_fit(sizes, length):
        padding = length - sum(sizes[d] for d in members)
        row = {
            key: [v for d in members for v in [*example(d, lengths[d])[key], SEPARATORS[key]][: sizes[d]]]
            + [PADS[key]] * padding
            for key in COLUMNS
        }
        sequences = [sizes[d] for d in members] + [padding] * bool(padding)
        expected.append(row | {"position_ids": [p for n in sequences for p in range(n)], "seq_lens": sequences})
        expected[-1]["padding"] = padding
    with tempfile.TemporaryDirectory() as folder:
        stored = examples(folder, lengths, chunk_bytes=chunk_bytes, compression=compression)
        options = {"separator": SEPARATORS if separated else None, "pad": {"labels": -100}, "too_long": too_long}
        packed = pack(stored, COLUMNS, length, split=False, **options)
        assert rows_of(Loader(packed, 3, device="cpu")) == expected
        assert [{key: np.asarray(value).tolist() for key, value in row.items()} for row in packed] == expected
        assert sorted(map(str, rows_of(Loader(packed, 2, shuffle=True, lanes=2)))) == sorted(map(str, expected))
        assert packed.overlong.tolist() == [d for d, n in enumerate(lengths) if n + separated > length]
        assert [packed.examples(row) for row in range(len(packed))] == order_specification.best_fit(sizes, length)


@pytest.mark.parametrize("viewed", [False, True])
def test_columns_that_are_cut_stay_side_by_side(tmp_path, viewed):
    stored = examples(tmp_path, [3, 0, 11, 5, 1, 8], chunk_bytes=200)
    order = [5, 2, 1, 0, 3, 4] if viewed else range(6)
    rows = rows_of(Loader(pack(stored.select(order) if viewed else stored, COLUMNS, 4, separator=SEPARATORS), 3))
    for key in COLUMNS:
        joined = [value for d in order for value in [*np.asarray(stored[d][key]).tolist(), SEPARATORS[key]]]
        assert [value for row in rows for value in row[key]] == joined[:32]
    assert "padding" not in rows[0]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    lengths = np.random.default_rng(0).lognormal(2.2, 0.8, 9000).clip(1, 32).astype(int)
    return examples(tmp_path_factory.mktemp("chats"), lengths, chunk_bytes=40_000, compression="lz4")


NESTINGS = {
    "plain": lambda d: d,
    "split": lambda d: d.split([0.8, 0.2])[0],
    "scattered": lambda d: d.select(np.random.default_rng(0).permutation(len(d))[:7000]),
    "concat": lambda d: concat([d.select(range(5000, 9000)), d.select(range(4000))]),
}


@pytest.mark.parametrize("order", ["full", "striped", "windowed"])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_each_example_comes_once_across_a_resume(chats, nesting, order):
    source = NESTINGS[nesting](chats)
    packed = pack(source, ["ids", "labels"], 32, split=False)
    assert len(impl_of(packed).runs.counts) > 1 and packed.column("padding").sum() < 0.01 * 32 * len(packed)
    before, state = run_ranks(packed, 3, 16, None, 9, shuffle=True, order=order)
    after, _ = run_ranks(pickle.loads(pickle.dumps(packed)), 5, 7, state, shuffle=True)
    found = [number for row in real(before + after, "ids") for number in numbers_in(row)]
    assert sorted(found) == sorted(int(ids[0]) // 1000 - 1 for ids in source.column("ids"))
    with pytest.raises(StateError, match="other data"):
        Loader(pack(source, ["ids", "labels"], 32, split=False, pad=1), 1, shuffle=True).load_state_dict(state)


def test_a_whole_pack_is_a_dataset_like_any_other(chats, tmp_path):
    packed = pack(chats.select(range(200)), "ids", 40, split=False)
    rows = [row["ids"].tolist() for row in packed]
    assert [row["ids"].tolist() for row in pyloader.save(packed.select([4, 1]), tmp_path / "saved")] == [
        rows[4],
        rows[1],
    ]
    (batch,) = Loader(mix([packed, weighted(packed, np.ones(len(packed)))]), 999, transforms={"ids": Cast(torch.int64)})
    assert batch["ids"].dtype == torch.int64 and sorted(batch["ids"].tolist()) == sorted(2 * rows)
    assert [row for b in Loader(packed.map(dict), 7, columns=["ids"]) for row in b["ids"].tolist()] == rows


def test_parquet_is_packed_in_place(tmp_path):
    table = pa.Table.from_pylist([example(d, n) for d, n in enumerate([5, 2, 7, 1, 3, 6])])
    pq.write_table(table, tmp_path / "chats.parquet", row_group_size=2)
    for source in (table, table.slice(0), tmp_path / "chats.parquet"):
        (batch,) = Loader(pack(source, ["ids", "counts"], 8, split=False), 3)
        assert list(map(numbers_in, batch["ids"].tolist())) == [[0, 4], [1, 5], [2, 3]]
        assert torch.equal(batch["counts"], batch["ids"] % 3 == 0)


def test_errors_name_the_sample(tmp_path):
    samples = [example(d, 4) for d in range(9)]
    samples[6]["labels"].pop()
    uneven, even = write(tmp_path / "a", samples, schema=SCHEMA), examples(tmp_path / "b", [2, 9, 8, 12])
    for split in (True, False):
        with pytest.raises(SchemaError, match=r"sample 6 .* 4 entries in 'ids' and 3 in 'labels'"):
            pack(uneven, ["ids", "labels"], 8, split=split)
    for message, columns, options in [
        ("sample 1 .* 9 tokens in 'ids', and a row has room for 8. 2 in all", "ids", {}),
        ("sample 1 .* 10 tokens in 'ids', with its separator.* 3 in all", "ids", {"separator": 0}),
        ("too_long must be one of", "ids", {"too_long": "cut"}),
        ("pass split=False", "ids", {"split": True, "pad": 1}),
        ("pass split=False", "ids", {"split": True, "too_long": "drop"}),
        ("'ids' is not one", ["ids", "ids"], {}),
        ("'weight' is not one", ["weight", "ids"], {}),
        ("needs a column", [], {}),
        ("separator needs a number for each", ["ids", "labels"], {"separator": {"ids": 0}}),
        ("pad needs a number for each", ["ids", "labels"], {"pad": {"lables": 0}}),
        ("separator for 'counts' must be a bool", ["ids", "counts"], {"separator": 2}),
        ("pad for 'ids' must be an integer", ["ids", "labels"], {"pad": 2**40}),
    ]:
        with pytest.raises(UsageError, match=message):
            pack(even, columns, 8, **{"split": False} | options)


def test_a_pack_without_a_row_is_refused(tmp_path):
    for lengths, message in [([], "no sample of 1 to 4"), ([0, 0], "no sample of 1 to 4"), ([9], '"truncate"')]:
        with pytest.raises(UsageError, match=f"would be empty.*{message}"):
            pack(examples(tmp_path / str(len(lengths)), lengths), "ids", 4, split=False, too_long="drop")
    for length in (10, 2**31 - 1):
        with pytest.raises(UsageError, match=f"would be empty.* 9 tokens in 'ids', and a row takes {length}. Lower"):
            pack(Dataset(tmp_path / "1"), "ids", length)
    assert len(pack(Dataset(tmp_path / "1"), "ids", 10, separator=0)) == 1


@pytest.mark.parametrize(
    ("columns", "options", "ends", "identity"),
    [
        (["ids", "labels"], {}, [0, -100], "f76c3ca8d7c5b6236f3b94394f960858"),
        (["ids", "labels"], {"pad": 7}, [7, -100], "34134195985f8ec1870f57dc707bd90e"),
        (["ids", "labels"], {"pad": {"ids": 7}}, [7, -100], "dc3b9c94f6d11e01908e3ea7f4a9923d"),
        (["ids", "labels"], {"pad": {"labels": -1}}, [0, -1], "82a77197f8097cec7700b806088e74dd"),
        (["labels"], {}, [-100], "dc180948a0269d22d776b7ebf8ea05a2"),
        (["labels"], {"pad": 7}, [7], "4fe155b697d52ff22121174111814b5e"),
    ],
)
def test_labels_are_padded_with_what_a_loss_ignores(tmp_path, columns, options, ends, identity):
    with as_format_1():
        stored = examples(tmp_path, [3, 2])
    packed = pack(stored, columns, 8, split=False, **options)
    assert packed.identity == identity  # Stored states rely on it.
    (batch,) = Loader(packed, 1, device="cpu")
    assert [batch[name][0, 5:].tolist() for name in columns] == [[end] * 3 for end in ends]


def test_unsigned_labels_need_a_pad(tmp_path):
    stored = write(tmp_path, [{"ids": [1, 2], "labels": np.array([1, 2], "uint16")}])
    for options in ({}, {"pad": {"ids": 3}}):
        with pytest.raises(UsageError, match=r'uint16.*pad=\{"labels": 0\}'):
            pack(stored, ["ids", "labels"], 3, split=False, **options)
    for pad in (9, {"labels": 9}):
        assert pack(stored, ["ids", "labels"], 3, split=False, pad=pad)[0]["labels"].tolist() == [1, 2, 9]
    assert pack(stored, ["ids", "labels"], 2)[0]["labels"].tolist() == [1, 2]


def test_one_token_id_stays_out_of_a_packs_masks(tmp_path):
    rows = write(tmp_path, [{"ids": [5, 6], "loss_mask": [0, 1]}])
    (row,) = pack(rows, ["ids", "loss_mask"], 5, split=False, separator=77, pad=99)
    assert (row["ids"].tolist(), row["loss_mask"].tolist()) == ([5, 6, 77, 99, 99], [0, 1, 1, 0, 0])
