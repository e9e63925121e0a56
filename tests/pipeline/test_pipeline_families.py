"""Unedited models under `pipeline(f)`, on padded rows, against their gradient on one device."""

import functools

import pytest
import torch
from families import MLX_LM, TRANSFORMERS, mlx_lm_model, transformers_model
from frameworks import assert_close
from models import module_value_and_grad
from optional import mx
from stacks import stages

import pxmap as px
from pxmap.backends.unread import is_unread

#: What gives a family three blocks, or two on each side, unless it is `num_hidden_layers`.
DEEPER = {
    "t5": {"num_layers": 2},
    "bart": {"encoder_layers": 2, "decoder_layers": 2},
    "whisper": {"encoder_layers": 2, "decoder_layers": 2},
    "resnet": {"depths": [4]},
    "convnext": {"depths": [4]},
}


def deep_model(family, **changes):
    return transformers_model(family, **DEEPER.get(family, {"num_hidden_layers": 3}) | changes)


def on_one_device(model, loss):
    value, grads = module_value_and_grad(model, loss)
    named = model.named_parameters()
    return value, {
        k: torch.zeros_like(x) if grads[k] is None else grads[k]
        for k, x in named
        if x.requires_grad
    }


def share_held(grads):
    sizes = [(x.local if isinstance(x, px.Sharded) else x, x) for x in grads.values()]
    return sum(0 not in part.shape for part, _ in sizes) / len(sizes)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    model, batch = deep_model(family)
    expected = on_one_device(model.eval(), lambda m: m(**batch).loss)
    apply, params = px.functional(model)

    @px.pipeline(microbatches=3)
    def step(params, batch):
        return px.value_and_grad(lambda p: apply(p, **batch).loss)(params)

    with stages():
        found = step(params, batch)
        assert 0 < share_held(found[1]) < 0.8
        assert_close(px.gather(found), expected, 2e-5)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    from mlx_lm.tuner.trainer import default_loss

    model, batch = mlx_lm_model(family, num_hidden_layers=3)
    expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])
    apply, params = px.functional(model)

    def loss(params, batch):
        return px.Mean(*default_loss(functools.partial(apply, params), *batch))

    with stages():
        found = px.pipeline(px.value_and_grad(loss), microbatches=3)(params, batch)
        assert 0 < share_held(found[1]) < 0.8
        assert_close(px.gather(found), expected)


def gradient_of(apply, **options):
    return px.value_and_grad(lambda params, batch: apply(params, **batch, **options).loss)


def with_lora(model):
    import peft

    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))


@pytest.mark.ranks(2, 3, timeout=180)
def test_lora_reads_only_its_stages_frozen_weights(tmp_path):
    model, batch = deep_model("llama", tie_word_embeddings=True)
    with stages() as mesh:
        px.save_pretrained(tmp_path / "llama", model, px.functional(model)[1])
        expected = on_one_device(with_lora(model), lambda m: m(**batch).loss)
        apply, params = px.functional(model := with_lora(px.load_pretrained(tmp_path / "llama")))
        plan = px.plan(lambda p, batch: apply(p, **batch).loss, params, batch)
        assert not any(x.local.numel() for x in apply.frozen.values.values())
        step = px.pipeline(gradient_of(apply), microbatches=2, split=plan.split)
        assert_close(px.gather(step(params, batch)), expected)
        held = [name for name, x in apply.frozen.values.items() if x.local.numel()]
        first = sum(plan.split[: mesh.rank])
        blocks = {int(name.split(".")[4]) for name in held if ".layers." in name}
        assert blocks == set(range(first, first + plan.split[mesh.rank]))
        assert any("embed" in name for name in held) == (mesh.rank == 0)
        assert all(is_unread(x) for x in model.parameters() if not x.requires_grad)


@pytest.mark.ranks(2, timeout=180)
def test_mlx_lm_with_4_bit_lora():
    from mlx import nn
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 3}
    model, batch = mlx_lm_model("llama", **sizes)
    nn.quantize(model, 32)
    linear_to_lora_layers(model.freeze(), 3, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])
    apply, params, frozen = px.functional(model, frozen=True)

    def loss(params, frozen, batch):
        return px.Mean(*default_loss(functools.partial(apply, params | frozen), *batch))

    with stages():
        step = px.pipeline(px.value_and_grad(loss), microbatches=2)
        assert_close(px.gather(step(params, step.place(frozen), batch)), expected)


