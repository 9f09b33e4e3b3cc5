import gzip
import json

import pytest

import pyloader.convert.json_lines
from pyloader import Dict, List, Optional

from conversion import convert, file, refusal
from support import assert_same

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
    monkeypatch.setattr(pyloader.convert.json_lines, "_PIECE", 16)
    assert_same(convert(file(tmp_path, "a.jsonl.gz", SPELLINGS[spelling]))[0][:], SAMPLES)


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
    assert all(
        part in refusal(path) for part in ("line 2: the field 'm.v' is text", "line 1 it is a number", "--text m.v")
    )
    assert [sample["m"]["v"] for sample in convert(path, "--text", "m.v")[0]] == ["1", "one", "[1]", None]
    assert "no sample has" in refusal(path, "--text", "m.v", "--text", "w", status=2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"a": 1', "not one whole JSON value"),
        ("{'a': 1}", "not one whole JSON value"),
        ('{"a": 1, "a": 2}', "'a' comes twice"),
        ('{"a": 18446744073709551616}', "beyond 64 bits"),
        ('{"a": 9007199254740993}', "too large for a float"),
        ('{"a": true}', "true or false"),
        ('{"s": "\\ud800"}', "field 's'"),
        ('{"b": ' + "[" * 50 + "]" * 50 + "}", "nested"),
        ("[" * 10**5, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(tmp_path, second, message):
    said = refusal(file(tmp_path, "a.jsonl", f'{{"a": 0.5}}\n\n{second}\n'))
    assert message in said and "a.jsonl, line 3" in said
