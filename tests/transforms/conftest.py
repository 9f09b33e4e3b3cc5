import importlib

import pytest

from support import unavailable


@pytest.fixture(scope="session")
def theirs():
    if not importlib.util.find_spec("torchvision"):
        unavailable("these tests compare with torchvision: install the release that matches your torch")
    return importlib.import_module("torchvision.transforms.v2")
