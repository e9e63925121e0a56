"""Whole trees to parts and back, and the sum of a tree's gradient, whatever its layouts."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager, unread
from pxmap.backends.types import Shape
from pxmap.collectives.buckets import BucketPlan, Pools, SplitBucket
from pxmap.collectives.calls import differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature, Spec, merger, picker, placed
from pxmap.collectives.reducer import GradReducer, has_none
from pxmap.errors import UsageError
from pxmap.mesh import background, direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Layout, Split, check_mesh, layout_of, with_split
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Tape
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, wrap
from pxmap.sharding.heterogeneous import on_device
from pxmap.sharding.precision import compute_dtype
from pxmap.transport.base import Transport
from pxmap.transport.reduction import Reduction
from pxmap.tree import Path, Tree

Axes: TypeAlias = tuple[str, ...]
#: Communication that has begun. Call it to get the arrays.
Started: TypeAlias = Callable[[], list[Array]]

_SAME = "Every rank must start from the same whole: build it from one seed, or use px.broadcast."
INNER_BACKWARD = (
    "a layer calls backward() inside the backward pass, as reversible blocks do, and that cannot "
    'reach a px.Sharded weight. Use gather="step", or recompute the layer with '
    "torch.utils.checkpoint and use_reentrant=False."
)


def has_accelerators(group: Group) -> bool:
    """All ranks give the same answer, which they might not about where their arrays lie."""
    return group.size > 1 and bool(group.links.device_types - {"cpu"})


class Transfer:
    """Undoes the last cut of those of a tree's arrays that are at `positions`.

    They have one backend, device and dtype, and their last cuts are along the same axes. Each
    method takes all of the tree's arrays, and returns them with these replaced. Float32 arrays
    travel and arrive as `compute`, if that is given, and their gradients become float32 again.
    """

    def __init__(
        self,
        specs: list[Spec],
        positions: list[int],
        layouts: Sequence[Layout],
        compute: np.dtype | None,
    ) -> None:
        self.pick, self.merge = picker(positions), merger(positions, len(specs))
        self.layouts, self.axes = layouts, layouts[0].splits[-1].axes
        pairs = zip(self.pick(specs), layouts, strict=True)
        self.compute = compute if specs[positions[0]].dtype == dtypes.FLOAT32 else None
        wholes = [s._replace(shape=x.parent_shape, dtype=self.compute or s.dtype) for s, x in pairs]
        self.plan = BucketPlan(wholes, layouts, wide_sums=bool(self.compute))
        self.backend = self.plan.specs[0].backend

    @property
    def group(self) -> Group:
        return self.layouts[0].group(self.axes)

    def gather(self, arrays: list[Array], ahead: bool = False, recycle: bool = False) -> Started:
        """Gather, or with `ahead` only start to. Call the result to get the arrays.

        With `recycle`, their memory is kept for the next step once they have been dropped.
        """
        if ahead and self.plan.is_async:
            return self.plan.beside(lambda: self.gather(arrays)())
        group, parts = self.group, self.pick(arrays)
        if self.compute:
            parts = [self.backend.cast(x, self.compute) for x in parts]
        self.backend.evaluate(parts)
        transport = None if ahead else self._meet(group, self.plan.device)
        buckets = self.plan.buckets(group.bucket_bytes, transport)
        pool = runtime.state(Pools).weights if recycle and group.size > 1 else None
        loads = [(x, x.load_parts(parts, pool)) for x in cast("list[SplitBucket]", buckets)]

        def move() -> None:
            link = self._meet(group, None) if ahead else transport
            for bucket, (own, gathered, _) in loads:
                if link is None:
                    gathered[:] = own
                else:
                    call = functools.partial(link.all_gather, own, bucket.split(gathered))
                    group.run("gather", own.nbytes, call)

        future = background.submit(move) if ahead else None
        if not ahead:
            move()

        def finish() -> list[Array]:
            if future:
                future.result()
            for bucket, load in loads:
                bucket.unload([load], parts)
            return self.merge([*arrays, *parts])

        return finish

    def _meet(self, group: Group, device: str | None) -> Transport | None:
        """The transport, once the ranks have compared their arrays; None for a rank alone."""
        shared = group.handshake("gather", self.plan.digest, self.plan.describe, device)
        return group.ready(shared) if group.size > 1 else None

    def reduce_scatter(
        self, arrays: list[Array], divisor: float, owner: Hashable, in_step: bool
    ) -> list[Array]:
        """This rank's parts of the sums over ranks. Gradients of half types may be float32."""
        group, wholes = self.group, self.pick(arrays)
        wide = self.backend.dtype(wholes[0]) != self.plan.specs[0].dtype
        if group.size > 1:
            reducer = GradReducer(group, self.plan, owner, False, wide=wide, in_step=in_step)
            return self.merge([*arrays, *reducer.finish(wholes, divisor)])
        self.backend.evaluate(wholes)
        plan = self.plan.wide if wide else self.plan
        for bucket in plan.buckets(group.bucket_bytes, None):
            [(source, out, _)] = loads = bucket.load(wholes, None)
            Reduction(divisor=divisor)(out, [source])
            bucket.unload(loads, wholes)
        return self.merge([*arrays, *wholes])

    def cut(self, arrays: list[Array]) -> list[Array]:
        """This rank's parts of arrays that every rank holds alike."""
        pairs = zip(self.layouts, self.pick(arrays), strict=True)
        parts = [self.backend.compact(layout.cut(x, len(layout.splits) - 1)) for layout, x in pairs]
        if self.compute:
            parts = [self.backend.cast(x, dtypes.FLOAT32) for x in parts]
        return self.merge([*arrays, *parts])


