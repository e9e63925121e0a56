"""What the ranks would get wrong by importing the caller's code for themselves.

While the caller runs, it may reload the user's own modules, set their globals, and patch any class.
The caller finds such differences with `Patches`. A rank's `Imports` holds the caller's values in
place for the length of one call.
"""

import enum
import functools
import importlib
import inspect
import numbers
import pkgutil
import sys
import time
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

from pxmap.backends import captures
from pxmap.backends.serialization import SELF_PATCHING

#: A class or a module.
Owner: TypeAlias = Any
#: The `fingerprint` of each attribute of an owner, or None if a rank cannot import that owner.
Outline: TypeAlias = dict[str, Hashable] | None

_ABSENT = object()
_SCALARS = (numbers.Number, str, bytes, type(None))
_MOST_SURVEYS = 16


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _module_attribute(module: str, name: str) -> Any:
    """A plain `getattr` would make a lazy module load."""
    return inspect.getattr_static(sys.modules.get(module), name, None)


@functools.cache
def is_users(module: str | None) -> bool:
    """Whether a module is the user's own code: not installed, and neither Python's nor pxmap's."""
    if not module or module == "__main__" or package_of(module) == "pxmap":
        return False
    file = _module_attribute(module, "__file__")
    return isinstance(file, str) and not captures.is_installed(file)


def importable(x: Any) -> bool:
    """Whether another process gets this function or class by importing its name."""
    found: Any = None if x.__module__ == "__main__" else sys.modules.get(x.__module__)
    if getattr(found, "__spec__", None) is None:
        return False
    for name in x.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is x


def versions() -> dict[str, int]:
    """A number for each of the user's modules, which changes when it is reloaded."""
    # An import or a reload puts its module last, so most calls need look no further.
    return _versions(len(sys.modules), _version(next(reversed(sys.modules))))


@functools.lru_cache(maxsize=1)
def _versions(count: int, last: int) -> dict[str, int]:
    return {name: _version(name) for name in list(sys.modules) if is_users(name)}


def _version(module: str) -> int:
    spec = _module_attribute(module, "__spec__")  # a reload makes a new one
    return vars(spec).setdefault("pxmap", time.monotonic_ns()) if spec else 0


def reload_changed(before: dict[str, int], now: dict[str, int]) -> None:
    """Reload what the caller has reloaded, in the same order."""
    for name, version in now.items():
        if before.get(name, version) != version and name in sys.modules:
            try:
                importlib.reload(sys.modules[name])
            except Exception:  # a call that needs the module imports it, and gets this error
                sys.modules.pop(name, None)


def name_of(value: object) -> str | None:
    """The name under which one of the user's modules holds `value`, as in "config:MISSING"."""
    for module in versions():
        for name, x in getattr(sys.modules.get(module), "__dict__", {}).items():
            if x is value:
                return f"{module}:{name}"
    return None


class Slot(NamedTuple):
    """An attribute of a class or a module."""

    owner: Owner
    name: str

    def value(self) -> Any:
        return vars(self.owner)[self.name]

    def holds(self, fn: types.FunctionType) -> bool:
        return _unbound(self.value()) is fn

    def is_named_by(self, fn: types.FunctionType) -> bool:
        separator = "." if isinstance(self.owner, type) else ""
        return f"{fn.__module__}:{fn.__qualname__}" == _name(self.owner) + separator + self.name

    def __str__(self) -> str:
        return f"{getattr(self.owner, '__qualname__', self.owner.__name__)}.{self.name}"


def reached_through_modules(
    values: Iterable[Any], names: frozenset[str]
) -> tuple[list[types.ModuleType], list[Slot]]:
    """What code with these attribute names can reach from the modules among `values`.

    Returns the modules, such as `xml.dom` from `xml`, and the attributes of those that are the
    user's own, such as `config.RATE`.
    """
    modules, slots = [x for x in values if type(x) is types.ModuleType], list[Slot]()
    for module in modules:  # the list grows as submodules are found
        for name in names & vars(module).keys():
            x = vars(module)[name]
            if type(x) is types.ModuleType and x.__name__ in sys.modules and x not in modules:
                modules.append(x)
            if is_users(module.__name__) and not name.startswith("__"):
                slots.append(Slot(module, name))
    return modules, slots


