"""Adding up the gradients of several backward passes, in at least float32."""

import itertools
from collections.abc import Hashable

from pxmap.backends import Array, Backend


class Accumulator:
    """Weighted sums by key. A scale is a number, or a scalar array that stays on its device."""

    def __init__(self, framework: Backend) -> None:
        self.framework = framework
        self.sums: dict[Hashable, Array] = {}

    def add(self, key: Hashable, gradient: Array | None, scale: float | Array = 1) -> None:
        """A gradient whose scale is 0 is left out, even if it is NaN."""
        if gradient is not None and (not isinstance(scale, int | float) or scale):
            self.sums[key] = self.framework.add_scaled(self.sums.get(key), gradient, scale)

    def add_all(self, gradients: list[Array | None], scale: float | Array, wide: bool) -> None:
        """`add`, by position. It empties the list as it goes, so each gradient is freed in turn.

        `wide` says that all have 32 bits or more.
        """
        keys = range(len(gradients))
        regular = (
            wide and type(None) not in map(type, gradients) and len(self.sums) in (0, len(keys))
        )
        gradients.reverse()
        given = map(gradients.pop, itertools.repeat(-1, len(keys)))
        if not regular or type(scale) not in (int, float):
            for key, gradient in zip(keys, given, strict=True):
                self.add(key, gradient, scale)
        elif scale:
            totals = map(self.sums.pop, keys) if self.sums else None
            self.sums = dict(enumerate(self.framework.add_each_scaled(totals, given, scale)))

    def take_all(self, count: int) -> list[Array | None]:
        """The sums that `add_all` has made."""
        return list(map(self.sums.pop, range(count), itertools.repeat(None)))

    def take(
        self, key: Hashable, gradient: Array | None = None, scale: float | Array = 1
    ) -> Array | None:
        """The sum, with one last gradient. It is the caller's from now on."""
        self.add(key, gradient, scale)
        return self.sums.pop(key, None)

    def peek(self, key: Hashable, gradient: Array | None, scale: float | Array) -> Array | None:
        """What `take` would return, with the sum left as it is."""
        term = Accumulator(self.framework).take(key, gradient, scale)
        if term is None or key not in self.sums:
            return self.sums.get(key) if term is None else term
        return self.framework.add_scaled(term, self.sums[key], 1)
