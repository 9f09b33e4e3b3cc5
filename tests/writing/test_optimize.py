import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch

import pyloader
from pyloader import Array, Dataset, Image, List, Loader, SchemaError, UsageError, WorkerError

from support import assert_same, chunk_files, record, run_python, write


def optimize(fn, inputs, folder, **options):
    return pyloader.optimize(fn, inputs, folder, **{"num_workers": 2, "progress": False, "durable": False, **options})


@pytest.mark.slow
@pytest.mark.parametrize("as_array", [False, True])
def test_an_ordinary_sample_needs_no_schema(tmp_path, as_array, capfd):
    def make(index):
        image = PIL.Image.fromarray(np.random.randint(0, 256, (32, 32, 3), dtype=np.uint8))
        classes = [np.random.randint(10) for _ in range(np.random.randint(10))]
        return {
            "index": index,
            "image": image,
            "class": np.array(classes) if as_array else classes,
            "name": f"image_{index}",
        }

    dataset = pyloader.optimize(
        fn=make, inputs=list(range(1000)), output_dir=tmp_path, num_workers=4, chunk_bytes="64MB"
    )
    assert "1000/1000" in capfd.readouterr().err
    classes = Array("int64", (None,)) if as_array else List(int)
    assert dataset.schema == {"index": int, "image": Image((32, 32), "RGB"), "class": classes, "name": str}
    assert len(os.listdir(tmp_path)) == 2 and len({sample["image"].tobytes() for sample in dataset}) == 1000
    (batch,) = Loader(dataset, 1000, device="cpu")
    assert batch["index"].tolist() == list(range(1000)) and batch["class"].lengths.min() == 0
    assert np.array_equal(batch["image"][7].permute(1, 2, 0), dataset[7]["image"])


@pytest.mark.slow
def test_the_dataset_does_not_depend_on_the_workers(tmp_path):
    def make(i):
        for k in range(i % 4):
            yield {"id": (i, k), "tags": [] if i < 50 else ["a"], "score": None if i > 90 else i if i < 70 else i / 2}

    with ThreadPoolExecutor(3) as executor:
        options = [{"num_workers": count} for count in (0, 1, 3)] + [{"num_workers": None, "executor": executor}]
        datasets = [
            optimize(make, range(100), tmp_path / str(n), chunk_bytes=900, **one) for n, one in enumerate(options)
        ]
    assert len({dataset.identity for dataset in datasets}) == 1
    assert list(datasets[0]) == [sample for i in range(100) for sample in make(i)]


def test_every_kind_of_inputs(tmp_path):
    def refilling():
        buffer = [0]
        for buffer[0] in range(300):
            yield buffer

    assert list(optimize(lambda box: box[0], refilling(), tmp_path / "a")) == list(range(300))
    assert list(optimize(str.upper, {"a": 1, "b": 2}, tmp_path / "b")) == ["A", "B"]
    assert list(optimize(lambda lock: lock.locked(), [threading.Lock()], tmp_path / "c")) == [False]
    assert len(optimize(str, [], tmp_path / "d")) == len(optimize(lambda _: iter(()), [1], tmp_path / "e")) == 0
    source = write(tmp_path / "source", map(record, range(20)), compression="lz4")
    source[0]
    assert_same(list(optimize(lambda sample: sample, source, tmp_path / "f")), list(source))


@pytest.mark.parametrize("counts", [[1] * 600, [600], [1, 250, 2, 3, 61, 49, 51, 183], [33] * 18])
def test_chunks_come_out_near_their_size(tmp_path, counts):
    dataset = optimize(lambda count: (bytes(992) for _ in range(count)), counts, tmp_path, chunk_bytes=50_000)
    rows = [chunk.rows for chunk in dataset._provider.manifest.chunks]
    assert (
        sum(rows) == sum(counts)
        and all(42 <= count <= 56 for count in rows[:-4])
        and max(rows) <= 56
        and len(rows) <= 15
    )


def test_a_large_sample_keeps_a_chunk_of_its_own(tmp_path):
    dataset = optimize(bytes, [1, 1, 9000, 1], tmp_path, chunk_bytes=1000)
    assert [chunk.rows for chunk in dataset._provider.manifest.chunks] == [2, 1, 1]


