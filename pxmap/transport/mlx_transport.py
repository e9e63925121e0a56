"""The job that `mlx.launch` starts, and its data on MLX's links: the ring, JACCL and NCCL.

MLX's group has no tags, no way to look for a message and no deadline, it spins while it waits, and
the script may use it too. So handshakes and notices travel on pxmap's sockets, and so does whatever
the group cannot carry. A transfer enters MLX only once all of its ranks are there, each on its main
thread: then nothing else is using their links, and nobody waits in MLX for a late rank.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from pxmap.transport import sockets
from pxmap.transport.base import ONE_ROUND_BYTES, Buffer, Buffers, Channel, Layered
from pxmap.transport.base_world import Worker
from pxmap.transport.mlx_group import MlxLinks
from pxmap.transport.reduction import Reduction, working_dtype

# Less than this costs more to hand to MLX than to send. The sockets share the ring's cables.
SMALLEST_BYTES = {"ring": 2**20, "jaccl": ONE_ROUND_BYTES, "nccl": ONE_ROUND_BYTES}
_CALL_BYTES = 2**25  # MLX copies what it is given, and counts in 32 bits


class MlxWorld(sockets.SocketWorld):
    """The sockets use MLX's own addresses, at which MLX listens only while it connects."""

    def __init__(self, rank: int, links: MlxLinks, seconds: float) -> None:
        if links.backend == "ring":
            firsts = [links.listeners(r)[0] for r in range(links.size)]
            connections = sockets.connect_ring(rank, firsts)
        else:
            connections = sockets.connect_all(rank, links.size, links.listeners(0)[0])
        super().__init__(rank, links.size, connections)
        self.mlx_links, self.worker = links, Worker()
        try:
            import mlx.core as mx
        except ImportError:
            mx = None
        everyone = self.channel(range(self.size), "versions")
        everyone.timeout = seconds
        #: Each rank's version of MLX, or "" if it has none. Versions may cut a message differently.
        self.versions = [x.decode() for x in everyone.share(mx.__version__.encode() if mx else b"")]
        self.group = None
        if mx and len(set(self.versions)) == 1:
            if links.backend == "nccl" and links.on_one_host():
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self.group = links.start(rank, seconds)
            spared = [connection.fileno() for connection in connections.values()]
            self.before_exit.append(functools.partial(links.hang_up, spared))


