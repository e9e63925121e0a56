"""The swap check: once for each gradient, test that the batch may be cut where the step cuts it.

pxmap takes the whole batch's gradient to be the weighted sum of the parts'. When a step first
reaches a gradient, it waits there while trial runs of the step test that on a few rows
and show how to weigh the loss (`experiment.py`). No trial gets past the gradient, so
none updates a weight. Then the step goes on, or every rank raises the same error.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, captures
from pxmap.errors import PxmapError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group, Watcher, group_of, watched
from pxmap.mesh.layout import Part
from pxmap.mesh.mesh import Mesh
from pxmap.transforms import marks, samples, trials
from pxmap.transforms.experiment import (
    Experiment,
    aux_fault,
    is_total,
    layout_fault,
    learn_rule,
    loss_fault,
)
from pxmap.transforms.microbatches import Leave
from pxmap.transforms.samples import Column, Sample
from pxmap.transforms.trials import Observation
from pxmap.transforms.weighing import DIVIDED, Kinds, Rule, Weighing

T = TypeVar("T")
#: Takes the gradient once more, with other arrays in place of those that have these ids.
Again: TypeAlias = Callable[[dict[int, Array]], None]

_OPERATION = "the swap check"
# The results of these do not depend on how the rows are dealt to the ranks. The others' do.
_SHARING = {"psum", "pmean", "pmax", "pmin", "all_gather"}
_COLLECTIVES = _SHARING | {"psum_scatter", "all_to_all", "ppermute", "broadcast", "send", "recv"}
# How many of each are remembered: sizes of parts, values of switches, and steps.
_MOST_SIZES, _MOST_FLAGS, _MOST_STEPS = 64, 8, 256
# How far to look into what a step refers to, to recognise it when it is wrapped anew.
_DEEPEST, _MOST_ITEMS = 6, 8


class Refusal(UsageError):
    """A check's verdict, which an enclosing trial must not take for a crash."""


class Cut(NamedTuple):
    """One transform's cutting of the batch."""

    transform: Any
    #: The arrays whose rows this rank can see.
    batch: Callable[[], list[Column]]
    #: The row counts of each rank's parts, and which rank this is.
    sizes: Sequence[Sequence[int]]
    position: int
    #: Whether this rank sees the other ranks' rows too.
    sees_all: bool
    #: Runs the step on these arrays as one part, or with no rows in the scope on a placeholder.
    run: Callable[[Sequence[Array]], Any]
    #: The scope in which `run` starts, and how many gradients the call had finished by then.
    scope: scope.Scope
    gradients: int = 0
    #: What stands for the parts' sizes on all ranks alike, where `sizes` does not.
    shape: Hashable = None
    #: Whether `Call.columns` holds each part's rows, so that every step can look at its masks.
    guards_masks: bool = True


def check(checks: "Checks", weighing: Weighing, again: Again, args: Sequence[Any]) -> None:
    """Check the gradient that the step has reached, if its check is due for these sizes."""
    if scope.current().trial is None:
        fresh = [cut for cut in checks.cuts if cut.gradients == len(checks.gradients)]
        if fresh:
            check_cuts(weighing, fresh[::-1])
        elif weighing.due:
            with left_out_of_stats():
                _LaterCheck(checks.cuts[-1], weighing, again, args).run()
            weighing.due = False


def check_cuts(weighing: Weighing, cuts: Sequence[Cut]) -> None:
    """Check these cuts, the innermost first: the others' trials depend on what it learns."""
    sizes = repr([cut.shape or cut.sizes for cut in cuts])
    if not weighing.due and (weighing.only_for is None or sizes in weighing.only_for):
        return
    try:
        with left_out_of_stats():
            checks = [_Check(cut, weighing, learns=cut is cuts[0]) for cut in cuts]
            depends_on_sizes = [each.run() for each in checks]
    except Refusal:
        weighing.padding = set()  # a later batch with the same signs must be refused too
        raise
    finally:
        weighing.pinned = {}
    weighing.due, weighing.checked, weighing.fresh = False, True, True
    weighing.forms |= weighing.seen
    if checks[0].blank and weighing.blank_checks:  # a gradient of 0 proves nothing
        weighing.due, weighing.blank_checks = True, weighing.blank_checks - 1
    if any(depends_on_sizes):  # then other sizes need a check of their own
        if weighing.only_for is None or len(weighing.only_for) >= _MOST_SIZES:
            weighing.only_for = set()
        weighing.only_for.add(sizes)


