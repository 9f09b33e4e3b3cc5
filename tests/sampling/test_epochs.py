import contextlib
import itertools
import json
import pickle

import pytest

from pyloader import Budget, ElasticSampler, FormatVersionError, Loader, StateError, UsageError

from support import ids_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write(tmp_path_factory.mktemp("small"), ({"id": i} for i in range(23)), chunk_bytes=50)


def make(dataset, batch_size=5, **options):
    return Loader(dataset, batch_size, **{"shuffle": True, "seed": 3, "device": "cpu", **options})


def epoch_ids(dataset, epoch):
    loader = make(dataset)
    loader.set_epoch(epoch)
    return ids_of(loader)


def resumed(dataset, saved, **options):
    loader = make(dataset, **options)
    loader.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    return loader


def test_epochs_advance_when_the_last_batch_is_handed_over(small):
    loader, loops = make(small), []
    for epoch in range(3):
        assert loader.epoch == epoch
        loops.append(iter(loader))
        assert ids_of(itertools.islice(loops[-1], len(loader))) == epoch_ids(small, epoch)
    assert epoch_ids(small, 0) != epoch_ids(small, 1) != ids_of(make(small, seed=4))


def peeks(loader, count):
    return [ids_of([next(iter(loader))]) for _ in range(count)]


def batches_of(dataset, epoch, numbers):
    return [epoch_ids(dataset, epoch)[5 * number :][:5] for number in numbers]


@pytest.mark.parametrize("options", [{"after_break": "restart"}, {"shuffle": False}])
def test_after_a_break_the_state_stays_and_a_new_loop_can_restart(small, options):
    loader, first = make(small, **options), ids_of(make(small, **options))[:10]
    for _ in range(3):
        assert ids_of(itertools.islice(loader, 2)) == first
        assert (loader.epoch, loader.state_dict()["position"]) == (0, 10)
    assert peeks(loader, 3) == [first[:5]] * 3


def test_a_shuffled_loader_continues_after_a_break(small):
    loader = make(small)
    seen = [i for steps in (2, 9, 3, 2) for i in ids_of(itertools.islice(loader, steps))]
    assert seen == epoch_ids(small, 0) + epoch_ids(small, 1)


def test_peeks_move_on_but_a_single_one_is_free(small):
    assert peeks(make(small), 9) == batches_of(small, 0, [0, 0, 1, 2, 3, 4]) + batches_of(small, 1, [0, 0, 1])
    peeks(loader := make(small), 1)
    assert ids_of(itertools.islice(loader, 2)) == epoch_ids(small, 0)[:10]
    assert peeks(loader, 1) == batches_of(small, 0, [2])
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader) == epoch_ids(small, 0)[10:]


@pytest.mark.parametrize("copied", [False, True])
def test_set_epoch_starts_its_epoch_anew(small, copied):
    loader = make(small)
    for loops in ([2], [1, 1, 1]):
        for steps in loops:
            list(itertools.islice(loader, steps))
        loader = pickle.loads(pickle.dumps(loader)) if copied else loader
        loader.set_epoch(0)
        assert ids_of(itertools.islice(loader, 3)) == epoch_ids(small, 0)[:15]
        loader.set_epoch(0)


def test_set_epoch_inside_a_loop_leaves_its_state_alone(small):
    loader = make(small)
    for step, _ in enumerate(loader, 1):
        loader.set_epoch(0) if step < 5 else None
        assert loader.state_dict()["position"] == min(5 * step, 23)


@pytest.mark.parametrize("steps", range(6))
def test_peeks_never_use_up_a_loaded_position(small, steps):
    list(itertools.islice(saved := make(small), steps))
    rest = epoch_ids(small, 0)[5 * steps :] or epoch_ids(small, 1)
    assert peeks(loader := resumed(small, saved), 4) == [rest[:5]] * 4
    assert ids_of(loader) == rest and loader.epoch == 1 + (steps == 5)


def test_training_by_peeks_at_a_loaded_position_is_refused(small):
    with pytest.raises(UsageError, match=r'100 loops in a row.*after_break="continue"'):
        peeks(resumed(small, make(small)), 101)


def test_loops_inside_another_are_whole_and_short_ones_move_on(small):
    loader = make(small)
    outer = iter(loader)
    list(itertools.islice(outer, 2))
    assert [ids_of(itertools.islice(loader, 2)) for _ in range(2)] == [epoch_ids(small, 0)[n:][:10] for n in (0, 10)]
    assert ids_of(outer) == epoch_ids(small, 0)[10:]
    list(itertools.islice(outer := iter(loader), 2))
    assert ids_of(loader) == epoch_ids(small, 1)


def test_an_epoch_with_no_batch_is_refused(small):
    for loader, cause in [(make(small, 24, drop_last=True), "drop_last"), (make(small.select([])), "no samples")]:
        assert len(loader) == 0
        with pytest.raises(UsageError, match=f"an epoch has no batch.*{cause}"):
            next(iter(loader))


@pytest.mark.parametrize("rank", [0, 7])
@pytest.mark.parametrize(("size", "batch_size"), [(9, 1), (5, 4), (5, Budget([1] * 5, 2))])
def test_an_unshuffled_loader_has_no_unmarked_repeats(size, batch_size, rank):
    def loader(**options):
        return Loader(range(size), batch_size, rank=rank, world_size=8, device="cpu", **options)

    for use in (len, list):
        with pytest.raises(UsageError, match=f"these {size} samples has too few for 8 ranks.*mask_key"):
            use(loader())
    assert len(loader(mask_key="real")) == len(loader(shuffle=True)) == len(loader(drop_last=True)) + 1
    assert len(Loader(range(9), 1, rank=rank, world_size=8, pad_last=True)) == 2
    assert len(Loader(range(9), 2, rank=rank, world_size=8)) == 1


