"""Each collective's derivatives, against the framework's autodiff of a one-device function."""

import itertools

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close
from meshes import each_transport, on
from optional import mx
from torch.autograd import forward_ad

import pxmap as px

TORCH, MLX = FRAMEWORKS.values()


def cases(xp, n):
    """The collective, its options, and rank `r`'s result from the stack `x` of all inputs."""
    top, bottom = (xp.amax, xp.amin) if xp is torch else (xp.max, xp.min)
    shift = [(i, i + 1) for i in range(n - 1)]
    return [
        (px.psum, {}, lambda x, r: x.sum(0)),
        (px.pmean, {}, lambda x, r: x.mean(0)),
        (px.all_gather, {"axis": 1}, lambda x, r: x.swapaxes(0, 1)),
        (px.all_gather, {"tiled": True}, lambda x, r: x.reshape(-1, 2)),
        (px.psum_scatter, {}, lambda x, r: x.sum(0)[r]),
        (px.all_to_all, {"concat_axis": 1}, lambda x, r: x[:, r].T),
        (px.ppermute, {"perm": shift}, lambda x, r: x[r - 1] * (r > 0)),
        (px.broadcast, {"root": n - 1}, lambda x, r: x[-1]),
        (px.pmax, {}, lambda x, r: top(x, 0)),
        (px.pmin, {}, lambda x, r: bottom(x, 0)),
    ]


def score(y, rank):
    return ((y + rank) ** 3).sum() / 10


def through(collective, options, wait=True):
    """The collective as a function of one array, which travels beside leaves with no gradient."""

    def f(x):
        fw = TORCH if isinstance(x, torch.Tensor) else MLX
        ones = np.ones(x.shape, "i4")
        result = collective([fw.array(ones), x, fw.array(ones, "f4")], "dp", **options, wait=wait)
        return (result if wait else result.wait())[1]

    return f


def summed_scores(plain, n):
    return lambda x: sum(score(plain(x, r), r) for r in range(n))


