"""How much a part of the batch counts in a loss, and so how its backward pass is seeded.

The gradient of the whole batch is the sum of the parts' gradients, each times its share of what
the loss is a mean over. `px.Mean` and `px.Sum` say what that is. For a plain loss the framework's
graph shows the candidates, and the swap check finds out, once, which of them count items.
"""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.losses import Average, Reading, Scalars
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.transforms import marks
from pxmap.transforms.marks import Mark, Mean, RowMean, Sum, Weight
from pxmap.transforms.samples import Column, signs_of_padding
from pxmap.tree import Tree

Kinds: TypeAlias = tuple[str, ...]  # of a loss's averages

ROWS = "rows"
MARK_THE_MEAN = "Return px.Mean(loss, count), with the number of items that it is a mean over."
DIVIDED = (
    "the loss is divided by a number that is computed from the batch, such as a count of tokens, "
    f"so it is not a mean over rows. {MARK_THE_MEAN} For mlx-lm, that is "
    "px.Mean(*default_loss(...))."
)
_HIDDEN = (
    "the loss is not a mean over rows, and torch.compile hides what it is a mean over. "
    f"{MARK_THE_MEAN} Or compile the model, and compute the loss outside."
)
#: Counts that depend on the data. The others come from shapes, and usually follow the rows.
FROM_DATA = ("labels", "divisor", "factor", "compiled")
_NO_RECORDING = contextlib.nullcontext()
_AUX_CHECKS = 3
# What torch's graph shows for a cross-entropy of no soft labels, which it fills with NaN.
_MEAN_OF_NOTHING = frozenset({"FillBackward2"})


_kind = operator.attrgetter("kind")
_apart_of, _density_of = operator.attrgetter("apart"), operator.attrgetter("density")


class Restart(BaseException):
    """The parts were weighed on an assumption that has turned out false. Weigh them again."""


class Rule(NamedTuple):
    """How to weigh one form of plain loss. The numbers are positions among its averages."""

    #: The average whose count weighs the whole loss. With None the rows do.
    by: int | None = None
    #: Averages that become terms of their own, each with its count.
    apart: tuple[int, ...] = ()
    #: Averages that are weighed by the rows, which is right while their counts follow the rows.
    even: tuple[int, ...] = ()


class Note(NamedTuple):
    """What the ranks tell each other about a part, so that all of them can review its weight."""

    rows: int
    #: What the loss was weighed by: ROWS, "marks", or the kind of an average.
    unit: str
    #: Its count for each row, where the host knows that.
    density: float | None = None
    #: The same for each average of `Rule.even`.
    even: tuple[float, ...] = ()
    #: The loss has a form that has not been checked.
    new: bool = False
    #: The values in aux for which the check found more than one way to add up.
    undecided: tuple[float, ...] = ()
    #: A hash of the row that each of `Weighing.masks` repeats.
    masks: int | None = None
    #: Signs of padding in the part's rows, while the loss is taken to be a mean over rows.
    padding: frozenset[Hashable] = frozenset()
    #: Why the part cannot be weighed.
    problem: str | None = None


