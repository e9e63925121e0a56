"""The arithmetic of a reduction."""

import functools
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_FUNCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}  # in numpy and in torch
_FLOAT32 = np.dtype(np.float32)
# numpy converts half types one number at a time. From this many on, torch is worth a call.
_TORCH_FROM = 4096


def working_dtype(dtype: np.dtype) -> np.dtype:
    return _FLOAT32 if dtype.itemsize < 4 and dtype.kind not in "biu" else dtype


def as_tensor(x: Any) -> Any:
    """A torch tensor on the same memory, or on a copy if that is read-only."""
    if not isinstance(x, np.ndarray):
        return x
    torch, x = sys.modules["torch"], x if x.flags.writeable else x.copy()
    if x.dtype.isbuiltin == 2:  # bfloat16, which torch cannot take from numpy
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def scaled(x: Any, weight: Any) -> Any:
    """A tensor times a number, or a scalar on its device. With 0 it is 0, even in place of NaN."""
    if not isinstance(weight, numbers.Real):
        return (x * weight).masked_fill_(weight == 0, 0)
    return x if weight == 1 else x * weight if weight else x.new_zeros(x.shape)


class Reduction(NamedTuple):
    """Combines the ranks' parts in rank order, so every rank and every run gives one result.

    A sum is `sum(weight * part) / divisor`, in at least float32. A part of weight zero is never
    read, so it may hold anything.

    >>> out = np.empty(1)
    >>> Reduction("sum", (3, 1), 4)(out, [np.array([1.0]), np.array([5.0])])
    >>> out
    array([2.])
    """

    op: str = "sum"
    #: On an accelerator they may be a tensor there, which the host does not read.
    weights: Sequence[float] | None = None
    divisor: float = 1
    #: Whether a transport may add in an order of its own, as it may for a gradient.
    any_order: bool = False

    def __call__(self, out: Any, parts: Sequence[Any]) -> None:
        """For numpy arrays or for tensors. `out` may be one of the parts."""
        if type(out) is not np.ndarray or (
            out.itemsize == 2
            and len(out) >= _TORCH_FROM
            and out.dtype.kind not in "iu"
            and "torch" in sys.modules
        ):
            self._with_torch(as_tensor(out), list(map(as_tensor, parts)))
        else:
            self._with_numpy(out, parts)

    @np.errstate(all="ignore")  # inf and NaN are values like any other
    def _with_numpy(self, out: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        op, weights, divisor, _ = self
        work = out.dtype if out.itemsize >= 4 else working_dtype(out.dtype)
        if weights is not None:
            parts = [
                part if weight == 1 else np.multiply(part, weight, dtype=work)
                for part, weight in zip(parts, weights, strict=True)
                if weight
            ]
        ufunc, total = getattr(np, _FUNCTIONS[op]), parts[0]
        for n, part in enumerate(parts[1:], 2):
            last = n == len(parts) and work is out.dtype
            total = ufunc(total, part, out=out if last else None, dtype=work)
        if divisor != 1:
            np.divide(total, divisor, out=out, dtype=work, casting="unsafe")
        elif total is not out:
            np.copyto(out, total, casting="unsafe")

    def _with_torch(self, out: Any, parts: Sequence[Any]) -> None:
        """The same steps as with numpy, and so the same roundings."""
        torch, (op, weights, divisor, _) = sys.modules["torch"], self
        combine = getattr(torch, _FUNCTIONS[op])
        if len(parts) == 2 and weights is None and divisor == 1:
            return combine(*parts, out=out)  # torch adds halves in float32 too
        work = torch.float32 if out.itemsize < 4 and out.is_floating_point() else out.dtype
        weighted = zip(parts, [1] * len(parts) if weights is None else weights, strict=True)
        terms = (scaled(part.to(work), w) for part, w in weighted if torch.is_tensor(w) or w)
        total = functools.reduce(combine, terms)
        # By a tensor: a GPU turns division by a number into a product, which rounds differently.
        out.copy_(total if divisor == 1 else total / total.new_full((), divisor))
