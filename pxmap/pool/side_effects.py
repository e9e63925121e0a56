"""What a direct call changes on the ranks' copies, and must therefore change in the caller.

On each rank a `Tracker` compares what arrived with what is there after the call, and reports
`Effects`. The caller checks that the ranks agree, and repeats the changes on its own objects.
A change that it could not repeat is an error.
"""

import contextlib
import ctypes
import dataclasses
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, captures, edits, generators
from pxmap.backends.modules import is_absent
from pxmap.errors import UsageError
from pxmap.pool import pickling
from pxmap.pool.pickling import Packer, Reference, Unpacker
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.train.functional import Apply

#: A buffer's `apply` and path, or a generator and None. The number is a position in `Packer.noted`.
Place: TypeAlias = tuple[int, str | None]
#: What the caller needs to repeat a rank's changes: a new value for places, and the edits.
Changes: TypeAlias = tuple[dict[Place, Any], list[tuple[Any, edits.Edit]]]

_CHUNK_BYTES = 16 * 1024
_RESHAPED = -1
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@dataclasses.dataclass
class Effects:
    """One rank's report. Arrays are named by their positions in the request."""

    #: For each argument that was changed in place, a hash that differs if the changes do.
    arguments: dict[int, int] = dataclasses.field(default_factory=dict)
    #: For each list, dict or object that was edited, by pickle's number: a hash of its new arrays.
    edited: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The buffers and generators that changed. Ranks may differ in these, and the first one wins.
    places: set[Place] = dataclasses.field(default_factory=set)
    #: For each array to copy back, its position in the reply.
    rewritten: dict[int, int] = dataclasses.field(default_factory=dict)
    #: The arrays that an optimizer updated, which retires the modules that they came from.
    updated: set[int] = dataclasses.field(default_factory=set)
    #: The donated arrays, with the error that using each one gives.
    donated: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Each `apply` through which a gradient was taken, by its position in `Packer.noted`.
    differentiated: set[int] = dataclasses.field(default_factory=set)


def check_alike(name: str, effects: Mapping[int, Effects], sent: Packer) -> None:
    """In the caller: raise if copying one rank's changes back would lose another's."""
    first_edits: dict[int, tuple[int, int]] = {}
    for rank, each in effects.items():
        for k, _ in sorted(each.arguments.items() ^ effects[0].arguments.items()):
            backend, shape, dtype = sent.entries[k][:3]
            raise UsageError(
                f"{name} changed an argument, a {backend} {dtype}{list(shape)}, in place, "
                f"and differently on ranks 0 and {rank}. With no launcher each rank works on a "
                "copy, so the change would be lost. Copy it first, or use px.launch."
            )
        for number, found in each.edited.items():
            other, expected = first_edits.setdefault(number, (rank, found))
            if found != expected:
                raise UsageError(
                    f"{name} put arrays into a {type(sent.objects[number]).__name__} that "
                    f"it was passed or captured, and they differ on ranks {other} and {rank}. "
                    "With no launcher each rank works on a copy, so all but one's would be "
                    "lost. Return them instead, or run the whole loop with px.launch."
                )


def repeat(changes: Changes, sent: Packer) -> None:
    """In the caller: make one rank's changes to its own objects."""
    values, edited = changes
    for x, edit in edited:
        edits.apply(x, edit)
    for (n, path), x in values.items():
        if path is None:
            sent.noted[n].__setstate__(x)
        else:
            backends.of(x).serialization.set_buffer(sent.noted[n].module, path, x)


def retire(effects: Effects, sent: Packer) -> None:
    """In the caller: retire the modules and donated arrays whose copies retired on a rank."""
    for apply in (sent.noted[n] for n in effects.differentiated):
        apply.ownership.differentiated_on_pool(apply.weights, sent.arrays)
    origins.was_updated([sent.arrays[k] for k in effects.updated])
    for k, reason in effects.donated.items():
        if not is_absent(x := sent.arrays[k]):
            backends.of(x).serialization.mark_donated(x, reason)


