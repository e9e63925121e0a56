"""Arrays that take no memory until they are used, such as weights that are still in their files.

Any use of an unread array reads it, and makes it an ordinary one in place. A cut only makes another
unread array, so under nested transforms a rank reads nothing but its final part.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from pxmap.backends.types import Array, Shape
from pxmap.runtime import runtime

#: Takes a `Layout`, and gives this rank's part in new memory. For None it gives the whole.
Read: TypeAlias = Callable[[Any], Array]


@dataclasses.dataclass(eq=False)
class Source:
    """Where the values of one array come from. Like an allocation, several arrays may share it."""

    backend: Any
    dtype: np.dtype
    device: str
    #: None stands for zeros.
    read: Read | None
    #: On a lazy backend: gives the whole as that backend's own lazy array.
    lazy: Callable[[], Array] | None = None
    #: The whole, once an array has read it. It may have been changed in place since.
    whole: Array = None
    #: The latest array for each layout.
    parts: weakref.WeakValueDictionary[Any, Array] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary, init=False
    )

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.backend, self.dtype, self.device, self.read, self.lazy, self.whole)


@dataclasses.dataclass(eq=False)
class Record:
    """What is known of an array that is unread, or was."""

    #: None once it has been read.
    source: Source | None
    layout: Any
    #: Where its values were put, on a backend that tells.
    address: int | None = None


class _Records(dict[int, Record]):
    """By the id of the array. MLX's arrays have no room for attributes."""


def is_unread(x: Any) -> bool:
    return getattr(type(x), "_unread", False)


def record(x: Any) -> Record | None:
    return runtime.state(_Records).get(id(x))


def set_record(x: Array, new: Record | None) -> None:
    records = runtime.state(_Records)
    if new is None:
        records.pop(id(x), None)
        return
    if id(x) not in records:
        weakref.finalize(x, records.pop, id(x), None).atexit = False
    records[id(x)] = new


def source_of(x: Any) -> Source | None:
    """The source of an array whose values are nowhere in memory."""
    source = found.source if is_unread(x) and (found := record(x)) else None
    return source if source and source.whole is None else None


def make(
    backend: Any,
    shape: Shape,
    dtype: np.dtype,
    read: Read | None,
    lazy: Callable[[], Array] | None = None,
    device: str | None = None,
) -> Array:
    """An unread array. The arguments are those of `Source`."""
    return new(Source(backend, dtype, device or backend.host_device, read, lazy), None, shape)


def new(source: Source, layout: Any, shape: Shape) -> Array:
    """The part of a source that a layout gives this rank, or its whole."""
    x = source.backend.unread.new(source, layout, tuple(shape))
    set_record(x, Record(source, layout))
    return x


def _parts(x: Array) -> tuple[Source, Any, Shape]:
    found = runtime.state(_Records)[id(x)]
    assert found.source is not None
    return found.source, found.layout, tuple(x.shape)


def alias(x: Array) -> Array:
    """Another unread array, which will share its memory with `x`."""
    return new(*_parts(x))


def copy(x: Array, **changes: Any) -> Array:
    """An unread copy of an array that has a `source_of`, perhaps of another dtype or device."""
    source, layout, shape = _parts(x)
    return new(dataclasses.replace(source, **changes), layout, shape)


def reduced(x: Array) -> tuple[Any, ...]:
    """How to send it to another process without reading it. A backend adds what else it has."""
    return new, _parts(x)


def values(x: Array) -> Array:
    """An ordinary array with the values of `x`, which stays unread."""
    source, layout, shape = _parts(x)
    backend = source.backend
    if layout is None and source.whole is not None:
        return source.whole
    with backend.unread.reading():
        if source.read is None or 0 in shape:
            return backend.unread.zeros(source, shape)
        return backend.to_device(backend.cast(source.read(layout), source.dtype), source.device)


def keep(x: Array) -> Array:
    """`values`, kept for `x` and for the arrays that share its memory."""
    found, (source, layout, _) = values(x), _parts(x)
    if layout is not None and (own := record(x)):  # a part shares with no other array
        source = own.source = dataclasses.replace(source)
        own.layout = None
    source.whole = found
    return found


def load(arrays: Iterable[Array]) -> None:
    """Read those that are unread."""
    for x in filter(is_unread, arrays):
        backend = _parts(x)[0].backend
        backend.unread.fill(x, keep(x) if backend.updates_in_place else values(x))
