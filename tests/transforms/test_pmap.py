import collections
import dataclasses
import inspect

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same, to_numpy
from optional import mx

import pxmap as px


def rank():
    return px.Mesh(dp=-1).rank


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_indivisible_batch(fw, rows):
    x = fw.array(np.arange(rows))
    assert_same(px.pmap(lambda x: x * x, out_axes=0)(x), x * x)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 5])
def test_every_out_axes_rule(fw, rows):
    def f(w, x):
        y = w * x
        pair = {"max": y.max(), "min": y.min()}
        return w + 1, y.T, y.mean(), (y.sum(), x.shape[0]), pair, "text"

    w, x = fw.normal(0, 3), fw.normal(1, rows, 3)
    out_axes = (None, 1, "mean", "sum", {"max": "max", "min": "min"}, None)
    *found, text = px.pmap(f, in_axes=(None, 0), out_axes=out_axes)(w, x)
    assert_close(found, list(f(w, x)[:-1]))
    assert text == "text"


@pytest.mark.ranks(1, 2, 3)
def test_padding_is_not_counted(fw):
    assert_close(px.pmap(lambda x: x.mean(), out_axes="mean")(fw.array([0.0, 0, 0, 0, 10])), 2)


@pytest.mark.ranks(1, 2, 3)
def test_marked_results_are_reduced_as_they_say(fw):
    def f(x):
        kept = x > 0
        mean = px.Mean((x * kept).sum() / kept.sum(), kept.sum())  # NaN where nothing is kept
        return mean, px.Sum(kept.sum()), px.Sum(x.reshape(-1, 1).sum(0)), px.Mean(x[:1] * 0 + 7, 2)

    found = px.pmap(f)(fw.array([-1.0, -1, 2, 4, 6]))
    assert_close(found, (4, 3, np.array([10]), np.array([7])))


@pytest.mark.ranks(2)
def test_unequal_shares(fw):
    mesh = px.Mesh(dp=px.Axis(2, shares=(3, 1)))

    def f(x):
        assert x.shape[0] == (3, 1)[mesh.rank]
        return px.pmean(x.mean(), "dp")

    assert_close(px.pmap(f, mesh=mesh)(fw.array([1.0, 1, 1, 5])), 2)


@pytest.mark.ranks(3)
def test_placeholder_is_left_out_of_collectives(fw):
    def f(x):
        assert x.shape == (1,)
        sums = px.psum(x, "dp"), px.psum(1, "dp"), px.pmin(x * 0 - px.axis_index("dp"), "dp")
        return sums, px.all_gather(x, "dp"), px.all_gather(x, "dp", tiled=True)

    expected = (np.array([7]), 2, np.array([-1])), np.array([[3], [4]]), np.array([3, 4])
    assert_close(px.pmap(f)(fw.array([3.0, 4.0])), expected)


@pytest.mark.ranks(2)
def test_data_runs_out(fw):
    step = px.pmap(px.value_and_grad(lambda w, x: (w * x).mean()))
    batches = [[[1.0], [2.0, 4.0], [5.0]], [[3.0, 5.0], [0.0], []]][rank()]
    grads = [step(fw.array(1.0), px.local(fw.array(x, "f4")))[1] for x in batches]
    assert_close(grads, [3, 2, 5])
    with pytest.raises(px.PxmapError, match="no rows on any rank"):
        step(fw.array(1.0), px.local(fw.array([], "f4")))


@pytest.mark.ranks(2)
def test_local_parts_may_differ_in_width_and_join_whole_arguments(fw):
    own = fw.array(np.ones((1 + rank(), 2 + rank())))
    f = px.pmap(lambda x, y: x.sum(1) * y, in_axes=0, out_axes=0)
    assert_close(f(px.local(own), fw.array([1.0, 10, 100])), np.array([2, 30, 300]))
    with pytest.raises(px.PxmapError, match=r"parts have \[1, 2\] rows.*whole have 4"):
        f(px.local(own), fw.array([1.0, 2, 3, 4]))


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    extra: object


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.ranks(1, 2)
def test_trees_and_prefixes(fw):
    def f(batch, scale, *, power):
        assert isinstance(batch.extra["pair"], Pair)
        assert (batch.extra["name"], batch.extra["none"]) == ("n", None)
        return Batch((batch.x * scale) ** power, batch.extra["pair"].a + batch.extra["pair"].b)

    pair = Pair(fw.normal(0, 2, 5), fw.normal(1, 2, 1))
    batch = Batch(fw.normal(2, 5), collections.UserDict(pair=pair, name="n", none=None))
    in_axes = ({"x": 0, "extra": {"pair": (-1, None)}}, None)
    found = px.pmap(f, in_axes=in_axes, out_axes=Batch(0, 1))(batch, fw.array(2.0), power=2)
    assert_close(found, f(batch, fw.array(2.0), power=2))


