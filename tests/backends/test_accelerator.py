"""Training on an accelerator, with `simulated_device.py` and `simulated_nccl.py` standing in."""

import copy
import warnings

import pytest
import torch
from frameworks import ACCELERATOR, assert_close
from torch import nn

import pxmap as px
from pxmap.mesh.group import group_of

on_two_gpus = pytest.mark.ranks(2, simulated=True, timeout=20)
TRANSFORMS = {
    "pmap": (px.pmap, 1),
    "shard": (px.shard, 1),
    "shard-layer": (px.shard(gather="layer"), 1),
    "accumulate": (px.pmap, 2),
    "shard-accumulate": (px.shard, 2),
    "distributed": None,
}
MAX_NORM = 0.5


def mesh():
    """Its buckets are so small that the model fills several."""
    return px.Mesh(dp=2, device=ACCELERATOR, config=px.Config(bucket_mb=2**-12, timeout=10))


class Model(nn.Module):
    """Only rows whose first feature is large reach the expert."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, middle = kind, nn.Tanh()
        if kind == "batchnorm":  # three values a row, so that one row is enough
            middle = nn.Sequential(nn.Unflatten(1, (3, 3)), nn.BatchNorm1d(3), nn.Flatten())
        self.layers = nn.Sequential(nn.Linear(4, 9), middle, nn.Linear(9, 9), nn.Linear(9, 3))
        self.expert = nn.Linear(3, 3) if kind == "routed" else None

    def forward(self, x):
        """The loss, and how many items it is a mean over."""
        y = self.layers(x)
        if self.expert is not None and (x[:, 0] > 5).any():
            y = y + self.expert(y) * (x[:, :1] > 5)
        if self.kind != "tokens":
            return y.square().mean(), len(x)
        mask = x[:, :3] > 0
        return (y.square() * mask).sum() / mask.sum().clamp(min=1), mask.sum()


def batch(rows):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    x[0, 0] = 6
    return x


def on_one_device(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x in batches:
        optimizer.zero_grad()
        losses.append(model(x)[0])
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return {name: w.detach() for name, w in model.named_parameters()}, losses[-1].detach()


class Trainer:
    def __init__(self, transform, model):
        transform, steps = TRANSFORMS[transform]
        apply, self.params = px.functional(model.to(ACCELERATOR))
        opt = px.optimizer(torch.optim.SGD, lr=0.1, momentum=0.9)
        mark = px.Mean if model.kind == "tokens" else lambda loss, _: loss
        gradient = px.value_and_grad(lambda params, x: mark(*apply(params, x)))
        gradient = px.accumulate(gradient, steps=steps) if steps > 1 else gradient

        @transform
        def step(params, state, x):
            loss, grads = gradient(params, x)
            grads = px.clip_by_global_norm(grads, MAX_NORM)
            return *opt.update(params, grads, state, donate=True), loss

        self.step, self.state = step, opt.init(self.params)

    def __call__(self, x):
        self.params, self.state, loss = self.step(self.params, self.state, x)
        return loss


class Loop:
    def __init__(self, model):
        self.model = model.to(ACCELERATOR)
        self.params = {name: w.detach() for name, w in model.named_parameters()}
        self.optimizer = px.distributed(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    def __call__(self, x):
        own = x.tensor_split(2)[px.axis_index("dp")]
        loss, count = self.model((own if len(own) else x).to(ACCELERATOR))
        self.optimizer.weight = count if len(own) else 0
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        return px.pmean(loss.detach(), "dp", weight=self.optimizer.weight)


def trainer_for(transform, model):
    return Loop(model) if transform == "distributed" else Trainer(transform, model)


def cases(*kinds):
    """Microbatches refuse BatchNorm, and a live loop gives it each rank's own statistics."""
    refused = {(x, "batchnorm") for x in TRANSFORMS if x.endswith(("accumulate", "distributed"))}
    pairs = [(x, kind) for x in TRANSFORMS for kind in kinds if (x, kind) not in refused]
    return pytest.mark.parametrize(("transform", "kind"), pairs)


def every_ranks(mesh, value):
    return group_of(mesh, ("dp",)).all_gather_object("test", value)


@on_two_gpus
@cases("routed", "batchnorm", "tokens")
def test_training_matches_one_device_with_one_order_of_collectives(transform, kind):
    import simulated_nccl

    rows = 8, 8, 5, 1  # even parts, ragged ones, and an empty one
    model, batches = Model(kind), list(map(batch, rows))
    expected = on_one_device(copy.deepcopy(model), batches)
    simulated_nccl.calls.clear()
    with mesh() as entered, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not check")
        trainer = trainer_for(transform, model)
        loss = list(map(trainer, batches))[-1]
        found = px.gather(trainer.params), loss
        ours, theirs = every_ranks(entered, [call[:2] for call in simulated_nccl.calls])
    assert {x.device.type for x in px.tree.leaves(found)} == {ACCELERATOR}
    assert_close(px.convert(found, "cpu"), expected)
    assert ours == theirs != []


@on_two_gpus
@cases("plain", "batchnorm", "tokens")
def test_the_host_reads_nothing_in_a_steady_step(transform, kind):
    import simulated_device

    with mesh():
        trainer, x = trainer_for(transform, Model(kind)), batch(8).to(ACCELERATOR)
        for _ in range(4):
            simulated_device.reset()
            trainer(x)
    assert not simulated_device.host_reads
    assert not simulated_device.moved


