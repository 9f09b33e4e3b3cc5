import datetime as dt
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from pyloader import CorruptDataError, Dataset, Loader, TransformError, UsageError, concat, save
from pyloader.transforms import Cast, FillNull, Lookup, Pad

from support import assert_same, chunk_files, write


@pytest.fixture(params=["table", "parquet", "stored"])
def opened(request, tmp_path):
    def open_table(**columns):
        table, place = pa.table(columns), tmp_path / str(len(list(tmp_path.iterdir())))
        if request.param == "parquet":
            pq.write_table(table, place, row_group_size=2)
            return Dataset(place)
        return save(table, place, chunk_bytes=40, durable=False) if request.param == "stored" else Dataset(table)

    return open_table


def batch_of(dataset, **transforms):
    (batch,) = Loader(dataset, len(dataset), transforms=transforms, device="cpu")
    return batch


def test_nulls(opened):
    dataset = opened(
        small=pa.array([1, None, 255], pa.uint8()),
        real=pa.array([None, float("inf"), 2.5], pa.float32()),
        flag=[True, None, False],
        full=[1, 2, 3],
        never=pa.nulls(3),
        lists=[[1, None], None, [3]],
    )
    batch = batch_of(
        dataset,
        small=[FillNull(-1, mask_key="known"), Cast(torch.int16)],
        real=FillNull(0.5),
        flag=FillNull(True),
        full=FillNull(0, mask_key="all"),
        never=[FillNull(7), Cast(torch.float16)],
        lists=[FillNull(0), Pad(-1, mask_key="inside")],
    )
    expected = {
        "small": torch.tensor([1, -1, 255], dtype=torch.int16),
        "known": torch.tensor([True, False, True]),
        "real": torch.tensor([0.5, float("inf"), 2.5]),
        "flag": torch.tensor([True, True, False]),
        "full": torch.tensor([1, 2, 3]),
        "all": torch.ones(3, dtype=torch.bool),
        "never": torch.full((3,), 7, dtype=torch.float16),
        "lists": torch.tensor([[1, 0], [-1, -1], [3, -1]]),
        "inside": torch.tensor([[True, True], [False, False], [True, False]]),
    }
    assert_same(batch, expected)


def test_null_arrays(tmp_path):
    rows = [{"fixed": np.ones((1, 2), "f4"), "flags": np.array([True, False])}, {"fixed": None, "flags": None}]
    dataset = write(tmp_path, [*rows, {**rows[0], "flags": np.array([True])}])
    batch = batch_of(dataset, fixed=FillNull(9, mask_key="has"), flags=FillNull(False))
    assert_same(batch["fixed"], torch.tensor([[[1.0, 1]], [[9, 9]], [[1, 1]]]))
    assert batch["has"].tolist() == [True, False, True] and batch["flags"].tolist() == [[True, False], [], [True]]
    assert batch_of(dataset, fixed=[FillNull(9), Pad(0, multiple_of=2)])["fixed"][1].tolist() == [[9, 9], [0, 0]]


@pytest.mark.parametrize("coded", [None, pa.int8(), pa.uint16(), pa.int64()])
def test_categories(opened, coded):
    text = pa.array(["b", "", None, "é" * 9, "other", "b"])
    dataset = opened(kind=text.cast(pa.dictionary(coded, pa.string())) if coded else text)
    values = ["", "é" * 9, "b", "other"]
    for steps, expected in [
        ([FillNull("other"), Lookup(values)], [2, 0, 3, 1, 3, 2]),
        ([Lookup(np.array(values)), FillNull(-1), Cast(torch.int8)], [2, 0, -1, 1, 3, 2]),
        (Lookup([None, *values]), [3, 1, 0, 2, 4, 3]),
        (Lookup([*values, np.nan]), [2, 0, 4, 1, 3, 2]),
        (Lookup(["b"], unknown=-5), [0, -5, -5, -5, -5, 0]),
        (Lookup(["b", "?"], unknown="?"), [0, 1, 1, 1, 1, 0]),
    ]:
        assert batch_of(dataset, kind=steps)["kind"].tolist() == expected
    assert batch_of(dataset)["kind"] == text.to_pylist()
    assert batch_of(dataset.select([0, 1]), kind=Lookup(values))["kind"].dtype == torch.int64


def test_lookups_that_share_a_dictionary():
    words = ["long, and alike but for " + middle + " in the middle" for middle in "abc"]
    dataset = Dataset(pa.table({"kind": pa.array(words * 2).dictionary_encode()}))
    for values, unknown, expected in [
        (words, None, [0, 1, 2]),
        (words[::-1], None, [2, 1, 0]),
        (words[:1], 7, [0, 7, 7]),
    ]:
        assert batch_of(dataset, kind=Lookup(values, unknown=unknown))["kind"].tolist() == expected * 2


