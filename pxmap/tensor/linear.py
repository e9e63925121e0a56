"""`linear`: the one operation that hand-written code needs for tensor parallelism."""

from typing import Any

from pxmap import backends
from pxmap.backends import Array, eager
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.sharding.array import Sharded
from pxmap.sharding.trees import gather, gather_parts
from pxmap.tensor.adapter import Adapter
from pxmap.tensor.modules import unnamed
from pxmap.tensor.roles import same_cut


def linear(x: Array, weight: Array | Sharded, bias: Array | Sharded | None = None) -> Array:
    """`x @ weight.T + bias`, for a weight of (outputs, inputs), in whatever layout it has.

    Inside `tensor_parallel`, the plan's role for `weight` decides what each rank computes:

    - "column": its own part of the outputs.
    - "row": all outputs, from `x` or from its own part of `x`.
    - "column_gather" and "embedding": all outputs.

    >>> import numpy as np
    >>> linear(np.ones(3), np.ones((2, 3)), np.arange(2))
    array([3., 4.])
    """
    _check(x, weight, bias)
    if isinstance(weight, Sharded) or isinstance(bias, Sharded):
        return _sharded(x, weight, bias)
    return _plain(x, weight, bias)


def _check(x: Any, weight: Any, bias: Any) -> None:
    shapes = [list(getattr(y, "shape", [])) for y in (x, weight, bias)]
    if isinstance(x, Sharded) or not shapes[0] or len(shapes[1]) != 2:
        raise UsageError(
            "px.linear takes a plain array of (..., inputs) and a weight of (outputs, inputs), but "
            f"got a {type(x).__name__} of {shapes[0]} and a {type(weight).__name__} of {shapes[1]}"
        )
    if bias is not None and shapes[2] != shapes[1][:1]:
        raise UsageError(
            f"px.linear: a weight of {shapes[1]} needs a bias of {shapes[1][:1]}, not {shapes[2]}"
        )


def _wrong_width(x: Array, weight: Any) -> UsageError:
    return UsageError(
        f"px.linear: x has {x.shape[-1]} features, but the weight is {list(weight.shape)}, as "
        '(outputs, inputs). Under tensor_parallel, only a "row" layer takes a "column" layer\'s '
        "result."
    )


def _plain(x: Array, weight: Array, bias: Array | None) -> Array:
    if x.shape[-1] != weight.shape[1]:
        raise _wrong_width(x, weight)
    if framework := backends.framework_of(weight):
        return framework.linears.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@eager
@direct.entry
def _sharded(x: Array, weight: Any, bias: Any) -> Array:
    adapter = scope.current().hook(Adapter)
    split = adapter.split_of(weight) if adapter else None
    if not adapter or not split or split.kind != "dim":
        return _plain(x, *gather((weight, bias)))
    adapter.check_use([weight])
    wanted = None if split.dim else split
    if bias is not None and not same_cut(adapter.split_of(bias), wanted):
        bias = adapter.part(bias, wanted)
    part, bias = (
        getattr(y, "local", y) for y in gather_parts(FlatTree.of((weight, bias)), kept=adapter.axes)
    )
    if x.shape[-1] not in (weight.shape[1], part.shape[1]):
        raise _wrong_width(x, weight)
    name = unnamed(weight.shape, split)
    return adapter.linear(x, part, bias, split, weight.shape[1], name, weight)
