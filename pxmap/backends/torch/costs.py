"""A layer's memory and arithmetic, from the operations that torch dispatches."""

import math
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from pxmap import tree
from pxmap.backends.costs import Layer, Usage
from pxmap.backends.types import Array

UPDATE_COPIES = GRADIENT_COPIES = 0

# torch has no formula for its CPU attention. For each: where the query is, and how many products.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (0, 2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 5),
}


def _tensors(value: Any) -> list[Array]:
    return [x for x in tree.leaves(value) if isinstance(x, torch.Tensor) and not x.is_sparse]


class _Meter(TorchDispatchMode):
    """Counts arithmetic, and lists each storage's birth and death as (number, bytes)."""

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.changes, self.alive = 0, list[tuple[int, int]](), dict[int, int]()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in _tensors((args, kwargs))}
        for y in _tensors(result):
            storage = y.untyped_storage()
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = len(self.changes)
                self.changes.append((len(self.changes), storage.nbytes()))
                weakref.finalize(storage, self._free, id(storage), storage.nbytes()).atexit = False
                self.flops += y.numel()
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif found := _ATTENTION.get(op.overloadpacket.__name__):
            query, key = args[found[0] :][:2]
            self.flops += 2 * found[1] * math.prod(query.shape) * key.shape[-2]
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self.changes.append((self.alive.pop(key), -nbytes))


def measure(layer: Layer, params: list[Array], xs: list[Array]) -> Usage:
    leaves, inputs = ([x.detach().requires_grad_() for x in each] for each in (params, xs))
    with torch.enable_grad():
        given = [x.clone() for x in inputs]
        with _Meter() as meter:
            ys = layer(leaves, given)
            held = sum(nbytes for _, nbytes in meter.changes)
            roots, grads = [y for y in ys if y.requires_grad], []
            if roots and leaves + inputs:
                seeds = [torch.ones_like(y) for y in roots]
                grads = torch.autograd.grad(roots, leaves + inputs, seeds, allow_unused=True)
    skipped = {meter.alive.get(id(g.untyped_storage())) for g in _tensors(grads[: len(leaves)])}
    live = peak = 0
    for number, nbytes in meter.changes:
        live += 0 if number in skipped else nbytes
        peak = max(peak, live)
    return Usage(held, peak - held, meter.flops)
