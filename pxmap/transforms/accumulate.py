"""`accumulate`: one microbatch at a time."""

import dataclasses
import functools
import itertools
from typing import Any

from pxmap.backends import eager
from pxmap.collectives.plan import Flat
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Call, Scope
from pxmap.transforms import marks, results
from pxmap.transforms.arguments import Arguments, check_in_axes
from pxmap.transforms.base import Function, Splitter, Unstated
from pxmap.transforms.pmap import DataParallel
from pxmap.transforms.window import Leave, Window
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
        out_axes: as for `pmap`.

    >>> import numpy as np
    >>> float(accumulate(np.mean, steps=2)(np.array([10.0, 2.0, 0.0])))
    4.0
    """
    if f is None:
        options = {"microbatch_size": microbatch_size, "in_axes": in_axes, "out_axes": out_axes}
        return functools.partial(accumulate, steps=steps, **options)
    if isinstance(f, DataParallel):  # moved inside, so that gradients are reduced only once
        inner = accumulate(
            f.fn, steps, microbatch_size=microbatch_size, in_axes=in_axes, out_axes=out_axes
        )
        outer = f.around(inner)
        outer.fn = outer.adopt(inner)
        return outer
    return Accumulate(f, steps, microbatch_size, in_axes, out_axes)


def microbatch_sizes(rows: int, count: int, size: int | None) -> list[int]:
    """`count` row counts. Empty microbatches come first, so that the last one is real.

    >>> microbatch_sizes(5, 3, None), microbatch_sizes(5, 3, 4)
    ([2, 2, 1], [0, 4, 1])
    """
    bounds = [*range(0, rows, size), rows] if size else even_bounds(rows, count)
    sizes = [stop - start for start, stop in itertools.pairwise(bounds) if stop > start]
    return [0] * (count - len(sizes)) + sizes


class Accumulate(Splitter):
    kind = "accumulate"

    def __init__(
        self, fn: Function, steps: int | None, size: int | None, in_axes: Tree, out_axes: Tree
    ) -> None:
        super().__init__(fn)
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
        sizes, own = self._agree_on_sizes(outer, arguments)
        nested = outer.microbatch is not None and outer.microbatch.open
        window: Window = outer.microbatch if nested else Window(self.where, outer)
        ends_window, window.partial = window.last, window.partial or self.steps != 1
        before = window.gradients
        call = outer.call or Call(False, set(), set(), {})
        parts: list[tuple[Flat, int]] = []
        for n, (rows, start) in enumerate(zip(own, itertools.accumulate([0, *own]), strict=False)):
            run, last = range(start, start + rows), n == len(own) - 1
            part, split = arguments.take(run, run)
            inner = outer._replace(
                counts=tuple(each[n] for each in sizes),
                rows=rows,
                call=dataclasses.replace(call, split=call.split | split),
                microbatch=window,
            )
            window.last = ends_window and last
            try:
                with scope.entered(inner):
                    result = self.fn(*part, **arguments.kwargs)
            except Leave:
                self._check_alike(not parts)
                if last:
                    raise  # an enclosing accumulate has more microbatches
                continue
            if window.gradients > before:
                self._check_alike(not parts and not window.open)
                return result
            parts.append((Flat.of(result), rows))
            parts[-1][0].evaluate()
        return self._combine(parts, keep_marks=bool(outer.data_axes or outer.tape or nested))

    def _check_alike(self, alike: bool) -> None:
        if not alike:
            raise UsageError(
                f"{self.where}: the function must reach px.value_and_grad for every microbatch "
                "or for none, and must not catch BaseException around it."
            )

    def _agree_on_sizes(
        self, outer: Scope, arguments: Arguments
    ) -> tuple[list[list[int]], list[int]]:
        """The rows in each microbatch: for all ranks along the data axes, and for this one."""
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
        most = max(*all_rows, 1)
        count = -(-most // self.size) if self.size else min(self.steps or 1, most)
        sizes = [microbatch_sizes(rows, count, self.size) for rows in all_rows]
        return sizes, sizes[group.index]

    def _combine(self, parts: list[tuple[Flat, int]], keep_marks: bool) -> Tree:
        real = [(flat, rows) for flat, rows in parts if rows] or [(parts[0][0], 1)]
        flats, rows = zip(*real, strict=True)
        rules = results.find_rules(self.where, flats[0], self.out_axes)
        leaves = results.across_microbatches(self.where, "result", flats, rows, rules)
        if not keep_marks:
            leaves = [marks.plain(x) if isinstance(x, marks.Mark) else x for x in leaves]
        return flats[0].treedef.unflatten(leaves)
