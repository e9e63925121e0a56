"""`batches`: the order of the rows, the position in it, and reading ahead."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pxmap import backends, tree
from pxmap.data import rows as reading
from pxmap.data.batch import Batch, Cut, OwnBatch, Source, read_batches
from pxmap.data.collation import Collation, agree
from pxmap.data.rows import Reader
from pxmap.errors import UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.direct import MeshFinder, entry_hook
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.options import is_integer
from pxmap.runtime import runtime
from pxmap.transforms import lists
from pxmap.transforms.marks import Local, Resumable
from pxmap.tree import Tree

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "prefetch_factor", "timeout"),
    *("worker_init_fn", "multiprocessing_context"),
)


def batches(
    rows: Any,
    size: int,
    *,
    collate: Callable[[list[Any]], Tree] | None = None,
    seed: int | None = None,
    **loader_options: Any,
) -> "Batches":
    """Batches of `size` rows in all, for a transform to take as they are, on any mesh.

    Each `for` loop over the result is a pass, which has every row once, so its last batch may be
    short. A batch is read when it is used: `pmap` and `shard` read only this rank's rows, and
    anything else reads all. `px.save` keeps the position, and `px.load` restores it in place.

    Args:
        rows: a list, an array, a dataset, a dict or tuple of columns, or any iterable, the same on
            every rank. In `px.local` they are this rank's own, and `size` counts only those.
        size: the number of rows in a batch.
        collate: makes a batch of a list of rows. By default, arrays and numbers are stacked.
        seed: shuffles indexable rows anew for each pass. An iterable is taken in order.
        loader_options: for torch's `DataLoader`, which then reads ahead: `num_workers`,
            `pin_memory`, `prefetch_factor`, `timeout`, `worker_init_fn`, `multiprocessing_context`.

    **Rows.** Ranks along tensor and stage axes read the same rows. Every rank runs through all of a
    stream, calling its `set_epoch` if it has one, and collates only its own rows. With `px.local`
    rows, a rank that runs out gets empty batches until all have. Otherwise each batch compares the
    ranks' seeds, positions, lengths and, except for a dataset object, a few rows.

    **Collating.** `collate` may return any tree. The default makes arrays of the rows' framework,
    else the mesh's, else the imported one, torch first. Draws from the global generators in the
    dataset and the collator follow from the seed and the position, so they repeat after a resume
    on that mesh.

    **Padding.** A rank gets its rows of the batch that one device would collate, padding included.
    To learn how `collate` pads, one rank also calls it on a few ranks' rows, apart and together, in
    the first few batches and then ever more seldom. If it does more across rows than pad with a
    constant, as when it sorts or normalises them, every rank collates the whole batch. Two kinds
    see only a rank's rows: one that mixes them at random, and one that packs them into arrays with
    no entry for each row, such as one graph or one long sequence.

    **Using a batch.** Pass it to the step and unpack it there, since `batch["x"]` or `x, y = batch`
    reads all of it. If making it draws random numbers, looking at it after the step is an error.

    **Workers** give the same batches. They serve MLX too, if the rows are numpy's and the mesh
    names the device. For a stream, pass `DataLoader(stream, batch_size=None, num_workers=2)`.

    **Resuming.** The mesh and `size` may change, but not the rows or the seed, nor for `px.local`
    rows the number of ranks. A loop after one that was left early starts a new pass. A stream
    resumes by its `state_dict`, which for a shuffled Hugging Face stream loses the buffered rows. A
    stream that has none is read again up to the position.

    >>> [batch.tolist() for batch in batches(range(5), 2)]
    [[0, 1], [2, 3], [4]]
    """
    if not is_integer(size) or size < 1:
        raise UsageError(f"batches: size is a positive integer, not {size!r}")
    if seed is not None and not (is_integer(seed) and seed >= 0):
        raise UsageError(f"batches: seed is None or an integer from 0, not {seed!r}")
    if collate is not None and not callable(collate):
        raise UsageError(f"batches: collate must be a function, but is {collate!r}")
    if unknown := loader_options.keys() - _LOADER_OPTIONS:
        raise UsageError(
            f"batches has no option {min(unknown)}. To shuffle, pass a seed. It passes these on to "
            f"torch's DataLoader: {', '.join(_LOADER_OPTIONS)}."
        )
    data = rows.tree if isinstance(rows, Local) else rows
    kind = _Indexed if reading.is_indexable(data) or not isinstance(data, Iterable) else _Stream
    made = kind(data, int(size), collate, None if seed is None else int(seed), loader_options)
    return _Own(made) if isinstance(rows, Local) else made


class Batches(Resumable):
    """What `px.batches` returns. For indexable rows, `len` counts the batches of a pass."""

    _epoch: int

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next, from 0."""
        return self._epoch

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError


class _Shared(Batches):
    """Batches of rows that all ranks have."""

    #: How many rows there are, if that is known.
    count: int | None = None

    def __init__(
        self, rows: Any, size: int, collate: Any, seed: int | None, options: dict[str, Any]
    ) -> None:
        self.rows, self.size, self.seed, self.options = rows, size, seed, options
        mesh = scope.current().mesh
        self.reader = Reader(rows, collate, mesh.device if mesh else None)
        #: Without a seed, batches that are made anew for each pass must still draw anew.
        self.salt = runtime.serial("batches") if seed is None else seed
        #: The rows given out in this pass, and whether the next loop is to go on from there.
        self._epoch, self.row, self.resumes = 0, 0, False
        self.collations: dict[tuple[int, ...], Collation] = {}

    def collation(self, group: Group) -> Collation:
        if group.ranks not in self.collations:
            rowwise = self.reader.collate is None
            self.collations[group.ranks] = Collation(group, self.reader.collated, rowwise)
        return self.collations[group.ranks]

    def _source(self, this: "_Pass", start: int) -> Source:
        read, rows = functools.partial(this.read, start), functools.partial(this.rows, start)
        return Source(read, rows, self.collation)

    def __iter__(self) -> Iterator[Batch]:
        entry_hook.read_batches = read_batches
        if self.row and not self.resumes:  # the last loop was left early
            self._epoch, self.row = self._epoch + 1, 0
        self.resumes, epoch = False, self._epoch
        for batch in self._pass():
            self.row = row = self.row + batch._rows
            yield batch
            if (self._epoch, self.row) != (epoch, row) or self.resumes:
                raise UsageError(
                    "batches: a load or another loop has moved the position while this loop ran. "
                    "Start the loop again, or give each loop a px.batches of its own."
                )
        self._epoch, self.row = epoch + 1, 0

    def _pass(self) -> Iterator[Batch]:
        """The batches from the present position on."""
        raise NotImplementedError

    def _terms(self, digest: int) -> dict[str, object]:
        position = {"pass": self._epoch, "first row": self.row, "size": self.size}
        return {"rows": self.count, "seed": self.seed, **position, "a hash of some rows": digest}

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "row": self.row}
        return {"rows": self.count, "seed": self.seed, "salt": self.salt, **position}

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, dict) or not state.keys() >= {"rows", "seed", "salt", "row"}:
            raise UsageError(f"batches: {state!r:.80} is not a position that px.batches saved")
        if (state["rows"], state["seed"]) != (self.count, self.seed):
            raise UsageError(
                f"batches: the position was saved for {state['rows'] or 'a stream of'} rows and "
                f"seed={state['seed']}, but these have {self.count or 'a stream of'} rows and "
                f"seed={self.seed}. Pass the same, or leave them out of `like`, with partial=True."
            )
        self._epoch, self.row, self.salt = state["epoch"], state["row"], state["salt"]
        self.resumes = True


class _Indexed(_Shared):
    count: int

    def __init__(self, rows: Any, *rest: Any) -> None:
        super().__init__(rows, *rest)
        self.count = reading.count(rows)
        if self.options:
            backends.named("torch").loading.check(self.options)

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def _pass(self) -> Iterator[Batch]:
        order = np.arange(self.count)
        if self.seed is not None:  # numpy promises that this generator's draws never change
            np.random.RandomState(np.random.PCG64([self.seed, self._epoch])).shuffle(order)
        digest = reading.digest(self.rows)
        this = _Pass(self.reader, order, self.size, (self.salt, self._epoch, digest), self.options)
        for start in range(self.row, self.count, self.size):
            count = min(self.size, self.count - start)
            yield Batch(count, self._source(this, start), self._terms(digest))


class _Pass:
    """Reads a pass. Once a cut has been asked for twice running, a loader reads it ahead."""

    def __init__(
        self, reader: Reader, order: np.ndarray, size: int, key: object, options: dict[str, Any]
    ) -> None:
        self.reader, self.order, self.size = reader, order, size
        self.key, self.options = key, options
        #: By cut: the first row of the batch after the latest, and the loader that is to make it.
        self.ahead: dict[Cut, tuple[int, Iterator[Any] | None]] = {}

    def rows(self, start: int, cut: Cut) -> list[Any]:
        return self.reader.listed(*_task(self.order, self.size, self.key, cut, start))

    def read(self, start: int, cut: Cut) -> tuple[Tree, bool]:
        task = functools.partial(_task, self.order, self.size, self.key, cut)
        expected, loader = self.ahead.pop(cut, (None, None))
        if not self.options:
            return self.reader.read(*task(start))
        if expected != start:
            self.ahead[cut] = start + self.size, None
            return self.reader.read(*task(start))
        if loader is None:
            tasks = map(task, range(start, len(self.order), self.size))
            loader = backends.named("torch").loading.mapped(self.reader.read, tasks, self.options)
        made = next(loader)
        if start + self.size < len(self.order):
            self.ahead[cut] = start + self.size, loader
        return made


def _task(
    order: np.ndarray, size: int, key: object, cut: Cut, start: int
) -> tuple[np.ndarray, object]:
    """The arguments of `Reader.read` for a cut of the batch that begins at `start`."""
    indices = order[start : start + size]
    first, stop = cut.run(len(indices))
    return indices[first:stop], (key, start + first)


