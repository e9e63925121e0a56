"""`tensor_parallel` gives one device's results, alone and inside or around other transforms."""

import functools

import models
import numpy as np
import pytest
import tensor_models as tm
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy

import pxmap as px

TORCH = FRAMEWORKS["torch"]


def check_gradient(fw, loss, params, batch, plan, tolerance=2e-5):
    expected = fw.value_and_grad(loss, params, batch)
    value, grads = px.tensor_parallel(px.value_and_grad(loss), plan)(params, batch)
    assert_close((value, px.gather(grads)), expected, tolerance)
    return grads


def check_training(fw, module, transform, steps=10, cls="AdamW", **options):
    """Returns the parameters and the optimizer's state."""
    apply, params = px.functional(module)
    opt = px.optimizer(getattr(fw.optim, cls), **{fw.lr: 0.01}, **(options or {"eps": 1e-3}))
    plain, tokens = tm.train_step(tm.token_loss(fw, apply), opt), models.token_batch(fw, 5)
    found = expected = params, opt.init(params), None
    step = transform(plain)
    for _ in range(steps):
        found, expected = step(*found[:2], tokens), plain(*expected[:2], tokens)
    assert_close(px.gather(found), expected, 1e-4)
    return found[:2]


@pytest.mark.ranks(1, 2, 3, 4)
def test_llama_has_one_devices_gradient(fw, ranks):
    module, plan = tm.llama(fw, ranks)
    apply, params = px.functional(module)
    grads = check_gradient(fw, tm.token_loss(fw, apply), params, models.token_batch(fw, 3), plan)
    assert grads["model.layers.0.self_attn.q_proj.weight"].local.shape == (8, 8 * ranks)
    assert grads["model.layers.1.self_attn.o_proj.weight"].local.shape == (8 * ranks, 8)
    assert len(grads["model.embed_tokens.weight"].local) in (37 // ranks, 37 // ranks + 1)
    assert not isinstance(grads["model.norm.weight"], px.Sharded)


@pytest.mark.ranks(2, 3, 4)
def test_gpt2_has_one_devices_gradient(ranks):
    module, plan = tm.gpt2(ranks)
    apply, params = px.functional(module)
    loss, tokens = tm.token_loss(TORCH, apply), models.token_batch(TORCH, 3)
    grads = check_gradient(TORCH, loss, params, tokens, plan)
    # Square, so only its class tells that its inputs come first.
    assert grads["transformer.h.0.attn.c_proj.weight"].local.shape == (8, 8 * ranks)


@pytest.mark.ranks(2, 3, 4)
def test_ten_steps_equal_one_devices(fw, ranks):
    module, plan = tm.llama(fw, ranks, num_hidden_layers=1)
    params, state = check_training(fw, module, px.tensor_parallel(plan=plan))
    name = "model.layers.0.mlp.down_proj.weight"
    assert {x.local.shape for x in state["slots"][name].values()} == {params[name].local.shape}


NESTINGS = {
    "pmap outside": lambda tp, f: px.pmap(tp(f)),
    "pmap inside": lambda tp, f: tp(px.pmap(f)),
    "shard outside": lambda tp, f: px.shard(tp(f)),
    "shard inside": lambda tp, f: tp(px.shard(f)),
    "layers outside": lambda tp, f: px.shard(tp(f), gather="layer"),
    "layers inside": lambda tp, f: tp(px.shard(f, gather="layer")),
    "accumulate outside": lambda tp, f: px.pmap(px.accumulate(tp(f), 3)),
    "accumulate inside": lambda tp, f: px.shard(tp(px.accumulate(f, 3))),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_training_on_two_axes(fw, nesting):
    module, plan = tm.llama(fw, num_hidden_layers=1)
    transform = functools.partial(NESTINGS[nesting], px.tensor_parallel(plan=plan))
    with px.Mesh(dp=2, tp=2):  # SGD, because Adam would hide a gradient's scale
        steps = 10 if nesting == "pmap outside" else 2
        check_training(fw, module, transform, steps, "SGD", momentum=0.9)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_gradient_from_outside_keeps_the_callers_layout(fw, rows):
    module, plan = tm.mlp(fw)
    apply, params = px.functional(module)
    loss, x = tm.square_loss(apply), fw.normal(0, rows, 5)
    expected = fw.value_and_grad(loss, params, x)
    with px.Mesh(dp=2, tp=2):
        split = px.tensor_parallel(loss, plan)
        assert_close(px.value_and_grad(px.pmap(split, out_axes="mean"))(params, x), expected)
        for mode in "step", "layer":
            found = px.shard(px.value_and_grad(split), gather=mode)(params, x)
            assert_close(px.gather(found), expected)
        found = px.shard(px.tensor_parallel(px.value_and_grad(loss), plan), gather="layer")
        assert_close(px.gather(found(params, x)), expected)
        assert_close(fw.value_and_grad(split, params, x), expected)


@pytest.mark.ranks(2)
def test_an_optimizer_that_needs_whole_arrays(fw):
    module, plan = tm.llama(fw, num_hidden_layers=1)
    check_training(fw, module, px.tensor_parallel(plan=plan), 2, "Adafactor", weight_decay=0)


@pytest.mark.ranks(1, 2, 3, 4)
def test_hand_written_code(fw):
    grads = check_gradient(fw, *tm.by_hand(fw), tm.BY_HAND, 1e-4)
    assert isinstance(grads["blocks"][0]["qkv"]["b"], px.Sharded)
    assert not isinstance(grads["blocks"][0]["out"]["b"], px.Sharded)


@pytest.mark.ranks(2)
def test_hand_written_code_on_a_modules_weights(fw):
    module, plan = tm.mlp(fw)
    params, (up, down) = px.functional(module)[1], plan

    def loss(params, x):
        x = fw.xp.tanh(px.linear(x, params[up + ".weight"], params[up + ".bias"]))
        return (px.linear(x, params[down + ".weight"], params[down + ".bias"]) ** 2).mean()

    check_gradient(fw, loss, params, fw.normal(0, 3, 5), plan)


@pytest.mark.ranks(2)
def test_one_apply_for_each_layer(fw):
    """As a pipeline has it: names lose their prefix, and the whole model may be gone."""
    module, plan = tm.mlp(fw)
    params, applies = {}, {}
    for path in plan:
        layer = module.layers[int(path[-1])] if fw.name == "mlx" else module[int(path)]
        applies[path], own = px.functional(layer)
        params |= {f"{path}.{name}": x for name, x in own.items()}

    def loss(params, x):
        for path, apply in applies.items():
            x = fw.xp.tanh(apply({k: params[f"{path}.{k}"] for k in ("weight", "bias")}, x))
        return (x**2).mean()

    check_gradient(fw, loss, params, fw.normal(0, 3, 5), plan)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "roles", [("column_gather", None), (None, "row"), ("column_gather", "row")]
)
def test_roles_that_stand_alone(fw, roles):
    module, plan = tm.mlp(fw)
    apply, params = px.functional(module)
    plan = {path: role for path, role in zip(plan, roles, strict=True) if role}
    check_gradient(fw, tm.square_loss(apply), params, fw.normal(0, 3, 5), plan)


@pytest.mark.ranks(2)
def test_a_tied_weight_may_be_named_by_its_other_layer():
    module, _ = tm.llama(TORCH, pad_token_id=20, num_hidden_layers=1)
    apply, params = px.functional(module)
    loss, tokens = tm.token_loss(TORCH, apply), torch.arange(15, 27).reshape(2, 6)
    grads = check_gradient(TORCH, loss, params, tokens, {"lm_head": "column_gather"})
    assert isinstance(grads["model.embed_tokens.weight"], px.Sharded)
    with pytest.raises(IndexError):
        px.tensor_parallel(loss, {"lm_head": "column_gather"})(params, tokens + 20)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passed", [False, True])
def test_frozen_weights_and_checkpoints(fw, passed):
    module, plan = tm.llama(fw)
    for layer in module.model.layers:
        for frozen in layer.self_attn.k_proj, layer.mlp.down_proj:
            frozen.freeze() if fw.name == "mlx" else frozen.requires_grad_(False)
    if fw.name == "torch":
        module.gradient_checkpointing_enable()
    apply, params, frozen = px.functional(module, frozen=True)
    before, tokens = models.module_state(module), models.token_batch(fw, 2)
    expected = models.module_value_and_grad(module, lambda m: models.next_token_loss(fw, m, tokens))

    def loss(params, frozen, tokens):
        return tm.token_loss(fw, apply)(params | frozen, tokens)

    step = px.tensor_parallel(px.value_and_grad(loss), plan)
    for _ in range(2):
        assert_close(px.gather(step(params, frozen if passed else {}, tokens)), expected, 2e-5)
    assert_same(models.module_state(module), before)


@pytest.mark.ranks(2)
def test_checkpoints_around_single_layers_and_a_changed_input(fw):
    def call(self, x):
        x = x * 2
        a = fw.checkpoint(self.a)(x) * fw.checkpoint(self.b)(x) if fw.name == "torch" else 1
        c = self.c(x + 0 if fw.name == "torch" else x)
        if fw.name == "mlx":  # torch refuses to change what it has saved
            x += 1
            a = self.a(x) * self.b(x)
        return self.down(a * c)

    fw.seed(0)
    ups = {name: fw.nn.Linear(5, 4) for name in "abc"}
    apply, params = px.functional(tm.module_of(fw, call, **ups, down=fw.nn.Linear(4, 5)))
    plan = dict.fromkeys(ups, "column") | {"down": "row"}
    loss = tm.square_loss(lambda params, x: apply(params, apply(params, x) / 4))
    check_gradient(fw, loss, params, fw.normal(0, 3, 5), plan, 1e-4)


@pytest.mark.ranks(2)
def test_a_whole_weight_between_split_layers_gets_its_whole_gradient(fw):
    def call(self, x):  # a norm over each head, as in Qwen3
        return self.down(self.norm(self.up(x).reshape(len(x), -1, 3)).reshape(len(x), -1))

    fw.seed(0)
    layers = {"up": fw.nn.Linear(5, 12), "norm": fw.nn.RMSNorm(3), "down": fw.nn.Linear(12, 5)}
    apply, params = px.functional(tm.module_of(fw, call, **layers))
    plan = {"up": "column", "down": "row"}
    check_gradient(fw, tm.square_loss(apply), params, fw.normal(0, 3, 5), plan)


@pytest.mark.ranks(2)
def test_a_block_costs_one_sum_each_way(fw):
    module, plan = tm.llama(fw)
    del plan["model.embed_tokens"]
    apply, params = px.functional(module)
    with px.Mesh(tp=2) as mesh:
        step = px.tensor_parallel(px.grad(tm.token_loss(fw, apply)), plan)
        step(params, models.token_batch(fw, 2))
        mesh.stats(reset=True)
        step(params, models.token_batch(fw, 2))
        calls = {operation: x["calls"] for operation, x in mesh.stats()["tp"].items()}
    assert calls["a split layer"] == calls["a split layer's gradient"] == 4


@pytest.mark.ranks(2)
def test_generating_with_captured_weights_and_a_cache(fw):
    module, plan = tm.llama(fw)
    apply, params = px.functional(module)
    tokens = models.token_batch(fw, 2)
    if fw.name == "mlx":
        cache = module.make_cache()
        call, expected = (lambda x, cache: apply(params, x, cache)), module(tokens)
    else:
        from transformers import DynamicCache

        cache, expected = DynamicCache(), module(tokens).logits

        def call(x, cache):
            return apply(params, x, past_key_values=cache, use_cache=True).logits

    with torch.inference_mode():
        found = [px.tensor_parallel(call, plan)(x, cache) for x in (tokens[:, :5], tokens[:, 5:])]
    assert_close(found, [expected[:, :5], expected[:, 5:]], 1e-4)


@pytest.mark.ranks(2)
def test_torchs_encoder_layer_in_inference():
    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(8, 2, 6, batch_first=True).eval()
    apply, params = px.functional(module)
    split, x = (
        px.tensor_parallel(apply, {"linear1": "column", "linear2": "row"}),
        torch.rand(2, 3, 8),
    )
    with torch.no_grad():
        assert_close(split(params, x), module(x))


@pytest.mark.ranks(2)
def test_half_precision(fw):
    module, plan = tm.llama(fw)
    apply, params = px.functional(module)
    loss, tokens = tm.token_loss(fw, apply), models.token_batch(fw, 2)
    expected = to_numpy(loss(params, tokens))
    if fw.name == "mlx":
        params = px.tree.map(lambda x: x.astype(fw.xp.bfloat16), params)
    with torch.autocast("cpu", torch.bfloat16):
        value, grads = px.tensor_parallel(px.value_and_grad(loss), plan)(params, tokens)
    assert_close(value, expected, 0.03)
    assert all(grads[name].dtype == x.dtype for name, x in params.items())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("nesting", ["pmap outside", "pmap inside"])
@pytest.mark.parametrize("one_seed", [True, False])
def test_dropout_differs_along_dp_and_agrees_along_tp(fw, nesting, one_seed):
    def masks(params, x):
        mask = fw.nn.Dropout(0.5)(x)
        return px.all_gather(px.all_gather(mask[0], "tp"), "dp")

    params, ones = {"up": fw.normal(0, 2, 2)}, fw.array(np.ones((2, 256)))
    with px.Mesh(dp=2, tp=2) as mesh:
        fw.seed(0 if one_seed else mesh.rank)
        step = NESTINGS[nesting](px.tensor_parallel(plan={"up": "column"}), masks)
        first, second = to_numpy(step(params, ones)), to_numpy(step(params, ones))
    assert (first[:, 0] == first[:, 1]).all()
    assert (first[0] != first[1]).any()
    assert (first != second).any()


@pytest.mark.ranks(2)
def test_dropout_on_uneven_parts_keeps_the_ranks_in_step(fw):
    fw.seed(0)
    nn, prefix = fw.nn, "layers." * (fw.name == "mlx")
    module = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.5), nn.Linear(7, 64), nn.Dropout(0.5))
    apply, params = px.functional(module)
    split = px.tensor_parallel(apply, {prefix + "0": "column", prefix + "2": "row"})
    y = split(params, fw.normal(0, 3, 5))
    with px.Mesh(tp=2):
        assert_same(*px.all_gather(y, "tp"))
    assert 0.2 < (to_numpy(y) == 0).mean() < 0.8


