import bz2
import csv
import gzip
import io
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyloader import Optional

from conversion import convert, file, refusal
from support import assert_same

CELLS = [
    ["id", "zip", "name", "price", "ok", "note"],
    ["1", "007", "Zoë Müller", "1234.5", "true", "a, b; c"],
    ["2", "010", "Bob", "", "FALSE", 'say "hi"'],
    ["3", "123", "Ann Lee", "-7", "True", ""],
]
SAMPLES = [
    {"id": 1, "zip": "007", "name": "Zoë Müller", "price": 1234.5, "ok": True, "note": "a, b; c"},
    {"id": 2, "zip": "010", "name": "Bob", "price": None, "ok": False, "note": 'say "hi"'},
    {"id": 3, "zip": "123", "name": "Ann Lee", "price": -7.0, "ok": True, "note": ""},
]


def text(cells=CELLS, **options):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **options}).writerows(cells)
    return out.getvalue()


SPELLINGS = {
    "clean": text(),
    **{f"separator {mark!r}": text(delimiter=mark) for mark in ";\t|"},
    **{f"line ends {end!r}": text(lineterminator=end) for end in ("\r\n", "\r")},
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    "Excel's Unicode text": text(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "gzip": gzip.compress(text().encode()),
    "bzip2": bz2.compress(text().encode()),
    "all in quotes, with a mark": text(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "no last line end": text().rstrip(),
    "blank lines": "\n\n" + text().replace("\n", "\n  \n\n"),
    "rows of separators": text([*CELLS, [""] * 6, [""] * 6], lineterminator="\r\n"),
    "a title": "Sales, by region\n\n" + text(),
    "a title with no gap": "Sales\n" + text(delimiter=";"),
    "a padded title": text([["Sales", *[""] * 5], [""] * 6, *CELLS]),
    "details": "Exported,2024-01-02\nRows,3\n\n" + text(),
    "a separator line": "sep=;\n" + text(delimiter=";"),
    "a separator at each end": text([[*row, ""] for row in CELLS]),
    "spaces after separators": "".join(", ".join(text([[c]]).rstrip("\n") for c in row) + "\n" for row in CELLS),
    "spaces around names and numbers": text().replace("name", "name ").replace("1234.5", " 1234.5 "),
    "a code fence": f"```csv\n{text()}```\n",
    "an exponent and a minus sign": text().replace("1234.5", "1.2345E+03").replace("-7", "\u22127"),
    "thousands": text().replace("1234.5", '"1,234.5"'),
    **{f"decimal {n}": text(delimiter=";").replace("1234.5", n) for n in ("1234,5", "1.234,5", "1\u00a0234,5")},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(tmp_path, spelling):
    dataset, notes = convert(file(tmp_path, "data.CSV", SPELLINGS[spelling]))
    assert_same(dataset[:], SAMPLES)
    assert ("as the header" in notes) == ("title" in spelling or spelling == "details")
    assert ("skipped 2 empty rows" in notes) == (spelling == "rows of separators")


@pytest.mark.slow
def test_a_column_that_turns_to_text_late(tmp_path):
    values = [f"{i}.50" for i in range(100_000)] + ["NA"]
    path = file(tmp_path, "a.csv", text([["id", "v"], *enumerate(values)]))
    dataset, notes = convert(path)
    assert [sample["v"] for sample in dataset[:]] == values and "line 100002 has 'NA'" in notes
    dataset, notes = convert(path, "--missing", "NA")
    assert (dataset.schema["v"], dataset[-2]["v"], dataset[-1]["v"], notes) == (Optional(float), 99999.5, None, "")


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        (["+4912345", "+4412345"], [], None),
        (["9223372036854775807", "-1"], [], [2**63 - 1, -1]),
        (["9223372036854775808", "1"], [], None),
        (["9007199254740993", "0.5"], [], None),
        (["1e999", "1"], [], None),
        (["12e3", "45e6"], [], None),
        (["1e3", "25e-1"], [], [1000.0, 2.5]),
        (["20240101.123456789012", "20240101.123456789013"], [], None),
        (["20240101.123456780", "20240101.123456781"], [], None),
        (["0.33333333333333333333", "0.333333333333333333330", "1.5"], [], [1 / 3, 1 / 3, 1.5]),
        (["Nan", "Inf"], [], None),
        (["-inf", ".5"], [], [-math.inf, 0.5]),
        (["1,234", "12"], [], None),
        (["1,234", "12"], ["--decimal", "."], [1234, 12]),
        (["1,234", "12"], ["--decimal", ","], [1.234, 12.0]),
        (["100,200,300", "1"], [], None),
        (["1.10", "1.1"], ["--text", "v"], None),
        (["01/02/2024", "2024-01-02"], [], None),
        (["\uff11", "1_000"], [], None),
        (["true", "1"], [], None),
        ([" a ", "two\r\nlines", "=SUM(A1)", "x" * 200_000], [], None),
    ],
)
def test_a_value_is_a_number_only_if_that_loses_nothing(tmp_path, cells, flags, expected):
    dataset, _ = convert(file(tmp_path, "a.csv", text([["id", "v"], *enumerate(cells)])), *flags)
    assert_same([sample["v"] for sample in dataset], expected or cells)


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("text\nhello; you\nthere\n", [], [{"text": "hello; you"}, {"text": "there"}]),
        (",a\n0,x\n", [], [{"column_1": 0, "a": "x"}]),
        ("1,x\n2,y\n", ["--header-line", "0"], [{"column_1": 1, "column_2": "x"}, {"column_1": 2, "column_2": "y"}]),
        ("land,2020\nx,1\n", ["--header-line", "1"], [{"land": "x", "2020": 1}]),
        ("Site,North\nUser,ann\n\nname,n\nx,1\n", [], [{"name": "x", "n": 1}]),
        ("a,b\nx,1\n\ny,NA\nz,2\n", [], [{"a": "x", "b": "1"}, {"a": "y", "b": "NA"}, {"a": "z", "b": "2"}]),
        ('a\tb\n"Hi," he said\t5" disk\n', [], [{"a": '"Hi," he said', "b": '5" disk'}]),
        ("a:b\nx:1\n", ["--separator", ":"], [{"a": "x", "b": 1}]),
        ("имя\nЗоя Ли\n".encode("cp1251"), ["--encoding", "cp1251"], [{"имя": "Зоя Ли"}]),  # noqa: RUF001
        ("a\tb\n2,5\t6.000\n", [], [{"a": "2,5", "b": "6.000"}]),
        ("a;b\n2,5;6.000\n", [], [{"a": 2.5, "b": 6000}]),
        ("a,b\n", [], []),
        ("id,0,1\na1,0,1\nb2,1,0\n", [], [{"id": "a1", "0": 0, "1": 1}, {"id": "b2", "0": 1, "1": 0}]),
        (",2020\n0,5\n", [], [{"column_1": 0, "2020": 5}]),
        ("tags\na|b\nc|d\ne|f\n", [], [{"tags": "a|b"}, {"tags": "c|d"}, {"tags": "e|f"}]),
        ("text\nhi, you\nbye, now\n", ["--header-line", "1"], [{"text": "hi, you"}, {"text": "bye, now"}]),
        ("People\nname;city\nann;Rome\n", ["--header-line", "2"], [{"name": "ann", "city": "Rome"}]),
        ("a/1.JPEG 0\n", ["--header-line", "0", "--separator", " "], [{"column_1": "a/1.JPEG", "column_2": 0}]),
        (",\n1,x\n", ["--header-line", "0"], [{"column_1": None, "column_2": ""}, {"column_1": 1, "column_2": "x"}]),
        ("n,s\r\n,\r\n1,x\r\n,\r\n", ["--extra-rows", "skip"], [{"n": None, "s": ""}, {"n": 1, "s": "x"}]),
        ("word\nthe\nword\n", ["--header-line", "1"], [{"word": "the"}, {"word": "word"}]),
    ],
)
def test_layouts(tmp_path, content, flags, expected):
    assert_same(convert(file(tmp_path, "a.csv", content), *flags)[0][:], expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "line 4 has 3 cells"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 cells"),
        ('a,b\n1,"x\ny"\n2,"open\n3,z\n', "line 4: the row that starts here has an unclosed"),
        ("a,a\nx,y\n", "two columns are called 'a'"),
        ("1,x\n2,y\n", "line 1 looks like data"),
        ("name\nЗинаида\n".encode("cp1251"), "line 2: this is not valid utf-8"),  # noqa: RUF001
        ("name\nZoë\n".encode() + b"Zo\xeb\n", "line 3: this is not valid utf-8"),
        (gzip.compress(b"a\n" * 1000, mtime=0)[:-9], "cannot be read"),
        (b"PK\x03\x04", "Excel workbook"),
        ("", "is empty"),
        ("ann,,3\nbob,2,4\ncy,5,6\n", "line 1 looks like data"),
        ("ann,NA,3\nbob,2,4\n", "line 1 looks like data"),
        ("ann,0,1\nbob,1,0\n", "line 1 looks like data"),
        ("n01/a.JPEG 0\nn01/b.JPEG 0\nn02/c.JPEG 1\n", "add --separator ' '"),
        ("2007_01 -1\n2007_02 1\n", "line 1 looks like data"),
        ("text\nhi, you\nbye, now\n", "line 1 may be a title, or the name of the only column"),
        ("a,b\n1,x\n" + "2,y\n" * 600 + "b,a\ny,2\n", "line 603 starts another file"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 3\n", "git lfs pull"),
        ("\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n", "a web page"),
    ],
)
def test_refusals(tmp_path, content, message):
    said = refusal(file(tmp_path, "a.csv", content))
    assert message in said and "a.csv" in said


