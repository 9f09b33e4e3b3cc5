"""What holds for any size, ranks, batch size and stop point, under both orders and for mixes."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pyloader import _core

from order_specification import derive, mixed, permute, windowed

chunkings = st.lists(st.integers(1, 25), min_size=1, max_size=10)
lane_counts = st.sampled_from([0, 1, 4, 32])
clusters = st.tuples(st.integers(1, 9), st.integers(1, 7))


def mix_recipe(sources, quotas):
    return _core.MixRecipe([(sources[number], quota, number, 0, 0) for number, quota in enumerate(quotas)])


def schedules(recipe, world_size, batch_size, **options):
    return [
        _core.Schedule(recipe, shuffle=True, rank=r, world_size=world_size, batch_size=batch_size, **options)
        for r in range(world_size)
    ]


def sequence(recipe, size, **options):
    schedule = _core.Schedule(recipe, shuffle=True, **options)
    return [schedule.deal(step)[0][0] for step in range(size)]


def shuffled(size, seed, epoch, start=0, count=None):
    (schedule,) = schedules(_core.chunks_recipe([size], 0), 1, count or size, seed=seed, epoch=epoch, start=start)
    return schedule.deal(0)[0]


@pytest.mark.slow
@settings(max_examples=600)
@given(chunkings, lane_counts, st.lists(st.tuples(clusters, st.integers(0, 6)), max_size=3), clusters, st.booleans())
def test_an_epoch_across_restarts(chunks, lanes, stops, last, pad_last):
    recipe, size, position, seen = _core.chunks_recipe(chunks, 0), sum(chunks), 0, []
    for (world_size, batch_size), steps in [*stops, (last, size)]:
        ranks = schedules(recipe, world_size, batch_size, lanes=lanes, start=position, pad_last=pad_last)
        left, fillers = size - position, 0
        assert {rank.steps for rank in ranks} == {-(-left // (world_size * batch_size))}
        steps = min(steps, ranks[0].steps)
        for step in range(steps):
            batches = [rank.deal(step) for rank in ranks]
            reals = [real for _, _, real in batches]
            assert max(reals) - min(reals) <= 1
            for indices, _, real in batches:
                assert (batch_size if pad_last else 1) <= len(indices) <= batch_size and max(indices) < size
                seen += indices[:real]
                fillers += len(indices) - real
        assert pad_last or not fillers or left < world_size or (batch_size == 1 and left % world_size)
        (position,) = {rank.position_after(steps) for rank in ranks}
        assert len(seen) == position
    assert sorted(seen) == list(range(size))


@given(chunkings, lane_counts, st.sampled_from([6, 12]))
def test_a_step_holds_the_same_samples_on_any_world_size(chunks, lanes, global_batch):
    def steps(world_size):
        ranks = schedules(_core.chunks_recipe(chunks, 0), world_size, global_batch // world_size, lanes=lanes)
        return [{i for rank in ranks for i in rank.deal(step)[0]} for step in range(ranks[0].steps - 2)]

    assert steps(1) == steps(2) == steps(3) == steps(6)


@pytest.mark.parametrize("size", [1, 2, 37, 256, 257, 10**6 + 3, 10**12, 2**63 - 1])
def test_the_full_order_matches_its_specification(size):
    start, count = size // 2, min(40, size - size // 2)
    expected = [permute(size, derive(5, 2), position) for position in range(start, start + count)]
    assert shuffled(size, 5, 2, start, count) == expected


@pytest.mark.slow
@given(chunkings, st.sampled_from([1, 4, 32]), st.integers(0, 99))
def test_the_windowed_order_matches_its_specification(chunks, lanes, epoch):
    found = sequence(_core.chunks_recipe(chunks, 0), sum(chunks), lanes=lanes, seed=5, epoch=epoch)
    assert found == windowed(chunks, lanes, 5, epoch)


@pytest.mark.slow
@given(st.lists(st.tuples(chunkings, st.integers(0, 90)), min_size=1, max_size=5), lane_counts, st.integers(0, 9))
def test_mixes_match_their_specification_and_keep_their_proportions(sources, lanes, epoch):
    chunks, quotas = zip(*sources, strict=True)
    recipe, total = mix_recipe([_core.chunks_recipe(one, 0) for one in chunks], quotas), sum(quotas)
    found = sequence(recipe, total, lanes=lanes, seed=5, epoch=epoch)
    assert found == mixed(chunks, quotas, lanes, 5, epoch)
    drawn = np.searchsorted(np.cumsum([sum(one) for one in chunks]), found, side="right")
    depth = (len(quotas) - 1).bit_length()
    for source, quota in enumerate(quotas if total else ()):
        drift = np.cumsum([0, *(drawn == source)]) - np.arange(total + 1) * quota / total
        assert abs(drift[-1]) < 1e-9 and np.ptp(drift) <= (lanes * (2 * depth + 2) if lanes else depth) + 1e-9


def test_pinned_vectors():
    """Users' saved positions mean nothing under another order, so these must never change."""
    assert shuffled(10, 0, 0) == [3, 2, 9, 5, 8, 4, 6, 0, 1, 7]
    assert shuffled(10**12, 42, 7, 5 * 10**11, 3) == [540959284816, 150352170563, 245992074364]
    chunks, tokens = _core.chunks_recipe([3, 5, 4], 0), _core.chunks_recipe([30, 7, 20], 8)
    assert sequence(chunks, 12, lanes=2, seed=1) == [5, 9, 3, 11, 6, 10, 7, 8, 4, 1, 0, 2]
    assert sequence(tokens, 7, lanes=2, seed=1) == [0, 6, 1, 5, 3, 4, 2]
    found = sequence(mix_recipe([chunks, tokens], [4, 9]), 13, seed=1, epoch=2)
    assert found == [16, 6, 18, 15, 8, 17, 13, 18, 10, 15, 16, 0, 14]


