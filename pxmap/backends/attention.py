"""What context parallelism needs from a framework's attention."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

from pxmap.backends.linears import Overrides
from pxmap.backends.types import Array

#: Takes queries, keys, values, a mask or None, and whether it is causal, which excludes a mask.
#: The last query is then at the last key's position.
Kernel: TypeAlias = Callable[[Array, Array, Array, Array | None, bool], Array]


class Attention(NamedTuple):
    """One call of a kernel. Positions run along the last dimension but one."""

    kernel: Kernel
    q: Array
    k: Array
    v: Array
    mask: Array | None = None
    #: If it is causal: the position of the first query among the keys.
    offset: int | None = None
    #: How many keys a causal query sees, and the document of each position, as (rows, positions).
    window: int | None = None
    segments: Array | None = None
    #: Whether the kernel is the framework's, which is known to treat each query by itself.
    native: bool = True


class Attentions(Protocol):
    def kernel(self, scale: float | None, dropout: float, grouped: bool) -> Kernel:
        """The framework's own. With `grouped`, several heads of queries share their keys."""

    def masked(self, mask: Array, allowed: Array) -> Array:
        """A boolean or additive mask that also leaves out what is not `allowed`."""

    def intercepting(
        self, layers: Iterable[Any], attend: Callable[[Attention], Array]
    ) -> Overrides:
        """Overrides that hand these layers' calls of attention kernels to `attend`."""

    def hooks(self, layers: Iterable[Any]) -> Overrides:
        """The hooks that watch these layers' calls, each with its place."""
