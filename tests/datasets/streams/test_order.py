"""Which rows a stream gives, on any ranks, workers and resumes."""

import collections
import itertools
import json
import os
import random
import sys

import numpy as np
import pyarrow as pa
import pytest

import pyloader
from pyloader import Loader, StateError, UsageError, mix, pack, repeat, stream
from pyloader.datasets.streams.deal import Deal

import stream_specification as specification
from corpora import as_lines, document, ranks, rows_of, take_steps, with_small_groups, write_shards
from support import ids_of, through_a_file, write

pytestmark = pytest.mark.filterwarnings("ignore:.* ranks share")


def is_kept(row):
    return row["id"] % 7 and pyloader.rng().random() < 0.9


@pytest.mark.parametrize("seed", range(12))
def test_against_the_specification(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    with_small_groups(monkeypatch)
    counts, lanes = [draw.choice([1, 9, 40, 41]) for _ in range(draw.choice([1, 3, 20]))], draw.choice([1, 4, 8])
    source = stream(write_shards(tmp_path, [*counts, 0, 30]))
    files = [tmp_path / f"{number}.jsonl" for number in range(len(counts) + 2)]
    lines, sizes = [file.read_text().splitlines(True) for file in files], list(map(os.path.getsize, files))

    def documents(lane, passes):
        return map(json.loads, specification.lane_lines(lines, sizes, lanes, lane, seed, passes, 600))

    plain = Loader(source, 5, shuffle=True, seed=seed, lanes=lanes)
    for epoch in range(2):
        expected = [row["id"] for row in specification.in_turns(documents(lane, [epoch]) for lane in range(lanes))]
        assert ids_of(plain) == expected and sorted(expected) == list(range(sum(counts) + 30))
    tokens = (([*row["tokens"], 0] for row in documents(lane, itertools.count())) for lane in range(lanes))
    expected = specification.in_turns(specification.cut_rows(own, 16) for own in tokens)
    loader = Loader(repeat(pack(source, "tokens", 16, separator=0), 50), 1, shuffle=True, seed=seed, lanes=lanes)
    assert [rows_of(batch)[0] for _ in range(3) for batch in loader] == list(itertools.islice(expected, 150))


def test_the_pinned_order(tmp_path):
    for shard, words in enumerate(["a b c d e", "f g", "h i j"]):
        (tmp_path / f"{shard}.txt").write_text("".join(f"{word}\n" for word in words.split()))
    loader = Loader(repeat(stream(tmp_path), 16), 1, shuffle=True, seed=1, lanes=4)
    assert "".join(batch["text"][0] for batch in loader) == "hbcfjeagiddaeibj"


def random_source(draw, folder):
    def packed(name, first):
        counts = [draw.randrange(30, 70) for _ in range(draw.choice([1, 2, 9]))]
        documents = stream(write_shards(folder / name, counts, first, draw.choice([".jsonl", ".jsonl.gz"])))
        return pack(documents.filter(is_kept), "tokens", 48, separator=0, split=split)

    split, length = draw.random() < 0.6, 6 * draw.choice([4, 7, 32])
    if draw.random() < 0.4:
        return repeat(packed("web", 0).filter(lambda row: row["tokens"][0] % 5), length)
    stored = write(folder / "stored", ({"tokens": np.arange(n, dtype="uint16") + 9000} for n in range(1, 40)))
    sources = {"web": packed("web", 0), "stored": pack(stored, "tokens", 48, separator=0, split=split)}
    return mix(sources | {"code": repeat(packed("code", 5000), 11)}, [3, 1, 2], length=length)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_resume_gives_the_steps_of_an_unbroken_run(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    with_small_groups(monkeypatch)
    source, options = random_source(draw, tmp_path), {"lanes": draw.choice([1, 2, 4, 16]), "seed": seed}
    expected, steps, states = take_steps(ranks(source, 1, 6, depth=0, **options), 30), [], []
    while len(steps) < 30:
        speed = draw.choice([{}, {"depth": 0}, {"num_threads": 3, "depth": 7}, {"num_workers": 2}][: 3 + (seed < 5)])
        loaders = ranks(source, draw.choice([1, 2, 3]), 6, **options, **speed)
        if states:
            stale = {**states[-1][0], "hints": draw.choice(states)[-1]["hints"]}
            state = draw.choice([states[-1], states[-1][0], stale, {**stale, "hints": "{}"}])
            for loader in loaders:
                loader.load_state_dict(through_a_file(json.loads(json.dumps(state))))
        steps += take_steps(loaders, min(30 - len(steps), draw.randrange(2, 12)))
        states.append([loader.state_dict() for loader in loaders])
    assert steps == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_plain_stream_resumes_at_any_step(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    with_small_groups(monkeypatch)
    source = stream(write_shards(tmp_path, [30, 2, 25])).filter(is_kept)
    source = [source, pack(source, "tokens", 24), pack(source, "tokens", 48, split=False)][seed % 3]
    options = {"shuffle": True, "lanes": draw.choice([2, 16])} if seed < 8 else {}
    options |= draw.choice([{}, {"drop_last": True}, {"pad_last": True, "mask_key": "real"}])
    unbroken = Loader(source, 3, **options)
    steps, states = zip(*((rows_of(batch), unbroken.state_dict()) for batch in unbroken), strict=True)
    assert unbroken.epoch == 1
    following = list(map(rows_of, unbroken))
    for done, state in enumerate(states, 1):
        loader = Loader(source, 3, depth=0, **options)
        loader.load_state_dict(state)
        assert list(map(rows_of, loader)) == (list(steps[done:]) or following)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "lanes": 4, "num_workers": 2}])
