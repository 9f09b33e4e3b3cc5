import gc
import importlib.util
import os
import re
import sys
import tempfile
import zlib

import hypothesis
import pytest

# No client may look beyond loopback, for credentials or anything else.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1", no_proxy="*")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")
# Nor may any write to the user's caches.
_caches = tempfile.TemporaryDirectory(prefix="pyloader-tests-")
os.environ.update(XDG_CACHE_HOME=_caches.name, HF_HOME=f"{_caches.name}/huggingface")
# Idle threads of these libraries would spin, and take the cores from the tests that run beside this one.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
if not importlib.util.find_spec("datasets").origin:  # Without that library, our folder of tests would pass for it.
    sys.modules["datasets"] = None
pytest.register_assert_rewrite("conversion", "support", "cuda_support", "odd_batches")

from support import record, write  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

# Most of their tests start servers, jobs or other Pythons.
_SLOW_THROUGHOUT = [
    "integrations",
    "recipes",
    "remote",
    "test_docs.py",
    "test_examples.py",
    "test_fuzz.py",
    "test_simulated.py",
]
_NEVER_THINNED = ["test_docs.py", "test_examples.py", "test_simulated.py"]  # Each variant is another file.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")
    parser.addoption("--thinned", action="store_true", help="run about half of the variants of each slow test")


def pytest_ignore_collect(collection_path, config):
    return True if config.option.quick and collection_path.name in _SLOW_THROUGHOUT else None


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if config.option.thinned:
        firsts = {(item.path, item.originalname): item for item in reversed(items)}
        kept = {*firsts.values(), *(item for item in items if not _may_be_thinned(item))}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _may_be_thinned(item):
    is_slow = item.get_closest_marker("slow") or {"remote", "integrations"} & set(item.path.parts[-3:])
    return is_slow and item.path.name not in _NEVER_THINNED and zlib.crc32(item.name.encode()) % 2


def pytest_collection_finish():
    """Each garbage collection would otherwise go through all that the frameworks have imported."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return _unless_a_package_is_missing(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _unless_a_package_is_missing(report)


def _unless_a_package_is_missing(report):
    """In CI, `importorskip` fails, but for the packages that ./run minimums leaves out on purpose."""
    reason = report.longrepr[-1] if report.skipped and isinstance(report.longrepr, tuple) else ""
    missing = re.search(r"could not import '(\w+)", reason)
    if missing and os.environ.get("CI") and missing[1] not in os.environ.get("TESTS_LACK", "").split():
        report.outcome, report.longrepr = "failed", f"CI may not skip this test: {reason}"
    return report


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """1,003 records in about 20 chunks."""
    return write(tmp_path_factory.mktemp("records"), map(record, range(1003)), chunk_bytes=4500)
