"""What a transport is, and the collectives that follow from its one way of moving bytes."""

import abc
import itertools
import pickle
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from pxmap.transport.reduction import Reduction

#: Flat and contiguous: a numpy array, or a tensor if the transport is `on_device`.
Buffer: TypeAlias = Any
Buffers: TypeAlias = Sequence[Buffer]

# Below this, every rank reduces the whole buffer: one round costs less than two.
ONE_ROUND_BYTES = 32 * 1024
_RADIX = 4  # up to this many ranks share their notes in one round


def even_bounds(count: int, parts: int) -> list[int]:
    """Where to cut `count` items into runs that differ by at most one, longer runs first.

    >>> even_bounds(5, 3)
    [0, 2, 4, 5]
    """
    size, extra = divmod(count, parts)
    return [i * size + min(i, extra) for i in range(parts + 1)]


def split(buffer: Buffer, parts: int) -> list[Buffer]:
    return [buffer[a:b] for a, b in itertools.pairwise(even_bounds(len(buffer), parts))]


def empty(like: Buffer, count: int) -> Buffer:
    """A new buffer of the same dtype, in the same kind of memory."""
    return np.empty(count, like.dtype) if isinstance(like, np.ndarray) else like.new_empty(count)


class Transport:
    """Connects `size` ranks, of which this one is number `index`.

    All of them make the same calls in the same order, with sizes that match. A call that waits
    for more than `timeout` seconds raises `RankError`.
    """

    name: str
    index: int
    size: int
    timeout: float
    #: The most that goes to one peer at a time.
    piece_bytes: int
    #: Arrays of at least this size are worth reducing where they lie, instead of being packed.
    in_place_bytes: float = float("inf")
    #: How many bytes of data are worth sending in a note, to spare them a call of their own.
    note_bytes = 0
    #: Whether its buffers are torch's tensors, which stay on their device.
    on_device = False
    #: Whether its calls only queue work for a device, and so need no thread to overlap.
    is_async = False
    #: Whether it is as fast on a thread beside the backward pass as on the main one.
    can_overlap = True
    #: The library of its buffers.
    xp: ModuleType = np

    def share(self, note: bytes) -> list[bytes]:
        """Every rank's note. Their lengths may differ."""
        raise NotImplementedError

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        """Send `sends[r]` to each rank `r`, and fill `recvs[r]` from it."""
        raise NotImplementedError

    def transfer(self, peer: int, buffers: Buffers, sending: bool) -> None:
        """Send to one rank or receive from it, if `is_async`. It must be making the other call."""
        raise NotImplementedError

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        """Fill `recvs[r]` with rank `r`'s `own`, which may already be in its place."""
        self.exchange([own] * self.size, recvs)

    def swap(self, sends: Buffers) -> list[Buffer]:
        """What each rank has for this one: at most a piece, and valid until the next call."""
        own = sends[self.index]
        recvs = [own if r == self.index else np.empty_like(own) for r in range(self.size)]
        self.exchange(sends, recvs)
        return recvs

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        """Reduce every rank's `sends[r]` into rank `r`'s `out`, whose dtype may differ."""
        step = self.piece_bytes // sends[0].itemsize
        for start in range(0, max(map(len, sends)), step):
            piece = slice(start, start + step)
            reduction(out[piece], self.swap([part[piece] for part in sends]))

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        """Reduce `source` into `out`, which may be the same memory."""
        # Between two ranks, both ways move the same bytes. Narrow types' arithmetic is dear.
        pair = self.size == 2 and source.itemsize >= 4 and out.itemsize >= 4
        if pair or source.nbytes * self.size <= ONE_ROUND_BYTES:
            self.in_one_round(source, out, reduction)
        else:
            self.in_two_rounds(source, out, reduction)

    def in_one_round(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        """Every rank receives every source, and reduces all of it."""
        Transport.reduce_scatter(self, [source] * self.size, out, reduction)

    def in_two_rounds(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        """Each rank reduces one slice of a piece, and the others copy it while it is in cache."""
        step = self.piece_bytes // source.itemsize * self.size
        for start in range(0, len(source), step):
            piece = slice(start, start + step)
            results = split(out[piece], self.size)
            reduction(results[self.index], self.swap(split(source[piece], self.size)))
            self.all_gather(results[self.index], results)

    def reduce_by(
        self, method: "Method", source: Buffer, out: Buffer, reduction: Reduction
    ) -> None:
        """`all_reduce`, with `method` on the slowest link."""
        method(self, source, out, reduction)


class Layered(Transport):
    """A transport that leaves its notes to `messages`, which can tell who is late or gone."""

    def __init__(self, messages: "Channel", *others: Transport | None) -> None:
        self.messages, self._inner = messages, [messages, *filter(None, others)]
        self.index, self.size = messages.index, messages.size

    @property
    def timeout(self) -> float:
        return self.messages.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        for transport in self._inner:
            transport.timeout = seconds

    def share(self, note: bytes) -> list[bytes]:
        return self.messages.share(note)


Method: TypeAlias = Callable[[Transport, Buffer, Buffer, Reduction], None]


class Channel(Transport, abc.ABC):
    """A transport made of messages between two ranks, which arrive in the order of posting.

    `ranks` are the job's numbers for the positions; `peers` are all positions but this one.
    """

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.timeout = ranks, 0.0  # each user of a channel sets its own timeout
        self.index, self.size = ranks.index(rank), len(ranks)
        self.peers = [r for r in range(self.size) if r != self.index]

    @abc.abstractmethod
    def post(self, peer: int, note: bytes | None, buffers: Buffers = ()) -> None:
        """Start sending a note, then buffers. They must not change until they have left."""

    @abc.abstractmethod
    def has_note(self, peer: int) -> bool:
        """Whether `take_note` would return at once."""

    @abc.abstractmethod
    def take_note(self, peer: int) -> bytes:
        """Wait for the next note that `peer` posted."""

    @abc.abstractmethod
    def take(self, peer: int, buffers: Buffers) -> None:
        """Wait for the next buffers that `peer` posted."""

    @abc.abstractmethod
    def unfinished(self) -> list[int]:
        """The ranks with which a transfer is under way. Asking moves the transfers along."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Wait until all that was posted has left."""

    def share(self, note: bytes) -> list[bytes]:
        """Bruck's all-gather: each round multiplies the notes that a rank has by `_RADIX`."""
        me, size = self.index, self.size
        # notes[k] is that of position me + k.
        notes = [note, *self.shift(dict.fromkeys(range(1, min(_RADIX, size)), note))]
        while (known := len(notes)) < size:
            same = dict(zip(notes, notes, strict=True))  # pickle writes one object only once
            distances = range(known, min(known * _RADIX, size), known)
            sends = {d: pickle.dumps([same[x] for x in notes[: size - d]]) for d in distances}
            notes += itertools.chain(*map(pickle.loads, self.shift(sends)))
        return notes[size - me :] + notes[: size - me]

    def shift(self, notes: dict[int, bytes]) -> list[bytes]:
        """Send `notes[d]` to the rank `d` places before this one, and take one from `d` after."""
        for d, note in notes.items():
            self.post((self.index - d) % self.size, note)
        taken = [self.take_note((self.index + d) % self.size) for d in notes]
        self.flush()
        return taken


def messages_of(buffers: Buffers) -> list[np.ndarray]:
    """The buffers' bytes, in runs short enough for libraries that count in 32 bits."""
    raws = [buffer.view(np.uint8) for buffer in buffers]
    return [raw[at : at + 2**30] for raw in raws for at in range(0, raw.size, 2**30)]
