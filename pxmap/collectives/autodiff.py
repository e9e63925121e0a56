"""Gradients of collectives, by one convention: each has a transpose, which is its backward."""

from collections.abc import Callable
from typing import TypeAlias

from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.scope import Tape
from pxmap.runtime import runtime

Op: TypeAlias = Callable[[FlatTree], list[Array]]


_MLX_CHECKPOINT = (
    "This call is mx.checkpoint's second run, which MLX skips on a rank that has no rows or whose "
    "loss does not use the result. Move the collective out of the checkpointed function."
)


def framework_of(flat: FlatTree) -> Backend | None:
    """The framework of the tree's arrays, unless they are all numpy's."""
    return next((b for b in flat.signature.by_backend if b.has_autodiff), None)


def differentiable(
    group: Group,
    operation: str,
    flat: FlatTree,
    forward: Op,
    backward: Op,
    *,
    linear: bool = True,
    collective: bool | None = True,
) -> list[Array]:
    """`forward(flat)`, recorded so that `backward` maps its cotangents to those of `flat`.

    Ranks agree on which arrays are differentiated if `collective`. With False all floats are, and
    with None each rank decides for itself, as ranks that hold parts of one array do alike.
    """
    here = scope.current()
    tape: Tape | None = here.tape
    framework = tape.framework if tape else framework_of(flat)
    if framework is None or not framework.recording():
        return forward(flat)
    specs = flat.signature.specs
    wanted = [
        spec.backend is framework and framework.tracked(x) is not False
        for spec, x in zip(specs, flat.arrays, strict=True)
    ]
    if tape and collective:  # a value may be constant here and differentiated on another rank
        try:
            shared = group.handshake(operation, len(specs), flat.signature.describe, wanted)
        except MismatchError as error:
            if tape.backward and framework.is_lazy:
                raise MismatchError(f"{error} {_MLX_CHECKPOINT}") from None
            raise
        wanted = [any(flags) for flags in zip(*shared, strict=True)]
    elif tape and collective is False:
        wanted = [spec.backend is framework and dtypes.is_inexact(spec.dtype) for spec in specs]
    chosen = [k for k, flag in enumerate(wanted) if flag]
    if not chosen:
        return forward(flat)
    floats = [k for k in chosen if dtypes.is_inexact(specs[k].dtype)]
    uneven = len(set(here.counts)) > 1 and not set(group.axes).isdisjoint(here.roles.data)
    # The rules below outlive this call, so they must not keep the inputs or the results alive.
    blank, inputs = flat.replace([None] * len(specs)), list(flat.arrays)
    constants = [None if flag else x for flag, x in zip(wanted, inputs, strict=True)]
    positions = flat.signature.arrays
    results: list[Array] = []

    def placed(arrays: dict[int, Array]) -> FlatTree:
        leaves = blank.leaves.copy()
        for k, x in arrays.items():
            leaves[positions[k]] = x
        return FlatTree(leaves, blank.treedef)

    def run(xs: list[Array]) -> list[Array]:
        given = dict(enumerate(constants)) | dict(zip(chosen, xs, strict=False))
        results[:] = forward(placed(given))
        return [results[k] for k in chosen] + [framework.zeros((), x) for x in xs[len(chosen) :]]

    def pull(cotangents: list[Array]) -> list[Array]:
        given = dict(zip(chosen, cotangents, strict=False))
        own = placed({k: given[k] for k in floats})
        if tape and tape.backward:
            pulled = backward(own)
        elif uneven:
            raise UsageError(
                f'a native backward pass reached {operation} along "{group.name}", whose ranks '
                f"hold {list(here.counts)} rows. Its gradient depends on those weights, which "
                "only px.value_and_grad applies. Use that instead, or for a gradient inside a "
                "gradient, give every rank as many rows."
            )
        else:
            runtime.native_backwards.update(group.axes)
            pulled = differentiable(group, operation, own, backward, forward if linear else _once)
        found = dict(zip(floats, pulled, strict=True))
        return [found.get(k) for k in chosen] + cotangents[len(chosen) :]

    token = [tape.token] if tape else []
    outputs = framework.custom(run, pull, [inputs[k] for k in chosen] + token, linear)
    if tape and not tape.backward:  # a checkpoint's second run must not lengthen the chain
        tape.token = outputs[-1]
    recorded = dict(zip(chosen, outputs, strict=False))
    arrays = [recorded.get(k, x) for k, x in enumerate(results)]
    results.clear()
    return arrays


def _once(_: FlatTree) -> list[Array]:
    raise UsageError("pmax and pmin have no second derivative")
