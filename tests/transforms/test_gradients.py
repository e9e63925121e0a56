import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from optional import mx

import pxmap as px
from pxmap.mesh import job


def mlp_loss(fw):
    def loss(params, batch):
        hidden = fw.xp.tanh(batch["x"] @ params["w1"] + params["b"])
        return fw.cross_entropy(hidden @ params["w2"], batch["y"]).mean()

    return loss


def mlp(fw, rows):
    params = {"w1": fw.normal(0, 4, 6), "b": fw.normal(1, 6), "w2": fw.normal(2, 6, 3)}
    return params, {"x": fw.normal(3, rows, 4), "y": fw.array(np.arange(rows) % 3)}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_matches_one_device(fw, rows):
    loss, (params, batch) = mlp_loss(fw), mlp(fw, rows)
    expected = fw.value_and_grad(loss, params, batch)
    assert_close(px.value_and_grad(loss)(params, batch), expected)
    assert_close(px.pmap(px.value_and_grad(loss))(params, batch), expected)
    assert_close(px.value_and_grad(px.pmap(loss, out_axes="mean"))(params, batch), expected)
    assert_close(px.pmap(px.grad(loss))(params, batch), expected[1])


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("counts", [(1, 3, 2), (0, 3, 0), (0, 0, 0)])
def test_token_mean(fw, counts):
    def loss(w, batch):
        tokens = batch["mask"].sum()
        return px.Mean((w * batch["x"] * batch["mask"]).sum() / tokens + w * w, tokens)

    mask = np.arange(3) < np.array(counts)[:, None]
    batch = {"x": fw.normal(0, 3, 3), "mask": fw.array(mask, "f4")}
    w = fw.array(2.0)
    expected = fw.value_and_grad(lambda *a: loss(*a).value, w, batch) if any(counts) else (0, 0)
    assert_close(px.pmap(px.value_and_grad(loss))(w, batch), expected)
    assert_close(px.pmap(px.accumulate(px.value_and_grad(loss), 2))(w, batch), expected)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [1, 4])
def test_summed_loss(fw, rows):
    def loss(w, x):
        return ((w * x) ** 2).sum()

    w, x = fw.array(2.0), fw.normal(0, rows)
    marked = px.value_and_grad(lambda w, x: px.Sum(loss(w, x)))
    for step in (
        px.pmap(marked),
        px.pmap(px.accumulate(marked, 3)),
        px.value_and_grad(px.pmap(loss, out_axes="sum")),
        px.value_and_grad(px.pmap(px.accumulate(loss, 2), out_axes="sum")),
    ):
        assert_close(step(w, x), fw.value_and_grad(loss, w, x))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("rows", [1, 7])
def test_aux(fw, steps, rows):
    def loss(w, x):
        y, positive = x * w, x > 0
        aux = {
            "rows": y,
            "mean": y.mean(),
            "float": float(x.mean()),
            "count": px.Sum(positive.sum()),
            "columns": px.Mean(y.mean(0), x.shape[0]),
            "positive": px.Mean((y * positive).sum() / positive.sum(), positive.sum()),
        }
        return (y**2).mean(), aux

    w, x = fw.normal(0, 2), fw.normal(3, rows, 2)
    inner = px.value_and_grad(loss, has_aux=True)
    out_axes = dict.fromkeys(loss(w, x)[1]) | {"rows": 0}
    step = px.pmap(
        px.accumulate(inner, steps) if steps else inner, out_axes=((None, out_axes), None)
    )
    value, grads = fw.value_and_grad(lambda w, x: loss(w, x)[0], w, x)
    aux = {name: getattr(leaf, "value", leaf) for name, leaf in loss(w, x)[1].items()}
    assert_close(step(w, x), ((value, aux), grads))
    outside = px.grad(px.pmap(loss, out_axes=("mean", out_axes)), has_aux=True)
    assert_close(outside(w, x), (grads, aux))


@pytest.mark.ranks(1, 2)
def test_several_argnums(fw):
    def loss(a, scale, b, x):
        return (a["w"] * x * scale + b * b).mean()

    a, b, x = {"w": fw.array(1.0), "name": "layer"}, fw.array(3.0), fw.array([1.0, 2.0, 6.0])
    grads = px.pmap(px.grad(loss, argnums=(2, 0)))(a, 2, b, x)
    assert_close(grads, (6, {"w": 6, "name": None}))


@pytest.mark.ranks(2)
def test_gradient_of_a_sum(fw):
    step = px.pmap(px.value_and_grad(lambda w, d: px.psum(((w * w + 1) * d).sum(), "dp")))
    assert_close(step(fw.array(1.0), fw.array([0.0, 1.0])), (2, 2))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("rows", [2, 5])
