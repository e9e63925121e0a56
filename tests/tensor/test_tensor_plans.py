"""A plan that would not give one device's results gets an error that names the layer."""

import sys

import models
import numpy as np
import pytest
import tensor_models as tm
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same

import pxmap as px
from pxmap.backends.torch import private

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]


def refused(message):
    return pytest.raises(px.PxmapError, match=message)


def gradient(fw, module, plan):
    apply, params = px.functional(module)
    step = px.tensor_parallel(px.grad(tm.token_loss(fw, apply)), plan)
    return step(params, models.token_batch(fw, 2))


def attention(fw):
    """It runs with any head count, and its last layer starts at zero."""

    def call(self, x):
        q, k, v = (
            y.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for y in (self.q(x), self.k(x), self.v(x))
        )
        mixed = fw.xp.softmax(q @ k.swapaxes(2, 3), -1) @ v
        return x + self.dropout(
            self.out(self.dropout(mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)))
        )

    fw.seed(0)
    layers = {name: fw.nn.Linear(8, 8) for name in ("q", "k", "v", "out")}
    block = tm.module_of(fw, call, **layers, heads=2, dropout=fw.nn.Dropout(0.5))
    px.assign(block, {"out.weight": fw.array(np.zeros((8, 8)))})
    module = tm.module_of(fw, lambda self, x: self.attention(x), attention=block)
    return module, {"*.q": "column", "*.k": "column", "*.v": "column", "*.out": "row"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("training", [False, True])
def test_an_undivided_head_count(fw, training):
    module, plan = attention(fw)
    apply, params = px.functional(module)
    x, before = fw.normal(0, 2, 5, 8), models.module_state(module)
    f = px.grad(tm.square_loss(apply)) if training else apply
    wrong = px.tensor_parallel(f, plan)
    for _ in range(2):
        with refused(r'"attention" is [\d.]+% off its unsplit result.*"divide"'):
            wrong(params, x)
    px.tensor_parallel(f, plan | {"*.heads": "divide"})(params, x)
    assert (module.attention.heads, module.attention.dropout.training) == (2, True)
    assert_same(models.module_state(module), before)


@pytest.mark.ranks(2)
def test_wrong_plans_for_published_models():
    module, plan = tm.gpt2(dropout=0.5)
    with refused(r'"transformer.h.0.attn" is [\d.]+% off.*column:N'):
        gradient(TORCH, module, plan | {"**.attn.c_attn": "column"})
    with refused(r'"transformer.h.0.attn" fails with \w+Error'):
        gradient(TORCH, module, {k: role for k, role in plan.items() if role != "divide"})
    with refused(r'"GPT2LMHeadModel" returns shape \[2, 5, 1[89]\] instead of \[2, 5, 37\]'):
        gradient(TORCH, module, {"lm_head": "column"})
    with refused(r'"model.layers.0.self_attn" (is|fails)'):
        gradient(MLX, tm.llama(MLX)[0], tm.LLAMA)


@pytest.mark.ranks(3)
def test_heads_that_the_ranks_do_not_divide(fw):
    module, plan = tm.llama(fw, ranks=2, num_hidden_layers=1)
    apply, params = px.functional(module)
    expected = fw.grad(tm.token_loss(fw, apply), params, models.token_batch(fw, 2))
    assert_close(px.gather(gradient(fw, module, plan)), expected, 1e-4)


@pytest.mark.ranks(2)
def test_a_block_that_fails_on_one_rank_only(fw):
    def call(self, x):
        y = self.up(x)
        if y.shape[-1] == 2:
            raise ArithmeticError("too narrow")
        return self.down(y)

    fw.seed(0)
    module = tm.module_of(fw, call, up=fw.nn.Linear(3, 5), down=fw.nn.Linear(5, 3))
    apply, params = px.functional(module)
    with refused('"Model" fails with ArithmeticError: too narrow'):
        px.tensor_parallel(apply, {"up": "column", "down": "row"})(params, fw.normal(0, 1, 3))


@pytest.mark.ranks(2)
def test_a_gradient_that_only_some_heads_would_reach(fw):
    def call(self, x):
        return self.down(self.up(x) * self.gate(x))

    fw.seed(0)
    layers = {"up": fw.nn.Linear(3, 4), "gate": fw.nn.Linear(3, 1), "down": fw.nn.Linear(4, 3)}
    apply, params = px.functional(tm.module_of(fw, call, **layers))
    tp, x = px.tensor_parallel(plan={"up": "column", "down": "row"}), fw.normal(0, 2, 3)
    with torch.no_grad():
        assert_close(tp(apply)(params, x), apply(params, x))
    with refused("has a gradient for its input that is"):
        tp(px.grad(tm.square_loss(apply)))(params, x)


@pytest.mark.ranks(2)
def test_a_module_that_reads_a_split_weight(fw):
    fw.seed(0)
    module = tm.module_of(
        fw, lambda self, x: self.table(x) @ self.table.weight.T, table=fw.nn.Embedding(32, 3)
    )
    with refused("may read a split weight"):
        gradient(fw, module, {"table": "embedding"})


@pytest.mark.ranks(2)
def test_hand_written_heads(fw):
    loss, params, x = tm.by_hand(fw, heads=lambda: 12, between=fw.nn.Dropout(0.5))
    with refused(r'ends at "blocks.0.out.w" is [\d.]+% off.*px\.axis_size'):
        px.tensor_parallel(px.grad(loss), tm.BY_HAND)(params, x)
    loss, params, x = tm.by_hand(fw, heads=lambda: 12 // px.axis_size("tp"))
    with px.Mesh(tp=1, copies=-1):  # each rank is one device
        expected = loss(params, x)
    assert_close(px.tensor_parallel(loss, tm.BY_HAND)(params, x), expected, 1e-4)
    with refused("blocks.0.out.w"):
        px.tensor_parallel(loss, tm.BY_HAND | {"blocks.*.qkv": "column"})(params, x)


@pytest.mark.ranks(2)
def test_only_the_loss_runs_again_and_only_on_the_first_call(fw):
    loss, params, x = tm.by_hand(fw)
    runs = []

    def counted(params, x):
        value = loss(params, x)
        runs.append("loss")
        return value

    @px.tensor_parallel(plan=tm.BY_HAND)
    def step(params, x):
        runs.append("step")
        return px.grad(counted)(params, x)

    step(params, x)
    step(params, x)
    assert runs == ["step", "loss", "loss", "loss", "step", "loss"]


@pytest.mark.ranks(2)
def test_hand_written_code_that_changes_an_argument_in_place(fw):
    params = {"up": fw.normal(0, 4, 3), "down": fw.normal(1, 3, 4)}
    tp = px.tensor_parallel(plan={"up": "column", "down": "row"})

    def early(params, x):
        x *= 2
        return px.linear(px.linear(x, params["up"]), params["down"])

    def late(params, x):
        x += px.linear(px.linear(1 * x, params["up"]), params["down"])
        return x.sum()

    def around(f):
        return lambda x: f(params, 2 * x)

    with refused("early changes an argument in place"):
        tp(early)(params, fw.normal(2, 2, 3))
    x = fw.normal(2, 2, 3)
    assert_close(px.grad(around(tp(late)))(x), fw.grad(around(late), x))


@pytest.mark.ranks(2)
def test_hand_written_mistakes_in_the_gradient(fw):
    params = {"up": fw.normal(0, 4, 3), "down": fw.normal(1, 3, 4), "scale": fw.array(2.0)}
    x, tp = fw.normal(2, 2, 3), px.tensor_parallel(plan={"up": "column", "down": "row"})

    def scaled(params, x):
        return px.linear(px.linear(x, params["up"]) * params["scale"], params["down"]).sum()

    def repaired(params, x):
        return px.psum(px.grad(scaled)(params, x)["scale"], "tp")

    def summed(params, x):
        return px.psum(px.linear(x, params["up"]).sum(), "tp")

    with refused(r'result\["scale"\] differs.*px\.psum'):
        tp(px.grad(scaled))(params, x)
    assert_close(tp(repaired)(params, x), fw.grad(scaled, params, x)["scale"])
    with px.Mesh(tp=1, copies=-1):  # each rank is one device
        expected = summed(params, x)
    assert_close(tp(summed)(params, x), expected)
    with refused('the loss depends on psum along "tp"'):
        tp(px.grad(summed))(params, x)


@pytest.mark.ranks(2)
def test_ranks_must_pass_the_same_arguments(fw):
    module, plan = tm.mlp(fw)
    apply, params = px.functional(module)
    rank, x, name = px.Mesh(tp=2).rank, fw.normal(0, 2, 5), next(iter(plan)) + ".weight"
    for batch in x + rank, px.local(x + rank):
        with refused(r'along "tp", arguments\["x"\] differs.*px\.broadcast'):
            px.tensor_parallel(tm.square_loss(apply), plan)(params, batch)
    with refused(f'{name}"] differs'):
        px.tensor_parallel(apply, plan)(params | {name: params[name] + rank}, x)
    with refused("on rank 0 but .* on rank 1"):
        px.tensor_parallel(apply, dict.fromkeys(plan, ["row", "column_gather"][rank]))(params, x)


@pytest.mark.ranks(2)
def test_nestings_and_sizes_with_no_meaning(fw):
    module, plan = tm.mlp(fw, hidden=1)
    apply, params = px.functional(module)
    with refused(r'0\.(weight|bias)" has shape .* too small to split 2 ways'):
        px.tensor_parallel(apply, plan)(params, fw.normal(0, 2, 5))
    module, plan = tm.mlp(fw)
    apply, params = px.functional(module)
    tp, loss = px.tensor_parallel(plan=plan), tm.square_loss(apply)
    for f, message in [
        (px.pmap(tp(loss), "tp"), "another axis"),
        (tp(px.pmap(loss, "tp")), "another axis"),
        (tp(px.pmap(loss, mesh=px.Mesh(dp=2))), "share one mesh"),
        (tp(tp(loss)), "inside another tensor_parallel"),
        (tp(loss, mesh=px.Mesh(tp=["cpu", "mlx"])), "one kind of device"),
    ]:
        with refused(message):
            f(params, fw.normal(0, 2, 5))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({}, "maps path patterns to roles"),
        (["up"], "maps path patterns to roles"),
        ({"**.q_proj": "columns"}, "The roles are"),
        ({"**.q_proj": "column:0"}, "The roles are"),
        ({"**.q_proj": "column:3"}, r'q_proj.weight" has 16 outputs, which are not 3 equal'),
        ({"*.q_proj": "column"}, r'"\*.q_proj" matches no layer. Paths look like ".*q_proj"'),
        ({"**.q_proj": "divide"}, "matches no integer attribute"),
        ({"model.norm": "column"}, r'"model.norm" is a \w*RMSNorm, which cannot'),
        ({"**.q_proj": "embedding"}, "is a Linear, which cannot"),
        ({"model.embed_tokens": "column"}, "is a Embedding, which cannot"),
    ],
)
def test_bad_plans(fw, plan, message):
    with refused(message):
        gradient(fw, tm.llama(fw, num_hidden_layers=1)[0], plan)


