"""One interface, `Source`, to the random generators of Python, numpy and the frameworks."""

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import xxhash

from pxmap import backends
from pxmap.backends import captures
from pxmap.backends.types import cache_by_class
from pxmap.runtime import runtime

_TWISTER_BYTES = 625 * 4  # a Mersenne Twister's key and position
_NUMPY_RANDOM: Any = np.random
_PYTHON_TWISTER = random.Random.__mro__[1]  # the part that is written in C


class Source(Protocol):
    """A generator. Every backend is one, for its framework's global generator."""

    name: str

    def random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...

    def random_bytes(self, state: Any) -> bytes: ...

    def seed(self, seed: int) -> None: ...


def _memory(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    """A window on a generator's own memory, whose `raw` reads and writes it.

    numpy and Python take tens of microseconds to list a generator's state, or to set it from a
    list, and every step does both twice. `tests/backends/test_private_api.py` pins the layouts.
    """
    return (ctypes.c_char * size).from_address(address)


def _fields(x: object, cls: type) -> "ctypes.Array[ctypes.c_char]":
    """The memory of the fields that a class written in C gives `x`."""
    header = object.__basicsize__
    return _memory(id(x) + header, cls.__basicsize__ - header)


class _Python:
    """A `random.Random`. Its state is the twister's bytes, and the spare draw of `gauss`."""

    def __init__(self, name: str, generator: Any) -> None:
        self.name, self.generator, self.seed = name, generator, generator.seed
        self.twister = _fields(generator, _PYTHON_TWISTER)

    def random_state(self) -> tuple[bytes, float | None]:
        return self.twister.raw, self.generator.gauss_next

    def set_random_state(self, state: tuple[bytes, float | None]) -> None:
        self.twister.raw, self.generator.gauss_next = state

    def random_bytes(self, state: tuple[bytes, float | None]) -> bytes:
        return state[0] + repr(state[1]).encode()


class _Numpy:
    """A `RandomState`, or the `BitGenerator` behind a `Generator`."""

    def __init__(self, name: str, generator: Any) -> None:
        self.name, self.generator = name, generator
        self.legacy = isinstance(generator, np.random.RandomState)

    def random_state(self) -> Any:
        return self.generator.get_state(legacy=False) if self.legacy else self.generator.state

    def set_random_state(self, state: Any) -> None:
        if self.legacy:
            self.generator.set_state(state)
        else:
            self.generator.state = state

    def random_bytes(self, state: Any) -> bytes:
        return repr(_listed(state)).encode()

    def seed(self, seed: int) -> None:
        bits = self.generator._bit_generator if self.legacy else self.generator
        self.set_random_state(type(bits)(seed).state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(x) for key, x in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


@functools.lru_cache(1)  # the cache also keeps `bits`, and so its memory, alive
def _twister(bits: np.random.BitGenerator) -> "ctypes.Array[ctypes.c_char] | None":
    is_usual = type(bits) is np.random.MT19937
    return _memory(bits.ctypes.state_address, _TWISTER_BYTES) if is_usual else None


class _GlobalNumpy(_Numpy):
    """The generator behind `np.random.rand`. The usual kind is saved by copying its memory."""

    def __init__(self) -> None:
        super().__init__("numpy", _NUMPY_RANDOM.normal.__self__)
        # The fields hold the spare draw that `normal` keeps for its next call, and also pointers,
        # so they are only compared, and never written.
        self.fields = _fields(self.generator, np.random.RandomState)
        self.listed = functools.lru_cache(8)(lambda _: _listed(_Numpy.random_state(self)))

    def random_state(self) -> Any:
        if (twister := _twister(_NUMPY_RANDOM.get_bit_generator())) is None:
            return None, None, super().random_state()
        return twister.raw, (fields := self.fields.raw), self.listed(fields)

    def set_random_state(self, state: Any) -> None:
        key, fields, rest = state
        if fields != self.fields.raw:
            super().set_random_state(rest)  # it raises if the kind of generator has changed
        if key and (twister := _twister(_NUMPY_RANDOM.get_bit_generator())) is not None:
            twister.raw = key

    def random_bytes(self, state: Any) -> bytes:
        key, _, rest = state
        return key + rest["gauss"].hex().encode() if key else super().random_bytes(rest)

    def seed(self, seed: int) -> None:
        np.random.seed(divmod(seed, 2**32))


class _Torch:
    """A `torch.Generator`."""

    def __init__(self, name: str, generator: Any) -> None:
        self.name, self.seed = name, generator.manual_seed
        self.random_state, self.set_random_state = generator.get_state, generator.set_state

    def random_bytes(self, state: Any) -> bytes:
        return backends.of(state).bytes_of([state])


#: The global generators of numpy and of Python.
HOST: list[Source] = [_GlobalNumpy(), _Python("random", random.random.__self__)]  # type: ignore[attr-defined]


@cache_by_class
def _adapter(cls: Any) -> Callable[[str, Any], Any] | None:
    if issubclass(cls, np.random.Generator):
        return lambda name, x: _Numpy(name, x.bit_generator)
    if issubclass(cls, np.random.RandomState | np.random.BitGenerator):
        return _Numpy
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return _Python
    if "torch" in sys.modules and issubclass(cls, sys.modules["torch"].Generator):
        return _Torch
    return None


def is_generator(cls: type) -> bool:
    return _adapter(cls) is not None


def among(objects: Iterable[Any]) -> list[Source]:
    """The generators among these objects, named by their order."""
    found: list[Source] = []
    for x in objects:
        if adapter := _adapter(type(x)):
            found.append(adapter(f"generator {len(found)}", x))
    return found


def state_bytes(source: Source) -> bytes:
    return source.random_bytes(source.random_state())


def digest(source: Source) -> int:
    return xxhash.xxh3_64_intdigest(state_bytes(source))


def in_use() -> list[Source]:
    return [*backends.loaded(), *HOST, *runtime.generators]


class Snapshot:
    """The state of every generator in use, for a function that is to run a second time."""

    def __init__(self) -> None:
        self.states = [(source, source.random_state()) for source in in_use()]

    def restore(self) -> None:
        for source, state in self.states:
            source.set_random_state(state)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Inside, the draws that followed the snapshot come again."""
        now = Snapshot()
        self.restore()
        try:
            yield
        finally:
            now.restore()


def held_by(root: Any, skip: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """The generator objects that a function or an object can reach."""
    return captures.reachable(root, is_generator, skip)
