"""Giving a tensor other memory, so that nobody can tell."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from pxmap.backends.protocol import Array
from pxmap.backends.torch import arrays, private


def places(xs: Sequence[Array]) -> Hashable:
    """Where the values lie. With the shapes, it decides which bytes they are."""
    return *map(torch.Tensor.data_ptr, xs), all(map(torch.Tensor.is_contiguous, xs))


def can_move(xs: Sequence[Array]) -> bool:
    """Whether these are distinct plain tensors, whose memory nothing else refers to."""
    return len(set(map(id, xs))) == len(xs) and all(
        type(x) is torch.Tensor
        and not (x.requires_grad or x.is_inference())
        and private.owns_its_memory(x)
        for x in xs
    )


def move(x: Array, memory: np.ndarray) -> None:
    x.data = arrays.from_host(memory, "cpu").copy_(x)
