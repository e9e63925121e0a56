"""`px.attention`, hand-written models, and `context_parallel` with the other transforms."""

import functools

import numpy as np
import pytest
import torch
from frameworks import ACCELERATOR, FRAMEWORKS, assert_close
from models import module_value_and_grad
from test_context_families import build, plan
from test_tensor_auto import own_loss

import pxmap as px
from pxmap.context import attention
from pxmap.context.runs import Share

LENGTH, WIDTH = 23, 8
PADDING = np.arange(LENGTH) < np.array([[LENGTH], [9]])
SEGMENTS = np.array([[0] * 5 + [1] * 18, [0] * 14 + [1] * 9])
PATTERNS = {
    "full": {},
    "causal": {"causal": True},
    "padded": {"causal": True, "mask": PADDING},
    "padded-full": {"mask": PADDING},
    "window": {"causal": True, "window": 4},
    "packed": {"causal": True, "segments": SEGMENTS, "window": 11, "scale": 0.3},
    "biased": {"causal": True, "mask": np.random.default_rng(0).normal(size=(1, 4, 23, 23))},
}


def on(fw, options):
    return {k: fw.array(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}


def by_hand(fw, q, k, v, options):
    """Attention from its definition, with two heads of queries for each of keys."""
    behind = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    seen, bias = np.ones((2, 1, LENGTH, LENGTH), bool), options.get("mask", np.zeros(1))
    if options.get("causal"):
        seen &= (behind >= 0) & (behind < options.get("window", LENGTH))
    if "segments" in options:
        seen &= SEGMENTS[:, None, :, None] == SEGMENTS[:, None, None, :]
    if bias.dtype == bool:
        seen, bias = seen & bias[:, None, None, :], 0
    k, v = (x[:, fw.array([0, 0, 1, 1])] for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * options.get("scale", q.shape[-1] ** -0.5)
    return fw.xp.softmax(scores + fw.array(np.where(seen, bias, -1e9)), -1) @ v


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_attention_on_whole_arrays(fw, pattern):
    options = PATTERNS[pattern]
    qkv = [fw.normal(seed, 2, heads, LENGTH, 4) for seed, heads in enumerate([4, 2, 2])]
    expected = fw.value_and_grad(lambda x: (by_hand(fw, *x, options) ** 2).mean(), qkv)
    loss = px.value_and_grad(lambda x: (px.attention(*x, **on(fw, options)) ** 2).mean())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_TILE", 3)
        assert_close(px.context_parallel(loss)(qkv), expected)
    assert_close(loss(qkv), expected)


def transformer(fw, extra=lambda block, x: x):
    """Its positions are learnt, and its blocks get their padding and documents as arguments."""

    class Block(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = fw.nn.Linear(WIDTH, 3 * WIDTH), fw.nn.Linear(WIDTH, WIDTH)
            self.gate = fw.nn.Linear(WIDTH, WIDTH, bias=False)
            self.gate.weight = self.gate.weight * 0 if fw.name == "mlx" else self.gate.weight
            if fw.name == "torch":
                torch.nn.init.zeros_(self.gate.weight)

        def forward(self, x, mask, segments):
            rows, length, _ = x.shape
            qkv = self.qkv(x).reshape(rows, length, 6, -1).swapaxes(1, 2)
            q, k, v = qkv[:, :2], qkv[:, 2:4], qkv[:, 4:]
            y = px.attention(q, k, v, causal=True, mask=mask, segments=segments)
            return x + self.out(y.swapaxes(1, 2).reshape(x.shape)) + self.gate(extra(self, x))

    class Model(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, blocks = fw.nn.Embedding(LENGTH, WIDTH), [Block(), Block()]
            self.blocks = torch.nn.ModuleList(blocks) if fw.name == "torch" else blocks
            self.head = fw.nn.Linear(WIDTH, 11)

        def forward(self, x, mask, segments):
            x = x + self.positions(fw.array(np.arange(x.shape[1])))
            for block in self.blocks:
                x = block(x, mask, segments)
            return self.head(x)

    if fw.name == "mlx":
        Block.__call__, Model.__call__ = Block.forward, Model.forward
    fw.seed(0)
    return Model(), (fw.normal(0, 2, LENGTH, WIDTH), fw.array(PADDING | True), fw.array(SEGMENTS))


def shifted(fw, call, batch):
    return fw.cross_entropy(call(*batch)[:, :-1], batch[2][:, 1:]).mean()


def gradient(fw, model):
    apply, params = px.functional(model)
    return px.value_and_grad(lambda p, x: shifted(fw, functools.partial(apply, p), x)), params


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("mixes", [False, True])
def test_a_hand_written_model(fw, mixes):
    """What mixes positions lies behind a gate of zero, and so shows only in the gradient."""
    model, batch = transformer(fw, lambda _, x: fw.xp.cumsum(x, 1) if mixes else x)
    expected = module_value_and_grad(model, lambda m: shifted(fw, m, batch))
    loss, params = gradient(fw, model)
    assert_close((step := px.context_parallel(loss))(params, batch), expected)
    assert (plan(step) == ["its share"]) != mixes
    assert_close(px.value_and_grad(px.context_parallel(loss.fn))(params, batch), expected)
    short = px.tree.map(lambda x: x[:, :3], batch)
    assert_close(step(params, short), loss(params, short))


@pytest.mark.ranks(2)
def test_torchs_own_layers_with_the_positions_first():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0)
    model, x = (
        torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        torch.randn(9, 2, 8),
    )
    expected = module_value_and_grad(model, lambda m: m(x).sin().mean())
    apply, params = px.functional(model)
    step = px.context_parallel(px.value_and_grad(lambda p: apply(p, x).sin().mean()), seq_axis=0)
    assert_close(step(params), expected)
    assert plan(step) == ["its share"]


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_balanced(ranks):
    group = type("Group", (), {"size": ranks})
    work = []
    for group.index in range(ranks):
        work.append(sum(sum(range(*run)) for run in Share(group, 8191).runs))
    assert max(work) < 1.01 * min(work)


@pytest.mark.ranks(2)
def test_what_cannot_be_right_is_refused(fw):
    stored = []
    model, batch = transformer(fw, lambda _, x: (stored.append(x.sum()), x)[1])
    loss, params = gradient(fw, model)
    with pytest.raises(px.PxmapError, match="return that value from the block"):
        px.context_parallel(px.grad(lambda p, x: loss.fn(p, x) + stored[-1]))(params, batch)
    with pytest.raises(px.PxmapError, match="native autodiff cannot see through context_parallel"):
        fw.grad(px.context_parallel(loss.fn), params, batch)
    with pytest.raises(px.PxmapError, match="nothing to split"):
        px.context_parallel(px.grad(lambda w: w.sum()))(batch[0])
    with pytest.raises(px.PxmapError, match="same weights and the whole batch"):
        px.context_parallel(loss)(params, (batch[0] + px.axis_index("cp"), *batch[1:]))
    with pytest.raises(px.PxmapError, match="Give it another axis"):
        px.pmap(px.context_parallel(loss), "cp")(params, batch)


def test_bad_arguments(fw):
    q = fw.normal(0, 1, 2, 5, 4)
    for options, message in [
        ({"window": 2}, "needs causal=True"),
        ({"mask": q[0]}, r"mask is \[2, 5, 4\]"),
        ({"segments": q}, "segments is"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.attention(q, q, q, **options)
    with pytest.raises(px.PxmapError, match="rows, heads, positions, features"):
        px.attention(q[0], q, q)
    with pytest.raises(px.PxmapError, match="seq_axis is"):
        px.context_parallel(len, seq_axis=3)


def marked_loss(apply, p, batch):
    if isinstance(batch, dict):
        return apply(p, **batch).loss
    from mlx_lm.tuner.trainer import default_loss

    return px.Mean(*default_loss(functools.partial(apply, p), *batch))


cp = px.context_parallel
NESTS = {
    "pmap": ("dp", lambda f: px.pmap(cp(f))),
    "shard-inside": ("dp", lambda f: cp(px.shard(f))),
    "shard-layer": ("dp", lambda f: px.shard(cp(f), gather="layer", remat=True)),
    "accumulate": ("dp", lambda f: px.pmap(cp(px.accumulate(f, 2)))),
    "tensor": ("tp", lambda f: cp(px.tensor_parallel(f, "auto"))),
    "tensor-outside": ("tp", lambda f: px.tensor_parallel(cp(f), "auto")),
    "pipeline": ("pp", lambda f: cp(px.pipeline(f, microbatches=2))),
}


@pytest.mark.ranks(4, timeout=180)
@pytest.mark.parametrize("nest", NESTS)
def test_nesting(fw, nest):
    (axis, wrap), (model, batch) = NESTS[nest], build(fw.name)
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    apply, params = px.functional(model)
    with px.Mesh(**{axis: 2}, cp=2) as mesh:
        step = wrap(px.value_and_grad(functools.partial(marked_loss, apply)))
        for _ in range(2):
            assert_close(px.gather(step(params, batch)), expected, 1e-4)
        assert "its share" in repr(px.explain(step, params, batch))
        assert "context_parallel" in repr(mesh.stats())


@pytest.mark.ranks(2, timeout=180)
def test_a_compiled_step(fw):
    model, batch = transformer(fw)
    expected = module_value_and_grad(model, lambda m: shifted(fw, m, batch))
    loss, params = gradient(fw, model)
    compiled = (
        fw.xp.compile if fw.name == "mlx" else functools.partial(torch.compile, backend="aot_eager")
    )
    for step in cp(compiled(loss)), compiled(cp(loss)):
        for _ in range(3):
            assert_close(step(params, batch), expected)


@pytest.mark.ranks(2, simulated=True)
def test_on_an_accelerator():
    fw = FRAMEWORKS["torch"]
    model, (x, _, segments) = transformer(fw)
    batch = x, None, segments * 0
    model.forward = lambda x, _, __: model.head(
        model.blocks[1](model.blocks[0](x, None, None), None, None)
    )
    value, grads = module_value_and_grad(model, lambda m: shifted(fw, m, batch))
    grads["positions.weight"] = torch.zeros(LENGTH, WIDTH)
    loss, params = gradient(fw, model)
    with px.Mesh(cp=2, device=ACCELERATOR):
        found = (step := cp(loss))(params, batch)
    assert found[0].device.type == ACCELERATOR
    assert_close(px.tree.map(torch.Tensor.cpu, found), (value, grads))
    assert plan(step) == ["its share"]


def test_a_direct_call_runs_on_the_pool():
    fw = FRAMEWORKS["torch"]
    model, batch = transformer(fw)
    expected = module_value_and_grad(model, lambda m: shifted(fw, m, batch))
    apply, params = px.functional(model)
    entropy = torch.nn.functional.cross_entropy

    def loss(p, x):
        return entropy(apply(p, *x)[:, :-1].flatten(0, 1), x[2][:, 1:].flatten())

    with px.Mesh(cp=2):
        assert_close(cp(px.value_and_grad(loss))(params, batch), expected)
