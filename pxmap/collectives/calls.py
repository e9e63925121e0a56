"""What every collective does: find its group, check its tree, run now or in the background.

Gradients follow one convention: each collective has a transpose, which is its backward.
"""

import contextlib
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives.buckets import BucketPlan
from pxmap.collectives.consistency import fingerprint
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Signature, Spec, placed
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import background, job, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Part
from pxmap.mesh.mesh import AxisName, names
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Tape
from pxmap.runtime import runtime
from pxmap.tree import Path, Tree

Op: TypeAlias = Callable[[FlatTree], list[Array]]

_MLX_CHECKPOINT = (
    "This call is mx.checkpoint's second run, which MLX skips on a rank that has no rows or whose "
    "loss does not use the result. Move the collective out of the checkpointed function."
)
_PAIRWISE = ("send", "recv", "ppermute", "all_to_all")  # a rank's rows play no part in these


class Handle:
    """A collective that has started. Until `wait` returns, other work may overlap it."""

    def __init__(self, done: Callable[[], bool], finish: Callable[[], Tree]) -> None:
        self._done, self._finish = done, finish
        self._result: list[Tree] = []

    def done(self) -> bool:
        """Whether `wait` would return without waiting for another rank."""
        return bool(self._result) or self._done()

    def wait(self) -> Tree:
        """The collective's result."""
        if not self._result:
            self._result.append(self._finish())
            del self._done, self._finish  # they may hold this handle, and so its result, in a cycle
        return self._result[0]


def _first_non_number(signature: Signature) -> Spec | None:
    return next((spec for spec in signature.specs if not dtypes.is_number(spec.dtype)), None)


def _changed(
    change: Callable[[Spec, Array], Array], flat: FlatTree, arrays: Sequence[Array]
) -> list[Array]:
    pairs = zip(flat.signature.specs, arrays, strict=True)
    return [spec.backend.with_float64(change)(spec, x) for spec, x in pairs]


def _hidden(flat: FlatTree) -> bool:
    """Whether torch.func hides the arrays' memory from all but a custom function."""
    return any(backend.inside_function_transform() for backend in flat.signature.by_backend)


def group_named(axis: AxisName, index_groups: Sequence[Sequence[int]] | None = None) -> Group:
    """The ranks that a user's name stands for here. With no mesh, they are the whole job's."""
    here = scope.current()
    axes = names(axis)
    for hook in here.hooks:
        axes = hook.visible(axes)
    mesh = here.mesh
    if mesh is None and axes and job.size() > 1:
        mesh = MeshFinder("a collective", axes, None).find(here)
    return group_of(mesh, axes, index_groups)


def _unless_used(
    operation: str, group: Group, backward: Op, reached: list[None], cotangents: FlatTree
) -> list[Array]:
    """`backward`, if no cotangent needs it: it would count a tensor axis's one loss per rank.

    With `reached` empty, the cotangents are known to be zeros.
    """
    used = bool(reached) and any(backends.of(x).host(x).any() for x in cotangents.arrays)
    if any(group.handshake(operation, "backward", dict, used)):
        raise UsageError(
            f'tensor_parallel: the loss depends on {operation} along "{group.name}", where every '
            "rank has the same loss, so its gradient would be wrong. Use the roles "
            '"column_gather" and "row", or px.gather, instead.'
        )
    return backward(cotangents)


class History:
    """What the collectives have done so far in one call of a transform."""

    def __init__(self) -> None:
        #: The data axes along which any has run.
        self.axes: set[str] = set()
        self.counted = self.skipped = False

    def note(self, *, counted: bool = False, skipped: bool = False) -> None:
        """Note that the step has counted the data ranks, or that a `psum` added nothing up."""
        self.counted, self.skipped = self.counted or counted, self.skipped or skipped
        if self.counted and self.skipped:
            raise UsageError(
                "this step takes the psum of a result of px.value_and_grad, and also the number "
                "of ranks. That result is the whole batch's already, so psum leaves it as it is, "
                "and dividing it by the number of ranks would be wrong. Remove the psum, and any "
                "such division."
            )

    @staticmethod
    def of(call: scope.Call) -> "History":
        call.collectives = call.collectives or History()
        return call.collectives


