"""The peers on the `jpeg` workload. Each reads files, and gives RandomResizedCrop(224) in the layout that suits it."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from torch.utils.data import DataLoader

from benchmarks.contenders import Contender, loader_options, samples, spdl_epoch
from benchmarks.harness import CORES
from benchmarks.workloads import WORKLOADS

SIZE, BATCH = WORKLOADS["jpeg"].size, WORKLOADS["jpeg"].batch_size


def store_files(workload: str, folder: Path) -> None:
    for sample in samples(workload):
        (folder / f"{sample['y']}.jpg").write_bytes(sample["image"])


class TorchvisionFiles(torch.utils.data.Dataset):
    def __init__(self, folder: Path, decoder: str) -> None:
        from torchvision.io import decode_jpeg, read_file
        from torchvision.transforms import v2

        self.folder, self.crop = folder, v2.RandomResizedCrop(224)
        self.finish = v2.functional.pil_to_tensor if decoder == "Pillow" else lambda tensor: tensor
        self.decode = PIL.Image.open if decoder == "Pillow" else lambda path: decode_jpeg(read_file(path))

    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, i: int) -> Any:
        return {"image": self.finish(self.crop(self.decode(f"{self.folder}/{i}.jpg"))), "y": i}


def read_torchvision(workload: str, folder: Path, workers: int, decoder: str) -> Iterable[Any]:
    return DataLoader(TorchvisionFiles(folder, decoder), shuffle=True, **loader_options(workload, workers))


class Dali:
    def __init__(self, _workload: str, folder: Path, threads: int) -> None:
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None)
        def pipeline() -> Any:
            paths = [f"{folder}/{i}.jpg" for i in range(SIZE)]
            files, labels = fn.readers.file(
                files=paths, labels=list(range(SIZE)), shuffle_after_epoch=True, pad_last_batch=True
            )
            crops = fn.decoders.image_random_crop(
                files, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
            )
            images = fn.resize(crops, size=[224, 224])
            return images, labels

        self.pipeline = pipeline()
        self.pipeline.build()

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, SIZE, BATCH):
            images, labels = self.pipeline.run()
            yield {"image": images, "y": labels.as_array()[: SIZE - start, 0].copy()}


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area, ratio = (
            width * height * random.uniform(0.08, 1),
            math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3))),
        )
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if wide <= width and high <= height:
            return wide, high, random.randint(0, width - wide), random.randint(0, height - high)
    return width, height, 0, 0


class Spdl:
    """It is told the images' size, which saves it reading their headers twice."""

    def __init__(self, _workload: str, folder: Path, threads: int) -> None:
        self.folder, self.threads = folder, threads

    def __iter__(self) -> Iterator[Any]:
        import spdl.io

        def load(indices: list[int]) -> Any:
            filters = "crop={}:{}:{}:{},scale=224:224:flags=bilinear,format=rgb24"
            packets = (spdl.io.demux_image(f"{self.folder}/{i}.jpg") for i in indices)
            frames = [spdl.io.decode_packets(one, filter_desc=filters.format(*random_box(500, 375))) for one in packets]
            return {"image": spdl.io.to_torch(spdl.io.convert_frames(frames)), "y": indices}

        return spdl_epoch(SIZE, BATCH, load, self.threads)


def _torchvision_settings(_workload: str) -> list[dict[str, Any]]:
    return [
        {"workers": workers, "decoder": decoder}
        for workers in (CORES, CORES + 1)
        for decoder in ("Pillow", "decode_jpeg")
    ]


THREAD_COUNTS = (CORES, 2 * CORES)
JPEG_PEERS = {
    "DataLoader": Contender(store_files, read_torchvision, _torchvision_settings),
    "DALI": Contender(store_files, Dali, lambda _: [{"threads": n} for n in THREAD_COUNTS]),
    "SPDL": Contender(store_files, Spdl, lambda _: [{"threads": n} for n in THREAD_COUNTS]),
}
