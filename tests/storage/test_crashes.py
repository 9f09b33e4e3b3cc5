"""Whatever happens to a writer, the folder holds the old dataset or the new one."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys

import pytest

import pyloader
from pyloader import Dataset, StorageError, Writer

from support import chunk_files, python_command, run_python, write

OLD, NEW = [0, 1, 2, 3], [10, 11, 12, 13, 14, 15]
CHANGES = {"open", "os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir", "fcntl.lockf"}


def by_writer(folder, mode):
    write(folder, NEW, mode=mode, chunk_bytes=16, durable=True)


def by_optimize(folder, mode):
    pyloader.optimize(int, NEW, folder, mode=mode, chunk_bytes=16, num_workers=0, progress=False)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def fails_at(point, fault, action):
    """Runs the action in a child, with the fault in place of its n-th file operation. False if it had fewer."""
    if not (child := os.fork()):
        count, status = itertools.count(), 2
        try:
            sys.addaudithook(lambda event, _: event in CHANGES and next(count) == point and fault())
            action()
            status = next(count) > point
        except StorageError:
            status = 1
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL)
    return status != 0


def assert_tidy(folder):
    listed = [chunk.name for chunk in Dataset(folder)._provider.manifest.chunks]
    assert sorted(os.listdir(folder)) == sorted([*listed, "manifest.json", "mine.arrow"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fault", [kill, disk_full])
@pytest.mark.parametrize("mode", ["overwrite", "append"])
@pytest.mark.parametrize("action", [by_writer, by_optimize])
def test_a_fault_at_every_file_operation(tmp_path, action, mode, fault):
    by_optimize(tmp_path / "warm-up", "create")  # So that no child imports anything.
    new, outcomes = OLD + NEW if mode == "append" else NEW, []
    for point in itertools.count():
        folder = tmp_path / str(point)
        write(folder, OLD, chunk_bytes=16)
        (folder / "mine.arrow").touch()
        if not fails_at(point, fault, lambda folder=folder: action(folder, mode)):
            break
        outcomes.append(list(Dataset(folder)))
        assert outcomes[-1] in (OLD, new)
        job = folder / ".pyloader-staging" / "job.json"
        if job.exists():
            by_optimize(folder, "resume")
            assert list(Dataset(folder)) == new
        else:
            assert list(write(folder, [], mode="append")) == outcomes[-1]
        assert_tidy(folder)
    assert outcomes.count(OLD) > 10 and outcomes.count(new) > 3


@pytest.mark.slow
def test_kill_9_at_random_moments_then_resume(tmp_path):
    script = """
        import os, signal, time, pyloader, numpy as np
        def make(i):
            time.sleep(0.002)
            return (np.full(500, i) for _ in range(3))
        for line in sys.stdin:
            if not (child := os.fork()):
                options = {"num_workers": 2, "chunk_bytes": "100KB", "mode": "resume", "progress": False}
                pyloader.optimize(make, range(400), sys.argv[1], **options)
                os._exit(0)
            time.sleep(float(line))
            os.kill(child, signal.SIGKILL)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    """
    rng, kills = random.Random(0), 0
    with subprocess.Popen(
        python_command(script, tmp_path), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as runner:
        while not (tmp_path / "manifest.json").exists():
            print(rng.uniform(0.02, 0.1) * 1.2**kills, file=runner.stdin, flush=True)
            assert int(runner.stdout.readline()) in (0, -signal.SIGKILL)
            kills += 1
    assert kills > 2 and [int(row[-1]) for row in Dataset(tmp_path)] == [i // 3 for i in range(1200)]


@pytest.mark.slow
def test_a_write_that_the_system_cuts_short(tmp_path):
    write(tmp_path, OLD)
    script = """
        import resource, signal, pytest, pyloader
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(pyloader.UsageError, match="published nothing"):
            with pyloader.Writer(sys.argv[1], mode="overwrite", chunk_bytes=60_000) as writer:
                with pytest.raises(pyloader.StorageError, match="cannot write"):
                    for _ in range(100):
                        writer.write(bytes(10_000))
    """
    run_python(script, tmp_path)
    assert list(Dataset(tmp_path)) == OLD and len(os.listdir(tmp_path)) == 2


@pytest.mark.slow
def test_a_second_writer_is_refused(tmp_path):
    with Writer(tmp_path, chunk_bytes=1) as writer:
        writer.write(1)
        with pytest.raises(StorageError, match="another writer"):
            Writer(tmp_path, mode="overwrite")
        other = subprocess.run(
            python_command("import pyloader; pyloader.Writer(sys.argv[1])", tmp_path), capture_output=True
        )
        assert b"another writer" in other.stderr
        writer.write(2)
    assert list(Dataset(tmp_path)) == [1, 2]


def test_chunk_names_are_never_reused(tmp_path):
    stale = write(tmp_path, [1])
    before = chunk_files(tmp_path)
    write(tmp_path, [2], mode="overwrite")
    assert chunk_files(tmp_path) != before
    with pytest.raises(pyloader.CorruptDataError, match="missing"):
        stale[0]


@pytest.mark.slow
def test_a_resume_waits_for_another_process_but_not_for_its_own(tmp_path):
    script = "import pyloader; print(list(pyloader.optimize(abs, [5], sys.argv[1], mode='resume', progress=False)))"
    with Writer(tmp_path) as writer:
        with pytest.raises(StorageError, match="another writer"):
            pyloader.optimize(abs, [5], tmp_path, mode="resume")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        other = subprocess.Popen(python_command(script, tmp_path), text=True, **pipes)
        assert "waiting for the process that is writing" in other.stderr.readline()
        writer.write(1)
    assert other.communicate(timeout=60) == ("[1]\n", "")