@pytest.mark.ranks(1, 3)
def test_numpy_arrays():
    batch = {"x": np.arange(4.0), "names": np.array(["a", "bb", "c", "dd"], object)}
    f = px.pmap(lambda b: b["x"] * [len(name) for name in b["names"]], out_axes=0)
    assert_same(f(batch), np.array([0.0, 2, 2, 6]))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_two_data_axes(fw, rows):
    def loss(w, x):
        return ((w * x).sum(1) ** 2).mean()

    w, x = fw.normal(0, 2), fw.normal(1, rows, 2)
    inner = px.value_and_grad(loss)
    options = {"in_axes": (None, 0)}
    with px.Mesh(a=2, b=2):
        for step in (
            px.pmap(inner, ("b", "a"), **options),
            px.pmap(px.pmap(inner, "b", **options), "a"),
            px.pmap(inner, "b", **options),
        ):
            assert_close(step(w, x), fw.value_and_grad(loss, w, x))
        mean = px.pmap(px.pmap(lambda x: px.Mean(x.mean(), x.shape[0]), "b"), "a")
        assert_close(mean(x), x.mean())
        assert_close(px.pmap(px.pmap(lambda x: x * 2, "b", out_axes=0), "a", out_axes=0)(x), x * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: px.pmap(f)({}, x, x), r"args\[1\] has as many rows as args\[2\] \(4\)"),
        (lambda f, x: px.pmap(f)(x, mask=x), "mask passes arrays by keyword.*in_axes"),
        (lambda f, x: px.pmap(f)(x, 0.1), "has no arrays.*in_axes"),
        (lambda f, x: px.pmap(f)(x, mx.random.key(0)), "random key.*in_axes"),
        (lambda f, x: px.pmap(f)({"x": x, "t": x[0]}), r'\["t"\] is float32\[\].*in_axes'),
        (lambda f, x: px.pmap(f)({"x": x, "y": x[1:]}), r'\["x"\] has 4 rows but .*\["y"\] has 3'),
        (lambda f, x: px.pmap(f, in_axes=(0,))(x, x), "each of the 2 positional"),
        (lambda f, x: px.pmap(f, in_axes=({"x": 0},))({"y": x}), r'no entry for args\[0\]\["y"\]'),
        (lambda f, x: px.pmap(f, in_axes="rows"), "in_axes is an int"),
        (lambda f, x: px.pmap(f, out_axes="avg"), "holds 'avg'"),
        (lambda f, x: px.pmap(f, out_axes=0)(x), r"result has shape \[\].*mean"),
        (lambda f, x: px.pmap(lambda x: object(), out_axes=0)(x), "result is a object"),
        (lambda f, x: px.pmap(f)(x[:0]), "no rows"),
        (lambda f, x: px.pmap(px.pmap(f))(x), 'already split along "dp"'),
        (lambda f, x: px.pmap(f, "tp", mesh=px.Mesh(dp=1))(x), 'no axis "tp"'),
        (lambda f, x: px.pmap("dp"), "takes a function first"),
    ],
)
def test_bad_calls(fw, call, message):
    with pytest.raises(px.PxmapError, match=message):
        call(lambda *args, **kwargs: fw.array(0.0), fw.normal(0, 4))


def test_keeps_name_signature_and_docstring():
    def step(params, batch, *, scale=1):
        """One step."""

    for transform in px.pmap(axis="dp"), px.accumulate(steps=2), px.grad(has_aux=True), px.pmap:
        wrapped = transform(step)
        assert (wrapped.__name__, wrapped.__doc__) == ("step", "One step.")
        assert inspect.signature(wrapped) == inspect.signature(step)


def test_decorates_a_method():
    class Model:
        scale = 3

        @px.pmap(out_axes=0)
        def predict(self, x):
            return self.scale * x

    assert_same(Model().predict(np.arange(2)), np.array([0, 3]))


@pytest.mark.ranks(2)
def test_finds_its_mesh():
    def size(x):
        return px.axis_size("dp")

    x = np.ones(4)
    with px.Mesh(dp=1, other=2):
        built_inside = px.pmap(size)
        assert px.pmap(size, mesh=px.Mesh(dp=2))(x) == 2
    assert built_inside(x) == 1
    with px.Mesh(dp=2):
        assert built_inside(x) == 2
    assert px.pmap(size)(x) == 2
    with pytest.raises(px.PxmapError, match=r"3 rank\(s\), but this job has 2"):
        px.pmap(size, mesh=px.Mesh(dp=3))(x)


@pytest.mark.ranks(2, 3)
def test_false_replication(fw):
    with pytest.raises(px.PxmapError, match=r'result\["y"\] differs between rank 0 and rank 1'):
        px.pmap(lambda x: {"y": x})(fw.array(np.arange(6)))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("size", [3, 5000])
def test_different_seeds(fw, size):
    step = px.pmap(lambda params, batch: None)
    params, batch = {"b": fw.normal(0, 2), "w": fw.normal(rank(), size)}, fw.normal(0, 4)
    with pytest.raises(px.PxmapError, match=r'params\["w"\] differs.*px.broadcast'):
        step(params, batch)
    with px.Mesh(dp=-1):
        assert step(px.broadcast(params, "dp"), batch) is None