@on_two_gpus
def test_ranks_draw_other_numbers_on_the_device_and_the_seed_repeats_them():
    draw = px.pmap(lambda x: px.all_gather(torch.rand(4, device=x.device), "dp"))
    found = []
    with mesh():
        for _ in range(2):
            torch.manual_seed(0)
            found.append([draw(batch(2)).tolist() for _ in range(2)])
    (first, second), again = found
    assert first[0] != first[1]
    assert first != second
    assert [first, second] == again


@on_two_gpus
def test_the_instruments_count_what_the_host_sees():
    import simulated_device

    x = torch.arange(4.0).to(ACCELERATOR)
    simulated_device.reset()
    (x * 2).sum()
    assert not simulated_device.host_reads
    assert (x[1].item(), x.tolist(), len(x[x > 1])) == (1, [0, 1, 2, 3], 2)
    assert simulated_device.host_reads.total() == 3
    assert simulated_device.moved == {"to host": 16}
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(4)


@on_two_gpus
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_one_batch_that_differs_on_the_devices_is_found_at_the_next_full_check(dtype):
    step, x = px.pmap(lambda x: None), (torch.arange(8) % 3).to(ACCELERATOR, dtype)
    with mesh() as entered:
        for n in range(128):
            step(x.flip(0) if n == 70 and entered.rank else x)
        with pytest.raises(px.PxmapError, match="x differed between the ranks in one of the last"):
            step(x)
        for _ in range(128):
            step(x)


def unguarded_mean(w, x, column=0):
    """It is NaN on a part that has no items."""
    mask = x[:, column] > 0
    return ((x @ w).square() * mask).sum() / mask.sum(), mask.sum()


def one_count(w, x):
    return px.Mean(*unguarded_mean(w, x))


def two_counts(w, x):
    return one_count(w, x) + px.Mean(*unguarded_mean(w, x, 1))


def uneven_items():
    """Weights, and a batch whose first half has no items in column 0."""
    return torch.tensor([1.0, 2.0]), torch.tensor([[-1.0, 1], [-2, 2], [1, -1], [3, 1]])


@on_two_gpus
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("loss", [one_count, two_counts])
def test_counts_stay_on_the_device_and_a_part_with_none_adds_nothing(loss, steps):
    import simulated_device

    def with_aux(w, x):
        return loss(w, x), px.Mean(x[:, :, None].mean(0), (x[:, 0] < 9).sum())

    w, x = uneven_items()
    value = sum(term.value for term in loss(w.requires_grad_(), x).terms)
    expected = (value.detach(), x[:, :, None].mean(0)), torch.autograd.grad(value, w)[0]
    gradient = px.value_and_grad(with_aux, has_aux=True, check=False)
    with mesh():
        step = px.pmap(px.accumulate(gradient, steps=steps) if steps > 1 else gradient)
        w, x = px.convert(uneven_items(), ACCELERATOR)
        for _ in range(4):
            simulated_device.reset()
            found = step(w, x)
    assert not simulated_device.host_reads
    assert not simulated_device.moved
    assert_close(px.convert(found, "cpu"), expected)


@pytest.mark.ranks(1, 2, simulated=True, timeout=20)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_live_loop_weighs_by_counts_on_the_device(accumulate):
    import simulated_device

    w, x = uneven_items()
    expected = torch.autograd.grad(unguarded_mean(w.requires_grad_(), x)[0], w)[0]
    with px.Mesh(dp=-1) as entered:
        w, x = px.convert(uneven_items(), ACCELERATOR)
        sgd = torch.optim.SGD([w.requires_grad_()], lr=0)
        optimizer = px.distributed(sgd, accumulate=accumulate)
        for _ in range(4):
            simulated_device.reset()
            for part in x.chunk(entered.size)[entered.rank].chunk(accumulate):
                optimizer.zero_grad()
                loss, optimizer.weight = unguarded_mean(w, part)
                loss.backward()
                optimizer.step()
        assert not simulated_device.host_reads
        assert_close(w.grad.cpu(), expected)
        unguarded_mean(w, x)[0].backward()
        optimizer.weight += 1
        with pytest.raises(px.PxmapError, match=r"Set it before backward\(\)"):
            optimizer.step()


@on_two_gpus
def test_pmean_leaves_a_weight_on_the_device():
    import simulated_device

    with mesh() as entered:
        x = torch.tensor([1.0, 4.0][entered.rank]).to(ACCELERATOR)
        count, on_cpu = (x > 0) * (1 + entered.rank), x.cpu()
        simulated_device.reset()
        found = [
            px.pmean(x, "dp", weight=count),
            px.pmean(x, "dp", weight=count if entered.rank else 4),
            px.pmean(x / entered.rank, "dp", weight=count - 1),
            px.pmean(x, "dp", weight=count - 2),
        ]
        assert not simulated_device.host_reads
        assert px.pmean(x if entered.rank else on_cpu, "dp", weight=count).item() == 3
    assert_close(torch.stack(found[:3]).cpu(), torch.tensor([3.0, 2, 4]))
    assert found[3].isnan()
