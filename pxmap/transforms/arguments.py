"""`in_axes`: which arguments hold rows, and how to take a run of them."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pxmap import tree
from pxmap.backends import Array
from pxmap.collectives.moves import take
from pxmap.collectives.ops import resized
from pxmap.collectives.plan import Flat, Spec
from pxmap.errors import UsageError
from pxmap.mesh.options import is_integer
from pxmap.sharded.converting import is_on, moved, moved_arrays
from pxmap.sharded.parts import Parts, Reader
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
    def __init__(self, name: str, value: Tree, read: Callable[[Tree], Parts] = Parts.of) -> None:
        self.name, self.value, self.parts = name, value, read(value)
        self.local_paths: list[Path] = []
        self.rows: list[Rows] = []
        if Local in self.flat.structure.kinds:
            pairs = zip(self.flat.structure.paths, self.flat.leaves, strict=True)
            self.local_paths = [path for path, x in pairs if isinstance(x, Local)]
            self.value = tree.map(lambda x: x.tree if isinstance(x, Local) else x, value)
            self.parts = Parts.of(self.value)

    @property
    def flat(self) -> Flat:
        return self.parts.flat

    def is_local(self, path: Path) -> bool:
        return any(path[: len(above)] == above for above in self.local_paths)

    def shared(self) -> Parts:
        """The part that every rank must hold alike."""
        if not self.local_paths:
            return self.parts
        paths = self.flat.structure.paths
        return self.parts.without([i for i, path in enumerate(paths) if self.is_local(path)])


class Arguments:
    """The arguments of one call. `where` names the transform in errors.

    `readers`, kept between calls, make it quicker to flatten arguments that are not split.
    """

    def __init__(
        self,
        where: str,
        names: list[str],
        args: Any,
        kwargs: dict[str, Any],
        in_axes: Tree,
        readers: Mapping[Any, Reader] | None = None,
    ) -> None:
        self.where = where
        default = in_axes is ... or in_axes == LAST
        prefixes = self._prefixes(in_axes, default, len(args))
        self.positional = [
            Argument(
                argument_name(names, i),
                x,
                Parts.of if readers is None or prefix is not None else readers[i],
            )
            for i, (x, prefix) in enumerate(zip(args, prefixes, strict=True))
        ]
        self.keywords = [Argument(name, kwargs[name]) for name in sorted(kwargs)]
        self.all = self.positional + self.keywords
        self.kwargs = {**kwargs, **{a.name: a.value for a in self.keywords}}
        for argument, prefix in zip(self.positional, prefixes, strict=True):
            self._find_rows(argument, prefix, default)
        self.rows = [rows for argument in self.positional for rows in argument.rows]
        #: The rows of the whole batch and of the `px.local` arguments, where there are any.
        self.whole, self.local = self._count(local=False), self._count(local=True)
        if in_axes is ...:
            self._refuse_to_guess()

    def _refuse(self, problem: str) -> None:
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

    def _find_rows(self, argument: Argument, prefix: Tree, default: bool) -> None:
        if prefix is None and not (default and argument.local_paths):
            return
        specs = argument.flat.plan.specs
        if prefix is None:
            dims = [0 if argument.is_local(spec.path) else None for spec in specs]
        elif is_integer(prefix):
            dims = [prefix] * len(specs)
        else:
            dims = tree.spread(prefix, [spec.path for spec in specs], "in_axes", argument.name)
        structure = argument.flat.structure
        for k, (spec, dim) in enumerate(zip(specs, dims, strict=True)):
            if dim is None:
                continue
            name = argument.name + structure.names[structure.arrays[k]]
            if argument.parts.layouts[k]:
                self._refuse(
                    f"{name} is a px.Sharded, so it cannot be split into rows. Give it None in "
                    "in_axes, or call px.gather on it first."
                )
            if not -len(spec.shape) <= dim < len(spec.shape):
                self._refuse(
                    f"{name} is {spec}, so it has no dimension {dim} to split. "
                    "If it is not per-row, give it None in in_axes."
                )
            argument.rows.append(
                Rows(name, k, spec, dim % len(spec.shape), argument.is_local(spec.path))
            )

    def _count(self, local: bool) -> int | None:
        found = [rows for rows in self.rows if rows.local == local]
        for rows in found:
            if rows.length != found[0].length:
                self._refuse(
                    f"{found[0].name} has {found[0].length} rows but {rows.name} has "
                    f"{rows.length}, so they cannot be split together. If one is not per-row, "
                    "give it None in in_axes."
                )
        return found[0].length if found else None

    def _refuse_to_guess(self) -> None:
        ask = "Say what to split with in_axes, such as in_axes=(None, 0, 0)."
        for argument in self.keywords:
            if argument.flat.arrays:
                self._refuse(
                    f"{argument.name} passes arrays by keyword, which are never split. {ask}"
                )
        if not self.positional or not self.positional[-1].rows:
            self._refuse(f"the last positional argument is split, but has no arrays. {ask}")
        last = self.positional[-1]
        spec = last.rows[0].spec
        if (spec.backend.name, spec.path) == ("mlx", ()) and str(spec) == "uint32[2]":
            self._refuse(
                f"the last argument is split, but {last.name} looks like a random key. {ask}"
            )
        for argument in self.positional[:-1]:
            specs = argument.flat.plan.specs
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
                argument.value = moved(argument.value, device)
                argument.parts = Parts.of(argument.value)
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
            else rows.spec.backend.zeros(resized(rows.spec.shape, dim, least), x)
            for (x, dim), rows in zip(self.columns(), self.rows, strict=True)
        ]
        return self.holding(arrays, device)

    def holding(
        self, arrays: Sequence[Array], device: str | None = None
    ) -> tuple[list[Any], list[Column]]:
        """Positional arguments with other arrays in place of `columns`, and those as placed."""
        args, columns, given = [], [], iter(arrays)
        for argument in self.positional:
            if not argument.rows:
                args.append(argument.value)
                continue
            own = list(argument.flat.arrays)
            for rows in argument.rows:
                own[rows.position] = next(given)
            if device:
                own = moved_arrays(argument.parts, device, own)
            columns += [Column(own[rows.position], rows.dim) for rows in argument.rows]
            args.append(argument.parts.rebuild(own))
        return args, columns
