"""`StepPlan`: what a transform makes of its arguments, worked out once for their signatures.

A call flattens each argument and looks its plan up. The plan says which arrays hold rows, how many
there are, and what the ranks must compare. `Arguments` holds that call's values, and cuts them.
"""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec, TreeReader
from pxmap.errors import PxmapError, UsageError
from pxmap.mesh.layout import resized, take
from pxmap.mesh.options import is_integer
from pxmap.sharding.heterogeneous import is_on, moved, moved_arrays
from pxmap.transforms import lists, state
from pxmap.transforms.marks import Local
from pxmap.transforms.samples import Column
from pxmap.transforms.swap_check import Checks
from pxmap.tree import Path, Tree

T = TypeVar("T")
#: For each argument, the paths of some of its nodes.
Paths = tuple[tuple[Path, ...], ...]

#: The default `in_axes`, after an enclosing transform has found it unambiguous.
LAST = "last"
# Batch shapes may change forever, so old plans are forgotten.
_MOST_PLANS = 64
_TWO_BATCHES = "That also serves for a second, smaller batch, which is then computed whole."
_EACH = (
    " To split both, pass each rank's own rows, as in px.local((a[i::n], b[i::n])) with i and n "
    "from px.axis_index and px.axis_size, and return px.Mean(loss_a, len(a)) + px.Mean(loss_b, "
    "len(b))."
)
_signature, _dim = operator.attrgetter("signature"), operator.attrgetter("dim")


def check_in_axes(in_axes: Tree) -> None:
    if in_axes is not ... and not all(map(is_integer, tree.leaves(in_axes))):
        raise UsageError(f"in_axes is an int, None, or a tuple or tree of them, not {in_axes!r}")


def argument_names(fn: Callable[..., Any]) -> list[str]:
    """The names of the positional parameters, as far as they can be known."""
    if type(fn) is types.FunctionType and not vars(fn):  # a step may rebuild its gradient function
        return list(fn.__code__.co_varnames[: fn.__code__.co_argcount])
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def argument_name(names: list[str], position: int) -> str:
    return names[position] if position < len(names) else f"args[{position}]"


class Planner:
    """The plans of one transform, for calls with one number of arguments and one set of keywords.

    Args:
        where: names the transform in errors.
        names: those of the function's positional parameters.
        source: names the function from call to call.
        cuts_local: with False, `px.local` parts are only handed on, so their rows need not be
            known.
    """

    def __init__(
        self,
        where: str,
        names: list[str],
        in_axes: Tree,
        source: Hashable,
        cuts_local: bool,
        count: int,
        keywords: Sequence[str],
    ) -> None:
        self.where, self.in_axes, self.source, self.cuts_local = where, in_axes, source, cuts_local
        self.count, self.keywords = count, keywords
        self.names = [*(argument_name(names, i) for i in range(count)), *keywords]
        self.default = in_axes is ... or in_axes == LAST
        #: Each argument's entry in `in_axes`.
        self.prefixes = self._prefixes() + [None] * len(keywords)
        # An argument that is not split reaches the function as it is, and is never rebuilt.
        self.readers = [TreeReader() if prefix is None else None for prefix in self.prefixes]
        self.no_paths: Paths = ((),) * len(self.names)
        self.plans: dict[Hashable, StepPlan] = {}

    def _prefixes(self) -> list[Tree]:
        in_axes, count = self.in_axes, self.count
        if self.default:
            return [0 if i == count - 1 else None for i in range(count)]
        if in_axes is None or is_integer(in_axes):
            return [in_axes] * count
        if not isinstance(in_axes, tuple | list) or len(in_axes) != count:
            raise UsageError(
                f"{self.where}: in_axes needs one entry for each of the {count} positional "
                f"arguments, but is {in_axes!r}"
            )
        return list(in_axes)


class Rows(NamedTuple):
    """An array that is split."""

    name: str
    argument: int
    position: int  # among that argument's arrays
    spec: Spec
    dim: int
    local: bool

    @property
    def length(self) -> int:
        return self.spec.shape[self.dim]


