"""What `px.value_and_grad` and `px.optimizer` cost with no mesh, beside the plain loops."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import torch

from benchmarks import tables, timing, training, world
from benchmarks.suites import mlx as mlx_suite
from benchmarks.suites import torch as torch_suite
from benchmarks.workloads import RANKS, WORKLOADS

WORKLOAD = replace(WORKLOADS["gpt"], rows=WORKLOADS["gpt"].rows // RANKS)
NOTES = f"""\
One rank trains gpt on {WORKLOAD.rows} x {WORKLOAD.tokens} tokens.

- **plain**: the framework's own loop. On MLX the loss and the update are compiled.
- **pxmap**: the step of the tables above, with no transform around it.
- **plain-compiled**: MLX's whole step inside `mx.compile`, which pxmap does not allow."""


def measure(steps, to_array, quick):
    batches = [{key: to_array(a) for key, a in batch.items()} for batch in WORKLOAD.batches()]
    runs = {name: training.Run(step, batches) for name, step in steps.items()}
    for name, run in runs.items():
        np.testing.assert_allclose(run.losses, runs["plain"].losses, rtol=1e-5, err_msg=name)
    return timing.rotate(runs, rounds=3 if quick else 15, turn_seconds=0.2, min_calls=1)


def main(options):
    on_torch = {
        "plain": torch_suite.one_device(WORKLOAD),
        "pxmap": torch_suite.pxmap_step(WORKLOAD, lambda step: step),
    }
    on_mlx = {
        "plain": mlx_suite.native_step(WORKLOAD, split=False),
        "pxmap": mlx_suite.pxmap_step(WORKLOAD, lambda step: step),
        "plain-compiled": mlx_suite.native_step(WORKLOAD, split=False, compile_whole=True),
    }
    times = {
        "torch": measure(on_torch, torch.as_tensor, options.quick),
        "MLX": measure(on_mlx, mx.array, options.quick),
    }
    world.say(tables.medians("Step time, ms", times, on_mlx, scale=1e3))
    world.say(tables.ratios("Ratio", times, [("pxmap", "plain"), ("pxmap", "plain-compiled")]))
    world.say(NOTES)
