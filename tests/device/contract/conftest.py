import pytest
import torch

from cuda_support import DEVICE, unchanged


@pytest.fixture(autouse=True)
def contract():
    """Every test also proves that there was no race, and that nothing touched device 0."""
    with unchanged("read_before_write", "overwrite", "refill", "context_0"):
        yield
        torch.cuda.synchronize(DEVICE)