def test_layers_that_only_look_splittable():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    apply, params = px.functional(torch.nn.Sequential(Doubled(2, 2)))
    with refused('"0" is a Doubled'):
        px.tensor_parallel(apply, {"0": "row"})(params, torch.ones(2))
    with refused(r'"lm_head" has the role "row", but its weight is tied to "model.embed_tokens'):
        gradient(TORCH, tm.llama(TORCH)[0], {"**.embed_tokens": "embedding", "lm_head": "row"})


def test_linear_by_itself(fw):
    x, weight, bias = fw.normal(0, 2, 3), fw.normal(1, 4, 3), fw.normal(2, 4)
    assert_close(px.linear(x, weight, bias), x @ weight.T + bias)
    assert_close(px.linear(x, *px.scatter((weight, bias))), x @ weight.T + bias)
    for wrong in (x, bias), (x, weight.T), (x, weight, x[0]), (2, weight):
        with refused(r"px\.linear"):
            px.linear(*wrong)


@pytest.mark.ranks(2)
def test_a_pattern_that_fits_the_batch_too_leaves_it_whole(fw):
    fw.seed(0)
    linear, xp = fw.nn.Linear, fw.xp
    layers = {"0": linear(4, 6), "x": linear(6, 4)}
    module = tm.module_of(fw, lambda m, x: m.x(xp.tanh(getattr(m, "0")(x))), **layers)
    apply, params = px.functional(module)
    x, plan = fw.normal(0, 6, 4), {"0": "column", "x": "row"}

    def by_hand(weights, batch):
        return px.linear(xp.tanh(px.linear(batch[0], weights[0])), weights[1]) - batch[1]

    weights, listed = [fw.normal(1, 6, 4), fw.normal(2, 4, 6)], {"0": "column", "1": "row"}
    for f, roles, args in [
        (lambda p, batch: apply(p, batch[0]) - batch[1], plan, (params, (x, x))),
        (lambda p, batch: apply(p, batch[0]) * batch[1], plan, (params, (x, x[0]))),
        (lambda p, batch: apply(p, batch["x"]), plan, (params, {"x": x})),
        (lambda p, batch: apply(p, batch["y"]), {"*": "column_gather"}, (params, {"y": x})),
        (lambda batch: apply(params, batch[0]) - batch[1], plan, ((x, x),)),
        (by_hand, listed, (weights, (x, x))),
        (lambda batch, weights: by_hand(weights, batch), listed, ((x, x), weights)),
    ]:
        assert_close(px.tensor_parallel(f, roles)(*args), f(*args))


