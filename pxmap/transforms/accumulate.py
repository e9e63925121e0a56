"""`accumulate`: one microbatch at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pxmap import backends
from pxmap.backends import Array, dtypes, eager, generators
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Call, Scope
from pxmap.sharding.heterogeneous import on_device
from pxmap.transforms import lists, marks, results, state, swap_check, trials
from pxmap.transforms.base import Function, Splitter, Unstated, grouped
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.marks import Weight
from pxmap.transforms.microbatches import Leave, Microbatches, microbatches_in
from pxmap.transforms.pmap import DataParallel
from pxmap.transforms.samples import Column
from pxmap.transforms.state import Writes
from pxmap.transforms.step_plan import Arguments, check_in_axes
from pxmap.transforms.swap_check import Checks, Cut, checks_in
from pxmap.transforms.weighing import Restart
from pxmap.transport.base import even_bounds
from pxmap.tree import Tree

_MEAN = Unstated("mean")


@explains_jax
def accumulate(
    f: Function | None = None,
    steps: int | None = None,
    *,
    microbatch_size: int | None = None,
    in_axes: Tree = ...,
    out_axes: Tree = _MEAN,
    group_size: int | None = None,
) -> Function:
    """Run `f` on one microbatch at a time, holding only that microbatch's activations.

    If `f` takes a gradient with `px.value_and_grad`, the code before it runs per microbatch, and
    the rest of `f` runs once, with the whole batch's loss, aux and gradient. On torch its
    arguments then hold all the rows too; on MLX they are the last microbatch's, as is all that was
    computed before the gradient. With no gradient, the results are combined by `out_axes`.

    Args:
        f: the function. Without it, `accumulate` returns a decorator.
        steps: how many microbatches to cut each rank's rows into.
        microbatch_size: instead of `steps`, the most rows in one microbatch.
        in_axes: as for `pmap`.
        out_axes: as for `pmap`. By default float results are averaged, unless they are per-row.
        group_size: as for `pmap`.

    - Under `pmap` the gradient is still reduced once.
    - A step may take one gradient. For two, wrap each: `accumulate(value_and_grad(f), n)`.
    - A collective along a data axis is an error inside a microbatch. So are a change in place, and
      BatchNorm in training mode unless `sync_batchnorm=False`.
    - A loss with several different counts takes one more forward pass, to count them. So does one
      whose backward pass is not linear, as with a hook that clips.
    - Keep the rows of arrays in `aux` in dimension 0, and mark an integer there as a `px.Sum`.
    - Earlier microbatches leave `f` by a private `BaseException`, so do not catch that.

    >>> import numpy as np
    >>> float(accumulate(np.mean, steps=2)(np.array([10.0, 2.0, 0.0])))
    4.0
    """
    options = {"microbatch_size": microbatch_size, "in_axes": in_axes, "out_axes": out_axes}
    options["group_size"] = group_size
    if f is None:
        return functools.partial(accumulate, steps=steps, **options)
    if isinstance(f, DataParallel):  # moved inside, so that gradients are reduced only once
        inner = accumulate(f.fn, steps, **options)
        outer = f.around(inner)
        outer.fn = outer.adopt(inner)
        return outer
    return Accumulate(f, steps, microbatch_size, in_axes, out_axes, group_size)


def microbatch_sizes(
    rows: int, count: int, size: int | None, group_size: int | None = None
) -> list[int]:
    """`count` row counts. Empty microbatches come first, so that the last one is real.

    `size` counts groups.

    >>> microbatch_sizes(5, 3, None), microbatch_sizes(5, 3, 4), microbatch_sizes(6, 2, None, 2)
    ([2, 2, 1], [0, 4, 1], [4, 2])
    """
    bounds = grouped(
        lambda n: [*range(0, n, size), n] if size else even_bounds(n, count), rows, group_size
    )
    sizes = [stop - start for start, stop in itertools.pairwise(bounds) if stop > start]
    return [0] * (count - len(sizes)) + sizes


def counted(
    outer: Scope, operation: str, run: Callable[[], Any], *groups: Group
) -> tuple[list[Weight], int]:
    """The loss's counts and rows in a trial of `run`, over these groups and the data ranks."""
    swap_check.observe(outer, run, count := trials.Count(), None)
    for group in *groups, group_of(outer.mesh, outer.roles.data):
        totals = count.add_up(group, operation)
    return totals, count.all_rows


