"""The way of a rank's tokens to their experts, and back."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pxmap import backends
from pxmap.backends import Array
from pxmap.collectives import ops
from pxmap.collectives.calls import differentiable
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.transport.base import even_bounds

OPERATION = "expert_parallel"


def _exchange(group: Group, x: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
    in_gradient = scope.current().tape is not None

    def backward(flat: FlatTree) -> list[Array]:
        if not in_gradient:
            raise UsageError(
                "native autodiff would give each expert the sum of the ranks' gradients, and the "
                "other weights only this rank's. Under expert_parallel, use px.value_and_grad."
            )
        return ops.exchange_rows(group, f"{OPERATION}'s gradient", flat, received, sent)

    forward = functools.partial(ops.exchange_rows, group, OPERATION, sent=sent, received=received)
    return differentiable(group, OPERATION, FlatTree.of(x), forward, backward)[0]


def routed(
    group: Group,
    name: str,
    experts: int,
    x: Array,
    ids: Array,
    own: Callable[[Array, Array], Array],
) -> Array:
    """The results of each token's experts, as (tokens, choices, features).

    `x` is (tokens, features) and `ids` is (tokens, choices). `own(x, ids)` runs this rank's
    experts, which it numbers from 0, with one choice for each token.
    """
    backend, (tokens, choices) = backends.of(x), ids.shape
    # The host needs the counts in any case, and sorts small integers in one pass.
    wanted = backend.host(backends.detach(ids)).reshape(-1)
    if len(wanted) and not 0 <= wanted.min() <= wanted.max() < experts:
        raise UsageError(
            f"{OPERATION}: {name} has {experts} experts, but its router chose "
            f"{wanted.max() if wanted.min() >= 0 else wanted.min()}. Use px.shard for this model."
        )
    # A placeholder row counts for nothing, and might bring NaN into another rank's gradient.
    wanted = wanted[: 0 if scope.current().placeholder else None].astype(
        np.min_scalar_type(experts)
    )
    order, bounds = np.argsort(wanted, kind="stable"), even_bounds(experts, group.size)
    counts = np.bincount(wanted, minlength=experts).tolist()
    table = np.array(group.handshake(OPERATION, name, lambda: {"the layer": name}, counts))
    arriving = table[:, bounds[group.index] : bounds[group.index + 1]]
    sent = [sum(counts[bounds[r] : bounds[r + 1]]) for r in range(group.size)]
    received = arriving.sum(1).tolist()

    def rows(y: Array, at: np.ndarray) -> Array:
        return backend.take_rows(y, backends.like(x, at))

    y = _exchange(group, rows(x, order // choices), sent, received)
    if len(y):
        local = np.repeat(np.tile(np.arange(arriving.shape[1]), group.size), arriving.reshape(-1))
        y = backend.cast(own(y, backends.like(x, local[:, None])), backend.dtype(x))
    y = _exchange(group, y, received, sent)
    if not len(wanted):
        return backend.zeros((tokens, choices, x.shape[-1]), x)
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return rows(y, back).reshape(tokens, choices, -1)
