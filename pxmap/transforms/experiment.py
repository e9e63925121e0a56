"""Whether a loss and its gradient add up over two sets of rows, A and B.

The quick test cuts: with dropout off, AB must equal A + B. That can fail for innocent reasons,
since runs of other shapes round differently and draw other random numbers. The swap test then
decides. AB + BA = AA + BB holds if rows do not interact, and its four runs have the same shapes
and draws, so it is exact even in bfloat16. It cannot see a total, or a row with a fixed role. But
those are gross, and the cut finds them with a wide tolerance.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pxmap.transforms.trials import Observation
from pxmap.transforms.weighing import FROM_DATA, Kinds, Rule, Weighing


class Run(Protocol):
    def __call__(
        self, rows: np.ndarray, *, seed: float | None = 1, draws: int = 0
    ) -> Observation | None:
        """A trial on these rows, summed over the ranks, or None if it raised on any of them.

        `seed` is as for `Observation`, and `draws` seeds the generators.
        """


class Tolerance(NamedTuple):
    """Shares of the summed magnitudes of all the runs that are compared."""

    value: float
    #: For a value that is small because its summands cancel: a share of 1.
    floor: float
    #: For one weight's gradient: a share of itself, and a share of the largest gradient.
    gradient: float
    largest: float


_EXACT = Tolerance(2e-6, 2e-7, 2e-5, 1e-6)
_SWAP = Tolerance(3e-6, 5e-7, 5e-5, 1e-6)
_SWAP_NARROW = Tolerance(6e-3, 4e-3, 1e-2, 1e-3)
# Another shape can tip a ReLU or a router the other way, which changes a gradient by far more
# than rounding does.
_CUT = Tolerance(5e-5, 2e-6, 0.1, 1e-2)
_CUT_NARROW = Tolerance(6e-3, 6e-3, 0.1, 4e-2)
_MOST_REDRAWS = 24
_OF_THE_LOSS = ("loss", "by count", "by rows")


class Side(NamedTuple):
    """The two sides of an equation: runs whose sums should be equal. `factor` scales the left."""

    left: Sequence[Observation]
    right: Sequence[Observation]
    factor: float = 1


class Experiment:
    """The trials on rows `a` and `b`. `whole` is AB, and `cut` and `swap` are the two tests.

    With `real`, A and B are parts as the step cuts them, whose weights need not add up.
    """

    def __init__(self, run: Run, a: np.ndarray, b: np.ndarray, real: bool = False) -> None:
        self.run, self.a, self.b, self.real = run, a, b, real
        self.whole = run(np.concatenate([a, b]))
        # If the cut holds although A had another seed, the backward pass is linear in it too.
        self.larger = self._reseeded(a, 16) if self.whole else None
        second = run(b) if self.larger else None
        self.cut = self._cut(self.whole, [self.larger, second])
        self.exact = bool(self.cut and self._finite and not _worst(self.cut, _EXACT))
        if self.cut and not self.exact:
            self.cut = self._cut(self.whole, [run(a), second])
        self._redrawn: list[Side | None] = []

    def _reseeded(self, rows: np.ndarray, seed: float) -> Observation | None:
        """A run with another seed, which is divided out of its gradient again."""
        if run := self.run(rows, seed=seed):
            run.gradients = {names: x / seed for names, x in run.gradients.items()}
        return run

    def _cut(self, whole: Observation | None, parts: list[Observation | None]) -> Side | None:
        found = list(filter(None, parts))
        if whole is None or len(found) < 2:
            return None
        weights = [x.values["weight", 0] for x in (whole, *found) if ("weight", 0) in x.values]
        alone = ("loss", 1) not in whole.values
        rescale = self.real and alone and len(weights) == 3 and weights[0]
        return Side([whole], found, sum(weights[1:]) / weights[0] if rescale else 1)

    @functools.cached_property
    def swap(self) -> Side | None:
        a, b, n = self.a, self.b, min(len(self.a), len(self.b))
        runs = [self.whole]
        for x, y in (b, a), (a, a), (b, b):
            if runs[-1]:
                runs.append(self.run(np.concatenate([x[:n], a[n:], y[:n], b[n:]])))
        found = list(filter(None, runs))
        # How many numbers are drawn may depend on the data. The rows then get other noise.
        ends = {frozenset(run.found("generators")) for run in found}
        return Side(found[:2], found[2:]) if len(found) == 4 and len(ends) == 1 else None

    @property
    def order(self) -> Side | None:
        """AB against BA, which shows a row with a fixed role."""
        return Side(self.swap.left[:1], self.swap.left[1:]) if self.swap and self.cut else None

    @functools.cached_property
    def repeat(self) -> Side | None:
        """AB once more, with a seed that rounds differently. It shows how much is only noise."""
        again = self._reseeded(np.concatenate([self.a, self.b]), 1.3)
        return Side([self.whole], [again]) if self.whole and again else None

    @property
    def blank(self) -> bool:
        """Whether the gradient is 0, as when all rewards of a first batch are equal."""
        gradients = self.whole.gradients.values() if self.whole else ()
        return bool(gradients) and not any(x.any() for x in gradients)

    @property
    def conclusive(self) -> bool:
        return bool(self.cut or self.swap)

    @functools.cached_property
    def facts(self) -> set[Hashable]:
        runs = [self.whole, *(self.cut.right if self.cut else ())]
        return set().union(*(run.facts for run in runs if run))

    def value(self, key: Hashable) -> list[float]:
        """In AB, A and B."""
        assert self.cut is not None
        return [run.values.get(key, 0) for run in (*self.cut.left, *self.cut.right)]

    def is_exact(self, key: Hashable) -> bool:
        return self._finite and not self._differs(self.cut, key, _EXACT)

    @property
    def _finite(self) -> bool:
        """Whether the cut can be judged. A variance of one row, for one, is NaN."""
        if self.cut is None:
            return False
        whole, *parts = (_not_finite(run) for run in (*self.cut.left, *self.cut.right))
        return bool(whole or not any(parts))

    def value_fault(self, key: tuple[Any, ...]) -> str | None:
        """How a value fails to add up, if it does."""
        if self.is_exact(key):
            return None
        for narrow in self._precisions():
            # Only of the loss's own scalars is it known whether they were rounded.
            rounded = narrow and ("rounded" in self.facts or key[0] not in _OF_THE_LOSS)
            fault = self._differs(self.swap, key, _SWAP_NARROW if rounded else _SWAP)
            noisy = "drew" in self.facts
            if not fault and not noisy:
                wide = _CUT_NARROW if narrow else _CUT
                fault = self._differs(self.cut, key, wide) or self._differs(self.order, key, wide)
            if not fault:
                return self._bias(key) if noisy else None
        return self._bias(key) if self._unrepeatable(key) else fault

    def gradient_fault(self) -> str | None:
        """Which weight's gradient fails to add up, and by how much, if any does."""
        if self.cut and self.exact:
            return None
        if self.cut and self.real and not self._finite and "narrow" not in self.facts:
            return "the loss or its gradient is finite for two parts together, but not for each"
        for narrow in self._precisions():
            fault = self._beyond_noise(self.swap, _SWAP_NARROW if narrow else _SWAP)
            for side in () if "drew" in self.facts else (self.cut, self.order):
                fault = fault or self._beyond_noise(side, _CUT_NARROW if narrow else _CUT)
            if not fault:
                return None
        return None if self._unrepeatable(("loss", 0)) else fault

    def _beyond_noise(self, side: Side | None, tolerance: Tolerance) -> str | None:
        return _worst(side, tolerance, self.repeat) if side and _worst(side, tolerance) else None

    def _precisions(self) -> Iterator[bool]:
        """Whether to allow for narrow types. If none is known of, look again before refusing."""
        yield "narrow" in self.facts
        coarse = Tolerance(0, 0, 0, 5e-5)
        if "narrow" not in self.facts and self.repeat and _worst(self.repeat, coarse):
            yield True

    def _unrepeatable(self, key: Hashable) -> bool:
        """Whether there is noise that no seed controls, such as an unseeded generator's."""
        return bool(self._differs(self.repeat, key, _SWAP))

    def _differs(self, side: Side | None, key: Hashable, tolerance: Tolerance) -> str | None:
        if side is None:
            return None
        left, right = ([run.values.get(key, 0) for run in runs] for runs in side[:2])
        left = [x * side.factor for x in left]
        weight = sum(run.weights.get(key, 0) for run in side.right)
        allowed = tolerance.value * sum(map(abs, left + right))
        allowed += tolerance.floor * weight * self._summand_size
        if not abs(sum(left) - sum(right)) > allowed:  # NaN says nothing
            return None
        return _described(len(left) == len(right), left, right, weight)

    @functools.cached_property
    def _summand_size(self) -> float:
        """A loss that cancels to 0 still has a gradient of the size of its summands."""
        assert self.whole is not None
        peak = max([_peak(x) for x in self.whole.gradients.values()], default=0)
        return max(1, peak / (self.whole.values.get("seed") or 1))

    def _bias(self, key: Hashable) -> str | None:
        """With random numbers, AB equals A + B only on average. Draw until that is clear."""
        gaps, sizes, fault = [], [], None
        for n in range(_MOST_REDRAWS):
            if (side := self._redraw(n)) is None:
                return None
            whole, *parts = (run.values.get(key, 0) for run in (*side.left, *side.right))
            gaps.append(whole * side.factor - sum(parts))
            sizes.append(max(abs(whole * side.factor), sum(map(abs, parts))))
            fault = self._differs(side, key, _CUT_NARROW) or fault
            if not abs(sum(gaps)) > 0.03 * math.sqrt(n + 1) * sum(sizes):
                return None
        clear = abs(statistics.fmean(gaps)) > 6 * statistics.stdev(gaps) / math.sqrt(len(gaps))
        return fault if clear else None

    def _redraw(self, n: int) -> Side | None:
        if n == len(self._redrawn):
            rows = np.concatenate([self.a, self.b]), self.a, self.b
            runs = [self.run(x, seed=None, draws=3 * n + i) for i, x in enumerate(rows) if n]
            self._redrawn.append(self._cut(runs[0], runs[1:]) if n else self.cut)
        return self._redrawn[n]

    def is_linear(self) -> bool:
        """Whether a larger seed gives a gradient that is as much larger."""
        if not self.cut or not self.larger or self.exact:
            return True
        coarse = "narrow" in self.facts or "rounded" in self.facts
        return not _worst(
            Side(self.cut.right[:1], [self.larger]), _SWAP_NARROW if coarse else _SWAP
        )

    def constant_part(self) -> str | None:
        """A weight whose gradient is not 0 when the seed is."""
        # A seed of exactly 0 would skip the backward pass.
        tiny = self.cut and self.run(self.a, seed=1e-20)
        for names, x in tiny.gradients.items() if self.cut and tiny else ():
            usual = self.cut.right[0].gradients[names]  # type: ignore[union-attr]
            excess = _norms(x, names) - 1e-6 * _norms(usual, names)
            if excess.max(initial=0) > 1e-12:
                return names[int(excess.argmax())][0]
        return None


