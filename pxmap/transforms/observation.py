"""What a trial run of a gradient leaves behind: figures that should add up over the rows."""

import collections
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.losses import Reading, Scalars
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.transforms import marks, results, weighing
from pxmap.transforms.marks import Mark, Mean, RowMean, Sum
from pxmap.tree import Path

_SAMPLES = 64  # of each gradient
# With more weights than this, a run of more rows than the real one does without a backward pass.
_SHORT_OF_MEMORY_BYTES = 2**28


class Observation:
    """Every figure is a weight times a value, so those of parts of the batch can be added.

    Args:
        rows: what all seeds are divided by, in every run of one check.
        seed: a further factor for the seeds, or None for no backward pass.
        oversized: the run has more rows than the real one.
    """

    def __init__(self, rows: int = 1, seed: float | None = 1, oversized: bool = False) -> None:
        self.rows, self.seed, self.oversized = rows, seed, oversized
        #: The step is refused if this run fails, so modules make their own checks, which say more.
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

    @property
    def counts(self) -> list[float]:
        """The total weight of each counted term of the loss."""
        return [self.values[key] for key in sorted(k for k in self.values if k[0] == "weight")]  # type: ignore[index, type-var]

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
        if any(map(_is_narrow, params.specs)):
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
        kinds = tuple(average.kind for average in averages)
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
    return spec.dtype != dtypes.wide(spec.dtype) or spec.device not in ("cpu", "mlx")


def _number(x: Any) -> float:
    return complex(backends.number(backends.detach(x))).real
