"""`apply` gives what the module would give now, or an error that says what has changed."""

import copy

import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same
from models import mlp, module_state, module_value_and_grad
from torch import nn
from torch.nn.utils import prune

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
STEPS = {"pmap": px.pmap, "shard": px.shard, "by layer": lambda f: px.shard(f, gather="layer")}


def gradient(apply):
    return px.value_and_grad(lambda p, x: (apply(p, x) ** 2).mean())


def native(model, x):
    return module_value_and_grad(model, lambda m: (m(x) ** 2).mean())


def layers(model):
    return model if isinstance(model, nn.Module) else model.layers


def set_frozen(layer, frozen):
    if isinstance(layer, nn.Module):
        layer.requires_grad_(not frozen)
    else:
        layer.freeze() if frozen else layer.unfreeze()


def module_of(fw, forward, weights=(), buffers=()):
    """A module of either framework, whose buffers have names that start with "_"."""
    model = type("Custom", (fw.nn.Module,), {"forward" if fw is TORCH else "__call__": forward})()
    for name, x in dict(weights).items():
        setattr(model, name, nn.Parameter(x) if fw is TORCH else x)
    for name, x in dict(buffers).items():
        model.register_buffer(name, x) if fw is TORCH else setattr(model, name, x)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fw, at: at.__setitem__(2, fw.nn.Linear(4, 2)), "2.* was replaced"),
        (lambda fw, at: at.pop(2), "2.* has been removed"),
        (lambda fw, at: at.append(fw.nn.Linear(2, 2)), "3.* was added or unfrozen"),
        (lambda fw, at: set_frozen(at[0], False), "0.* was added or unfrozen"),
        (lambda fw, at: set_frozen(at[2], True), "2.* was frozen"),
    ],
)
def test_a_change_to_the_trainable_weights_is_named(fw, change, message):
    model, x = mlp(fw, 3, 4, 2), fw.normal(0, 5, 3)
    set_frozen(layers(model)[0], True)
    apply, params = px.functional(model)
    gradient(apply)(params, x)
    change(fw, layers(model))
    for _ in range(2):
        with pytest.raises(px.PxmapError, match=message):
            gradient(apply)(params, x)


@pytest.mark.parametrize("change", ["replaced", "frozen", "other values"])
def test_a_gradient_through_a_compiled_apply_is_checked(change):
    model, x = mlp(TORCH, 3, 2), TORCH.normal(0, 5, 3)
    apply, params = px.functional(model)
    step = gradient(torch.compile(lambda p, x: apply(p, x), backend="eager", fullgraph=True))
    step(params, x)
    if change == "replaced":
        model[0] = nn.Linear(3, 2)
    set_frozen(model, change == "frozen")
    with pytest.raises(px.PxmapError, match=change):  # noqa: PT012
        step(px.tree.map(lambda p: p * 2, params), x)
        model(x)


def test_other_changes_are_followed(fw):
    model, x = mlp(fw, 3, 4, 2), fw.normal(0, 5, 3)
    set_frozen(layers(model)[0], True)
    apply, params = px.functional(model)
    layers(model)[0], layers(model)[1] = fw.nn.Linear(3, 4), fw.nn.ReLU()
    set_frozen(layers(model)[0], True)
    assert_close(gradient(apply)(params, x), native(model, x))
    set_frozen(model, True)
    assert_same(apply(params, x), model(x))


def test_pruning_and_hooks_are_refused():
    model, x = mlp(TORCH, 3, 2), TORCH.normal(0, 5, 3)
    apply, params = px.functional(model)
    model[0].bias.register_hook(torch.neg)
    with pytest.raises(px.PxmapError, match=r"Sequential.0.bias has a gradient hook"):
        gradient(apply)(params, x)
    prune.l1_unstructured(model[0], "weight", 0.5)
    with pytest.raises(px.PxmapError, match=r"0.weight .* pruned"):
        apply(params, x)


def test_weights_loaded_after_functional_are_seen_or_refused(fw, tmp_path):
    pretrained, x = mlp(fw, 3, 2), fw.normal(0, 5, 3)
    px.assign(pretrained, px.tree.map(lambda p: p + 1, px.functional(pretrained)[1]))
    px.save(tmp_path / "pretrained", pretrained)
    model = mlp(fw, 3, 2)
    apply, params = px.functional(model)
    px.load(tmp_path / "pretrained", like=model)
    if fw is TORCH:
        assert_same(apply(params, x), pretrained(x))
        model.load_state_dict(mlp(fw, 3, 2).state_dict(), assign=True)
    with pytest.raises(px.PxmapError, match=r"given other values after px\.functional"):
        gradient(apply)(params, x)