class _Stream(_Shared):
    """Every rank runs through all the rows, and collates only its own."""

    def __init__(self, rows: Any, *rest: Any) -> None:
        super().__init__(rows, *rest)
        if self.options:
            raise UsageError(
                f"batches: {min(self.options)} needs indexable rows. To read a stream in workers, "
                "pass a DataLoader over it, with batch_size=None, as the rows."
            )
        self.has_state = hasattr(rows, "state_dict") and hasattr(rows, "load_state_dict")
        #: The stream's own loaded state, until a pass has used it.
        self.loaded: Any = None
        #: How far an iterator has been read. Unlike other iterables, it cannot start again.
        self.used = 0 if isinstance(rows, Iterator) else None

    def __iter__(self) -> Iterator[Batch]:
        self.resumes |= self.used is not None
        return super().__iter__()

    def _pass(self) -> Iterator[Batch]:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(self._epoch)
        key, at = (self.salt, self._epoch), self.used or 0
        if self.loaded is not None:
            self.rows.load_state_dict(self.loaded)
            self.loaded, at = None, self.row
        stream, _ = reading.seeded(key, lambda: iter(self.rows))

        def take(most: int) -> list[Any]:
            nonlocal at
            found, _ = reading.seeded((key, at), lambda: list(itertools.islice(stream, most)))
            at += len(found)
            self.used = None if self.used is None else at
            return found

        while at < self.row and take(min(self.size, self.row - at)):
            pass
        if at != self.row:
            raise UsageError(
                f"batches: the position is row {self.row}, but the stream "
                f"{'ends at' if at < self.row else 'is already at'} row {at}. Pass the same stream "
                "as when it was saved, from its start."
            )
        while found := take(self.size):
            digest = lists.digest([found[0], found[-1]])
            reader, order = self.reader._replace(rows=found), np.arange(len(found))
            this = _Pass(reader, order, self.size, (key, at, digest), {})
            yield Batch(len(found), self._source(this, 0), self._terms(digest))
        if self.used == 0 and self._epoch:
            raise UsageError(
                "batches: the rows are an iterator, which an earlier pass has used up. Pass an "
                "iterable that can start again, or call px.batches anew for each pass."
            )
        self.used = self.used and 0

    def state_dict(self) -> dict[str, Any]:
        own = self.loaded
        if own is None and self.has_state and self.row:
            own = copy.deepcopy(self.rows.state_dict())
        return super().state_dict() | {"stream": own}

    def load_state_dict(self, state: Any) -> None:
        super().load_state_dict(state)
        self.loaded = state.get("stream") if self.has_state else None


class _Own(Batches):
    """Each rank has rows of its own. A pass goes on until the last rank has run out."""

    def __init__(self, inner: _Shared) -> None:
        self.inner, self.finder = inner, MeshFinder("batches", ("all",), None)
        #: Whether this rank has run out, and so `inner` is at the start of the next pass.
        self.waits = self.resumes = False

    @property
    def epoch(self) -> int:
        return self.inner.epoch - self.waits

    def __iter__(self) -> Iterator[Batch]:
        entry_hook.read_batches = read_batches
        mesh = self.finder.find(scope.current()) if job.size() > 1 else None
        group = group_of(mesh, tuple(mesh.shape) if mesh else ())
        self.waits, self.resumes = self.waits and self.resumes, False
        source = iter(() if self.waits else self.inner)
        while True:
            batch, own, rows, failure = None, None, 0, None
            try:
                if (batch := next(source, None)) is not None:
                    own, rows = batch._whole(looking=False), batch._rows
            except Exception as error:
                failure = error
            counts, places = zip(*agree(group, {}, failure, (rows, self.inner.row)), strict=True)
            self.waits = any(counts) and not rows
            if not any(counts):
                return
            own = own if all(counts) else _or_empty(group, own, counts)
            yield OwnBatch(own, group.size, (self.epoch, places), batch, self.inner.collation)

    def state_dict(self) -> Local:
        return Local(self.inner.state_dict() | {"waits": self.waits})

    def load_state_dict(self, state: Any) -> None:
        self.inner.load_state_dict(state := state.tree if isinstance(state, Local) else state)
        self.waits, self.resumes = state.get("waits", False), True


def _or_empty(group: Group, own: Tree, counts: Sequence[int]) -> Tree:
    """`own`, or on a rank that has run out, another rank's batch with its rows taken away."""
    lender, rows = next((index, rows) for index, rows in enumerate(counts) if rows)

    def emptied(x: Any) -> Any:
        if backends.is_array(x):
            return backends.of(x).compact(x[:0]) if x.ndim else x
        if not lists.is_list(x):
            return x
        is_record = type(x) is tuple and lists.has_arrays(x)
        is_record |= len(x) != rows or all(getattr(y, "shape", ())[:1] == (rows,) for y in x)
        return type(x)(map(without_rows, x)) if is_record else x[:0]

    def without_rows(value: Tree) -> Tree:
        _, found, treedef = tree.flatten_until(value, lists.is_list)
        return treedef.unflatten(map(emptied, found))

    lent = group.all_gather_object("batches", without_rows(own) if group.index == lender else None)
    return own if counts[group.index] else lent[lender]
