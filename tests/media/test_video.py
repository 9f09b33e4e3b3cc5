"""Clips: each frame is that of a straight decode, however the file was made and wherever it lies."""

import io
import json
import os
import struct
import subprocess
import tarfile

import numpy as np
import pytest
import torch

from pyloader import CorruptDataError, Dataset, Loader, TransformError, UsageError, Video
from pyloader import transforms as T

from loops import real, run_ranks
from pictures import first_batch, places
from recordings import decoded, ffmpeg, table_of, video
from support import write

H264 = "-c:v libx264 -g 8 -bf 3 -b_strategy 0 -sc_threshold 0"
OPEN = f"{H264} -x264-params open-gop=1"
HEVC = "-c:v libx265 -preset ultrafast -x265-params log-level=0:keyint=8:min-keyint=8:pools=none"
VP9 = "-c:v libvpx-vp9 -g 8 -deadline realtime -cpu-used 8"
AV1 = "-c:v libaom-av1 -g 16 -cpu-used 8 -lag-in-frames 8"
UNEVEN = r"-vf setpts=N+floor(N/5)*3 -vsync passthrough"

# A file's name, how it is encoded, and how it is then copied into its container.
TRAPS = {
    "b-frames.mp4": H264,
    "b-frames.mkv": H264,
    "b-frames.avi": H264,
    "open groups.mp4": OPEN,
    "open groups.avi": OPEN,
    "fragments.mp4": f"{H264} -movflags frag_keyframe+empty_moov",
    "variable rate.mp4": f"{H264} {UNEVEN}",
    "variable rate.webm": f"{VP9} {UNEVEN}",
    "negative times.mp4": (H264, "-ss 0.2"),
    "leading frames.mkv": (OPEN, "-ss 0.5"),
    "intra refresh.mp4": "-c:v libx264 -g 8 -intra-refresh 1 -bf 0",
    "interlaced.mp4": f"{H264} -flags +ildct+ilme",
    "hevc.mp4": HEVC,
    "hevc.mkv": HEVC,
    "temporal layers.mp4": f"{HEVC}:temporal-layers=1",
    "vp9.mp4": VP9,
    "av1.mp4": AV1,
    "av1.webm": AV1,
    "xvid.avi": "-c:v mpeg4 -vtag xvid -g 8 -bf 2 -q:v 3",
    "mjpeg.avi": "-c:v mjpeg -pix_fmt yuvj422p -q:v 3",
    "coded larger.mp4": f"{H264} -s 70x50",
    "odd.webm": f"{VP9} -s 71x49",
    "odd width.webm": f"{VP9} -s 71x48",
    "full range.mp4": f"{H264} -vf scale=out_range=pc -color_range pc",
    "full range.webm": f"{VP9} -vf scale=out_range=pc -color_range pc",
    "bt709.mp4": f"{H264} -vf scale=out_color_matrix=bt709 -colorspace bt709",
    "10 bits.mp4": f"{H264} -pix_fmt yuv420p10le",
    "444.mkv": f"{H264} -pix_fmt yuv444p",
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return video(tmp_path_factory.mktemp("videos") / "plain.mp4", f"{H264} -movflags faststart")


def straight(path):
    """The frames as the ffmpeg program gives them."""
    stream = ffmpeg("-i", path, "-vsync passthrough -f image2pipe -c:v ppm -pix_fmt rgb24 -")
    width, height = map(int, stream.split(maxsplit=3)[1:3])
    rows = np.frombuffer(stream, np.uint8).reshape(-1, len(f"P6\n{width} {height}\n255\n") + 3 * width * height)
    return torch.tensor(rows[:, -3 * width * height :].reshape(-1, height, width, 3)).permute(0, 3, 1, 2)


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return (ours.float() - theirs.float()).abs().mean()


def numbers(frames, among):
    """The number of the one frame that each is exactly equal to."""
    known = {frame.numpy().tobytes(): number for number, frame in enumerate(among)}
    assert len(known) == len(among)
    return [known[frame.numpy().tobytes()] for frame in frames]


def check_seeks(path):
    theirs = straight(path)
    count = len(theirs)
    (ours,) = decoded(path, T.UniformFrames(count))
    assert distance(ours, theirs) < 3
    assert torch.cdist(ours.flatten(1).float(), theirs.flatten(1).float()).argmin(1).tolist() == list(range(count))
    pairs = {tuple(numbers(clip, ours)) for clip in decoded(path, T.RandomClip(2, stride=3), 8 * count)}
    assert pairs == {(start, start + 3) for start in range(count - 3)}
    for k in (2, 4, 7):
        (spread,) = decoded(path, T.UniformFrames(k))
        assert numbers(spread, ours) == [round(i * (count - 1) / (k - 1)) for i in range(k)]
    return ours


@pytest.mark.parametrize("name", TRAPS)
def test_a_seek_gives_the_frame_of_a_straight_decode(tmp_path, name):
    if isinstance(TRAPS[name], str):
        video(path := tmp_path / name, TRAPS[name])
    else:
        ffmpeg(TRAPS[name][1], "-i", video(tmp_path / "whole.mp4", TRAPS[name][0]), "-c copy", path := tmp_path / name)
    ours, codec = check_seeks(path), pytest.importorskip("torchcodec.decoders")
    if name != "leading frames.mkv":  # torchcodec counts the frames that cannot be decoded.
        assert distance(ours[0], codec.VideoDecoder(path, seek_mode="approximate")[0]) < 3


def test_times_that_are_those_of_decoding(tmp_path):
    ffmpeg("-i", video(tmp_path / "raw.h264", H264), "-c copy", tmp_path / "copied.mp4")
    check_seeks(tmp_path / "copied.mp4")


def test_a_file_that_calls_every_frame_a_key_frame(tmp_path, plain):
    (path := tmp_path / "lying.mp4").write_bytes(plain.read_bytes().replace(b"stss", b"free"))
    check_seeks(path)


@pytest.mark.parametrize("matrix", [(0, 1, -1, 0), (0, -1, 1, 0), (-1, 0, 0, -1), (-1, 0, 0, 1), (0, 1, 1, 0)])
def test_a_display_matrix_is_followed(tmp_path, plain, matrix):
    data, (a, b, c, d) = bytearray(plain.read_bytes()), [n << 16 for n in matrix]
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    (path := tmp_path / "turned.mp4").write_bytes(data)
    (ours,) = decoded(path, T.UniformFrames(40))
    assert distance(ours, straight(path)) < 1 < distance(ours.flatten(), straight(plain).flatten())
    assert torch.equal(
        decoded(path, [T.UniformFrames(40), T.CenterCrop(20)])[0],
        ours[..., 22:42, 14:34] if b else ours[..., 14:34, 22:42],
    )


def packets_of(path):
    command = ["ffprobe", "-v", "error", "-show_entries", "packet=pos,size,flags", "-of", "json", path]
    return json.loads(subprocess.check_output(command))["packets"]


@pytest.mark.parametrize("options", [H264, OPEN, HEVC, VP9, AV1])
def test_damage_is_an_error_only_for_the_clips_that_need_it(tmp_path, options):
    path = video(tmp_path / "damaged.mp4", options, frames=64)
    (sound,) = decoded(path, T.UniformFrames(64))
    key, data = [packet for packet in packets_of(path) if "K" in packet["flags"]][1], bytearray(path.read_bytes())
    data[int(key["pos"]) + 4 : int(key["pos"]) + int(key["size"])] = b"\xff" * (int(key["size"]) - 4)
    options = {"transforms": {"x": T.RandomClip(1)}, "on_error": "skip", "max_errors": 1000}
    loader = Loader(table_of(*[bytes(data)] * 400), 10, **options)
    found = set(numbers([clip[0] for batch in loader for clip in batch["x"]], sound))
    assert found >= {0, 1, *range(34, 64)} and len(found) < 60
    assert "damaged at or before frame" in loader.skipped[0].reason


@pytest.mark.parametrize("name", ["a.mp4", "front.mp4", "a.mkv", "a.avi", "piped.mkv"])
@pytest.mark.parametrize("share", [0.6, 0.97])
def test_a_cut_file_is_a_bad_sample(tmp_path, name, share):
    options = {"front.mp4": "-movflags faststart", "piped.mkv": "-live 1"}.get(name, "")
    data = video(path := tmp_path / name, f"{H264} {options}").read_bytes()
    files = Dataset(tmp_path, files={"x": "{key}" + path.suffix})
    assert first_batch(files, {"x": T.RandomClip(1)})["x"][0].shape == (1, 3, 48, 64)
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(CorruptDataError, match=f"cut short.*{name}"):
        first_batch(files, {"x": T.RandomClip(1)})


def test_what_is_no_video_is_refused(tmp_path, plain):
    playlist = f"ffconcat version 1.0\nfile '{plain}'\n".encode()
    huge = bytearray(plain.read_bytes())
    struct.pack_into(">2H", huge, huge.rindex(b"avc1", 0, huge.index(b"avcC")) + 28, 16000, 16000)
    sound = ffmpeg("-f lavfi -i sine=d=0.1 -f wav -")
    for file, why in [
        (playlist, "is not mp4"),
        (b"", "is empty"),
        (sound, "no video"),
        (bytes(huge), "past the limit"),
    ]:
        with pytest.raises(CorruptDataError, match=why):
            decoded(file, T.RandomClip(2))
    with pytest.raises(TransformError, match="2 GiB"):
        decoded(plain, [T.RandomClip(10_000), T.Resize(400)])


def test_short_videos_and_rates(tmp_path, plain):
    (every,) = decoded(plain, T.UniformFrames(40))
    assert numbers(decoded(plain, T.RandomClip(5, stride=16))[0], every) == [0, 16, 32, 39, 39]
    assert numbers(decoded(plain, T.UniformFrames(1))[0], every) == [20]
    path = video(tmp_path / "uneven.mkv", f"{H264} {UNEVEN}")
    (every,) = decoded(path, T.UniformFrames(40))
    ticks = np.arange(40) + np.arange(40) // 5 * 3
    expected = {
        tuple(np.searchsorted(ticks, tick + np.arange(4) * 2.5, "right") - 1) for tick in ticks if tick + 7.5 <= 60
    }
    assert {tuple(numbers(clip, every)) for clip in decoded(path, T.RandomClip(4, fps=10), 400)} == expected


@pytest.mark.parametrize("end", [[], [T.Normalize(0.5, 0.2), T.RandomErasing(1)]])
def test_steps_draw_once_for_a_clip_and_python_agrees(plain, end):
    steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4), *end]
    ours = decoded(plain, [T.RandomClip(3, stride=2), *steps], 5)
    assert ours.shape == (5, 3, 3, 24, 24)
    assert "python" not in places(table_of(plain), {"x": [T.RandomClip(3), *steps]})
    frames = decoded(plain, T.RandomClip(3, stride=2), 5)
    for number in range(3):
        images = [{"x": clip[number]} for clip in frames]
        assert torch.allclose(first_batch(images, {"x": steps})["x"].float(), ours[:, number].float(), atol=1e-5)
    for own in (plain, plain.read_bytes()):
        in_python = first_batch([{"x": own}] * 5, {"x": [T.RandomClip(3, stride=2), *steps]})["x"]
        assert torch.allclose(in_python.float(), ours.float(), atol=1e-5)


