"""Trains a tiny text-to-image diffusion model, in batches of one aspect ratio. The caption of 0.jpg is in 0.txt.

torchrun --standalone --nproc-per-node 2 diffusion.py PHOTOS --out RUN
"""

import zlib

import torch
from torch import nn

import pyloader
from pyloader.transforms import Decode, FitBucket, Normalize

from training import Job, arguments

RATIOS, WORDS, WIDTH = (1 / 2, 3 / 4, 1, 4 / 3, 2), 8192, 64

parser = arguments(__doc__)
parser.add_argument("folder")
parser.add_argument("--size", type=int, default=256, help="the square bucket's side; the others have about its area")
parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
parser.add_argument("--epochs", type=int, default=100)
options = parser.parse_args()

sizes = [[8 * round(options.size * ratio**power / 8) for power in (0.5, -0.5)] for ratio in RATIOS]
loader = pyloader.Loader(
    pyloader.Dataset(options.folder, columns=["image", "txt"]),
    pyloader.Buckets(options.batch_size, image="image", sizes=sizes),
    shuffle=True,
    transforms={"image": [Decode("RGB", exif=True), FitBucket(box_key="crop"), Normalize(0.5, 0.5)]},
)


class Denoiser(nn.Module):
    """Predicts the noise, given its level, the caption's words, and the crop's place and the image's original size."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.numbers = nn.Embedding(WORDS, WIDTH), nn.Linear(5, WIDTH)
        self.down = nn.Conv2d(3, WIDTH, 4, 4)
        self.up = nn.Sequential(
            nn.SiLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.SiLU(), nn.ConvTranspose2d(WIDTH, 3, 4, 4)
        )

    def embed(self, caption: str | None) -> torch.Tensor:
        """Stands in for a text encoder. Word 0 starts every caption, and is all that an image without one has."""
        words = [0, *(zlib.crc32(word.encode()) % WORDS for word in (caption or "").lower().split())]
        return self.words(torch.tensor(words, device=self.words.weight.device)).mean(0)

    def forward(self, noisy: torch.Tensor, level: torch.Tensor, captions: list, crop: torch.Tensor) -> torch.Tensor:
        condition = self.numbers(torch.cat([level.flatten(1), crop.log1p()], 1))
        condition = condition + torch.stack([self.embed(caption) for caption in captions])
        return self.up(self.down(noisy) + condition[:, :, None, None])


def loss(model: nn.Module, batch: dict) -> torch.Tensor:
    images = batch["image"]
    noise, level = torch.randn_like(images), torch.rand_like(images[:, :1, :1, :1]) * torch.pi / 2
    noisy = level.cos() * images + level.sin() * noise
    return nn.functional.mse_loss(model(noisy, level, batch["txt"], batch["crop"]), noise)


job = Job(Denoiser(), options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss)
job.close()
