"""torch's stages put off the weights' gradients in products. These tests pin the private API."""

import pytest
import torch
from frameworks import FRAMEWORKS, assert_close
from stacks import WIDTH, batch, in_order, squared_error, stages, weights
from torch.nn import functional as F

import pxmap as px
from pxmap.backends.torch import deferred

fw = FRAMEWORKS["torch"]


@pytest.fixture(autouse=True)
def _even_for_small_weights(monkeypatch):
    monkeypatch.setattr(deferred, "_SMALL_BYTES", 0)
    monkeypatch.setattr(deferred, "_SHARE_HELD", 100)


def hooked(y):
    y.register_hook(lambda grad: 3 * grad)
    return y


def changed_in_place(p, x):
    return F.linear(x, p["w"], p["b"]).mul_(2).relu_()


#: Each layer, and the parameters that it leaves to autograd.
LAYERS = {
    "linear": (lambda p, x: F.linear(x, p["w"], p["b"]), ""),
    "no bias": (lambda p, x: F.linear(x, p["w"]), ""),
    "plain product": (lambda p, x: x @ p["w"] + p["b"], "b"),
    "addmm": (lambda p, x: torch.addmm(p["b"], x, p["w"]), ""),
    "twice": (lambda p, x: F.linear(x @ p["w"], p["w"], p["b"]), ""),
    "in place": (changed_in_place, ""),
    "hook on the output": (lambda p, x: hooked(F.linear(x, p["w"], p["b"])), ""),
    "scaled": (lambda p, x: torch.addmm(p["b"], x, p["w"], alpha=2), "bw"),
    "residual": (lambda p, x: torch.addmm(x, x, p["w"]), "w"),
    "weight used otherwise": (lambda p, x: F.linear(x, p["w"], p["b"]) * p["w"][0], "bw"),
    "bias used otherwise": (lambda p, x: F.linear(x * p["b"], p["w"], p["b"]), "bw"),
    "weight on the left": (lambda p, x: x @ (p["w"] @ p["w"]), "w"),
    "checkpointed": (lambda p, x: fw.checkpoint(F.linear)(x, p["w"], p["b"]), "bw"),
    "sparse input": (lambda p, x: x.detach().to_sparse() @ p["w"] + x, "w"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_products_have_autograds_gradients(name):
    layer, left = LAYERS[name]
    leaves = {key: x.requires_grad_() for key, x in weights(fw, 1)[0].items()}
    output = layer(leaves, batch(fw, 3)[0].requires_grad_())
    inputs = deferred.DeferredProducts(list(leaves.values())).intercept([output])
    assert {key for key, leaf in leaves.items() if any(leaf is x for x in inputs)} == set(left)

    layers, params = [layer] * 3, weights(fw, 3)
    f = px.pipeline(layers, microbatches=6, loss=squared_error)
    expected = fw.grad(in_order(layers, squared_error), params, batch(fw, 7))
    assert_close(px.grad(f)(params, batch(fw, 7)), expected, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_wide_layers_on_two_stages(dtype):
    params = [{"w": fw.normal(i, 256, 256) / 16, "b": fw.normal(i, 256)} for i in range(4)]
    given = fw.normal(5, 11, 256), fw.normal(6, 11, 256)
    layers = [LAYERS["linear"][0]] * 4
    expected = fw.grad(in_order(layers, squared_error), params, given)
    params, given = px.tree.map(lambda x: x.to(dtype), (params, given))
    with stages():
        f = px.pipeline(layers, microbatches=6, loss=squared_error, schedule="interleaved")
        found = px.gather(px.grad(f)(f.place(params), given))
    assert_close(found, expected, 1e-5 if dtype is torch.float32 else 3e-3)


@pytest.mark.ranks(2)
def test_a_layer_may_reuse_the_memory_of_its_output():
    x, out = fw.normal(0, 8, 50_000), torch.empty(1, 50_000)
    with stages():
        f = px.pipeline([lambda w, x: torch.mul(x, w, out=out)] * 2, microbatches=8)
        assert torch.equal(f([2, 4], x), 8 * x)


def test_a_layer_may_reuse_the_memory_of_a_products_input():
    scratch = torch.empty(2, WIDTH)
    params, given = weights(fw, 1), batch(fw, 8)
    f = px.pipeline([lambda p, x: scratch.copy_(x) @ p["w"]], microbatches=4, loss=squared_error)
    plain = in_order([lambda p, x: x @ p["w"]], squared_error)
    assert_close(px.grad(f, check=False)(params, given), fw.grad(plain, params, given))


def test_a_hook_on_a_weight_still_sees_its_gradient():
    seen = []

    def layer(p, x):
        p["w"].register_hook(seen.append)
        return x @ p["w"]

    f = px.pipeline([layer], microbatches=1, loss=squared_error)
    grads = px.grad(f)(weights(fw, 1), batch(fw, 3))
    assert_close(seen, [grads[0]["w"]])


def test_compiled_layers_and_sparse_gradients():
    def embed(table, ids):
        return F.embedding(ids, table, sparse=True)

    linear = LAYERS["linear"][0]
    params, given = [fw.normal(0, 5, WIDTH), *weights(fw, 1)], (torch.arange(4), batch(fw, 4)[1])
    layers = [embed, torch.compile(linear, backend="eager")]
    plain = in_order([lambda table, ids: table[ids], linear], squared_error)
    found = px.grad(px.pipeline(layers, microbatches=2, loss=squared_error))(params, given)
    assert_close(found, fw.grad(plain, params, given))
