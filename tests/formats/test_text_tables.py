"""CSV and JSON files, opened in place."""

import gzip
import pickle

import pytest

from pyloader import CorruptDataError, Dataset, UsageError

from conversion import convert, file


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,n,text\n007,1,"a, b"\n008,,\n'),
        ("a.tsv.gz", gzip.compress(b"n\ttext\r\n1.5\ta b\r\n")),
        ("a.csv", "n,text\n"),
        ("day=1/a.jsonl", '{"n": 1, "tags": ["a"]}\n\n{"tags": []}\n'),
        ("a.jsonl", "[1, 2]\n[3]\n"),
    ],
    ids=["csv", "tsv", "empty", "partition", "lists"],
)
def test_they_have_the_rows_that_convert_gives(tmp_path, name, content):
    path = file(tmp_path, name, content)
    dataset, converted = Dataset(path), convert(path)[0]
    assert dataset[:] == pickle.loads(pickle.dumps(dataset))[:] == converted[:] and dataset.schema == converted.schema


def test_a_file_that_has_changed_is_indexed_again_while_the_old_rows_stay(tmp_path):
    before = Dataset(file(tmp_path, "a.csv", "n,m\n1,2\n"))
    after = Dataset(file(tmp_path, "a.csv", "n,m\n3,4\n"), columns=["m"])
    assert (before[:], after[:]) == ([{"n": 1, "m": 2}], [{"m": 4}]) and before.identity != after.identity


def test_the_error_names_the_flag_of_convert(tmp_path):
    with pytest.raises(CorruptDataError, match=r"--header-line 0 .* pyloader convert .*a\.csv OUTPUT"):
        Dataset(file(tmp_path, "a.csv", "1,2\n3,4\n"))


def test_a_json_document(tmp_path):
    assert Dataset(file(tmp_path, "a.json", '[{"n": 1},\n{"n": 2}]'))[:] == [{"n": 1}, {"n": 2}]
    with pytest.raises(UsageError, match="--records images"):
        Dataset(file(tmp_path, "b.json", '{"images": [{"n": 1}]}'))