def test_a_folder_of_files(tmp_path):
    file(tmp_path, "part-10.tsv", "b\ta\nx\t0.5\n")
    file(tmp_path, "part-2.csv.gz", gzip.compress(b"a,b\n1,2\n"))
    file(tmp_path, ".DS_Store", b"\0")
    file(tmp_path, "README.txt", "Hello")
    dataset, notes = convert(tmp_path)
    assert_same(dataset[:], [{"a": 1.0, "b": "2"}, {"a": 0.5, "b": "x"}])
    assert "skipped 2 stray files" in notes
    file(tmp_path, "part-3.csv", "a\n1\n")
    assert "only one has the column 'b'" in refusal(tmp_path)


@pytest.mark.slow
@given(
    st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.text(st.characters(codec="utf-8", exclude_characters="\0"))),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t|"),
)
def test_what_pythons_writer_writes_comes_back(tmp_path_factory, rows, separator):
    rows = [(number, f"x{words}") for number, words in rows]
    path = file(
        tmp_path_factory.mktemp("csv"), "a.csv", text([("n", "s"), *rows], delimiter=separator, lineterminator="\r\n")
    )
    assert convert(path)[0][:] == [{"n": number, "s": words} for number, words in rows]


@pytest.mark.parametrize("name, separator", [("a.tsv", "\t"), ("a.csv", ",")])
@pytest.mark.parametrize("last", [101, 700, 1001])
def test_stray_quotes_that_join_lines_are_a_question(tmp_path, name, separator, last):
    texts = {100: '"he said', last: 'six inches"'}
    rows = [f"id{separator}text", *(f"{line}{separator}{texts.get(line, 'plain')}" for line in range(2, 1002))]
    path = file(tmp_path, name, "\n".join(rows))
    assert f"line 100: a quote makes one row of {last - 99} lines" in refusal(path)
    assert len(convert(path, "--quotes")[0]) == 1100 - last
    dataset, notes = convert(path, "--no-quotes")
    assert len(dataset) == 1000 and not notes


