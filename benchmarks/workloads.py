"""Sizes and data of the workloads, the same for every framework."""

from dataclasses import dataclass, replace

import numpy as np

RANKS = 2
CLASSES = 256
LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Workload:
    name: str
    depth: int
    width: int
    rows: int  # of the global batch
    tokens: int = 0
    heads: int = 0
    device: str = "cpu"  # for torch

    def tiny(self):
        return replace(self, depth=2, width=16, rows=8, tokens=min(self.tokens, 8))

    def batches(self, count=32):
        """Global batches of numpy arrays, the same on every rank."""
        # A model soon learns a single batch by heart, and its denormal gradients are slow.
        rng = np.random.default_rng(0)
        return [self._batch(rng) for _ in range(count)]

    def _batch(self, rng):
        if self.tokens:
            x, y = rng.integers(CLASSES, size=(2, self.rows, self.tokens))
        else:
            x = rng.standard_normal((self.rows, self.width), dtype=np.float32)
            y = rng.integers(CLASSES, size=self.rows)
        return {"x": x, "y": y}


WORKLOADS = {
    "gpt": Workload("gpt", depth=4, width=256, rows=8, tokens=128, heads=4),
    "wide": Workload("wide", depth=6, width=2048, rows=32),
    "deep": Workload("deep", depth=32, width=64, rows=64),
}
#: Those that run only when they are named, since they need a GPU.
LARGE = {"gpt-85m": Workload("gpt", depth=12, width=768, rows=16, tokens=512, heads=12)}


def chosen(options):
    """The workloads that the command line asks for, by their columns' names."""
    known = WORKLOADS | LARGE
    found = {name: replace(known[name], device=options.device) for name in options.workloads}
    return {name: x.tiny() if options.check else x for name, x in found.items()}


def part(batch, rank, ranks=RANKS):
    """One rank's rows, as a data-parallel loader would hand them over."""
    rows = len(batch["y"]) // ranks
    return {key: array[rank * rows : (rank + 1) * rows] for key, array in batch.items()}
