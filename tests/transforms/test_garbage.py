"""A step frees its arrays at once. Python's collector may not run before memory is full."""

import contextlib
import gc

import pytest
import torch
from meshes import on
from models import mlp
from optional import mlx

import pxmap as px
from pxmap import backends

STEPS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "by layer": lambda f: px.shard(f, gather="layer"),
    "accumulate": lambda f: px.pmap(px.accumulate(f, steps=2)),
    "tensor_parallel": lambda f: px.tensor_parallel(f, {"**.2": "column", "**.4": "row"}, "dp"),
}


@contextlib.contextmanager
def no_array_in_a_cycle():
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield
        gc.collect()
        held = [x.shape for x in gc.get_referents(*gc.garbage) if backends.is_array(x)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not held


def train(fw, transform, loss, params):
    opt, x = px.optimizer(torch.optim.Adam), fw.normal(0, 4, 4)
    if fw.name == "mlx":
        opt = px.optimizer(mlx.optimizers.Adam, learning_rate=0.01)

    @transform
    def step(params, state, batch):
        return opt.update(params, px.grad(loss)(params, batch), state)

    state = opt.init(params)
    with no_array_in_a_cycle():
        for _ in range(3):
            params, state = step(params, state, (x, x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_a_transform(fw, name):
    apply, params = px.functional(mlp(fw, 4, 4, 8, 4))
    with on("mpi", bucket_mb=0.0001):  # so that gradients and gathers overlap
        train(fw, STEPS[name], lambda p, batch: apply(p, batch[0]).mean(), params)


@pytest.mark.ranks(2)
def test_a_pipeline(fw):
    layers, params = zip(*(px.functional(mlp(fw, 4, 4)) for _ in range(2)), strict=True)
    with px.Mesh(pp=2):
        loss = px.pipeline(layers, microbatches=2, loss=lambda y, x: (y * x).mean())
        train(fw, lambda f: f, loss, loss.place(params))


@pytest.mark.ranks(2)
def test_messages_and_handles(fw):
    with px.Mesh(dp=2) as mesh, no_array_in_a_cycle():
        px.send(x := fw.normal(0, 4), "dp", 1 - mesh.rank)
        px.psum(px.recv(x, "dp", 1 - mesh.rank), "dp", wait=False).wait()
