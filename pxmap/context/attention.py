"""The attention of some of a sequence's queries, over all of its keys."""

import numpy as np

from pxmap import backends
from pxmap.backends import Array, devices
from pxmap.backends.attention import Attention
from pxmap.context.runs import Share
from pxmap.mesh.layout import take

# A kernel that is given a mask computes all that it masks. Runs of so many queries limit that.
_TILE = 1024


def _along(x: Array, dim: int, start: int, stop: int) -> Array:
    """A run of a dimension that is counted from the end, unless it is one to broadcast."""
    whole = x.ndim < -dim or x.shape[dim] in (1, stop - start)
    return x if whole else take(x, x.ndim + dim, start, stop)


def of_run(call: Attention, q: Array, start: int) -> Array:
    """The result for the queries `q`, the first of which is at `start` among all queries."""
    stop, keys, mask, offset = start + q.shape[-2], call.k.shape[-2], call.mask, call.offset
    first, last = 0, keys
    if offset is not None and start + offset >= 0:  # keys that none of them sees are left out
        last = min(stop + offset, keys)
        first = max(start + offset - call.window + 1, 0) if call.window else 0
    k, v = _along(call.k, -2, first, last), _along(call.v, -2, first, last)
    if mask is not None:
        mask = _along(_along(mask, -2, start, stop), -1, first, last)
    narrower = call.window is not None and last - first > call.window
    plain = mask is None and call.segments is None and not narrower
    if plain and offset is not None and last == stop + offset and start + offset >= 0:
        return call.kernel(q, k, v, None, True)
    rules = []
    if offset is not None:
        here = backends.like(q, np.arange(start + offset, stop + offset, dtype=np.int32))[:, None]
        there = backends.like(q, np.arange(first, last, dtype=np.int32))
        rules += [there <= here, *([there > here - call.window] if call.window else [])]
    if (ids := call.segments) is not None:
        shift = keys - call.q.shape[-2] if offset is None else offset
        rules.append(
            ids[:, None, start + shift : stop + shift, None] == ids[:, None, None, first:last]
        )
    for rule in rules:
        mask = rule if mask is None else backends.of(q).attention.masked(mask, rule)
    return call.kernel(q, k, v, mask, False)


def of_share(call: Attention, q: Array, share: Share) -> Array:
    """The result for this rank's queries `q`. All of `call` but its own queries is whole."""
    framework, results, used = backends.of(q), [], 0
    skips = devices.is_async(framework.device(q)) and call.mask is None and call.segments is None
    tiled = call.offset is not None and (call.window or not skips)
    for start, stop in share.runs:
        for at in range(start, stop, step := _TILE if tiled else stop - start):
            count = min(step, stop - at)
            results.append(of_run(call, take(q, q.ndim - 2, used, used := used + count), at))
    return framework.concatenate(results, -2)


def with_all_keys(call: Attention, share: Share) -> Attention:
    """A call that a block has made on this rank's positions, with the keys of all."""
    k, v = share.join([call.k, call.v], -2)

    def whole(x: Array | None) -> Array | None:
        return share.join([x], -1)[0] if x is not None and x.shape[-1] == share.count else x

    # The keys stand for the queries, whose length is all that is read.
    return call._replace(q=k, k=k, v=v, mask=whole(call.mask), segments=whole(call.segments))
