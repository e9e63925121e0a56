"""tensor_parallel on the simulated accelerator, with a kernel that is not deterministic."""

import pytest
import torch
from frameworks import assert_close

import pxmap as px

pytestmark = pytest.mark.ranks(2, simulated=True, timeout=30)
PLAN = {"up": "column", "down": "row"}


def weights():
    torch.manual_seed(0)
    shapes = {"first": (4, 4), "up": (6, 4), "down": (4, 6), "scale": (6,), "unused": (2,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def loss(params, x, noise=0.0):
    x = px.linear(x, params["first"]) * (1 + noise)
    y = px.linear(px.linear(x, params["up"]).tanh(), params["down"]) * (1 + noise)
    return y.square().mean()


@pytest.mark.parametrize("inside", [True, False])
def test_replicas_stay_equal_and_the_host_reads_nothing(inside):
    import simulated_device

    params, x = weights(), torch.randn(5, 4)
    expected = px.value_and_grad(loss)(params, x)
    with px.Mesh(tp=2, device="sim") as mesh:

        def noisy(params, x):
            return loss(params, x, 1e-6 * mesh.rank)

        if inside:
            step = px.tensor_parallel(px.value_and_grad(noisy), PLAN)
        else:
            step = px.value_and_grad(px.tensor_parallel(noisy, PLAN))
        params, x = px.convert((params, x), "sim")
        for _ in range(4):
            simulated_device.reset()
            value, grads = step(params, x)
        assert not simulated_device.host_reads
        assert not simulated_device.moved
        for first, second in px.all_gather([value, grads["first"]], "tp"):
            assert torch.equal(first, second)
        assert_close(px.convert(px.gather((value, grads)), "cpu"), expected)


def test_results_are_made_equal_but_a_real_difference_is_refused():
    with px.Mesh(tp=2, device="sim") as mesh:
        params, x = weights(), torch.randn(5, 4)
        evaluate = px.tensor_parallel(lambda p, x: loss(p, x, 1e-6 * mesh.rank), PLAN)
        for _ in range(3):
            assert torch.equal(*px.all_gather(evaluate(params, x), "tp"))
        with pytest.raises(px.PxmapError, match="result differs"):
            px.tensor_parallel(lambda p, x: loss(p, x) + mesh.rank, PLAN)(params, x)


def test_a_gradient_that_each_rank_has_a_share_of_is_left_for_psum():
    def scaled(params, x):
        scale = params["scale"].chunk(px.axis_size("tp"))[px.axis_index("tp")]
        return px.linear(px.linear(x, params["up"]) * scale, params["down"]).square().mean()

    def gradient(params, x):
        return px.psum(px.grad(scaled)(params, x)["scale"], "tp")

    params, x = weights(), torch.randn(5, 4)
    with px.Mesh(tp=2, device="sim"):
        found = px.tensor_parallel(gradient, PLAN)(params, x)
    scale = params["scale"].requires_grad_()
    whole = ((x @ params["up"].T * scale) @ params["down"].T).square().mean()
    assert_close(found.cpu(), torch.autograd.grad(whole, scale)[0])


def test_a_collective_beside_the_loss_costs_no_read_and_one_inside_it_is_refused():
    import simulated_device

    def with_total(params, x, used):
        value = loss(params, x)
        total = px.psum(value, "tp")
        return total if used else value, total

    with px.Mesh(tp=2, device="sim"):
        step = px.tensor_parallel(px.value_and_grad(with_total, has_aux=True), PLAN)
        params, x = px.convert((weights(), torch.randn(5, 4)), "sim")
        for _ in range(4):
            simulated_device.reset()
            step(params, x, False)
        assert not simulated_device.host_reads
        assert not simulated_device.moved
        # The simulated device cannot pass an error on from its backward pass.
        refused = pytest.raises(px.PxmapError, match="the loss depends on psum")
        with torch.autograd.set_multithreading_enabled(False), refused:
            step(params, x, True)
