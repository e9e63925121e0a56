import copy
import pickle

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same, to_numpy

import pxmap as px


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
def test_scatter_and_gather_keep_every_bit(fw, dtype):
    shapes = [(), (0,), (1,), (2, 0), (5,), (3, 1, 4), (301, 257)]
    tree = {"floats": [fw.normal(0, *shape, dtype=dtype) for shape in shapes], "name": "x"}
    tree |= {"strided": fw.normal(1, 4, 3).T, "ids": fw.array([1, 2, 3]), "host": np.arange(5.0)}
    parts = px.scatter(tree)
    assert [type(x) is px.Sharded for x in parts["floats"]] == [bool(s) for s in shapes]
    assert [tuple(x.shape) for x in parts["floats"]] == shapes
    assert parts["ids"] is tree["ids"]
    assert parts["strided"].dtype == tree["strided"].dtype
    assert_same(px.gather(parts), tree)
    assert px.gather(tree)["strided"] is tree["strided"]


@pytest.mark.ranks(1, 3)
def test_arithmetic_and_reductions_are_those_of_the_whole(fw):
    def formulas(p, g):
        step = p - 0.1 * g / ((g**2).sum() ** 0.5 + 1)
        scalars = p.mean(), p.max(), (-p).min(), (p > 0).sum(), (p > 9).any(), (p < 9).all()
        return step, abs(p).sqrt() + 2 / (1 + g * g), np.float32(2) * p, scalars

    for shape in (2, 1), (4, 5):
        p, g = fw.normal(0, *shape), fw.normal(1, *shape)
        assert_close(px.gather(formulas(*px.scatter((p, g)))), formulas(p, g))


@pytest.mark.ranks(2)
def test_torch_functions():
    def formulas(p):
        return torch.lerp(p, torch.zeros_like(p), 0.25), torch.tensor(2.0) * p, torch.norm(p)

    p = torch.arange(6.0).reshape(2, 3)
    assert_close(px.gather(formulas(px.scatter(p))), formulas(p))
    for reduction in torch.sum, torch.mean, torch.norm:
        with pytest.raises(px.PxmapError, match=r"px\.gather"):
            reduction(px.scatter(p), dim=0)


@pytest.mark.ranks(2)
def test_what_would_be_wrong_on_a_part_names_gather(fw):
    whole = fw.normal(0, 2, 2)
    x, other = px.scatter((whole, fw.normal(0, 4)))
    wrong = [
        *(lambda: x @ x, lambda: x[0], lambda: x.T, lambda: x.sum(0), lambda: x.reshape(4)),
        *(lambda: x + whole, lambda: x + other, lambda: np.asarray(x), lambda: float(x)),
        *(lambda: whole * x, lambda: pickle.dumps(x), lambda: list(x)),
    ]
    for attempt in wrong:
        with pytest.raises(px.PxmapError, match=r"px\.gather"):
            attempt()
    assert_same(px.gather(copy.deepcopy(x)), whole)


@pytest.mark.ranks(2, 3)
def test_norms_cover_parts_and_count_replicas_once(fw):
    tree = {"split": px.scatter(fw.array([3.0, 4.0])), "whole": fw.array([12.0])}
    assert_close(px.global_norm(tree), 13.0)
    clipped = px.gather(px.clip_by_global_norm(tree, 6.5))
    assert_close(clipped, {"split": np.array([1.5, 2.0]), "whole": np.array([6.0])})
    assert to_numpy(px.all_finite(tree))
    assert not to_numpy(px.all_finite([tree, px.scatter(fw.array([1.0, np.inf]))]))


@pytest.mark.ranks(2)
def test_gradients_with_no_data_axis(fw):
    params, x = {"w": fw.normal(0, 3, 2)}, fw.normal(1, 4, 3)

    def loss(params, x):
        return ((x @ params["w"]) ** 2).mean()

    assert_close(px.gather(px.grad(loss)(px.scatter(params), x)), fw.grad(loss, params, x))


@pytest.mark.ranks(2)
def test_augmented_assignment_changes_the_array(fw):
    def step(params, x):
        grads = px.grad(lambda params, x: (x @ params["w"]).mean())(params, x)
        for g in grads.values():
            g /= 10
            g += params["w"]
        return grads

    params, x = {"w": fw.normal(0, 3)}, fw.normal(1, 5, 3)
    assert_close(px.gather(px.shard(step)(params, x)), step(params, x))


@pytest.mark.ranks(2)
def test_a_scalar_from_this_ranks_rows_is_an_error(fw):
    for scalar in len, lambda x: x.sum():
        with pytest.raises(px.PxmapError, match=r"scalars\[0\] differs.*px\.psum"):
            px.shard(lambda w, x, f=scalar: w / f(x))(fw.normal(0, 4), fw.normal(1, 5, 4))


@pytest.mark.ranks(2)
def test_a_module_whose_weights_were_split_refuses_to_run():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(2, 2, bias=False), torch.ones(2)
    expected = model(x).detach()
    apply, params = px.functional(model)
    params = px.scatter(params)
    with pytest.raises(px.PxmapError, match=r"Linear\.weight has no values.*px\.assign"):
        model(x)
    assert_close(apply(params, x), expected)
    px.assign(model, params)
    assert_close(model(x), expected)


@pytest.mark.ranks(2)
def test_the_usual_forms_of_a_moving_average_work_in_place():
    def average(a, b):
        a[0].lerp_(b[0], 0.1)
        assert a[0].mul_(0.9).add_(b[0], alpha=0.1) is a[0]
        a[1].copy_(b[1]).mul_(2)
        torch._foreach_lerp_(a, b, 0.25)
        torch._foreach_mul_(a, [2.0, 3.0, 4.0])
        return a, list(torch._foreach_add(a, b, alpha=2))

    def trees():
        torch.manual_seed(0)
        return [[torch.randn(shape) for shape in ((3, 3), (5,), ())] for _ in range(2)]

    assert_close(px.gather(average(*px.scatter(trees()))), average(*trees()))
