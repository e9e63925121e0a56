import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import llama, mlp, module_state, module_value_and_grad, next_token_loss, token_batch
from optional import mlx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]


def test_apply_leaves_the_module_alone_and_assign_writes(fw):
    model, x = mlp(fw, 3, 4, 2), fw.normal(0, 5, 3)
    apply, params = px.functional(model)
    before, doubled = model(x), px.tree.map(lambda p: p * 2, params)
    found = apply(doubled, x)
    with pytest.raises((RuntimeError, ValueError)):
        apply(doubled, x.T)
    assert_same(model(x), before)
    px.assign(model, doubled)
    assert_same(model(x), found)


def test_bad_parameters(fw):
    model = fw.nn.Linear(3, 2)
    apply, params = px.functional(model)
    before, x = module_state(model), fw.normal(0, 3)
    with pytest.raises(px.PxmapError, match='lacks "bias"'):
        apply({"weight": params["weight"]}, x)
    with pytest.raises(px.PxmapError, match=r'no weight "bais". Did you mean "bias"'):
        apply(params | {"bais": x}, x)
    with pytest.raises(px.PxmapError, match="parameters first"):
        apply(x)
    with pytest.raises(px.PxmapError, match=r'"weight"\] has shape \[3\].*\[2, 3\]'):
        px.assign(model, {"bias": params["bias"] + 1, "weight": x})
    with pytest.raises(px.PxmapError, match=r"expected a torch\.nn\.Module"):
        px.functional(len)
    assert_same(module_state(model), before)


@pytest.mark.ranks(1, 2, 3)
def test_llama_with_tied_and_frozen_weights(fw):
    model, tokens = llama(fw), token_batch(fw, 5)
    frozen_part = model.model.layers[0].mlp
    frozen_part.freeze() if fw.name == "mlx" else frozen_part.requires_grad_(False)
    apply, params, frozen = px.functional(model, frozen=True)
    assert sorted(frozen) == [f"model.layers.0.mlp.{x}_proj.weight" for x in ("down", "gate", "up")]
    expected = module_value_and_grad(model, lambda m: next_token_loss(fw, m, tokens))

    def loss(params, frozen, tokens):
        return next_token_loss(fw, lambda x: apply(params | frozen, x), tokens)

    step = px.pmap(px.accumulate(px.value_and_grad(loss), 2))
    assert_close(step(params, frozen, tokens), expected)
    assert_close(step(params, {}, tokens), expected)


@pytest.mark.ranks(2)
def test_hugging_face_inputs_outputs_and_checkpointing():
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    def build(seed):
        torch.manual_seed(seed)
        config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
        config.use_cache = False
        return GPT2LMHeadModel(config)

    tokens = token_batch(TORCH, 3)
    mask = (torch.arange(6) < torch.tensor([[6], [2], [4]])).long()
    batch = BatchEncoding(
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    )
    # The module's own weights differ from the parameters, so a stale recomputation would show.
    model, reference = build(0), build(1)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    apply, params = px.functional(model)[0], px.functional(reference)[1]

    def loss(params, batch):
        return px.Mean(apply(params, **batch).loss, (batch["labels"][:, 1:] != -100).sum())

    expected = module_value_and_grad(reference, lambda m: m(**batch).loss)
    assert_close(px.pmap(px.value_and_grad(loss))(params, batch), expected)
    output = px.pmap(lambda p, x: apply(p, x), out_axes=0)(params, tokens)
    assert_close(output.logits, reference(tokens).logits)