@dataclasses.dataclass
class Weighing:
    """What is known about one gradient's loss and aux. All ranks know the same.

    It starts `due`, so the swap check runs, and fills in `rules` and the sets about aux. From then
    on each part calls `weigh`, and the ranks `review` all parts' notes together. A note that shows
    something new makes it `due` again, or changes a rule, and raises `Restart`.
    """

    where: str
    #: With False, the swap check is turned off or not possible.
    checked: bool = False
    #: The check is to run before the next evaluation.
    due: bool = True
    #: Rows interact inside groups, so the check holds only for these parts' row counts.
    only_for: set[str] | None = None
    rules: dict[Kinds, Rule] = dataclasses.field(default_factory=dict)
    #: During one experiment: the rules that its first runs used, and so all of them must.
    pinned: dict[Kinds, Rule] = dataclasses.field(default_factory=dict)
    #: The forms of the loss and of aux that have been checked, and all that this rank has met.
    forms: set[Hashable] = dataclasses.field(default_factory=set)
    seen: set[Hashable] = dataclasses.field(default_factory=set)
    #: The form of the loss changes with the number of rows, so its graph says nothing.
    by_rows: bool = False
    #: The kind of count that has weighed the loss, once it is known to differ from the rows.
    unit: str | None = None
    #: Counts that followed the rows in the check have since been seen not to.
    uneven: bool = False
    #: The plain terms beside the marks hold no rows, as a regulariser does not.
    constant: bool = False
    #: The backward pass is not linear in its seed, so no gradient may be rescaled afterwards.
    exact_seeds: bool = False
    #: A pipeline counts the loss's items in a pass of its own.
    counts_first: bool = False
    #: Scalars of aux, by name: means over the loss's items, and integers that add up.
    aux_by_count: set[str] = dataclasses.field(default_factory=set)
    aux_totals: set[str] = dataclasses.field(default_factory=set)
    #: Scalars of aux that may yet turn out to add up otherwise, and whether that is because they
    #: were the same for all rows. The others fitted both the rows and the count.
    aux_undecided: dict[str, bool] = dataclasses.field(default_factory=dict)
    aux_decided: set[str] = dataclasses.field(default_factory=set)
    #: How many more checks may be spent on those: when counts are uneven, and when they are not.
    aux_checks: list[int] = dataclasses.field(default_factory=lambda: [_AUX_CHECKS] * 2)
    #: The check has run on the present batch.
    fresh: bool = False
    #: The rule that was found with torch.compile turned off, and that form's kinds.
    eager: tuple[Kinds, Rule, bool] | None = None
    #: torch.compile has hidden the count, so pxmap lets no enclosing one reach the loss.
    hidden: bool = False
    #: The arrays of the batch that the loss's divisor is computed from, where it cannot be read.
    #: The rows are the right weight for as long as all rows of these are alike.
    masks: tuple[int, ...] = ()
    #: The signs of padding that batches have had so far. A count that cannot be read shows only
    #: in padded rows, so each new sign brings another check.
    padding: set[Hashable] = dataclasses.field(default_factory=set)
    #: How many more checks may find a gradient of 0, which says nothing, and be repeated.
    blank_checks: int = 8
    #: The whole batch has no item, so this once the parts are weighed by their rows.
    empty: bool = False
    #: Why the part has no row count, so that a plain loss cannot be weighed.
    uncounted: str | None = None
    #: What the latest review passed. Most steps bring the same again.
    reviewed: tuple[Sequence[Note], bool] | None = None

    @property
    def may_restart(self) -> bool:
        """Whether a `Restart` is to be expected, as while there is something left to learn."""
        return self.fresh or bool(self.aux_undecided and any(self.aux_checks))

    def recording(self, framework: Backend) -> AbstractContextManager[Scalars | None]:
        """The context of the forward pass, which may have to record the values of the terms."""
        needed = any(map(_apart_of, self.rules.values()))
        return framework.losses.recording() if needed else _NO_RECORDING

    def rule(self, kinds: Kinds) -> Rule:
        if self.by_rows or self.empty:
            return Rule()
        if (known := self.pinned.get(kinds, self.rules.get(kinds))) is not None:
            return known
        # Unchecked, trust only a count that is plainly one.
        found = [i for i, kind in enumerate(kinds) if kind in ("labels", "divisor")]
        return Rule(found[0] if found else 0 if kinds == ("size",) else None)

    def weigh(
        self, loss: Any, rows: int, scalars: Scalars | None
    ) -> tuple[Mark, Note, Reading | None]:
        """The loss as a mark."""
        if isinstance(loss, Mark):
            loss = self._folded(loss)
            counts = [marks.weight_of(term) for term in loss.terms if is_counted(term)]
            for term in filter(is_counted, loss.terms):
                # The host cannot leave out a term whose count is 0, but reading its graph keeps a
                # division by that count from making the gradient NaN.
                if marks.on_device(term.value) and marks.on_device(getattr(term, "weight", 0)):
                    backends.of(term.value).losses.read(term.value, False)
            return loss, Note(rows, "marks", _density(counts[0], rows) if counts else None), None
        if self.uncounted:
            raise no_row_count(self.where, self.uncounted)
        framework = backends.framework_of(loss)
        if self.by_rows or framework is None:
            return RowMean(loss, rows), Note(rows, ROWS), None
        reading = framework.losses.read(loss, rows > 1 or self.unit is not None)
        averages = reading.averages
        kinds = tuple(map(_kind, averages))
        if "compiled" in kinds:
            return *self._compiled(loss, rows, averages), reading
        weighed = (self.unit or scalars) and not self.empty
        if weighed and not kinds and reading.others == _MEAN_OF_NOTHING:
            loss = framework.zeros((), loss)
        if self.unit and not kinds and _is_zero(loss):
            # A branch for a part with no items, as in `if not mask.any(): return 0 * y.sum()`.
            return Mean(loss, 0), Note(rows, self.unit, 0), reading
        rule = self.rule(kinds)
        mark: Mark
        if rule.by is None:
            mark, unit, density = RowMean(loss, rows), ROWS, None
        else:
            mark, unit = Mean(loss, marks.read(averages[rule.by].count)), kinds[rule.by]
            density = _density(mark.weight, rows)
        if rule.apart and scalars:
            mark, unit = _apart(loss, rows, [averages[i] for i in rule.apart], scalars), "marks"
            density = _density(marks.weight_of(mark.terms[0]), rows)
        even = rule.even and tuple(
            backends.number(averages[i].count) / (rows or 1) for i in rule.even
        )
        new = (form := (kinds, reading.others)) not in self.forms and self._is_new(form)
        return mark, Note(rows, unit, density, even, new), reading

    def _is_new(self, form: Hashable) -> bool:
        """Note a form that is not among those checked. Returns whether it needs another check."""
        self.seen.add(form)
        return self.checked

    def report(self, loss: Mark, aux: Tree, note: Note) -> tuple[FlatTree, Note]:
        """The loss and aux, detached, with a mark on each leaf that is to be combined."""
        rows, (leaves, treedef) = note.rows, tree.flatten((loss, aux))
        leaves[0] = loss = _detached(loss, rows)
        if len(leaves) == 1:
            return FlatTree(leaves, treedef), note
        count = next((x.weight for x in loss.terms if type(x) is Mean), rows)
        scalars = []
        for i, name in list(enumerate(FlatTree(leaves, treedef).signature.names))[1:]:
            x = (
                _detached(leaves[i], rows)
                if isinstance(leaves[i], Mark)
                else backends.detach(leaves[i])
            )
            if is_float_scalar(x):
                x = Mean(x, count) if name in self.aux_by_count else RowMean(x, rows)
                scalars.append(name)
            leaves[i] = x
        if tuple(scalars) not in self.forms and self._is_new(tuple(scalars)):
            note = note._replace(new=True)
        return FlatTree(leaves, treedef), note

    def with_undecided(self, note: Note, report: FlatTree) -> Note:
        """Call it once the report has been computed. Values on a device are not waited for."""
        if not self.aux_undecided or not any(self.aux_checks):
            return note
        found = dict(zip(report.signature.names, report.leaves, strict=True))
        values = [getattr(found.get(name), "value", 0) for name in self.aux_undecided]
        return note._replace(
            undecided=tuple(0 if marks.on_device(x) else backends.number(x) for x in values)
        )

    def with_batch(self, note: Note, columns: Sequence[Column]) -> Note:
        """What the part's rows show, where a count that cannot be read may depend on them."""
        if self.checked and not self.unit and (note.unit != "marks" or self.aux_decided):
            signs = {(k, sign) for k, x in enumerate(columns) for sign in signs_of_padding(x)}
            note = note._replace(padding=frozenset(signs - self.padding))
        if not self.masks:
            return note
        rows = [columns[k].repeated_row() for k in self.masks if k < len(columns)]
        if None in rows:
            return note._replace(problem=DIVIDED)
        return note._replace(masks=xxhash.xxh3_64_intdigest(repr(rows).encode()))

    def _folded(self, loss: Mark) -> Mark:
        """Any weights that add up to 1 do for a regulariser, and one term is quicker than two."""
        terms = loss.terms
        if self.constant and len(terms) == 2 and set(map(type, terms)) == {Mean, RowMean}:
            counted = next(filter(is_counted, terms))
            return marks.holding(counted, terms[0].value + terms[1].value)
        return loss

    def _compiled(self, loss: Array, rows: int, averages: list[Average]) -> tuple[Mark, Note]:
        """A compiled function hides its graph, but saves its count for the backward pass."""
        kinds, rule, even = self.eager or ((), Rule(), True)
        kind = None if rule.by is None else kinds[rule.by]
        saved = [average.count for average in averages if average.kind == "compiled"]
        if kind in FROM_DATA and len(saved) == 1 and saved[0] is not None and not self.empty:
            mark = Mean(loss, marks.read(saved[0]))
            return mark, Note(rows, "compiled", _density(mark.weight, rows))
        problem = None
        if not even or kind == "divisor":
            problem = _HIDDEN
        return RowMean(loss, rows), Note(rows, ROWS, problem=problem)

    def review(self, notes: Sequence[Note], rescaled: bool) -> None:
        """Raise `Restart` unless every part was weighed rightly.

        `rescaled` says whether the gradient can still be corrected for uneven counts.
        """
        if (notes, rescaled) == self.reviewed and not self.fresh:
            return
        self.reviewed, given = None, (notes, rescaled)
        notes, retried, self.empty = [note for note in notes if note.rows], self.empty, False
        for note in notes:
            if note.problem == _HIDDEN and not self.hidden:
                self.hidden = True
                raise Restart
            if note.problem:
                raise UsageError(f"{self.where}: {note.problem}")
        if len({note.masks for note in notes}) > 1:
            raise UsageError(f"{self.where}: {DIVIDED}")
        if signs := set().union(*(note.padding for note in notes)):
            self.padding |= signs
            if not self.fresh:
                self.due, self.aux_decided = True, set()
                raise Restart
        if any(note.new for note in notes):
            self.due, self.forms = True, self.forms | self.seen
            raise Restart
        uneven = not is_even(notes)
        units = {note.unit for note in notes}
        if len(units) > 1 and any(note.unit == "marks" and note.density != 0 for note in notes):
            raise UsageError(
                f"{self.where}: the loss is a px.Mean or px.Sum for only some parts of the batch, "
                "or has other terms in some. Give it the same terms on all ranks and in all "
                "microbatches: one with no items is px.Mean(0 * y.sum(), 0)."
            )
        if len(units) > 1 and "marks" not in units:
            self._reconcile(notes, units)
        if not all(map(alike, zip(*(note.even for note in notes), strict=False))):
            self.uneven = True
            for kinds, rule in self.rules.items():
                self.rules[kinds] = rule._replace(apart=rule.apart or rule.even, even=())
            raise Restart
        if self.aux_undecided and not self.fresh:
            self._review_aux(notes, uneven)
        if uneven and not rescaled:
            self.unit = notes[0].unit
            raise Restart
        if not retried and "marks" not in units and all(note.density == 0 for note in notes):
            self.empty = True
            raise Restart
        self.reviewed = None if self.fresh or retried else given
        self.fresh = False

    def _review_aux(self, notes: Sequence[Note], uneven: bool) -> None:
        """Check again if this batch can tell what the last one could not."""
        columns = zip(*(note.undecided for note in notes), strict=False)
        for constant, values in zip(self.aux_undecided.values(), columns, strict=False):
            kind = int(constant and not uneven)
            if (constant or uneven) and self.aux_checks[kind] and not alike(values):
                self.aux_checks[kind] -= 1
                self.due = True
                raise Restart

    def _reconcile(self, notes: Sequence[Note], units: set[str]) -> None:
        """The loss took another branch on some parts, and their weights cannot be compared."""
        counted = sorted(units - {ROWS})
        if len(counted) == 1 and self.unit != counted[0]:
            self.unit = counted[0]  # so that a branch for no items is recognised
        elif all(alike([x.density or 0 for x in notes if x.unit == unit]) for unit in counted):
            self.by_rows = True
        else:
            raise UsageError(
                f"{self.where}: the loss is a mean over different things in different parts of the "
                f"batch, so the parts cannot be weighed. {MARK_THE_MEAN}"
            )
        raise Restart


