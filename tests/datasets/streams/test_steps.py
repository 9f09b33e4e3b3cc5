"""A stream's steps and batches, and what cannot apply to one."""

import itertools
import os
import pickle
import threading

import numpy as np
import pytest
import torch

import pyloader
from pyloader import CorruptDataError, Loader, Ragged, UsageError, mix, pack, repeat, stream
from pyloader.transforms import Cast, Pad

from corpora import document, word_tokenizer, write_shards
from support import ids_of, write


def of(*rows):
    return stream([0], lambda _: rows)


def test_every_kind_of_tokenizer_gives_all_tokens_and_no_others(tmp_path):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    tokenizer = word_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("58 $A 59", None, [("58", 58), ("59", 59)])
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=5)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    source = stream(write_shards(tmp_path, [30]), columns=["id", "text"])
    expected = [{"id": i, "input_ids": list(map(int, document(i)["text"].split()))} for i in range(30)]
    kinds = tokenizer, tmp_path / "tokenizer.json", transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    streams = [source.tokenize(kind) for kind in kinds]
    assert all(list(one) == list(pickle.loads(pickle.dumps(one))) == expected for one in streams)
    assert (
        tokenizer.truncation
        and streams[0].identity == streams[1].identity == source.tokenize(word_tokenizer()).identity
    )
    assert source.tokenize(word_tokenizer(61)).identity != streams[0].identity
    slow = of({"body": "é"}).tokenize(transformers.ByT5Tokenizer(), "body")
    assert list(slow) == [{"input_ids": [0xC3 + 3, 0xA9 + 3]}] and slow.identity
    with pytest.raises(UsageError, match="second tokenize"):
        streams[0].tokenize(tokenizer, "title")
    with pytest.raises(UsageError, match="tokenize takes"):
        source.tokenize(str.split)
    with pytest.raises(UsageError, match="dropout"):
        source.tokenize(tokenizers.Tokenizer(tokenizers.models.BPE(dropout=0.1)))


@pytest.mark.parametrize("bad", [{}, {"text": None}, {"text": 5}, {"text": "1 \ud83d"}, "1"])
def test_a_sample_with_no_text(bad):
    source = of({"text": "1 2"}, bad, {"text": ""}).tokenize(word_tokenizer())
    with pytest.raises(CorruptDataError, match=r"shard 0, sample 1.*'text'"):
        list(source)
    (batch,) = loader = Loader(source, 4, on_error="skip")
    assert batch["input_ids"].tolist() == [[1, 2], []] and len(loader.skipped) == 1


def test_an_error_of_the_tokenizer_costs_one_sample():
    tokenizer = word_tokenizer()
    tokenizer.model.unk_token = "missing"
    (batch,) = loader = Loader(of({"text": "1"}, {"text": "odd"}).tokenize(tokenizer), 2, on_error="skip")
    assert batch["input_ids"].tolist() == [[1]] and "shard 0, sample 1" in loader.skipped[0].reason


def test_what_cannot_be_packed_is_named():
    good = {"a": [1, 2], "b": [0.5, 1]}
    for bad in {"a": "text", "b": []}, {"a": [0.5], "b": [1]}, {"a": [1], "b": []}, {"a": [[1], []], "b": [1, 2]}:
        with pytest.raises(CorruptDataError, match="shard 0, sample 1: "):
            list(pack(of(good, bad), ["a", "b"], 2))
    source = of({"a": np.array([1], "uint16")}, {"a": torch.tensor([2, 3, 4])})
    with pytest.raises(UsageError, match="sample 1 has 3 tokens"):
        list(pack(source, "a", 2, split=False))
    for too_long, rows in ("drop", [[1, 0]]), ("truncate", [[1, 0], [2, 3]]):
        assert [row["a"].tolist() for row in pack(source, "a", 2, split=False, too_long=too_long)] == rows


def test_a_batch_has_the_layout_of_stored_data():
    rows = [
        {"n": 1, "x": 1, "ids": [], "tags": ["a"], "meta": {"ok": True}, "pair": (1, "a"), "big": 2**64, "some": 1},
        {"n": 2, "x": 0.5, "ids": [3], "tags": [], "meta": {"ok": False}, "pair": (2, "b"), "big": 1},
    ]
    (batch,) = Loader(of(*rows), 2)
    assert (batch["n"].dtype, batch["x"].tolist(), batch["meta"]["ok"].dtype) == (torch.int64, [1, 0.5], torch.bool)
    assert isinstance(batch["ids"], Ragged) and batch["ids"].tolist() == [[], [3]] and batch["pair"][1] == ["a", "b"]
    assert (batch["tags"], batch["big"], batch["some"]) == ([["a"], []], [2**64, 1], [1, None])
    steps = {"ids": [Cast(torch.int32), Pad(9, mask_key="mask")]}
    (batch,) = Loader(of(*rows), 2, columns=["ids"], transforms=steps)
    assert (batch["ids"].tolist(), batch["ids"].dtype, batch["mask"].tolist()) == ([[9], [3]], torch.int32, [[0], [1]])
    with pytest.raises(pyloader.SchemaError, match="arrays in x have several shapes"):
        list(Loader(of({"x": np.zeros(1)}, {"x": np.zeros(2)}), 2))


