"""Batches of similar length."""

import functools
import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from striped_specification import striped

from pyloader import Array, Budget, Dataset, Loader, StateError, UsageError, concat, mix, pack, weighted
from pyloader.datasets.native import impl_of
from pyloader.formats.chunk_files import CompressedFolder
from pyloader.transforms import AsList, Independent, Pad

import order_specification
from loops import real, run_ranks
from support import TESTS, ids_of, torchrun, write

LENGTHS = np.random.default_rng(0).lognormal(2, 0.9, 600).clip(0, 48).astype(int) * (np.arange(600) % 50 > 0)
PADDED = {"transforms": {"text": Pad(-1)}}


def texts(folder, lengths, **options):
    samples = ({"id": i, "text": [i] * n, "seconds": n / 10} for i, n in enumerate(lengths))
    return write(folder, samples, schema={"id": int, "text": Array("int16", (None,)), "seconds": float}, **options)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return texts(tmp_path_factory.mktemp("texts"), LENGTHS, chunk_bytes=1500)


def batches_of(loader):
    return [batch["id"].tolist() for batch in loader]


WINDOWED = [{"shuffle": True, "order": "windowed", "lanes": lanes} for lanes in (1, 4, 16)]
STRIPED = [{"shuffle": True, "lanes": lanes} for lanes in (4, 64, 512)]
ORDERS = st.sampled_from([{}, {"shuffle": True}, *WINDOWED, *STRIPED])
BUDGETS = st.builds(
    Budget,
    st.just("text"),
    st.integers(48, 400),
    max_rows=st.none() | st.integers(1, 9),
    window=st.sampled_from([1, 7, 50, 8192]),
)


@settings(max_examples=50)
@given(
    BUDGETS,
    ORDERS,
    st.integers(1, 250),
    st.sampled_from([1, 8]),
    st.lists(st.tuples(st.integers(1, 16), st.integers(0, 6)), max_size=3),
    st.integers(1, 16),
)
def test_each_sample_comes_once_on_any_ranks(stored, budget, order, size, multiple, stops, last_ranks):
    data, options = stored.select(range(size)), {"transforms": {"text": Pad(-1, multiple_of=multiple)}, **order}
    seen, state = [], None
    for ranks, steps in [*stops, (last_ranks, None)]:
        left = size - len(seen)
        if not left:
            break
        taken, state = run_ranks(data, ranks, budget, state, steps, **options)  # It insists on equal steps and states.
        if left == size and steps is None:
            assert len(taken) == len(Loader(data, budget, rank=ranks - 1, world_size=ranks, mask_key="real", **options))
        for number, step in enumerate(taken):
            for batch in step:
                assert 0 < len(batch["id"]) <= (budget.max_rows or size) and batch["text"].numel() <= budget.total
                assert (batch["text"] >= 0).sum(1).tolist() == LENGTHS[batch["id"].tolist()].tolist()
            rows = len(real([step], "id"))
            if not all(batch["real"].all() for batch in step):
                assert rows < ranks and state["position"] == size and number == len(taken) - 1
        seen += real(taken, "id")
    assert sorted(seen) == list(range(size))


