"""The public collectives, `send` and `recv`, and the functions that tell a rank where it is."""

import collections
import functools
import itertools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap.backends import Array, Backend, callback, dtypes, is_array
from pxmap.backends.types import Shape
from pxmap.collectives import buckets, ops, parcels, plain, provenance
from pxmap.collectives.calls import Call, Handle, History, differentiable, group_named
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec, placed
from pxmap.collectives.ops import as_weight
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import background, scope
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import padded, resized, take
from pxmap.mesh.mesh import AxisName, names
from pxmap.runtime import runtime
from pxmap.transport.base import even_bounds
from pxmap.tree import Path, Tree, flatten, show, spread

IndexGroups: TypeAlias = Sequence[Sequence[int]] | None

_PADDING = (
    "If the ranks have padded to different lengths, call px.all_gather(x, axis, tiled=True, "
    "pad_value=...). A step can return that, with None for it in out_axes."
)


def _dtypes(signature: Signature) -> set[np.dtype]:
    return {spec.dtype for spec in signature.specs}


def _reduced(call: Call) -> set[int]:
    """The leaf positions of what `px.value_and_grad` has reduced along the call's axes."""
    step, flat, found = call.scope.call, call.flat, set[int]()
    if step is None or not step.reduced:
        return found
    known = provenance.already_reduced(flat.arrays, call.group.axes)
    for i, spec, how in zip(flat.signature.arrays, flat.signature.specs, known, strict=True):
        if how == "mean" and not spec.shape and call.operation != "pmean":
            call.refuse(
                spec.path,
                "has been averaged over the batch by px.value_and_grad, so the ranks' own values "
                f"are gone. Remove the {call.operation} from a loss or a gradient. In aux, return "
                "a total as px.Sum, and per-row values for a maximum or a minimum.",
            )
        if how:
            found.add(i)
    if found and call.operation == "psum":
        History.of(step).note(skipped=True)
    return found


def _reduction(operation: str, tree: Tree, axis_name: AxisName, groups: IndexGroups) -> Call:
    """A call that leaves out what is already one value for all of its ranks."""
    call = Call(operation, tree, axis_name, groups, elementwise=True)
    if call.group.size == 1:
        return call
    axes, whole = set(call.group.axes), _reduced(call)
    for i, x in call.sharded.items():
        if i in whole or axes.isdisjoint(x._layout.axes):
            continue  # or the ranks hold the same part
        if operation == "psum" or not axes.issubset(x._layout.axes):
            call.refuse(
                call.flat.signature.paths[i],
                f"is split {x._layout}, so the ranks hold different parts of one array. A gradient "
                "from px.grad is already the whole batch's. Otherwise call px.gather first.",
            )
        whole.add(i)
    call.keep(sorted(whole))
    return call


def _of_real_floats(signature: Signature) -> Backend | None:
    """The backend of a tree of nothing but real floats, if it computes when it is called."""
    real = all(dtypes.is_inexact(x) and x.kind != "c" for x in _dtypes(signature))
    if real and len(signature.by_backend) == 1 and not (signature.others or signature.sharded):
        return None if signature.lazy else signature.specs[0].backend
    return None


def _plain(operation: str, tree: Tree, axis_name: AxisName, op: str) -> list[Tree]:
    """The result, in a list, if the call is so plain that a `Call` would have nothing to do.

    That is a tree of floats that autodiff does not follow, outside of any transform. The ranks
    make the same handshake either way, so they need not all come this way.
    """
    here = runtime.scopes[-1]
    if here.call or here.tape or here.hooks or here.microbatch or here.roles.data:
        return []
    if here.mesh is None or type(axis_name) is not str:
        return []
    group, flat = group_of(here.mesh, (axis_name,)), FlatTree.of(tree)
    backend = flat.signature.derived(_of_real_floats)
    if backend is None or group.size == 1:
        return []
    if (
        backend.has_autodiff
        and backend.recording()
        and set(map(backend.tracked, flat.arrays)) != {False}
    ):
        return []
    arrays, _ = ops.all_reduce(group, operation, flat, op)
    return arrays if flat.arrays[0] is tree else [flat.unflatten(arrays)]


def _count_bools(call: Call) -> None:
    if np.dtype(bool) in call.flat.signature.derived(_dtypes):
        call.map(lambda s, x: s.backend.cast(x, np.dtype(np.int32)) if s.dtype.kind == "b" else x)


