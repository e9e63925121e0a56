"""Unedited models under `context_parallel`, against one device, on ragged rows."""

import copy
import functools

import pytest
import torch
from families import VOCABULARY, transformers_model
from frameworks import assert_close
from models import module_value_and_grad
from optional import mx
from test_tensor_auto import mlx_model, own_loss, torch_model

import pxmap as px

LENGTHS = [19, 7, 2, 12]  # neither 4 nor 6 runs divide the longest
DEEP = {"num_hidden_layers": 2}
TRANSFORMERS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen3": {},
    "gemma2": {"sliding_window": 5},  # its capped scores need the eager function
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_oss": {"sliding_window": 5},
    "deepseek_v3": {},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 1.0},
}
MLX_LM = {
    "llama": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "mixtral": {},
}


def text(left=False):
    torch.manual_seed(1)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def build(fw, family="llama", **changes):
    if fw == "torch":
        return torch_model(family, **DEEP | changes)[0], text()
    model, _ = mlx_model(family, **DEEP | changes)
    tokens = mx.random.randint(3, VOCABULARY, (len(LENGTHS), max(LENGTHS) + 1))
    return model, (tokens, mx.array([[0, n] for n in LENGTHS]))


def plan(step):
    """What became of the blocks."""
    [hook] = step.hooks.values()
    return [row.positions for rows in hook.tables().values() for row in rows]


def check(model, batch, loss=own_loss, tolerance=1e-4):
    value, grads = module_value_and_grad(model, lambda m: loss(m, batch))
    apply, params = px.functional(model)
    grads = {k: params[k] * 0 if x is None else x for k, x in grads.items()}
    step = px.context_parallel(px.value_and_grad(lambda p, x: loss(functools.partial(apply, p), x)))
    for _ in range(2):  # the first call probes the blocks
        assert_close(step(params, batch), (value, grads), tolerance)
    return plan(step)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    assert check(*build("torch", family, **TRANSFORMERS[family])) == ["its share"]


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    assert check(*build("mlx", family, **MLX_LM[family])) == ["its share"]


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("family", ["opt", "bert", "roberta", "bart", "t5"])
def test_models_that_count_positions_from_their_padding_or_see_both_ways(family):
    model, _ = transformers_model(family)
    check(model.eval(), text(left=True))


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("rows", ["unpadded", "packed"])
def test_rows_without_a_mask(rows):
    model, batch = build("torch")
    batch = dict.fromkeys(["input_ids", "labels"], batch["input_ids"][:1])
    if rows == "packed":
        batch |= {"position_ids": torch.tensor([[*range(8), *range(11)]]), "use_cache": False}
    assert check(model, batch) == ["its share"]


@pytest.mark.ranks(2, timeout=180)
def test_a_loss_of_whole_rows_and_of_hidden_states():
    def loss(call, batch):
        out = call(input_ids=batch["input_ids"], output_hidden_states=True)
        scores = out.logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])
        return scores.sum((1, 2)).div(50).sigmoid().mean() + out.hidden_states[1].cumsum(1).std()

    assert check(*build("torch"), loss) == ["its share"]


@pytest.mark.ranks(2, timeout=180)
def test_checkpointed_blocks_on_two_lengths(fw):
    from mlx_lm.tuner.trainer import grad_checkpoint

    model, batch = build(fw.name)
    if fw.name == "torch":
        model.train().gradient_checkpointing_enable()
    else:  # it changes the class
        for layer in model.layers:
            layer.__class__ = type("Block", (type(layer),), {})
            grad_checkpoint(layer)

    def loss(call, batch):
        shorter = px.tree.map(lambda x: x[:, :-1] if x.shape[1] > 2 else x, batch)
        return own_loss(call, batch) + own_loss(call, shorter)

    assert check(model, batch, loss) == ["its share"]


@pytest.mark.ranks(2, timeout=180)
def test_blocks_that_mix_or_count_positions_run_whole():
    convolution = build("torch", "lfm2", layer_types=["conv", "full_attention"], head_dim=None)
    assert sorted(check(*convolution)) == [
        "all, except in attention: it mixes or counts positions",
        "its share",
    ]
    # Its queries are scaled by their position, but only from the 17th on.
    options = {"no_rope_layers": [0, 0], "floor_scale": 17, "attn_scale": 0.5, "moe_layers": []}
    [found] = check(*build("torch", "llama4_text", intermediate_size_mlp=8, **options))
    assert "counts positions before its attention" in found


@pytest.mark.ranks(2, timeout=180)
def test_a_model_with_no_attention_is_refused():
    import transformers

    config = transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=2)
    torch.manual_seed(0)
    with pytest.raises(px.PxmapError, match=r'nothing to split: "backbone.layers.0" stays whole'):
        check(transformers.MambaForCausalLM(config), text())


@pytest.mark.ranks(2, timeout=180)
def test_a_cache_is_whole_or_an_error():
    model, batch = build("torch")
    ids, (apply, params) = batch["input_ids"], px.functional(copy.deepcopy(model))

    def two_calls(call, **options):
        cache = call(input_ids=ids[:, :9], **options).cache
        return call(input_ids=ids[:, 9:], cache=cache).logits.square().mean()

    expected = module_value_and_grad(model, two_calls)
    step = px.context_parallel(
        px.value_and_grad(lambda p, **kw: two_calls(functools.partial(apply, p), **kw))
    )
    assert_close(step(params, use_cache=True), expected, 1e-4)
    with pytest.raises(px.PxmapError, match="pass use_cache=True"):
        step(params)
    with pytest.raises(px.PxmapError, match="output_attentions needs"):
        step(params, output_attentions=True)


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("remat", [False, True])
def test_only_keys_and_values_travel_between_blocks(remat):
    def gathers(depth):
        model, batch = build("torch", num_hidden_layers=depth)
        apply, params = px.functional(model)
        step = px.context_parallel(px.grad(lambda p, batch: apply(p, **batch).loss))
        with px.Mesh(dp=1, cp=2):
            rows = px.explain(px.shard(step, remat=remat), params, batch).traffic
        return sum(row.calls for row in rows if row.operation == "context_parallel")

    assert gathers(3) - gathers(2) == 1 + remat


@pytest.mark.ranks(2, timeout=180)
def test_lora_in_bfloat16_with_dropout():
    import peft

    model, batch = build("torch", attention_dropout=0.1)
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, r=2)
    model = peft.get_peft_model(model.bfloat16(), config)
    assert check(copy.deepcopy(model).eval(), batch, tolerance=3e-2) == ["its share"]
    apply, params = px.functional(model.train())
    step = px.context_parallel(px.value_and_grad(lambda p, batch: apply(p, **batch).loss))
    assert step(params, batch)[0] != step(params, batch)[0]
    assert plan(step) == ["its share"]
