"""The commands, on video and audio."""

import shutil
import tarfile

import numpy as np
import PIL.Image
import pytest
from image_trees import own_cache  # noqa: F401

from pyloader import BuildError
from pyloader._util import native
from pyloader.cli import main, verify

import recordings


@pytest.fixture
def sources(tmp_path):
    """The arguments that open two videos: as a folder, a tar, a manifest, and files of no known name."""
    (folder := tmp_path / "videos").mkdir()
    shutil.copy(recordings.video(folder / "0.mp4"), folder / "1.mp4")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in ("0.mp4", "1.mp4"):
            tar.add(folder / name, name)
            shutil.copy(folder / name, tmp_path / f"{name}.raw")
    (rows := tmp_path / "rows.csv").write_text("path\n0.mp4\n1.mp4\n")
    declared = [rows, "--files", "x={path}.raw", "--types", "x=video"]
    return [list(map(str, one)) for one in ([folder], [tar.name], [rows, "--files", "x=videos/{path}"], declared)]


def test_a_sheet_has_a_row_for_each_clip(tmp_path, sources):
    sheet = str(tmp_path / "sheet.png")
    for source in sources:
        assert main(["inspect", *source, "--sheet", sheet]) == 0
        pixels = np.asarray(PIL.Image.open(sheet))
        assert pixels.shape[:2] == (2 * 178 + 4, 8 * 164 + 4)
        assert (pixels[4:164] == pixels[182:342]).all() and (pixels[4:164, 4:164] != pixels[4:164, 168:328]).any()
    assert main(["inspect", *sources[0], "--sheet", sheet, "--transforms", "RandomClip(3), CenterCrop(8)"]) == 0
    assert PIL.Image.open(sheet).width == 3 * 164 + 4


def test_verify_decodes_them(tmp_path, sources, capsys):
    (sounds := tmp_path / "sounds").mkdir()
    shutil.copy(recordings.audio(sounds / "0.flac"), sounds / "1.flac")
    for source, file in ((sources[2], tmp_path / "videos" / "1.mp4"), ([str(sounds)], sounds / "0.flac")):
        assert main(["verify", *source, "--decode"]) == 0
        file.write_bytes(file.read_bytes()[:-2000])
        assert (main(["verify", *source]), main(["verify", *source, "--decode"])) == (0, 1)
        assert file.name in capsys.readouterr().out


def test_without_ffmpeg(tmp_path, monkeypatch, capsys):
    def missing():
        raise BuildError("install FFmpeg")

    for module in (native, verify):
        monkeypatch.setattr(module, "ffmpeg", missing)
    (folder := tmp_path / "videos").mkdir()
    (folder / "0.mp4").write_text("a video")
    assert main(["verify", str(folder), "--decode"]) == 0
    assert "not decoded: video. install FFmpeg" in capsys.readouterr().out
    assert main(["inspect", str(folder), "--sheet", str(tmp_path / "sheet.png")]) != 0
    said = capsys.readouterr()
    assert "sample 0" in said.out and "install FFmpeg" in said.err
