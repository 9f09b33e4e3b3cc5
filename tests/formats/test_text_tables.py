"""CSV and JSON files, opened in place."""

import gzip
import pickle

import pytest

from pyloader import CorruptDataError, Dataset, SchemaError, UsageError
from pyloader.cli import main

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


@pytest.mark.parametrize(("name", "orient"), [("a.json", "index"), ("a.json", "split"), ("a.jsonl", "columns")])
def test_a_data_frame_in_one_json_object_is_refused(tmp_path, name, orient):
    pd = pytest.importorskip("pandas")
    pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}).to_json(tmp_path / name, orient=orient)
    with pytest.raises(CorruptDataError, match='orient="records", lines=True'):
        Dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("a.csv", {"t": ["a", "", " ", "c", ""]}),
        ("a.csv", {"x": [None, 0.5, None, None], "y": [None, 1.5, None, 2.5]}),
        ("a.tsv", {"text": ["hello, you", "bye, now", "ok, then"]}),
        ("a.tsv", {"a,b,c": ["p,q,r", "s,t,u"], "d": ["v", "w"]}),
    ],
)
def test_what_pandas_writes_comes_back(tmp_path, name, columns):
    pd = pytest.importorskip("pandas")
    pd.DataFrame(columns).to_csv(tmp_path / name, sep="\t" if name.endswith("tsv") else ",", index=False)
    rows = Dataset(tmp_path / name)[:]
    assert {key: [row[key] for row in rows] for key in rows[0]} == columns


@pytest.mark.parametrize("index", [False, True])
def test_a_header_that_appending_has_repeated_is_skipped(tmp_path, index):
    pd = pytest.importorskip("pandas")
    for n in range(3):
        pd.DataFrame({"n": [n], "s": ["x"]}).to_csv(tmp_path / "a.csv", mode="a", index=index)
    with pytest.warns(UserWarning, match="skipped 2 repeated headers"):
        assert Dataset(tmp_path / "a.csv").column("n").tolist() == [0, 1, 2]


def test_json_lines_with_no_key_in_common_are_refused(tmp_path):
    inputs, labels = file(tmp_path, "a.jsonl", '{"q": "2+2"}\n' * 3), file(tmp_path, "b.jsonl", '{"y": 4}\n' * 3)
    with pytest.raises(SchemaError, match=r"a\.jsonl and .*b\.jsonl have no key in common"):
        Dataset([inputs, labels])
    assert len(Dataset([inputs, file(tmp_path, "c.jsonl", '{"y": 4}\n{"q": "1", "y": 1}\n{"y": 4}\n')])) == 6


@pytest.mark.parametrize("form", ["{}\n{}\n", "[{}, {}]"])
def test_a_json_number_that_is_kept_as_text_keeps_its_spelling(tmp_path, form):
    path = file(tmp_path, "a.json", form.format('{"v": 1.10, "x": [1.50], "m": 1.0}', '{"v": 1.1, "x": [], "m": "a"}'))
    with pytest.warns(UserWarning, match="stored as JSON"):
        rows = Dataset(path, types={"v": str})[:]
    assert rows == [{"v": "1.10", "x": [1.5], "m": 1.0}, {"v": "1.1", "x": [], "m": "a"}]


def test_each_opening_gives_the_same_warning(tmp_path):
    path = file(tmp_path, "a.csv", "id,label\np1,1\np2,NA\n")
    for _ in range(2):
        with pytest.warns(UserWarning, match="since a.csv, line 3 has 'NA'.* pyloader convert") as seen:
            Dataset(path)
        assert len(seen) == 1


@pytest.mark.parametrize(
    ("ids", "names"),
    [(["-0", "0"], ["-0", "0"]), (["7.0", "", "10.0"], ["7", None, "10"]), (["1.0", "2.0"], ["1.0", "2.0"])],
)
def test_the_files_that_numbers_name(tmp_path, ids, names):
    for name in ("-0", "0", "7", "10", "1.0", "2.0"):
        file(tmp_path, f"{name}.txt", name)
    path = file(tmp_path, "a.csv", "id,y\n" + "".join(f"{one},1\n" for one in ids))
    assert [row["text"] for row in Dataset(path, files={"text": "{id}.txt"})] == names


def test_rows_that_look_like_a_header_of_numbers_are_samples(tmp_path):
    pd = pytest.importorskip("pandas")
    rows = [[0, 1], [1, 0], [0, 1]]
    pd.DataFrame(rows).to_csv(path := file(tmp_path, "a.csv", ""), index=False)
    assert [list(row.values()) for row in convert(path, "--header-line", "1")[0]] == rows
    pd.DataFrame([[None, 1], [0.5, 2]]).to_csv(path)
    assert Dataset(path)[0] == {"column_1": 0, "0": None, "1": 1}


def test_a_cell_of_several_lines_is_no_gap_below_a_title(tmp_path):
    path = file(tmp_path, "a.csv", 'name,"height\nin cm"\nAnn,unknown\nBo,170\nCy,180\n')
    assert convert(path, "--missing", "unknown")[0][0] == {"name": "Ann", "height\nin cm": None}


def test_an_appended_line_that_does_not_fit_is_named_or_skipped(tmp_path, capsys):
    def run(content, *flags):
        return main(["convert", str(file(tmp_path, "a.jsonl", content)), str(tmp_path / "out"), "--quiet", *flags])

    more = '{"n": 1}\n{"n": 2}\n{"n": null}\n{"n": 3}\n'
    assert run('{"n": 0}\n') == 0 and run(more, "--mode", "append") == 1
    assert "a.jsonl, line 3" in capsys.readouterr().err
    assert run(more, "--mode", "append", "--on-error", "skip") == 0
    assert Dataset(tmp_path / "out").column("n").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_bare_separators_at_the_end_are_skipped_with_a_warning(tmp_path, end):
    with pytest.warns(UserWarning, match="skipped 2 empty rows, the first being a.csv, line 5"):
        dataset = Dataset(file(tmp_path, "a.csv", end.join(["n,m", "1,2", "5,", "3,4", ",", ",", ""])))
    assert [row["n"] for row in dataset] == [1, 5, 3]
