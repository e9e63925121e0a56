"""Pickling a function by value.

cloudpickle can do it, but searches all of `sys.modules` for every package that each function
names, which is most of the cost of a direct call. It also drops the file names that tracebacks
need, and gives functions that share a `nonlocal` a copy each.
"""

import contextlib
import dis
import functools
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from pxmap.pool.modules import is_users

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)


class Globals(NamedTuple):
    """Arrives as the globals of the reader's own copy of this module, or else as `blank`."""

    module: str
    blank: dict[str, Any]


def importable(fn: Any) -> bool:
    """Whether another process gets this function by importing its name."""
    found: Any = None if fn.__module__ == "__main__" else sys.modules.get(fn.__module__)
    if getattr(found, "__spec__", None) is None:
        return False
    for name in fn.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is fn


def contents(fn: types.FunctionType) -> dict[int, Any]:
    """What the function's cells hold, by position."""
    found = {}
    for n, cell in enumerate(fn.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[n] = cell.cell_contents
    return found


def reduce(
    fn: types.FunctionType, blanks: dict[int, Any], can_send: Callable[[Any], bool] | None
) -> tuple[Any, ...]:
    """The function is made with empty globals and cells first, since they may refer to it.

    Args:
        blanks: those that this pickle has used so far, by the id of the originals.
        can_send: if given, the globals of the user's modules are set on the reader's copies of
            them. It picks among those that are reached through a module, as in `config.RATE`.
    """
    code, cells = fn.__code__, fn.__closure__ or ()
    used, attributes = names(code)
    namespace = {name: fn.__globals__[name] for name in used if name in fn.__globals__}
    captured = contents(fn)
    packages = [x for x in (*namespace.values(), *captured.values()) if type(x) is types.ModuleType]
    reached = [found for package in packages for found in _with_submodules(package, attributes)]
    members = [
        _members(x, attributes, can_send) for x in reached if can_send and is_users(x.__name__)
    ]

    start: Any = {key: fn.__globals__[key] for key in _MODULE_ATTRIBUTES if key in fn.__globals__}
    home = start.get("__name__")
    if can_send and is_users(home) and fn.__globals__ is vars(sys.modules.get(home, types)):
        start = Globals(home, start)
    start = blanks.setdefault(id(fn.__globals__), start)
    closure = tuple(blanks.setdefault(id(cell), types.CellType()) for cell in cells)
    state = reached, members, namespace, captured, [getattr(fn, name) for name in _ATTRIBUTES]
    return _make, (marshal.dumps(code), start, closure), state, None, None, _fill


def reduce_cached(fn: Any) -> Any:
    """For the results of `functools.lru_cache` and `cached_property`. The cache starts empty."""
    if isinstance(fn, functools.cached_property):
        return type(fn), (fn.func,), {"attrname": fn.attrname}
    if importable(fn):
        return NotImplemented
    return _with_cache, (fn.__wrapped__, fn.cache_parameters())


def _with_cache(fn: types.FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(fn)


def _members(
    module: types.ModuleType, names: frozenset[str], can_send: Callable[[Any], bool]
) -> tuple[Globals, dict[str, Any]]:
    found = vars(module)
    wanted = [name for name in names & found.keys() if not name.startswith("__")]
    return Globals(module.__name__, {}), {k: found[k] for k in wanted if can_send(found[k])}


@functools.lru_cache(maxsize=1024)
def names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that the code and the functions inside it use, and all their other names."""
    used = [i.argval for i in dis.get_instructions(code) if i.opname in _GLOBAL_OPERATIONS]
    others = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used += names(inner)[0]
            others |= names(inner)[1]
    return tuple(dict.fromkeys(used)), frozenset(others)


def _with_submodules(package: types.ModuleType, names: frozenset[str]) -> list[types.ModuleType]:
    """`import a.b` binds only `a`, so code that says `a.b` needs the reader to import it too."""
    found = [package]
    for parent in found:
        if "__path__" in vars(parent):
            children = (sys.modules.get(f"{parent.__name__}.{name}") for name in names)
            found += [x for x in children if type(x) is types.ModuleType and x not in found]
    return found


@functools.lru_cache(maxsize=1024)
def _code(data: bytes) -> types.CodeType:
    return marshal.loads(data)


def _make(code: bytes, namespace: dict[str, Any], closure: Any) -> types.FunctionType:
    namespace.setdefault("__builtins__", __builtins__)
    return types.FunctionType(_code(code), namespace, closure=closure)


def _fill(fn: types.FunctionType, state: Any) -> None:
    _, members, namespace, captured, attributes = state
    for target, values in *members, (fn.__globals__, namespace):
        target.update(values)
    for n, value in captured.items():
        fn.__closure__[n].cell_contents = value  # type: ignore[index]
    for name, value in zip(_ATTRIBUTES, attributes, strict=True):
        setattr(fn, name, value)
