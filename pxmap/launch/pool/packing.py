"""Any Python value as a pickle, with its arrays' bytes apart, where they need only one copy."""

import collections
import copyreg
import functools
import io
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from pxmap import backends
from pxmap.backends import Array, travel
from pxmap.launch.pool import functions, weights
from pxmap.launch.pool.memory import copy_all

_ALIGNMENT = 64
_REDUCERS = dict(cloudpickle.Pickler.dispatch_table)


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
        self.arrays: list[Array] = []
        #: For each array: its backend, shape, dtype, offset, device and description.
        self.entries: list[tuple[Any, ...]] = []
        self.size = 0
        #: Objects that a reply may name by position: classes sent by value, and modules' `apply`.
        self.noted: list[Any] = []
        #: The user's own modules that the reader will import.
        self.imported: set[str] = set()
        self._positions: dict[int, int] = {}
        self._hosts: list[np.ndarray] = []

    def dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        pickler.dump(value)
        # The modules come last, when all that reaches their weights by another way has been sent.
        applies, pickler.postponed = pickler.postponed or [], None
        pickler.hidden = weights.hidden(applies)
        pickler.dump([(apply, apply.__getstate__()) for apply in applies])
        pickler.dump(pickler.noted)
        return file.getvalue()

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
        entries: list[tuple[Any, ...]],
        memory: np.ndarray,
        allocate: Callable[[np.ndarray], np.ndarray] = np.empty_like,
        **names: Callable[..., Any],
    ) -> None:
        self.entries, self.memory, self.allocate, self.names = entries, memory, allocate, names
        self._copies: dict[int, np.ndarray] = {}
        self.noted: dict[int, Any] = {}
        #: Where arrays that were on a CUDA device go, if not to the same one.
        self.gpu: str | None = None

    def loads(self, data: bytes, arrays: dict[int, Array] | None = None) -> Any:
        """The value. Its arrays are also put in `arrays`, by position."""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.names = {**self.names, "array": functools.partial(self._array, arrays)}
        value = unpickler.load()
        for apply, state in unpickler.load():
            apply.__setstate__(state)
        self.noted.update(unpickler.load())
        return value

    def view(self, position: int) -> np.ndarray:
        """An array's bytes, until the next message."""
        _, shape, dtype, offset, _, _ = self.entries[position]
        return np.ndarray(shape, dtype, self.memory, offset)

    def read_ahead(self, targets: dict[int, Array]) -> None:
        """Copy all arrays out at once, which is quicker; some of them into existing `targets`."""
        pairs = []
        for position, entry in enumerate(self.entries):
            rules, values = travel.of(entry[0]), self.view(position)
            if position not in targets:
                if rules.shares_host_memory:
                    self._copies[position] = self.allocate(values)
                    pairs.append((self._copies[position], values))
            elif (memory := rules.overwrite(targets[position], values)) is not None:
                pairs.append((memory, values))
        copy_all(pairs)

    def _array(self, arrays: dict[int, Array] | None, position: int) -> Array:
        backend, _, _, _, device, description = self.entries[position]
        rules, values = travel.of(backend), self.view(position)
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


array, held, cache, mesh, deferred, echo = map(
    _Marker, ["array", "held", "cache", "mesh", "deferred", "echo"]
)


class _Unpickler(pickle.Unpickler):
    names: dict[str, Callable[..., Any]]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self.names:
            return self.names[name]
        return super().find_class(module, name)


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

    def reducer_override(self, obj: Any) -> Any:
        cls: type = type(obj)
        if cls is collections.OrderedDict and not obj and not vars(obj):
            return cls, ()  # every torch module has a dozen, and their own way is slow
        if (special := self.packer.special(obj)) is not NotImplemented:
            return special
        kind = _kind(cls)
        if kind is None:
            return NotImplemented
        if kind == "class":
            return self._class(obj)
        if kind == "function":
            return self._function(obj)
        if kind == "apply":
            self._note(obj)
            if self.postponed is None:
                return NotImplemented
            self.postponed.append(obj)
            return copyreg.__newobj__, (cls,)  # type: ignore[attr-defined]
        if kind == "reduces itself":
            # Its constructor is needed before that function's globals, which may hold the object.
            reduced = obj.__reduce_ex__(5)
            self.constructors.append(reduced[0])
            return reduced
        if kind == "mlx object":
            return travel.of("mlx").reduce(obj)
        rules = travel.of(kind)
        if (description := rules.describe(obj)) is None:
            return NotImplemented
        if id(obj) in self.hidden:
            return rules.stand_in(obj)
        position = self.packer.add(obj, description)
        return array, (position,), rules.attachments(obj) or None, None, None, _attach

    def _note(self, obj: Any) -> None:
        self.noted[len(self.packer.noted)] = obj
        self.packer.noted.append(obj)

    def _class(self, cls: type) -> Any:
        reduced = NotImplemented if _installed(cls) else super().reducer_override(cls)
        if reduced is not NotImplemented:
            self._note(cls)
        elif is_users(cls.__module__):
            self.packer.imported.add(cls.__module__)
        return reduced

    def _function(self, fn: types.FunctionType) -> Any:
        compiled = travel.of("torch").reduce(fn) if "torch" in sys.modules else NotImplemented
        if functions.importable(fn):
            if not is_users(fn.__module__):
                return NotImplemented
            wanted = self.packer.as_they_are and compiled is NotImplemented
            if not wanted or fn in self.constructors:
                self.packer.imported.add(fn.__module__)
                return NotImplemented
        return functions.reduce(fn, self.blanks) if compiled is NotImplemented else compiled


def _installed(cls: type) -> bool:
    return not is_users(cls.__module__) and functions.importable(cls)


def _attach(x: Array, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(x, name, value)


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> str | None:
    if issubclass(cls, type):
        return "class"
    if cls is types.FunctionType:
        return "function"
    if backend := backends.of_type(cls):  # type: ignore[arg-type]
        return backend.name
    package = str(cls.__module__).partition(".")[0]
    if package == "pxmap" and hasattr(cls, "weights"):
        return "apply"
    if is_users(getattr(cls.__reduce__, "__module__", None)):
        return "reduces itself"
    return "mlx object" if package in ("mlx", "nanobind") and "mlx.core" in sys.modules else None


@functools.lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    """Whether a module is the user's own code: not installed, and neither Python's nor pxmap's."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if not file or module == "__main__" or str(module).partition(".")[0] == "pxmap":
        return False
    installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return not installed and not file.startswith(sysconfig.get_path("stdlib") + os.sep)
