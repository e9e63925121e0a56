"""Trees from one rank to another: the wire format, and `send` and `recv`.

A message is a pickled note, followed by each array's bytes. The note holds the tree with a `_Slot`
in place of each array, so a rank of any framework can read it.
"""

import collections
import functools
import pickle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap import tree as trees
from pxmap.backends import Array, Backend, eager
from pxmap.collectives.autodiff import differentiable
from pxmap.collectives.calls import Call, Handle
from pxmap.collectives.flat_tree import FlatTree, Spec, placed
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.mesh import AxisName
from pxmap.runtime import runtime
from pxmap.tree import Tree


class _Slot:
    """An array's place in a tree. `apart` is "numpy" or "cpu" if it is off its sender's device."""

    #: The array's values, once they have been received.
    buffer: Array

    def __init__(self, spec: Spec, device: str, direct: bool) -> None:
        self.shape, self.dtype, self.nbytes = spec.shape, spec.dtype, spec.nbytes
        self.apart = spec.device if spec.device in {"numpy", "cpu"} - {device} else None
        #: Whether it goes from device to device, and so is not among the message's bytes.
        self.direct = direct and spec.device == device


class Message(NamedTuple):
    #: The tree with slots, the same slots in the order of the buffers, and a Python value.
    skeleton: Tree
    slots: list[_Slot]
    extra: Any

    def unpack(self, backend: Backend, device: str) -> FlatTree:
        """The tree. The arrays that were on the sender's device are now on this one."""
        leaves, treedef = trees.flatten(self.skeleton)
        for i, x in enumerate(leaves):
            if type(x) is _Slot:
                as_is = x.direct or x.apart == "numpy"
                leaves[i] = x.buffer if as_is else backend.from_host(x.buffer, x.apart or device)
        return FlatTree(leaves, treedef)


class Messenger:
    """A group's messages for one purpose, which never mix with those of another.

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
        slots = [_Slot(spec, device, direct) for spec in flat.signature.specs]
        leaves = zip(flat.signature.specs, flat.arrays, slots, strict=True)
        buffers = [spec.backend.host(x).ravel() for spec, x, slot in leaves if not slot.direct]
        message = flat.unflatten(slots), slots, extra
        try:  # by name where possible, so that the other rank gets its own classes
            note = pickle.dumps(message)
        except (pickle.PicklingError, AttributeError):
            note = cloudpickle.dumps(message)
        post = functools.partial(self.channel.post, peer, note, buffers)
        self.group.run(self.sending, sum(x.nbytes for x in buffers), post)
        self.channel.unfinished()  # lets go of the arrays that have left

    def next(self, peer: int) -> Message:
        """Wait for the start of the next message from `peer`. A call of `fill` must follow."""
        take = functools.partial(self.channel.take_note, peer)
        return Message(*pickle.loads(self.group.run(self.receiving, 0, take, self.waiting)))

    def fill(self, peer: int, message: Message, buffers: list[np.ndarray] | None = None) -> None:
        """Receive the message's arrays, into these contiguous buffers or into new ones."""
        for k, slot in enumerate(slots := [x for x in message.slots if not x.direct]):
            slot.buffer = buffers[k] if buffers else np.empty(slot.shape, slot.dtype)
        take = functools.partial(self.channel.take, peer, [x.buffer.ravel() for x in slots])
        self.group.run(self.receiving, sum(x.nbytes for x in slots), take)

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
    flat.evaluate()
    copy = flat.replace([backends.of(x).host(x).copy() for x in flat.arrays])
    _messenger(group).post(peer, copy, (flat.signature.describe(), texts), "", False)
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
