"""Which arrays hold the same values as a module's own weights, so that the module can retire.

Once such an array is updated or split, the module's weight would be out of date, or a whole copy
that no rank has room for. It then becomes `Absent`, and any use of it is an error.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pxmap import backends
from pxmap.backends import Array, devices
from pxmap.backends.modules import WeightRef, is_absent
from pxmap.backends.unread import is_unread, source_of
from pxmap.errors import UsageError
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded

_REVIVE = (
    "Pass it to apply, or call px.assign(module, params) to give the module the present values."
)
_UPDATED = f"its params have been updated. {_REVIVE}"
_SPLIT = f"it has been split over the ranks. {_REVIVE}"
_DIFFERENTIATED = (
    "a gradient is being taken for its params, which a use of the module's own weight would not "
    "reach. In the loss, call apply(params, ...) or read params[name]. Use the module itself only "
    "outside the loss, after px.assign(module, params)."
)
_NOTHING = contextlib.nullcontext()
MOVED_ON = f"a gradient has been taken through apply at other values. {_REVIVE}"


@dataclasses.dataclass
class _Origin:
    """An entry of `runtime.origins`."""

    array: "weakref.ref[Array]"
    weights: list[WeightRef]
    #: Whether the array has been split, so that the weights retire once it is dropped.
    split: bool = False


def local(x: Any) -> Array:
    return x.local if type(x) is Sharded else x


def has_values(x: Any) -> bool:
    in_memory = backends.is_array(x) and not is_absent(x) and not is_unread(x)
    return in_memory and backends.of(x).device(x) != "meta"


def differ(x: Any, whole: Array) -> bool | None:
    """Whether `x`, which may be a part, has other values. None if they cannot be read now."""
    part, backend = local(x), backends.of(whole)
    if not backends.is_array(part) or backends.of(part) is not backend or x.shape != whole.shape:
        return True
    if source := source_of(whole):  # reading it to compare might take more memory than there is
        return source is not source_of(part)
    if not all(has_values(each) or is_unread(each) for each in (part, whole)):
        return None
    try:
        whole = x._layout.cut(whole, 0) if type(x) is Sharded else whole
        if backend.device(whole) != backend.device(part):
            whole = devices.move(whole, backend.device(part))
        whole = backend.cast(whole, backend.dtype(part))
        found = ((part != whole) & ((part == part) | (whole == whole))).any()  # NaN is itself
        return bool(backends.number(found))
    except (UsageError, RuntimeError):  # under mx.compile or vmap
        return None


def note(array: Array, weights: Sequence[WeightRef]) -> None:
    """`array` has the values that these weights have now, or a part of them."""
    key = id(array)
    if key not in runtime.origins:
        runtime.origins[key] = _Origin(weakref.ref(array, functools.partial(_dropped, key)), [])
    origin = runtime.origins[key]
    origin.weights = [*(x for x in origin.weights if x.is_current()), *weights]


def _dropped(key: int, _: object) -> None:
    origin = runtime.origins.pop(key, None) if runtime else None  # None while Python shuts down
    if origin and origin.split:
        retire(origin.weights, _SPLIT)


def weights_of(array: Array) -> list[WeightRef]:
    origin = runtime.origins.get(id(array))
    return origin.weights if origin else []


def follow(old: Array, new: Array) -> None:
    """`new` is a part of `old`, or `old` on another device."""
    if new is not old and id(old) in runtime.origins:
        note(new, weights_of(old))


def is_shared(array: Array) -> bool:
    return id(array) in runtime.origins


def _any_shared(arrays: Iterable[Array]) -> bool:
    return not runtime.origins.keys().isdisjoint(map(id, arrays))


def was_split(array: Array) -> None:
    # While the user holds the whole, freeing the module's view of it would gain nothing.
    if origin := runtime.origins.get(id(array)):
        origin.split = True


def was_updated(arrays: Sequence[Array]) -> None:
    if runtime.origins and _any_shared(arrays):
        weights = [weight for x in arrays for weight in weights_of(x)]
        retire(weights, _UPDATED)
        forget(weight.occupant() for weight in weights if not weight.is_current())
        for x in arrays:
            runtime.origins.pop(id(x), None)


def retire(weights: Iterable[WeightRef], why: str) -> None:
    for weight in weights:
        if weight.is_current():
            weight.retire(f"{weight.label} has no values, because {why}")


def differentiating(arrays: Sequence[Array]) -> contextlib.AbstractContextManager[Any]:
    """Withhold the weights that `arrays` came from: a loss that read them would get no gradient."""
    return _withholding(arrays) if runtime.origins and _any_shared(arrays) else _NOTHING


@contextlib.contextmanager
def _withholding(arrays: Sequence[Array]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for x in arrays:
            for weight in filter(lambda weight: weight.is_current(), weights_of(x)):
                reason = f"{weight.label} cannot be used now, because {_DIFFERENTIATED}"
                stack.callback(weight.withhold(reason))
                runtime.withheld.append(weight)
                stack.callback(runtime.withheld.pop)
        yield


def forget_outdated() -> None:
    """After px.assign, a module is meant to differ from the arrays that it once gave out."""
    for origin in list(runtime.origins.values()):
        origin.weights = [weight for weight in origin.weights if weight.is_current()]


def holders() -> dict[int, set[int]]:
    """By the id of a module's weight, the ids of the live arrays that still have its values."""
    found: dict[int, set[int]] = {}
    for key, origin in list(runtime.origins.items()):
        for weight in origin.weights:
            found.setdefault(id(weight.occupant()), set()).add(key)
    return found


def forget(weights: Iterable[Array]) -> None:
    """These retired weights are being trained, so no array that they once gave out is theirs."""
    ids = set(map(id, weights))
    for origin in list(runtime.origins.values()):
        origin.weights = [x for x in origin.weights if id(x.occupant()) not in ids]
