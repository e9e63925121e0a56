"""The workloads' models on MLX, layer for layer as on torch."""

import mlx.core as mx
from mlx import nn

from benchmarks.workloads import CLASSES


class Embed(nn.Module):
    def __init__(self, width, tokens):
        super().__init__()
        self.token = nn.Embedding(CLASSES, width)
        self.position = nn.Embedding(tokens, width)

    def __call__(self, x):
        return self.token(x) + self.position(mx.arange(x.shape[1]))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_width = width // heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        h = self.norm1(x)
        # The head count is inferred, so that splitting q, k and v by column needs no other change.
        q, k, v = (
            mx.unflatten(linear(h), -1, (-1, self.head_width)).swapaxes(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        h = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=self.head_width**-0.5, mask="causal"
        )
        x = x + self.proj(h.swapaxes(1, 2).flatten(2))
        return x + self.down(nn.gelu(self.up(self.norm2(x))))


def build(workload, *, lazy=False):
    """A fresh model with a `layers` list, and the same weights on every call and every rank."""
    mx.random.seed(0)
    width, depth = workload.width, workload.depth
    if workload.name == "gpt":
        body = [
            Embed(width, workload.tokens),
            *(Block(width, workload.heads) for _ in range(depth)),
        ]
        head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))
    else:
        activation = {"wide": nn.ReLU, "deep": nn.Tanh}[workload.name]
        body = [nn.Sequential(nn.Linear(width, width), activation()) for _ in range(depth)]
        head = nn.Linear(width, CLASSES)
    model = nn.Sequential(*body, head)
    if not lazy:
        mx.eval(model.parameters())
    return model


def cross_entropy(logits, labels):
    return nn.losses.cross_entropy(logits, labels, reduction="mean")
