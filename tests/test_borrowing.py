"""Under `shard`, large parts that stay put are read in place. Nobody may be able to tell."""

import sys

import pytest
import torch
from frameworks import DEVICE, assert_close, assert_same

import pxmap as px

pytestmark = pytest.mark.skipif(sys.platform != "linux" or DEVICE != "cpu", reason="Linux, on CPU")
STEPS = 8


def start():
    torch.manual_seed(0)
    return {"a": torch.randn(331, 331) / 16, "b": torch.randn(331), "c": torch.randn(331, 333) / 16}


def loss(p, x):
    return (torch.tanh(x @ p["a"] + p["b"]) @ p["c"]).square().mean()


def train(transform, loss=loss, between=lambda n, params: params, mesh=None):
    """The last parameters, and the bytes that the last step gathered."""
    opt, params, mesh = px.optimizer(torch.optim.SGD, lr=0.5), start(), mesh or px.Mesh(dp=-1)

    @transform
    def step(params, state, x):
        return opt.update(params, px.grad(loss)(params, x), state, donate=True)

    state = opt.init(params)
    with mesh:
        for n in range(STEPS):
            mesh.stats(reset=True)
            params, state = step(between(n, params), state, torch.randn(7, 331))
    gathered = sum(each["gather"]["bytes"] for each in mesh.stats().values() if "gather" in each)
    return px.gather(params), gathered


def alone(step):
    return step


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("steps", [1, 2])
def test_training_matches_one_device_and_only_the_bias_travels(steps):
    found, gathered = train(lambda f: px.shard(px.accumulate(f, steps)))
    assert_close(found, train(alone)[0])
    assert 0 < gathered <= 331 * 4


@pytest.mark.ranks(4)
def test_hybrid_sharding():
    found, gathered = train(lambda f: px.pmap(px.shard(f, "fsdp")), mesh=px.Mesh(dp=2, fsdp=2))
    assert_close(found, train(alone)[0])
    assert gathered <= 331 * 4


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

    found, _ = train(px.shard, keeping)
    assert_close(found, train(alone)[0])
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
    assert_same(train(px.shard, writing())[0], train(px.shard, writing(), mesh=copied)[0])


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

    found, _ = train(px.shard, between=halve)
    views.clear()
    assert_close(found, train(alone, between=halve)[0])


@pytest.mark.ranks(2)
def test_a_part_may_be_changed_or_replaced_between_steps():
    def change(n, params):
        params["a"] *= 0.9
        if n == 5 and px.axis_index("dp") == 1 and isinstance(params["c"], px.Sharded):
            params["c"].local = params["c"].local.clone()
        return params

    assert_close(train(px.shard, between=change)[0], train(alone, between=change)[0])
