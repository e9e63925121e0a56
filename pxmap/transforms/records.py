"""What the swap check has found about a step, kept so that it runs only once."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from pxmap import backends
from pxmap.mesh import direct
from pxmap.transforms.trials import is_empty
from pxmap.transforms.weighing import Weighing

_MOST_FLAGS, _MOST_STEPS = 8, 256
_DEEPEST, _MOST_ITEMS = 6, 8
# The attributes of pxmap's transforms that decide what the check finds.
_OPTIONS = ("fn", "in_axes", "axes", "group_size", "steps", "size", "gather", "argnums", "has_aux")
_PIPELINE_OPTIONS = ("layers", "functions", "loss", "microbatches")


@dataclasses.dataclass
class Record:
    weighings: dict[Hashable, Weighing] = dataclasses.field(default_factory=dict)
    flags: set[Hashable] = dataclasses.field(default_factory=set)
    #: The gradients whose counts take a pass of their own.
    counted_first: set[Hashable] = dataclasses.field(default_factory=set)


class Checks:
    """One call of the outermost transform that cuts the batch. It is `scope.current().checks`."""

    def __init__(self, record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.record = record
        #: How many gradients the call has finished.
        self.gradients = 0
        # A switch among the arguments may choose another loss.
        self.flags = _switches((*args, *kwargs.values()))
        if len(record.flags) < _MOST_FLAGS:
            record.flags.add(self.flags)
        if self.flags not in record.flags:
            self.flags = ()

    def weighing(self, where: str, owner: Hashable) -> Weighing:
        """That of the gradient which the step has now reached."""
        key, known = (owner, self.gradients, self.flags), self.record.weighings
        return known.get(key) or known.setdefault(key, Weighing(where))

    def count_first(self) -> None:
        self.record.counted_first.add((self.gradients, self.flags))

    @property
    def counts_first(self) -> bool:
        return (self.gradients, self.flags) in self.record.counted_first


def _switches(values: Iterable[Any]) -> tuple[Hashable, ...]:
    found: list[Hashable] = []
    for x in values:
        if type(x) in (bool, str):
            found.append(x)
        elif type(x) is float:  # the factor of a term, during a warm-up
            found.append(x != 0)
        elif type(x) is dict and type(next(iter(x.values()), None)) in (bool, str, float, int):
            found.append(_switches(x.values()))
    return tuple(found)


class Records:
    """A transform's record. A loop may wrap its function anew at each step, and finds the same."""

    def __init__(self) -> None:
        self.cache = direct.Cache()

    def of(self, transform: Any, mesh: Any) -> Record:
        shape = tuple(mesh.shape.items()) if mesh else ()
        if shape not in self.cache:
            self.cache[shape] = _shared((_identity(transform, _DEEPEST), shape))
        return self.cache[shape]

    def forget(self, mesh: Any) -> Record:
        """Ranks that have found different records start again together."""
        record = self.cache[tuple(mesh.shape.items())] = Record()
        return record


def source_of(fn: Any) -> Hashable:
    """What names a function from step to step, although each step may make or wrap it anew."""
    while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
        fn = inner
    return getattr(fn, "__code__", None) or type(fn).__qualname__


@functools.lru_cache(_MOST_STEPS)
def _shared(identity: Hashable) -> Record:
    return Record()


def _identity(x: Any, depth: int) -> Hashable:
    """Equal for two functions of the same code that refer to the same things, arrays aside.

    When in doubt it is unequal, which only costs a check. It keeps nothing alive but code.
    """
    if x is None or x is ... or isinstance(x, int | str):
        return x
    if isinstance(x, float):  # a rate changes from step to step, but a factor of 0 hides a term
        return x != 0
    if backends.is_array(x) or type(x).__name__ == "Sharded":
        return None
    inner: Any = None
    if type(x) is types.FunctionType:
        cells = [cell.cell_contents for cell in x.__closure__ or () if not is_empty(cell)]
        names = [x.__globals__.get(name) for name in x.__code__.co_names]
        own = str(x.__module__).partition(".")[0] != "pxmap"
        inner = [*cells, *(names if own else ()), x.__defaults__, x.__kwdefaults__]
        return (x.__code__, *(_identity(y, depth - 1) for y in inner)) if depth > 0 else _weak(x)
    if isinstance(x, functools.partial):
        inner = x.func, x.args, x.keywords
    elif isinstance(x, types.MethodType):
        inner = x.__func__, x.__self__
    elif type(x).__module__.startswith("pxmap.") and hasattr(x, "where"):
        inner = [getattr(x, name, None) for name in _OPTIONS + _PIPELINE_OPTIONS]
        depth += 1
    elif type(x) in (tuple, list, dict):
        inner = list(x.values() if type(x) is dict else x)
        if not all(map(callable, inner)):  # data, such as the weights or a history of losses
            inner = inner[:_MOST_ITEMS]
    if inner is None:
        return _weak(x)
    return (type(x), *(_identity(y, depth - 1) for y in inner)) if depth > 0 else object()


def _weak(x: Any) -> Hashable:
    try:
        return id(x), _Alive(weakref.ref(x))
    except TypeError:
        return object()


class _Alive:
    """Equal to another while both objects live. An id alone may pass to a new object."""

    def __init__(self, reference: "weakref.ref[Any]") -> None:
        self.reference = reference

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        x = self.reference()
        return isinstance(other, _Alive) and x is not None and x is other.reference()
