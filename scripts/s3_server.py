"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, from conda-forge, with its telemetry off."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.fs

from scripts import conda_forge

BUCKET, KEY, SECRET = "bucket", "loopback-key-id", "loopback/secret+key"
_SERVICES = ("master", "volume", "filer", "s3")


def find_or_install() -> str | None:
    """None if there is no SeaweedFS here, and no program that installs from conda-forge."""
    return shutil.which("weed") or conda_forge.install("seaweedfs", "weed")


def options_for(port: int) -> dict[str, str]:
    return {
        "endpoint_override": f"127.0.0.1:{port}",
        "scheme": "http",
        "region": "us-east-1",
        "access_key": KEY,
        "secret_key": SECRET,
    }


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def serving(program: str) -> Iterator[int]:
    """Gives the port once `BUCKET` takes objects."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        user = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [program, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
        command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-volume.max=64", "-volume.minFreeSpace=100MiB"]
        command += ["-master.raftHashicorp", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, preexec_fn=_die_with_parent)
        try:
            _wait_for(server, ports["s3.port"], Path(folder, "log"))
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)


def _wait_for(server: subprocess.Popen[bytes], port: int, log: Path) -> None:
    client, deadline = pyarrow.fs.S3FileSystem(**options_for(port), allow_bucket_creation=True), time.time() + 120
    while server.poll() is None and time.time() < deadline:
        with contextlib.suppress(OSError):
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(bytes(1 << 16))
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-4000:]}")
