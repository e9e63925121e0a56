"""Any Python value as a pickle, with its arrays' bytes apart, where they need only one copy.

This extends cloudpickle. Whatever the reader has for itself, such as an array in shared memory or
a `Sharded` value that stays on the ranks, stands in the pickle as a `Reference`.
"""

import collections
import contextlib
import copyreg
import functools
import importlib
import io
import marshal
import operator
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap.backends import Array, captures, generators, serialization, unread
from pxmap.backends.modules import is_absent
from pxmap.errors import RankError, UsageError
from pxmap.pool import user_code
from pxmap.pool.user_code import Patches, Slot, importable, is_users, package_of
from pxmap.train.functional import Apply

#: An array's backend, shape, dtype, offset, device and description. A plain tuple pickles fastest.
Entry: TypeAlias = tuple[str, tuple[int, ...], np.dtype, int, str, Any]
#: What `__reduce__` returns, or NotImplemented to leave an object to pickle.
Reduced: TypeAlias = Any

_ALIGNMENT = 64
_BYTES_PER_THREAD, _MOST_THREADS = 4 * 2**20, min(os.cpu_count() or 1, 4)
_REDUCERS = dict(cloudpickle.Pickler.dispatch_table)
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)


class Reference:
    """Arrives as `resolvers[kind](*args)`, with the resolvers of the `Unpacker` that reads it."""

    def __init__(self, kind: str, *args: Any) -> None:
        self.reduced = _resolve, (kind, *args)

    def __reduce__(self) -> Reduced:
        return self.reduced


def _resolve(kind: str, *args: Any) -> NoReturn:
    raise pickle.UnpicklingError("only an Unpacker can read this pickle")


class Deferred(NamedTuple):
    """Arrives on the ranks as a function that gives `value`, so that only one need unpack it."""

    value: Any


class Packer:
    """Packs the values of one message.

    Args:
        refer: gives the `Reference` that is to stand for an object, if any is.
        live: send the functions of the user's modules with their globals' present values, as
            those of `__main__` always are, instead of letting the reader import them.
        lean: leave out the weights of modules that are reached only through their `apply`.
        cautious: try each part of the user's modules first, and let the reader import those
            that do not pickle. That is slow.
        known: by id, the numbers of the objects that the reader has already. Unlike `refer`, it
            covers lists and dicts, at the cost of a Python call for every object.
    """

    def __init__(
        self,
        refer: Callable[[Any], Reference | None],
        *,
        live: bool = False,
        lean: bool = False,
        cautious: bool = False,
        known: Mapping[int, int] | None = None,
    ) -> None:
        self.refer, self.known = refer, known or {}
        self.live, self.lean, self.cautious = live, lean, cautious
        self.arrays: list[Array] = []
        self.entries: list[Entry] = []
        self.size = 0
        #: What a reply may name by position: the classes and functions that were sent by value,
        #: the generators, and each `apply`.
        self.noted: list[Any] = []
        #: The user's own modules that the reader will import.
        self.imported: set[str] = set()
        #: The classes that the reader will import.
        self.classes: dict[type, None] = {}
        #: What the functions read through the user's modules, as in `config.RATE`.
        self.slots: dict[Slot, None] = {}
        #: pickle's numbering of the objects of the call.
        self.memo: Any = None
        self._positions: dict[int, int] = {}
        self._hosts: list[np.ndarray] = []

    def dumps(self, value: Any, patches: Patches | None = None) -> bytes:
        """With `patches`, the result also holds what the ranks would miss by importing.

        The result is a row of pickles with one memo: the value, some references that act on the
        reader when they are loaded, and last the noted objects.
        """
        file = io.BytesIO()
        pickler = (_KnowingPickler if self.known else _Pickler)(file, self)
        pickler.dump(value)
        if patches:
            pickler.dump_slots({}, self.slots)
        pickler.dump_modules()
        while patches:
            sent = len(self.classes), len(self.slots)
            patched, data = patches.find(tuple(self.classes), self._pickles)
            pickler.dump_slots(patched, data | self.slots)
            if sent == (len(self.classes), len(self.slots)):  # what is sent may bring more
                self.memo = pickler.memo
                break
        pickler.dump(pickler.noted)
        del pickler.packer  # or `memo` would close a cycle around the arrays
        return file.getvalue()

    @functools.cached_property
    def objects(self) -> dict[int, Any]:
        """Every object of the call, by pickle's number for it."""
        return dict(self.memo.copy().values())

    def can_send(self, value: Any) -> bool:
        return not self.cautious or self._pickles(value)

    def _pickles(self, value: Any) -> bool:
        try:
            Packer(self.refer).dumps(value)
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

    def write(self, memory: np.ndarray | None = None) -> np.ndarray:
        """Copy the arrays' bytes into `memory`, or else into new memory, and return that."""
        memory = np.zeros(self.size, np.uint8) if memory is None else memory
        pairs = zip(self._hosts, self.entries, strict=True)
        copy_all([(np.ndarray(x.shape, x.dtype, memory, entry[3]), x) for x, entry in pairs])
        self._hosts.clear()
        return memory


