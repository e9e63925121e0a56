"""torch's default process group, over Gloo on loopback."""

import os
import sys
from contextlib import contextmanager

import torch.distributed as dist

from benchmarks import world
from benchmarks.workloads import RANKS


@contextmanager
def process_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # The ranks meet in a file because torch's TCP store listens on every interface.
    store = dist.FileStore(os.path.join(os.environ["BENCHMARK_SCRATCH"], "gloo"), RANKS)
    dist.init_process_group("gloo", store=store, rank=world.rank(), world_size=RANKS)
    yield
    dist.destroy_process_group()
