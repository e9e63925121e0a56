"""Whole steps inside `mx.compile`, against MLX's own autodiff on one device."""

import contextlib
import functools
import warnings

import numpy as np
import pytest
from frameworks import FRAMEWORKS, assert_close
from optional import mlx, mx

import pxmap as px

MLX = FRAMEWORKS["mlx"]
ROWS = [7, 7, 7, 7, 6, 7, 6, 6, 1, 1, 7]  # on several ranks, only some get a new shape each time


@contextlib.contextmanager
def compiled_throughout():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def counting(fn):
    """`fn`, and a list that grows whenever Python runs it outside a trial."""

    @functools.wraps(fn)
    def counted(*args):
        counted.runs += px.mesh.scope.current().trial is None
        return fn(*args)

    counted.runs = 0
    return counted


def network(width=4):
    mx.random.seed(0)
    return mlx.nn.Sequential(mlx.nn.Linear(3, width), mlx.nn.Tanh(), mlx.nn.Linear(width, 1))


def batch_of(seed, rows):
    mask = np.random.default_rng(seed).random(rows) < 0.7
    mask[-1] = True
    return {"x": MLX.normal(seed, rows, 3), "mask": MLX.array(mask, "f4")}


def errors(apply, params, batch):
    return (apply(params, batch["x"])[:, 0] - batch["x"].sum(1)) ** 2


def masked(apply, params, batch):
    count = batch["mask"].sum()
    return px.Mean((errors(apply, params, batch) * batch["mask"]).sum() / count, count)


LOSSES = {
    "rows": lambda *args: errors(*args).mean(),
    "tokens": masked,
    "terms": lambda apply, p, batch: (
        masked(apply, p, batch)
        + px.Sum(errors(apply, p, batch).sum() / 9)
        + (p["layers.0.weight"] ** 2).sum()
    ),
    "decay": lambda apply, p, batch: masked(apply, p, batch) + (p["layers.0.bias"] ** 2).sum(),
}
FORMS = {
    "inside": lambda step: px.pmap(mx.compile(step)),
    "outside": lambda step: mx.compile(px.pmap(step)),
    "shard": lambda step: mx.compile(px.shard(step)),
}
UNCOMPILED = {
    "around accumulate": lambda step: px.pmap(mx.compile(px.accumulate(step, 2))),
    "in accumulate": lambda step: px.pmap(px.accumulate(mx.compile(step), 2)),
    "layers": lambda step: px.shard(mx.compile(step), gather="layer"),
    "around pmap": lambda step: mx.compile(functools.partial(px.pmap(step))),
}


def trains_alike(transform, loss, rows, width=4):
    """Returns how often the last call ran the step's Python."""
    apply, params = px.functional(network(width))
    loss = functools.partial(loss, apply)
    opt = px.optimizer(mlx.optimizers.SGD, learning_rate=0.05, momentum=0.9)

    def plain(*args):
        return getattr(value := loss(*args), "value", value)

    def step(gradient, params, state, batch):
        value, grads = gradient(params, batch)
        return *opt.update(params, px.clip_by_global_norm(grads, 1.0), state), value

    counted = counting(lambda *args: step(px.value_and_grad(loss), *args))
    parallel, ours = transform(counted), (params, opt.init(params))
    theirs = px.tree.map(mx.array, ours)
    for seed, n in enumerate(rows):
        batch, before = batch_of(seed, n), counted.runs
        *ours, value = parallel(*ours, batch)
        *theirs, expected = step(functools.partial(MLX.value_and_grad, plain), *theirs, batch)
        assert_close([px.gather(ours[0]), value], [theirs[0], expected])
    return counted.runs - before


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("form", "loss"), [*(("inside", x) for x in LOSSES), ("outside", "rows"), ("shard", "tokens")]
)
def test_a_step_trains_as_on_one_device(form, loss):
    with compiled_throughout():
        runs = trains_alike(FORMS[form], LOSSES[loss], ROWS)
    assert runs == 0 or loss != "rows"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", [{}, {"bucket_mb": 0.3, "transport": "mpi"}])
def test_large_gradients(config):
    with compiled_throughout(), px.Mesh(dp=2, config=px.Config(**config)):
        assert trains_alike(FORMS["inside"], LOSSES["rows"], [5] * 4, width=2**16) == 0