class Gathering:
    """The transfers that undo some cuts of a tree's arrays. `layouts` is what then remains."""

    def __init__(
        self,
        specs: list[Spec],
        layouts: Layouts,
        only_flat: bool,
        kept: Axes,
        compute: np.dtype | None,
    ) -> None:
        #: The same for the arrays at some positions.
        self.of_some = functools.cache(
            lambda at: Gathering(
                [specs[k] for k in at], tuple(layouts[k] for k in at), only_flat, kept, compute
            )
        )
        for spec, layout in zip(specs, layouts, strict=True):
            if layout and spec.shape != layout.local_shape:
                raise UsageError(
                    f"{tree.show(spec.path, 'tree')}.local has shape {list(spec.shape)}, but this "
                    f"rank's part of {list(layout.shape)} has shape {list(layout.local_shape)}"
                )
        self.steps: list[Transfer] = []
        #: Each array once it has been gathered.
        self.wholes = list(specs)
        left = list(layouts)
        while True:  # each turn undoes the last cut that remains
            alike: dict[Hashable, dict[int, Layout]] = {}
            for k, (spec, layout) in enumerate(zip(specs, left, strict=True)):
                if layout is None:
                    continue
                split, rest = layout.splits[-1], layout.parent
                if rest and rest.splits[-1].kind == "stage" and set(kept) & set(split.axes):
                    # The cut by dimension stays, so only this rank's part comes from the stage.
                    split, rest = layout.splits[0], layout_of(layout.mesh, layout.shape, (split,))
                    layout = layout_of(layout.mesh, rest.local_shape, (split,))
                if (split.kind == "flat" or not only_flat) and set(kept).isdisjoint(split.axes):
                    key = layout.mesh, split.axes, spec.backend, spec.device, spec.dtype
                    alike.setdefault(key, {})[k] = layout
                    left[k] = rest
            if not alike:
                break
            self.steps += [
                Transfer(specs, list(x), list(x.values()), compute) for x in alike.values()
            ]
        for step in self.steps:
            self.wholes = step.merge(self.wholes + step.plan.specs)
        self.layouts: Layouts = tuple(left)
        #: Whether all of the arrays lie on one accelerator.
        places = {(spec.backend, spec.device) for spec in specs}
        self.is_async = len(places) == 1 and bool(self.steps) and self.steps[0].plan.is_async
        #: Whether every array is gathered, and so every gradient copied.
        self.covers_all = all(map(operator.is_not, layouts, left))

    def gather(self, parts: Sequence[Array], recycle: bool = False, done: int = 0) -> list[Array]:
        """The gathered arrays. The first `done` transfers have been made already."""
        arrays = list(parts)
        for transfer in self.steps[done:]:
            arrays = transfer.gather(arrays, recycle=recycle)()
        return arrays

    def start(self, parts: Sequence[Array]) -> Started:
        """Start the first transfer ahead of its use. Call the result to finish all of them."""
        first = self.steps[0].gather(list(parts), ahead=True)
        return lambda: self.gather(first(), done=1)

    def complete(self, grads: list[Array | None], data_axes: Axes) -> list[Array | None]:
        """The ranks compare their arrays. A gradient stays None only if it is None on all."""
        missing = own = {k for k, x in enumerate(grads) if x is None}
        for step in self.steps:
            if not set(step.axes).isdisjoint(data_axes):
                about = "a sharded gradient", step.plan.digest, step.plan.describe
                missing = set.intersection(*step.group.handshake(*about, missing))
        for k in own - missing:
            grads[k] = self.wholes[k].zeros(on_device=True)
        return grads

    def scatter_gradient(
        self,
        grads: Sequence[Array],
        data_axes: Axes,
        divisor: float = 1,
        owner: Hashable = None,
        in_step: bool = False,
    ) -> list[Array]:
        """The transpose of `gather`: a sum along data axes, where each rank has its own loss.

        What is summed is also divided by `divisor`. The last two are as for a `GradReducer`.
        """
        grads = list(grads)
        for transfer in reversed(self.steps):
            if set(transfer.axes).isdisjoint(data_axes):
                grads = transfer.cut(grads)
            else:
                grads = transfer.reduce_scatter(grads, divisor, owner, in_step)
        return grads


