"""Trial runs: calling the user's function to learn about it, and leaving no trace."""

import collections
import contextlib
import copy
import functools
import math
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, captures, devices, dtypes, generators
from pxmap.backends.losses import Reading, Scalars
from pxmap.backends.types import Shape
from pxmap.collectives import buckets, ops
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.errors import MismatchError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.sharding.array import Sharded
from pxmap.sharding.precision import compute_dtype
from pxmap.transforms import marks, results, weighing
from pxmap.transforms.marks import Mark, Mean, RowMean, Sum, Weight
from pxmap.tree import Path

T = TypeVar("T")
_SAMPLES = 64  # of each gradient
# With more weights than this, a run of more rows than the real one does without a backward pass.
_SHORT_OF_MEMORY_BYTES = 2**28


class _Kinds(tuple[str, ...]):
    """A loss's averages. It is in a key for each of them, so it is hashed once, and kept once."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (tuple(self),)


@functools.lru_cache(64)
def _interned(kinds: tuple[str, ...]) -> _Kinds:
    return _Kinds(kinds)


class Observation:
    """What a trial run of a gradient records: figures that should add up over the rows.

    Every figure is a weight times a value, so those of parts of the batch can be added.

    Args:
        rows: what all seeds are divided by, in every run of one check.
        seed: a further factor for the seeds, or None for no backward pass.
        oversized: the run has more rows than the real one.
    """

    def __init__(self, rows: int = 1, seed: float | None = 1, oversized: bool = False) -> None:
        self.rows, self.seed, self.oversized = rows, seed, oversized
        #: Whether a failure of this run refuses the step. Modules then run their own checks,
        #: whose errors say more.
        self.last_resort = False
        #: The arrays that hold the run's rows.
        self.batch: Sequence[Array] = ()
        self.values: dict[Hashable, float] = collections.defaultdict(float)
        #: For some of the values: the weight alone, times any factor in front of the value.
        self.weights: dict[Hashable, float] = collections.defaultdict(float)
        #: Sampled entries of the gradients end to end, by their names and lengths.
        self.gradients: dict[tuple[tuple[str, int], ...], np.ndarray] = {}
        #: "narrow": some arithmetic had fewer than 32 bits. "rounded": so had a scalar's.
        #: "drew": random numbers were drawn. "collective": one ran along a data axis.
        #: Others are tuples, such as ("divisor", k) for each result of `Losses.divides_by`.
        self.facts: set[Hashable] = set()

    def found(self, kind: str) -> set[Any]:
        """What the facts of this kind are about."""
        return {x[1] for x in self.facts if isinstance(x, tuple) and x[0] == kind}

    def figures(self) -> tuple[Any, ...]:
        return dict(self.values), dict(self.weights), self.gradients, self.facts

    @classmethod
    def total(cls, figures: Sequence[tuple[Any, ...]]) -> Self:
        """The sum of several observations' `figures`."""
        total = cls()
        for values, weights, gradients, facts in figures:
            for sums, part in (total.values, values), (total.weights, weights):
                for key, x in part.items():
                    sums[key] += x
            for names, samples in gradients.items():
                total.gradients[names] = total.gradients.get(names, 0) + samples
            total.facts |= facts
        return total

    def lean(self, params: Signature) -> bool:
        """Whether this run does without a backward pass."""
        if compute_dtype() or any(map(_is_narrow, params.specs)):
            self.facts.add("narrow")
        large = sum(spec.nbytes for spec in params.specs) > _SHORT_OF_MEMORY_BYTES
        return self.seed is None or (self.oversized and large)

    def seeds(self, loss: Mark, rows: int) -> list[float]:
        weights = [_number(marks.weight_of(term, not rows)) for term in loss.terms]
        pairs = zip(loss.terms, weights, strict=True)
        shares = [w / (1 if type(x) is Sum else self.rows) for x, w in pairs]
        self.values["seed"] += max(shares)
        return [(self.seed or 0) * share for share in shares]

    def _add(self, key: Hashable, weight: float, value: Any, factor: Any = 1) -> None:
        self.values[key] += weight * _number(value) if weight else 0
        self.weights[key] += weight * abs(_number(factor)) if weight else 0

    def add_graph(
        self, framework: Backend, loss: Any, rows: int, reading: Reading | None, scalars: Scalars
    ) -> None:
        """Call it after the forward pass, with the loss as the user's function returned it."""
        if scalars.rounded:
            self.facts.add("rounded")
        if scalars.narrow:
            self.facts.add("narrow")
        if isinstance(loss, Mark) or not rows:
            return
        self.facts |= {("divisor", k) for k in framework.losses.divides_by(loss, self.batch)}
        if not reading:
            return
        averages = reading.averages
        kinds = _interned(tuple(average.kind for average in averages))
        self.facts.add(("form", kinds))
        if not averages:
            if abs(_number(loss)) > 0:  # 0 or NaN may be a branch for a part with no items
                self.facts.add("no average")
            return
        self._add(("form", kinds), rows, loss)
        alone = len(averages) == 1 and not reading.others
        terms = [(loss, 1)] if alone else scalars.terms(loss, averages)
        for i, (average, term) in enumerate(zip(averages, terms, strict=True)):
            count = _number(average.count or 0)
            self.values["count", kinds, i] += count
            if term:
                self._add(("by count", kinds, i), count, *term)
                self._add(("by rows", kinds, i), rows, *term)
            if average.in_product:
                self.facts.add(("in product", kinds, i))

    def add_report(self, report: FlatTree, rows: int, by_count: set[str]) -> None:
        """The weighed loss, and the scalars of aux that the user has not marked."""
        self.values["rows"] += rows
        count: float = rows
        terms = report.leaves[0].terms
        # A term may be what remains after the others were taken away, with their rounding.
        size = sum(4 * abs(_number(marks.plain(x))) for x in terms) if terms[1:] and rows else 1
        for n, term in reversed(list(enumerate(terms))):
            weight = _number(marks.weight_of(term, not rows))
            self._add(("loss", n), weight, term.value, size if type(term) is RowMean else 1)
            if weighing.is_counted(term):
                self.values["weight", n] += (count := weight)
                self.facts.add(("counted", n))
            elif type(term) is RowMean:
                self.facts.add(("plain", n))
        for name, x in zip(report.signature.names[1:], report.leaves[1:], strict=True):
            if type(x) is RowMean or (type(x) is Mean and name in by_count):
                self._add(("aux by rows", name), rows, x.value)
                self._add(("aux by count", name), count, x.value)
            elif type(x) is int or (backends.is_array(x) and results.is_scalar(x)):
                self._add(("integer", name), bool(rows), x)
                if type(x) is int:
                    self.facts.add(("Python's", name))

    def add_gradient(
        self, root: str, specs: Sequence[Spec], like: Sequence[Array], grads: Sequence[Array | None]
    ) -> None:
        backend = specs[0].backend
        names, steps = _samples(
            root, tuple([(s.path, tuple(x.shape)) for s, x in zip(specs, like, strict=True)])
        )
        samples = [
            backend.zeros((length,), x) if grad is None else grad.reshape(-1)[::step]
            for (_, length), step, x, grad in zip(names, steps, like, grads, strict=True)
        ]
        found = backend.host(backend.concatenate(samples, 0)).real.astype(np.float64)
        self.gradients[names] = self.gradients.get(names, 0) + found


