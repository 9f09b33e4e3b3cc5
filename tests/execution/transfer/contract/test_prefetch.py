import itertools
import random

import pytest
import torch

from pyloader import prefetch

from cuda_support import (
    DEVICE,
    MIB,
    SIMULATED,
    consumer_stream,
    counter,
    empty_pinned_cache,
    only_real,
    only_simulated,
    pinned,
    reserved_pinned_bytes,
    slow_read,
    unchanged,
    unchanged_if_simulated,
)
from odd_batches import Boxes, OddBatches

STREAMS = pytest.mark.parametrize("default_stream", [True, False])


class TestOddBatches(OddBatches):
    @pytest.fixture
    def device(self):
        with unchanged_if_simulated("pageable_copies", "default_stream_copies"), torch.cuda.device(DEVICE):
            yield DEVICE


def assert_filled(reads):
    for i, tensors in enumerate(reads):
        assert [tensor.cpu().unique().tolist() for tensor in tensors] == [[i]] * len(tensors)


@STREAMS
@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_slow_consumer_reads_what_was_sent(default_stream, depth):
    source = ({"image": torch.full((20_000,), i), "label": torch.tensor(i)} for i in range(500))
    with consumer_stream(default_stream), unchanged_if_simulated("pageable_copies", "default_stream_copies"):
        reads = [list(map(slow_read, batch.values())) for batch in prefetch(source, DEVICE, depth=depth)]
    assert len(reads) == 500
    assert_filled(reads)


def test_the_stream_that_counts_is_the_one_current_at_each_hand_over():
    loop, reads = iter(prefetch((torch.full((999,), i) for i in itertools.count()), DEVICE)), []
    for i in range(100):
        with torch.cuda.device(DEVICE), torch.cuda.stream(torch.cuda.Stream() if i % 2 else None):
            reads.append([slow_read(next(loop))])
    torch.cuda.synchronize(DEVICE)
    assert_filled(reads)


@STREAMS
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_inside_other_things_are_under_the_contract(default_stream):
    class Cloning(Boxes):
        def to(self, device):
            return Cloning(self.corners.to(device).clone(), self.count.to(device))

    def source():
        for i in range(200):
            values = torch.full((300,), i)
            yield Cloning(values, values), torch.sparse_coo_tensor(torch.arange(300)[None], values)

    with consumer_stream(default_stream), unchanged_if_simulated("pageable_copies", "default_stream_copies"):
        loop = prefetch(source(), DEVICE)
        reads = [list(map(slow_read, (boxes.corners, boxes.count, sparse._values()))) for boxes, sparse in loop]
    assert_filled(reads)


@pytest.mark.parametrize("size", [100, 200_000])
@pytest.mark.parametrize("depth", [0, 2])
def test_a_source_that_refills_one_pinned_buffer(size, depth):
    buffer = pinned(size)
    assert_filled(
        [[slow_read(batch)] for batch in prefetch((buffer.fill_(i) for i in range(100)), DEVICE, depth=depth)]
    )


@pytest.mark.parametrize("wrap", [lambda tensor: Boxes(tensor, None), lambda tensor: [tensor]])
def test_a_source_that_refills_one_buffer_on_the_device(wrap):
    values = torch.arange(100).repeat_interleave(500).reshape(100, 500).to(DEVICE)
    buffer = torch.empty_like(values[0])
    loop, reads = iter(prefetch((wrap(buffer.copy_(row)) for row in values), DEVICE)), []
    first = next(loop)  # The source runs on the stream that is current now, and the consumer goes on with another.
    torch.cuda.synchronize(DEVICE)
    with consumer_stream(False):
        for batch in itertools.chain([first], loop):
            reads.append([slow_read(batch.corners if isinstance(batch, Boxes) else batch[0])])
    assert_filled(reads)


def test_copy_false_sends_pinned_and_device_tensors_as_they_are():
    on_device = torch.arange(5).to(DEVICE)
    sources = [pinned(100).fill_(i) for i in range(20)]
    before = reserved_pinned_bytes()
    batches = list(prefetch(([source, on_device] for source in sources), DEVICE, copy=False))
    assert reserved_pinned_bytes() == before and all(batch[1] is on_device for batch in batches)
    assert_filled([batch[:1] for batch in batches])


def test_from_the_device_to_the_host():
    with torch.cuda.device(DEVICE):
        (batch,) = prefetch([torch.arange(5).to(DEVICE)], "cpu")
    assert batch.is_cpu and batch.tolist() == [0, 1, 2, 3, 4]


def test_tensors_larger_than_a_slab():
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in (3, 9 * MIB + 1, 20 * MIB + 5, 700)]
    tensors.append(tensors[2][1:])
    (batch,) = prefetch([tensors], DEVICE)
    assert all(torch.equal(found.cpu(), expected) for found, expected in zip(batch, tensors, strict=True))


def test_pinned_memory_is_bounded_and_given_back():
    data, rng = torch.zeros(65 * MIB, dtype=torch.uint8), random.Random(0)
    # The simulated runtime copies each byte three times, so most of its batches are small.
    sizes = [rng.randint(MIB, 65 * MIB if i % 50 == 9 or not SIMULATED else 2 * MIB) for i in range(2000)]
    empty_pinned_cache()
    before = reserved_pinned_bytes()
    for _ in prefetch((data[:size] for size in sizes), DEVICE):
        assert reserved_pinned_bytes() - before <= 48 * MIB
    empty_pinned_cache()
    assert reserved_pinned_bytes() == before


def test_short_epochs_leak_nothing():
    batches = prefetch([torch.zeros(50_000)] * 20, DEVICE)

    def epochs(count):
        for _ in range(count):
            for batch in itertools.islice(batches, 5):
                slow_read(batch)
            del batch
            torch.cuda.synchronize(DEVICE)
        return torch.cuda.memory_reserved(DEVICE), SIMULATED and counter("events")

    early, late = epochs(3), epochs(37)
    assert late[0] == early[0] and late[1] <= early[1] + 10


@only_simulated
def test_the_consumer_never_waits_for_the_device():
    with unchanged("main_thread_waits"):
        reads = [[slow_read(batch)] for batch in prefetch((torch.full((99,), i) for i in range(300)), DEVICE)]
    assert_filled(reads)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_break_drains_the_copies_in_flight(depth):
    reads = [
        [slow_read(batch)]
        for batch in itertools.islice(prefetch([torch.full((999,), i) for i in range(9)], DEVICE, depth=depth), 2)
    ]
    spoilers = [pinned(2**14).fill_(-1) for _ in range(16)]  # torch hands our slabs out again.
    assert_filled(reads)
    del spoilers


def test_the_source_runs_with_the_target_device_selected():
    assert list(prefetch((torch.cuda.current_device() for _ in range(2)), DEVICE)) == [DEVICE.index] * 2


@only_real
def test_kernels_in_a_users_to_run_after_the_copy():
    class Scaled(Boxes):
        def to(self, device):
            return Scaled(self.corners.to(device, torch.float32) / 2, None)

    source = (Scaled(torch.full((MIB,), 2 * i), None) for i in range(100))
    with consumer_stream(False):
        reads = [[slow_read(batch.corners)] for batch in prefetch(source, DEVICE)]
    assert_filled(reads)