def test_integers_and_lists_of_categories(opened):
    words = [f"{n:x}" * (n % 5) + str(n) for n in range(3000)]
    dataset = opened(
        signed=pa.array([-3, 100, -3], pa.int8()),
        huge=pa.array([2**64 - 1, 5, 5], pa.uint64()),
        tags=[words[::-1], [], words[:1]],
    )
    batch = batch_of(dataset, signed=Lookup([100, 253, -3]), huge=Lookup([-1, 5, 2**64 - 1]), tags=Lookup(words))
    assert (batch["signed"].tolist(), batch["huge"].tolist()) == ([2, 0, 2], [2, 1, 1])
    assert batch["tags"].tolist() == [list(range(2999, -1, -1)), [], [0]]


def test_an_unknown_category_is_named_or_skipped(opened):
    dataset = opened(kind=["a", "a", "zebra", None], tags=[[1], [], [1, 8], [1]])
    for transforms, rows, message in [
        ({"kind": Lookup(["a"])}, [0, 1, 2], "sample 2, field kind: the value 'zebra' is not among"),
        ({"kind": Lookup(["a"])}, [0, 3], "sample 1, field kind: it is null. Add a FillNull"),
        ({"tags": Lookup([1])}, [0, 1, 2, 3], "sample 2, field tags: the value 8 is not among"),
    ]:
        with pytest.raises(TransformError, match=message):
            batch_of(dataset.select(rows), **transforms)
    loader = Loader(dataset, 4, transforms={"kind": Lookup(["a"])}, on_error="skip", mask_key="real", device="cpu")
    assert next(iter(loader))["real"].tolist() == [True, True, False, False] and len(loader.skipped) == 2


