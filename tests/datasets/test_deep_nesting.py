"""Datasets that a loop has wrapped again and again."""

import copy
import functools
import operator
import pickle

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from pyloader import Dataset, Loader, UsageError, concat, mix
from pyloader.storage.manifest import digest

from support import ids_of

ROWS = [Dataset(pa.table({"id": [i], "y": [i % 2]})) for i in range(400)]
WHOLE = concat(ROWS[:40])
WRAPPERS = {
    "split": lambda rows: rows.split([len(rows), 0])[0],
    "mix": lambda rows: mix([rows]),
    "view of a concat": lambda rows: concat([rows.select(slice(None))]),
}


def nested(wrap, times, rows=WHOLE):
    return functools.reduce(lambda inner, _: wrap(inner), range(times), rows)


def test_concats_nest_to_any_depth():
    joined = functools.reduce(lambda left, right: concat([left, right]), ROWS)
    for rows in (joined, pickle.loads(pickle.dumps(joined)), functools.reduce(operator.add, ROWS)):
        assert ids_of(Loader(rows, 64, device="cpu")) == list(range(400))
    assert joined.filter(pc.field("y") == 1).column("id").tolist() == list(range(1, 400, 2))
    assert joined.identity == functools.reduce(
        lambda left, right: digest(["concat", [left, right]])[:32], (row.identity for row in ROWS)
    )


def test_a_sum_that_is_deeper_than_pythons_recursion_limit():
    total = functools.reduce(operator.add, ROWS * 3)
    assert ids_of(Loader(total, 64, device="cpu")) == list(range(400)) * 3


@pytest.mark.parametrize(("name", "times"), [("split", 99), ("mix", 99), ("view of a concat", 49)])
def test_others_work_up_to_the_limit(name, times):
    deepest = nested(WRAPPERS[name], times)
    for rows in (pickle.loads(pickle.dumps(deepest)), copy.deepcopy(deepest)):
        loader = Loader(rows, 8, shuffle=True, lanes=2, device="cpu")
        assert sorted(ids_of(loader)) == sorted(rows.column("id")) == list(range(40))
        assert loader.state_dict()["dataset"] == deepest.identity and rows.metadata == {} and repr(rows)
    with pytest.raises(UsageError, match="nested 100 deep at most"):
        WRAPPERS[name](deepest)


def test_a_list_of_rows_undoes_the_nesting_of_views():
    view = nested(WRAPPERS["split"], 99)
    flat = view.select(list(range(len(view))))
    assert flat.dataset is WHOLE and len(nested(WRAPPERS["split"], 90, flat).split([0.5, 0.5], stratify="y")[0]) > 0
