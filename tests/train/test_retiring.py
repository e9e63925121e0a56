"""The weights have one owner: a module and donated arrays retire, and never serve old values."""

import copy
import gc
import io
import weakref

import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import llama, mlp, module_state, module_value_and_grad, token_batch
from optional import mlx, mx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
STEPS = {
    "alone": lambda f: f,
    "pmap": px.pmap,
    "shard": px.shard,
    "by layer": lambda f: px.shard(f, gather="layer"),
    "tensor_parallel": lambda f: px.tensor_parallel(f, {"**.0": "column", "**.2": "row"}, "dp"),
}


def retired():
    return pytest.raises(px.PxmapError, match=r"px\.assign")


def trainer(fw, apply, transform=STEPS["alone"], donate=True):
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: 0.1})
    gradient = px.grad(lambda p, x: (apply(p, x) ** 2).mean())
    return opt, transform(lambda p, s, x: opt.update(p, gradient(p, x), s, donate=donate))


def trained(fw, model):
    apply, params = px.functional(model)
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.1})
    return apply, opt.update(params, px.tree.map(lambda p: p * 1, params), opt.init(params))[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_one_step_retires_the_module_and_assign_revives_it(fw, name):
    model, x = mlp(fw, 3, 4, 2), fw.normal(0, 5, 3)
    apply, params = px.functional(model)
    opt, step = trainer(fw, apply, STEPS[name])
    state = opt.init(params)
    for _ in range(2):
        params, state = step(params, state, x)
        with retired():
            model(x)
        px.assign(model, params)
        assert_close(model(x), apply(params, x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_only_a_gradient_at_other_values_retires_the_module(fw, name):
    model, x = mlp(fw, 3, 4, 2), fw.normal(0, 5, 3)
    apply, params = px.functional(model)
    gradient = STEPS[name](px.value_and_grad(lambda p, x: (apply(p, x) ** 2).mean()))
    for same in params, px.tree.map(lambda p: p * 1, params):
        found = px.gather(gradient(same, x))
        assert_close(found, module_value_and_grad(model, lambda m: (m(x) ** 2).mean()))
    gradient(px.tree.map(lambda p: p * 2, params), x)
    with retired():
        model(x)


def test_every_use_of_a_retired_torch_module_is_an_error():
    model, tokens = llama(TORCH), token_batch(TORCH, 2)
    held = model.model.norm.weight
    apply, params = trained(TORCH, model)
    for use in (
        lambda: model(tokens),
        lambda: model.generate(tokens, max_new_tokens=1),
        model.state_dict,
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
        lambda: torch.cat([held, held]),
        lambda: torch.as_tensor(held, dtype=torch.float64),
        lambda: held.data,
        lambda: px.assign(model, px.functional(model)[1]),
    ):
        with retired():
            use()
    model.eval().zero_grad()
    assert (model.device.type, model.dtype) == (tokens.device.type, torch.float32)
    assert model.num_parameters() == sum(x.numel() for x in params.values())
    assert apply(params, tokens).logits.isfinite().all()
    model.load_state_dict(llama(TORCH).state_dict())
    assert type(held) is torch.nn.Parameter
    assert held is model.model.norm.weight
    assert_same(model(tokens).logits, llama(TORCH)(tokens).logits)


def test_every_use_of_a_retired_mlx_module_is_an_error(tmp_path):
    model, tokens, file = llama(MLX), token_batch(MLX, 2), str(tmp_path / "w.safetensors")
    model.save_weights(file)
    classes, text = list(map(type, model.modules())), repr(model)
    apply, params = trained(MLX, model)
    for use in (
        lambda: model(tokens),
        lambda: model.model.norm(mx.ones(16)),
        lambda: model.save_weights(file),
        model.model.trainable_parameters,
        lambda: copy.deepcopy(model.model.norm),
        lambda: mx.ones(16) * model.model.norm.weight,
        lambda: px.save(tmp_path / "flat", dict(mlx.utils.tree_flatten(model))),
    ):
        with retired():
            use()
    assert repr(model.eval()) == text
    assert model.model.norm.weight.shape == (16,)
    assert mx.isfinite(apply(params, tokens)).all()
    model.load_weights(file)
    assert list(map(type, model.modules())) == classes
    assert_same(model(tokens), llama(MLX)(tokens))


def test_frozen_weights_stay_and_trained_ones_are_freed():
    model = mlp(TORCH, 3, 4, 2)
    model[0].requires_grad_(False)
    memory = weakref.ref(model[2].weight.untyped_storage())
    trained(TORCH, model)
    assert memory() is None
    assert_same(model[0].weight, mlp(TORCH, 3, 4, 2)[0].weight)


def test_a_compiled_loss_goes_on_after_the_module_retires():
    x, results = TORCH.normal(0, 5, 3), []
    for compiled in lambda f: f, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True):
        apply, params = px.functional(mlp(TORCH, 3, 4, 2))
        opt, step = trainer(TORCH, compiled(lambda p, x, apply=apply: apply(p, x)))
        state = opt.init(params)
        for _ in range(3):
            params, state = step(params, state, x)
        results.append(params)
    assert_close(*results)


def test_a_checkpoint_of_a_retired_module_never_leaves_it_random(fw, tmp_path):
    model, x = mlp(fw, 3, 2), fw.normal(0, 5, 3)
    apply, params = trained(fw, model)
    with pytest.raises(px.PxmapError, match="has no values"):
        px.save(tmp_path / "run", model)
    px.save(tmp_path / "run", {"model": model, "params": params})
    fresh = mlp(fw, 3, 2)
    again, like = px.functional(fresh)
    loaded = px.load(tmp_path / "run", like={"model": fresh, "params": like})
    assert_same(again(loaded["params"], x), apply(params, x))
    with retired():
        fresh(x)


def test_load_revives_a_module(fw, tmp_path):
    model = mlp(fw, 3, 2)
    px.save(tmp_path / "first", model)
    trained(fw, model)
    assert_same(module_state(px.load(tmp_path / "first", like=model)), module_state(mlp(fw, 3, 2)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["pmap", "shard"])
@pytest.mark.parametrize("keep", ["tree", "leaves"])
@pytest.mark.parametrize("when", [0, 5])
def test_donated_params_that_are_kept_retire(name, keep, when):
    apply, params = px.functional(mlp(TORCH, 3, 4, 2))
    params = px.scatter(params) if name == "shard" else params
    opt, step = trainer(TORCH, apply, STEPS[name])
    state, x = opt.init(params), TORCH.normal(0, 5, 3)
    for n in range(8):
        if n == when:
            best = params if keep == "tree" else dict(params)
        params, state = step(params, state, x)
    with pytest.raises(px.PxmapError, match=r"has no values.*donate=True"):
        best["0.weight"] + 1


def test_all_three_donated_trees_retire_but_other_sharers_keep_their_values():
    model, opt = mlp(TORCH, 200, 200), px.optimizer(torch.optim.Adam)
    params, teacher = px.functional(model)[1], px.functional(model)[1]
    before, state = px.tree.map(to_numpy, teacher), opt.init(params)
    grads = px.tree.map(torch.ones_like, params)
    opt.update(params, grads, state, donate=True)
    for x in px.tree.leaves((params, grads, state["slots"])):
        with pytest.raises(px.PxmapError, match=r'^(params|grads|state)\[".*donate=True'):
            x.sum()
    assert_same(teacher, before)


def test_a_steady_loop_returns_the_tensors_that_it_was_given():
    apply, params = px.functional(mlp(TORCH, 3, 4, 2))
    opt, step = trainer(TORCH, apply)
    state, x, seen = opt.init(params), TORCH.normal(0, 5, 3), []
    for _ in range(5):
        params, state = step(params, state, x)
        seen.append(weakref.ref(params["0.weight"]))
    assert seen[-3]() is params["0.weight"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_a_dropped_model_is_freed(fw, name):
    def train():
        model = mlp(fw, 3, 4, 2)
        apply, params = px.functional(model)
        opt, step = trainer(fw, apply, lambda f: STEPS[name](px.accumulate(f, 2)))
        return weakref.ref(model), step(params, opt.init(params), fw.normal(0, 5, 3))

    model, _results = train()
    gc.collect()
    assert model() is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["alone", "pmap", "shard"])
def test_a_loss_cannot_read_the_modules_own_weights(fw, name):
    model, x = mlp(fw, 3, 3), fw.normal(0, 5, 3)
    layer, (apply, params) = (model if fw is TORCH else model.layers)[0], px.functional(model)
    for loss in lambda p, x: fw.xp.exp(layer.bias) * apply(p, x), lambda p, x: model(x):
        with pytest.raises(px.PxmapError, match=r"cannot be used now.*params\[name\]"):
            STEPS[name](px.grad(lambda p, x, loss=loss: loss(p, x).mean()))(params, x)
    assert_same(model(x), apply(params, x))


@pytest.mark.ranks(2)
def test_a_model_is_freed_after_a_pipeline_under_tensor_parallel(fw):
    def train():
        model, x = mlp(fw, 4, 8, 4), fw.normal(0, 4, 4)
        apply, params = px.functional(model)
        loss = px.pipeline([apply], microbatches=2, loss=lambda y, x: (y * x).mean())
        plan = {"**.0": "column", "**.2": "row"}
        px.tensor_parallel(px.value_and_grad(loss), plan)([params], (x, x))
        return weakref.ref(model)

    with px.Mesh(tp=2, pp=1):
        model = train()
    gc.collect(), gc.collect()
    assert model() is None


@pytest.mark.ranks(2)
def test_another_models_params_do_not_stand_in_for_a_modules_weights(fw, tmp_path):
    reference, policy = mlp(fw, 3, 2), trained(fw, mlp(fw, 3, 2))[1]
    parts = px.scatter(px.functional(reference)[1])
    with pytest.raises(px.PxmapError, match="Save the module's params beside it"):
        px.save(tmp_path / "run", {"reference": reference, "policy": policy})
    px.save(tmp_path / "run", {"reference": reference, "parts": parts})
