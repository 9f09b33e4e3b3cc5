import numpy as np
import pyarrow.compute as pc
import pytest

from pyloader import CorruptDataError, Loader, concat, mix, pack, save, weighted
from pyloader.datasets.native import impl_of

from support import check_records, ids_of, record


def downloaded(s3):
    names = [name for name, _ in s3.proxy.downloads()]
    s3.proxy.requests.clear()
    return sorted(names)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "order": "windowed"}])
def test_a_view_downloads_only_its_chunks_once(s3, forty_chunks, tmp_path, options):
    rows = [3999, 5, 2000, 6, 3998, 2001]
    for number, (make, ids) in enumerate(
        [
            (lambda whole: whole.select(rows), rows),
            (lambda whole: whole.select(range(950, 1300)).split([1])[0], range(950, 1300)),
            (lambda whole: weighted(whole, np.isin(np.arange(4000), rows), length=6), rows),
            (lambda whole: mix([concat([whole.select([7]), whole.select([3000])]), whole.select([8])]), [7, 3000, 8]),
        ]
    ):
        whole = s3.open(forty_chunks, cache_dir=tmp_path / str(number))
        batches = Loader(make(whole), 16, device="cpu", **options)
        assert sorted(i for batch in batches for i in check_records(batch)) == sorted(ids)
        chunks = whole._provider.manifest.chunks
        needed = np.unique(np.searchsorted(np.cumsum([chunk.rows for chunk in chunks]), ids, "right"))
        assert downloaded(s3) == sorted(chunks[number].name for number in needed)


def test_a_concat_larger_than_the_cache(s3, forty_chunks, tmp_path):
    urls = [
        save(
            s3.open(forty_chunks).select(range(n, 1000, 5)), s3.new_url(), chunk_bytes=3000, storage_options=s3.direct
        )._provider.name
        for n in range(5)
    ]
    joined = concat([s3.open(url, cache_dir=tmp_path / "small", cache_bytes=80_000) for url in urls])
    downloaded(s3)
    batches = Loader(joined, 16, shuffle=True, lanes=2, device="cpu")
    assert sorted(i for batch in batches for i in check_records(batch)) == list(range(1000))
    assert len(downloaded(s3)) <= impl_of(joined).traits.chunks + 2 and len(impl_of(joined).windows()) == 1


def test_ranks_share_out_the_chunks_of_a_shuffled_selection(s3, forty_chunks, tmp_path):
    rows, seen = np.random.default_rng(0).permutation(4000)[:3000], []
    for rank in range(4):
        whole = s3.open(forty_chunks, cache_dir=tmp_path / str(rank))
        seen += ids_of(
            Loader(whole.select(rows), 16, shuffle=True, order="windowed", rank=rank, world_size=4, device="cpu")
        )
    assert sorted(seen) == sorted(rows) and len(downloaded(s3)) < 1.2 * len(whole._provider.chunk_rows)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_columns_are_read_in_ranges(s3, compression):
    random = np.random.default_rng(0)
    rows = ({"tokens": random.integers(0, 2**62, 4000 + i), "label": i % 4} for i in range(300))
    dataset = s3.open(url := s3.write(rows, chunk_bytes="4MB", compression=compression))
    view = dataset.filter(pc.field("label") == 1)
    assert view.lengths("tokens").tolist() == list(range(4001, 4300, 4)) and len(pack(view, "tokens", 100)) == 3111
    assert sum(size for _, size in s3.proxy.downloads()) < sum(s3.sizes(url).values()) / 8
    s3.proxy.spoil(dataset._provider.manifest.chunks[0].name, [None, "flip"])
    assert dataset.column("label").tolist() == [0, 1, 2, 3] * 75
    s3.fs.delete_file(f"{url.removeprefix('s3://')}/{dataset._provider.manifest.chunks[1].name}")
    with pytest.raises(CorruptDataError, match="is missing"):
        dataset.column("label")


def test_save_from_one_url_to_another(s3, forty_chunks):
    view = s3.open(forty_chunks).select(range(500))
    saved = save(view, s3.new_url(), shuffle=True, storage_options=s3.direct)
    assert (
        sorted(ids := saved.column("id").tolist()) == list(range(500)) != ids
        and saved[0]["name"] == record(ids[0])["name"]
    )
