"""Small versions of what people train, each beside its framework's own answer on one device."""

import copy
import functools

import pytest
import torch
from frameworks import FRAMEWORKS, assert_close
from models import llama, mlp, module_state, module_value_and_grad, native_stepper, token_batch
from optional import mlx, mx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
TRANSFORMS = {
    "pmap": px.pmap,
    "step": functools.partial(px.shard, gather="step"),
    "layer": functools.partial(px.shard, gather="layer"),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("gather", ["step", "layer"])
def test_hugging_face_llama_under_autocast(gather):
    model, tokens = llama(TORCH), token_batch(TORCH, 3)
    mask = torch.arange(6) < torch.tensor([[6], [5], [2]])
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)}

    def loss(call, batch, autocast=True):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            return call(**batch).loss

    def marked(params, batch):
        value = loss(functools.partial(apply, params), batch)
        return px.Mean(value, (batch["labels"][:, 1:] != -100).sum())

    def distance(a, b):
        return sum((a[name] - b[name]).square().sum() for name in a) ** 0.5

    value, grads = module_value_and_grad(model, lambda m: loss(m, batch))
    _, exact = module_value_and_grad(model, lambda m: loss(m, batch, autocast=False))
    apply, params = px.functional(model)
    found = px.gather(px.shard(px.value_and_grad(marked), gather=gather)(params, batch))
    assert_close(found[0], value, 1e-3)
    # Each rank rounds its own sum over rows, which matters less than autocast itself does.
    assert distance(found[1], grads) < distance(exact, grads) / 2


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("quantized", [False, True])
def test_mlx_lm_lora(transform, quantized):
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    def adapted():
        model = llama(MLX, hidden_size=32, intermediate_size=32)
        if quantized:
            mlx.nn.quantize(model, group_size=32)
        model.freeze()
        linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": 0.0})
        return model

    batch = token_batch(MLX, 3), mx.array([[0, 5], [2, 4], [0, 1]])  # each row's first and last
    reference, model = adapted(), adapted()
    native_step = native_stepper(reference, mlx.optimizers.SGD, learning_rate=0.5)
    apply, params = px.functional(model)
    opt = px.optimizer(mlx.optimizers.SGD, learning_rate=0.5)

    @TRANSFORMS[transform]
    def step(params, state, batch):
        gradient = px.grad(lambda p: px.Mean(*default_loss(functools.partial(apply, p), *batch)))
        return opt.update(params, gradient(params), state)

    state = opt.init(params)
    for _ in range(2):  # one of the two factors starts at zero, so the other moves only later
        native_step(lambda m: default_loss(m, *batch)[0])
        params, state = step(params, state, batch)
    px.assign(model, params)
    assert all("lora" in name for name in params)
    assert_close(module_state(model), module_state(reference))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("transform", "rows"), [("pmap", 3), ("step", 1), ("layer", 3)])
def test_resnet_18(transform, rows):
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 4, 8, 8], "depths": [2] * 4, "num_labels": 3}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes)).double()
    reference, images = copy.deepcopy(model), TORCH.normal(0, rows, 3, 40, 40, dtype="float64")
    batch = {"pixel_values": images, "labels": torch.arange(rows)}
    apply, params = px.functional(model)

    found = TRANSFORMS[transform](px.value_and_grad(lambda p, b: apply(p, **b).loss))(params, batch)
    expected = module_value_and_grad(reference, lambda m: m(**batch).loss)
    assert_close(px.gather(found), expected, 1e-8)
    assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), 1e-8)
    model.eval()
    predictions = TRANSFORMS[transform](apply, out_axes=0)(params, images)
    assert_close(predictions.logits, reference.eval()(images).logits, 1e-8)


@pytest.mark.ranks(2)
@each_transform
def test_gan_with_two_optimizers_and_averaged_weights(fw, transform):
    g_class, d_class, options = fw.optim.Adam, fw.optim.RMSprop, {fw.lr: 0.01, "eps": 1e-3}
    batches = [(fw.normal(i, 5, 2), fw.normal(9 + i, 5, 3)) for i in range(3)]

    def generator_loss(generate, score, real, z):
        return ((score(generate(z)) - 1) ** 2).mean()

    def critic_loss(generate, score, real, z):
        return (score(generate(z)) ** 2 + (score(real) - 1) ** 2).mean()

    def averaged(ema, params):
        return px.tree.map(lambda old, new: 0.7 * old + 0.3 * new, ema, params)

    generator, critic = mlp(fw, 3, 5, 5, 2), mlp(fw, 2, 5, 5, 1)
    g_step = native_stepper(generator, g_class, **options)
    d_step, ema = native_stepper(critic, d_class, **options), module_state(generator)
    for batch in batches:
        d_step(lambda m, batch=batch: critic_loss(generator, m, *batch))
        g_step(lambda m, batch=batch: generator_loss(m, critic, *batch))
        ema = averaged(ema, module_state(generator))
    expected = module_state(generator), module_state(critic), ema

    generate, g = px.functional(mlp(fw, 3, 5, 5, 2))
    score, d = px.functional(mlp(fw, 2, 5, 5, 1))
    g_opt, d_opt = px.optimizer(g_class, **options), px.optimizer(d_class, **options)

    @TRANSFORMS[transform]
    def step(g, d, ema, g_state, d_state, batch):
        def loss(f, g, d):
            return f(functools.partial(generate, g), functools.partial(score, d), *batch)

        d, d_state = d_opt.update(d, px.grad(loss, 2)(critic_loss, g, d), d_state)
        g, g_state = g_opt.update(g, px.grad(loss, 1)(generator_loss, g, d), g_state)
        return g, d, averaged(ema, g), g_state, d_state

    state = g, d, g, g_opt.init(g), d_opt.init(d)
    for batch in batches:
        state = step(*state, batch)
    assert_close(px.gather(state[:3]), expected)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("transform", ["pmap", "layer"])
@pytest.mark.parametrize("scored", ["all rows", "own rows"])
def test_contrastive_loss_with_a_ragged_last_batch(fw, transform, scored):
    params = {"u": fw.normal(0, 3, 4), "v": fw.normal(1, 5, 4), "scale": fw.array(0.3)}

    def embed(params, batch):
        return batch[0] @ params["u"] * params["scale"], batch[1] @ params["v"]

    def plain(u, v):
        return fw.cross_entropy(u @ v.T, fw.xp.arange(len(u))).mean()

    def loss(params, batch):
        u, v = px.gathered(embed)(params, batch)
        if scored == "all rows":
            return plain(*px.all_gather((u, v), "dp", tiled=True))
        logits = u @ px.all_gather(v, "dp", tiled=True).T
        return (fw.xp.logsumexp(logits, 1) - (u * v).sum(1)).mean()

    gradient = TRANSFORMS[transform](px.value_and_grad(loss))
    for rows in 6, 5, 2, 1:
        batch = fw.normal(2, rows, 3), fw.normal(3, rows, 5)
        expected = fw.value_and_grad(lambda p, batch: plain(*embed(p, batch)), params, batch)
        assert_close(px.gather(gradient(params, batch)), expected)
