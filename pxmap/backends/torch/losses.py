"""Reading a loss's counts from the scalar end of its autograd graph. See `backends/losses.py`.

The names of autograd's nodes and of what they save are private API, which
`test_private_api.py` pins. A node that is not known here is a term with no count, and the
swap check then decides whether it may be weighed by rows.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import GradientEdge

from pxmap.backends.losses import Average, Reading
from pxmap.backends.types import Array

Node: TypeAlias = Any


def _names(*operations: str) -> frozenset[str]:
    return frozenset(f"{name}Backward{n}" for name in operations for n in ("", 0, 1, 2, 3))


_SUMS, _MEANS = _names("Sum", "Nansum"), _names("Mean")
_ADDS, _MULS, _DIVS = _names("Add", "Sub", "Rsub"), _names("Mul"), _names("Div")
_ADDS_OR_PICKS = _ADDS | _names("Where")
_NLL = _names("NllLoss", "NllLoss2D")
_RESHAPES = _names("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze")
_LINEAR = _SUMS | _RESHAPES | _names("Neg", "ToCopy", "Clone", "Alias", "NanToNum")
_MEAN_REDUCTION = 1
_LABEL = "pxmap count"
_DEEPEST = 40  # of products and quotients inside one another
_BYTE = torch.empty((), dtype=torch.int8, device="cpu")


def read(loss: Array, clamped: bool) -> Reading:
    reader = _Reader(clamped)
    return Reading(reader.averages(loss.grad_fn, True, 0), frozenset(reader.others))


class _Reader:
    def __init__(self, clamped: bool) -> None:
        self.clamped = clamped
        self.seen: set[Node] = {None}
        self.others: set[str] = set()

    def averages(self, root: Node, scalar: bool, depth: int) -> list[Average]:
        """Those that `root` adds up. A regulariser may add thousands of terms, so this loops."""
        found, stack = [], [(root, scalar)]
        while stack:
            node, scalar = stack.pop()
            if node in self.seen:
                continue
            self.seen.add(node)
            name, edges = type(node).__name__, node.next_functions
            if name in _NLL and node._saved_reduction == _MEAN_REDUCTION:
                found.append(Average("labels", node._saved_total_weight, (node,)))
            elif (name in _LINEAR or name in _MEANS) and _joins_scalars(edges[0]):
                stack.append((edges[0][0], True))
            elif name in _MEANS and _may_average_rows(node):
                found.append(self._mean(node, depth))
            elif name in _LINEAR or name in _MEANS:
                inner = self.averages(edges[0][0], False, depth)
                found += [x._replace(nodes=(*x.nodes, node)) for x in inner]
            elif scalar and (smoothed := _label_smoothing(name, edges)):
                found.append(Average("labels", smoothed._saved_total_weight, (node,)))
            elif (scalar and name in _ADDS_OR_PICKS) or _stacks_scalars(node):
                stack += [(child, True) for child, _ in reversed(edges)]
            elif (name in _MULS or name in _DIVS) and depth < _DEEPEST:
                found += self._scaled(node, name in _DIVS, scalar, depth + 1)
            elif getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION:  # such as mse_loss
                size = max(math.prod(_shape(edge)) for edge in edges if edge[0])
                found.append(Average("size", size, (node,)))
            elif scalar and name == "CompiledFunctionBackward":
                saved = [x for x in node.saved_tensors if x is not None and not x.ndim]
                found.append(Average("compiled", saved[0] if len(saved) == 1 else None, (node,)))
            elif _LABEL in node.metadata:
                found.append(Average("labels", node.metadata[_LABEL], (node,)))
            else:
                self.others.add(name)
        return found

    def _mean(self, node: Node, depth: int) -> Average:
        """A mean, which may only average what a division by a count has left."""
        child = node.next_functions[0][0]
        inner = self.averages(child, False, depth) if type(child).__name__ in _DIVS else []
        if [x.kind for x in inner] == ["divisor"]:
            return Average("divisor", inner[0].count * _averaged(node), (node,))
        return Average("size", _averaged(node), (node,))

    def _scaled(self, node: Node, divides: bool, scalar: bool, depth: int) -> list[Average]:
        first, second = [*(child for child, _ in node.next_functions), None][:2]
        if second and (first or divides):  # no constant factor
            if not scalar:
                self.others.add(type(node).__name__)
                return []
            factors = [first] if divides else [first, second]
            found = [x for factor in factors for x in self.averages(factor, True, depth)]
            return [x._replace(in_product=True) for x in found]
        found = self.averages(first or second, scalar, depth)
        if not divides and (found or not scalar):
            return found
        factor = node._saved_other if first else node._saved_self
        if torch.is_tensor(factor) and factor.numel() != 1:
            return found
        # torch turns a Python number into a tensor, but goes on treating it as a number.
        number = torch.result_type(_BYTE, factor) != getattr(factor, "dtype", None)
        count: Any = abs(float(factor)) if number else factor.detach().reshape(()).abs()
        if not divides:
            if number and not count:
                return []
            count = 1 / count if number else (1 / count).nan_to_num(posinf=0)
        elif not number or self.clamped:
            count = _unclamped(count, first)
        if not number and not count.is_cpu:
            _cut_if_empty(node, count)
        if not found:
            return [
                Average("number" if number else "divisor" if divides else "factor", count, (node,))
            ]
        return [
            x._replace(
                kind=x.kind if number else "divisor",
                count=None if x.count is None else x.count * count,
                nodes=(*x.nodes, node),
            )
            for x in found
        ]


def _shape(edge: tuple[Node, int]) -> Sequence[int]:
    return edge[0]._input_metadata[edge[1]].shape


def _joins_scalars(edge: tuple[Node, int]) -> bool:
    """Whether a tensor is a scalar, or a stack of them."""
    return not _shape(edge) or _stacks_scalars(edge[0]) or _is_running_total(edge)


def _stacks_scalars(node: Node) -> bool:
    return type(node).__name__ == "StackBackward0" and len(_shape((node, 0))) == 1


def _is_running_total(edge: tuple[Node, int]) -> bool:
    """As in `total = torch.zeros(1); total += loss`."""
    added = type(edge[0]).__name__ in _ADDS and tuple(_shape(edge)) == (1,)
    return added and any(child[0] and not _shape(child) for child in edge[0].next_functions)


def _may_average_rows(mean: Node) -> bool:
    """False for a mean along later dimensions, such as the features, that keeps the first."""
    dims, rank = getattr(mean, "_saved_dim", None), len(_shape(mean.next_functions[0]))
    return not dims or any(_signed(dim) % rank == 0 for dim in dims)


def _signed(saved: int) -> int:
    """A node gives a negative integer as an unsigned one."""
    return saved - (saved >> 63 << 64)


def _averaged(mean: Node) -> int:
    """How many entries go into each result of a mean, or of a mean of means over the rows."""
    edge = mean.next_functions[0]
    count = math.prod(_shape(edge)) // max(math.prod(_shape((mean, 0))), 1)
    over_rows = type(edge[0]).__name__ == "MeanBackward1" and 0 in edge[0]._saved_dim
    return count * _averaged(edge[0]) if over_rows else count


def _label_smoothing(name: str, edges: Sequence[tuple[Node, int]]) -> Node | None:
    """The plain cross-entropy inside a smoothed one, whose two terms have one count."""
    if name == "AddBackward0" and all(type(x).__name__ == "MulBackward1" for x, _ in edges):
        inner = edges[0][0].next_functions[0][0]
        if type(inner).__name__ in _NLL and inner._saved_reduction == _MEAN_REDUCTION:
            return inner
    return None


def _unclamped(count: Any, total: Node) -> Any:
    """A count of 1 may be a 0 that was clamped, as in `mask.sum().clamp(min=1)`."""
    if getattr(count, "is_cpu", True) and count != 1:
        return count
    present = _any_item(total)
    if present is None:
        return count
    if not torch.is_tensor(count):
        return count if present else 0.0
    return count * ((count != 1) | present)


def _any_item(node: Node) -> Any:
    """Whether the mask of a total lets any item through, or None if it has no mask."""
    while type(node).__name__ in _LINEAR:
        if not math.prod(_shape(node.next_functions[0])):
            return False
        node = node.next_functions[0][0]
    name, children = type(node).__name__, [child for child, _ in node.next_functions]
    if name in _NLL:
        return (node._saved_target != _signed(node._saved_ignore_index)).any()
    if name == "MaskedFillBackward0":
        return ~node._saved_mask.all()
    if name == "WhereBackward0" and not all(children):
        return node._saved_condition.any() if children[0] else ~node._saved_condition.all()
    if name == "MulBackward0" and not all(children):
        mask = node._saved_other if children[0] else node._saved_self
        return mask.any() if mask.ndim else _any_item(children[0] or children[1])
    return None


def _cut_if_empty(node: Node, count: Array) -> None:
    """A division by 0 would turn the seed of 0 into NaN."""
    node.register_hook(
        lambda grads, _: tuple(x if x is None else x.masked_fill(count == 0, 0) for x in grads)
    )


class _Scalars(torch.overrides.TorchFunctionMode):
    """Autograd keeps the operations that made a loss, but not the values of its terms."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Node, tuple[Array, GradientEdge]] = {}
        self.rounded = self.narrow = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if type(y) is not torch.Tensor or torch.compiler.is_compiling():
            return y
        narrow = y.dtype in (torch.bfloat16, torch.float16)
        self.narrow |= narrow
        if y.numel() != 1:
            return y
        node = y.grad_fn
        self.rounded |= narrow and not y.ndim and node is not None
        if node is not None and node not in self.values:
            self._zero_if_empty(y, node)
            # A copy, because `loss += term` writes to this very tensor.
            with torch.enable_grad():
                self.values[node] = y.clone().reshape(()), GradientEdge(node, y.output_nr)
        return y

    def _zero_if_empty(self, y: Array, node: Node) -> None:
        """A mean of nothing is NaN, and would hide the loss's other terms."""
        name = type(node).__name__
        if name in _NLL | _MEANS | _DIVS or name == "AddBackward0" or "Loss" in name:
            # Depth keeps the reader from going through the whole of a long sum each time.
            if name == "AddBackward0" and not _label_smoothing(name, node.next_functions):
                return
            for average in _Reader(False).averages(node, True, _DEEPEST - 1)[:1]:
                if average.nodes[-1] is node and average.count is not None:
                    count = torch.as_tensor(average.count, device=y.device)
                    y.data.masked_fill_(count == 0, 0)
                    _cut_if_empty(node, count)

    def terms(self, loss: Array, averages: Sequence[Average]) -> list[tuple[Array, Array] | None]:
        known = self.values
        found = [next((known[node] for node in x.nodes if node in known), None) for x in averages]
        edges = [x[1] for x in found if x]
        # Only the scalar end of the graph runs. A factor may have a gradient of its own.
        factors = iter(torch.autograd.grad(loss, edges, create_graph=True) if edges else ())
        return [x and (x[0] * (factor := next(factors).reshape(())), factor) for x in found]


def _forgotten(x: Array) -> Array:
    large = x.is_floating_point() and x.numel() > 1 and x.layout == torch.strided
    return x.new_zeros(()).expand(x.shape) if large else x.detach()


@contextlib.contextmanager
def recording(lean: bool = False) -> Iterator[_Scalars]:
    hooks = functools.partial(torch.autograd.graph.saved_tensors_hooks, _forgotten, lambda x: x)
    with hooks() if lean else contextlib.nullcontext(), _Scalars() as scalars:
        yield scalars


def label(loss: Array, count: float) -> None:
    if loss.grad_fn is not None:
        loss.grad_fn.metadata[_LABEL] = count


def divides_by(loss: Array, batch: Sequence[Array]) -> list[int]:
    return []  # `read` finds it