@pytest.mark.ranks(2)
def test_the_check_leaves_no_trace(fw):
    fw.seed(0)
    nn, prefix = fw.nn, "layers." * (fw.name == "mlx")
    norm = nn.BatchNorm(5) if fw.name == "mlx" else nn.BatchNorm1d(5)
    module = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 5), norm, nn.Dropout(0.5))
    apply, params = px.functional(module)
    x, means = fw.normal(0, 4, 5), []
    results = []
    for f in px.tensor_parallel(apply, {prefix + "0": "column", prefix + "1": "row"}), apply:
        fw.seed(1)
        results.append(f(params, x))
        means.append(to_numpy(norm.running_mean))
    assert_close(*results)
    assert_close(means[1], means[0] * 1.9)


@pytest.mark.ranks(2)
def test_mlxs_checkpoint_around_a_block():
    fw = FRAMEWORKS["mlx"]
    block, plan = tm.mlp(fw)
    module = tm.module_of(fw, lambda self, x: fw.nn.utils.checkpoint(self.block)(x), block=block)
    apply, params = px.functional(module)
    plan = {f"block.{path}": role for path, role in plan.items()}
    check_gradient(fw, tm.square_loss(apply), params, fw.normal(0, 3, 5), plan)
    with pytest.raises(px.PxmapError, match="takes it for a constant"):
        check_gradient(fw, tm.square_loss(fw.checkpoint(apply)), params, fw.normal(0, 3, 5), plan)


