import hashlib
import json
import random
from pathlib import Path

import pytest

from pyloader import Loader, StateError, UsageError, mix, prefetch

import order_specification
from loops import real, run_ranks
from support import ids_of, torchrun, write

SIZES = {"web": 300, "code": 90, "books": 41, "maths": 200}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        name: write(folder / name, ({"id": 1000 * number + i} for i in range(size)), chunk_bytes=100)
        for number, (name, size) in enumerate(SIZES.items())
    }


def mixed(sources, length=None, **weights):
    return mix({name: sources[name] for name in weights}, weights, length=length)


def of(name, ids):
    return [i % 1000 for i in ids if i // 1000 == list(SIZES).index(name)]


def passes(name, seed):
    """Under the full order, as docs/format.md has it."""
    label = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    for number in range(10**6):
        key = order_specification.derive(order_specification.derive(seed, label), number)
        yield from (order_specification.permute(SIZES[name], key, position) for position in range(SIZES[name]))


@pytest.mark.parametrize("seed", range(12))
def test_every_name_goes_on_through_its_own_passes(sources, seed):
    """Names come, go, come back and change places, at any step."""
    draw, state, seen = random.Random(seed), None, []
    for _ in range(6):
        weights = {name: draw.choice([0, 1, 3]) + (n == 0) for n, name in enumerate(draw.sample([*SIZES], 3))}
        dataset = mixed(sources, draw.choice([None, 50]), **weights)
        for again in (False, True):
            steps, state = run_ranks(
                dataset,
                1,
                draw.randint(1, 20),
                state,
                draw.randrange(12),
                carry_over=not again,
                shuffle=True,
                seed=seed,
            )
            seen += real(steps, "id")
    for name in SIZES:
        expected = passes(name, seed)
        assert of(name, seen) == [next(expected) for _ in of(name, seen)]


@pytest.mark.parametrize("order", ["striped", "windowed"])
@pytest.mark.parametrize("seed", range(12))
def test_with_lanes_a_few_rows_wait_and_none_repeats(sources, seed, order):
    draw, options = random.Random(seed), {"shuffle": True, "order": order, "lanes": 4, "seed": seed}
    steps, state = run_ranks(mixed(sources, web=2, code=1, maths=3), 3, 4, steps=draw.randint(1, 12), **options)
    seen = real(steps, "id")
    changed = mixed(sources, 180, books=1, web=3, maths=2)
    steps, state = run_ranks(changed, 2, 5, state, carry_over=True, shuffle=True)
    assert (state["order"], state["lanes"], state["seed"]) == (order, 4, seed)
    for name in ("web", "maths"):
        rows, start = of(name, seen + real(steps, "id")), len(of(name, seen))
        assert len(set(rows)) == len(rows) == start + changed.quotas[changed.names.index(name)]
    firsts = {name: first for name, _, _, first in json.loads(state["sources"])}
    assert firsts["books"] == 0 and all(0 <= firsts[name] - len(of(name, seen)) <= 12 for name in ("web", "code"))


def test_an_unchanged_mix_resumes_exactly(sources):
    dataset = mixed(sources, web=1, code=1)
    whole = ids_of(Loader(dataset, 10, shuffle=True, device="cpu"))
    steps, state = run_ranks(dataset, 1, 10, steps=7, shuffle=True)
    assert real(steps + run_ranks(dataset, 1, 10, state, carry_over=True, shuffle=True)[0], "id") == whole


@pytest.mark.parametrize("epoch", [0, 2, 3, 9])
def test_a_new_phase_may_number_its_epochs_anew(sources, epoch):
    first = Loader(mixed(sources, 40, web=1, code=1), 10, device="cpu")
    assert of("web", [i for _ in range(3) for i in ids_of(first)]) == list(range(60))
    second = prefetch(loader := Loader(mixed(sources, 40, web=3, code=1), 10, device="cpu"), "cpu")
    second.load_state_dict(first.state_dict(), carry_over=True)
    assert loader.epoch == 3
    for number, start in enumerate((60, 90)):
        loader.set_epoch(epoch + number)
        assert of("web", ids_of(loader)) == list(range(start, start + 30))


def test_refusals(sources):
    named, unnamed = Loader(mixed(sources, web=1, code=1), 4), Loader(mix([sources["web"], sources["code"]]), 4)
    assert named.state_dict().keys() - unnamed.state_dict().keys() == {"sources"}
    other = Loader(mix({"web": sources["web"], "code": sources["code"].select(range(80))}), 4)
    for loader, state, carry_over, message in [
        (Loader(mixed(sources, web=2, code=1), 4), named, False, "pass carry_over=True"),
        (other, named, True, "'code' is not the data"),
        (unnamed, unnamed, True, "this data has none"),
        (named, unnamed, True, "the state has none"),
        (named, unnamed, False, "other data"),
        (Loader(mixed(sources, web=2, code=1), 4, shuffle=True), named, True, "another order"),
    ]:
        before = loader.state_dict()
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state.state_dict(), carry_over=carry_over)
        assert loader.state_dict() == before
    good = named.state_dict()
    for damaged in (
        None,
        "",
        "[]",
        "[[1]]",
        "{}",
        good["sources"].replace("195", "-1"),
        good["sources"].replace(",0]", ",0.5]"),
    ):
        with pytest.raises(StateError, match="damaged"):
            named.load_state_dict({**good, "sources": damaged})


def test_names_and_weights(sources):
    web, code = sources["web"], sources["code"]
    assert mix({"web": web, "code": code}, {"code": 1, "web": 3}, length=8).quotas == [6, 2]
    assert mix({"web": web._provider.name}).names == ["web"]
    for arguments, message in [
        (({"web": web}, {"web": 1, "cod": 1}), "'cod' is in only one"),
        (({"web": web, "code": code}, {"web": 1}), "'code' is in only one"),
        (({"web": web, "code": code}, {"web": 1, "code": -1}), "'code': -1"),
        (([web], {"web": 1}), "in a dict too"),
        (({1: web},), "strings, not 1"),
        (({web._provider.name: 3},), "got 3 in place of a dataset"),
    ]:
        with pytest.raises(UsageError, match=message):
            mix(*arguments)


@pytest.mark.slow
def test_a_job_is_re_weighted_on_other_ranks(sources, tmp_path):
    script, folder = Path(__file__).with_name("two_phases.py"), Path(sources["web"]._provider.name).parent
    torchrun(2, script, folder, tmp_path, "first", json.dumps({"web": 0.5, "code": 0.3, "books": 0.2}), 15)
    torchrun(3, script, folder, tmp_path, "second", json.dumps({"maths": 0.1, "code": 0.3, "web": 0.6}), 40)
    first, second = (json.loads((tmp_path / f"{phase}.json").read_text()) for phase in ("first", "second"))
    assert (len(first), len(second), of("books", second)) == (120, 480, [])
    assert abs(len(of("web", second)) - 288) <= 2 and of("maths", second)
    for name in ("web", "code"):
        rows, size = of(name, first + second), SIZES[name]
        expected = passes(name, 7)
        assert len(rows) > size and sorted(rows) == sorted(next(expected) for _ in rows)
        assert len(set(rows[: size - 12])) == size - 12  # A step's rows are in no order.