def gathering_of(
    flat: FlatTree, *, only_flat: bool = False, kept: Axes = (), compute: np.dtype | None = None
) -> Gathering:
    """How to undo the cuts: all of them or only the flat ones, but none along `kept` axes."""
    return flat.loaded().signature.derived(_gathering, only_flat, kept, compute)


def _gathering(
    signature: Signature, only_flat: bool, kept: Axes, compute: np.dtype | None
) -> Gathering:
    return Gathering(signature.specs, signature.layouts, only_flat, kept, compute)


class _TreePlan:
    """What a `TreeReducer` has to do for one signature."""

    def __init__(
        self,
        signature: Signature,
        data_axes: Axes,
        experts: Axes,
        layered: bool,
        compute: np.dtype | None,
    ) -> None:
        specs, layouts = signature.specs, signature.layouts
        gathers = signature.sharded and not layered
        self.gathering = Gathering(specs, layouts, True, (), compute) if gathers else None
        self.layouts = self.gathering.layouts if self.gathering else layouts
        self.all_parts = layered and all(layouts)
        by_axes: dict[tuple[Axes, bool], list[int]] = {}
        for k, (spec, layout) in enumerate(zip(specs, layouts, strict=True)):
            for split in layout.splits if layout else ():
                shared = set(split.axes) & set(data_axes)
                fits = split.kind == "flat" or split.axes == experts
                if shared and (not fits or len(shared) < len(split.axes)):
                    raise UsageError(
                        f"{tree.show(spec.path, 'params')} is split {layout}, which does not fit a "
                        f"batch that is split along {data_axes}. Use px.gather first."
                    )
            left = tuple(name for name in data_axes if not layout or name not in layout.axes)
            last = layout.splits[-1] if layout and gathers else None
            scattered = bool(last and last.kind == "flat" and set(last.axes) & set(data_axes))
            by_axes.setdefault((left, scattered), []).append(k)
        by_axes.pop(((), True), None)  # the reduce-scatter leaves nothing to do for these
        only_sums = list(by_axes) == [(data_axes, False)]
        #: For the arrays that are the same on all ranks along some data axes: those axes, whether
        #: a reduce-scatter comes first, their plan, and functions to pick them and merge them back.
        self.replicas = [
            (*key, BucketPlan([specs[k] for k in at]), picker(at), merger(at, len(specs)))
            for key, at in by_axes.items()
        ]
        #: The plan of one reduction that does all the work, and so may overlap the backward pass.
        self.single = self.replicas[0][2] if only_sums and not gathers else None
        if gathers and data_axes and only_sums and compute is None:
            # Weights that are split along a tensor axis stay so, and are summed as they are.
            cut = list(filter(None, layouts))
            along_dims = all(split.kind == "dim" for x in cut for split in x.splits)
            if along_dims and has_accelerators(cut[0].group(data_axes)):
                self.single = self.replicas[0][2]
        if self.gathering and len(self.gathering.steps) == 1 and not self.replicas:
            [only] = self.gathering.steps
            if only.axes == data_axes and self.gathering.covers_all:
                self.single = only.plan if has_accelerators(only.group) else None


