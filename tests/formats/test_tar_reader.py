"""`tarfile` is the oracle."""

import io
import random
import shutil
import subprocess
import tarfile

import pytest
from shards import write_tar

from pyloader import CorruptDataError, Dataset
from pyloader.formats import tar_reader
from pyloader.formats.tar_reader import TarReader

from support import unavailable

NAMES = ["a.x", "./b/c.x", "é.x", "\udcff.x", "d" * 98 + "/e.x", "f" * 150 + ".x", "g\n9 size=1\n.x", "ÿ" * 49, "h=i j"]


def random_archive(draw):
    form = draw.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    shared = draw.choice([{}, {"comment": "for all members"}])
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form, pax_headers=shared) as archive:
        for name in draw.choices(NAMES[:5] if form == tarfile.USTAR_FORMAT else NAMES, k=6):
            info = tarfile.TarInfo(name)
            info.type = draw.choice([tarfile.REGTYPE] * 4 + [tarfile.AREGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE])
            info.size, info.mtime = draw.choice([0, 1, 511, 512, 513]) * info.isfile(), draw.choice([1, 1.5])
            info.pax_headers = draw.choice([{}, {}, {"size": str(info.size)}, {"SCHILY.xattr.user.a": "\n"}])
            archive.addfile(info, io.BytesIO(draw.randbytes(info.size)))
    return file.getvalue()


def ours(data):
    return [(name, content, offset) for name, content, _, offset in TarReader(io.BytesIO(data))]


def theirs(data):
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True, encoding="utf-8") as archive:
        return [
            (info.name, archive.extractfile(info).read(), None if info.issparse() else info.offset_data)
            if info.isfile()
            else (info.name, None, None)
            for info in archive
            if not info.isdir()
        ]


def test_archives_of_every_format(monkeypatch):
    monkeypatch.setattr(tar_reader, "_PIECE", 200)
    draw = random.Random(0)
    for _ in range(150):
        data = b"".join(random_archive(draw) for _ in range(draw.choice([1, 2])))
        assert ours(data) == theirs(data)


def test_a_damaged_archive_is_refused_or_read_as_tarfile_does():
    draw, refused = random.Random(1), 0
    for _ in range(400):
        data = bytearray(random_archive(draw))
        data[draw.randrange(8) * 512 + draw.randrange(160)] ^= 1 << draw.randrange(8)
        try:
            found = ours(bytes(data))
        except ValueError:
            refused += 1
        else:
            assert found == theirs(bytes(data))
    assert 100 < refused < 400


def test_an_archive_that_is_cut_before_its_end_marker_is_refused():
    whole = random_archive(random.Random(2))
    for size in range(0, len(whole.rstrip(b"\0")) + 1, 64):
        with pytest.raises(ValueError, match="cut short"):
            ours(whole[:size])


def test_a_false_size_takes_no_memory():
    (info := tarfile.TarInfo("a.x")).size = 2**60
    with pytest.raises(ValueError, match="cut short"):
        list(TarReader(io.BufferedReader(io.BytesIO(info.tobuf() + bytes(1024)))))


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_sparse_members(tmp_path, form):
    if not shutil.which("tar"):
        unavailable("this test needs tar")
    with open(tmp_path / "a.bin", "wb") as file:
        for offset in range(0, 1 << 20, 1 << 17):
            file.seek(offset + 70_000)
            file.write(b"data")
    (tmp_path / "b.bin").write_bytes(b"next")
    data = subprocess.check_output(["tar", "-cS", f"--format={form}", "-f", "-", "a.bin", "b.bin"], cwd=tmp_path)
    assert ours(data) == theirs(data) and ours(data)[0][1] == (tmp_path / "a.bin").read_bytes()


@pytest.mark.parametrize("flag", ["--label=backup v1.0", "--listed-incremental=snapshot"])
def test_gnu_labels_and_incremental_archives(tmp_path, flag):
    if not shutil.which("tar"):
        unavailable("tar is not installed")
    (tmp_path / "set.v1").mkdir()
    (tmp_path / "set.v1/a.txt").write_text("a")
    subprocess.run(["tar", "--format=gnu", flag, "-cf", "a.tar", "set.v1"], cwd=tmp_path, check=True)
    assert [member[:2] for member in ours((tmp_path / "a.tar").read_bytes())] == [("set.v1/a.txt", b"a")]


def numbered_archive(count):
    """Each member takes four blocks."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(count):
            (info := tarfile.TarInfo(f"{number}.x")).size = 1500
            archive.addfile(info, io.BytesIO(b"x" * 1500))
    return file.getvalue()


@pytest.mark.parametrize("first, end", [(0, 4), (4, 8), (8, 16), (8, 48), (8, 9), (8, 10), (96, 128), (0, 140)])
def test_zeros_in_place_of_members_are_refused(first, end):
    data = bytearray(numbered_archive(32))
    data[first * 512 : end * 512] = bytes((end - first) * 512)
    with pytest.raises(ValueError, match="members may be lost"):
        ours(bytes(data))


def test_a_zeroed_member_as_long_as_an_end_marker_is_refused_with_a_way_out(tmp_path):
    if not shutil.which("tar"):
        unavailable("this test needs tar")
    write_tar(path := tmp_path / "a.tar", {f"{number}.cls": b"%d" % number for number in range(5)})
    path.write_bytes(path.read_bytes()[:1024] + bytes(1024) + path.read_bytes()[2048:])
    with pytest.raises(CorruptDataError, match=r"a\.tar .* before byte 2048 or 10240 .* tar --ignore-zeros -xf"):
        Dataset(path)
    mending = "mkdir all && tar --ignore-zeros -xf a.tar -C all && tar --sort=name -cf b.tar all"
    subprocess.run(mending, shell=True, cwd=tmp_path, check=True)
    assert Dataset(tmp_path / "b.tar").column("cls").tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize("record", [1, 20, 128])
def test_joined_archives_of_any_length_and_the_usual_records(tmp_path, record):
    if not shutil.which("tar"):
        unavailable("this test needs tar")
    data = b""
    for blocks in range(22):
        (tmp_path / "a.x").write_bytes(b"x" * 512 * blocks)
        data += subprocess.check_output(["tar", "-c", f"-b{record}", "-f", "-", "a.x"], cwd=tmp_path)
    assert ours(data) == theirs(data) and len(ours(data)) == 22


@pytest.mark.parametrize("change", ["-Af a.tar b.tar", "-rf a.tar b.x", "--delete -f a.tar b.x"])
def test_archives_that_tar_has_changed(tmp_path, change):
    if not shutil.which("tar"):
        unavailable("this test needs tar")
    (tmp_path / "a.x").write_bytes(b"a")
    for blocks in range(20):
        (tmp_path / "b.x").write_bytes(b"b" * 512 * blocks)
        script = f"tar -cf a.tar a.x b.x && tar -cf b.tar b.x && tar {change}"
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
        data = (tmp_path / "a.tar").read_bytes()
        assert ours(data) == theirs(data) != []
