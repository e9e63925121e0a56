"""Giving each rank its own random stream for the length of a call, or all ranks the same one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import xxhash

from pxmap import backends
from pxmap.backends import generators
from pxmap.backends.generators import Source, state_bytes
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.runtime import runtime

#: What to add to the error for a result that differs between ranks, if the step drew numbers.
DREW = (
    "The step drew random numbers, which differ between ranks. If they must not, as for noise "
    "that is added to the weights or the gradient, draw them inside `with px.same_random():`."
)
#: The same for ranks that have come to different calls.
CHOSE = (
    "The step drew random numbers, which differ between ranks. If they choose which layers or "
    "collectives run, as in LayerDrop, draw them or call the model inside `with px.same_random():`."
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
        for source in self.sources:
            if source.name in names:
                _move_on(source)


def digests() -> dict[str, int]:
    """What the ranks exchange for `drawing_alike` and `rejoin`."""
    return {source.name: generators.digest(source) for source in generators.in_use()}


def _seeds(shared: Sequence[dict[str, int]]) -> list[tuple[Source, int]]:
    """A common seed for each of this rank's generators on which the ranks differ."""
    found = [(s, [each[s.name] for each in shared if s.name in each]) for s in generators.in_use()]
    return [(source, each[0]) for source, each in found if len(set(each)) > 1]


def rejoin(shared: Sequence[dict[str, int]]) -> None:
    """Bring the generators into step for good, if the ranks' `digests` show them apart."""
    for source, seed in _seeds(shared):
        source.seed(seed)


@contextlib.contextmanager
def drawing_alike(shared: Sequence[dict[str, int]]) -> Iterator[None]:
    """Inside, the ranks with these `digests` draw alike. If they agree already, nothing changes."""
    saved = []
    for source, seed in _seeds(shared):
        state = source.random_state()
        source.seed(seed)
        saved.append((source, state, state_bytes(source)))
    try:
        yield
    finally:
        for source, state, start in reversed(saved):  # one generator may be listed twice
            drew = state_bytes(source) != start
            source.set_random_state(state)
            if drew:
                _move_on(source)


def _ranks_here() -> Group:
    """The ranks that run this line together, and whose generators may differ."""
    here = scope.current()
    if here.call or here.microbatch or here.roles.same_rows:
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
    shared = group.handshake("px.same_random", None, dict, digests()) if group.size > 1 else ()
    with drawing_alike(shared):
        yield