def no_row_count(where: str, reason: str) -> UsageError:
    return UsageError(
        f"{where}: a plain mean is weighed by rows, but this px.local part has no row count. "
        f"Return px.Mean(value, count) or px.Sum(value), or else mend the part: {reason}"
    )


def is_even(notes: Sequence[Note]) -> bool:
    """Whether the parts' counts follow their rows, as far as the host knows them."""
    if len(set(map(_density_of, notes))) == 1:
        return True
    return alike([note.density for note in notes if note.rows and note.density is not None])


def is_float_scalar(x: Any) -> bool:
    if not backends.is_array(x):
        return isinstance(x, float)
    return not x.shape and dtypes.is_inexact(backends.of(x).dtype(x))


def _detached(mark: Mark, rows: int) -> Mark:
    terms: list[Mean | Sum] = []
    for term in mark.terms:
        value = backends.detach(term.value)
        terms.append(
            Sum(value)
            if isinstance(term, Sum)
            else type(term)(value, marks.weight_of(term, not rows))
        )
    return marks.joined(terms)


def _density(weight: Weight, rows: int) -> float | None:
    return weight / (rows or 1) if isinstance(weight, int | float) else None


def _is_zero(loss: Array) -> bool:
    return backends.number(backends.detach(loss)) == 0