def _name(owner: Owner) -> str:
    """As `pkgutil.resolve_name` takes it."""
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}"
    return f"{owner.__name__}:"


def _unbound(x: Any) -> Any:
    if not issubclass(type(x), staticmethod | classmethod | property):
        return x
    return x.fget if isinstance(x, property) else x.__func__


def _function_in(x: Any) -> types.FunctionType | None:
    """The function that a class's attribute runs, without the wrappers that a framework adds."""
    x = _unbound(x)
    while type(x) is types.FunctionType and _is_self_patching(x) and "__wrapped__" in vars(x):
        x = vars(x)["__wrapped__"]
    return x if type(x) is types.FunctionType else None


def _is_self_patching(fn: types.FunctionType) -> bool:
    return package_of(fn.__globals__.get("__name__")) in SELF_PATCHING


def fingerprint(x: Any, depth: int = 3) -> Hashable:
    """Equal in two processes for one value: a tuple for code, a string for a scalar, else None."""
    if fn := _function_in(x):
        inner = captures.cell_values(fn).values() if depth else ()
        wrapped = [fingerprint(each, depth - 1) for each in inner if _function_in(each)]
        return fn.__code__.co_qualname, fn.__code__.co_firstlineno, *wrapped
    if issubclass(type(x), type):
        return x.__module__, x.__qualname__
    return repr(x) if issubclass(type(x), _SCALARS) else None


