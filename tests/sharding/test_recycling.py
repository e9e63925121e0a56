"""A step under `shard` uses the memory of the one before it. Nobody may be able to tell."""

import time
import weakref

import numpy as np
import pytest
import torch
from frameworks import DEVICE, assert_close, assert_same

import pxmap as px
from pxmap.backends import flat_layout

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="only host memory is recycled")
STEPS = 8


def start():
    torch.manual_seed(0)
    return {"a": torch.randn(331, 331) / 16, "b": torch.randn(331), "c": torch.randn(331, 333) / 16}


def loss(p, x):
    return (torch.tanh(x @ p["a"] + p["b"]) @ p["c"]).square().mean()


def train(transform, loss=loss, between=lambda n, params: params, mesh=None):
    opt, params = px.optimizer(torch.optim.SGD, lr=0.5), start()

    @transform
    def step(params, state, x):
        return opt.update(params, px.grad(loss, check=False)(params, x), state, donate=True)

    state = opt.init(params)
    with mesh or px.Mesh(dp=-1):
        for n in range(STEPS):
            params, state = step(between(n, params), state, torch.randn(7, 331))
    return px.gather(params)


def alone(step):
    return step


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("steps", [1, 2])
def test_training_matches_one_device(steps):
    found = train(lambda f: px.shard(px.accumulate(f, steps)))
    assert_close(found, train(alone))


@pytest.mark.ranks(4)
def test_hybrid_sharding():
    found = train(lambda f: px.pmap(px.shard(f, "fsdp")), mesh=px.Mesh(dp=2, fsdp=2))
    assert_close(found, train(alone))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_weight_that_the_loss_keeps_does_not_change(in_numpy):
    kept, calls = [], iter(range(STEPS))

    def view(w):
        return w.detach().numpy()[200:] if in_numpy else w

    def keeping(p, x):
        if next(calls) >= 4 and px.axis_index("dp") == 0:
            kept.append((view(p["c"]), view(p["c"].clone())))
        return loss(p, x)

    found = train(px.shard, keeping)
    assert_close(found, train(alone))
    for weight, copy in kept:
        assert_same(weight, copy)


@pytest.mark.ranks(2)
def test_what_the_loss_writes_lasts_for_one_step_as_with_a_copy():
    def writing():
        calls = iter(range(STEPS))

        def clipped(p, x):
            if next(calls) == 4:
                p["a"].data[3::200].clamp_(-0.01, 0.01)
            return loss(p, x)

        return clipped

    copied = px.Mesh(dp=2, config=px.Config(transport="mpi"))
    assert_same(train(px.shard, writing()), train(px.shard, writing(), mesh=copied))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["torch", "numpy", "dlpack"])
def test_a_part_does_not_move_away_from_its_views(kind):
    view = {"torch": torch.detach, "numpy": torch.Tensor.numpy, "dlpack": torch.from_dlpack}[kind]
    views = []

    def halve(n, params):
        if n == 1:
            views.append(view(getattr(params["a"], "local", params["a"])))
        for x in views:
            x *= 0.5
        return params

    found = train(px.shard, between=halve)
    views.clear()
    assert_close(found, train(alone, between=halve))


@pytest.mark.ranks(2)
def test_a_part_may_be_changed_or_replaced_between_steps():
    def change(n, params):
        params["a"] *= 0.9
        if n == 5 and px.axis_index("dp") == 1 and isinstance(params["c"], px.Sharded):
            params["c"].local = params["c"].local.clone()
        return params

    assert_close(train(px.shard, between=change), train(alone, between=change))


@pytest.mark.ranks(2)
def test_a_part_stays_in_memory_that_torch_shares_between_processes():
    def share(n, params):
        if n == 1:
            params["a"].local.share_memory_()
        assert n < 1 or params["a"].local.is_shared()
        return params

    train(px.shard, between=share)


def with_changes(first, step):
    """Changes a weight and changes it back, in each microbatch from step `first` on."""
    calls = iter(range(2 * STEPS))

    def changing(params, state, x):
        if next(calls) >= 2 * first:
            for factor in 4, 0.25:
                params["a"] *= factor
        return step(params, state, x)

    return px.shard(px.accumulate(changing, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", [0, 5])
def test_a_part_that_changes_between_microbatches(first):
    found = train(lambda f: with_changes(first, f))
    assert_close(found, train(alone))


@pytest.mark.ranks(2)
def test_memory_is_used_again_unless_a_gradient_is_kept():
    addresses = []

    def noting(p, x):
        addresses.append(p["c"].data_ptr())
        return loss(p, x)

    with px.Mesh(dp=2):
        params, step = px.scatter(start()), px.shard(px.grad(noting, check=False))
        batches = torch.randn(4, 7, 331)
        kept = [step(params, x) for x in batches]
        assert_close(px.gather(kept), [px.grad(loss)(start(), x) for x in batches])
    assert len(set(addresses[1:])) == 1


def test_idle_memory_is_freed(monkeypatch):
    monkeypatch.setattr(flat_layout, "_KEPT_SECONDS", 0.01)
    pool, dtype = flat_layout.BufferPool(smallest=1), np.dtype("u1")
    kept = pool.empty((8,), dtype)
    block = weakref.ref(pool.empty((8,), dtype).base.base.obj)
    deadline = time.monotonic() + 30
    while block() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert block() is None
    assert len(kept) == 8
