"""Lists, objects and in-place changes among a transform's arguments and results."""

import numpy as np
import pytest
import torch
from frameworks import assert_close

import pxmap as px

TEXTS = ["a", "bb", "ccc", "dddd", "eeeee"]


def splitters(f, **options):
    return (
        px.pmap(f, **options),
        px.accumulate(f, 2, **options),
        px.pmap(px.accumulate(f, 2), **options),
    )


class Holder:
    def __init__(self, x=None):
        self.x = x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [1, 5])
def test_lists_follow_the_rows(fw, rows):
    def f(b):
        pairs = zip(b["text"], b["name"], b["chat"], strict=True)
        return [t + n + chat[0]["say"] for t, n, chat in pairs], list(map(sum, b["ids"]))

    texts = TEXTS[:rows]
    lists = {"text": texts, "name": tuple(texts), "chat": [[{"say": t}] for t in texts]}
    lists["ids"] = [list(range(n + 1)) for n in range(rows)]
    for step in splitters(f, out_axes=0):
        assert step(lists) == step(lists | {"x": fw.normal(0, rows)}) == f(lists)


@pytest.mark.ranks(2)
def test_a_loss_reads_lists(fw):
    def loss(w, b):
        return ((b["x"] @ w - fw.array([float(len(t)) for t in b["text"]])) ** 2).mean()

    w, batch = fw.normal(0, 3), {"x": fw.normal(1, 5, 3), "text": TEXTS}
    for step in splitters(px.grad(loss)):
        assert_close(step(w, batch), fw.grad(loss, w, batch))


@pytest.mark.ranks(2)
def test_other_lists_stay_whole(fw):
    def f(b):
        assert (b["shape"], b["betas"]) == ([3, 4], (0.9, 0.99))
        return b["x"]

    for step in splitters(f, out_axes=0):
        for x in fw.normal(0, 4), fw.normal(0, 2):
            assert_close(step({"x": x, "shape": [3, 4], "betas": (0.9, 0.99)}), x)


@pytest.mark.ranks(2)
def test_lists_of_samples(fw):
    def loss(w, b):
        pairs = zip(b["x"], b["targets"], strict=True)
        return sum((w * x * t["boxes"]).std() for x, t in pairs) / len(b["x"])

    targets = [{"boxes": fw.normal(n, n + 1, 4)} for n in range(5)]
    w, batch = fw.normal(0, 4), {"x": fw.normal(9, 5, 4), "targets": targets}
    for step in splitters(px.grad(loss)):
        assert_close(step(w, batch), fw.grad(loss, w, batch))
    images = [fw.normal(n, 3, 4, 4) for n in range(4)]
    for step in splitters(lambda b: sum(x.std() for x in b) / len(b), out_axes="mean"):
        with pytest.raises(px.PxmapError, match="4 rows or 3"):
            step(images)
    x = fw.normal(0, 2, 2)
    assert_close(px.pmap(lambda b: b[0] * b[1], out_axes=0)([x, x + 1]), x * (x + 1))


@pytest.mark.ranks(2)
def test_arrays_inside_an_object_are_refused(fw):
    x = fw.normal(0, 4)
    for step in splitters(lambda b: b["x"], out_axes=0):
        with pytest.raises(px.PxmapError, match=r'b\["y"\].x is an array inside a Holder'):
            step({"x": x, "y": Holder(x + 1)})
    assert_close(px.pmap(lambda c, b: c.x * b, out_axes=0)(Holder(x[0]), x), x[0] * x)


@pytest.mark.ranks(2)
def test_a_cache_is_refused(fw):
    def f(cache, x):
        cache.x = x * 2
        return x

    for step in splitters(f, out_axes=0):
        with pytest.raises(px.PxmapError, match=r"cache\.x .*in place"):
            step(Holder(), fw.normal(0, 4))


@pytest.mark.ranks(2)
def test_a_captured_module_must_not_diverge():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    with pytest.raises(px.PxmapError, match=r"model.weight differs.*px.distributed"):
        px.pmap(step)(torch.randn(4, 2))
    with pytest.raises(px.PxmapError, match=r"model.weight differs.*captures"):
        px.pmap(lambda x: model(x), out_axes=0)(torch.randn(4, 2))


@pytest.mark.ranks(2)
def test_writes_reach_the_callers_batch(fw):
    def f(x):
        x *= 2
        return x + 1

    for step in splitters(f, out_axes=0):
        x = fw.array(np.arange(5.0))
        for factor in 2, 4, 8, 16:
            assert_close((step(x), x), (np.arange(5) * factor + 1, np.arange(5) * factor))


