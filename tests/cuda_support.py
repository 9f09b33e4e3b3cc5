"""What the contract tests need, on real and on simulated CUDA alike."""

import contextlib
import ctypes

import pytest
import torch

_counter = getattr(ctypes.CDLL(None), "simcuda_counter", None)
SIMULATED = _counter is not None
DEVICE = torch.device("cuda", torch.cuda.device_count() - 1)

only_simulated = pytest.mark.skipif(not SIMULATED, reason="reads the simulated runtime's counters")
only_real = pytest.mark.skipif(SIMULATED, reason="simulated CUDA runs no kernels")


def counter(name):
    _counter.restype = ctypes.c_long
    return _counter(name.encode())


@contextlib.contextmanager
def unchanged(*names):
    """Asserts that these counters of the simulated runtime do not move. Real CUDA has none."""
    before = {name: counter(name) for name in names if SIMULATED}
    yield
    assert {name: counter(name) for name in before} == before


def slow_read(tensor):
    """Queues a read behind slow work, and does not wait for it. Simulated streams are always slow."""
    if not SIMULATED:
        with torch.cuda.device(DEVICE):
            torch.cuda._sleep(1_000_000)
    return tensor.clone()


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
