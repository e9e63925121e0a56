"""How much Python runs in one steady step. It is a count, so the machine's speed plays no part."""

import sys
from pathlib import Path

import torch

import pxmap as px
from benchmarks import tables, training, world
from benchmarks.suites.torch import SYSTEMS
from benchmarks.workloads import WORKLOADS

NAMES = ("floor", "pmap", "pmap-no-donate", "shard-step", "shard-step-no-donate", "distributed")
PACKAGE = str(Path(px.__file__).parent)
STEPS = 40
NOTES = f"""\
Calls of Python functions on rank 0's main thread, with the systems of the torch suite on deep. Each
row is the step with the fewest calls of {STEPS}, since waiting for the other rank adds some."""


def files_called(step):
    """The file of each Python function that `step()` calls, with repeats."""
    files = []
    if world.rank():
        step()  # unobserved, so that it is ahead and rank 0 seldom waits
        return files
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    try:
        step()
    finally:
        sys.setprofile(None)
    return files


def main(options):
    workload, rows = WORKLOADS["deep"], []
    batches = [px.tree.map(torch.as_tensor, batch) for batch in workload.batches()]
    for name in options.systems or NAMES:
        run = training.Run(SYSTEMS[name].build(workload), batches)
        files = min((files_called(run) for _ in range(STEPS)), key=len)
        ours = [file for file in files if file.startswith(PACKAGE)]
        rows.append([name, f"{len(files):,}", f"{len(ours):,}", len(set(ours))])
    world.say(tables.table(["One step", "Python calls", "In pxmap", "pxmap's files"], rows))
    world.say(NOTES)