def test_load_runs_hooks_and_keeps_shared_memory(tmp_path):
    def build(scale):
        model = module_of(TORCH, None, {"a": torch.ones(2, 2) * scale})
        model.b = nn.Parameter(model.a.T)
        model.register_load_state_dict_post_hook(lambda m, _: setattr(m, "sum", m.a.sum().item()))
        return model

    px.save(tmp_path / "model", build(2))
    model = px.load(tmp_path / "model", like=build(1))
    assert model.sum == 8
    assert model.a.data_ptr() == model.b.data_ptr()
    with pytest.raises(px.PxmapError, match=r'"a" and "b" .* over the same memory'):
        px.functional(model)
    model.a, model.b = map(nn.Parameter, torch.ones(2, 4).chunk(2, dim=1))
    assert list(px.functional(model)[1]) == ["a", "b"]


class Signs(torch.Tensor):
    """A weight of which a Linear layer uses only the sign."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            x, w = (y.as_subclass(torch.Tensor) for y in args[:2])
            return func(x, w + (w.sign() - w).detach(), *args[2:])
        return super().__torch_function__(func, types, args, kwargs or {})


class Readout(nn.Linear):
    def forward(self, x):
        return super().forward(x) / getattr(self.weight, "width", 1)


class ScaledSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * getattr(p, "rate", 1) * p.grad


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_subclasses_and_attributes_of_weights_are_kept(name):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), Readout(4, 2))
        model[0].weight = nn.Parameter(model[0].weight.data.as_subclass(Signs))
        model[1].weight.width, model[1].bias.rate = 4, 0.1
        return model

    reference, x, opt = build(), TORCH.normal(0, 5, 3), px.optimizer(ScaledSGD)
    apply, params = px.functional(build())
    step = STEPS[name](lambda p, s, x: opt.update(p, gradient(apply)(p, x)[1], s))
    state = opt.init(params)
    for _ in range(2):
        params, state = step(params, state, x)
        native(reference, x)
        ScaledSGD(reference.parameters()).step()
    assert_close(px.gather(params), dict(reference.named_parameters()))


def shift(fw, how):
    def forward(self, x):
        if not getattr(self, "ready", False):
            if how == "in place" and fw is TORCH:
                self.b.data.copy_(-x.mean(0))
            elif how == "in place":
                self.b -= x.mean(0)
            else:
                setattr(*((self.b, "data") if fw is TORCH else (self, "b")), -x.mean(0))
        self.ready = True
        return x + self.b

    return fw.nn.Sequential(module_of(fw, forward, {"b": fw.array([0.0] * 3)}), fw.nn.Linear(3, 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["in place", "assigned"])
@pytest.mark.parametrize("name", ["shard", "by layer", "accumulate"])
def test_a_write_to_a_weight_that_would_be_lost_is_refused(fw, name, how):
    fw.seed(0)
    apply, params = px.functional(shift(fw, how))
    step = STEPS.get(name, lambda f: px.accumulate(f, 2))(gradient(apply))
    with pytest.raises(px.PxmapError, match=r'writes to Sequential.*0\.b,|stores an array in "b"'):
        step(params, fw.normal(0, 4, 3))


@pytest.mark.ranks(2)
def test_a_write_that_reaches_params_is_kept():
    def forward(self, x):
        self.w.data *= torch.tensor([1.0, 0.0, 1.0])
        return x * self.w

    model, reference = (module_of(TORCH, forward, {"w": torch.ones(3)}) for _ in range(2))
    (apply, params), x = px.functional(model), TORCH.normal(0, 4, 3)
    assert_close(px.pmap(gradient(apply))(params, x), native(reference, x))
    assert_same(params, module_state(reference))


class Recompute(torch.autograd.Function):
    """Leaves the layer's gradient in `.grad`, as reversible blocks do."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(dy)
        return ctx.x.grad, None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_a_backward_pass_inside_the_backward_pass(name):
    def build():
        model = mlp(TORCH, 3, 3)
        block = module_of(
            TORCH, lambda self, x: Recompute.apply(Recompute.apply(x, self.f), self.f)
        )
        block.f = nn.Linear(3, 3)
        return model.append(block)

    (apply, params), x = px.functional(build()), TORCH.normal(0, 4, 3)
    step = STEPS[name](gradient(apply))
    if name == "by layer":
        with pytest.raises(px.PxmapError, match=r"backward\(\) inside the backward pass"):
            step(params, x)
        return
    for _ in range(4):
        assert_close(px.gather(step(params, x)), native(build(), x))


