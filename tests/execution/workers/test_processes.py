"""How workers start, share their work, and stop."""

import copy
import itertools
import os
import pickle
import subprocess
import threading
import time

import pytest
import torch
from interrupts import take_all

import pyloader
import pyloader.execution.workers.pool

from own_code import Calls, Stream, eventually, is_running, large, pid_of, worker
from support import python_command, run_python
from with_workers import children, data_loader_of, is_right, loader_of


def test_a_fork_on_another_thread_does_not_hold_up_the_end_of_a_loop(make, monkeypatch):
    """Two threads start their workers together, so each worker inherits the pipes of the other's."""
    fork, both, done = os.fork, threading.Barrier(2), threading.Event()

    def fork_together():
        both.wait(20)
        pid = fork()
        if pid:
            both.wait(20)
        return pid

    def keep_a_loop_open():
        for _ in make(range(4), 2, 1):
            done.wait(60)

    def end_a_loop():
        list(make(range(4), 2, 1))

    monkeypatch.setattr(os, "fork", fork_together)
    monkeypatch.setitem(pyloader.execution.workers.pool._PATIENCE_SECONDS, "idle", 600)
    threads = [threading.Thread(target=target) for target in (keep_a_loop_open, end_a_loop)]
    for thread in threads:
        thread.start()
    threads[1].join(30)
    has_ended = not threads[1].is_alive()
    done.set(), threads[0].join()
    assert has_ended


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_start_method_works_and_its_workers_die_with_their_parent(tmp_path, method):
    script = """
        import functools, re, torch, pyloader
        from own_code import Calls, large
        torch.multiprocessing.set_start_method(sys.argv[1])
        loader = pyloader.Loader(Calls(20, large), 4, num_workers=1, device="cpu", persistent_workers=True)
        for _ in range(2):
            assert torch.cat([x[:, 0, 0, 0] for x, _ in loader]).tolist() == list(range(20))
        # It holds the GIL for good.
        hang = functools.partial(re.match, "(a*)*b")
        loop = iter(pyloader.DataLoader(Calls(9, hang), None, sampler=["c", "a" * 99], num_workers=1))
        next(loop)
        print(*(child.pid for child in torch.multiprocessing.active_children()), flush=True)
        next(loop)
    """
    with subprocess.Popen(
        python_command(script, method), stdout=subprocess.PIPE, env={**os.environ, "TMPDIR": str(tmp_path)}
    ) as parent:
        pids = parent.stdout.readline().split()
        running = [is_running(int(pid)) for pid in pids]
        parent.kill()
    assert running == [True, True] and eventually(lambda: not any(is_running(int(pid)) for pid in pids))


@pytest.mark.parametrize("persistent", [False, True])
def test_only_new_workers_see_a_change_to_the_dataset(make, persistent):
    dataset = Calls(12, pid_of)
    loader = make(dataset, 3, 1, persistent_workers=persistent)
    (pid,) = torch.cat(list(loader)).unique().tolist()
    next(iter(loader))
    dataset.function = abs
    assert torch.cat(list(loader)).tolist() == ([pid] * 12 if persistent else list(range(12)))
    assert is_running(pid) == persistent
    twin = pickle.loads(pickle.dumps(loader)) if persistent else copy.deepcopy(loader)
    del loader
    assert not os.path.exists(f"/proc/{pid}") and torch.cat(list(twin)).tolist() == list(range(12))


def test_close_stops_workers_and_a_loop_inside_another_has_its_own():
    loader = loader_of(Calls(12, int), 3, persistent_workers=True)
    pairs = [(batch[0].item(), next(iter(loader))[0].item()) for batch in loader]
    assert pairs == [(0, 0), (3, 0), (6, 0), (9, 0)] and len(children()) == 2
    for each in (loader, data_loader_of(range(12), 3), data_loader_of(range(12), 3, persistent_workers=True)):
        next(loop := iter(each))
        each.close()
        assert not children()
        with pytest.raises(RuntimeError, match="closed during this loop"):
            list(loop)
        assert len(list(each)) == 4
        each.close()


def test_workers_outlive_the_thread_that_started_them(make):
    loader = make(range(12), 3, persistent_workers=True)
    (thread := threading.Thread(target=list, args=[loader])).start()
    thread.join(), time.sleep(0.05)
    assert len(list(loader)) == 4


def test_workers_share_a_batch_and_a_slow_sample_holds_up_one():
    others = torch.zeros(16).share_memory_()

    def load(index):
        time.sleep(0.002)
        others[index] = 1
        return worker(), index > 0 or bool(eventually(others.all))

    (workers, waited), _ = loader_of(Calls(16, load), 8)
    assert waited.all() and workers[1:].tolist() == [1 - workers[0]] * 7


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_stats_name_the_slowest_samples(make, workers):
    loader = make(Calls(60, lambda i: time.sleep({7: 0.3, 31: 0.15}.get(i, 0)) or i), 4, workers)
    list(loader)
    stats = loader.stats()
    assert [index for index, _ in stats["slowest"][:2]] == [7, 31] and len(stats["slowest"]) == 10
    assert stats["bottleneck"] == "source" and stats["source_seconds"] >= 0.45 and stats["batches"] == 15
    assert not workers or 0 < stats["transport_seconds"] < stats["source_seconds"]


def test_a_closed_data_loader_counts_no_more_time():
    loader = data_loader_of(Calls(12, large), 4, persistent_workers=True)
    next(iter(loader))
    loader.close()
    assert loader.stats() == loader.stats()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Loader", "map", "iterable", "no workers"])
def test_ctrl_c_at_any_point_loses_nothing(kind):
    dataset, options = Calls(12, large), {"persistent_workers": True}
    loader = {
        "Loader": lambda: loader_of(dataset, 4, after_break="continue", **options),
        "map": lambda: data_loader_of(dataset, 4, **options),
        "iterable": lambda: data_loader_of(Stream(12, large), 4, 1, **options),
        "no workers": lambda: data_loader_of(dataset, 4, 0),
    }[kind]()
    list(loader)
    for point in itertools.count():
        seen = []
        try:
            place = take_all(loader if kind == "Loader" else iter(loader), seen, point)
        except RuntimeError as error:  # Its generator has ended, as in torch. There the rest is lost in silence.
            assert "ended the sampler" in str(error)
            continue
        if place is None:
            break
        assert torch.cat([y for _, y in seen]).tolist() in ([*range(12)], [*range(12)] * 2 * (kind == "Loader")), place
        assert all(map(is_right, seen)), place
    assert point > 100


@pytest.mark.slow
def test_ctrl_c_for_the_whole_group_and_exit_in_mid_loop():
    script = """
        import os, signal, time, torch, pyloader
        from own_code import Calls
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: None)
        loader = pyloader.DataLoader(Calls(8, lambda i: time.sleep(600 * (i == 7)) or i), num_workers=2)
        seen = [next(loop := iter(loader)).item(), next(loop).item()]
        try:
            os.killpg(0, signal.SIGINT), time.sleep(20)
        except KeyboardInterrupt:
            print(seen + [next(loop).item() for _ in range(5)])
    """
    done = run_python(script, start_new_session=True, timeout=60)
    assert done.stdout == f"{list(range(7))}\n" and not done.stderr