def test_one_pass_has_each_document_once_and_whole(tmp_path, monkeypatch, options):
    with_small_groups(monkeypatch)
    source, documents = stream(write_shards(tmp_path, [70, 0, 3, 50])), list(map(document, range(123)))
    rows = [
        dict(zip(("id", "tokens", "text"), row, strict=True))
        for batch in Loader(source, 7, **options)
        for row in zip(batch["id"].tolist(), batch["tokens"].tolist(), batch["text"], strict=True)
    ]
    assert sorted(rows, key=lambda row: row["id"]) == documents == list(source) and (rows != documents) == bool(options)

    examples = []
    for batch in Loader(pack(source, "tokens", 64, separator=0, split=False), 4, **options):
        for row, lengths, padding in zip(batch["tokens"], batch["seq_lens"], batch["padding"], strict=True):
            examples += [part.tolist() for part in row.split(lengths.tolist())][: len(lengths) - bool(padding)]
    assert sorted(examples) == sorted([*row["tokens"], 0] for row in documents)
    long_rows = list(Loader(pack(source, "tokens", 512, separator=0, split=False), 1, **options))
    assert len(long_rows) <= sum(map(len, examples)) // 512 + 2  # No lane has a part-filled row of its own.

    tokens = [
        token for batch in Loader(pack(source, "tokens", 64), 4, **options) for token in batch["tokens"].flatten()
    ]
    total = sum(len(row["tokens"]) for row in documents)
    assert len(set(map(int, tokens))) == len(tokens) == total - total % 64  # Only one partial row is dropped.


@pytest.mark.parametrize("split", [True, False])
def test_rows_are_those_of_a_stored_pack(tmp_path, split):
    rows = [{"tokens": one["tokens"], "labels": one["tokens"][::-1]} for one in map(document, range(30))]
    options = {"separator": {"tokens": 0, "labels": -100}, "split": split} | ({} if split else {"too_long": "truncate"})
    sources = write(tmp_path, rows), stream([0], lambda _: rows)
    stored, streamed = (list(Loader(pack(one, ["tokens", "labels"], 32, **options), 3)) for one in sources)
    for one, other in zip(stored, streamed, strict=True):
        assert {k: (v.dtype, v.tolist()) for k, v in one.items()} == {
            k: (v.dtype, v.tolist()) for k, v in other.items()
        }


