"""`shard`'s `compute_dtype` and `remat`, and quantized weights."""

import collections
import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from families import mlx_lm_model, transformers_model
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import mlp, module_state, module_value_and_grad
from optional import mlx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
each_gather = pytest.mark.parametrize("gather", ["step", "layer"])


def gradient(loss, *args, **options):
    return px.gather(px.shard(px.value_and_grad(loss), **options)(*args))


def assert_near(found, expected, share=0.05):
    """Float32 arrays that are within bfloat16's error of the expected ones."""
    for a, b in zip(*(map(to_numpy, px.tree.leaves(x)) for x in (found, expected)), strict=True):
        assert a.dtype == np.float32
        assert np.linalg.norm(a - b) <= share * np.linalg.norm(b) + 1e-4


def share_held(tree):
    parts = px.tree.leaves(tree)
    return sum(getattr(x, "local", x).nbytes for x in parts) / sum(
        x.nbytes for x in px.tree.leaves(px.gather(tree))
    )


@pytest.mark.ranks(1, 3)
@each_gather
@pytest.mark.parametrize("microbatches", [1, 2])
def test_narrow_gradients_are_added_in_float32(fw, gather, microbatches):
    """Each row's gradient is exact in bfloat16, and their sum is not."""

    def loss(params, x):
        def layer(w, x):
            assert w.dtype == fw.xp.bfloat16
            return (w * x).sum()

        return px.Sum(px.gathered(layer)(params["w"], x) * params["scale"])

    params = {"w": fw.array([1.0] * 4), "scale": fw.array(1.0), "unused": fw.array([1.0] * 3)}
    rows = px.Mesh(dp=-1).size * microbatches
    x = fw.array([[2.0 ** (-3 * n)] * 4 for n in range(rows)])
    step = px.accumulate(px.grad(loss, check=False), microbatches)
    found = px.gather(px.shard(step, gather=gather, compute_dtype=fw.xp.bfloat16)(params, x))
    assert_same(found, fw.grad(lambda p: (p["w"] * x).sum() * p["scale"], params))


@pytest.mark.ranks(2)
@each_gather
def test_half_the_bytes_travel(fw, gather):
    apply, params = px.functional(mlp(fw, 8, 8, 8))
    x, sent = fw.normal(0, 5, 8), []

    def loss(p, x):
        y = apply(p, x)
        assert y.dtype == fw.xp.float32
        return (y**2).mean()

    for dtype in None, "bfloat16":
        with px.Mesh(dp=2) as mesh:
            found = px.shard(px.grad(loss), gather=gather, compute_dtype=dtype)(params, x)
            sent.append([mesh.stats()["dp"][kind]["bytes"] for kind in ("gather", "gradient")])
            assert_near(px.gather(found), fw.grad(loss, params, x))
    assert sent[0] == [2 * n for n in sent[1]]


@pytest.mark.ranks(2)
@each_gather
def test_buffers_frozen_weights_and_inputs_meet_narrow_weights(fw, gather):
    seen = set()

    class Shift(fw.nn.Module):
        def forward(self, x):
            seen.add(x.dtype)
            return x + table

        __call__ = forward

    def build():
        fw.seed(0)
        norm = (torch.nn.BatchNorm1d if fw is TORCH else fw.nn.BatchNorm)(4)
        first, second, last = (fw.nn.Linear(4, 4, bias=False) for _ in range(3))
        second.requires_grad_(False) if fw is TORCH else second.freeze()
        return fw.nn.Sequential(first, second, Shift(), fw.nn.LayerNorm(4), norm, last)

    table, x, model, reference = fw.normal(1, 4), fw.normal(0, 16, 4), build(), build()
    expected = module_value_and_grad(reference, lambda m: ((m(x) - x) ** 2).mean())
    apply, params = px.functional(model)
    seen.clear()
    options = {"gather": gather, "compute_dtype": "bfloat16", "remat": True}
    found = gradient(lambda p, x: ((apply(p, x) - x) ** 2).mean(), params, x, **options)
    assert seen == {fw.xp.bfloat16}
    assert_close(found, expected, 0.03)
    assert_close(module_state(model), module_state(reference), 0.01)


@pytest.mark.ranks(2)
@each_gather
def test_remat_repeats_the_draws_and_moves_buffers_once(fw, gather):
    runs = []

    class Block(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.dropout = fw.nn.Linear(4, 4), fw.nn.Dropout(0.5)
            self.norm = (torch.nn.BatchNorm1d if fw is TORCH else fw.nn.BatchNorm)(4)

        def forward(self, x):
            runs.append(self)
            return fw.xp.tanh(self.norm(self.dropout(self.linear(x)) + x) * random.random())

        __call__ = torch.nn.Module.__call__ if fw is TORCH else forward

    def run(remat):
        fw.seed(0), random.seed(0), runs.clear()
        apply, params = px.functional(model := fw.nn.Sequential(Block(), Block()))
        loss = px.grad(lambda p, x: (apply(p, x) * x).mean(), check=False)
        with px.Mesh(dp=2) as mesh:
            found = px.shard(loss, gather=gather, remat=remat)(params, fw.normal(0, 6, 4))
            gathers = mesh.stats()["dp"]["gather"]["calls"]
            return px.gather(found), module_state(model), gathers

    assert_close(run(False), run(True))
    assert len(runs) == 4


@pytest.mark.ranks(3)
@each_gather
def test_remat_keeps_no_activation_and_fills_a_cache_once(gather):
    model, batch = transformers_model("llama", num_hidden_layers=2)
    batch = px.tree.map(lambda x: x[:2], batch)  # one rank has no rows
    expected, inner = module_value_and_grad(model, lambda m: m(**batch).loss), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda *call: inner.append(weakref.ref(call[2].untyped_storage()))
    )
    apply, params = px.functional(model)

    def loss(p, batch):
        inner.clear()
        result = apply(p, **batch)
        assert [x() for x in inner] == [None]
        caches.extend(x for x in result.values() if hasattr(x, "get_seq_length"))
        return result.loss

    caches = collections.deque()  # which the step does not compare between ranks
    assert_close(gradient(loss, params, batch, gather=gather, remat=True), expected)
    assert {x.get_seq_length() for x in caches} == {8}
    options = {"gather": gather, "remat": True, "compute_dtype": "bfloat16"}
    assert_near(gradient(loss, params, batch, **options), expected)


