"""Loaders with worker processes, and the processes that they leave."""

import multiprocessing

import pyloader
import pyloader.execution.workers.pool


def loader_of(dataset, batch_size, workers=2, **options):
    return pyloader.Loader(dataset, batch_size, num_workers=workers, device="cpu", **options)


def data_loader_of(dataset, batch_size, workers=2, **options):
    return pyloader.DataLoader(dataset, batch_size, num_workers=workers, **options)


EARLIER = set()


def children():
    return [child for child in multiprocessing.active_children() if child.pid not in EARLIER]


def is_right(batch):
    return bool((batch[0] == batch[1].reshape(-1, 1, 1, 1)).all())
