"""Windows, against numpy's slicing of each series."""

import datetime
import itertools
import pickle
import tracemalloc

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_stores import Store as WebServer

import pyloader
from pyloader import Dataset, Loader, StateError, UsageError, windows
from pyloader import transforms as T

from loops import real, run_ranks
from support import write

OFFSETS = st.lists(st.integers(-6, 6), min_size=1, max_size=4) | st.builds(range, st.integers(-7, 0), st.integers(1, 5))


def table_of(lengths, gaps=()):
    series = np.repeat(np.arange(len(lengths)), lengths)
    rows = np.arange(len(series))
    time = np.cumsum(np.where(np.isin(rows, list(gaps)), 50, 10))
    names = [f"series {number}" for number in series]
    return pa.table({"id": rows, "series": names, "time": time, "y": rows * 0.5, "odd": rows % 2 == 1})


def expected_windows(edges, offsets, stride, repeats):
    """For each window: its row, and for each list of offsets the rows at those and whether they are padding."""
    low, high = min(0, *itertools.chain(*offsets)), max(0, *itertools.chain(*offsets))
    for start, end in itertools.pairwise(edges):
        for row in range(start, end, stride) if repeats else range(start - low, end - high, stride):
            wanted = [row + np.array(own) for own in offsets]
            yield row, [(rows.clip(start, end - 1), (rows < start) | (rows >= end)) for rows in wanted]


def stored_as(kind, table, folder):
    if kind == "table":
        return Dataset(pa.Table.from_batches(table.to_batches(7), table.schema))
    if kind == "parquet":
        pq.write_table(table, folder / "rows.parquet", row_group_size=9)
        return Dataset(folder / "rows.parquet")
    if kind == "view":
        return pyloader.concat([table[::-1][:5], table[::-1][5:]]).select(np.arange(len(table))[::-1])
    return write(folder, table.to_pylist(), chunk_bytes=600, compression="zstd" if kind == "zstd" else None)


@settings(max_examples=120)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=5),
    st.sets(st.integers(0, 100), max_size=3),
    st.tuples(OFFSETS, OFFSETS),
    st.integers(1, 4),
    st.booleans(),
    st.sampled_from(["table", "parquet", "view", "ours", "zstd"]),
    st.sampled_from([{}, {"shuffle": True}, {"shuffle": True, "lanes": 4}, {"shuffle": True, "order": "windowed"}]),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4)),
)
def test_windows_equal_slices_and_resume(tmp_path_factory, lengths, gaps, offsets, stride, repeats, kind, order, ranks):
    lengths = [12, *lengths]
    table = table_of(lengths, gaps)
    data = stored_as(kind, table, tmp_path_factory.mktemp("rows"))
    edges = sorted({0, *itertools.accumulate(lengths), *(gap for gap in gaps if gap < len(table))})
    expected = dict(expected_windows(edges, offsets, stride, repeats))
    fields = {"y": offsets[0], "other": ("id", offsets[1]), "odd": offsets[1]}
    options = {"by": "series", "time": "time", "stride": stride, "edges": "repeat" if repeats else "drop"}
    if not expected:
        with pytest.raises(UsageError, match="no window fits"):
            windows(data, fields, **options)
        return
    view = windows(data, fields, **options)
    assert view.indices.tolist() == list(expected) == view.column("id").tolist()
    assert view[-1]["other"].tolist() == expected[max(expected)][1][0].tolist()

    first, state = run_ranks(view, ranks[0], 3, steps=ranks[2], **order)
    is_over = state["position"] == len(view)
    steps = first + ([] if is_over else run_ranks(view, ranks[1], 2, state, **order)[0])
    assert sorted(real(steps, "id")) == list(expected)
    for batch in itertools.chain(*steps):
        assert batch["series"] == table["series"].take(batch["id"].numpy()).to_pylist()
        for place, row in enumerate(batch["id"].tolist()):
            (own, own_pads), (other, other_pads) = expected[row]
            assert batch["y"][place].tolist() == (own * 0.5).tolist()
            assert batch["other"][place].tolist() == other.tolist()
            assert batch["odd"][place].tolist() == (other % 2 == 1).tolist()
            assert ("y_is_pad" in batch) == repeats
            if repeats:
                assert batch["y_is_pad"][place].tolist() == own_pads.tolist()
                assert batch["other_is_pad"][place].tolist() == other_pads.tolist()