class Call:
    """One call of a collective. Python numbers travel as numpy arrays.

    A `px.Sharded` is refused, unless the collective is `elementwise`.
    """

    def __init__(
        self,
        operation: str,
        value: Tree,
        axis: AxisName,
        index_groups: Sequence[Sequence[int]] | None = None,
        elementwise: bool = False,
    ) -> None:
        self.operation, self.scope = operation, scope.current()
        self.group = group_named(axis, index_groups)
        self.along_data = not set(self.group.axes).isdisjoint(self.scope.roles.data)
        microbatches = self.scope.microbatch
        if microbatches and microbatches.partial and (self.along_data or self.scope.mesh is None):
            raise UsageError(
                f'{operation} along "{self.group.name}" is inside a microbatch, so it would see '
                "only part of the batch. Return a px.Mean or px.Sum instead, or do not accumulate."
            )
        #: By leaf position: values that go to the result as they are, and `px.Sharded` values
        #: whose parts stand in for them.
        self.kept: dict[int, Any] = {}
        self.sharded: dict[int, Part] = {}
        flat = FlatTree.of(value)
        if elementwise and flat.signature.sharded:
            self.sharded = {i: flat.leaves[i] for i in flat.signature.sharded}
            flat = flat.replace(flat.arrays)
        self.flat = self._checked(flat)
        #: The rows of the batch that this rank's values stand for.
        self.rows = self.scope.rows
        if self.along_data and self.scope.call and len(self.scope.roles.data) > 1:
            earlier = History.of(self.scope.call).axes
            if operation not in _PAIRWISE and not _hidden(self.flat):
                self.rows = _rows_covered(operation, self.scope, self.group, self.flat, earlier)
                earlier.update(self.group.axes)

    def keep(self, positions: Sequence[int]) -> None:
        """Leave the arrays at these leaf positions out of the collective."""
        if positions:
            self.kept = {i: self.flat.leaves[i] for i in positions}
            self.flat = self.flat.without(positions)

    def _checked(self, flat: FlatTree) -> FlatTree:
        signature, leaves = flat.signature, flat.leaves
        self.numbers = [i for i in signature.values if isinstance(leaves[i], numbers.Number)]
        for i in signature.others + signature.sharded:
            if not isinstance(leaves[i], PLAIN_VALUES):
                self.refuse(signature.paths[i], f"is a {type(leaves[i]).__name__}, not an array")
        if self.numbers:
            for i in self.numbers:
                leaves[i] = np.asarray(leaves[i])
            flat = FlatTree(leaves, flat.treedef)
        if spec := flat.signature.derived(_first_non_number):
            self.refuse(spec.path, f"has dtype {spec.dtype}, which is not a number type")
        return flat

    def refuse(self, path: Path, problem: str) -> None:
        where = f'{self.operation} along "{self.group.name}"'
        raise UsageError(f"{where}: {tree.show(path, 'tree')} {problem}")

    def position(self, value: Any, option: str) -> int:
        if not is_integer(value) or not 0 <= value < self.group.size:
            raise UsageError(
                f'{self.operation}: {option} must be a position along "{self.group.name}", '
                f"from 0 to {self.group.size - 1}, but is {value!r}"
            )
        return int(value)

    @property
    def absent(self) -> bool:
        """Whether this rank holds only a placeholder row, which must count for nothing."""
        return self.along_data and self.rows == 0

    def map(self, change: Callable[[Spec, Array], Array]) -> None:
        """Change the arrays with their framework's own operations, which it can differentiate."""
        self.flat = self.flat.replace(_changed(change, self.flat, self.flat.arrays))

    def cut_if_absent(self) -> None:
        if self.absent:
            self.map(lambda spec, x: spec.backend.detach(x))

    def dims(self, dim: int, option: str, extra: int = 0) -> dict[Path, int]:
        """`dim` for each array, counted from the front. `extra` dimensions are yet to be added."""
        for spec in self.flat.signature.specs:
            if not is_integer(dim) or not -len(spec.shape) - extra <= dim < len(spec.shape) + extra:
                self.refuse(spec.path, f"is {spec}, which has no dimension {option}={dim!r}")
        return {spec.path: dim % (len(spec.shape) + extra) for spec in self.flat.signature.specs}

    def run(
        self,
        forward: Op,
        backward: Op,
        wait: bool,
        *,
        after: Callable[[Spec, Array], Array] | None = None,
        linear: bool = True,
    ) -> Any:
        """The result, or with `wait=False` a handle. `after` changes each array of the result."""
        flat, group = self.flat, self.group
        watched, reached = False, list[None]()
        if not set(self.scope.roles.tensor).isdisjoint(group.axes):
            watched = flat.signature.derived(BucketPlan.of).is_async and not _hidden(flat)
            reached += [] if watched else [None]
            backward = functools.partial(_unless_used, self.operation, group, backward, reached)

        def finish(compute: Op) -> Tree:
            arrays = differentiable(group, self.operation, flat, compute, backward, linear=linear)
            if watched:
                on_device = flat.signature.specs[0].backend.on_device
                on_device.when_reached(arrays, functools.partial(reached.append, None))
            return self.result(arrays, after)

        if group.size == 1 or (self.kept and not flat.arrays):
            flat.evaluate()  # raises under mx.compile, as it would with more ranks
            result = self.result([backends.of(x).copy(x) for x in flat.arrays], after)
        elif wait or self.scope.tape or not background.available() or _hidden(flat):
            result = finish(forward)
        else:
            future, fetch = _in_background(flat, forward)
            unread = [future]

            def collect(given: FlatTree) -> list[Array]:
                # Autodiff may call again, with tangents.
                return fetch(unread.pop().result()) if unread else forward(given)

            def complete() -> Tree:
                future.result()  # a failure is raised by every wait, not only by the first
                return finish(collect)

            return Handle(future.done, complete)
        return result if wait else Handle(lambda: True, lambda: result)

    def result(self, arrays: list[Array], after: Callable[[Spec, Array], Array] | None) -> Tree:
        flat = self.flat
        if after:
            arrays = _changed(after, flat, arrays)
        if self.numbers:
            arrays = [
                x.item() if i in self.numbers and not x.ndim else x
                for i, x in zip(flat.signature.arrays, arrays, strict=True)
            ]
        if not self.kept and not self.sharded:
            return flat.rebuild(arrays)
        leaves = placed(
            flat.leaves, [*flat.signature.arrays, *self.kept], [*arrays, *self.kept.values()]
        )
        for i, x in self.sharded.items():
            leaves[i] = type(x)(leaves[i], x._layout)
        return flat.treedef.unflatten(leaves)


