"""Layers that leave or find values outside their arguments: right, or refused."""

import types

import numpy as np
import pytest
from frameworks import FRAMEWORKS, assert_close
from optional import mx
from stacks import WIDTH, batch, dense, in_order, squared_error, stages, weights

import pxmap as px
from pxmap.errors import UsageError


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", ["loss", "layer", "nobody"])
def test_what_a_layer_leaves_for_another_stage(fw, reader):
    seen, params, given = [], weights(fw, 2), batch(fw, 4)

    def first(p, x):
        seen.append((y := dense(fw)(p, x)).mean())
        return y

    def extra(place):
        return seen.pop() if seen and reader == place else 0

    layers = [first, lambda p, x: dense(fw)(p, x) + extra("layer")]
    f = px.pipeline(layers, microbatches=1, loss=lambda *xs: squared_error(*xs) + extra("loss"))
    with stages() as mesh:
        if reader != "nobody":
            with pytest.raises(UsageError, match="which would never see it"):
                px.value_and_grad(f)(f.place(params), given)
            return
        expected = fw.value_and_grad(in_order([dense(fw)] * 2, squared_error), params, given)
        assert_close(px.value_and_grad(f)(params, given), expected)
        assert len(seen) == 1 - mesh.rank


@pytest.mark.ranks(1, 2)
def test_a_differentiated_array_in_an_attribute_is_refused(fw):
    state, layers = types.SimpleNamespace(), [lambda _, x: x * state.scale, dense(fw)]
    f = px.pipeline(layers, microbatches=2, loss=squared_error)

    def loss(params, given):
        state.scale = params[0]
        return f([{}, params[1]], given)

    with stages(), pytest.raises(UsageError, match="would get none"):
        px.grad(loss)([fw.array(2.0), weights(fw, 1)[0]], batch(fw, 4))


@pytest.mark.ranks(1, 2)
def test_a_cache_needs_one_microbatch(fw):
    cache, x = types.SimpleNamespace(total=fw.array(np.zeros((1, WIDTH)))), batch(fw, 2)[0]

    def running_sum(_, x):
        cache.total = cache.total + x
        return cache.total

    layers = [running_sum, lambda _, x: x]
    with stages():
        with pytest.raises(UsageError, match="keeps state"):
            px.pipeline(layers, microbatches=2)([{}, {}], x)
        for n in 1, 2:
            assert_close(px.pipeline(layers, microbatches=1)([{}, {}], x), n * x)


@pytest.mark.ranks(2)
def test_every_stage_gets_the_changed_buffers(fw):
    cls = fw.nn.BatchNorm1d if fw.name == "torch" else fw.nn.BatchNorm
    ours, theirs, x = [cls(WIDTH), cls(WIDTH)], [cls(WIDTH), cls(WIDTH)], batch(fw, 6)[0]
    layers, params = zip(*(px.functional(m, sync_batchnorm=False) for m in ours), strict=True)
    with stages():
        f = px.pipeline(layers, microbatches=2)
        for _ in range(3):
            f(params, x)
            for part in x[:3], x[3:]:
                theirs[1](theirs[0](part))
    assert_close([m.running_var for m in ours], [m.running_var for m in theirs])


def test_rows_that_are_not_in_arrays_are_refused():
    f, x = px.pipeline([lambda _, x: x[0]], microbatches=2), np.ones(3)
    for other in ["a", "b", "c"], [[1], [2, 3], [4]], types.SimpleNamespace(mask=x):
        with pytest.raises(UsageError, match="cut into microbatches"):
            f([{}], (x, other))
    assert_close(f([{}], (x, ["a", "b"])), x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inside", [True, False])
def test_a_collective_in_or_after_mlx_jvp_is_refused_in_a_gradient(inside):
    def loss(w, x):
        def f(x):
            return px.pmean(mx.sin(w * x).mean(), "dp") if inside else mx.sin(w * x).mean()

        return px.pmean(mx.jvp(f, [x], [x])[1][0], "dp")

    with px.Mesh(dp=2), pytest.raises(UsageError, match=r"mx\.jvp"):
        px.pmap(px.grad(loss))(mx.array(0.5), FRAMEWORKS["mlx"].normal(0, 4))


@pytest.mark.ranks(2)
def test_a_collective_does_not_span_the_job_for_a_mesh_that_was_not_entered():
    mesh = px.Mesh(across=1, down=2)
    with pytest.raises(UsageError, match="has not been entered"):
        px.psum(1, "across")
    with mesh:
        assert px.psum(1, "across") == 1