def test_contrastive_loss_with_masked_ranks(fw, rows):
    """A rank whose loss has no weight still serves as negatives for the others."""

    def loss(w, batch):
        z = fw.xp.tanh(batch["x"] @ w)
        losses = fw.cross_entropy(z @ px.all_gather(z, "dp", tiled=True).T, batch["label"])
        return px.Mean((losses * batch["mask"]).sum() / batch["mask"].sum(), batch["mask"].sum())

    w, labels = fw.normal(0, 3, 3), np.arange(rows)
    batch = fw.tree(
        {"x": to_numpy(fw.normal(1, rows, 3)), "label": labels, "mask": 1.0 * (labels < 1)}
    )
    with px.Mesh(dp=1, copies=-1):  # each rank is one device
        expected = fw.value_and_grad(lambda *args: loss(*args).value, w, batch)
    assert_close(px.pmap(px.value_and_grad(loss))(w, batch), expected)


@pytest.mark.ranks(2)
def test_branches_and_unused_leaves(fw):
    def loss(params, x):
        return (params["b" if px.axis_index("dp") else "a"] * x).mean()

    params = {"a": fw.array(1.0), "b": fw.array(1.0), "never": fw.normal(0, 50_000)}
    for step in px.grad(loss), px.accumulate(px.grad(loss), 2):
        grads = px.pmap(step)(params, fw.array([4.0, 6.0]))
        assert_close(grads, {"a": 2, "b": 3, "never": np.zeros(50_000)})


@pytest.mark.ranks(2, 3)
def test_float16_range(fw, ranks):
    row = np.array([40000, 2.0**-24], "f2")
    step = px.pmap(px.grad(lambda w, x: (w * x[0]).sum(), check=False), in_axes=(None, 0))
    assert_same(step(fw.array([1, 1], "f2"), fw.array([row] * ranks, "f2")), row)


@pytest.mark.ranks(1, 2)
def test_half_gradients_add_up_in_float32(fw):
    step = px.pmap(px.accumulate(px.grad(lambda w, x: px.Sum((w * x).sum())), microbatch_size=1))
    x = fw.array([256] + [1] * 8, "bfloat16")  # in bfloat16, 256 + 1 is 256
    assert_same(step(fw.array(1, "bfloat16"), x), np.array(264, ml_dtypes.bfloat16))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("bucket_mb", [1e-6, 25])
@pytest.mark.parametrize("size", [3, 40_000])
def test_results_are_private(fw, bucket_mb, size):
    def loss(p, x):  # autodiff hands one array to a, b and c
        return ((p["a"] + p["b"] + p["c"].reshape(-1)) * x).sum(1).mean()

    params = {"a": fw.normal(0, size), "b": fw.normal(1, size), "c": fw.normal(2, size, 1)}
    mesh = px.Mesh(dp=-1, config=px.Config(bucket_mb=bucket_mb))
    step, x = px.pmap(px.grad(loss), mesh=mesh), fw.normal(3, 4, size)
    expected, first = fw.grad(loss, params, x), step(params, x)
    step(params, x * 2)
    assert_close(first, expected)
    first["a"] *= 0
    first["c"] *= 0
    assert_close(first["b"], expected["b"])
    assert_close(x, fw.normal(3, 4, size))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_one_collective_per_bucket(fw, transport):
    def loss(params, x):
        return sum((leaf * x.mean()).sum() for leaf in params)

    def count(params, bucket_mb, steps=1):
        config = px.Config(bucket_mb=bucket_mb, transport=transport, overlap=False)
        for _ in range(2):  # a step's first call may have to run again
            mesh = px.Mesh(dp=2, config=config)
            px.pmap(px.accumulate(px.grad(loss), steps), mesh=mesh)(params, fw.normal(0, 8))
        stats = mesh.stats()["dp"]
        assert set(stats) == {"agree", "gradient"}
        # pmap, accumulate, the gradient, the results; and over Gloo, where the arrays lie.
        assert stats["agree"]["calls"] == (5 if job.launch().name == "torchrun" else 4)
        return stats["gradient"]["calls"], stats["gradient"]["bytes"]

    small = [fw.normal(i, 256) for i in range(40)]
    assert count(small, 25) == count(small, 25, steps=4) == (1, 40 * 1024)
    assert count(small, 10 / 1024) == (4, 40 * 1024)
    assert count([fw.normal(i, 2**16) for i in range(6)], 1)[0] == 2
    mixed = [fw.normal(i, 4, dtype=("f4", "f2")[i % 2]) for i in range(10)]
    mesh = px.Mesh(dp=2, config=px.Config(transport=transport))
    px.pmap(px.grad(loss), mesh=mesh)(mixed, fw.normal(0, 8))
    assert mesh.stats()["dp"]["gradient"]["calls"] == 2


@pytest.mark.ranks(1, 3)
def test_activation_checkpointing(fw):
    loss, (params, batch) = mlp_loss(fw), mlp(fw, 5)
    step = px.pmap(px.value_and_grad(lambda p, b: fw.checkpoint(lambda p: loss(p, b))(p)))
    assert_close(step(params, batch), fw.value_and_grad(loss, params, batch))


