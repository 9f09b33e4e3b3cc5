import multiprocessing

import pytest

from with_workers import EARLIER, data_loader_of, loader_of


@pytest.fixture(params=[loader_of, data_loader_of])
def make(request):
    return request.param


@pytest.fixture(autouse=True)
def earlier_children():
    EARLIER.update(child.pid for child in multiprocessing.active_children())