@pytest.mark.ranks(2)
def test_large_gradients_that_share_memory():
    def loss(p, x):
        return ((p["a"] + p["b"]) * x).mean()

    step = px.pmap(mx.compile(lambda p, x: px.tree.map(mx.sin, px.grad(loss)(p, x))))
    params = {name: mx.ones(2**18) for name in ("a", "b", "unused", "unused too")}
    for seed in range(5):
        x = MLX.normal(seed, 3, 2**18) * 2**18
        with compiled_throughout():
            assert_close(step(params, x), px.tree.map(mx.sin, MLX.grad(loss, params, x)), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", UNCOMPILED)
def test_what_cannot_be_compiled_is_right_and_says_so(form):
    with pytest.warns(UserWarning, match="runs uncompiled"):
        trains_alike(UNCOMPILED[form], LOSSES["tokens"], [7] * 4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transform", [px.pmap, functools.partial(px.shard, gather="layer")])
def test_a_compiled_loss_may_return_a_mark(transform):
    apply, params = px.functional(network())
    step = transform(px.grad(mx.compile(functools.partial(masked, apply))))
    for seed in range(4):
        batch = batch_of(seed, 8)
        expected = MLX.grad(lambda *args: masked(apply, *args).value, params, batch)
        assert_close(px.gather(step(params, batch)), expected)


@pytest.mark.ranks(2)
def test_dropout_draws_what_it_would_uncompiled():
    def step(w, x):
        def loss(w):
            kept = mlx.nn.Dropout(0.5)(x * w)
            return kept.mean(), kept

        return px.grad(loss, has_aux=True)(w)

    found, state = [], [mx.random.state]
    for fn in step, mx.compile(step, inputs=state, outputs=state):
        mx.random.seed(1)
        parallel = px.pmap(fn, out_axes=(None, 0))
        with compiled_throughout():
            found.append([parallel(mx.ones(16), mx.ones((4, 16))) for _ in range(4)])
    assert_close(*found)
    assert len({str(row.tolist()) for _, kept in found[1] for row in kept}) == 16


@pytest.mark.ranks(2)
def test_aux_is_combined():
    def loss(w, x):
        y = x @ w
        return y.mean(), {"hits": (y > 0).sum(), "size": y.abs().mean(), "top": px.Sum(y.sum())}

    def step(w, x):
        (_, aux), grads = px.value_and_grad(loss, has_aux=True)(w, x)
        return aux, px.pmean(grads, "dp")

    step, w = px.pmap(mx.compile(counted := counting(step))), MLX.normal(0, 3)
    for seed in range(6):
        x, before = MLX.normal(seed, 9, 3), counted.runs
        expected = loss(w, x)[1] | {"top": (x @ w).sum()}
        with compiled_throughout():
            assert_close(step(w, x), (expected, x.mean(0)))
    assert counted.runs == before


@pytest.mark.ranks(2)
def test_arithmetic_on_sharded_arrays():
    def loss(w, x):
        return ((x @ w) ** 2).mean()

    step = px.shard(mx.compile(lambda w, rate, x: w - 0.5 * px.grad(loss)(w, x) * rate))
    w = expected = MLX.normal(0, 3)
    for seed, rows in enumerate(ROWS):
        x, rate = MLX.normal(seed, rows, 3), mx.array(0.01 * seed)
        with compiled_throughout():
            w = step(w, rate, x)
        expected = expected - 0.5 * MLX.grad(loss, expected, x) * rate
        assert_close(px.gather(w), expected)


@pytest.mark.ranks(1, 2, 3)
def test_collectives_run_on_every_call(ranks):
    def f(x):
        y = mx.exp(x)
        first = px.psum(y, "dp")
        total = px.psum(x.sum().astype(mx.bfloat16), "dp")
        rows = px.all_gather(x, "dp", tiled=True)
        rows *= 2  # the same object, with another value
        x += 1
        return first, y + total, rows, x, px.pmax(px.psum(1, "dp") * mx.array(2), "dp")

    compiled = mx.compile(counted := counting(f))
    with px.Mesh(dp=-1) as mesh, compiled_throughout():
        for n in range(4):
            before, x = counted.runs, np.full(2, n + mesh.rank, "f4")
            assert_close(compiled(mx.array(x)), f(mx.array(x)))
    assert counted.runs == before


@pytest.mark.ranks(2)
def test_another_rank_changes_the_shape_of_a_result():
    def f(x):
        total = px.psum(x.sum(), "dp")
        return px.all_gather(x, "dp", tiled=True).mean() + total

    compiled = mx.compile(f)
    with px.Mesh(dp=2) as mesh, compiled_throughout():
        for seed, rows in enumerate([2, 2, 2, 3, 3, 2, 2]):
            x = MLX.normal(seed, rows if mesh.rank else 2)
            assert_close(compiled(x), f(x))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:mx.compile")
def test_native_gradients_go_through_collectives():
    def f(x):
        return (px.psum(x * x, "dp") ** 2).sum()

    compiled = mx.compile(f)
    with px.Mesh(dp=2) as mesh:
        for fn in mx.compile(mx.grad(f)), mx.grad(compiled):
            for seed in range(3):
                x = MLX.normal(seed + mesh.rank, 3)
                assert_close([compiled(x), fn(x)], [f(x), mx.grad(f)(x)])


@pytest.mark.ranks(2)
def test_batchnorm_is_synchronised_although_it_was_traced_alone():
    apply, params = px.functional(mlx.nn.BatchNorm(3, track_running_stats=False))
    loss = mx.compile(lambda p, x: (apply(p, x) ** 3).mean())
    step = px.pmap(mx.compile(px.value_and_grad(loss)))
    loss(params, MLX.normal(0, 3, 3))
    batches = [MLX.normal(seed, 6, 3) for seed in range(3)]
    with pytest.warns(UserWarning, match="its loss communicates"):
        found = [step(params, x) for x in batches]
    assert_close(found, [MLX.value_and_grad(loss, params, x) for x in batches])


def usual_step(model, optimizer, weigh):
    """As in MLX's examples, and in mlx-lm's trainer."""
    state = [model.state, optimizer.state, mx.random.state]

    @counting
    def step(x):
        loss, grads = mlx.nn.value_and_grad(model, lambda: (model(x) ** 2).mean())()
        if weigh:
            optimizer.weight = len(x)
        optimizer.update(model, grads)
        return loss

    return step, mx.compile(step, inputs=state, outputs=state)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize(("weighs_inside", "width"), [(True, 4), (False, 2**16)])
def test_distributed(ranks, weighs_inside, width):
    model, alone = network(width), network(width)
    optimizer, plain = (mlx.optimizers.SGD(0.1 / width, momentum=0.9) for _ in range(2))
    counted, step = usual_step(model, px.distributed(optimizer), weighs_inside)
    expected, _ = usual_step(alone, plain, False)
    for seed, rows in enumerate([7, 7, 7, 7, 6, 7, 6, 6, 7]):
        x, before = MLX.normal(seed, rows, 3), counted.runs
        own = x[px.axis_index("dp") :: ranks]
        optimizer.weight = 99 if weighs_inside else len(own) * (seed + 1)
        with compiled_throughout():
            step(own), expected(x)
        assert_close(model.parameters(), alone.parameters())
    assert counted.runs == before


@pytest.mark.ranks(2)
def test_a_failed_call_leaves_the_state_as_it_was():
    model, optimizer = network(), px.distributed(mlx.optimizers.SGD(0.1, momentum=0.9))
    _, step = usual_step(model, optimizer, False)
    for seed in range(4):
        step(MLX.normal(seed, 4, 3))
    optimizer.learning_rate = 0.1 + px.axis_index("dp")
    before = px.tree.map(np.array, [model.parameters(), optimizer.state])
    with pytest.raises(px.PxmapError, match="same options"):
        step(MLX.normal(0, 4, 3))
    assert_close(px.tree.map(np.array, [model.parameters(), optimizer.state]), before)


@pytest.mark.ranks(2)
def test_disable_compile():
    compiled = mx.compile(lambda x: px.psum(x, "dp").item())
    mx.disable_compile()
    try:
        assert [compiled(mx.array(n)) for n in range(3)] == [0, 2, 4]
    finally:
        mx.enable_compile()


def test_a_compiler_that_pxmap_cannot_see_is_refused():
    gradient = px.grad(lambda w, x: (w * x).mean())
    update = px.distributed(mlx.optimizers.SGD(1.0)).apply_gradients
    calls = lambda w, x: px.psum(x, "dp"), lambda w, x: update({"x": x}, {"x": x})
    for f in gradient, px.pmap(gradient), *calls:
        with pytest.raises(px.PxmapError, match="Import pxmap before"):
            mx.compile.__wrapped__(lambda x, f=f: f(mx.array(1.0), x))(mx.ones(4))