def test_views_padding_and_torchvision(tmp_path, plain):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    large, small = decoded(plain, [T.UniformFrames(2), T.Views([T.CenterCrop(32), T.CenterCrop(16)])])
    assert torch.equal(small, large[..., 8:24, 8:24])
    both = table_of(plain, video(tmp_path / "tall.mp4", size="32x64"))
    padded = first_batch(both, {"x": [T.UniformFrames(2), T.Pad(7)]})["x"]
    assert (
        padded.shape == (2, 2, 3, 64, 64) and (padded[0, ..., 48:, :] == 7).all() and (padded[1, ..., 32:] == 7).all()
    )
    theirs = v2.Compose([v2.Resize((20, 30)), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])])
    assert "python" not in places(both, {"x": [T.UniformFrames(2), theirs]})
    assert (
        distance(decoded(plain, [T.UniformFrames(2), theirs])[0], theirs(decoded(plain, T.UniformFrames(2))[0])) < 0.01
    )


def test_clips_are_the_same_wherever_the_files_lie_and_on_any_ranks(tmp_path):
    (tmp_path / "files").mkdir()
    paths = [video(tmp_path / "files" / f"{n}.mp4", frames=12 + n, hue=50 * n) for n in range(6)]
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for path in paths:
            (info := tarfile.TarInfo(f"{path.stem}.x")).size = path.stat().st_size
            archive.addfile(info, io.BytesIO(path.read_bytes()))
    write(tmp_path / "ours", [{"x": path} for path in paths], schema={"x": Video()})
    assert Dataset(tmp_path / "ours")[1] == {"x": paths[1].read_bytes()}
    options = {"transforms": {"x": [T.RandomClip(2), T.RandomResizedCrop(8)]}, "shuffle": True, "index_key": "index"}

    def by_index(steps):
        return dict(zip(real(steps, "index"), real(steps, "x"), strict=True))

    expected = by_index(run_ranks(table_of(*paths), 1, 6, num_threads=1, **options)[0])
    for source in (Dataset(tmp_path / "files", files={"x": "{key}.mp4"}), tmp_path / "shard.tar", tmp_path / "ours"):
        before, state = run_ranks(source, 2, 1, steps=1, **options)
        assert by_index(before + run_ranks(source, 3, 1, state, num_threads=3, **options)[0]) == expected


