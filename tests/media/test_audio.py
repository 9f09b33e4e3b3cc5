"""Sound: it equals soundfile's with soxr, and a part equals that slice of the whole."""

import sys

import numpy as np
import pytest
import torch

from pyloader import Audio, Budget, BuildError, CorruptDataError, Dataset, Loader, Ragged, TransformError, UsageError
from pyloader import transforms as T
from pyloader._util import native

from pictures import first_batch, places
from recordings import audio, decoded, ffmpeg, table_of, waves

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")

# A file's name, its options, its rate and its channels.
FILES = {
    "16 bits.wav": ("", 44100, 2),
    "8 bits.wav": ("-c:a pcm_u8", 8000, 1),
    "24 bits.wav": ("-c:a pcm_s24le", 48000, 6),
    "floats.wav": ("-c:a pcm_f32le", 16000, 1),
    "mu-law.wav": ("-c:a pcm_mulaw", 8000, 1),
    "large.wav": ("-rf64 always", 22050, 2),
    "odd rate.wav": ("", 11127, 1),
    "16 bits.flac": ("-sample_fmt s16", 44100, 2),
    "24 bits.flac": ("", 96000, 1),
    "constant.mp3": ("-b:a 128k", 44100, 2),
    "variable.mp3": ("-q:a 7", 32000, 1),
    "poor.mp3": ("-b:a 8k", 24000, 2),
    "vorbis.ogg": ("-c:a libvorbis", 44100, 2),
    "speech.opus": ("-b:a 16k -application voip", 48000, 1),
    "music.opus": ("", 48000, 2),
}
# soundfile reads none of these.
OTHERS = {"aac.m4a": "", "alac.m4a": "-c:a alac", "vorbis.webm": "-c:a libvorbis", "pcm.mkv": "-c:a pcm_s16le"}


def make(folder, name, seconds=3.01):
    options, rate, channels = FILES.get(name) or (OTHERS[name], 44100, 2)
    return audio(folder / name, options, seconds=seconds, rate=rate, channels=channels)


def assert_close(ours, theirs, within):
    assert tuple(ours.shape) == tuple(theirs.shape) and np.abs(np.asarray(ours) - np.asarray(theirs)).max() <= within


@pytest.mark.parametrize("name", FILES)
def test_it_equals_soundfile_with_soxr(tmp_path, name):
    theirs, rate = soundfile.read(path := make(tmp_path, name), dtype="float32", always_2d=True)
    assert len(theirs) == round(3.01 * rate)
    assert_close(decoded(path, T.DecodeAudio(rate, mono=False))[0], theirs.T, 1e-3)
    assert_close(decoded(path, T.DecodeAudio(16_000))[0], soxr.resample(theirs.mean(1), rate, 16_000), 1e-3)


@pytest.mark.parametrize("name", [*FILES, *OTHERS])
def test_a_part_is_that_slice_of_the_whole(tmp_path, name):
    path = make(tmp_path, name)
    for rate, mono, within in [(16_000, True, 1e-5), (FILES.get(name, (0, 44100))[1], False, 0)]:
        (whole,) = decoded(path, decode := T.DecodeAudio(rate, mono))
        for size in (300, whole.shape[-1] - 5):
            draws = 30 if size == 300 else 2
            ours = decoded(path, [decode, T.RandomPatch(size)], draws)
            assert_close(ours, first_batch([{"x": whole}] * draws, {"x": T.RandomPatch(size)})["x"], within)
    (whole,) = decoded(path, decode := T.DecodeAudio(48_000))
    assert_close(decoded(path, [decode, T.Truncate(999)])[0], whole[:999], 1e-5)
    assert_close(decoded(path, [decode, T.Truncate(999, keep="last")])[0], whole[-999:], 1e-5)


