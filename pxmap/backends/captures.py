"""Telling the user's own code from that of libraries, and finding what that code can reach."""

import contextlib
import dis
import functools
import gc
import os
import sysconfig
import types
from collections.abc import Callable
from typing import Any

from pxmap import backends
from pxmap.backends.types import cache_by_class

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Modules and frames lead to everything, and the order of a set differs between processes.
_CLOSED = (str, int, float, type, set, frozenset, types.ModuleType, types.FrameType)


@functools.lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    packaged = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return bool(packaged) or file.startswith(_STANDARD_LIBRARY)


def is_users_function(fn: types.FunctionType) -> bool:
    """Whether it comes from a script, a notebook, or a module that is not installed."""
    home = str(fn.__globals__.get("__name__"))
    if home == "__main__" or home.partition(".")[0] == "pxmap":
        return home == "__main__"
    return not is_installed(str(fn.__globals__.get("__file__")))


def reachable(
    root: Any, wanted: Callable[[type], bool], skip: Callable[[Any], bool] = lambda _: False
) -> list[Any]:
    """The objects of `wanted` classes in a function's closure, defaults and globals, at any depth.

    Ranks that built `root` alike find them in the same order. It is too slow for every step.
    """
    found, seen, stack = [], set(), [root]
    while stack:
        x = stack.pop()
        cls = type(x)
        if id(x) in seen or issubclass(cls, _CLOSED) or skip(x):
            continue
        seen.add(id(x))
        if wanted(cls):
            found.append(x)
        elif cls is types.FunctionType:
            stack += [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
            if is_users_function(x):
                stack += global_values(x).values()
        elif not backends.of_type(cls):
            stack += gc.get_referents(x)
    return found


def cell_values(fn: types.FunctionType) -> dict[int, Any]:
    """What the function's cells hold, by position."""
    found = {}
    for n, cell in enumerate(fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[n] = cell.cell_contents
    return found


@functools.lru_cache(maxsize=1024)
def names_used(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that the code and the functions inside it use, and all their other names."""
    used = [i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_OPERATIONS]
    others = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used += names_used(inner)[0]
            others |= names_used(inner)[1]
    return tuple(dict.fromkeys(used)), frozenset(others)


def global_values(fn: types.FunctionType) -> dict[str, Any]:
    """The globals that the function uses, by name."""
    used = names_used(fn.__code__)[0]
    return {name: fn.__globals__[name] for name in used if name in fn.__globals__}


@cache_by_class
def slots(cls: type) -> list[str]:
    declared = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [item for base in declared for item in vars(base).items()]
    return [name for name, x in members if type(x) is types.MemberDescriptorType]


def attributes(x: object) -> dict[str, Any]:
    """An object's own attributes, in its dict or in slots."""
    return getattr(x, "__dict__", {}) | {k: getattr(x, k) for k in slots(type(x)) if hasattr(x, k)}