def test_text_of_several_lines_is_not_noted(tmp_path):
    dataset, notes = convert(file(tmp_path, "a.csv", 'id,text\n1,"Dear all,\nit is late.\nYours"\n2,b\n'))
    assert len(dataset) == 2 and not notes


def test_a_first_row_that_recurs_is_a_question(tmp_path):
    path = file(tmp_path, "a.csv", "spam,win now\nham,see you\nspam,win now\n")
    assert "line 3 repeats line 1" in refusal(path)
    assert [len(convert(path, "--header-line", line)[0]) for line in "01"] == [3, 1]


def test_lines_that_look_like_rows_are_text_in_a_file_that_needs_its_quotes(tmp_path):
    assert len(convert(file(tmp_path, "a.csv", 'id,text\n1,"a\nb,c"\n2,"d,e"\n'))[0]) == 2
    assert len(convert(file(tmp_path, "b.csv", 'id,text\n1,"Dear Al\nThanks, Bo"\n'))[0]) == 1


@pytest.mark.parametrize(
    "content",
    [
        "fine\tpos\ndull\tneg\ngood\tpos\n",
        "Go away.\tVa-t'en !\nRun fast!\tCours vite !\nI see.\tJe vois.\n",
        "good morning\tguten Morgen\nthank you\tvielen Dank\n",
        "cat.jpg\tcat\ndog.png\tdog\n",
        "utt_001\tyes\nutt_002\tno\n",
    ],
)
def test_text_with_no_header_is_a_question(tmp_path, content):
    path = file(tmp_path, "a.tsv", content)
    assert "line 1 looks like data" in refusal(path)
    assert len(convert(path, "--header-line", "0")[0]) == content.count("\n")
    assert len(convert(file(tmp_path, "b.tsv", "source text\tlabel\n" + content))[0]) == content.count("\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("header", ["n,s", '"n","s"'])
def test_files_from_excel_that_were_joined(tmp_path, encoding, header):
    one, other, swapped = (f"{lines}\r\n".encode(encoding) for lines in (f"{header}\r\n1,a", f"{header}\r\n2,b", "s,n"))
    assert convert(file(tmp_path, "a.csv", one + other))[0][:] == [{"n": 1, "s": "a"}, {"n": 2, "s": "b"}]
    assert "line 3 starts another file" in refusal(file(tmp_path, "b.csv", one + swapped))


@pytest.mark.parametrize("seed", range(12))
def test_blocks_of_plain_rows_read_as_single_rows_do(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("pyloader.formats.text_files.BLOCK", 40)
    draw, end = random.Random(seed), ["\n", "\r\n", "\r"][seed % 3]
    rows = [(n, draw.choice(["a", "", " é ", "x\u2028y", "NA", "w" * 30])) for n in range(60)]
    rows[draw.randrange(60)] = (7, draw.choice(["p, q", "r\ns", "t" * 200, "u"]))
    lines = [text([row], lineterminator="\r\n").removesuffix("\r\n") for row in [("n", "s"), *rows]]
    lines.insert(draw.randrange(2, 60), draw.choice(["", " ", "7,z"]) if seed % 2 else "")
    expected = [{"n": int(n), "s": s} for n, s in csv.reader(filter(str.strip, lines[1:]))]
    assert convert(file(tmp_path, "a.csv", end.join(lines)))[0][:] == expected
