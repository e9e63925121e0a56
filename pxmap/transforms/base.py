"""What every transformed function has in common."""

import copy
import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

from pxmap.backends import Array
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Call
from pxmap.transforms import trials
from pxmap.transforms.state import History
from pxmap.transforms.step_plan import LAST, Arguments, Planner, argument_names
from pxmap.transforms.swap_check import Checks, Cut, Records, source_of
from pxmap.tree import Tree

Function: TypeAlias = Callable[..., Any]


class Unstated(str):
    """A default that gives way to what a directly enclosing transform says."""


class Transformed:
    """A function inside a transform. It keeps the function's name, signature and docstring."""

    kind: str
    #: The attributes that decide what the swap check finds.
    checked_options: tuple[str, ...] = ("fn",)

    def __init__(self, fn: Function) -> None:
        if not callable(fn):
            raise UsageError(
                f"{self.kind} takes a function first, but got {fn!r}. "
                f"As a decorator, give its options by keyword."
            )
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self.fn = fn
        self.names: list[str] = fn.names if isinstance(fn, Transformed) else argument_names(fn)
        self.where = f"{self.kind}({getattr(fn, '__name__', type(fn).__name__)})"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<{self.where}>"


class Splitter(Transformed):
    """A transform that runs its function on parts of the batch."""

    in_axes: Tree
    out_axes: Tree
    #: Whether it cuts the rows of `px.local` parts too, or only hands those on.
    cuts_local: bool

    def __init__(self, fn: Function, group_size: int | None) -> None:
        super().__init__(fn)
        self.group_size = checked_group_size(self.where, group_size)
        self.records, self.history = Records(), History()

    def around(self, fn: Function, **changes: Any) -> Self:
        """The same transform around another function, or with other settings."""
        other = copy.copy(self)
        vars(other).update(fn=fn, records=Records(), history=History(), **changes)
        return other

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        """The flattened arguments, with their plan."""
        keywords = sorted(kwargs)
        key = "planner", len(args), *keywords
        if key not in self.history:
            options = self.where, self.names, self.in_axes, source_of(self.fn), self.cuts_local
            self.history[key] = Planner(*options, len(args), keywords)
        return Arguments(self.history[key], args, kwargs)

    def adopt(self, inner: Function) -> Function:
        """`inner`, sharing with this transform the options that only one of the two states."""
        if not isinstance(inner, Splitter):
            return inner
        if self.in_axes is ...:
            self.in_axes = inner.in_axes
        if self.group_size or inner.group_size:
            self.group_size = math.lcm(self.group_size or 1, inner.group_size or 1)
        changes: dict[str, Any] = {"group_size": inner.group_size or self.group_size}
        if inner.in_axes is ... or inner.in_axes == LAST:
            changes["in_axes"] = LAST if self.in_axes is ... else self.in_axes
        if isinstance(inner.out_axes, Unstated) and self.out_axes is not None:
            changes["out_axes"] = self.out_axes
        adopted = inner.around(inner.fn, **changes)
        adopted.fn = adopted.adopt(inner.fn)
        return adopted

    def with_cut(self, checks: Checks, cut: Cut, sizes: Sequence[Sequence[int]]) -> Checks:
        """`checks`, by which a gradient will check this cut too.

        `sizes` are the row counts of all data ranks' parts. Directly inside another transform, the
        two cuts are one. The trials then stay as small as the inner parts, and can choose among
        all the rows that the outer transform sees.
        """
        cuts = checks.cuts
        if cuts and getattr((outer := cuts[-1]).transform, "fn", None) is self:
            own = LAST if outer.transform.in_axes is ... else outer.transform.in_axes
            if (
                own == self.in_axes
                and len(cuts) == 1
                and sum(map(sum, outer.sizes)) == sum(map(sum, sizes))
            ):
                cuts = ()
                if outer.sees_all:
                    index = group_of(cut.scope.mesh, cut.scope.roles.data).index
                    cut = cut._replace(
                        batch=outer.batch, sizes=sizes, position=index, sees_all=True
                    )
        return checks.with_cuts(*cuts, cut)

    def rehearse(self, arguments: Arguments, arrays: Sequence[Array]) -> None:
        """In a trial: call the function on these rows."""
        here = scope.current()
        device = here.mesh.device if here.mesh else None
        if here.placeholder:
            args, _ = arguments.take(range(0), range(0), device, self.group_size or 1)
        else:
            args, _ = arguments.holding(arrays, device)
        args, kwargs = trials.snapshot((args, arguments.kwargs))
        with scope.entered(here._replace(call=Call())):
            self.fn(*args, **kwargs)


def checked_group_size(where: str, size: int | None) -> int | None:
    if size is not None and not (is_integer(size) and size > 0):
        raise UsageError(f"{where}: group_size is a positive integer, not {size!r}")
    return size


def grouped(bounds: Callable[[int], Sequence[int]], rows: int, group_size: int | None) -> list[int]:
    """`bounds(rows)`, with no cut inside a run of `group_size` rows. The last run may be shorter.

    >>> grouped(lambda n: [0, n // 2, n], 7, 2)
    [0, 4, 7]
    """
    size = group_size or 1
    return [min(bound * size, rows) for bound in bounds(-(-rows // size))]
