"""Under `shard`, large parts that stay put are read in place. Nobody may be able to tell."""

import gc
import itertools
import os
import pathlib
import sys

import pytest
import torch
from frameworks import DEVICE, assert_close, assert_same

import pxmap as px
from pxmap.errors import UsageError
from pxmap.sharding import zero_copy
from pxmap.transport import common

pytestmark = pytest.mark.skipif(sys.platform != "linux" or DEVICE != "cpu", reason="Linux, on CPU")
STEPS = 8
RUNS = itertools.count()


def start():
    torch.manual_seed(0)
    return {"a": torch.randn(331, 331) / 16, "b": torch.randn(331), "c": torch.randn(331, 333) / 16}


def loss(p, x):
    return (torch.tanh(x @ p["a"] + p["b"]) @ p["c"]).square().mean()


def train(transform, loss=loss, between=lambda n, params: params, mesh=None):
    """The last parameters, and the bytes that the last step gathered."""
    opt, params = px.optimizer(torch.optim.SGD, lr=0.5), start()
    # On an equal mesh, what earlier tests did would decide whether the parts move.
    mesh = mesh or px.Mesh(dp=-1, **{f"run{next(RUNS)}": 1})

    @transform
    def step(params, state, x):
        return opt.update(params, px.grad(loss, check=False)(params, x), state, donate=True)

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


@pytest.mark.ranks(2)
def test_one_model_after_another_is_read_in_place():
    for _ in range(4):
        assert train(px.shard, mesh=px.Mesh(dp=2))[1] <= 331 * 4


@pytest.mark.ranks(2)
def test_many_live_models_hold_few_descriptors():
    before, step = mappings(), px.shard(px.grad(loss, check=False))
    with px.Mesh(dp=2, many=1), pytest.MonkeyPatch.context() as patch:
        patch.setattr(zero_copy, "_MOST_HOMES", 2)
        for params in (models := [px.scatter(start(), "dp") for _ in range(3)]):
            for _ in range(STEPS):
                step(params, torch.ones(2, 331))
        assert mappings() - before == 2 * (len(models) - 1)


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
def test_a_part_that_changes_between_microbatches_is_copied_or_refused():
    found, gathered = train(lambda f: with_changes(0, f))
    assert_close(found, train(alone)[0])
    assert gathered > 331 * 331
    with pytest.raises(UsageError, match="changed in place while other ranks"):
        train(lambda f: with_changes(5, f))


def mappings():
    gc.collect()
    return pathlib.Path("/proc/self/maps").read_text().count("memfd:pxmap")


@pytest.mark.ranks(2)
def test_a_loss_that_raises_leaves_no_memory_behind():
    before, calls = mappings(), iter(range(STEPS))

    def failing(p, x):
        if next(calls) == 5:
            assert mappings() > before
            raise MemoryError
        return loss(p, x)

    with pytest.raises(MemoryError):
        train(px.shard, failing)
    assert mappings() == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("table", "first"), [("/dev/zero", 0), (f"{os.devnull}/unreadable", 4)])
def test_without_a_true_page_table_a_write_still_lasts_for_one_step(table, first):
    calls = iter(range(STEPS))

    def spoiling(p, x):
        n = next(calls)
        if n >= first and px.axis_index("dp") == 1:
            patch.setattr(common, "_PAGE_TABLE", table)
        value = loss({key: w.clone() for key, w in p.items()}, x)
        if n == 5:
            p["a"].data.zero_()
        return value

    with pytest.MonkeyPatch.context() as patch:
        found, _ = train(px.shard, spoiling)
    assert_close(found, train(alone)[0])


@pytest.mark.ranks(2)
def test_the_swap_check_does_not_turn_loans_into_copies():
    loans, lend = [], common.Common.lend

    def noting(self):
        loans.append(not (memory := lend(self)).flags.owndata)
        return memory

    with px.Mesh(dp=-1, **{f"run{next(RUNS)}": 1}), pytest.MonkeyPatch.context() as patch:
        patch.setattr(common.Common, "lend", noting)
        params, step = px.scatter(start()), px.shard(px.grad(loss))
        for _ in range(4):
            step(params, torch.randn(7, 331))
    assert loans
    assert all(loans)