def is_below(path: Path, others: Sequence[Path]) -> bool:
    return any(path[: len(above)] == above for above in others)


class StepPlan:
    """What holds for every call whose arguments have these signatures.

    Args:
        local_paths: where the arguments had `px.local`.
        list_paths: where they had per-row lists.
        uncounted: why this rank's `px.local` part has no row count, if that is known already.
    """

    def __init__(
        self,
        planner: Planner,
        local_paths: Paths,
        list_paths: Paths,
        uncounted: str | None,
        *signatures: Signature,
    ) -> None:
        self.where, self.names, self.cuts_local = planner.where, planner.names, planner.cuts_local
        self.local_paths, self.uncounted = local_paths, uncounted
        #: The arrays that are split, by the position of their argument.
        self.split: dict[int, list[Rows]] = {}
        for i, prefix in enumerate(planner.prefixes[: planner.count]):
            splits = prefix is not None or (planner.default and local_paths[i])
            if splits and (found := self._find_rows(i, signatures[i], prefix, list_paths[i])):
                self.split[i] = found
        self.rows = [rows for found in self.split.values() for rows in found]
        #: The rows of the whole batch and of the `px.local` arguments, where there are any.
        self.whole: int | None = self._count(local=False)
        self.local = self._count(local=True)
        if planner.in_axes is ...:
            self._refuse_to_guess(signatures, planner.count)
        #: How the batch is split, for the ranks to compare.
        self.description = {
            x.name: f"split along dimension {x.dim}" for x in self.rows if not x.local
        }
        #: The arguments with arrays that may not have been computed yet.
        self.lazy = [i for i, signature in enumerate(signatures) if signature.lazy]
        #: The argument and the position of each leaf that is no array, and so may be a generator.
        self.objects = [(i, k) for i, signature in enumerate(signatures) for k in signature.others]

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")

    def _find_rows(
        self, argument: int, signature: Signature, prefix: Tree, list_paths: Sequence[Path]
    ) -> list[Rows]:
        specs, root, found = signature.specs, self.names[argument], []
        is_local = [is_below(spec.path, self.local_paths[argument]) for spec in specs]
        if prefix is None:
            dims = [0 if local else None for local in is_local]
        else:
            dims = tree.spread(prefix, [spec.path for spec in specs], "in_axes", root)
        for k, (spec, dim, local) in enumerate(zip(specs, dims, is_local, strict=True)):
            if dim is None:
                continue
            name = root + signature.names[signature.arrays[k]]
            dim = 0 if spec.path in list_paths else dim
            if signature.layouts[k]:
                self._refuse(
                    f"{name} is a px.Sharded, so it cannot be split into rows. Give it None in "
                    "in_axes, or call px.gather on it first."
                )
            if local and not spec.shape and not self.cuts_local:
                continue
            if not -len(spec.shape) <= dim < len(spec.shape):
                self._refuse(
                    f"{name} is {spec}, so it has no dimension {dim} to split. "
                    "If it is not per-row, give it None in in_axes."
                )
            found.append(Rows(name, argument, k, spec, dim % len(spec.shape), local))
        return found

    def _count(self, local: bool) -> int | None:
        found = [rows for rows in self.rows if rows.local == local]
        for rows in found:
            if rows.length != found[0].length:
                problem = (
                    f"{found[0].name} has {found[0].length} rows but {rows.name} has "
                    f"{rows.length}, so they cannot be split together. If one is not per-row, "
                    "give it None in in_axes."
                )
                if self.cuts_local or not local or self.whole is not None:
                    self._refuse(f"{problem} {_TWO_BATCHES}{'' if self.cuts_local else _EACH}")
                self.uncounted = self.uncounted or problem
        return found[0].length if found else None

    def _refuse_to_guess(self, signatures: Sequence[Signature], count: int) -> None:
        """By default the last argument is split. Raise if that may well not be what is meant."""
        ask, last = "Say what to split with in_axes, such as in_axes=(None, 0, 0).", count - 1
        for name, signature in zip(self.names[count:], signatures[count:], strict=True):
            if signature.arrays:
                self._refuse(f"{name} passes arrays by keyword, which are never split. {ask}")
        if self.uncounted and self.local_paths[last]:
            return
        if last not in self.split:
            self._refuse(f"the last positional argument is split, but has no arrays. {ask}")
        spec = self.split[last][0].spec
        if spec.path == () and spec.backend.is_random_key(spec.shape, spec.dtype):
            self._refuse(
                f"the last argument is split, but {self.names[last]} looks like a random key. {ask}"
            )
        for i, signature in enumerate(signatures[:last]):
            specs = signature.specs
            bare = len(specs) == 1 and specs[0].path == () and not signature.sharded
            if bare and not self.local_paths[i] and specs[0].shape[:1] == (self.whole,):
                self._refuse(
                    f"{self.names[i]} has as many rows as {self.names[last]} ({self.whole}), but "
                    f"only the last argument is split by default. {ask}"
                )


