import runpy
from pathlib import Path

import torch

from pyloader import Ragged

from support import assert_same

fixture = runpy.run_path(str(Path(__file__).with_name("released_pickles.py")))


def test_they_load_and_work_as_new_objects_do():
    with fixture["FILE"].open("rb") as file:
        old, new = fixture["Unpickler"](file).load(), fixture["objects"]()
    for one, other in zip(old["datasets"], new["datasets"], strict=True):
        assert type(one) is type(other)
        assert_same([row["tokens"] for row in one[:]], [row["tokens"] for row in other[:]])
    trace = fixture["format_1"]["trace"]
    assert list(map(trace, old["loaders"] * 2)) == list(map(trace, new["loaders"] * 2))
    for name in ("steps", "prefetcher"):
        assert_same(list(old[name]), list(new[name]))
    assert [batch["tokens"].tolist() for batch in old["workers"]] == [b["tokens"].tolist() for b in new["workers"]]
    assert type(old["ragged"]) is Ragged and old["ragged"].tolist() == [[0, 1], [], [2, 3, 4]]


def test_torch_loads_a_saved_ragged_in_its_safe_mode():
    with torch.serialization.safe_globals([Ragged]):
        ragged = torch.load(fixture["FILE"].with_name("released-ragged.pt"), weights_only=True)
    assert type(ragged) is Ragged and ragged.tolist() == [[0, 1], [], [2, 3, 4]]
