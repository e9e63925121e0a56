import weakref

import numpy as np
import pytest
import torch
from frameworks import assert_close, to_numpy
from optional import mx

import pxmap as px


def loss_fn(w, x):
    return ((x @ w) ** 2).mean()


@pytest.mark.ranks(1, 2)
def test_mean_of_means(fw):
    def loss(w, batch):
        return px.Mean((w * batch["x"]).sum() / batch["mask"].sum(), batch["mask"].sum())

    batch = fw.tree({"x": np.array([[10.0, 0, 0], [2, 2, 2]]), "mask": np.tri(3)[[0, 2]]})
    assert_close(px.pmap(px.accumulate(px.grad(loss), 2))(fw.array(1.0), batch), 4)
    assert_close(px.pmap(px.accumulate(loss, 2))(fw.array(1.0), batch), 4)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 4, 11])
def test_every_nesting_gives_one_gradient(fw, rows):
    w, x = fw.normal(0, 3), fw.normal(1, rows, 3)
    gradient = px.value_and_grad(loss_fn)
    for step in (
        px.accumulate(gradient, 3),
        px.accumulate(px.pmap(gradient), 3),
        px.pmap(px.accumulate(gradient, microbatch_size=2)),
        px.pmap(px.accumulate(px.accumulate(gradient, 2), 2)),
        px.pmap(lambda w, x: px.accumulate(gradient, 4, in_axes=(None, 0))(w, x)),
        px.value_and_grad(px.accumulate(loss_fn, 4)),
        px.value_and_grad(px.accumulate(px.pmap(loss_fn, out_axes="mean"), 2)),
        px.pmap(
            px.value_and_grad(lambda w, x: 1 * px.accumulate(loss_fn, 2, in_axes=(None, 0))(w, x))
        ),
    ):
        assert_close(step(w, x), fw.value_and_grad(loss_fn, w, x))


@pytest.mark.ranks(1, 2, 3)
def test_rest_of_the_step_runs_once(fw, ranks):
    events = []

    def step(w, x):
        events.append(x.shape[0])
        try:
            loss, grads = px.value_and_grad(loss_fn, check=False)(w, x)
        except Exception:
            events.append("caught")
        events.append("rest")
        assert px.pmean(1.0, "dp") == 1  # collectives are allowed again
        return w - px.clip_by_global_norm(grads, 0.5), loss

    w, x = fw.normal(0, 3), fw.normal(1, 5 * ranks, 3)
    found = px.pmap(px.accumulate(step, microbatch_size=2))(w, x)
    assert events == [2, 2, 1, "rest"]
    assert_close(found, step(w, x))


@pytest.mark.ranks(1, 2, 3)
def test_results_without_a_gradient(fw):
    def f(w, x):
        return x * w, (x.mean(), x.sum()), x.max(), w * 2, px.Sum((x > 0).sum())

    w, x = fw.array(2.0), fw.normal(0, 7)
    out_axes = (0, ("mean", "sum"), "max", None, None)
    *expected, count = f(w, x)
    for step in (
        px.accumulate(f, 3, out_axes=out_axes),
        px.pmap(px.accumulate(f, 3), out_axes=out_axes),
        px.accumulate(px.pmap(f, out_axes=out_axes), 3),
    ):
        assert_close(step(w, x), (*expected, count.value))


@pytest.mark.ranks(1, 2)
def test_in_axes_reach_both_transforms(fw):
    def loss(w, x, y):
        return ((w @ x - y) ** 2).mean()

    args, in_axes = (fw.normal(0, 3), fw.normal(1, 3, 7), fw.normal(2, 7)), (None, 1, 0)
    for step in (
        px.pmap(px.accumulate(px.grad(loss), 2), in_axes=in_axes),
        px.pmap(px.accumulate(px.grad(loss), 2, in_axes=in_axes)),
        px.accumulate(px.pmap(px.grad(loss), in_axes=in_axes), 2),
        px.accumulate(px.pmap(px.grad(loss)), 2, in_axes=in_axes),
    ):
        assert_close(step(*args), fw.grad(loss, *args))


