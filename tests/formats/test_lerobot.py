"""LeRobot folders give the samples that LeRobot gives. `lerobot/regenerate.py` wrote the folders and the records."""

import io
import json
import pickle
import shutil

import fsspec
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

import pyloader
from pyloader import CorruptDataError, Dataset, Image, Loader, UsageError
from pyloader import transforms as T
from pyloader._util import native
from pyloader.cli import main
from pyloader.media import pillow_decoder

from recordings import need_ffmpeg
from support import TESTS

HERE = TESTS / "formats" / "lerobot"
TOP, WRIST, STILL = "observation.images.top", "observation.images.wrist", "observation.images.still"
EPISODES, DATA = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"


@pytest.fixture(autouse=True)
def _with_ffmpeg():
    need_ffmpeg()


@pytest.fixture
def v3(tmp_path):
    return shutil.copytree(HERE / "v3.0", tmp_path / "v3")


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(HERE / "v2.1", tmp_path / "v2")


def whole(dataset, **options):
    return next(iter(Loader(dataset, len(dataset), device="cpu", **options)))


def numbers_of(images):
    """The rows that these pictures were made for, as their bars spell them."""
    bits = images[:, 0].float().unflatten(-1, (8, -1)).mean((1, 3)) > 128
    return ((bits * 2 ** torch.arange(8)).sum(1) - 1).tolist()


def edit_table(path, column, change):
    table = pq.read_table(path)
    values = pa.array(change(table[column].to_numpy().copy()), table[column].type)
    pq.write_table(table.set_column(table.column_names.index(column), column, values), path)


def edit_info(folder, change):
    change(info := json.loads((folder / "meta/info.json").read_text()))
    (folder / "meta/info.json").write_text(json.dumps(info))


def assert_as_recorded(frames, version, part):
    recorded = np.load(HERE / f"{version}.npz")
    batch = whole(pyloader.windows(frames, json.loads(str(recorded["offsets"])), by="episode_index", edges="repeat"))
    assert {f"{part}/{name}" for name in batch} == {name for name in recorded if name.startswith(part)}
    for name, found in batch.items():
        expected = recorded[f"{part}/{name}"]
        if name in (TOP, WRIST, STILL):
            bars = found.float().unflatten(-1, (8, -1)).mean((-3, -1)).numpy()
            assert found.dtype == torch.uint8 and bars.shape == expected.shape and abs(bars - expected).max() < 3
        else:
            assert np.array_equal(found, expected) and np.asarray(found).dtype == expected.dtype, name


@pytest.mark.parametrize("version, subset", [("v3.0", [1, 3, 4]), ("v2.1", [0, 1])])
def test_windows_are_lerobots_samples(version, subset, monkeypatch):
    monkeypatch.setattr(pillow_decoder, "decode_with_pillow", lambda *_: pytest.fail("Pillow was called"))
    frames = Dataset(HERE / version)
    assert frames.schema[TOP] == Image((96, 64), "RGB") and frames.metadata["fps"] == 30
    assert_as_recorded(frames, version, "all")
    assert_as_recorded(frames.filter(pc.field("episode_index").isin(subset)), version, "subset")


def test_the_fixture_has_several_files_of_each_kind():
    assert all(len(list((HERE / "v3.0" / kind).glob("*/*"))) > 1 for kind in ("data", f"videos/{TOP}"))


def test_a_camera_is_an_image_everywhere(tmp_path, capsys):
    frames = pickle.loads(pickle.dumps(Dataset(HERE / "v3.0")))
    batch, row = whole(frames), frames[20]
    assert row["task"] == "Öffne die Tür" and np.array_equal(row[WRIST], batch[WRIST][20].permute(1, 2, 0))
    assert frames.filter(pc.field("task") == row["task"]).indices.tolist() == [6, *range(7, 11), *range(17, 26), 32, 33]
    pyloader.save(frames.select([30, 3]), tmp_path / "saved")
    assert numbers_of(whole(Dataset(tmp_path / "saved"))[TOP]) == [30, 3]
    by_path = next(iter(Loader(HERE / "v3.0", 34, columns=[TOP], transforms={TOP: T.Resize((8, 16))})))
    assert list(by_path) == [TOP] and numbers_of(by_path[TOP]) == list(range(34))
    assert main(["inspect", str(HERE / "v3.0")]) == 0 and "lerobot" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_ppm_files_decode_as_in_pillow(mode):
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7, 3), "uint8"))
    image.save(file := io.BytesIO(), "PPM")
    plain = file.getvalue()
    files = [plain, plain.replace(b"P6\n", b"P6\n# A comment\n", 1), plain[:-1]]
    dataset = Dataset(pa.table({"image": files}), types={"image": Image()})
    for found in whole(dataset.select([0, 1]), transforms={"image": T.Decode(mode)})["image"]:
        assert np.array_equal(found.permute(1, 2, 0).squeeze(2), image.convert(mode))
    with pytest.raises(CorruptDataError):
        whole(dataset, transforms={"image": T.Decode(mode)})


@pytest.mark.parametrize("error", [-0.002, 0.002])
def test_starts_may_be_a_little_off(v3, error):
    for side in ("from", "to"):
        edit_table(v3 / EPISODES, f"videos/{TOP}/{side}_timestamp", lambda times: times + error)
    assert numbers_of(whole(Dataset(v3))[TOP]) == list(range(34))


@pytest.mark.parametrize("time", [0.5 / 30, 7 / 30, -1 / 30, 100, np.nan])
def test_a_frame_that_is_not_at_its_time_is_a_bad_sample(v3, time):
    """The next episode's first frame is at 7 / 30 s."""
    edit_table(v3 / DATA, "timestamp", lambda times: np.where(np.arange(len(times)) == 2, time, times))
    for read in (whole, lambda frames: frames[2]):
        with pytest.raises(CorruptDataError, match=r"chunk-000/file-000\.mp4.* no frame of episode 0"):
            read(Dataset(v3))
    batch = whole(Dataset(v3), on_error="skip")
    assert numbers_of(batch[TOP]) == batch["index"].tolist() and 2 not in batch["index"]


