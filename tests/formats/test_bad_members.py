"""A member of a tar that cannot be decoded spoils no other field, and a changed tar is not read by its old index."""

import functools
import gzip
import pickle

import pytest
from image_trees import own_cache, scans  # noqa: F401
from mock_stores import Store
from shards import picture, plain, shards, write_tar

from pyloader import CorruptDataError, Dataset, Loader, SchemaError, UsageError
from pyloader.cli import main
from pyloader.transforms import CenterCrop


def served(folder):
    return Store({path.name: path.read_bytes() for path in folder.iterdir()}).running()


def test_a_caption_that_is_not_utf_8_is_a_bad_sample_if_it_is_read(tmp_path):
    captions = {"0.txt": "\ufeffMé".encode(), "1.txt": "café".encode("latin-1"), "3.txt.gz": gzip.compress(b"zipped")}
    members = {f"{n}.png": picture(n) for n in range(4)} | captions
    write_tar(path := tmp_path / "a.tar", dict(sorted(members.items())))
    dataset = Dataset(path, merge={"txt": ["txt", "txt.gz"]})
    assert [dataset[n]["txt"] for n in (0, 2, 3)] == ["Mé", None, "zipped"]
    with pytest.raises(CorruptDataError, match=r"a\.tar, member '1\.txt' is not UTF-8"):
        dataset[1]
    options = {"transforms": {"png": CenterCrop(4)}, "on_error": "skip", "mask_key": "real", "device": "cpu"}
    for columns, sound in [(None, [True, False, True, True]), (["png"], [True] * 4)]:
        (batch,) = Loader(dataset, 4, columns=columns, **options)
        assert batch["real"].tolist() == sound
    assert len(list(Dataset(path, columns=["png"]))) == 4


@pytest.mark.parametrize(
    "field, good, bad",
    [("cls", b"1", b"cat"), ("json", b"{}", b"{"), ("npy", None, b"no array"), ("pkl", None, pickle.dumps(1))],
)
def test_another_member_that_cannot_be_decoded_is_an_error_only_for_its_field(tmp_path, scans, field, good, bad):  # noqa: F811
    members = {"0.left.png": picture(0), f"0.{field}": good or bad, "1.left.png": picture(1), f"1.{field}": bad}
    write_tar(path := tmp_path / "a.tar", members)
    write_tar(tmp_path / "b.tar", {name: content for name, content in members.items() if "png" in name})
    expected = plain(Dataset(tmp_path / "b.tar", columns=["left.png"]))
    assert plain(pickle.loads(pickle.dumps(Dataset(path, columns=["left.png"])))) == expected
    scans.clear()
    assert plain(Dataset(path, columns=["left.png"])) == expected and not scans
    for columns in (None, [field]):
        with pytest.raises((CorruptDataError, SchemaError), match=rf"a\.tar, member '.\.{field}'.*in columns"):
            Dataset(path, columns=columns)


def test_the_first_bad_tar_is_named_whichever_thread_is_quickest(tmp_path):
    source = shards(tmp_path / "shards", 9, 40, members=lambda n: [("cls", b"1")])
    (source / "003.tar").write_bytes((source / "003.tar").read_bytes()[:30_000])
    (source / "004.tar").write_bytes(gzip.compress(b""))
    with pytest.raises(CorruptDataError, match=r"003\.tar cannot be read"):
        Dataset(source)
    (source / "003.tar").unlink()
    with pytest.raises(UsageError, match=r"004\.tar is compressed"):
        Dataset(source)


@pytest.mark.parametrize("was_read_before", [False, True])
def test_a_tar_that_was_relabelled_after_its_index_was_uploaded(tmp_path, monkeypatch, was_read_before):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = shards(tmp_path / "shards", 2, 3, label=lambda n: 1)
    assert main(["index", str(source)]) == 0
    with served(source) as store:
        opened = functools.partial(Dataset, f"{store.url}/{{000..001}}.tar", storage_options={"attempts": 1})
        assert not was_read_before or opened().column("cls").tolist() == [1] * 6
        store.commits[-1]["001.tar"] = (shards(source, 2, 3, label=lambda n: 2) / "001.tar").read_bytes()
        for read in (
            lambda: opened().column("cls"),
            lambda: list(opened(columns=["cls"])),
            lambda: list(Loader(opened(), 6, columns=["cls"], device="cpu")),
        ):
            with pytest.raises(CorruptDataError, match=r"001\.tar has changed since it was indexed"):
                read()
