"""The user's own modules, which change while the caller runs, unlike installed ones."""

import contextlib
import enum
import functools
import importlib
import inspect
import itertools
import numbers
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from pxmap.backends import edits, origins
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


def importable(fn: Any) -> bool:
    """Whether another process gets this function by importing its name."""
    found: Any = None if fn.__module__ == "__main__" else sys.modules.get(fn.__module__)
    if getattr(found, "__spec__", None) is None:
        return False
    for name in fn.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is fn


#: For each attribute of a class or a module, what tells its value from another in any process.
Outline: TypeAlias = dict[str, Any]

_SCALARS = (numbers.Number, str, bytes, type(None))
# They patch their own classes as they go, on the ranks as in the caller.
_SELF_PATCHING = ("torch", "pxmap")
_MOST_SURVEYS = 16
# On a rank: the functions that `outlines` saw. A module that it imports later may patch them.
_imported: dict[Any, dict[str, Any]] = {}


class Slot(NamedTuple):
    """An attribute of a class or a module."""

    owner: Any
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


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _unbound(x: Any) -> Any:
    if not issubclass(type(x), staticmethod | classmethod | property):
        return x
    return x.fget if isinstance(x, property) else x.__func__


def _function_in(x: Any) -> types.FunctionType | None:
    """The function that a class's attribute runs, without the wrappers that torch adds."""
    x = _unbound(x)
    while type(x) is types.FunctionType and _is_self_patching(x) and "__wrapped__" in vars(x):
        x = vars(x)["__wrapped__"]
    return x if type(x) is types.FunctionType else None


def _is_self_patching(fn: types.FunctionType) -> bool:
    return _package(fn.__globals__.get("__name__")) in _SELF_PATCHING


def signature(x: Any, depth: int = 3) -> Any:
    """A tuple for code, a string for a scalar, and None for anything else."""
    if fn := _function_in(x):
        inner = edits.cell_values(fn).values() if depth else ()
        wrapped = [signature(each, depth - 1) for each in inner if _function_in(each)]
        return fn.__code__.co_qualname, fn.__code__.co_firstlineno, *wrapped
    if issubclass(type(x), type):
        return x.__module__, x.__qualname__
    return repr(x) if issubclass(type(x), _SCALARS) else None


def outlines(names: list[str]) -> list[Outline | None]:
    """Runs on the ranks: these classes and modules, as an import gives them."""
    found: list[Outline | None] = []
    for name in names:
        try:
            owner = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError):  # a call that needs it will say so
            found.append(None)
        else:
            found.append({key: signature(x) for key, x in vars(owner).items()})
            _imported[owner] = {k: _unbound(x) for k, x in vars(owner).items() if _function_in(x)}
    return found


def as_imported(owner: Any, name: str) -> Any:
    """Runs on the ranks: the function that a patch has replaced, and may go on to call."""
    return _imported[owner][name]


def _name(owner: Any) -> str:
    if isinstance(owner, type):
        return f"{owner.__module__}:{owner.__qualname__}"
    return f"{owner.__name__}:"


def _key(owner: Any) -> tuple[Any, int | None]:
    """A class is new after a reload, but its module is the same object."""
    return owner, None if isinstance(owner, type) else versions().get(owner.__name__)


def _is_data(x: Any) -> bool:
    cls: type = type(x)
    return not (issubclass(cls, type | types.ModuleType) or hasattr(cls, "__get__"))


