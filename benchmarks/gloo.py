"""torch's default process group, over Gloo, or over NCCL on a GPU."""

import os
import sys
from contextlib import contextmanager

import torch.distributed as dist

from benchmarks import world


@contextmanager
def process_group(interface="lo0" if sys.platform == "darwin" else "lo", device="cpu"):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    size = world.comm().size
    # The ranks meet in a file because torch's TCP store listens on every interface.
    store = dist.FileStore(os.path.join(os.environ["BENCHMARK_SCRATCH"], "gloo"), size)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=world.rank(), world_size=size)
    yield
    dist.destroy_process_group()