class TreeReducer:
    """One gradient's communication: gather the weights, then sum the ranks' gradients.

    `owner` names the gradient from step to step. With `layered`, each layer gathers and sums for
    itself. With `wide`, the gradients of half types come as float32.
    """

    #: After `begin`: the reducer to give gradients to during the backward pass, if that pays.
    overlapping: GradReducer | None = None
    _reducer: GradReducer | None = None

    def __init__(
        self,
        params: FlatTree,
        mesh: Mesh | None,
        data_axes: Axes,
        owner: Hashable,
        layered: bool,
        wide: bool,
    ) -> None:
        self.params, self.mesh, self.data_axes = params, mesh, data_axes
        self.owner, self.wide = owner, wide
        for layout in params.signature.on_meshes if data_axes else ():
            if layout.mesh is not mesh:
                check_mesh(layout, mesh)
        #: The type of the float32 weights that it gathers, and of their gradients until `finish`.
        self.compute = compute_dtype() if params.signature.sharded and not layered else None
        options = data_axes, scope.current().roles.expert, layered, self.compute
        self._plan = plan = params.signature.derived(_TreePlan, *options)
        #: `layouts` are those of the arrays that `gather` gives.
        self.gathering, self.layouts = plan.gathering, plan.layouts

    def gather(self) -> list[Array]:
        """The arrays to differentiate."""
        arrays = self.params.arrays
        if self.gathering:
            arrays = self.gathering.gather(arrays, recycle=True)
            if self.overlapping:
                self.overlapping.release()
        return arrays

    def begin(self) -> None:
        """Call it on all ranks before the backward pass that `finish` is to follow."""
        if (plan := self._plan.single) and (group := group_of(self.mesh, self.data_axes)).size > 1:
            self._reducer = GradReducer(group, plan, self.owner, wide=self.wide)
            self.overlapping = self._reducer if self._reducer.overlapping else None

    @property
    def only_copies(self) -> bool:
        """Whether `finish` copies every gradient, so that they may share memory."""
        if self.gathering:
            return self.gathering.covers_all and not self.overlapping
        # By layer, the backward pass makes the copies.
        return self._plan.all_parts or bool(self._reducer and self._reducer.only_copies)

    def finish(self, grads: list[Array], divisor: float) -> list[Array]:
        """The sums over `divisor`, laid out as `params`. It takes `grads` over; None means zeros.

        The ranks must have compared their `params` since the backward pass.
        """
        if self._reducer:
            return self._reducer.finish(grads, divisor)
        if has_none(grads):
            grads = [self._zeros(k) if x is None else x for k, x in enumerate(grads)]
        # Without a gathering, the backward pass has summed each part along its own axes.
        if self.gathering:
            where = self.data_axes, divisor, self.owner
            grads = self.gathering.scatter_gradient(grads, *where, in_step=True)
        for axes, scattered, plan, pick, merge in self._plan.replicas:
            group, own = group_of(self.mesh, axes), pick(grads)
            left = 1 if scattered else divisor
            if group.size > 1:
                reducer = GradReducer(group, plan, self.owner, False, wide=self.wide)
                own = reducer.finish(own, left)
            elif left != 1:
                own = [x / left for x in own]
            elif not scattered:
                own = plan.specs[0].backend.unshared(own)
            grads = merge([*grads, *own])
        return grads

    def _zeros(self, k: int) -> Array:
        """The gradient of an array that the loss did not use."""
        spec, layout, left = self.params.signature.specs[k], self.params.layouts[k], self.layouts[k]
        shape = spec.shape if layout is None else left.local_shape if left else layout.shape
        zeros = spec.backend.zeros(shape, self.params.arrays[k])
        if self.wide:
            return spec.backend.cast(zeros, dtypes.wide(spec.dtype))
        narrow = layout is not left and spec.dtype == dtypes.FLOAT32 and self.compute
        return spec.backend.cast(zeros, narrow) if narrow else zeros

    def abandon(self) -> None:
        """Call it instead of `finish` after a failure."""
        if self._reducer:
            self._reducer.abandon()


@eager
@direct.entry
def gather(tree: Tree) -> Tree:
    """The tree with whole, plain arrays in place of its `Sharded` leaves. Every rank calls it."""
    return gather_parts(FlatTree.of(tree))


def gather_parts(flat: FlatTree, **options: Any) -> Tree:
    """Undo the cuts that `gathering_of` chooses, so that autodiff can follow."""
    gathering = gathering_of(flat, **options)
    if not gathering.steps:
        return flat.rebuild(flat.arrays)
    if gathering.covers_all:
        return flat.unflatten(wrap(gathered_arrays(flat, gathering), gathering.layouts))
    still = [k for k, x in enumerate(flat.layouts) if x is gathering.layouts[k]]
    moved = flat.without([flat.signature.arrays[k] for k in still]) if still else flat
    found = iter(gathered_arrays(moved, gathering_of(moved, **options)))
    triples = zip(flat.arrays, flat.layouts, gathering.layouts, strict=True)
    arrays = [x if old is new else next(found) for x, old, new in triples]
    return flat.unflatten(wrap(arrays, gathering.layouts))