@pytest.mark.ranks(2)
def test_bad_options_are_refused():
    with pytest.raises(px.PxmapError, match=r"compute_dtype is .* not 'int8'"):
        px.shard(compute_dtype="int8")
    with pytest.raises(px.PxmapError, match="remat is True or False"):
        px.shard(remat="layer")
    block = torch.nn.ReLU(inplace=True), torch.nn.Linear(2, 2)
    layers = torch.nn.Linear(2, 2), torch.nn.Sequential(*block), torch.nn.Linear(2, 2)
    apply, params = px.functional(torch.nn.Sequential(*layers))
    with pytest.raises(px.PxmapError, match="Sequential changes one of its inputs in place"):
        gradient(lambda p, x: apply(p, x).mean(), params, torch.ones(4, 2), remat=True)


@pytest.mark.ranks(2)
@each_gather
def test_qlora_on_mlx(gather):
    from mlx_lm.models.llama import Model, ModelArgs
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    _, batch = mlx_lm_model("llama")
    model = Model(ModelArgs("llama", 32, 2, 32, 4, 1e-5, 40))
    mlx.nn.quantize(model, 32, 4)
    model.freeze()
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": 0.0})
    expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])
    apply, params, frozen = px.functional(model, frozen=True)
    frozen = px.scatter(frozen)
    assert share_held(frozen) == 0.5

    def step(params, frozen, batch):
        def loss(p):
            return px.Mean(*default_loss(lambda x: apply(p | frozen, x), *batch))

        return px.value_and_grad(loss)(params)

    with px.Mesh(dp=2) as mesh:
        found = px.shard(step, gather=gather, remat=True)(params, frozen, batch)
        reduced = mesh.stats()["dp"]["gradient"]["bytes"]
        assert reduced == sum(x.nbytes for x in params.values())  # nothing for the scales
        assert_close(px.gather(found), expected, 1e-4)
        found = px.shard(step, gather=gather, compute_dtype="bfloat16")(params, frozen, batch)
        assert_near(px.gather(found), expected)


@pytest.mark.ranks(3)
@each_gather
def test_integer_weights_are_split_and_other_integers_are_not(gather):
    class Quantized(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.codes = torch.nn.Parameter(torch.randint(-9, 9, (3, 3), dtype=torch.int8), False)

        def forward(self, x):
            return super().forward(x) + x @ (self.codes / 9)

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(Quantized(), Quantized()), torch.randn(5, 3)
    order = torch.tensor([2, 0, 1])
    expected = module_value_and_grad(model, lambda m: m(x[:, order]).square().mean())
    apply, params, frozen = px.functional(model, frozen=True)

    def loss(p, frozen, order, x):
        assert type(frozen["0.codes"]) is px.Sharded
        return apply(p | frozen, x[:, order]).square().mean()

    assert_close(gradient(loss, params, frozen, order, x, gather=gather), expected)
    frozen, order = px.scatter((frozen, order))
    gc.collect()
    with pytest.raises(px.PxmapError, match="split over the ranks"):
        model[0].codes.sum()
    assert_close(gradient(loss, params, frozen, order, x, gather=gather, remat=True), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("inner", ["tp", "pp"])
@each_gather
def test_both_options_around_another_transform(fw, inner, gather):
    if fw is TORCH:
        model, batch = transformers_model("llama", num_hidden_layers=2, num_key_value_heads=2)

        def loss(call, batch):
            return call(**batch).loss
    else:
        model, (batch, _) = mlx_lm_model("llama", num_hidden_layers=2, num_key_value_heads=2)

        def loss(call, x):
            return fw.cross_entropy(call(x[:, :-1]), x[:, 1:]).mean()

    expected = module_value_and_grad(model, lambda m: loss(m, batch))
    apply, params = px.functional(model)
    step = px.value_and_grad(lambda p, batch: loss(functools.partial(apply, p), batch))
    step = px.tensor_parallel(step, "auto") if inner == "tp" else px.pipeline(step, microbatches=2)
    with px.Mesh(dp=2, **{inner: 2}):
        found = px.shard(step, gather=gather, compute_dtype="bfloat16", remat=True)(params, batch)
        assert_near(px.gather(found), expected)
