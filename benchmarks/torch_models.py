"""The workloads' models on torch."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.workloads import CLASSES


class Model(nn.Module):
    """`layers` in order; a pipeline or a per-layer sharding can cut between any two."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Embed(nn.Module):
    def __init__(self, width, tokens):
        super().__init__()
        self.token = nn.Embedding(CLASSES, width)
        self.position = nn.Embedding(tokens, width)

    def forward(self, x):
        return self.token(x) + self.position(torch.arange(x.shape[1], device=x.device))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_width = width // heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        # The head count is inferred, so that splitting q, k and v by column needs no other change.
        q, k, v = (
            linear(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for linear in (self.q, self.k, self.v)
        )
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(h.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def build(workload):
    """A fresh model, with the same weights on every call and every rank."""
    torch.manual_seed(0)
    model = Model(_layers(workload))
    return model if workload.device == "cpu" else model.to(workload.device)  # it may be on "meta"


def _layers(workload):
    width, depth = workload.width, workload.depth
    if workload.name == "gpt":
        body = [
            Embed(width, workload.tokens),
            *(Block(width, workload.heads) for _ in range(depth)),
        ]
        return [*body, nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CLASSES))]
    activation = {"wide": nn.ReLU, "deep": nn.Tanh}[workload.name]
    body = [nn.Sequential(nn.Linear(width, width), activation()) for _ in range(depth)]
    return [*body, nn.Linear(width, CLASSES)]


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())