@pytest.mark.ranks(2)
def test_an_unrelated_module_does_not_meet_the_plan(fw):
    fw.seed(0)
    nn, prefix = fw.nn, "layers." * (fw.name == "mlx")
    module = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False))
    apply, params = px.functional(module)
    others = [
        px.functional(nn.Embedding(6, 4)),
        px.functional(nn.Sequential(nn.Embedding(6, 4))),
        px.functional(nn.Sequential(nn.Embedding(6, 4), nn.Embedding(4, 6))),
    ]
    f, x = px.grad(tm.square_loss(apply)), fw.normal(0, 3, 4)
    grads = px.tensor_parallel(f, {prefix + "0": "column", prefix + "1": "row"})(params, x)
    assert [x.local.shape for x in grads.values()] == [(3, 4), (4, 3)]
    assert_close(px.gather(grads), fw.grad(tm.square_loss(apply), params, x))
    del others


@pytest.mark.ranks(2)
def test_layers_of_a_pipeline_whose_weights_look_alike(fw):
    fw.seed(0)
    modules = [fw.nn.Embedding(10, 4), fw.nn.RMSNorm(4), fw.nn.Linear(4, 10, bias=False)]
    applies, own = zip(*map(px.functional, modules), strict=True)
    params = {f"{n}.weight": x["weight"] for n, x in enumerate(own)}

    def mean_loss(y, labels):
        return fw.cross_entropy(y, labels).mean()

    def plain(params, x):
        y = x
        for n, apply in enumerate(applies):
            y = apply({"weight": params[f"{n}.weight"]}, y)
        return mean_loss(y, x)

    x, plan = fw.array([0, 3, 6, 9]), {"0": "embedding", "2": "column_gather"}
    with px.Mesh(pp=1, tp=2):
        layers = [(str(n), apply) for n, apply in enumerate(applies)]
        loss = px.pipeline(layers, microbatches=2, loss=mean_loss)
        found = px.tensor_parallel(px.value_and_grad(loss), plan)(params, (x, x))
        assert_close(px.gather(found), fw.value_and_grad(plain, params, x))