def layout_fault(together: Observation, apart: Observation) -> str | None:
    """How a step that shares its rows differs between all rows on one rank and rows on several."""
    key, weights = ("loss", 0), [run.weights.get(("loss", 0), 0) for run in (together, apart)]
    if "drew" in together.facts or not all(weights):
        return None
    tolerance = _CUT_NARROW if "narrow" in together.facts else _CUT
    means = [run.values[key] / w for run, w in zip((together, apart), weights, strict=True)]
    if ("loss", 1) in together.values or not together.facts & {("plain", 0), ("counted", 0)}:
        return None  # several terms, or a px.Sum, whose weights the user has given
    if abs(means[0] - means[1]) > tolerance.value * sum(map(abs, means)) + 4 * tolerance.floor:
        return f"the loss is {means[0]:.6g} on one rank, but {means[1]:.6g} on several"
    return _worst(Side([together], [apart], weights[1] / weights[0]), tolerance)


def _described(swapped: bool, left: list[float], right: list[float], weight: float) -> str:
    a, b = (sum(x) / (weight or 1) for x in (left, right))
    digits = next(n for n in range(4, 18) if f"{a:.{n}g}" != f"{b:.{n}g}")
    if swapped:
        return f"changes from {a:.{digits}g} to {b:.{digits}g} when the same rows are regrouped"
    return f"is {a:.{digits}g} for some rows together, but {b:.{digits}g} from their two halves"


