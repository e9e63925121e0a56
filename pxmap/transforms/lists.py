"""Which lists of a batch have an entry for each row, and joining such lists in a result.

An array says where its rows are, but a list does not: `[0.9, 0.99]` may be two rows' weights or a
pair of betas, and `[a, b]` two images or an input and its target. The length decides. Where it
fits by chance, as in a short last batch, the function's earlier calls decide.
"""

import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import xxhash

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.collectives.consistency import fingerprint
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.options import is_integer
from pxmap.transforms.marks import Mark
from pxmap.tree import Path, Tree

# A shape has no more entries than this, and a batch seldom has more fields that look alike.
_FEW = 5
_COLUMNS = (
    "If each entry is a sample, stack them, or put the list in a dict beside an array with an "
    'entry for each, as in {"samples": samples, "index": arange(len(samples))}. If each entry '
    "holds all rows, as in [x, y], pass them as the values of a dict."
)


def is_list(x: Any) -> bool:
    return type(x) in (list, tuple)


class Node(NamedTuple):
    """A list, a tuple or a leaf in an argument that is split."""

    argument: str
    path: Path
    value: Any
    dim: int
    local: bool

    @property
    def name(self) -> str:
        return tree.show(self.path, self.argument)


class Choices(NamedTuple):
    """What the running transforms made of their lists. One inside them must do the same."""

    split: frozenset[Path] = frozenset()
    whole: tuple[Node, ...] = ()

    def of(self, node: Node) -> bool | None:
        """Whether the list is per-row, or None if it is new. It may have moved in its tree."""
        paths = [x.path for x in self.whole if _same(x.value, node.value)]
        if node.path in self.split:
            return node.path not in paths
        return False if paths else None


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and digest(a) == digest(b)


enclosing = contextvars.ContextVar("enclosing", default=Choices())  # noqa: B039 (it is immutable)


@functools.lru_cache(256)
def history_of(source: Hashable) -> dict[str, Any]:
    """By name: True if a function's list was per-row, or else the lengths at which it was not."""
    return {}


def digest(entries: Sequence[Any]) -> int:
    """What ranks compare of a per-row list. Ragged tokens are too many to compare one by one."""
    leaves, treedef = tree.flatten(entries)
    if all(issubclass(cls, PLAIN_VALUES) for cls in set(map(type, leaves))):
        return xxhash.xxh3_64_intdigest(repr((leaves, treedef)).encode())
    return fingerprint(FlatTree(leaves, treedef), False, large=True)


def has_arrays(x: Tree) -> bool:
    return any(map(backends.of_type, set(map(type, tree.leaves(x)))))


def _form(x: Any) -> tuple[Any, Any]:
    """What the samples of one list have in common."""
    if backends.is_array(x):
        return x.dtype, x.ndim
    return type(x), len(x) if is_list(x) else None


def _lengths(node: Node) -> set[int | None]:
    arrays = filter(backends.is_array, tree.leaves(node.value))
    return {x.shape[node.dim] if -x.ndim <= node.dim < x.ndim else None for x in arrays}


def _looks_like_samples(entries: Sequence[Any]) -> bool:
    """Whether a list of arrays of one length may well be something other than `[x, y]`."""
    x = entries[0]
    if len(entries) > _FEW or not backends.is_array(x):
        return len(entries) > 2
    real = dtypes.is_inexact(backends.of(x).dtype(x))
    image = real and x.ndim == 3 and x.shape[0] in (1, 3) and min(x.shape[1:]) > 3
    return (len(entries) > 1 and image) or (len(entries) > 2 and x.ndim < (4 if real else 2))


