"""The rules of the contract, shown by what arrives and when, so that they can fail on hardware too.

A control is the same trial with unsafe code. If it does not go wrong, the trial proves nothing on this device.
"""

import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from interrupts import no_collections

from pyloader import DataLoader, Loader, prefetch
from pyloader.execution.transfer.to_device import Mover

from cuda_support import (
    DEVICE,
    MIB,
    RUNTIME,
    SIMULATED,
    capturing,
    current_stream,
    empty_pinned_cache,
    only_simulated,
    pinned,
    reserved_pinned_bytes,
    side_stream,
    stall,
    unchanged,
    unchanged_if_simulated,
)
from support import run_python, write

ALLOCATOR = pytest.mark.allocator
STAGED_BYTES = MIB // 2  # A larger batch from workers is queued only once it has crossed.
_firsts = itertools.count(1000, 1000)


def fresh_values(count):
    """Memory that an earlier trial left behind never holds these."""
    return range(first := next(_firsts), first + count)


@pytest.fixture(autouse=True)
def selected():
    with torch.cuda.device(DEVICE):
        yield


@pytest.fixture(params=["Loader", "per sample", "workers", "DataLoader", "prefetch", "pinned"])
def deliver(request, tmp_path_factory):
    """Gives an iterable of batches, each of `size` bytes and filled with one of the values."""

    def make(values, size=MIB, **options):
        rows = [np.full(size // 4, value, np.int32) for value in values]
        if request.param == "Loader":
            threads = None if options.get("depth") == 0 else 2
            return Loader(
                write(tmp_path_factory.mktemp("rows"), rows), 1, device=DEVICE, num_threads=threads, **options
            )
        if request.param == "per sample":
            return Loader(rows, 1, device=DEVICE, **options)
        if request.param == "workers":
            return Loader(rows, 1, device=DEVICE, num_workers=1, **options)
        if request.param == "DataLoader":
            depth = options.pop("depth", 2)
            return DataLoader(rows, device=DEVICE, num_workers=min(depth, 1), prefetch_factor=depth or None, **options)
        if request.param == "prefetch":
            return prefetch(rows, DEVICE, **options)
        return prefetch([pinned(len(row)).fill_(row[0]) for row in rows], DEVICE, copy=False, **options)

    return make


@pytest.fixture
def lagging():
    """Simulated work then looks unfinished until someone waits for it."""
    before = SIMULATED and RUNTIME.simcuda_lag(600_000)
    yield
    if SIMULATED:
        RUNTIME.simcuda_lag(before)


def read_all(batches, stalled, seconds=0.003):
    """Queues a read of each batch at once, and holds up one stream at every step."""
    reads = []
    for batch in batches:
        stall(seconds, stalled)
        reads.append(batch.clone())
    return reads


def count_wrong(reads, values):
    torch.cuda.synchronize()
    return sum(not (read.cpu() == value).all() for read, value in zip(reads, values, strict=True))


def by_hand(values, omit):
    """A prefetcher on pyloader's side stream, with one rule left out."""
    side, slabs, marks = side_stream(), [pinned(MIB // 4) for _ in range(3)], []
    for value, slab in zip(values, itertools.cycle(slabs)):
        if len(marks) >= len(slabs) and omit != 3:
            marks[-len(slabs)].synchronize()
        with torch.cuda.stream(side):
            batch = slab.fill_(value).to(DEVICE, non_blocking=True)
            marks.append(side.record_event())
        if omit != 1:
            current_stream().wait_event(marks[-1])
        if omit != 2:
            batch.record_stream(current_stream())
        yield batch


@ALLOCATOR
@pytest.mark.parametrize("stalled", [side_stream, current_stream])
@pytest.mark.parametrize("depth", [0, 8])
def test_rules_1_to_3_hold_with_a_stream_stalled(deliver, stalled, depth):
    values = fresh_values(40)
    assert count_wrong(read_all(deliver(values, depth=depth), stalled()), values) == 0


@pytest.mark.control
@pytest.mark.parametrize(("omit", "stalled"), [(1, side_stream), (2, current_stream), (3, side_stream)])
def test_without_one_of_them_the_data_is_wrong(omit, stalled):
    def wrong(omitted, seconds):
        values = fresh_values(40)
        return count_wrong(read_all(by_hand(values, omitted), stalled(), seconds), values)

    # The simulator shares the cores. On busy ones, the loop can be slower than a short stall, and nothing then lags.
    stalls = (0.003, 0.03, 0.2) if SIMULATED else (0.003,)
    enough = next((seconds for seconds in stalls if wrong(omit, seconds)), None)
    assert enough and wrong(None, enough) == 0


@pytest.mark.control
def test_our_own_batches_are_wrong_on_a_stream_that_did_not_receive_them(deliver):
    values, other, reads, held = fresh_values(40), torch.cuda.Stream(), [], []
    for batch in deliver(values, STAGED_BYTES, depth=8):
        stall(0.003, side_stream())
        held.append(batch)
        with torch.cuda.stream(other):
            reads.append(batch.clone())
        other.synchronize()
    assert count_wrong(reads, values) > 0 and count_wrong(held, values) == 0


def test_the_consumers_thread_waits_for_no_copy_not_even_the_last(deliver):
    values, side = fresh_values(3), side_stream()
    batches = deliver(values, STAGED_BYTES, depth=3)
    for _ in range(2):  # The first round has the driver allocate, which may wait.
        torch.cuda.synchronize()
        stall(0.5, side)
        with unchanged_if_simulated("main_thread_waits"):
            reads = [batch.clone() for batch in batches]
        still_copying = not side.query()
        assert count_wrong(reads, values) == 0
        del reads
    assert still_copying


def test_an_ended_loop_leaves_no_mover_to_the_garbage_collector(deliver):
    """It would hold pinned memory, and whichever thread collected it might then wait for the device."""

    def movers():
        return sum(type(one) is Mover for one in gc.get_objects())

    batches = deliver(fresh_values(3), depth=4)  # With room for a fourth, a thread is waiting when the loop ends.
    with no_collections():
        before = movers()
        assert len(list(batches)) == 3
        assert movers() == before


def test_copies_come_from_pinned_memory_on_a_stream_of_their_own(deliver):
    batches = deliver(fresh_values(5))
    if SIMULATED:
        with unchanged("pageable_copies", "default_stream_copies"):
            assert len(list(batches)) == 5
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        read_all(batches, current_stream())
        torch.cuda.synchronize()
    copies, reads = ([e for e in profiler.events() if e.name.startswith(f"Memcpy {way}")] for way in ("HtoD", "DtoD"))
    if not reads:
        pytest.skip("the profiler cannot see this device")
    assert len(copies) == 5 and all("Pinned" in copy.name for copy in copies)
    assert len({copy.device_resource_id for copy in copies} - {reads[0].device_resource_id}) == 1


class Backlog:
    """A loop that never waits for a slow device, and how far ahead of it that gets."""

    def __init__(self):
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._before, self._steps, self.most_steps = torch.cuda.memory_stats(), [], 0

    def run(self, batches):
        for batch in batches:
            stall(0.003, current_stream())
            batch.view(-1)[:1].clone()
            self._steps = [*(step for step in self._steps if not step.query()), current_stream().record_event()]
            self.most_steps = max(self.most_steps, len(self._steps))
        return self

    def most_bytes(self, kind):
        return torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"] - self._before.get(f"{kind}_bytes.all.current", 0)

    def assert_within(self, batches, size, least=2):
        assert least <= self.most_steps <= batches
        assert self.most_bytes("reserved") <= batches * size + 64 * MIB  # Allocators take memory in large segments.
        # On hardware, a block may come free just after it is looked for.
        assert self.most_bytes("active") < (batches + 1 + (not SIMULATED)) * size


@ALLOCATOR
@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize(("options", "ahead"), [({"depth": 2}, 2), ({"depth": 64, "ahead_bytes": 8 * MIB}, 4)], ids=str)
def test_a_loop_that_never_waits_piles_nothing_up(deliver, options, ahead):
    batches = deliver(range(150 if ahead == 2 else 50), 2 * MIB, **options)
    backlog = Backlog()
    with unchanged_if_simulated("main_thread_waits", "spinning_waits"):
        backlog.run(batches)
    backlog.assert_within(ahead + 2, 2 * MIB)


@pytest.mark.usefixtures("lagging")
@pytest.mark.parametrize("length", [1, 3])
def test_nor_do_many_short_loops(deliver, length):
    loaders = [deliver(range(length), 2 * MIB, depth=2) for _ in range(20)]
    empty_pinned_cache()
    before = reserved_pinned_bytes()
    Backlog().run(itertools.chain(*loaders)).assert_within(4, 2 * MIB, least=min(2, length))
    assert reserved_pinned_bytes() - before <= 3 * 2 * MIB


@pytest.mark.control
@pytest.mark.usefixtures("lagging")
def test_without_rule_6_batches_pile_up():
    backlog = Backlog().run(by_hand(range(100), None))
    assert backlog.most_steps > 20 and backlog.most_bytes("active") > 20 * MIB


@pytest.mark.parametrize("ahead", [1, 50 * MIB])
def test_many_threads_stay_within_ahead_bytes(tmp_path, ahead):
    dataset = write(tmp_path, (np.full((3, 512, 512), i, np.uint8) for i in range(160)))
    size, slab = 12 * 3 * 512 * 512, 16 * MIB
    empty_pinned_cache()
    backlog, before, seen = Backlog(), reserved_pinned_bytes(), []
    for batch in Loader(dataset, 12, device=DEVICE, num_threads=32, ahead_bytes=ahead):
        time.sleep(0.3 * (not seen))
        seen += batch.cpu()[:, -1, -1, -1].tolist()
        assert reserved_pinned_bytes() - before <= max(ahead, 2 * slab)
    assert seen == list(range(160)) and backlog.most_bytes("active") <= max(ahead, 2 * size) + 2.5 * size


@pytest.mark.parametrize(("stalled", "stage"), [(current_stream, None), (side_stream, "copy_seconds")])
def test_stats_tell_a_slow_step_from_a_full_bus(deliver, stalled, stage):
    batches = deliver(range(30), 4096, depth=2)
    for _ in batches:
        stall(0.02, stalled())
    stats = batches.stats()
    half = stats.pop("elapsed_seconds") / 2
    large = {name for name, seconds in stats.items() if name.endswith("_seconds") and seconds > half}
    assert large == ({"wait_seconds", stage} if stage else set())


def test_threads_sleep_while_they_wait_for_the_device(deliver):
    batches = deliver(range(12), 4096, depth=2)
    stall(0.5, current_stream())
    start, used = time.perf_counter(), time.process_time()
    with unchanged_if_simulated("spinning_waits"):
        assert len(list(batches)) == 12
    assert time.process_time() - used < (time.perf_counter() - start) / 2


@ALLOCATOR
def test_a_graph_is_captured_while_our_threads_work(deliver):
    with capturing():  # Loading a kernel waits for the device.
        pass
    values = fresh_values(30)
    loop = iter(deliver(values, depth=4))
    reads = [next(loop).clone() for _ in range(2)]
    stall(0.2, current_stream())
    reads += [next(loop).clone() for _ in range(6)]
    with capturing():  # Our threads wake when the stall ends, and have four batches to make.
        time.sleep(0.4)
    assert count_wrong(reads + [batch.clone() for batch in loop], values) == 0


@pytest.mark.parametrize("device", [DEVICE, "cpu"], ids=str)
def test_nor_does_the_users_source_break_it_from_our_thread(device):
    begun, asked, event = threading.Event(), threading.Event(), current_stream().record_event()

    def source():
        yield 0
        assert begun.wait(60)
        try:
            event.query()
        finally:
            asked.set()
        yield 1

    loop = iter(prefetch(source(), device))
    next(loop)
    with capturing():
        begun.set()
        assert asked.wait(60)
    assert list(loop) == [1]


@only_simulated
def test_nor_do_our_calls_on_the_users_threads(deliver):
    values = fresh_values(10)
    batches = deliver(values, depth=0)
    with capturing():
        taken = list(batches)
    assert count_wrong(taken, values) == 0


@pytest.mark.control
def test_a_plain_thread_does_break_a_capture():
    script = """
        import os, threading, torch
        from cuda_support import DEVICE, capturing, current_stream
        torch.cuda.set_device(DEVICE)
        thread = threading.Thread(target=current_stream().record_event().query)
        try:
            with capturing():
                thread.start()
                thread.join()
        except (AssertionError, RuntimeError):
            os._exit(0)  # What a broken capture leaves is not worth shutting down.
        sys.exit("the capture went through")
    """
    run_python(script)


class Collecting:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.unfreeze()
        gc.collect()
        return index


@ALLOCATOR
def test_a_forked_worker_collects_its_parents_garbage(deliver):
    gc.collect()
    gc.disable()
    try:
        finished, running = deliver(range(6)), iter(deliver(range(6)))
        cycle = [finished, list(finished), running, next(running)[:1]]
        cycle.append(cycle)
        del finished, running, cycle
        found = [batch.tolist() for batch in Loader(Collecting(), 2, device=DEVICE, num_workers=2)]
    finally:
        gc.enable()
        gc.collect()
    assert found == [[0, 1], [2, 3]]


@pytest.mark.parametrize("taken", [20, 3])
@pytest.mark.parametrize("depth", [0, 2])
def test_memory_that_another_library_pinned_outlives_its_copy(depth, taken):
    values, memory, lent = fresh_values(20), np.zeros((20, MIB // 4), np.int32), []

    class Source:
        def __iter__(self):
            for number, value in enumerate(values):
                (row := memory[number]).fill(value)
                lent.append(weakref.finalize(row, memory[number].fill, -1))  # As its allocator would reuse it.
                yield torch.from_numpy(row)

    assert int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0
    try:
        assert torch.from_numpy(memory).is_pinned()
        reads = read_all(itertools.islice(prefetch(Source(), DEVICE, depth=depth, copy=False), taken), side_stream())
        gc.collect()
        assert count_wrong(reads, values[:taken]) == 0 and not any(loan.alive for loan in lent)
    finally:
        torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
