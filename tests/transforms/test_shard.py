import gc

import numpy as np
import pytest
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import (
    llama,
    mlp,
    module_state,
    module_value_and_grad,
    native_stepper,
    next_token_loss,
    token_batch,
)

import pxmap as px

each_gather = pytest.mark.parametrize("gather", ["step", "layer"])


def square_loss(call, x):
    return (call(x) ** 2).mean()


def train_step(apply, opt, *, donate=False, clip=None):
    def step(params, state, x):
        loss, grads = px.value_and_grad(lambda p, x: square_loss(lambda x: apply(p, x), x))(
            params, x
        )
        grads = px.clip_by_global_norm(grads, clip) if clip else grads
        return *opt.update(params, grads, state, donate=donate), loss

    return step


@pytest.mark.ranks(1, 2, 3, 4)
@each_gather
def test_gradients_match_one_device(fw, gather):
    model = mlp(fw, 3, 5, 1, 7)
    apply, params = px.functional(model)
    gradient = px.value_and_grad(lambda p, x: square_loss(lambda x: apply(p, x), x))
    for rows in 1, 7:
        x = fw.normal(rows, rows, 3)
        expected = module_value_and_grad(model, lambda m, x=x: square_loss(m, x))
        for f in gradient, px.accumulate(gradient, 3):
            loss, grads = px.shard(f, gather=gather)(params, x)
            assert all(isinstance(g, px.Sharded) for g in grads.values())
            assert_close((loss, px.gather(grads)), expected)


@pytest.mark.ranks(2, 3, 4)
@each_gather
def test_ten_steps_match_one_device(fw, gather):
    apply, params = px.functional(mlp(fw, 3, 5, 2))
    opt, reference = px.optimizer(fw.optim.AdamW, **{fw.lr: 0.01}), mlp(fw, 3, 5, 2)
    native = native_stepper(reference, fw.optim.AdamW, **{fw.lr: 0.01})
    step, state = px.shard(train_step(apply, opt, donate=True), gather=gather), opt.init(params)
    for n in range(10):
        x = fw.normal(n, 5 + n % 3, 3)
        params, state, _ = step(params, state, x)
        native(lambda m, x=x: square_loss(m, x))
    assert_close(px.gather(params), module_state(reference))
    for leaf in px.tree.leaves((params, state["slots"])):
        assert leaf.local.shape[0] <= -(-np.prod(leaf.shape) // px.Mesh(dp=-1).size)


OPTIMIZERS = [
    *[("torch", name) for name in ("SGD", "NAdam", "Adagrad", "Adafactor", "Muon")],
    *[("mlx", name) for name in ("Lion", "Adafactor", "Muon")],
]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("name", "cls"), OPTIMIZERS)
@pytest.mark.parametrize("subclassed", [False, True])
def test_any_optimizer_is_right_on_parts(name, cls, subclassed):
    fw = FRAMEWORKS[name]
    cls = getattr(fw.optim, cls)
    opt = px.optimizer(type("Own", (cls,), {}) if subclassed else cls, **{fw.lr: 0.05})
    start = {"a": fw.normal(0, 4, 5), "b": fw.normal(1, 1, 2)}
    step = train_step(lambda p, x: (x @ p["a"])[:, :1] @ p["b"], opt, clip=0.5)
    expected = late = start, opt.init(start)
    early = px.scatter(start), opt.init(px.scatter(start))
    for n in range(3):
        x = fw.normal(n, 6, 4)
        expected = step(*expected, x)[:2]
        late, early = (px.shard(step)(*each, x)[:2] for each in (late, early))
    tolerance = 5e-3 if "Muon" in cls.__name__ else 1e-4  # it iterates in bfloat16
    assert_close(px.gather((late, early)), (expected, expected), tolerance)


@pytest.mark.ranks(3)
@each_gather
def test_llama_with_tied_and_frozen_weights(fw, gather):
    model, tokens = llama(fw), token_batch(fw, 4)
    frozen_layer = model.model.layers[0].mlp
    frozen_layer.freeze() if fw.name == "mlx" else frozen_layer.requires_grad_(False)
    expected = module_value_and_grad(model, lambda m: next_token_loss(fw, m, tokens))
    apply, params, frozen = px.functional(model, frozen=True)

    def loss(params, frozen, tokens):
        return next_token_loss(fw, lambda x: apply({**params, **frozen}, x), tokens)

    found = px.shard(px.value_and_grad(loss), gather=gather)(params, frozen, tokens)
    assert_close(px.gather(found), expected, 1e-4)


