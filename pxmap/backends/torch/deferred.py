"""Putting off the weights' gradients in matrix products.

The previous stage waits only for the gradient of the input. A weight's gradient is the product of
two matrices that the backward pass has at hand, so it can be found later, be added in place, and
be found for several small microbatches at once.

This reads what autograd's nodes have saved, which is private API. `test_pipeline_torch.py`
pins it. Any use of a weight that is not recognised here is left to autograd.
"""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import GradientEdge

from pxmap.backends.types import Array

# The factors of a few microbatches are kept, while they are small beside the weights. So a
# stage's memory does not grow with the number of microbatches.
_MICROBATCHES_HELD, _SHARE_HELD = 4, 0.25
# For leaves smaller than this on average, walking the graph costs about what it saves.
_SMALL_BYTES = 32 * 1024

_nodes = torch._C._functions
_LEAF, _TRANSPOSE = _nodes.AccumulateGrad, _nodes.TBackward0
_ADDMM, _MM = _nodes.AddmmBackward0, _nodes.MmBackward0

#: The weight's number, whether it is transposed, and the bias's number if there is one.
_Use: TypeAlias = tuple[int, bool, int | None]


class DeferredProducts:
    def __init__(self, leaves: list[Array]) -> None:
        self.leaves, self.numbers = leaves, dict(zip(map(id, leaves), itertools.count()))
        nbytes = sum(map(operator.attrgetter("nbytes"), leaves))
        self.limit = _SHARE_HELD * nbytes
        self.off = nbytes < _SMALL_BYTES * len(leaves) or any(map(torch.is_complex, leaves))
        #: For each use: its inputs, and what a hook was given as the gradients of its outputs.
        self.held: dict[_Use, list[list[Any]]] = collections.defaultdict(list)
        self.latest: list[list[Any]] = []
        self.passes = self.nbytes = 0

    def intercept(self, roots: Sequence[Array]) -> list[Any]:
        """The `inputs` of a backward pass from `roots` that leaves the products for later."""
        if self.off:
            return self.leaves
        found, others = self._walk(roots)
        # A leaf that autograd must see to anyway gets all of its gradient from there.
        while others and (
            clashes := [node for node, (w, _, b) in found.items() if w in others or b in others]
        ):
            for weight, _, bias in map(found.pop, clashes):
                others.update([weight] if bias is None else [weight, bias])
        inputs: list[Any] = [self.leaves[k] for k in others]
        for node, use in found.items():
            x = node._saved_mat1 if type(node) is _ADDMM else node._saved_self
            given: list[Any] = []
            node.register_prehook(given.append)  # it comes after any hook of the user's
            self.latest.append([x, given])
            self.held[use].append(self.latest[-1])
            self.nbytes += 2 * x.nbytes  # the cotangents are about as large
            inputs.append(GradientEdge(node, 0))
        self.passes += 1
        return inputs

    def _walk(self, roots: Sequence[Array]) -> tuple[dict[Any, _Use], set[int]]:
        """The products with our leaves, and the leaves that are used in any other way."""
        found, seen = {}, {None}
        others = {self.numbers[id(y)] for y in roots if id(y) in self.numbers}
        stack = [y.grad_fn for y in roots]
        while stack:
            node = stack.pop()
            if node in seen:
                continue
            seen.add(node)
            kind, edges = type(node), node.next_functions
            if kind is _LEAF:
                if (k := self.numbers.get(id(node.variable))) is not None:
                    others.add(k)
            elif (kind is _ADDMM or kind is _MM) and (use := self._use(node, edges)):
                found[node] = use
                stack.append(edges[-2][0])
            else:
                stack += [child for child, _ in edges]
        return found, others

    def _use(self, node: Any, edges: Sequence[Any]) -> _Use | None:
        right, bias = edges[-1][0], None
        transposed = type(right) is _TRANSPOSE
        weight = self._leaf(right.next_functions[0][0] if transposed else right)
        if weight is None:
            return None
        if type(node) is _MM:
            saved = node._raw_saved_self
        else:
            saved, added = node._raw_saved_mat1, edges[0][0]
            if node._saved_alpha != 1 or node._saved_beta != 1:
                return None
            if added is not None:
                bias = self._leaf(added)
                if bias is None or self.leaves[bias].shape != (
                    self.leaves[weight].shape[not transposed],
                ):
                    return None
        # With a hook, as under checkpointing, the input is not meant to stay in memory.
        if saved.unpack_hook or saved.data.layout is not torch.strided:
            return None
        return weight, transposed, bias

    def _leaf(self, node: Any) -> int | None:
        if type(node) is not _LEAF or (leaf := node.variable)._backward_hooks:
            return None
        return self.numbers.get(id(leaf))

    def full(self) -> bool:
        return self.passes >= _MICROBATCHES_HELD or self.nbytes > self.limit

    def hold(self) -> None:
        """Copy the latest pass's inputs, as the next forward pass may write to their memory."""
        for pair in self.latest:
            pair[0] = pair[0].detach().clone()
        self.latest.clear()

    @torch.no_grad()
    def settle(self) -> None:
        """Add what has been put off to the leaves' `grad`."""
        small, self.passes, self.nbytes = self.nbytes <= 2 * self.limit, 0, 0
        self.latest.clear()
        while self.held:
            (k, transposed, bias), kept = self.held.popitem()
            pairs = [(x, given[0][0]) for x, given in kept if given and given[0][0] is not None]
            if small and len(pairs) > 1:  # joining them saves passes over the weight's gradient
                pairs = [tuple(map(torch.cat, zip(*pairs, strict=True)))]
            for x, dy in pairs:
                weight, factors = self.leaves[k], (dy.t(), x) if transposed else (x.t(), dy)
                if weight.grad is None or weight.grad.is_sparse:
                    _add(weight, torch.mm(*factors))
                else:
                    weight.grad.addmm_(*factors)
                if bias is not None:
                    _add(self.leaves[bias], dy.sum(0))


def _add(leaf: Array, grad: Array) -> None:
    leaf.grad = grad if leaf.grad is None else grad + leaf.grad
