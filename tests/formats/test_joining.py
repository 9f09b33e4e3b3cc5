"""What is joined must mean the same, by every route."""

import contextlib
import warnings

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from pyloader import Dataset, Loader, SchemaError, UsageError, Writer, mix
from pyloader.formats import row_groups
from pyloader.schema import arrow_inference

from conversion import convert, file, refusal
from support import ids_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(table, path):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        pyarrow.feather.write_feather(table, path, compression="uncompressed" if path.suffix == ".arrow" else "lz4")
    return path


def labelled(names, nested):
    label = datasets.ClassLabel(names=names)
    features = datasets.Features(id=datasets.Value("int64"), label=datasets.List(label) if nested else label)
    return datasets.Dataset.from_dict({"id": [0], "label": [[1] if nested else 1]}, features).data.table


def by_writer(tables, folder):
    with Writer(folder) as writer:
        for table in tables:
            writer.write_batch(table)


def by_append(tables, folder):
    stored = convert(save(tables[0], folder / "a.parquet"))[0]._provider.name
    with Writer(stored, mode="append") as writer:
        writer.write_batch(tables[1])


def files(suffix):
    return lambda tables, folder: Dataset([save(table, folder / f"{n}{suffix}") for n, table in enumerate(tables)])


ROUTES = {
    **{suffix: files(suffix) for suffix in (".parquet", ".arrow", ".feather")},
    "a loader of a mix": lambda tables, _: Loader(mix(tables), 2),
    "a row of a mix": lambda tables, _: mix([mix(tables[:1]), tables[1]])[0],
    "converted, then mixed": lambda tables, folder: Loader(
        mix([convert(save(table, folder / "a.parquet"))[0] for table in tables]), 2
    ),
    "a writer": by_writer,
    "an append": by_append,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("second", [["bee", "ant"], ["ant", "bee", "cat"]])
def test_class_names(tmp_path, route, nested, second):
    refused = pytest.raises(SchemaError, match=r"field 'label': the class 0 is 'bee', and in .* it is 'ant'")
    with refused if second[0] == "bee" else contextlib.nullcontext():
        ROUTES[route]([labelled(["ant", "bee"], nested), labelled(second, nested)], tmp_path / "data")


def test_labels_that_are_not_read_need_not_agree(tmp_path):
    tables = [labelled(names, False) for names in (["ant", "bee"], ["bee", "ant"], ["ant", "bee", "cat"])]
    paths = [save(table, tmp_path / f"data/{number}.parquet") for number, table in enumerate(tables)]
    assert "the class 0 is 'bee'" in refusal(tmp_path / "data")
    for source in (paths, mix(tables)):
        assert ids_of(Loader(source, 2, columns=["id"], device="cpu")) == [0] * 3
    assert Dataset(paths[::2]).classes == ["ant", "bee", "cat"]


@pytest.mark.parametrize("names", [("train-00000-of-00001", "test-00000-of-00001"), ("train/0", "test/0")])
def test_splits_are_warned_of(tmp_path, names):
    (folder := tmp_path / "dev").mkdir()
    paths = [save(pa.table({"id": [0]}), folder / f"{name}.parquet") for name in names]
    for source in (paths, folder / "**/*.parquet"):
        with pytest.warns(UserWarning, match=rf"splits: test \(.*{names[1]}.parquet\), train \("):
            assert len(Dataset(source)) == 2
    assert len(Dataset([paths[0], save(pa.table({"id": [0]}), folder / "train-latest.parquet")])) == 2


def test_convert_warns_of_splits_too(tmp_path):
    warnings.simplefilter("default")
    for name in ("train", "validation"):
        file(tmp_path, f"data/{name}.jsonl", "1")
    assert "different splits: train" in convert(tmp_path / "data/*.jsonl")[1]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".feather"])
def test_numbers_of_several_widths(tmp_path, suffix):
    def part(integer, real, values):
        columns = {"id": pa.array(values, integer), "x": pa.array([0.5, None], real)}
        return pa.table({**columns, "ids": pa.array([values, []], pa.list_(integer))})

    tables = [part(pa.int32(), pa.float64(), [-1, 2]), part(pa.int64(), pa.float32(), [2**40, 4])]
    tables.append(part(pa.uint8(), pa.float32(), [255, 0]))
    expected = [row for table in tables for row in table.to_pylist()]
    assert files(suffix)(tables, tmp_path / "data")[:] == convert(tmp_path / "data")[0][:] == expected


def test_a_list_of_datasets_says_how_to_join_them(records):
    for source in (records._provider.name, records):
        with pytest.raises(UsageError, match="use mix"):
            Dataset([source, source])


def test_the_description_of_a_wide_table_is_not_read_for_each_column(tmp_path, monkeypatch):
    datasets.Dataset.from_dict({f"c{number}": [number] for number in range(200)}).to_parquet(tmp_path / "a.parquet")
    calls = []
    monkeypatch.setattr(
        row_groups, "features_of", lambda schema: calls.append(0) or arrow_inference.features_of(schema)
    )
    assert Dataset(tmp_path)[0]["c199"] == 199 and len(calls) < 10
