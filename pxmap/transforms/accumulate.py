"""`accumulate`: one microbatch at a time."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from pxmap import backends
from pxmap.backends import Array, dtypes, eager
from pxmap.collectives.plan import Flat
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Call, Scope
from pxmap.transforms import marks, results, swap_check, trials
from pxmap.transforms.arguments import Arguments, check_in_axes
from pxmap.transforms.base import Function, Splitter, Unstated, grouped
from pxmap.transforms.microbatches import Leave, Microbatches
from pxmap.transforms.observation import Observation
from pxmap.transforms.pmap import DataParallel
from pxmap.transforms.records import Checks
from pxmap.transforms.swap_check import Cut
from pxmap.transforms.weighing import Restart
from pxmap.transports.base import even_bounds
from pxmap.tree import Tree

_MEAN = Unstated("mean")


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
    the rest of `f` runs once, with the whole batch's loss, aux and gradient. The rest sees only
    the last microbatch's arguments. Otherwise the results are combined by `out_axes`.

    Args:
        f: the function. Without it, `accumulate` returns a decorator.
        steps: how many microbatches to cut each rank's rows into.
        microbatch_size: instead of `steps`, the most rows in one microbatch.
        in_axes: as for `pmap`.
        out_axes: as for `pmap`. By default float results are averaged, unless they are per-row.
        group_size: as for `pmap`.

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


class Accumulate(Splitter):
    kind = "accumulate"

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
        arguments = Arguments(self.where, self.names, args, kwargs, self.in_axes)
        sizes = self._agree_on_sizes(outer, arguments)
        if outer.checks is None:
            outer = outer._replace(checks=Checks(self.records.of(self, outer.mesh), args, kwargs))
        if outer.microbatch is not None and outer.microbatch.open:
            return self._run(outer, arguments, sizes, outer.microbatch)
        observed = outer.trial is not None and outer.trial.observation is not None
        while True:
            microbatches = Microbatches(self.where, outer, sum(map(sum, sizes)) or 1)
            if outer.checks.counts_first and not observed:
                microbatches.totals = self._count(outer, arguments, sizes)
            with contextlib.suppress(Restart):
                return self._run(outer, arguments, sizes, microbatches)

    def _count(self, outer: Scope, arguments: Arguments, sizes: list[list[int]]) -> list[float]:
        """The total weights of the loss's terms, from forward passes that leave no trace.

        Terms with different counts share one gradient, so none can be rescaled afterwards.
        """

        def run() -> None:
            here = scope.current()
            self._run(here, arguments, sizes, Microbatches(self.where, here))

        observation = Observation(seed=None)
        swap_check.observe(outer, run, observation, None)
        group = group_of(outer.mesh, outer.data_axes)
        return Observation.total(group.agree(self.kind, None, dict, observation.figures())).counts

    def _run(
        self, outer: Scope, arguments: Arguments, sizes: list[list[int]], microbatches: Microbatches
    ) -> Any:
        index = group_of(outer.mesh, outer.data_axes).index
        own, nested = sizes[index], microbatches is outer.microbatch
        ends, microbatches.partial = microbatches.last, microbatches.partial or self.steps != 1
        before = microbatches.gradients
        call = outer.call or Call(False, set(), set(), {})
        inner = outer._replace(call=call, microbatch=microbatches)
        if sum(map(bool, itertools.chain(*sizes))) > 1:
            rehearse = functools.partial(self._rehearse, arguments)
            cut = Cut(self, arguments.columns, sizes, index, False, rehearse, outer)
            inner = self.with_cut(inner, cut, sizes)
        parts: list[tuple[Flat, int]] = []
        for n, (rows, start) in enumerate(zip(own, itertools.accumulate([0, *own]), strict=False)):
            run, last = range(start, start + rows), n == len(own) - 1
            part, columns = arguments.take(run, run, least=self.group_size or 1)
            kwargs = arguments.kwargs
            if outer.trial:
                part, kwargs = trials.snapshot((part, kwargs))
            split = call.split | {id(x) for x, _ in columns}
            inner = inner._replace(
                counts=tuple(each[n] for each in sizes),
                rows=rows,
                call=dataclasses.replace(call, split=split, columns=columns),
            )
            microbatches.last = ends and last
            try:
                with scope.entered(inner):
                    result = self.fn(*part, **kwargs)
            except Leave:
                self._check_alike(not parts)
                if last:
                    raise  # it is a trial, or an enclosing accumulate has more microbatches
                continue
            if microbatches.gradients > before:
                self._check_alike(not parts and not microbatches.open)
                return result
            parts.append((Flat.of(result), rows))
            parts[-1][0].evaluate()
        return self._combine(parts, keep_marks=bool(outer.data_axes or outer.tape or nested))

    def _rehearse(self, arguments: Arguments, arrays: Sequence[Array]) -> None:
        here = scope.current()
        microbatches = Microbatches(self.where, here._replace(microbatch=None))
        microbatches.partial = True
        with scope.entered(here._replace(microbatch=microbatches)):
            self.rehearse(arguments, arrays)

    def _check_alike(self, alike: bool) -> None:
        if not alike:
            raise UsageError(
                f"{self.where}: the function must reach px.value_and_grad for every microbatch "
                "or for none, and must not catch BaseException around it."
            )

    def _agree_on_sizes(self, outer: Scope, arguments: Arguments) -> list[list[int]]:
        """The rows in each microbatch, for each rank along the data axes."""
        counts = {count for count in (arguments.whole, arguments.local) if count is not None}
        if len(counts) != 1:
            found = f"different row counts, {sorted(counts)}" if counts else "nothing to split"
            raise UsageError(f"{self.where}: in_axes={self.in_axes!r} finds {found}")
        if counts == {0} and not outer.placeholder:
            raise UsageError(f"{self.where}: the batch has no rows, so skip this call.")
        group = group_of(outer.mesh, outer.data_axes)
        options = {"steps": repr(self.steps), "microbatch_size": repr(self.size)}
        rows = 0 if outer.placeholder else counts.pop()
        all_rows = group.agree(self.kind, options, lambda: options, rows)
        group_size = self.group_size or 1
        most, size = -(-max(*all_rows, 1) // group_size), self.size and self.size // group_size
        if size == 0:
            raise UsageError(
                f"{self.where}: microbatch_size={self.size} cannot hold a group of "
                f"group_size={group_size} rows. Make it at least that."
            )
        count = -(-most // size) if size else min(self.steps or 1, most)
        return [microbatch_sizes(rows, count, size, group_size) for rows in all_rows]

    def _combine(self, parts: list[tuple[Flat, int]], keep_marks: bool) -> Tree:
        real = [(flat, rows) for flat, rows in parts if rows] or [(parts[0][0], 1)]
        flats, rows = zip(*real, strict=True)
        rules = results.find_rules(self.where, flats[0], self.out_axes)
        leaves = results.across_microbatches(self.where, "result", flats, rows, rules)
        if isinstance(self.out_axes, Unstated) and len(flats) > 1:
            self._refuse_to_guess(flats, rows, rules)
        if not keep_marks:
            leaves = [marks.plain(x) if isinstance(x, marks.Mark) else x for x in leaves]
        return flats[0].treedef.unflatten(leaves)

    def _refuse_to_guess(
        self, flats: Sequence[Flat], rows: Sequence[int], rules: dict[int, Any]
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
                f"{self.where}: result{flats[0].structure.names[i]} {what}, so the mean over the "
                f'microbatches is unlikely to be meant. Use {remedy}, or else out_axes="mean".'
            )
