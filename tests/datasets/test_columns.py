import datetime as dt
import decimal
import tempfile
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyloader import CorruptDataError, Dataset, UsageError, concat, pack, save
from pyloader.schema.projection import columns_of

import strategies
from support import assert_same, chunk_files, write

NOON, F = dt.datetime(2024, 5, 1, 12), pc.field


def make_table(size=60):
    def column(make, kind=None):
        return pa.array([None if i % 7 == 3 or 20 <= i < 30 else make(i) for i in range(size)], kind)

    def moment(i):
        return NOON + dt.timedelta(hours=7 * i, milliseconds=i)

    return pa.table(
        {
            "id": range(size),
            "score": column(lambda i: i / 4, pa.float32()),
            "kind": column(lambda i: ["ant", "bée", "id"][i % 3]).dictionary_encode(),
            "tags": column(lambda i: ["a"] * (i % 3)),
            "meta": [{"n": i % 5, "at": moment(i)} for i in range(size)],
            "naive": column(moment, pa.timestamp("ms")),
            "zoned": column(moment, pa.timestamp("us", "UTC")),
            "fine": column(moment, pa.timestamp("ns", "UTC")),
            "day": column(lambda i: moment(i).date()),
            "clock": column(lambda i: moment(i).time()),
            "span": column(lambda i: moment(i) - NOON),
            "price": column(lambda i: decimal.Decimal(i) / 8, pa.decimal128(9, 3)),
        }
    )


TABLE = make_table()