def test_the_draw_is_pinned(plain):
    (every,) = decoded(plain, T.UniformFrames(40))
    assert numbers([clip[0] for clip in decoded(plain, T.RandomClip(1), 4, seed=1)], every) == [0, 27, 24, 11]


def test_a_replaced_file_is_indexed_again(tmp_path):
    files = Dataset(video(tmp_path / "a.mp4").parent, files={"x": "{key}.mp4"})
    assert first_batch(files, {"x": T.UniformFrames(2)})["x"][0].shape[2] == 48
    stamp = (tmp_path / "a.mp4").stat().st_mtime_ns
    os.utime(video(tmp_path / "a.mp4", size="32x32"), ns=(stamp, stamp))
    assert first_batch(files, {"x": T.UniformFrames(2)})["x"][0].shape[2] == 32


def test_steps_that_cannot_apply(plain):
    typed = Dataset(table_of(plain), types={"x": Video()})
    assert first_batch(typed, None)["x"] == [plain.read_bytes()]
    with pytest.raises(UsageError, match="start the transforms of 'x' with RandomClip"):
        Loader(typed, 1, transforms={"x": T.Resize(8)})
    with pytest.raises(UsageError, match="If it holds paths, pass files="):
        Loader(table_of(plain).append_column("path", [["a.mp4"]]), 1, transforms={"path": T.RandomClip(2)})
    with pytest.raises(UsageError, match="stride or fps"):
        T.RandomClip(2, 2, fps=3)


