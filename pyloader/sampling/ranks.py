"""Finds this process's rank and the world size."""

from __future__ import annotations

import torch.distributed

from pyloader._util.arguments import integer, variable
from pyloader.errors import UsageError


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class Ranks:
    """A rank and world size. Trainers build loaders before ranks exist, so they are found at first use, then fixed."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._world_size = None if world_size is None else integer("world_size", world_size, 1, 2**31)
        self._rank = None if rank is None else integer("rank", rank, 0, (self._world_size or 2**31) - 1)
        self._resolved: tuple[int, int] | None = None

    def resolve(self) -> tuple[int, int]:
        found = self._find()
        if self._resolved not in (None, found):
            raise UsageError(
                f"(rank, world size) was {self._resolved} when this loader was first used, and is now {found}. Start "
                "torch.distributed before the first len() or loop, or pass rank and world_size"
            )
        self._resolved = found
        return found

    def _find(self) -> tuple[int, int]:
        if self._world_size is not None and (self._rank is not None or self._world_size == 1):
            return self._rank or 0, self._world_size
        rank: int | None
        if has_process_group():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            rank, world_size = variable("RANK"), variable("WORLD_SIZE") or 1
        if self._world_size not in (None, world_size):
            rank, world_size = None, self._world_size or 1
        rank = rank if self._rank is None else self._rank
        if rank is None and world_size > 1:
            raise UsageError(
                f"the world size is {world_size}, but there is no rank to go with it. "
                "Pass rank, or start torch.distributed before the first len() or loop"
            )
        if not 0 <= (rank or 0) < world_size:
            raise UsageError(f"rank {rank} does not exist in a world of size {world_size}. Pass world_size too")
        return rank or 0, world_size

    def require_data_parallel(self, rank: int, size: int) -> None:
        """Raises unless we have this data-parallel rank and size. Ranks that share a model need the same batch."""
        if (found := self.resolve()) != (rank, size):
            raise UsageError(
                f"ranks that share a model, as under tensor or context parallelism, need the same batches. This Loader "
                f"is rank {found[0]} of {found[1]}: pass it the data-parallel ones, which here are rank={rank}, "
                f"world_size={size}"
            )
