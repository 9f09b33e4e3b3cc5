"""Run by test_steps.py on two ranks."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pyloader import accumulate, accumulate_batches

sys.path.append(str(Path(__file__).parents[1]))
from toy_model import assert_gradient, loss_of, make_batch, make_model, tokens

dist.init_process_group("gloo")
rank, reductions = dist.get_rank(), []

# Each rank's counted tokens, row by row.
CASES = [([10], [100]), ([10, 3, 7, 100, 1], [60, 2]), ([0, 0, 0], [5, 0, 9]), ([4, 0], [0, 4]), ([], [8, 9])]


def replicated():
    model = DistributedDataParallel(make_model())
    model.register_comm_hook(None, lambda state, bucket: reductions.append(1) or allreduce_hook(state, bucket))
    return model


def sharded():
    model, mesh = make_model(), init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


for make in (replicated, lambda: torch.compile(replicated(), backend="aot_eager"), sharded):
    model = make()
    for sync in ("last", "each"):
        for case in CASES:
            batches = [make_batch(counts, seed) for seed, counts in enumerate(case)]
            reductions.clear()
            for micro in accumulate(batches[rank], 4, model=model, weight=tokens, sync=sync):
                micro.backward(loss_of(model, micro.batch))
                if make is sharded:
                    assert (next(model.parameters()).grad is not None) == (micro.is_last or sync == "each")
            assert make is sharded or len(reductions) == (1 if sync == "last" else micro.index + 1)
            assert_gradient(model, *batches)

    # One rank has 7 batches and the other 3, so the second step is the first rank's alone.
    streams = [[make_batch([5 + 9 * i], 10 * r + i) for i in range(count)] for r, count in enumerate((7, 3))]
    steps = 0
    reductions.clear()
    for micro in accumulate_batches(iter(streams[rank]), 4, model=model, weight=tokens):
        micro.backward(loss_of(model, micro.batch))
        if micro.is_last:
            assert_gradient(model, *(batch for stream in streams for batch in stream[4 * steps :][:4]))
            steps += 1
    assert steps == 2 and (make is sharded or len(reductions) == 2)

    # After a break or an exception, a plain backward reduces again.
    batches = [make_batch([20, 20], seed) for seed in range(2)]
    for _ in accumulate(batches[rank], 2, model=model):
        break
    with contextlib.suppress(KeyError):
        for _ in accumulate(batches[rank], 2, model=model):
            raise KeyError
    loss_of(model, batches[rank]).backward()
    assert_gradient(model, *batches)

dist.barrier()
dist.destroy_process_group()
print("checked")
