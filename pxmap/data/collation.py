"""Making the parts that the ranks collate equal to their rows of the whole collated batch.

A collator pads to the longest row that it sees, and may compute across rows. So now and then one
rank collates the rows of a few ranks, apart and together. That shows how the collator pads, and
each rank then pads its own part to the widest. Where padding does not explain the difference,
every rank collates the whole batch from then on.
"""

import numbers
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.backends.types import Shape
from pxmap.data.rows import seeded
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import padded, resized
from pxmap.transforms import lists
from pxmap.tree import Path, Tree

Shapes: TypeAlias = dict[Path, Shape]

# One batch may show a constant by chance, as a single extra column of positions does.
_CONFIRMATIONS = 2


class Padding(NamedTuple):
    """How a collator pads one array."""

    #: The dimension that grows with the rows.
    rows: int = 0
    left: bool = False
    fill: Any = None
    #: How many checks have found this side and this value.
    seen: int = 0


class _Unexplained(Exception):
    """At this path, the parts and their padding do not make up the whole."""


def shapes_of(part: Tree) -> Shapes:
    leaves, treedef = tree.flatten(part)
    pairs = zip(treedef.paths(), leaves, strict=True)
    return {path: tuple(x.shape) for path, x in pairs if backends.is_array(x)}


def agree(
    group: Group, terms: dict[str, object], failure: Exception | None, value: Any = None
) -> list[Any]:
    """Every rank's `value`. All raise if their terms differ, or if one could not read its rows."""
    own = terms, failure and f"{type(failure).__name__}: {failure}", value
    told = group.handshake("batches", None, dict, own)
    if failure:
        raise failure
    for rank, (theirs, problem, _) in zip(group.ranks, told, strict=True):
        if problem:
            raise UsageError(f"batches: rank {rank} could not read its rows. {problem}")
        if theirs != (first := told[0][0]):
            name = next(name for name in first if first[name] != theirs.get(name))
            raise MismatchError(
                f"batches: rank {group.ranks[0]} and rank {rank} are at different batches "
                f"({name}: {first[name]} and {theirs.get(name)}). Every rank must have the same "
                "rows in the same order, and treat its batches alike. If each has rows of its own, "
                "pass px.local(rows)."
            )
    return [value for _, _, value in told]


def _shared(group: Group, make: Callable[[], Any] | None) -> list[Any]:
    """What `make` gives on each rank that has one."""
    value, failure = None, None
    try:
        value = make and make()
    except Exception as error:
        failure = error
    return agree(group, {}, failure, value)


