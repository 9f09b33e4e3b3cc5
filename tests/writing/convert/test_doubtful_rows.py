"""Rows of a CSV file that may be no samples, and clean files that resemble such ones."""

import csv

import pytest

from pyloader import CorruptDataError, Dataset

from conversion import convert, file, refusal


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("block", [8, 1 << 20])
@pytest.mark.parametrize(
    ("content", "line", "what"),
    [
        ("t,n\ns,kg\n1,2\n2,3\n", 2, "units"),
        ("name,n\n,cm\nAnn,2\nBo,3\n", 2, "units"),
        ("day,n\nUTC,m/s2\n2024-01-01,2\n2024-01-02,3\n", 2, "units"),
        ("name,m,n\ntext,(kg),(cm)\nAnn,1,2\nBo,1,3\n", 2, "units"),
        ("m,n\nkg,\n1,2\nNA,3\n", 2, "units"),
        ("id,n,s\n,-,-\n1,2,x\n2,3,y\n", 2, "units"),
        ("id,n\n1,2\n2,3\nTotal,5\n", 4, "totals"),
        (",item,n\n0,tea,2\n1,jam,3\n2,Grand total:,5\n", 4, "totals"),
    ],
)
def test_units_and_totals_are_a_question(tmp_path, monkeypatch, block, content, line, what):
    monkeypatch.setattr("pyloader.formats.text_files.BLOCK", block)
    path = file(tmp_path, "a.csv", content)
    with pytest.raises(CorruptDataError, match=rf"line {line} may be a row of {what}.* pyloader convert"):
        Dataset(path)
    dataset, notes = convert(path, "--extra-rows", "skip")
    assert dataset.column("n").tolist() == [2, 3] and f"a.csv, line {line}" in notes
    assert len(convert(path, "--extra-rows", "keep")[0]) == 3


@pytest.mark.parametrize("block", [2000, 1 << 20])
def test_a_category_named_total_that_sorts_last(tmp_path, monkeypatch, block):
    monkeypatch.setattr("pyloader.formats.text_files.BLOCK", block)
    rows = "1990,Male,1\n" * 500 + "1990,Total,2\n" * 2
    assert len(Dataset(file(tmp_path, "a.csv", f"year,sex,n\n{rows}"))) == 502


def test_only_the_files_that_have_extra_rows_lose_any(tmp_path):
    file(tmp_path, "data/a.csv", "t,n\ns,kg\n1,2\n2,3\nTotal,5\n,\n")
    file(tmp_path, "data/b.csv", "t,n\n3,4\n4,5\n5,6\n")
    assert convert(tmp_path / "data", "--extra-rows", "skip")[0].column("t").tolist() == [1, 2, 3, 4, 5]


def test_empty_rows_at_the_end_are_a_question_if_others_are_samples(tmp_path):
    path = file(tmp_path, "a.csv", "n,m\n1,2\n,\n3,4\n,\n")
    assert "line 5 may be a row of padding" in refusal(path)
    for choice, expected in (("skip", [1, None, 3]), ("keep", [1, None, 3, None])):
        assert [row["n"] for row in convert(path, "--extra-rows", choice)[0]] == expected


@pytest.mark.parametrize(
    ("content", "second"),
    [
        ("name,n\n\nann,absent\n\nbob,3\n\ncy,4\n", 3),
        ("name,n\r\r\nann,absent\r\r\nbob,ill\r\r\ncy,4\r\r\n", 5),
        ("name,n\nann,NA\n\nbob,NA\ncy,4\n", 4),
        ("name,town,n\nann,Rome,ill\n\nbob,Oslo,absent\ncy,Lima,4\n", 4),
    ],
)
def test_a_full_line_above_a_guessed_header_is_a_question(tmp_path, content, second):
    path = file(tmp_path, "a.csv", content)
    assert f"--header-line 1 or --header-line {second}" in refusal(path)
    assert [row["name"] for row in convert(path, "--header-line", "1")[0]] == ["ann", "bob", "cy"]


@pytest.mark.parametrize(
    "details", ["Exported,2024-01-02", "Site:,North", "Site,North\nUser,ann", "Sales, by name, in euros"]
)
def test_details_that_are_no_header_are_skipped(tmp_path, details):
    assert convert(file(tmp_path, "a.csv", f"{details}\n\nname,n\nx,1\n"))[0][:] == [{"name": "x", "n": 1}]


@pytest.mark.parametrize(
    "content",
    [
        "name,n,m\nAnn,unknown,unknown\nBo,1,2\nCy,3,4\n",
        "n,m\nNA,inf\n1,2\n3,4\n",
        "n,m\n<0.1,$5\n1,2\n3,4\n",
        "id,n,m\n1,low,high\n2,1,2\n3,3,4\n",
        "day,rain,snow\n2024-01-01,T,M\n2024-01-02,1,2\n2024-01-03,3,4\n",
        "file,n,m\na.jpg,n.a.,-\nb.jpg,1,2\nc.jpg,3,4\n",
        "en,de\ncat,katze\ndog,hund\n",
        "sex,n\nMale,1\nTotal,1\nMale,2\nTotal,2\n",
        "text,label\nall of it,a\ntotal,b\n",
        "id,kind,text,n\n1,a,part,2\n2,b,total,3\n",
        "word,meaning\ncat,chat\ndog,chien\n",
        "Fruit,Colour\napple,red\npear,green\n",
        "fruit,colour\napple,red\npear,green\ncherry,red\n",
        "first_form,lemma\nran,run\nwent,go\n",
        "title,year\nUp,2009\nTotal Recall,1990\n",
    ],
)
@pytest.mark.parametrize("separator", ",\t")
def test_clean_files_keep_all_their_rows(tmp_path, content, separator):
    dataset, _ = convert(file(tmp_path, "a.csv", content.replace(",", separator)))
    header, *rows = csv.reader(content.splitlines())
    assert list(dataset.schema) == header and len(dataset) == len(rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "cat\tKatze\ndog\tHund\nbird\tVogel\n"),
        ("a.csv", "Ann\tRome\nBo\tOslo\nCy\tLa Paz\nDi\tLima\n"),
        ("a.txt", "apple\npear\nplum\n"),
        ("a.txt", "a\nabout\nabove\n"),
    ],
)
def test_a_list_of_words_is_a_question(tmp_path, name, content):
    path, lines = file(tmp_path, name, content), content.count("\n")
    assert "line 1 looks like data" in refusal(path)
    assert [len(convert(path, "--header-line", line)[0]) for line in "01"] == [lines, lines - 1]
    assert len(convert(file(tmp_path, "b.csv", content.replace("\t", ",")))[0]) == lines - 1