def _in_background(flat: FlatTree, forward: Op) -> tuple[Future[Any], Callable]:
    """Start `forward` on a copy. The function hands its results to the calling thread."""
    if not flat.signature.derived(BucketPlan.of).is_async:
        copy = flat.replace([backends.of(x).host(x).copy() for x in flat.arrays])
        future = background.submit(lambda: forward(copy))
        return future, lambda results: list(map(backends.like, flat.arrays, results))
    spec = flat.signature.specs[0]
    on_device, copy = (
        spec.backend.on_device,
        flat.replace([x.detach().clone() for x in flat.arrays]),
    )
    queue = on_device.fork(spec.device)

    def work() -> list[Array]:
        on_device.borrowed(copy.arrays)
        return forward(copy)

    return background.submit(lambda: queue(work)), lambda wait: on_device.borrowed(wait())


def _rows_covered(
    operation: str, here: scope.Scope, group: Group, flat: FlatTree, earlier: set[str]
) -> int | None:
    """This rank's weight in `group`, after collectives along the data axes `earlier`.

    A rank's own value stands for its own rows. After a collective along one data axis it stands for
    the rows of all the ranks along that axis, so `pmean(pmean(x, "a"), "b")` needs other weights
    than `pmean(x, "b")`. Ranks get the same bits from a collective, and from any arithmetic that
    follows, so the two cases can be told apart by comparing values.
    """
    others = [d for d, axis in enumerate(here.roles.data) if axis in earlier - set(group.axes)]
    if not others or len(set(here.counts)) == 1 or here.mesh is None or not flat.arrays:
        return here.rows
    shape = [here.mesh.shape[axis] for axis in here.roles.data]
    counts = np.reshape(here.counts, shape)
    if counts.all() and all(_is_proportional(counts, d) for d in others):
        return here.rows
    everyone = group_of(here.mesh, here.roles.data)
    own = [fingerprint(FlatTree.of(x), True) for x in flat.arrays]
    shared = everyone.handshake(operation, len(own), flat.signature.describe, own)
    covered = {
        tuple(d for d in others if (hashes == hashes.take([0], d)).all())
        for hashes in np.array(shared, np.uint64).T.reshape(-1, *shape)
        if len(np.unique(hashes)) > 1  # a constant comes out the same under any weights
    }
    if len(covered) > 1:
        raise UsageError(
            f'{operation} along "{group.name}": the ranks hold {list(here.counts)} rows, and only '
            "some of these arrays have been reduced along another data axis, so they need "
            "different weights. Reduce them in separate calls, or name all the axes at once."
        )
    totals = counts.sum(covered.pop() if covered else tuple(others), keepdims=True)
    return int(np.broadcast_to(totals, shape).flat[everyone.index])


