"""Models with plans for tensor parallelism, and what they compute on one device."""

import functools

import models
import numpy as np
import torch

import pxmap as px

LLAMA = {
    "**.q_proj": "column",
    "**.k_proj": "column",
    "**.v_proj": "column",
    "**.o_proj": "row",
    "**.gate_proj": "colwise",
    "**.up_proj": "colwise",
    "**.down_proj": "rowwise",
    "model.embed_tokens": "embedding",
}
MLX_HEADS = {"**.self_attn.n_heads": "divide", "**.self_attn.n_kv_heads": "divide"}
GPT2 = {
    "**.attn.c_attn": "column:3",
    "**.attn.split_size": "divide",
    "**.c_proj": "row",
    "**.c_fc": "column",
    "transformer.wte": "embedding",
}
BY_HAND = {"blocks.*.qkv": "column:3", "blocks.*.out": "row", "head": "column_gather"}


def llama(fw, ranks=2, **changes):
    """The widths of the MLP and the vocabulary divide by no number of ranks."""
    sizes = {
        "num_attention_heads": 2 * ranks,
        "num_key_value_heads": ranks,
        "hidden_size": 8 * ranks,
    }
    module = models.llama(fw, intermediate_size=13, vocab_size=37, **(sizes | changes))
    return module, LLAMA | (MLX_HEADS if fw.name == "mlx" else {})


def gpt2(ranks=2, dropout=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], dropout)
    sizes = {"vocab_size": 37, "n_positions": 8, "n_embd": 8 * ranks, "n_head": 2 * ranks}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_inner=13, **sizes, **rates, **ids)), GPT2


def mlp(fw, hidden=7):
    layers = "layers." if fw.name == "mlx" else ""
    return models.mlp(fw, 5, hidden, 3), {layers + "0": "column", layers + "2": "row"}


def module_of(fw, call, **layers):
    """A module of these layers, that computes `call(module, *args)`."""
    name = "forward" if fw.name == "torch" else "__call__"
    module = type("Model", (fw.nn.Module,), {name: call})()
    for key, layer in layers.items():
        setattr(module, key, layer)
    return module


def token_loss(fw, apply):
    return lambda params, tokens: models.next_token_loss(
        fw, functools.partial(apply, params), tokens
    )


def square_loss(apply):
    return lambda params, x: (apply(params, x) ** 2).mean()


def train_step(loss_fn, opt):
    def step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, px.clip_by_global_norm(grads, 0.5), state), loss

    return step


def by_hand(fw, heads=None, between=lambda x: x):
    """Attention through `px.linear`, with 12 heads of width 2: its loss, parameters and batch."""
    seeds = iter(range(100))

    def layer(outputs, inputs):
        weight = fw.normal(next(seeds), outputs, inputs) / np.sqrt(inputs).item()
        return {"w": weight, "b": fw.normal(next(seeds), outputs)}

    def loss(params, x):
        for block in params["blocks"]:
            qkv = px.linear(x, block["qkv"]["w"], block["qkv"]["b"])
            qkv = qkv.reshape(*x.shape[:2], 3, heads() if heads else qkv.shape[-1] // 6, -1)
            q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
            mixed = between(fw.xp.softmax(q @ k.swapaxes(2, 3), -1)) @ v
            mixed = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)
            x = x + px.linear(mixed, block["out"]["w"], block["out"]["b"])
        return (px.linear(x, params["head"]["w"], params["head"]["b"]) ** 2).mean()

    blocks = [{"qkv": layer(72, 6), "out": layer(6, 24)} for _ in range(2)]
    return loss, {"blocks": blocks, "head": layer(5, 6)}, fw.normal(100, 3, 4, 6)
