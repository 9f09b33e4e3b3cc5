import os

import hypothesis
import pytest

# No client may look beyond loopback, for credentials or anything else.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1", no_proxy="*")
pytest.register_assert_rewrite("conversion", "support", "cuda_support", "odd_batches")

from support import record, write  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """1,003 records in about 20 chunks."""
    return write(tmp_path_factory.mktemp("records"), map(record, range(1003)), chunk_bytes=4500)