@dataclasses.dataclass
class _Microbatch:
    """The arguments of one run of the function, and where their rows came from."""

    arguments: Arguments
    run: range
    #: Each per-row list that the function got, and the whole one.
    lists: list[tuple[Any, Any]]
    columns: list[Column]
    writes: Writes | None
    written: bool = False

    def write_back(self) -> bool:
        """Give the whole batch the step's writes to these rows. Returns whether there were any."""
        for k in self.writes.found() if self.writes and self.run else ():
            self.written = True
            self.arguments.columns()[k].write(self.run.start, self.columns[k].values)
        return self.written

    def become_whole(self) -> None:
        """For the code after the gradient: these very tensors and lists hold all the rows.

        Only a torch tensor can change its shape, and the arguments must keep fitting each other.
        """
        wholes, arrays = self.arguments.columns(), [x for x in self.columns if not x.is_list()]
        if any(getattr(x, "requires_grad", True) for x, _ in arrays):
            return
        self.write_back()
        for (x, _), (whole, _) in zip(self.columns, wholes, strict=True):
            backends.of(x).rebind(x, whole)
        for own, whole in self.lists:
            if type(own) is list:
                own[:] = whole
        self.run = range(self.run.stop)
        self.writes = self.writes and Writes(x for x, _ in self.columns)