@pytest.mark.ranks(1, 2)
def test_weights_tied_by_assignment(fw):
    model = mlp(fw, 3, 3, 3)
    first, _, second = model.layers if fw.name == "mlx" else model
    second.weight = first.weight
    apply, params = px.functional(model)
    w, b1, b2 = sorted(params, key=lambda name: (name.endswith("bias"), name))

    def by_hand(p, x):
        return (fw.xp.tanh(x @ p[w].T + p[b1]) @ p[w].T + p[b2]).mean()

    x = fw.normal(0, 5, 3)
    assert_close(
        px.pmap(px.grad(lambda p, x: apply(p, x).mean()))(params, x), fw.grad(by_hand, params, x)
    )
    px.assign(model, {w: params[w] * 2})
    assert second.weight is first.weight


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("gradient", [TORCH.grad, lambda f, *args: px.grad(f)(*args)])
def test_checkpointed_module_called_with_two_sets_of_weights(gradient):
    model = Checkpointed(*mlp(TORCH, 3, 4, 3))
    apply, params = px.functional(model)
    plain, _ = px.functional(mlp(TORCH, 3, 4, 3))
    both = [px.tree.map(lambda p, n=n: p * n, params) for n in (2, 3)]
    x = TORCH.normal(0, 5, 3)
    found = gradient(lambda p: apply(p[1], apply(p[0], x)).square().mean(), both)
    assert_close(found, gradient(lambda p: plain(p[1], plain(p[0], x)).square().mean(), both))
    assert apply.weights.absent() == list(params)
    assert all(isinstance(p, torch.nn.Parameter) for p in model.parameters())


def test_failed_backward_pass_restores_the_module():
    model = mlp(TORCH, 3, 3)
    apply, params = px.functional(model)
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        apply(params, x).sum().backward()
    assert all(isinstance(p, torch.nn.Parameter) for p in model.parameters())


