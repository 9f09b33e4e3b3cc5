"""A process exits, is interrupted or forks while `prefetch` is running."""

import signal
import subprocess

import numpy as np
import pytest

from support import python_command, run_python, write

SOURCES = {
    "endless": "(torch.ones(9) for _ in itertools.count())",
    "blocked": "(threading.Event().wait() if i else 0 for i in range(2))",
    "busy in torch": "(i and any(torch.eye(200).inverse() is None for _ in itertools.count()) for i in range(2))",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_exit_with_a_live_loop(name):
    script = f"""
        import itertools, threading, time, torch, pyloader
        assert threading.active_count() == 1
        loop = iter(pyloader.prefetch({SOURCES[name]}, "cpu"))
        next(loop)
        time.sleep(0.1)
    """
    assert run_python(script).stderr == ""


@pytest.mark.slow
def test_ctrl_c_while_the_source_blocks_for_ever():
    script = """
        import threading, pyloader
        def source():
            print(flush=True)
            threading.Event().wait()
            yield
        list(pyloader.prefetch(source(), "cpu"))
    """
    with subprocess.Popen(python_command(script), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
        assert child.returncode == -signal.SIGINT


@pytest.mark.slow
def test_forking_dataloaders_beside_running_loops(tmp_path):
    write(tmp_path, (np.full(20_000, i) for i in range(40)))
    script = """
        import torch, pyloader, support
        dataset = pyloader.Dataset(sys.argv[1])
        ours = pyloader.prefetch(pyloader.Loader(dataset, 2, num_threads=3, device="cpu"), "cpu")
        for round in range(200):
            loop = iter(ours)
            ours.set_epoch(round)
            assert next(loop)[1, 0] == 1
            assert next(iter(torch.utils.data.DataLoader(dataset, 4, num_workers=1)))[3, 0] == 3
            loop.close()
            if round == 20:
                before = support.process_counts()
        assert support.process_counts()[0] <= before[0] + 1
    """
    run_python(script, tmp_path, timeout=280)