class Collation:
    """What the ranks of one group know about a collator. All know the same.

    Args:
        rowwise: the collator is known to treat each row by itself, as the default one does.
    """

    def __init__(self, group: Group, collate: Callable[[list[Any]], Tree], rowwise: bool) -> None:
        self.group, self.collate, self.rowwise, self.uses = group, collate, rowwise, 0
        #: By path. None is for a leaf or a list that is never padded.
        self.paddings: dict[Path, Padding | None] = {}
        #: Only the whole batch will do.
        self.needs_whole = False

    def fitted(
        self, part: Tree, shapes: Sequence[Shapes | None], rows: Callable[[], list[Any]]
    ) -> Tree:
        """`part`, padded as in the whole batch, unless this finds that it `needs_whole`.

        `shapes` are those of every rank's part, or None where it has no rows.
        """
        present = {r: x for r, x in enumerate(shapes) if x is not None}
        if len(present) < 2:
            return part
        due, self.uses = not self.rowwise and not self.uses & (self.uses - 1), self.uses + 1
        ragged = self._ragged(list(present.values()))
        if due or any(padding.seen < _CONFIRMATIONS for padding, _ in ragged.values()):
            self._check(present, rows)
            ragged = {} if self.needs_whole else self._ragged(list(present.values()))
        own = shapes[self.group.index]
        if own is None or all(own[path] == _target(own[path], *x) for path, x in ragged.items()):
            return part
        leaves, treedef = tree.flatten(part)
        pairs = zip(treedef.paths(), leaves, strict=True)
        return treedef.unflatten(_padded(x, *ragged[p]) if p in ragged else x for p, x in pairs)

    def whole(self, rows: Callable[[], list[Any]], key: object) -> Tree:
        """The batch of all ranks' rows, where no rank can read another's."""
        parts = _shared(self.group, lambda: cloudpickle.dumps(rows()))
        return seeded(key, lambda: self.collate([x for y in parts for x in pickle.loads(y)]))[0]

    def _ragged(self, shapes: list[Shapes]) -> dict[Path, tuple[Padding, Shape]]:
        """The arrays whose rows differ in shape between ranks, each with the widest shape."""
        found = {}
        for path in shapes[0] if shapes.count(shapes[0]) < len(shapes) else ():
            each = [x.get(path, ()) for x in shapes]
            padding = tree.entry(self.paddings, path, Padding())
            fits = padding and all(each) and len(set(map(len, each))) == 1
            if fits and len({resized(x, padding.rows, 0) for x in each}) > 1:
                found[path] = padding, tuple(map(max, *each))
        return found

    def _check(self, shapes: dict[int, Shapes], rows: Callable[[], list[Any]]) -> None:
        """One rank judges, since a collator with a generator of its own would give each another."""
        lenders = set(list(shapes)[:2])
        for path, shape in shapes[min(shapes)].items():
            for dim in range(len(shape)):
                sizes = {x.get(path, ())[dim : dim + 1]: r for r, x in reversed(shapes.items())}
                lenders |= {sizes[min(sizes)], sizes[max(sizes)]}
        group = self.group
        lent = _shared(group, (lambda: _packed(rows())) if group.index in lenders else None)
        lent = [lent[r] for r in sorted(lenders)]
        verdict = _shared(group, None if group.index else lambda: self._judge(lent))[0]
        if isinstance(verdict, str):
            raise UsageError(verdict)
        self.needs_whole, self.paddings = verdict is None, verdict or {}

    def _judge(self, lent: list[bytes | None]) -> dict[Path, Padding | None] | str | None:
        """The paddings; or None if only the whole batch will do; or why neither will."""
        if not all(lent):
            return None

        def collated(packed: Sequence[Any], seed: int) -> tuple[Tree, bool]:
            return seeded(seed, lambda: self.collate([x for y in packed for x in pickle.loads(y)]))

        counts = [len(pickle.loads(x or b"")) for x in lent]
        parts, (whole, drew) = [collated([x], 0)[0] for x in lent], collated(lent, 0)
        is_random = drew or lists.digest([whole]) != lists.digest([collated(lent, 1)[0]])
        leaves = [_Leaf(*x, counts, is_random) for x in _aligned(parts, whole, ())]
        # A collator may also pack its rows, as into one graph. No transform could cut that, so
        # each rank's pack is a batch of its own.
        has_rows = all(x.per_row for x in leaves if backends.is_array(x.whole))
        if not has_rows and not any(x.is_padded for x in leaves):
            return self.paddings | {x.path: x.unpadded(self.paddings) for x in leaves}
        try:
            return self.paddings | _explain(leaves, self.paddings, in_order=has_rows)
        except _Unexplained as error:
            if has_rows:
                return None
            return (
                f"batches: the collator pads each rank's rows to another length, and "
                f"{tree.show(error.args[0], 'batch')} then differs from the whole batch's by more "
                "than padding. Nor can the whole batch be cut into rows. Pad to a fixed length, or "
                "give every array an entry for each row and compute the rest in the step."
            )


def _packed(rows: list[Any]) -> bytes | None:
    try:
        return cloudpickle.dumps(rows)
    except (pickle.PicklingError, TypeError, RuntimeError):  # such as an open file
        return None


def _target(shape: Shape, padding: Padding, widest: Shape) -> Shape:
    return resized(widest, padding.rows, shape[padding.rows])


def _padded(x: Array, padding: Padding, widest: Shape) -> Array:
    return padded(x, _target(tuple(x.shape), padding, widest), padding.fill, padding.left)


def _aligned(parts: list[Tree], whole: Tree, above: Path) -> Iterator[tuple[Path, list[Any], Any]]:
    """Each leaf of `whole` with those of the parts. A list that grows with the rows is a leaf."""
    paths, found, _ = tree.flatten_until(whole, lists.is_list)
    tables = [dict(zip(*tree.flatten_until(x, lists.is_list)[:2], strict=True)) for x in parts]
    for path, x in zip(paths, found, strict=True):
        theirs: list[Any] = [table.get(path) for table in tables]
        if lists.is_list(x) and all(lists.is_list(y) and len(y) == len(x) for y in theirs):
            for i, entry in enumerate(x):
                yield from _aligned([y[i] for y in theirs], entry, (*above, *path, i))
        else:
            yield (*above, *path), theirs, x


