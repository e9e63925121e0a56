import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from frameworks import FRAMEWORKS, TINY_LAYER, assert_close
from meshes import each_transport, on
from models import llama, mlp, module_state, module_value_and_grad, next_token_loss, token_batch
from optional import mx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]


def layered(loss, gather="layer"):
    return lambda *args: px.gather(px.shard(px.value_and_grad(loss), gather=gather)(*args))


def check(model, loss, x, tolerance=1e-5):
    expected = module_value_and_grad(model, lambda m: loss(m, x))
    apply, params = px.functional(model)
    found = layered(lambda p, x: loss(lambda x: apply(p, x), x))(params, x)
    assert_close(found, expected, tolerance)


def square_loss(call, x):
    return (call(x) ** 2).mean()


@pytest.mark.ranks(2)
@each_transport
def test_each_layer_is_gathered_twice_and_reduced_once(fw, transport):
    with on(transport) as mesh:
        apply, params = px.functional(mlp(fw, 3, 3, 3, 3))
        gradient = px.grad(lambda p, x: square_loss(lambda x: apply(p, x), x))
        found = px.shard(gradient, gather="layer")(params, fw.normal(0, 4, 3))
        stats = mesh.stats()["dp"]
        assert (stats["gather"]["calls"], stats["gradient"]["calls"]) == (6, 3)
        assert_close(px.gather(found), gradient(params, fw.normal(0, 4, 3)))


@pytest.mark.ranks(2)
def test_tiny_layers_are_gathered_together(fw):
    with mock.patch("pxmap.backends.modules.TINY_LAYER", TINY_LAYER), px.Mesh(dp=2) as mesh:
        check(mlp(fw, 3, 3, 3, 256, 256), square_loss, fw.normal(0, 4, 3))
    assert mesh.stats()["dp"]["gradient"]["calls"] == 1 + 2  # the large layer's weight and bias


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("autocast", [False, True])
def test_torch_keeps_no_whole_weight_between_the_passes(autocast):
    seen = []

    def layer(w, x):
        w = w.bfloat16() if autocast else w
        seen.append(weakref.ref(w.untyped_storage()))
        return (x.to(w.dtype) @ w.T).tanh()

    def loss(params, x):
        seen.clear()
        for w in params:
            x = px.gathered(layer)(w, x)
        gc.collect()
        assert gather == "step" or [ref() for ref in seen] == [None] * 3
        return x.float().square().mean()

    params, x, found = [TORCH.normal(n, 4, 4) for n in range(3)], TORCH.normal(9, 5, 4), []
    for gather in "layer", "step":
        found.append(layered(loss, gather)(params, x))
    assert_close(*found)