class MlxTransport(Layered):
    """Collectives among any of the job's ranks, from MLX's few operations.

    All of MLX's links sum and gather over the whole job, and JACCL also sends between two ranks.
    `messages` carries the rest.
    """

    piece_bytes = 2**23

    def __init__(self, world: MlxWorld, messages: Channel) -> None:
        import mlx.core as mx

        super().__init__(messages)
        self.world, self.mx, links = world, mx, world.mlx_links
        self.name, self._smallest = links.library, SMALLEST_BYTES[links.library]
        self.note_bytes, self.in_place_bytes = messages.note_bytes, messages.in_place_bytes
        # Metal ends GPU work that waits for a few seconds. NCCL runs nowhere but on the GPU.
        self._device = mx.gpu if self.name == "nccl" else mx.cpu
        self._whole = tuple(messages.ranks) == tuple(range(world.size))
        self._paired = all(links.can_send(*x) for x in itertools.combinations(messages.ranks, 2))
        # Buckets beside the backward pass take the sockets, which only on the ring are as fast.
        self.can_overlap = self.name == "ring" or not (self._whole or self._paired)

    def _meet(self, nbytes: int) -> int:
        """Wait for all ranks. Return the largest `nbytes`, or 0 if MLX should not carry this."""
        if on_main := threading.current_thread() is threading.main_thread():
            self.mx.synchronize(self.mx.default_stream(self._device))  # the script's own calls
        notes = self.share(nbytes.to_bytes(8) if on_main else b"")
        largest = int.from_bytes(max(notes))
        return largest if all(notes) and largest >= self._smallest else 0

    def _call(self, operation: str, *args: Any) -> np.ndarray:
        """One of MLX's operations, on a thread, so that this one can keep the deadline."""
        mx, group = self.mx, self.world.group

        def call() -> np.ndarray:
            given = [mx.array(x) if isinstance(x, np.ndarray) else x for x in args]
            result = getattr(mx.distributed, operation)(*given, group=group, stream=self._device)
            mx.eval(result)  # `asarray` would hold the GIL while it waits
            return np.asarray(result)

        ranks = [self.messages.ranks[r] for r in self.messages.peers]
        self.world.wait_for(done := self.world.worker.submit(call), ranks, self.timeout)
        if isinstance(done.exception(), RuntimeError):
            self.world.lost(ranks)
        return done.result()

    def _gather(self, own: Buffer, recvs: Buffers, longest: int) -> None:
        """Fill the peers' `recvs`. MLX gathers parts of one length, so short ones are padded."""
        step = _CALL_BYTES // self.size
        for start in range(0, longest, step):
            count, piece = min(step, longest - start), own.view(np.uint8)[start : start + step]
            padded = piece if len(piece) == count else np.pad(piece, (0, count - len(piece)))
            rows = self._call("all_gather", padded).reshape(self.size, count)
            for peer in self.messages.peers:
                target = recvs[peer].view(np.uint8)[start : start + step]
                target[:] = rows[peer, : len(target)]

    def _in_pairs(self, sends: Buffers, recvs: Buffers) -> None:
        """A send waits for its receive. In round `turn`, the positions of a pair add up to it."""

        def send(peer: int) -> None:
            for piece in _pieces(sends[peer].view(np.uint8)):
                self._call("send", piece, self.messages.ranks[peer])

        def receive(peer: int) -> None:
            for piece in _pieces(recvs[peer].view(np.uint8)):
                piece[:] = self._call("recv", piece.shape, self.mx.uint8, self.messages.ranks[peer])

        for turn in range(self.size):
            if (peer := (turn - self.index) % self.size) != self.index:
                order: tuple[Callable[[int], None], ...] = send, receive
                for move in order if self.index < peer else reversed(order):
                    move(peer)

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        both = self._whole and self.size == 2  # then it is a gather, both ways at once
        nbytes = max(sends[r].nbytes for r in self.messages.peers)
        if not ((both or self._paired) and (longest := self._meet(nbytes))):
            return self.messages.exchange(sends, recvs)
        if both:
            self._gather(sends[1 - self.index], recvs, longest)
        else:
            self._in_pairs(sends, recvs)
        if recvs[self.index] is not sends[self.index]:
            recvs[self.index][:] = sends[self.index]

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        longest = max(x.nbytes for x in recvs)
        if longest >= self._smallest and not self._whole:
            return super().all_gather(own, recvs)
        if longest < self._smallest or not self._meet(longest):
            return self.messages.all_gather(own, recvs)
        self._gather(own, recvs, longest)
        if recvs[self.index] is not own:
            recvs[self.index][:] = own

    def _can_sum(self, source: Buffer, reduction: Reduction) -> bool:
        return self._whole and reduction.any_order and working_dtype(source.dtype) == np.float32

    def _sum(self, source: Buffer, reduction: Reduction) -> Buffer:
        """MLX's own sum, in float32: it would round a sum of half types at every step."""
        term, weights = np.zeros(len(source), np.float32), reduction.weights
        if weight := weights[self.index] if weights else 1:
            Reduction(weights=[weight])(term, [source])
        return self._call("all_sum", term)

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        if source.nbytes < self._smallest:
            return self.messages.all_reduce(source, out, reduction)
        if not (self._can_sum(source, reduction) and self._meet(source.nbytes)):
            return super().all_reduce(source, out, reduction)
        step = _CALL_BYTES // 4
        for start in range(0, len(source), step):
            total = self._sum(source[start : start + step], reduction)
            Reduction(divisor=reduction.divisor)(out[start : start + step], [total])

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        # A sum of everything moves twice the bytes, but on a link much faster than the sockets.
        worth = self.name != "ring" and self.size > 2 and not self._paired
        if not (worth and self._can_sum(sends[0], reduction) and self._meet(sends[0].nbytes)):
            return super().reduce_scatter(sends, out, reduction)
        step = _CALL_BYTES // 4 // self.size
        for start in range(0, max(map(len, sends)), step):
            parts = [part[start : start + step] for part in sends]
            total = self._sum(np.concatenate(parts), reduction)
            own = total[sum(map(len, parts[: self.index])) :][: len(parts[self.index])]
            Reduction(divisor=reduction.divisor)(out[start : start + step], [own])


def _pieces(raw: Buffer) -> list[Buffer]:
    return [raw[at : at + _CALL_BYTES] for at in range(0, len(raw), _CALL_BYTES)]