@pytest.mark.parametrize("name", ["sound.m4a", "video.mp4", "video.mkv", "video.avi"])
def test_it_equals_the_ffmpeg_program(tmp_path, name):
    pictures = "-f lavfi -i testsrc=size=32x32:d=1" * name.startswith("video")
    path = audio(tmp_path / name, pictures, seconds=1, channels=1)
    theirs = np.frombuffer(ffmpeg("-i", path, "-f f32le -"), np.float32)
    (ours,) = decoded(path, T.DecodeAudio(44100))
    assert 44100 <= len(ours) <= len(theirs) + 1024
    assert_close(ours[:44100], theirs[:44100], 1e-4)


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_a_file_from_a_pipe_has_no_length_in_its_header(format):
    data = audio("-", f"-f {format}", rate=16_000, channels=1)
    expected = waves(3, 16_000, 1)[:, 0]
    assert_close(decoded(data, T.DecodeAudio(16_000))[0], expected, 1e-4)
    assert_close(decoded(data, [T.DecodeAudio(16_000), T.Truncate(99, "last")])[0], expected[-99:], 1e-4)
    with pytest.raises(UsageError, match="its size is 3,"):
        Loader(table_of(data), Budget("x", 2.5), transforms={"x": T.DecodeAudio(8000)})


@pytest.mark.parametrize("name", ["16 bits.wav", "16 bits.flac", "constant.mp3", "vorbis.ogg", "music.opus", "aac.m4a"])
def test_a_cut_file_is_a_bad_sample(tmp_path, name):
    data = (path := make(tmp_path, name)).read_bytes()
    for share in (0.001, 0.5, 0.9):
        path.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(CorruptDataError, match=name):
            first_batch(Dataset(tmp_path, files={"x": "{key}" + path.suffix}), {"x": T.DecodeAudio(16_000)})


