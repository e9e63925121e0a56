"""Telling the user's own code from that of libraries, and finding what that code can reach."""

import functools
import gc
import os
import sysconfig
import types
from collections.abc import Callable
from typing import Any

from pxmap import backends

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
        cls: Any = type(x)
        if id(x) in seen or issubclass(cls, _CLOSED) or skip(x):
            continue
        seen.add(id(x))
        if wanted(cls):
            found.append(x)
        elif cls is types.FunctionType:
            stack += [x.__closure__, x.__defaults__, x.__kwdefaults__, vars(x)]
            if is_users_function(x):
                stack += [x.__globals__.get(name) for name in _names(x.__code__)]
        elif not backends.of_type(cls):
            stack += gc.get_referents(x)
    return found


def _names(code: types.CodeType) -> list[str]:
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]