@pytest.mark.ranks(1, 2)
def test_compiled_loss(fw):
    loss, (params, batch) = mlp_loss(fw), mlp(fw, 5)
    compiled = mx.compile(loss) if fw.name == "mlx" else torch.compile(loss, backend="aot_eager")
    for _ in range(2):
        step = px.pmap(px.value_and_grad(compiled))
        assert_close(step(params, batch), fw.value_and_grad(loss, params, batch))


@pytest.mark.ranks(1, 2)
def test_whole_step_under_torch_compile():
    fw = FRAMEWORKS["torch"]
    loss, (params, batch) = mlp_loss(fw), mlp(fw, 5)
    step = px.pmap(torch.compile(lambda *args: px.value_and_grad(loss)(*args), backend="eager"))
    assert_close(step(params, batch), fw.value_and_grad(loss, params, batch))


@pytest.mark.ranks(1, 2)
def test_autocast_and_no_grad():
    fw = FRAMEWORKS["torch"]
    loss, (params, batch) = mlp_loss(fw), mlp(fw, 5)
    expected = fw.value_and_grad(torch.autocast("cpu")(loss), params, batch)
    with torch.autocast("cpu"), torch.no_grad():
        found = px.pmap(px.value_and_grad(loss))(params, batch)
    assert found[1]["w1"].dtype == torch.float32
    assert not torch.equal(found[1]["w1"], fw.grad(loss, params, batch)["w1"])
    assert_close(found, expected, 2e-2)


@pytest.mark.ranks(2)
def test_sparse_and_complex_gradients():
    def loss(p, ids):
        rows = torch.nn.functional.embedding(ids, p["table"], sparse=True)
        return (rows * p["phase"]).abs().square().mean()

    params = {"table": torch.arange(8.0).view(4, 2), "phase": torch.tensor([1 + 2j, 3j])}
    leaves = px.tree.map(lambda x: x.clone().requires_grad_(), params)
    loss(leaves, ids := torch.tensor([0, 3, 3])).backward()
    assert_close(
        px.pmap(px.grad(loss))(params, ids), px.tree.map(lambda x: x.grad.to_dense(), leaves)
    )


@pytest.mark.ranks(2)
def test_gradient_with_respect_to_the_batch_is_refused(fw):
    x = fw.normal(0, 4)
    for step in (
        px.pmap(px.grad(lambda x: x.mean())),
        px.pmap(lambda x: px.grad(lambda y: y.mean())(x * 2)),
        px.accumulate(lambda x: px.grad(lambda y: y.mean())(x * 2), 2),
    ):
        with pytest.raises(px.PxmapError, match="framework's own autodiff"):
            step(x)


@pytest.mark.ranks(2)
def test_ranks_must_mark_alike(fw):
    def loss(w, x):
        return px.Mean((w * x).mean(), 1) if px.axis_index("dp") else (w * x).mean()

    with pytest.raises(px.PxmapError, match=r"a px\.Mean or px\.Sum for only some parts"):
        px.pmap(px.grad(loss, check=False))(fw.array(1.0), fw.normal(0, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fw, w: px.grad(lambda w: px.grad(lambda w: w.sum())(w).sum())(w), "another px"),
        (lambda fw, w: px.grad(lambda w: px.pmap(lambda w: w.sum())(w))(w), "Put pmap outside"),
        (lambda fw, w: px.grad(lambda w: w)(w), r"real scalar, but is float32\[2\]"),
        (lambda fw, w: px.grad(lambda w: (w.sum(), 1))(w), "has_aux=True"),
        (lambda fw, w: px.grad(lambda w: w.sum(), has_aux=True)(w), r"return \(loss, aux\)"),
        (lambda fw, w: px.grad(lambda p: w.sum())({"n": fw.array(1)}), r'p\["n"\] is .*int64'),
        (lambda fw, w: px.grad(lambda m: w.sum())(fw.nn.Linear(1, 1)), "px.functional"),
        (lambda fw, w: px.grad(lambda w: w.sum())(np.ones(2)), "numpy"),
        (lambda fw, w: px.grad(lambda w: w.sum(), 1)(w), "does not fit 1 positional"),
        (lambda fw, w: px.grad(lambda w: px.Mean(w.sum(), -1))(w), "0 or more, but is -1"),
        (lambda fw, w: px.grad(lambda w: px.Mean(w.sum(), fw.array([1, 2])))(w), "one finite"),
        (lambda fw, w: px.grad(px.pmap(lambda w: w.sum(), out_axes="max")), "out_axes is 'max'"),
    ],
)
def test_bad_calls(fw, call, message):
    with pytest.raises(px.PxmapError, match=message):
        call(fw, fw.normal(0, 2))