def test_every_type_of_column(tmp_path):
    def sample(i):
        state = {"joints": np.full(3, i, np.float32), "step": i}
        return {"state": state, "name": f"row {i}", "ids": [i] * (i % 3), "maybe": None if i == 2 else i}

    data = write(tmp_path, map(sample, range(5)))
    fields = {"state.step": [0, 1], "all": ("state", [-1, 0]), "name": [1, -1], "ids": [0, 1], "maybe": [0, 1]}
    batch = next(iter(Loader(windows(data, fields), 2)))
    assert batch["state"]["step"].tolist() == [[1, 2], [2, 3]] and batch["state"]["joints"].shape == (2, 3)
    assert batch["all"]["joints"][:, :, 0].tolist() == batch["all"]["step"].tolist() == [[0, 1], [1, 2]]
    assert batch["name"] == [["row 2", "row 0"], ["row 3", "row 1"]]
    assert batch["ids"] == [[[1], [2, 2]], [[2, 2], []]] and batch["maybe"] == [[1, None], [None, 3]]

    steps = {"maybe": T.FillNull(-1, mask_key="seen"), "name": T.Lookup([f"row {i}" for i in range(5)])}
    batch = next(iter(Loader(windows(data, fields), 2, transforms=steps)))
    assert batch["maybe"].tolist() == [[1, -1], [-1, 3]] and batch["seen"].tolist() == [[True, False], [False, True]]
    assert batch["name"].tolist() == [[2, 0], [3, 1]] and isinstance(batch["name"], torch.Tensor)


def test_bare_values(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(50, dtype=np.uint16))
    view = windows(tmp_path / "tokens.npy", {"x": ("value", range(4))})
    assert next(iter(Loader(view, 2)))["x"].tolist() == [[0, 1, 2, 3], [1, 2, 3, 4]]


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_times_keep_their_unit_under_another_name(tmp_path, unit):
    times = np.datetime64("2024-01-01", unit) + np.arange(6)
    view = windows(pa.table({"at": times}), {"past": ("at", [-1, 0])}, time="at")
    for data in (view, pyloader.save(view, tmp_path)):
        batch = next(iter(Loader(data, 1, transforms={"past": T.Cast(torch.int64)})))
        assert batch["past"].tolist() == [times[:2].view(np.int64).tolist()]


MONTHS = [datetime.date(2023 + n // 12, n % 12 + 1, 1) for n in range(20) if n != 10]


@pytest.mark.parametrize(
    "times",
    [
        MONTHS,
        [str(month) for month in MONTHS],
        np.array([n / 30 for n in range(20) if n != 10], np.float32),
        np.array([n * 10**9 + n % 3 + 2**60 for n in range(20) if n != 10], "datetime64[ns]"),
    ],
)
def test_steps_that_are_a_little_uneven_are_no_gaps(times):
    assert windows(pa.table({"t": times, "y": range(19)}), {"y": [0, 1]}, time="t").indices.tolist() == [
        row for row in range(18) if row != 9
    ]


def test_max_gap_crosses_weekends():
    days = np.arange("2024-01-01", "2024-02-01", dtype="datetime64[D]")
    table = pa.table({"day": (days := days[np.is_busday(days)]), "y": range(len(days))})
    with pytest.raises(UsageError, match=r"the longest series has 5 between its gaps.*max_gap"):
        windows(table, {"y": range(6)}, time="day")
    assert len(windows(table, {"y": range(6)}, time="day", max_gap=datetime.timedelta(days=3))) == len(days) - 5


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"s": [1, 1, 2, 2, 1]}, {"by": "s"}, "row 4 belongs to the series that began at row 0"),
        ({"s": [1, 1, 2, 2], "k": list("aaba")}, {"by": ["k"]}, "row 3 belongs to the series that began at row 0"),
        ({"t": [1, 2, 3, 1, 2]}, {"time": "t"}, "row 3 is not later in 't'"),
        ({"t": [1, 2, 2, 3]}, {"time": "t"}, "row 2 is not later in 't'"),
        ({"t": [1, None, 3]}, {"time": "t"}, "row 1 has no time"),
        ({"t": ["1/2/2024", "1/3/2024"]}, {"time": "t"}, "only in the form"),
        ({"s": [0] * 20 + [1] * 9, "t": [*range(20), *range(0, 216, 24)]}, {"by": "s", "time": "t"}, "at row 20 has"),
        ({"t": [1, 2]}, {"max_gap": 1}, "without time"),
        ({"y_is_pad": [1, 2]}, {"edges": "repeat"}, "there is one already"),
        ({"t": [1, 2]}, {"by": "s"}, "by names 's', which is not a field"),
    ],
)
def test_tables_that_would_give_wrong_windows_are_refused(columns, options, message):
    table = pa.table({**columns, "y": range(len(next(iter(columns.values()))))})
    with pytest.raises(UsageError, match=message):
        windows(table, {"y": [0, 1]}, **options)


