"""Datasets and samplers as people write them. They live in a module, so that spawned workers can import them."""

import collections
import dataclasses
import os
import random
import threading
import time
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Box:
    inside: object


class Calls(torch.utils.data.Dataset):
    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Batched(Calls):
    def __getitems__(self, indices):
        return [(self.function(index), len(indices)) for index in indices]


def worker():
    info = get_worker_info()
    return -1 if info is None else info.id


def draws(index):
    return {"id": index, "draws": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


def large(index):
    return torch.full((3, 80, 80), float(index)), index


def everything(index):
    info = get_worker_info()
    return {
        **draws(index),
        "worker": (worker(), info.seed if info else 0),
        "tensor": torch.full((40, 100, 3), float(index)).permute(2, 0, 1),
        "array": [np.full((100, 50), index, np.int64), np.float32(index), f"text {index}"],
        "pair": Pair(torch.full((9000,), index), index / 2),
    }


class Stream(IterableDataset):
    """Each worker has a share of another length."""

    def __init__(self, size, function=int):
        self.size, self.function = size, function

    def share(self):
        info = get_worker_info()
        return range(self.size) if info is None else range(info.id * 100, info.id * 100 + self.size // (1 + info.id))

    def __iter__(self):
        return map(self.function, self.share())


class StatefulStream(Stream):
    done = 0

    def __iter__(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield self.function(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Buckets:
    """It shuffles its own list in place, as soon as it is asked for an iterator."""

    def __init__(self, size, shuffle=None):
        self.batches, self.shuffle = [list(range(size))[start::5] for start in range(min(5, size))], shuffle

    def __iter__(self):
        (self.shuffle or random.shuffle)(self.batches)
        return iter(list(self.batches))

    def __len__(self):
        random.random()  # As if it had run a pass to count it.
        return len(self.batches)


class Lazy:
    """Each index is drawn from a global generator when it is asked for."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return (int(torch.randint(self.size, ())) for _ in range(self.size))


class Logged(Calls):
    """Each process notes the indices that it loads."""

    def __init__(self, size, path):
        super().__init__(size, draws)
        self.path = path

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            file.write(f"{index}\n")
        return super().__getitem__(index)


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def plain(value):
    """Something that == compares, with the types in it."""
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return (
            type(value),
            value.dtype,
            value.layout,
            value.shape,
            value.requires_grad,
            dense.detach().flatten().tolist(),
        )
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, plain(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(member) for member in value]
    return (Box, plain(value.inside)) if isinstance(value, Box) else value


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=10):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.01)
    return condition()


def pid_of(_):
    return os.getpid()


class OnlyIter:
    def __iter__(self):
        yield from (1, 2, 3, 4)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pyloader-prefetch"]