def test_stored_rows_in_a_mix_look_like_the_streams(tmp_path):
    schema = {"a": pyloader.Array("uint16", (None,))}
    stored, streamed = write(tmp_path, [{"a": [7, 7]}] * 4, schema=schema), of({"a": [1, 1]})
    for batch in Loader(mix([stored, streamed], [1, 1], length=4), 1, shuffle=True):
        assert isinstance(batch["a"], Ragged) and batch["a"].dtype == torch.int64
    rows = mix([pack(stored, "a", 2), pack(streamed, "a", 2)], [1, 1], length=4)
    assert {batch["a"].dtype for batch in Loader(rows, 1)} == {torch.int64}
    assert sorted(next(iter(Loader(rows.map(lambda row: row["a"][0]), 4))).tolist()) == [1, 1, 7, 7]
    for other in stored, pack(stored, "a", 3), pack(stored, "a", 2, split=False), pack(streamed, "a", 3):
        with pytest.raises(UsageError, match="same columns, packed to the same length"):
            mix([other, pack(streamed, "a", 2)], [1, 1], length=4)


def test_code_that_changes_its_samples_gets_them_anew_after_a_peek():
    def collate(samples):
        return [sample.pop("ids").pop() for sample in samples]

    loader = Loader(repeat(of({"ids": [1, 2]}, {"ids": [3]}), 4), 2, collate_fn=collate)
    assert [next(iter(loader)), *loader] == [[2, 3]] * 3


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_failing_function_names_its_line(tmp_path, num_workers):
    source = stream(write_shards(tmp_path, [9])).map(lambda row: {"id": 12 // (row["id"] - 4)})
    with pytest.raises(ZeroDivisionError) as raised:
        list(Loader(source, 2, num_workers=num_workers))
    assert "0.jsonl, line 5" in str([raised.value, getattr(raised.value, "__notes__", "")])
    loader = Loader(source, 2, num_workers=num_workers, on_error="skip")
    assert len(ids_of(loader)) == 8 and "line 5: ZeroDivisionError" in loader.skipped[0].reason
    with pytest.raises(FileNotFoundError):
        list(Loader(of(1).map(lambda _: os.stat("no such file")), 2, num_workers=num_workers, on_error="skip"))
    with pytest.raises(UsageError, match="gave None"):
        list(of({}).map(lambda row: row.update(a=1)))


def test_a_loop_after_an_error_goes_on_with_no_loss(monkeypatch):
    monkeypatch.setattr("pyloader.datasets.streams.lane.GROUP_BYTES", 200)
    failures = [OSError("once")]

    def flaky(row):
        if row["id"] == 30 and failures:
            raise failures.pop()
        return row

    loader, ids = Loader(of(*({"id": i} for i in range(50))).map(flaky), 4, shuffle=True, lanes=2), []
    with pytest.raises(OSError, match="once"):
        for batch in loader:
            ids += batch["id"].tolist()
    assert len(ids) > 8 and sorted(ids + ids_of(loader)) == list(range(50))


def test_workers_run_the_steps_and_end_with_the_loader(monkeypatch):
    monkeypatch.setattr("pyloader.datasets.streams.lane.GROUP_BYTES", 200)
    source = stream(range(4), lambda n: ({"id": 50 * n + i} for i in range(50))).map(lambda r: r | {"pid": os.getpid()})
    loader = Loader(repeat(source, 80), 8, shuffle=True, lanes=4, num_workers=2)
    batches = [*itertools.islice(loader, 3), *loader, *loader]
    pids = {pid for batch in batches for pid in batch["pid"].tolist()}
    assert len(set(ids_of(batches))) == 160 and os.getpid() not in pids and len(pids) == 2
    loader.close()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    with pytest.raises(pyloader.WorkerError, match="lane 0 of 1 shards"):
        list(Loader(of(1).map(os._exit), 1, num_workers=1))


def test_nothing_is_left_open():
    opened = []

    def read(shard):
        try:
            opened.append(shard)
            yield from itertools.repeat({"id": shard})
        finally:
            opened.remove(shard)

    loader = Loader(repeat(stream(range(4), read), 10**6), 8, shuffle=True, lanes=4)
    next(iter(loader))
    assert len(opened) == 4 and not [thread for thread in threading.enumerate() if thread.name == "pyloader-lane"]
    loader.close()
    assert not opened


def test_a_pickled_loader_goes_on(tmp_path):
    loader = Loader(repeat(stream(write_shards(tmp_path, [30] * 4)), 100), 8, shuffle=True, lanes=4)
    list(itertools.islice(loader, 2))
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader)


def test_a_loop_inside_another(tmp_path):
    loader, outer = Loader(repeat(stream(write_shards(tmp_path, [40])), 40), 4), []
    for batch in loader:
        outer += batch["id"].tolist()
        assert ids_of([next(iter(loader))]) == [0, 1, 2, 3] or len(outer) == 40
    assert outer == list(range(40))


def test_what_cannot_apply():
    source = of({"a": [1]})
    for call, advice in [
        (lambda: len(Loader(source, 1)), "repeat"),
        (lambda: list(Loader(source, 1, rank=0, world_size=2)), "repeat"),
        (lambda: Loader(source, pyloader.Budget("a", 9)), "split=False"),
        (lambda: Loader(source, 1, index_key="i"), "column of ids"),
        (lambda: Loader(source, 1, shuffle=True, order="full"), "in lanes"),
        (lambda: mix([source, source], [1, 1]), "length"),
        (lambda: mix([source, source], length=9), "weights"),
        (lambda: mix(source, length=9), "a list"),
        (lambda: pack(repeat(source, 9), "a", 2), "before you mix"),
        (lambda: pack(pack(source, "a", 2), "a", 2), "packed already"),
        (lambda: pyloader.concat([source]), "with mix"),
        (lambda: list(torch.utils.data.DataLoader(repeat(source, 9))), "to a Loader"),
    ]:
        with pytest.raises(UsageError, match=advice):
            call()
    assert Loader(source, 1)  # TRL asks so whether it has one.
    assert Loader(pack(source.filter(bool), "a", 2), 1).describe().split("\n")[1:] == [
        "(1 shards)  python  filter(bool)",
        "(1 shards)  native  pack('a', 2)",
    ]
