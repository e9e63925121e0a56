"""A trial run leaves no trace."""

import pickle
import random

import numpy as np
import torch
from frameworks import assert_same
from models import module_state
from optional import mx

import pxmap as px
from pxmap.transforms import trials


def test_generators_are_put_back(fw):
    def draws():
        return [fw.uniform(2), np.random.rand(), random.random()]

    def seed():
        fw.seed(1), np.random.seed(1), random.seed(1)

    seed()
    expected = draws()
    seed()
    with trials.trial():
        draws()
    with trials.trial(seed=None):
        assert_same(draws(), expected)
    assert_same(draws(), expected)


def test_dropout_is_off_and_statistics_are_put_back(fw):
    norm = fw.nn.BatchNorm1d(3) if fw.name == "torch" else fw.nn.BatchNorm(3)
    apply, params = px.functional(norm)
    before, x = module_state(norm), fw.normal(0, 4, 3)
    with trials.trial():
        apply(params, x)
        assert_same(fw.nn.Dropout(0.5)(x), x)
    assert_same(module_state(norm), before)
    assert (fw.nn.Dropout(0.5)(fw.xp.ones(100)) == 0).any()


def test_writes_to_arguments_are_undone(fw):
    arguments = {"x": fw.array([1.0, 2.0]), "n": np.ones(1)}
    with trials.trial():
        own = trials.snapshot(arguments)
        own["x"] += 1
        own["x"][0] = 7
        own["n"] *= 2
        assert own["x"].tolist() == [7, 3]
    assert (arguments["x"].tolist(), arguments["n"].tolist()) == ([1, 2], [1])


def test_writes_through_views_and_lists_are_undone_but_a_new_cache_stays():
    x = torch.ones(4, 2)
    with trials.trial():
        torch._foreach_mul_([trials.snapshot(x)[:2]], 3)
        torch.add(x, 1, out=x)
        cache = torch.empty(2).fill_(5)
    assert_same((x, cache), (torch.ones(4, 2), torch.full((2,), 5.0)))


def test_mlx_caches_no_graph_without_dropout():
    import mlx.nn

    layer = mlx.nn.Dropout(0.5)
    compiled = mx.compile(lambda x: layer(x), inputs=mx.random.state, outputs=mx.random.state)
    with trials.trial():
        compiled(mx.ones(100))
    assert (compiled(mx.ones(100)) == 0).any()


def test_another_ranks_keys_share_this_ones_kinds():
    """Comparing copies would make the check quadratic in the terms of a loss."""
    kinds = trials._interned(("size",) * 100)
    assert pickle.loads(pickle.dumps(kinds)) is kinds
    assert {("size",) * 100: 1}[kinds] == 1
