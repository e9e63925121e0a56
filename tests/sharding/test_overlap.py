"""What runs beside compute on an accelerator, by the order of starts, waits and layers."""

import copy
from unittest import mock

import pytest
import torch
from frameworks import ACCELERATOR, assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import pxmap as px
from pxmap.backends.torch import on_device
from pxmap.mesh.group import group_of

on_two_gpus = pytest.mark.ranks(2, simulated=True, timeout=30)
LAYERS, WIDTH = 4, 8
KINDS = {"_allgather_base": "gather", "_reduce_scatter_base": "reduce", "allreduce": "reduce"}


def mesh():
    """A bucket holds one layer."""
    config = px.Config(bucket_mb=4 * WIDTH**2 / 2**20, timeout=20)
    return px.Mesh(dp=2, device=ACCELERATOR, config=config)


def recorded(found):
    import simulated_nccl

    beside = on_device.beside

    def recording(device, work):
        before = len(simulated_nccl.calls)
        wait = beside(device, work)
        [kind] = {KINDS[call[1]] for call in simulated_nccl.calls[before:]}
        name = f"{kind} {sum(x.startswith(f'start {kind}') for x in found)}"
        found.append(f"start {name}")
        return lambda: found.append(f"wait {name}") or wait()

    return mock.patch.object(on_device, "beside", recording)


class Layer(nn.Linear):
    def __init__(self, name, note, norm):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.name, self.note = name, note
        self.norm = nn.BatchNorm1d(WIDTH, affine=False) if norm else nn.Identity()

    def forward(self, x):
        self.note(f"forward {self.name}")
        y = super().forward(self.norm(x))
        if y.requires_grad:
            y.register_hook(lambda _: self.note(f"backward {self.name}"))
        return y


def model(note, norm):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(k, note, norm) for k in range(LAYERS)))


def token_mean(y):
    return px.Mean(y.mean(), (y > 0).sum())


def steady_step(transform, kind="rows"):
    events, norm = [], kind == "batchnorm"
    loss = token_mean if kind == "tokens" else torch.mean
    apply, params = px.functional(model(lambda x: events.append(x), norm).to(ACCELERATOR))
    step = transform(px.grad(lambda params, x: loss(apply(params, x)), check=False))
    with mesh(), recorded(events):
        for _ in range(3):
            events.clear()
            step(params, torch.randn(4, WIDTH).to(ACCELERATOR))
    return events


@on_two_gpus
def test_each_layer_runs_beside_the_next_gather_and_the_last_reduction():
    assert ", ".join(steady_step(px.shard(gather="layer"))) == (
        "start gather 0, forward 0, "
        "wait gather 0, start gather 1, forward 1, "
        "wait gather 1, start gather 2, forward 2, "
        "wait gather 2, forward 3, "
        "start gather 3, backward 3, start reduce 0, "
        "wait gather 3, start gather 4, backward 2, wait reduce 0, start reduce 1, "
        "wait gather 4, start gather 5, backward 1, wait reduce 1, start reduce 2, "
        "wait gather 5, backward 0, wait reduce 2"
    )


@on_two_gpus
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
@pytest.mark.parametrize("kind", ["rows", "batchnorm", "tokens"])
def test_every_bucket_but_the_last_starts_during_the_backward_pass(transform, kind):
    found = steady_step(transform, kind)[LAYERS:]
    assert ", ".join(found) == (
        "backward 3, start reduce 0, backward 2, start reduce 1, backward 1, start reduce 2, "
        "backward 0, start reduce 3, wait reduce 0, wait reduce 1, wait reduce 2, wait reduce 3"
    )


class Irregular(nn.Module):
    """Its layers run out of order, twice, in a checkpoint or never, and one is partly frozen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.layers[1].weight.requires_grad_(False)

    def forward(self, x):
        for k in 0, 1, 1, 3:
            x = self.layers[k](x).tanh()
        x = checkpoint(self.layers[2], x, use_reentrant=False)
        return self.layers[3](x).square().mean()


@on_two_gpus
@pytest.mark.parametrize("rows", [3, 1])
def test_reductions_that_are_waited_for_late_give_one_devices_gradient(rows):
    module, x = Irregular(), torch.randn(rows, WIDTH)
    plain = copy.deepcopy(module)
    plain(x).backward()
    apply, params, frozen = px.functional(module.to(ACCELERATOR), frozen=True)
    gradient = px.grad(lambda params, frozen, x: apply(params | frozen, x), check=False)
    with mesh():
        step = px.shard(gradient, gather="layer", in_axes=(None, None, 0))
        found = px.convert(px.gather(step(params, frozen, x)), "cpu")
    weights = {name: w for name, w in plain.named_parameters() if w.requires_grad}
    assert_close(found, {k: 0 * w.data if w.grad is None else w.grad for k, w in weights.items()})


@pytest.mark.ranks(4, simulated=True, timeout=90)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_buckets_leave_between_the_split_layers_in_one_order(transform):
    import simulated_device
    import simulated_nccl

    left, blocks = [], range(LAYERS)

    def buckets():
        return sum(
            call[1] in ("allreduce", "_reduce_scatter_base") for call in simulated_nccl.calls
        )

    def loss(params, x):
        x = x * params["scale"]
        if x.requires_grad:
            x.register_hook(lambda _: left.append(buckets()))
        for k in blocks:
            x = px.linear(px.linear(x, params[f"up{k}"]).tanh(), params[f"down{k}"])
        return x.square().mean()

    torch.manual_seed(0)
    params = {
        f"{name}{k}": torch.randn(WIDTH, WIDTH) / 2 for k in blocks for name in ("up", "down")
    }
    params["scale"], batch = torch.ones(WIDTH), torch.randn(4, WIDTH)
    expected = {rows: px.value_and_grad(loss)(params, batch[:rows]) for rows in (1, 3, 4)}
    config = px.Config(bucket_mb=2 * WIDTH**2 / 2**20, timeout=20)
    with px.Mesh(dp=2, tp=2, device=ACCELERATOR, config=config) as entered:
        gradient = transform(px.value_and_grad(loss, check=False))
        step = px.tensor_parallel(gradient, {"up*": "column", "down*": "row"})
        params, batch = px.convert((params, batch), ACCELERATOR)
        for rows in 4, 1, 3, 4:
            simulated_nccl.calls.clear()
            simulated_device.reset()
            found = step(params, batch[:rows])
            seen, total = simulated_device.host_reads + simulated_device.moved, buckets()
            own = [call[1] for call in simulated_nccl.calls]
            assert group_of(entered, ("dp", "tp")).all_gather_object("test", own) == [own] * 4
            assert_close(px.convert(px.gather(found), "cpu"), expected[rows])
    assert not seen
    assert left[-1] == total - 1 == 2 * LAYERS
