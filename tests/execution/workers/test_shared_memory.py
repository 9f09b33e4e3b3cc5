"""The memory that batches come back in."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import time
import weakref

import pytest
import torch

from own_code import Calls, eventually, large
from support import process_counts, python_command
from with_workers import children, data_loader_of, is_right, loader_of


@pytest.mark.slow
def test_nothing_goes_through_dev_shm():
    script = """
        import os, torch, pyloader
        from own_code import Calls
        assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 64 << 20
        dataset = Calls(96, lambda i: {"x": torch.full((1 << 20,), float(i))})
        for options in ({}, {"collate_fn": lambda rows: torch.utils.data.default_collate(rows)}):
            for kind in (pyloader.DataLoader, pyloader.Loader):
                batches = list(kind(dataset, 32, num_workers=2, device="cpu", **options))
                assert torch.cat([batch["x"][:, -1] for batch in batches]).tolist() == list(range(96))
                assert not os.listdir("/dev/shm")
    """
    # A mount in a namespace of its own, which no other process sees.
    alone = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m tmpfs /dev/shm && "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    done = subprocess.run([*alone, *python_command(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_torchs_collation_in_a_worker_makes_no_file(make):
    batches = make(Calls(4, large), 4, collate_fn=lambda rows: torch.utils.data.default_collate(rows)[0].is_shared())
    assert list(batches) == [False]


def shared_bytes():
    """Of this process's open pools."""
    paths = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    return sum(os.stat(p).st_blocks * 512 for p in paths if os.path.exists(p) and "pyloader-workers" in os.readlink(p))


@pytest.mark.slow
def test_held_batches_stay_valid_and_cost_no_descriptor(make):
    gc.collect()
    before, loader, most = process_counts()[1], make(Calls(800, large), 2), 0
    held = []
    for batch in loader:
        held.append(batch)
        most = max(most, process_counts()[1])
    assert all(map(is_right, held)) and torch.cat([y for _, y in held]).tolist() == list(range(800))
    assert most < before + 50
    held[0][0].zero_()
    assert all(map(is_right, held[1:]))
    del held, batch
    assert process_counts()[1] == before and not children()


def test_memory_is_used_again_though_labels_are_held(make):
    labels, most = [], 0
    for _, label in make(Calls(800, large), 8):
        labels.append(label)
        most = max(most, shared_bytes())
    assert 0 < most < 9 * 8 * large(0)[0].nbytes and torch.cat(labels).tolist() == list(range(800))


def test_a_forked_child_keeps_the_batch_that_it_inherits(make):
    loop, go_on = iter(make(Calls(200, large), 4)), multiprocessing.get_context("fork").Event()
    held = [next(loop)]

    def look():
        torch.set_num_threads(1)
        os._exit(0 if go_on.wait(20) and is_right(held[0]) else 1)

    (child := multiprocessing.get_context("fork").Process(target=look)).start()
    held.clear()
    assert all(map(is_right, loop))
    go_on.set(), child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize(("ahead_bytes", "least", "most"), [(1, 2, 3), ("1GB", 8, 8)])
def test_ahead_bytes(make, ahead_bytes, least, most):
    loaded, depth = torch.zeros(400).share_memory_(), {"depth" if make is loader_of else "prefetch_factor": 8}
    loader = make(Calls(400, lambda i: (loaded[i].fill_(1), large(i))[1]), 4, 1, ahead_bytes=ahead_bytes, **depth)
    next(loop := iter(loader)), next(loop)
    assert eventually(lambda: loaded.sum() >= 4 * (2 + least))
    time.sleep(0.1)
    assert loaded.sum() <= 4 * (2 + most)


def test_sparse_batches_are_freed():
    (batch,) = data_loader_of(Calls(1, lambda _: torch.eye(3).to_sparse()), None, 1)
    alive = weakref.ref(batch)
    del batch
    assert alive() is None
