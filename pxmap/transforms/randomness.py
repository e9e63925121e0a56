"""Giving each rank its own random stream for the length of a call."""

from collections.abc import Sequence
from typing import Self

import xxhash

from pxmap.backends import Backend


def _derived_seed(state: bytes, label: str) -> int:
    return xxhash.xxh3_64_intdigest(state + label.encode())


class Streams:
    """Inside, global generators run from a seed made of their own state and `label`.

    On leaving they are put back, so a call that draws nothing leaves them as one device would.
    """

    def __init__(self, sources: Sequence[Backend], label: str) -> None:
        self.sources, self.label = sources, label
        #: The names of the generators that were used inside.
        self.drawn: list[str] = []

    def __enter__(self) -> Self:
        self.saved = [source.random_state() for source in self.sources]
        for source, state in zip(self.sources, self.saved, strict=True):
            source.seed(_derived_seed(source.random_bytes(state), self.label))
        self.fresh = [source.random_bytes(source.random_state()) for source in self.sources]
        return self

    def __exit__(self, *_: object) -> None:
        for source, state, fresh in zip(self.sources, self.saved, self.fresh, strict=True):
            if source.random_bytes(source.random_state()) != fresh:
                self.drawn.append(source.name)
            source.set_random_state(state)

    def advance(self, names: set[str]) -> None:
        """Move on the generators that any rank used, alike on all, so the next call differs."""
        for source, state in zip(self.sources, self.saved, strict=True):
            if source.name in names:
                source.seed(_derived_seed(source.random_bytes(state), "next"))
