"""What pyloader must leave as the process has it: the devices started, the current ones, and torch's settings."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from pyloader import Loader, prefetch
from pyloader.transforms import Pad

from cuda_support import DEVICE, MIB, consumer_stream, only_simulated, two_devices
from support import assert_same, run_python, write


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"transforms": {"ids": Pad(-1, mask_key="real")}},
        {"transforms": {"ids": len}},
        {"num_workers": 1, "index_key": "index", "mask_key": "mask"},
        {"collate_fn": lambda samples: {"id": torch.tensor([sample["id"] for sample in samples])}},
    ],
    ids=["Pad", "function", "workers", "collate_fn"],
)
def test_a_default_device_changes_no_batch(tmp_path, options, depth):
    dataset = write(tmp_path, ({"id": i, "ids": [i] * i} for i in range(9)))

    def batches():
        loader = Loader(dataset, 4, device=DEVICE, keep_on_host=["id"], depth=depth, **options)
        grouped = prefetch(
            ({"id": i, "x": i / 2} for i in range(9)), DEVICE, batch_size=4, keep_on_host=["id"], depth=depth
        )
        return [{key: (value.device, value.tolist()) for key, value in batch.items()} for batch in (*loader, *grouped)]

    expected = batches()
    with torch.cuda.device(DEVICE):
        torch.set_default_device("cuda")
        try:
            found = batches()
            assert torch.empty(0).device == DEVICE
        finally:
            torch.set_default_device(None)
    assert_same(found, expected)


def test_making_and_measuring_a_loader_leaves_a_launcher_free_to_fork(tmp_path):
    write(tmp_path, range(8))
    script = """
        import os, torch, pyloader
        from cuda_support import DEVICE
        loaders = [pyloader.Loader(sys.argv[1], 2, device=device) for device in (None, "cuda", DEVICE)]
        loaders += [pyloader.prefetch([torch.arange(2)] * 4), pyloader.prepare(pyloader.Loader(list(range(8)), 2))]
        assert [len(loader) for loader in loaders] == [4] * 5
        loaders[0].load_state_dict(loaders[0].state_dict()), loaders[0].set_epoch(1), loaders[0].stats()
        os.environ["LOCAL_RANK"] = "0"
        assert len(list(pyloader.prefetch(pyloader.Loader(sys.argv[1], 2, device="cpu"), "cpu"))) == 4
        if not os.fork():
            torch.cuda.set_device(DEVICE)
            os._exit({next(iter(loader)).device for loader in loaders} != {DEVICE})
        assert os.wait()[1] == 0
    """
    run_python(script, tmp_path)


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_the_users_code_runs_on_the_callers_device_and_stream(tmp_path, device):
    def place(_=None):
        return f"{torch.cuda.current_device()} {torch.cuda.current_stream().stream_id}"

    loader = Loader(write(tmp_path, range(2)), 1, device=device, transforms={"value": place})
    with consumer_stream(False):
        assert [*prefetch(map(place, range(2)), device), *(batch[0] for batch in loader)] == [place()] * 4


@only_simulated
@two_devices
@pytest.mark.parametrize(("local_rank", "model"), [("0", "torch.nn.Linear(1, 1).to('cuda:1')"), ("1", "None")])
def test_accumulate_reduces_on_the_models_device_or_else_the_ranks(local_rank, model):
    script = f"""
        import torch, torch.distributed as dist, pyloader
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("cuda:fake", rank=1, world_size=2, store=FakeStore())
        devices = []
        dist.all_reduce = lambda tensor, group: devices.append(str(tensor.device))
        assert len(list(pyloader.accumulate(torch.ones(4, 1), 2, model={model}))) == 2 and devices == ["cuda:1"]
    """
    run_python(script, env={**os.environ, "LOCAL_RANK": local_rank})


def test_staging_has_its_share_of_the_cores_whatever_torch_has(monkeypatch):
    monkeypatch.setattr("pyloader.execution.python_threads.usable_cores", lambda: 3)
    rows = list(np.random.default_rng(0).integers(0, 256, (24, MIB // 2 + 1), np.uint8))

    def helpers():
        names = []
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
                names.append(Path("/proc/self/task", thread, "comm").read_text())
        return names.count("pyloader-stage\n")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        loop = iter(prefetch([rows] * 9, DEVICE))
        batches = [next(loop) for _ in range(5)]
        assert helpers() == 2
        loop.close()
    finally:
        torch.set_num_threads(threads)
    for _ in range(1000):  # The kernel lists a thread for a moment after it was joined.
        if not helpers():
            break
        time.sleep(0.01)
    assert helpers() == 0
    assert all(np.array_equal(row.cpu(), sent) for batch in batches for row, sent in zip(batch, rows, strict=True))