class Finder:
    """Sorts the lists of one call's batch.

    Args:
        where: names the transform in errors.
        source: what names the function from call to call.
    """

    def __init__(self, where: str, source: Hashable) -> None:
        self.where, self.source = where, source
        #: The row count of the arrays outside lists, for the whole batch and for `px.local` parts.
        self.rows: dict[bool, int] = {}
        #: Lists that hold no arrays, lists of like things that do, and objects that are no trees.
        self.plain, self.alike, self.objects = list[Node](), list[Node](), list[Node]()
        #: The names for which `in_axes` has an entry of their own.
        self.stated: set[str] = set()
        self.split, self.whole = list[Node](), list[Node]()
        #: Why a list was taken for `[x, y]` on too little evidence.
        self.doubt: str | None = None

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")

    def add(self, node: Node, axes: Mapping[Path, Any], local: Callable[[Path], bool]) -> None:
        """Look through an argument or a part of one. `axes` are the entries of its `in_axes`."""
        paths, found, _ = tree.flatten_until(node.value, is_list)
        for below, x in zip(paths, found, strict=True):
            dim = tree.entry(axes, path := node.path + below, ...)
            if dim is None or isinstance(x, PLAIN_VALUES):
                continue
            inner = Node(node.argument, path, x, dim, local(path))
            if not is_list(x):
                self._add_leaf(inner)
            elif dim is ... or not self._add_list(inner):
                self._add_entries(inner, axes, local)

    def _add_entries(
        self, node: Node, axes: Mapping[Path, Any], local: Callable[[Path], bool]
    ) -> None:
        for i, x in enumerate(node.value):
            if not isinstance(x, PLAIN_VALUES):
                self.add(node._replace(path=(*node.path, i), value=x), axes, local)

    def _add_leaf(self, node: Node) -> None:
        x = node.value
        if not is_integer(node.dim):  # `tree.spread` will say that `in_axes` does not fit
            return
        if not backends.is_array(x):
            self.objects.append(node)
        elif problem := why_not_dense(x):
            self.refuse(f"{node.name} {problem}")
        elif -x.ndim <= node.dim < x.ndim:
            self.rows.setdefault(node.local, x.shape[node.dim])

    def _add_list(self, node: Node) -> bool:
        """False for a record, such as `(x, labels)`, whose fields are to be looked at instead."""
        x, top = node.value, type(node.value) is tuple and not node.path
        if not has_arrays(x):
            if top and x and all(map(is_list, x)):
                return False
            self.plain.append(node)
            return True
        if (top and len(x) <= _FEW) or len(set(map(_form, x))) > 1:
            return False
        if any(map(why_not_dense, tree.leaves(x))):  # it is refused by its own name
            return False
        self.alike.append(node)
        return True

    def decide(self) -> None:
        """Fill `split` and `whole`."""
        if not (self.plain or self.alike):
            return
        self.history = history_of(self.source)
        self.learns = scope.current().rows is None and scope.current().trial is None
        while self.alike:
            node = self.alike.pop(0)
            self._choose(node, self._holds_samples(node))
        for local in {node.local for node in self.plain} - set(self.rows):
            self._count_by_lists([node for node in self.plain if node.local == local])
        while self.plain:
            node = self.plain.pop(0)
            self._choose(node, self._is_per_row(node))

    def _choose(self, node: Node, per_row: bool) -> None:
        if per_row:
            self.split.append(node)
            self.rows.setdefault(node.local, len(node.value))
        else:
            self.whole += [] if has_arrays(node.value) else [node]
            # Its entries may hold rows: `default_collate` puts them innermost.
            self._add_entries(node, {(): node.dim}, lambda _: node.local)
        if self.learns and per_row and len(node.value) > 1:
            self.history[node.name] = True
        elif self.learns and not (per_row or self.doubt or self.history.get(node.name) is True):
            self.history[node.name] = {*self.history.get(node.name, ()), len(node.value)}

    def _holds_samples(self, node: Node) -> bool:
        count, lengths, rows = len(node.value), _lengths(node), self.rows.get(node.local)
        if rows is not None and (count != rows or lengths != {rows}):
            return count == rows
        past = self.history.get(node.name, ())
        if past is True or node.path in enclosing.get().split:
            return True
        if rows is None:
            beside = [x for x in self.alike + self.plain if len(x.value) == count]
            if len(lengths) > 1 or None in lengths:  # two such arrays may be a faulty [x, y]
                return count != 2 or bool(beside) or not backends.is_array(node.value[0])
            if any(_lengths(x) != lengths for x in beside if count > 2 or _names_rows(x)):
                return True
        tied = rows is not None and rows > 1 and count not in past
        if self.learns and (tied or (rows is None and _looks_like_samples(node.value))):
            self.doubt = (
                f"{node.name} is a {type(node.value).__name__} of {count} entries that look alike, "
                f"so pxmap cannot tell whether it has {count} rows or {min(lengths)}. {_COLUMNS}"  # type: ignore[type-var]
            )
        return False

    def _count_by_lists(self, nodes: list[Node]) -> None:
        """Find the row count of a batch that has no arrays."""
        known = [x for x in nodes if self._known(x) or x.name in self.stated]
        nodes = known or [x for x in nodes if self._known(x) is None and not _is_numbers(x.value)]
        for node in nodes:
            x, first = node.value, nodes[0]
            if len(x) != len(first.value):
                self.refuse(
                    f"{first.name} has {len(first.value)} entries but {node.name} has {len(x)}, so "
                    "they cannot be split together. If one is not per-row, give it None in in_axes."
                )
            if not known and not node.path and _is_table(x):
                self.refuse(
                    f"{node.name} has {len(x)} lists of {len(x[0])} entries, so pxmap cannot tell "
                    'which are the rows. Put it in a dict, as in {"rows": rows} or '
                    '{"prompts": prompts, "answers": answers}.'
                )
            self.rows[node.local] = len(x)

    def _known(self, node: Node) -> bool | None:
        """What an enclosing transform, or else an earlier call, made of this list."""
        if (chosen := enclosing.get().of(node)) is not None:
            return chosen
        past = self.history.get(node.name, ())
        return True if past is True else False if len(node.value) in past else None

    def _is_per_row(self, node: Node) -> bool:
        x, rows, known = node.value, self.rows.get(node.local), self._known(node)
        if len(x) != rows:
            if self.learns and known and rows is not None:
                self.history[node.name] = {len(x)}
                self.refuse(
                    f"{node.name} has {len(x)} entries for {rows} rows, but an earlier call split "
                    "it with the rows. If it is not per-row, give it None in in_axes."
                )
            return False
        if known is not None:
            return known
        if node.name in self.stated or scope.current().trial is not None:
            return True
        if len(x) <= 1:  # split or whole, every part gets the same
            return True
        transposed = type(x) is list and all(type(y) is tuple and len(y) == rows for y in x)
        if node.name in self.history or transposed or (_is_numbers(x) and rows <= _FEW):
            self.refuse(
                f"{node.name} has {rows} entries and the batch has {rows} rows, which may be "
                "chance. Give it an entry of its own in in_axes: 0 if it is per-row, or else None."
            )
        return True


