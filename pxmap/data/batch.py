"""A batch that is read only when it is used, since only a transform knows who needs which rows."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pxmap import tree
from pxmap.data.collation import Collation, agree, shapes_of
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group, group_of
from pxmap.transforms import lists
from pxmap.transforms.base import Transformed, grouped
from pxmap.transforms.marks import Local
from pxmap.transforms.pmap import DataParallel, row_bounds
from pxmap.transforms.step_plan import LAST
from pxmap.tree import Path, Tree


class Cut(NamedTuple):
    """Which rows of each batch a rank takes. By default, all."""

    position: int = 0
    ranks: int = 1
    shares: tuple[float, ...] | None = None
    group_size: int | None = None

    def run(self, rows: int) -> tuple[int, int]:
        return _run(self, rows)


@functools.lru_cache(64)
def _run(cut: Cut, rows: int) -> tuple[int, int]:
    split = functools.partial(row_bounds, ranks=cut.ranks, shares=cut.shares)
    bounds = grouped(split, rows, cut.group_size)
    # A collator cannot make a batch of no rows, so all ranks read one that leaves a rank without.
    if any(itertools.starmap(operator.eq, itertools.pairwise(bounds))):
        return 0, rows
    return bounds[cut.position], bounds[cut.position + 1]


WHOLE = Cut()


class Source(NamedTuple):
    """Where a batch comes from."""

    #: Makes a cut's part, and says whether that drew random numbers.
    read: Callable[[Cut], tuple[Tree, bool]]
    #: A cut's rows before they are collated.
    rows: Callable[[Cut], list[Any]]
    collation: Callable[[Group], Collation]


class Batch:
    """Stands for what the collator makes of all the rows. Using it outside a transform reads them.

    Args:
        terms: what must be the same on all ranks for their parts to make up one batch.
    """

    __slots__ = ("_as_read", "_parts", "_rows", "_source", "_terms")

    def __init__(self, rows: int, source: Source, terms: dict[str, object]) -> None:
        self._rows, self._source, self._terms = rows, source, terms
        self._parts: dict[Cut, tuple[Tree, bool]] = {}
        #: A hash of the whole batch when the program first looked at it.
        self._as_read: int | None = None

    def _part(self, cut: Cut) -> Tree:
        if cut not in self._parts:
            made = self._source.read(cut)
            if made[1] and self._parts:
                raise UsageError(
                    "this batch of px.batches has been used already, and reading it again with "
                    "other rows would give other values, since its dataset or collator draws "
                    "random numbers. Return what you need from the step, or look at the batch on "
                    "every rank before the step."
                )
            self._parts[cut] = made
        return self._parts[cut][0]

    def _whole(self, looking: bool = True) -> Tree:
        whole = self._part(WHOLE)
        if looking and self._as_read is None:
            self._as_read = lists.digest([whole])
        return whole

    def _is_pinned(self) -> bool:
        """Whether the whole batch, as this rank has it, cannot be read again in parts."""
        if WHOLE not in self._parts:
            return False
        whole, drew = self._parts[WHOLE]
        return drew or self._as_read not in (None, lists.digest([whole]))

    def _for(self, group: Group, group_size: int | None) -> Tree:
        """What a transform that splits rows among `group` is to get."""
        if group.size == 1:
            return self._whole(looking=False)
        cut, failure = Cut(group.index, group.size, group.shares, group_size), None
        collation, shapes = self._source.collation(group), None
        is_whole = collation.needs_whole or cut.run(self._rows) == (0, self._rows)
        is_whole = is_whole or self._is_pinned()
        try:
            part = self._whole(looking=False) if is_whole else self._part(cut)
            shapes = None if is_whole else shapes_of(part)
        except Exception as error:
            failure = error
        terms = self._terms | {"read whole, as when it is changed": is_whole}
        told = agree(group, terms, failure, shapes)
        if is_whole:
            return part
        part = collation.fitted(part, told, functools.partial(self._source.rows, cut))
        if not collation.needs_whole:
            return Local(part)
        del self._parts[cut]
        return self._for(group, group_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._whole(),)

    def __repr__(self) -> str:
        return f"<batch of {self._rows} rows>"

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map(_opened, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._whole(), dtype, copy=copy)

    def __mlx_array__(self) -> Any:
        return self._whole()

    __hash__ = object.__hash__


def _opened(x: Any) -> Any:
    return x._whole() if isinstance(x, Batch) else x


def _forward_operators() -> None:
    def forward(op: Any, order: int = 1) -> Any:
        return lambda *args: op(*map(_opened, args[::order]))

    for name in "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or":
        setattr(Batch, f"__{name}__", forward(getattr(operator, f"__{name}__")))
        setattr(Batch, f"__r{name}__", forward(getattr(operator, f"__{name}__"), -1))
    items = "getitem", "setitem", "delitem", "contains"
    for name in *items, "neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge":
        setattr(Batch, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    for function in len, iter:
        setattr(Batch, f"__{function.__name__}__", forward(function))


_forward_operators()


class OwnBatch(Batch):
    """A batch of which each rank has read its part from data of its own."""

    __slots__ = ("_collation", "_listed", "_own", "_ranks", "_serial")

    def __init__(
        self,
        own: Tree,
        ranks: int,
        serial: object,
        batch: Batch | None,
        collation: Callable[[Group], Collation],
    ) -> None:
        """`batch` made `own`, unless this rank has run out. `serial` is the same on all ranks."""
        self._own, self._ranks, self._serial, self._collation = own, ranks, serial, collation
        self._listed = None if batch is None else functools.partial(batch._source.rows, WHOLE)

    def _whole(self, looking: bool = True) -> Tree:
        if looking and self._ranks > 1:
            raise UsageError(
                "no rank has all the rows of a batch from px.batches(px.local(...)), so only pmap "
                "or shard can use it. Look at it inside the step, or change it in collate=."
            )
        return self._own

    def _for(self, group: Group, group_size: int | None) -> Tree:
        collation, rows, part = self._collation(group), self._listed or list, self._own
        if not collation.needs_whole:
            shapes = agree(group, {}, None, self._listed and shapes_of(part))
            part = collation.fitted(part, shapes, rows)
        return collation.whole(rows, self._serial) if collation.needs_whole else Local(part)

    def __repr__(self) -> str:
        return f"<batch of {self._ranks} ranks' own rows>"


_BATCHES = frozenset((Batch, OwnBatch))


def read_batches(
    call: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """A transform and its arguments, with this rank's rows in place of each `Batch`."""
    here, (transform, *args) = scope.current(), call
    is_plain = _BATCHES.isdisjoint(map(type, (*args, *kwargs.values())))
    if is_plain and (here.call or here.tape or not isinstance(transform, Transformed)):
        return call, kwargs
    # Such as tensor_parallel, which hands its arguments on as they are.
    while isinstance(transform, Transformed) and not hasattr(transform, "group_size"):
        transform = transform.fn
    mesh = transform.finder.find(here) if isinstance(transform, DataParallel) else None
    group = group_of(mesh, transform.axes) if mesh and not direct.wanted(mesh) else None
    in_axes = getattr(transform, "in_axes", LAST)
    if in_axes is ... or in_axes == LAST:
        in_axes = [*[None] * (len(args) - 1), 0]
    elif not isinstance(in_axes, tuple | list) or len(in_axes) != len(args):
        in_axes = [in_axes] * len(args)  # the transform refuses one that does not fit

    def read(x: Any, prefix: Tree, path: Path = ()) -> Any:
        if not isinstance(x, Batch):
            return x
        dims = [d for p, d in tree.entries(prefix).items() if p[: len(path)] == path[: len(p)]]
        if group is None or None in dims:
            return x._whole(looking=group is not None and isinstance(x, OwnBatch))
        return x._for(group, transform.group_size)

    for i, (x, prefix) in enumerate(zip(args, in_axes, strict=False)):
        if prefix is None or isinstance(x, Batch):
            args[i] = read(x, prefix)
        elif not _BATCHES.isdisjoint(map(type, (flat := tree.flatten(x))[0])):
            leaves, treedef = flat
            args[i] = treedef.unflatten(map(read, leaves, [prefix] * len(leaves), treedef.paths()))
    return (call[0], *args), {name: read(x, None) for name, x in kwargs.items()}
