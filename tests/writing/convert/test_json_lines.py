import gzip
import json

import pytest

import pyloader.formats.json_text
from pyloader import Dict, List, Loader, Optional

from conversion import convert, file, refusal
from support import assert_same, write

SAMPLES = [
    {"id": 1, "name": "Zoë\u2028", "tags": [1, 2], "meta": {"p": 0.5}},
    {"id": 2**63 - 1, "name": "007", "tags": [], "meta": {"p": None}},
]
LINES = [json.dumps(sample, ensure_ascii=False) for sample in SAMPLES]
CLEAN = "\n".join(LINES) + "\n"
SPELLINGS = {
    "clean": CLEAN,
    "escapes and other key orders": f"{json.dumps(SAMPLES[0])}\n{json.dumps(SAMPLES[1], sort_keys=True)}",
    **{f"line ends {end!r}": end.join(LINES) for end in ("\r\n", "\r", "\n \n\n", ",\n")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le")},
    "joined files with marks": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "gzip in two members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "a comment and a fence": f"```json\n// export\n{CLEAN}```\n",
    "commas after last members": CLEAN.replace("}", ", }").replace("2]", "2,]"),
    "one array": json.dumps(SAMPLES),
    "one array, indented": json.dumps(SAMPLES, indent=2),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(tmp_path, spelling, monkeypatch):
    monkeypatch.setattr(pyloader.formats.json_text, "_PIECE", 16)
    assert_same(convert(file(tmp_path, "a.jsonl.gz", SPELLINGS[spelling]))[0][:], SAMPLES)


def test_an_array_may_hold_what_a_line_may(tmp_path):
    """Python writes Infinity and integers of any size, and people leave commas and tabs. Strict parsers refuse all."""
    path = file(tmp_path, "a.json", f'[{{"x": Infinity, "n": {2**64}, "s": "a\tb"}},\n]')
    assert convert(path)[0][:] == [{"x": float("inf"), "n": 2**64, "s": "a\tb"}]
    assert "a.json, line 2: the key 'a' comes twice" in refusal(
        file(tmp_path, "a.json", '[{"a": 1},\n{"a": 1, "a": 2}]')
    )


def lines(tmp_path, samples):
    return file(tmp_path, "a.jsonl", "\n".join(map(json.dumps, samples)))


def test_keys_that_the_first_rows_lack(tmp_path):
    samples = [{"id": i, "boxes": [{"x": i}]} for i in range(10_000)] + [
        {"id": 0.5, "late": "x", "boxes": [{"y": True}]}
    ]
    dataset, _ = convert(lines(tmp_path, samples))
    assert dataset.schema == {
        "id": float,
        "boxes": List({"x": Optional(int), "y": Optional(bool)}),
        "late": Optional(str),
    }
    assert dataset[3] == {"id": 3, "boxes": [{"x": 3, "y": None}], "late": None} and dataset[-1]["late"] == "x"


def test_keys_that_are_data(tmp_path):
    dataset, _ = convert(lines(tmp_path, samples := [{"counts": {f"word {i}": i}} for i in range(2000)]))
    assert dataset.schema == {"counts": Dict(str, int)} and dataset[:] == samples


def test_bare_values(tmp_path):
    assert convert(lines(tmp_path, [[1, 2], [], [3]]))[0][:] == [[1, 2], [], [3]]


def test_a_field_of_two_types(tmp_path):
    path = lines(tmp_path, [{"m": {"v": 1}}, {"m": {"v": "one"}}, {"m": {"v": [1]}}, {"m": {}}])
    dataset, notes = convert(path)
    assert [sample["m"]["v"] for sample in dataset] == [1, "one", [1], None]
    assert "line 2: the field 'm.v' is text" in notes and "line 1 it is a number" in notes
    assert [sample["m"]["v"] for sample in convert(path, "--text", "m.v")[0]] == ["1", "one", "[1]", None]
    assert "no sample has" in refusal(path, "--text", "m.v", "--text", "w", status=2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"a": 1', "not one whole JSON value"),
        ("{'a': 1}", "not one whole JSON value"),
        ('{"a": 1, "a": 2}', "'a' comes twice"),
        ("[0.5]", "the sample is a list"),
        ('{"s": "\\ud800"}', "field 's'"),
        ('{"b": ' + "[" * 50 + "]" * 50 + "}", "nested"),
        ("[" * 10**5, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(tmp_path, second, message):
    said = refusal(file(tmp_path, "a.jsonl", f'{{"a": 0.5}}\n\n{second}\n'))
    assert message in said and "a.jsonl, line 3" in said


@pytest.mark.parametrize(
    "values",
    [
        [[[0, 2, "PLACE"], [5, 9, "NAME"]], []],
        ["one", ["two", {"type": "text", "parts": [1, None]}], None, {"k": 1.5}],
        [0.5, True, 1],
        [0.5, 2**53 + 1],
        [1, 2**64],
    ],
)
def test_values_that_no_one_type_holds_come_back_the_same(tmp_path, values):
    samples = [{"id": number, "v": value} for number, value in enumerate(values)]
    dataset = convert(lines(tmp_path, samples))[0]
    assert_same(dataset[:], samples)
    assert next(iter(Loader(dataset, 9, device="cpu")))["v"] == values
    assert_same(write(tmp_path / "copy", dataset, schema=dataset.schema)[:], samples)


@pytest.mark.parametrize("indent", [None, 2])
def test_records_under_a_key(tmp_path, indent):
    rows = [{"id": number, "text": "é" * 500} for number in range(3000)]
    page = json.dumps({"total": 1e22, "skip": [{"rows": 0}], "data": {"rows": rows, "next": None}}, indent=indent)
    path = file(tmp_path, "a.json", f"{page}\n{page}")
    assert convert(path, "--records", "data.rows")[0][:] == rows * 2
    assert "keys ['total', 'skip', 'data']" in refusal(path, "--records", "rows", status=2)
    assert "expected one of '['" in refusal(path, "--records", "total")
    path = file(tmp_path, "b.json", json.dumps({"rows": rows[:2]}, indent=indent))
    assert "--records" in (refusal(path) if indent else convert(path)[1])