def _is_proportional(counts: np.ndarray, dim: int) -> bool:
    """Whether summing along `dim` leaves the proportions along the other dimensions as they are."""
    table = np.moveaxis(counts, dim, 0).reshape(counts.shape[dim], -1)
    return bool((np.outer(table.sum(1), table.sum(0)) == table * table.sum()).all())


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
    complete: Callable[[list[Array | None]], list[Array | None]] | None = None,
) -> list[Array]:
    """`forward(flat)`, recorded so that `backward` maps its cotangents to those of `flat`.

    Ranks agree on which arrays are differentiated if `collective`. With False all floats are, and
    with None each rank decides for itself, as ranks that hold parts of one array do alike.

    `complete` gets a cotangent for each array, with None in place of torch's zeros for an unused
    result, and gives those that `backward` is to have.
    """
    here = scope.current()
    tape: Tape | None = here.tape
    framework = tape.framework if tape else framework_of(flat)
    if framework is None or not framework.recording():
        return forward(flat)
    specs, activity = flat.signature.specs, runtime.activity
    at = flat.signature.by_backend.get(framework, [])
    tracked = framework.may_be_tracked(list(map(flat.arrays.__getitem__, at)))
    wanted = placed([False] * len(specs), at, tracked)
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
    chosen = list(itertools.compress(itertools.count(), wanted))
    if not chosen:
        return forward(flat)
    floats = sorted(flat.signature.derived(_floats).intersection(chosen))
    uneven = len(set(here.counts)) > 1 and not set(group.axes).isdisjoint(here.roles.data)
    # The rules below outlive this call, so they must not keep the inputs or the results alive.
    signature, treedef, nothing = flat.signature, flat.treedef, [None] * len(specs)
    blank, constants = signature.merge(flat.leaves + nothing), placed(flat.arrays, chosen, nothing)
    inputs, first = list(map(flat.arrays.__getitem__, chosen)), [flat]
    results: list[Array] = []
    pace = None
    if tape and tape.pace and not tape.backward and not _hidden(flat):
        pace = tape.pace((operation, group.name), activity)

    def tree_of(arrays: list[Array | None]) -> FlatTree:
        return FlatTree(signature.merge(blank + arrays), treedef)

    def run(xs: list[Array]) -> list[Array]:
        arrays = placed(constants, chosen, xs)
        same = first and all(map(operator.is_, arrays, first[0].arrays))
        results[:] = forward(first[0] if same else tree_of(arrays))
        tokens = [framework.zeros((), x) for x in xs[len(chosen) :]]
        return [*map(results.__getitem__, chosen), *tokens]

    def pull(cotangents: list[Array]) -> list[Array]:
        given = placed(nothing, chosen, cotangents)
        if len(floats) < len(chosen):
            given = placed(nothing, floats, map(given.__getitem__, floats))
        if uneven and not (tape and tape.backward):
            raise UsageError(
                f'a native backward pass reached {operation} along "{group.name}", whose ranks '
                f"hold {list(here.counts)} rows. Its gradient depends on those weights, which "
                "only px.value_and_grad applies. Use that instead, or for a gradient inside a "
                "gradient, give every rank as many rows."
            )
        with pace() if pace and tape and tape.backward else contextlib.nullcontext():
            given = complete(given) if complete else given
            used, own = [k for k, x in enumerate(given) if x is not None], tree_of(given)
            if complete and not used:
                pulled = []
            elif tape and tape.backward:
                pulled = backward(own)
            else:
                runtime.native_backwards.update(group.axes)
                again = forward if linear else _once
                pulled = differentiable(group, operation, own, backward, again)
        found = placed(nothing, used, pulled)
        return [*map(found.__getitem__, chosen), *cotangents[len(chosen) :]]

    token = [tape.token] if tape else []
    outputs = framework.custom(run, pull, inputs + token, linear, zeros=complete is None)
    if tape and not tape.backward:  # a checkpoint's second run must not lengthen the chain
        tape.token = outputs[-1]
    arrays = placed(results, chosen, outputs)
    results.clear()
    first.clear()
    return arrays


def _floats(signature: Signature) -> frozenset[int]:
    return frozenset(k for k, spec in enumerate(signature.specs) if dtypes.is_inexact(spec.dtype))


def _once(_: FlatTree) -> list[Array]:
    raise UsageError("pmax and pmin have no second derivative")
