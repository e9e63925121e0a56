"""What a direct call did to the arrays that were sent, which the caller would otherwise miss."""

import contextlib
import ctypes
import dataclasses
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, edits
from pxmap.backends.absent import is_absent
from pxmap.errors import UsageError
from pxmap.pool import pickling, process_state
from pxmap.pool.pickling import Unpacker
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded

#: A buffer's `apply` and path, or a generator and None. The number is a position in `Packer.noted`.
Place: TypeAlias = tuple[int, str | None]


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
    """Made before the call.

    Args:
        arrays: those that arrived, by their position in `source`.
        held: the `Sharded` values that the call named.
        lent: gives the globals and class attributes that came with the call.
    """

    def __init__(
        self,
        source: Unpacker,
        arrays: dict[int, Array],
        held: list[Sharded],
        lent: Callable[[], list[Any]],
        fn: Any,
        args: Any,
    ) -> None:
        self.lent, self.watch = lent, edits.Watch()
        self.source, self.arrays, self.fn, self.args = source, arrays, fn, args
        self.name = getattr(fn, "where", None) or getattr(fn, "__name__", "the function")
        self.positions = {id(x): k for k, x in arrays.items()}
        self.leaves = {id(x): x for x in tree.leaves(args)}
        # What a function among the arguments captures is not itself an argument.
        inside = self.watch.add(args, functions=False)
        self.passed = {k for k, x in arrays.items() if id(x) in inside or id(x) in self.leaves}
        code = {n: x for n, x in source.noted.items() if isinstance(x, type | types.FunctionType)}
        self.watch.add([fn, *code.values(), *lent()], functions=True)
        noted = {n: x for n, x in source.noted.items() if n not in code}
        self.generators = {n: x for n, x in noted.items() if process_state.is_generator(type(x))}
        self.states = {n: _state_bytes(x) for n, x in self.generators.items()}
        self.applies = {n: x for n, x in noted.items() if n not in self.generators}
        self.buffers = {n: _buffers(apply) for n, apply in self.applies.items()}
        buffers = set(map(id, tree.leaves(self.buffers)))
        self.kept = {k for k, x in arrays.items() if id(x) in buffers}
        self.captured = sorted(arrays.keys() - self.passed - self.kept)
        self.attached = [self._attached(k) for k in self.captured]
        self.captured_held = [x for x in held if id(x) not in self.leaves]
        self.references = self._count_references()

    def _attached(self, k: int) -> bool:
        return "grad" in backends.named(self.source.entries[k][0]).serialization.attachments(
            self.arrays[k]
        )

    def _count_references(self) -> list[int]:
        captured = [*(self.arrays[k] for k in self.captured), *self.captured_held]
        return list(map(sys.getrefcount, captured))

    def in_place(self) -> dict[int, int]:
        """The arguments and buffers that changed. A change to any other array is an error."""
        changed = {}
        for k, x in self.arrays.items():
            if is_absent(x):  # donated, which `retiring` tells the caller
                if k not in self.passed:
                    self._refuse(x, "changed a captured array")
            elif (found := difference(x, self.source.view(k))) is not None:
                if k not in self.passed and k not in self.kept:
                    self._refuse(x, "changed a captured array")
                if found == -1:
                    self._refuse(x, "changed the shape or dtype of an array")
                changed[k] = found
        for k, attached in zip(self.captured, self.attached, strict=True):
            if self._attached(k) != attached:
                self._refuse(self.arrays[k], "changed the .grad of a captured array")
        return changed

    def state(self, in_place: dict[int, int]) -> tuple[dict[Place, int], dict[Place, Any]]:
        """The buffers and generators that changed: `Reply.marks`, and what to put in their places.

        MLX's buffers are other arrays after every update. torch's are mostly among `in_place`.
        """
        marks: dict[Place, int] = {}
        values: dict[Place, Any] = {}
        for n, apply in self.applies.items():
            for path, x in _buffers(apply).items():
                old = self.buffers[n].get(path)
                k = self.positions.get(id(old))
                if x is old:
                    if k in in_place:
                        marks[n, path] = in_place[k]
                elif (mark := -1 if k is None else difference(x, self.source.view(k))) is not None:
                    marks[n, path], values[n, path] = mark, x
        # Without these, every call would repeat the first one's draws.
        for n, generator in self.generators.items():
            if _state_bytes(generator) != self.states[n]:
                marks[n, None], values[n, None] = 0, generator.__reduce__()[2]
        return marks, values

    def edited(self) -> tuple[list[tuple[Any, edits.Edit]], dict[int, int]]:
        """The edits to lists, dicts and objects that the caller has, and `Packer.known`."""
        found = self.watch.edits()
        if not found:
            return [], {}
        numbers = {id(x): number for number, x in self.source.memo.copy().items()}
        known = {i: numbers[i] for i in self.watch.held() & numbers.keys()}
        return [(x, edit) for x, edit in found if id(x) in known], known

    def check_arguments(self, result: Any) -> None:
        """Raise if an array in a dict or a list has given way to one that is not returned."""
        now = {id(x): x for x in tree.leaves(self.args)}
        if not any(_has_values(self.leaves[i]) for i in self.leaves.keys() - now.keys()):
            return
        known = self.leaves.keys() | map(id, tree.leaves(result))
        for x in now.values():
            if id(x) not in known and _has_values(x):
                self._refuse(x, "put a new array into an argument")

    def check_captured(self) -> None:
        """Raise if a captured array has given way to another. Drop the result first."""
        if self._count_references() == self.references:
            return  # an array that lost its place would have lost a reference
        held: set[int] = set()
        roots = self.fn, self.args, self.lent()
        walk, _ = pickling.pack(roots, functools.partial(_skip_sharded, held))
        present = set(map(id, walk.arrays))
        fresh = [x for x in walk.arrays if id(x) not in self.positions]
        for k in self.captured:
            sent = self.source.view(k)
            # MLX's nn.value_and_grad puts new arrays with the same values into its module.
            if id(self.arrays[k]) not in present and all(
                difference(x, sent) is not None for x in fresh
            ):
                self._refuse(self.arrays[k], "replaced a captured array")
        for x in self.captured_held:
            if id(x) not in held:
                self._refuse(x, "replaced a captured array")

    def _refuse(self, x: Any, deed: str) -> None:
        name = _find([("", self.fn), ("args", self.args[0]), ("", self.args[1])], x)
        if type(x) is Sharded:
            kind = repr(x)
        else:
            kind = f"{backends.of(x).name} {backends.of(x).dtype(x)}{list(x.shape)}"
        raise UsageError(
            f"{self.name} {deed}, {f'`{name}`, ' if name else ''}a {kind}. "
            "With no launcher each call works on copies, so the change would be lost. Pass the "
            "array in and return its new value, or run the whole loop with px.launch."
        )


