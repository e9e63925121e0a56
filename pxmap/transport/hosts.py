"""Ranks on several hosts: within a host first, so that each byte crosses the network once."""

from collections.abc import Sequence

import numpy as np

from pxmap.transport.base import Buffer, Buffers, Channel, Layered, Method, Transport, split
from pxmap.transport.reduction import Reduction, working_dtype


class HostsTransport(Layered):
    """`hosts` lists each host's positions. `near` joins this host's, and is None for a lone rank.

    The ranks that come i-th on their hosts form a row, which `far` joins. If some host has no
    i-th rank there is no such row, and `far` is None. `messages` joins all, and carries the rest.
    """

    name = "shm+mpi"

    def __init__(
        self,
        messages: Channel,
        hosts: Sequence[Sequence[int]],
        near: Transport | None,
        far: Transport | None,
    ) -> None:
        super().__init__(messages, near, far)
        self.hosts, self.near, self.far = hosts, near, far
        self.piece_bytes = messages.piece_bytes
        self.host = next(host for host in hosts if self.index in host)
        self.row, self.rows = self.host.index(self.index), min(map(len, hosts))
        self.even = self.rows * len(hosts) == self.size

    def exchange(self, sends: Buffers, recvs: Buffers) -> None:
        self.messages.exchange(sends, recvs)

    def all_reduce(self, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        self.reduce_by(Transport.all_reduce, source, out, reduction)

    def reduce_by(self, method: Method, source: Buffer, out: Buffer, reduction: Reduction) -> None:
        nothing = [out[:0]] * (len(self.host) - self.rows)
        results = split(out, self.rows) + nothing
        subtotal, between = self._within_host(split(source, self.rows) + nothing, reduction)
        if self.far:
            method(self.far, subtotal, results[self.row], between)
        if self.near:
            self.near.all_gather(results[self.row], results)

    def _within_host(self, sends: Buffers, reduction: Reduction) -> tuple[Buffer, Reduction]:
        """This host's reduction of this rank's part, and what is left to do between the hosts."""
        own, weights = sends[self.row], reduction.weights
        subtotal = np.empty(len(own), working_dtype(own.dtype))  # halves are rounded only once
        here = weights and [weights[r] for r in self.host]
        first = Reduction(reduction.op, here)
        if here and not any(here):
            subtotal[:] = 0  # the other hosts will not read it, but a codec will
        elif self.near:
            self.near.reduce_scatter(sends, subtotal, first)
        else:
            first(subtotal, [own])
        present = weights and [float(any(weights[r] for r in host)) for host in self.hosts]
        return subtotal, Reduction(reduction.op, present, reduction.divisor)

    def reduce_scatter(self, sends: Buffers, out: Buffer, reduction: Reduction) -> None:
        if not (self.even and self.far):
            return self.messages.reduce_scatter(sends, out, reduction)
        steps = [self._within_host([sends[r] for r in host], reduction) for host in self.hosts]
        self.far.reduce_scatter([subtotal for subtotal, _ in steps], out, steps[0][1])

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        if not (self.even and self.far and self.near):
            return self.messages.all_gather(own, recvs)
        self.far.all_gather(own, [recvs[host[self.row]] for host in self.hosts])
        for host in self.hosts:
            self.near.all_gather(recvs[host[self.row]], [recvs[r] for r in host])
