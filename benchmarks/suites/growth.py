"""How a step grows with the leaves and the parameters, and a first call with the layers."""

import gc
from dataclasses import replace

import numpy as np
import torch

import pxmap as px
from benchmarks import tables, timing, world
from benchmarks.suites.torch import adamw, tensor_parallel
from benchmarks.workloads import LEARNING_RATE, RANKS, WORKLOADS

ROWS = 32
TRANSFORMS = {"pmap": px.pmap, "shard-step": px.shard}
NOTES = f"""\
Each leaf is a square matrix, 8 or 2,048 wide, and the loss adds up each one's product with a batch
of {ROWS} rows. A system's two sizes take turns. The first call is timed once, on a gpt
that is 16 wide. A ratio of 10 is linear."""


def loss_fn(params, x):
    return torch.stack([(x @ w).square().mean() for w in params.values()]).sum()


def build(system, leaves, width):
    torch.manual_seed(0)
    x, first = torch.randn(ROWS, width), torch.randn(width, width) / width**0.5
    params = {f"w{i}": first.clone() for i in range(leaves)}
    return floor(params, x) if system == "floor" else transformed(TRANSFORMS[system], params, x)


def floor(params, x):
    optimizer = adamw([w.requires_grad_() for w in params.values()])

    def step():
        loss_fn(params, x[: ROWS // RANKS]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def transformed(transform, params, x):
    opt = px.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    state = opt.init(params)

    @transform(mesh=px.Mesh(dp=RANKS))
    def train_step(params, state, x):
        return opt.update(params, px.grad(loss_fn)(params, x), state, donate=True)

    def step():
        nonlocal params, state
        params, state = train_step(params, state, x)

    return step


def row(system, counts, width, rounds):
    steps = {count: build(system, count, width) for count in counts}
    for step in steps.values():
        timing.turn(step, 2)  # with the turn that sizes the others, past the first calls' checks
    small, large = timing.rotate(steps, rounds=rounds, turn_seconds=0.3, min_calls=1).values()
    medians = (tables.figure(np.median(t) * 1e3) for t in (small, large))
    return [system, *medians, tables.ratio(large, small)]


def first_call_seconds(layers):
    workload = replace(WORKLOADS["gpt"].tiny(), depth=layers)
    step, batch = tensor_parallel(workload), px.tree.map(torch.as_tensor, workload.batches(1)[0])
    return timing.turn(lambda: step(batch), 1)


def first_call_table(counts):
    first_call_seconds(1)  # pays for the imports
    small, large = map(first_call_seconds, counts)
    cells = map(tables.figure, (small * 1e3, large * 1e3, large / small))
    header = ["First call, ms", *(f"{n} layers" for n in counts), "Ratio"]
    return tables.table(header, [["tensor_parallel", *cells]])


def main(options):
    leaves, width = ((30, 300), 128) if options.quick else ((5000, 50_000), 2048)
    cases = (
        (leaves, 8, [f"{n:,} leaves" for n in leaves]),
        ((6, 60), width, [f"{n * width**2 / 1e6:.3g} M parameters" for n in (6, 60)]),
    )
    for counts, width, labels in cases:
        rows = []
        for system in "floor", *TRANSFORMS:
            rows.append(row(system, counts, width, 2 if options.quick else 3))
            gc.collect()
        world.say(tables.table(["Step time, ms", *labels, "Ratio"], rows))
    world.say(first_call_table((2, 20) if options.quick else (8, 80)))
    world.say(NOTES)