def _has_values(x: Any) -> bool:
    return backends.is_array(x) or type(x) is Sharded


def _buffers(apply: Any) -> dict[str, Array]:
    return apply.weights.buffers(batchnorm=True)


def _state_bytes(generator: Any) -> bytes:
    if type(generator).__module__ == "torch._C":  # a tensor's pickle holds its address
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator.__reduce__()[2])


def _skip_sharded(met: set[int], obj: Any) -> Any:
    """`Sharded` values refuse to be pickled, and hold no array that was sent."""
    if not type(obj).__module__.startswith("pxmap.sharding"):
        return NotImplemented
    met.add(id(obj))
    return tuple, ()


def _find(queue: list[tuple[str, Any]], target: Any) -> str | None:
    """A name by which `target` is reached from these named values, for an error message."""
    seen: set[int] = set()
    for name, x in queue:  # it grows as we go, so the shortest name comes first
        if x is target:
            return name.lstrip(".").replace("._modules", "").replace("._parameters", "")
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
        elif not _has_values(x):
            queue += [(f"{name}.{k}", v) for k, v in getattr(x, "__dict__", {}).items()]
    return None


@dataclasses.dataclass
class Retired:
    """Arrays are named by their positions in the request, and each `apply` by its number."""

    updated: set[int] = dataclasses.field(default_factory=set)
    #: With the error that using each one gives.
    donated: dict[int, str] = dataclasses.field(default_factory=dict)
    differentiated: set[int] = dataclasses.field(default_factory=set)

    def repeat(self, arrays: list[Array], noted: list[Any]) -> None:
        """In the caller."""
        for n in self.differentiated:
            noted[n].ownership.differentiated_on_pool(noted[n].weights, arrays)
        origins.was_updated([arrays[k] for k in self.updated])
        for k, reason in self.donated.items():
            if not is_absent(arrays[k]):
                absent: Any = backends.named("torch").absent
                absent.forbid(arrays[k], reason)


class _CallersWeight:
    """Stands for a weight in the caller's process that shares its values with a sent array."""

    label = ""

    def __init__(self, position: int, updated: set[int]) -> None:
        self.position, self.updated = position, updated

    def occupant(self) -> Any:
        return self

    def is_current(self) -> bool:
        return self.position not in self.updated

    def retire(self, reason: str) -> None:
        self.updated.add(self.position)

    def withhold(self, reason: str) -> Callable[[], None]:
        return lambda: None

    def attributes(self) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def recording(
    retired: Retired, arrays: dict[int, Array], shared: list[int], applies: dict[int, Any]
) -> Iterator[None]:
    """On a rank. `shared` are the arrays that have the values of a module's own weights."""
    for k in shared:
        origins.note(arrays[k], [_CallersWeight(k, retired.updated)])
    origins.differentiated_copies = modules = set[int]()
    try:
        yield
    finally:
        origins.differentiated_copies = None
    retired.donated = {k: x.absent_reason for k, x in arrays.items() if is_absent(x)}
    retired.differentiated = {n for n, apply in applies.items() if id(apply.module) in modules}
