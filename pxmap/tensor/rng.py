"""The global random generators along a tensor axis: in step, except where activations are split."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from pxmap.backends import Backend, generators
from pxmap.backends.generators import Source


def _digest(source: Source) -> int:
    return xxhash.xxh3_64_intdigest(generators.state_bytes(source))


def digests() -> dict[str, int]:
    return {source.name: _digest(source) for source in generators.in_use()}


def _seeds(shared: Sequence[dict[str, int]]) -> list[tuple[Source, int]]:
    """A common seed for each of this rank's generators on which the ranks differ."""
    found = [(s, [each[s.name] for each in shared if s.name in each]) for s in generators.in_use()]
    return [(source, each[0]) for source, each in found if len(set(each)) > 1]


def rejoin(shared: Sequence[dict[str, int]]) -> None:
    """Bring the generators into step, if the ranks' `digests` show them apart."""
    for source, seed in _seeds(shared):
        source.seed(seed)


class RngTracker:
    """A stream for each rank between "column" and "row", so that each part has its own dropout.

    Activation checkpointing runs any stretch of a block again, with the generator as it was then.
    So each move is remembered by the state that it started from, and repeats from there.
    """

    def __init__(self, index: int) -> None:
        self.index, self.backward = index, False
        #: While the ranks are apart: the generator, and the digest of their last common state.
        self.apart: tuple[Backend, int] | None = None
        #: By the digest of a state: the state that a fork or a join moved it to. A fork also
        #: has the digest of the common state.
        self.forks: dict[int, tuple[Any, int]] = {}
        self.joins: dict[int, Any] = {}

    def note_pass(self, backward: bool) -> None:
        """A stretch that ran again in a backward pass may have ended before its "row"."""
        if self.backward and not backward:
            self.apart = None
        self.backward = backward

    def fork(self, source: Backend) -> None:
        """Move the generator to this rank's own stream."""
        state = source.random_state()
        now = xxhash.xxh3_64_intdigest(source.random_bytes(state))
        if now not in self.forks:
            source.seed(xxhash.xxh3_64_intdigest(now.to_bytes(8), self.index))
            common, own = self.apart[1] if self.apart else now, _digest(source)
            self.forks[now] = self.forks[own] = source.random_state(), common
            if not self.apart:  # if nothing is drawn, the generator goes on as one device's
                self.joins[own] = self.joins[now] = state
        state, common = self.forks[now]
        source.set_random_state(state)
        self.apart = source, common

    def join(self, source: Backend) -> None:
        """Move the generator back to a stream that all ranks share."""
        if not self.forks:
            return
        if (now := _digest(source)) not in self.joins:
            if self.apart:  # the count keeps two joins from giving one stream
                source.seed(xxhash.xxh3_64_intdigest(b"%d %d" % (self.apart[1], len(self.joins))))
            self.joins[now] = source.random_state()
        source.set_random_state(self.joins[now])
        self.apart = None

    def close(self) -> bool:
        """End a call, in which a "column" may have had no "row". True if ranks may be apart."""
        apart, joins = self.apart, self.joins
        self.apart, self.forks, self.joins = None, {}, {}
        if apart and (now := _digest(apart[0])) in joins:
            apart[0].set_random_state(joins[now])
        return apart is not None


@contextlib.contextmanager
def in_step(shared: Sequence[dict[str, int]]) -> Iterator[None]:
    """Inside, the ranks with these `digests` draw alike. If they agree already, nothing changes."""
    saved = []
    for source, seed in _seeds(shared):
        state, own = source.random_state(), _digest(source)
        source.seed(seed)
        saved.append((source, state, own, _digest(source)))
    try:
        yield
    finally:
        for source, state, own, fresh in saved:
            if _digest(source) == fresh:
                source.set_random_state(state)
            else:  # moved on, so that the next call differs
                source.seed(xxhash.xxh3_64_intdigest(own.to_bytes(8)))
