"""The plan "auto" on unedited models, against their gradient on one device, on padded rows."""

import functools
import gc
import itertools

import numpy as np
import pytest
import tensor_models as tm
import torch
from families import MLX_LM, mlx_lm_model, transformers_model
from frameworks import FRAMEWORKS, assert_close, to_numpy
from models import module_value_and_grad
from optional import mlx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
F = torch.nn.functional

# 2 and 3 ranks divide all of these.
SIZES = {"hidden_size": 24, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 16, "moe_intermediate_size": 16}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "num_key_value_heads": 12, "first_k_dense_replace": 0, "n_group": 1}
LATENT |= {"topk_group": 1, "n_routed_experts": 4}
ALL_HEADS = {"hidden_size": 48, "num_key_value_heads": 12}
PLAIN = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3 granite cohere starcoder2 olmo2"
TRANSFORMERS = {
    **{family: {} for family in PLAIN.split()},
    "gpt2": {"n_inner": 13, "head_dim": None, "num_key_value_heads": None},
    "gpt_neox": ALL_HEADS | {"rotary_pct": 0.5},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS | LATENT,
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "intermediate_size": 12},
}


def torch_model(family, **changes):
    import transformers

    small, batch = transformers_model("llama")
    names = "vocab_size", "num_hidden_layers", "pad_token_id", "bos_token_id", "eos_token_id"
    options = {name: getattr(small.config, name) for name in names} | {"intermediate_size": 13}
    options |= SIZES | TRANSFORMERS.get(family, {}) | changes | {"initializer_range": 0.2}
    options = {name: x for name, x in options.items() if x is not None}
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval(), batch


def mlx_model(family, **changes):
    return mlx_lm_model(family, **SIZES | {"intermediate_size": 13} | changes)


def build(fw, family="llama", **changes):
    return (torch_model if fw.name == "torch" else mlx_model)(family, **changes)


def own_loss(call, batch):
    if isinstance(batch, dict):
        return call(**batch).loss
    from mlx_lm.tuner.trainer import default_loss

    return default_loss(call, *batch)[0]


def check(model, batch, plan="auto", tolerance=1e-4):
    """Compare with one device. Return the gradients, and the plan's roles and notes by layer."""
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    apply, params = px.functional(model)
    loss = px.value_and_grad(lambda p, batch: own_loss(functools.partial(apply, p), batch))
    step = px.tensor_parallel(loss, plan)
    found = step(params, batch)
    assert_close(px.gather(found), expected, tolerance)
    [rows] = next(iter(step.setups.values())).hook.tables().values()
    return found[1], {
        row.layers.rpartition(".")[2]: f"{row.role} {row.note}".strip() for row in rows
    }


def whole_matrices(grads):
    return [name for name, x in grads.items() if x.ndim > 1 and not isinstance(x, px.Sharded)]


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    grads, roles = check(*torch_model(family))
    # Positions, routers, a bias for each expert, and latent attention's first step.
    small = ("wpe", "mlp.gate.", "router", "down_proj_bias", "_a_proj")
    assert [name for name in whole_matrices(grads) if not any(x in name for x in small)] == []
    # The check finds that gpt_oss has a whole weight with an entry for each head.
    assert any("gathered" in role for role in roles.values()) == (family == "gpt_oss")


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    sizes = {"hidden_size": 48} if family in ("qwen2", "phi3", "mixtral") else {}
    grads, roles = check(*mlx_model(family, **sizes))
    assert [name for name in whole_matrices(grads) if ".gate." not in name] == []
    assert [role for role in roles.values() if "gathered" in role] == []


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("family", ["qwen3", "phi3"])
@pytest.mark.parametrize(("heads", "kv"), [(9, 3), (4, 1)])
def test_heads_that_the_ranks_do_not_divide(fw, family, heads, kv):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv, "hidden_size": 4 * heads}
    grads, roles = check(*build(fw, family, **sizes))
    assert whole_matrices(grads) == []
    if family == "qwen3":
        assert ("several ranks" if kv == 1 else "gathered") in roles["k_proj"]
        assert (roles["q_proj"] == "column") == (kv == 1)


