"""The law, on random problems: a transform never changes what a function computes."""

import numpy as np
import pytest
from drawing import draw
from frameworks import assert_close, to_numpy
from hypothesis import strategies as st

import pxmap as px

# What half precision rounds away in one device's own backward pass bounds the comparison.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}

shapes = st.lists(st.integers(0, 4), max_size=3) | st.just([40_000])
leaves = st.builds(np.zeros, shapes, st.sampled_from(list(TOLERANCES)))
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner | st.none(), max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("ab.", max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
).filter(px.tree.leaves)
problems = st.fixed_dictionaries(
    {
        "tree": trees,
        "tokens": st.lists(st.integers(0, 3), min_size=1, max_size=9),
        "marked": st.booleans(),
        "steps": st.none() | st.integers(1, 5),
        "bucket_mb": st.sampled_from([1e-6, 1e-4, 0.2, 25]),
        "transport": st.sampled_from(["shm", "mpi"]),
        "seed": st.integers(0, 99),
    }
)


@pytest.fixture(scope="module")
def drawn():
    return draw(problems, 60)


@pytest.mark.ranks(1, 2, 3)
def test_gradient_of_any_tree(fw, drawn):
    for problem in drawn:
        try:
            check(fw, **problem)
        except Exception as error:
            error.add_note(repr(problem))
            raise


def check(fw, tree, tokens, marked, steps, bucket_mb, transport, seed):
    rng = np.random.default_rng(seed)
    params = px.tree.map(lambda x: fw.array(rng.normal(size=x.shape), x.dtype), tree)
    mask = np.arange(3) < np.array(tokens)[:, None] if marked else np.ones((len(tokens), 3))
    mask[-1, 0] = 1
    batch = {"x": fw.array(rng.normal(size=mask.shape)), "mask": fw.array(mask, "f4")}

    def plain_loss(params, batch):
        losses = batch["x"]
        for n, leaf in enumerate(px.tree.leaves(params)):
            if n % 4 != 3:  # the others are unused
                items = fw.xp.sin(batch["x"][..., None] * leaf.reshape(-1) + n)
                losses = losses + items.sum(-1) / max(1, items.shape[-1]) ** 0.5
        return (losses * batch["mask"]).sum() / batch["mask"].sum()

    def marked_loss(params, batch):
        return px.Mean(plain_loss(params, batch), batch["mask"].sum())

    step = px.value_and_grad(marked_loss if marked else plain_loss)
    mesh = px.Mesh(dp=-1, config=px.Config(bucket_mb=bucket_mb, transport=transport))
    step = px.pmap(px.accumulate(step, steps) if steps else step, in_axes=(None, 0), mesh=mesh)
    loss, grads = step(params, batch)
    expected_loss, expected = fw.value_and_grad(plain_loss, params, batch)

    def compare(found, wanted):
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, TOLERANCES[to_numpy(found).dtype.name])

    assert_close(loss, expected_loss, 1e-3)
    px.tree.map(compare, grads, expected)