@pytest.mark.slow
@settings(max_examples=40)
@given(BUDGETS, ORDERS, st.integers(0, 5), st.integers(0, 5))
def test_the_order_is_that_of_the_specification(stored, budget, order, seed, epoch):
    loader, plain = (Loader(stored, size, seed=seed, columns=["id"], **order) for size in (budget, 600))
    loader.set_epoch(epoch)
    plain.set_epoch(epoch)
    lanes, positions, chunks = order.get("lanes", 0), ids_of(plain), stored._provider.chunk_rows
    if order in WINDOWED:
        positions = order_specification.windowed(chunks, lanes, seed, epoch)
    elif order in STRIPED:
        positions, lanes = striped(chunks, [1] * len(chunks), lanes, seed, epoch), max(1, lanes // 32)
    limits = budget.total, budget.max_rows or 600, budget.window
    assert batches_of(loader) == order_specification.budgeted(
        positions, LENGTHS, *limits, lanes, seed, epoch, bool(order)
    )


def test_pinned_batches():
    table = pa.table({"id": range(14), "n": [5, 1, 9, 2, 2, 7, 3, 8, 1, 4, 6, 2, 10, 3]})
    found = batches_of(Loader(table, Budget("n", 16, window=7), shuffle=True, seed=3))
    assert found == [[7, 10], [2], [6, 13, 8], [12], [5, 0], [9, 11, 3, 4], [1]]


def test_ranks_take_the_next_batches(stored):
    whole = batches_of(Loader(stored, Budget("text", 100), shuffle=True))
    steps, _ = run_ranks(stored, 4, Budget("text", 100), shuffle=True)
    assert batches_of(batch for step in steps[:-2] for batch in step) == whole[: 4 * len(steps) - 8]
    steps, state = run_ranks(stored, 7, Budget("text", 100), shuffle=True, drop_last=True)
    assert batches_of(batch for step in steps for batch in step) == whole[: len(whole) // 7 * 7] != whole
    assert state["position"] == 600


def test_len_is_the_next_loops(stored):
    loader, counts = Loader(stored, Budget("text", 64, window=50), shuffle=True), []
    for _ in range(6):
        counts.append(len(loader))
        assert sum(1 for _ in loader) == counts[-1]
    assert len(set(counts)) > 1 and loader.batch_size is None


def test_a_loop_that_stops_at_another_epochs_len_loses_nothing(stored):
    loader, going_on = (Loader(stored, Budget("text", 64, window=50), shuffle=True) for _ in range(2))
    count = len(loader)
    assert count == len(going_on)
    with pytest.raises(UsageError, match="len of another epoch"):
        for epoch in range(9):
            loader.set_epoch(epoch)
            list(itertools.islice(loader, count))
    seen = []
    while going_on.epoch < 9:
        seen += ids_of(itertools.islice(going_on, count))
    assert sorted(seen) == sorted([*range(600)] * 9)


def doubled(sample):
    return {**sample, "text": np.tile(sample["text"], 2)}


def test_a_function_may_not_lengthen_rows_past_the_budget(stored):
    for data, options in [
        (stored.map(doubled), PADDED),
        (stored.map(doubled), {"transforms": {"text": AsList()}, "num_workers": 1}),
        (stored, {"transforms": {"text": [lambda text: np.tile(text, 2), Pad(-1)]}}),
    ]:
        with pytest.raises(UsageError, match=r"over the budget of 96.*Budget\(lengths, total\)"):
            list(Loader(data, Budget("text", 96), **options))
    for data, budget in [(stored.map(doubled), Budget(2 * LENGTHS, 96)), (stored.map(dict), Budget("text", 96))]:
        batches = list(Loader(data, budget, **PADDED))
        assert sorted(ids_of(batches)) == list(range(600)) and max(batch["text"].numel() for batch in batches) <= 96


def test_given_lengths_are_rounded_as_the_user_says(stored):
    rounding = {"transforms": {"text": Pad(0, multiple_of=32)}, "shuffle": True}
    for steps, call in [(Pad(0, multiple_of=32), "multiple_of=32"), (Pad(0, length=64), "a batch size")]:
        for wrapped in (steps, Independent([steps])):
            with pytest.raises(UsageError, match=f"lengthens 'text'.*If so, pass .*{call}.*multiple_of=1"):
                Loader(stored, Budget(LENGTHS, 256), transforms={"text": wrapped})
    expected = batches_of(Loader(stored, Budget("text", 256), **rounding))
    for budget in (Budget(LENGTHS, 256, multiple_of=32), Budget(np.ceil(LENGTHS / 32) * 32, 256)):
        assert batches_of(loader := Loader(stored, budget, **rounding)) == expected
        assert max(batch["text"].numel() for batch in loader) == 256
    assert batches_of(Loader(stored, Budget("text", 256, multiple_of=32), shuffle=True)) == expected

    unrounded = Loader(stored, Budget(LENGTHS, 256), shuffle=True)
    list(itertools.islice(unrounded, 3))
    resumed = Loader(stored, Budget(LENGTHS, 256, multiple_of=1), **rounding)
    resumed.load_state_dict(unrounded.state_dict())
    assert batches_of(resumed) == batches_of(unrounded)


@pytest.mark.parametrize("order", [{}, {"shuffle": True}, WINDOWED[1], STRIPED[1]])
def test_epochs_can_be_evened_out(stored, order):
    loader, twin = (Loader(stored, Budget("text", 64, window=50), **order, **PADDED) for _ in range(2))
    natural = len(loader)
    loader.sampler.even_out()
    assert natural <= (count := len(loader)) <= 1.25 * natural
    for _ in range(20):
        batches = list(loader)
        assert len(batches) == count and sorted(ids_of(batches)) == list(range(600))
        assert max(batch["text"].numel() for batch in batches) <= 64
    loop = iter(loader)
    next(loop)
    twin.load_state_dict(loader.state_dict())
    assert batches_of(twin) == batches_of(loop)


NESTINGS = {
    "split": lambda d: d.split([0.7, 0.3])[0],
    "scattered": lambda d: d.select(np.random.default_rng(0).permutation(600)),
    "concat": lambda d: concat([d.select(range(400, 600)), d.select(range(100))]),
    "weighted": lambda d: weighted(d, np.arange(600) % 4),
    "mix": lambda d: mix([d.select(range(30)), weighted(d.select(range(200, 600)), np.arange(400))], [1, 2]),
    "subset": lambda d: torch.utils.data.Subset(d, range(0, 600, 2)),
    "mapped": lambda d: d.map(dict),
}


@pytest.mark.parametrize("order", ["full", "striped", "windowed"])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_views_and_mixes(stored, nesting, order):
    data, options = NESTINGS[nesting](stored), {"shuffle": True, "order": order, **PADDED}
    before, state = run_ranks(data, 3, Budget("text", 96, window=100), None, 4, **options)
    after, _ = run_ranks(data, 2, Budget("text", 96, window=100), state, **options)
    assert sorted(real(before + after, "id")) == sorted(ids_of(Loader(data, 50, **options)))
    assert max(batch["text"].numel() for step in before + after for batch in step) <= 96


def test_a_named_mix_is_carried_over_without_repeats(stored):
    sources = {"a": stored.select(range(300)), "b": stored.select(range(300, 600))}
    before, state = run_ranks(mix(sources), 2, Budget("text", 64, window=30), None, 5, shuffle=True)
    changed = mix(sources, {"a": 1, "b": 2}, length=300)
    after, _ = run_ranks(changed, 3, Budget("text", 200), state, carry_over=True, shuffle=True)
    assert len(set(ids := real(before + after, "id"))) == len(ids) > 300


def test_what_a_budget_can_go_by(stored, tmp_path):
    expected = batches_of(Loader(stored, Budget("text", 100), shuffle=True))
    spectra = ({"id": i, "mel": np.ones((3, n), "f4")} for i, n in enumerate(LENGTHS))
    mels = write(tmp_path, spectra, schema={"id": int, "mel": Array("float32", (3, None))}, compression="zstd")
    table = pa.table({"id": range(600), "n": LENGTHS, "s": ["é" * n for n in LENGTHS]})
    for data, budget, options in [
        (stored, Budget("seconds", 10.001), {}),
        (stored, Budget("text", 100), {"columns": ["id"]}),
        (stored, Budget("text", 100), {"num_workers": 2}),
        (stored, Budget("text", 100), {"transforms": {"id": int}}),
        (table, Budget("n", 100), {"columns": ["id"]}),
        (table, Budget("s", 100), {}),
        (mels, Budget("mel", 100), {"order": "full", "transforms": {"mel": Pad(0, dim=-1)}}),
        (concat([mels.select(range(9)), mels.select(range(9, 600))]), Budget("mel", 100), {"order": "full"}),
        ([{"id": i} for i in range(600)], Budget(LENGTHS, 100), {}),
    ]:
        loader = pickle.loads(pickle.dumps(Loader(data, budget, shuffle=True, **options)))
        assert batches_of(loader) == expected
    fixed = Loader(stored, Budget("text", 200), transforms={"text": Pad(0, length=50)})
    assert {batch["text"].shape for batch in fixed} == {(4, 50)}


@pytest.mark.slow
def test_a_hugging_face_dataset_in_any_format():
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"id": range(600), "text": [[0] * n for n in LENGTHS]})
    data = whole.shuffle(0).select(range(99))
    expected = batches_of(Loader(data, Budget("text", 100), shuffle=True))
    assert sorted(sum(expected, [])) == sorted(data["id"])  # noqa: RUF017
    assert batches_of(Loader(data.with_format("torch"), Budget("text", 100), shuffle=True, columns=["id"])) == expected


