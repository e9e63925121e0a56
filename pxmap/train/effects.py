"""What a forward pass does to its module: writes to weights, and changes to buffers."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from pxmap import backends
from pxmap.backends.modules import Marks, Named, Weights, label
from pxmap.errors import UsageError
from pxmap.mesh.scope import Scope
from pxmap.sharding.origins import differ, has_values

_SAMPLED = 2**16


def checksum(x: Any) -> str | None:
    """Two sums over a sample of a float array's values. None where they cannot be read."""
    if not has_values(x) or "float" not in str(x.dtype):
        return None
    backend = backends.of(x)
    try:
        x = backend.detach(x).reshape(-1)
        x = x[:: len(x) // _SAMPLED | 1]  # an odd step, so that it meets every column
        return repr([backends.number(y) for y in (x.sum(), backend.sum_of_squares([x]))])
    except (UsageError, RuntimeError, TypeError):  # under mx.compile or vmap, or quantized
        return None


class Effects:
    """Judges what the calls of one `apply` do to the module."""

    def __init__(self, weights: Weights, sync_batchnorm: bool) -> None:
        self.weights, self.sync = weights, sync_batchnorm
        #: The kinds of call, and of microbatch, in which all values have been compared once.
        self.modes: set[tuple[bool, ...]] = set()
        #: Weights that get other memory but keep their values, as in cuDNN's recurrent layers.
        self.moving: set[str] = set()
        #: Buffers that have changed with no sign but their values, as under MLX's `+=`.
        self.restless: set[str] = set()
        #: The running batch of microbatches, if any. It goes when its `Microbatches` does.
        self.running: list[_Batch] = []

    def check_writes(
        self,
        weights: Named,
        marks: Marks,
        sums: list[str | None] | None,
        given: Collection[str],
        in_parts: bool,
        on_copies: bool,
    ) -> None:
        """Refuse a write to a weight that would be lost, or be made for each microbatch.

        `marks` and `sums` are from before the forward pass. A write through `.data`, or any in
        place on MLX, shows only in the checksums, which the first call of each kind takes.
        """
        now = self.weights.marks(list(weights.values()))
        for k, (name, x) in enumerate(weights.items()):
            moved, counted = (old[k] != new[k] for old, new in zip(marks, now, strict=True))
            changed = bool(sums and sums[k] and checksum(x) not in (sums[k], None))
            if moved and sums and not changed:
                self.moving.add(name)
            if not changed and (name in self.moving or not (moved or counted)):
                continue
            if name in given:
                lost = in_parts or on_copies or moved or not backends.of(x).updates_in_place
            else:  # it stays in the module, and only microbatches can go wrong
                frozen = name in self.weights.frozen
                lost = in_parts and frozen and name not in self.weights.in_snapshot
            if lost:
                raise UsageError(
                    f"apply: the forward pass writes to {label(name, self.weights.module)}, and "
                    "the change would be lost, or made once for each part of the batch. If it sets "
                    "the weight up from data, call the module once before px.functional. If it "
                    "is a constraint, apply it to params after opt.update, or use it as in "
                    "`self.weight * mask`."
                )

    def watch(self, read: Callable[[], Named], full_check: bool, copy: bool) -> Callable[[], Named]:
        """A function that tells which of the buffers that `read` gives have changed since now.

        With `full_check` all are suspects, and else those whose layer shows a write: torch's
        BatchNorm changes its statistics unseen, but not the counter beside them. With `copy` a
        suspect's values decide, which the host must wait for.
        """
        marks = self._marks(old := read())
        copies = {k: backends.of(x).copy(x) for k, x in old.items() if copy and has_values(x)}

        def changes(_held: Named = old) -> Named:  # or a new array could get an old one's address
            if not (new := read()):
                return new
            written = {name for name, mark in self._marks(new).items() if mark != marks.get(name)}
            layers, found = set(map(_layer, written)), {}
            for name, x in new.items():
                suspect = full_check or name in self.restless or _layer(name) in layers
                if suspect and has_values(x) and (name not in copies or differ(x, copies[name])):
                    found[name] = backends.detach(x)
            self.restless |= (found.keys() & copies.keys()) - written
            return found

        return changes

    def _marks(self, buffers: Named) -> dict[str, tuple[int | None, ...]]:
        marks = self.weights.marks(list(buffers.values()))
        return dict(zip(buffers, zip(*marks, strict=True), strict=True))

    def _state(self, given: Collection[str]) -> Named:
        state, weights = self.weights.buffers(self.sync), self.weights
        if kept := set(weights.in_snapshot).difference(given):
            state |= {name: x for name, x in weights.by_name().items() if name in kept}
        return state

    def enter_microbatch(self, here: Scope, given: Collection[str]) -> "_Batch":
        """Every microbatch starts from the buffers that the first one found, as every rank does."""
        assert here.microbatch is not None
        microbatch, running = here.microbatch.started, self.running
        if not running or running[0].owner() is not here.microbatch:
            mode = (self.weights.module.training,)
            full_check, read = mode not in self.modes, functools.partial(self._state, given)
            if here.trial is None:
                self.modes.add(mode)
            # With sync_batchnorm=False, the statistics are meant to move in each microbatch.
            restore = self.weights.snapshot(self.sync) if full_check or read() else lambda: None
            owner = weakref.ref(here.microbatch, lambda _: running.clear())
            running[:] = [_Batch(owner, restore, self.watch(read, full_check, True), microbatch)]
        batch = running[0]
        if microbatch != batch.microbatch:
            batch.microbatch, batch.first, batch.calls = microbatch, False, 0
            if any(batch.expected):
                batch.restore()
        return batch

    def leave_microbatch(self, batch: "_Batch") -> None:
        """It must leave the buffers as the first one did, as every rank must.

        So a counter or a cached table is right, and a statistic of the rows is refused.
        """
        changes = batch.changes()
        if batch.first:
            batch.expected.append({name: backends.of(x).copy(x) for name, x in changes.items()})
            return
        expected = batch.expected[min(batch.calls, len(batch.expected) - 1)]
        batch.calls += 1
        for name in sorted(changes.keys() | expected.keys()):
            if name not in changes or name not in expected or differ(changes[name], expected[name]):
                raise UsageError(
                    f"apply: the buffer {label(name, self.weights.module)} is updated from the "
                    "rows of a microbatch, so it would not get the whole batch's value. Put its "
                    "layer in eval mode, or update it in a call of apply outside the microbatches."
                )


@dataclasses.dataclass
class _Batch:
    """The microbatches of one step, as one module sees them."""

    owner: "weakref.ref[Any]"
    #: These put the buffers back as they were at its start, and tell which have changed since.
    restore: Callable[[], None]
    changes: Callable[[], Named]
    #: Tells the running microbatch from the others.
    microbatch: int
    first: bool = True
    calls: int = 0
    #: Copies of the buffers that had changed after each call of the first microbatch.
    expected: list[Named] = dataclasses.field(default_factory=list)


def _layer(path: str) -> str:
    return path.rpartition(".")[0]