def pack(
    value: Any,
    refer: Callable[[Any], Reference | None],
    lean: bool = False,
    patches: Patches | None = None,
) -> tuple[Packer, bytes]:
    """`value` as it is now. What does not pickle in the user's modules is left to be imported."""
    try:
        packer = Packer(refer, live=True, lean=lean)
        return packer, packer.dumps(value, patches)
    except Exception:
        packer = Packer(refer, live=True, lean=lean, cautious=True)
    return packer, packer.dumps(value, patches)


class Unpacker:
    """Reads what a `Packer` wrote. `resolvers` has a function for each kind of `Reference`."""

    def __init__(
        self, entries: list[Entry], memory: np.ndarray, **resolvers: Callable[..., Any]
    ) -> None:
        self.entries, self.memory = entries, memory
        self.resolvers: dict[str, Callable[..., Any]] = {
            "call": operator.call,
            "globals": lambda _, blank: blank,
            "own_globals": lambda module: vars(importlib.import_module(module)),
            "state": Apply.__setstate__,
            **resolvers,
        }
        #: `Packer.noted`, by position.
        self.noted: dict[int, Any] = {}
        #: This rank's accelerator. Arrays from another device of its type arrive on it.
        self.accelerator = ""
        #: pickle's numbering of the objects of the value whose arrays were asked for.
        self.memo: Any = None
        self._copies: dict[int, np.ndarray] = {}

    def loads(self, data: bytes, arrays: dict[int, Array] | None = None) -> Any:
        """The value. Its arrays are also put in `arrays`, by position."""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.resolvers = self.resolvers | {"array": functools.partial(self._array, arrays)}
        value = unpickler.load()
        while type(noted := unpickler.load()) is not dict:
            pass
        self.noted |= noted
        if arrays is not None:
            self.memo = unpickler.memo
        unpickler.resolvers.clear()  # or `memo` would close a cycle around the arrays
        return value

    def view(self, position: int) -> np.ndarray:
        """An array's bytes, until the next message."""
        _, shape, dtype, offset, _, _ = self.entries[position]
        return np.ndarray(shape, dtype, self.memory, offset)

    def read_ahead(self, targets: dict[int, Array]) -> None:
        """Copy all arrays out at once, on several threads; some of them into existing `targets`."""
        pairs = []
        for position, entry in enumerate(self.entries):
            serializer, values = backends.named(entry[0]).serialization, self.view(position)
            if position not in targets:
                if serializer.shares_host_memory:
                    self._copies[position] = np.empty_like(values)
                    pairs.append((self._copies[position], values))
            elif (memory := serializer.overwrite(targets[position], values)) is not None:
                pairs.append((memory, values))
        copy_all(pairs)

    def _array(self, arrays: dict[int, Array] | None, position: int) -> Array:
        backend, _, _, _, device, description = self.entries[position]
        serializer, values = backends.named(backend).serialization, self.view(position)
        if self.accelerator and device.partition(":")[0] == self.accelerator.partition(":")[0]:
            device = self.accelerator
        if position in self._copies:
            values = self._copies.pop(position)
        elif serializer.shares_host_memory:
            values = values.copy()
        x = serializer.restore(values, device, description)
        if arrays is not None:
            arrays[position] = x
        return x