def test_a_changed_budget_is_refused_until_the_epoch_ends(stored):
    make = functools.partial(Loader, stored, shuffle=True)
    budget = Budget("text", 100)
    for saved, now, reason in [
        (budget, make(Budget("text", 200)), "total was 100, and is now 200"),
        (budget, make(Budget("text", 100, max_rows=8)), "max_rows was None, and is now 8"),
        (budget, make(Budget("text", 100, window=64)), "window was 8192, and is now 64"),
        (budget, make(budget, transforms={"text": Pad(0, multiple_of=4)}), "another rounding"),
        (budget, make(8), "under a Budget"),
        (8, make(budget), "with a batch size"),
    ]:
        with pytest.raises(StateError, match=reason):
            now.load_state_dict(run_ranks(stored, 2, saved, None, 3, shuffle=True)[1])
        now.load_state_dict(run_ranks(stored, 2, saved, shuffle=True)[1])
        assert now.epoch == 1 and sorted(ids_of(now)) == list(range(600))


def test_a_state_that_lost_its_budget_is_refused(stored):
    """torch.distributed.checkpoint keeps only the keys that the new loader has."""
    state = run_ranks(stored, 1, Budget("text", 100), None, 3)[1]
    damaged = [json.dumps(json.loads(state["budget"]) | change) for change in ({"sorted": 0}, {"batches": "1"})]
    for size in (8, Budget("text", 100)):
        for budget in (None, "{}", "[1]", *damaged):
            with pytest.raises(StateError, match="'budget' is lost or damaged"):
                Loader(stored, size).load_state_dict({**state, "budget": budget})