def test_mlx_checkpointed_module_is_restored():
    class Outer(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp(MLX, 3, 4, 2)

        def __call__(self, x):
            return mlx.nn.utils.checkpoint(self.inner)(x)

    model, reference, x = Outer(), Outer(), MLX.normal(0, 5, 3)
    apply, params = px.functional(model)
    doubled = px.tree.map(lambda p: p * 2, params)
    px.assign(reference, doubled)
    found = px.value_and_grad(lambda p: apply(p, x).square().mean())(doubled)
    assert_close(found, module_value_and_grad(reference, lambda m: m(x).square().mean()))
    assert apply.weights.absent() == list(params)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_loss_with_a_module(checkpointed):
    reference, x = mlp(TORCH, 3, 4, 2), TORCH.normal(0, 5, 3)
    model = (Checkpointed if checkpointed else torch.nn.Sequential)(*mlp(TORCH, 3, 4, 2))
    apply, params = px.functional(model)
    px.assign(reference, params := px.tree.map(lambda p: p * 2, params))
    loss = torch.compile(lambda p, x: apply(p, x).square().mean(), backend="aot_eager")
    expected = module_value_and_grad(reference, lambda m: m(x).square().mean())
    for _ in range(2):
        assert_close(px.pmap(px.value_and_grad(loss))(params, x), expected)


def with_batchnorm(fw):
    fw.seed(0)
    if fw.name == "mlx":
        return fw.nn.Sequential(fw.nn.Conv1d(3, 3, 1, bias=False), fw.nn.BatchNorm(3), fw.nn.Tanh())
    return fw.nn.Sequential(fw.nn.Conv1d(3, 3, 1, bias=False), fw.nn.BatchNorm1d(3), fw.nn.Tanh())


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("rows", [2, 5])
def test_batchnorm_uses_the_whole_batch(fw, rows):
    model, reference, x = with_batchnorm(fw), with_batchnorm(fw), fw.normal(0, rows, 3, 3) + 50
    apply, params = px.functional(model)
    step = px.pmap(px.value_and_grad(lambda p, x: (apply(p, x) ** 3).mean()), in_axes=(None, 0))
    for _ in range(2):
        assert_close(
            step(params, x), module_value_and_grad(reference, lambda m: (m(x) ** 3).mean()), 1e-3
        )
    assert_close(module_state(model), module_state(reference), 1e-4)
    model.eval(), reference.eval()
    assert_close(px.pmap(apply, in_axes=(None, 0), out_axes=0)(params, x), reference(x), 1e-4)


@pytest.mark.ranks(2)
def test_batchnorm_under_checkpointing_with_an_empty_rank():
    model, reference = Checkpointed(*with_batchnorm(TORCH)), with_batchnorm(TORCH)
    apply, params = px.functional(model)
    x = TORCH.normal(0, 1, 3, 4)
    found = px.pmap(px.value_and_grad(lambda p, x: (apply(p, x) ** 3).mean()))(params, x)
    assert_close(found, module_value_and_grad(reference, lambda m: (m(x) ** 3).mean()), 1e-4)


@pytest.mark.ranks(1, 2)
def test_batchnorm_in_a_microbatch(fw):
    def step_with(**options):
        apply, params = px.functional(with_batchnorm(fw), **options)
        return px.pmap(px.accumulate(lambda p, x: apply(p, x), microbatch_size=2), out_axes=0)(
            params, x
        )

    x = fw.normal(0, 4, 3, 3)
    with pytest.raises(px.PxmapError, match=r'layer ".*1".*sync_batchnorm=False'):
        step_with()
    halves = [to_numpy(with_batchnorm(fw)(x[i : i + 2])) for i in (0, 2)]
    assert_close(step_with(sync_batchnorm=False), np.concatenate(halves))


@pytest.mark.ranks(2)
def test_placeholder_moves_no_statistics(fw):
    model = with_batchnorm(fw)
    apply, params = px.functional(model, sync_batchnorm=False)
    px.pmap(apply, out_axes=0)(params, fw.normal(0, 1, 3, 3))
    [mean] = [x for name, x in module_state(model).items() if name.endswith("running_mean")]
    assert to_numpy(mean).any() == (px.Mesh(dp=2).rank == 0)


@pytest.mark.ranks(2)
def test_frozen_weights_are_compared(fw):
    fw.seed(px.Mesh(dp=2).rank)
    model = fw.nn.Linear(3, 2)
    model.freeze(keys="weight") if fw.name == "mlx" else model.weight.requires_grad_(False)
    apply, _ = px.functional(model)
    with pytest.raises(px.PxmapError, match=r'Linear.*\["weight"\] differs.*frozen'):
        px.pmap(apply, out_axes=0)({"bias": fw.array([0.0, 0.0])}, fw.normal(0, 4, 3))


def test_a_buffer_with_no_values_is_refused_until_it_has_some():
    with torch.device("meta"):
        model = torch.nn.BatchNorm1d(2).eval()
    apply, shapes = px.functional(model)
    params, x = {name: torch.ones(2) for name in shapes}, torch.ones(3, 2)
    assert apply(shapes, x.to("meta")).shape == x.shape
    with pytest.raises(px.PxmapError, match=r'"running_mean" of BatchNorm1d is on the meta'):
        apply(params, x)
    for name, buffer in torch.nn.BatchNorm1d(2).named_buffers():
        setattr(model, name, buffer)
    assert_close(apply(params, x), 2 * x, 1e-4)


def test_a_snapshot_undoes_a_forward_pass(fw):
    class Counting(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = (fw.nn.BatchNorm1d if fw is TORCH else fw.nn.BatchNorm)(3)
            self._calls, self.ready = fw.array(0.0), False

        def forward(self, x):
            self._calls += 1
            self._late, self.ready = x, True
            return self.norm(x)

        if fw is MLX:
            __call__ = forward

    model = Counting()
    apply, params = px.functional(model)
    before, restore = px.tree.map(to_numpy, module_state(model)), apply.snapshot()
    for _ in range(2):
        apply(params, fw.normal(0, 4, 3))
        restore()
        assert_same(module_state(model), before)
        assert (model._calls.item(), model.ready, hasattr(model, "_late")) == (0, False, False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("gather", ["step", "layer"])
def test_apply_may_call_another_method(fw, gather):
    class Autoencoder(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(fw, 3, 4, 2), mlp(fw, 2, 4, 3)

        def encode(self, x):
            return self.encoder(x)

        def decode(self, z):
            return self.decoder(z)

    model, x = Autoencoder(), fw.normal(0, 5, 3)
    expected = module_value_and_grad(Autoencoder(), lambda m: (m.decode(m.encode(x)) * x).mean())
    encode, params = px.functional(model, method="encode")
    decode, _ = px.functional(model, method="decode")
    gradient = px.value_and_grad(lambda p, x: (decode(p, encode(p, x)) * x).mean())
    assert_close(px.gather(px.shard(gradient, gather=gather)(params, x)), expected)
    with pytest.raises(px.PxmapError, match="Autoencoder has no method 'encod'"):
        px.functional(model, method="encod")