@pytest.mark.ranks(4)
@each_gather
@pytest.mark.parametrize("nesting", ["hybrid", "reversed", "both"])
def test_two_data_axes(fw, gather, nesting):
    model, x = mlp(fw, 3, 5, 2), fw.normal(0, 7, 3)
    apply, params = px.functional(model)
    f = px.accumulate(px.value_and_grad(lambda p, x: square_loss(lambda x: apply(p, x), x)), 2)
    f = {
        "hybrid": px.pmap(px.shard(f, "fsdp", gather=gather), "dp"),
        "reversed": px.shard(px.pmap(f, "dp"), "fsdp", gather=gather),
        "both": px.shard(f, ("dp", "fsdp"), gather=gather),
    }[nesting]
    with px.Mesh(dp=2, fsdp=2):
        found = px.gather(f(params, x))
    assert_close(found, module_value_and_grad(model, lambda m: square_loss(m, x)))


@pytest.mark.ranks(3)
@each_gather
def test_token_weights_a_regulariser_and_a_nan_of_weight_zero(fw, gather):
    params = {"w": fw.normal(0, 5), "unused": fw.normal(1, 2), "scale": fw.array(2.0)}
    batch = {"x": fw.normal(2, 6, 5), "mask": fw.array([1.0, 1, 0, 0, 0, 1])}

    def mean(params, batch):
        y = px.gathered(lambda w, x: x @ w)(params["w"], batch["x"]) * params["scale"]
        return (y**2 * batch["mask"]).sum() / batch["mask"].sum() + (params["w"] ** 2).sum()

    gradient = px.value_and_grad(lambda p, b: px.Mean(mean(p, b), b["mask"].sum()))
    for f in gradient, px.accumulate(gradient, 2):
        found = px.shard(f, gather=gather)(params, batch)
        assert_close(px.gather(found), fw.value_and_grad(mean, params, batch))


@pytest.mark.ranks(2)
def test_one_gather_and_one_reduction_per_step(fw):
    apply, params = px.functional(mlp(fw, *[4] * 9))
    gradient = px.grad(lambda p, x: square_loss(lambda x: apply(p, x), x))
    with px.Mesh(dp=2) as mesh:
        px.shard(px.accumulate(gradient, 3))(params, fw.normal(0, 6, 4))
    stats = mesh.stats()["dp"]
    assert (stats["gather"]["calls"], stats["gradient"]["calls"]) == (1, 1)


@pytest.mark.ranks(2)
def test_the_module_lets_go_of_split_weights(fw):
    model, x = mlp(fw, 3, 4), fw.normal(0, 2, 3)
    expected = to_numpy(model(x))
    apply, whole = px.functional(model)
    params = px.scatter(whole)
    assert_same(model(x), expected)
    del whole
    gc.collect()
    assert apply.weights.absent() == list(params)
    assert_same(apply(params, x), expected)
    px.assign(model, params)
    assert_same(model(x), expected)


@pytest.mark.ranks(2)
def test_shard_frees_the_module_once_the_parts_come_back(fw):
    apply, params = px.functional(mlp(fw, 3, 4))
    step, x = px.shard(lambda params, x: params), fw.normal(0, 2, 3)
    params = step(params, x)
    gc.collect()
    assert apply.weights.absent() == []
    params = step(params, x)
    gc.collect()
    assert apply.weights.absent() == list(params)


@pytest.mark.ranks(2)
def test_scatter_makes_one_whole_array_at_a_time(fw):
    like = {"a": fw.normal(0, 3, 3), "b": [fw.normal(0, 5)]}
    made = px.scatter(like, init=lambda name, x: fw.normal(len(name), *x.shape))
    assert_same(px.gather(made), {"a": fw.normal(1, 3, 3), "b": [fw.normal(3, 5)]})
    with pytest.raises(px.PxmapError, match=r'shape \[3, 3\] for "a"'):
        px.scatter(like, init=lambda name, x: fw.normal(0, 2))


@pytest.mark.ranks(2)
def test_misuse_is_refused(fw):
    rank, x = px.Mesh(dp=2).rank, fw.normal(0, 4, 2)
    different = {"w": fw.normal(rank, 2)}
    with pytest.raises(px.PxmapError, match=r'\["w"\] differs.*px.broadcast'):
        px.shard(lambda p, x: p)(different, x)
    with pytest.raises(px.PxmapError, match=r'\["w"\] differs.*px.broadcast'):
        px.scatter(different)
    with pytest.raises(px.PxmapError, match=r"is a px.Sharded, so it cannot be split into rows"):
        px.pmap(lambda x: x)(px.scatter(x))
    with pytest.raises(px.PxmapError, match=r'"step" or "layer"'):
        px.shard(lambda x: x, gather="all")
    with pytest.raises(px.PxmapError, match=r"float32\[2\], split.* on rank 0 but float32\[3\]"):
        px.shard(lambda p, x: 0)([px.scatter(fw.normal(0, n)) for n in (2, 3)][rank], x)
