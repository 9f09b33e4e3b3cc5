"""Clips of video and resampled speech, beside DataLoader with torchcodec, and with soundfile and soxr."""

from __future__ import annotations

import argparse
import io
import random
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import soundfile
import soxr
import torch
from torch.nn.utils.rnn import pad_sequence
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import pyloader
from benchmarks.harness import CORES, DATA, print_machine, print_table, side_by_side, stored_once
from benchmarks.parts import best_of_workers
from benchmarks.views import rate
from benchmarks.workloads import photographs
from pyloader import transforms as T
from pyloader._util import build

HERE = DATA / "recordings"
VIDEOS, CLIPS, SOUNDS = 10, 120, 320


def store_video(folder: Path) -> None:
    """A camera that turns and moves over a photograph, with some grain."""
    moves = "rotate=t/12,crop=760:428:120+100*sin(t):160+90*cos(t/2),scale=456:256,noise=alls=4:allf=t"
    for sample in photographs(VIDEOS, varied=True):
        PIL.Image.open(io.BytesIO(sample["image"])).resize((1000, 750)).save(still := folder / "still.bmp")
        encoding = f"-t 10 -vf {moves} -c:v libx264 -g 64 -pix_fmt yuv420p".split()
        source = ["-loop", "1", "-framerate", "30", "-i", still]
        subprocess.run(["ffmpeg", "-v", "error", "-y", *source, *encoding, folder / f"{sample['y']}.mp4"], check=True)
        still.unlink()


class Clips(torch.utils.data.Dataset):
    steps = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return CLIPS

    def __getitem__(self, i: int) -> torch.Tensor:
        decoder = VideoDecoder(HERE / "video" / f"{i % VIDEOS}.mp4", seek_mode="approximate")
        start = random.randrange(len(decoder) - 60)
        return self.steps(decoder[start : start + 61 : 4])


def read_video(name: str) -> float:
    if name == "DataLoader":
        return best_of_workers(Clips(), batch_size=8, shuffle=True)
    if name == "libavcodec":
        source, program = Path(__file__).with_name("video_limit.cpp"), HERE / "video_limit"
        libraries = ["-lavformat", "-lavcodec", "-lavutil"]
        subprocess.run([*build.compiler_command(), *build.COMPILE_FLAGS, source, *libraries, "-o", program], check=True)
        return float(subprocess.check_output([program, str(CORES), "200", *(HERE / "video").glob("*.mp4")]))
    videos = pyloader.repeat(pyloader.Dataset(HERE / "video", files={"video": "{key}.mp4"}), CLIPS)
    steps = [T.RandomClip(16, stride=4), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    loader = pyloader.Loader(videos, 8, shuffle=True, transforms={"video": steps}, device="cpu")
    assert next(iter(loader))["video"].shape == (8, 16, 3, 224, 224)
    return rate(loader, 4)


def store_audio(folder: Path) -> None:
    """Tones that swell and fade, in some noise."""
    draw = np.random.default_rng(0)
    for number in range(SOUNDS):
        time = np.arange(int(44_100 * draw.uniform(4, 11)))[:, None] / 44_100
        tones = np.sin(2 * np.pi * time * draw.uniform(100, 900, 2)) * np.sin(9 * time)
        soundfile.write(folder / f"{number}.flac", 0.3 * tones + draw.normal(0, 0.003, tones.shape), 44_100)


class Sounds(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return SOUNDS

    def __getitem__(self, i: int) -> torch.Tensor:
        samples, stored_rate = soundfile.read(HERE / "audio" / f"{i}.flac", dtype="float32")
        mono = (samples[:, 0] + samples[:, 1]) * 0.5  # Far quicker than mean(1).
        return torch.from_numpy(soxr.resample(mono, stored_rate, 16_000))


def padded(rows: list[torch.Tensor]) -> Any:
    return {"audio": pad_sequence(rows, batch_first=True), "samples": torch.tensor(list(map(len, rows)))}


def read_audio(name: str) -> float:
    if name == "DataLoader":
        return best_of_workers(Sounds(), batch_size=16, shuffle=True, collate_fn=padded)
    sounds = pyloader.Dataset(HERE / "audio", files={"audio": "{key}.flac"})
    steps = [T.DecodeAudio(16_000), T.Pad(0, size_key="samples")]
    return rate(pyloader.Loader(sounds, 16, shuffle=True, transforms={"audio": steps}, device="cpu"), 4)


WORKLOADS = {
    "video": (store_video, read_video, ["DataLoader", "libavcodec", "pyloader"]),
    "audio": (store_audio, read_audio, ["DataLoader", "pyloader"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="each contender is measured so often, in turns")
    options = parser.parse_args()
    print_machine("torchcodec", "soundfile", "soxr")
    for workload in options.workloads:
        store, read, names = WORKLOADS[workload]
        stored_once(HERE / workload, store)
        rates = side_by_side(workload, read, names, options.rounds)
        print_table([workload, "samples/s"], list(zip(names, rates, strict=True)))


if __name__ == "__main__":
    main()
