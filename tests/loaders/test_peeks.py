"""A peek at one batch, or a loop inside another, must not spoil a loader's state."""

import itertools

import pytest
import torch

from pyloader import DataLoader, Loader, StateError, UsageError, prefetch


def shuffled(**options):
    return DataLoader(range(24), 4, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


def lists(batches):
    return [batch.tolist() for batch in batches]


def resumed(state, **options):
    (loader := shuffled(**options)).load_state_dict(state)
    return loader


@pytest.mark.parametrize("workers", [0, 1])
def test_after_a_peek_from_inside_a_loop_the_state_is_that_loops(workers):
    loader, seen, states = shuffled(num_workers=workers), [], []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) in (1, 3):
            next(iter(loader))
        states.append(loader.state_dict())
    for done in range(1, 5):
        assert lists(resumed(states[done - 1], num_workers=workers)) == seen[done:]


@pytest.mark.parametrize("make", [shuffled, lambda: Loader(range(24), 4, shuffle=True, device="cpu")])
def test_after_a_whole_loop_inside_another_a_state_is_refused_until_the_next_batch(make):
    loader, other = make(), make()
    outer = iter(loader)
    next(outer), next(outer), list(loader)
    with pytest.raises(StateError, match="second loader"):
        loader.state_dict()
    next(outer)
    other.load_state_dict(loader.state_dict())
    assert lists(other) == lists(outer)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_peek_does_not_use_up_a_loaded_state(options):
    loop = iter(first := shuffled(**options))
    next(loop), next(loop)
    loader, rest = resumed(first.state_dict(), **options), lists(loop)
    assert [next(iter(loader)).tolist() for _ in range(2)] == [rest[0]] * 2
    assert lists(loader) == rest
    assert lists(loader) == lists(first)


def test_training_on_peeks_at_a_loaded_state_is_refused():
    next(iter(first := shuffled()))
    loader = resumed(first.state_dict())
    with pytest.raises(UsageError, match="Keep one iterator"):
        for _ in range(101):
            next(iter(loader))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda stream: DataLoader(stream, None),
        lambda stream: DataLoader(stream, None, num_workers=1, persistent_workers=True),
        lambda stream: prefetch(stream, "cpu"),
    ],
)
def test_epochs_after_a_resumed_one_have_all_of_a_hugging_face_stream(wrap):
    library = pytest.importorskip("datasets")
    first, second = (wrap(library.Dataset.from_dict({"x": range(10)}).to_iterable_dataset()) for _ in range(2))
    list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert [[row["x"] for row in second] for _ in range(3)] == [[7, 8, 9], [*range(10)], [*range(10)]]
