import hypothesis
import pytest

pytest.register_assert_rewrite("support", "cuda_support", "odd_batches")

from support import record, write  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """1,003 records in about 20 chunks."""
    return write(tmp_path_factory.mktemp("records"), map(record, range(1003)), chunk_bytes=4500)