@contextlib.contextmanager
def left_out_of_stats() -> Iterator[None]:
    """`mesh.stats()` is for what steps cost, so it leaves the check out."""
    mesh = scope.current().mesh
    groups = mesh._groups if mesh else {}
    before = {key: copy.deepcopy(group.counters) for key, group in groups.items()}
    try:
        yield
    finally:
        for key, group in groups.items():
            group.counters.clear()
            group.counters.update(before.get(key, {}))


class _Ranks(Watcher):
    """The ranks that a trial communicates with. They must all take the same course."""

    def __init__(self, inside: scope.Scope) -> None:
        known = [group_of(inside.mesh, inside.roles.data)]
        known += [group_of(inside.mesh, inside.roles.same_rows)] if inside.roles.same_rows else []
        self.groups = {(group.name, group.size): group for group in known}
        self.data_axes = set(inside.roles.data)
        #: The names of the collectives that the latest trial called along a data axis.
        self.collectives: set[str] = set()

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        if operation not in ("send", "recv"):  # which only two of the group make
            self.groups.setdefault((group.name, group.size), group)
        data_axes = self.data_axes.union(scope.current().roles.data)
        if operation in _COLLECTIVES and not data_axes.isdisjoint(group.axes):
            self.collectives.add(operation)
        return call()

    def total(self, observation: Observation | None) -> Observation | None:
        for _, group in sorted(self.groups.items()):
            figures: Any = observation and observation.figures()
            shared = trials.share_outcome(group, _OPERATION, figures)
            observation = None if None in shared else Observation.total(shared)
        return observation

    def any(self, flag: bool) -> bool:
        for _, group in sorted(self.groups.items()):
            flag = any(group.handshake(_OPERATION, None, dict, flag))
        return flag


def observe(
    inside: scope.Scope,
    run: Callable[[], Any],
    observation: Observation,
    draws: int | None,
    snapshots: dict[Any, Callable[[], None]] | None = None,
) -> Observation | None:
    """A trial of `run` up to its gradient, or None if it takes none."""
    trial = trials.Trial(draws, draws is not None, observation, snapshots)
    try:
        with trial.running(inside):
            run()
    except Leave:
        if trial.drew:
            observation.facts |= {"drew", ("generators", trial.drew)}
        if trial.asked_for_layout:
            observation.facts.add("layout")
        return observation
    return None