TIME_TYPES = [pa.timestamp(unit, zone) for unit in ("s", "ms", "us", "ns") for zone in (None, "Asia/Tokyo")]
TIME_TYPES += [pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")]
TIME_TYPES += [pa.duration(unit) for unit in ("s", "ms", "us", "ns")]


def ticks_of(kind):
    most = {"s": 86_400, "ms": 86_400_000}.get(kind.unit, 86_400 * 10**6) if pa.types.is_time(kind) else 700_000
    ticks = np.random.default_rng(0).integers(0 if pa.types.is_time(kind) else -most, most, 9)
    ticks *= 86_400_000 if kind == pa.date64() else 80_001 if pa.types.is_timestamp(kind) else 1
    return pa.array([None, 0, *ticks], pa.int32() if kind.bit_width == 32 else pa.int64()).view(kind)


def test_times_are_counted_in_their_own_unit(opened, request):
    columns = {str(kind): ticks_of(kind) for kind in TIME_TYPES}
    dataset = opened(**columns)
    if "parquet" in request.node.name:  # It has no seconds, and one kind of date.
        columns = {
            name: column.combine_chunks()
            for name in columns
            for column in [pq.read_table(dataset._provider.name)[name]]
        }
    batch = batch_of(dataset, **{name: [Cast(torch.int64), FillNull(-7)] for name in columns})
    for name, column in columns.items():
        ticks = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        assert batch[name].tolist() == ticks.fill_null(-7).to_pylist(), name


@pytest.mark.parametrize("kind", TIME_TYPES, ids=str)
def test_ticks_are_spelled_as_stored_states_have_them(tmp_path, kind):
    """A table's identity is a digest of these bytes."""
    column = ticks_of(kind)[1:]
    (file,) = chunk_files(save(pa.table({"at": column}), tmp_path, durable=False)._provider.name)
    if getattr(kind, "unit", None) == "ns":
        np.save(header := io.BytesIO(), np.zeros((), "M8[ns]" if pa.types.is_timestamp(kind) else "m8[ns]"))
        expected = [header.getvalue()[:-8] + ticks for ticks in column.view(pa.binary(8)).to_pylist()]
    else:
        if pa.types.is_timestamp(kind):
            plain = column.view(pa.timestamp(kind.unit)).cast(pa.timestamp("us"))
        elif pa.types.is_duration(kind):
            plain = column.cast(pa.duration("us")).view(pa.int64())
        else:
            plain = column.cast(pa.time64("us") if pa.types.is_time(kind) else pa.date32())
        zone = "+00:00" if getattr(kind, "tz", None) else ""
        expected = [(text + zone).encode() for text in plain.cast(pa.string()).to_pylist()]
    assert pa.ipc.open_file(file).read_all()["at"].to_pylist() == expected


def test_times_that_python_wrote(tmp_path):
    zone = dt.timezone(-dt.timedelta(hours=3, minutes=30))
    row = {
        "naive": dt.datetime(1969, 12, 31, 23, 59, 59, 5),
        "zoned": dt.datetime(2024, 2, 29, tzinfo=zone),
        "day": dt.date(1, 1, 1),
        "clock": dt.time(1, 2),
        "spans": [dt.timedelta(seconds=-1), dt.timedelta(0)],
        "numpy": np.datetime64("2020-01-01T05", "h"),
    }
    dataset = write(tmp_path / "a", [row])
    batch = {name: value.tolist()[0] for name, value in batch_of(dataset, **dict.fromkeys(row, Cast("int64"))).items()}
    assert batch == {
        "naive": -999_995,
        "zoned": row["zoned"].timestamp() * 10**6,
        "day": -719_162,
        "clock": 3720 * 10**6,
        "spans": [-(10**6), 0],
        "numpy": row["numpy"].astype(int),
    }
    assert batch_of(dataset, naive=Cast(torch.float32, unit="s"))["naive"].tolist() == [-1]
    with pytest.raises(TransformError, match="field day: int64 cannot count it"):
        batch_of(dataset, day=Cast("int64", unit="ns"))
    uneven = write(tmp_path / "b", [np.datetime64("NaT"), np.datetime64(1, "D"), np.datetime64(1, "s")])
    with pytest.raises(TransformError, match="sample 2: it is finer than the unit"):
        batch_of(uneven, value=Cast("int64"))
    assert batch_of(uneven, value=[FillNull(-1), Cast("int64", unit="s")]).tolist() == [-1, 86_400, 1]


def test_joined_times_have_the_finest_unit(tmp_path):
    seconds, millis = (pa.table({"at": pa.array([5], pa.timestamp(unit))}) for unit in ("s", "ms"))
    joined = concat([seconds, millis])
    for dataset in (joined, save(joined, tmp_path / "a")):
        assert batch_of(dataset, at=Cast("int64"))["at"].tolist() == [5000, 5]
    ours = write(tmp_path / "b", [{"at": dt.datetime(1970, 1, 1, microsecond=1)}])
    assert batch_of(concat([millis, ours]), at=Cast("int64"))["at"].tolist() == [5000, 1]


def test_dictionaries_as_other_programs_leave_them():
    with_null = pa.DictionaryArray.from_arrays([1, 0, 2, None], pa.array(["x", "a", None, "b"])[1:])
    sliced = pa.DictionaryArray.from_arrays([0, 1, 0, None, 1], pa.array(["x", "a", "b", "y"])[1:3])[1:]
    table = pa.table({"one": with_null, "two": sliced, "in": pa.ListArray.from_arrays([0, 0, 1, 1, 4], with_null)})
    assert Dataset(table)[:] == table.to_pylist()
    beyond = pa.DictionaryArray.from_arrays([0, 2], sliced.dictionary, safe=False)
    with pytest.raises(CorruptDataError, match="not in its dictionary"):
        Dataset(pa.table({"one": beyond}))[1]


def test_steps_that_cannot_apply():
    dataset = Dataset(
        pa.table({"n": [1, None], "x": [0.5, 1], "s": ["a", None], "l": [[1], None], "t": [dt.date.min] * 2})
    )
    for transforms, message in [
        ({"n": FillNull(0.5)}, "int64 cannot hold the filling 0.5"),
        ({"n": FillNull("a")}, "before a Lookup"),
        ({"n": Cast("int8")}, "'n' has nulls. Add a FillNull"),
        ({"n": Lookup(["a"])}, "has the value 'a', and that field is"),
        ({"n": [FillNull(0), FillNull(1)]}, "one FillNull"),
        ({"n": [Cast("int8"), Lookup([1])]}, "and then one Cast"),
        ({"n": [Lookup(range(300)), Cast("int8")]}, "the position 299"),
        ({"n": [FillNull(0), abs]}, "no step or function"),
        ({"n": [abs, FillNull(0)]}, "cannot stand there"),
        ({"x": Lookup([1])}, "'x' is float"),
        ({"x": Cast("int8", unit="s")}, "belongs to dates"),
        ({"s": FillNull("a")}, "Add a Lookup"),
        ({"s": [FillNull("b"), Lookup(["a"])]}, "lacks its value"),
        ({"l": FillNull(0, mask_key="m")}, "mask_key needs a number"),
        ({"t": FillNull(0)}, "Add a Cast"),
    ]:
        with pytest.raises(UsageError, match=message):
            Loader(dataset, 2, transforms=transforms)
    with pytest.raises(UsageError, match="works on stored columns"):
        Loader(dataset.map(dict), 2, transforms={"n": FillNull(0)})
    for values, message in [
        ("abc", "as a list"),
        ({"a": 5}, "as a list"),
        ([1, 1], "1 twice"),
        ([0.5], "value 0 is 0.5"),
    ]:
        with pytest.raises(UsageError, match=message):
            Lookup(values)
