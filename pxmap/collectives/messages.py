"""Trees from one rank to another: the wire format, and `send` and `recv`.

A message is a pickled note, followed by each array's bytes. The note holds the tree with a `_Slot`
in place of each array, so a rank of any framework can read it.
"""

import collections
import dataclasses
import functools
import pickle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pxmap import tree as trees
from pxmap.backends import Array, Backend, eager
from pxmap.backends.types import Shape
from pxmap.collectives.autodiff import differentiable
from pxmap.collectives.calls import Call, Handle
from pxmap.collectives.flat_tree import FlatTree, Signature, placed
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.mesh import AxisName
from pxmap.runtime import runtime
from pxmap.tree import Tree, TreeDef

_HEADERS_KEPT = 8


class _Slot:
    """An array's place in a tree. `apart` is "numpy" or "cpu" if it is off its sender's device."""

    def __init__(self, index: int, shape: Shape, dtype: np.dtype, apart: str | None) -> None:
        self.index, self.shape, self.dtype, self.apart = index, shape, dtype, apart


class _Header(NamedTuple):
    leaves: list[Any]
    treedef: TreeDef
    #: In the order of the buffers, and the position of each among the leaves.
    slots: list[_Slot]
    positions: list[int]
    nbytes: int


def _headers(signature: Signature, device: str) -> dict[str, bytes]:
    """The headers made for a signature so far, by the values of the leaves that are not arrays."""
    return {}


def _write_header(flat: FlatTree, device: str) -> bytes:
    headers = flat.signature.derived(_headers, device)
    values = repr(list(map(flat.leaves.__getitem__, flat.signature.others)))
    if values not in headers:
        if len(headers) >= _HEADERS_KEPT:
            headers.clear()
        slots = []
        for k, spec in enumerate(flat.signature.specs):
            apart = spec.device != device and spec.device in ("numpy", "cpu")
            slots.append(_Slot(k, spec.shape, spec.dtype, spec.device if apart else None))
        skeleton = flat.unflatten(slots)
        try:  # by name where possible, so that the other rank gets its own classes
            headers[values] = pickle.dumps((skeleton, flat.signature.nbytes))
        except (pickle.PicklingError, AttributeError):
            headers[values] = cloudpickle.dumps((skeleton, flat.signature.nbytes))
    return headers[values]


@functools.lru_cache(maxsize=256)
def _read_header(header: bytes) -> _Header:
    skeleton, nbytes = pickle.loads(header)
    leaves, treedef = trees.flatten(skeleton)
    found = sorted((x.index, i) for i, x in enumerate(leaves) if type(x) is _Slot)
    return _Header(leaves, treedef, [leaves[i] for _, i in found], [i for _, i in found], nbytes)


@dataclasses.dataclass
class Message:
    header: _Header
    #: A Python value that travels with the tree.
    extra: Any
    #: The arrays' values, once `Messenger.fill` has received them.
    buffers: list[np.ndarray]

    def unpack(self, backend: Backend, device: str) -> FlatTree:
        """The tree. The arrays that were on the sender's device are now on this one."""
        leaves, treedef, slots, positions, _ = self.header
        arrays = [
            x if slot.apart == "numpy" else backend.from_host(x, slot.apart or device)
            for slot, x in zip(slots, self.buffers, strict=True)
        ]
        return FlatTree(placed(leaves, positions, arrays), treedef)


