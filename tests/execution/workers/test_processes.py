"""Workers that fail, die or are left behind, and the memory that they share."""

import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import threading
import time
import traceback
import weakref

import pytest
import torch
from interrupts import no_collections, take_all

import pyloader
import pyloader.execution.workers.pool
from pyloader import WorkerError

from own_code import Calls, Stream, eventually, is_running, large, pid_of, worker
from support import process_counts, python_command, run_python


def loader_of(dataset, batch_size, workers=2, **options):
    return pyloader.Loader(dataset, batch_size, num_workers=workers, device="cpu", **options)


def data_loader_of(dataset, batch_size, workers=2, **options):
    return pyloader.DataLoader(dataset, batch_size, num_workers=workers, **options)


@pytest.fixture(params=[loader_of, data_loader_of])
def make(request):
    return request.param


EARLIER = set()


@pytest.fixture(autouse=True)
def earlier_children():
    EARLIER.update(child.pid for child in multiprocessing.active_children())


def children():
    return [child for child in multiprocessing.active_children() if child.pid not in EARLIER]


def is_right(batch):
    return bool((batch[0] == batch[1].reshape(-1, 1, 1, 1)).all())


class TwoParts(Exception):
    def __init__(self, code, place):
        super().__init__(f"{code} at {place}")
        self.code, self.lock = code, None


def failing_with(error):
    def load_sample(index):
        if index in (17, 19):
            raise error
        return index

    return Calls(40, load_sample)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("label"),
        FileNotFoundError(2, "No such file", "a.jpg"),
        TwoParts(5, "x"),
        Exception("plain"),
        ValueError(),
    ],
    ids=repr,
)
def test_an_exception_arrives_in_order_with_all_that_it_says(make, error):
    seen = []
    with pytest.raises(type(error)) as caught:
        seen.extend(make(failing_with(error), 4))
    text = str(caught.value)
    assert torch.cat(seen).tolist() == list(range(16)) and type(caught.value) is type(error)
    assert "for sample 17 in worker" in text and "in load_sample\n" in text and str(error) in text
    assert vars(caught.value) == vars(error) and getattr(caught.value, "errno", 2) == 2


def test_exceptions_that_are_hard_to_carry(make):
    class Local(LookupError):
        pass

    for error, kind in [
        (Local("here"), Local),
        (ValueError(threading.Lock()), ValueError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeDecodeError),
        (subprocess.CalledProcessError(3, "ffmpeg"), subprocess.CalledProcessError),
        (StopIteration(), RuntimeError),
    ]:
        with pytest.raises(kind) as caught:
            list(make(failing_with(error), 4))
        text = "".join(traceback.format_exception(caught.value))
        assert "sample 17" in text and "load_sample" in text and str(error) in str(caught.value)


def test_without_workers_it_is_the_exception_itself(make):
    with pytest.raises(KeyError) as caught:
        list(make(failing_with(error := KeyError("label")), 4, 0))
    assert caught.value is error and error.__notes__ == ["This was raised for sample 17."]


def test_errors_outside_a_sample(make):
    with pytest.raises(ZeroDivisionError, match="at the start of worker"):
        list(make(range(8), 2, worker_init_fn=lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError, match=r"the batch of samples \[0, 1\]"):
        list(make(range(8), 2, collate_fn=lambda _: 1 / 0))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(make(range(8), 2, collate_fn=lambda _: threading.Lock()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal: Killed"), (lambda: os._exit(3), "exit code 3")],
)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_dead_worker_names_its_sample(make, end, message, persistent):
    dying = torch.ones(1).share_memory_()

    def load(index):
        time.sleep(0.2 * (index == 13 and dying.item()))
        return end() if index == 17 and dying else index

    loader, seen = make(Calls(40, load), 4, persistent_workers=persistent), []
    with pytest.raises(WorkerError, match=f"{message}. It held sample 17"):
        seen.extend(loader)
    assert torch.cat(seen).tolist() == list(range(16)) and not children()
    dying.zero_()
    assert loader.state_dict() and sum(map(len, loader)) == 40
    loader.close()


class FailingSampler:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        yield from range(self.count)
        raise KeyError("sampler")


FAILURES = {
    "raises": lambda make: make(failing_with(KeyError("label")), 4),
    "is killed": lambda make: make(Calls(40, lambda i: os.kill(os.getpid(), signal.SIGKILL) if i == 17 else i), 4),
    "is killed, persistent": lambda make: make(Calls(40, lambda i: os._exit(1)), 4, persistent_workers=True),
    "sampler, at once": lambda _: data_loader_of(range(40), 2, sampler=FailingSampler(1)),
    "sampler, later": lambda _: data_loader_of(range(40), 2, sampler=FailingSampler(30)),
}


@pytest.mark.parametrize(
    ("make", "failure"),
    [
        (make, name)
        for make in (loader_of, data_loader_of)
        for name in FAILURES
        if make is data_loader_of or "sampler" not in name
    ],
)
def test_a_loop_that_fails_frees_all_though_its_error_is_kept(make, failure):
    def train():
        loader = FAILURES[failure](make)
        for _ in loader:
            pass

    gc.collect()
    before = process_counts()[1]
    with no_collections():
        with pytest.raises((KeyError, WorkerError)) as caught:
            train()
        assert not children() and process_counts()[1] == before and caught.value.__traceback__


def test_a_dead_workers_loop_fails_again_and_is_freed():
    loop = iter(data_loader_of(Calls(8, lambda _: os._exit(1)), 4))
    workers, alive = loop._workers, weakref.ref(loop._offers)
    with pytest.raises(WorkerError):
        next(loop)
    with pytest.raises(RuntimeError, match="closed"):
        next(loop)
    del loop
    gc.collect()
    assert alive() is None and not any(process.is_alive() for process in workers)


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
@pytest.mark.parametrize("keyed", [False, True])
def test_a_timeout_names_the_sample_and_is_not_for_a_slow_step(keyed):
    loader = data_loader_of(Calls(40, lambda i: time.sleep(60 * (i == 9)) or i), 4, timeout=0.5, keyed=keyed)
    loop = iter(loader)
    assert next(loop).tolist() == [0, 1, 2, 3]
    time.sleep(0.6)
    assert next(loop).tolist() == [4, 5, 6, 7]
    with pytest.raises(RuntimeError, match=r"timed out after 0.5 seconds: worker . is at sample 9$"):
        next(loop)
    assert not children()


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


def test_a_death_is_noticed_though_the_other_workers_keep_up():
    dataset = Stream(10**9, lambda i: os._exit(3) if i == 5 else i)
    with pytest.raises(WorkerError, match=r"exit code 3\. It held a sample of the iterable"):
        for _ in data_loader_of(dataset, 2, in_order=False):
            pass


def test_sparse_batches_are_freed():
    (batch,) = data_loader_of(Calls(1, lambda _: torch.eye(3).to_sparse()), None, 1)
    alive = weakref.ref(batch)
    del batch
    assert alive() is None
