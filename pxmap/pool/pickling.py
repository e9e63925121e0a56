"""Any Python value as a pickle, with its arrays' bytes apart, where they need only one copy."""

import collections
import copyreg
import functools
import io
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap.backends import Array, edits
from pxmap.backends.absent import is_absent
from pxmap.errors import RankError, UsageError
from pxmap.pool import process_state, user_code
from pxmap.pool.memory import copy_all
from pxmap.pool.user_code import importable, is_users

#: An array's backend, shape, dtype, offset, device and description. A plain tuple pickles fastest.
Entry: TypeAlias = tuple[str, tuple[int, ...], np.dtype, int, str, Any]

_ALIGNMENT = 64
_REDUCERS = dict(cloudpickle.Pickler.dispatch_table)
_CACHED = (type(functools.cache(int)), functools.cached_property)


_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)


class Globals(NamedTuple):
    """Arrives as the globals of the reader's own copy of this module, or else as `blank`."""

    module: str
    blank: dict[str, Any]


class Deferred:
    """Arrives on the ranks as a function that gives `value`, so that only one need unpack it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def pack(
    value: Any,
    special: Callable[[Any], Any],
    lean: bool = False,
    ranks: user_code.Patches | None = None,
) -> tuple["Packer", bytes]:
    """`value` as it is now. What does not pickle in the user's modules is left to be imported."""
    try:
        packer = Packer(special, as_they_are=True, lean=lean)
        return packer, packer.dumps(value, ranks)
    except Exception:
        packer = Packer(special, as_they_are=True, lean=lean)
        packer.doubtful = True
    return packer, packer.dumps(value, ranks)


