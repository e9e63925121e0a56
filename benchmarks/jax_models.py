"""The workloads' models on JAX, as functions of the torch models' weights."""

import jax
import jax.numpy as jnp
import optax


def _linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _norm(params, name, x):
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * params[f"{name}.weight"] + params[f"{name}.bias"]


def _block(params, name, x, heads):
    h = _norm(params, f"{name}.norm1", x)
    q, k, v = (_linear(params, f"{name}.{n}", h).reshape(*x.shape[:2], heads, -1) for n in "qkv")
    h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x = x + _linear(params, f"{name}.proj", h.reshape(x.shape))
    h = _linear(params, f"{name}.up", _norm(params, f"{name}.norm2", x))
    return x + _linear(params, f"{name}.down", jax.nn.gelu(h, approximate=False))


def weights(model):
    """A torch model's weights, with its matrices laid out as JAX's libraries lay them out."""
    found = {name: p.detach().numpy() for name, p in model.named_parameters()}
    embeddings = ("token.weight", "position.weight")
    return {name: w if name.endswith(embeddings) else w.T for name, w in found.items()}


def loss(workload, params, batch):
    x, depth = batch["x"], workload.depth
    if workload.name == "gpt":
        x = params["layers.0.token.weight"][x] + params["layers.0.position.weight"]
        for i in range(1, depth + 1):
            x = _block(params, f"layers.{i}", x, workload.heads)
        x = _linear(params, f"layers.{depth + 1}.1", _norm(params, f"layers.{depth + 1}.0", x))
    else:
        activation = {"wide": jax.nn.relu, "deep": jnp.tanh}[workload.name]
        for i in range(depth):
            x = activation(_linear(params, f"layers.{i}.0", x))
        x = _linear(params, f"layers.{depth}", x)
    return optax.softmax_cross_entropy_with_integer_labels(x, batch["y"]).mean()
