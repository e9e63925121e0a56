"""The GPT of `train_gpt.py` in PyTorch. `gpt_mlx.py` has the same names."""

import torch
from torch import nn
from torch.nn import functional as F

seed = torch.manual_seed
array = torch.from_numpy
AdamW = torch.optim.AdamW
ADAMW_OPTIONS = {"fused": True}


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Embedding(nn.Module):
    def __init__(self, width, context):
        super().__init__()
        self.byte = nn.Embedding(256, width)
        self.position = nn.Embedding(context, width)
        for table in (self.byte, self.position):
            nn.init.normal_(table.weight, std=width**-0.5)  # as MLX does

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.byte(tokens) + self.position(positions)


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

    def forward(self, x):
        rows, length, _ = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(rows, length, 3, self.num_heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.proj(heads.transpose(1, 2).reshape(rows, length, -1)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.logits = nn.Linear(width, 256)

    def forward(self, x):
        return self.logits(self.norm(x))


class GPT(nn.Module):
    def __init__(self, *, width, depth, num_heads, context, dropout):
        super().__init__()
        self.embedding = Embedding(width, context)
        self.blocks = nn.ModuleList(Block(width, num_heads, dropout) for _ in range(depth))
        self.head = Head(width)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
