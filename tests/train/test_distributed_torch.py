"""`px.distributed` with the rest of torch: clipping, scalers, schedulers and checkpoints."""

import copy
import gc
import time
import weakref

import models
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import pxmap as px
from pxmap.backends.torch import private

TORCH = FRAMEWORKS["torch"]
each_way = pytest.mark.parametrize("overlap", [False, True])


def mesh_with(overlap):
    """Tiny buckets over MPI, which overlaps even with no spare core."""
    return px.Mesh(dp=2, config=px.Config(transport="mpi", bucket_mb=1e-6, overlap=overlap))


def rank():
    return px.Mesh(dp=-1).rank


def weights(count):
    return [nn.Parameter(torch.tensor(1.0)) for _ in range(count)]


def grads(params):
    return [p.grad if p.grad is None else p.grad.item() for p in params]


@pytest.mark.ranks(2)
@each_way
def test_branches_and_a_parameter_that_no_rank_uses(overlap):
    params = weights(3)
    optimizer = px.distributed(torch.optim.AdamW(params, weight_decay=0.5), mesh=mesh_with(overlap))
    for _ in range(3):
        optimizer.zero_grad()
        (params[rank()] * [4, 6][rank()]).backward()
        assert grads(params) == [2, 3, None]
        optimizer.step()
    assert params[0] < 1
    assert params[2] == 1


@pytest.mark.ranks(2)
def test_buckets_leave_during_the_backward_pass():
    mesh, module = mesh_with(overlap=True), models.mlp(TORCH, 3, 3, 3)
    px.distributed(torch.optim.SGD(module.parameters()), mesh=mesh)
    module(torch.ones(3)).sum().backward()

    def wait_for_a_bucket(_):
        for _ in range(3000):
            if mesh.stats().get("dp", {}).get("gradient", {}).get("calls"):
                return
            time.sleep(0.01)
        pytest.fail("no bucket was reduced before the first layer's gradient")

    mesh.stats(reset=True)
    hidden = module[0](torch.ones(3))
    hidden.register_hook(wait_for_a_bucket)
    module[2](hidden).sum().backward()
    assert_close(module[2].bias.grad, torch.full((3,), 2.0))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_clipping_a_scaler_a_scheduler_and_a_state_dict(accumulate):
    def train(wrap, parts):
        module = models.mlp(TORCH, 4, 6, 2)
        optimizer = torch.optim.Adam(module.parameters(), 0.1, eps=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer, scaler = wrap(optimizer), torch.amp.GradScaler("cpu", init_scale=8)
        for n in range(4):
            x = TORCH.normal(n, 8, 4)
            x[0, 0] = torch.inf if n == 1 else 0  # one rank overflows, and all must skip
            for part in parts(x):
                scaler.scale((module(part) ** 2).mean()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad(set_to_none=n % 2 == 0)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return dict(module.state_dict()), optimizer.state_dict()["state"], scaler.get_scale()

    found = train(
        lambda optimizer: px.distributed(optimizer, accumulate=accumulate),
        lambda x: x.chunk(2)[rank()].chunk(accumulate),
    )
    assert_close(found, train(lambda optimizer: optimizer, lambda x: [x]))
    assert found[2] == 4


@pytest.mark.ranks(2)
@each_way
@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_add_up_until_they_are_cleared(overlap, accumulate):
    a, b = params = weights(2)
    px.distributed(torch.optim.SGD(params), accumulate=accumulate, mesh=mesh_with(overlap))
    for loss in (lambda: a + b), (lambda: a), (lambda: a):
        for _ in range(accumulate):
            torch.autograd.grad(loss(), a)  # which must not count
            (loss() * (1 + 2 * rank())).backward()
    assert grads(params) == [6, 2]


@pytest.mark.ranks(2)
@each_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_that_share_a_weight(overlap, reentrant):
    module, alone = models.mlp(TORCH, 3, 3, 3), models.mlp(TORCH, 3, 3, 3)
    px.distributed(torch.optim.SGD(module.parameters()), accumulate=2, mesh=mesh_with(overlap))
    x = TORCH.normal(0, 4, 3)
    for _ in range(2):
        module.zero_grad()
        for part in x.chunk(2)[rank()]:
            y = module[0](part)
            for _ in range(2):
                y = checkpoint(module[2], y, use_reentrant=reentrant)
            (y**2).mean().backward()
    (alone[2](alone[2](alone[0](x))) ** 2).mean().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (module, alone)))


@pytest.mark.ranks(2)
@each_way
def test_the_loop_goes_on_after_a_failed_backward_pass(overlap):
    a, b = params = weights(2)
    optimizer = px.distributed(torch.optim.SGD(params), mesh=mesh_with(overlap))
    early = a * 2
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (early * b).backward()
    optimizer.zero_grad()
    (a * b * (1 + 2 * rank())).backward()
    assert grads(params) == [2, 2]


