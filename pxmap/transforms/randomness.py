"""Giving each rank its own random stream for the length of a call, or all ranks the same one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import xxhash

from pxmap import backends
from pxmap.backends import generators
from pxmap.backends.generators import Source, state_bytes
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.runtime import runtime

#: What to add to the error for a result that differs between ranks, if the step drew numbers.
DREW = (
    "The step drew random numbers, which differ between ranks. If they must not, as for noise "
    "that is added to the weights or the gradient, draw them inside `with px.same_random():`."
)

_MOST_LABELS = 64


class _Starts(dict[tuple[str, str], tuple[bytes, Any, bytes]]):
    """By generator and label: its last state's bytes, the state derived from it, and those bytes.

    A generator that the program never uses is in the same state at every step, and seeding is slow.
    """


def _derived_seed(state: bytes, label: str) -> int:
    return xxhash.xxh3_64_intdigest(state + label.encode())


def _move_on(source: Source) -> None:
    source.seed(_derived_seed(state_bytes(source), "next"))


class Streams:
    """Inside, generators run from a seed made of their own state and `label`.

    They are the global ones of the frameworks, numpy and Python, and those among `objects`. With
    no `label` nothing changes. On leaving they are put back, so a call that draws nothing leaves
    them as one device would.
    """

    def __init__(self, label: str = "", objects: Sequence[object] = ()) -> None:
        self.label, self.given = label, generators.among(objects) if objects else []
        self.sources = [*backends.loaded(), *generators.HOST, *self.given] if label else []
        #: The names of the generators that were used inside.
        self.drawn: list[str] = []

    def __enter__(self) -> Self:
        self.saved, starts = [], runtime.state(_Starts)
        for source in self.sources:
            before = source.random_bytes(state := source.random_state())
            last = starts.get(key := (source.name, self.label))
            if last and last[0] == before:
                source.set_random_state(last[1])
            else:
                if len(starts) >= _MOST_LABELS:
                    starts.clear()
                source.seed(_derived_seed(before, self.label))
                start = source.random_state()
                last = starts[key] = before, start, source.random_bytes(start)
            self.saved.append((source, state, last[2]))
        self.depth = len(runtime.generators)
        runtime.generators += self.given
        return self

    def __exit__(self, *_: object) -> None:
        del runtime.generators[self.depth :]
        for source, state, start in reversed(self.saved):  # one generator may be listed twice
            if source.random_bytes(source.random_state()) != start:
                self.drawn.append(source.name)
            source.set_random_state(state)

    def advance(self, names: set[str]) -> None:
        """Move on the generators that any rank used, alike on all, so the next call differs."""
        for source in self.sources if names else ():
            if source.name in names:
                _move_on(source)


def _ranks_here() -> Group:
    """The ranks that run this line together, and whose generators may differ."""
    here = scope.current()
    if here.call or here.microbatch or here.roles.tensor:
        return group_of(here.mesh, here.roles.data)
    mesh = MeshFinder("px.same_random", ("dp",), None).find(here)
    if direct.wanted(mesh):  # this process is alone
        mesh = None
    return group_of(mesh, tuple(mesh.shape) if mesh else ())


@contextlib.contextmanager
def same_random() -> Iterator[None]:
    """Inside, every rank draws the same random numbers, as noise for replicated weights needs.

    It covers the global generators of torch, MLX, numpy and Python, and a generator that was
    passed to the step. The draws follow from the first rank's seed, and are new at each use.
    Every rank must enter it, as with a collective.

    >>> import random
    >>> with same_random():
    ...     noise = random.gauss(0, 1)
    """
    group = _ranks_here()
    if group.size == 1:
        yield
        return
    saved = [(source, source.random_state()) for source in generators.in_use()]
    own = {s.name: _derived_seed(s.random_bytes(state), "same") for s, state in saved}
    shared = group.handshake("px.same_random", None, dict, own)
    for source, _ in saved:
        source.seed(next(seeds[source.name] for seeds in shared if source.name in seeds))
    starts = [state_bytes(source) for source, _ in saved]
    try:
        yield
    finally:
        drawn = [s for (s, _), start in zip(saved, starts, strict=True) if state_bytes(s) != start]
        for source, state in saved:
            source.set_random_state(state)
        for source in drawn:
            _move_on(source)