def adapted(fw, dora, bits=None, dropout=0.0, **changes):
    """A model whose adapters do not start at zero, with biases in all of its layers."""
    sizes = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": not dora}
    model, batch = build(fw, **sizes | changes)
    if fw.name == "torch":
        import peft

        layers = r".*_proj|lm_head" if dora else r".*_proj|.*embed_tokens"
        options = {"use_dora": dora, "lora_dropout": dropout}
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=layers, **options))
        for name, x in model.named_parameters():
            x.requires_grad |= name.endswith("bias")
    else:
        from mlx_lm.tuner.utils import linear_to_lora_layers

        if bits:
            mlx.nn.quantize(model, 32, bits)
        model.freeze()
        linear_to_lora_layers(model, 1, {"rank": 2, "scale": 2.0, "dropout": dropout}, dora)
        model.unfreeze(keys="bias")
    params = px.functional(model)[1].items()
    px.assign(model, {k: x + fw.normal(0, *x.shape) / 8 for k, x in params})
    return model, batch


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("dora", [False, True])
def test_lora_and_dora(fw, dora):
    grads, roles = check(*adapted(fw, dora))
    assert (roles["q_proj"], roles["o_proj"]) == ("column", "row_gather" if dora else "row")
    assert all(isinstance(x, px.Sharded) for k, x in grads.items() if "q_proj.lora_b" in k.lower())


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize(("dora", "bits"), [(False, 4), (True, 4), (False, 3)])
def test_quantized_lora(dora, bits):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    _, roles = check(*adapted(MLX, dora, bits, **sizes))
    # 96 inputs are three groups of 32, which two ranks cannot share.
    assert (roles["o_proj"], roles["down_proj"]) == ("row_gather" if dora else "row", "row_gather")
    assert (roles["k_proj"], roles["embed_tokens"]) == ("column", "embedding")


@pytest.mark.ranks(2, timeout=180)
def test_adapters_under_a_written_plan(fw):
    model, batch = adapted(fw, dora=False)
    _, roles = check(
        model,
        batch,
        {k: x for k, x in tm.LLAMA.items() if "embed" not in k}
        | (tm.MLX_HEADS if fw is MLX else {}),
    )
    assert (roles["up_proj"], roles["down_proj"]) == ("column", "row")


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("role", ["column", "row"])
def test_an_adapters_dropout_has_one_mask_for_the_whole_input(fw, role):
    """The layer gives back its input times the mask, twice over."""
    fw.seed(0)
    eye = fw.array(np.eye(32, dtype=np.float32))
    layers = {"up": fw.nn.Linear(32, 32, bias=False), "down": fw.nn.Linear(32, 32, bias=False)}
    model = tm.module_of(fw, lambda m, x: m.down(m.up(x)), **layers)
    name, other = ("up", "down") if role == "column" else ("down", "up")
    twice = fw.xp.concatenate([eye[:16], eye[:16]]) if role == "column" else eye
    px.assign(model, {f"{name}.weight": 0 * eye, f"{other}.weight": eye})
    if fw is TORCH:
        import peft

        config = peft.LoraConfig(r=32, lora_alpha=32, target_modules=[name], lora_dropout=0.5)
        model = peft.inject_adapter_in_model(config, model)
        weights = {"lora_A.default.weight": eye, "lora_B.default.weight": twice}
    else:
        from mlx_lm.tuner.lora import LoRALinear

        model[name] = LoRALinear.from_base(model[name], r=32, dropout=0.5, scale=1.0)
        weights = {"lora_a": eye, "lora_b": twice.T}
    px.assign(model, {f"{name}.{key}": x for key, x in weights.items()})
    apply, params = px.functional(model)
    f = px.tensor_parallel(apply, {"up": "column", "down": "row"})
    first, second = (to_numpy(f(params, fw.xp.ones((4, 32)))) for _ in range(2))
    assert set(first.flat) == {0, 2}
    assert (first != second).any()
    # Each half comes from one rank: both saw one mask, or each drew its own half of it.
    assert (first[:, :16] == first[:, 16:]).all() == (role == "column")


@pytest.mark.ranks(2, timeout=180)
def test_logits_stay_split_through_a_models_own_loss():
    model, batch = torch_model("gemma2")  # which caps its logits
    apply, params = px.functional(model)
    with px.Mesh(tp=2) as mesh:
        step = px.tensor_parallel(px.grad(lambda p: apply(p, **batch).loss), "auto")
        params = step(params)
        mesh.stats(reset=True)
        step(params)
        sent = mesh.stats()["tp"]["gathering a split layer"]
    assert (sent["calls"], sent["bytes"]) == (1, 2 * 4 * batch["labels"].numel())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def changed_in_place(out, labels):
    rows = out.logits.view(-1, 40)
    out.logits[..., 3] = 0
    return F.cross_entropy(rows, labels.flatten())


