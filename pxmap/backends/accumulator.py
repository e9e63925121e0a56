"""Adding up the gradients of several backward passes, in at least float32."""

from collections.abc import Callable, Hashable
from typing import Any

from pxmap.backends.types import Array


class Accumulator:
    """Weighted sums by key. `add_scaled` is the framework's."""

    def __init__(self, add_scaled: Callable[[Array | None, Array, Any], Array]) -> None:
        self.add_scaled = add_scaled
        self.sums: dict[Hashable, Array] = {}

    def add(self, key: Hashable, gradient: Array | None, scale: Any = 1) -> None:
        """A gradient whose scale is 0 is left out, even if it is NaN."""
        if gradient is not None and (not isinstance(scale, int | float) or scale):
            self.sums[key] = self.add_scaled(self.sums.get(key), gradient, scale)

    def take(self, key: Hashable, gradient: Array | None = None, scale: Any = 1) -> Array | None:
        """The sum, with one last gradient. It is the caller's from now on."""
        self.add(key, gradient, scale)
        return self.sums.pop(key, None)

    def peek(self, key: Hashable, gradient: Array | None, scale: Any) -> Array | None:
        """What `take` would return, with the sum left as it is."""
        term = Accumulator(self.add_scaled).take(key, gradient, scale)
        if term is None or key not in self.sums:
            return self.sums.get(key) if term is None else term
        return self.add_scaled(term, self.sums[key], 1)