def _not_finite(run: Observation) -> bool:
    figures: list[Any] = [run.values.get(("loss", 0), 0), *run.gradients.values()]
    return not all(np.isfinite(x).all() for x in figures)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


def _peak(x: np.ndarray) -> float:
    return float(np.abs(_finite(x)).max(initial=0))


def _norms(samples: np.ndarray, names: Sequence[tuple[str, int]]) -> np.ndarray:
    """The root mean square of each weight's samples."""
    lengths = np.array([length for _, length in names])
    owners = np.repeat(np.arange(len(names)), lengths)
    squares = np.bincount(owners, np.square(_finite(samples)), len(names))
    return np.sqrt(squares / np.maximum(lengths, 1))


@np.errstate(all="ignore")
def _worst(side: Side, tolerance: Tolerance, noise: Side | None = None) -> str | None:
    runs = [*side.left, *side.right]
    signs = [side.factor] * len(side.left) + [-1] * len(side.right)
    found = []
    for names in set.intersection(*(set(run.gradients) for run in runs)):
        terms = [sign * run.gradients[names] for sign, run in zip(signs, runs, strict=True)]
        gap, size = _norms(np.sum(terms, 0), names), np.sum([_norms(x, names) for x in terms], 0)
        first, again = (
            (x.gradients[names] for x in (*noise.left, *noise.right)) if noise else (0, 0)
        )
        found.append((names, gap, size, 4 * _norms(first - again + 0 * terms[0], names)))
    largest = max([size.max() for _, _, size, _ in found], default=0)
    faults = [
        (gap[k] / size[k], names[k][0])
        for names, gap, size, jitter in found
        for k in np.flatnonzero(
            gap > tolerance.gradient * size + tolerance.largest * largest + jitter
        )
    ]
    if not faults:
        return None
    share, name = max(faults)
    return f"the gradient of {name} is off by {2 * share:.2%} when it is put together from parts"


