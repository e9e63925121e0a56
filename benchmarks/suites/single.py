"""What pxmap costs on one rank, beside the plain loops."""

import functools
import importlib.util
from dataclasses import replace

import torch

import pxmap as px
from benchmarks import tables, timing, training, workloads, world
from benchmarks.suites import torch as torch_suite

NOTES = """\
- **plain**: the framework's own loop. On MLX the whole step is compiled, for both.
- **pxmap**: the step of the tables above, with no transform around it.
- **pmap**: the same inside `px.pmap`, on a mesh of one rank."""
PAIRS = [("pxmap", "plain"), ("pmap", "plain")]


def measure(workload, steps, to_array, quick):
    batches = [{key: to_array(a) for key, a in batch.items()} for batch in workload.batches()]
    runs = {name: training.Run(step, batches) for name, step in steps.items()}
    for name, run in runs.items():
        assert training.matches(run.losses, runs["plain"].losses, workload), name
    return timing.rotate(runs, rounds=3 if quick else 15, turn_seconds=0.2, min_calls=1)


def on_torch(workload):
    return {
        "plain": torch_suite.one_device(workload),
        "pxmap": torch_suite.pxmap_step(workload, lambda step: step),
        "pmap": torch_suite.pxmap_step(workload, px.pmap(mesh=px.Mesh(dp=1))),
    }, functools.partial(torch.as_tensor, device=workload.device)


def on_mlx(workload):
    import mlx.core as mx

    from benchmarks.suites import mlx as mlx_suite

    return {
        "plain": mlx_suite.native_step(workload, split=False),
        "pxmap": mlx_suite.pxmap_step(workload, lambda step: step),
    }, mx.array


def main(options):
    name, workload = next(iter(workloads.chosen(options).items()))
    workload = replace(workload, rows=workload.rows // workloads.RANKS)
    times = {"torch": measure(workload, *on_torch(workload), options.quick)}
    if options.device == "cpu" and importlib.util.find_spec("mlx"):
        times["MLX"] = measure(workload, *on_mlx(workload), options.quick)
    names = dict.fromkeys(name for column in times.values() for name in column)
    world.say(tables.medians("Step time, ms", times, names, scale=1e3))
    world.say(tables.ratios("Ratio", times, PAIRS))
    rows = f"{workload.rows} x {workload.tokens} tokens" if workload.tokens else "half a batch"
    world.say(f"One rank trains {name} on {rows}.\n\n{NOTES}")