@pytest.mark.parametrize("fields", [{}, {"y": []}, {"y": 3}, {"y": [0.5]}, {"x": [0]}, {"x": ("z", [0])}, ["y"]])
def test_fields_are_checked(fields):
    with pytest.raises(UsageError):
        windows(table_of([5]), fields)


def test_series_of_several_columns_or_of_labels():
    table = pa.table({"store": [1, 1, 1, 1, 2, 2], "item": list("aabbbb"), "y": range(6)})
    for by in (["store", "item"], list("xxyyzz"), np.array([5, 5, 4, 4, 3, 3])):
        assert windows(table, {"y": [0, 1]}, by=by).indices.tolist() == [0, 2, 4]


def test_short_series_are_counted():
    view = windows(table_of([3, 10, 1, 8], gaps=[18]), {"y": range(5)}, by="series", time="time")
    assert "6 windows; 3 of 4 series are too short for any window; 1 gaps" in Loader(view, 2).describe()


def test_a_split_keeps_overlapping_windows_together():
    table = table_of([6] * 30)
    view = windows(table, {"y": range(3)}, by="series")
    for options in ({}, {"by": "odd"}, {"by": view.column("id") // 4}):
        with pytest.raises(UsageError, match="these windows overlap"):
            view.split([0.5, 0.5], **options)
    train, test = view.split([0.5, 0.5], by="series")
    assert not set(train.column("y").flat) & set(test.column("y").flat)
    assert sum(map(len, windows(table, {"y": range(3)}, by="series", stride=3).split([0.5, 0.5]))) == 60
    assert sum(map(len, view.split([0.5, 0.5], exact=True))) == len(view)


@pytest.mark.parametrize("exact", [False, True])
def test_windows_over_a_split_by_row_are_refused(exact):
    data = Dataset(table_of([20] * 10))
    with pytest.raises(UsageError, match="other rows lie between" if exact else "a split has left out or moved rows"):
        windows(data.split([0.9, 0.1], exact=exact)[0], {"y": range(3)}, by="series")
    part = data.split([0.5, 0.5], by="series")[0].filter(pc.field("odd"))
    assert len(windows(part, {"y": range(3)}, by="series")) == len(part) * 8 // 10


def test_a_state_belongs_to_its_windows():
    table = table_of([20, 20])
    state = Loader(windows(table, {"y": [0, 1]}, by="series"), 2).state_dict()
    Loader(pickle.loads(pickle.dumps(windows(table, {"y": range(2)}, by="series"))), 4).load_state_dict(state)
    with pytest.raises(StateError, match="other data"):
        Loader(windows(table, {"y": [-1, 0]}, by="series"), 2).load_state_dict(state)


def test_mixes_maps_and_workers():
    view = windows(table_of([9, 9]), {"y": [0, 1]}, by="series", edges="repeat")
    expected = [view[index]["y"].tolist() for index in range(18)]
    for data, options in [(pyloader.repeat(view, 18), {}), (view.map(dict), {}), (view, {"num_workers": 1})]:
        assert [row for batch in Loader(data, 4, **options) for row in batch["y"].tolist()] == expected


@pytest.mark.parametrize("stored", ["bytes", "files", "two folders", "arrays"])
def test_a_windows_images_share_their_draws(tmp_path, stored):
    noise = np.random.default_rng(0).integers(0, 200, (20, 24, 3), np.uint8)
    frames = [noise + np.uint8(number) for number in range(6)]
    if stored in ("bytes", "arrays"):
        data = write(tmp_path, ({"image": f if stored == "arrays" else PIL.Image.fromarray(f)} for f in frames))
    else:
        folders = [tmp_path / ("b" if stored == "two folders" and number > 2 else "a") for number in range(6)]
        for number, (folder, frame) in enumerate(zip(folders, frames, strict=True)):
            folder.mkdir(exist_ok=True)
            PIL.Image.fromarray(frame).save(folder / f"{number}.png")
        data = pyloader.concat([Dataset(one, files={"image": "{key}.png"}) for one in dict.fromkeys(folders)])
    view, first = windows(data, {"frames": ("image", [-1, 0, 1])}), [T.AsImage()] * (stored == "arrays")
    whole = next(iter(Loader(view, 4, transforms={"frames": first})))["frames"]
    assert whole.permute(0, 1, 3, 4, 2).tolist() == [np.stack(frames[n : n + 3]).tolist() for n in range(4)]
    steps = [*first, T.RandomCrop(8), T.RandomHorizontalFlip()]
    loader = Loader(view, 4, transforms={"frames": steps, "image": steps})
    batch = next(iter(loader))
    assert "python" not in loader.describe() and batch["frames"].shape == (4, 3, 3, 8, 8)
    for step in range(3):
        assert torch.equal(batch["frames"][:, step] + 1 - step, batch["image"])
    assert not torch.equal(batch["image"][0] + 1, batch["image"][1])


@pytest.mark.parametrize("kind", ["ours", "parquet"])
@pytest.mark.filterwarnings("error")
def test_remote_data_that_does_not_fit_in_memory(tmp_path, kind):
    rows = np.arange(60_000)
    table = pa.table({"id": rows, "series": rows // 7000, "y": np.random.default_rng(0).random(len(rows))})
    (folder := tmp_path / "served").mkdir()
    if kind == "parquet":
        pq.write_table(table, folder / "rows.parquet", row_group_size=1000)
    else:
        with pyloader.Writer(folder / "rows", durable=False, chunk_bytes=100_000) as writer:
            writer.write_batch(table)
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    with WebServer(files).running() as server:
        url = f"{server.url}/rows{'.parquet' * (kind == 'parquet')}"
        data = Dataset(url, memory_bytes=400_000, cache_dir=tmp_path / "cache")
        batches = list(Loader(windows(data, {"y": range(-20, 5)}, by="series"), 512, shuffle=True, lanes=4))
    ids, found = (torch.cat([batch[name] for batch in batches]).numpy() for name in ("id", "y"))
    assert sorted(ids) == [row for row in rows if 20 <= row % 7000 < 6996 and row < 59_996]
    assert np.array_equal(found, table["y"].to_numpy()[ids[:, None] + np.arange(-20, 5)])


def test_opening_keeps_nothing_for_each_row():
    rows = np.arange(4_000_000)
    data = Dataset(pa.table({"series": rows // 100_000, "time": rows}))
    tracemalloc.start()
    try:
        view = windows(data, {"time": range(-96, 24)}, by="series", time="time")
        Loader(view, 8, shuffle=True, lanes=4).state_dict()
        assert tracemalloc.get_traced_memory()[1] < 2 * len(rows)
    finally:
        tracemalloc.stop()


def test_times_that_would_hide_gaps_are_refused():
    thinned = Dataset(pa.table({"day": range(2000)})).split([0.8, 0.2])[0]
    with pytest.raises(UsageError, match="a split has left out"):
        windows(thinned, {"day": range(5)}, time="day")
    assert (np.diff(windows(thinned, {"day": range(3)}, time="day", max_gap=1).column("day")) == 1).all()
    table = pa.table({"id": ["hourly"] * 6 + ["daily"] * 20, "t": [0, 1, 2, 20, 21, 22, *range(0, 480, 24)]})
    with pytest.raises(UsageError, match="row 0 has shorter steps"):
        windows(table, {"t": range(3)}, by="id", time="t")


def test_times_as_text_with_zones():
    times = ["2024-10-27 01:00:00+02:00", "2024-10-27 02:00:00+02:00", "2024-10-27 02:00:00+01:00", "2024-10-27T09:00Z"]
    assert windows(pa.table({"t": times, "y": range(4)}), {"y": [0, 1]}, time="t").indices.tolist() == [0, 1]