@pytest.mark.ranks(2)
def test_groups_frozen_weights_and_a_second_optimizer():
    a, b, c = params = weights(3)
    b.requires_grad_(False)
    c.data += rank()
    px.distributed(torch.optim.SGD([a]), accumulate=5)  # replaced by the next
    optimizer = px.distributed(torch.optim.SGD([a, b], lr=1))
    optimizer.add_param_group({"params": [c], "lr": 2})
    b.requires_grad_()
    (sum(params) * (1 + 2 * rank())).backward()
    optimizer.step()
    assert [p.item() for p in params] == [-1, -1, -3]


@pytest.mark.ranks(2)
def test_gradients_set_by_hand_and_mistakes():
    [a] = params = weights(1)
    optimizer = px.distributed(torch.optim.SGD(params, lr=1))
    a.grad = torch.tensor(1.0 + 2 * rank())
    optimizer.step()
    assert a.item() == -1
    with pytest.raises(px.PxmapError, match=r"rank 1 is in step\(\) with no backward\(\)"):
        optimizer.step() if rank() else (a * 1).backward()
    (a * 1).backward()
    optimizer.weight = 2
    with pytest.raises(px.PxmapError, match=r"Set it before backward\(\)"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_flush_that_leaves_the_step_to_the_loop():
    [a] = params = weights(1)
    optimizer = px.distributed(torch.optim.SGD(params, lr=1), accumulate=4)
    (a * (1 + 2 * rank())).backward()
    optimizer.flush(step=False)
    assert (a.item(), a.grad.item()) == (1, 2)
    nn.utils.clip_grad_value_(params, 0.5)
    optimizer.step()
    assert a.item() == 0.5


@pytest.mark.ranks(2)
def test_a_closure_with_a_line_search():
    def train(wrap, x):
        module = models.mlp(TORCH, 3, 4, 1).double()
        options = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
        optimizer = wrap(torch.optim.LBFGS(module.parameters(), **options))

        def closure():
            optimizer.zero_grad()
            loss = ((module(x) - 1) ** 2).mean()
            loss.backward()
            return loss

        return optimizer.step(closure), dict(module.state_dict())

    x = TORCH.normal(0, 4, 3).double()
    assert_close(train(px.distributed, x.chunk(2)[rank()]), train(lambda optimizer: optimizer, x))


@pytest.mark.ranks(2)
def test_sparse_and_channels_last_gradients_keep_their_layout():
    table, conv = nn.Embedding(4, 2, sparse=True), nn.Conv2d(2, 2, 2)
    conv.to(memory_format=torch.channels_last)
    px.distributed(torch.optim.SGD([table.weight, conv.weight]))
    (table(torch.tensor([rank()])).sum() + conv(torch.ones(1, 2, 2, 2) * rank()).sum()).backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]
    assert conv.weight.grad.stride() == conv.weight.stride()
    assert (conv.weight.grad == 0.5).all()


def test_a_model_can_be_freed():
    module = nn.Linear(2, 2)
    optimizer = px.distributed(torch.optim.SGD(module.parameters()), accumulate=2)
    module(torch.ones(2)).sum().backward()
    weight = weakref.ref(module.weight)
    del module, optimizer
    gc.collect()
    assert weight() is None


def test_torchs_private_running_node_is_set_only_in_a_nested_pass():
    x, seen = torch.ones(1, requires_grad=True), []

    def note(_):
        private.after_backward(lambda: seen.append(private.running_node()))

    def layer(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(note)
        return y

    x.register_hook(note)
    checkpoint(layer, x, use_reentrant=True).backward()
    assert [node is None for node in seen] == [False, True]


def two_layers():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), px.Mesh(dp=-1).rank


@pytest.mark.ranks(2)
def test_groups_may_repeat_a_name():
    first, second, rank = two_layers()
    groups = [{"params": layer.named_parameters()} for layer in (first, second)]
    optimizer = px.distributed(torch.optim.SGD(groups))
    x = torch.full((2,), 1.0 + rank)
    (first(x) + second(x)).sum().backward()
    assert first.weight.grad.tolist() == second.weight.grad.tolist() == [[1.5, 1.5]] * 2
    optimizer.step()


@pytest.mark.ranks(2)
def test_optimizers_of_like_shapes_are_told_apart():
    *heads, rank = two_layers()
    heads[1].load_state_dict(heads[0].state_dict())
    _optimizers = [px.distributed(torch.optim.SGD(head.parameters())) for head in heads]
    with pytest.raises(px.PxmapError, match=r"rank 0 is in backward\(\) for optimizer"):
        heads[rank](torch.ones(2)).sum().backward()


@pytest.mark.ranks(2)
def test_a_window_that_another_models_pass_fills_is_reported():
    generator, critic, _ = two_layers()
    optimizer = px.distributed(torch.optim.SGD(critic.parameters()), accumulate=2)
    critic(torch.ones(2)).sum().backward()
    optimizer.step()
    critic(generator(torch.ones(2))).sum().backward()
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match="as in a GAN"):
        critic(torch.ones(2)).sum().backward()


def test_a_pass_of_weight_zero_that_clears_earlier_ones_is_reported():
    [a] = params = weights(1)
    optimizer = px.distributed(torch.optim.SGD(params))
    (a * 2).backward()
    optimizer.weight = 0
    with pytest.warns(UserWarning, match=r"cleared \.grad.*use accumulate"):
        (a * 3).backward()
