"""Losses as people write them, right and wrong, for both frameworks."""

import numpy as np
import torch
import torch.nn.functional as F

import pxmap as px

WIDTH, CLASSES, LENGTH = 6, 5, 4


def params_for(fw, seed=0, dtype=None):
    shapes = {"w": (WIDTH, 8), "b": (8,), "out": (8, CLASSES), "scale": ()}
    return {
        k: fw.normal(seed + n, *shape, dtype=dtype) * 0.5
        for n, (k, shape) in enumerate(shapes.items())
    }


def batch_for(fw, lengths, seed=0, dtype=None):
    """A row for each length, padded to LENGTH."""
    rng, rows = np.random.default_rng(seed), len(lengths)
    mask = np.arange(LENGTH) < np.array(lengths)[:, None]
    labels = rng.integers(CLASSES, size=(rows, LENGTH))
    return {
        "x": fw.array(rng.normal(size=(rows, LENGTH, WIDTH)), dtype),
        "mask": fw.array(mask),
        "y": fw.array(labels),
        "labels": fw.array(np.where(mask, labels, -100)),
    }


class Model:
    """A small network's outputs for a batch."""

    def __init__(self, fw, p, batch, dropout=0.0, autocast=False):
        self.fw, self.xp, self.p = fw, fw.xp, p
        self.mask, self.y, self.labels = batch["mask"], batch["y"], batch["labels"]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            self.hidden = fw.nn.Dropout(dropout)(fw.xp.tanh(batch["x"] @ p["w"] + p["b"]))
            self.logits = self.hidden @ p["out"]
            self.tokens = fw.cross_entropy(self.logits, self.y) * fw.xp.exp(p["scale"] / 4)
        self.rows = self.tokens.mean(1)
        self.flat = self.logits.reshape(-1, CLASSES)

    def decay(self):
        return sum(0.01 * (x * x).sum() for x in self.p.values())

    def ce(self, **options):
        return F.cross_entropy(self.flat, self.labels.flatten(), **options)

    def masked(self):
        return (self.tokens * self.mask).sum()

    def count(self):
        return self.mask.sum()

    def least_one(self):
        return self.xp.maximum(self.count(), self.fw.array(1))


def _in_batch_negatives(m):
    h = m.hidden.mean(1)
    return m.fw.cross_entropy(h @ h.T, m.xp.arange(len(h))).mean()


def _stacked_pairs(m):
    half = len(m.rows) // 2
    return m.xp.sigmoid(m.rows[:half] - m.rows[half : 2 * half]).mean()


def _whitened(m):
    reward = m.fw.array(np.array(m.y.tolist()) @ np.arange(1.0, LENGTH + 1) ** 1.5)
    advantage = (reward - reward.mean()) / (reward.std() + 1e-3)
    frozen = m.rows.detach() if m.fw.name == "torch" else m.xp.stop_gradient(m.rows)
    return (m.xp.exp(m.rows - frozen) * advantage).mean()


def _normalised(m):
    h = m.hidden.reshape(-1, 8)
    return (((h - h.mean(0)) / (h.std(0) + 0.1)) @ m.p["out"] + m.flat).square().mean()


def _added_in_place(m):
    loss = m.ce()
    loss += 0.3 * m.hidden.square().mean()
    return loss


def _running_total(m):
    loss = torch.zeros(1)
    loss += m.ce()
    return loss.sum()


def _skipping_empty_parts(m):
    return m.ce() if m.mask.any() else 0 * m.logits.sum()


