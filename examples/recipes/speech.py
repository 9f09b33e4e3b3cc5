"""Trains a small speech recogniser, in batches that hold so many seconds of clips of like duration.

Each line of the manifest is like {"audio_filepath": "clips/1.flac", "duration": 3.2, "text": "good morning"}

torchrun --standalone --nproc-per-node 2 speech.py MANIFEST.jsonl --out RUN
"""

from pathlib import Path

import pyarrow.json
import soundfile
import torch
from torch import nn

import pyloader
from pyloader.transforms import Pad

from training import Job, arguments

RATE, HOP = 16_000, 320

parser = arguments(__doc__)
parser.add_argument("manifest", type=Path)
parser.add_argument("--seconds", type=float, default=200, help="in a rank's batch, with its padding")
parser.add_argument("--workers", type=int, default=4, help="for each rank")
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()


def load(clip: dict) -> dict:
    audio, rate = soundfile.read(options.manifest.parent / clip["audio_filepath"], dtype="float32", always_2d=True)
    if rate != RATE:
        raise ValueError(f"{clip['audio_filepath']} is sampled at {rate} Hz, not {RATE}")
    gain = pyloader.rng().uniform(0.5, 1.5)  # This clip's own draw, which a resume repeats.
    return {"audio": audio.mean(1) * gain, "letters": list(clip["text"].encode())}


loader = pyloader.Loader(
    pyloader.Dataset(pyarrow.json.read_json(options.manifest)).map(load),
    pyloader.Budget("duration", options.seconds),
    shuffle=True,
    num_workers=options.workers,
    transforms={"audio": Pad(0, size_key="samples"), "letters": Pad(0, size_key="spelled")},
)


def loss(model: nn.Module, batch: dict) -> torch.Tensor:
    scores = model(batch["audio"][:, None]).permute(2, 0, 1).log_softmax(2)
    return nn.functional.ctc_loss(
        scores, batch["letters"], batch["samples"] // HOP, batch["spelled"], zero_infinity=True
    )


layers = [nn.Conv1d(1, 256, HOP, HOP), nn.GELU(), nn.Conv1d(256, 256, 9, padding=4), nn.GELU(), nn.Conv1d(256, 256, 1)]
job = Job(nn.Sequential(*layers), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss)
job.close()
