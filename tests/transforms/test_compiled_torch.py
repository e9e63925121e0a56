"""`torch.compile` of a loss, of each block or of a whole step, against torch on one device."""

import copy
import functools

import pytest
import torch
from frameworks import assert_close
from torch import nn
from torch.nn import functional as F

import pxmap as px

TRANSFORMS = {
    "pmap": px.pmap,
    "accumulate": lambda step: px.pmap(px.accumulate(step, 2)),
    "shard": px.shard,
    "layer": functools.partial(px.shard, gather="layer"),
    "remat": functools.partial(px.shard, gather="layer", remat=True),
    "tensor": lambda step: px.tensor_parallel(
        step, {"**.up": "column", "**.down": "row"}, mesh=px.Mesh(tp=2)
    ),
    "pipeline": lambda step: px.pipeline(step, microbatches=2, mesh=px.Mesh(pp=2)),
}


class Compiler:
    """`torch.compile`, which notes the operations of each graph that it makes and runs."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs, self.ran = 0, set()

    def __call__(self, fn):
        return torch.compile(fn, backend=self.backend)

    def backend(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        names = {getattr(node.target, "__name__", node.target) for node in graph.graph.nodes}
        return lambda *args: self.ran.update(names) or compiled(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def batch_of(seed):
    torch.manual_seed(seed)
    labels = torch.randint(4, (4, 3))
    labels[seed % 4, 1:] = -100
    return {"x": torch.randn(4, 3, 4), "labels": labels}


def token_mean(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def two_means(logits, batch):
    return token_mean(logits, batch) + logits.square().mean()


def trains_alike(transform, what, criterion=token_mean):
    """Returns the operations that the last step ran compiled."""
    torch.manual_seed(0)
    compiler, reference = Compiler(), copy.deepcopy(model := Model())
    for block in model.layers if what == "blocks" else ():
        block.compile(backend=compiler.backend)
    apply, params = px.functional(model)
    opt, native = (
        px.optimizer(torch.optim.SGD, lr=0.1),
        torch.optim.SGD(reference.parameters(), 0.1),
    )
    at = {name: compiler if name == what else lambda fn: fn for name in ("loss", "step", "all")}
    loss = at["loss"](lambda params, batch: criterion(apply(params, batch["x"]), batch))

    def step(params, state, batch):
        value, grads = px.value_and_grad(loss)(params, batch)
        return *opt.update(params, px.clip_by_global_norm(grads, 0.5), state), value

    step, state, graphs = at["all"](TRANSFORMS[transform](at["step"](step))), opt.init(params), []
    for batch in map(batch_of, range(4)):
        compiler.ran.clear()
        params, state, value = step(params, state, batch)
        native.zero_grad()
        (expected := criterion(reference(batch["x"]), batch)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        native.step()
        assert_close([value, px.gather(params)], [expected, dict(reference.named_parameters())])
        graphs.append(compiler.graphs)
    assert graphs[1] == graphs[-1]
    return compiler.ran


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize(
    ("transform", "what"),
    [
        *(("layer", what) for what in ("loss", "blocks", "all")),
        *[("pmap", "step"), ("accumulate", "all"), ("shard", "step")],
        *[("remat", "blocks"), ("remat", "all"), ("tensor", "all")],
        *(("pipeline", what) for what in ("loss", "blocks", "step", "all")),
    ],
)
def test_the_model_runs_compiled(transform, what):
    assert "tanh" in trains_alike(transform, what)


@pytest.mark.ranks(2, timeout=180)
def test_a_compiled_step_leaves_a_loss_uncompiled_if_its_counts_would_be_hidden():
    assert "tanh" not in trains_alike("pmap", "all", two_means)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_a_compiled_update_is_one_graph_that_keeps_its_arguments(cls):
    torch.manual_seed(0)
    compiler, params = Compiler(), [torch.randn(2**18 + n) for n in range(2)] + [torch.randn(2)]
    opt = px.optimizer(cls, lr=lambda step: 0.1 / (step + 1), weight_decay=0.3)
    update, state = compiler(opt.update), opt.init(params)
    for _ in range(4):
        grads = list(map(torch.randn_like, params))
        found = update(params, grads, state)
        params, state = opt.update(params, grads, state)
        assert_close(found, (params, state))
    assert (compiler.graphs, "sqrt" in compiler.ran) == (1, True)
