"""Every collective on an accelerator gives what one device computes from all ranks' arrays."""

import time
from unittest import mock

import pytest
import torch
from frameworks import ACCELERATOR, assert_close

import pxmap as px
from pxmap.collectives import parcels
from pxmap.mesh.group import group_of

on_gpus = pytest.mark.ranks(2, 4, simulated=True, timeout=90)


def part(rank, rows):
    """Strided, so that it must be copied."""
    return torch.randn(2, rows, generator=torch.Generator().manual_seed(rank), device="cpu").t()


def cases(size):
    """The collective, its options, each rank's rows, and rank r's result from all the parts."""
    shift, even, stack = [(r, r + 1) for r in range(size - 1)], [2 * size] * size, torch.stack

    def scattered(xs, r):
        return sum(xs).tensor_split(size)[r]

    def exchanged(xs, r):
        return torch.cat([x.tensor_split(size)[r] for x in xs])

    return [
        (px.psum, {}, even, lambda xs, r: sum(xs)),
        (px.psum, {}, [0] * size, lambda xs, r: sum(xs)),
        (px.pmean, {}, even, lambda xs, r: sum(xs) / size),
        (px.pmax, {}, even, lambda xs, r: stack(xs).amax(0)),
        (px.pmin, {}, even, lambda xs, r: stack(xs).amin(0)),
        (px.psum_scatter, {"tiled": True}, [size + 1] * size, scattered),
        (px.psum_scatter, {"tiled": True}, [1] * size, scattered),
        (px.all_gather, {}, even, lambda xs, r: stack(xs)),
        (px.all_gather, {"tiled": True}, [3, 0, 1, 2][:size], lambda xs, r: torch.cat(xs)),
        (px.all_to_all, {"tiled": True}, even, exchanged),
        (px.all_to_all, {"tiled": True}, [0] * size, exchanged),
        (px.ppermute, {"perm": shift}, even, lambda xs, r: xs[r - 1] * (r > 0)),
        (px.broadcast, {"root": 1}, even, lambda xs, r: xs[1]),
    ]


@on_gpus
@pytest.mark.parametrize("wait", [True, False])
def test_collectives_and_their_gradients_stay_on_the_device_in_one_order(wait):
    import simulated_device
    import simulated_nccl

    simulated_nccl.calls.clear()
    with px.Mesh(dp=-1, config=px.Config(timeout=15)) as mesh:
        rank, size = mesh.rank, mesh.shape["dp"]
        for collective, options, rows, reference in cases(size):
            parts = [part(r, n).requires_grad_() for r, n in enumerate(rows)]
            results = [reference(parts, r) for r in range(size)]
            sum(y.square().sum() for y in results).backward()
            x = parts[rank].detach().to(ACCELERATOR).requires_grad_()
            simulated_device.reset()
            y = collective(x, "dp", wait=wait, **options)
            px.barrier("dp")
            y = y if wait else y.wait()
            y.square().sum().backward()
            assert not simulated_device.host_reads, collective
            assert not simulated_device.moved, collective
            grad = torch.zeros_like(parts[rank]) if parts[rank].grad is None else parts[rank].grad
            assert_close((y.detach().cpu(), x.grad.cpu()), (results[rank].detach(), grad))
        own = [call[1] for call in simulated_nccl.calls]
        assert group_of(mesh, ("dp",)).all_gather_object("test", own) == [own] * size
    assert own


@on_gpus
def test_a_collective_in_the_background_has_copied_its_input():
    with px.Mesh(dp=-1) as mesh:
        x = torch.ones(3, device=ACCELERATOR)
        handle = px.psum(x, "dp", wait=False)
        x.zero_()
        assert handle.wait().tolist() == [mesh.shape["dp"]] * 3


def patience(seconds):
    """How long a receiver waits for its sender to come, before the arrays go through the host."""
    return mock.patch.object(parcels, "PATIENCE_SECONDS", seconds)


@on_gpus
@pytest.mark.parametrize("between", [px.psum, None])
def test_all_ranks_may_send_before_they_receive_and_the_arrays_stay_on_the_device(between):
    import simulated_device

    def message(rank):
        return [part(rank, 3), part(rank, 0), part(rank, 2) > 0]

    with px.Mesh(dp=-1, config=px.Config(timeout=15)) as mesh, patience(60):
        rank, size = mesh.rank, mesh.shape["dp"]
        own, shifts = px.convert(message(rank), ACCELERATOR), [1, size - 1, 1]
        simulated_device.reset()
        for shift in shifts:
            px.send((own, shift), "dp", (rank + shift) % size)
        own[0].zero_()
        if between:
            between(own, "dp")
        found = [px.recv((own, 0), "dp", (rank - shift) % size) for shift in shifts]
        px.barrier()
    assert not simulated_device.host_reads
    assert not simulated_device.moved
    assert {x.device.type for arrays, _ in found for x in arrays} == {ACCELERATOR}
    for shift, (arrays, number) in zip(shifts, found, strict=True):
        assert number == shift
        assert all(map(torch.equal, px.convert(arrays, "cpu"), message((rank - shift) % size)))


@pytest.mark.ranks(2, simulated=True)
def test_a_message_arrives_while_its_sender_waits_outside_of_pxmap(tmp_path):
    with px.Mesh(dp=2, config=px.Config(timeout=15)) as mesh, patience(0.01):
        x = part(0, 3).to(ACCELERATOR)
        if mesh.rank:
            assert torch.equal(px.recv(x * 0, "dp", 0), x)
            (tmp_path / "received").touch()
        else:
            px.send(x, "dp", 1)
            while not (tmp_path / "received").exists():
                time.sleep(0.005)


@pytest.mark.ranks(2, simulated=True)
def test_a_message_may_be_refused_or_received_on_the_cpu_or_beside_another_collective():
    with px.Mesh(dp=2, config=px.Config(timeout=15)) as mesh, patience(60):
        x, other = torch.arange(3.0).to(ACCELERATOR), 1 - mesh.rank
        for n in range(3):
            px.send(x + n, "dp", other)
        with pytest.raises(px.PxmapError, match="sent tree as float32"):
            px.recv(x[:2], "dp", other)
        assert torch.equal(px.recv(x.cpu(), "dp", other), x.cpu() + 1)
        early = mesh.rank and px.psum(x, "dp", wait=False)
        assert torch.equal(px.recv(x, "dp", other), x + 2)
        assert torch.equal((early or px.psum(x, "dp", wait=False)).wait(), 2 * x)


@pytest.mark.ranks(2, simulated=True)
def test_the_gradient_of_a_message_stays_on_the_device():
    import simulated_device

    def loss(w, x):
        other = 1 - px.axis_index("dp")
        px.send(w * x, "dp", other)
        return (px.recv(x, "dp", other) * x).mean()

    with px.Mesh(dp=2, config=px.Config(timeout=15)), patience(60):
        step = px.pmap(px.grad(loss, check=False))
        w, x = px.convert((torch.ones(()), torch.tensor([2.0, 3.0])), ACCELERATOR)
        for _ in range(4):
            simulated_device.reset()
            grad = step(w, x)
    assert not simulated_device.moved
    assert grad.item() == 6