def test_bad_budgets(stored):
    table = pa.table({"n": [1.0, 2.0, None], "m": [1, -2, 3], "flag": [True] * 3})
    first = int(np.flatnonzero(LENGTHS > 40)[0])
    too_long = f"sample {first}, field text: its size is {LENGTHS[first]}, which"
    rounding = {"transforms": {"text": Pad(0, multiple_of=32)}}
    for message, call in [
        (too_long, lambda: Loader(stored, Budget("text", 40))),
        ("and 64 once padded", lambda: Loader(stored, Budget("text", 60), **rounding)),
        ("sample 2, field n: .* null", lambda: Loader(table, Budget("n", 9))),
        ("sample 1, field m: .* -2", lambda: Loader(table, Budget("m", 9))),
        ("a number such as a duration", lambda: Loader(table, Budget("flag", 9))),
        ("not a field", lambda: Loader(stored, Budget("txt", 99))),
        ("pad_last", lambda: Loader(stored, Budget("text", 99), pad_last=True)),
        ("each sample's length", lambda: Loader([{"text": [1]}], Budget("text", 99))),
        ("for each of 600 samples", lambda: Loader(stored, Budget([1, 2], 99))),
        ("seq_lens", lambda: Loader(pack(stored, "text", 9), Budget("seq_lens", 99))),
        ("total must be", lambda: Budget("text", 0)),
        ("max_rows must be", lambda: Budget("text", 9, max_rows=0)),
        ("window must be", lambda: Budget("text", 9, window=0)),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    with pytest.raises(UsageError, match="an epoch has no batch"):
        list(Loader(stored.select([]), Budget("text", 9), shuffle=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ranks", [4, 3])
def test_a_rank_reads_its_own_share_of_the_chunks(tmp_path, monkeypatch, ranks):
    texts(tmp_path, np.tile(LENGTHS, 20), chunk_bytes=3000, compression="lz4")
    loaded, load = set(), CompressedFolder.load
    monkeypatch.setattr(CompressedFolder, "load", lambda self, n, *more: (loaded.add(n), load(self, n, *more))[1])
    for rank in range(ranks):
        loaded.clear()
        data = Dataset(tmp_path)
        options = {"shuffle": True, "order": "windowed", "rank": rank, "world_size": ranks}
        list(Loader(data, Budget("text", 256, window=200), **options))
        assert len(loaded) < (0.4 if ranks == 4 else 0.75) * impl_of(data).traits.chunks


@pytest.mark.slow
def test_gradients_match_one_process(stored):
    assert torchrun(3, TESTS / "sampling" / "three_ranks.py", stored._provider.name).count("agrees") == 3
