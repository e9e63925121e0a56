"""What every transformed function has in common."""

import copy
import functools
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeAlias

from pxmap.backends import Array
from pxmap.collectives.consistency import is_full_check
from pxmap.collectives.flat_tree import TreeReader
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.options import is_integer
from pxmap.mesh.scope import Call
from pxmap.transforms import trials
from pxmap.transforms.step_plan import LAST, Arguments, Planner, argument_names
from pxmap.transforms.swap_check import Checks, Cut, Records, source_of
from pxmap.tree import Tree

Function: TypeAlias = Callable[..., Any]

_MOST_KINDS = 64


class Unstated(str):
    """A default `out_axes`, which that of a directly enclosing transform overrides."""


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


class History(direct.Cache):
    """What a transform remembers of its calls. Its items count them, by the arguments' types."""

    calls = 0
    #: Whether any call wrote to its rows in place, and whether the latest drew random numbers.
    writes = drew = False

    def __init__(self, kept: bool = True) -> None:
        super().__init__(kept)
        #: By the number of positional arguments, and the keywords.
        self.planners: dict[Hashable, Planner] = {}
        self.result_reader = TreeReader()
        #: By argument: the modules' weights that `shard` split in the latest call.
        self.wholes: dict[int, list[Array]] = {}

    def is_due(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """If this call is to be watched for changes in place, the kind of its arguments."""
        values = *args, *kwargs.values()
        kind: tuple[Hashable, ...] = len(args), *map(type, values)
        if bool in kind:  # a switch may lead to other code
            kind += tuple(x for x in values if type(x) is bool)
        n = self.get(kind, 0)
        if not n & (n - 1) or is_full_check(n):  # 0, 1, 2, 4, 8 and so on
            return kind
        self[kind] = n + 1
        return None

    def passed(self, kind: Hashable) -> None:
        """Count a watched call, once it has ended well."""
        if len(self) + len(self.planners) > _MOST_KINDS:
            self.clear()
            self.planners.clear()
        self[kind] = self.get(kind, 0) + 1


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
        keywords, planners = sorted(kwargs), self.history.planners
        if (key := (len(args), *keywords)) not in planners:
            options = self.where, self.names, self.in_axes, source_of(self.fn), self.cuts_local
            planners[key] = Planner(*options, len(args), keywords)
        return Arguments(planners[key], args, kwargs)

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
        """`checks` with this cut added, so that a gradient inside will check it too.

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
