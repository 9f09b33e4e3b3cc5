"""Helpers that the tests share."""

import atexit
import functools
import importlib.util
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import pyloader
from pyloader.storage.manifest import digest

TESTS = Path(__file__).parent
_FIRST_ENVIRONMENT = dict(os.environ)  # No test has patched it yet.


def write(folder, samples, **options):
    options.setdefault("durable", False)
    with pyloader.Writer(folder, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return pyloader.Dataset(folder)


def record(i):
    """A sample in which every field reveals its position."""
    return {
        "id": i,
        "x": np.full((2, 3), i, np.float32),
        "ids": [i] * (i % 5),
        "name": f"sample {i}",
        "meta": {"even": i % 2 == 0, "blob": bytes([i % 256]) * (i % 3)},
    }


def check_records(batch):
    """Asserts that a batch of records is consistent, and returns its ids."""
    ids = batch["id"].tolist()
    expected = [record(i) for i in ids]
    assert batch["x"].tolist() == [sample["x"].tolist() for sample in expected]
    assert batch["ids"].tolist() == [sample["ids"] for sample in expected]
    assert batch["name"] == [sample["name"] for sample in expected]
    assert batch["meta"]["even"].tolist() == [sample["meta"]["even"] for sample in expected]
    assert batch["meta"]["blob"] == [sample["meta"]["blob"] for sample in expected]
    return ids


def ids_of(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def tensor_bytes(tensor):
    return (
        torch.empty(tensor.numel(), dtype=tensor.dtype)
        .copy_(tensor.cpu().flatten())
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def assert_same(found, expected):
    """Equal in type and in value, bit for bit."""
    assert type(found) is type(expected), (found, expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert tensor_bytes(found) == tensor_bytes(expected)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    else:
        assert repr(found) == repr(expected)


def chunk_files(folder):
    return sorted(Path(folder).glob("*.arrow"))


def edit_manifest(folder, change):
    """Changes a manifest and gives it a checksum that matches."""
    path = Path(folder) / "manifest.json"
    data = json.loads(path.read_text())
    del data["checksum"]
    change(data)
    path.write_text(json.dumps({**data, "checksum": digest(data)}))


TORCH = ("numpy", "torch", "torch.distributed.run")
MODELS = (*TORCH, "torch._dynamo", "torchvision", "transformers.trainer", "transformers.models.llama.modeling_llama")
FRAMEWORKS = (*MODELS, "lightning")


def python(imported=TORCH):
    """A command that stands in for Python, and has these modules imported already. Its process is not the Python's."""
    if not imported or "LD_PRELOAD" in os.environ:  # A preloaded runtime must be there from the start.
        return [sys.executable]
    return [sys.executable, "-S", str(TESTS / "fork_server.py"), "run", _fork_server(imported)[0]]


@functools.cache
def _fork_server(imported):
    folder = tempfile.TemporaryDirectory(prefix="pyloader-forks-")
    present = [name for name in imported if importlib.util.find_spec(name.partition(".")[0])]
    command = [sys.executable, TESTS / "fork_server.py", "serve", address := f"{folder.name}/socket", *present]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_FIRST_ENVIRONMENT)
    assert server.stdout.readline() == b"listening\n"
    atexit.register(server.communicate)
    return address, folder


def python_command(code, *arguments, imported=()):
    program = f"import sys; sys.path += {[str(TESTS), str(TESTS.parent)]!r}\n{textwrap.dedent(code)}"
    return [*python(imported), "-c", program, *map(str, arguments)]


def run_python(code, *arguments, timeout=120, imported=TORCH, **options):
    """Runs a script in a new process, which must succeed. Returns the result.

    With an `env`, which Python or torch may read as they start, nothing is imported beforehand.
    """
    command = python_command(code, *arguments, imported=() if "env" in options else imported)
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def unavailable(reason):
    """Skips a test that lacks something, except in CI, which must have it."""
    if os.environ.get("CI"):
        pytest.fail(f"CI may not skip this test: {reason}")
    pytest.skip(reason)


def process_counts():
    """Threads, descriptors, maps, and bytes of anonymous memory."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return int(status["Threads"]), len(os.listdir("/proc/self/fd")), maps, int(status["RssAnon"].split()[0]) * 1024


def environment_of_ranks(ends_its_group=False):
    """For a job on loopback, with gloo. in_ranks/sitecustomize.py says what the rest is for."""
    path = os.pathsep.join(filter(None, [str(TESTS / "in_ranks"), os.environ.get("PYTHONPATH")]))
    ending = {"PYTHONPATH": path, "GLOO_MUST_END": "1" if ends_its_group else ""}
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **ending}


def torchrun(ranks, script, *arguments, check=True, ends_its_group=False, imported=TORCH):
    """Runs a real job, and returns what it printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*python(), "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    environment = environment_of_ranks(ends_its_group)
    command += [f"--master-port={port}", "--no-python", *python(imported), script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert (result.returncode == 0) == check, result.stdout + result.stderr
    return result.stdout


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
