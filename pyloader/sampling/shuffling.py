"""Chooses how samples are shuffled: "stored" (not at all), "full", "striped" or "windowed". See csrc/order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pyloader import _core
from pyloader._util.arguments import integer, one_of
from pyloader.errors import UsageError
from pyloader.sampling.mix_state import Source

MAX_SEED = 2**64 - 1
LANE_COUNTS = [2**power for power in range(13)]
LANED = ("striped", "windowed")  # The orders that have lanes. Each lane reads one block, or one chunk, at a time.


@dataclass(frozen=True)
class DatasetInfo:
    """What a sampler needs to know about the dataset that it shuffles."""

    size: int
    identity: str = ""  # A hash of the data. Empty for other libraries' datasets, of which we know only the size.
    recipe: Callable[..., _core.Recipe] | None = None  # Makes the source of each epoch's order. None for plain indices.
    chunks: int = 1
    prefers_stripes: Callable[[], bool] = bool  # Whether order="auto" means the striped order.
    most_lanes: Callable[[], int] = int  # How many lanes the data suits, under that order.
    redraws: bool = False  # Whether each epoch holds different samples, as under `mix` and `weighted`.
    sources: tuple[
        Source, ...
    ] = ()  # The sources of a named mix. Its `recipe` also takes a list of their `first` items.
    row_bytes: float = 0
    advice: str = ""  # Appended to the error for a state of other data, to say how to open the data that it fits.


def choose_order(info: DatasetInfo, shuffle: bool, order: str, lanes: int | None) -> tuple[str, int]:
    """Returns the name of the order and its number of lanes, which is 0 unless it has them."""
    one_of("order", order, ("auto", "full", *LANED))
    if not shuffle:
        if order != "auto" or lanes is not None:
            raise UsageError("order and lanes say how to shuffle: pass shuffle=True with them")
        return "stored", 0
    if order == "full" and lanes is not None:
        raise UsageError('lanes belong to order="striped", and cannot apply to "full"')
    if order == "full" or (order == "auto" and lanes is None and not info.prefers_stripes()):
        return "full", 0
    order = "striped" if order == "auto" else order
    if info.recipe is None and not info.prefers_stripes():
        raise UsageError(f"the {order} order goes by chunks, and this dataset has none")
    if lanes is not None and integer("lanes", lanes) not in LANE_COUNTS:
        raise UsageError(f"lanes must be a power of two up to {LANE_COUNTS[-1]}, not {lanes}")
    least = 16 if info.chunks < 128 else 32
    return order, int(lanes or (max(least, info.most_lanes()) if order == "striped" else least))