@pytest.mark.ranks(2, timeout=180)
def test_hidden_states_checkpointing_dropout_and_evaluation():
    model, batch = deep_model("gpt2")

    def loss(model, batch):
        output = model(**batch, output_hidden_states=True, use_cache=False)
        return output.loss + output.hidden_states[1].square().mean()

    expected = on_one_device(model.eval(), lambda m: loss(m, batch))
    own_loss = model(**batch).loss.detach()
    model.gradient_checkpointing_enable()
    apply, params = px.functional(model)
    gradient = px.value_and_grad(lambda p, batch: loss(functools.partial(apply, p), batch))
    with stages():
        step = px.pipeline(gradient, microbatches=2)
        assert_close(px.gather(step(params, batch)), expected)
        assert_close(px.pipeline(apply, microbatches=2)(params, **batch).loss, own_loss)
        evaluate = px.pipeline(lambda p, batch: apply(p, **batch).loss, microbatches=3)
        assert_close(evaluate(params, batch), own_loss)
        model.train()
        losses = [float(step(params, batch)[0]) for _ in range(2)]
        assert losses[0] != losses[1]
        assert losses == pytest.approx([float(expected[0])] * 2, rel=0.1)
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0
        assert_close(px.gather(step(params, batch)), expected)


@pytest.mark.ranks(3, timeout=180)
def test_layers_that_are_dropped_at_random():
    model, batch = deep_model("bart", encoder_layerdrop=0.5, decoder_layerdrop=0.5)
    apply, params = px.functional(model.train())
    with stages():
        step = px.pipeline(gradient_of(apply), microbatches=3)
        assert all(px.all_finite(step(params, batch)) for _ in range(4))


@pytest.mark.ranks(2, timeout=180)
def test_router_logits_are_refused():
    model, batch = deep_model("mixtral", output_router_logits=True)
    apply, params = px.functional(model)
    with stages(), pytest.raises(px.PxmapError, match="output_router_logits"):
        px.pipeline(gradient_of(apply), microbatches=1)(params, batch)


@pytest.mark.ranks(3, timeout=180)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_cache_of_keys_and_values(family):
    model, batch = deep_model(family, sliding_window=3 if family == "gemma2" else None)
    ids, (apply, params) = batch["input_ids"][:2], px.functional(model.eval())
    expected = model(ids).logits.detach()
    with stages(), torch.no_grad():
        forward = px.pipeline(apply, microbatches=1)
        output = forward(params := forward.place(params), ids[:, :4], use_cache=True)
        logits, name = [output.logits], list(output)[-1]
        for i in range(4, 8):
            logits.append(forward(params, ids[:, i : i + 1], **{name: output[name]}).logits)
    assert_close(torch.cat(logits, 1), expected)


@pytest.mark.ranks(3, timeout=180)
def test_a_cache_of_mlx_lm():
    from mlx_lm.models.cache import make_prompt_cache

    model, (ids, _) = mlx_lm_model("llama", num_hidden_layers=3)
    expected, cache, (apply, params) = model(ids), make_prompt_cache(model), px.functional(model)
    with stages():
        forward = px.pipeline(apply, microbatches=1)
        params = forward.place(params)
        logits = [forward(params, x, cache=cache) for x in mx.split(ids, [4, 5, 8], 1)]
    assert_close(mx.concatenate(logits, 1), expected)


@pytest.mark.ranks(2, timeout=180)
def test_the_plan_counts_the_embedding_and_the_head():
    model, batch = deep_model("llama", num_hidden_layers=6, vocab_size=1000)
    mlx_model, (ids, _) = mlx_lm_model("llama", num_hidden_layers=6, vocab_size=1000)
    for module, given in (model, batch["input_ids"]), (mlx_model, ids):
        plan = px.plan(*px.functional(module), given, mesh=stages())
        assert plan.split == (5, 1)
        assert min(plan.layers[0].parameters, plan.stages[1].parameters) > 1000 * 16 * 4


@pytest.mark.slow
@pytest.mark.ranks(8, timeout=240)
def test_with_shard_and_tensor_parallel(fw):
    if fw.name == "torch":
        model, batch = deep_model("llama", num_key_value_heads=2, tie_word_embeddings=True)
        expected = on_one_device(model, lambda m: m(**batch).loss)

        def loss(p, batch):
            return apply(p, **batch).loss
    else:
        from mlx_lm.tuner.trainer import default_loss

        model, batch = mlx_lm_model("llama", num_hidden_layers=3, num_key_value_heads=2)
        expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])

        def loss(p, batch):
            return px.Mean(*default_loss(functools.partial(apply, p), *batch))

    apply, params = px.functional(model)
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.0}, momentum=0.9)
    with px.Mesh(dp=2, tp=2, pp=2, config=px.Config(timeout=200)):

        @px.shard(axis="dp", gather="layer")
        @px.tensor_parallel(plan="auto", axis="tp")
        @px.pipeline(axis="pp", microbatches=2)
        def step(params, state, batch):
            value, grads = px.value_and_grad(lambda p: loss(p, batch))(params)
            return *opt.update(params, grads, state), (value, grads)

        state = opt.init(params)
        for _ in range(2):
            params, state, found = step(params, state, batch)
            assert_close(px.gather(found), expected, 2e-5)
        cuts = params["model.layers.0.mlp.up_proj.weight"]._layout.splits
        assert [cut.kind for cut in cuts] == ["stage", "dim", "flat"]
