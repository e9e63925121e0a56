"""The GPT of `train_gpt.py` in MLX. `gpt_torch.py` has the same names."""

import mlx.core as mx
from mlx import nn, optimizers

seed = mx.random.seed
array = mx.array
AdamW = optimizers.AdamW
ADAMW_OPTIONS = {"bias_correction": True}  # as torch does


def cross_entropy(logits, targets):
    return nn.losses.cross_entropy(logits, targets, reduction="mean")


class Embedding(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.byte = nn.Embedding(256, width)
        self.position = nn.Embedding(context, width)

    def __call__(self, tokens):
        return self.byte(tokens) + self.position(mx.arange(tokens.shape[1]))


class Block(nn.Module):
    def __init__(self, width, num_heads, dropout):
        super().__init__()
        self.num_heads = num_heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def __call__(self, x):
        rows, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(rows, length, 3, self.num_heads, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        heads = mx.fast.scaled_dot_product_attention(
            q, k, v, scale=q.shape[-1] ** -0.5, mask="causal"
        )
        x = x + self.dropout(self.proj(heads.swapaxes(1, 2).reshape(rows, length, -1)))
        return x + self.dropout(self.down(nn.gelu(self.up(self.mlp_norm(x)))))


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, 256)

    def __call__(self, x):
        return self.logits(self.norm(x))


class GPT(nn.Module):
    def __init__(self, *, width, depth, num_heads, context, dropout):
        super().__init__()
        self.embedding = Embedding(width, context)
        self.blocks = [Block(width, num_heads, dropout) for _ in range(depth)]
        self.head = Head(width)

    def __call__(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