@pytest.mark.ranks(1, 2, 3)
@each_transport
@pytest.mark.parametrize("wait", [True, False])
def test_native_gradients(ranks, transport, wait, fw):
    x = fw.normal(0, ranks, ranks, 2)
    with on(transport) as mesh:
        for collective, options, plain in cases(fw.xp, ranks):
            f = through(collective, options, wait)

            def loss(own, f=f):
                return score(f(own), mesh.rank) + own.sum() * 0

            expected = fw.grad(summed_scores(plain, ranks), x)[mesh.rank]
            assert_close(fw.grad(loss, x[mesh.rank]), expected)
            if fw is TORCH:
                assert_close(torch.func.grad(loss)(x[mesh.rank]), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wait", [True, False])
def test_forward_mode(wait, fw):
    def jvp(f, x, tangent):
        if fw is TORCH:
            return torch.func.jvp(f, (x,), (tangent,))
        return tuple(ys[0] for ys in mx.jvp(f, [x], [tangent]))

    x, tangent = fw.normal(0, 2, 2, 2), fw.normal(1, 2, 2, 2)
    with px.Mesh(dp=2) as mesh:
        r = mesh.rank
        for collective, options, plain in cases(fw.xp, 2):
            f = through(collective, options, wait)
            if collective in (px.pmax, px.pmin):
                with pytest.raises(px.PxmapError, match="no forward-mode derivative"):
                    jvp(f, x[r], tangent[r])
            else:
                assert_close(jvp(f, x[r], tangent[r]), (plain(x, r), plain(tangent, r)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wait", [True, False])
def test_second_derivatives(wait, fw):
    def grad(f):
        if fw is MLX:
            return mx.grad(f)
        return lambda x: torch.autograd.grad(f(x), x, create_graph=True)[0]

    def penalty(f):
        return lambda x: (grad(f)(x) ** 2).sum()

    x = fw.normal(0, 2, 2, 2)
    with px.Mesh(dp=2) as mesh:
        for collective, options, plain in cases(fw.xp, 2)[:6]:
            f = through(collective, options, wait)
            found = fw.grad(penalty(lambda own, f=f: score(f(own), mesh.rank)), x[mesh.rank])
            assert_close(found, fw.grad(penalty(summed_scores(plain, 2)), x)[mesh.rank], 1e-4)


@pytest.mark.ranks(2)
def test_ties_share_a_maximum_s_gradient_even_if_it_is_changed_in_place(fw):
    def loss(x):
        top = px.pmax(x, "dp")
        top += 1
        return top.sum()

    with px.Mesh(dp=2) as mesh:
        found = fw.grad(loss, fw.array([1.0, mesh.rank]))
        assert_close(found, np.array([1, 2 * mesh.rank]))


@pytest.mark.ranks(1, 2, 3)
def test_weighted_gradients_of_every_collective(ranks, fw):
    counts = [3, 1, 2][:ranks]
    runs = [slice(a, b) for a, b in itertools.pairwise(np.cumsum([0, *counts]).tolist())]
    w, batch = fw.normal(0, ranks, 2), fw.normal(1, sum(counts), ranks, 2)
    with px.Mesh(dp=px.Axis(ranks, shares=counts)):
        for collective, options, plain in cases(fw.xp, ranks):
            f = through(collective, options | ({"weight": 1} if collective is px.pmean else {}))

            def loss(w, rows, f=f):
                return score(f(w * rows.mean(0)), px.axis_index("dp"))

            def whole(w, plain=plain):
                x = fw.xp.stack([w * batch[run].mean(0) for run in runs])
                return sum(score(plain(x, r), r) * n for r, n in enumerate(counts)) / sum(counts)

            assert_close(px.pmap(px.value_and_grad(loss))(w, batch), fw.value_and_grad(whole, w))


@pytest.mark.ranks(1, 2, 3)
@each_transport
@pytest.mark.parametrize("checkpointed", [False, True])
def test_losses_that_cross_rows_obey_the_law(transport, checkpointed, fw):
    top = torch.amax if fw is TORCH else mx.max
    crossings = [
        lambda h: px.psum(h.sum(0), "dp"),
        lambda h: px.pmean(h.mean(0), "dp"),
        lambda h: px.pmax(top(h, 0), "dp"),
        lambda h: px.pmin(-top(h, 0), "dp"),
        lambda h: fw.xp.sin(px.all_gather(h, "dp", tiled=True)).mean(0),
        lambda h: px.all_gather(h.sum(0), "dp").sum(0),
        lambda h: px.broadcast(h[0], "dp"),
        lambda h: px.psum((h - px.pmean(h.mean(0), "dp")).square().sum(0), "dp"),
    ]
    for cross, rows in itertools.product(crossings, [7, 1]):  # uneven, then with empty ranks
        if checkpointed and fw is MLX and rows == 1:
            continue  # an error, which the next test shows

        def layer(w, x, cross=cross):
            return fw.xp.tanh(x @ w + cross(x @ w) / 4)

        def loss(w, x, layer=layer):
            run = fw.checkpoint(layer) if checkpointed else layer
            return (run(w, run(w, x)) ** 2).mean()

        w, x = fw.normal(0, 2, 2), fw.normal(1, rows, 2)
        with px.Mesh(dp=1, copies=-1):  # each rank is one device
            expected = fw.value_and_grad(loss, w, x)
        with on(transport):
            assert_close(px.pmap(px.value_and_grad(loss))(w, x), expected)


@pytest.mark.ranks(2)
def test_a_collective_under_mx_checkpoint_needs_rows_on_every_rank():
    layer = mx.checkpoint(lambda h: mx.tanh(px.psum(h.sum(), "dp")))
    with px.Mesh(dp=2) as mesh:
        message = ["Move the collective out", "rank 0 is in psum"][mesh.rank]
        with pytest.raises(px.PxmapError, match=message):
            px.pmap(px.grad(lambda w, x: layer(w * x)))(mx.array(1.0), mx.ones(1))


@pytest.mark.ranks(2)
def test_dual_tensors_keep_their_tangents():
    with px.Mesh(dp=2) as mesh, forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1) + mesh.rank)
        assert forward_ad.unpack_dual(px.psum(x, "dp")).tangent == 3


@pytest.mark.ranks(2)
def test_the_gradient_of_a_sum(fw):
    step = px.pmap(px.value_and_grad(lambda w, d: px.psum(((w * w + 1) * d).sum(), "dp")))
    assert_close(step(fw.array(1.0), fw.array([0.0, 1.0])), (2, 2))


@pytest.mark.ranks(2)
def test_a_result_that_only_one_rank_uses(fw):
    def loss(w, x):
        total = px.psum((w * x).sum(), "dp")
        return total if px.axis_index("dp") == 0 else x.sum() * 0

    assert_close(px.pmap(px.value_and_grad(loss))(fw.array(2.0), fw.array([1.0, 3.0])), (4, 2))


@pytest.mark.ranks(2)
def test_gradients_flow_back_through_send_and_recv(fw):
    def loss(w, x):
        if px.axis_index("dp") == 0:
            px.send(w * x, "dp", 1)
            return x.sum() * 0
        return (px.recv(x, "dp", 0) * w * x).sum()

    assert_close(px.pmap(px.value_and_grad(loss))(fw.array(2.0), fw.array([5.0, 3.0])), (30, 30))


@pytest.mark.ranks(2)
def test_a_native_backward_with_unequal_weights_is_an_error(fw):
    def step(w, x):
        return px.pmean(fw.grad(lambda w: px.psum((w * x).sum(), "dp"), w), "dp")

    assert_close(px.pmap(step)(fw.array(1.0), fw.array([1.0, 3.0])), 4)
    with pytest.raises(px.PxmapError, match=r"\[2, 1\] rows.*px.value_and_grad"):
        px.pmap(step)(fw.array(1.0), fw.array([1.0, 2.0, 3.0]))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_what_is_reduced_is_not_reduced_again(fw, transform):
    def loss(w, x):
        return px.Sum((x @ w).square().sum()), px.Sum(fw.array(len(x)))

    def step(w, x):
        grad, rows = px.grad(loss, has_aux=True)(w, x)
        mean = px.grad(lambda w: (x @ w).square().mean())(w)
        return px.psum((grad, rows, mean, x.sum()), "dp"), px.pmax(grad, "dp")

    w, x = fw.normal(0, 3), fw.normal(1, 5, 3)
    total = fw.grad(lambda w: (x @ w).square().sum(), w)
    assert_close(px.gather(transform(step)(w, x)), ((total, 5, total / 5, x.sum()), total))


@pytest.mark.ranks(2)
def test_reducing_again_is_refused_where_it_cannot_be_right(fw):
    gradient = px.grad(lambda w, x: ((x @ w).mean(), x.max()), has_aux=True, check=False)
    w, x = fw.normal(0, 3), fw.normal(1, 4, 3)
    for step, message in [
        (lambda w, x: px.pmax(gradient(w, x)[1], "dp"), "has been averaged"),
        (lambda w, x: px.psum(gradient(w, x)[1], "dp"), "has been averaged"),
        (lambda w, x: px.psum(gradient(w, x)[0], "dp") / px.axis_size("dp"), "number of ranks"),
        (lambda w, x: px.psum(gradient(w, x)[0], "dp") / px.psum(1, "dp"), "number of ranks"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.pmap(step)(w, x)