@pytest.fixture(scope="module", params=["table", "parquet", "plain", "zstd"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pq.write_table(TABLE, folder / "a.parquet", row_group_size=10)
    if request.param in ("table", "parquet"):
        return Dataset(TABLE if request.param == "table" else folder / "a.parquet")
    return save(TABLE, folder / "b", chunk_bytes=3000, compression=None if request.param == "plain" else "zstd")


EXPRESSIONS = [
    F("id") > 1000,
    pc.scalar(True),
    (F("score") < 9) & ~F("kind").isin(["ant"]),
    F("kind") == "id",
    pc.is_in(F("id"), pa.chunked_array([[3], [7]])),
    F("kind").is_null() | (pc.list_value_length(F("tags")) == 2),
    (F("meta", "n") == 1) & (F("meta", "at") > NOON + dt.timedelta(days=3)),
    (F("naive") >= NOON + dt.timedelta(days=3)) & (F("zoned") < dt.datetime(2024, 5, 15, tzinfo=dt.timezone.utc)),
    F("fine") > dt.datetime(2024, 5, 15, tzinfo=dt.timezone.utc),
    pc.day(F("naive")) == 3,
    (F("day") < dt.date(2024, 5, 12)) & (F("clock") > dt.time(9)) & (F("span") > dt.timedelta(days=1)),
    F("price") > decimal.Decimal("2.500"),  # pyarrow 18, the oracle, misreads a literal of another scale.
    F("price").cast("float64") > 2.5,
    F("price") + F("price") < decimal.Decimal("9.000"),
]


def test_filter_agrees_with_pyarrow(dataset):
    for expression in EXPRESSIONS:
        assert dataset.filter(expression).column("id").tolist() == TABLE.filter(expression)["id"].to_pylist(), (
            expression
        )
    assert dataset.filter(F("meta.n") == 4).column("id").tolist() == list(range(4, 60, 5))


def test_column_and_lengths(dataset):
    for name in ("id", "score", "kind", "tags", "price"):
        assert dataset.column(name).tolist() == TABLE[name].to_pylist()
    assert dataset.column("score").dtype == np.float32 and np.isnan(dataset.column("score").data[3])
    for name, dtype in {
        "naive": "M8[ms]",
        "zoned": "M8[us]",
        "fine": "M8[ns]",
        "day": "M8[D]",
        "span": "m8[us]",
    }.items():
        assert_same(dataset.column(name), TABLE[name].to_numpy().astype(dtype))
    assert_same(dataset.column("meta.n"), np.arange(60) % 5)
    for name in ("tags", "kind"):
        assert dataset.lengths(name).tolist() == [len(value or ()) for value in TABLE[name].to_pylist()]


def test_errors_name_the_column(dataset):
    for call, message in [
        (lambda: dataset.filter((F("id") > 1) & (F("lable") == 1)), "filter names 'lable'.*The fields are: id, score"),
        (lambda: dataset.filter(F("lable") == 1), "filter names 'lable'"),
        (lambda: dataset.filter(F("meta", "m") == 1), "filter names 'meta.m'"),
        (lambda: dataset.filter(F("id") == "a"), r"cannot compute \(id == .a.\)"),
        (lambda: dataset.filter(F("id")), "cannot compute id"),
        (lambda: dataset.filter(F("zoned") > NOON), "cannot compute .zoned"),
        (lambda: dataset.filter(F(0) == 1), "by the names"),
        (lambda: dataset.filter(lambda row: True), "give select a mask"),
        (lambda: dataset.column("meta.m"), "column names 'meta.m'"),
        (lambda: dataset.lengths("id"), "'id' is int"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


@pytest.mark.slow
@settings(max_examples=60)
@given(strategies.datasets(), st.sampled_from([None, "lz4"]))
def test_any_field_of_any_type(case, compression):
    kind, samples = case
    with tempfile.TemporaryDirectory() as folder:
        stored = write(folder, samples, schema=kind, compression=compression, chunk_bytes=100)
        dataset = concat([stored, stored.select([-1, 0])])
        for path, column in columns_of(kind).items():
            expected = list(dataset)
            for key in column.keys:
                expected = [row and row[int(key) if isinstance(row, tuple) else key] for row in expected]
            found = dataset.column(path)
            for row, (value, wanted) in enumerate(zip(found, expected, strict=True)):
                if found.dtype == object:
                    assert_same(value, wanted)
                elif wanted is None:
                    assert np.ma.getmaskarray(found)[row].all()
                else:
                    assert np.asarray(value).tobytes() == np.asarray(wanted).tobytes()
            try:
                lengths = dataset.lengths(path).tolist()
            except UsageError:
                assert not any(isinstance(value, list | str | bytes) for value in expected)
            else:
                assert lengths == [0 if value is None else len(value) for value in expected]


@pytest.mark.parametrize("form", [None, "zstd", "parquet"])
def test_other_columns_are_not_read(tmp_path, form):
    random = np.random.default_rng(0)
    rows = [
        {"label": i % 3, "tokens": random.integers(0, 2**62, 3000 + i), "name": uuid.UUID(int=i)} for i in range(40)
    ]
    if form == "parquet":
        table = pa.Table.from_pylist([{**row, "name": str(row["name"])} for row in rows])
        pq.write_table(table, file := tmp_path / "a.parquet", write_page_checksum=True)
    else:
        write(tmp_path, rows, compression=form)
        (file,) = chunk_files(tmp_path)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    view = Dataset(tmp_path).select(range(39, 0, -1)).filter((F("label") == 1) & (F("name") != "no tokens here"))
    assert view.column("label").tolist() == [1] * 13
    if form != "parquet":
        assert view.lengths("tokens").tolist() == list(range(3037, 3000, -3))
    with pytest.raises(CorruptDataError, match=file.name):
        Dataset(tmp_path).column("tokens")


def test_the_columns_of_a_pack(records):
    packed = pack(records, "ids", 8)
    assert packed.columns == ["ids"] and packed.column("ids").shape == (len(packed), 8)
    assert packed.lengths("seq_lens").tolist() == [len(row["seq_lens"]) for row in packed]


def test_unique_values(tmp_path):
    samples = [
        {"name": [None, "b", "é", "a"][i % 4], "n": None if i < 90 else 7 - i % 3, "x": 0.5, "nothing": None}
        | {
            "tags": [[str(i % 2), None]] * (i % 3),
            "ids": np.full(i % 2, i // 50, "uint8"),
            "pair": np.array([i % 2, 9]),
        }
        for i in range(100)
    ]
    dataset = write(tmp_path, samples, chunk_bytes=500)
    expected = {"name": ["a", "b", "é"], "n": [5, 6, 7], "tags": ["0", "1"], "ids": [0, 1], "pair": [0, 1, 9]}
    assert {name: dataset.unique(name) for name in expected} == expected
    assert dataset.unique("nothing") == dataset.select(range(90)).unique("n") == dataset.select([]).unique("name") == []
    coded = pa.DictionaryArray.from_arrays([2, None, 0], ["z", "never used", "y"])
    assert Dataset(pa.table({"city": coded})).unique("city") == ["y", "z"]
    with pytest.raises(UsageError, match=r"unique needs integers.*'x' is float"):
        dataset.unique("x")
