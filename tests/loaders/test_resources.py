"""Threads, descriptors and memory; signals, exit and fork."""

import signal
import subprocess

import numpy as np
import pytest

from pyloader import Writer

from support import python_command, run_python, write


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    write(folder, ({"x": np.full(4096, i, np.int32), "name": str(i)} for i in range(600)), chunk_bytes="1MB")
    return folder


@pytest.mark.slow
def test_ten_thousand_chunks_with_few_descriptors(tmp_path):
    write(tmp_path, range(20_000), chunk_bytes=16)
    script = """
        import resource, torch, pyloader, support
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        assert len(support.chunk_files(sys.argv[1])) == 10_000
        for access in ("mmap", "pread"):
            loader = pyloader.Loader(pyloader.Dataset(sys.argv[1], access=access), 64, shuffle=True, device="cpu")
            assert sorted(torch.cat(list(loader)).tolist()) == list(range(20_000))
    """
    run_python(script, tmp_path)


@pytest.mark.slow
def test_many_loops_leave_nothing_behind(rows):
    script = """
        import pyloader, support
        loader = pyloader.Loader(sys.argv[1], 16, shuffle=True, num_threads=4, device="cpu")
        def loops(count):
            for number in range(count):
                fresh = pyloader.Loader(sys.argv[1], 16, device="cpu")
                for step, batch in enumerate(loader if number % 4 < 2 else fresh):
                    if number % 2 and step == number % 7:
                        break
            return support.process_counts()
        before, after = loops(100), loops(500)
        print(before, after)
        assert after[:2] == before[:2] and after[2] <= before[2] + 16 and after[3] <= before[3] + 8 * 2**20
    """
    print(run_python(script, rows).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["main thread", "daemon thread"])
def test_exit_with_a_live_loop(rows, holder):
    script = """
        import threading, pyloader
        loader = pyloader.Loader(sys.argv[1], 4, shuffle=True, device="cpu")
        def read_for_ever():
            while True:
                loader.dataset[0]
                started.set()
        if sys.argv[2] == "daemon thread":
            started = threading.Event()
            threading.Thread(target=read_for_ever, daemon=True).start()
            started.wait()
        loop = iter(loader)
        next(loop)
    """
    assert run_python(script, rows, holder).stderr == ""


@pytest.mark.slow
def test_ctrl_c(rows):
    script = """
        import signal, pyloader
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        loader = pyloader.Loader(sys.argv[1], 300, shuffle=True, device="cpu")
        list(loader)
        print(flush=True)
        while True:
            list(loader)
    """
    with subprocess.Popen(python_command(script, rows), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]
        assert child.returncode == -signal.SIGINT


@pytest.mark.slow
def test_a_forked_child_abandons_the_loop_and_can_start_its_own(rows):
    script = """
        import os, pytest, pyloader
        loader = pyloader.Loader(sys.argv[1], 16, shuffle=True, num_threads=4, device="cpu")
        for _ in range(20):
            loop = iter(loader)
            batch = next(loop)
            if not os.fork():
                with pytest.raises(RuntimeError, match="forked child"):
                    next(loop)
                del batch, loop
                os._exit(sum(len(batch["name"]) for batch in loader) != 600)
            assert os.wait()[1] == 0 and len(list(loop)) == 37
    """
    run_python(script, rows)


@pytest.mark.slow
def test_ten_million_samples_need_only_buffers(tmp_path):
    with Writer(tmp_path, durable=False) as writer:
        writer.write_batch({"id": np.arange(10_000_000)})
    script = """
        import pyloader, support
        before = support.process_counts()[3]
        for threads in (1, 8):
            total = 0
            loader = pyloader.Loader(sys.argv[1], 1000, shuffle=True, num_threads=threads, device="cpu")
            for step, batch in enumerate(loader):
                total += int(batch["id"].sum())
                if step % 1000 == 0:
                    assert support.process_counts()[3] - before < 16e6
                    assert not any("/dev/shm" in line for line in open("/proc/self/maps"))
            assert total == sum(range(10_000_000))
    """
    run_python(script, tmp_path)


@pytest.mark.slow
def test_no_thread_starts_at_import_or_construction(rows):
    script = """
        import os, numpy, torch
        before = os.listdir("/proc/self/task")
        import pyloader
        loaders = pyloader.Loader(sys.argv[1], 4, device="cpu"), pyloader.prefetch([1], "cpu")
        loops = list(map(iter, loaders))
        assert os.listdir("/proc/self/task") == before
    """
    run_python(script, rows)
