"""Giving a tensor other memory, so that nobody can tell."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from pxmap.backends.torch import private
from pxmap.backends.torch.backend import backend
from pxmap.backends.types import Array


def places(xs: Sequence[Array]) -> Hashable:
    """Where the values lie. With the shapes, it decides which bytes they are."""
    return *map(torch.Tensor.data_ptr, xs), all(map(torch.Tensor.is_contiguous, xs))


def versions(xs: Sequence[Array]) -> list[int]:
    """Counts of the changes in place. An inference tensor has none, but never moves."""
    return [private.version(x) for x in xs if not x.is_inference()]


def can_move(xs: Sequence[Array]) -> bool:
    """Whether these are distinct plain tensors, whose memory no view or other process uses."""
    return len(set(map(id, xs))) == len(xs) and all(
        type(x) is torch.Tensor
        and not (x.requires_grad or x.is_inference() or x.is_shared())
        and private.owns_its_memory(x)
        for x in xs
    )


def move(x: Array, memory: np.ndarray) -> None:
    x.data = backend.from_host(memory, "cpu").copy_(x)