class Tracker:
    """On a rank, made before the call.

    Args:
        arrays: those that arrived, by their position in `source`.
        sharded: the `Sharded` values that the call named.
        overrides: gives the globals and class attributes that came with the call.
    """

    def __init__(
        self,
        source: Unpacker,
        arrays: dict[int, Array],
        sharded: list[Sharded],
        overrides: Callable[[], list[Any]],
        fn: Callable[..., Any],
        args: tuple[Sequence[Any], Mapping[str, Any]],
    ) -> None:
        self.source, self.arrays, self.overrides = source, arrays, overrides
        self.fn, self.args = fn, args
        self.effects, self.watch = Effects(), edits.Watch()
        self.positions = {id(x): k for k, x in arrays.items()}
        self.leaves = {id(x): x for x in tree.leaves(args)}
        # What a function among the arguments captures is not itself an argument.
        inside = self.watch.add(args, functions=False)
        self.passed = {k for k, x in arrays.items() if id(x) in inside or id(x) in self.leaves}
        noted = source.noted.items()
        functions = [x for _, x in noted if type(x) is types.FunctionType]
        self.watch.add([fn, *functions, *overrides()], functions=True)
        self.generators = {n: _state_bytes(x) for n, x in noted if generators.is_generator(type(x))}
        self.buffers = {n: _buffers(x) for n, x in noted if type(x) is Apply}
        buffers = {id(x) for each in self.buffers.values() for x in each.values()}
        self.in_modules = {k for k, x in arrays.items() if id(x) in buffers}
        captured = arrays.keys() - self.passed - self.in_modules
        #: For each captured array, whether it has a `.grad`.
        self.captured = {k: _has_grad(arrays[k]) for k in sorted(captured)}
        self.captured_sharded = [x for x in sharded if id(x) not in self.leaves]
        self.references = self._count_references()
        #: Why an edit cannot be sent back. It is raised last, since other checks say more.
        self.lost_edit = ""

    def _count_references(self) -> list[int]:
        captured = [*(self.arrays[k] for k in self.captured), *self.captured_sharded]
        return list(map(sys.getrefcount, captured))

    @contextlib.contextmanager
    def running(self, weights: list[int]) -> Iterator[None]:
        """Around the call. `weights` are the arrays with the values of a module's own weights."""
        for k in weights:
            origins.note(self.arrays[k], [_CallersWeight(k, self.effects.updated)])
        runtime.differentiated_copies = modules = set[int]()
        try:
            yield
        finally:
            runtime.differentiated_copies = None
        noted = self.source.noted
        self.effects.differentiated = {n for n in self.buffers if id(noted[n].module) in modules}

    def collect(self, result: Any, reply: Packer, with_arguments: bool) -> Changes:
        """After the call: fill in `effects`, and add the arrays that changed in place to `reply`.

        All ranks change an argument alike, so only one need send it, `with_arguments`.
        """
        self._check_arguments(result)
        changed, effects = self._changed_in_place(), self.effects
        effects.arguments = {k: found for k, found in changed.items() if k not in self.in_modules}
        for k in changed if with_arguments else changed.keys() & self.in_modules:
            effects.rewritten[k] = reply.add(self.arrays[k], None)
        return self._changed_places(changed), self._edits(reply)

    def _check_arguments(self, result: Any) -> None:
        """Raise if an array in a dict or a list has given way to one that is not returned."""
        now = {id(x): x for x in tree.leaves(self.args)}
        if not any(_has_values(self.leaves[i]) for i in self.leaves.keys() - now.keys()):
            return
        known = self.leaves.keys() | map(id, tree.leaves(result))
        for x in now.values():
            if id(x) not in known and _has_values(x):
                self._refuse(x, "put a new array into an argument")

    def _changed_in_place(self) -> dict[int, int]:
        """The arguments and buffers that changed. A change to any other array is an error."""
        changed = {}
        for k, x in self.arrays.items():
            if is_absent(x):
                if k not in self.passed:
                    self._refuse(x, "changed a captured array")
                self.effects.donated[k] = x.absent_reason
            elif (found := _difference(x, self.source.view(k))) is not None:
                if k in self.captured:
                    self._refuse(x, "changed a captured array")
                if found == _RESHAPED:
                    self._refuse(x, "changed the shape or dtype of an array")
                changed[k] = found
        for k, had_grad in self.captured.items():
            if _has_grad(self.arrays[k]) != had_grad:
                self._refuse(self.arrays[k], "changed the .grad of a captured array")
        return changed

    def _changed_places(self, changed_in_place: dict[int, int]) -> dict[Place, Any]:
        """The generators' new states, and the buffers that were replaced, as MLX's always are."""
        values: dict[Place, Any] = {}
        for n, before in self.buffers.items():
            for path, x in _buffers(self.source.noted[n]).items():
                k = self.positions.get(id(before.get(path)))
                if x is before.get(path):
                    if k in changed_in_place:
                        self.effects.places.add((n, path))
                elif k is None or _difference(x, self.source.view(k)) is not None:
                    values[n, path] = x
        for n, state in self.generators.items():  # or every call would repeat the first's draws
            if _state_bytes(generator := self.source.noted[n]) != state:
                values[n, None] = generator.__reduce__()[2]
        self.effects.places.update(values)
        return values

    def _edits(self, reply: Packer) -> list[tuple[Any, edits.Edit]]:
        """The edits to the lists, dicts and objects that the caller has."""
        if not (found := self.watch.edits()):
            return []
        numbers = {id(x): number for number, x in self.source.memo.copy().items()}
        reply.known = {i: numbers[i] for i in self.watch.held() & numbers.keys()}
        found = [(x, edit) for x, edit in found if id(x) in reply.known]
        for x, edit in found:
            trial = Packer(reply.refer, known=reply.known)
            try:
                trial.dumps(edit)
            except Exception as error:
                self.lost_edit = (
                    f"the call put a value into a {type(x).__name__} that it was passed or "
                    f"captured, and that value cannot be sent back from the ranks ({error}). "
                    "Keep it inside the function, or run the whole loop with px.launch."
                )
                return []
            self.effects.edited[numbers[id(x)]] = xxhash.xxh3_64_intdigest(trial.write().data)
        return found

    def finish(self) -> None:
        """Raise for any change that is lost. The result must have been dropped by now."""
        # An array that was replaced has lost a reference, so the search is seldom needed.
        if self._count_references() != self.references:
            self._check_captured()
        if self.lost_edit:
            raise UsageError(self.lost_edit)

    def _check_captured(self) -> None:
        """Raise if a captured array has given way to another. Pickling finds all that is there."""
        present: set[int] = set()

        def skip_sharded(obj: Any) -> Reference | None:
            if not type(obj).__module__.startswith("pxmap.sharding"):
                return None
            present.add(id(obj))
            return Reference("skipped")

        arrays = pickling.pack((self.fn, self.args, self.overrides()), skip_sharded)[0].arrays
        present.update(map(id, arrays))
        fresh = [x for x in arrays if id(x) not in self.positions]
        for k in self.captured:
            # MLX's nn.value_and_grad puts new arrays with the same values into its module.
            differences = (_difference(x, self.source.view(k)) for x in fresh)
            if id(self.arrays[k]) not in present and None not in differences:
                self._refuse(self.arrays[k], "replaced a captured array")
        for x in self.captured_sharded:
            if id(x) not in present:
                self._refuse(x, "replaced a captured array")

    def _refuse(self, x: Any, deed: str) -> NoReturn:
        who = getattr(self.fn, "where", None) or getattr(self.fn, "__name__", "the function")
        name = _path_to(x, [("", self.fn), ("args", self.args[0]), ("", self.args[1])])
        if type(x) is Sharded:
            kind = repr(x)
        else:
            kind = f"{backends.of(x).name} {backends.of(x).dtype(x)}{list(x.shape)}"
        raise UsageError(
            f"{who} {deed}, {f'`{name}`, ' if name else ''}a {kind}. "
            "With no launcher each call works on copies, so the change would be lost. Pass the "
            "array in and return its new value, or run the whole loop with px.launch."
        )


