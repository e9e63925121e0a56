"""`px.save` and `px.load` of sharded weights, beside torch's checkpoints and safetensors."""

import functools
import os
import time
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.workloads import RANKS

#: The number of float32 arrays, and their shape.
TREES = {
    "20 of 16 KiB": (20, (64, 64)),
    "500 of 16 KiB": (500, (64, 64)),
    "16 of 8 MiB": (16, (2048, 1024)),
}
PAIRS = [
    ("save", "dcp save"),
    ("save", "safetensors save"),
    ("load", "dcp load"),
    ("load", "safetensors load"),
    ("wait=False", "save"),
    ("wait=False", "dcp async_save"),
]
NOTES = """\
Each rank has half of every array. Saves wait for the disk, and loads find the page cache. "dcp" is
`torch.distributed.checkpoint`. With safetensors each rank writes a file of its own, with no
checksums, that loads on the same layout only. Asynchronous saves are timed
until the call returns."""


def safetensors_save(path, halves):
    safetensors.torch.save_file(halves, draft := path.with_suffix(".draft"))
    with open(draft, "rb") as file:
        os.fsync(file.fileno())
    draft.replace(path)
    world.comm().Barrier()


def safetensors_load(path):
    return {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}


def stopped(start, finish):
    """Seconds until `start` returns on the slower rank. `finish` ends the write off the clock."""
    world.comm().Barrier()
    began = time.perf_counter()
    handle = start()
    seconds = time.perf_counter() - began
    finish(handle)
    return max(world.comm().allgather(seconds))


def measure(folder, count, shape, rounds):
    torch.manual_seed(0)
    tree = px.scatter({f"layer{k}": torch.rand(shape) for k in range(count)})
    halves = {name: x.local.view(-1, shape[1]) for name, x in tree.items()}
    mesh, aside = init_device_mesh("cpu", (RANKS,)), dist.new_group()
    state = {name: DTensor.from_local(x.clone(), mesh, [Shard(0)]) for name, x in halves.items()}
    own = folder / f"{world.rank()}.safetensors"
    saves = {
        "save": lambda: px.save(folder / "px", tree),
        "dcp save": lambda: dcp.save(state, checkpoint_id=folder / "dcp"),
        "safetensors save": functools.partial(safetensors_save, own, halves),
    }
    loads = {
        "load": lambda: px.load(folder / "px", tree),
        "dcp load": lambda: dcp.load(state, checkpoint_id=folder / "dcp"),
        "safetensors load": functools.partial(safetensors_load, own),
    }
    later = {
        "wait=False": (lambda: px.save(folder / "px", tree, wait=False), lambda x: x.wait()),
        "dcp async_save": (
            lambda: dcp.async_save(state, checkpoint_id=folder / "dcp", process_group=aside),
            lambda x: x.result(),
        ),
    }
    calls = saves | loads
    for call in calls.values():
        call()
    if not all(torch.equal(x.local, tree[k].local) for k, x in loads["load"]().items()):
        raise RuntimeError("px.load gave other values than were saved")
    times = timing.rotate(calls, rounds=rounds, turn_seconds=0.03, min_calls=1)
    for name in later:
        times[name] = np.array([stopped(*later[name]) for _ in range(rounds)])
    return times


def main(options):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    scratch, times = Path(os.environ["BENCHMARK_SCRATCH"]), {}
    with gloo.process_group(), px.Mesh(dp=RANKS):
        for title, (count, shape) in TREES.items():
            (folder := scratch / f"{count}").mkdir(exist_ok=True)
            times[title] = measure(folder, count, shape, 3 if options.quick else 5)
    world.say(tables.survey("Checkpoints", times, PAIRS))
    world.say(NOTES)