def shuffles(size, keys):
    return np.array([shuffled(size, seed, epoch) for seed, epoch in keys])


def assert_uniform(values, cells):
    counts = list(collections.Counter(map(tuple, values)).values())
    assert 1e-4 < stats.chisquare(counts + [0] * (cells - len(counts))).pvalue < 1 - 1e-4


VARIED = {"seeds": lambda n: [(k, 0) for k in range(n)], "epochs": lambda n: [(0, k) for k in range(n)]}


@pytest.mark.slow
@pytest.mark.parametrize("varied", VARIED)
@pytest.mark.parametrize(("size", "arrangements"), [(2, 2), (3, 6), (4, 24), (5, 120), (6, 720)])
def test_every_arrangement_of_a_tiny_dataset_is_as_likely(size, arrangements, varied):
    assert_uniform(shuffles(size, VARIED[varied](20_000)), arrangements)


@pytest.mark.slow
@pytest.mark.parametrize("varied", VARIED)
@pytest.mark.parametrize("size", [17, 256, 257, 1000])
def test_positions_and_neighbours_are_uniform(size, varied):
    orders = shuffles(size, VARIED[varied](20_000))
    for position in (0, size // 2, size - 1):
        assert_uniform(orders[:, [position]], size)
    for distance in (1, 16):  # Neighbours in a row, and in a column, of the permutation's grid.
        assert_uniform((orders[:, [distance]] - orders[:, [0]]) % size, size - 1)


def test_epochs_and_seeds_are_unrelated():
    size = 100_003
    orders = shuffles(size, [(0, 0), (0, 1), (1, 0), (1, 1)])
    orders = [np.arange(size), *orders, np.roll(orders[0], 1)]
    for first in range(5):
        for second in range(first + 1, 6):
            table = np.histogram2d(orders[first], orders[second], 30)[0]
            assert stats.chi2_contingency(table).pvalue > 1e-4 and np.sum(orders[first] == orders[second]) < 10


@pytest.mark.parametrize("lanes", [0, 1, 2, 4])
@pytest.mark.parametrize(
    "quotas, batch_size, world_size", [((1, 1), 1, 2), ((1, 1), 1, 8), ((1, 7), 2, 4), ((1, 2), 2, 6)]
)
def test_every_rank_gets_its_share_of_each_source_of_a_mix(lanes, quotas, batch_size, world_size):
    def steps(rank, world_size, batch_size, start=0):
        options = {"rank": rank, "world_size": world_size, "batch_size": batch_size, "start": start}
        schedule = _core.Schedule(recipe, shuffle=True, lanes=lanes, seed=1, **options)
        return schedule.indices(0, schedule.steps)

    recipe = mix_recipe([_core.chunks_recipe([50_000], 0)] * 2, [2400 * quota for quota in quotas])
    ranks = [steps(rank, world_size, batch_size) for rank in range(world_size)]
    for batches in ranks:
        assert np.mean(np.array(batches) < 50_000) == pytest.approx(quotas[0] / sum(quotas), rel=0.25)
    alone = steps(0, 1, batch_size * world_size)
    assert [sorted(np.ravel(step)) for step in zip(*ranks, strict=True)] == list(map(sorted, alone))
    assert steps(1, world_size, batch_size, start=3 * batch_size * world_size) == ranks[1][3:]
