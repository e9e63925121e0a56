"""Keeping the global random generators in step along a tensor axis."""

import contextlib
from collections.abc import Iterator, Sequence

import xxhash

from pxmap import backends
from pxmap.backends import Backend
from pxmap.mesh.group import Group


def _digest(source: Backend) -> int:
    return xxhash.xxh3_64_intdigest(source.random_bytes(source.random_state()))


def digests() -> dict[str, int]:
    return {source.name: _digest(source) for source in backends.loaded()}


def _seeds(shared: Sequence[dict[str, int]]) -> dict[str, int]:
    """A common seed for each of this rank's generators on which the ranks differ."""
    found = {s.name: [each[s.name] for each in shared if s.name in each] for s in backends.loaded()}
    return {name: each[0] for name, each in found.items() if len(set(each)) > 1}


def rejoin(group: Group) -> None:
    """Bring generators that have drifted apart back into step."""
    for name, seed in _seeds(group.agree("a split layer", "generators", dict, digests())).items():
        backends.named(name).seed(seed)


@contextlib.contextmanager
def in_step(shared: Sequence[dict[str, int]]) -> Iterator[None]:
    """Inside, the ranks with these `digests` draw alike. If they agree already, nothing changes."""
    saved = []
    for name, seed in _seeds(shared).items():
        source = backends.named(name)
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
