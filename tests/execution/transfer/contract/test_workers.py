"""Batches that worker processes make cross straight from shared memory, which is pinned once."""

import pytest
import torch

from pyloader import DataLoader, Loader, prepare
from pyloader.transforms import Pad

from cuda_support import DEVICE, MIB, counter, only_simulated, side_stream, slow_read, stall, unchanged
from own_code import Calls, StatefulStream


@pytest.fixture(autouse=True)
def selected():
    with torch.cuda.device(DEVICE):
        yield


def sample(index):
    return {"x": torch.full((MIB // 4,), index, dtype=torch.int32), "y": torch.full((MIB // 8,), -index), "id": index}


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_what_stays_on_the_host_is_not_pinned_and_not_refilled(kind):
    loader = kind(Calls(40, sample), 2, num_workers=2, persistent_workers=True, device=DEVICE, keep_on_host=["y"])
    for _ in range(2):
        batches = []
        for batch in loader:
            stall(0.002, side_stream())
            batches.append((slow_read(batch["x"]), batch["y"]))
        assert torch.cat([x.cpu()[:, -1] for x, _ in batches]).tolist() == list(range(40))
        assert torch.cat([-y[:, -1] for _, y in batches]).tolist() == list(range(40))
        assert not any(y.is_cuda or y.is_pinned() for _, y in batches)
    loader.close()


class Opaque:
    def __init__(self, samples):
        self.x = torch.stack([sample["x"] for sample in samples])


def test_nor_is_a_tensor_that_cannot_be_found():
    batches = list(DataLoader(Calls(60, sample), 2, num_workers=1, collate_fn=Opaque, device=DEVICE))
    assert torch.cat([batch.x[:, 0] for batch in batches]).tolist() == list(range(60))
    assert not any(batch.x.is_pinned() for batch in batches)


@only_simulated
@pytest.mark.parametrize(("ahead_bytes", "most"), [("1GB", 7), (1, 2)])
def test_shared_memory_is_pinned_once_and_given_back(ahead_bytes, most):
    options = {"num_workers": 2, "persistent_workers": True, "device": DEVICE, "ahead_bytes": ahead_bytes}
    loader = Loader(Calls(60, lambda i: torch.full((4 * MIB,), i, dtype=torch.uint8)), 1, **options)
    with unchanged("pageable_copies"):
        assert [batch.cpu()[0, -1].item() for _ in range(2) for batch in loader] == [*range(60)] * 2
    held = counter("pinned_bytes")
    loader.close()
    assert 4 * MIB <= held - counter("pinned_bytes") <= most * 5 * MIB


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_without_a_device(workers):
    batches = list(DataLoader(Calls(12, sample), 2, num_workers=workers, pin_memory=True))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch.values())
    assert torch.cat([batch["x"][:, 0] for batch in batches]).tolist() == list(range(12))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_counts_only_batches_handed_over(workers):
    for dataset in (range(20), StatefulStream(20)):
        first, second = (prepare(DataLoader(dataset, 3, num_workers=workers), device=DEVICE) for _ in range(2))
        assert [next(loop).device for loop in [iter(first)] for _ in range(2)] == [DEVICE] * 2
        second.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in second] == [batch.tolist() for batch in first][2:]


def test_masks_and_batch_transforms():
    def where(batch):
        return batch["n"].device, batch["real"].device, torch.cuda.current_stream()

    options = {"transforms": {"n": Pad(0, mask_key="real")}, "keep_on_host": ["real"], "batch_transforms": [where]}
    loader = Loader([{"n": [1]}, {"n": [1, 2]}], 2, device=DEVICE, num_workers=1, **options)
    assert list(loader) == [(DEVICE, torch.device("cpu"), torch.cuda.current_stream())]