@pytest.mark.ranks(2)
def test_an_empty_weight_and_marked_results(fw):
    module, plan = tm.mlp(fw)
    empty = fw.xp.zeros((0, 2))
    module.marker = torch.nn.Parameter(empty) if fw.name == "torch" else empty
    apply, params = px.functional(module)
    loss, x = tm.square_loss(apply), fw.normal(0, 3, 5)
    marked = px.tensor_parallel(lambda *args: [px.Mean(loss(*args), 3), px.Sum(2)], plan)
    assert_close(marked(params, x), [loss(params, x), 2])
    total = px.tensor_parallel(lambda params, x: px.Sum(apply(params, x).sum()), plan)
    assert_close(px.accumulate(total, 2)(params, x), apply(params, x).sum())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first_use", [0, 3])
def test_a_loss_on_a_split_activation_is_refused_or_gathered(fw, first_use):
    def call(self, x):
        seen["hidden"] = self.up(x)
        return self.down(seen["hidden"])

    fw.seed(0)
    seen, x = {}, fw.normal(0, 2, 3)
    module = tm.module_of(fw, call, up=fw.nn.Linear(3, 4), down=fw.nn.Linear(4, 3))
    apply, params = px.functional(module)

    def loss(params, x, penalty):
        return apply(params, x).mean() + penalty * seen["hidden"].mean()

    step = px.tensor_parallel(px.grad(loss), {"up": "column", "down": "row"})
    for _ in range(first_use):
        step(params, x, 0)
    with refused(r'the loss differs.*"column_gather"'):
        step(params, x, 1)
    step = px.tensor_parallel(px.grad(loss), {"up": "column_gather", "down": "row"})
    assert_close(px.gather(step(params, x, 1)), fw.grad(loss, params, x, 1))


