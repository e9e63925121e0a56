"""Whole programs that import, start two ranks, sum one number and end, beside torchrun's."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import tables
from benchmarks.workloads import RANKS

OURS = f"""\
import torch, pxmap as px
def main():
    assert px.psum(torch.ones(1), "dp").item() == {RANKS}
px.launch(main, mesh=px.Mesh(dp={RANKS}))"""
THEIRS = f"""\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.ones(1))
assert x.item() == {RANKS}
dist.destroy_process_group()"""
PAIRS = [
    ("import torch, pxmap", "import torch"),
    ("pxmap run", "torchrun"),
    ("no launcher", "torchrun"),
]
# torchrun listens on every interface, so all the programs get a network with only loopback.
LOOPBACK = ["unshare", "-r", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def seconds(argv):
    start = time.perf_counter()
    subprocess.run([*LOOPBACK, sys.executable, *map(str, argv)], check=True)
    return time.perf_counter() - start


def main(options):
    if sys.platform != "linux" or subprocess.run([*LOOPBACK, "true"]).returncode:
        print("This suite needs Linux's network namespaces.\n")
        return
    ours, theirs = (Path(os.environ["BENCHMARK_SCRATCH"], x) for x in ("ours.py", "theirs.py"))
    ours.write_text(OURS)
    theirs.write_text(THEIRS)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    programs = {name: ["-c", name] for name in PAIRS[0]} | {
        "pxmap run": ["-m", "pxmap", "run", "-n", RANKS, ours],
        "no launcher": [ours],
        "torchrun": [*torchrun, "--nproc-per-node", RANKS, theirs],
    }
    rounds = [list(map(seconds, programs.values())) for _ in range(1 if options.quick else 4)]
    times = dict(zip(programs, np.array(rounds).T, strict=True))
    print(tables.survey("Starting", {"From start to exit": times}, PAIRS), end="\n\n")
    print("A job imports torch, starts two ranks, and sums one number.\n")
