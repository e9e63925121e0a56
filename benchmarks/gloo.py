"""torch's default process group, over Gloo on loopback."""

import os
import sys
from contextlib import contextmanager

import torch.distributed as dist

from benchmarks import world


@contextmanager
def process_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    size = world.comm().size
    # The ranks meet in a file because torch's TCP store listens on every interface.
    store = dist.FileStore(os.path.join(os.environ["BENCHMARK_SCRATCH"], "gloo"), size)
    dist.init_process_group("gloo", store=store, rank=world.rank(), world_size=size)
    yield
    dist.destroy_process_group()
