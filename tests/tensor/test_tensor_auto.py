"""The plan "auto" on unedited models, against their gradient on one device, on padded rows."""

import copy
import functools

import pytest
import torch
from families import MLX_LM, mlx_lm_model, transformers_model
from frameworks import assert_close
from models import module_value_and_grad
from optional import mlx, mx

import pxmap as px

# 2 and 3 ranks divide all of these.
SIZES = {"hidden_size": 24, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 24, "moe_intermediate_size": 24}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "num_key_value_heads": 12, "first_k_dense_replace": 0, "n_group": 1}
LATENT |= {"topk_group": 1, "n_routed_experts": 4}
ALL_HEADS = {"hidden_size": 48, "num_key_value_heads": 12}
TRANSFORMERS = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"], {}),
    **dict.fromkeys(["phi3", "granite", "cohere", "starcoder2", "olmo2", "smollm3"], {}),
    "gpt2": {"n_inner": 13, "head_dim": None, "num_key_value_heads": None},
    "gpt_neox": ALL_HEADS | {"rotary_pct": 0.5},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS | LATENT,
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
    small = ("wpe", "mlp.gate.", "_a_proj")  # positions, routers, and latent attention's first step
    assert [name for name in whole_matrices(grads) if not any(x in name for x in small)] == []
    assert [role for role in roles.values() if "gathered" in role] == []


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", [*MLX_LM])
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

        layers = r".*_proj|lm_head" + "" if dora else r".*_proj|.*embed_tokens"
        options = {"use_dora": dora, "lora_bias": False, "lora_dropout": dropout}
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
    from frameworks import FRAMEWORKS

    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    _, roles = check(*adapted(FRAMEWORKS["mlx"], dora, bits, **sizes))
    # 96 inputs are three groups of 32, which two ranks cannot share.
    assert (roles["o_proj"], roles["down_proj"]) == ("row_gather" if dora else "row", "row_gather")
    assert (roles["k_proj"], roles["embed_tokens"]) == ("column", "embedding")
