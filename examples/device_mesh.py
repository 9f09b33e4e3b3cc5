"""In a tensor- or pipeline-parallel job, the ranks that share a model replica must get the same batches.

torchrun --standalone --nproc-per-node 4 examples/device_mesh.py
"""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pyloader

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
data = mesh["data"]
loader = pyloader.Loader(range(8), 2, shuffle=True, rank=data.get_local_rank(), world_size=data.size(), device="cpu")
print(f"rank {dist.get_rank()} reads {[batch.tolist() for batch in loader]}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