@pytest.mark.parametrize("name", ["16 bits.flac", "vorbis.ogg", "music.opus"])
def test_damage_under_a_checksum_is_found(tmp_path, name):
    data = bytearray(make(tmp_path, name).read_bytes())
    data[len(data) // 2] ^= 4
    with pytest.raises(CorruptDataError, match=r"damaged|lacks a part"):
        decoded(bytes(data), T.DecodeAudio(16_000))


def test_a_sound_that_is_too_long_is_refused_but_gives_parts():
    data = bytearray(audio("-", "-f wav", seconds=40, rate=8000, channels=1))
    data[24:32] = np.array([8, 16], "<u4").tobytes()  # Eight samples a second.
    with pytest.raises(CorruptDataError, match="1000-fold"):
        decoded(bytes(data), T.DecodeAudio(16_000))
    with pytest.raises(CorruptDataError, match="40000 s is past the limit of 33554 s"):
        decoded(bytes(data), T.DecodeAudio(8000))
    assert decoded(bytes(data), [T.DecodeAudio(100), T.RandomPatch(50)]).shape == (1, 50)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("clips"), ["16 bits.wav", "16 bits.flac", "constant.mp3", "music.opus"]
    return [make(folder, name, seconds) for seconds, name in enumerate(names, 1)]


def test_what_a_batch_is(mixed):
    table, lengths = table_of(*mixed), [8000, 16_000, 24_000, 32_000]
    ragged = first_batch(table, {"x": T.DecodeAudio(8000)})["x"]
    assert isinstance(ragged, Ragged) and [len(row) for row in ragged] == lengths
    steps = {"x": [T.DecodeAudio(8000, mono=False), T.Cast(torch.float16), T.Pad(0, size_key="samples")]}
    assert set(places(table, steps)) == {"native"}
    as_hugging_face = Dataset(table).map(lambda row: {"x": {"bytes": row["x"], "path": None}})
    for source in (table, [{"x": path} for path in mixed], as_hugging_face):
        assert list(map(len, first_batch(source, {"x": T.DecodeAudio(8000)})["x"])) == lengths
        batch = first_batch(source, steps)
        assert batch["x"].shape == (4, 2, 32_000) and batch["samples"].tolist() == lengths
        assert_close(batch["x"][1, :, :16_000].float().mean(0), ragged[1], 1e-3)
    with pytest.raises(TransformError, match=r"sample 0.*too small"):
        first_batch(table, {"x": [T.DecodeAudio(8000), T.RandomPatch(9000)]})
    with pytest.raises(UsageError, match="would cut the channels"):
        Loader(table, 1, transforms={"x": [T.DecodeAudio(8000, mono=False), T.Truncate(5)]})
    with pytest.raises(UsageError, match="start the transforms of 'x' with DecodeAudio"):
        Loader(Dataset(table, types={"x": Audio()}), 1, transforms={"x": T.Pad(0)})


def test_a_budget_counts_seconds(mixed):
    def batches(table, total, *steps, **options):
        loader = Loader(
            table, Budget("x", total), transforms={"x": [T.DecodeAudio(8000), *steps]}, index_key="n", **options
        )
        return sorted(sorted(batch["n"].tolist()) for batch in loader)

    table = table_of(*mixed)
    assert batches(table, 4.1) == batches(table, 4.1, abs, T.Pad(0)) == [[0, 1], [2], [3]]
    assert batches(table, 4.1, T.Truncate(8000)) == [[0, 1, 2, 3]]
    assert len(batches(table, 4.1, T.Truncate(8000), T.Pad(0, length=16_000))) == 2
    with pytest.raises(CorruptDataError, match="sample 1"):
        batches(table_of(mixed[0], b"no sound at all"), 4.1)
    assert batches(table_of(mixed[0], b"no sound at all"), 4.1, on_error="skip") == [[0, 0]]


def test_without_ffmpeg_a_step_says_what_to_install(monkeypatch):
    monkeypatch.setattr(native, "ffmpeg", native.ffmpeg.__wrapped__)
    monkeypatch.setitem(sys.modules, "pyloader._ffmpeg", None)
    monkeypatch.setenv("CPPFLAGS", "-include libavformat/absent.h")
    with pytest.raises(BuildError, match=r"absent\.h.*apt install.*libavformat-dev"):
        Loader(table_of(b"sound"), 1, transforms={"x": T.DecodeAudio(8000)})
    assert first_batch(Dataset(table_of(b"sound"), types={"x": Audio()}), None)["x"] == [b"sound"]


@pytest.mark.parametrize("name", ["16 bits.flac", "constant.mp3"])
def test_tags_at_the_end_are_no_sound(tmp_path, name):
    data, cover = make(tmp_path, name, 1).read_bytes(), np.random.default_rng(0).bytes(20_000)
    ape = cover + b"APETAGEX" + np.array([2000, len(cover) + 32, 1, 0, 0, 0], "<u4").tobytes()
    (plain,) = decoded(data, T.DecodeAudio(8000))
    for tags in (b"TAG" + bytes(125), ape, ape + b"TAG" + bytes(125)):
        assert torch.equal(decoded(data + tags, T.DecodeAudio(8000))[0], plain)


@pytest.mark.parametrize("name", ["constant.mp3", "vorbis.ogg"])
def test_files_that_were_joined(tmp_path, name):
    data = make(tmp_path, name, 1).read_bytes() + make(tmp_path, name, 0.5).read_bytes()
    (whole,) = decoded(data, decode := T.DecodeAudio(44100))
    assert 1.5 <= len(whole) / 44100 < 1.6
    with pytest.raises(UsageError, match="over the budget"):
        Loader(table_of(data), Budget("x", 1.4), transforms={"x": decode})
    expected = first_batch([{"x": whole}] * 100, {"x": T.RandomPatch(500)})["x"]
    assert torch.equal(decoded(data, [decode, T.RandomPatch(500)], 100), expected)


def test_a_wav_whose_size_counts_its_header(tmp_path):
    data = bytearray(make(tmp_path, "16 bits.wav", 1).read_bytes())
    at = data.index(b"data") + 4
    data[at : at + 4] = len(data).to_bytes(4, "little")
    assert len(decoded(bytes(data), T.DecodeAudio(44100))[0]) == 44100


@pytest.mark.parametrize("length", [300, 8000, 12_345, 16_000, 27_824, 50_001, 160_000])
def test_vorbis_of_any_length_ends_where_it_was_ended(tmp_path, length):
    soundfile.write(path := tmp_path / "a.ogg", 0.3 * np.sin(np.arange(length) * 0.1), 16_000)
    expected, table = soundfile.read(path, dtype="float32")[0], table_of(path)
    for part, kept in (([], expected), ([T.Truncate(100, keep="last")], expected[-100:])):
        found = first_batch(table, {"x": [T.DecodeAudio(16_000), *part]})["x"][0]
        np.testing.assert_allclose(found, kept, atol=1e-5)
    assert len(expected) == length