def copy_all(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
    """Fill each target from its source. The other processes are idle now, so use their cores."""
    threads = min(sum(target.nbytes for target, _ in pairs) // _BYTES_PER_THREAD, _MOST_THREADS)
    left = collections.deque(pairs)

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                np.copyto(*left.popleft())

    helpers = [threading.Thread(target=work) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()


class _Unpickler(pickle.Unpickler):
    resolvers: dict[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != (__name__, _resolve.__name__):
            return super().find_class(module, name)
        resolvers = self.resolvers
        return lambda kind, *args: resolvers[kind](*args)

    def persistent_load(self, number: int) -> Any:
        return self.resolvers["known"](number)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        # pickle asks this table about every object, and cloudpickle's is a slow ChainMap.
        self.dispatch_table = _REDUCERS | copyreg.dispatch_table
        super().__init__(file, protocol=5)
        self.packer = packer
        self.noted: dict[int, Any] = {}
        #: The functions that the user's own `__reduce__` methods name.
        self.constructors: list[Callable[..., Any]] = []
        #: An empty twin of each function's globals and of each cell, by the id of the original.
        self.blanks: dict[int, Any] = {}
        #: Each `apply` whose module is still to be sent, until `dump_modules`.
        self.postponed: list[Apply] | None = [] if packer.lean else None
        self.unreached_weights: set[int] = set()
        self.patched: Mapping[Slot, Hashable] = {}
        self.slots_sent: set[Slot] = set()

    def dump_modules(self) -> None:
        """These come late, so that a weight which is reached another way goes with its values."""
        applies, self.postponed = self.postponed or [], None
        self.unreached_weights = _unreached_weights(applies)
        self.dump([Reference("state", apply, apply.__getstate__()) for apply in applies])

    def dump_slots(self, patched: Mapping[Slot, Hashable], data: Mapping[Slot, None]) -> None:
        """Send the patches, which must pickle, and as much of the data as does."""
        self.patched = patched
        for slot in [slot for slot in patched if slot not in self.slots_sent]:
            try:
                self.dump([Reference("override", *slot, slot.value())])
            except RankError:
                raise
            except Exception as error:
                raise UsageError(
                    f"{slot} has been patched, and the patch cannot be sent to the ranks "
                    f"({error}). Apply it inside the function that you give to px.launch."
                ) from error
        self.slots_sent.update(patched)
        new = [slot for slot in data if slot not in self.slots_sent]
        self.slots_sent.update(new)
        if new := [slot for slot in new if self.packer.can_send(slot.value())]:
            self.dump([Reference("override", *slot, slot.value()) for slot in new])

    def reducer_override(self, obj: Any) -> Reduced:
        cls: type = type(obj)
        if cls is collections.OrderedDict and not obj and not vars(obj):
            return cls, ()  # every torch module has a dozen, and their own way is slow
        if reference := self.packer.refer(obj):
            return reference.reduced
        rule = _rule(cls)
        return rule(self, obj) if rule else NotImplemented

    def _note(self, obj: Any) -> None:
        self.noted[len(self.packer.noted)] = obj
        self.packer.noted.append(obj)

    def _array(self, x: Array) -> Reduced:
        if is_absent(x):
            return x.reduced()
        if unread.source_of(x):
            return backends.of(x).unread.reduced(x)
        unread.load([x])
        serializer = backends.of(x).serialization
        if (description := serializer.describe(x)) is None:
            return NotImplemented
        if id(x) in self.unreached_weights:
            return serializer.reduce_without_values(x)
        position, attachments = self.packer.add(x, description), serializer.attachments(x)
        return _resolve, ("array", position), attachments or None, None, None, _set_attributes

    def _apply(self, apply: Apply) -> Reduced:
        self._note(apply)
        if self.postponed is None:
            return NotImplemented
        self.postponed.append(apply)
        return copyreg.__newobj__, (type(apply),)  # type: ignore[attr-defined]

    def _generator(self, generator: object) -> Reduced:
        # `from random import shuffle` holds the global generator, of which no copy may be made.
        name = serialization.GLOBAL_GENERATORS.get(package_of(type(generator).__module__))
        if name and pkgutil.resolve_name(name) is generator:
            return pkgutil.resolve_name, (name,)
        self._note(generator)
        return NotImplemented

    def _sentinel(self, obj: object) -> Reduced:
        """A copy of an `object()` would not be the one that imported code compares with."""
        name = user_code.name_of(obj)
        return (pkgutil.resolve_name, (name,)) if name else NotImplemented

    def _with_own_reduce(self, obj: object) -> Reduced:
        """Its constructor must be imported: if sent, its globals might hold the object itself."""
        reduced: Reduced = obj.__reduce_ex__(5)
        self.constructors.append(reduced[0])
        return reduced

    def _module(self, module: types.ModuleType) -> Reduced:
        if is_users(module.__name__):
            self.packer.imported.add(module.__name__)
        return NotImplemented

    def _class(self, cls: type) -> Reduced:
        installed = not is_users(cls.__module__) and importable(cls)
        reduced = NotImplemented if installed else super().reducer_override(cls)
        if reduced is not NotImplemented:
            self._note(cls)
            return reduced
        self.packer.classes[cls] = None
        if is_users(cls.__module__):
            self.packer.imported.add(cls.__module__)
        return reduced

    def _function(self, fn: types.FunctionType) -> Reduced:
        by_name = importable(fn)
        for slot, replaced in self.patched.items():
            if slot.holds(fn):  # after functools.wraps, its name leads to what it replaced
                by_name = by_name and not slot.is_named_by(fn)
            elif user_code.fingerprint(fn) == replaced and slot.is_named_by(fn):
                return Reference("original", *slot).reduced
        if by_name and not is_users(fn.__module__):
            return NotImplemented
        uncompiled = _reduce_by_framework(fn)
        if by_name and (uncompiled is not NotImplemented or not self._sends_live(fn)):
            self.packer.imported.add(fn.__module__)
            return NotImplemented
        return self._function_by_value(fn) if uncompiled is NotImplemented else uncompiled

    def _sends_live(self, fn: types.FunctionType) -> bool:
        """Whether to send a function that the reader could import."""
        packer = self.packer
        return packer.live and fn not in self.constructors and packer.can_send(_function_state(fn))

    def _function_by_value(self, fn: types.FunctionType) -> Reduced:
        """The function is made with empty globals and cells first, since they may refer to it.

        cloudpickle's way drops the file names that tracebacks need, and gives each function its
        own copy of a shared `nonlocal`. It also searches all of `sys.modules` for each package
        that a function names, which makes a small call 1.6 times as slow.
        """
        self._note(fn)
        namespace, cells, attributes = _function_state(fn)
        blank: Any = {k: fn.__globals__[k] for k in _MODULE_ATTRIBUTES if k in fn.__globals__}
        home = blank.get("__name__", "")
        if fn.__globals__ is vars(sys.modules.get(home, types)):
            if package_of(home) == "pxmap":  # its globals hold the state of the reader's process
                blank, namespace = Reference("own_globals", home), {}
            elif self.packer.live and is_users(home):  # shared with the classes that are imported
                blank = Reference("globals", home, blank)
        values, names = (*namespace.values(), *cells.values()), captures.names_used(fn.__code__)[1]
        # `import a.b` binds only `a`, so the reader must be made to import these modules too.
        modules, slots = user_code.reached_through_modules(values, names)
        self.packer.slots |= dict.fromkeys(slots)
        blank = self.blanks.setdefault(id(fn.__globals__), blank)
        closure = [self.blanks.setdefault(id(x), types.CellType()) for x in fn.__closure__ or ()]
        made = marshal.dumps(fn.__code__), blank, tuple(closure)
        return (
            _make_function,
            made,
            (namespace, cells, attributes, modules),
            None,
            None,
            _fill_function,
        )

    def _cached_function(self, fn: Any) -> Reduced:
        """For the result of `functools.lru_cache`. The copy's cache starts empty."""
        if importable(fn):
            return NotImplemented
        return _with_cache, (fn.__wrapped__, fn.cache_parameters())


class _KnowingPickler(_Pickler):
    def persistent_id(self, obj: object) -> int | None:
        return self.packer.known.get(id(obj))


_RULES: dict[type, Callable[[_Pickler, Any], Reduced]] = {
    types.FunctionType: _Pickler._function,
    types.ModuleType: _Pickler._module,
    object: _Pickler._sentinel,
    Apply: _Pickler._apply,
    Deferred: lambda pickler, x: Reference("deferred", pickler.packer.dumps(x.value)).reduced,
    type(functools.cache(int)): _Pickler._cached_function,
    functools.cached_property: lambda _, x: (type(x), (x.func,), {"attrname": x.attrname}),
}


@functools.lru_cache(maxsize=1024)
def _rule(cls: type) -> Callable[[_Pickler, Any], Reduced] | None:
    """How to reduce an object of this class, if not in pickle's own way."""
    if cls in _RULES:
        return _RULES[cls]
    if issubclass(cls, type):
        return _Pickler._class
    if backends.of_type(cls):
        return _Pickler._array
    if generators.is_generator(cls):
        return _Pickler._generator
    if is_users(getattr(cls.__reduce__, "__module__", None)):
        return _Pickler._with_own_reduce
    if is_native(cls):
        return lambda _, obj: _reduce_by_framework(obj)
    return None


def is_native(cls: type) -> bool:
    return any(cls.__module__ in each.serialization.native_modules for each in backends.loaded())


def _reduce_by_framework(obj: object) -> Reduced:
    found = (each.serialization.reduce(obj) for each in backends.loaded())
    return next((reduced for reduced in found if reduced is not NotImplemented), NotImplemented)


def _function_state(
    fn: types.FunctionType,
) -> tuple[dict[str, Any], dict[int, Any], dict[str, Any]]:
    """The globals that it uses, what its cells hold, and its attributes."""
    attributes = {name: getattr(fn, name) for name in _FUNCTION_ATTRIBUTES}
    return captures.global_values(fn), captures.cell_values(fn), attributes


# Equal code is one object, so that what is cached about it, by pxmap or a compiler, stays valid.
_load_code = functools.lru_cache(maxsize=1024)(marshal.loads)


def _make_function(
    code: bytes, namespace: dict[str, Any], closure: tuple[types.CellType, ...]
) -> types.FunctionType:
    namespace.setdefault("__builtins__", __builtins__)
    return types.FunctionType(_load_code(code), namespace, closure=closure)


def _fill_function(fn: types.FunctionType, state: tuple[Any, ...]) -> None:
    namespace, cells, attributes, _ = state
    fn.__globals__.update(namespace)
    for n, value in cells.items():
        fn.__closure__[n].cell_contents = value  # type: ignore[index]
    _set_attributes(fn, attributes)


def _with_cache(fn: types.FunctionType, options: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**options)(fn)


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)


def _unreached_weights(applies: Sequence[Apply]) -> set[int]:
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