def _names_rows(node: Node) -> bool:
    """Whether a list is more likely about two samples than a pair of settings."""
    return not all(isinstance(x, int | float) for x in node.value)


def _is_numbers(x: Any) -> bool:
    """A tuple of numbers is most often a shape or a setting."""
    return type(x) is tuple and bool(x) and all(isinstance(y, int | float) for y in x)


def _is_table(x: Any) -> bool:
    """Whether it could be `[texts, labels]` as well as a list of rows."""
    if len(x) < 2 or not all(map(is_list, x)) or len(set(map(len, x))) > 1:
        return False
    kinds = [set(map(type, y)) for y in x]
    return {str} in kinds and all(len(each) == 1 for each in kinds)


@functools.cache
def _is_sparse(layout: Any) -> bool:
    return "sparse" in str(layout)


def only_arrays(x: Any) -> bool:
    """Whether it is a dense array, a dict of them or a record of a few, as most batches are."""
    values = x.values() if type(x) is dict else x if type(x) is tuple and len(x) <= _FEW else (x,)
    arrays = bool(values) and all(map(backends.of_type, map(type, values)))
    return arrays and not any(map(why_not_dense, values))


def why_not_dense(x: Any) -> str | None:
    if not hasattr(type(x), "is_nested"):
        return None
    if x.is_nested:
        return (
            "is a nested tensor, which pxmap can neither split nor compare. Pad it with "
            "torch.nested.to_padded_tensor, and pass a mask or the lengths beside it."
        )
    if _is_sparse(x.layout):
        return (
            "is a sparse tensor, which pxmap can neither split nor compare. Pass its .to_dense(), "
            "or if it is not per-row, let the function capture it."
        )
    return None