def test_a_short_or_damaged_video_is_named(v2):
    videos = v2 / "videos/chunk-000" / TOP
    shutil.copy(videos / "episode_000001.mp4", videos / "episode_000000.mp4")
    (videos / "episode_000002.mp4").write_bytes(b"no video")
    for row, message in [(4, r"episode_000000\.mp4.* no frame"), (11, r"episode_000002\.mp4 cannot be read")]:
        with pytest.raises(CorruptDataError, match=message):
            whole(Dataset(v2).select([row]))
    edit_info(v2, lambda info: info["features"][TOP]["info"].update({"video.width": 64}))
    with pytest.raises(CorruptDataError, match=r"episode_000001\.mp4.* 96 x 64 pixels"):
        Dataset(v2)[7]


def test_episodes_that_were_not_downloaded_are_left_out(v2):
    (v2 / "data/chunk-000/episode_000001.parquet").unlink()
    (v2 / "videos/chunk-000" / TOP / "episode_000001.mp4").unlink()
    with pytest.warns(UserWarning, match=r"only 2 of 3 episodes .*episode_000001\.parquet is missing"):
        batch = whole(Dataset(v2))
    assert numbers_of(batch[TOP]) == numbers_of(batch[STILL]) == batch["index"].tolist() == [*range(7), *range(11, 16)]


def test_missing_videos_are_reported_with_the_filter_that_works(v3):
    (v3 / "videos" / TOP / "chunk-000/file-000.mp4").unlink()
    with pytest.warns(UserWarning, match=r"file-000\.mp4 is missing") as caught:
        frames = Dataset(v3)
    with pytest.raises(CorruptDataError, match=r"file-000\.mp4"):
        frames[0]
    rest = whole(eval("frames" + str(caught[0].message).partition("with ")[2]))
    assert numbers_of(rest[TOP]) == rest["index"].tolist() == list(range(11, 34))


@pytest.mark.parametrize(
    "file, column, change, message",
    [
        (EPISODES, "length", lambda old: old + (old == 4), r"data/.*\.parquet: episode 1 has 4 rows.* length of 5"),
        (EPISODES, "episode_index", lambda old: old // 2, r"meta/episodes.*episode 0 is listed twice"),
        (DATA, "episode_index", lambda old: old + 50 * (old == 0), r"file-000\.parquet has rows of episode 50"),
        (DATA, "task_index", lambda old: old * 0 + 2, r"file-000\.parquet has the task_index 2"),
    ],
)
def test_rows_must_agree_with_the_metadata(v3, file, column, change, message):
    edit_table(v3 / file, column, change)
    with pytest.raises(CorruptDataError, match=message):
        Dataset(v3)


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize("start", ["../v2/", "/", "data/../../"])
def test_paths_stay_inside_the_folder(v2, key, start):
    edit_info(v2, lambda info: info.update({key: start + info[key]}))
    with pytest.raises(CorruptDataError, match=r"info\.json gives the path .* leads out"):
        Dataset(v2)


@pytest.mark.parametrize("change", [{"fps": 0}, {"features": None}, {"video_path": None}, {"data_path": "{a.b}"}])
def test_bad_metadata_is_named(v2, change):
    edit_info(v2, lambda info: info.update(change))
    with pytest.raises(CorruptDataError, match="meta/"):
        Dataset(v2)


def test_other_columns_need_no_ffmpeg_and_no_videos(v3, monkeypatch):
    monkeypatch.setattr(native, "ffmpeg", None)
    shutil.rmtree(v3 / "videos")
    batch = whole(Dataset(v3, columns=["action", "task"]))
    assert list(batch) == ["action", "task"] and batch["task"][0] == "Push the block"
    with pytest.raises(UsageError, match=f"not a field.*{WRIST}"):
        Dataset(v3, columns=["wrist"])


def test_only_a_split_of_all_episodes_is_read(v3):
    assert len(Dataset(v3, split="train")) == 34
    edit_info(v3, lambda info: info.update(splits={"train": "0:4", "test": "4:5"}))
    with pytest.raises(UsageError, match="filter by episode_index"):
        Dataset(v3, split="train")


def test_tables_that_are_named_or_lie_on_top_open_as_tables(v3):
    assert len(plain := Dataset(v3 / "data/*/*.parquet")) == 34 and "task" not in plain[0]
    pq.write_table(pa.table({"x": [1]}), v3 / "own.parquet")
    assert len(Dataset(v3 / "data/chunk-000")) == 26
    with pytest.raises(UsageError, match=r"own\.parquet"):
        Dataset(v3)


def test_a_url_is_refused_with_advice():
    for path in (HERE / "v2.1").rglob("*.*"):
        if path.is_file():
            fsspec.filesystem("memory").pipe(f"/robots/one/{path.relative_to(HERE / 'v2.1')}", path.read_bytes())
    with pytest.raises(UsageError, match="Download it first") as caught:
        Dataset("memory://robots/one")
    assert len(Dataset(str(caught.value).rpartition(" ")[2])) == 16


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    shutil.copytree(HERE / "v3.0", tmp_path / "lerobot" / "aloha")
    monkeypatch.chdir(tmp_path)
    exec((TESTS.parent / "docs" / "windows.md").read_text().split("```py\n")[1].partition("```")[0], names := {})
    assert next(iter(names["loader"]))[TOP].shape == (34, 2, 3, 64, 96)
