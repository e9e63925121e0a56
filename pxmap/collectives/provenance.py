"""What is known about the arrays that `px.value_and_grad` returned.

They are plain arrays, so they are recognised by identity. Only weak references are kept: a
gradient is as large as the model, and must be freed as soon as the step drops it.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from pxmap import backends
from pxmap.backends import Array
from pxmap.mesh import scope
from pxmap.runtime import runtime

Reduction: TypeAlias = Literal["mean", "sum"]


class _Unused(dict[int, tuple["weakref.ref[Array]", int]]):
    """By id: a weak reference to a gradient that no rank computed, and its version at that time."""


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
    known = runtime.state(_Unused)
    for x in arrays:
        forget = functools.partial(known.pop, id(x))  # the reference serves as the default
        known[id(x)] = weakref.ref(x, forget), backends.of(x).version(x)


def unused(arrays: Sequence[Array]) -> set[int]:
    """The positions of the gradients that stand for None, and have not been written to since."""
    known = runtime.state(_Unused)
    if not known or known.keys().isdisjoint(map(id, arrays)):
        return set()
    found = ((k, x, known.get(id(x))) for k, x in enumerate(arrays))
    return {k for k, x, entry in found if entry and entry[1] == backends.of(x).version(x)}