@pytest.mark.ranks(2)
def test_the_code_after_the_gradient_sees_all_tensor_rows():
    def step(w, b):
        px.grad(lambda w, x: (w * x).mean())(w, b["x"])
        return b["x"] * w, b["text"]

    w, batch = torch.tensor(2.0), {"x": torch.arange(5.0), "text": TEXTS}
    for f in splitters(step, out_axes=0):
        values, texts = f(w, batch)
        assert_close(values, batch["x"] * 2)
        assert texts == TEXTS


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_two_batches_of_different_lengths_are_split_as_the_error_says(fw, transform):
    def terms(w, inside, edge):
        return ((inside @ w) ** 2).mean(), ((edge @ w - 1) ** 2).sum() / max(len(edge), 1)

    def loss(w, *points):
        return sum(terms(w, *px.gather(points)))

    def marked(w, points):
        a, b = map(px.Mean, terms(w, *points), map(len, points))
        return a + b

    w, inside, edge = fw.normal(0, 3), fw.normal(1, 7, 3), fw.normal(2, 2, 3)
    wanted, i, n = fw.grad(loss, w, inside, edge), px.axis_index("dp"), px.axis_size("dp")
    with pytest.raises(px.PxmapError, match=r"7 rows.*None in in_axes.*px\.local.*px\.Mean"):
        transform(px.grad(loss), in_axes=(None, 0, 0))(w, inside, edge)
    whole_edge = transform(px.grad(loss), in_axes=(None, 0, None))(w, inside, edge)
    both = transform(px.grad(marked))(w, px.local((inside[i::n], edge[i::n])))
    assert_close(px.gather((whole_edge, both)), (wanted, wanted))


@pytest.mark.ranks(2)
def test_packed_local_parts_need_marks(fw):
    rank = px.Mesh(dp=-1).rank
    part = px.local({"x": fw.array([[[1.0, 2, 3]], [[6.0]]][rank]), "ends": fw.array([0, 1])})
    marked = px.grad(lambda w, b: px.Mean((w * b["x"]).mean(), b["x"].shape[1]))
    assert_close(px.pmap(marked)(fw.array(1.0), part), 3)
    with pytest.raises(px.PxmapError, match="no row count"):
        px.pmap(px.grad(lambda w, b: (w * b["x"]).mean()))(fw.array(1.0), part)


@pytest.mark.ranks(2)
def test_what_torch_cannot_split_is_named():
    f, x = px.pmap(lambda w, b: b, in_axes=(None, 0), out_axes=0), torch.eye(2)
    for args, name in ((1, x.to_sparse()), "b"), ((x.to_sparse(), x), "w"):
        with pytest.raises(px.PxmapError, match=f"{name} is a sparse tensor"):
            f(*args)
    with pytest.raises(px.PxmapError, match="b is a nested tensor"):
        f(1, torch.nested.nested_tensor([x[0], x[0, :1]], layout=torch.jagged))
    with pytest.raises(px.PxmapError, match="cannot see through"):
        torch.func.grad(lambda x: f(1, x).sum())(x)


def test_a_model_output_keeps_a_key_whose_value_is_none():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    found = px.tree.map(lambda _: None, outputs.CausalLMOutput(loss=1.0, logits=2.0))
    assert (list(found), found.hidden_states) == (["loss", "logits"], None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(), (5,), (3, 4)], ids=str)
def test_under_shard_a_write_to_a_whole_argument_reaches_the_caller(fw, shape):
    def step(w, total, x):
        total += px.grad(lambda w: (w.sum() * x).mean())(w)

    w, total, x = fw.normal(0, *shape), fw.xp.zeros(shape), fw.normal(1, 7)
    for _ in range(2):
        px.shard(step)(w, total, x)
    assert_close(total, 2 * x.mean() + 0 * w)


@pytest.mark.ranks(2)
def test_a_local_cache_goes_beside_a_whole_batch(fw):
    def step(cache, x):
        cache.x = x if cache.x is None else cache.x + x
        return cache.x

    cache, x = Holder(), fw.normal(0, 5)
    for calls in 1, 2, 3:
        assert_close(px.pmap(step, out_axes=0)(px.local(cache), x), calls * x)


@pytest.mark.ranks(2)
def test_a_list_in_aux_is_joined_even_if_a_rank_has_no_rows(fw):
    def loss(w, batch):
        return (w * batch["x"]).mean(), [text.upper() for text in batch["texts"]]

    w, x, rows = fw.array(1.0), fw.normal(0, 5), 5 * px.axis_index("dp")
    step = px.pmap(px.grad(loss, has_aux=True), out_axes=(None, 0))
    gradient, texts = step(w, px.local({"x": x[:rows], "texts": TEXTS[:rows]}))
    assert_close(gradient, x.mean())
    assert texts == [text.upper() for text in TEXTS]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
@pytest.mark.parametrize("device", ["cpu", "mlx"])
def test_a_write_to_an_argument_that_the_mesh_moved_reaches_the_caller(fw, transform, device):
    def step(state, x):
        state["count"] += 1
        state["total"] += px.psum(x.sum(), "dp")

    state, x = {"count": fw.xp.zeros(()), "total": fw.xp.zeros(3)}, fw.xp.ones(4)
    with px.Mesh(dp=-1, device=device):
        step = transform(step)
        for _ in range(7):
            step(dict(state), x)
    assert (state["count"].item(), state["total"].tolist()) == (7, [28, 28, 28])
