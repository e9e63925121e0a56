"""Every collective on an accelerator gives what one device computes from all ranks' arrays."""

import pytest
import torch
from frameworks import ACCELERATOR, assert_close

import pxmap as px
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


@on_gpus
def test_all_ranks_may_send_before_they_receive_and_sum_in_between():
    with px.Mesh(dp=-1) as mesh:
        rank, size = mesh.rank, mesh.shape["dp"]
        own = [part(rank, rows).to(ACCELERATOR) for rows in (3, 0)]
        px.send(own, "dp", (rank + 1) % size)
        px.psum(own, "dp")
        found = px.recv(own, "dp", (rank - 1) % size)
    assert {x.device.type for x in found} == {ACCELERATOR}
    assert_close([x.cpu() for x in found], [part((rank - 1) % size, rows) for rows in (3, 0)])