@pytest.mark.ranks(2)
def test_whole_batch_and_plain_values_are_compared(fw):
    step = px.pmap(lambda lr, batch: None)
    with pytest.raises(px.PxmapError, match=r"batch differs.*px.local"):
        step(1, fw.normal(rank(), 4))
    with pytest.raises(px.PxmapError, match=r"float32\[4\] on rank 0 but float32\[5\].*px.local"):
        step(1, fw.normal(0, 4 + rank()))
    with pytest.raises(px.PxmapError, match="lr differs"):
        step(0.1 * rank(), fw.normal(0, 4))
    with pytest.raises(px.PxmapError, match="lr differs"):
        step(fw.array([0.0, -0.0][rank()]), fw.normal(0, 4))


@pytest.mark.ranks(2)
def test_small_leaves_are_checked_always_and_large_ones_at_intervals():
    step = px.pmap(lambda w, batch: None)
    small, large, batch = np.zeros(8), np.zeros(5000), np.ones(2)
    for _ in range(5):
        step(large, batch)
    with pytest.raises(px.PxmapError, match="w differs"):
        step(small + rank(), batch)
    with pytest.raises(px.PxmapError, match="w differs"):
        [step(large + rank(), batch) for _ in range(128)]


@pytest.mark.ranks(2)
def test_ranks_may_have_counted_different_calls():
    kept = px.pmap(lambda w, batch: w.sum())
    for _ in range(4):
        step = kept if rank() else px.pmap(lambda w, batch: w.sum())
        assert step(np.ones(5000), np.ones(2)) == 5000


@pytest.mark.ranks(4)
def test_random_streams(fw):
    draw = px.pmap(lambda x: fw.uniform(1, 256) < 0.5, out_axes=0)
    with px.Mesh(dp=2, tp=2):
        fw.seed(0)
        first, second, after = draw(np.ones(2)), draw(np.ones(2)), fw.uniform(3)
        fw.seed(0)
        assert_same(draw(np.ones(2)), first)
        for other in px.all_gather(first, "tp"):
            assert_same(other, first)
        for other in px.all_gather(after, ("dp", "tp")):
            assert_same(other, after)
    masks = {to_numpy(mask).tobytes() for pair in (first, second) for mask in pair}
    assert len(masks) == 4


@pytest.mark.ranks(2)
def test_ranks_leave_in_step_when_only_one_draws(fw):
    fw.seed(0)
    untouched = fw.uniform(3)
    fw.seed(0)
    px.pmap(lambda x: None)(np.ones(2))
    assert_same(fw.uniform(3), untouched)
    px.pmap(lambda x: fw.uniform(5).sum() if rank() else fw.array(0.0), out_axes="sum")(np.ones(2))
    with px.Mesh(dp=2):
        assert_same(*px.all_gather(fw.uniform(3), "dp"))


@pytest.mark.ranks(1, 2, 3)
def test_torch_func():
    def loss(w, x):
        return (x @ w).tanh().mean()

    def f(w, x):
        jvp = torch.func.jvp(lambda w: x @ w, (w,), (torch.ones_like(w),))[1]
        per_row = torch.func.vmap(torch.func.grad(loss), (None, 0))(w, x)
        return px.pmean(torch.func.grad(loss)(w, x), "dp"), jvp, per_row

    torch.manual_seed(0)
    w, x = torch.randn(3, 2), torch.randn(5, 3)
    assert_close(px.pmap(f, out_axes=(None, 0, 0))(w, x), f(w, x))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 5])
def test_native_gradients_go_through_pmean(fw, rows):
    def loss(w, x):
        return ((x @ w) ** 2).mean()

    w, x = fw.normal(0, 3), fw.normal(1, rows, 3)
    step = px.pmap(lambda w, x: px.pmean(fw.grad(loss, w, x), "dp"))
    assert_close(step(w, x), fw.grad(loss, w, x))


@pytest.mark.ranks(2)
def test_native_gradient_from_outside_is_refused(fw):
    for f in (
        px.pmap(lambda w, x: (w * x).mean(), out_axes="mean"),
        px.pmap(lambda w, x: px.Mean((w * x).mean(), 1)),
        px.pmap(lambda w, x: px.pmean((w * x).mean(), "dp")),
    ):
        with pytest.raises(px.PxmapError, match="native autodiff cannot see through pmap"):
            fw.grad(f, fw.array(1.0), fw.array([1.0, 3.0]))


@pytest.mark.parametrize(
    "transform", [px.pmap, px.shard, px.accumulate, px.pipeline, px.tensor_parallel]
)
@pytest.mark.parametrize(
    ("keyword", "spelling"),
    [("axis_name", "axis="), ("donate_argnums", "donate=True"), ("in_specs", "in_axes=")],
)
def test_a_keyword_of_jax_gets_pxmaps_spelling(transform, keyword, spelling):
    with pytest.raises(px.PxmapError, match=f"{keyword}= is JAX's.*{spelling}"):
        transform(**{keyword: 0})
