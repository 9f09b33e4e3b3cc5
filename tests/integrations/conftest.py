import pytest

from support import write


@pytest.fixture(scope="module", params=[12, 14])
def data(tmp_path_factory, request):
    return write(tmp_path_factory.mktemp("data"), range(request.param))


@pytest.fixture(scope="module")
def long_and_short(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("data"), range(size)) for size in (24, 8, 14)]
