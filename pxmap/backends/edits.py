"""Finding the edits that a function makes to lists, dicts, variables and plain objects.

A `Watch` notes what each one holds, and compares afterwards. The pool repeats a rank's edits in the
caller, and a pipeline undoes those of a trial run. Modules and optimizers are not followed.
"""

import collections
import functools
import operator
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from pxmap import backends
from pxmap.backends import captures, generators
from pxmap.backends.types import cache_by_class

#: A sequence's or a set's items, or else values by key, attribute or variable.
Contents: TypeAlias = list[Any] | dict[Any, Any]

_COLLECTIONS = (list, set, collections.deque)


class Edit(NamedTuple):
    """`values` replace a collection's items, or are set by key. `removed` keys are deleted."""

    values: Contents
    removed: list[Any]


@cache_by_class
def _kind(cls: Any) -> str | None:
    """How to read an object of this class, if it is to be followed at all."""
    if backends.of_type(cls):
        return "array"
    closed = issubclass(cls, type | types.ModuleType) or generators.is_generator(cls)
    if closed or backends.owner_of(cls):
        return None
    if str(cls.__module__).partition(".")[0] == "pxmap":
        return "transform"
    for bases, kind in [
        (types.FunctionType, "function"),
        (_COLLECTIONS, "collection"),
        (dict, "dict"),
        (tuple | functools.partial | types.MethodType, "fixed"),
    ]:
        if issubclass(cls, bases):  # type: ignore[arg-type]
            return kind
    return "object" if cls.__dictoffset__ or captures.slots(cls) else None


def _read(x: Any, kind: str | None) -> Contents:
    if kind == "collection":
        return list(x)
    if kind == "dict":
        return dict(x)
    if kind == "function":  # its cells by position, and its globals by name
        return {**captures.cell_values(x), **captures.global_values(x)}
    return captures.attributes(x)


def _held(x: Any) -> list[Any]:
    """The parts of a tuple, a partial, a method or a transform, none of which can be edited."""
    if isinstance(x, functools.partial):
        return [x.func, *x.args, *x.keywords.values()]
    if isinstance(x, types.MethodType):
        return [x.__self__]
    return list(x) if isinstance(x, tuple) else [getattr(x, "__dict__", {}).get("fn")]


class Watch:
    """The contents of all that can be reached from some roots."""

    def __init__(self) -> None:
        self.before: dict[int, tuple[Any, Contents]] = {}
        self.seen: set[int] = set()

    def add(self, roots: Iterable[Any], functions: bool) -> set[int]:
        """Returns the ids of the arrays that it met. It looks into functions only if asked."""
        arrays, stack = set(), list(roots)
        while stack:
            x = stack.pop()
            if (kind := _kind(type(x))) == "array":
                arrays.add(id(x))
            elif kind and id(x) not in self.seen and (functions or kind != "function"):
                self.seen.add(id(x))
                if kind in ("fixed", "transform"):
                    stack += _held(x)
                elif kind != "function" or captures.is_users_function(x):
                    self.before[id(x)] = x, (contents := _read(x, kind))
                    items = contents.values() if isinstance(contents, dict) else contents
                    if any(map(_kind, set(map(type, items)))):  # or it is plain data
                        stack += items
        return arrays

    def held(self) -> set[int]:
        """The ids of the objects that are watched, and of what they held."""
        found = set(self.before)
        for _, contents in self.before.values():
            found.update(map(id, contents.values() if isinstance(contents, dict) else contents))
        return found

    def edits(self) -> list[tuple[Any, Edit]]:
        found = []
        for x, before in self.before.values():
            now = _read(x, _kind(type(x)))
            if isinstance(now, list):
                if len(now) != len(before) or not all(map(operator.is_, now, before)):
                    found.append((x, Edit(now, [])))
            else:
                assert isinstance(before, dict)
                values = {k: v for k, v in now.items() if k not in before or before[k] is not v}
                if values or len(now) != len(before):
                    found.append((x, Edit(values, [k for k in before if k not in now])))
        return found


def apply(x: Any, edit: Edit) -> None:
    """Make an edit to the caller's own object."""
    if isinstance(edit.values, list):
        x.clear()
        (x.update if isinstance(x, set) else x.extend)(edit.values)
        return
    kind = _kind(type(x))
    slots = captures.slots(type(x)) if kind == "object" else ()
    for key, value in edit.values.items():
        if kind == "function" and isinstance(key, int):
            x.__closure__[key].cell_contents = value
        elif key in slots:
            object.__setattr__(x, key, value)
        else:
            _table(x, kind)[key] = value
    for key in edit.removed:
        if kind == "function" and isinstance(key, int):
            del x.__closure__[key].cell_contents
        elif key in slots:
            object.__delattr__(x, key)
        else:
            _table(x, kind).pop(key, None)


def _table(x: Any, kind: str | None) -> Any:
    return x if kind == "dict" else x.__globals__ if kind == "function" else vars(x)