def gathered_arrays(
    flat: FlatTree,
    gathering: Gathering,
    started: Started | None = None,
    deferred: list[Started] | None = None,
) -> list[Array]:
    """`gathering.gather`, or the end of one that has `started`, with its gradient.

    With `deferred`, the backward pass only starts the reduction, and appends it there. The caller
    must then give its result to autodiff as the gradient of the parts.
    """
    here, signature, first = scope.current(), flat.signature, gathering.steps[0]
    if tape := here.tape:
        check_mesh(first.layouts[0], here.mesh)
        refuse_mlx_checkpoint(tape)
    pending = [started] if started else []
    # It holds an item until the enclosing gradient's backward pass has reached this gather. A call
    # of `backward` before that comes from another backward pass, inside a layer.
    expected: list[None] = []

    def forward(parts: FlatTree) -> list[Array]:
        return pending.pop()() if pending else gathering.gather(parts.arrays)

    def complete(grads: list[Array | None]) -> list[Array | None]:
        if expected and tape and tape.backward:
            raise UsageError(INNER_BACKWARD)
        return gathering.complete(grads, here.roles.data)

    def backward(grads: FlatTree) -> list[Array]:
        if any(map(getattr, grads.arrays, itertools.repeat("is_sparse"), itertools.repeat(False))):
            grads = grads.replace([x.to_dense() for x in grads.arrays])
        some, count = gathering, len(signature.specs)
        chosen = tuple(range(count))
        if len(grads.arrays) < count:  # frozen and unused weights have no cotangents
            paths = {spec.path for spec in grads.signature.specs}
            chosen = tuple(k for k, spec in enumerate(signature.specs) if spec.path in paths)
            some = gathering.of_some(chosen)
        compared, data = bool(tape and tape.backward), here.roles.data
        reduce = functools.partial(some.scatter_gradient, grads.arrays, data, in_step=compared)
        if deferred is None or not compared:
            return reduce()
        deferred.append(first.plan.beside(lambda: placed([None] * count, chosen, reduce())))
        return [None] * len(chosen)

    token = tape and tape.token
    wholes = differentiable(
        first.group, "gather", flat, forward, backward, collective=None, complete=complete
    )
    if tape and tape.token is not token and tape.framework.tracked(tape.token):
        expected.append(None)
        tape.token = tape.framework.saving.signal(tape.token, expected.clear)
    return wholes


def refuse_mlx_checkpoint(tape: Tape) -> None:
    """A gather during MLX's backward pass means that a checkpoint took a Sharded for a constant."""
    if tape.backward and tape.framework.is_lazy:
        raise UsageError(
            "mx.checkpoint cannot follow gradients into a px.Sharded, so they would be zero. Leave "
            'it out, as gather="layer" recomputes each layer anyway, or call px.gather first.'
        )


def relayout(flat: FlatTree, layouts: Sequence[Layout | None]) -> list[Array]:
    """The arrays of `flat` in other layouts. Plain arrays must be the same on every rank."""
    arrays = list(flat.arrays)
    for k, (old, new) in enumerate(zip(flat.layouts, layouts, strict=True)):
        if old is new:
            continue
        x, done = arrays[k], len(old.splits) if old else 0
        source, nested = unread.source_of(x), not old or (new and new.splits[:done] == old.splits)
        # A rank that has used the array has read it, and then all must gather.
        if (
            old
            and not nested
            and not all(old.group(old.axes).all_gather_object("gather", bool(source)))
        ):
            one = FlatTree.of(Sharded(x, old))  # one at a time, so that few wholes are alive
            [x], done, source = gathering_of(one).gather([x]), 0, None
        if source:
            arrays[k] = _unread_part(source, new, old.shape if old else x.shape)
        else:
            arrays[k] = backends.of(x).compact(new.cut(backends.detach(x), done)) if new else x
        origins.follow(flat.arrays[k], arrays[k])
    return arrays


def _unread_part(source: unread.Source, layout: Layout | None, shape: Shape) -> Array:
    # A trial cuts the arguments again, and can use the parts that the real call has read.
    if scope.current().trial and (known := source.parts.get(layout)) is not None:
        return backends.of(known).trials.guarded(known)
    part = source.parts[layout] = unread.new(
        source, layout, layout.local_shape if layout else shape
    )
    return part


