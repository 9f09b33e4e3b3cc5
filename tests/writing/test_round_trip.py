"""Random schemas, written and read back. The oracles are the samples themselves, and pyarrow's validator."""

import tempfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyloader import Array, List, Loader, Ragged
from pyloader.schema.types import Number, Struct, Tuple

from strategies import datasets, plain
from support import assert_same, chunk_files, write


def as_tensors(value):
    if isinstance(value, dict):
        return {key: as_tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(as_tensors, value))
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def check_batch(batch, kind, samples):
    if isinstance(kind, Struct | Tuple):
        fields = kind.fields if isinstance(kind, Struct) else dict(enumerate(kind.items))
        assert type(batch) is (dict if isinstance(kind, Struct) else tuple) and len(batch) == len(fields)
        for key, field in fields.items():
            check_batch(batch[key], field, [sample[key] for sample in samples])
    elif isinstance(kind, Number) or (isinstance(kind, Array) and kind.fixed):
        assert_same(batch, torch.from_numpy(np.stack([np.asarray(sample) for sample in samples])))
    elif (isinstance(kind, Array) and kind.ragged) or (isinstance(kind, List) and isinstance(kind.item, Number)):
        assert isinstance(batch, Ragged)
        dtype = kind.dtype if isinstance(kind, Array) else kind.item.dtype
        rows = [sample.numpy() if isinstance(sample, torch.Tensor) else np.array(sample, dtype) for sample in samples]
        assert_same(list(batch), [torch.from_numpy(row) for row in rows])
    else:
        assert_same(batch, as_tensors(samples))


@pytest.mark.slow
@settings(max_examples=400)
@given(datasets(), st.sampled_from([1, 100, 10**6]), st.integers(1, 5), st.sampled_from(["mmap", "pread"]))
def test_declared_schemas_round_trip(case, chunk_bytes, batch_size, access):
    kind, samples = case
    with tempfile.TemporaryDirectory() as folder:
        dataset = type(write(folder, samples, schema=kind, chunk_bytes=chunk_bytes))(folder, access=access)
        samples = plain(samples)
        assert dataset.schema == kind
        assert_same(list(dataset), samples)
        batches = list(Loader(dataset, batch_size, device="cpu"))
        for start, batch in zip(range(0, len(samples), batch_size), batches, strict=True):
            check_batch(batch, kind, samples[start : start + batch_size])
        tables = [pa.ipc.open_file(path).read_all() for path in chunk_files(folder)]
        for table in tables:
            table.validate(full=True)
        assert sum(table.num_rows for table in tables) == len(samples)


@pytest.mark.slow
@settings(max_examples=400)
@given(datasets(), st.sampled_from([1, 100, 10**6]), st.randoms(use_true_random=False))
def test_inferred_schemas_round_trip_and_ignore_order(case, chunk_bytes, random):
    _, samples = case
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        dataset = write(folder, samples, chunk_bytes=chunk_bytes)
        assert write(other, random.sample(samples, len(samples))).schema == dataset.schema
        assert_same(without_empty_arrays(list(dataset)), without_empty_arrays(plain(samples)))
        check_batch(next(iter(Loader(dataset, len(samples), device="cpu"))), dataset.schema.root, list(dataset))
        schemas = [pa.ipc.open_file(path).schema for path in chunk_files(folder)]
        assert all(schema.equals(schemas[0], check_metadata=True) for schema in schemas)


def without_empty_arrays(value):
    """An array of shape (0,) takes on the shape of its field's other arrays."""
    if isinstance(value, dict):
        return {key: without_empty_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_empty_arrays, value))
    return value.reshape(0) if getattr(value, "shape", ())[:1] == (0,) else value


def test_an_empty_tensor_fits_an_inferred_matrix(tmp_path):
    dataset = write(tmp_path, [torch.ones(1, 2), torch.ones(2, 3), torch.ones(0)])
    assert [tuple(sample.shape) for sample in dataset] == [(1, 2), (2, 3), (0, 0)]
