"""Pipelines on an accelerator, where a send holds up its queue until the receive is reached."""

import concurrent.futures

import pytest
import torch
from frameworks import ACCELERATOR, FRAMEWORKS, assert_close
from models import module_value_and_grad
from stacks import SCHEDULES
from test_pipeline_function import loss_of, mean_loss, network, tokens

import pxmap as px
from pxmap.errors import RankError
from pxmap.mesh.group import group_of


def on_gpus(*sizes):
    return pytest.mark.ranks(*sizes, simulated=True, timeout=90)


def mesh(**axes):
    return px.Mesh(**axes, device=ACCELERATOR, config=px.Config(timeout=20))


def dense(p, x):
    return torch.tanh(x @ p["w"])


#: The last layer borrows the first one's weight, and no layer reads "unused".
LAYERS = [(key, dense) for key in "abcdefga"]


def weights():
    draw = torch.Generator().manual_seed(0)
    params = {key: {"w": torch.randn(3, 3, generator=draw, device="cpu")} for key in "abcdefg"}
    params["b"]["unused"] = torch.ones(2, device="cpu")
    return params


def batch(rows):
    """Its first rows have no items, so the first microbatch's mean is NaN."""
    x, y = torch.randn(2, rows, 3, generator=torch.Generator().manual_seed(rows), device="cpu")
    return x, (y, torch.arange(rows, device="cpu") >= rows // 2)


def row_mean(output, target):
    return (output - target[0]).square().mean()


def item_mean(output, target):
    y, mask = target
    return px.Mean(((output - y).square().sum(1) * mask).sum() / mask.sum(), mask.sum())


def two_means(output, target):
    return item_mean(output, target) + item_mean(2 * output, (target[0], target[1] | True))


def label_mean(output, target):
    return torch.nn.functional.cross_entropy(output, target[1] * 101 - 100)


def on_one_device(loss, data):
    params = px.tree.map(torch.Tensor.requires_grad_, weights())
    x, target = data
    for key, layer in LAYERS:
        x = layer(params[key], x)
    value = loss(x, target)
    value = sum(term.value for term in value.terms) if hasattr(value, "terms") else value
    value.backward()
    return value.detach(), px.tree.map(
        lambda w: 0 * w.detach() if w.grad is None else w.grad, params
    )


def assert_one_order(entered, calls):
    """Replay every rank's transfers, each of which ends only while both ranks are in it."""
    queues = group_of(entered, ("pp",)).all_gather_object("test", [x[1:] for x in calls])
    queues = [[x for x in queue if x[0].startswith(("send", "recv"))] for queue in queues]
    assert all(queues)
    while any(queues):
        heads = [queue[0] if queue else ("", 0) for queue in queues]
        halves = [(name.replace("send", "recv"), n) for name, n in heads if "send" in name]
        met = [half for half in halves if half in heads]
        assert met, heads
        for queue, (name, n) in zip(queues, heads, strict=True):
            if (name.replace("send", "recv"), n) in met:
                queue.pop(0)


@on_gpus(2, 4)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_pipeline_matches_one_device_and_a_steady_step_stays_there(schedule):
    import simulated_device
    import simulated_nccl

    simulated_nccl.calls.clear()
    with mesh(pp=-1) as entered:
        for loss in row_mean, item_mean:
            f = px.pipeline(LAYERS, microbatches=4, loss=loss, schedule=schedule)
            step, data = px.value_and_grad(f, check=False), px.convert(batch(7), ACCELERATOR)
            params = f.place(weights())
            for _ in range(3):
                simulated_device.reset()
                found = step(params, data)
            assert not simulated_device.host_reads
            assert not simulated_device.moved
            assert_close(px.convert(px.gather(found), "cpu"), on_one_device(loss, batch(7)))
        assert_one_order(entered, simulated_nccl.calls)


@on_gpus(2)
def test_the_checks_and_evaluation_run_with_weights_that_are_not_placed():
    import simulated_device

    with mesh(pp=2):
        f = px.pipeline(LAYERS, microbatches=2, loss=item_mean)
        step, (params, data) = px.value_and_grad(f), px.convert((weights(), batch(5)), ACCELERATOR)
        for _ in range(4):
            simulated_device.reset()
            found = step(params, data), f(params, data)
        assert not simulated_device.host_reads
    expected = on_one_device(item_mean, batch(5))
    assert_close(px.convert(found, "cpu"), (expected, expected[0]))


@on_gpus(4)
@pytest.mark.parametrize("loss", [row_mean, item_mean, label_mean, two_means])
def test_a_pipeline_in_pmap_matches_one_device_when_a_rank_has_no_rows_or_no_items(loss):
    import simulated_device

    with mesh(dp=2, pp=2):
        f = px.pipeline(LAYERS, microbatches=2, loss=loss)
        step, params = (
            px.pmap(px.value_and_grad(f, check=False), in_axes=(None, 0)),
            f.place(weights()),
        )
        for rows in 1, 7, 7, 7:
            data = px.convert(batch(rows), ACCELERATOR)
            simulated_device.reset()
            found = step(params, data)
            reads = simulated_device.host_reads.copy()
            assert_close(px.convert(px.gather(found), "cpu"), on_one_device(loss, batch(rows)))
    assert not reads


@on_gpus(4)
def test_a_stage_that_fails_leaves_no_transfer_half_done():
    calls = []

    def failing(p, x):
        calls.append(None)
        if len(calls) == 2:
            raise ZeroDivisionError("the second microbatch")
        return dense(p, x)

    with mesh(pp=4):
        layers = [*LAYERS[:2], ("c", failing), *LAYERS[3:]]
        f = px.pipeline(layers, microbatches=4, loss=row_mean)
        step, params = px.value_and_grad(f, check=False), f.place(weights())
        calls += [None] * 2
        step(params, batch(7))
        calls.clear()
        with pytest.raises((ZeroDivisionError, RankError), match="the second microbatch"):
            step(params, batch(7))
        calls += [None] * 2
        found = px.gather(step(params, batch(7)))
    assert_close(px.convert(found, "cpu"), on_one_device(row_mean, batch(7)))


@on_gpus(2)
def test_the_stand_in_holds_a_send_and_all_behind_it_until_the_receive():
    import simulated_device

    with mesh(pp=2) as entered:
        group, x = group_of(entered, ("pp",)), torch.full((2,), entered.rank, device=ACCELERATOR)
        link, sends = group.ready([str(x.device)] * 2), entered.rank == 0
        link.transfer(1 - entered.rank, [x], sends)  # makes the pair's communicator
        if sends:
            link.transfer(1, [x], sends)
            behind = simulated_device.enqueue(lambda: None, [])
            assert concurrent.futures.wait([behind], 0.2).not_done
        px.barrier()
        if not sends:
            link.transfer(0, [x], sends)
        assert x.tolist() == [0, 0]


@on_gpus(2, 3)
def test_a_function_matches_one_device_and_a_steady_step_stays_there():
    import simulated_device
    import simulated_nccl

    fw = FRAMEWORKS["torch"]
    with torch.device("cpu"):
        model, data = network(fw).cpu(), px.convert(tokens(fw), "cpu")
        expected = module_value_and_grad(model, lambda m: mean_loss(fw, m, data))
    apply, params = px.functional(model)
    simulated_nccl.calls.clear()
    with mesh(pp=-1) as entered:
        loss = px.pipeline(loss_of(fw, apply), microbatches=3)
        params, data = loss.place(params), px.convert(data, ACCELERATOR)
        for _ in range(4):
            simulated_device.reset()
            found = px.value_and_grad(loss)(params, data)
        assert not simulated_device.host_reads
        assert not simulated_device.moved
        alone = px.pipeline(loss_of(fw, apply), microbatches=1)(params, data)
        assert_close(px.convert((px.gather(found), alone), "cpu"), (expected, expected[0]))
        assert_one_order(entered, simulated_nccl.calls)
