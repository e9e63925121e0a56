"""Reading some rows of a user's data, and collating them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, devices, generators
from pxmap.errors import UsageError
from pxmap.runtime import runtime
from pxmap.transforms import lists
from pxmap.tree import Path, Tree

T = TypeVar("T")

_SAMPLES = 4
_shape = operator.attrgetter("shape")


def is_indexable(rows: Any) -> bool:
    # The streams of torch and of Hugging Face have a `__getitem__` too, which gives no row.
    streams = any(cls.__name__ == "IterableDataset" for cls in type(rows).__mro__)
    return hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not streams


def _has_columns(rows: Any) -> bool:
    is_record = isinstance(rows, tuple) and bool(rows) and all(map(backends.is_array, rows))
    return is_record or isinstance(rows, Mapping)


def _columns(rows: Any) -> dict[Any, Any]:
    return dict(rows) if isinstance(rows, Mapping) else dict(enumerate(rows))


def _record(like: Any, values: list[Any]) -> Any:
    """A dict or a tuple with the fields of `like`."""
    if isinstance(like, Mapping):
        return dict(zip(like, values, strict=True))
    return type(like)(*values) if hasattr(like, "_fields") else tuple(values)


def count(rows: Any, path: Path = ()) -> int:
    """The number of rows in indexable data."""
    if not _has_columns(rows):
        if not is_indexable(rows) or isinstance(rows, str | bytes) or not getattr(rows, "ndim", 1):
            raise UsageError(
                f"batches: {tree.show(path, 'rows')} is {rows!r:.60}, which has no rows. Pass a "
                "list, an array, a dataset, a dict of columns or an iterable."
            )
        return len(rows)
    found = {key: count(x, (*path, key)) for key, x in _columns(rows).items()}
    if len(set(found.values())) > 1:
        raise UsageError(
            f"batches: the columns of {tree.show(path, 'rows')} differ in length, {found}. Give "
            "each an entry for every row. If they are a dataset's splits, choose one."
        )
    return max(found.values(), default=0)


def digest(rows: Any) -> int:
    """A hash of a few rows, where that reads no dataset. It shows ranks that have other data."""
    if _has_columns(rows):
        return hash(tuple(map(digest, _columns(rows).values())))
    rows = getattr(rows, "indices", rows) if hasattr(rows, "dataset") else rows  # a random split
    if not (type(rows) in (list, tuple, range) or backends.is_array(rows)) or not len(rows):
        return 0
    return lists.digest([rows[i * (len(rows) - 1) // (_SAMPLES - 1)] for i in range(_SAMPLES)])


def seeded(key: object, work: Callable[[], T]) -> tuple[T, bool]:
    """`work()` with draws that follow from `key` alone. Also returns whether that was needed.

    Ranks with the same rows then augment them alike, and so does a resumed run.
    """
    # Reading a lazy framework's state may compute, which would hang in a loader's forked worker.
    frameworks = [x for x in backends.loaded() if not (x.is_lazy and runtime.forked)]
    sources: list[generators.Source] = [*frameworks, *generators.HOST]
    before, seed = [x.random_state() for x in sources], xxhash.xxh3_64_intdigest(repr(key).encode())
    try:
        for source in sources:
            source.seed(seed)
        start = list(map(generators.state_bytes, sources))
        result = work()
        return result, start != list(map(generators.state_bytes, sources))
    finally:
        for source, state in zip(sources, before, strict=True):
            source.set_random_state(state)


class Reader(NamedTuple):
    """Indexable data, whose `read` makes a batch. A loader's workers get a copy."""

    rows: Any
    collate: Callable[[list[Any]], Tree] | None
    #: The mesh's device, which says what the default collation makes of numbers.
    device: str | None

    def read(self, indices: np.ndarray, key: object) -> tuple[Tree, bool]:
        """The batch, and whether making it drew random numbers."""
        if self.collate:
            return seeded(key, lambda: self.collated(_listed(self.rows, indices)))
        return self._stacked(self.rows, indices, key, ())

    def listed(self, indices: np.ndarray, key: object) -> list[Any]:
        return seeded(key, lambda: _listed(self.rows, indices))[0]

    def collated(self, rows: list[Any]) -> Tree:
        if self.collate is None:
            return _stack(rows, self._framework(rows[0]), ())
        # Collators often pop the labels, and a row may be collated again.
        return self.collate([row.copy() if type(row) is dict else row for row in rows])

    def _stacked(
        self, rows: Any, indices: np.ndarray, key: object, path: Path
    ) -> tuple[Tree, bool]:
        if _has_columns(rows):
            columns = _columns(rows).items()
            made = [self._stacked(x, indices, (key, k), (*path, k)) for k, x in columns]
            return _record(rows, [x for x, _ in made]), any(drew for _, drew in made)
        if backend := backends.of_type(type(rows)):
            taken = rows[indices.tolist() if backend.is_lazy else indices]
            if not backend.has_autodiff:
                taken = _from_numpy(taken, self._framework(self.rows))
            return taken, False

        def work() -> Tree:
            found = _listed(rows, indices)
            return _stack(found, self._framework(self.rows if path else found[0]), path)

        return seeded(key, work)

    def _framework(self, example: Tree) -> Backend:
        """That of the arrays in `example`, else the mesh's, else the one that is imported."""
        if found := _framework_in(example):
            return found
        if self.device:
            return devices.backend(self.device)
        return next(iter(backends.loaded()), backends.named("numpy"))


def _framework_in(x: Tree) -> Backend | None:
    if not isinstance(x, Mapping | tuple):
        return backends.framework_of(x)
    return next(filter(None, map(_framework_in, _columns(x).values())), None)


def _listed(rows: Any, indices: np.ndarray) -> list[Any]:
    if _has_columns(rows):
        columns = [_listed(x, indices) for x in _columns(rows).values()]
        return [_record(rows, list(values)) for values in zip(*columns, strict=True)]
    if several := getattr(rows, "__getitems__", None):  # as torch's loader does
        return several(indices.tolist())
    return list(map(rows.__getitem__, indices.tolist()))


def _from_numpy(values: np.ndarray, framework: Backend) -> Array:
    if values.dtype.kind in "OSU":
        return values.tolist()
    return framework.from_host(np.asarray(values), framework.host_device)


def _stack(rows: Sequence[Any], framework: Backend, path: Path) -> Tree:
    """The default collation. Unlike torch's, it takes a list of numbers for one array."""
    first = rows[0]
    backend = backends.framework_of(first)
    try:
        if backend:
            if len(shapes := set(map(_shape, rows))) > 1:
                raise ValueError(f"shapes {sorted(map(list, shapes))[:3]}")
            return backend.stack(rows)
        has_arrays = type(first) is list and any(map(backends.framework_of, first))
        if isinstance(first, Mapping | tuple) or has_arrays:
            if len(set(map(len, rows))) > 1:
                raise ValueError("not all have the same fields")
            columns = {key: [row[key] for row in rows] for key in _columns(first)}
        else:
            inner = first[0] if type(first) is list and first else first
            if not isinstance(inner, int | float | list | np.ndarray | np.number | np.bool_):
                return list(rows)
            values = np.array(rows)
            if values.dtype == np.float64 and not hasattr(inner, "dtype"):
                values = values.astype(np.float32)
            return _from_numpy(values, framework)
    except (ValueError, KeyError) as error:
        raise UsageError(
            f"batches: {tree.show(path, 'row')} differs from row to row ({error}), so it cannot be "
            "stacked. Pass a collate= that pads it."
        ) from None
    return _record(first, [_stack(x, framework, (*path, key)) for key, x in columns.items()])
