import json
import math
import re
from fractions import Fraction

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import pyloader
from pyloader import Image, _core
from pyloader._util import native as _native
from pyloader.cli import main

from support import TESTS, chunk_files, record, run_python, write


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


def test_inspect(cli, records):
    text, facts = (
        cli("inspect", records._provider.name),
        json.loads(cli("inspect", records._provider.name, "--json", "--rows=5")),
    )
    assert re.search(r"samples +1,003", text) and re.search(r"ids +List\(int\)", text) and '"sample 2"' in text
    files = chunk_files(records._provider.name)
    assert (facts["samples"], facts["chunks"], facts["bytes"]) == (
        1003,
        len(files),
        sum(f.stat().st_size for f in files),
    )
    assert facts["rows"][4]["x"] == {"dtype": "float32", "shape": [2, 3], "values": [4.0] * 6}


@pytest.mark.parametrize(
    "samples", [[], [math.nan], [(1j, torch.ones(99, dtype=torch.bfloat16))], [{"a": "x" * 10**6}], [{}]]
)
def test_inspect_gives_short_and_strict_json(cli, tmp_path, samples):
    write(tmp_path, samples)
    assert len(json.loads(text := cli("inspect", tmp_path, "--json"), parse_constant=pytest.fail)["rows"]) == len(
        samples
    )
    assert len(text + cli("inspect", tmp_path)) < 3000


@pytest.mark.slow
def test_inspect_needs_no_codec(tmp_path):
    pyloader.register_codec(Fraction, lambda value: str(value).encode(), lambda data: Fraction(data.decode()))
    write(tmp_path, [Fraction(1, 2)])
    assert b"1/2".hex() in run_python("from pyloader.cli import main; main(sys.argv[1:])", "inspect", tmp_path).stdout


def test_control_codes_in_data_never_reach_the_terminal(cli, tmp_path):
    evil = "\x1b]0;title\x07\x9b2J\u202e\r\x7f"
    dataset = write(tmp_path / evil, [{evil: evil, "é": {evil: 1}}], metadata={evil: evil})
    shown = [cli("inspect", tmp_path / evil), cli("inspect", tmp_path / evil, "--json"), repr(dataset)]
    assert json.loads(shown[1])["rows"][0][evil] == evil and "é" in shown[0]
    with pytest.raises(pyloader.UsageError) as caught:
        pyloader.Loader(dataset, 1, columns=["absent"])
    chunk_files(tmp_path / evil)[0].unlink()
    shown += [str(caught.value), cli("verify", tmp_path / evil, status=1), cli("inspect", tmp_path / evil, status=1)]
    assert all(line.isprintable() for text in shown for line in text.split("\n"))


def halves(number):
    """Red on the left, blue on the right."""
    image = PIL.Image.new("RGB", (40 + 2 * number, 20), "blue")
    image.paste("red", (0, 0, 20 + number, 20))
    return image


@pytest.mark.parametrize("sample", [lambda i: {"a.b": {"c": halves(i)}, "label": i}, lambda i: (i, halves(i)), halves])
def test_a_contact_sheet(cli, tmp_path, sample):
    write(tmp_path, map(sample, range(10)))
    for transforms, left in (
        ((), (255, 0, 0)),
        (("--transforms", "Resize((8, 8)), RandomHorizontalFlip(p=1)"), (0, 0, 255)),
    ):
        cli("inspect", tmp_path, "--sheet", tmp_path / "sheet.png", *transforms)
        sheet = PIL.Image.open(tmp_path / "sheet.png")
        assert [sheet.getpixel((14 + 164 * column, 84)) for column in range(8)] == [left] * 8 and sheet.height > 320


def test_bad_usage(cli, records, tmp_path):
    assert "always holds an image" in cli("inspect", records._provider.name, "--sheet", tmp_path / "a.png", status=2)
    write(tmp_path, [halves(0)])
    assert "only with --sheet" in cli("inspect", tmp_path, "--transforms", "Resize(8)", status=2)
    for text in ("open('x', 'w')", "Resize(len('x'))", "Resize(", "Resize", "Resize(8, colour=1)"):
        assert "takes calls of" in cli("bench", tmp_path, "--transforms", text, status=2)
    assert "no dataset" in cli("verify", tmp_path / "absent", status=1)
    with pytest.raises(SystemExit, match="2"):
        main(["inspect"])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_verify_lists_every_damaged_chunk(cli, tmp_path, compression):
    write(tmp_path, map(record, range(500)), chunk_bytes=4000, compression=compression)
    files = chunk_files(tmp_path)
    assert f"ok: 500 samples in {len(files)} chunks" in cli("verify", tmp_path)
    files[1].unlink()
    files[4].write_bytes(files[4].read_bytes()[:-1])
    files[-1].write_bytes(b"B" + files[-1].read_bytes()[1:])
    assert re.findall(r"chunk-\S+", cli("verify", tmp_path, status=1)) == [files[n].name for n in (1, 4, -1)]


def test_verify_images_and_parquet(cli, tmp_path):
    write(tmp_path / "images", [b"\xff\xd8\xff cut" if i in (3, 17) else halves(i) for i in range(20)], schema=Image())
    cli("verify", tmp_path / "images")
    assert re.findall(r"sample (\d+)", cli("verify", tmp_path / "images", "--decode", status=1)) == ["3", "17"]
    pq.write_table(pa.table({"s": ["fine", "needle"]}), path := tmp_path / "a.parquet", 1, compression=None)
    cli("verify", path)
    path.write_bytes(path.read_bytes().replace(b"needle", b"need\xffe", 1))
    assert "1 of 2 chunks are damaged" in cli("verify", path, status=1)


def test_bench_names_a_bottleneck(cli, tmp_path):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    write(tmp_path, [{"image": noise}] * 8)
    assert "bottleneck   image decoding" in cli(
        "bench", tmp_path, "--seconds=0.1", "--transforms=CenterCrop(32)", "--device=cpu"
    )
    assert re.search(r"throughput +[1-9][\d,]+ samples/s", cli("bench", "--seconds=0.1"))


def test_doctor_gives_the_fix_for_each_lack(cli, monkeypatch):
    assert "built for this torch" in cli("doctor")
    monkeypatch.setattr(_core, "has_png", False)
    monkeypatch.setattr(_native, "transfer", _native.transfer.__wrapped__)
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    monkeypatch.setenv("CXX", "no-such-compiler")
    text = cli("doctor", status=1)
    assert all(fix in text for fix in ("libpng-dev", "apt install g++", "pip install --no-build-isolation"))


@pytest.mark.parametrize(("stub", "module"), [("_core", lambda: _core), ("_transfer", _native.transfer)])
def test_the_stubs_name_what_the_modules_have(stub, module):
    text = (TESTS.parent / "pyloader" / f"{stub}.pyi").read_text()
    stubbed = {name for name in re.findall(r"^(?:def |class |(?=\w+:))(\w+)", text, re.MULTILINE) if name[0] != "_"}
    assert stubbed == {name for name in dir(module()) if name[0] != "_"}


def test_verify_decodes_palettes_of_no_declared_mode(cli, tmp_path):
    write(tmp_path, [{"mask": PIL.Image.new("P", (4, 4))}], schema={"mask": pyloader.Image()})
    assert "ok" in cli("verify", tmp_path, "--decode")