class _Check:
    """The swap check of one cut. If it `learns`, it also finds out how to weigh the loss."""

    def __init__(self, cut: Cut, weighing: Weighing, learns: bool) -> None:
        self.cut, self.weighing, self.learns = cut, weighing, learns
        self.ranks, self.batch = _Ranks(cut.scope), cut.batch()
        self.group_size: int = cut.transform.group_size or 1
        self.own_rows = max(cut.sizes[cut.position])
        self.snapshots: dict[Any, Callable[[], None]] = {}
        self.blank = False
        self.error: Exception | None = None

    def run(self) -> bool:
        """Raise if the step cannot be cut. Returns whether that depends on where the cuts fall."""
        cut = self.cut
        sizes, index = (cut.sizes, cut.position) if cut.sees_all else ([cut.sizes[cut.position]], 0)
        parts, visible = samples.parts(sizes, index), sum(map(sum, sizes))
        sample = samples.contrasting(self.batch, visible, self.own_rows, self.group_size)
        experiment = self._experiment(sample)
        if not experiment.conclusive:  # the step may need its rows in order
            sample = samples.halves(max((a for a, _ in parts), key=len), self.group_size)
            experiment = self._experiment(sample)
        if not experiment.conclusive:
            if self.error and not isinstance(self.error, PxmapError):  # the step will raise that
                warnings.warn(
                    f"{cut.transform.where} could not check that the loss is a mean over rows, "
                    f"because it raises {self.error!r} on some of them. If it is one, pass "
                    "check=False to px.value_and_grad.",
                    stacklevel=2,
                )
            return False
        self.blank = experiment.blank
        if "collective" in experiment.facts:
            return self._check_layout(experiment, sample, parts)
        self._find_masks(experiment)
        fault = self._fault(experiment)
        if not fault and self._may_hide_a_count(experiment):
            # Its weight would show only between rows with unequal padding. A mask of all ones has
            # none until a later batch, so it is given some.
            sample, unequal = samples.extremes(self.batch, visible, self.group_size)
            padded = self.ranks.any(any(column.is_full_mask() for column in self.batch))
            if self.ranks.any(unequal) or padded:
                sample = sample._replace(padded=padded)
                fault = self._fault(self._experiment(sample))
        # Rows may interact only inside groups that the step's own cuts do not separate.
        for _, pair in parts if fault else ():
            experiment = self._experiment(pair._replace(padded=sample.padded), real=True)
            if not experiment.conclusive and isinstance(self.error, UsageError):
                raise Refusal(str(self.error))
            if found := self._fault(experiment) if experiment.conclusive else fault:
                raise Refusal(f"{cut.transform.where}: {found}")
        return bool(fault)

    def _check_layout(
        self, experiment: Experiment, sample: Sample, parts: list[tuple[range, Sample]]
    ) -> bool:
        """A step that shares its rows must give the same for all on one rank as for them apart."""
        if "layout" in experiment.facts or not self.cut.sees_all or len(parts) > 1:
            return False  # it has no meaning on one device, or no rank has all the rows

        def fault(columns: list[Column], count: int, own: np.ndarray) -> str | None:
            first = self.cut.position == 0
            together = self._trial(columns, count, False, np.arange(count if first else 0))
            apart = together and self._trial(columns, count, False, own)
            return layout_fault(together, apart) if together and apart else None

        halves = [experiment.a, experiment.b, *[experiment.a[:0]] * self.cut.position]
        if not fault(sample.of(self.batch), len(sample.rows), halves[self.cut.position]):
            return False
        if found := fault(self.batch, sum(map(sum, self.cut.sizes)), np.array(parts[0][0], int)):
            raise Refusal(
                f"{self.cut.transform.where}: {found}, although the step shares rows between them. "
                "Each rank's loss must be a mean over its rows, the whole batch's loss, a "
                "px.Mean(loss, count) or a px.Sum(loss). If it is meant to depend on the ranks, "
                "have it call px.axis_size or px.axis_index."
            )
        return True

    def _find_masks(self, experiment: Experiment) -> None:
        # Only AB counts: for one row a sum is no operation, and each row may have its own divisor.
        masks = experiment.whole.found("divisor") if experiment.whole else set()
        known = self.weighing.masks and not self.learns
        if not masks or known or "collective" in experiment.facts:
            return
        uneven = any(self.batch[k].repeated_row() is None for k in masks)
        if self.ranks.any(uneven) or not (self.learns and self.cut.guards_masks):
            raise Refusal(f"{self.cut.transform.where}: {DIVIDED}")
        self.weighing.masks = tuple(sorted(masks))

    def _may_hide_a_count(self, experiment: Experiment) -> bool:
        plain = ("plain", 0) in experiment.facts or bool(self.weighing.rules)
        return plain and not self.weighing.unit and not self.weighing.masks

    def _experiment(self, sample: Sample, real: bool = False) -> Experiment:
        columns, self.weighing.pinned = sample.of(self.batch), {}
        a, b = np.split(np.arange(len(sample.rows)), [sample.first])
        run = functools.partial(self._trial, columns, len(sample.rows), real)
        experiment = Experiment(run, a, b, real)
        if self.learns and experiment.cut:
            on_device = self.ranks.any(any(marks.on_device(x) for x, _ in columns))
            if learn_rule(experiment, self.weighing, on_device):
                return Experiment(run, a, b, real)
        return experiment

    def _fault(self, experiment: Experiment) -> str | None:
        if "collective" in experiment.facts or not experiment.conclusive:
            return None  # a step that shares its rows has dealt with them itself
        fault = loss_fault(experiment, self.weighing)
        return fault or aux_fault(experiment, self.weighing)

    def _trial(
        self,
        columns: list[Column],
        most: int,
        real: bool,
        rows: np.ndarray,
        *,
        seed: float | None = 1,
        draws: int = 0,
    ) -> Observation | None:
        inside = self.cut.scope
        own = len(rows), most, len(rows) > self.own_rows > 0
        shared = group_of(inside.mesh, inside.roles.data).handshake(_OPERATION, None, dict, own)
        counts, mosts, oversized = zip(*shared, strict=True)
        observation = Observation(sum(mosts) or 1, seed, any(oversized))
        observation.last_resort = real
        observation.batch = arrays = [column.pick(rows) for column in columns]
        checks = checks_in(inside)
        inside = inside._replace(
            rows=len(rows), counts=counts, checks=checks and checks.with_cuts(self.cut)
        )
        self.ranks.collectives, found = set(), None
        try:
            # A warning about rows that the user never put together would only confuse.
            with watched(self.ranks), warnings.catch_warnings(action="ignore"):
                found = observe(
                    inside, lambda: self.cut.run(arrays), observation, draws, self.snapshots
                )
        except Refusal:
            raise
        except Exception as error:
            self.error = self.error or error.with_traceback(None)
        if self.ranks.collectives:
            observation.facts.add("collective")
        if self.ranks.collectives - _SHARING:
            observation.facts.add("layout")
        return self.ranks.total(found)


