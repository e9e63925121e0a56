"""`in_axes`: which arguments hold rows, and how to take a run of them."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import PxmapError, UsageError
from pxmap.mesh.layout import resized, take
from pxmap.mesh.options import is_integer
from pxmap.sharding.converting import is_on, moved, moved_arrays
from pxmap.transforms import lists, state
from pxmap.transforms.marks import Local
from pxmap.transforms.samples import Column
from pxmap.tree import Path, Tree

#: The default `in_axes`, after an enclosing transform has found it unambiguous.
LAST = "last"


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


class Rows(NamedTuple):
    """An array that is split."""

    name: str
    position: int  # among its argument's arrays
    spec: Spec
    dim: int
    local: bool

    @property
    def length(self) -> int:
        return self.spec.shape[self.dim]


class Argument:
    """One argument. In `value`, each per-row list is a numpy array of objects, to cut like any."""

    def __init__(
        self, name: str, value: Tree, read: Callable[[Tree], FlatTree] | None = None
    ) -> None:
        self.name, self.value, self.given = name, value, value
        self.local_paths: list[Path] = []
        self.rows: list[Rows] = []
        self.lists: dict[Path, lists.Node] = {}
        #: The caller's leaves that this call has replaced with a `Sharded`, each with that.
        self.sharded: list[tuple[Array, Any]] = []
        if read:
            self.parts = read(value)
        if Local in (self.flat.signature.kinds if read else map(type, tree.leaves(value))):
            leaves, treedef = tree.flatten(value)
            pairs = zip(treedef.paths(), leaves, strict=True)
            self.local_paths = [path for path, x in pairs if isinstance(x, Local)]
            self.hold(treedef.unflatten(x.tree if isinstance(x, Local) else x for x in leaves))

    def hold(self, value: Tree) -> None:
        self.value = value
        vars(self).pop("parts", None)

    @functools.cached_property
    def parts(self) -> FlatTree:
        return FlatTree.of(self.value)

    @property
    def flat(self) -> FlatTree:
        return self.parts

    def is_local(self, path: Path) -> bool:
        return any(path[: len(above)] == above for above in self.local_paths)

    def shared(self) -> FlatTree:
        """The part that every rank must hold alike."""
        parts = self.parts
        if self.lists:
            digests = {p: 0 if x.local else lists.digest(x.value) for p, x in self.lists.items()}
            parts = FlatTree.of(tree.replaced(self.value, digests))
        if not self.local_paths:
            return parts
        paths = parts.signature.paths
        return parts.without([i for i, path in enumerate(paths) if self.is_local(path)])


class Arguments:
    """The arguments of one call. `where` names the transform in errors.

    `source` names the function from call to call. `readers`, kept between calls, make it quicker
    to flatten arguments that are not split. With `cuts_local` False, `px.local` parts are only
    handed on, so their rows need not be known.
    """

    def __init__(
        self,
        where: str,
        names: list[str],
        args: Any,
        kwargs: dict[str, Any],
        in_axes: Tree,
        source: Hashable,
        cuts_local: bool = True,
    ) -> None:
        self.where, self.cuts_local = where, cuts_local
        #: Why this rank's `px.local` part has no row count, if it has none.
        self.uncounted: str | None = None
        default = in_axes is ... or in_axes == LAST
        prefixes = self._prefixes(in_axes, default, len(args))
        self.positional = [
            Argument(
                argument_name(names, i),
                x,
                None if prefix is not None else FlatTree.of,
            )
            for i, (x, prefix) in enumerate(zip(args, prefixes, strict=True))
        ]
        self.keywords = [Argument(name, kwargs[name], FlatTree.of) for name in sorted(kwargs)]
        self.all = self.positional + self.keywords
        self.kwargs = {**kwargs, **{a.name: a.value for a in self.keywords}}
        #: For a rank whose `px.local` lists are empty: an entry of each, from another rank.
        self.stand_ins: dict[str, Any] = {}
        #: The lists that `holding` made last, each with the whole one.
        self.latest_lists: list[tuple[Any, Any]] = []
        self.finder = lists.Finder(where, source)
        self._find_lists(prefixes, default, stated=isinstance(in_axes, tuple | list))
        for argument, prefix in zip(self.positional, prefixes, strict=True):
            self._find_rows(argument, prefix, default)
        self.rows = [rows for argument in self.positional for rows in argument.rows]
        #: The rows of the whole batch and of the `px.local` arguments, where there are any.
        self.whole: int | None = self._count(local=False)
        self.local = self._count(local=True)
        if in_axes is ...:
            self._refuse_to_guess()

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")

    def _prefixes(self, in_axes: Tree, default: bool, count: int) -> list[Tree]:
        if default:
            return [0 if i == count - 1 else None for i in range(count)]
        if in_axes is None or is_integer(in_axes):
            return [in_axes] * count
        if not isinstance(in_axes, tuple | list) or len(in_axes) != count:
            self._refuse(
                f"in_axes needs one entry for each of the {count} positional arguments, "
                f"but is {in_axes!r}"
            )
        return list(in_axes)

    def _refuse_unless_local(self, local: bool, problem: str) -> None:
        if self.cuts_local or not local:
            self._refuse(problem)
        self.uncounted = self.uncounted or problem

    def _find_lists(self, prefixes: list[Tree], default: bool, stated: bool) -> None:
        finder, pairs = self.finder, list(zip(self.positional, prefixes, strict=True))
        if all(lists.only_arrays(a.value) for a, x in pairs if x is not None or a.local_paths):
            return
        for argument, prefix in pairs:
            if prefix is not None:
                axes = tree.entries(prefix)
            elif default and argument.local_paths:
                axes = dict.fromkeys(argument.local_paths, 0)
            else:
                continue
            root = lists.Node(argument.name, (), argument.value, 0, False)
            finder.add(root, axes, argument.is_local)
            if stated and finder.plain:
                finder.stated.update(tree.show(path, argument.name) for path in axes)
        finder.decide()
        for node in finder.objects:
            if path := state.first_array(node.value):
                if not self.cuts_local and node.local and finder.rows:
                    continue
                self._refuse_unless_local(
                    node.local,
                    f"{node.name}{path} is an array inside a {type(node.value).__name__}, which "
                    "pxmap cannot open to split it. Make the class a dataclass, or pass its arrays "
                    f"in a dict. If they are not per-row, give {node.name} None in in_axes.",
                )
        for argument in self.positional if finder.split else ():
            argument.lists = {x.path: x for x in finder.split if x.argument == argument.name}
            if argument.lists:
                new = {p: np.fromiter(x.value, object) for p, x in argument.lists.items()}
                argument.hold(tree.replaced(argument.value, new))

    def _find_rows(self, argument: Argument, prefix: Tree, default: bool) -> None:
        if prefix is None and not (default and argument.local_paths):
            return
        specs = argument.flat.signature.specs
        if prefix is None:
            dims = [0 if argument.is_local(spec.path) else None for spec in specs]
        elif is_integer(prefix):
            dims = [prefix] * len(specs)
        else:
            dims = tree.spread(prefix, [spec.path for spec in specs], "in_axes", argument.name)
        structure = argument.flat.signature
        for k, (spec, dim) in enumerate(zip(specs, dims, strict=True)):
            if dim is None:
                continue
            name = argument.name + structure.names[structure.arrays[k]]
            dim, local = 0 if spec.path in argument.lists else dim, argument.is_local(spec.path)
            if argument.parts.layouts[k]:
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
            argument.rows.append(Rows(name, k, spec, dim % len(spec.shape), local))

    def _count(self, local: bool) -> int | None:
        found = [rows for rows in self.rows if rows.local == local]
        for rows in found:
            if rows.length != found[0].length:
                self._refuse_unless_local(
                    local and self.whole is None,
                    f"{found[0].name} has {found[0].length} rows but {rows.name} has "
                    f"{rows.length}, so they cannot be split together. If one is not per-row, "
                    "give it None in in_axes.",
                )
        return found[0].length if found else None

    def _refuse_to_guess(self) -> None:
        ask = "Say what to split with in_axes, such as in_axes=(None, 0, 0)."
        for argument in self.keywords:
            if argument.flat.arrays:
                self._refuse(
                    f"{argument.name} passes arrays by keyword, which are never split. {ask}"
                )
        if self.uncounted and self.positional[-1].local_paths:
            return
        if not self.positional or not self.positional[-1].rows:
            self._refuse(f"the last positional argument is split, but has no arrays. {ask}")
        last = self.positional[-1]
        spec = last.rows[0].spec
        if (spec.backend.name, spec.path) == ("mlx", ()) and str(spec) == "uint32[2]":
            self._refuse(
                f"the last argument is split, but {last.name} looks like a random key. {ask}"
            )
        for argument in self.positional[:-1]:
            specs = argument.flat.signature.specs
            bare = len(specs) == 1 and specs[0].path == () and not argument.local_paths
            bare = bare and not any(argument.parts.layouts)
            if bare and self.whole is not None and specs[0].shape[:1] == (self.whole,):
                self._refuse(
                    f"{argument.name} has as many rows as {last.name} ({self.whole}), but only the "
                    f"last argument is split by default. {ask}"
                )

    def move(self, device: str) -> None:
        """Convert the arguments that hold no rows. `take` converts only the rows that it takes."""
        for argument in self.all:
            if not argument.rows and not is_on(argument.parts, device):
                argument.hold(moved(argument.value, device))
        self.kwargs.update({a.name: a.value for a in self.keywords})

    def columns(self, whole: range | None = None, local: range | None = None) -> list[Column]:
        """The arrays that are split: all their rows, or these runs of them."""
        found = []
        for argument in self.positional:
            for rows in argument.rows:
                x, run = argument.flat.arrays[rows.position], local if rows.local else whole
                x = x if run is None else take(x, rows.dim, run.start, run.stop)
                found.append(Column(x, rows.dim))
        return found

    def take(
        self, whole: range, local: range, device: str | None = None, least: int = 1
    ) -> tuple[list[Any], list[Column]]:
        """Positional arguments with these rows, and the arrays that hold them.

        Models crash on empty input, so an empty run gives `least` placeholder rows.
        """
        if whole or local:
            return self.holding([x for x, _ in self.columns(whole, local)], device)
        arrays = [
            take(x, dim, 0, min(least, rows.length))
            if rows.length
            else np.fromiter([self.stand_ins[rows.name]] * least, object)
            if rows.name in self.stand_ins
            else rows.spec.backend.zeros(resized(rows.spec.shape, dim, least), x)
            for (x, dim), rows in zip(self.columns(), self.rows, strict=True)
        ]
        return self.holding(arrays, device)

    def holding(
        self, arrays: Sequence[Array], device: str | None = None
    ) -> tuple[list[Any], list[Column]]:
        """Positional arguments with other arrays in place of `columns`, and those as placed."""
        args, columns, given = [], [], iter(arrays)
        self.latest_lists = []
        for argument in self.positional:
            if not argument.rows:
                args.append(argument.value)
                continue
            own = list(argument.flat.arrays)
            for rows in argument.rows:
                own[rows.position] = next(given)
            cut = {
                rows.spec.path: type(node.value)(own[rows.position])
                for rows in (argument.rows if argument.lists else ())
                if (node := argument.lists.get(rows.spec.path))
            }
            if device and cut:
                pairs = zip(argument.flat.signature.specs, own, strict=True)
                own = [x if spec.path in cut else moved(x, device) for spec, x in pairs]
                cut = {path: moved(x, device) for path, x in cut.items()}
            elif device:
                own = moved_arrays(argument.parts, device, own)
            self.latest_lists += [(x, argument.lists[path].value) for path, x in cut.items()]
            columns += [Column(own[rows.position], rows.dim) for rows in argument.rows]
            args.append(tree.replaced(argument.parts.rebuild(own), cut))
        return args, columns

    def watch(self, fn: Any, grads: bool = False) -> state.Watch:
        """A watch on all that the function can reach, but for the rows and what is local."""
        rows = [x for x, _ in self.columns()] + [node.value for node in self.finder.split]
        own = [x for a in self.all for x in tree.leaves(a.given) if isinstance(x, Local)]
        skip = [*rows, *(x.tree for x in own), *tree.leaves([x.tree for x in own])]
        return state.Watch({a.name: a.given for a in self.all}, fn, skip, grads)

    @property
    def has_samples(self) -> bool:
        """Whether a per-row list holds arrays."""
        return any(lists.has_arrays(node.value) for node in self.finder.split)

    @contextlib.contextmanager
    def in_use(self, checks: Any) -> Iterator[None]:
        """The context of the function's runs, in which inner transforms cut the lists alike."""
        finder, outer, gradients = self.finder, lists.enclosing.get(), checks.gradients
        paths = outer.split.union(node.path for node in finder.split)
        token = lists.enclosing.set(lists.Choices(paths, (*outer.whole, *finder.whole)))
        try:
            yield
        except Exception as error:
            if finder.doubt and isinstance(error, PxmapError):
                raise type(error)(f"{error} Note that {finder.doubt}") from None
            if finder.doubt:
                error.add_note(f"{self.where}: {finder.doubt}")
            raise
        finally:
            lists.enclosing.reset(token)
        # With a gradient, the swap check has shown that the cut does no harm.
        if finder.doubt and checks.gradients == gradients:
            self._refuse(finder.doubt)


class Writes:
    """Notices a step's writes to its rows, which the caller's batch would show on one device."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.before = {
            k: (x.values.shape, state.digest(x.values))
            for k, x in enumerate(columns)
            if not x.is_list()
        }

    def found(self) -> list[int]:
        """The positions of the columns that have been written to."""
        return [
            k
            for k, (shape, digest) in self.before.items()
            if (x := self.columns[k].values).shape == shape and state.digest(x) != digest
        ]


def refuse_unreadable(where: str, names: list[str], args: Any, kwargs: dict[str, Any]) -> None:
    """After a crash on the arguments: name the array that caused it, if one did."""
    named = {argument_name(names, i): x for i, x in enumerate(args)} | kwargs
    for name, value in named.items():
        leaves, treedef = tree.flatten(value)
        for path, x in zip(treedef.paths(), leaves, strict=True):
            if problem := lists.why_not_dense(x):
                raise UsageError(f"{where}: {tree.show(path, name)} {problem}") from None