class Count(Observation):
    """A run that only counts the items of the loss's terms. Counts on a device stay there."""

    def __init__(self) -> None:
        super().__init__(seed=None)
        self.counts: dict[int, Weight] = {}
        self.all_rows = 0
        self.device: str | None = None

    def lean(self, params: Signature) -> bool:
        self.device = self.device or buckets.device_of(params)
        return True

    def seeds(self, loss: Mark, rows: int) -> list[float]:
        return [0] * len(loss.terms)

    def add_graph(self, *_: Any) -> None:
        pass

    def add_report(self, report: FlatTree, rows: int, by_count: set[str]) -> None:
        self.all_rows += rows
        for n, term in enumerate(report.leaves[0].terms):
            if weighing.is_counted(term):
                weight = ops.as_weight(marks.weight_of(term, not rows), "a count", self.device)
                self.counts[n] = self.counts.get(n, 0) + weight

    def add_up(self, group: Group, operation: str) -> list[Weight]:
        """Add the counts of the group's other ranks, and return each counted term's."""
        own = {n: ops.told(x) for n, x in self.counts.items()}, self.all_rows, self.device
        told, rows, places = zip(*group.handshake(operation, None, dict, own), strict=True)
        self.all_rows, counts, self.counts = sum(rows), self.counts, {}
        for n in sorted(set().union(*told)):
            shared = [each.get(n, 0) for each in told]
            self.counts[n] = sum(
                ops.all_weights(group, operation, counts.get(n, 0), shared, places)
            )
        return list(self.counts.values())