class _LaterCheck(_Check):
    """A step cannot start again once it may have updated a weight, so only its loss is run.

    Other rows take the place of the batch's arrays in its arguments and its closure. What the step
    has computed from them stays as it is, which does no harm to the swap test.
    """

    def __init__(self, last: Cut, weighing: Weighing, again: Again, args: Sequence[Any]) -> None:
        here = scope.current()
        assert here.call is not None
        rows, found = here.rows or 0, {id(x): Column(x, dim) for x, dim in here.call.columns}
        compared = set(map(id, itertools.chain(*here.call.compared)))
        for x in tree.leaves(args[-1]) if len(args) > 1 else ():
            if backends.is_array(x) and x.shape[:1] == (rows,) and id(x) not in compared:
                found.setdefault(id(x), Column(x, 0))

        def run(arrays: Sequence[Array]) -> None:
            again(dict(zip(found, arrays, strict=True)) if rows else {})

        cut = Cut(last.transform, lambda: list(found.values()), [[rows]], 0, False, run, here)
        super().__init__(cut, weighing, learns=False)

    def run(self) -> bool:
        if self.ranks.any(0 < self.own_rows < 2 * self.group_size):
            return False
        fault = self._fault_under({})
        # Sizes cannot be varied, so which averages count items cannot be learnt. Any that does not
        # is a regulariser, which is right with any weight.
        for kinds in self.forms:
            counts = tuple(i for i, x in enumerate(kinds) if x in ("labels", "divisor", "size"))
            if len(counts) > 1:
                fault = fault and self._fault_under({kinds: Rule(apart=counts)})
                self.weighing.rules.setdefault(kinds, Rule(even=counts))
        if fault:
            raise Refusal(f"{self.cut.transform.where}: {fault}")
        return False

    def _fault_under(self, rules: dict[Kinds, Rule]) -> str | None:
        self.weighing.rules |= rules
        experiment = self._experiment(samples.halves(range(self.own_rows), self.group_size))
        self.forms = experiment.whole.found("form") if experiment.whole else set()
        if not is_total(experiment):  # other sizes may not fit what was computed before
            experiment.cut, experiment.exact = None, False
        self._find_masks(experiment)
        if "collective" in experiment.facts or not experiment.conclusive:
            return None
        return loss_fault(experiment, self.weighing)


@dataclasses.dataclass
class Record:
    """What the check has found about a step, kept so that it runs only once."""

    weighings: dict[Hashable, Weighing] = dataclasses.field(default_factory=dict)
    flags: set[Hashable] = dataclasses.field(default_factory=set)
    #: The gradients whose counts take a pass of their own.
    counted_first: set[Hashable] = dataclasses.field(default_factory=set)


