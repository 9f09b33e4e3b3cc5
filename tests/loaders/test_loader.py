import io
import pickle
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyloader import Loader, UsageError
from pyloader._util.cores import cgroup_quota, usable_cores

from support import check_records, ids_of, write


@given(st.integers(1, 300), st.integers(0, 2**64 - 1), st.integers(1, 5), st.integers(0, 2**40))
def test_each_epoch_is_a_permutation(records, batch_size, seed, world_size, epoch):
    seen = []
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "columns": ["id"], "mask_key": "real", "device": "cpu"}
        loader = Loader(records, batch_size, shuffle=True, seed=seed, **options)
        loader.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loader) == -(-1003 // (batch_size * world_size))
        seen += [i for batch in batches for i in batch["id"][batch["real"]].tolist()]
    assert sorted(seen) == list(range(1003)) != seen


def test_batches_are_the_same_for_any_threads_and_depth(records):
    def epoch(**options):
        return [check_records(batch) for batch in Loader(records, 7, shuffle=True, device="cpu", **options)]

    expected = epoch(depth=0)
    for threads, depth in [(1, 1), (2, None), (3, 2), (16, 64)]:
        assert epoch(num_threads=threads, depth=depth) == expected


def test_stored_order_and_drop_last(records):
    assert ids_of(Loader(records, 10)) == list(range(1003))
    assert ids_of(Loader(records, 10, drop_last=True)) == list(range(1000))
    assert len(Loader(records, 2000, drop_last=True)) == 0


def test_columns(records):
    batch = next(iter(Loader(records, 2, columns=["meta.even", "name"], index_key="index", device="cpu")))
    assert (batch["name"], batch["index"].tolist(), batch["meta"]["even"].tolist()) == (
        ["sample 0", "sample 1"],
        [0, 1],
        [True, False],
    )
    assert (set(batch), set(batch["meta"])) == ({"name", "meta", "index"}, {"even"})


def test_held_batches_stay_valid_and_never_stall_the_loader(tmp_path):
    dataset = write(tmp_path, (np.full(20_000, i, np.int32) for i in range(200)))
    loader = Loader(dataset, 2, depth=2, device="cpu")
    held = [batch[1:, :5] if step % 3 == 0 else None for step, batch in enumerate(loader)][::3]
    assert sum(map(len, loader)) == 200
    del loader
    assert [int(view[0, 0]) for view in held] == list(range(1, 200, 6))


def test_tensors_behave_like_any_other(tmp_path):
    dataset = write(tmp_path, ({"a": np.full(20_000, i, np.float32), "b": i} for i in range(200)))
    with torch.inference_mode():
        batches = list(Loader(dataset, 2, device="cpu", depth=0))
    batch = batches[0]
    assert not batch["a"].is_inference()
    assert [tensor.untyped_storage().nbytes() for tensor in batch.values()] == [160_000, 16]
    torch.save(batch, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file)["a"], batch["a"])
    assert batch["a"].resize_(5, 20_000)[1, 0] == 1
    assert batches[1]["a"].share_memory_()[0, 0] == 2


def test_held_tensors_of_every_size_outlast_the_reuse_of_their_batch(tmp_path):
    widths = [0, 1, 700, 1000, 1023, 1024, 1025, 1000, 900, 3000]  # Together past what a batch keeps inside itself.
    dataset = write(tmp_path, (tuple(np.full(width, i, np.int64) for width in widths) for i in range(300)))
    for step, batch in enumerate(list(Loader(dataset, 2, depth=2, device="cpu"))):
        rows = torch.tensor([[2 * step], [2 * step + 1]])
        assert all(torch.equal(tensor, rows.expand(2, width)) for tensor, width in zip(batch, widths, strict=True))


