"""A cold epoch from an S3 server on loopback: an empty cache, and a new process."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.fs

from benchmarks.contenders import WORKER_COUNTS, loader_options
from benchmarks.harness import DATA, isolated, print_machine, print_table, s3_program
from benchmarks.workloads import WORKLOADS
from scripts import s3_server

ROWS, CHUNK_BYTES, RUNS = 400_000, "16MB", 7
TOKENS = WORKLOADS["tokens"]


def store(name: str, port: int) -> None:
    if name == "pyloader":
        import pyloader

        url, options = f"s3://{s3_server.BUCKET}/{name}", s3_server.options_for(port)
        with pyloader.Writer(url, chunk_bytes=CHUNK_BYTES, storage_options=options) as writer:
            for sample in TOKENS.samples(ROWS):
                writer.write(sample)
        return
    from litdata.streaming import Cache

    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        cache, client = Cache(folder, chunk_bytes=CHUNK_BYTES), pyarrow.fs.S3FileSystem(**s3_server.options_for(port))
        for number, sample in enumerate(TOKENS.samples(ROWS)):
            cache[number] = sample
        cache.done()
        cache.merge()
        for path in Path(folder).iterdir():
            with client.open_output_stream(f"{s3_server.BUCKET}/{name}/{path.name}") as stream:
                stream.write(path.read_bytes())


def download(port: int, folder: str, threads: int) -> float:
    start, client = time.perf_counter(), pyarrow.fs.S3FileSystem(**s3_server.options_for(port))

    def fetch(info: pyarrow.fs.FileInfo) -> None:
        with client.open_input_file(info.path) as file:
            Path(folder, info.base_name).write_bytes(file.read_buffer())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fetch, client.get_file_info(pyarrow.fs.FileSelector(f"{s3_server.BUCKET}/pyloader"))))
    return time.perf_counter() - start


def epoch(name: str, port: int, folder: str, workers: int) -> float:
    url = f"s3://{s3_server.BUCKET}/{name}"
    keys = {"ACCESS_KEY_ID": s3_server.KEY, "SECRET_ACCESS_KEY": s3_server.SECRET, "DEFAULT_REGION": "us-east-1"}
    os.environ.update({f"AWS_{key}": value for key, value in keys.items()}, AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}")
    if name == "pyloader":
        import pyloader

        start = time.perf_counter()
        loader = pyloader.Loader(pyloader.Dataset(url, cache_dir=folder), TOKENS.batch_size, shuffle=True, device="cpu")
    else:
        import litdata

        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # Its fast downloader wants TLS.
        start = time.perf_counter()
        dataset = litdata.StreamingDataset(url, cache_dir=folder, shuffle=True, drop_last=False)
        loader = litdata.StreamingDataLoader(dataset, **loader_options("tokens", workers))
    ids = [batch[:, 0].numpy().copy() for batch in loader]
    seconds = time.perf_counter() - start
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(ROWS)):
        raise AssertionError(f"{name} did not deliver each sample once")
    return seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine("pyarrow", "litdata")
    DATA.mkdir(parents=True, exist_ok=True)
    cases = [("a plain download", f"threads={n}", n) for n in (2, 4, 8)] + [("pyloader", "", 0)]
    cases += [("litdata", f"workers={n}", n) for n in WORKER_COUNTS]
    seconds: dict[tuple[str, str, int], list[float]] = {case: [] for case in cases}
    with s3_server.serving(s3_program()) as port:
        for name in ("pyloader", "litdata"):
            isolated(store, name, port)
        for name, setting, count in cases * RUNS:
            rivals = [min(runs) for case, runs in seconds.items() if case[0] == name and runs]
            if seconds[name, setting, count] and min(seconds[name, setting, count]) > 2 * min(rivals):
                continue  # This setting is not its best.
            os.sync()
            with tempfile.TemporaryDirectory(dir=DATA) as folder:
                call = (download,) if name == "a plain download" else (epoch, name)
                seconds[name, setting, count].append(isolated(*call, port, folder, count))
            print(f"{name} {setting}: {seconds[name, setting, count][-1]:.2f} s", file=sys.stderr)
    best: dict[str, tuple[float, str]] = {}
    for (name, setting, _), runs in seconds.items():
        best[name] = min(best.get(name, (np.inf, "")), (statistics.median(runs), setting))
    rows = [
        [name, f"{ROWS * 4096 / time / 1e6:,.0f}", f"{time / best['pyloader'][0]:.2f}x", setting]
        for name, (time, setting) in best.items()
    ]
    print_table(["a cold epoch", "MB/s", "pyloader is", "best setting"], rows)


if __name__ == "__main__":
    main()