@pytest.mark.ranks(2)
def test_a_buffer_that_appears_later_is_compared():
    def forward(self, x):
        self.register_buffer("seen", x.mean())
        return x

    apply, params = px.functional(module_of(TORCH, forward))
    with pytest.raises(px.PxmapError, match=r'\["seen"\] differs'):
        px.pmap(apply, out_axes=0)(params, TORCH.normal(0, 4, 3))


def test_a_result_that_an_mlx_layer_keeps_is_not_a_new_weight():
    def forward(self, x):
        self.extra = (x * self.w).mean()
        return x * self.w

    apply, params = px.functional(module_of(MLX, forward, {"w": MLX.normal(0, 3)}))
    step, x = px.accumulate(gradient(apply), 2), MLX.normal(0, 4, 3)
    assert_same(step(params, x), step(params, x))
    assert_same(gradient(copy.deepcopy(apply))(params, x), gradient(apply)(params, x))


def in_microbatches(name, apply, params, x):
    if name == "accumulate":
        return px.accumulate(gradient(apply), 3)(params, x)[0]
    with px.Mesh(pp=1):
        loss = px.pipeline([apply], microbatches=3, loss=lambda y, _: (y**2).mean())
        if name == "pipeline":
            return px.value_and_grad(loss)([params], (x, x))[0]
        return loss([params], (x, x))


MICROBATCHED = ["accumulate", "pipeline", "pipeline with no gradient"]


@pytest.mark.parametrize("name", MICROBATCHED)
def test_buffers_that_ignore_the_rows_move_once_for_each_batch(fw, name):
    def forward(self, x):
        self._calls += 1
        if getattr(self, "width", 0) < x.shape[1]:
            self._table, self.width = fw.xp.arange(x.shape[1]) * 1.0, x.shape[1]
        return x * self.w * self._table * self._calls

    def build():
        buffers = {"_calls": fw.array(0.0), "_table": fw.array([0.0])}
        return module_of(fw, forward, {"w": fw.array(2.0)}, buffers)

    model, reference = build(), build()
    apply, params = px.functional(model)
    for width in 3, 3, 4:
        x = fw.normal(0, 6, width)
        assert_close(in_microbatches(name, apply, params, x), (reference(x) ** 2).mean())
    assert model._calls.item() == 3


@pytest.mark.parametrize("name", MICROBATCHED)
def test_a_statistic_of_a_microbatch_is_refused(fw, name):
    def forward(self, x):
        if self.training:
            self._mean += 0.1 * (x.mean() - self._mean)
        return x * self.w

    model = module_of(fw, forward, {"w": fw.array(2.0)}, {"_mean": fw.array(0.0)})
    (apply, params), x = px.functional(model.eval()), fw.normal(0, 6, 3)
    assert_close(in_microbatches(name, apply, params, x), (model(x) ** 2).mean())
    model.train()
    with pytest.raises(px.PxmapError, match=r"Custom._mean is updated from the rows"):
        in_microbatches(name, apply, params, x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["hessian", "jvp"])
def test_torch_func_inside_a_loss_that_gathers_by_layer(kind):
    (apply, params), x = px.functional(mlp(TORCH, 2, 4, 4, 1)), TORCH.normal(0, 4, 2)

    def loss(p, x):
        if kind == "jvp":
            return torch.func.jvp(lambda x: apply(p, x), (x,), (x,))[1].square().mean()
        return torch.func.vmap(torch.func.hessian(lambda x: apply(p, x)[0]))(x).square().mean()

    found = STEPS["by layer"](px.grad(loss))(params, x)
    assert_close(px.gather(found), TORCH.grad(loss, params, x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", STEPS)
def test_a_sparse_embedding(name):
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(4, 2, sparse=True)), torch.tensor([0, 1, 1])
    apply, params = px.functional(model)
    found = px.gather(STEPS[name](gradient(apply))(params, ids)[1])
    assert_close(found["0.weight"], native(model, ids)[1]["0.weight"].to_dense())
    with pytest.raises(px.PxmapError, match="SparseAdam takes only sparse gradients"):
        px.optimizer(torch.optim.SparseAdam).init(params)
