"""What the contract tests need, on real and on simulated CUDA alike."""

import contextlib
import ctypes

import pytest
import torch

from pyloader._util import native as _native
from pyloader.execution.transfer.target import Target
from scripts.simulated_cuda import RUNTIME, SIMULATED, stall

DEVICE = torch.device("cuda", torch.cuda.device_count() - 1)
MIB = 2**20

only_simulated = pytest.mark.skipif(not SIMULATED, reason="reads the simulated runtime's counters")
only_real = pytest.mark.skipif(SIMULATED, reason="simulated CUDA runs no kernels")
two_devices = pytest.mark.skipif(DEVICE.index < 1, reason="needs two devices")


def counter(name):
    RUNTIME.simcuda_counter.restype = ctypes.c_long
    return RUNTIME.simcuda_counter(name.encode())


@contextlib.contextmanager
def unchanged(*names):
    """Asserts that these counters of the simulated runtime do not move."""
    before = {name: counter(name) for name in names}
    yield
    assert {name: counter(name) for name in before} == before


def unchanged_if_simulated(*names):
    """For a test that shows its point on hardware by other means."""
    return unchanged(*names) if SIMULATED else contextlib.nullcontext()


def current_stream():
    return torch.cuda.current_stream(DEVICE)


def side_stream():
    """The one that pyloader copies on."""
    stream = Target(DEVICE).native().open_stager(_native.transfer().TransferState(1, 1), 1, True).side_stream
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def slow_read(tensor):
    """Queues a read behind slow work, and does not wait for it. Simulated streams are always slow."""
    if not SIMULATED:
        stall(0.0005, current_stream())
    return tensor.clone()


@contextlib.contextmanager
def capturing():
    """Captures a graph, and fails if that is broken. Unlike torch.cuda.graph, it does not first wait for the device."""
    if SIMULATED:
        with unchanged("capture_breaks"), contextlib.ExitStack() as stack:
            RUNTIME.simcuda_capture(1)
            stack.callback(RUNTIME.simcuda_capture, 0)
            yield
        return
    with torch.cuda.device(DEVICE), torch.cuda.stream(torch.cuda.Stream()):
        graph, total = torch.cuda.CUDAGraph(), torch.zeros(1, device=DEVICE)
        graph.capture_begin()
        try:
            total += 1
            yield
            total += 1
        finally:
            graph.capture_end()
        graph.replay()
        assert total.item() == 2


def pinned(size):
    with torch.cuda.device(DEVICE):
        return torch.empty(size, dtype=torch.int32, pin_memory=True)


@contextlib.contextmanager
def consumer_stream(default):
    """Unlike torch.cuda.stream, this never selects device 0 on its way out."""
    with torch.cuda.device(DEVICE):
        before = torch.cuda.current_stream()
        torch.cuda.set_stream(before if default else torch.cuda.Stream())
        try:
            yield
        finally:
            torch.cuda.synchronize()
            torch.cuda.set_stream(before)


def reserved_pinned_bytes():
    return counter("pinned_bytes") if SIMULATED else torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)


def empty_pinned_cache():
    with torch.cuda.device(DEVICE):
        torch.cuda.synchronize()
        torch._C._host_emptyCache()