def _host(x: Array) -> np.ndarray:
    values = backends.of(x).host(x).reshape(x.shape)
    return values.astype(dtypes.wide(values.dtype)) if dtypes.is_inexact(values.dtype) else values


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By entry. A kernel may round otherwise for another number of rows."""
    return np.isclose(a, b, 1e-4, 1e-6, equal_nan=True) if dtypes.is_inexact(a.dtype) else a == b


class _Leaf:
    """One leaf of a batch, as it comes out for some parts and for all their rows together."""

    def __init__(
        self, path: Path, parts: list[Any], whole: Any, counts: list[int], is_random: bool
    ) -> None:
        self.path, self.parts, self.whole, self.is_random = path, parts, whole, is_random
        #: The dimension along which the parts add up to the whole, if there is one.
        self.dim: int | None = None
        self.per_row = self.is_padded = False
        if not all(backends.is_array(x) and x.ndim == whole.ndim for x in (whole, *parts)):
            return
        self.parts, self.whole = list(map(_host, parts)), _host(whole)
        self.sizes = list(zip(*(x.shape for x in self.parts), strict=True))
        pairs = list(enumerate(zip(self.sizes, self.whole.shape, strict=True)))
        joined = [d for d, (sizes, total) in pairs if max(sizes) < sum(sizes) == total]
        if len(joined) == 1:
            self.dim, self.per_row = joined[0], list(self.sizes[joined[0]]) == counts
            self.is_padded = any(set(sizes) != {n} for d, (sizes, n) in pairs if d != self.dim)

    def unpadded(self, known: dict[Path, Padding | None]) -> Padding | None:
        return None if self.dim is None else known.get(self.path) or Padding(self.dim)

    def adds_up(self, in_order: bool) -> bool:
        """Whether the parts make up the whole as they are."""
        whole, parts = self.whole, self.parts
        if self.dim is not None:
            return self.is_random or self.agreement(False, 0, in_order) == 1
        if lists.is_list(whole) and all(map(lists.is_list, parts)):
            whole, parts = list(whole), [[x for part in parts for x in part]]
            return self.is_random or lists.digest(parts[0]) == lists.digest(whole)
        scalars = (isinstance(x, numbers.Number) or not getattr(x, "ndim", 1) for x in parts)
        # A count, such as of tokens, weighs a part's loss rightly only if it is the part's own.
        if all(scalars) and (self.is_random or sum(parts) == whole):
            return True
        return len({lists.digest([x]) for x in (whole, *parts)}) == 1

    def agreement(self, left: bool, fill: Any, in_order: bool) -> float:
        """The share of the whole's entries that the padded parts have. 0 if that is too few."""
        whole, dim, widest = self.whole, self.dim or 0, tuple(map(max, self.sizes))
        if resized(widest, dim, 0) != resized(whole.shape, dim, 0):
            return 0

        def joined(parts: Any, value: Any) -> np.ndarray:
            return np.concatenate(
                [_padded(x, Padding(dim, left, value), widest) for x in parts], dim
            )

        made = joined(self.parts, fill)
        added = joined((np.zeros(x.shape, bool) for x in self.parts), True)
        if not in_order:  # as where the preferred answers of all pairs come first
            made, whole = np.sort(made, dim), np.sort(whole, dim)
        same = _equal(made, whole)
        if same.all():
            return 1
        return same.mean() if self.is_random and in_order and same[added].all() else 0

    def best(self, left: bool, in_order: bool) -> tuple[float, Any]:
        """The highest `agreement` on this side, and its fill, which must be in the last corner."""
        corner = [slice(None) if d == self.dim else left - 1 for d in range(self.whole.ndim)]
        fills, counts = np.unique(self.whole[tuple(corner)], return_counts=True)
        scored = [(self.agreement(left, x, in_order), x) for x in fills[np.argsort(-counts)[:16]]]
        return max(scored, key=lambda pair: pair[0])


def _explain(
    leaves: list[_Leaf], known: dict[Path, Padding | None], in_order: bool
) -> dict[Path, Padding | None]:
    found: dict[Path, Padding | None] = {}
    # Arrays of one length share a side, which labels that are mostly ignored could not show alone.
    families: dict[object, list[_Leaf]] = {}
    for leaf in leaves:
        if leaf.is_padded:
            lengths = (x for d, x in enumerate(leaf.sizes) if d != leaf.dim and len(set(x)) > 1)
            families.setdefault(frozenset(lengths), []).append(leaf)
        elif leaf.adds_up(in_order):
            found[leaf.path] = leaf.unpadded(known)
        else:
            raise _Unexplained(leaf.path)
    for family in families.values():
        sides = {left: [x.best(left, in_order) for x in family] for left in (False, True)}
        left = max(sides, key=lambda x: (all(y for y, _ in sides[x]), sum(y for y, _ in sides[x])))
        for leaf, (score, fill) in zip(family, sides[left], strict=True):
            before = known.get(leaf.path) or Padding()
            if not score or (
                before.seen and (before.left, repr(before.fill)) != (left, repr(fill))
            ):
                raise _Unexplained(leaf.path)
            found[leaf.path] = Padding(leaf.dim or 0, left, fill, before.seen + 1)
    return found