def alike(values: Sequence[float]) -> bool:
    return all(math.isclose(x, values[0], rel_tol=1e-9) for x in values)


def _apart(loss: Array, rows: int, averages: list[Average], scalars: Scalars) -> Mark:
    terms: list[Mean | Sum] = []
    for average, found in zip(averages, scalars.terms(loss, averages), strict=True):
        if found:
            terms.append(Mean(found[0], marks.read(average.count)))
            loss = loss - found[0]
    return marks.joined([*terms, RowMean(loss, rows)])


def is_counted(term: Mean | Sum) -> bool:
    """Whether its total weight is known only once every part has run."""
    return type(term) is Mean


def seeds(
    terms: Sequence[Mean | Sum], rows: int, all_rows: int, totals: Sequence[Weight] | None = None
) -> tuple[list[Weight], Weight]:
    """Each term's seed in a part of `rows` rows, and the total weight that the seeds assume.

    A seed is the term's share of the whole loss, so that hooks and collectives in the backward
    pass see what they would on one device. `totals` has the total weight of each counted term.
    Without it there is at most one, and its count is taken to follow the rows; the caller then
    corrects the gradient by the assumed total over the real one.
    """
    found, assumed, known = [], 1, iter(totals or ())
    for term in terms:
        weight = marks.weight_of(term, placeholder=not rows)
        if isinstance(term, Sum):
            found.append(weight)
        elif not is_counted(term):
            found.append(rows / all_rows)
        elif totals is not None:
            found.append(marks.share(weight, next(known)))
        else:
            found.append((weight > 0) * (rows / all_rows))
            assumed = weight * all_rows / (rows or 1)
    return found, assumed