class Arguments:
    """The arguments of one call: the positional ones, and then the keywords in sorted order.

    In `values` and `flats`, `px.local` is unwrapped, and each per-row list is a numpy array of
    objects, which can be cut like any other.
    """

    #: What was found in a batch that is more than arrays.
    finder: lists.Finder | None = None
    #: The per-row lists, by the position of their argument and their path.
    row_lists: dict[int, dict[Path, lists.Node]]
    #: For a rank whose `px.local` lists are empty: an entry of each, from another rank.
    stand_ins: dict[str, Any]
    #: The lists that `holding` made last, each with the whole one.
    latest_lists: list[tuple[Any, Any]]

    def __init__(self, planner: Planner, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.planner, self.kwargs = planner, kwargs
        self.given = [*args, *map(kwargs.__getitem__, planner.keywords)]
        self.values, self.row_lists, self.stand_ins = self.given.copy(), {}, {}
        self.flats: list[FlatTree] = []
        key: tuple[Any, ...] = planner.no_paths, planner.no_paths, None
        # The quick way, up to the first argument that has px.local parts or may have lists.
        for reader, value in zip(planner.readers, self.given, strict=True):
            if not (reader or lists.only_arrays(value)):
                break
            flat = reader.read(value) if reader else FlatTree.of(value)
            if Local in flat.signature.kinds:
                break
            self.flats.append(flat)
        if len(self.flats) < len(self.given):
            key = self._open()
        key = *key, *map(_signature, self.flats)
        if key not in planner.plans:
            if len(planner.plans) >= _MOST_PLANS:
                planner.plans.clear()
            planner.plans[key] = StepPlan(planner, *key)
        self.plan = planner.plans[key]

    def _open(self) -> tuple[Paths, Paths, str | None]:
        """Flatten the other arguments, whose `px.local` parts and lists no signature shows."""
        planner, known = self.planner, len(self.flats)
        local_paths = (*planner.no_paths[:known], *map(self._unwrap, range(known, len(self.given))))
        uncounted = self._find_lists(local_paths)
        for i, value in enumerate(self.values):
            if i >= known:
                reader = None if local_paths[i] else planner.readers[i]
                self.flats.append(reader.read(value) if reader else FlatTree.of(value))
        list_paths = tuple(tuple(self.row_lists.get(i, ())) for i in range(len(self.given)))
        return local_paths, list_paths, uncounted

    def _unwrap(self, i: int) -> tuple[Path, ...]:
        """Take the `px.local` parts of an argument out of their wrappers. Returns their paths."""
        leaves, treedef = tree.flatten(self.given[i])
        if Local not in map(type, leaves):
            return ()
        self._set(i, treedef.unflatten(x.tree if type(x) is Local else x for x in leaves))
        return tuple(p for p, x in zip(treedef.paths(), leaves, strict=True) if type(x) is Local)

    def _find_lists(self, local_paths: Paths) -> str | None:
        """Fill `row_lists`. Returns why this rank's `px.local` part has no row count, if so."""
        planner, axes = self.planner, dict[int, dict[Path, Any]]()
        for i, prefix in enumerate(planner.prefixes[: planner.count]):
            if prefix is not None:
                axes[i] = tree.entries(prefix)
            elif planner.default and local_paths[i]:
                axes[i] = dict.fromkeys(local_paths[i], 0)
        if all(lists.only_arrays(self.values[i]) for i in axes):
            return None
        finder = self.finder = lists.Finder(planner.where, planner.source)
        for i, entries in axes.items():
            root = lists.Node(planner.names[i], (), self.values[i], 0, False)
            finder.add(root, entries, functools.partial(is_below, others=local_paths[i]))
            if isinstance(planner.in_axes, tuple | list) and finder.plain:
                finder.stated.update(tree.show(path, planner.names[i]) for path in entries)
        finder.decide()
        for node in finder.split:
            self.row_lists.setdefault(planner.names.index(node.argument), {})[node.path] = node
        for i, nodes in self.row_lists.items():
            arrays = {path: np.fromiter(node.value, object) for path, node in nodes.items()}
            self._set(i, tree.replaced(self.values[i], arrays))
        return self._check_objects(finder)

    def _check_objects(self, finder: lists.Finder) -> str | None:
        uncounted = None
        for node in finder.objects:
            handed_on = node.local and not self.planner.cuts_local
            if (handed_on and finder.rows) or not (path := state.first_array(node.value)):
                continue
            problem = (
                f"{node.name}{path} is an array inside a {type(node.value).__name__}, which "
                "pxmap cannot open to split it. Make the class a dataclass, or pass its arrays "
                f"in a dict. If they are not per-row, give {node.name} None in in_axes."
            )
            if not handed_on:
                finder.refuse(problem)
            uncounted = uncounted or problem
        return uncounted

    def _set(self, i: int, value: Tree) -> None:
        self.values[i] = value
        if i >= self.planner.count:
            self.kwargs = self.kwargs | {self.planner.names[i]: value}

    def replace(self, i: int, value: Tree) -> None:
        """Give the function another tree of the same paths as this argument."""
        self._set(i, value)
        self.flats[i] = FlatTree.of(value)

    def move(self, device: str) -> list[tuple[Array, Array]]:
        """Convert the arguments that hold no rows. `take` converts only the rows that it takes.

        Returns each array of the caller's that was replaced, and what stands in for it.
        """
        pairs: list[tuple[Array, Array]] = []
        for i, flat in enumerate(self.flats):
            if i not in self.plan.split and not is_on(flat, device):
                self.replace(i, moved(self.values[i], device))
                pairs += zip(flat.arrays, self.flats[i].arrays, strict=True)
        return [(old, new) for old, new in pairs if old is not new]

    def shared(self) -> list[FlatTree]:
        """Of each argument, the part that every rank must hold alike."""
        if not self.row_lists and not any(self.plan.local_paths):
            return self.flats
        flats = self.flats.copy()
        for i, nodes in self.row_lists.items():
            digests = {path: 0 if x.local else lists.digest(x.value) for path, x in nodes.items()}
            flats[i] = FlatTree.of(tree.replaced(self.values[i], digests))
        for i, local_paths in enumerate(self.plan.local_paths):
            if local_paths:
                paths = flats[i].signature.paths
                flats[i] = flats[i].without(
                    [k for k, p in enumerate(paths) if is_below(p, local_paths)]
                )
        return flats

    def columns(self, whole: range | None = None, local: range | None = None) -> list[Column]:
        """The arrays that are split: all their rows, or these runs of them."""
        return list(map(Column, self._runs(whole, local), map(_dim, self.plan.rows)))

    def _runs(self, whole: range | None, local: range | None) -> list[Array]:
        found = []
        for _, argument, position, _, dim, is_local in self.plan.rows:
            x, run = self.flats[argument].arrays[position], local if is_local else whole
            found.append(x if run is None else take(x, dim, run.start, run.stop))
        return found

    def take(
        self, whole: range, local: range, device: str | None = None, least: int = 1
    ) -> tuple[list[Any], list[Column]]:
        """Positional arguments with these rows, and the arrays that hold them.

        Models crash on empty input, so an empty run gives `least` placeholder rows.
        """
        if whole or local:
            return self.holding(self._runs(whole, local), device)
        arrays = []
        for x, rows in zip(self._runs(None, None), self.plan.rows, strict=True):
            if rows.length:
                arrays.append(take(x, rows.dim, 0, min(least, rows.length)))
            elif rows.name in self.stand_ins:
                arrays.append(np.fromiter([self.stand_ins[rows.name]] * least, object))
            else:
                arrays.append(rows.spec.backend.zeros(resized(rows.spec.shape, rows.dim, least), x))
        return self.holding(arrays, device)

    def holding(
        self, arrays: Sequence[Array], device: str | None = None
    ) -> tuple[list[Any], list[Column]]:
        """Positional arguments with these arrays as their rows, and those arrays on `device`."""
        args, columns, given = self.values[: self.planner.count], [], iter(arrays)
        self.latest_lists = []
        for i, split in self.plan.split.items():
            flat = self.flats[i]
            own = flat.arrays.copy()
            for rows in split:
                own[rows.position] = next(given)
            if i in self.row_lists:
                args[i] = self._with_lists(i, own, device)
            else:
                own = moved_arrays(flat, device, own) if device else own
                args[i] = flat.rebuild(own)
            for rows in split:
                columns.append(Column(own[rows.position], rows.dim))
        return args, columns

    def _with_lists(self, i: int, arrays: list[Array], device: str | None) -> Tree:
        """An argument of these arrays, with its per-row lists as lists again."""
        nodes, flat, cut = self.row_lists[i], self.flats[i], {}
        for k, (path, *_) in enumerate(flat.signature.specs):
            if path in nodes:
                entries = type(nodes[path].value)(arrays[k])
                cut[path] = moved(entries, device) if device else entries
                self.latest_lists.append((cut[path], nodes[path].value))
            elif device:
                arrays[k] = moved(arrays[k], device)
        return tree.replaced(flat.rebuild(arrays), cut)

    @property
    def split_lists(self) -> list[lists.Node]:
        return self.finder.split if self.finder else []

    @property
    def has_samples(self) -> bool:
        """Whether a per-row list holds arrays."""
        return any(lists.has_arrays(node.value) for node in self.split_lists)

    def watch(self, fn: Callable[..., Any], grads: bool = False) -> state.Watch:
        """A watch on all that the function can reach, but for the rows and what is local."""
        rows = self._runs(None, None) + [node.value for node in self.split_lists]
        own = [x.tree for x in tree.leaves(self.given) if type(x) is Local]
        passed = dict(zip(self.plan.names, self.given, strict=True))
        return state.Watch(passed, fn, [*rows, *own, *tree.leaves(own)], grads)

    def run(self, checks: Checks, fn: Callable[..., T], args: Sequence[Any], kwargs: Any) -> T:
        """`fn(*args, **kwargs)`, in which any inner transform cuts the lists as this one does."""
        if not (finder := self.finder):
            return fn(*args, **kwargs)
        outer, gradients = lists.enclosing.get(), len(checks.gradients)
        paths = outer.split.union(node.path for node in finder.split)
        token = lists.enclosing.set(lists.Choices(paths, (*outer.whole, *finder.whole)))
        try:
            result = fn(*args, **kwargs)
        except Exception as error:
            if finder.doubt and isinstance(error, PxmapError):
                raise type(error)(f"{error} Note that {finder.doubt}") from None
            if finder.doubt:
                error.add_note(f"{finder.where}: {finder.doubt}")
            raise
        finally:
            lists.enclosing.reset(token)
        # With a gradient, the swap check has shown that the cut does no harm.
        if finder.doubt and len(checks.gradients) == gradients:
            finder.refuse(finder.doubt)
        return result


def refuse_unreadable(where: str, names: list[str], args: Any, kwargs: dict[str, Any]) -> None:
    """After a crash on the arguments: name the array that caused it, if one did."""
    named = {argument_name(names, i): x for i, x in enumerate(args)} | kwargs
    for name, value in named.items():
        leaves, treedef = tree.flatten(value)
        for path, x in zip(treedef.paths(), leaves, strict=True):
            if problem := lists.why_not_dense(x):
                raise UsageError(f"{where}: {tree.show(path, name)} {problem}") from None
