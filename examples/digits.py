"""Writes scikit-learn's images of handwritten digits as a dataset, and trains a small model from a Loader."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import pyloader

EPOCHS = 30


def write_datasets(folder: Path) -> None:
    digits = load_digits()
    indices = np.random.default_rng(0).permutation(len(digits.target))
    for name, chosen in (("train", indices[300:]), ("test", indices[:300])):
        with pyloader.Writer(folder / name) as writer:
            for i in chosen:
                writer.write({"image": digits.images[i].astype(np.uint8), "label": int(digits.target[i])})


def main(folder: Path) -> None:
    write_datasets(folder)
    train = pyloader.Loader(folder / "train", batch_size=64, shuffle=True)
    test = pyloader.Loader(folder / "test", batch_size=256)
    print(f"{len(train.dataset)} training samples, {train.dataset.schema}, on {train.device}")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(train.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for batch in train:  # Each loop is the next epoch, with an order of its own.
            loss = nn.functional.cross_entropy(model(batch["image"] / 16), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"last loss {loss.item():.4f}")
    seconds = time.perf_counter() - start

    with torch.no_grad():
        right = sum(int((model(batch["image"] / 16).argmax(1) == batch["label"]).sum()) for batch in test)
    waited = train.stats()["wait_seconds"] / seconds
    print(f"test accuracy {right / len(test.dataset):.1%}")
    print(
        f"{EPOCHS * len(train.dataset) / seconds:,.0f} samples/s, with {waited:.1%} of the time spent waiting for data"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