_LOSS = (
    "So the parts of the batch would not give the whole batch's gradient. For a mean over tokens "
    "or other items return px.Mean(loss, count), and for a total px.Sum(loss); add any other term "
    "outside the mark. If rows interact in runs of n, such as pairs, pass group_size=n to the "
    "transform. If they interact across the batch, as in a contrastive or balance loss or a batch "
    "norm outside px.functional, share them with px.all_gather or px.pmean. If each part is meant "
    "to see only its own rows, pass check=False to px.value_and_grad."
)
_AUX = (
    "An unmarked scalar in aux is averaged. Return a total or a count as px.Sum, another kind of "
    "mean as px.Mean(value, count), and per-row values for anything else, such as a maximum."
)


def _keys(experiment: Experiment, kind: str) -> list[Any]:
    runs = [experiment.whole, *(experiment.cut.right if experiment.cut else ())]
    keys = {key for run in runs if run for key in run.values if key[0] == kind}  # type: ignore[index]
    return sorted(keys)


def _close(a: float, b: float, tolerance: float = 1e-5) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


def _per_row(experiment: Experiment, key: Hashable) -> list[float]:
    pairs = zip(experiment.value(key), experiment.value("rows"), strict=True)
    return [x / (rows or 1) for x, rows in pairs]


def _steady(values: list[float], tolerance: float = 1e-5) -> bool:
    return all(_close(x, values[0], tolerance) for x in values)


def _counts_items(experiment: Experiment, kinds: Kinds, i: int) -> bool:
    whole, *parts = counts = experiment.value(("count", kinds, i))
    if kinds[i] == "factor" and not whole:  # a term that is switched off
        return False
    if "drew" in experiment.facts:  # as when the loss masks tokens at random
        return not whole or not _steady(counts)
    # A part whose term is 0 may have had no item, and a count that was clamped to 1.
    terms = experiment.value(("by rows", kinds, i))[1:]
    unclamped = sum(itertools.compress(parts, terms)) if not _steady(counts) else math.nan
    return any(_close(whole, x, 1e-2) for x in (sum(parts), unclamped))  # bfloat16 rounds counts


