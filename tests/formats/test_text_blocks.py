"""Arrow reads the ordinary blocks of CSV and JSON Lines. Rows, types, notes and errors must be Python's own."""

import json
import random

import pytest

from pyloader import Dataset, PyloaderError, Writer
from pyloader.formats import json_lines, text_files
from pyloader.formats.base import ConversionReport
from pyloader.formats.csv.format import CsvFormat
from pyloader.formats.csv.rows import RowReader
from pyloader.formats.options import ConvertOptions

from conversion import file

CELLS = ["a", "é b", " ", '"p, q"', '"r\ns"', '"r\r\n\rs"', '"say ""hi"""', '""', '"\t;"', "```", "x\u2028y", "\\"]
ODD_CELLS = [
    '5" disk',
    '"open',
    'shut"',
    '"a"b',
    ' "c"',
    "\ufeffd",
    "e\0",
    "f,g",
    "h\n",
    "\n,,",
    "\nn,s,t",
    '"1\n2,3,4"',
]
VALUES = {
    "n": ["1", "-7", "9007199254740992"],
    "x": ["0.1", "3", "-0.0", "1E-400", "0.30000000000000004", "123456789.123456789123"],
    "s": ['"2024-01-02"', '""', '"é\\n\\u0000\\ud83d\\ude00"', '"}{"'],
    "b": ["true", "false", "null"],
    "z": ["null"],
    "e": ["[]"],
    "l": ["[]", "[[1], []]", "[[2, 3]]"],
    "o": ['{"p": [{"q": 1}, {}]}', '{"p": []}', "null"],
}
ODD_VALUES = [
    *(
        "null",
        "-0",
        "1.0",
        "1e2",
        "NaN",
        "-Infinity",
        "Inf",
        "-NaN",
        "1e999",
        "01",
        "true",
        '"1"',
        '"a\tb"',
        '"\\udc00"',
    ),
    *(
        "[null]",
        "[[null]]",
        "[[0.5]]",
        "[1,]",
        "{}",
        '{"p": null}',
        '{"p": [null]}',
        '{"p": [], "p": []}',
        '{"new": 1}',
    ),
    *("9007199254740993", "9223372036854775808", '1, "n": 1', '1}{"n": 1', '1,\n"k": 1', "1}\n\n{", "1}\n// }\n{"),
]


def random_csv(draw):
    separator, width = draw.choice(",,;\t"), draw.choice([1, 3, 3, 3])
    rows = [[str(n), draw.choice(CELLS), draw.choice(CELLS)][:width] for n in range(16)]
    for _ in range(draw.randrange(3)):
        draw.choice(rows)[draw.randrange(width)] = draw.choice([*ODD_CELLS, *CELLS]).replace(",", separator)
    end = draw.choice(["\n", "\r\n", "\r"])
    return end.join(map(separator.join, ["nst"[:width], *rows])) + draw.choice([end, ""])


def random_json(draw):
    keys = draw.sample(list(VALUES), 3)
    rows = [{key: draw.choice(VALUES[key]) for key in draw.sample(keys, 3)} for _ in range(24)]
    for row in draw.sample(rows, draw.randrange(3)):
        row[draw.choice(keys)] = draw.choice(ODD_VALUES)
    if draw.random() < 0.3:
        del draw.choice(rows)[draw.choice(keys)]
    lines = ["{" + ", ".join(f"{json.dumps(key)}: {value}" for key, value in row.items()) + "}" for row in rows]
    return draw.choice(["\n", "\r\n"]).join(lines)


def outcome(format, path, output):
    report = ConversionReport(progress=False)
    try:
        reader = format([path], ConvertOptions(), report)
        with Writer(output, schema=reader.schema, durable=False) as writer:
            reader.write(writer)
    except PyloaderError as error:
        return repr(error)
    dataset = Dataset(output)
    return dataset.schema, repr(dataset[:]), report.lines()


@pytest.mark.parametrize(
    ("format", "content", "owner", "name", "seeds"),
    [
        (CsvFormat, random_csv, RowReader, "_split_by_arrow", 60),
        (json_lines.JsonLinesFormat, random_json, json_lines, "_parsed_by_arrow", 150),
    ],
    ids=["csv", "jsonl"],
)
def test_arrow_reads_what_python_reads(tmp_path, monkeypatch, format, content, owner, name, seeds):
    by_arrow, blocks = getattr(owner, name), []

    def counted(*arguments):
        blocks.append(by_arrow(*arguments))
        return blocks[-1]

    for seed in range(seeds):
        draw = random.Random(seed)
        path = file(tmp_path, "a.txt", content(draw))
        monkeypatch.setattr(text_files, "BLOCK", draw.choice([30, 100, 300]))
        monkeypatch.setattr(owner, name, counted)
        found = outcome(format, path, tmp_path / f"arrow-{seed}")
        monkeypatch.setattr(text_files, "BLOCK", 10**6)
        monkeypatch.setattr(owner, name, lambda *arguments: None)
        assert found == outcome(format, path, tmp_path / f"python-{seed}"), path.read_bytes()
    assert sum(block is not None for block in blocks) > 2 * seeds
