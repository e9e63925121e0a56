"""The arrays that a step can change in place: those in its arguments, and those that it captures.

Finding them takes Python for each object, so it is done only on a function's first calls with
each kind of arguments, and at growing intervals after that. See `History` in `base.py`.
"""

import functools
import math
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, captures, dtypes, generators
from pxmap.backends.modules import is_absent
from pxmap.backends.unread import is_unread
from pxmap.collectives.flat_tree import PLAIN_VALUES
from pxmap.errors import MismatchError
from pxmap.mesh.group import Group
from pxmap.runtime import runtime
from pxmap.transforms.lists import why_not_dense
from pxmap.transforms.samples import Column

# Larger arrays are sampled. An update reaches most of a weight, but only a little of a cache.
_WEIGHT_BYTES, _CACHE_BYTES, _SAMPLE = 2**16, 2**26, 2**12
_MOST_ITEMS = 4096  # a longer container is data, such as a vocabulary or a data set
_CLOSED = (*PLAIN_VALUES, type, type(None), types.ModuleType)


class Found(NamedTuple):
    name: str
    array: Array
    #: Whether it lies in an argument. If not, the function has captured it.
    passed: bool
    #: Ranks must hold it alike. What lies in a plain object or a list may be a rank's own data.
    shared: bool


def _captured(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = fn.__code__
    if wrapped := getattr(fn, "__wrapped__", None):
        yield "", wrapped
    if captures.is_users_function(fn):
        yield from ((code.co_freevars[n], x) for n, x in captures.cell_values(fn).items())
        parameters = code.co_varnames[: code.co_argcount]
        yield from zip(reversed(parameters), reversed(fn.__defaults__ or ()), strict=False)
        yield from captures.global_values(fn).items()


def _module_arrays(module: Any) -> Iterable[tuple[str, Any]] | None:
    """A module's weights and buffers, without what it merely keeps, such as an attention map."""
    if hasattr(type(module), "named_parameters"):
        return [(f".{k}", x) for k, x in (*module.named_parameters(), *module.named_buffers())]
    if isinstance(module, dict):  # MLX's
        return [(f".{k}", x) for k, x in dict.items(module) if not k.startswith("_")]
    return None


def arrays(
    passed: Mapping[str, Any], fn: Any = None, skip: Iterable[Any] = (), grads: bool = False
) -> Iterator[Found]:
    """Each array once. A `px.functional` module has checks of its own, so it is left out."""
    seen = {id(x) for x in (*skip, *runtime.modules.values())}
    alive = []  # or the id of a temporary object could come again
    stack = [("", fn, False, True), *((k, x, True, True) for k, x in [*passed.items()][::-1])]
    while stack:
        name, x, is_passed, shared = stack.pop()
        cls = type(x)
        if issubclass(cls, _CLOSED) or id(x) in seen or generators.is_generator(cls):
            continue
        seen.add(id(x))
        alive.append(x)
        inner: Iterable[tuple[str, Any]] = ()
        if backends.of_type(cls):
            if _is_readable(x):
                yield Found(name, x, is_passed, shared)
                if grads and getattr(x, "is_leaf", False):
                    inner = [(".grad", x.grad)]
        elif cls is types.FunctionType:
            name, is_passed = "", False
            inner = [(key and f"{x.__qualname__}'s {key}", y) for key, y in _captured(x)]
        elif cls is types.MethodType:
            inner = [("", x.__func__), ("" if name else "self", x.__self__)]
        elif cls is functools.partial:
            inner = [("", x.func), (".args", x.args), (".keywords", x.keywords)]
        elif cls.__module__.startswith("pxmap."):
            inner = [("", vars(x).get("fn"))] if callable(x) else []
        elif backends.owner_of(cls) and (own := _module_arrays(x)) is not None:
            name, inner, shared = name or cls.__name__, own, True
        elif issubclass(cls, dict | list | tuple):
            if len(x) <= _MOST_ITEMS:
                items = dict.items(x) if issubclass(cls, dict) else enumerate(x)
                inner = [(_key(key, n), y) for n, (key, y) in enumerate(items)]
                shared = shared and not issubclass(cls, list)
        else:
            name, shared = name or cls.__name__, False
            inner = [(f".{key}", y) for key, y in captures.attributes(x).items()]
        stack += reversed([(name + key, y, is_passed, shared) for key, y in inner])


def _key(key: Any, position: int) -> str:
    # A torch optimizer's state is keyed by tensors.
    return tree.show((key if isinstance(key, str | int) else position,))


def _is_readable(x: Array) -> bool:
    if is_absent(x) or why_not_dense(x):
        return False
    if isinstance(x, np.ndarray):
        return type(x) is np.ndarray and dtypes.is_number(x.dtype)
    plain = type(x).__name__ in ("Tensor", "Parameter", "array") or is_unread(x)
    return plain and not getattr(x, "is_meta", False) and not getattr(x, "is_quantized", False)


def first_array(x: Any) -> str | None:
    """The path to an array inside an object. Modules and the like are no data."""
    if callable(x) or backends.owner_of(type(x)):
        return None
    return next((found.name.removeprefix("x") for found in arrays({"x": x})), None)


def digest(x: Array, most_bytes: float = math.inf) -> int:
    """A hash of the shape and the values, or of an even sample of a larger array's."""
    shape, x = tuple(x.shape), backends.detach(x)
    if x.nbytes > most_bytes:
        left, steps = _SAMPLE, [1] * len(shape)
        for done, k in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
            steps[k] = math.ceil(shape[k] / left ** (1 / (len(shape) - done)))
            left = max(1, left // math.ceil(shape[k] / steps[k]))
        x = x[tuple(slice(None, None, step) for step in steps)]
    return xxhash.xxh3_64_intdigest(repr(shape).encode() + backends.of(x).host(x).tobytes())


class Watch:
    """Tells which arrays a run of the function has changed, replaced or added."""

    def __init__(
        self, passed: Mapping[str, Any], fn: Any, skip: Sequence[Any], grads: bool
    ) -> None:
        self.find = functools.partial(arrays, passed, fn, skip, grads)
        self.digests: dict[str, int] = {}
        #: The arrays that have been seen unread. Reading one is no change.
        self.unread: set[str] = set()
        #: The digests that ranks must have alike from the start.
        self.shared = {x.name: self.digests[x.name] for x in self._look() if x.shared}

    def _look(self) -> list[Found]:
        self.digests, found = {}, []
        for x in self.find():
            while x.name in self.digests:  # two closures of one function
                x = x._replace(name=x.name + "'")
            if is_unread(x.array) or x.name in self.unread:
                self.unread.add(x.name)
                continue
            self.digests[x.name] = digest(x.array, _WEIGHT_BYTES if x.shared else _CACHE_BYTES)
            found.append(x)
        return found

    def shared_or_changed(self) -> dict[str, int]:
        """The present digests of all that the ranks must now hold alike."""
        names = {*self.shared, *(found.name for found in self.changes())}
        return {name: x for name, x in self.digests.items() if name in names}

    def changes(self) -> list[Found]:
        """Since the last look. A new entry in a captured list or dict is a log, and is left out."""
        before = self.digests
        return [
            x
            for x in self._look()
            if self.digests[x.name] != before.get(x.name)
            and (x.name in before or x.passed or not x.name.endswith("]"))
        ]


class Writes:
    """Notices a step's writes to arrays that stand in for the caller's, such as its own rows.

    On one device the caller would see them, so the transform must write them back.
    """

    def __init__(self, arrays: Iterable[Array]) -> None:
        self.before = [
            (k, x, x.shape, digest(x))
            for k, x in enumerate(arrays)
            if not Column(x, 0).is_list() and not is_unread(x)
        ]

    def found(self) -> list[int]:
        """The positions of the arrays that have been written to, and not donated."""
        return [
            k
            for k, x, shape, before in self.before
            if not is_absent(x) and x.shape == shape and digest(x) != before
        ]


def check_alike(where: str, group: Group, digests: Sequence[dict[str, int]], remedy: str) -> None:
    """Raise if two ranks have other values under one name."""
    first: dict[str, tuple[int, int]] = {}
    for rank, each in zip(group.ranks, digests, strict=True):
        for name, value in each.items():
            other, expected = first.setdefault(name, (rank, value))
            if value != expected:
                raise MismatchError(
                    f'{where}: along "{group.name}", {name} differs between rank {other} and '
                    f"rank {rank}{remedy}"
                )