class Imports:
    """On a rank: the classes and modules that it has imported, and the caller's overrides."""

    def __init__(self) -> None:
        #: Each owner's functions as first imported, which a patch may go on to call.
        self.originals: dict[Slot, types.FunctionType] = {}
        #: What the present call has overridden, with the values to put back.
        self.overridden: dict[Slot, Any] = {}
        self._globals_before: dict[str, dict[str, Any]] = {}

    def outline(self, name: str) -> Outline:
        try:
            owner = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):  # a call that needs it will say so
            return None
        found = vars(owner)
        self.originals |= {Slot(owner, k): _unbound(x) for k, x in found.items() if _function_in(x)}
        return {key: fingerprint(x) for key, x in found.items()}

    def override(self, owner: Owner, name: str, value: Any) -> None:
        if not isinstance(owner, type):
            self.globals_of(owner.__name__, {})
        self.overridden.setdefault(Slot(owner, name), vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def overrides(self) -> list[Any]:
        return [vars(owner).get(name) for owner, name in self.overridden]

    def globals_of(self, module: str, otherwise: dict[str, Any]) -> dict[str, Any]:
        """The globals of an imported module, for a function that arrives to fill and to use."""
        if module not in sys.modules:
            return otherwise
        self._globals_before.setdefault(module, vars(sys.modules[module]).copy())
        return vars(sys.modules[module])

    def restore(self) -> None:
        """Take back the values that the call brought, which a later call would find stale."""
        for slot, value in self.overridden.items():
            if value is not _ABSENT:
                setattr(*slot, value)
            elif slot.name in vars(slot.owner):
                delattr(*slot)
        for module in self._globals_before.keys() & sys.modules.keys():
            vars(sys.modules[module]).update(self._globals_before[module])
        self.overridden, self._globals_before = {}, {}


class _Survey:
    """The classes and modules that some classes depend on, and the data that their code reads.

    Only the user's own code is followed. An installed package sets up its own data on import.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self.owners: dict[int, Owner] = {}
        self.data: dict[Slot, None] = {}
        self.patched: dict[Slot, Hashable] = {}
        self._seen: dict[int, object] = {}
        for cls in classes:
            self._visit(cls)
        self._ids = self._attribute_ids()

    def _attribute_ids(self) -> list[list[int]]:
        return [list(map(id, vars(owner).values())) for owner in self.owners.values()]

    def is_current(self) -> bool:
        return self._ids == self._attribute_ids()

    def _visit(self, x: Any) -> None:
        if id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if issubclass(type(x), type):
            for cls in x.__mro__:
                self._visit(cls)
            self._visit_class(x)
        elif fn := _function_in(x):
            self._visit_function(fn)

    def _visit_class(self, cls: type) -> None:
        package, users = package_of(cls.__module__), is_users(cls.__module__)
        basic = package in sys.stdlib_module_names or package in ("pxmap", "numpy")
        if (basic and not users) or not importable(cls):
            return
        self.owners[id(cls)] = cls
        if package not in SELF_PATCHING:
            self.owners[id(sys.modules[cls.__module__])] = sys.modules[cls.__module__]
        if users and not issubclass(cls, enum.Enum):
            self._read([Slot(cls, name) for name in vars(cls)])

    def _visit_function(self, fn: types.FunctionType) -> None:
        for x in captures.cell_values(fn).values():  # such as the method inside a decorator
            self._visit(x)
        home = sys.modules.get(fn.__globals__.get("__name__", ""))
        if home is not None and is_users(home.__name__):
            used, attributes = captures.names_used(fn.__code__)
            slots = [Slot(home, name) for name in used if name in vars(home)]
            self._read(slots + reached_through_modules(map(Slot.value, slots), attributes)[1])

    def _read(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.owners[id(slot.owner)] = slot.owner
            cls: type = type(slot.value())
            if issubclass(cls, type | types.ModuleType) or hasattr(cls, "__get__"):
                self._visit(slot.value())
            elif not slot.name.startswith("__"):
                self.data[slot] = None


class Patches:
    """In the caller: compares its classes with those of one pool's ranks.

    Args:
        ask: runs `Imports.outline` on the ranks. Each class and module is asked about once.
    """

    def __init__(self, ask: Callable[[list[str]], list[Outline]]) -> None:
        self._ask = ask
        self._outlines: dict[Hashable, Outline] = {}
        self._surveys: dict[tuple[type, ...], _Survey] = {}

    def find(
        self, classes: tuple[type, ...], pickles: Callable[[Any], bool]
    ) -> tuple[dict[Slot, Hashable], dict[Slot, None]]:
        """The patched slots, with the fingerprint of what the ranks have, and the data to send."""
        survey = self._surveys.get(classes)
        if survey is None or not survey.is_current():
            survey = _Survey(classes)
            # A reload makes new classes, but keeps the module object, so its version is in the key.
            owners = {(x, versions().get(x.__name__)): x for x in survey.owners.values()}
            if new := [key for key in owners if key not in self._outlines]:
                outlines = self._ask([_name(owners[key]) for key in new])
                self._outlines.update(zip(new, outlines, strict=True))
            for key, owner in owners.items():
                if outline := self._outlines[key]:
                    survey.patched |= _patched(owner, outline)
            # What does not pickle, such as a lock, is left to the import.
            survey.data = {slot: None for slot in survey.data if pickles(slot.value())}
            if len(self._surveys) >= _MOST_SURVEYS:
                self._surveys.clear()
            self._surveys[classes] = survey
        return survey.patched, survey.data


def _patched(owner: Owner, outline: dict[str, Hashable]) -> dict[Slot, Hashable]:
    found = {}
    for name, x in list(vars(owner).items()):
        ours, theirs, fn = fingerprint(x), outline.get(name), _function_in(x)
        if ours == theirs or (fn and _is_self_patching(fn)):
            continue
        inherited = any(name in vars(base) for base in getattr(owner, "__mro__", ())[1:])
        if fn and name not in outline and not inherited and not captures.is_users_function(fn):
            continue  # a library has added it for its own use, and will on the ranks too
        is_setting = isinstance(owner, type) and name[0] != "_" and isinstance(ours, str)
        if fn or is_setting or isinstance(theirs, tuple):
            found[Slot(owner, name)] = theirs
    return found