@pytest.mark.parametrize("options", ["-c:v libx264 -g 8 -bf 0", H264, VP9, AV1])
def test_a_decoder_that_goes_on_gives_the_same_frames(tmp_path, options):
    """One thread takes frames of two videos in a random order, with many steps forward among them."""
    paths = [video(tmp_path / f"{hue}.mp4", options, frames=20, hue=hue) for hue in (0, 90)]
    every = [decoded(path, T.UniformFrames(20))[0] for path in paths]
    picks = [n // 25 % 2 for n in range(200)]
    starts = numbers(
        [clip[0] for clip in decoded(video(tmp_path / "keys.avi", "-g 1", frames=20), T.RandomClip(1), 200)],
        decoded(tmp_path / "keys.avi", T.UniformFrames(20))[0],
    )
    clips = first_batch(table_of(*(paths[pick] for pick in picks)), {"x": T.RandomClip(1)}, depth=0)["x"]
    assert all(torch.equal(clip[0], every[pick][start]) for clip, pick, start in zip(clips, picks, starts, strict=True))


@pytest.mark.parametrize("starts", [(0.1, 0.5), (0.3, 0.9), (0.5, 0.2)])
def test_videos_that_were_trimmed_and_joined_without_encoding(tmp_path, starts):
    for hue, start in enumerate(starts):
        whole = video(tmp_path / "whole.mp4", f"{H264} -g 25", hue=90 * hue)
        ffmpeg(f"-ss {start} -i", whole, "-t 0.5 -c copy", tmp_path / f"{hue}.mp4")
    (tmp_path / "list").write_text("file 0.mp4\nfile 1.mp4\n")
    ffmpeg("-f concat -i", tmp_path / "list", "-c copy", tmp_path / "joined.mp4")
    check_seeks(tmp_path / "joined.mp4")


def test_a_random_clip_beside_a_random_part_of_sound_is_refused(plain):
    table, sound = table_of(plain), [T.DecodeAudio(8000), T.RandomPatch(80)]
    table = table.append_column("sound", table["x"])
    with pytest.raises(UsageError, match="would not be of the same time"):
        Loader(table, 1, transforms={"x": T.RandomClip(2), "sound": sound})
    assert len(Loader(table, 1, transforms={"x": T.RandomClip(2), "sound": T.Independent(sound)})) == 1


@pytest.mark.parametrize("route", ["native", "own dataset", "after a function"])
def test_clips_that_cannot_line_up_are_refused(tmp_path, plain, route):
    others = table_of(plain, video(tmp_path / "short.mp4", frames=39))["x"]
    table, clip = table_of(plain, plain).append_column("y", others), T.RandomClip(2)
    rows = table.to_pylist() if route == "own dataset" else table
    second = [bytes, clip] if route == "after a function" else [clip]
    batch = first_batch(rows, {"x": clip, "y": second}, 1, depth=0)
    assert torch.equal(batch["x"][0], batch["y"][0])
    with pytest.raises(TransformError, match=r"sample 1.*have 40 and 39 frames"):
        first_batch(rows, {"x": clip, "y": second})
    assert len(first_batch(rows, {"x": clip, "y": T.Independent(second)})["y"]) == 2


def test_a_patch_of_a_clip_is_not_compared_with_the_length_of_its_video(plain):
    table, steps = table_of(plain), [T.RandomClip(2), T.RandomPatch((8, 8))]
    batch = first_batch(table.append_column("y", table["x"]), {"x": steps, "y": steps})
    assert torch.equal(batch["x"], batch["y"])