class _Survey:
    """The classes and modules that some classes depend on, and the data that their code reads.

    Only the user's own code is followed. The data of installed packages is their own business.
    """

    def __init__(self, classes: Iterable[type]) -> None:
        self.owners: dict[int, Any] = {}
        self.data: dict[Slot, None] = {}
        self.patched: list[Slot] = []
        self.seen: dict[int, Any] = {}
        for cls in classes:
            self._visit(cls)
        self.identities = self._identities()

    def _identities(self) -> list[list[int]]:
        return [list(map(id, vars(owner).values())) for owner in self.owners.values()]

    def is_current(self) -> bool:
        return self.identities == self._identities()

    def _visit(self, x: Any) -> None:
        if id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if issubclass(type(x), type):
            for cls in x.__mro__:
                self._visit(cls)
            self._class(x)
        elif fn := _function_in(x):
            self._function(fn)

    def _class(self, cls: type) -> None:
        package, users = _package(cls.__module__), is_users(cls.__module__)
        library = package in sys.stdlib_module_names or package in ("pxmap", "numpy")
        if (library and not users) or not importable(cls):
            return
        self.owners[id(cls)] = cls
        if package != "torch":
            self.owners[id(sys.modules[cls.__module__])] = sys.modules[cls.__module__]
        if users and not issubclass(cls, enum.Enum):
            for name in list(vars(cls)):
                self._read(Slot(cls, name))

    def _function(self, fn: types.FunctionType) -> None:
        for x in edits.cell_values(fn).values():  # such as the method inside a decorator
            self._visit(x)
        home = sys.modules.get(fn.__globals__.get("__name__", ""))
        if home is None or not is_users(home.__name__):
            return
        used, attributes = edits.names_used(fn.__code__)
        slots = [Slot(home, name) for name in used if name in vars(home)]
        for slot in slots:
            self.owners[id(slot.owner)] = slot.owner
            x = slot.value()
            if type(x) is types.ModuleType and is_users(x.__name__):
                slots += {Slot(x, name) for name in attributes & vars(x).keys()}.difference(slots)
            self._read(slot)

    def _read(self, slot: Slot) -> None:
        if not _is_data(x := slot.value()):
            self._visit(x)
        elif not slot.name.startswith("__"):
            self.data[slot] = None


class Patches:
    """Compares the caller's classes with those of one pool's ranks.

    `ask` runs `outlines` on the ranks. It is needed once for each class and module.
    """

    def __init__(self, ask: Callable[[list[str]], list[Outline | None]]) -> None:
        self.ask = ask
        self.outlines: dict[Any, Outline | None] = {}
        self.surveys: dict[tuple[type, ...], _Survey] = {}

    def slots(
        self, classes: tuple[type, ...], can_send: Callable[[Any], bool]
    ) -> tuple[list[Slot], list[Slot]]:
        """The code that differs from the ranks', and the data that is to be sent with each call."""
        survey = self.surveys.get(classes)
        if survey is None or not survey.is_current():
            survey = _Survey(classes)
            keys = {_key(x): x for x in survey.owners.values()}
            if new := [key for key in keys if key not in self.outlines]:
                self.outlines.update(
                    zip(new, self.ask([_name(keys[key]) for key in new]), strict=True)
                )
            for key, owner in keys.items():
                survey.patched += _patched(owner, self.outlines[key])
            # What does not pickle, such as a lock, is left to the import.
            survey.data = {slot: None for slot in survey.data if can_send(slot.value())}
            if len(self.surveys) >= _MOST_SURVEYS:
                self.surveys.clear()
            self.surveys[classes] = survey
        return survey.patched, list(survey.data)

    def replaced(self, slot: Slot) -> Any:
        """The signature of what the ranks have in a patched slot."""
        outline = self.outlines[_key(slot.owner)]
        return outline and outline.get(slot.name)


def _patched(owner: Any, outline: Outline | None) -> list[Slot]:
    found = []
    for name, x in list(vars(owner).items()) if outline else ():
        assert outline is not None
        now, then, fn = signature(x), outline.get(name), _function_in(x)
        if now == then or (fn and _is_self_patching(fn)):
            continue
        inherited = any(name in vars(base) for base in getattr(owner, "__mro__", ())[1:])
        if fn and name not in outline and not inherited and not origins.is_users_function(fn):
            continue  # a library has added it for its own use, and will on the ranks too
        setting = isinstance(owner, type) and name[0] != "_" and isinstance(now, str)
        if fn or setting or isinstance(then, tuple):
            found.append(Slot(owner, name))
    return found