def test_a_corpus_worth_of_rows_holds_nearly_every_document(tmp_path):
    def read(shard):
        return ({"id": 1000 + 40 * shard + i} for i in range(40))

    for shard in range(100):
        (tmp_path / f"{shard}.jsonl").write_bytes(as_lines(read(shard)))
    for source in stream(tmp_path), stream(range(100), read):
        assert len(set(ids_of(Loader(repeat(source, 4000), 100, shuffle=True)))) >= 0.98 * 4000


@pytest.mark.parametrize("seed", range(20))
def test_lanes_get_equal_shares_that_cover_each_shard(seed):
    draw = random.Random(seed)
    sizes = [int(draw.lognormvariate(20, draw.choice([0.01, 2]))) for _ in range(draw.choice([1, 16, 100, 3000]))]
    deal, covered = Deal(sizes, 64, seed), collections.Counter()
    for parts in map(deal.parts, range(64)):
        assert sum(sizes[one.shard] * (one.high - one.low) for one in parts) / 2**63 == pytest.approx(
            sum(sizes) / 64, 0.02
        )
        covered.update({one.shard: one.high - one.low for one in parts})
    assert covered == dict.fromkeys(range(len(sizes)), 2**63)


def test_epochs_go_on_where_the_last_ended(tmp_path):
    stored = write(tmp_path / "stored", ({"id": i} for i in range(50)))
    for source in stream(write_shards(tmp_path / "shards", [30, 20])), stored:
        short, long = (Loader(repeat(source, length), 1, shuffle=True) for length in (37, 111))
        assert len(short) == 37 and [i for _ in range(3) for i in ids_of(short)] == ids_of(long)
    assert ids_of(Loader(repeat(stream(tmp_path / "shards"), 70), 8)) == [*range(50), *range(20)]


def test_a_named_mix_meets_its_quotas_and_carries_over(tmp_path):
    web, code = (stream(write_shards(tmp_path / str(n), [400, 400], n), columns=["id"]) for n in (0, 1000))
    stored = write(tmp_path / "stored", ({"id": 2000 + i} for i in range(800)))
    state, seen = None, []
    for weights in ({"web": 3, "stored": 1}, {"code": 1, "stored": 1}, {"web": 1, "code": 1, "stored": 2}):
        sources = {"web": web, "code": code, "stored": stored}
        loader = Loader(mix({name: sources[name] for name in weights}, weights, length=200), 10, shuffle=True, lanes=4)
        if state:
            with pytest.raises(StateError, match="carry_over=True"):
                loader.load_state_dict(state)
            loader.load_state_dict(state, carry_over=True)
        ids = ids_of(loader)
        counts = collections.Counter(["web", "code", "stored"][i // 1000] for i in ids)
        assert counts == {name: 200 * weight // sum(weights.values()) for name, weight in weights.items()}
        seen += ids + ids_of(itertools.islice(loader, 3))
        state = loader.state_dict()
    assert len(set(seen)) == len(seen) and len(json.loads(state["hints"])) == 2


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "num_workers": 1}])
def test_datasets_beside_a_stream_are_read_as_in_any_mix(tmp_path, options):
    write(tmp_path, ({"id": i, "text": "x" * 99} for i in range(3000)), compression="zstd", chunk_bytes=50_000)
    ranged, other = pyloader.Dataset(tmp_path, memory_bytes=1), pa.table({"id": [-1], "text": [""]})
    drawn = pyloader.weighted(ranged.select(range(100)), np.arange(100))
    sources = [
        mix([ranged, one, drawn], [5, 1, 1], length=700) for one in (stream([0], lambda _: other.to_pylist()), other)
    ]
    lanes = {"lanes": 8} if options else {}
    assert ids_of(Loader(sources[0], 10, **options, **lanes)) == ids_of(Loader(sources[1], 10, **options, **lanes))


