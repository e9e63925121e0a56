"""`Reduction` in torch: for tensors on their device, and for half types, at which numpy is slow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_OPS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def as_tensor(x: Any) -> torch.Tensor:
    """A tensor on the same memory, or on a copy if that is read-only."""
    if not isinstance(x, np.ndarray):
        return x
    x = x if x.flags.writeable else x.copy()
    if x.dtype.isbuiltin == 2:  # bfloat16, which torch cannot take from numpy
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def reduce(
    out: Any, parts: Sequence[Any], op: str, weights: Sequence[float] | None, divisor: float
) -> None:
    """The same steps as with numpy, and so the same roundings."""
    out, parts = as_tensor(out), [as_tensor(part) for part in parts]
    combine = _OPS[op]
    if len(parts) == 2 and weights is None and divisor == 1:
        combine(*parts, out=out)  # torch adds halves in float32 too
        return
    work = torch.float32 if out.itemsize < 4 and out.is_floating_point() else out.dtype
    total = None
    for part, weight in zip(parts, weights or [1] * len(parts), strict=True):
        if weight:
            term = part.to(work) if weight == 1 else part.to(work) * weight
            total = term if total is None else combine(total, term)
    assert total is not None
    if divisor != 1:
        # By a tensor: a GPU turns division by a number into a product, which rounds differently.
        total = total / total.new_full((), divisor)
    out.copy_(total)
