"""Workers that raise, die or hang."""

import gc
import os
import signal
import subprocess
import threading
import time
import traceback
import weakref

import pytest
import torch
from interrupts import no_collections

from pyloader import WorkerError

from own_code import Calls, Stream
from support import process_counts
from with_workers import children, data_loader_of, loader_of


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


def test_a_death_is_noticed_though_the_other_workers_keep_up():
    dataset = Stream(10**9, lambda i: os._exit(3) if i == 5 else i)
    with pytest.raises(WorkerError, match=r"exit code 3\. It held a sample of the iterable"):
        for _ in data_loader_of(dataset, 2, in_order=False):
            pass