def test_a_resume_tokenises_one_group_a_lane_again(tmp_path, monkeypatch):
    with_small_groups(monkeypatch, 3000)
    pattern, read = write_shards(tmp_path, [600] * 3), []

    def loaders(world_size):
        source = pack(stream(pattern).map(lambda row: read.append(row["id"]) or row), "tokens", 32)
        return ranks(repeat(source, 10**9), world_size, 6, lanes=4, depth=0)

    before = loaders(2)
    delivered = {token // 100 for step in take_steps(before, 60) for row in step for token in row}
    after = loaders(1)
    after[0].load_state_dict([loader.state_dict() for loader in before])
    read.clear()
    take_steps(after, 10)
    assert len(delivered) > 800 and len(delivered.intersection(read)) <= 4 * 3000 / 130


def test_loops_share_their_lanes_and_lanes_their_shards(tmp_path):
    opened = []

    def read(shard):
        opened.append(shard)
        return ({"id": 10_000 * shard + i, "text": "x" * 500} for i in range(10_000))

    loader = Loader(repeat(stream([0, 1], read), 3000), 100, shuffle=True, lanes=8)
    first = ids_of([next(iter(loader))])
    ids = ids_of(itertools.islice(loader, 5)) + ids_of(loader) + ids_of(loader)
    assert ids[:100] == first and len(set(ids)) == len(ids) == 6000 and sorted(opened) == [0, 1]
    loader.set_epoch(1)
    assert ids_of(loader) == ids[3000:]


def test_a_prefetching_thread_does_not_move_the_state(tmp_path):
    source = stream(write_shards(tmp_path, [40, 40]))
    for rows in source, repeat(source, 80):
        ahead = pyloader.prefetch(Loader(rows, 4, shuffle=True, lanes=4), "cpu")
        ids = ids_of(itertools.islice(ahead, 3))
        loader = Loader(rows, 4, shuffle=True, lanes=4)
        loader.load_state_dict(ahead.state_dict())
        assert ids + ids_of(loader) == ids + ids_of(ahead) == ids_of(Loader(rows, 4, shuffle=True, lanes=4))


def test_a_state_of_other_shards_steps_or_functions_is_refused(tmp_path):
    pattern = write_shards(tmp_path / "a", [60, 60])

    def resumed(source, state):
        loader = Loader(repeat(source, 100), 4, shuffle=True, lanes=4)
        loader.load_state_dict(state) if state else None
        return take_steps([loader], 3), loader.state_dict()

    def packed(source=pattern, keep=is_kept, change=dict, length=8, **options):
        return pack(stream(source).filter(keep).map(change), "tokens", length, **options)

    state = resumed(packed(), None)[1]
    assert resumed(packed(write_shards(tmp_path / "moved", [60, 60])), state) == resumed(packed(), state)
    for other in packed(write_shards(tmp_path / "b", [60, 61])), packed(length=9), packed(separator=0):
        with pytest.raises(StateError, match="same shards"):
            resumed(other, state)
    for other in packed(keep=bool), packed(change=lambda row: {"tokens": [1 + n for n in row["tokens"]]}):
        with pytest.raises(StateError, match="gives other rows"):
            resumed(other, state)
    for hints in ("", "[]", '{"0":[[0,1]]}', '{"0":[[0,-1,0,0,0,0,0,0,0]]}', None):
        with pytest.raises(StateError, match="damaged"):
            resumed(packed(), {**state, "hints": hints})
    with pytest.raises(StateError, match="differ in 'position'"):
        resumed(packed(), [state, {**state, "position": 0}])

    noisy = stream(pattern).map(lambda row: {"tokens": [row["id"]], "noise": random.getrandbits(60)})
    state = resumed(noisy, None)[1]
    assert resumed(noisy, state)[0] == resumed(noisy, state)[0]  # Its draws are not keyed, but no row is lost.


def test_a_state_is_small_for_many_shards():
    source = stream(range(100_000), lambda shard: [{"id": shard, "text": "x" * 20_000}] * 9)
    loader = Loader(repeat(source, 10**9), 64, shuffle=True)
    assert len(set(ids_of(itertools.islice(loader, 3)))) >= 64
    assert len(json.loads(loader.state_dict()["hints"])["0"]) == 64 and len(json.dumps(loader.state_dict())) < 4000


def test_lanes_with_nothing_do_not_hang(tmp_path):
    source = stream(write_shards(tmp_path, [20, 20]))
    rare = source.filter(lambda row: row["id"] == 31)
    assert ids_of(Loader(repeat(rare, 20), 5, shuffle=True, lanes=16)) == [31] * 20
    for empty in source.filter(lambda row: False), pack(source, "tokens", 10**6), stream([0], lambda _: []):
        for rows in empty, repeat(empty, 10):
            with pytest.raises(UsageError, match="gives no row"):
                list(Loader(rows, 5, shuffle=True, lanes=4))


def test_draws_are_keyed_to_the_sample_and_the_pass(tmp_path):
    source = stream(write_shards(tmp_path, [20, 20])).map(lambda row: {"id": row["id"], "x": pyloader.rng().random()})

    def draws(loader):
        return {i: x for batch in loader for i, x in zip(batch["id"].tolist(), batch["x"].tolist(), strict=True)}

    loader = Loader(source, 4)
    first, second = draws(loader), draws(loader)
    assert first == draws(Loader(source, 3, shuffle=True, lanes=8, num_workers=2)) == {r["id"]: r["x"] for r in source}
    assert len({*first.values(), *second.values()}) == 80


def test_warnings_of_wasted_work(tmp_path):
    rows = repeat(stream([0], lambda _: ({"id": i} for i in range(sys.maxsize))), 110_000)
    with pytest.warns(UserWarning, match="4 ranks share 2 lanes.*Raise lanes"):
        next(iter(Loader(rows, 1, shuffle=True, lanes=2, rank=0, world_size=4)))
    (loader := Loader(rows, 1, depth=0)).set_epoch(1)
    with pytest.warns(UserWarning, match="cannot skip rows"):
        assert ids_of([next(iter(loader))]) == [110_000]
    loader.set_epoch(11)
    with pytest.raises(UsageError, match=r"1099999 rows further on.*steps times the global batch"):
        next(iter(loader))


def test_a_stream_that_dries_up_is_no_hang():
    seen = set()
    source = stream([0], lambda _: range(30)).filter(lambda n: n not in seen and not seen.add(n))
    with pytest.raises(UsageError, match="gives no row"):
        list(Loader(repeat(source, 100), 2, shuffle=True, lanes=2))


def test_a_resume_with_no_whole_batch_left_ends_the_epoch():
    source = stream([0], lambda _: range(10))
    before, after = (Loader(source, size, drop_last=True) for size in (2, 5))
    list(itertools.islice(before, 3))
    after.load_state_dict(before.state_dict())
    assert (list(after), after.epoch, len(list(after))) == ([], 1, 2)


def test_hints_outlast_a_phase_with_no_stream_but_not_a_rewind(tmp_path):
    web, stored = stream(write_shards(tmp_path / "web", [900])), write(tmp_path / "stored", [document(3)])
    first, second = (Loader(mix(one, length=800), 100) for one in ({"web": web}, {"stored": stored}))
    list(first)
    second.load_state_dict(state := first.state_dict(), carry_over=True)
    assert second.state_dict()["hints"] == state["hints"] != "{}"
    first.load_state_dict(state)
    first.set_epoch(1)
    assert first.state_dict()["hints"] == state["hints"]
    first.set_epoch(0)
    assert first.state_dict()["hints"] == "{}"