#: Means over rows, which must never be refused.
OVER_ROWS = {
    "mean": lambda m: m.tokens.mean(),
    "mean of rows": lambda m: m.rows.mean(),
    "with decay": lambda m: m.tokens.mean() + m.decay(),
    "with a mean decay": lambda m: m.tokens.mean() + 0.1 * m.p["w"].square().mean(),
    "sum over len": lambda m: m.rows.sum() / len(m.rows),
    "halved": lambda m: 0.5 * m.tokens.sum() / len(m.rows) / 2,
    "columns first": lambda m: m.tokens.mean(0).sum() / 3,
    "mean of means": lambda m: m.tokens.mean(0).mean(),
    "two means": lambda m: m.tokens.mean() + 0.1 * m.hidden.square().mean(),
    "a loop": lambda m: sum(row.mean() for row in m.tokens) / len(m.rows),
    "a stack": lambda m: m.xp.stack([row.mean() for row in m.tokens]).mean(),
    "squeezed": lambda m: m.rows.squeeze().mean(),
    "by length": lambda m: ((m.tokens * m.mask).sum(1) / (m.mask.sum(1) + 1)).mean(),
    "learnt weight": lambda m: m.xp.exp(-m.p["scale"]) * m.tokens.mean() + m.p["scale"],
    "cancelling": lambda m: (
        (m.logits - m.logits.mean(-1)[..., None])[..., :].mean() + 0 * m.rows.mean()
    ),
    "marked": lambda m: px.Mean(m.masked() / m.least_one(), m.count()),
    "marked terms": lambda m: (
        px.Mean(m.masked() / m.least_one(), m.count())
        + 0.1 * px.Mean(m.hidden.square().mean(), len(m.rows))
        + m.decay()
    ),
    "marked with decay": lambda m: px.Mean(m.masked() / m.least_one(), m.count()) + m.decay(),
    "marked total": lambda m: px.Sum(m.masked()) / 7 + m.decay(),
}
#: Means over tokens: right on torch, and right or refused on MLX.
OVER_TOKENS = {
    "masked": lambda m: m.masked() / m.count(),
    "clamped": lambda m: m.masked() / m.least_one(),
    "with epsilon": lambda m: 2 * m.masked() / (m.count() + 1e-9) + m.decay(),
    "reciprocal": lambda m: m.masked() * (1 / m.count()),
    "ratio of means": lambda m: (m.tokens * m.mask).mean() / (1.0 * m.mask).mean(),
    "tokens and rows": lambda m: m.masked() / m.count() + 0.3 * m.hidden.square().mean(),
    "read count": lambda m: m.masked() / max(m.count().item(), 1),
}
ONLY_TORCH = {
    "ignore_index": lambda m: m.ce(),
    "scaled with decay": lambda m: m.ce() / 4 + m.decay(),
    "smoothed": lambda m: m.ce(label_smoothing=0.1),
    "class weights": lambda m: m.ce(weight=torch.arange(1.0, CLASSES + 1).to(m.flat) ** 2),
    "summed labels": lambda m: m.ce(reduction="sum") / (m.labels != -100).sum(),
    "indexed": lambda m: m.tokens[m.mask].mean(),
    "indexed error": lambda m: F.mse_loss(m.logits[m.mask], torch.ones_like(m.logits)[m.mask]),
    "two counts": lambda m: m.ce() + F.cross_entropy(m.logits[:, 0], m.y[:, 0]),
    "two heads": lambda m: torch.stack([m.ce(), m.ce(label_smoothing=0.5)]).mean(),
    "as a trainer does": lambda m: m.ce().mean(),
    "added in place": _added_in_place,
    "skipping empty parts": _skipping_empty_parts,
    "running total": _running_total,
    "weighted stack": lambda m: (
        torch.stack([m.ce(), m.rows.mean()]) * torch.tensor([1, 0.3])
    ).sum(),
    "guarded": lambda m: torch.where((loss := m.ce()).isnan(), 0.0, loss),
    "soft labels": lambda m: F.cross_entropy(m.logits[m.mask], m.logits[m.mask].cos().softmax(-1)),
    "mean of features": lambda m: (m.logits.square().mean(-1) * m.mask).sum() / m.count(),
    "switched off": lambda m: m.ce() + torch.tensor(0.0) * m.p["w"].square().sum(),
}
#: These cross rows, and must be refused.
WRONG = {
    "total": lambda m: m.tokens.sum(),
    "scaled total": lambda m: m.tokens.sum() / 24,
    "mean and total": lambda m: m.tokens.mean() + 0.1 * m.hidden.square().sum(),
    "decay in a sum": lambda m: px.Sum(m.tokens.sum() + 30 * m.decay()),
    "root": lambda m: m.xp.sqrt(m.xp.exp(2 * m.rows).mean()),
    "maximum": lambda m: m.rows.max(),
    "first row": lambda m: m.rows[0],
    "in-batch negatives": _in_batch_negatives,
    "stacked pairs": _stacked_pairs,
    "whitened": _whitened,
    "batch norm": _normalised,
}


def plain(loss):
    """What a loss is worth on one device."""
    return loss.value if isinstance(loss, px.transforms.marks.Mark) else loss
