"""Training steps on MLX: the floor, MLX's own data parallelism, and pxmap."""

from functools import partial

import mlx.core as mx
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

import pxmap as px
from benchmarks import mlx_groups, openmpi, training, world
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


def native_step(workload, *, split=True, average=lambda grads: grads, compile_whole=False):
    """The usual MLX loop, compiled as a whole or as the loss and the update."""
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

    def update(params, grads, state):
        optimizer.state = state
        return optimizer.apply_gradients(grads, params), optimizer.state

    def train_step(params, state, batch):
        loss, grads = mx.value_and_grad(loss_fn)(params, batch)
        return *update(params, average(grads), state), loss

    if compile_whole:
        train_step = mx.compile(train_step)
    else:
        loss_fn, update = mx.compile(loss_fn), mx.compile(update)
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


@SYSTEMS.add("floor", settings=[{"compile_whole": False}, {"compile_whole": True}])
def floor(workload, compile_whole):
    """Plain MLX on half the batch, with no communication. All systems use AdamW."""
    return native_step(workload, compile_whole=compile_whole)


@SYSTEMS.add("pmap")
def pmap(workload):
    """`px.pmap` with every default check on; the whole step is compiled."""
    return pxmap_step(workload, px.pmap(axis="dp", mesh=px.Mesh(dp=RANKS)))


@SYSTEMS.add("mlx-dp", settings=AVERAGING, peer_of=["pmap"])
def mlx_dp(workload, **setting):
    """`nn.average_gradients`; the loss and the update are compiled."""
    return native_step(workload, average=grad_sync(**setting))


@SYSTEMS.add("mlx-dp-compiled", settings=AVERAGING, peer_of=["pmap"])
def mlx_dp_compiled(workload, **setting):
    """The same with the whole step inside `mx.compile`, as for pmap."""
    return native_step(workload, average=grad_sync(**setting), compile_whole=True)


def main(options):
    mlx_groups.join("mpi")
    blas = load_fast_blas() or "MLX's own"
    world.say(
        f"All on {mx.default_device().type.name}, over Open MPI {openmpi.VERSION}. "
        f"BLAS: {blas.rpartition('/')[2]}."
    )
    one_device = partial(native_step, split=False)
    training.compare(SYSTEMS, options, one_device=one_device, to_array=mx.array)