@callback
def psum(
    tree: Tree, axis_name: AxisName, *, axis_index_groups: IndexGroups = None, wait: bool = True
) -> Any:
    """The sum of each array over the ranks along an axis. Booleans are counted, as int32.

    A gradient or a `px.Sum` from `px.value_and_grad` is the whole batch's, and stays as it is.

    >>> psum({"n": 3}, "dp")  # in a single process, every axis has size one
    {'n': 3}
    """
    if wait and axis_index_groups is None and (quick := _plain("psum", tree, axis_name, "sum")):
        return quick[0]
    call = _reduction("psum", tree, axis_name, axis_index_groups)
    # `psum(1)` counts the ranks, unless the 1 may be a rank's count of rows.
    here = call.scope
    if type(tree) is int and tree == 1 and call.along_data and here.call and min(here.counts) > 1:
        History.of(here.call).note(counted=call.group.size > 1)
    _count_bools(call)
    call.cut_if_absent()
    group, weight = call.group, int(not call.absent)
    return call.run(
        lambda flat: ops.all_reduce(group, "psum", flat, "sum", weight)[0],
        lambda flat: ops.all_reduce(group, "psum's gradient", flat)[0],
        wait,
    )


@callback
def pmean(
    tree: Tree,
    axis_name: AxisName,
    *,
    weight: Any = None,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """The mean of each array over the ranks along an axis.

    Along a data axis, a rank weighs as many rows as it holds; elsewhere ranks weigh equally.
    `weight` overrides both. A rank of weight 0 is left out, even if it holds NaN. A weight on the
    arrays' GPU is not read, so a negative one, or all zeros, then give NaN instead of an error.
    """
    usual = wait and axis_index_groups is None and weight is None
    if usual and (quick := _plain("pmean", tree, axis_name, "mean")):
        return quick[0]
    call = _reduction("pmean", tree, axis_name, axis_index_groups)
    if not all(map(dtypes.is_inexact, call.flat.signature.derived(_dtypes))):
        call.map(lambda spec, x: x if dtypes.is_inexact(spec.dtype) else x / 1)
    if weight is None:
        weight = call.rows if call.along_data else 1
    # The host must know whether to cut the gradient, where 0 times NaN would be NaN.
    specs, arrays = call.flat.signature.specs, call.flat.arrays
    device = buckets.device_of(call.flat.signature) if is_array(weight) else None
    if device and specs[0].backend.recording() and any(map(specs[0].backend.tracked, arrays)):
        device = None
    weight = None if call.absent else as_weight(weight, "pmean's weight", device)
    if not ops.told(weight):
        call.map(lambda spec, x: spec.backend.detach(x))
    group, share = call.group, 0.0

    def forward(flat: FlatTree) -> list[Array]:
        nonlocal share
        results, weights = ops.all_reduce(group, "pmean", flat, "mean", weight)
        if is_array(weights):
            share = weights[group.index] / weights.sum()
        else:
            share = (weights[group.index] or 0) / (sum(filter(None, weights)) or 1)
        return results

    def backward(flat: FlatTree) -> list[Array]:
        means, _ = ops.all_reduce(group, "pmean's gradient", flat, "mean")
        return [x * (share * group.size) for x in means]

    return call.run(forward, backward, wait)


def _extreme(op: str, tree: Tree, axis_name: AxisName, groups: IndexGroups, wait: bool) -> Any:
    if wait and groups is None and (quick := _plain(f"p{op}", tree, axis_name, op)):
        return quick[0]
    call = _reduction(f"p{op}", tree, axis_name, groups)
    for spec in call.flat.signature.specs:
        if spec.dtype.kind == "c":
            call.refuse(spec.path, "is complex, and complex numbers have no order")
    call.cut_if_absent()
    group, weight = call.group, int(not call.absent)
    holds: dict[Path, Array] = {}

    def forward(flat: FlatTree) -> list[Array]:
        results, _ = ops.all_reduce(group, f"p{op}", flat, op, weight)
        # Compared now, because either array may be changed in place before the backward pass.
        for spec, own, extreme in zip(flat.signature.specs, flat.arrays, results, strict=True):
            if spec.backend.is_lazy:  # a lazy comparison would keep both alive
                own, extreme = spec.backend.host(own), spec.backend.host(extreme)
            holds[spec.path] = own == extreme
        return results

    def backward(flat: FlatTree) -> list[Array]:
        # The ranks that hold the extreme value share its gradient equally.
        hits = []
        for spec, like in zip(flat.signature.specs, flat.arrays, strict=True):
            hit = holds[spec.path]
            hit = hit if backends.of(hit) is spec.backend else backends.like(like, np.asarray(hit))
            hits.append(spec.backend.cast(hit, spec.dtype) * weight)
        totals, _ = ops.all_reduce(group, f"p{op}'s gradient", flat)
        ties, _ = ops.all_reduce(group, f"p{op}'s gradient", flat.replace(hits))
        return [total * hit / n for total, hit, n in zip(totals, hits, ties, strict=True)]

    return call.run(forward, backward, wait, linear=False)


@callback
def pmax(
    tree: Tree, axis_name: AxisName, *, axis_index_groups: IndexGroups = None, wait: bool = True
) -> Any:
    """The elementwise maximum over the ranks along an axis. NaN wins. Ties share the gradient."""
    return _extreme("max", tree, axis_name, axis_index_groups, wait)


@callback
def pmin(
    tree: Tree, axis_name: AxisName, *, axis_index_groups: IndexGroups = None, wait: bool = True
) -> Any:
    """The elementwise minimum over the ranks along an axis. NaN wins. Ties share the gradient."""
    return _extreme("min", tree, axis_name, axis_index_groups, wait)


@callback
def psum_scatter(
    tree: Tree,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """`psum`, of which each rank gets only its own part along `scatter_dimension`.

    That dimension has one entry per rank, and is dropped. With `tiled` it has any length, and is
    cut into runs that differ by at most one, longer runs first.
    """
    call = Call("psum_scatter", tree, axis_name, axis_index_groups)
    _count_bools(call)
    call.cut_if_absent()
    group, weight = call.group, int(not call.absent)
    dims = call.dims(scatter_dimension, "scatter_dimension")
    lengths: ops.Lengths = {}
    for spec in call.flat.signature.specs:
        length = spec.shape[dims[spec.path]]
        if not tiled and length != group.size:
            call.refuse(spec.path, f"is {spec}, but needs {group.size} entries, or tiled=True")
        lengths[spec.path] = [b - a for a, b in itertools.pairwise(even_bounds(length, group.size))]

    def drop(spec: Spec, x: Array) -> Array:
        return x.squeeze(dims[spec.path])

    return call.run(
        lambda flat: ops.reduce_scatter(group, "psum_scatter", flat, dims, lengths, weight),
        lambda flat: ops.all_gather(group, "psum_scatter's gradient", flat, dims)[0],
        wait,
        after=None if tiled else drop,
    )


def axis_index(axis_name: AxisName) -> int:
    """This rank's position along an axis of the enclosing mesh, or else in the whole job."""
    if trial := scope.current().trial:
        trial.asked_for_layout = True
    return group_named(axis_name).index


def axis_size(axis_name: AxisName) -> int:
    """The number of ranks along an axis of the enclosing mesh, or else in the whole job."""
    group, here = group_named(axis_name), scope.current()
    if here.trial:
        here.trial.asked_for_layout = True
    if here.call and group.size > 1 and not set(group.axes).isdisjoint(here.roles.data):
        History.of(here.call).note(counted=True)
    return group.size


@callback
def barrier(axis_name: AxisName | None = None, *, wait: bool = True) -> Any:
    """Return once every rank along the axis, or by default of the whole mesh, has called it."""
    if mesh := scope.current().mesh:
        group = group_of(mesh, tuple(mesh.shape) if axis_name is None else names(axis_name))
    else:
        group = group_named("dp" if axis_name is None else axis_name)

    def meet() -> None:
        group.handshake("barrier", None, dict, None)

    if not wait and group.size > 1 and background.available():
        future = background.submit(meet)
        return Handle(future.done, future.result)
    meet()
    return None if wait else Handle(lambda: True, lambda: None)


def _with_new_dim(shape: Shape, dim: int) -> Shape:
    return (*shape[:dim], 1, *shape[dim:])


def _pad_alike(call: Call, dims: dict[Path, int], pad_value: Tree) -> None:
    """Give each array the widest shape that any rank has, but for its length along `dims`."""
    specs = call.flat.signature.specs
    paths = [spec.path for spec in specs]
    fills = dict(zip(paths, spread(pad_value, paths, "pad_value", "tree"), strict=True))
    for spec in specs:
        fill = fills[spec.path]
        if fill is not None and not dtypes.holds(spec.dtype, fill):
            call.refuse(spec.path, f"is {spec}, which cannot hold pad_value={fill!r}")
    shapes = {spec.path: spec.shape for spec in specs}
    terms = {show(s.path, "tree"): f"{len(s.shape)}-D, padded with {fills[s.path]}," for s in specs}
    told = call.group.handshake("all_gather", terms, terms.copy, None if call.absent else shapes)

    def pad(spec: Spec, x: Array) -> Array:
        if (fill := fills[spec.path]) is None or not any(told):
            return x
        widest = tuple(map(max, zip(*(each[spec.path] for each in told if each), strict=True)))
        shape = resized(widest, dims[spec.path], spec.shape[dims[spec.path]])
        return padded(x[tuple(map(slice, shape))], shape, fill)  # a placeholder may be wider

    call.map(pad)


@callback
def all_gather(
    tree: Tree,
    axis_name: AxisName,
    *,
    axis: int = 0,
    tiled: bool = False,
    pad_value: Tree = None,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """Every rank's arrays, in rank order, stacked along a new dimension `axis`.

    With `tiled` they are concatenated along `axis` instead, and their lengths may differ. With a
    `pad_value`, or a tree prefix of them, so may all other lengths: arrays are padded at the end.

    **Plain values.** A string, a path, a set or a list of them comes back as a list with an entry
    for each rank, and a number as an array. With `tiled`, a list that holds no array is a run of
    rows, of any length and content, and the ranks' lists are joined. So keep fields in a dict or a
    tuple. A lone string must then be the same on all ranks, and stays as it is.

    >>> all_gather({"name": "a"}, "dp"), all_gather([{"id": 7, "text": "a"}], "dp", tiled=True)
    ({'name': ['a']}, [{'id': 7, 'text': 'a'}])
    """
    values = plain.to_gather(tree, tiled, wait)
    call = Call("all_gather", values.rest, axis_name, axis_index_groups)
    gathered = plain.gathered(values, call, tiled)
    group, dims = call.group, call.dims(axis, "axis", extra=not tiled)
    if not tiled:
        call.map(lambda spec, x: x.reshape(_with_new_dim(spec.shape, dims[spec.path])))
    if pad_value is not None:
        _pad_alike(call, dims, pad_value)
    call.cut_if_absent()
    if call.absent and group.size > 1:
        call.map(lambda spec, x: take(x, dims[spec.path], 0, 0))
    lengths: ops.Lengths = {}

    def forward(flat: FlatTree) -> list[Array]:
        try:
            results, found = ops.all_gather(group, "all_gather", flat, dims)
        except MismatchError as error:
            if pad_value is None and any(x.ndim > 1 for x in flat.arrays):
                error.add_note(_PADDING)
            raise
        lengths.update(found)
        return results

    result = call.run(
        forward,
        lambda flat: ops.reduce_scatter(group, "all_gather's gradient", flat, dims, lengths),
        wait,
    )
    return values.restored(result, gathered, wait)


@callback
def all_to_all(
    tree: Tree,
    axis_name: AxisName,
    split_axis: int = 0,
    concat_axis: int = 0,
    *,
    tiled: bool = False,
    axis_index_groups: IndexGroups = None,
    wait: bool = True,
) -> Any:
    """Send entry `r` along `split_axis` to rank `r`, and stack what arrives along `concat_axis`.

    With `tiled`, `split_axis` is cut into equal runs, and what arrives is concatenated.
    """
    call = Call("all_to_all", tree, axis_name, axis_index_groups)
    group = call.group
    split, join = call.dims(split_axis, "split_axis"), call.dims(concat_axis, "concat_axis")
    for spec in call.flat.signature.specs:
        length = spec.shape[split[spec.path]]
        if length % group.size if tiled else length != group.size:
            need = f"a multiple of {group.size}" if tiled else f"{group.size}, or tiled=True"
            call.refuse(spec.path, f"is {spec}, but its length along split_axis must be {need}")

    def make_room(spec: Spec, x: Array) -> Array:
        path = spec.path
        if split[path] == join[path]:
            return x
        if split[path] < join[path]:
            join[path] += 1
        else:
            split[path] += 1
        return x.reshape(_with_new_dim(spec.shape, join[path]))

    def drop(spec: Spec, x: Array) -> Array:
        return x if split[spec.path] == join[spec.path] else x.squeeze(split[spec.path])

    if not tiled:
        call.map(make_room)
    return call.run(
        lambda flat: ops.all_to_all(group, "all_to_all", flat, split, join),
        lambda flat: ops.all_to_all(group, "all_to_all's gradient", flat, join, split),
        wait,
        after=None if tiled else drop,
    )


@callback
def ppermute(
    tree: Tree, axis_name: AxisName, perm: Iterable[tuple[int, int]], *, wait: bool = True
) -> Any:
    """Move arrays along (source, destination) pairs. A rank that is no destination gets zeros."""
    call = Call("ppermute", tree, axis_name)
    pairs = [(call.position(a, "a source"), call.position(b, "a destination")) for a, b in perm]
    reverse = [(b, a) for a, b in pairs]
    if len(dict(pairs)) < len(pairs) or len(dict(reverse)) < len(pairs):
        raise UsageError(f"ppermute: perm names a source or a destination twice: {pairs}")
    group = call.group
    return call.run(
        lambda flat: ops.permute(group, "ppermute", flat, pairs),
        lambda flat: ops.permute(group, "ppermute's gradient", flat, reverse),
        wait,
        after=None if pairs else lambda spec, x: spec.backend.zeros(spec.shape, x),
    )


@callback
def broadcast(tree: Tree, axis_name: AxisName, root: int = 0, *, wait: bool = True) -> Any:
    """The tree of the rank at position `root`. The others pass arrays of the same shapes.

    For a part that holds no array, such as a string, a list or a dict of settings, they pass None
    or any other plain value.
    """
    values = plain.to_broadcast(tree, wait)
    call = Call("broadcast", values.rest, axis_name)
    group, root = call.group, call.position(root, "root")
    kind = f"a plain value from root {root}"
    roots = [x for (x,) in values.shared(call, lambda _: kind, group.index == root)]
    tape = call.scope.tape
    # Cut, or a zero gradient could meet NaN here. But in mx.checkpoint's second run, MLX would
    # then skip this rank's backward.
    if group.index != root and tape and not (tape.backward and tape.framework.is_lazy):
        call.map(lambda spec, x: spec.backend.detach(x))

    def backward(flat: FlatTree) -> list[Array]:
        totals, _ = ops.all_reduce(group, "broadcast's gradient", flat)
        pairs = zip(flat.signature.specs, totals, strict=True)
        return totals if group.index == root else [s.backend.zeros(s.shape, x) for s, x in pairs]

    result = call.run(lambda flat: ops.broadcast(group, "broadcast", flat, root), backward, wait)
    return values.restored(result, roots, wait)


class _Slot(NamedTuple):
    """An array of a message. `apart` is "numpy" or "cpu" if it is off its sender's device."""

    position: int
    shape: Shape
    dtype: np.dtype
    apart: str | None
    #: Whether it goes from device to device, and so is not among the message's bytes.
    direct: bool


def _slots(signature: Signature, device: str, direct: bool) -> tuple[list[_Slot], bytes]:
    slots = []
    for i, spec in zip(signature.arrays, signature.specs, strict=True):
        apart = spec.device if spec.device in {"numpy", "cpu"} - {device} else None
        slots.append(_Slot(i, spec.shape, spec.dtype, apart, direct and spec.device == device))
    return slots, pickle.dumps(slots)


_read_slots = functools.lru_cache(256)(pickle.loads)
_IN_NOTE_BYTES = 4096  # for so few, a second transfer costs more than copying them


class Message(NamedTuple):
    #: The tree with no arrays, where they belong, and a Python value.
    skeleton: Tree
    slots: list[_Slot]
    extra: Any
    #: The arrays' bytes, if they came in the note.
    data: list[bytes] | None
    #: By position, the arrays that have been received.
    buffers: dict[int, Array]

    def unpack(self, backend: Backend, device: str) -> FlatTree:
        """The tree. The arrays that were on the sender's device are now on this one."""
        leaves, treedef = flatten(self.skeleton)
        for i, _, _, apart, direct in self.slots:
            x = self.buffers[i]
            leaves[i] = x if direct or apart == "numpy" else backend.from_host(x, apart or device)
        return FlatTree(leaves, treedef)


class Messenger:
    """A group's messages for one purpose, which never mix with those of another.

    A message is a pickled note, followed by each array's bytes. The note holds the tree with a
    `_Slot` for each array, so a rank of any framework can read it.

    `prefix` starts the names of its counters, and `waiting` counts the time spent idle.
    """

    def __init__(self, group: Group, purpose: str, prefix: str, waiting: str) -> None:
        self.group, self.channel = group, group.messages(purpose)
        self.sending, self.receiving, self.waiting = f"{prefix}send", f"{prefix}recv", waiting

    def post(self, peer: int, flat: FlatTree, extra: Any, device: str, direct: bool) -> None:
        """Start sending a tree of numbers, strings and arrays that will not change. It never waits.

        With `direct`, the arrays on `device` are only announced, and the caller must send them.
        """
        flat.evaluate()
        slots, described = flat.signature.derived(_slots, device, direct)
        leaves = zip(flat.signature.specs, flat.arrays, slots, strict=True)
        buffers = [spec.backend.host(x).ravel() for spec, x, slot in leaves if not slot.direct]
        nbytes = sum(x.nbytes for x in buffers)
        data = [x.tobytes() for x in buffers] if nbytes <= _IN_NOTE_BYTES else None
        message = flat.unflatten([0] * len(slots)), described, extra, data
        try:  # by name where possible, so that the other rank gets its own classes
            note = pickle.dumps(message)
        except (pickle.PicklingError, AttributeError):
            note = cloudpickle.dumps(message)
        post = functools.partial(self.channel.post, peer, note, () if data else buffers)
        self.group.run(self.sending, nbytes, post)
        self.channel.unfinished()  # lets go of the arrays that have left

    def next(self, peer: int) -> Message:
        """Wait for the start of the next message from `peer`. A call of `fill` must follow."""
        take = functools.partial(self.channel.take_note, peer)
        note = self.group.run(self.receiving, 0, take, self.waiting)
        skeleton, slots, extra, data = pickle.loads(note)
        return Message(skeleton, _read_slots(slots), extra, data, {})

    def fill(self, peer: int, message: Message, buffers: list[np.ndarray] | None = None) -> None:
        """Receive the message's arrays, into these contiguous buffers or into new ones."""
        for k, slot in enumerate(x for x in message.slots if not x.direct):
            buffer = buffers[k] if buffers else np.empty(slot.shape, slot.dtype)
            message.buffers[slot.position] = buffer
        flat = [x.ravel() for x in message.buffers.values()]

        def take() -> None:
            if message.data is None:
                return self.channel.take(peer, flat)
            for x, data in zip(flat, message.data, strict=True):
                x[:] = np.frombuffer(data, x.dtype)

        self.group.run(self.receiving, sum(x.nbytes for x in flat), take)

    def flush(self) -> None:
        """Wait until all that was posted has left."""
        self.group.run(self.sending, 0, self.channel.flush, self.waiting)


class _Unfinished(dict[tuple[tuple[int, ...], int], collections.deque[Handle]]):
    """The unfinished receives by group and peer, oldest first, to match the sends in order."""


def _messenger(group: Group) -> Messenger:
    return Messenger(group, "send", "", "agree")


def _copy(values: np.ndarray) -> np.ndarray:
    copy = runtime.state(buckets.Pools).results.empty(values.shape, values.dtype)
    copy[...] = values
    return copy


def _post(group: Group, peer: int, flat: FlatTree) -> None:
    texts = [flat.leaves[i] for i in flat.signature.values]
    # A copy, so that send returns at once: two ranks may each send before they receive.
    flat.evaluate()
    pairs = list(zip(flat.signature.specs, flat.arrays, strict=True))
    place = parcels.place_of(group, flat.signature.specs)
    device = place.device if place else ""
    copy = flat.replace([x if s.device == device else _copy(s.backend.host(x)) for s, x in pairs])
    if place:
        parcels.keep(group, peer, place, [x for spec, x in pairs if spec.device == device])
    _messenger(group).post(peer, copy, (flat.signature.describe(), texts, place), device, True)


def _give(group: Group, peer: int, flat: FlatTree) -> list[Array]:
    """`_post`, as the transpose of `_take`: it leaves zeros here."""
    _post(group, peer, flat)
    return [backends.of(x).zeros(x.shape, x) for x in flat.arrays]


def _take(group: Group, peer: int, like: FlatTree, into: FlatTree | None = None) -> list[Array]:
    """The next arrays from `peer`. Strings that came with them go to the leaves of `into`."""
    messenger = _messenger(group)
    message = messenger.next(peer)
    (sent, texts, place), expected = message.extra, like.signature.describe()
    for leaf in sent | expected:
        if sent.get(leaf) != expected.get(leaf):
            messenger.fill(peer, message)  # or the next recv would read this one's data
            if place:
                blanks = [np.empty(x.shape, x.dtype) for x in message.slots if x.direct]
                parcels.fetch(group, peer, place, FlatTree.of(blanks).signature.specs)
            raise UsageError(
                f'recv along "{group.name}": rank {group.ranks[peer]} sent {leaf} as '
                f"{sent.get(leaf, 'missing')}, but here it is {expected.get(leaf, 'missing')}. "
                "Pass a tree with the keys, shapes and dtypes that were sent."
            )
    if into:
        into.leaves[:] = placed(into.leaves, into.signature.values, texts)
    specs, direct = like.signature.specs, [slot.direct for slot in message.slots]
    inline = (x for x, flag in zip(specs, direct, strict=True) if not flag)
    pool = runtime.state(buckets.Pools).results
    outputs = [pool.output(x.backend, x.shape, x.dtype, x.device) for x in inline]
    messenger.fill(peer, message, [output.host for output in outputs])
    kept = parcels.fetch(group, peer, place, [*itertools.compress(specs, direct)]) if place else []
    return [kept.pop(0) if flag else outputs.pop(0).finish() for flag in direct]


def _transfer(call: Call, peer: int, forward: Any, backward: Any) -> list[Array]:
    """Only px.value_and_grad can differentiate it: a send has no result for autodiff to follow."""
    group = call.group
    if call.scope.tape is None:
        return forward(group, peer, call.flat)
    return differentiable(
        group,
        call.operation,
        call.flat,
        lambda flat: forward(group, peer, flat),
        lambda flat: backward(group, peer, flat),
        collective=False,
    )


def _peer(call: Call, position: int, option: str) -> int:
    if call.position(position, option) == call.group.index:
        raise UsageError(f"{call.operation}: {option}={position} is this rank itself")
    return position


@callback
def send(tree: Tree, axis_name: AxisName, dst: int, *, wait: bool = True) -> Any:
    """Send a copy of the tree to position `dst`. It does not wait for the matching `recv`.

    So `wait=False` changes only the result, to a handle that is done already.

    Messages arrive in order, and two ranks may each send before they receive.

    On a GPU, NCCL carries the copy once the receiver is in `recv` and the sender next waits for any
    rank. It goes through host memory instead if that takes over 0.25 s, if either rank has a
    collective under way, or if the two share a GPU. `ppermute` always stays on the GPU.
    """
    call = Call("send", tree, axis_name)
    if call.scope.tape:
        _transfer(call, _peer(call, dst, "dst"), _give, _take)
    else:
        _post(call.group, _peer(call, dst, "dst"), call.flat)
    return None if wait else Handle(lambda: True, lambda: None)


@callback
def recv(like: Tree, axis_name: AxisName, src: int, *, wait: bool = True) -> Any:
    """The next tree that position `src` sent. `like` gives its shapes, dtypes and framework."""
    call = Call("recv", like, axis_name)
    peer = _peer(call, src, "src")
    call.flat.evaluate()  # raises under mx.compile, whose graph would keep the first message
    queue = runtime.state(_Unfinished).setdefault((call.group.ranks, peer), collections.deque())

    def finish() -> Tree:
        while queue[0] is not handle:
            queue[0].wait()
        queue.popleft()
        take = functools.partial(_take, into=call.flat)
        return call.result(_transfer(call, peer, take, _give), None)

    def done() -> bool:
        while handle in queue and call.group.messages("send").has_note(peer):
            queue[0].wait()
        return handle not in queue

    handle = Handle(done, finish)
    queue.append(handle)
    return handle.wait() if wait else handle