@pytest.mark.parametrize("width", [255, 256, 1031, 70_001])
@pytest.mark.parametrize("batch_size", [3, 18])
def test_long_rows_arrive_whole(tmp_path, width, batch_size):
    rows = np.random.default_rng(width).integers(0, 2**31, (41, width), np.int32)
    samples = ({"same": row, "cut": row[: width - i % 3], "odd": row.view(np.uint8)[1:]} for i, row in enumerate(rows))
    for batch in Loader(write(tmp_path, samples), batch_size, shuffle=True, index_key="i", device="cpu"):
        chosen = batch["i"].numpy()
        assert np.array_equal(batch["same"], rows[chosen])
        assert np.array_equal(batch["odd"], rows[chosen].view(np.uint8)[:, 1:])
        assert np.array_equal(batch["cut"].values, np.concatenate([rows[i, : width - i % 3] for i in chosen]))


def test_text_with_one_wide_character_at_any_place(tmp_path):
    texts = ["a" * size for size in range(70)]
    texts += [text[:place] + wide + text[place:] for text in texts for place in range(len(text) + 1) for wide in "é語"]
    found = [text for batch in Loader(write(tmp_path, texts), 100) for text in batch]
    assert found == texts
    assert [text.isascii() for text in found] == [text.isascii() for text in texts]


def test_two_loops_at_once(records):
    loader = Loader(records, 100, shuffle=True)
    pairs = list(zip(loader, loader, strict=True))
    assert ids_of(one for one, _ in pairs) == ids_of(other for _, other in pairs)


def test_close_ends_a_loop_and_the_loader_stays_usable(records):
    loader = Loader(records, 10)
    next(loop := iter(loader))
    loader.close()
    with pytest.raises(RuntimeError, match="closed"):
        next(loop)
    assert len(ids_of(loader)) == 1003


def test_pickles_after_use(records):
    loader = Loader(records, 100, shuffle=True)
    list(loader)
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(loader)


def test_stats(records):
    loader = Loader(records, 500)
    assert loader.stats()["bottleneck"] is None
    for _ in loader:
        time.sleep(0.05)
    stats = loader.stats()
    assert stats["batches"] == 3 and stats["gather_seconds"] > 0
    assert stats["elapsed_seconds"] >= 0.15 + stats["wait_seconds"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer from 1"),
        ({"seed": -1}, "seed must be an integer from 0 to 18446744073709551615, not -1"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"columns": ["nme"]}, "'nme', which is not a field. The fields are: id, x"),
        ({"columns": []}, "selects no field"),
        ({"columns": ["id"], "keep_on_host": ["x"]}, "keep_on_host names 'x'"),
        ({"index_key": "id"}, "has already"),
        ({"order": "full"}, "shuffle=True"),
        ({"drop_last": True, "pad_last": True}, "only one"),
        ({"device": "cuda:99"}, "not there"),
        ({"max_errors": 5}, "only applies"),
        ({"device": "gpu"}, "not a device"),
        ({"depth": 0, "num_threads": 2}, "cannot apply"),
    ],
)
def test_bad_options(records, options, message):
    with pytest.raises(UsageError, match=message):
        Loader(records, **{"batch_size": 4, **options})


def test_cgroup_quotas(tmp_path):
    files = {
        "job/cpu.max": "250000 100000\n",
        "job/task/cpu.max": "max 100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "v1": "4:memory:/x\n3:cpu,cpuacct:/docker/abc\n",
        "v2": "0::/job/task\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [cgroup_quota(tmp_path, tmp_path / name) for name in ("v1", "v2", "none")] == [0.5, 2.5, float("inf")]


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "expected"),
    [
        ({}, 64, 999, 64),
        ({}, 6, 999, 6),
        ({}, 64, 2.5, 3),
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 999, 8),
        ({"LOCAL_WORLD_SIZE": "8"}, 8, 999, 8),  # A mask of its own.
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 4, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64, 999, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "16(x2),3"}, 64, 999, 4),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "16"}, 64, 999, 32),  # One rank for each of two devices.
    ],
)
def test_the_cores_of_a_rank(monkeypatch, variables, allowed, quota, expected):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr("pyloader._util.cores.cgroup_quota", lambda: quota)
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)
    assert usable_cores() == expected