class Packer:
    """Packs the values of one message.

    Args:
        special: like pickle's `reducer_override`, asked first.
        as_they_are: send functions from the user's own modules with their globals' present
            values, as those of `__main__` always are, instead of letting the reader import them.
        lean: leave out the weights of modules that are reached only through their `apply`.
    """

    def __init__(
        self,
        special: Callable[[Any], Any],
        *,
        as_they_are: bool = False,
        lean: bool = False,
    ) -> None:
        self.special, self.as_they_are, self.lean = special, as_they_are, lean
        #: Whether to try each part of the user's modules before sending it, which is slow.
        self.doubtful = False
        self.arrays: list[Array] = []
        self.entries: list[Entry] = []
        self.size = 0
        #: What a reply may name by position: classes and functions sent by value, generators,
        #: and each `apply`.
        self.noted: list[Any] = []
        #: The user's own modules that the reader will import.
        self.imported: set[str] = set()
        #: The classes that the reader will import.
        self.classes: dict[type, None] = {}
        #: pickle's numbering of the objects of the value that was sent to the ranks.
        self.memo: Any = None
        #: In a reply: the numbers of objects that the caller has already, by id.
        self.known: dict[int, int] = {}
        self._positions: dict[int, int] = {}
        self._hosts: list[np.ndarray] = []

    def dumps(self, value: Any, ranks: user_code.Patches | None = None) -> bytes:
        """With `ranks`, it also holds what they would miss by importing the value's classes."""
        file = io.BytesIO()
        pickler = (_Replier if self.known else _Pickler)(file, self)
        pickler.dump(value)
        # The modules come last, when all that reaches their weights by another way has been sent.
        applies, pickler.postponed = pickler.postponed or [], None
        pickler.hidden = _hidden_weights(applies)
        pickler.dump([(apply, apply.__getstate__()) for apply in applies])
        if ranks:
            self._add_patches(pickler, ranks)
            self.memo = pickler.memo
        pickler.dump(None)
        pickler.dump(pickler.noted)
        del pickler.packer  # or `memo` would close a cycle around the arrays
        return file.getvalue()

    def _add_patches(self, pickler: "_Pickler", ranks: user_code.Patches) -> None:
        sent, count = set[user_code.Slot](), 0
        while count < len(self.classes):  # what is sent may bring more classes
            count = len(self.classes)
            code, data = ranks.slots(tuple(self.classes), self._pickles)
            pickler.patched = {slot: ranks.replaced(slot) for slot in code}
            for slot in code:
                try:
                    pickler.dump([] if slot in sent else [(*slot, slot.value())])
                except RankError:
                    raise
                except Exception as error:
                    raise UsageError(
                        f"{slot} has been patched, and the patch cannot be sent to the ranks "
                        f"({error}). Apply it inside the function that you give to px.launch."
                    ) from error
            data = [slot for slot in data if slot not in sent and self.can_send(slot.value())]
            pickler.dump([(*slot, slot.value()) for slot in data])
            sent.update(code, data)

    def can_send(self, value: Any) -> bool:
        return not self.doubtful or self._pickles(value)

    def _pickles(self, value: Any) -> bool:
        try:
            Packer(self.special).dumps(value)
        except RankError:  # a lost Sharded value, which importing would not bring back
            raise
        except Exception:
            return False
        return True

    def add(self, x: Array, description: Any) -> int:
        """The position of `x` among the message's arrays."""
        if id(x) not in self._positions:
            backend = backends.of(x)
            host = backend.host(x)
            self._positions[id(x)] = len(self.arrays)
            self.arrays.append(x)
            self._hosts.append(host)
            self.entries.append(
                (backend.name, host.shape, host.dtype, self.size, backend.device(x), description)
            )
            self.size += -(-host.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._positions[id(x)]

    def write(self, memory: np.ndarray) -> None:
        pairs = zip(self._hosts, self.entries, strict=True)
        copy_all([(np.ndarray(x.shape, x.dtype, memory, entry[3]), x) for x, entry in pairs])
        self._hosts.clear()


class Unpacker:
    """Reads what a `Packer` wrote. `names` are the functions that its `special` called for."""

    def __init__(
        self,
        entries: list[Entry],
        memory: np.ndarray,
        allocate: Callable[[np.ndarray], np.ndarray] = np.empty_like,
        **names: Callable[..., Any],
    ) -> None:
        self.entries, self.memory, self.allocate, self.names = entries, memory, allocate, names
        self._copies: dict[int, np.ndarray] = {}
        self.noted: dict[int, Any] = {}
        #: Where arrays that were on a CUDA device go, if not to the same one.
        self.gpu: str | None = None
        #: pickle's numbering of the objects of the value whose arrays were asked for.
        self.memo: Any = None

    def loads(self, data: bytes, arrays: dict[int, Array] | None = None) -> Any:
        """The value. Its arrays are also put in `arrays`, by position."""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.names = {
            "array": functools.partial(self._array, arrays),
            "globals_of": lambda module, blank: blank,
            **self.names,
        }
        value = unpickler.load()
        for apply, state in unpickler.load():
            apply.__setstate__(state)
        while (lent := unpickler.load()) is not None:
            for owner, name, x in lent:
                self.names["lend"](owner, name, x)
        self.noted.update(unpickler.load())
        if arrays is not None:
            self.memo = unpickler.memo
            del unpickler.names  # or `memo` would close a cycle around the arrays
        return value

    def view(self, position: int) -> np.ndarray:
        """An array's bytes, until the next message."""
        _, shape, dtype, offset, _, _ = self.entries[position]
        return np.ndarray(shape, dtype, self.memory, offset)

    def read_ahead(self, targets: dict[int, Array]) -> None:
        """Copy all arrays out at once, which is quicker; some of them into existing `targets`."""
        pairs = []
        for position, entry in enumerate(self.entries):
            rules, values = backends.named(entry[0]).serialization, self.view(position)
            if position not in targets:
                if rules.shares_host_memory:
                    self._copies[position] = self.allocate(values)
                    pairs.append((self._copies[position], values))
            elif (memory := rules.overwrite(targets[position], values)) is not None:
                pairs.append((memory, values))
        copy_all(pairs)

    def _array(self, arrays: dict[int, Array] | None, position: int) -> Array:
        backend, _, _, _, device, description = self.entries[position]
        rules, values = backends.named(backend).serialization, self.view(position)
        if self.gpu and device.startswith("cuda"):
            device = self.gpu
        if position in self._copies:
            values = self._copies.pop(position)
        elif rules.shares_host_memory:
            values, sent = self.allocate(values), values
            values[...] = sent
        x = rules.restore(values, device, description)
        if arrays is not None:
            arrays[position] = x
        return x


class _Marker:
    """Stands in a pickle for the function that the `Unpacker` has under this name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        """pickle accepts only a callable as a constructor."""

    def __reduce__(self) -> str:
        return self.name


array, held, cache, mesh, deferred, echo, globals_of = map(
    _Marker, ["array", "held", "cache", "mesh", "deferred", "echo", "globals_of"]
)


class _Unpickler(pickle.Unpickler):
    names: dict[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.names:
            return self.names[name]
        return super().find_class(module, name)

    def persistent_load(self, number: int) -> Any:
        return self.names["known"](number)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        # pickle asks this table about every object, and cloudpickle's is a slow ChainMap.
        self.dispatch_table = _REDUCERS | copyreg.dispatch_table
        super().__init__(file, protocol=5)
        self.packer = packer
        self.noted: dict[int, Any] = {}
        self.constructors: list[Any] = []
        self.blanks: dict[int, Any] = {}
        self.postponed: list[Any] | None = [] if packer.lean else None
        self.hidden: set[int] = set()
        #: The patched attributes, with the signature of what the reader has in their place.
        self.patched: dict[user_code.Slot, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        cls: type = type(obj)
        if cls is collections.OrderedDict and not obj and not vars(obj):
            return cls, ()  # every torch module has a dozen, and their own way is slow
        if (special := self.packer.special(obj)) is not NotImplemented:
            return special
        rule = _rule(cls)
        return rule(self, obj) if rule else NotImplemented

    def _array(self, obj: Array) -> Any:
        if is_absent(obj):
            return obj.reduced()
        rules = backends.of(obj).serialization
        if (description := rules.describe(obj)) is None:
            return NotImplemented
        if id(obj) in self.hidden:
            return rules.stand_in(obj)
        position = self.packer.add(obj, description)
        return array, (position,), rules.attachments(obj) or None, None, None, _attach

    def _note(self, obj: Any) -> None:
        self.noted[len(self.packer.noted)] = obj
        self.packer.noted.append(obj)

    def _apply(self, apply: Any) -> Any:
        self._note(apply)
        if self.postponed is None:
            return NotImplemented
        self.postponed.append(apply)
        return copyreg.__newobj__, (type(apply),)  # type: ignore[attr-defined]

    def _generator(self, generator: Any) -> Any:
        if name := process_state.global_name(generator):
            return pkgutil.resolve_name, (name,)
        self._note(generator)
        return NotImplemented

    def _sentinel(self, obj: object) -> Any:
        """A copy would not be the one that the reader's imported code compares with."""
        name = user_code.name_of(obj)
        return (pkgutil.resolve_name, (name,)) if name else NotImplemented

    def _reducing_itself(self, obj: Any) -> Any:
        # Its constructor is needed before that function's globals, which may hold the object.
        reduced = obj.__reduce_ex__(5)
        self.constructors.append(reduced[0])
        return reduced

    def _module(self, module: types.ModuleType) -> Any:
        if is_users(module.__name__):
            self.packer.imported.add(module.__name__)
        return NotImplemented

    def _class(self, cls: type) -> Any:
        installed = not is_users(cls.__module__) and user_code.importable(cls)
        reduced = NotImplemented if installed else super().reducer_override(cls)
        if reduced is not NotImplemented:
            self._note(cls)
            return reduced
        self.packer.classes[cls] = None
        if is_users(cls.__module__):
            self.packer.imported.add(cls.__module__)
        return reduced

    def _function(self, fn: types.FunctionType) -> Any:
        packer, importable = self.packer, user_code.importable(fn)
        for slot, replaced in self.patched.items():
            if slot.holds(fn):  # after functools.wraps, its name leads to what it replaced
                importable = importable and not slot.is_named_by(fn)
            elif user_code.signature(fn) == replaced and slot.is_named_by(fn):
                return user_code.as_imported, tuple(slot)
        if importable and not is_users(fn.__module__):
            return NotImplemented
        compiled = (
            backends.named("torch").serialization.reduce(fn)
            if "torch" in sys.modules
            else NotImplemented
        )
        if importable and (compiled is not NotImplemented or not self._as_it_is(fn)):
            packer.imported.add(fn.__module__)
            return NotImplemented
        if compiled is not NotImplemented:
            return compiled
        self._note(fn)
        return reduce(fn, self.blanks, packer.can_send if packer.as_they_are else None)

    def _as_it_is(self, fn: types.FunctionType) -> bool:
        """Whether to send a function that the reader could import."""
        if not self.packer.as_they_are or fn in self.constructors:
            return False
        return not self.packer.doubtful or self.packer.can_send(reduce(fn, {}, None))


class _Replier(_Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        return self.packer.known.get(id(obj))


def _attach(x: Array, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(x, name, value)


_RULES: dict[type, Callable[[_Pickler, Any], Any]] = {
    types.FunctionType: _Pickler._function,
    types.ModuleType: _Pickler._module,
    object: _Pickler._sentinel,
    Globals: lambda _, obj: (globals_of, tuple(obj)),
    Deferred: lambda pickler, obj: (deferred, (pickler.packer.dumps(obj.value),)),
    **dict.fromkeys(_CACHED, lambda _, obj: reduce_cached(obj)),
}


@functools.lru_cache(maxsize=1024)
def _rule(cls: type) -> Callable[[_Pickler, Any], Any] | None:
    """How to reduce an object of this class, if not in pickle's own way."""
    package = str(cls.__module__).partition(".")[0]
    if cls in _RULES:
        return _RULES[cls]
    if issubclass(cls, type):
        return _Pickler._class
    if backends.of_type(cls):  # type: ignore[arg-type]
        return _Pickler._array
    if package == "pxmap" and hasattr(cls, "weights"):
        return _Pickler._apply
    if process_state.is_generator(cls):
        return _Pickler._generator
    if is_users(getattr(cls.__reduce__, "__module__", None)):
        return _Pickler._reducing_itself
    if package in ("mlx", "nanobind") and "mlx.core" in sys.modules:
        return lambda _, obj: backends.named("mlx").serialization.reduce(obj)
    return None


def _hidden_weights(applies: Sequence[Any]) -> set[int]:
    """The ids of weights that nothing but their modules refers to, and that `params` replace."""

    def references(table: Any, key: Any) -> int:
        return sys.getrefcount(table[key])

    alone, found, needed = references([object()], 0), set(), set()
    for apply in applies:
        for name, places in apply.weights.places.items():
            table, key = places[0]
            if name in apply.required and references(table, key) == alone + len(places) - 1:
                found.add(id(table[key]))
            else:
                needed.add(id(table[key]))
    return found - needed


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
    used, attributes = edits.names_used(code)
    namespace = {name: fn.__globals__[name] for name in used if name in fn.__globals__}
    captured = edits.cell_values(fn)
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