def test_torchs_private_hooks_tell_checkpoints_apart():
    seen = []

    def note(x):
        seen.extend([private.saved_tensor_hooks(), private.saved_tensor_hooks()])
        return x

    x = torch.ones(1, requires_grad=True)
    TORCH.checkpoint(note)(TORCH.checkpoint(note)(note(x)))
    assert seen[0::2] == seen[1::2]
    assert len(set(seen)) == 3


@pytest.mark.ranks(2)
def test_rounding_in_a_deep_block_is_no_fault():
    torch.manual_seed(0)
    layers = [x for _ in range(16) for x in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
    apply, params = px.functional(torch.nn.Sequential(*layers).bfloat16())
    plan = {str(2 * i): ["column", "row"][i % 2] for i in range(16)}
    f, x = px.value_and_grad(tm.square_loss(apply)), TORCH.normal(0, 3, 64).bfloat16()
    assert_close(px.tensor_parallel(f, plan)(params, x)[0], f(params, x)[0], 0.01)


@pytest.mark.ranks(2)
def test_a_gate_that_enters_a_block_by_another_argument_is_an_error():
    class Block(torch.nn.Sequential):
        def forward(self, x, gate):
            return self[1](self[0](x) * gate)

    class Gated(torch.nn.Sequential):
        def forward(self, x):
            return self[1](x, self[0](x)[:, :1])

    torch.manual_seed(0)
    linear = torch.nn.Linear
    apply, params = px.functional(Gated(linear(4, 2), Block(linear(4, 8), linear(8, 4))))
    gradient = px.grad(lambda p, x: apply(p, x).square().mean())
    split = px.tensor_parallel(gradient, {"0": "column_gather", "1.0": "column", "1.1": "row"})
    with pytest.raises(px.PxmapError, match="such as a gate"):
        split(params, torch.randn(3, 4))


@pytest.mark.ranks(2)
def test_the_first_call_is_linear_in_the_blocks():
    def python_calls(blocks):
        nn, calls = torch.nn, []
        block = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(blocks)]
        apply, params = px.functional(nn.Sequential(*block))
        f = px.tensor_parallel(apply, {"*.0": "column", "*.1": "row"})
        sys.setprofile(lambda frame, *_: calls.append(frame.f_globals.get("__name__", "")))
        try:
            f(params, torch.ones(2, 4))
        finally:
            sys.setprofile(None)
        return sum(name.startswith(("pxmap.tensor", "torch.nn")) for name in calls)

    torch.manual_seed(0)
    with px.Mesh(tp=2):
        _, few, many = map(python_calls, (1, 8, 24))
    assert many < 3.2 * few