@pytest.mark.ranks(3, timeout=180)
def test_a_caller_may_do_anything_with_split_logits():
    model, batch = torch_model("llama")
    labels, (apply, params) = batch.pop("labels"), px.functional(model)

    def entropy(out, **options):
        return F.cross_entropy(out.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)

    def loss(params, use):
        out = apply(params, **batch, labels=labels, use_cache=False)
        return use(out), out.logits

    step = px.value_and_grad(loss, has_aux=True)
    split = px.tensor_parallel(step, "auto")
    for use in [
        lambda out: out.loss + out.logits.logsumexp(-1).square().mean(),
        lambda out: out.logits.detach().argmax(-1).sum() * 0 + entropy(out),
        lambda out: entropy(out, reduction="none").square().mean(),
        lambda out: entropy(out, label_smoothing=0.1) + entropy(out, weight=torch.arange(40.0)),
        lambda out: Doubled.apply(out.logits).sin().mean(),
        lambda out: torch.cat([out.logits[..., :7], out.logits / 2], -1).square().mean(),
    ]:
        (value, logits), grads = split(params, use)
        assert type(logits) is torch.Tensor
        assert_close(((value, logits), px.gather(grads)), step(params, use), 1e-4)
    changed = px.grad(lambda p: changed_in_place(apply(p, **batch), labels))
    assert_close(px.gather(px.tensor_parallel(changed, "auto")(params)), changed(params), 1e-4)
    with pytest.raises(IndexError):
        px.tensor_parallel(lambda p: apply(p, **batch, labels=labels + 140).loss, "auto")(params)


@pytest.mark.ranks(4, timeout=180)
@pytest.mark.parametrize("outer", ["pmap", "by layer"])
def test_tokens_are_weighed_along_a_data_axis(fw, outer):
    model, batch = build(fw, "qwen3")
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    apply, params = px.functional(model)

    def loss(params, batch):
        if fw is TORCH:
            return apply(params, **batch).loss
        from mlx_lm.tuner.trainer import default_loss

        return px.Mean(*default_loss(functools.partial(apply, params), *batch))

    transform = px.pmap if outer == "pmap" else functools.partial(px.shard, gather="layer")
    with px.Mesh(dp=2, tp=2):
        step = transform(px.tensor_parallel(px.value_and_grad(loss), "auto"))
        assert_close(px.gather(step(params, batch)), expected, 1e-4)


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize(("kv", "prompt", "cached"), [(6, 5, 3), (3, 5, 3), (1, 5, 1), (6, 1, 6)])
def test_generating_with_a_cache(fw, kv, prompt, cached):
    model, _ = build(fw, num_key_value_heads=kv)
    tokens, (apply, params) = fw.array(np.arange(3, 17).reshape(2, 7)), px.functional(model)
    if fw is MLX:
        cache, expected = model.make_cache(), model(tokens)
    else:
        from transformers import DynamicCache

        cache, expected = DynamicCache(), model(tokens).logits

    def call(params, x):
        return apply(params, x, cache) if fw is MLX else apply(params, x, cache=cache).logits

    def decode(params):
        bounds = itertools.pairwise([0, *range(prompt, 8)])
        return fw.xp.concatenate([call(params, tokens[:, a:b]) for a, b in bounds], 1)

    with torch.no_grad():
        assert_close(px.tensor_parallel(decode, "auto")(params), expected, 1e-4)
    assert (cache[0] if fw is MLX else cache.layers[0]).keys.shape[1] == cached


@pytest.mark.ranks(2, timeout=180)
def test_a_wrapped_model_is_explained_saved_and_loaded(tmp_path):
    inner, batch = torch_model("phi3")
    head = torch.nn.Linear(40, 1)
    model = tm.module_of(TORCH, lambda m, x: m.head(m.lm(x).logits), lm=inner, head=head)
    apply, params = px.functional(model)
    f, x = px.grad(tm.square_loss(apply)), batch["input_ids"]
    with px.Mesh(tp=2):
        step = px.tensor_parallel(f, {"**": "auto", "**.mlp.*": "whole"})
        text = " ".join(str(px.explain(step, params, x)).split())
        assert "lm.model.layers.*.self_attn.qkv_proj 1 column:2,1,1" in text
        assert "mlp" not in text.partition("Tensor plan")[2]
        if px.axis_index("tp"):  # frees the copies, and must not bring this rank another check
            gc.collect()
        px.save(tmp_path / "grads", step(params, x))
        assert_close(px.load(tmp_path / "grads"), f(params, x), 1e-4)


@pytest.mark.ranks(2, timeout=180)
def test_a_model_that_cannot_be_split_is_refused_before_it_runs():
    import peft

    def refused(model, message):
        _apply, params = px.functional(model)
        with pytest.raises(px.PxmapError, match=message):
            px.tensor_parallel(lambda params: pytest.fail("it ran"), "auto")(params)

    refused(
        transformers_model("resnet")[0], r'nothing to split in ResNet.*Conv2d "resnet.*px\.shard'
    )
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    model = peft.get_peft_model(torch_model("llama")[0], config)
    refused(model, r'k_proj" is a peft.tuners.ia3.*layers.\*.self_attn.k_proj": "whole"')