def test_exactly_the_loaders_that_have_fillers_are_refused():
    for size, batch_size, ranks in itertools.product(range(1, 14), (1, 2, 3), (2, 3, 5)):
        options = {"rank": ranks - 1, "world_size": ranks}
        has_fillers = ElasticSampler(size, batch_size, shuffle=False, **options).padding > 0
        with pytest.raises(UsageError, match="too few") if has_fillers else contextlib.nullcontext():
            len(Loader(range(size), batch_size, **options))


@pytest.mark.parametrize("path", [{}, {"depth": 0}, {"num_workers": 1}])
def test_after_a_break_the_next_loop_can_continue(small, path):
    loader = make(small, after_break="continue", **path)
    seen = [i for steps in (2, 1, 9, 3, 2) for i in ids_of(itertools.islice(loader, steps))]
    assert seen == epoch_ids(small, 0) + epoch_ids(small, 1)
    next(iter(loader))
    loader.set_epoch(2)
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader) == epoch_ids(small, 2)[5:]
    with pytest.raises(UsageError, match="after_break"):
        make(small, after_break="resume")


@pytest.mark.parametrize("held", [False, True])
def test_a_peek_from_inside_a_loop_leaves_the_state_at_that_loop(small, held):
    loader, seen, peeks = make(small), [], []
    for batch in loader:
        seen += ids_of([batch])
        assert loader.state_dict()["position"] == len(seen)
        if len(seen) == 15:
            peeks.append(iter(loader))
            assert ids_of([next(peeks[0])]) == seen[:5]
            if not held:
                peeks.clear()
                assert loader.state_dict()["position"] == 15
    assert seen == epoch_ids(small, 0) and loader.epoch == 1


def test_a_peek_at_one_batch_keeps_a_loaded_position(small):
    next(iter(saved := make(small)))
    loader = resumed(small, saved)
    assert ids_of([next(iter(loader))]) == epoch_ids(small, 0)[5:10]
    loader.set_epoch(0)
    assert ids_of(loader) == epoch_ids(small, 0)[5:]


def test_a_loop_binds_at_its_first_batch(small):
    loader = make(small)
    loop = iter(loader)
    loader.sampler.set_epoch(7)
    assert ids_of(loop) == epoch_ids(small, 7)
    loader.set_epoch(7)
    assert ids_of(loader) == epoch_ids(small, 7)


@pytest.mark.parametrize("depth", [0, 1, 4])
@pytest.mark.parametrize("use_set_epoch", [False, True])
def test_resume_after_every_step(small, depth, use_set_epoch):
    unbroken = [i for epoch in range(1, 5) for i in epoch_ids(small, epoch)]
    for steps in range(7):  # With 6, the loop itself has ended.
        loader = make(small, depth=depth)
        loader.set_epoch(1)
        seen = ids_of(itertools.islice(loop := iter(loader), steps))
        loader = resumed(small, loader, batch_size=3, seed=99)
        del loop
        for epoch in range(1 if use_set_epoch else loader.epoch, 5):
            if use_set_epoch:
                loader.set_epoch(epoch)
            seen += ids_of(loader)
        assert seen == unbroken


def test_a_loaded_position_serves_one_loop_of_its_own_epoch(small):
    next(iter(saved := make(small)))
    loader = resumed(small, saved)
    assert loader.state_dict() == saved.state_dict()
    assert ids_of(itertools.islice(loader, 2)) == epoch_ids(small, 0)[5:15]
    copy = pickle.loads(pickle.dumps(loader))
    assert ids_of(itertools.islice(copy, 1)) == epoch_ids(small, 0)[15:20]
    for one in (loader, copy):
        one.set_epoch(0)
        assert ids_of(one) == epoch_ids(small, 0)
    loader = resumed(small, saved)
    loader.set_epoch(1)
    assert ids_of(loader) == epoch_ids(small, 1)


def test_state_of_other_data_is_refused(small, tmp_path):
    other = write(tmp_path, ({"id": -i} for i in range(23)), chunk_bytes=50)
    with pytest.raises(StateError, match="other data"):
        resumed(other, make(small))
    with pytest.raises(StateError, match="order"):
        resumed(small, make(small), shuffle=False)


@pytest.mark.parametrize("change", [{"position": 24}, {"position": -1}, {"epoch": None}, {"seed": 1.5}, {"version": 0}])
def test_damaged_states_are_refused(small, change):
    loader = make(small)
    with pytest.raises(StateError, match=next(iter(change))):
        loader.load_state_dict({**loader.state_dict(), **change})


def test_newer_state(small):
    with pytest.raises(FormatVersionError):
        make(small).load_state_dict({"version": 2})


def test_ranks_resolve_at_first_use_and_must_not_change(small, monkeypatch):
    loader = make(small, shuffle=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="no rank"):
        len(loader)
    monkeypatch.setenv("RANK", "1")
    assert ids_of(loader)[:5] == [5, 6, 7, 8, 9]
    with pytest.raises(UsageError, match="no rank"):
        len(make(small, world_size=3))
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(UsageError, match=r"was \(1, 2\)"):
        next(iter(loader))
