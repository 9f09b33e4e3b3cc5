"""Real training steps on our batches. Each must give what it gives on batches that were on the device all along."""

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import Loader, prefetch
from pyloader.transforms import CutMix, Decode, MixUp, Normalize, Pad, RandomChoice, RandomErasing, RandomResizedCrop

from cuda_support import DEVICE, current_stream, only_real, side_stream, stall
from support import write

pytestmark = only_real
STEPS, BATCH, WIDTH = 60, 64, 1024


@pytest.fixture(autouse=True)
def selected():
    with torch.cuda.device(DEVICE):
        yield


@pytest.fixture(scope="module")
def rows():
    return torch.randn(STEPS * BATCH, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["Loader", "forked workers", "prefetch"])
def batches(request, rows, tmp_path):
    if request.param == "Loader":
        return Loader(write(tmp_path, rows), BATCH, device=DEVICE)
    if request.param == "forked workers":
        return Loader(rows, BATCH, device=DEVICE, num_workers=2)
    return prefetch(rows.split(BATCH), DEVICE)


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).to(DEVICE)


def losses(batches, prepare):
    """Two epochs that never wait for the device, which has a stall on one of its streams at each step."""
    model, side, found = make_model(), side_stream(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = prepare(model, optimizer)
    for _ in range(2):
        for number, batch in enumerate(batches):
            stall(0.002, side if number % 2 else current_stream())
            found.append(step(batch).detach().clone())
    return torch.stack(found).cpu()


def eager(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch)[:, 0] - batch[:, 0]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def graphed(model, optimizer):
    """Two steps on a stream of their own, then a capture in the middle of the loop, then replays."""
    plain, graph, state = eager(model, optimizer), torch.cuda.CUDAGraph(), {"steps": 0}

    def step(batch):
        state["steps"] += 1
        if state["steps"] <= 2:
            (warm_up := torch.cuda.Stream()).wait_stream(current_stream())
            with torch.cuda.stream(warm_up):
                loss = plain(batch)
            warm_up.synchronize()
            return loss
        if state["steps"] == 3:
            state["input"] = batch.clone()
            optimizer.zero_grad()
            with torch.cuda.graph(graph):
                state["loss"] = plain(state["input"])
        state["input"].copy_(batch)
        graph.replay()
        return state["loss"]

    return step


def compiled(model, optimizer):
    torch.compiler.reset()
    plain = eager(torch.compile(model, mode="reduce-overhead"), optimizer)

    def step(batch):
        torch.compiler.cudagraph_mark_step_begin()
        return plain(batch)

    return step


@pytest.mark.parametrize("prepare", [pytest.param(eager, marks=pytest.mark.allocator), graphed, compiled])
def test_training_gives_the_same_losses(rows, batches, prepare):
    found = losses(batches, prepare)
    torch.testing.assert_close(found, losses(rows.to(DEVICE).split(BATCH), eager), rtol=1e-3, atol=0)
    if prepare is compiled:
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.allocator
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_normalize_runs_after_the_copy(tmp_path, dtype, tolerance, channels_last):
    pictures = map(PIL.Image.fromarray, np.random.default_rng(0).integers(0, 256, (160, 80, 80, 3), np.uint8))
    dataset, mean, std = write(tmp_path, pictures), torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.25, 0.3])
    steps, side, found = [Decode(channels_last=channels_last), RandomResizedCrop(64)], side_stream(), []
    for batch in Loader(dataset, 4, device=DEVICE, transforms={"value": [*steps, Normalize(mean, std, dtype=dtype)]}):
        stall(0.003, side)
        assert (batch.device, batch.dtype) == (DEVICE, dtype)
        assert batch.is_contiguous(memory_format=torch.channels_last) == channels_last
        found.append(batch)
    pixels = torch.cat(list(Loader(dataset, 4, device="cpu", transforms={"value": steps})))
    expected = (pixels / 255 - mean[:, None, None]) / std[:, None, None]
    torch.testing.assert_close(torch.cat(found).cpu().float(), expected, rtol=0, atol=tolerance)


@pytest.mark.allocator
def test_erasing_padding_and_mixing_match_the_host(tmp_path):
    dataset = write(tmp_path, ({"image": PIL.Image.effect_noise((30 + i, 20), 50), "label": i} for i in range(32)))
    steps = [Normalize(0.5, 0.2), RandomErasing(value="random"), RandomErasing(), Pad(-1)]
    options = {"transforms": {"image": steps}, "batch_transforms": RandomChoice([MixUp(1, 32), CutMix(1, 32)])}
    for batch, on_host in zip(*(list(Loader(dataset, 4, device=d, **options)) for d in (DEVICE, "cpu")), strict=True):
        assert batch["image"].device == batch["label"].device == DEVICE
        torch.testing.assert_close(batch, on_host, check_device=False)