def test_random_streams_are_distinct_and_follow_the_callers_seeds(tmp_path):
    def run(name, workers):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        held = np.random.default_rng(1)
        draw = lambda _: (random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item(), held.random())  # noqa: E731
        return list(optimize(draw, range(50), tmp_path / name, num_workers=workers))

    first = run("a", 2)
    assert len({number for sample in first for number in sample}) == 200 and run("b", 3) == first


@pytest.mark.slow
def test_memory_is_bounded_for_a_long_generator(tmp_path):
    script = """
        import resource, numpy as np, pyloader
        def peak(count):
            pyloader.optimize(lambda _: (np.zeros(2**16, "u1") for _ in range(count)), [0], sys.argv[1], num_workers=1,
                              chunk_bytes="1MB", mode="overwrite", durable=False)
            return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        assert -peak(100) + peak(6400) < 50e6
    """
    run_python(script, tmp_path)


def test_a_failure_names_the_input_and_carries_its_traceback(tmp_path):
    def fragile(name):
        yield 1 / len(name)

    with pytest.raises(WorkerError, match=r"(?s)input 2 \(str ''\).*in fragile.*ZeroDivisionError"):
        optimize(fragile, ["a", "b", "", "c"], tmp_path)
    assert not chunk_files(tmp_path)
    with pytest.raises(SchemaError, match="returned None for input 0"):
        optimize(lambda _: None, [1], tmp_path)


def test_a_killed_worker_is_an_error(tmp_path):
    with pytest.raises(WorkerError, match="a worker died"):
        optimize(lambda i: os.kill(os.getpid(), signal.SIGKILL) if i == 30 else i, range(100), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1000, 701])
def test_a_conflict_names_both_samples(tmp_path, inputs):
    def make(i):
        return {"name": None if i < 5 else i if i == 700 else "text"}

    with pytest.raises(
        SchemaError, match=r"input 700, field 'name': expected str, found int.*from the sample of input 5\."
    ):
        optimize(make, range(inputs), tmp_path, num_workers=1)


def test_resume_redoes_only_unfinished_inputs(tmp_path):
    calls, broken = [], True

    def make(i):
        calls.append(i)
        assert not (broken and i == 60)
        return {"id": i, "big": 2**60 if i else 0}

    write(tmp_path, [make(-1)])
    with pytest.raises(WorkerError):
        optimize(make, range(100), tmp_path, num_workers=0, mode="append", version=1)
    assert len(Dataset(tmp_path)) == 1
    with pytest.raises(UsageError, match="chunk_bytes=64000000"):
        optimize(make, range(100), tmp_path, mode="resume", chunk_bytes=5)
    spoilt = next(tmp_path.glob(".*/*/task-7.json"))
    os.truncate(spoilt.parent / spoilt.read_text().split('"name": "')[1].split('"')[0], 10)

    calls, broken = [], False
    inputs = [1000 if i == 70 else i for i in range(100)]  # No data has been made from that one.
    for _ in range(2):
        dataset = optimize(make, inputs, tmp_path, num_workers=0, mode="resume", version=1)
        assert [sample["id"] for sample in dataset] == [-1, *inputs] and calls == [7, *inputs[60:]]
    assert len(os.listdir(tmp_path)) == 3


@pytest.mark.slow
def test_on_a_dask_cluster(tmp_path):
    script = """
        import pyloader, pytest, numpy as np
        from dask.distributed import Client, LocalCluster

        class Name(str):
            pass

        pyloader.register_codec(Name, str.encode, lambda data: Name(data.decode()))
        options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None, "n_workers": 2}
        with LocalCluster(**options) as cluster, Client(cluster) as client:
            make = lambda i: {"id": i, "tags": [Name("a")] * (i > 40), "noise": np.random.rand()}
            dataset = pyloader.optimize(make, range(80), sys.argv[1], executor=client.get_executor(), chunk_bytes=600)
            with pytest.raises(pyloader.WorkerError, match="input 3"):
                options = {"executor": client.get_executor(), "mode": "overwrite"}
                pyloader.optimize(lambda i: 1 / (i - 3), range(5), sys.argv[1], **options)
        assert [sample["id"] for sample in dataset] == list(range(80)) and type(dataset[-1]["tags"][0]) is Name
        assert len({sample["noise"] for sample in dataset}) == 80
    """
    run_python(script, tmp_path)