def learn_rule(experiment: Experiment, weighing: Weighing, on_device: bool) -> bool:
    """Find out which of the loss's averages count items. Returns whether the weights change."""
    assert experiment.cut is not None
    runs = [*experiment.cut.left, *experiment.cut.right]
    all_kinds = set().union(*(run.found("form") for run in runs))
    if not all_kinds:  # the user has marked the loss, or the framework does not show its graph
        plain = [key for key in _keys(experiment, "loss") if ("plain", key[1]) in experiment.facts]
        values = [_per_row(experiment, key) for key in plain]
        # A term that is 0 may only be switched off for now.
        weighing.constant = bool(values) and all(x[0] and _steady(x, 1e-7) for x in values)
        return False
    if len(all_kinds) > 1 and "no average" not in experiment.facts:
        all_kinds.discard(())
    if len(all_kinds) > 1:
        weighing.by_rows = True
        return True
    [kinds] = all_kinds
    old = weighing.rule(kinds)
    counts = [i for i in range(len(kinds)) if _counts_items(experiment, kinds, i)]
    even = all(_steady(_per_row(experiment, ("count", kinds, i)), 1e-9) for i in counts)
    weighing.uneven |= not even
    rest = _per_row(experiment, ("form", kinds))
    scale = max(map(abs, rest))
    for i in counts:
        terms = _per_row(experiment, ("by rows", kinds, i))
        rest = [x - y for x, y in zip(rest, terms, strict=True)]
        scale = max(scale, *map(abs, terms))
    rounding = 1e-2 if "rounded" in experiment.facts else 1e-6
    holds_rows = max(rest) - min(rest) > rounding * scale
    unread = on_device and any(kinds[i] in FROM_DATA for i in counts)
    if len(counts) == 1 and not holds_rows:
        rule = Rule(counts[0])
    elif not weighing.uneven and not unread:
        rule = Rule(even=tuple(counts))
    else:
        rule = Rule(apart=tuple(counts))
    weighing.rules[kinds], weighing.eager = rule, (kinds, rule, not weighing.uneven)
    unit = weighing.unit
    if rule.by is not None and (kinds[rule.by] in FROM_DATA or not even):
        weighing.unit = kinds[rule.by]
    # Counts that follow the rows give the same weights under any rule.
    same = rule == old or (even and not old.apart and old.by in (None, *counts))
    if same and (unit == weighing.unit or weighing.unit != "number"):
        weighing.pinned = {kinds: old}
        return False
    return True


def is_total(experiment: Experiment) -> bool:
    """Whether the loss of A and B together is the sum of their losses."""
    if experiment.cut is None or _keys(experiment, "weight"):
        return False
    whole, *parts = _per_row(experiment, ("loss", 0))
    return bool(whole) and _close(whole, sum(parts), 1e-3) and not _steady([whole, *parts], 1e-2)


def loss_fault(experiment: Experiment, weighing: Weighing) -> str | None:
    """Why the loss cannot be put together from parts of the batch, if it cannot."""
    subjects = dict.fromkeys(_keys(experiment, "loss"), "the loss")
    if not experiment.real:
        subjects |= dict.fromkeys(_keys(experiment, "weight"), "the count that weighs the loss")
    for _, kinds, i in _keys(experiment, "by rows") if experiment.cut else ():
        counts = _counts_items(experiment, kinds, i)
        if len(kinds) > 1 and (counts or ("in product", kinds, i) not in experiment.facts):
            subjects["by count" if counts else "by rows", kinds, i] = "a term of the loss"
    for key, subject in subjects.items():
        if fault := experiment.value_fault(key):
            return f"{subject} {fault}. {_LOSS}"
    if fault := experiment.gradient_fault():
        return f"{fault}. {_LOSS}"
    if not experiment.is_linear():
        weighing.exact_seeds = True
        if name := experiment.constant_part():
            return (
                f"the backward pass adds to the gradient of {name} whatever the loss's share is, "
                "so every part of the batch would add that again. Add such a penalty to the loss."
            )
    return None


def aux_fault(experiment: Experiment, weighing: Weighing) -> str | None:
    """Learn how the unmarked scalars of aux add up, or say why one does not."""
    weighing.aux_undecided = {}
    for _, name in _keys(experiment, "aux by rows"):
        rows, count = ("aux by rows", name), ("aux by count", name)
        fits = [key for key in (count, rows) if experiment.is_exact(key)]
        fits = fits or [key for key in (count, rows) if not experiment.value_fault(key)]
        if not fits:
            return f"{_aux_name(name)} {experiment.value_fault(rows)}. {_AUX}"
        counted = bool(_keys(experiment, "weight"))
        constant = bool(experiment.cut) and _steady(_per_row(experiment, rows), 1e-7)
        if not constant and (len(fits) == 1 or not counted):
            weighing.aux_decided.add(name)
        elif name in weighing.aux_decided:
            continue
        else:
            weighing.aux_undecided[name] = constant
        weighing.aux_by_count.discard(name)
        if fits[0] == count and counted:  # beside a token mean, most figures are over tokens too
            weighing.aux_by_count.add(name)
    for key in _keys(experiment, "integer") if experiment.cut else ():
        whole, *parts = experiment.value(key)
        if _steady([whole, *parts]) and (whole or ("Python's", key[1]) in experiment.facts):
            continue
        if ("Python's", key[1]) in experiment.facts:
            return f"{_aux_name(key[1])} is an int that depends on the rows. {_AUX}"
        if not experiment.value_fault(key):
            weighing.aux_totals.add(key[1])
    return None


def _aux_name(name: str) -> str:
    return "aux" + name.removeprefix("[1]")