class Accumulate(Splitter):
    kind = "accumulate"
    checked_options = "fn", "in_axes", "group_size", "steps", "size"
    cuts_local = True

    def __init__(
        self,
        fn: Function,
        steps: int | None,
        size: int | None,
        in_axes: Tree,
        out_axes: Tree,
        group_size: int | None,
    ) -> None:
        super().__init__(fn, group_size)
        given = [x for x in (steps, size) if x is not None]
        if len(given) != 1 or not is_integer(given[0]) or given[0] < 1:
            raise UsageError(
                f"{self.where} needs one positive integer, either steps or microbatch_size, "
                f"but got steps={steps!r} and microbatch_size={size!r}"
            )
        check_in_axes(in_axes)
        results.check_out_axes(out_axes)
        self.steps, self.size, self.in_axes, self.out_axes = steps, size, in_axes, out_axes
        self.fn = self.adopt(fn)

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        arguments = self.read(args, kwargs)
        sizes = self._agree_on_sizes(outer, arguments)
        if not (checks := checks_in(outer)):
            checks = Checks(self.records.of(self, outer.mesh), args, kwargs)
            outer = outer._replace(checks=checks)
        due = None if outer.trial else self.history.is_due(args, kwargs)
        call = outer, checks, arguments, sizes, bool(due)
        result = arguments.run(checks, self._run_until_weighed, call, {})
        if due:
            self.history.passed(due)
        return result

    def _run_until_weighed(
        self,
        outer: Scope,
        checks: Checks,
        arguments: Arguments,
        sizes: list[list[int]],
        watched: bool,
    ) -> Any:
        """Run the microbatches, and start again whenever they were weighed wrongly."""
        if (enclosing := microbatches_in(outer)) and enclosing.open:
            return self._run(outer, arguments, sizes, enclosing, watched)
        # A resumed run must draw what the unbroken one did, whichever of them restarts.
        draws = generators.Snapshot()
        while True:
            microbatches = Microbatches(self.where, outer, sum(map(sum, sizes)) or 1)
            if checks.counts_first and not trials.observation_in(outer):
                microbatches.totals = self._count(outer, arguments, sizes)
            try:
                return self._run(outer, arguments, sizes, microbatches, watched)
            except Restart:
                if microbatches.must_count:
                    checks.count_first()
            draws.restore()
            if self.history.writes:
                raise UsageError(
                    f"{self.where}: the step changes its batch in place, but this loss needs it "
                    "to run twice on the same rows. Change a copy, as in x = x * 2."
                )

    def _count(self, outer: Scope, arguments: Arguments, sizes: list[list[int]]) -> list[Weight]:
        """The total weights of the loss's terms, from forward passes that leave no trace.

        Terms with different counts share one gradient, so none can be rescaled afterwards.
        """

        def run() -> None:
            here = scope.current()
            self._run(here, arguments, sizes, Microbatches(self.where, here))

        return counted(outer, self.kind, run)[0]

    def _run(
        self,
        outer: Scope,
        arguments: Arguments,
        sizes: list[list[int]],
        microbatches: Microbatches,
        watched: bool = False,
    ) -> Any:
        index = group_of(outer.mesh, outer.roles.data).index
        own, nested = sizes[index], microbatches is outer.microbatch
        microbatches.partial |= self.steps != 1
        outer_is_last, gradients_before = microbatches.last, microbatches.gradients
        call = outer.call or Call()
        inner = outer._replace(call=call, microbatch=microbatches)
        if sum(map(bool, itertools.chain(*sizes))) > 1 and (checks := checks_in(outer)):
            rehearse = functools.partial(self._rehearse, arguments)
            cut = Cut(
                self, arguments.columns, sizes, index, False, rehearse, outer, len(checks.gradients)
            )
            inner = inner._replace(checks=self.with_cut(checks, cut, sizes))
        watch = arguments.watch(self.fn, grads=True) if watched and len(own) > 1 else None
        tracks_writes = not outer.trial and (watched or self.history.writes)
        parts: list[tuple[Tree, int]] = []
        for n, (rows, start) in enumerate(zip(own, itertools.accumulate([0, *own]), strict=False)):
            run, last = range(start, start + rows), n == len(own) - 1
            part, columns = arguments.take(run, run, least=self.group_size or 1)
            kwargs = arguments.kwargs
            if outer.trial:
                part, kwargs = trials.snapshot((part, kwargs))
            inner = inner._replace(
                counts=tuple(each[n] for each in sizes), rows=rows, call=call.with_rows(columns)
            )
            microbatches.last = outer_is_last and last
            microbatches.started += 1
            writes = Writes(x for x, _ in columns) if tracks_writes else None
            here = _Microbatch(arguments, run, arguments.latest_lists, columns, writes)
            if microbatches.last and len(own) > 1:
                microbatches.at_close.append(here.become_whole)
            try:
                with scope.entered(inner):
                    result = self.fn(*part, **kwargs)
            except Leave:
                self._check_alike(not parts)
                if last:
                    raise  # it is a trial, or an enclosing accumulate has more microbatches
                self._check_state(watch if n < 2 else None, first=n == 0)
                continue
            finally:
                if here.write_back():
                    self.history.writes = True
            if microbatches.gradients > gradients_before:
                self._check_alike(not parts and not microbatches.open)
                return result
            self._check_state(watch if n < 2 else None, first=n == 0)
            parts.append((result, rows))
            FlatTree.of(result).evaluate()
        keep_marks = bool(outer.roles.data or outer.tape or nested)
        if not lists.joins(self.out_axes):
            return self._combine(parts, keep_marks)
        pulled = [lists.Pulled(x, self.out_axes, arguments.has_samples) for x, _ in parts]
        rest = self._combine([(x.rest, n) for x, n in zip(pulled, own, strict=True)], keep_marks)
        return pulled[0].restored(self.where, rest, [x.lists for x in pulled], own)

    def _check_state(self, watch: state.Watch | None, first: bool) -> None:
        """The next microbatch must find what this one found. A captured table may be built once."""
        known = set(watch.digests) if watch else set()
        for x in watch.changes() if watch else ():
            if x.passed or x.name in known or not first:
                raise UsageError(
                    f"{self.where}: the step changes {x.name} in place, so each microbatch would "
                    "see what the one before it left there. Change it after px.value_and_grad or "
                    "outside accumulate, from a result. A cache needs the whole batch at once."
                )

    def _rehearse(self, arguments: Arguments, arrays: Sequence[Array]) -> None:
        here = scope.current()
        microbatches = Microbatches(self.where, here._replace(microbatch=None))
        microbatches.partial = True
        with scope.entered(here._replace(microbatch=microbatches)):
            # The rows may be those of an enclosing transform, which has not moved them yet.
            self.rehearse(arguments, [on_device(here.mesh, x) for x in arrays])

    def _check_alike(self, alike: bool) -> None:
        if not alike:
            raise UsageError(
                f"{self.where}: the function must reach px.value_and_grad for every microbatch "
                "or for none, and must not catch BaseException around it."
            )

    def _agree_on_sizes(self, outer: Scope, arguments: Arguments) -> list[list[int]]:
        """The rows in each microbatch, for each rank along the data axes."""
        counts = {n for n in (arguments.plan.whole, arguments.plan.local) if n is not None}
        if len(counts) != 1:
            found = f"different row counts, {sorted(counts)}" if counts else "nothing to split"
            raise UsageError(f"{self.where}: in_axes={self.in_axes!r} finds {found}")
        if counts == {0} and not outer.placeholder:
            raise UsageError(f"{self.where}: the batch has no rows, so skip this call.")
        group = group_of(outer.mesh, outer.roles.data)
        options = {"steps": repr(self.steps), "microbatch_size": repr(self.size)}
        rows = 0 if outer.placeholder else counts.pop()
        all_rows = group.handshake(self.kind, options, lambda: options, rows)
        group_size = self.group_size or 1
        most, size = -(-max(*all_rows, 1) // group_size), self.size and self.size // group_size
        if size == 0:
            raise UsageError(
                f"{self.where}: microbatch_size={self.size} cannot hold a group of "
                f"group_size={group_size} rows. Make it at least that."
            )
        count = -(-most // size) if size else min(self.steps or 1, most)
        return [microbatch_sizes(rows, count, size, group_size) for rows in all_rows]

    def _combine(self, parts: list[tuple[Tree, int]], keep_marks: bool) -> Tree:
        real = [(x, rows) for x, rows in parts if rows] or [(parts[0][0], 1)]
        flats, rows = [FlatTree.of(x) for x, _ in real], [rows for _, rows in real]
        rules = results.find_rules(self.where, flats[0], self.out_axes)
        leaves = results.across_microbatches(self.where, "result", flats, rows, rules)
        if isinstance(self.out_axes, Unstated) and len(flats) > 1:
            self._refuse_to_guess(flats, rows, rules)
        if not keep_marks:
            leaves = [marks.plain(x) if isinstance(x, marks.Mark) else x for x in leaves]
        return flats[0].treedef.unflatten(leaves)

    def _refuse_to_guess(
        self, flats: Sequence[FlatTree], rows: Sequence[int], rules: dict[int, Any]
    ) -> None:
        """The default is a mean, which is wrong for a count and for per-row values."""
        for i in (i for i, rule in rules.items() if rule == "mean"):
            values, x = [flat.leaves[i] for flat in flats], flats[0].leaves[i]
            array = backends.is_array(x)
            if tuple(tuple(getattr(y, "shape", ()))[:1] for y in values) == tuple(zip(rows)):
                what, remedy = "has one entry for each row", "out_axes=0 to join them"
            elif isinstance(x, int) or (array and not dtypes.is_inexact(backends.of(x).dtype(x))):
                what, remedy = "is an integer", 'px.Sum or out_axes="sum" for a count'
            else:
                continue
            raise UsageError(
                f"{self.where}: result{flats[0].signature.names[i]} {what}, so the mean over the "
                f'microbatches is unlikely to be meant. Use {remedy}, or else out_axes="mean".'
            )
