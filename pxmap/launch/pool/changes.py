"""What a direct call did to the arrays that were sent, which the caller would otherwise miss."""

import ctypes
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, travel
from pxmap.errors import UsageError
from pxmap.launch.pool import ambient, packing
from pxmap.launch.pool.packing import Unpacker

_CHUNK_BYTES = 16 * 1024
_EMPTY = types.CellType()
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def difference(x: Array, sent: np.ndarray) -> int | None:
    """None if `x` has the bits of `sent`; else a hash of the first stretch that differs."""
    now = backends.of(x).host(x)
    if now.shape != sent.shape or now.dtype != sent.dtype:
        return -1
    if now.nbytes <= _CHUNK_BYTES:
        data = now.tobytes()
        return None if data == sent.tobytes() else xxhash.xxh3_64_intdigest(data)
    if not _memcmp(now.ctypes.data, sent.ctypes.data, now.nbytes):
        return None
    ours, theirs = now.reshape(-1).view(np.uint8), sent.reshape(-1).view(np.uint8)
    for start in range(0, ours.size, _CHUNK_BYTES):
        data = ours[start : start + _CHUNK_BYTES].tobytes()
        if data != theirs[start : start + _CHUNK_BYTES].tobytes():
            return xxhash.xxh3_64_intdigest(data, start)
    return None


class Changes:
    """Made before the call. `arrays` are those that arrived, by their position in `source`."""

    def __init__(self, source: Unpacker, arrays: dict[int, Array], fn: Any, arguments: Any) -> None:
        self.source, self.arrays, self.roots = source, arrays, (fn, arguments)
        self.name = getattr(fn, "where", None) or getattr(fn, "__name__", "the function")
        self.positions = {id(x): k for k, x in arrays.items()}
        self.passed = self._positions_in(arguments)
        noted = {n: x for n, x in source.noted.items() if not isinstance(x, type)}
        self.generators = {n: x for n, x in noted.items() if ambient.is_generator(type(x))}
        self.applies = {n: x for n, x in noted.items() if n not in self.generators}
        self.buffers = {n: _buffers(apply) for n, apply in self.applies.items()}
        self.kept = self._positions_in(self.buffers)
        self.captured = sorted(arrays.keys() - self.passed - self.kept)
        self.attached = [self._attached(k) for k in self.captured]
        self.references = self._count_references()

    def _positions_in(self, value: Any) -> set[int]:
        return {self.positions[id(x)] for x in tree.leaves(value) if id(x) in self.positions}

    def _attached(self, k: int) -> bool:
        return "grad" in travel.of(self.source.entries[k][0]).attachments(self.arrays[k])

    def _count_references(self) -> list[int]:
        return [sys.getrefcount(self.arrays[k]) for k in self.captured]

    def in_place(self) -> dict[int, int]:
        """The arguments and buffers that changed. A change to any other array is an error."""
        changed = {}
        for k, x in self.arrays.items():
            if (found := difference(x, self.source.view(k))) is not None:
                if k not in self.passed and k not in self.kept:
                    self._refuse(k, "changed a captured array")
                if found == -1:
                    self._refuse(k, "changed the shape or dtype of an array")
                changed[k] = found
        for k, attached in zip(self.captured, self.attached, strict=True):
            if self._attached(k) != attached:
                self._refuse(k, "changed the .grad of a captured array")
        return changed

    def new_buffers(self) -> Iterator[tuple[int, str, Array]]:
        """Buffers that are other arrays now, as MLX's are after every update."""
        for n, apply in self.applies.items():
            for path, x in _buffers(apply).items():
                if x is not self.buffers[n].get(path):
                    yield n, path, x

    def generator_states(self) -> dict[int, Any]:
        """Without these, every call would repeat the first one's draws."""
        states = {n: generator.__reduce__()[2] for n, generator in self.generators.items()}
        return {n: state for n, state in states.items() if state is not None}

    def check_replaced(self) -> None:
        """Raise if a captured array has given way to another. Drop the result first."""
        if self._count_references() == self.references:
            return  # an array that lost its place would have lost a reference
        walk, _ = packing.pack(self.roots, _skip_own)
        present = set(map(id, walk.arrays))
        fresh = [x for x in walk.arrays if id(x) not in self.positions]
        for k in self.captured:
            sent = self.source.view(k)
            # MLX's nn.value_and_grad puts new arrays with the same values into its module.
            if id(self.arrays[k]) not in present and all(
                difference(x, sent) is not None for x in fresh
            ):
                self._refuse(k, "replaced a captured array")

    def _refuse(self, k: int, deed: str) -> None:
        backend, shape, dtype = self.source.entries[k][:3]
        name = _find(self.roots, self.arrays[k]) if k not in self.passed else None
        raise UsageError(
            f"{self.name} {deed}, {name or 'a'} {backend} {dtype}{list(shape)}. "
            "With no launcher each call works on copies, so the change would be lost. Pass the "
            "array in and return its new value, or run the whole loop with px.launch."
        )


def _buffers(apply: Any) -> dict[str, Array]:
    return apply.weights.buffers(batchnorm=True)


def _skip_own(obj: Any) -> Any:
    """`Sharded` values refuse to be pickled, and hold no array that was sent."""
    return (tuple, ()) if type(obj).__module__.startswith("pxmap.sharded") else NotImplemented


def _find(roots: Any, target: Array) -> str | None:
    """A name by which the function reaches `target`, for an error message."""
    queue: list[tuple[str, Any]] = [("", root) for root in roots]
    seen: set[int] = set()
    for name, x in queue:  # it grows as we go, so the shortest name comes first
        if x is target:
            return f"`{name.lstrip('.').replace('._modules', '').replace('._parameters', '')}`, a"
        if id(x) in seen or isinstance(x, type | types.ModuleType) or len(seen) > 100_000:
            continue
        seen.add(id(x))
        if type(x) is types.FunctionType:
            cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
            queue += [(k, x.__globals__[k]) for k in x.__code__.co_names if k in x.__globals__]
            queue += [(key, cell.cell_contents) for key, cell in cells.items() if cell != _EMPTY]
        elif isinstance(x, dict | list | tuple):
            items = x.items() if isinstance(x, dict) else enumerate(x)
            queue += [(f"{name}.{key}", value) for key, value in items]
        elif not backends.is_array(x):
            queue += [(f"{name}.{k}", v) for k, v in getattr(x, "__dict__", {}).items()]
    return None
