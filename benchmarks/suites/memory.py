"""Peak memory of one gradient, with and without `px.accumulate`, from each allocator's records."""

import os
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import torch

import pxmap as px
from benchmarks import mlx_models, tables, torch_models, world
from benchmarks.workloads import WORKLOADS

STEPS = 8
# With few rows the gradient itself, which accumulation cannot shrink, would be most of the peak.
WORKLOAD = replace(WORKLOADS["gpt"], rows=64)


def torch_peak(call):
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def mlx_peak(call):
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(call())
    return mx.get_peak_memory() - before


def torch_gradient(loss_fn):
    def gradient(params, batch):
        leaves = {path: p.detach().requires_grad_() for path, p in params.items()}
        return torch.autograd.grad(loss_fn(leaves, batch), list(leaves.values()))

    return gradient


def measure(models, to_array, native_gradient, peak):
    """Peak bytes of the framework's own gradient, of pxmap's, and of pxmap's accumulated one."""
    apply, params = px.functional(models.build(WORKLOAD))
    batch = {key: to_array(array) for key, array in WORKLOAD.batches(1)[0].items()}

    def loss_fn(params, batch):
        return models.cross_entropy(apply(params, batch["x"]), batch["y"])

    whole = px.value_and_grad(loss_fn)
    gradients = [native_gradient(loss_fn), whole, px.accumulate(whole, steps=STEPS)]
    return [peak(lambda f=f: f(params, batch)) for f in gradients]


def main(options):
    peaks = {
        "torch": measure(torch_models, torch.from_numpy, torch_gradient, torch_peak),
        "mlx": measure(mlx_models, mx.array, mx.value_and_grad, mlx_peak),
    }
    header = ["Peak MiB", "Native", "px.value_and_grad", f"px.accumulate(steps={STEPS})", "Ratio"]
    rows = [
        [name, *(tables.figure(n / 2**20) for n in row), tables.figure(row[2] / min(row[:2]))]
        for name, row in peaks.items()
    ]
    world.say(tables.table(header, rows))
    world.say(
        f"One gradient of gpt on {WORKLOAD.rows} x {WORKLOAD.tokens} tokens, on one rank. A peak "
        "is all that the framework's allocator holds beyond the weights and the batch, so it "
        "counts the gradients as well as the activations. The ratio is over the smaller of the "
        "two whole-batch peaks."
    )
