"""Training steps on MLX: the floor, MLX's own data parallelism, and pxmap."""

from functools import partial

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

import pxmap as px
from benchmarks import mlx_groups, openmpi, tables, timing, training, workloads, world
from benchmarks.mlx_models import build, cross_entropy
from benchmarks.systems import Systems
from benchmarks.workloads import LEARNING_RATE, RANKS, part
from pxmap.launch.blas import load_fast_blas

SYSTEMS = Systems()
# A size of 0 sends each gradient alone, which spares large ones the copy into a bucket.
AVERAGING = [
    {"backend": backend, "all_reduce_size": size}
    for backend in ("mpi", "ring")
    for size in (2**25, 0)
]


def native_step(workload, *, split=True, average=lambda grads: grads):
    """The usual MLX loop, compiled as a whole."""
    model, rank = build(workload), world.rank()
    optimizer = optimizers.AdamW(LEARNING_RATE)
    # A list is the cheapest tree for MLX to walk on every step.
    paths, weights = zip(*tree_flatten(model.trainable_parameters()), strict=True)
    params = {"weights": list(weights)}
    optimizer.init(params)
    state = optimizer.state

    def loss_fn(params, batch):
        model.update(tree_unflatten(list(zip(paths, params["weights"], strict=True))))
        return cross_entropy(model(batch["x"]), batch["y"])

    @mx.compile
    def train_step(params, state, batch):
        loss, grads = mx.value_and_grad(loss_fn)(params, batch)
        optimizer.state = state
        return optimizer.apply_gradients(average(grads), params), optimizer.state, loss

    if split:
        return stepper(lambda p, s, batch: train_step(p, s, part(batch, rank)), params, state)
    return stepper(train_step, params, state)


def pxmap_step(workload, transform):
    """The usual pxmap loop, around `transform(mx.compile(train_step))`."""
    apply, params = px.functional(build(workload))
    opt = px.optimizer(optimizers.AdamW, learning_rate=LEARNING_RATE)

    def loss_fn(params, batch):
        return cross_entropy(apply(params, batch["x"]), batch["y"])

    def train_step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state), loss

    return stepper(transform(mx.compile(train_step)), params, opt.init(params))


def stepper(train_step, params, state):
    def step(batch):
        nonlocal params, state
        params, state, loss = train_step(params, state, batch)
        mx.eval(params, state, loss)
        return loss

    return step


def grad_sync(backend, all_reduce_size):
    group = mlx_groups.join(backend)
    return partial(nn.average_gradients, group=group, all_reduce_size=all_reduce_size)


@SYSTEMS.add("floor")
def floor(workload):
    """Plain MLX on half the batch, with no communication. All steps are compiled whole."""
    return native_step(workload)


@SYSTEMS.add("pmap")
def pmap(workload):
    """`px.pmap` with every default check on."""
    return pxmap_step(workload, px.pmap(axis="dp", mesh=px.Mesh(dp=RANKS)))


@SYSTEMS.add("mlx-dp", settings=AVERAGING, peer_of=["pmap"])
def mlx_dp(workload, **setting):
    """`nn.average_gradients`."""
    return native_step(workload, average=grad_sync(**setting))


def compare(systems, options):
    """Print one table: the step times, and MLX's own over pxmap's."""
    names, one_device, times = (
        systems.chosen(options.systems),
        partial(native_step, split=False),
        {},
    )
    if options.check:
        return training.compare(systems, options, one_device=one_device, to_array=mx.array)
    for column, workload in workloads.chosen(options).items():
        batches = [px.tree.map(mx.array, batch) for batch in workload.batches()]
        expected = training.Run(one_device(workload), batches).losses
        runs = {
            x: training.best_run(x, systems[x], workload, batches, expected, options)[1]
            for x in names
        }
        times[column] = timing.rotate(
            runs, rounds=5 if options.quick else 15, turn_seconds=0.2, min_calls=1
        )
    rows = [
        [name, *(tables.figure(np.median(t[name]) * 1e3) for t in times.values())] for name in names
    ]
    if {"mlx-dp", "pmap"} <= set(names):
        rows.append(
            ["mlx-dp / pmap", *(tables.ratio(t["mlx-dp"], t["pmap"]) for t in times.values())]
        )
    world.say(tables.table(["Compiled step, ms", *times], rows))


def main(options):
    mlx_groups.join("mpi")
    blas = load_fast_blas() or "MLX's own"
    compare(SYSTEMS, options)
    world.say(
        f"On {mx.default_device().type.name}, with {blas.rpartition('/')[2]}. mlx-dp is "
        f"`nn.average_gradients` over Open MPI {openmpi.VERSION} or the ring, in buckets or not, "
        "whichever is fastest."
    )
