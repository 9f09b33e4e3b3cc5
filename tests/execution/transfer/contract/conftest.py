import pytest
import torch

from cuda_support import DEVICE, SIMULATED, counter, unchanged_if_simulated


def has_context(index):
    return counter(f"context_{index}") if SIMULATED else torch._C._cuda_hasPrimaryContext(index)


@pytest.fixture(autouse=True)
def contract(request):
    """Every test also proves that nothing touched another device, and the simulated runtime that there was no race."""
    races = () if request.node.get_closest_marker("control") else ("read_before_write", "overwrite", "refill")
    before = has_context(0)
    with unchanged_if_simulated(*races):
        yield
        torch.cuda.synchronize(DEVICE)
    assert DEVICE.index == 0 or has_context(0) == before