@pytest.mark.ranks(2)
def test_torch_func_and_second_derivatives():
    module, plan = tm.mlp(TORCH)
    apply, params = px.functional(module)
    x, gradient = TORCH.normal(0, 3, 5), torch.func.grad(tm.square_loss(apply))
    assert_close(px.tensor_parallel(lambda x: gradient(params, x), plan)(x), gradient(params, x))

    def penalty(params, x):
        y = apply(params, x := x.clone().requires_grad_()).sum()
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    check_gradient(TORCH, penalty, params, x, plan)


def test_a_direct_call(fw):
    module, plan = tm.mlp(fw)
    apply, params = px.functional(module)
    opt, x = px.optimizer(fw.optim.SGD, **{fw.lr: 0.1}, momentum=0.9), fw.normal(0, 3, 5)
    plain = tm.train_step(tm.square_loss(apply), opt)
    step = px.tensor_parallel(plain, plan, mesh=px.Mesh(tp=2))
    found = expected = params, opt.init(params)
    for _ in range(2):
        found, expected = step(*found[:2], x), plain(*expected[:2], x)
    assert isinstance(found[0][next(iter(plan)) + ".weight"], px.Sharded)
    assert_close(px.gather(found), expected)


@pytest.mark.ranks(2)
def test_a_module_keeps_its_weights_until_the_caller_uses_their_parts(fw):
    module, plan = tm.mlp(fw)
    x, before = fw.normal(0, 3, 5), models.module_state(module)
    apply, params = px.functional(module)
    px.tensor_parallel(px.grad(tm.square_loss(apply)), plan)(params, x)
    del params
    assert_same(models.module_state(module), before)
    apply, params = px.functional(module)
    step = px.tensor_parallel(lambda params: params, plan)
    for _ in range(2):
        params = step(params)
    assert sorted(apply.weights.absent()) == [
        k for k in sorted(params) if isinstance(params[k], px.Sharded)
    ]