class Pulled:
    """The lists that `out_axes` joins, taken out of one part's result.

    Args:
        samples: the batch has lists of arrays, so the result may have some too.
    """

    def __init__(self, result: Tree, out_axes: Tree, samples: bool = False) -> None:
        self.axes, self.samples = tree.entries(out_axes), samples
        self.lists: dict[str, Any] = {}
        self.rest = self._replaced(result, (), self._take)

    def _take(self, path: Path, x: Any) -> Any:
        if not is_list(x) or not is_integer(tree.entry(self.axes, path)):
            return x
        kinds = set(map(type, tree.leaves(x)))
        if type(x) is tuple:  # any other is a record
            wanted = bool(x) and all(isinstance(y, str | bytes) for y in x)
        elif self.samples:
            wanted = not any(issubclass(cls, Mark) for cls in kinds)
        else:
            wanted = all(issubclass(cls, PLAIN_VALUES) for cls in kinds)
        if not wanted:
            return x
        self.lists[tree.show(path, "result")] = tree.map(backends.detach, x) if self.samples else x
        return _PULLED

    def _replaced(self, value: Tree, above: Path, change: Callable[[Path, Any], Any]) -> Tree:
        paths, found, treedef = tree.flatten_until(value, is_list)
        new = []
        for below, x in zip(paths, found, strict=True):
            y = change(path := above + below, x)
            if y is x and is_list(x):
                y = type(x)(self._replaced(z, (*path, i), change) for i, z in enumerate(x))
            new.append(y)
        return treedef.unflatten(new)

    def restored(
        self, where: str, rest: Tree, parts: Sequence[Mapping[str, Any]], rows: Sequence[int]
    ) -> Tree:
        """`rest`, with the `lists` of all parts joined. Placeholders have 0 rows."""
        real = [pair for pair in zip(parts, rows, strict=True) if pair[1]] or [(self.lists, 1)]

        def put(path: Path, x: Any) -> Any:
            if x is not _PULLED:
                return x
            name = tree.show(path, "result")
            return _joined(f"{where}: {name}", [(part[name], count) for part, count in real])

        return self._replaced(rest, (), put)


# A string passes through every rule, and shows in the error if only some parts have a list there.
_PULLED = "a list to join"


def _joined(name: str, parts: list[tuple[Any, int]]) -> Any:
    first = parts[0][0]
    if len(parts) > 1 and first and any(len(x) != rows for x, rows in parts):
        same = all(_same(x, first) for x, _ in parts)
        if same and type(first) is tuple:
            return first
        record = all(map(is_list, first)) or has_arrays(first)
        if same or (record and all(len(x) == len(first) for x, _ in parts)):
            raise UsageError(
                f"{name} has {len(first)} entries in a part of {parts[0][1]} rows, so pxmap cannot "
                "tell whether to join it. If it is the same in all parts, give it None in "
                "out_axes. If each entry is to be joined by itself, return a tuple."
            )
    return type(first)(itertools.chain(*(x for x, _ in parts)))


def joins(out_axes: Tree) -> bool:
    return out_axes is not None and any(map(is_integer, tree.leaves(out_axes)))