@pytest.mark.ranks(2)
def test_mlx_holds_about_one_layer():
    def loss(params, x):
        for w in params:
            x = px.gathered(lambda w, x: mx.tanh(x @ w))(w, x)
        return x.square().mean()

    params = px.scatter([MLX.normal(n, 256, 256) / 16 for n in range(24)])
    mx.reset_peak_memory()
    before, whole = mx.get_active_memory(), 24 * 256 * 256 * 4
    px.shard(px.grad(loss), gather="layer")(params, MLX.normal(0, 2, 256))
    assert mx.get_peak_memory() - before < 0.8 * whole  # the gradient's part is 0.5


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("inside", [False, True])
def test_torch_checkpointing(rows, inside):
    model = llama(TORCH)
    if inside:
        for layer in model.model.layers:
            layer.mlp.forward = TORCH.checkpoint(layer.mlp.forward)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    check(model, lambda m, x: next_token_loss(TORCH, m, x), token_batch(TORCH, rows), 1e-4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("rows", [2, 5])
def test_batchnorm_and_a_layer_used_twice(fw, rows):
    def build():
        fw.seed(0)
        norm = (torch.nn.BatchNorm1d if fw is TORCH else fw.nn.BatchNorm)(3)
        return fw.nn.Sequential(fw.nn.Linear(3, 3), norm, fw.nn.Linear(3, 3))

    def loss(call, x):
        return square_loss(call, fw.xp.tanh(call(x)) + x)

    model, reference, x = build(), build(), fw.normal(0, rows, 3)
    apply, params = px.functional(model)
    found = layered(lambda p, x: loss(lambda x: apply(p, x), x))(params, x)
    assert_close(found, module_value_and_grad(reference, lambda m: loss(m, x)), 2e-3)
    assert_close(module_state(model), module_state(reference), 1e-4)


@pytest.mark.ranks(2)
def test_dropout_and_captured_parameters(fw):
    def loss(params, x):
        def layer(w, x):
            return (x @ w) * (fw.uniform(*x.shape) > 0.5) * params["scale"]

        for w in params["layers"]:
            x = px.gathered(layer)(w, x)
        return (x**2).mean()

    params = {"layers": [fw.normal(n, 8, 8) / 3 for n in range(2)], "scale": fw.array(1.5)}
    found = []
    for gather in "layer", "step":
        fw.seed(1)
        found.append(layered(loss, gather)(params, fw.normal(5, 6, 8)))
    assert_close(*found, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["module", "function"])
def test_layers_that_are_skipped_at_random(fw, kind):
    def skipping(layers, x):
        skipped.append(int(fw.uniform(1).item() * len(layers)))
        for n, layer in enumerate(layers):
            x = x if n == skipped[-1] else x + layer(x)
        return x

    class Net(fw.nn.Module):
        def forward(self, x):
            return skipping(self.layers, x)

        __call__ = forward

    fw.seed(0)
    model, skipped, x = Net(), [], fw.normal(0, 4, 3)
    layers = [fw.nn.Linear(3, 3) for _ in range(4)]
    model.layers = torch.nn.ModuleList(layers) if fw is TORCH else layers
    call, params = px.functional(model)
    if kind == "function":
        layer, params = px.gathered(lambda w, x: x @ w), [fw.normal(n, 3, 3) for n in range(4)]

        def call(params, x):
            return skipping([functools.partial(layer, w) for w in params], x)

    def loss(params, x):
        return square_loss(functools.partial(call, params), x)

    def alike(params, x):
        with px.same_random():
            return loss(params, x)

    with pytest.raises(px.PxmapError, match=r"px\.same_random"):
        [layered(loss)(params, x) for _ in range(8)]  # the ranks' draws may agree by chance
    found = layered(alike)(params, x)
    with mock.patch.object(type(fw), "uniform", return_value=fw.array((skipped[-1] + 0.5) / 4)):
        assert_close(found, px.value_and_grad(loss)(params, x))


@pytest.mark.ranks(2)
def test_a_sharded_teacher(fw):
    apply, params = px.functional(mlp(fw, 3, 4, 2))
    teacher, x = px.tree.map(lambda w: w * 0.5, params), fw.normal(0, 5, 3)

    def loss(params, teacher, x):
        return ((apply(params, x) - apply(teacher, x)) ** 2).mean()

    for gather in "layer", "step":
        found = layered(loss, gather)(params, teacher, x)
        assert_close(found, fw.value_and_grad(loss, params, teacher, x))
        outputs = px.shard(apply, gather=gather, out_axes=0)(teacher, x)
        assert_close(outputs, apply(teacher, x))


@pytest.mark.ranks(2)
def test_what_cannot_be_followed_is_refused():
    MLX.seed(0)

    class Stashing(MLX.nn.Linear):
        def __call__(self, x):
            self._extra = super().__call__(x).sum()
            return x

    with pytest.raises(px.PxmapError, match=r'stores an array in "_extra"'):
        check(MLX.nn.Sequential(Stashing(2, 2)), square_loss, MLX.normal(0, 2, 2))

    model = mlp(TORCH, 2, 2, 2)
    model.forward = lambda x: x @ model[0].weight @ model[2].weight + model[0].bias + model[2].bias
    with pytest.raises(px.PxmapError, match=r"whole only inside its own layer"):
        check(model, square_loss, TORCH.normal(0, 2, 2))

    def checkpointed(params, x):
        layer = px.gathered(lambda w, x: x @ w)
        return mx.checkpoint(layer)(params[1], layer(params[0], x)).mean()

    with pytest.raises(px.PxmapError, match=r"mx\.checkpoint cannot follow"):
        layered(checkpointed)([mx.eye(2), mx.eye(2)], mx.ones((2, 2)))

    def in_place(w, x):
        return (x @ w).exp().add_(1)

    with pytest.raises(RuntimeError, match="in-place"):
        layered(lambda w, x: px.gathered(in_place)(w, x).mean())(torch.eye(2), torch.ones(4, 2))


@pytest.mark.ranks(2)
def test_a_gradient_penalty_is_an_error_on_mlx():
    apply, params = px.functional(mlp(MLX, 3, 3, 3))

    def loss(params, x):
        return mx.grad(lambda x: apply(params, x).sum())(x).square().mean()

    x = MLX.normal(0, 5, 3)
    assert_close(layered(loss, "step")(params, x), MLX.value_and_grad(loss, params, x))
    with pytest.raises(px.PxmapError, match='Use gather="step"'):
        layered(loss)(params, x)


@pytest.mark.ranks(2)
def test_a_teacher_leaves_a_checkpointed_students_weights_in_place():
    class Policy(torch.nn.Sequential):
        def forward(self, x):  # its result hides its tensors from hooks
            return torch.distributions.Normal(TORCH.checkpoint(super().forward)(x), 1.0)

    torch.manual_seed(0)
    student, teacher = (Policy(torch.nn.Linear(3, 3), torch.nn.Linear(3, 2)) for _ in range(2))
    (apply, params), (_, old) = px.functional(student), px.functional(teacher)

    def loss(new, old, x):
        found = new(x)
        with torch.no_grad():
            wanted = old(x)
        return torch.distributions.kl_divergence(found, wanted).mean()

    x = torch.randn(5, 3)
    expected = module_value_and_grad(student, lambda m: loss(m, teacher, x))
    gradient = layered(lambda p, q, x: loss(lambda x: apply(p, x), lambda x: apply(q, x), x))
    assert_close(gradient(params, old, x), expected)


@pytest.mark.ranks(2)
def test_mlx_checkpointing_around_a_layer_is_an_error():
    mx.random.seed(0)
    encode, weights = px.functional(MLX.nn.TransformerEncoder(1, 4, 2, checkpoint=True))
    x = MLX.normal(0, 4, 2, 4)
    with pytest.raises(px.PxmapError, match="recomputed already"):
        layered(lambda p, x: encode(p, x, None).mean())(weights, x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["module", "function"])
def test_on_mlx_the_loss_may_not_use_what_a_layer_put_in_a_list(kind):
    kept = []

    def layer(w, x):
        kept.append((mx.ones(3) * 2, (y := x @ w).square().mean()))
        return y

    class Layer(MLX.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = MLX.normal(0, 3, 3)

        def __call__(self, x):
            return layer(self.w, x)

    call, params = px.functional(MLX.nn.Sequential(Layer(), Layer()))
    if kind == "function":
        call, params = px.gathered(layer), MLX.normal(0, 3, 3)

    def loss(params, used, x):
        kept.clear()
        y = call(params, x)
        return (y * kept[0][used]).mean()

    x = MLX.normal(1, 4, 3)
    found = px.shard(px.grad(loss), gather="layer")(params, 0, x)  # a constant needs no gradient
    assert_close(px.gather(found), mx.grad(loss)(params, 0, x))
    with pytest.raises(px.PxmapError, match="stored in a list"):
        px.shard(px.grad(loss, check=False), gather="layer")(params, 1, x)
