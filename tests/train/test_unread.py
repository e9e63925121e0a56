"""Weights and state that take no memory until they are laid out or used."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import mlp, module_state, native_stepper
from optional import mlx

import pxmap as px
from pxmap import backends
from pxmap.backends import unread
from pxmap.backends.unread import is_unread

TORCH = FRAMEWORKS["torch"]
WIDTHS = 3, 192, 192, 2  # the middle weight is large enough for its state to be unread
PLAN = {"**.0": "column", "**.2": "row"}
#: Each with its mesh, and the share of the middle weight that a rank reads.
STEPS = {
    "alone": ({"dp": -1}, lambda f: f, 1),
    "pmap": ({"dp": -1}, px.pmap, 1),
    "accumulate": ({"dp": -1}, lambda f: px.accumulate(f, 2), 1),
    "shard": ({"dp": -1}, px.shard, 4),
    "by layer": ({"dp": -1}, lambda f: px.shard(f, gather="layer"), 4),
    "tensor_parallel": ({"tp": -1}, lambda f: px.tensor_parallel(f, PLAN), 4),
    "both": ({"dp": 2, "tp": 2}, lambda f: px.shard(px.tensor_parallel(f, PLAN)), 4),
}


def unread_mlp(fw, frozen=False):
    """A model whose weights are unread, and the list of what has been read: names and sizes."""
    model, reads, backend = mlp(fw, *WIDTHS), [], backends.named(fw.name)

    def made(name, values):
        def read(layout):
            part = np.array(layout.cut(values) if layout else values)
            reads.append((name, part.size))
            return fw.exact(part)

        lazy = (lambda: fw.exact(values)) if fw.name == "mlx" else None
        return unread.make(backend, values.shape, values.dtype, read, lazy)

    state = {name: made(name, to_numpy(x)) for name, x in module_state(model).items()}
    if fw.name == "mlx":
        model.update(mlx.utils.tree_unflatten(list(state.items())))
    else:
        model.load_state_dict(state, assign=True)
    return freeze_middle(model) if frozen else model, reads


def freeze_middle(model):
    model[2].requires_grad_(False) if isinstance(model, torch.nn.Module) else model.layers[
        2
    ].freeze()
    return model


def middle(reads):
    return [size for name, size in reads if name.endswith("2.weight")]


def train(fw, model, transform, x):
    apply, params = px.functional(model)
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: 0.001}, eps=1e-3)
    gradient = px.grad(lambda p, x: (apply(p, x) ** 2).mean())
    step = transform(lambda p, s, x: opt.update(p, gradient(p, x), s, donate=True))
    state = opt.init(params)
    for _ in range(3):
        params, state = step(params, state, x)
    return apply, params


def expected(fw, x, frozen=False):
    model = freeze_middle(mlp(fw, *WIDTHS)) if frozen else mlp(fw, *WIDTHS)
    step = native_stepper(model, fw.optim.Adam, **{fw.lr: 0.001}, eps=1e-3)
    for _ in range(3):
        step(lambda m: (m(x) ** 2).mean())
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_a_rank_reads_only_its_part_and_only_once(fw, name, frozen):
    shape, transform, ranks = STEPS[name]
    (model, reads), x = unread_mlp(fw, frozen), fw.normal(0, 8, 3)
    with px.Mesh(**shape):
        apply, params = train(fw, model, transform, x)
        assert_close(apply(params, x), expected(fw, x, frozen)(x))
    assert middle(reads) == [192 * 192 // ranks]
    with pytest.raises(px.PxmapError, match=r"px\.assign"):
        model(x)
    px.assign(model, params)
    assert_close(model(x), expected(fw, x, frozen)(x))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["pmap", "by layer", "both"])
def test_one_rank_may_use_the_model_first(fw, name, frozen):
    shape, transform, _ = STEPS[name]
    (model, _), x = unread_mlp(fw, frozen), fw.normal(0, 8, 3)
    with px.Mesh(**shape) as mesh:
        if mesh.rank == 0:
            assert_close(model(x), mlp(fw, *WIDTHS)(x))
        apply, params = train(fw, model, transform, x)
        assert_close(apply(params, x), expected(fw, x, frozen)(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_direct_call_leaves_the_reading_to_the_ranks(fw, frozen):
    (model, reads), x = unread_mlp(fw, frozen), fw.normal(0, 8, 3)
    with px.Mesh(dp=2):
        apply, params = train(fw, model, px.shard, x)
        assert set(middle(reads)) == {192 * 192 // 2}
        assert_close(apply(params, x), expected(fw, x, frozen)(x))
    with pytest.raises(px.PxmapError, match=r"px\.assign"):
        model(x)


def test_a_gradient_at_other_values_retires_an_unread_module(fw):
    (model, reads), x = unread_mlp(fw), fw.normal(0, 8, 3)
    apply, params = px.functional(model)
    others = px.tree.map(lambda p: fw.normal(1, *p.shape), params)
    px.grad(lambda p: apply(p, x).sum())(others)
    assert reads == []
    with pytest.raises(px.PxmapError, match=r"px\.assign"):
        model(x)


@pytest.mark.parametrize("cls", ["Adam", "RMSprop", "Adafactor", "Muon"])
def test_large_state_takes_no_memory_and_is_zero(fw, cls):
    opt = px.optimizer(getattr(fw.optim, cls), **{fw.lr: 0.1})
    slots = opt.init({"w": fw.normal(0, 300, 200)})["slots"]["w"]
    assert slots
    for x in slots.values():
        assert is_unread(x) == (math.prod(x.shape) == 300 * 200)
        assert not to_numpy(x).any()


def test_copies_and_changes_in_place_are_as_for_any_array(fw):
    model, _ = unread_mlp(fw)
    wanted, state = module_state(mlp(fw, *WIDTHS)), px.functional(model)[1]
    assert_same(pickle.loads(pickle.dumps(state)), wanted)
    other = copy.deepcopy(state)
    for x in state.values():
        x += 1
    assert_same(state, px.tree.map(lambda x: x + 1, wanted))
    assert_same(other, wanted)


def test_a_torch_module_converts_and_copies_without_reading():
    (model, reads), x = unread_mlp(TORCH), TORCH.normal(0, 8, 3)
    other = copy.deepcopy(model.double().to("cpu")).eval()
    assert "Unread" in repr(other[0].weight)
    assert reads == []
    plain = mlp(TORCH, *WIDTHS).double()
    with torch.inference_mode():
        assert_same(other(x.double()), plain(x.double()))
    for each in other, model, plain:
        each(x.double()).sum().backward()
    assert type(model[0].weight) is torch.nn.Parameter
    assert_same([m[0].weight.grad for m in (other, model)], [plain[0].weight.grad] * 2)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_torch_saves_loads_and_shares_unread_weights():
    (model, _), file, x = unread_mlp(TORCH), io.BytesIO(), TORCH.normal(0, 8, 3)
    torch.save(model.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    assert_same(dict(state), module_state(mlp(TORCH, *WIDTHS)))
    apply, params = px.functional(model)
    assert_same(torch.tensor(params["0.bias"]), state["0.bias"])
    model.load_state_dict({name: x * 2 for name, x in state.items()})
    assert_same(apply(params, x), model(x))
    assert_same(params["2.weight"], state["2.weight"] * 2)
