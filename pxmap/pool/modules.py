"""The user's own modules, which change while the caller runs, unlike installed ones."""

import contextlib
import functools
import importlib
import inspect
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from pxmap.backends.origins import is_installed

_ABSENT = object()
_numbers = itertools.count(1)


def _attribute(module: str, name: str) -> Any:
    """A plain `getattr` would make a lazy module load."""
    return inspect.getattr_static(sys.modules.get(module), name, None)


@functools.cache
def is_users(module: str | None) -> bool:
    """Whether a module is the user's own code: not installed, and neither Python's nor pxmap's."""
    if not module or module == "__main__" or module.partition(".")[0] == "pxmap":
        return False
    return isinstance(file := _attribute(module, "__file__"), str) and not is_installed(file)


def versions() -> dict[str, int]:
    """A number for each of the user's modules, which changes when it is reloaded."""
    # An import or a reload puts its module last, so most calls need look no further.
    return _versions(len(sys.modules), _version(next(reversed(sys.modules))))


@functools.lru_cache(maxsize=1)
def _versions(count: int, last: int) -> dict[str, int]:
    return {name: _version(name) for name in list(sys.modules) if is_users(name)}


def _version(module: str) -> int:
    spec = _attribute(module, "__spec__")  # a reload makes a new one
    return vars(spec).setdefault("pxmap", next(_numbers)) if spec else 0


def reload_changed(before: dict[str, int], now: dict[str, int]) -> None:
    """Reload what the caller has reloaded, in the same order."""
    for name, version in now.items():
        if before.get(name, version) != version and name in sys.modules:
            try:
                importlib.reload(sys.modules[name])
            except Exception:  # a call that needs the module imports it, and gets this error
                sys.modules.pop(name, None)


def import_all(names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(ImportError):  # cloudpickle may have been told to send it whole
            importlib.import_module(name)


class Loans:
    """Lets what one call sent stand in the modules and classes that were imported."""

    def __init__(self) -> None:
        self.before: dict[str, dict[str, Any]] = {}
        #: By class or module, and attribute: the value that a lent one replaced.
        self.lent: dict[tuple[Any, str], Any] = {}

    def lend(self, owner: Any, name: str, value: Any) -> None:
        if not isinstance(owner, type):
            self.globals_of(owner.__name__, {})
        self.lent.setdefault((owner, name), vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def values(self) -> list[Any]:
        """What now stands where something was lent."""
        return [vars(owner).get(name) for owner, name in self.lent]

    def globals_of(self, module: str, blank: dict[str, Any]) -> dict[str, Any]:
        if module not in sys.modules:
            return blank
        self.before.setdefault(module, vars(sys.modules[module]).copy())
        return vars(sys.modules[module])

    def end(self) -> None:
        """Take back the values that were sent, which a later call would find stale."""
        for (owner, name), replaced in self.lent.items():
            if replaced is not _ABSENT:
                setattr(owner, name, replaced)
            elif name in vars(owner):
                delattr(owner, name)
        for module in self.before.keys() & sys.modules.keys():
            vars(sys.modules[module]).update(self.before[module])


def name_of(value: object) -> str | None:
    """The name under which one of the user's modules holds `value`, as in "config:MISSING"."""
    for module in versions():
        for name, x in getattr(sys.modules.get(module), "__dict__", {}).items():
            if x is value:
                return f"{module}:{name}"
    return None
