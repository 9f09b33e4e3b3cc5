import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyloader import Loader


@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary()])
def test_long_values_that_repeat_take_the_memory_that_the_footer_says(tmp_path, kind, compression):
    prompts = pa.array([f"{n:08}" * 1000 for n in range(20)], kind)
    table = pa.table({"id": range(2000), "prompt": prompts.take([n % 20 for n in range(2000)])})
    pq.write_table(table, tmp_path / "a.parquet", compression=compression)
    before, loader = pa.total_allocated_bytes(), Loader(tmp_path / "a.parquet", 50, shuffle=True)
    for batch in loader:
        assert batch["prompt"] == [prompts[n % 20].as_py() for n in batch["id"].tolist()]
    assert pa.total_allocated_bytes() - before < table.nbytes / 4