@pytest.mark.ranks(1, 2)
def test_microbatches_draw_different_numbers(fw):
    draws = px.pmap(px.accumulate(lambda x: fw.uniform(1), 4), out_axes=0)(np.ones(8))
    assert len(set(to_numpy(draws))) == len(draws) >= 4


def test_torch_holds_one_microbatch_of_activations():
    alive, peaks = weakref.WeakSet(), []

    class Saved:
        def __init__(self, x):
            self.x = x.detach()
            alive.add(self)
            peaks.append(sum(saved.x.nbytes for saved in alive))

    def loss(w, x):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.mean()

    def peak(step):
        peaks.clear()
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.x):
            step(torch.ones(8, 8), torch.ones(4096, 8))
        return max(peaks)

    whole = peak(px.grad(loss))
    assert peak(px.accumulate(px.grad(loss), 8)) <= whole / 4
    assert peak(px.grad(px.accumulate(loss, 8))) <= whole / 4


def test_mlx_holds_one_microbatch_of_activations():
    def loss(w, x):
        for _ in range(8):
            x = mx.tanh(x @ w)
        return x.mean()

    def peak(step):
        args = mx.ones((8, 8)), mx.ones((16384, 8))
        mx.eval(args)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(step(*args))
        return mx.get_peak_memory() - before

    whole = peak(px.grad(loss))
    assert peak(px.accumulate(px.grad(loss), 8)) <= whole / 4
    assert peak(px.grad(px.accumulate(loss, 8))) <= whole / 4


@pytest.mark.ranks(1, 2)
def test_collective_in_a_microbatch_is_refused(fw):
    step = px.accumulate(px.grad(lambda w, x: px.pmean(loss_fn(w, x), "dp")), 2)
    for f in step, px.pmap(step):
        with pytest.raises(px.PxmapError, match="only part of the batch"):
            f(fw.normal(0, 3), fw.normal(1, 8, 3))


def swallow(w, x):
    try:
        return px.grad(loss_fn)(w, x)
    except BaseException:
        return w


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda w, x: (px.grad(loss_fn)(w, x), px.grad(loss_fn)(w, x)), {}, "second gradient"),
        (swallow, {}, "must not catch BaseException"),
        (lambda w, x: px.grad(loss_fn)(w, x) if len(x) == 3 else w, {}, "every microbatch"),
        (lambda w, x: px.grad(loss_fn)(w, x) if len(x) == 2 else w, {}, "every microbatch"),
        (lambda w, x: px.pmap(loss_fn, in_axes=(None, 0))(w, x), {}, "Put pmap outside"),
        (lambda w, x: x, {}, r"shapes \[\[3, 3\], \[2, 3\]\].*out_axes=0"),
        (lambda w, x: x.sum(), {"out_axes": None}, "result differs between microbatches"),
        (
            px.grad(lambda w, x: (loss_fn(w, x), {"n": (x > 0).sum()}), has_aux=True),
            {},
            r'\["n"\] is an integer.*px.Sum',
        ),
        (
            px.grad(lambda w, x: (loss_fn(w, x), x[0, :1]), has_aux=True),
            {},
            "differs between microbatches",
        ),
        (loss_fn, {"in_axes": None}, "nothing to split"),
        (loss_fn, {"microbatch_size": 2}, "either steps or microbatch_size"),
        (loss_fn, {"steps": 0}, "positive integer"),
    ],
)
def test_bad_calls(fw, f, options, message):
    with pytest.raises(px.PxmapError, match=message):
        px.accumulate(f, **{"steps": 2} | options)(fw.normal(0, 3), fw.normal(1, 5, 3))


def test_aux_is_joined_along_its_rows_unless_that_is_a_guess(fw):
    w, x = fw.normal(0, 3), fw.normal(1, 4, 3)

    def accumulated(aux):
        gradient = px.grad(lambda w, x: ((w * x).mean(), aux(x)), has_aux=True)
        return px.accumulate(gradient, 2)(w, x)[1]

    assert_close(accumulated(lambda x: x.T), x.T)
    with pytest.raises(px.PxmapError, match=r"shape \[6, 2\].*which dimension holds the rows"):
        accumulated(lambda x: x.reshape(-1, 1) * w[:2])
