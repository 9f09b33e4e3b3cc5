import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from conversion import convert, file

TABLE = pa.table({"id": [0, 1, 2, 3], "day": [1, 2, 10, 10], "place": ["a/b é", None, "7", "x"]})


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_folders_give_their_columns(tmp_path, form):
    pyarrow.dataset.write_dataset(
        TABLE, tmp_path / "data", format=form, partitioning=["day", "place"], partitioning_flavor="hive"
    )
    for source in (tmp_path / "data", tmp_path / "data" / "**" / f"*.{form}"):
        dataset, notes = convert(source)
        assert dataset[:] == TABLE.to_pylist() and "'day' comes from the names of folders" in notes


def test_one_file_and_a_choice_of_columns(tmp_path):
    (tmp_path / "day=1/id=9").mkdir(parents=True)
    pq.write_table(pa.table({"id": [5], "x": [6]}), path := tmp_path / "day=1/id=9/part.parquet")
    assert convert(path)[0][:] == [{"id": 5, "x": 6, "day": 1}]
    assert convert(path, "--columns", "x", "day")[0][:] == [{"x": 6, "day": 1}]
    assert convert(path, "--columns", "x")[0][:] == [{"x": 6}]


def test_json_lines(tmp_path):
    for code in ("007", "8"):
        file(tmp_path, f"data/code={code}/a.jsonl", json.dumps({"id": int(code)}))
    assert convert(tmp_path / "data")[0][:] == [{"id": 7, "code": "007"}, {"id": 8, "code": "8"}]


def test_other_folders_of_such_names_give_none(tmp_path, monkeypatch):
    assert convert(file(tmp_path, "lr=0.1/logs/a.csv", "id\n1"))[0][:] == [{"id": 1}]
    path = file(tmp_path, "lr=0.1/day=2/a.csv", "id\n1")
    monkeypatch.chdir(tmp_path / "lr=0.1")
    assert convert(path)[0][:] == [{"id": 1, "day": 2}]