class Messenger:
    """A group's messages for one purpose, which never mix with those of another.

    `prefix` starts the names of its counters, and `waiting` counts the time spent idle.
    """

    def __init__(self, group: Group, purpose: str, prefix: str, waiting: str) -> None:
        self.group, self.channel = group, group.messages(purpose)
        self.sending, self.receiving, self.waiting = f"{prefix}send", f"{prefix}recv", waiting

    def post(
        self, peer: int, flat: FlatTree, extra: Any, device: str = "", copy: bool = False
    ) -> None:
        """Start sending a tree of arrays, numbers and strings. It never waits.

        Without `copy`, the arrays must not change until they have left.
        """
        flat.evaluate()
        pairs = zip(flat.signature.specs, flat.arrays, strict=True)
        flatten = np.ndarray.flatten if copy else np.ndarray.ravel
        buffers = [flatten(spec.backend.host(x)) for spec, x in pairs]
        note = pickle.dumps((_write_header(flat, device), extra))
        post = functools.partial(self.channel.post, peer, note, buffers)
        self.group.run(self.sending, flat.signature.nbytes, post)
        self.channel.unfinished()  # lets go of the arrays that have left

    def next(self, peer: int) -> Message:
        """Wait for the start of the next message from `peer`. A call of `fill` must follow."""
        take = functools.partial(self.channel.take_note, peer)
        header, extra = pickle.loads(self.group.run(self.receiving, 0, take, self.waiting))
        return Message(_read_header(header), extra, [])

    def fill(self, peer: int, message: Message, buffers: list[np.ndarray] | None = None) -> None:
        """Receive the message's arrays, into these contiguous buffers or into new ones."""
        message.buffers = buffers or [np.empty(x.shape, x.dtype) for x in message.header.slots]
        take = functools.partial(self.channel.take, peer, list(map(np.ravel, message.buffers)))
        self.group.run(self.receiving, message.header.nbytes, take)

    def flush(self) -> None:
        """Wait until all that was posted has left."""
        self.group.run(self.sending, 0, self.channel.flush, self.waiting)


class _Unfinished(dict[tuple[tuple[int, ...], int], collections.deque[Handle]]):
    """The unfinished receives by group and peer, oldest first, to match the sends in order."""


def _messenger(group: Group) -> Messenger:
    return Messenger(group, "send", "", "agree")


def _post(group: Group, peer: int, flat: FlatTree) -> list[Array]:
    texts = [flat.leaves[i] for i in flat.signature.values]
    # A copy, so that send returns at once: two ranks may each send before they receive.
    _messenger(group).post(peer, flat, (flat.signature.describe(), texts), copy=True)
    pairs = zip(flat.signature.specs, flat.arrays, strict=True)
    return [spec.backend.zeros(spec.shape, x) for spec, x in pairs]


def _take(group: Group, peer: int, like: FlatTree, into: FlatTree | None = None) -> list[Array]:
    """The next arrays from `peer`. Strings that came with them go to the leaves of `into`."""
    messenger = _messenger(group)
    message = messenger.next(peer)
    (sent, texts), expected = message.extra, like.signature.describe()
    for leaf in sent | expected:
        if sent.get(leaf) != expected.get(leaf):
            messenger.fill(peer, message)  # or the next recv would read this one's data
            raise UsageError(
                f'recv along "{group.name}": rank {group.ranks[peer]} sent {leaf} as '
                f"{sent.get(leaf, 'missing')}, but here it is {expected.get(leaf, 'missing')}. "
                "Pass a tree with the keys, shapes and dtypes that were sent."
            )
    if into:
        into.leaves[:] = placed(into.leaves, into.signature.values, texts)
    outputs = [x.backend.output(x.shape, x.dtype, x.device) for x in like.signature.specs]
    messenger.fill(peer, message, [output.host for output in outputs])
    return [output.finish() for output in outputs]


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


@eager
def send(tree: Tree, axis_name: AxisName, dst: int, *, wait: bool = True) -> Any:
    """Send a copy of the tree to position `dst`. It does not wait for the matching `recv`.

    So `wait=False` changes only the result, to a handle that is done already.
    """
    call = Call("send", tree, axis_name)
    _transfer(call, _peer(call, dst, "dst"), _post, _take)
    return None if wait else Handle(lambda: True, lambda: None)


@eager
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
        return call.result(_transfer(call, peer, take, _post), None)

    def done() -> bool:
        while handle in queue and call.group.messages("send").has_note(peer):
            queue[0].wait()
        return handle not in queue

    handle = Handle(done, finish)
    queue.append(handle)
    return handle.wait() if wait else handle
