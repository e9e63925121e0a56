"""What is known about the arrays that `px.value_and_grad` returned.

They are plain arrays, so they are recognised by identity. Only weak references are kept: a
gradient is as large as the model, and must be freed as soon as the step drops it.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from pxmap import backends
from pxmap.backends import Array
from pxmap.mesh import scope

Reduction: TypeAlias = Literal["mean", "sum"]

# By id: a weak reference to a gradient that no rank computed, and its version at that time.
_unused: dict[int, tuple[weakref.ref[Any], int]] = {}


def note_reduced(here: scope.Scope, arrays: Iterable[Array], how: Reduction) -> None:
    """These arrays are the whole batch's along the present data axes, until the call ends."""
    if here.call is not None and here.roles.data:
        here.call.reduced.append((list(map(weakref.ref, arrays)), here.roles.data, how))


def already_reduced(arrays: Sequence[Array], axes: Sequence[str]) -> list[Reduction | None]:
    """For each array: whether it is already a "mean" or a "sum" over these axes, or else None."""
    call = scope.current().call
    known: dict[int, Reduction] = {}
    for references, reduced_axes, how in call.reduced if call else ():
        if set(axes) <= set(reduced_axes):
            known |= {id(x): how for reference in references if (x := reference()) is not None}
    return [known.get(id(x)) for x in arrays]


def note_unused(arrays: Iterable[Array]) -> None:
    """These torch gradients are zeros that stand for None: no rank used their weights."""
    for x in arrays:
        key = id(x)
        _unused[key] = weakref.ref(x, lambda _, key=key: _unused.pop(key, None)), _version(x)  # type: ignore[misc]


def unused(arrays: Sequence[Array]) -> set[int]:
    """The positions of the gradients that stand for None, and have not been written to since."""
    if not _unused or _unused.keys().isdisjoint(map(id, arrays)):
        return set()
    found = ((k, x, _unused.get(id(x))) for k, x in enumerate(arrays))
    return {k for k, x, entry in found if entry and entry[1] == _version(x)}


def _version(x: Array) -> int:
    private: Any = backends.named("torch")
    return private.version(x)