def split_tree(
    flat: FlatTree, mesh: Mesh | None, choose: Callable[[Spec], Split | None], release: bool = True
) -> Tree:
    """Add to each array the cut that `choose` gives for its path and whole shape, if any.

    With `release`, a module that has these whole arrays as its weights frees them, once the caller
    has dropped its own references.
    """
    layouts = []
    for spec, layout in zip(flat.signature.specs, flat.layouts, strict=True):
        whole = spec._replace(shape=layout.shape) if layout else spec
        split = choose(whole)
        layouts.append(with_split(layout, mesh, whole.shape, split) if split else layout)
    arrays = relayout(flat, layouts)
    for old, new in zip(flat.arrays, arrays, strict=True):
        if release and new is not old:
            origins.was_split(old)
    return flat.unflatten(wrap(arrays, tuple(layouts)))


def flat_split(axes: Axes, integers: Collection[Path] = ()) -> Callable[[Spec], Split | None]:
    """The choice of `shard`: every float array but scalars, and the arrays at `integers`."""
    split = Split("flat", axes)

    def choose(spec: Spec) -> Split | None:
        chosen = dtypes.is_inexact(spec.dtype) or spec.path in integers
        return split if spec.shape and chosen else None

    return choose


def integer_weights(flat: FlatTree) -> set[Path]:
    """The paths of a module's quantized weights that have no flat cut yet.

    Other integers, such as tokens or a random key, are indexed by code that needs them whole.
    """
    found = set()
    for k in flat.signature.derived(_unsharded_integers):
        if origins.is_shared(x := flat.arrays[k]) or unread.is_unread(x):
            found.add(flat.signature.specs[k].path)
    return found


def _unsharded_integers(signature: Signature) -> list[int]:
    return [
        k
        for k, (spec, x) in enumerate(zip(signature.specs, signature.layouts, strict=True))
        if spec.shape and spec.dtype.kind in "iu" and not (x and x.splits[-1].kind == "flat")
    ]


@eager
@direct.entry
def scatter(
    tree: Tree,
    axis: AxisName = "dp",
    *,
    init: Callable[[str, Any], Array] | None = None,
    mesh: Mesh | None = None,
) -> Tree:
    """Split the tree's float arrays and quantized weights, as `shard` would. Every rank calls it.

    Args:
        tree: the same on every rank. Its arrays may be on torch's meta device.
        axis: a mesh axis, or a tuple of them.
        init: `init(dotted_path, array)` makes each whole array instead, one at a time, for a model
            that no rank can hold. Then the tree's own values are never read or computed.
        mesh: found as for `pmap`.

    To train a new model that no rank can hold, build it on torch's meta device, with real buffers,
    and pass `init`. MLX's modules are lazy already. To start one from a file instead, call
    `px.load(path, like=px.scatter(params))`, on MLX with an `init` that gives zeros.
    """
    axes = names(axis)
    mesh = MeshFinder("scatter", axes, mesh).find(scope.current())
    if direct.wanted(mesh):
        return direct.call(mesh, scatter, (tree, axis), {"init": init, "mesh": mesh})
    group = group_of(mesh, axes)

    def split(value: Tree, name: str) -> Tree:
        flat = FlatTree.of(value)
        check_replicated(group, "scatter", [Replicated(name, flat, _SAME)], True, None)
        return on_device(mesh, split_tree(flat, mesh, flat_split(axes, integer_weights(flat))))

    return split(tree, "tree") if init is None else _made_by(init, tree, split)


def _made_by(init: Callable[[str, Any], Array], value: Tree, split: Callable[..., Tree]) -> Tree:
    leaves, treedef = tree.flatten(value)
    paths = treedef.paths()
    signature = FlatTree(leaves, treedef).signature
    for i in (i for i in signature.arrays if not isinstance(leaves[i], Sharded)):
        old, name = leaves[i], tree.dotted(paths[i])
        leaves[i] = init(name, old)
        if not backends.is_array(leaves[i]) or leaves[i].shape != old.shape:
            found = getattr(leaves[i], "shape", type(leaves[i]).__name__)
            raise UsageError(
                f'scatter: init must return an array of shape {list(old.shape)} for "{name}", '
                f"but returned {found}"
            )
        origins.follow(old, leaves[i])
        leaves[i] = split(leaves[i], tree.show(paths[i], "tree"))
        origins.follow(old, getattr(leaves[i], "local", leaves[i]))
        origins.was_split(old)
    return treedef.unflatten(leaves)
