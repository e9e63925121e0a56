"""What a forward pass does to its module: writes to weights, and to buffers in a microbatch."""

import contextlib
import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.absent import is_absent
from pxmap.backends.modules import Lookup, Weights, label
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.scope import Scope
from pxmap.train.ownership import differ

_SAMPLED = 2**16


def _has_values(x: Any) -> bool:
    return backends.is_array(x) and not is_absent(x) and backends.of(x).device(x) != "meta"


def _is_float(x: Any) -> bool:
    return _has_values(x) and "float" in str(x.dtype)


def _checksum(x: Any) -> Any:
    """None where the values cannot be read."""
    if not _is_float(x):
        return None
    backend = backends.of(x)
    try:
        x = backend.detach(x).reshape(-1)
        x = x[:: len(x) // _SAMPLED | 1]  # an odd step, so that it meets every column
        return repr([backends.number(y) for y in (x.sum(), backend.sum_of_squares([x]))])
    except (UsageError, RuntimeError, TypeError):  # under mx.compile or vmap, or quantized
        return None


class Writes:
    """Refuses a forward pass whose write to a weight would be lost, or would count twice.

    Every call compares addresses and versions. A write through `.data`, or any in place on MLX,
    shows in neither, so the first call in each mode compares the values too.
    """

    def __init__(self, module: Any, weights: Weights) -> None:
        self.module, self.weights = module, weights
        self.modes: set[Any] = set()
        #: Weights that get other memory but keep their values, as in cuDNN's recurrent layers.
        self.moving: set[str] = set()

    def watcher(self, given: Collection[str], here: Scope, split: bool) -> Callable[..., Any]:
        """`watch(names)`: a context in which these weights are bound, or with None the rest."""
        in_parts = bool(here.microbatch and here.microbatch.partial)
        on_copies = split or here.gather != "step"
        mode = self.module.training, in_parts, on_copies
        full_check = mode not in self.modes
        if here.trial is None:
            self.modes.add(mode)

        def judge(name: str, in_place: bool) -> None:
            if name not in given:  # it stays in the module, and only microbatches can go wrong
                unseen = set(self.weights.frozen).difference(self.weights.in_snapshot())
                lost = in_parts and name in unseen
            else:
                lost = in_parts or on_copies or not in_place
            if lost:
                raise UsageError(
                    f"apply: the forward pass writes to {label(name, self.module)}, and the "
                    "change would be lost, or made once for each part of the batch. If it sets "
                    "the weight up from data, call the module once before px.functional. If it "
                    "is a constraint, apply it to params after opt.update, or use it as in "
                    "`self.weight * mask`."
                )

        return functools.partial(self._watching, judge, full_check)

    @contextlib.contextmanager
    def _watching(
        self, judge: Callable[[str, bool], None], full_check: bool, places: Any
    ) -> Iterator[None]:
        weights, tape = self.weights, scope.current().tape
        if (tape and tape.backward) or not (full_check or places is None):
            yield  # a second run, or one layer of many, which is looked at on first calls only
            return
        own = weights.own if places is None else Lookup(at[0] for at in places.values())
        marks = weights.marks(before := own())
        sums = list(map(_checksum, before)) if full_check else None
        yield
        after = own()
        if (now := weights.marks(after)) == marks and sums is None:
            return
        for k, name in enumerate(weights.places if places is None else places):
            moved, counted = (x[k] != y[k] for x, y in zip(marks, now, strict=True))
            old = sums[k] if sums else None
            changed = old is not None and _checksum(after[k]) not in (old, None)
            if moved and sums is not None and not changed:
                self.moving.add(name)
            if changed or ((moved or counted) and name not in self.moving):
                judge(name, not moved and backends.of(after[k]).name == "torch")


@dataclasses.dataclass
class _Batch:
    """One run of microbatches."""

    window: "weakref.ref[Any]"
    restore: Callable[[], None]
    #: The marks of the buffers at its start, and copies of their values.
    marks: dict[str, Any]
    values: dict[str, Array]
    #: Whether to compare every buffer's values, and not only those of the suspects.
    full_check: bool
    #: Tells the running microbatch from the others.
    microbatch: list[Any]
    first: bool = True
    calls: int = 0
    #: Copies of the buffers that had changed after each call of the first microbatch.
    expected: list[dict[str, Array]] = dataclasses.field(default_factory=list)


class Microbatches:
    """Gives buffers the treatment that they get from `pmap`, whose ranks must agree on them.

    Every microbatch starts from the buffers that the first one found, and must leave them as the
    first one did. So a counter or a cached table is right, and a statistic of the rows is refused.
    """

    def __init__(self, module: Any, weights: Weights, sync_batchnorm: bool) -> None:
        self.module, self.weights, self.sync = module, weights, sync_batchnorm
        #: The running batch, if any. It goes when its window does.
        self.running: list[_Batch] = []
        self.modes: set[bool] = set()
        #: Buffers that have changed before, which torch's kernels and MLX's `+=` do unseen.
        self.restless: set[str] = set()

    def _state(self, given: Collection[str]) -> dict[str, Array]:
        state, weights = self.weights.buffers(batchnorm=self.sync), self.weights
        if kept := set(weights.in_snapshot()).difference(given):
            pairs = zip(weights.places, weights.own(), strict=True)
            state |= {name: x for name, x in pairs if name in kept}
        return state

    def _marks(self, state: dict[str, Array]) -> dict[str, Any]:
        return dict(
            zip(state, zip(*self.weights.marks(list(state.values())), strict=True), strict=True)
        )

    def _begin(self, given: Collection[str], microbatch: list[Any]) -> _Batch:
        state, full_check = self._state(given), self.module.training not in self.modes
        if scope.current().trial is None:
            self.modes.add(self.module.training)
        values = {name: backends.of(x).copy(x) for name, x in state.items() if _has_values(x)}
        # With sync_batchnorm=False, the statistics are meant to move in each microbatch.
        restore = self.weights.snapshot(self.sync) if state or full_check else lambda: None
        running = self.running
        window = weakref.ref(scope.current().microbatch, lambda _: running.clear())
        return _Batch(window, restore, self._marks(state), values, full_check, microbatch)

    def _changes(self, batch: _Batch, given: Collection[str]) -> dict[str, Array]:
        state, found = self._state(given), {}
        marks = self._marks(state)
        for name, x in state.items():
            suspect = (
                batch.full_check or name in self.restless or marks[name] != batch.marks.get(name)
            )
            if not suspect or not _has_values(x):
                continue
            if name not in batch.values or differ(x, batch.values[name]):
                found[name] = x
        self.restless.update(found)
        return found

    @contextlib.contextmanager
    def one_call(self, given: Collection[str]) -> Iterator[None]:
        here = scope.current()
        microbatch = _microbatch(here)
        if not self.running or self.running[0].window() is not here.microbatch:
            self.running[:] = [self._begin(given, microbatch)]
        batch = self.running[0]
        if not all(map(operator.is_, microbatch, batch.microbatch)):
            batch.microbatch, batch.first, batch.calls = microbatch, False, 0
            if any(batch.expected):
                batch.restore()
        yield
        changes = self._changes(batch, given)
        if batch.first:
            copies = {name: backends.of(x).copy(backends.detach(x)) for name, x in changes.items()}
            batch.expected.append(copies)
            return
        expected = batch.expected[min(batch.calls, len(batch.expected) - 1)]
        batch.calls += 1
        for name in sorted(changes.keys() | expected.keys()):
            if name not in changes or name not in expected or differ(changes[name], expected[name]):
                raise UsageError(
                    f"apply: the buffer {label(name, self.module)} is updated from the rows of a "
                    "microbatch, so it would not get the whole batch's value. Put its layer in "
                    "eval mode, or update it in a call of apply outside the microbatches."
                )


def _microbatch(here: Scope) -> list[Any]:
    """Objects that stay the same through one microbatch, and hold on to no activations.

    `accumulate` makes a `Call` for each microbatch. A pipeline makes a tape, or only a `Scope`.
    """
    depth = next(k for k, x in enumerate(scope.stack) if x.microbatch is here.microbatch)
    outer, made = scope.stack[depth - 1 : depth + 1]
    marks = [x and weakref.ref(x) for x in (here.call, made.tape)]
    return [*marks, made if made.call is outer.call and made.tape is None else None]
