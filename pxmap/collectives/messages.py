"""send and recv: trees from one rank to another."""

import collections
import functools
import pickle
from typing import Any

import numpy as np

from pxmap.backends import Array, eager
from pxmap.collectives.autodiff import differentiable
from pxmap.collectives.calls import Call, Handle
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.mesh import AxisName
from pxmap.tree import Tree

# Unfinished receives from each peer, oldest first, so that they match the sends in order.
_waiting: dict[Any, collections.deque[Handle]] = collections.defaultdict(collections.deque)


def _post(group: Group, peer: int, flat: FlatTree) -> list[Array]:
    flat.evaluate()
    pairs = list(zip(flat.signature.specs, flat.arrays, strict=True))
    # Copies, so that send returns at once: two ranks may each send before they receive.
    buffers = [spec.backend.host(x).flatten() for spec, x in pairs]
    texts = [flat.leaves[i] for i in flat.signature.values]
    note = pickle.dumps((flat.signature.describe(), texts, [x.nbytes for x in buffers]))
    channel = group.messages("send")
    group.run("send", sum(x.nbytes for x in buffers), lambda: channel.post(peer, note, buffers))
    channel.unfinished()
    return [spec.backend.zeros(spec.shape, x) for spec, x in pairs]


def _take(group: Group, peer: int, like: FlatTree, into: FlatTree | None = None) -> list[Array]:
    """The next arrays from `peer`. Strings that came with them go to the leaves of `into`."""
    channel, specs = group.messages("send"), like.signature.specs
    note = group.run("recv", 0, lambda: channel.take_note(peer), "agree")
    (sent, texts, sizes), expected = pickle.loads(note), like.signature.describe()
    for leaf in sent | expected:
        if sent.get(leaf) != expected.get(leaf):
            # Dropped, or the next recv would read this one's data.
            group.run("recv", 0, lambda: channel.take(peer, [np.empty(n, "u1") for n in sizes]))
            raise UsageError(
                f'recv along "{group.name}": rank {group.ranks[peer]} sent {leaf} as '
                f"{sent.get(leaf, 'missing')}, but here it is {expected.get(leaf, 'missing')}. "
                "Pass a tree with the keys, shapes and dtypes that were sent."
            )
    if into:
        for i, text in zip(into.signature.values, texts, strict=True):
            into.leaves[i] = text
    outputs = [spec.backend.output(spec.shape, spec.dtype, spec.device) for spec in specs]
    buffers = [output.host.reshape(-1) for output in outputs]
    group.run("recv", sum(x.nbytes for x in buffers), lambda: channel.take(peer, buffers))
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
    queue = _waiting[call.group.ranks, peer]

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