@functools.lru_cache(4)
def _samples(
    root: str, shapes: tuple[tuple[Path, Shape], ...]
) -> tuple[tuple[tuple[str, int], ...], list[int]]:
    """Each gradient's name with the length of its sample, and the steps between the entries."""
    sizes = [math.prod(shape) for _, shape in shapes]
    steps = [size // _SAMPLES | 1 for size in sizes]  # odd, so that few stay in one column
    lengths = [-(-size // step) for size, step in zip(sizes, steps, strict=True)]
    return tuple(zip([tree.show(path, root) for path, _ in shapes], lengths, strict=True)), steps


def _is_narrow(spec: Spec) -> bool:
    # A GPU may multiply float32 matrices in TF32.
    return spec.dtype != dtypes.wide(spec.dtype) or devices.is_async(spec.device)


def _number(x: Any) -> float:
    return complex(backends.number(backends.detach(x))).real


class Trial(scope.TrialRun):
    """One trial run. It is `scope.current().trial` while it lasts.

    Args:
        seed: what the generators start from, with dropout turned off. With None, the run makes
            the draws that a real run would make now.
        observation: where the first gradient leaves its figures before it ends the run. Without
            one, gradients are computed as usual.
        snapshots: for trials that follow one another to share, as they start from one state.
    """

    #: Whether all ranks make it together, and must communicate as in a real run.
    in_full = False

    def __init__(
        self,
        seed: int | None = 0,
        freezes_statistics: bool = False,
        observation: Observation | None = None,
        snapshots: dict[scope.Applied, Callable[[], None]] | None = None,
    ) -> None:
        self.seed, self.observation = seed, observation
        self.freezes_statistics = freezes_statistics
        #: Once it has ended: 0 if it drew no random numbers, or else a hash of where that led.
        self.drew = 0
        self.skips_checks = observation is not None and not observation.last_resort
        self._snapshots = {} if snapshots is None else snapshots
        self._restore: dict[scope.Applied, Callable[[], None]] = {}

    def enter(self, apply: scope.Applied) -> None:
        if apply not in self._snapshots:
            with unwatched():
                self._snapshots[apply] = apply.snapshot()
        self._restore.setdefault(apply, self._snapshots[apply])

    @contextlib.contextmanager
    def running(self, inside: scope.Scope) -> Iterator[None]:
        """Afterwards the generators, the modules and the arrays of a `snapshot` are as before."""
        with contextlib.ExitStack() as stack:
            stack.callback(generators.Snapshot().restore)
            for source in generators.in_use() if self.seed is not None else ():
                source.seed(self.seed or 0)
            start = _draws()
            stack.callback(self._put_modules_back)
            stack.enter_context(scope.entered(inside._replace(trial=self)))
            for framework in backends.loaded():
                stack.enter_context(framework.trials.trial(repeatable=self.seed is not None))
            try:
                yield
            finally:
                self.drew = 0 if (end := _draws()) == start else xxhash.xxh3_64_intdigest(end)

    def _put_modules_back(self) -> None:
        while self._restore:  # the latest first, since two of them may share a layer
            self._restore.popitem()[1]()


def observation_in(here: scope.Scope) -> Observation | None:
    """That of the enclosing trial, if it ends at its first gradient."""
    return here.trial.observation if isinstance(here.trial, Trial) else None


def only_looks(here: scope.Scope) -> bool:
    """Whether this is a trial whose numbers no loss depends on, and that ranks may run alone."""
    return isinstance(here.trial, Trial) and not (here.trial.observation or here.trial.in_full)


def _draws() -> bytes:
    return b"".join(map(generators.state_bytes, generators.in_use()))


def trial(seed: int | None = 0, **changes: Any) -> contextlib.AbstractContextManager[None]:
    """A trial run in the present scope with these changes, apart from any enclosing gradient."""
    changes = {"tape": None, "microbatch": None} | changes
    return Trial(seed).running(scope.current()._replace(**changes))


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For pxmap's own work on every weight, which a trial would slow down several times."""
    with contextlib.ExitStack() as stack:
        for framework in backends.loaded():
            stack.enter_context(framework.trials.unwatched())
        yield


def _guarded(x: Array) -> Array:
    framework = backends.framework_of(x)
    return framework.trials.guarded(x) if framework else x.copy()


def snapshot(value: T, duplicate: Callable[[Array], Array] = _guarded) -> T:
    """A copy that a trial may change. It reaches into objects, such as a cache of keys."""
    with unwatched():
        return tree.map(functools.partial(_copied, duplicate, {}), value)


def _copied(duplicate: Callable[[Array], Array], seen: dict[int, Any], x: Any) -> Any:
    if isinstance(x, Sharded):
        return Sharded(duplicate(x.local), x._layout)
    if backends.is_array(x):
        return duplicate(x)
    if callable(x) or not hasattr(x, "__dict__") or generators.is_generator(type(x)):
        return x
    if id(x) not in seen:
        try:
            seen[id(x)] = other = copy.copy(x)
        except TypeError:  # such as an open file
            return x
        if other is not x:
            vars(other).update(tree.map(functools.partial(_copied, duplicate, seen), vars(x)))
    return seen[id(x)]


def substituted(value: T, arrays: dict[int, Array], depth: int = 3) -> T:
    """A tree with other arrays in place of those with these ids, also inside its functions."""

    def leaf(x: Any) -> Any:
        if isinstance(x, functools.partial) and depth:
            fn, args, keywords = substituted((x.func, x.args, x.keywords), arrays, depth - 1)
            return functools.partial(fn, *args, **keywords)
        if type(x) is types.FunctionType and depth:
            cells = list(x.__closure__ or ())
            for n, held in captures.cell_values(x).items():
                cells[n] = types.CellType(substituted(held, arrays, depth - 1))
            defaults = substituted(x.__defaults__, arrays, depth - 1)
            other = types.FunctionType(
                x.__code__, x.__globals__, x.__name__, defaults, tuple(cells)
            )
            other.__kwdefaults__ = x.__kwdefaults__
            vars(other).update(vars(x))
            return other
        return arrays.get(id(x), x)

    leaves, treedef = tree.flatten(value)
    new = list(map(leaf, leaves))
    return value if all(map(operator.is_, new, leaves)) else cast(T, treedef.unflatten(new))


def share_outcome(group: Group, operation: str, outcome: T) -> list[T]:
    """Every rank's outcome of a trial, even one that failed on some ranks only."""
    try:
        return group.handshake(operation, None, dict, outcome)
    except MismatchError:  # some ranks were still in a collective, which has now failed too
        return group.handshake(operation, None, dict, outcome)