@dataclasses.dataclass
class _CallersWeight:
    """A `WeightRef` to a weight in the caller's process that has the values of a sent array."""

    position: int
    updated: set[int]
    label = ""

    def occupant(self) -> object:
        return self

    def is_current(self) -> bool:
        return self.position not in self.updated

    def retire(self, reason: str) -> None:
        self.updated.add(self.position)

    def withhold(self, reason: str) -> Callable[[], None]:
        return lambda: None

    def attributes(self) -> dict[str, Any]:
        return {}


def _difference(x: Array, sent: np.ndarray) -> int | None:
    """None if `x` has the bits of `sent`; else a hash of the first chunk that differs."""
    now = backends.of(x).host(x)
    if now.shape != sent.shape or now.dtype != sent.dtype:
        return _RESHAPED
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


def _has_values(x: Any) -> bool:
    return backends.is_array(x) or type(x) is Sharded


def _has_grad(x: Array) -> bool:
    return "grad" in backends.of(x).serialization.attachments(x)


def _buffers(apply: Apply) -> dict[str, Array]:
    return apply.weights.buffers(batchnorm=True)


def _state_bytes(generator: Any) -> bytes:
    """What pickle would keep, which includes how many children a numpy generator has spawned."""
    packer = Packer(lambda _: None)  # torch's own pickle of a tensor holds its address
    return packer.dumps(generator.__reduce__()[2]) + packer.write().tobytes()


def _path_to(target: Any, queue: list[tuple[str, Any]]) -> str | None:
    """A name by which `target` is reached from these named values, for an error message."""
    seen: set[int] = set()
    for name, x in queue:  # it grows as we go, so the shortest name comes first
        if x is target:
            return name.lstrip(".").replace("._modules", "").replace("._parameters", "")
        if id(x) in seen or isinstance(x, type | types.ModuleType) or len(seen) > 100_000:
            continue
        seen.add(id(x))
        if type(x) is types.FunctionType:
            queue += captures.global_values(x).items()
            queue += [(x.__code__.co_freevars[n], y) for n, y in captures.cell_values(x).items()]
        elif isinstance(x, dict | list | tuple):
            items = x.items() if isinstance(x, dict) else enumerate(x)
            queue += [(f"{name}.{key}", value) for key, value in items]
        elif not _has_values(x):
            queue += [(f"{name}.{k}", v) for k, v in captures.attributes(x).items()]
    return None