class Checks:
    """The swap check's state in one call of the outermost transform that cuts the batch."""

    #: How each enclosing transform cuts it, the outermost first.
    cuts: tuple[Cut, ...] = ()
    #: Why only a `px.Mean` or a `px.Sum` can be weighed, where parts have no row count.
    uncounted: str | None = None

    def __init__(self, record: Record, args: Sequence[object], kwargs: dict[str, Any]) -> None:
        self.record = record
        #: An entry for each gradient that the call has finished. `with_cuts` shares the list.
        self.gradients: list[Weighing] = []
        # A switch among the arguments may choose another loss.
        self.flags = _switches((*args, *kwargs.values()))
        if len(record.flags) < _MOST_FLAGS:
            record.flags.add(self.flags)
        if self.flags not in record.flags:
            self.flags = ()

    def with_cuts(self, *cuts: Cut) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), cuts=cuts)
        return other

    def weighing(self, where: str, owner: Hashable) -> Weighing:
        """What is known about the gradient that the step has now reached."""
        if self.uncounted:
            return Weighing(where, due=False, by_rows=True, uncounted=self.uncounted)
        key, known = (owner, len(self.gradients), self.flags), self.record.weighings
        return known.get(key) or known.setdefault(key, Weighing(where))

    def count_first(self) -> None:
        self.record.counted_first.add((len(self.gradients), self.flags))

    @property
    def counts_first(self) -> bool:
        return (len(self.gradients), self.flags) in self.record.counted_first


def checks_in(here: scope.Scope) -> Checks | None:
    return here.checks if isinstance(here.checks, Checks) else None


def _switches(values: Iterable[Any]) -> tuple[Hashable, ...]:
    found: list[Hashable] = []
    for x in values:
        if type(x) in (bool, str):
            found.append(x)
        elif type(x) is float:  # the factor of a term, during a warm-up
            found.append(x != 0)
        elif type(x) is dict and type(next(iter(x.values()), None)) in (bool, str, float, int):
            found.append(_switches(x.values()))
    return tuple(found)


class Records(direct.Cache):
    """A transform's `Record`s, by mesh shape.

    A loop may wrap its function anew at each step, so transforms that look alike share theirs.
    """

    def of(self, transform: object, mesh: Mesh | None) -> Record:
        shape = tuple(mesh.shape.items()) if mesh else ()
        if shape not in self:
            self[shape] = _shared((_identity(transform, _DEEPEST), shape))
        return self[shape]

    def forget(self, mesh: Mesh | None) -> Record:
        """Ranks that have found different records start again together."""
        record = self[tuple(mesh.shape.items()) if mesh else ()] = Record()
        return record


def source_of(fn: Any) -> Hashable:
    """What names a function from step to step, although each step may make or wrap it anew."""
    while inner := getattr(fn, "__wrapped__", None) or getattr(fn, "func", None):
        fn = inner
    return getattr(fn, "__code__", None) or type(fn).__qualname__


@functools.lru_cache(_MOST_STEPS)
def _shared(identity: Hashable) -> Record:
    return Record()


def _identity(x: Any, depth: int) -> Hashable:
    """Equal for two functions of the same code that refer to the same things, arrays aside.

    When in doubt it is unequal, which only costs a check. It keeps nothing alive but code.
    """
    if x is None or x is ... or isinstance(x, int | str):
        return x
    if isinstance(x, float):  # a rate changes from step to step, but a factor of 0 hides a term
        return x != 0
    if backends.is_array(x) or isinstance(x, Part):
        return None
    inner: Any = None
    if type(x) is types.FunctionType:
        cells, names = captures.cell_values(x).values(), captures.global_values(x).values()
        own = str(x.__module__).partition(".")[0] != "pxmap"
        inner = [*cells, *(names if own else ()), x.__defaults__, x.__kwdefaults__]
        return (x.__code__, *(_identity(y, depth - 1) for y in inner)) if depth > 0 else _weak(x)
    if isinstance(x, functools.partial):
        inner = x.func, x.args, x.keywords
    elif isinstance(x, types.MethodType):
        inner = x.__func__, x.__self__
    elif options := getattr(type(x), "checked_options", None):  # one of pxmap's transforms
        inner = [getattr(x, name) for name in options]
        depth += 1
    elif type(x) in (tuple, list, dict):
        inner = list(x.values() if type(x) is dict else x)
        if not all(map(callable, inner)):  # data, such as the weights or a history of losses
            inner = inner[:_MOST_ITEMS]
    if inner is None:
        return _weak(x)
    return (type(x), *(_identity(y, depth - 1) for y in inner)) if depth > 0 else object()


def _weak(x: Any) -> Hashable:
    try:
        return id(x), _Alive(x)
    except TypeError:
        return object()


class _Alive(weakref.ref[Any]):
    """Equal to another while both refer to one live object. An id alone may pass to a new one."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alive) and self() is other() is not None
